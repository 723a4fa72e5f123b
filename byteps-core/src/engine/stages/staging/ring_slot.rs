//! A piece's slot in one rank's staging ring: a cache line of header, and then room for the data.

use std::ops::Range;

use crate::compute::kernels::Weighting;
use crate::shm::segment::LINE_BYTES;
use crate::tensor::Span;

#[derive(Clone, Copy)]
pub(super) struct RingSlot {
    header: *mut [u64; 4],
    pub data: Span,
}

/// What a slot's header says about its piece.
#[derive(Clone, Copy, Default)]
pub(super) struct SlotHeader {
    pub weighting: Weighting,
    /// Where the piece lies in its rank's arena, if it is not in the ring.
    pub shared_at: Option<usize>,
    /// Where its overflow array lies in that arena, if it has one.
    pub overflow_at: Option<usize>,
}

/// Stands for `None` in a header's offsets.
const NOWHERE: u64 = u64::MAX;

impl RingSlot {
    /// The bytes of a ring that a piece of `len` takes up.
    pub fn bytes(len: usize) -> usize {
        LINE_BYTES + len.next_multiple_of(LINE_BYTES)
    }

    /// The slot that starts at `piece.start`, which is on a cache line, and has `piece.len()` bytes
    /// of data.
    pub fn of(ring: Span, piece: Range<usize>) -> Self {
        let slot = ring.slice(piece.start..piece.end + LINE_BYTES);
        Self { header: slot.start().cast(), data: slot.slice(LINE_BYTES..slot.len()) }
    }

    /// # Safety
    /// The ring must be alive, and no one may be writing the slot.
    pub unsafe fn read(self) -> SlotHeader {
        // SAFETY: the caller's promise; slots start on cache lines.
        let [weight, contributors, shared_at, overflow_at] = unsafe { self.header.read() };
        let (weight, contributors) = (f64::from_bits(weight), contributors as u32);
        let offset = |word: u64| (word != NOWHERE).then_some(word as usize);
        SlotHeader {
            weighting: Weighting { weight, contributors, weighted: false },
            shared_at: offset(shared_at),
            overflow_at: offset(overflow_at),
        }
    }

    /// # Safety
    /// The ring must be alive, and no one else may be using the slot.
    pub unsafe fn write(self, SlotHeader { weighting, shared_at, overflow_at }: SlotHeader) {
        let word = |offset: Option<usize>| offset.map_or(NOWHERE, |offset| offset as u64);
        let (weight, contributors) = (weighting.weight.to_bits(), weighting.contributors.into());
        // SAFETY: the caller's promise; slots start on cache lines.
        unsafe { self.header.write([weight, contributors, word(shared_at), word(overflow_at)]) }
    }
}
