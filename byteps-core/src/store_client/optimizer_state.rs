//! Reads and restores the optimizer's state that the owners keep for a stored tensor.
//!
//! Each transfer moves one `StoredPiece`, an array with the element size of the tensor itself. The
//! state of a 16-bit tensor is f32, so each of its arrays takes two transfers: one for the low 16
//! bits of the elements, and one for the high 16 bits.

use super::StoredTensor;
use crate::Result;
use crate::store::StoredPiece;
use crate::tensor::values::{Layout, OwnedValues};

/// One part of the optimizer's state, such as its momentum, and the `pieces` in which it travels:
/// one, or for an array of a 16-bit tensor two, with the low and the high 16 bits of each f32.
struct StoredPart {
    name: &'static str,
    layout: Layout,
    pieces: Vec<StoredPiece>,
}

impl StoredTensor {
    fn state_parts(&self) -> Vec<StoredPart> {
        let Some(optimizer) = self.optimizer() else { return Vec::new() };
        let halves = || 0..=u8::from(self.layout.dtype.is_narrow());
        let describe = |(index, (name, layout))| {
            let pieces = match name {
                "updates" => vec![StoredPiece::Updates],
                "master" => halves().map(|half| StoredPiece::Master { half }).collect(),
                _ => halves().map(|half| StoredPiece::Moment { index, half }).collect(),
            };
            StoredPart { name, layout, pieces }
        };
        (0..).zip(optimizer.parts(self.layout)).map(describe).collect()
    }

    /// Fetches the optimizer's state, in the order of `Optimizer::parts`. All ranks must call it.
    pub fn read_optimizer_state(&self) -> Result<Vec<(&'static str, OwnedValues)>> {
        let read = |StoredPart { name, layout, pieces }| {
            if let [whole] = pieces[..] {
                return Ok((name, self.read_piece(whole, layout)?.into_values()?));
            }
            let mut wide = OwnedValues::zeros(layout)?;
            for (half, piece) in pieces.into_iter().enumerate() {
                let narrow = self.read_piece(piece, self.layout)?.into_values()?;
                let halves = wide.bytes_mut().chunks_mut(2).skip(half).step_by(2);
                for (to, from) in halves.zip(narrow.bytes().chunks(2)) {
                    to.copy_from_slice(from);
                }
            }
            Ok((name, wide))
        };
        self.state_parts().into_iter().map(read).collect()
    }

    /// Replaces the tensor and its optimizer's state by rank 0's. `state` is in the order of
    /// `Optimizer::parts`, or empty for a fresh state. All ranks must call it.
    pub fn restore(&mut self, value: OwnedValues, state: Vec<OwnedValues>) -> Result<()> {
        self.reset_optimizer_state();
        let mut updates = 0;
        let mut parts = Vec::new();
        for (part, values) in self.state_parts().into_iter().zip(state) {
            match part.name {
                "updates" => updates = bytemuck::pod_read_unaligned(values.bytes()),
                "master" => parts.push((part, value.copy()?.widened(Some(values.as_values()))?)),
                _ => parts.push((part, values)),
            }
        }
        let load = |piece, values| self.load_piece(piece, updates, values)?.wait();
        load(StoredPiece::Value, value)?;
        for (part, values) in parts {
            if let [whole] = part.pieces[..] {
                load(whole, values)?;
                continue;
            }
            for (half, piece) in part.pieces.into_iter().enumerate() {
                let mut narrow = OwnedValues::zeros(self.layout)?;
                let halves = values.bytes().chunks(2).skip(half).step_by(2);
                for (to, from) in narrow.bytes_mut().chunks_mut(2).zip(halves) {
                    to.copy_from_slice(from);
                }
                load(piece, narrow)?;
            }
        }
        Ok(())
    }
}
