//! Who is in a job, and what its members have agreed on.

use std::sync::Arc;

use super::{MemberId, Peer, Roster};

/// The size of a chunk in a job that has a single member.
const ALONE_CHUNK_BYTES: usize = 64 << 10;

/// One fixed set of members, as one of them sees it. Everything that depends on who is in the job
/// is read from here.
#[derive(Clone)]
pub(crate) struct View {
    /// The number that distinguishes this view from the job's other views. Every frame carries it.
    pub number: u16,
    /// The member whose view this is.
    pub me: MemberId,
    pub roster: Arc<Roster>,
    /// How many lanes each member has.
    pub lanes: Vec<usize>,
    pub chunk_bytes: usize,
    /// Tensors that are smaller than this are not compressed.
    pub min_compress_bytes: usize,
}

impl View {
    /// The view of a job whose only member is one rank, which owns every chunk.
    pub fn alone() -> Self {
        Self {
            number: 0,
            me: 0,
            roster: Arc::new(Roster::new(1, &[0])),
            lanes: vec![1],
            chunk_bytes: ALONE_CHUNK_BYTES,
            min_compress_bytes: 0,
        }
    }

    /// The member and the lane that own the chunk at `position`, which counts chunks over all
    /// tensors laid end to end (the `TensorStream`).
    pub fn owner(&self, position: u64) -> Peer {
        let place = self.roster.place(position);
        Peer { member: place.owner, lane: place.lane(self.lanes[place.owner]) }
    }
}
