//! The messages by which the survivors of a loss choose the next view, and by which a new process asks
//! to be taken in.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::log::Text;

/// A random number that names one process for as long as it takes part in a job.
pub(crate) type NodeId = u64;

/// What a job does when it loses a process (`BYTEPS_ON_LOSS`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum OnLoss {
    /// The job ends, and every live process gets an error that names the lost one.
    #[default]
    Stop,
    /// The others go on at once, and take in the processes that come later.
    Shrink,
    /// The others wait for a new process with the lost one's rank.
    Replace,
}

impl OnLoss {
    /// The error for a `feature` that a job with this policy cannot have.
    pub(crate) fn refusal(self, feature: &str) -> Error {
        Error::input(format_args!("BYTEPS_ON_LOSS={self} cannot go with {feature}"))
    }
}

impl fmt::Display for OnLoss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stop => "stop",
            Self::Shrink => "shrink",
            Self::Replace => "replace",
        })
    }
}

impl std::str::FromStr for OnLoss {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_meant = |policy: &Self| text.trim().eq_ignore_ascii_case(&policy.to_string());
        let found = [Self::Stop, Self::Shrink, Self::Replace].into_iter().find(is_meant);
        found.ok_or_else(|| Error::input("expected stop, shrink or replace"))
    }
}

/// Where a process has its host's record of votes open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct VoteLogPlace {
    /// The id of the process that created the record. It names the host in elections.
    pub voter: NodeId,
    pub descriptor: i32,
}

/// Who a process is, and how the others reach it between two views.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub id: NodeId,
    /// The rank that the process was started with, or `None` for a server.
    pub seat: Option<usize>,
    pub address: SocketAddr,
    /// The name of the process's host, with any `BYTEPS_HOST_ID`.
    pub host: String,
    /// The boot id of the host's kernel.
    pub machine: String,
    pub pid: u32,
    /// A server has none, and does not vote.
    pub vote_log: Option<VoteLogPlace>,
}

impl Contact {
    pub fn voter(&self) -> Option<NodeId> {
        self.vote_log.map(|place| place.voter)
    }
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.seat {
            Some(seat) => write!(f, "rank {seat}")?,
            None => f.write_str("a server")?,
        }
        write!(f, " (host {}, pid {})", Text(&self.host), self.pid)
    }
}

/// A process that has left a job or come to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChangedProcess {
    /// The rank that the process was started with, or `None` for a server.
    pub rank: Option<usize>,
    /// The name of its host.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
}

impl From<&Contact> for ChangedProcess {
    fn from(contact: &Contact) -> Self {
        Self { rank: contact.seat, host: contact.host.clone(), pid: contact.pid }
    }
}

/// One change of a job's members.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ViewChange {
    /// The number of the view that the change led to. A job starts with view 0.
    pub view: u32,
    /// How many ranks that view has.
    pub ranks: usize,
    /// The processes that died, froze or were cut off.
    pub lost: Vec<ChangedProcess>,
    /// The processes that left after a signal.
    pub left: Vec<ChangedProcess>,
    /// The processes that were taken in.
    pub joined: Vec<ChangedProcess>,
    /// Why the view before ended.
    pub reason: String,
    /// The seconds from the end of the view before until this one ran, once that is known.
    pub seconds: Option<f64>,
}

impl fmt::Display for ViewChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "view {} has {} rank(s)", self.view, self.ranks)?;
        if let Some(seconds) = self.seconds {
            write!(f, " after {seconds:.3} s")?;
        }
        let all = [(&self.lost, "was lost"), (&self.left, "left"), (&self.joined, "joined")];
        for (processes, what) in all {
            for ChangedProcess { rank, host, pid } in processes {
                let who = rank.map_or("a server".into(), |rank| format!("rank {rank}"));
                write!(f, "; {who} (host {}, pid {pid}) {what}", Text(host))?;
            }
        }
        // The cause numbers the ranks as the view before did, and not as they were started.
        write!(f, "; what ended view {}: {}", self.view.saturating_sub(1), Text(&self.reason))
    }
}

/// The settings that every view of a job has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct JobTerms {
    /// A random number that tells this job from others.
    pub id: u128,
    pub on_loss: OnLoss,
    /// The fewest ranks that may make a step. Under `OnLoss::Replace` that is all of them.
    pub ranks_min: usize,
    pub chunk_bytes: usize,
    pub min_compress_bytes: usize,
    pub encrypts: bool,
    pub uses_rdma: bool,
}

/// A view's members, and all else that an election decides.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ViewPlan {
    pub terms: JobTerms,
    pub number: u32,
    /// The ranks in order, and then the servers.
    pub members: Vec<Contact>,
    /// The member that runs the view's coordinator, and where. View 0 has the job's first address instead.
    pub coordinator: Option<(NodeId, SocketAddr)>,
    /// How many rounds the job had committed before this view.
    pub committed: u64,
    /// Where in their program the ranks wait for this view's joiners; see `Runtime::admit`.
    pub place_in_program: u64,
    /// The latest changes, the last of which led to this view.
    pub changes: Vec<ViewChange>,
    pub troubles: Troubles,
}

impl ViewPlan {
    pub fn ranks(&self) -> &[Contact] {
        &self.members[..self.members.partition_point(|member| member.seat.is_some())]
    }

    /// Whether the view has fewer ranks than may make a step.
    pub fn has_too_few_ranks(&self) -> bool {
        self.ranks().len() < self.terms.ranks_min
    }

    /// Whether the view has a rank that has made no round yet. The other ranks are then taking it in.
    pub fn has_waiting_joiner(&self) -> bool {
        let is_rank = |id| self.member(id).is_some_and(|member| member.seat.is_some());
        self.troubles.newcomers.iter().any(|&(id, since)| since == self.committed && is_rank(id))
    }

    pub fn member(&self, id: NodeId) -> Option<&Contact> {
        self.members.iter().find(|member| member.id == id)
    }
}

/// What has gone wrong again and again, so that a job does not try for ever.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Troubles {
    /// How many views in a row have ended before they ran.
    pub unformed_views: u32,
    /// The two members whose link ended the view before.
    pub broken_link: Option<[NodeId; 2]>,
    /// The joiners that have yet to take part in a step, each with `committed` of its first view.
    pub newcomers: Vec<(NodeId, u64)>,
    /// For each host, how many times in a row joiners from it were lost as newcomers.
    pub failed_joins: Vec<(String, u32)>,
    /// Once the job has ended, the ranks that took part in its last round and were lost afterwards, each
    /// with its rank in that round.
    pub lost_at_end: Vec<(usize, NodeId)>,
}

/// What a member says of itself once its view has ended. It does not change until the next view.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    /// How many rounds the member has applied.
    pub applied: u64,
    /// Whether it holds the whole result of the next round.
    pub holds: bool,
    /// Whether its program waits for joiners, and will give them the job's state.
    pub is_ready_for_joiners: bool,
    /// Where in its program it does so.
    pub place_in_program: u64,
    pub is_leaving: bool,
    pub has_formed: bool,
    /// Where it would run the next view's coordinator.
    pub offer: Option<SocketAddr>,
    /// The processes that have asked this member to take them in.
    pub candidates: Vec<Contact>,
}

/// What is known of why a view has ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cause {
    pub reason: String,
    /// The members that have been found silent or dead, and are hardly waited for.
    pub suspects: Vec<NodeId>,
    pub broken_link: Option<[NodeId; 2]>,
}

/// The number of one attempt to decide the next view. A higher one overrides a lower one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub attempt: u32,
    pub proposer: NodeId,
}

/// A host's vote on the view after one view, which is the state of an acceptor in Paxos.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Vote {
    /// The host accepts nothing under a lower ballot than this.
    pub promised: Ballot,
    pub accepted: Option<(Ballot, ViewPlan)>,
}

impl Vote {
    /// Promises `ballot`, and accepts a `plan` under it, unless a higher ballot has been promised.
    pub fn cast(&mut self, ballot: Ballot, plan: Option<&ViewPlan>) {
        if ballot >= self.promised {
            self.promised = ballot;
            if let Some(plan) = plan {
                self.accepted = Some((ballot, plan.clone()));
            }
        }
    }
}

/// A message between two processes, with its sender and the number of the sender's view.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Envelope {
    pub from: NodeId,
    pub reply_to: SocketAddr,
    pub view: u32,
    pub message: Message,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// The view has ended, and the receiver should propose the next.
    Call(Cause),
    Prepare(Ballot, Cause),
    /// Answers `Prepare` with the vote of the sender's host, if it has one.
    Promise(Ballot, Option<Box<Vote>>, Report),
    Accept(Ballot, Box<ViewPlan>),
    /// Answers `Accept` with the ballot that the sender's host has promised, and whether the host has
    /// accepted the plan.
    Accepted {
        ballot: Ballot,
        promised: Ballot,
        has_accepted: bool,
    },
    Decided(Box<ViewPlan>),
    /// The job is over, for this reason.
    Ended(Error),
    /// A process that is no member asks to be taken in.
    Knock(Contact),
}
