//! Optimizers, which workers and owners share: PyTorch's, MXNet's, and users' own.
//!
//! An update is a pure function of its inputs, with no fused multiply-add and no call into the
//! system's maths library, so every machine that applies it gets the same bits. It treats each
//! element by itself, so it does not matter how a tensor is cut. Each rule runs as one pass over
//! slices, or as operations on [`Array`]s.

mod adam;
mod custom;
mod mxnet;
mod operand;
mod recipe;
mod sgd;

use std::ops::{Add, Div, Mul, Neg, Sub};

use adam::Decay;
pub use adam::{Adam, AdamW};
use custom::Custom;
pub(crate) use custom::Formulas;
pub use custom::{Formula, Hyperparameters};
use mxnet::Mxnet;
use operand::{Arrays, Slices};
pub(crate) use recipe::Recipe;
pub use sgd::Sgd;

use super::codec::StepSize;
use crate::tensor::array::Array;
use crate::tensor::values::Layout;
use crate::{DType, Element, Error, Result};

/// The most running averages that an optimizer may keep.
const MOMENTS_MAX: usize = 4;

/// Any optimizer. [`Sgd`], [`Adam`] and [`AdamW`], which follow PyTorch, convert into it. MXNet's
/// come from [`mxnet`](Self::mxnet), and your own from [`custom`](Self::custom).
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer(UpdateRule);

#[derive(Clone, Debug, PartialEq)]
enum UpdateRule {
    Sgd(Sgd),
    Adam(Adam),
    AdamW(AdamW),
    Mxnet(Mxnet),
    Custom(Custom),
}

impl From<Sgd> for Optimizer {
    fn from(sgd: Sgd) -> Self {
        Self(UpdateRule::Sgd(sgd))
    }
}

impl From<Adam> for Optimizer {
    fn from(adam: Adam) -> Self {
        Self(UpdateRule::Adam(adam))
    }
}

impl From<AdamW> for Optimizer {
    fn from(adam: AdamW) -> Self {
        Self(UpdateRule::AdamW(adam))
    }
}

impl Optimizer {
    /// The rate that the optimizer was built with.
    pub(crate) fn learning_rate(&self) -> f64 {
        match &self.0 {
            UpdateRule::Sgd(sgd) => sgd.learning_rate,
            UpdateRule::Adam(adam) | UpdateRule::AdamW(AdamW(adam)) => adam.learning_rate,
            UpdateRule::Mxnet(mxnet) => mxnet.learning_rate(),
            UpdateRule::Custom(custom) => custom.learning_rate,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        check_non_negative("the learning rate", self.learning_rate())?;
        match &self.0 {
            UpdateRule::Sgd(sgd) => sgd.validate(),
            UpdateRule::Adam(adam) | UpdateRule::AdamW(AdamW(adam)) => adam.validate(),
            UpdateRule::Mxnet(mxnet) => mxnet.validate(),
            UpdateRule::Custom(custom) => custom.validate(),
        }
    }

    /// Why it cannot update elements of this type, if it cannot.
    pub(crate) fn objection(&self, dtype: DType) -> Option<&'static str> {
        match (&self.0, dtype) {
            _ if !dtype.is_float() => Some("optimizers need floating-point values"),
            (UpdateRule::Custom(_), DType::F64) => Some("a Formula computes in f32"),
            _ => None,
        }
    }

    /// What it multiplies a gradient by, at these rates.
    pub(crate) fn step_size(&self, rates: Rates) -> StepSize {
        let is_linear = match &self.0 {
            UpdateRule::Mxnet(mxnet) => return mxnet.step_size(rates),
            UpdateRule::Sgd(sgd) => sgd.momentum == 0.0,
            _ => false,
        };
        let gradient_scale = rates.gradient_scale as f32;
        StepSize { learning_rate: rates.learning_rate as f32, gradient_scale, is_linear }
    }

    /// The momentum and the weight decay of an [`Sgd`].
    pub(crate) fn as_sgd(&self) -> Option<[f64; 2]> {
        if let UpdateRule::Sgd(sgd) = &self.0 {
            Some([sgd.momentum, sgd.weight_decay])
        } else {
            None
        }
    }

    /// The optimizer and its settings, for messages and for comparing ranks.
    pub(crate) fn describe(&self) -> String {
        match &self.0 {
            UpdateRule::Sgd(sgd) => format!("{sgd:?}"),
            UpdateRule::Adam(adam) => format!("{adam:?}"),
            UpdateRule::AdamW(adam) => format!("{adam:?}"),
            UpdateRule::Mxnet(mxnet) => mxnet.to_string(),
            UpdateRule::Custom(Custom { code, learning_rate, settings }) => {
                format!("the formula {code:?} at rate {learning_rate} with settings {settings:?}")
            }
        }
    }

    /// The names of the running averages that it keeps.
    pub(crate) fn moments(&self) -> &'static [&'static str] {
        match &self.0 {
            UpdateRule::Sgd(sgd) => sgd.moments(),
            UpdateRule::Adam(_) | UpdateRule::AdamW(_) => Adam::MOMENTS,
            UpdateRule::Mxnet(mxnet) => mxnet.moments(),
            UpdateRule::Custom(custom) => custom.code.moments,
        }
    }

    /// The names and layouts of all that it keeps for a tensor: the moments, the count of updates,
    /// and for 16 bits the master.
    pub(crate) fn parts(&self, tensor: Layout) -> Vec<(&'static str, Layout)> {
        let moments = self.moments().iter().map(|&name| (name, tensor.widened()));
        let master = tensor.dtype.is_narrow().then(|| ("master", tensor.widened()));
        moments.chain([("updates", Layout::COUNT)]).chain(master).collect()
    }

    /// The state of a tensor of `len` elements before its first update.
    pub(crate) fn state<R: Real>(&self, len: usize) -> State<Vec<R>> {
        let moments = self.moments().iter().map(|&name| (name, bytemuck::zeroed_vec(len)));
        State { updates: 0, moments: moments.collect() }
    }

    /// Moves `weights` by one step. `state` comes from [`Self::state`], for the same length.
    pub(crate) fn update<R: Real>(
        &self,
        weights: &mut [R],
        gradient: &[R],
        state: &mut State<Vec<R>>,
        rates: Rates,
    ) {
        state.updates = state.updates.saturating_add(1);
        self.descend(weights, gradient, state.slices(), rates);
    }

    /// [`Self::update`] for any run of a tensor's elements.
    pub(crate) fn descend<R: Real>(
        &self,
        weights: &mut [R],
        gradient: &[R],
        state: Moments<'_, R>,
        rates: Rates,
    ) {
        assert_eq!(weights.len(), gradient.len());
        match &self.0 {
            UpdateRule::Sgd(sgd) => sgd.update(weights, gradient, state, rates),
            UpdateRule::Adam(adam) => adam.update(weights, gradient, state, rates, Decay::Penalty),
            UpdateRule::AdamW(adam) => {
                adam.0.update(weights, gradient, state, rates, Decay::Decoupled)
            }
            UpdateRule::Mxnet(mxnet) => {
                let slices = Slices { weights, gradient, moments: state.slices };
                mxnet.update(slices, state.updates, rates);
            }
            UpdateRule::Custom(custom) => custom.update(weights, gradient, state, rates),
        }
    }

    /// [`Self::update`] for arrays. Returns the new weights.
    pub(crate) fn update_array<A: Array>(
        &self,
        weights: &A,
        gradient: &A,
        state: &mut State<A>,
        rates: Rates,
    ) -> Result<A> {
        state.updates = state.updates.saturating_add(1);
        match &self.0 {
            UpdateRule::Sgd(sgd) => sgd.update_array(weights, gradient, state, rates),
            UpdateRule::Adam(adam) => {
                adam.update_array(weights, gradient, state, rates, Decay::Penalty)
            }
            UpdateRule::AdamW(AdamW(adam)) => {
                adam.update_array(weights, gradient, state, rates, Decay::Decoupled)
            }
            UpdateRule::Mxnet(mxnet) => {
                let arrays = Arrays { weights, gradient, moments: &state.moments };
                let (weights, moments) = mxnet.update(arrays, state.updates, rates)?;
                state.moments.iter_mut().zip(moments).for_each(|(old, new)| old.1 = new);
                Ok(weights)
            }
            UpdateRule::Custom(custom) => custom.update_array(weights, gradient, state, rates),
        }
    }
}

/// The numbers that may change from one update to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Rates {
    pub learning_rate: f64,
    /// Multiplies the gradient as it is read, so that clipping needs no pass of its own.
    pub gradient_scale: f64,
}

/// What an optimizer remembers about one tensor.
#[derive(Debug, Default)]
pub(crate) struct State<V> {
    /// Counted per tensor, because a tensor without a gradient sits a step out.
    pub updates: i64,
    /// Named running averages, each as long as the tensor.
    pub moments: Vec<(&'static str, V)>,
}

/// What an optimizer remembers about a run of elements.
pub(crate) struct Moments<'a, R> {
    /// The number of this update, from 1.
    updates: i64,
    /// Those that it does not keep are empty.
    slices: [&'a mut [R]; MOMENTS_MAX],
}

impl<'a, R> Moments<'a, R> {
    pub fn new(updates: i64, mut slices: impl Iterator<Item = &'a mut [R]>) -> Self {
        Self { updates, slices: std::array::from_fn(|_| slices.next().unwrap_or_default()) }
    }
}

impl<R> State<Vec<R>> {
    fn slices(&mut self) -> Moments<'_, R> {
        Moments::new(self.updates, self.moments.iter_mut().map(|(_, moment)| &mut moment[..]))
    }
}

/// The types that optimizers compute in.
pub(crate) trait Real:
    Element
    + Default
    + Into<f64>
    + PartialOrd
    + Neg<Output = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    fn of(value: f64) -> Self;
    fn sqrt(self) -> Self;
}

macro_rules! reals {
    ($($real:ty),*) => {$(
        impl Real for $real {
            fn of(value: f64) -> Self {
                value as $real
            }

            fn sqrt(self) -> Self {
                <$real>::sqrt(self)
            }
        }
    )*};
}
reals!(f32, f64);

pub(crate) fn check_non_negative(what: &str, value: f64) -> Result<()> {
    if value.is_finite() && value >= 0.0 {
        return Ok(());
    }
    Err(Error::input(format_args!("{what} is {value}; it must be finite and not negative")))
}

fn check_fraction(what: &str, value: f64) -> Result<()> {
    if (0.0..1.0).contains(&value) {
        return Ok(());
    }
    Err(Error::input(format_args!("{what} is {value}; it must be at least 0 and less than 1")))
}

fn check_epsilon(epsilon: f64) -> Result<()> {
    check_non_negative("epsilon", epsilon)?;
    if epsilon as f32 == 0.0 {
        return Err(Error::input("epsilon is 0 in f32, which turns a zero gradient into NaN"));
    }
    Ok(())
}
