//! Some of a value's rows on their way to one owner: the number of runs in eight bytes, the runs,
//! padding to a multiple of eight, and for a push the runs' elements end to end. The elements of a 16-bit
//! value come as f32 if one of them is a sum that does not fit 16 bits.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::error::Result;
use crate::tensor::DType;
use crate::tensor::values::{Layout, OwnedValues};

/// Neighbouring elements of one chunk.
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

fn head_bytes(runs: usize) -> usize {
    (8 + runs * size_of::<Run>()).next_multiple_of(8)
}

/// The longest packet for a value: every element is a run.
pub(crate) fn bytes_max(value: Layout) -> usize {
    head_bytes(value.len) + value.widened().bytes()
}

/// `pieces` are the runs' elements, or nothing for a pull.
pub(crate) fn write(runs: &[Run], pieces: &[&[u8]]) -> Result<OwnedValues> {
    let (head, body) = (head_bytes(runs.len()), pieces.iter().map(|piece| piece.len()));
    let mut packet = OwnedValues::zeros(Layout::of_bytes(DType::U8, head + body.sum::<usize>()))?;
    let (head, mut body) = packet.bytes_mut().split_at_mut(head);
    head[..8].copy_from_slice(&runs.len().to_le_bytes());
    head[8..][..size_of_val(runs)].copy_from_slice(bytemuck::cast_slice(runs));
    for piece in pieces {
        let (place, rest) = body.split_at_mut(piece.len());
        place.copy_from_slice(piece);
        body = rest;
    }
    Ok(packet)
}

/// The runs and the elements of a packet that lies on a multiple of eight.
pub(super) fn read(packet: &[u8]) -> Option<(&[Run], &[u8])> {
    let (count, rest) = packet.split_first_chunk()?;
    let count = usize::from_le_bytes(*count);
    let runs = rest.get(..count.checked_mul(size_of::<Run>())?)?;
    Some((bytemuck::try_cast_slice(runs).ok()?, packet.get(head_bytes(count)..)?))
}
