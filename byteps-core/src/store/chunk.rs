//! One chunk of a stored value, with its optimizer's state.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::{Pod, Zeroable, cast_slice};

use super::update_config::StoredPiece;
use crate::compute::cores::Cores;
use crate::compute::optim::{Moments, Optimizer, Rates};
use crate::error::{Error, Result};
use crate::tensor::DType;
use crate::tensor::values::{Layout, OwnedValues, Values, narrow};

/// One chunk's elements, and its optimizer's state for them.
pub(super) struct StoredChunk {
    value: OwnedValues,
    /// The f32 master copy of a 16-bit value. Like the optimizer's `moments`, it is made when first
    /// needed.
    master: Option<OwnedValues>,
    moments: Vec<OwnedValues>,
    /// This chunk's share of the optimizer's step count: the count from a loaded checkpoint, plus
    /// the dense updates since then. Sparse-row updates are counted per value instead. Clearing the
    /// optimizer's state resets the count.
    pub updates: i64,
}

/// The optimizer, the learning rate and the gradient scale for one update of a stored value.
#[derive(Clone, Copy)]
pub(super) struct OptimizerStep<'a> {
    /// The optimizer to apply. Without one, the gradient replaces the value.
    pub optimizer: Option<&'a Optimizer>,
    pub rates: Rates,
    /// How many sparse-row updates the whole value has had. The optimizer's step count is this
    /// number plus the chunk's own count of updates.
    pub updates: i64,
}

/// What precedes a chunk's arrays when it moves to another rank.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct EncodedCounts {
    updates: i64,
    has_master: u32,
    moments: u32,
}

impl StoredChunk {
    pub fn new(value: Values<'_>, updates: i64) -> Result<Self> {
        Ok(Self { value: OwnedValues::new(value)?, master: None, moments: Vec::new(), updates })
    }

    pub fn value(&self) -> Values<'_> {
        self.value.as_values()
    }

    /// Drops the optimizer's moments and its count of updates.
    pub fn clear_state(&mut self) {
        self.moments = Vec::new();
        self.updates = 0;
    }

    pub fn clear_value(&mut self) {
        self.value.bytes_mut().fill(0);
        self.master = None;
    }

    /// Allocates whatever is missing of the optimizer's state: the f32 master copy of a 16-bit
    /// value, and `moments` arrays such as Adam's two moments.
    fn allocate_state(&mut self, moments: usize) -> Result<()> {
        let layout = self.value.layout();
        if layout.dtype.is_narrow() && self.master.is_none() {
            self.master = Some(self.value.copy()?.converted(DType::F32)?);
        }
        while self.moments.len() < moments {
            self.moments.push(OwnedValues::zeros(layout.widened())?);
        }
        Ok(())
    }

    /// Applies one update to the elements in the range `run`. `gradient` has one element for each,
    /// in the value's type, or in f32 for a 16-bit value.
    pub fn update(
        &mut self,
        run: Range<usize>,
        gradient: &[u8],
        step: OptimizerStep<'_>,
        cores: &Cores,
    ) -> Result<()> {
        let dtype = self.value.layout().dtype;
        let bytes = run.start * dtype.size()..run.end * dtype.size();
        let Some(optimizer) = step.optimizer else {
            let value = &mut self.value.bytes_mut()[bytes];
            if dtype.is_narrow() {
                narrow(cast_slice(gradient), dtype, value);
            } else {
                value.copy_from_slice(gradient);
            }
            self.master = None;
            return Ok(());
        };
        if let Some(unsupported_reason) = optimizer.unsupported_reason(dtype) {
            return Err(Error::input(unsupported_reason));
        }
        self.allocate_state(optimizer.moments().len())?;
        let wide = self.value.layout().widened().dtype;
        let wide_bytes = || run.start * wide.size()..run.end * wide.size();
        let update = AssertUnwindSafe(|| {
            let weights = self.master.as_mut().unwrap_or(&mut self.value);
            let weights = &mut weights.bytes_mut()[wide_bytes()];
            let slices = self.moments.iter_mut().map(|all| &mut all.bytes_mut()[wide_bytes()]);
            let moments = Moments::new(self.updates.saturating_add(step.updates), slices);
            optimizer.update(cores, weights, Values::of_bytes(wide, gradient), moments, step.rates);
        });
        catch_unwind(update).map_err(|_| {
            Error::input(format_args!("the optimizer {:?} panicked", optimizer.family()))
        })?;
        if let Some(master) = &self.master {
            narrow(&cast_slice(master.bytes())[run], dtype, &mut self.value.bytes_mut()[bytes]);
        }
        Ok(())
    }

    /// Copies the array that `piece` names to `output`. `row_updates` is the count of the whole value's
    /// sparse-row updates.
    pub fn read(&mut self, piece: StoredPiece, row_updates: i64, output: &mut [u8]) -> Result<()> {
        if piece == StoredPiece::Updates {
            output.copy_from_slice(&self.updates.saturating_add(row_updates).to_le_bytes());
            return Ok(());
        }
        self.visit(piece, |own, at| output[at..at + own.len()].copy_from_slice(own))
    }

    /// Appends the chunk to `bytes`, with the value's `row_updates` as a part of its own count.
    pub fn encode(&self, row_updates: i64, bytes: &mut Vec<u8>) {
        bytes.extend(bytemuck::bytes_of(&EncodedCounts {
            updates: self.updates.saturating_add(row_updates),
            has_master: self.master.is_some().into(),
            moments: self.moments.len() as u32,
        }));
        for array in [&self.value].into_iter().chain(&self.master).chain(&self.moments) {
            bytes.extend(array.bytes());
        }
    }

    /// Takes a chunk of this `layout` from the front of `bytes`, which [`encode`](Self::encode) wrote.
    pub fn decode(layout: Layout, bytes: &mut &[u8]) -> Result<Self> {
        let mut take = |len: usize| {
            bytes.split_off(..len).ok_or_else(|| Error::input("a stored chunk has come incomplete"))
        };
        let counts: EncodedCounts = bytemuck::pod_read_unaligned(take(size_of::<EncodedCounts>())?);
        let mut array = |layout: Layout| {
            let mut array = OwnedValues::zeros(layout)?;
            array.bytes_mut().copy_from_slice(take(layout.bytes())?);
            Ok(array)
        };
        let value = array(layout)?;
        let master = (counts.has_master != 0).then(|| array(layout.widened())).transpose()?;
        let moments = 0..counts.moments.min(u8::MAX.into());
        let moments = moments.map(|_| array(layout.widened())).collect::<Result<_>>()?;
        Ok(Self { value, master, moments, updates: counts.updates })
    }

    /// Calls `visit` with the bytes of the array that `piece` names, one contiguous slice at a
    /// time, so that it can read or overwrite them. The second argument is the slice's byte offset
    /// in the data that is sent.
    pub fn visit(
        &mut self,
        piece: StoredPiece,
        mut visit: impl FnMut(&mut [u8], usize),
    ) -> Result<()> {
        let is_narrow = self.value.layout().dtype.is_narrow();
        let (all, half) = match piece {
            StoredPiece::Master { half } if is_narrow => {
                self.allocate_state(0)?;
                (self.master.as_mut().unwrap_or(&mut self.value), Some(half))
            }
            StoredPiece::Moment { index, half } => {
                self.allocate_state(usize::from(index) + 1)?;
                (&mut self.moments[usize::from(index)], is_narrow.then_some(half))
            }
            _ => (&mut self.value, None),
        };
        match half {
            None => visit(all.bytes_mut(), 0),
            Some(half) => {
                let halves = all.bytes_mut().chunks_mut(2).skip((half != 0).into()).step_by(2);
                halves.enumerate().for_each(|(at, half)| visit(half, 2 * at));
            }
        }
        Ok(())
    }
}
