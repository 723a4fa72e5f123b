//! Who is in a job or in a group, and what they have agreed on.

use std::sync::{Arc, RwLock};

use rustc_hash::FxHashMap;

use super::placement::Placement;
use super::{CopyId, LinkSpeed, MemberId, Partition, Peer, Roster, Rule};

/// The size of a chunk in a job that has a single member.
const ALONE_CHUNK_BYTES: usize = 64 << 10;

/// The number of the view that has all members of the job.
pub(crate) const WHOLE_JOB: u32 = 0;

/// One fixed set of members, as one of them sees it: the whole job, or a group of its ranks.
/// Everything that depends on who takes part in an operation is read from here.
///
/// A view numbers its members from zero, and `me`, `roster` and `lanes` use those numbers. Links
/// and verdicts use a member's number in the whole job, which `member` gives.
#[derive(Clone)]
pub(crate) struct View {
    /// The number that distinguishes this view from the job's other views. Every frame carries it.
    pub number: u32,
    /// The member whose view this is.
    pub me: usize,
    pub roster: Arc<Roster>,
    /// How many lanes each member has.
    pub lanes: Vec<usize>,
    pub chunk_bytes: usize,
    /// The speed of the links between hosts, as measured at start-up.
    pub link: LinkSpeed,
    /// Tensors that are smaller than this are not compressed.
    pub min_compress_bytes: usize,
    /// Which ranks of the job the view has, unless it is the whole job's.
    subset: Option<Arc<Subset>>,
}

struct Subset {
    members: Vec<MemberId>,
    ranks: FxHashMap<MemberId, usize>,
}

impl View {
    /// The view of a job whose only member is one rank, which owns every chunk.
    pub fn alone() -> Self {
        Self::of_job(0, Roster::new(1, &[0]), ALONE_CHUNK_BYTES)
    }

    /// The view that member `me` has of a whole job, in which every member has one lane.
    pub fn of_job(me: MemberId, roster: Roster, chunk_bytes: usize) -> Self {
        Self {
            number: WHOLE_JOB,
            me,
            lanes: vec![1; roster.ranks + roster.server_hosts.iter().flatten().count()],
            roster: Arc::new(roster),
            chunk_bytes,
            link: LinkSpeed::default(),
            min_compress_bytes: 0,
            subset: None,
        }
    }

    /// Makes the view of a group, whose ranks are these `members` of the job in this order. `self`
    /// must be the whole job's view, and `members` must be distinct ranks that include `self.me`.
    ///
    /// A group is laid out as a job of only those ranks would be, without servers. So its sums have
    /// the bits of that job's.
    pub fn group(&self, number: u32, members: &[MemberId]) -> Self {
        let mut leaders_by_host = FxHashMap::default();
        let leader_of = |(rank, &member): (usize, &MemberId)| {
            *leaders_by_host.entry(self.roster.host_of(member)).or_insert(rank)
        };
        let leaders: Vec<_> = members.iter().enumerate().map(leader_of).collect();
        let ranks: FxHashMap<_, _> = members.iter().copied().zip(0..).collect();
        Self {
            number,
            me: ranks[&self.me],
            roster: Arc::new(Roster::new(members.len(), &leaders)),
            lanes: members.iter().map(|&member| self.lanes[member]).collect(),
            chunk_bytes: self.chunk_bytes,
            link: self.link,
            min_compress_bytes: self.min_compress_bytes,
            subset: Some(Arc::new(Subset { members: members.to_vec(), ranks })),
        }
    }

    /// Converts a number in this view to that member's number in the whole job.
    #[inline]
    pub fn member(&self, rank: usize) -> MemberId {
        self.subset.as_ref().map_or(rank, |subset| subset.members[rank])
    }

    /// Converts a member's number in the whole job to its rank in this view, if it is one.
    pub fn rank_of(&self, member: MemberId) -> Option<usize> {
        match &self.subset {
            Some(subset) => subset.ranks.get(&member).copied(),
            None => (member < self.roster.ranks).then_some(member),
        }
    }

    /// The index in this view of the host of `member`, which is a number in the whole job.
    pub fn host_of_member(&self, member: MemberId) -> Option<usize> {
        self.roster.host_of(self.rank_of(member)?)
    }

    /// The ranks of this view that are on this rank's host, itself included.
    pub fn neighbours(&self) -> &[usize] {
        self.roster.neighbours(self.me)
    }

    /// This rank's index among its `neighbours`.
    pub fn local_index(&self) -> usize {
        self.roster.local_index(self.me)
    }

    /// The index of `rank` among this rank's `neighbours`, if it is one of them.
    pub fn local_index_of(&self, rank: usize) -> Option<usize> {
        self.neighbours().binary_search(&rank).ok()
    }

    /// Chooses the owner, carriers and lanes of chunk `part` of a tensor whose first chunk is at
    /// `position`, which counts chunks over all tensors laid end to end (the `TensorStream`).
    ///
    /// A chunk that only one rank gives or gets has the owner that spares that rank's link. Chunk 0
    /// is an exception, so that ranks which disagree about an operation still meet at its owner.
    pub fn place(&self, position: u64, partition: &Partition, part: usize) -> Placement {
        let roster = &self.roster;
        if let Some(copy) = CopyId::of(partition.rule()) {
            return roster.place_at_rank(copy.owner(roster, part), 0);
        }
        let position = position + part as u64;
        if part == 0 || !roster.do_ranks_own() {
            return roster.place(position);
        }
        let hosts = roster.worker_hosts.len();
        match partition.rule() {
            Rule::Gather | Rule::ReduceScatter(_) => {
                roster.place_at_rank(partition.piece_of(part), (part / roster.ranks) as u64)
            }
            Rule::Reduce { root, .. } if hosts == 2 => {
                roster.place_on_host_of(root as usize, position)
            }
            Rule::Broadcast { root } | Rule::Reduce { root, .. } if hosts > 1 => {
                roster.place_apart_from(root as usize, position)
            }
            _ => roster.place(position),
        }
    }

    /// The member of the whole job, and its lane, that own a chunk.
    pub fn owner(&self, place: Placement) -> Peer {
        Peer { member: self.member(place.owner), lane: place.lane(self.lanes[place.owner]) }
    }
}

/// The views that a member is in, by number. Its lanes look up the view of each frame here.
#[derive(Clone)]
pub(crate) struct Views {
    pub job: Arc<View>,
    groups: Arc<RwLock<FxHashMap<u32, Arc<View>>>>,
}

impl Views {
    pub fn new(job: View) -> Self {
        Self { job: Arc::new(job), groups: Arc::default() }
    }

    pub fn get(&self, number: u32) -> Option<Arc<View>> {
        if number == WHOLE_JOB {
            return Some(self.job.clone());
        }
        self.groups.read().ok()?.get(&number).cloned()
    }

    pub fn insert(&self, group: Arc<View>) {
        if let Ok(mut groups) = self.groups.write() {
            groups.insert(group.number, group);
        }
    }

    pub fn remove(&self, number: u32) {
        if let Ok(mut groups) = self.groups.write() {
            groups.remove(&number);
        }
    }
}
