//! The memory that a host's ranks share, and the eventfds that wake them.
//!
//! It is one `memfd`, so nothing appears in `/dev/shm` and a crash leaves nothing behind. Each rank
//! has an area in it: a `ControlBlock`, a ring buffer through which large tensors are staged, and
//! an `EagerRing` for small tensors. The `PairRing`s follow the last area, and the file ends with
//! the `RingSize` that the leader has chosen.
//!
//! A group has a segment of its own, with an area for each of its ranks on this host. It lies in
//! the arena of the first of them, and uses the job's eventfds, so it takes no descriptor.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};

use super::arena::{Arena, NeighbourArena};
use super::control_block::{ControlBlock, wake_sleepers};
use super::eager_ring::EagerRing;
use super::pair_ring::PairRing;
use super::ring_size::RingSize;
use crate::compute::LINE_BYTES;
use crate::tensor::Span;
use crate::tensor::mapping::{Mapping, memory_file};

/// The most bytes of a chunk that are copied into a ring buffer as one unit.
pub(crate) const PIECE_BYTES: usize = 64 << 10;

/// What each unit of data takes in a ring buffer for large tensors, besides its own bytes: a line of
/// header, and a line within which the data may start.
pub(crate) const SLOT_OVERHEAD_BYTES: usize = 2 * LINE_BYTES;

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
    ring_size: RingSize,
    ranks: usize,
    waking: Waking,
}

/// How the ranks of a segment are woken.
enum Waking {
    /// The segment is the whole job's, and has each rank's eventfd.
    Doorbells(Vec<Doorbell>),
    /// The segment is a group's. The list has each rank's index in the whole job's segment.
    Through(Arc<Segment>, Vec<usize>),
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
    pub fn create(ranks: usize, ring_size: RingSize) -> io::Result<Vec<OwnedFd>> {
        let (len, trailer) =
            (Segment::job_bytes(ranks, ring_size), ring_size.encode().to_ne_bytes());
        let memory = memory_file(len + trailer.len())?;
        rustix::io::pwrite(&memory, &trailer, len as u64)?;
        let doorbells = (0..ranks).map(|_| Ok(Doorbell::new()?.0));
        let arenas = (0..ranks).map(|_| memory_file(0));
        [Ok(memory)].into_iter().chain(doorbells).chain(arenas).collect()
    }

    /// Maps the host's shared memory, from the descriptors that the leader made with `create`. `me`
    /// is this rank's index on the host.
    pub fn open(mut descriptors: Vec<OwnedFd>, me: usize) -> io::Result<Self> {
        let memory = descriptors.remove(0);
        let arenas = descriptors.split_off(descriptors.len() / 2);
        let ranks = arenas.len();
        let mut trailer = [0; size_of::<u32>()];
        let len = (rustix::fs::fstat(&memory)?.st_size as usize).saturating_sub(trailer.len());
        rustix::io::pread(&memory, &mut trailer, len as u64)?;
        let ring_size = RingSize::decode(u32::from_ne_bytes(trailer))
            .filter(|&ring_size| Segment::job_bytes(ranks, ring_size) == len)
            .ok_or_else(|| io::Error::other("the leader's shared memory has the wrong size"))?;
        let waking = Waking::Doorbells(descriptors.into_iter().map(Doorbell).collect());
        let segment = Segment::new(Mapping::shared(&memory, 0..len)?, ranks, ring_size, waking);
        let arena = Arc::new(Arena::new(arenas[me].try_clone()?));
        let neighbour_arenas = arenas.into_iter().map(NeighbourArena::new).collect();
        Ok(Self { segment: Arc::new(segment), arena, neighbour_arenas })
    }

    /// Maps the shared memory of a group. `indices` has the index on this host of each of the
    /// group's ranks here, and the memory lies at `offset` in the arena of the first of them.
    pub fn of_group(&self, indices: Vec<usize>, offset: usize) -> io::Result<Self> {
        let ranks = indices.len();
        let mapping = self.neighbour_arenas[indices[0]].map(offset, self.group_bytes(ranks))?;
        let neighbour_arenas = indices.iter().map(|&i| self.neighbour_arenas[i].share()).collect();
        let waking = Waking::Through(self.segment.clone(), indices);
        let segment = Segment::new(mapping, ranks, self.segment.ring_size, waking);
        Ok(Self { segment: Arc::new(segment), arena: self.arena.clone(), neighbour_arenas })
    }

    /// The size of the shared memory of a group that has `ranks` ranks on this host.
    pub fn group_bytes(&self, ranks: usize) -> usize {
        Segment::bytes(ranks, self.segment.ring_size)
    }

    /// Another handle on the same memory.
    pub fn share(&self) -> Self {
        let neighbour_arenas = self.neighbour_arenas.iter().map(NeighbourArena::share).collect();
        Self { segment: self.segment.clone(), arena: self.arena.clone(), neighbour_arenas }
    }
}

impl Segment {
    fn new(mapping: Mapping, ranks: usize, ring_size: RingSize, waking: Waking) -> Self {
        let area_bytes = Self::bytes(ranks, ring_size) / ranks;
        let ring_bytes = Self::ring_bytes(ranks, ring_size);
        Self { mapping, area_bytes, ring_bytes, ring_size, ranks, waking }
    }

    /// The bytes of a rank's ring buffer for large tensors.
    fn ring_bytes(ranks: usize, ring_size: RingSize) -> usize {
        (ring_size.pieces(ranks) * (SLOT_OVERHEAD_BYTES + PIECE_BYTES))
            .next_multiple_of(align_of::<ControlBlock>())
    }

    /// How much of a ring buffer for large tensors is used while one thread does all the work.
    pub fn ring_bytes_for_one_thread(&self) -> usize {
        Self::ring_bytes(self.ranks, self.ring_size.for_one_thread())
    }

    /// The size of the whole job's segment, on a host with `ranks` ranks.
    fn job_bytes(ranks: usize, ring_size: RingSize) -> usize {
        Self::bytes(ranks, ring_size) + ranks * ranks * PairRing::bytes(ranks)
    }

    /// The size of the areas of `ranks` ranks, which is all of a group's segment.
    fn bytes(ranks: usize, ring_size: RingSize) -> usize {
        let rings = Self::ring_bytes(ranks, ring_size) + EagerRing::bytes(ranks);
        ranks * (size_of::<ControlBlock>() + rings).next_multiple_of(align_of::<ControlBlock>())
    }

    #[inline]
    fn area(&self, rank: usize) -> Span {
        self.mapping.span().slice(rank * self.area_bytes..(rank + 1) * self.area_bytes)
    }

    #[inline]
    pub fn control_block(&self, rank: usize) -> &ControlBlock {
        // SAFETY: each area is page-aligned, mapped as long as `self` lives, and starts with a
        // `ControlBlock`. That type holds only atomics, for which any bits and any sharing are
        // valid.
        unsafe { &*self.area(rank).start().cast::<ControlBlock>() }
    }

    #[inline]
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
        let ranks = self.ranks;
        // SAFETY: this function requires the segment to outlive the `EagerRing`. This part of the
        // area is aligned, and has no other use.
        unsafe {
            EagerRing::new(self.area(rank).slice(start..start + EagerRing::bytes(ranks)), ranks)
        }
    }

    /// The ring buffer through which rank `from` sends messages to rank `to`. Only the whole job's
    /// segment has these.
    ///
    /// # Safety
    /// The ring must not outlive the segment. Only `from` may write to it, and only `to` may read.
    pub unsafe fn pair_ring(&self, from: usize, to: usize) -> PairRing {
        let bytes = PairRing::bytes(self.ranks);
        let start = self.ranks * self.area_bytes + (from * self.ranks + to) * bytes;
        // SAFETY: the range is aligned and has no other use, and this function requires the rest.
        unsafe { PairRing::new(self.mapping.span().slice(start..start + bytes)) }
    }

    /// The segment of the whole job, and the index there of this segment's `rank`.
    #[inline]
    pub fn in_job(&self, rank: usize) -> (&Self, usize) {
        match &self.waking {
            Waking::Doorbells(_) => (self, rank),
            Waking::Through(job, indices) => (job, indices[rank]),
        }
    }

    /// The indices of all the host's ranks but `me`.
    #[inline]
    pub fn others(&self, me: usize) -> impl Iterator<Item = usize> + use<> {
        (0..self.ranks).filter(move |&rank| rank != me)
    }

    pub fn doorbell(&self, rank: usize) -> &Doorbell {
        match &self.waking {
            Waking::Doorbells(doorbells) => &doorbells[rank],
            Waking::Through(job, indices) => job.doorbell(indices[rank]),
        }
    }

    /// Wakes each of `ranks` that sleeps, through its eventfd. Call it after publishing what they
    /// may wait for.
    #[inline]
    pub fn wake(&self, ranks: impl Iterator<Item = usize>) {
        let block_of = |rank| {
            let (job, index) = self.in_job(rank);
            job.control_block(index)
        };
        wake_sleepers(ranks, block_of, |rank| self.doorbell(rank).ring());
    }
}
