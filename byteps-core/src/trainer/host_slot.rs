//! The arithmetic on the gradient and the optimizer's state of one trained tensor in CPU memory.

use bytemuck::{cast_slice, cast_slice_mut};

use super::slot_buffers::SlotBuffers;
use crate::compute::optim::{Optimizer, Rates, Real};
use crate::tensor::values::{OwnedValues, Values, narrow, widen};
use crate::{DType, bf16, f16};

/// How many 16-bit elements are converted to f32 at a time: few enough to stay in the first-level
/// cache.
const BLOCK: usize = 1024;

/// The arithmetic for a trained tensor in CPU memory. Values and bytes that are passed in must have
/// that tensor's dtype and length.
impl SlotBuffers<OwnedValues> {
    /// Makes the gradient `keep * gradient + take * incoming`. With `keep` 0 the old gradient is
    /// not read.
    pub fn blend(&mut self, keep: f64, take: f64, incoming: Values<'_>) {
        let gradient = self.gradient.bytes_mut();
        let bytes = incoming.as_bytes();
        match incoming.dtype() {
            DType::F64 => blend::<f64>(cast_slice_mut(gradient), keep, take, cast_slice(bytes)),
            DType::F32 => blend::<f32>(cast_slice_mut(gradient), keep, take, cast_slice(bytes)),
            dtype => {
                let mut widened = [0.0; BLOCK];
                let blocks = cast_slice_mut::<_, f32>(gradient).chunks_mut(BLOCK);
                for (gradient, bytes) in blocks.zip(bytes.chunks(BLOCK * dtype.size())) {
                    let widened = &mut widened[..gradient.len()];
                    widen(Values::of_bytes(dtype, bytes), widened);
                    blend(gradient, keep, take, widened);
                }
            }
        }
    }

    pub fn scale(&mut self, factor: f64) {
        match self.gradient.layout().dtype {
            _ if factor == 1.0 => {}
            DType::F64 => scale::<f64>(cast_slice_mut(self.gradient.bytes_mut()), factor),
            _ => scale::<f32>(cast_slice_mut(self.gradient.bytes_mut()), factor),
        }
    }

    /// Converts the gradient to the dtype in which it is sent, which is the tensor's own.
    pub fn pack(&mut self) {
        if let Some(packed) = &mut self.narrow {
            narrow(cast_slice(self.gradient.bytes()), packed.layout().dtype, packed.bytes_mut());
        }
    }

    /// Converts a 16-bit gradient from the dtype in which it was sent back to f32. For other dtypes
    /// it does nothing.
    pub fn unpack(&mut self) {
        if let Some(packed) = &self.narrow {
            widen(packed.as_values(), cast_slice_mut(self.gradient.bytes_mut()));
        }
    }

    /// Returns the sum of the gradient's squares, after converting a 16-bit gradient from the dtype
    /// in which it is sent back to f32.
    pub fn unpack_squares(&mut self) -> f64 {
        self.unpack();
        match self.gradient.layout().dtype {
            DType::F64 => sum_of_squares::<f64>(cast_slice(self.gradient.bytes())),
            _ => sum_of_squares::<f32>(cast_slice(self.gradient.bytes())),
        }
    }

    /// Multiplies the gradient by `scale` in place, and returns it in the tensor's own dtype.
    pub fn export(&mut self, scale: f64) -> Values<'_> {
        if scale != 1.0 {
            self.scale(scale);
            self.pack();
        }
        self.packed().as_values()
    }

    /// Runs the optimizer on the `weights`, in place.
    pub fn update(&mut self, weights: &mut [u8], optimizer: &Optimizer, rates: Rates) {
        self.state.updates = self.state.updates.saturating_add(1);
        let gradient = self.gradient.as_values();
        let (Some(master), Some(rounded)) = (&mut self.master, &mut self.narrow) else {
            optimizer.update(weights, gradient, self.state.slices(), rates);
            return;
        };
        // A weight that differs from its rounded f32 master copy was not set by the optimizer. It
        // is an initial value, or the user has loaded or clamped it. The master copy takes that
        // value.
        let dtype = rounded.layout().dtype;
        let master: &mut [f32] = cast_slice_mut(master.bytes_mut());
        narrow(master, dtype, rounded.bytes_mut());
        let (rounded, actual): (&[u16], &[u16]) =
            (cast_slice(rounded.bytes()), cast_slice(weights));
        if rounded != actual {
            for at in (0..actual.len()).filter(|&at| rounded[at] != actual[at]) {
                master[at] = match dtype {
                    DType::F16 => f16::from_bits(actual[at]).into(),
                    _ => bf16::from_bits(actual[at]).into(),
                };
            }
        }
        optimizer.update(cast_slice_mut(master), gradient, self.state.slices(), rates);
        narrow(master, dtype, weights);
    }
}

fn blend<R: Real>(gradient: &mut [R], keep: f64, take: f64, incoming: &[R]) {
    let pairs = gradient.iter_mut().zip(incoming);
    let take = R::of(take);
    if keep == 0.0 {
        pairs.for_each(|(mean, &new)| *mean = take * new);
    } else {
        let keep = R::of(keep);
        pairs.for_each(|(mean, &new)| *mean = keep * *mean + take * new);
    }
}

fn scale<R: Real>(gradient: &mut [R], factor: f64) {
    let factor = R::of(factor);
    gradient.iter_mut().for_each(|g| *g = *g * factor);
}

fn sum_of_squares<R: Real>(gradient: &[R]) -> f64 {
    // Independent sums let the loop use SIMD. There are always 16, so the result has the same bits
    // on every CPU.
    let mut sums = [0.0_f64; 16];
    let square = |&g: &R| g.into() * g.into();
    let (blocks, rest) = gradient.as_chunks::<16>();
    for block in blocks {
        sums.iter_mut().zip(block).for_each(|(sum, g)| *sum += square(g));
    }
    sums.into_iter().chain(rest.iter().map(square)).sum()
}
