//! The reduction kernel behind a safe call, for `benches/kernels.rs`.

use super::{Combine, Extent, Isa, Reducer, Weighting};
use crate::tensor::{Element, Span};

/// The reduction kernel on one instruction set.
pub struct Kernel(Reducer);

impl Kernel {
    /// Returns one kernel for each instruction set that this processor has.
    pub fn available() -> Vec<Self> {
        Isa::available().into_iter().map(|isa| Self(Reducer { isa, ..Reducer::new() })).collect()
    }

    /// The name of the instruction set.
    pub fn name(&self) -> &'static str {
        self.0.isa.name()
    }

    /// Writes the sum or the average of all inputs over the first two of them, as a carrier writes
    /// a result to its own tensor and to a shared-memory ring buffer.
    ///
    /// # Panics
    /// If there are fewer than two inputs, or their lengths differ.
    pub fn reduce<E: Element>(&mut self, inputs: &mut [Vec<E>], is_average: bool) {
        let combine = if is_average { Combine::Average } else { Combine::Sum };
        let weighting = Weighting { weight: 1.0, contributors: 1, ..Weighting::default() };
        let mut spans = inputs.iter_mut().map(|input| Span::of(bytemuck::cast_slice_mut(input)));
        let output = spans.next().expect("two inputs");
        let copy = spans.next().expect("two inputs");
        let inputs = [output, copy].into_iter().chain(spans).map(|span| (weighting, span));
        // SAFETY: each span covers a different `Vec` of `inputs`, which is borrowed mutably for the
        // call. So the spans are alive, disjoint and otherwise unused.
        unsafe { self.0.reduce((E::DTYPE, combine, Extent::Job), inputs, output, &[copy]) };
    }
}
