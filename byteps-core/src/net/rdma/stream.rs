//! A stream of bytes in each direction over one queue pair.
//!
//! Each end has a registered *ring* into which the other writes. The byte at position `p` of the stream lies
//! at `p % RING_BYTES`. A write's completion tells the receiver how many bytes have come. Bytes that are not
//! in registered memory are first copied to the same offset of the sender's *staging* ring.
//!
//! The immediate value of each write is a `Credit` for the other direction. So a sender never overwrites what
//! has not been read, and never finds the receiver without a receive request.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::adapter::{Adapter, LocalKey};
use super::library::Owned;
use super::queue_pair::{Completion, QueuePair, QueuePairAddress, RANGES_MAX, RemoteMemory};
use super::sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE, ibv_mr, ibv_sge};
use crate::tensor::Span;
use crate::tensor::registrable::Pages;

/// The size of a ring. It covers 80 µs of a link with 100 Gbit/s.
const RING_BYTES: usize = 1 << 20;

/// The most bytes in one write, so that the receiver copies one part of its ring while the next arrives.
const WRITE_BYTES_MAX: usize = RING_BYTES / 4;

/// The most writes that a sender may have made without getting credit for them.
const WRITES_MAX: usize = 256;

/// A receiver that has nothing to write sends a note once it owes this part of the bytes or of the writes
/// that a sender may have under way.
const NOTE_DIVISOR: usize = 4;

/// The most notes that can wait at a sender: those for bytes, those for writes, and the first one.
const NOTES_MAX: usize = 2 * NOTE_DIVISOR + 1;

/// How far a receiver has come. An immediate value holds the low bits of both counts.
#[derive(Clone, Copy, Default)]
struct Credit {
    /// How many bytes it has read from its ring.
    bytes: u64,
    /// How many writes it has been told of, each of which has got a new receive request.
    writes: u64,
}

impl Credit {
    const BYTE_BITS: u32 = 23;
    const BYTE_MASK: u64 = (1 << Self::BYTE_BITS) - 1;
    const WRITE_MASK: u64 = (u32::MAX >> Self::BYTE_BITS) as u64;

    fn encode(self) -> u32 {
        (self.writes << Self::BYTE_BITS | self.bytes & Self::BYTE_MASK) as u32
    }

    /// Returns the first credit from this one on that has this encoding.
    fn advanced_to(self, immediate: u32) -> Self {
        let advance = |count: u64, low: u64, mask: u64| count + (low.wrapping_sub(count) & mask);
        let immediate = u64::from(immediate);
        Self {
            bytes: advance(self.bytes, immediate, Self::BYTE_MASK),
            writes: advance(self.writes, immediate >> Self::BYTE_BITS, Self::WRITE_MASK),
        }
    }
}

const _: () =
    assert!(RING_BYTES as u64 <= Credit::BYTE_MASK && WRITES_MAX as u64 <= Credit::WRITE_MASK);

/// What the other end must know to connect to a stream.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct StreamAddress {
    queue_pair: QueuePairAddress,
    ring: RemoteMemory,
}

struct Ring {
    /// It is dropped before the `pages`.
    region: Owned<ibv_mr>,
    pages: Pages,
    _adapter: Arc<Adapter>,
}

impl Ring {
    fn new(adapter: &Arc<Adapter>, access: c_int) -> io::Result<Self> {
        let pages = Pages::new(RING_BYTES)?;
        // SAFETY: the order of the fields drops the region before the pages and the adapter.
        let region = unsafe { adapter.register(pages.span(), access)? };
        Ok(Self { region, pages, _adapter: adapter.clone() })
    }

    /// The ring's memory for up to `len` bytes from `position` on. It ends where the ring does.
    fn span_at(&self, position: u64, len: usize) -> Span {
        let offset = position as usize % RING_BYTES;
        self.pages.span().slice(offset..RING_BYTES.min(offset + len))
    }
}

/// A write or a note that the adapter has not finished.
struct Unfinished {
    /// The stream's position at its start.
    position: u64,
    /// Whether it reads the caller's memory.
    is_in_place: bool,
}

/// One end of the two streams. Call `handle_event` whenever its descriptor is readable.
pub(crate) struct RdmaStream {
    /// It is dropped first, which ends the adapter's use of the rings.
    queue_pair: QueuePair,
    ring: Ring,
    staging: Ring,
    peer_ring: RemoteMemory,
    /// How many bytes and writes this end has sent, and how many the peer has given credit for.
    sent: Credit,
    credited: Credit,
    unfinished: VecDeque<Unfinished>,
    /// How many bytes have arrived in `ring`.
    arrived: u64,
    /// How far this end has come as a receiver, and what it has last told the peer of that.
    taken: Credit,
    announced: Credit,
}

impl AsFd for RdmaStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue_pair.as_fd()
    }
}

impl RdmaStream {
    pub(super) fn new(adapter: &Arc<Adapter>) -> io::Result<Self> {
        Ok(Self {
            ring: Ring::new(adapter, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)?,
            staging: Ring::new(adapter, IBV_ACCESS_LOCAL_WRITE)?,
            queue_pair: QueuePair::new(adapter.clone(), WRITES_MAX, WRITES_MAX + NOTES_MAX)?,
            peer_ring: RemoteMemory::default(),
            sent: Credit::default(),
            credited: Credit::default(),
            unfinished: VecDeque::with_capacity(WRITES_MAX),
            arrived: 0,
            taken: Credit::default(),
            announced: Credit::default(),
        })
    }

    pub(super) fn address(&self) -> StreamAddress {
        let address = self.ring.pages.span().start().addr() as u64;
        let ring = RemoteMemory { address, key: self.ring.region.fields().rkey, padding: 0 };
        StreamAddress { queue_pair: self.queue_pair.address(), ring }
    }

    pub(super) fn connect(&mut self, peer: &StreamAddress) -> io::Result<()> {
        self.peer_ring = peer.ring;
        self.queue_pair.connect(&peer.queue_pair)
    }

    /// Takes note of all that the adapter has done. Afterwards there may be bytes to receive, and room to send.
    pub fn handle_event(&mut self) -> io::Result<()> {
        self.queue_pair.rearm()?;
        self.queue_pair.poll(|completion| {
            let Completion::Received { bytes, immediate } = completion else {
                self.unfinished.pop_front();
                return Ok(());
            };
            self.arrived += bytes as u64;
            self.taken.writes += u64::from(bytes > 0);
            self.credited = self.credited.advanced_to(immediate);
            let is_possible = self.arrived - self.announced.bytes <= RING_BYTES as u64
                && self.credited.bytes <= self.sent.bytes
                && self.credited.writes <= self.sent.writes;
            if is_possible { Ok(()) } else { Err(self.queue_pair.failure("got a garbled message")) }
        })?;
        self.give_credit()
    }

    /// Fills the `outputs` in turn with the bytes that have arrived, and returns their number.
    pub fn receive(&mut self, outputs: [&mut [u8]; 2]) -> io::Result<usize> {
        let before = self.taken.bytes;
        for mut output in outputs {
            while !output.is_empty() && self.taken.bytes < self.arrived {
                let available = (self.arrived - self.taken.bytes) as usize;
                let source = self.ring.span_at(self.taken.bytes, available.min(output.len()));
                let (filled, rest) = output.split_at_mut(source.len());
                // SAFETY: these bytes have arrived, and the peer has no credit to write there again.
                filled.copy_from_slice(unsafe { source.bytes() });
                self.taken.bytes += source.len() as u64;
                output = rest;
            }
        }
        self.give_credit()?;
        Ok((self.taken.bytes - before) as usize)
    }

    /// Sends a note if the peer may soon run out of credit.
    fn give_credit(&mut self) -> io::Result<()> {
        let is_due = self.taken.bytes - self.announced.bytes >= (RING_BYTES / NOTE_DIVISOR) as u64
            || self.taken.writes - self.announced.writes >= (WRITES_MAX / NOTE_DIVISOR) as u64;
        if is_due && self.unfinished.len() < WRITES_MAX { self.send_note() } else { Ok(()) }
    }

    pub(super) fn send_note(&mut self) -> io::Result<()> {
        // SAFETY: a note reads no memory.
        unsafe { self.post(&mut [], false) }
    }

    /// Whether all that this end has sent has reached the peer.
    pub(super) fn has_finished_sending(&self) -> bool {
        self.unfinished.is_empty()
    }

    /// Whether the adapter may still read, in the caller's memory, any of the first `count` bytes sent.
    pub fn is_reading_first(&self, count: u64) -> bool {
        let mut earlier = self.unfinished.iter().take_while(|write| write.position < count);
        earlier.any(|write| write.is_in_place)
    }

    /// Sends as many of the bytes as there is room for, and returns their number. A slice is copied unless
    /// `key_of` its index returns a key.
    ///
    /// # Safety
    /// A slice with a key must be registered under it. It must stay so, and unwritten, for as long as
    /// `is_reading_first` covers it and this stream is alive.
    pub unsafe fn send(
        &mut self,
        slices: &[IoSlice<'_>],
        key_of: impl Fn(usize) -> Option<LocalKey>,
    ) -> io::Result<usize> {
        let before = self.sent.bytes;
        let mut write = Gather::default();
        for (index, slice) in slices.iter().enumerate() {
            let (mut rest, key) = (Span::read_only(slice), key_of(index));
            while rest.len() > 0 {
                let room = self.room_in_next_write() - write.bytes;
                if room == 0 && write.bytes == 0 {
                    return Ok((self.sent.bytes - before) as usize);
                }
                if room == 0 || !write.has_range_for(key) {
                    // SAFETY: the ranges are the caller's slices, and parts of `staging`.
                    unsafe { self.post(&mut write.ranges[..write.count], write.is_in_place)? };
                    write = Gather::default();
                    continue;
                }
                let piece = rest.slice(0..rest.len().min(room));
                rest = rest.slice(piece.len()..rest.len());
                if let Some(key) = key {
                    write.add_in_place(piece, key);
                    continue;
                }
                let copy = self.staging.span_at(self.sent.bytes + write.bytes as u64, piece.len());
                // SAFETY: `room_in_next_write` leaves out what unfinished writes read from `staging`.
                unsafe { copy.copy_from(piece) };
                write.add_staged(copy, self.staging.region.fields().lkey);
            }
        }
        if write.bytes > 0 {
            // SAFETY: the ranges are the caller's slices, and parts of `staging`.
            unsafe { self.post(&mut write.ranges[..write.count], write.is_in_place)? };
        }
        Ok((self.sent.bytes - before) as usize)
    }

    /// How many bytes the next write may have. A place in the rings is free once the peer has read it, and the
    /// adapter has finished the write that used it.
    fn room_in_next_write(&self) -> usize {
        let has_writes = self.sent.writes - self.credited.writes < WRITES_MAX as u64;
        if !has_writes || self.unfinished.len() == WRITES_MAX {
            return 0;
        }
        let finished = self.unfinished.front().map_or(self.sent.bytes, |oldest| oldest.position);
        let free = RING_BYTES - (self.sent.bytes - finished.min(self.credited.bytes)) as usize;
        self.staging.span_at(self.sent.bytes, free.min(WRITE_BYTES_MAX)).len()
    }

    /// Starts a write of the `ranges` at the stream's end, or a note if there are none.
    ///
    /// # Safety
    /// As for `QueuePair::post`.
    unsafe fn post(&mut self, ranges: &mut [ibv_sge], is_in_place: bool) -> io::Result<()> {
        let position = self.sent.bytes;
        let address = self.peer_ring.address.wrapping_add(position % RING_BYTES as u64);
        let target = RemoteMemory { address, ..self.peer_ring };
        // SAFETY: the caller's promise.
        unsafe { self.queue_pair.post(ranges, target, self.taken.encode())? };
        self.announced = self.taken;
        self.unfinished.push_back(Unfinished { position, is_in_place });
        self.sent.bytes += ranges.iter().map(|range| u64::from(range.length)).sum::<u64>();
        self.sent.writes += u64::from(!ranges.is_empty());
        Ok(())
    }
}

/// The ranges of memory that the next write gathers.
#[derive(Default)]
struct Gather {
    ranges: [ibv_sge; RANGES_MAX],
    count: usize,
    bytes: usize,
    /// Whether any range lies in the caller's memory.
    is_in_place: bool,
    /// Whether the last range lies in the staging ring, where the next copy continues it.
    ends_staged: bool,
}

impl Gather {
    /// Whether a piece can be added that has this key, or that is copied if it has none.
    fn has_range_for(&self, key: Option<LocalKey>) -> bool {
        self.count < RANGES_MAX || (self.ends_staged && key.is_none())
    }

    fn add_in_place(&mut self, piece: Span, key: LocalKey) {
        self.add_range(piece, key);
        self.is_in_place = true;
        self.ends_staged = false;
    }

    fn add_staged(&mut self, copy: Span, key: LocalKey) {
        if std::mem::replace(&mut self.ends_staged, true) {
            self.ranges[self.count - 1].length += copy.len() as u32;
            self.bytes += copy.len();
        } else {
            self.add_range(copy, key);
        }
    }

    fn add_range(&mut self, piece: Span, lkey: LocalKey) {
        let addr = piece.start().expose_provenance() as u64;
        self.ranges[self.count] = ibv_sge { addr, length: piece.len() as u32, lkey };
        self.count += 1;
        self.bytes += piece.len();
    }
}
