//! The gradient and the optimizer's state of one trained tensor on the host.

use bytemuck::{cast_slice, cast_slice_mut, zeroed_vec};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::in_flight::InFlightBuffer;
use crate::compute::optim::{Optimizer, Rates, Real, State};
use crate::tensor::values::{Layout, Values, ValuesMut};
use crate::{DType, Element, Memory, Outcome, Reduction, Result, Runtime};

/// A [`GradientSlot`](super::slot::GradientSlot) on the host, for any element type. Bytes that are
/// passed in must have the tensor's type and length.
pub(super) trait HostSlot: Send {
    /// Makes the gradient `keep * gradient + take * incoming`. With `keep` 0 it is not read.
    fn blend(&mut self, keep: f64, take: f64, incoming: &[u8]);

    fn scale(&mut self, factor: f64);

    /// Puts the gradient into the type that it travels in.
    fn pack(&mut self) {}

    /// Lends the packed gradient.
    fn packed(&mut self) -> Memory<'_>;

    /// Starts the packed gradient's exchange.
    fn send(&mut self, bps: &Runtime, name: &str, reduction: Reduction) -> Result<()>;

    /// Waits for the exchange that [`Self::send`] started, if there is one.
    fn collect(&mut self) -> Result<Option<Outcome>>;

    /// Converts the packed buffer back into the gradient.
    fn unpack(&mut self) {}

    /// Unpacks the gradient, and returns the sum of its squares.
    fn unpack_squares(&mut self) -> f64;

    /// The gradient times `scale`, in the tensor's own type.
    fn export(&mut self, scale: f64) -> Values<'_>;

    fn update(&mut self, weights: &mut [u8], optimizer: &Optimizer, rates: Rates);

    /// The parts of the optimizer's state, by name.
    fn state(&self) -> Vec<(&'static str, Values<'_>)>;

    /// The parts of [`Self::state`], in the same order, to be overwritten.
    fn state_mut(&mut self) -> Vec<ValuesMut<'_>>;
}

/// Makes a slot, or returns `None` if the type cannot be trained. With no optimizer the slot holds
/// only the gradient.
pub(super) fn new(layout: Layout, optimizer: Option<&Optimizer>) -> Option<Box<dyn HostSlot>> {
    Some(match layout.dtype {
        DType::F32 => Box::new(FullPrecision::<f32>::new(layout.len, optimizer)),
        DType::F64 => Box::new(FullPrecision::<f64>::new(layout.len, optimizer)),
        DType::F16 => Box::new(MixedPrecision::<f16>::new(layout.len, optimizer)),
        DType::BF16 => Box::new(MixedPrecision::<bf16>::new(layout.len, optimizer)),
        _ => return None,
    })
}

/// The slot for f32 and f64. One buffer accumulates and is exchanged, and the weights change in
/// place.
struct FullPrecision<R> {
    gradient: InFlightBuffer<Vec<R>>,
    state: State<Vec<R>>,
}

impl<R: Real> FullPrecision<R> {
    fn new(len: usize, optimizer: Option<&Optimizer>) -> Self {
        let state = optimizer.map(|optimizer| optimizer.state(len)).unwrap_or_default();
        Self { gradient: InFlightBuffer::new(zeroed_vec(len)), state }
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

impl<R: Real> HostSlot for FullPrecision<R> {
    fn blend(&mut self, keep: f64, take: f64, incoming: &[u8]) {
        blend(&mut self.gradient, keep, take, cast_slice(incoming));
    }

    fn scale(&mut self, factor: f64) {
        if factor != 1.0 {
            let factor = R::of(factor);
            self.gradient.iter_mut().for_each(|g| *g = *g * factor);
        }
    }

    fn packed(&mut self) -> Memory<'_> {
        Memory::host(&mut self.gradient)
    }

    fn send(&mut self, bps: &Runtime, name: &str, reduction: Reduction) -> Result<()> {
        self.gradient.send(bps, name, reduction)
    }

    fn collect(&mut self) -> Result<Option<Outcome>> {
        self.gradient.collect()
    }

    fn unpack_squares(&mut self) -> f64 {
        // Independent sums let the loop use SIMD, and their fixed number fixes the bits.
        let mut sums = [0.0_f64; 16];
        let square = |&g: &R| g.into() * g.into();
        let (blocks, rest) = self.gradient.as_chunks::<16>();
        for block in blocks {
            sums.iter_mut().zip(block).for_each(|(sum, g)| *sum += square(g));
        }
        sums.into_iter().chain(rest.iter().map(square)).sum()
    }

    fn export(&mut self, scale: f64) -> Values<'_> {
        self.scale(scale);
        Values::new(&self.gradient)
    }

    fn update(&mut self, weights: &mut [u8], optimizer: &Optimizer, rates: Rates) {
        optimizer.update(cast_slice_mut(weights), &self.gradient, &mut self.state, rates);
    }

    fn state(&self) -> Vec<(&'static str, Values<'_>)> {
        let updates = ("updates", Values::new(std::slice::from_ref(&self.state.updates)));
        let moments = self.state.moments.iter().map(|(name, moment)| (*name, Values::new(moment)));
        moments.chain([updates]).collect()
    }

    fn state_mut(&mut self) -> Vec<ValuesMut<'_>> {
        let updates = ValuesMut::new(std::slice::from_mut(&mut self.state.updates));
        let moments = self.state.moments.iter_mut().map(|(_, moment)| ValuesMut::new(moment));
        moments.chain([updates]).collect()
    }
}

/// The slot for f16 and bf16. The gradient travels in 16 bits, and all arithmetic is in f32.
struct MixedPrecision<H> {
    wide: FullPrecision<f32>,
    narrow: InFlightBuffer<Vec<H>>,
    /// The weights with the low bits that small updates would otherwise lose. `None` without an
    /// optimizer.
    master: Option<Vec<f32>>,
}

/// Elements converted at a time, few enough to stay in the first-level cache.
const BLOCK: usize = 1024;

impl<H: Element> MixedPrecision<H> {
    fn new(len: usize, optimizer: Option<&Optimizer>) -> Self {
        let master = optimizer.map(|_| zeroed_vec(len));
        Self {
            wide: FullPrecision::new(len, optimizer),
            narrow: InFlightBuffer::new(zeroed_vec(len)),
            master,
        }
    }
}

impl<H: Element + Into<f32>> HostSlot for MixedPrecision<H>
where
    [H]: HalfFloatSliceExt,
{
    fn blend(&mut self, keep: f64, take: f64, incoming: &[u8]) {
        let mut widened = [0.0; BLOCK];
        let incoming = cast_slice::<u8, H>(incoming).chunks(BLOCK);
        for (gradient, incoming) in self.wide.gradient.chunks_mut(BLOCK).zip(incoming) {
            let widened = &mut widened[..incoming.len()];
            incoming.convert_to_f32_slice(widened);
            blend(gradient, keep, take, widened);
        }
    }

    fn scale(&mut self, factor: f64) {
        self.wide.scale(factor);
    }

    fn pack(&mut self) {
        self.narrow.convert_from_f32_slice(&self.wide.gradient);
    }

    fn packed(&mut self) -> Memory<'_> {
        Memory::host(&mut self.narrow)
    }

    fn send(&mut self, bps: &Runtime, name: &str, reduction: Reduction) -> Result<()> {
        self.narrow.send(bps, name, reduction)
    }

    fn collect(&mut self) -> Result<Option<Outcome>> {
        self.narrow.collect()
    }

    fn unpack(&mut self) {
        self.narrow.convert_to_f32_slice(&mut self.wide.gradient);
    }

    fn unpack_squares(&mut self) -> f64 {
        self.unpack();
        self.wide.unpack_squares()
    }

    fn export(&mut self, scale: f64) -> Values<'_> {
        if scale != 1.0 {
            self.wide.scale(scale);
            self.pack();
        }
        Values::new(&self.narrow)
    }

    fn update(&mut self, weights: &mut [u8], optimizer: &Optimizer, rates: Rates) {
        let weights = cast_slice_mut::<u8, H>(weights);
        let master = self.master.as_mut().expect("the slot has an optimizer");
        // A weight that is not its master, rounded, was set from outside: at the start, or by a
        // user who loads or clamps weights. The master follows it.
        self.narrow.convert_from_f32_slice(master);
        let (rounded, actual) = (self.narrow.reinterpret_cast(), weights.reinterpret_cast());
        if rounded != actual {
            for at in (0..actual.len()).filter(|&at| rounded[at] != actual[at]) {
                master[at] = weights[at].into();
            }
        }
        self.wide.update(cast_slice_mut(master), optimizer, rates);
        weights.convert_from_f32_slice(master);
    }

    fn state(&self) -> Vec<(&'static str, Values<'_>)> {
        let mut state = self.wide.state();
        state.extend(self.master.iter().map(|master| ("master", Values::new(master))));
        state
    }

    fn state_mut(&mut self) -> Vec<ValuesMut<'_>> {
        let mut state = self.wide.state_mut();
        state.extend(self.master.iter_mut().map(|master| ValuesMut::new(master)));
        state
    }
}
