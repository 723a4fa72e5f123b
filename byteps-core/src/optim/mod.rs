//! Optimizers, with PyTorch's formulas and defaults.
//!
//! An update is a pure function of its inputs, with no fused multiply-add and no call into the
//! system's maths library, so every machine that applies it gets the same bits. Each rule is written
//! twice from one set of coefficients: as one pass over slices, and as operations on [`Array`]s.

mod adam;
mod sgd;

use std::ops::{Add, Div, Mul, Sub};

use adam::Decay;
pub use adam::{Adam, AdamW};
pub use sgd::Sgd;

use crate::array::Array;
use crate::{Element, Error, Result};

/// Any of the built-in optimizers: [`Sgd`], [`Adam`] and [`AdamW`] convert into it.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer(Rule);

#[derive(Clone, Debug, PartialEq)]
enum Rule {
    Sgd(Sgd),
    Adam(Adam),
    AdamW(AdamW),
}

impl From<Sgd> for Optimizer {
    fn from(sgd: Sgd) -> Self {
        Self(Rule::Sgd(sgd))
    }
}

impl From<Adam> for Optimizer {
    fn from(adam: Adam) -> Self {
        Self(Rule::Adam(adam))
    }
}

impl From<AdamW> for Optimizer {
    fn from(adam: AdamW) -> Self {
        Self(Rule::AdamW(adam))
    }
}

impl Optimizer {
    /// The rate that the optimizer was built with.
    pub(crate) fn learning_rate(&self) -> f64 {
        match &self.0 {
            Rule::Sgd(sgd) => sgd.learning_rate,
            Rule::Adam(adam) | Rule::AdamW(AdamW(adam)) => adam.learning_rate,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        check_non_negative("the learning rate", self.learning_rate())?;
        match &self.0 {
            Rule::Sgd(sgd) => sgd.validate(),
            Rule::Adam(adam) | Rule::AdamW(AdamW(adam)) => adam.validate(),
        }
    }

    /// The optimizer and its settings, for messages and for comparing ranks.
    pub(crate) fn describe(&self) -> String {
        match &self.0 {
            Rule::Sgd(sgd) => format!("{sgd:?}"),
            Rule::Adam(adam) => format!("{adam:?}"),
            Rule::AdamW(adam) => format!("{adam:?}"),
        }
    }

    /// The names of the running averages that it keeps.
    pub(crate) fn moments(&self) -> &'static [&'static str] {
        match &self.0 {
            Rule::Sgd(sgd) => sgd.moments(),
            Rule::Adam(_) | Rule::AdamW(_) => Adam::MOMENTS,
        }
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
        assert_eq!(weights.len(), gradient.len());
        state.updates = state.updates.saturating_add(1);
        match &self.0 {
            Rule::Sgd(sgd) => sgd.update(weights, gradient, state, rates),
            Rule::Adam(adam) => adam.update(weights, gradient, state, rates, Decay::Penalty),
            Rule::AdamW(adam) => adam.0.update(weights, gradient, state, rates, Decay::Decoupled),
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
            Rule::Sgd(sgd) => sgd.update_array(weights, gradient, state, rates),
            Rule::Adam(adam) => adam.update_array(weights, gradient, state, rates, Decay::Penalty),
            Rule::AdamW(AdamW(adam)) => {
                adam.update_array(weights, gradient, state, rates, Decay::Decoupled)
            }
        }
    }
}

/// The numbers that may change from one update to the next.
#[derive(Clone, Copy, Debug)]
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

/// The types that optimizers compute in.
pub(crate) trait Real:
    Element
    + Default
    + Into<f64>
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
