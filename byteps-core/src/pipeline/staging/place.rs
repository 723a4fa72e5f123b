//! A piece's place in one rank's ring: a line that says what it stands for, then room for the data.

use std::ops::Range;

use crate::kernels::Share;
use crate::tensor::Span;
use crate::transport::shm::LINE_BYTES;

#[derive(Clone, Copy)]
pub(super) struct Place {
    header: *mut [u64; 3],
    pub data: Span,
}

const IN_THE_RING: u64 = u64::MAX;

impl Place {
    /// The bytes of a ring that a piece of `len` takes up.
    pub fn bytes(len: usize) -> usize {
        LINE_BYTES + len.next_multiple_of(LINE_BYTES)
    }

    /// `piece` starts where the place does, on a cache line, and has the length of the data.
    pub fn of(ring: Span, piece: Range<usize>) -> Self {
        let place = ring.slice(piece.start..piece.end + LINE_BYTES);
        Self { header: place.start().cast(), data: place.slice(LINE_BYTES..place.len()) }
    }

    /// What the piece stands for, and where it lies in its rank's arena, if it does.
    ///
    /// # Safety
    /// The ring must be alive, and no one may be writing the place.
    pub unsafe fn read(self) -> (Share, Option<usize>) {
        // SAFETY: the caller's promise; places start on cache lines.
        let [weight, contributors, shared_at] = unsafe { self.header.read() };
        let (weight, contributors) = (f64::from_bits(weight), contributors as u32);
        let shared_at = (shared_at != IN_THE_RING).then_some(shared_at as usize);
        (Share { weight, contributors, weighted: false }, shared_at)
    }

    /// # Safety
    /// The ring must be alive, and no one else may be using the place.
    pub unsafe fn write(self, share: Share, shared_at: Option<usize>) {
        let shared_at = shared_at.map_or(IN_THE_RING, |offset| offset as u64);
        // SAFETY: the caller's promise; places start on cache lines.
        unsafe { self.header.write([share.weight.to_bits(), share.contributors.into(), shared_at]) }
    }
}
