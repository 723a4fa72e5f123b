//! The frames that one link has to write, and those that it keeps until the peer has acknowledged
//! them, so that it can write them again on a new channel.
//!
//! On the wire, each frame starts with a `Prefix`, which acknowledges what has come the other way.
//! A result thus acknowledges its contribution, and the next contribution acknowledges that result.
//! So most payloads are kept where they lie, with no copy and no further packet.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use super::channel::Channel;
use crate::log;
use crate::net::rdma::{Adapter, LocalKey};
use crate::net::{Endpoint, Retention};
use crate::tensor::Span;
use crate::wire::fault::Fault;
use crate::wire::frame::{HEADER_BYTES, Outgoing, SMALL_MESSAGE_BYTES_MAX};
use crate::wire::pool::{Block, IN_PLACE_BYTES_MIN, Pool};

pub(super) const PREFIX_BYTES: usize = 8;

/// The length of what comes before a payload: the prefix and the frame's header.
pub(super) const HEAD_BYTES: usize = PREFIX_BYTES + HEADER_BYTES;

/// The most frames that one system call writes.
const FRAMES_PER_WRITE: usize = 64;

/// The word before each frame's header.
#[derive(Clone, Copy)]
pub(super) struct Prefix {
    /// How many bytes the sender has received on this link.
    pub received: u64,
    /// Whether the receiver should acknowledge this frame as soon as it has all of it.
    pub wants_answer: bool,
    /// Whether this is only an acknowledgement. The header's place then holds zeros.
    pub is_bare: bool,
}

impl Prefix {
    fn encode(self) -> [u8; PREFIX_BYTES] {
        let flags = u64::from(self.wants_answer) << 1 | u64::from(self.is_bare);
        (self.received << 2 | flags).to_le_bytes()
    }

    pub fn decode(bytes: [u8; PREFIX_BYTES]) -> Self {
        let word = u64::from_le_bytes(bytes);
        Self { received: word >> 2, wants_answer: word & 2 != 0, is_bare: word & 1 != 0 }
    }
}

/// A frame or a bare acknowledgement, as a part of the link's stream.
struct Entry {
    head: [u8; HEAD_BYTES],
    payload: Span,
    keeper: Keeper,
    /// The key under which an RDMA adapter reads the payload in place. The frame is then kept until it has
    /// been acknowledged.
    key: Option<LocalKey>,
}

/// What keeps an entry's payload alive.
enum Keeper {
    /// The lane's frame, which has not been given back.
    Frame(Outgoing, Retention),
    Copy(Block),
    /// There is no payload.
    Nothing,
}

impl Entry {
    fn len(&self) -> usize {
        HEAD_BYTES + self.payload.len()
    }
}

/// The error for a position that lies in no part of the stream that could be in doubt.
pub(super) struct BadPosition;

/// The part of a link's outgoing stream that the peer has not acknowledged.
#[derive(Default)]
pub(super) struct Outbox {
    /// The frames that have been queued since the last `stamp`, and have no prefix yet.
    queued: Vec<Outgoing>,
    entries: VecDeque<Entry>,
    /// The stream's position at the start of the first entry.
    start: u64,
    /// The stream's position of the next byte to write.
    position: u64,
    /// The index of the entry in which `position` lies, and how far into that entry it lies.
    next: usize,
    offset: usize,
    /// How many of the first entries the lane has been told are written. It is at least `next`.
    reported: usize,
    copies: Pool,
}

impl Outbox {
    /// Queues a frame.
    ///
    /// # Safety
    /// As for `Transport::send`.
    pub unsafe fn push(&mut self, frame: Outgoing) {
        self.queued.push(frame);
    }

    pub fn has_queued(&self) -> bool {
        !self.queued.is_empty()
    }

    pub fn has_unwritten(&self) -> bool {
        self.next < self.entries.len()
    }

    /// Whether the peer has yet to acknowledge some frame. It need not acknowledge an acknowledgement.
    pub fn awaits_acknowledgement(&self) -> bool {
        let is_bare = |entry: &Entry| {
            entry.head.first_chunk().is_some_and(|&bytes| Prefix::decode(bytes).is_bare)
        };
        !self.entries.iter().all(is_bare)
    }

    /// Appends the queued frames to the stream, each with an acknowledgement of `received` bytes. If
    /// there is no frame, it appends the acknowledgement alone.
    pub fn stamp(
        &mut self,
        received: u64,
        adapter: Option<&Adapter>,
        endpoint: &mut dyn Endpoint,
    ) -> Result<(), Fault> {
        let mut head = [0; HEAD_BYTES];
        if self.queued.is_empty() {
            let prefix = Prefix { received, wants_answer: false, is_bare: true };
            head[..PREFIX_BYTES].copy_from_slice(&prefix.encode());
            let (payload, keeper) = (Span::EMPTY, Keeper::Nothing);
            self.entries.push_back(Entry { head, payload, keeper, key: None });
        }
        for frame in self.queued.drain(..) {
            let payload = frame.payload;
            let mut retention = endpoint.retention(&frame);
            let mut key = None;
            if let Some(adapter) = adapter {
                if retention == Retention::PreferCopy && payload.len() > SMALL_MESSAGE_BYTES_MAX {
                    retention = Retention::Briefly;
                }
                if retention != Retention::PreferCopy && payload.len() >= IN_PLACE_BYTES_MIN {
                    key = adapter.key_for(payload)?;
                }
                endpoint.staged(if key.is_some() { 0 } else { payload.len() });
            }
            let wants_answer = retention == Retention::Briefly;
            let prefix = Prefix { received, wants_answer, is_bare: false };
            head[..PREFIX_BYTES].copy_from_slice(&prefix.encode());
            head[PREFIX_BYTES..].copy_from_slice(&frame.header.encode());
            let keeper = Keeper::Frame(frame, retention);
            self.entries.push_back(Entry { head, payload, keeper, key });
        }
        Ok(())
    }

    /// Writes as many entries as one system call takes, and returns whether the channel had room. Call
    /// `report_written` next.
    pub fn write(&mut self, channel: &mut Channel) -> io::Result<bool> {
        if !self.has_unwritten() {
            return channel.socket.flush();
        }
        let mut slices = [IoSlice::new(&[]); 2 * FRAMES_PER_WRITE];
        for (pair, entry) in slices.chunks_mut(2).zip(self.entries.range(self.next..)) {
            // SAFETY: the payload lies in the entry's own copy, or belongs to a frame that has not
            // been given back. `push` requires that such a payload stays alive and unwritten.
            let payload = unsafe { entry.payload.bytes() };
            pair.copy_from_slice(&[IoSlice::new(&entry.head), IoSlice::new(payload)]);
        }
        let slice_count = 2 * (self.entries.len() - self.next).min(FRAMES_PER_WRITE);
        let mut slices = &mut slices[..slice_count];
        IoSlice::advance_slices(&mut slices, self.offset);
        let skipped = slice_count - slices.len();
        let key_of = |index: usize| {
            let is_payload = (skipped + index) % 2 == 1;
            self.entries[self.next + (skipped + index) / 2].key.filter(|_| is_payload)
        };
        // SAFETY: a frame with a key is given back only in `acknowledge`, whose caller waits until the channel
        // no longer reads it. Its memory stays registered for as long as it is mapped.
        let count = unsafe { channel.send(slices, key_of)? };
        self.position += count as u64;
        self.offset += count;
        while let Some(entry) = self.entries.get(self.next).filter(|e| e.len() <= self.offset) {
            self.offset -= entry.len();
            self.next += 1;
        }
        Ok(count > 0 && !channel.socket.has_unsent())
    }

    /// Tells the lane of the frames that have now been written for the first time.
    pub fn report_written(&mut self, endpoint: &mut dyn Endpoint) -> Result<(), Fault> {
        self.report_first(self.next, endpoint)
    }

    /// Tells the lane that all frames are written, although there is no channel. They then count as
    /// on their way, which keeps an outage from looking like a deadlock.
    pub fn report_all(&mut self, endpoint: &mut dyn Endpoint) -> Result<(), Fault> {
        self.report_first(self.entries.len(), endpoint)
    }

    /// Reports those of the first `count` entries that have not been reported. A frame that may not
    /// be kept is copied, and given back.
    fn report_first(&mut self, count: usize, endpoint: &mut dyn Endpoint) -> Result<(), Fault> {
        while self.reported < count {
            let entry = &mut self.entries[self.reported];
            self.reported += 1;
            let Keeper::Frame(frame, retention) = &entry.keeper else { continue };
            endpoint.written(frame);
            let len = entry.payload.len();
            let keeper = match retention {
                _ if len == 0 => Keeper::Nothing,
                Retention::PreferCopy => {
                    let block = self.copies.take(len)?;
                    // SAFETY: the block was just taken, so nothing else uses it. The frame has not
                    // been given back, so its payload is alive and unwritten, as `push` requires.
                    unsafe { block.span(len).copy_from(entry.payload) };
                    entry.payload = block.span(len);
                    Keeper::Copy(block)
                }
                Retention::Briefly | Retention::UntilAcknowledged => continue,
            };
            if let Keeper::Frame(frame, _) = std::mem::replace(&mut entry.keeper, keeper) {
                endpoint.released(frame);
            }
        }
        Ok(())
    }

    /// Frees the entries that lie within the first `received` bytes, which the peer has. No channel may still
    /// be reading them.
    pub fn acknowledge(
        &mut self,
        received: u64,
        endpoint: &mut dyn Endpoint,
    ) -> Result<(), BadPosition> {
        if received > self.position {
            return Err(BadPosition);
        }
        while let Some(entry) =
            self.entries.pop_front_if(|e| self.start + e.len() as u64 <= received)
        {
            // The entry ends before `position`, so it has been written and reported.
            self.start += entry.len() as u64;
            self.next -= 1;
            self.reported -= 1;
            match entry.keeper {
                Keeper::Frame(frame, _) => endpoint.released(frame),
                Keeper::Copy(block) => self.copies.release(block),
                Keeper::Nothing => {}
            }
        }
        Ok(())
    }

    /// Makes the next write start after the `received` bytes that the peer has.
    pub fn rewind(
        &mut self,
        received: u64,
        endpoint: &mut dyn Endpoint,
    ) -> Result<(), BadPosition> {
        self.acknowledge(received, endpoint)?;
        self.offset = received.checked_sub(self.start).ok_or(BadPosition)? as usize;
        if received < self.position {
            log::debug!("a link writes {} bytes again", self.position - received);
        }
        self.next = 0;
        self.position = received;
        Ok(())
    }
}
