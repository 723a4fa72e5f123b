//! The memory that a host's ranks share, and the eventfds that wake them.
//!
//! It is one `memfd`, so nothing appears in `/dev/shm` and a crash leaves nothing behind. Each rank
//! has an area in it: a `ControlBlock`, a ring buffer through which large tensors are staged, and
//! an `EagerRing` for small tensors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};

use super::arena::{Arena, NeighbourArena};
use super::control_block::{ControlBlock, wake_sleepers};
use super::eager_ring::EagerRing;
use super::mapping::{Mapping, memory_file};
use crate::tensor::Span;

/// The most bytes of a chunk that are copied into a ring buffer as one unit. A ring buffer holds at
/// most 32 units of this size, so it stays in cache.
pub(crate) const PIECE_BYTES: usize = 64 << 10;

/// The size of a cache line. Each unit of data in a ring buffer for large tensors starts on a line,
/// and has one line of header before it.
pub(crate) const LINE_BYTES: usize = 64;

/// An eventfd that wakes the thread that polls it. It is polled edge-triggered, so it never needs
/// to be read.
pub(crate) struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn ring(&self) {
        // The write can only fail when the eventfd's counter is full, after 2^64 calls.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// This process's mapping of the host's shared memory. Its methods take a rank's index on the host.
pub(crate) struct Segment {
    mapping: Mapping,
    area_bytes: usize,
    ring_bytes: usize,
    doorbells: Vec<Doorbell>,
}

/// All the memory that a rank shares with its host's other ranks.
pub(crate) struct HostMemory {
    pub segment: Arc<Segment>,
    pub arena: Arc<Arena>,
    /// This rank's mappings of each rank's file of shared buffers (`Arena`), by that rank's index
    /// on the host.
    pub neighbour_arenas: Vec<NeighbourArena>,
}

impl HostMemory {
    /// How many file descriptors a host with `ranks` ranks shares, which is as many as `create`
    /// returns.
    pub fn descriptors(ranks: usize) -> usize {
        1 + 2 * ranks
    }

    /// Makes the descriptors that the leader hands to each rank: the host's shared memory
    /// (`Segment`), every rank's eventfd (`Doorbell`), and every rank's file of shared buffers
    /// (`Arena`).
    pub fn create(ranks: usize) -> io::Result<Vec<OwnedFd>> {
        let doorbells = (0..ranks).map(|_| Ok(Doorbell::new()?.0));
        let arenas = (0..ranks).map(|_| memory_file(0));
        [memory_file(Segment::bytes(ranks))].into_iter().chain(doorbells).chain(arenas).collect()
    }

    /// Maps the host's shared memory, from the descriptors that the leader made with `create`. `me`
    /// is this rank's index on the host.
    pub fn open(mut descriptors: Vec<OwnedFd>, me: usize) -> io::Result<Self> {
        let memory = descriptors.remove(0);
        let arenas = descriptors.split_off(descriptors.len() / 2);
        let ranks = arenas.len();
        let len = Segment::bytes(ranks);
        if rustix::fs::fstat(&memory)?.st_size as usize != len {
            return Err(io::Error::other("the leader's shared memory has the wrong size"));
        }
        let segment = Segment {
            mapping: Mapping::shared(&memory, 0..len)?,
            area_bytes: len / ranks,
            ring_bytes: Segment::ring_bytes(ranks),
            doorbells: descriptors.into_iter().map(Doorbell).collect(),
        };
        let arena = Arc::new(Arena::new(arenas[me].try_clone()?));
        let neighbour_arenas = arenas.into_iter().map(NeighbourArena::new).collect();
        Ok(Self { segment: Arc::new(segment), arena, neighbour_arenas })
    }
}

impl Segment {
    /// The size of a rank's ring buffer for large tensors. A rank copies into it the data that
    /// other ranks reduce, so it has room for four entries of `PIECE_BYTES` per rank of the host,
    /// up to 32 entries.
    fn ring_bytes(ranks: usize) -> usize {
        ((4 * ranks).min(32) * (LINE_BYTES + PIECE_BYTES))
            .next_multiple_of(align_of::<ControlBlock>())
    }

    /// The size of the whole segment, on a host with `ranks` ranks.
    fn bytes(ranks: usize) -> usize {
        let area = size_of::<ControlBlock>() + Self::ring_bytes(ranks) + EagerRing::bytes(ranks);
        ranks * area.next_multiple_of(align_of::<ControlBlock>())
    }

    fn area(&self, rank: usize) -> Span {
        self.mapping.span().slice(rank * self.area_bytes..(rank + 1) * self.area_bytes)
    }

    pub fn control_block(&self, rank: usize) -> &ControlBlock {
        // SAFETY: each area is page-aligned, mapped as long as `self` lives, and starts with a
        // `ControlBlock`. That type holds only atomics, for which any bits and any sharing are
        // valid.
        unsafe { &*self.area(rank).start().cast::<ControlBlock>() }
    }

    pub fn staging_ring(&self, rank: usize) -> Span {
        self.area(rank)
            .slice(size_of::<ControlBlock>()..size_of::<ControlBlock>() + self.ring_bytes)
    }

    /// The ring buffer through which `rank` sends small tensors.
    ///
    /// # Safety
    /// The returned `EagerRing` must not outlive the segment.
    pub unsafe fn eager_ring(&self, rank: usize) -> EagerRing {
        let start = size_of::<ControlBlock>() + self.ring_bytes;
        let ranks = self.doorbells.len();
        // SAFETY: this function requires the segment to outlive the `EagerRing`. This part of the
        // area is aligned, and has no other use.
        unsafe {
            EagerRing::new(self.area(rank).slice(start..start + EagerRing::bytes(ranks)), ranks)
        }
    }

    /// The indices of all the host's ranks but `me`.
    pub fn others(&self, me: usize) -> impl Iterator<Item = usize> + use<> {
        (0..self.doorbells.len()).filter(move |&rank| rank != me)
    }

    pub fn doorbell(&self, rank: usize) -> &Doorbell {
        &self.doorbells[rank]
    }

    /// Wakes each of `ranks` that sleeps, through its eventfd. Call it after publishing what they
    /// may wait for.
    pub fn wake(&self, ranks: impl Iterator<Item = usize>) {
        wake_sleepers(ranks, |rank| self.control_block(rank), |rank| self.doorbells[rank].ring());
    }
}
