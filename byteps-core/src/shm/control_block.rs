//! The atomics through which a rank tells its neighbours how far it has come, and whether it sleeps.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crossbeam_utils::CachePadded;

use super::signal_ring::SignalRing;
use super::{AtomicU64, fence};
use crate::tensor::device::CommunicatorId;

/// One of the three steps that a rank takes with each piece in `engine/stages/staging`. Its position
/// counts the bytes that have passed through the staging ring.
#[derive(Clone, Copy)]
pub(crate) enum Cursor {
    Staged,
    Carried,
    Drained,
}

/// The start of one rank's area in the host's shared memory. All zeros are its initial state.
#[repr(C, align(4096))]
pub(crate) struct ControlBlock {
    cursors: CachePadded<[AtomicU64; 3]>,
    asleep: CachePadded<AtomicU64>,
    is_aborting: AtomicU8,
    communicator_id: [AtomicU8; size_of::<CommunicatorId>()],
    pub to_leader: SignalRing,
    pub from_leader: SignalRing,
}

impl ControlBlock {
    pub fn cursor(&self, cursor: Cursor) -> u64 {
        self.cursors[cursor as usize].load(Acquire)
    }

    /// Moves a cursor, which publishes all that this rank has written before.
    pub fn advance(&self, cursor: Cursor, position: u64) {
        self.cursors[cursor as usize].store(position, Release);
    }

    /// Stores the id of the host's NCCL communicator. The leader's next signal publishes it.
    pub fn set_communicator_id(&self, id: CommunicatorId) {
        self.communicator_id.iter().zip(id).for_each(|(place, byte)| place.store(byte, Relaxed));
    }

    pub fn communicator_id(&self) -> CommunicatorId {
        self.communicator_id.each_ref().map(|byte| byte.load(Relaxed))
    }

    /// Says that this rank is about to abort its NCCL communicator.
    pub fn set_aborting(&self) {
        self.is_aborting.store(1, SeqCst);
    }

    pub fn is_aborting(&self) -> bool {
        self.is_aborting.load(SeqCst) != 0
    }

    /// Says whether neighbours must ring this rank's doorbell. After saying so, the rank must look
    /// for work once more before it sleeps.
    pub fn set_asleep(&self, asleep: bool) {
        self.asleep.store(asleep.into(), Relaxed);
        fence(SeqCst);
    }
}

/// Calls `ring` with those of `ranks` that sleep, and clears their flags. The fences here and in
/// `set_asleep` ensure that the sleeper sees what was published before this call, or this call sees
/// the sleeper.
#[inline]
pub(super) fn wake_sleepers<'a>(
    ranks: impl Iterator<Item = usize>,
    block_of: impl Fn(usize) -> &'a ControlBlock,
    ring: impl Fn(usize),
) {
    fence(SeqCst);
    for rank in ranks {
        let asleep = &block_of(rank).asleep;
        if asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0 {
            ring(rank);
        }
    }
}
