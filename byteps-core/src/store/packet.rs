//! The format of a sparse-row message (a *packet*), which pushes some of a stored value's rows to
//! one owner, or asks that owner for them.
//!
//! A message starts with a list of ranges of elements: their number in eight bytes, a `Run` for
//! each, and padding to a multiple of eight. In a push, the ranges' elements follow, end to end.
//! The elements of a 16-bit value come as f32 if one of them is a sum that does not fit 16 bits.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::error::Result;
use crate::tensor::DType;
use crate::tensor::values::{Layout, OwnedValues};

/// A range of consecutive elements of a stored value, within the chunk whose index is `part`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Run {
    pub part: u32,
    pub start: u32,
    pub len: u32,
}

impl Run {
    pub fn elements(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

/// The number of bytes before the elements, in a sparse-row message with `runs` ranges of elements.
fn head_bytes(runs: usize) -> usize {
    (8 + runs * size_of::<Run>()).next_multiple_of(8)
}

/// The length in bytes of the longest sparse-row message for a value of this length and dtype. That
/// message lists a separate range for every element.
pub(crate) fn bytes_max(value: Layout) -> usize {
    head_bytes(value.len) + value.widened().bytes()
}

/// Builds a sparse-row message for the ranges of elements in `runs`. For a push, `pieces` has the
/// bytes of each range. For a pull it is empty.
pub(crate) fn write(runs: &[Run], pieces: &[&[u8]]) -> Result<OwnedValues> {
    let head_len = head_bytes(runs.len());
    let body_len: usize = pieces.iter().map(|piece| piece.len()).sum();
    let mut packet = OwnedValues::zeros(Layout::of_bytes(DType::U8, head_len + body_len))?;
    let (head, mut body) = packet.bytes_mut().split_at_mut(head_len);
    head[..8].copy_from_slice(&runs.len().to_le_bytes());
    head[8..][..size_of_val(runs)].copy_from_slice(bytemuck::cast_slice(runs));
    for piece in pieces {
        let (place, rest) = body.split_at_mut(piece.len());
        place.copy_from_slice(piece);
        body = rest;
    }
    Ok(packet)
}

/// Splits a sparse-row message, which must be aligned to eight bytes, into its list of ranges and
/// their elements. Returns `None` if the message is too short.
pub(super) fn read(packet: &[u8]) -> Option<(&[Run], &[u8])> {
    let (count, rest) = packet.split_first_chunk()?;
    let count = usize::from_le_bytes(*count);
    let runs = rest.get(..count.checked_mul(size_of::<Run>())?)?;
    Some((bytemuck::try_cast_slice(runs).ok()?, packet.get(head_bytes(count)..)?))
}
