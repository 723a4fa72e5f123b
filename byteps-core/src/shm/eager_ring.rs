//! Small tensors on their way from one rank to all its neighbours.
//!
//! A slot starts with its parcel's number, which is written last, so a reader learns of a parcel and
//! gets its first bytes with one cache miss. Slots have one size: data never lies where a number will.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::segment::LINE_BYTES;
use crate::tensor::Span;

const SLOTS: u64 = 64;

/// A reader tells the writer how far it is once in this many parcels.
const EAGER_PER_RECEIPT: u64 = 16;

/// Each reader's receipt has two cache lines to itself, since processors fetch them in pairs.
const RECEIPT_BYTES: usize = 2 * LINE_BYTES;

/// Every rank reads every parcel, so a parcel may have its rank's share of this, rounded up.
const HOST_BYTES_MAX: usize = 16 << 10;

/// What a parcel says about itself.
pub(crate) type Tag = [u64; 5];

const TAG_END: usize = size_of::<u64>() + size_of::<Tag>();

/// The writer and each reader count their own parcels, and pass that count in.
#[derive(Clone, Copy)]
pub(crate) struct EagerRing {
    receipts: Span,
    slots: Span,
}

impl EagerRing {
    /// The largest parcel on a host of `ranks`.
    pub fn capacity(ranks: usize) -> usize {
        (HOST_BYTES_MAX / ranks).next_multiple_of(2 * LINE_BYTES)
    }

    pub fn bytes(ranks: usize) -> usize {
        ranks * RECEIPT_BYTES + SLOTS as usize * (2 * LINE_BYTES + Self::capacity(ranks))
    }

    /// # Safety
    /// `memory` must start on a cache line, have `bytes(ranks)`, outlive the ring and its copies,
    /// and be used for nothing else.
    pub unsafe fn new(memory: Span, ranks: usize) -> Self {
        let split = ranks * RECEIPT_BYTES;
        Self { receipts: memory.slice(0..split), slots: memory.slice(split..memory.len()) }
    }

    fn slot(&self, count: u64) -> Span {
        let len = self.slots.len() / SLOTS as usize;
        let start = (count % SLOTS) as usize * len;
        self.slots.slice(start..start + len)
    }

    fn number(&self, count: u64) -> &AtomicU64 {
        // SAFETY: the promise made to `new`. A slot's first word is aligned and only used atomically.
        unsafe { AtomicU64::from_ptr(self.slot(count).start().cast()) }
    }

    fn receipt(&self, reader: usize) -> &AtomicU64 {
        let place = self.receipts.slice(reader * RECEIPT_BYTES..(reader + 1) * RECEIPT_BYTES);
        // SAFETY: as in `number`.
        unsafe { AtomicU64::from_ptr(place.start().cast()) }
    }

    /// Where a parcel's `len` bytes lie: beside the tag if they fit in its cache line.
    pub fn data(&self, count: u64, len: usize) -> Span {
        let start = if TAG_END + len <= LINE_BYTES { TAG_END } else { LINE_BYTES };
        self.slot(count).slice(start..start + len)
    }

    /// The count at which the writer has to stop for `reader`.
    pub fn room(&self, reader: usize) -> u64 {
        self.receipt(reader).load(Acquire) + SLOTS
    }

    /// # Safety
    /// Only one rank may write, every reader must have room, and `data` must be alive and unwritten.
    pub unsafe fn write(&self, written: &mut u64, tag: Tag, data: Span) {
        // SAFETY: the caller's promise; all readers are done with the slot.
        unsafe {
            self.data(*written, data.len()).copy_from(data);
            self.slot(*written).start().cast::<u64>().add(1).cast::<Tag>().write(tag);
        }
        self.number(*written).store(*written + 1, Release);
        *written += 1;
    }

    /// The next parcel's tag. Its data stays in place until `finish`.
    pub fn peek(&self, read: u64) -> Option<Tag> {
        let tag = self.slot(read).start().cast::<u64>().wrapping_add(1).cast::<Tag>();
        // SAFETY: the writer has published the slot, and leaves it alone until this reader's receipt.
        (self.number(read).load(Acquire) == read + 1).then(|| unsafe { tag.read() })
    }

    /// Returns whether that made room which the writer may be waiting for.
    pub fn finish(&self, reader: usize, read: &mut u64) -> bool {
        *read += 1;
        let made_room = read.is_multiple_of(EAGER_PER_RECEIPT);
        if made_room {
            self.receipt(reader).store(*read, Release);
        }
        made_room
    }
}
