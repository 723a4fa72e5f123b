//! Groups of collectives, and what they do when their stream reaches them.

use super::arithmetic::DataType;
use crate::machine::{Machine, Memory, Span, require};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CollectiveKind {
    AllReduce,
    Reduce { root: usize },
    Broadcast { root: usize },
    AllGather,
}

pub(super) struct Collective {
    pub kind: CollectiveKind,
    pub count: usize,
    pub data_type: DataType,
    /// The scalar of a pre-multiplied sum.
    pub factor: Option<Vec<u8>>,
    /// The input buffer. In a broadcast only the root has one.
    pub send: Option<Span>,
    /// The output buffer. In a reduce only the root has one.
    pub receive: Option<Span>,
}

impl Collective {
    /// Describes everything about the call that must be the same on every rank.
    fn describe(&self) -> String {
        let scaled = if self.factor.is_some() { ", pre-multiplied" } else { "" };
        format!("{:?} of {} {}{scaled}", self.kind, self.count, self.data_type.name)
    }

    fn touches(&self, span: Span) -> bool {
        [self.send, self.receive].into_iter().flatten().any(|own| own.overlaps(span))
    }

    /// Whether either call writes what the other uses, which is not allowed: the calls of a group
    /// run in any order.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.receive.is_some_and(|span| other.touches(span))
            || other.receive.is_some_and(|span| self.touches(span))
    }

    fn contribution(&self, memory: &mut Memory) -> Vec<u8> {
        let mut bytes = self.send.map_or(Vec::new(), |span| memory.bytes(span).to_vec());
        if let Some(factor) = &self.factor {
            (self.data_type.multiply)(&mut bytes, factor);
        }
        bytes
    }

    /// Computes the call's output. A sum goes round the ranks from `first`, since NCCL promises no
    /// order.
    fn result(&self, mut contributions: Vec<&[u8]>, first: usize) -> Vec<u8> {
        match self.kind {
            CollectiveKind::Broadcast { root } => contributions[root].to_vec(),
            CollectiveKind::AllGather => contributions.concat(),
            CollectiveKind::AllReduce | CollectiveKind::Reduce { .. } => {
                contributions.rotate_left(first);
                let mut sum = contributions[0].to_vec();
                for next in &contributions[1..] {
                    (self.data_type.add)(&mut sum, next);
                }
                sum
            }
        }
    }
}

/// The calls between a `ncclGroupStart` and its `ncclGroupEnd`, or one call outside them.
pub(crate) struct Group {
    pub(super) communicator: usize,
    pub(super) stream: usize,
    /// How many groups the communicator had before this one.
    pub(super) number: u64,
    pub(super) calls: Vec<Collective>,
}

impl Group {
    /// Returns what peers receive from a kernel that is aborted: valid flags over stale data.
    pub(super) fn stale(&self) -> Vec<Vec<u8>> {
        let data = self.calls.iter().map(|call| vec![0x42; call.count * call.data_type.size]);
        [self.describe().into_bytes()].into_iter().chain(data).collect()
    }

    pub fn touches(&self, span: Span) -> bool {
        self.calls.iter().any(|call| call.touches(span))
    }

    fn describe(&self) -> String {
        self.calls.iter().map(Collective::describe).collect::<Vec<_>>().join("; ")
    }
}

impl Machine {
    /// Runs a group that its stream has reached. Returns false while the group waits for a rank.
    pub fn run_collectives(&mut self, group: &Group) -> bool {
        let Some(comm) = self.communicators.get_mut(&group.communicator) else {
            // After an abort the kernels exit, and the stream goes on as if all were well.
            for span in group.calls.iter().filter_map(|call| call.receive) {
                self.memory.fill_with_garbage(span);
            }
            return true;
        };
        if comm.error.is_some() || comm.finished != group.number {
            return false;
        }
        let posted = (group.number + 1) as u8;
        if comm.row.posted != posted {
            let mut parts = vec![group.describe().into_bytes()];
            parts.extend(group.calls.iter().map(|call| call.contribution(&mut self.memory)));
            comm.board.post(comm.rank, group.number, &parts);
            comm.row.posted = posted;
            comm.publish();
        }
        if comm.board.rows().iter().any(|row| row.posted == group.number as u8) {
            return false;
        }
        let posts: Vec<_> =
            (0..comm.size).map(|rank| comm.board.read(rank, group.number)).collect();
        let own = group.describe();
        for (rank, post) in posts.iter().enumerate() {
            let theirs = String::from_utf8_lossy(&post[0]);
            require!(
                theirs == own,
                "group {} differs between ranks: [{own}] on NCCL rank {}, [{theirs}] on {rank}",
                group.number,
                comm.rank
            );
        }
        for (index, call) in group.calls.iter().enumerate() {
            let Some(span) = call.receive else { continue };
            let contributions = posts.iter().map(|post| &post[index + 1][..]).collect();
            let result = call.result(contributions, (group.number as usize + index) % comm.size);
            self.memory.bytes(span).copy_from_slice(&result);
        }
        comm.finished += 1;
        true
    }
}
