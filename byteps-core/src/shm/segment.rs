//! The memory that a host's ranks share, and the doorbells that wake them.
//!
//! It is one `memfd`, so nothing appears in `/dev/shm` and a crash leaves nothing behind. Each rank
//! has a `ControlBlock` of atomics, followed by a staging ring for tensor data and a ring of parcels.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64, fence};

use rustix::event::{EventfdFlags, eventfd};

use super::arena::{Arena, NeighbourArena};
use super::eager_ring::EagerRing;
use super::mapping::{Mapping, memory_file};
use crate::collective::host_log::SignalWords;
use crate::tensor::Span;
use crate::tensor::device::CommunicatorId;

/// The most data staged at a time. With a few of these per ring, the ring stays in cache.
pub(crate) const PIECE_BYTES: usize = 64 << 10;

/// Pieces start on cache lines, and each has one line of header.
pub(crate) const LINE_BYTES: usize = 64;

const SIGNALS: u64 = 256;

/// A reader tells the writer how far it is once in this many signals.
const SIGNALS_PER_RECEIPT: u64 = 64;

/// Two cache lines to itself, since processors fetch them in pairs.
#[repr(C, align(128))]
struct Apart<T>(T);

/// The first word is the signal's number plus one, and is written last.
#[repr(C, align(64))]
struct SignalSlot([AtomicU64; 8]);

/// Signals from one rank to one other.
#[repr(C)]
pub(crate) struct SignalRing {
    receipt: Apart<AtomicU64>,
    slots: [SignalSlot; SIGNALS as usize],
}

/// How far a rank has come through the pieces of the log, as positions in the staging stream.
#[derive(Clone, Copy)]
pub(crate) enum Cursor {
    Staged,
    Carried,
    Drained,
}

#[repr(C, align(4096))]
pub(crate) struct ControlBlock {
    cursors: Apart<[AtomicU64; 3]>,
    asleep: Apart<AtomicU64>,
    is_aborting: AtomicU8,
    communicator_id: [AtomicU8; size_of::<CommunicatorId>()],
    pub to_leader: SignalRing,
    pub from_leader: SignalRing,
}

impl ControlBlock {
    pub fn cursor(&self, cursor: Cursor) -> u64 {
        self.cursors.0[cursor as usize].load(Acquire)
    }

    pub fn advance(&self, cursor: Cursor, position: u64) {
        self.cursors.0[cursor as usize].store(position, Release);
    }

    /// The signal that the leader writes next is what publishes it.
    pub fn set_communicator_id(&self, id: CommunicatorId) {
        self.communicator_id.iter().zip(id).for_each(|(place, byte)| place.store(byte, Relaxed));
    }

    pub fn communicator_id(&self) -> CommunicatorId {
        self.communicator_id.each_ref().map(|byte| byte.load(Relaxed))
    }

    /// Says that this rank is about to abort its communicator.
    pub fn set_aborting(&self) {
        self.is_aborting.store(1, SeqCst);
    }

    pub fn is_aborting(&self) -> bool {
        self.is_aborting.load(SeqCst) != 0
    }

    /// After saying that it sleeps, a rank must look for work once more before it does.
    pub fn set_asleep(&self, asleep: bool) {
        self.asleep.0.store(asleep.into(), Relaxed);
        fence(SeqCst);
    }
}

/// The writer and the reader each count their own signals, and pass that count in.
impl SignalRing {
    pub fn has_room(&self, written: u64) -> bool {
        written < self.receipt.0.load(Acquire) + SIGNALS
    }

    /// There must be room.
    pub fn write(&self, written: &mut u64, words: SignalWords) {
        let [number, slot @ ..] = &self.slots[(*written % SIGNALS) as usize].0;
        slot.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        *written += 1;
        number.store(*written, Release);
    }

    /// The next signal, and whether taking it made room that the writer may be waiting for.
    pub fn read(&self, read: &mut u64) -> Option<(SignalWords, bool)> {
        let [number, slot @ ..] = &self.slots[(*read % SIGNALS) as usize].0;
        if number.load(Acquire) != *read + 1 {
            return None;
        }
        let words = slot.each_ref().map(|word| word.load(Relaxed));
        *read += 1;
        let made_room = read.is_multiple_of(SIGNALS_PER_RECEIPT);
        if made_room {
            self.receipt.0.store(*read, Release);
        }
        Some((words, made_room))
    }
}

/// Wakes whoever polls it. It is watched edge-triggered, so it never needs to be read.
pub(crate) struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn ring(&self) {
        // This can only fail after 2^64 rings.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(crate) struct Segment {
    mapping: Mapping,
    area_bytes: usize,
    ring_bytes: usize,
    doorbells: Vec<Doorbell>,
}

/// All that a rank shares with its neighbours.
pub(crate) struct HostMemory {
    pub segment: Arc<Segment>,
    pub arena: Arc<Arena>,
    /// By local index.
    pub views: Vec<NeighbourArena>,
}

impl HostMemory {
    pub fn descriptors(ranks: usize) -> usize {
        1 + 2 * ranks
    }

    /// What the leader hands to each rank: the segment, every rank's doorbell, every rank's arena.
    pub fn create(ranks: usize) -> io::Result<Vec<OwnedFd>> {
        let doorbells = (0..ranks).map(|_| Ok(Doorbell::new()?.0));
        let arenas = (0..ranks).map(|_| memory_file(0));
        [memory_file(Segment::bytes(ranks))].into_iter().chain(doorbells).chain(arenas).collect()
    }

    /// `me` is this rank's local index.
    pub fn open(mut descriptors: Vec<OwnedFd>, me: usize) -> io::Result<Self> {
        let memory = descriptors.remove(0);
        let arenas = descriptors.split_off(descriptors.len() / 2);
        let (ranks, len) = (arenas.len(), Segment::bytes(arenas.len()));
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
        let views = arenas.into_iter().map(NeighbourArena::new).collect();
        Ok(Self { segment: Arc::new(segment), arena, views })
    }
}

impl Segment {
    /// A rank stages the pieces that others carry, so this is room for about four per carrier.
    fn ring_bytes(ranks: usize) -> usize {
        ((4 * ranks).min(32) * (LINE_BYTES + PIECE_BYTES))
            .next_multiple_of(align_of::<ControlBlock>())
    }

    fn bytes(ranks: usize) -> usize {
        let area = size_of::<ControlBlock>() + Self::ring_bytes(ranks) + EagerRing::bytes(ranks);
        ranks * area.next_multiple_of(align_of::<ControlBlock>())
    }

    fn area(&self, rank: usize) -> Span {
        self.mapping.span().slice(rank * self.area_bytes..(rank + 1) * self.area_bytes)
    }

    pub fn board(&self, rank: usize) -> &ControlBlock {
        // SAFETY: each area is page-aligned, mapped as long as `self` lives, and starts with a
        // board. A board is all atomics, for which any bits and any sharing are valid.
        unsafe { &*self.area(rank).start().cast::<ControlBlock>() }
    }

    pub fn ring(&self, rank: usize) -> Span {
        self.area(rank)
            .slice(size_of::<ControlBlock>()..size_of::<ControlBlock>() + self.ring_bytes)
    }

    /// # Safety
    /// The ring must not outlive the segment.
    pub unsafe fn eager_ring(&self, rank: usize) -> EagerRing {
        let (start, ranks) = (size_of::<ControlBlock>() + self.ring_bytes, self.doorbells.len());
        // SAFETY: the caller's promise; this part of the area is aligned, and has no other use.
        unsafe {
            EagerRing::new(self.area(rank).slice(start..start + EagerRing::bytes(ranks)), ranks)
        }
    }

    /// The local indices of all ranks but one.
    pub fn others(&self, me: usize) -> impl Iterator<Item = usize> + use<> {
        (0..self.doorbells.len()).filter(move |&rank| rank != me)
    }

    pub fn doorbell(&self, rank: usize) -> &Doorbell {
        &self.doorbells[rank]
    }

    /// Rings for those of `ranks` that sleep. With the fence in `set_asleep`, either the sleeper
    /// sees what was published before this call, or this call sees the sleeper.
    pub fn wake(&self, ranks: impl Iterator<Item = usize>) {
        fence(SeqCst);
        for rank in ranks {
            let asleep = &self.board(rank).asleep.0;
            if asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0 {
                self.doorbells[rank].ring();
            }
        }
    }
}
