//! What a `push_pull` does, and what it found.

use crate::compute::codec::{Compression, StepSize};
use crate::compute::kernels::Weighting;
use crate::error::{Error, Result};
use crate::plan::Rule;

/// Within these, a weight is a normal f32, and the sum of all ranks' weights is too.
const WEIGHTS: std::ops::RangeInclusive<f64> = 1e-12..=1e12;

/// How the ranks' tensors are combined, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum. Integers wrap around.
    Sum,
    /// `Σ weight·x / Σ weight`. Integers go through `f64`, and are rounded once in each host and
    /// once between hosts.
    Average,
    /// The least, or NaN if any is NaN.
    Min,
    /// The greatest, or NaN if any is NaN.
    Max,
}

/// An [`Op`] with this rank's options, such as `Op::Average.weight(32.0).priority(-3)`. Ranks must
/// agree on the `Op` and the compression; the other options may differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reduction {
    op: Op,
    weight: f64,
    has_data: bool,
    pub(crate) priority: i32,
    pub(crate) coding: Coding,
}

/// A compression, whose it is, and the step size that its residuals follow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Coding {
    pub compression: Compression,
    pub is_of_store: bool,
    pub step_size: Option<StepSize>,
}

impl Coding {
    pub const NONE: Self =
        Self { compression: Compression::none(), is_of_store: false, step_size: None };
}

impl From<Op> for Reduction {
    fn from(op: Op) -> Self {
        Self { op, weight: 1.0, has_data: true, priority: 0, coding: Coding::NONE }
    }
}

impl Op {
    /// See [`Reduction::weight`].
    pub fn weight(self, weight: f64) -> Reduction {
        Reduction::from(self).weight(weight)
    }

    /// See [`Reduction::priority`].
    pub fn priority(self, priority: i32) -> Reduction {
        Reduction::from(self).priority(priority)
    }

    /// See [`Reduction::compression`].
    pub fn compression(self, compression: Compression) -> Reduction {
        Reduction::from(self).compression(compression)
    }

    /// See [`Reduction::without_data`].
    pub fn without_data(self) -> Reduction {
        Reduction::from(self).without_data()
    }
}

impl Reduction {
    /// This rank's weight in an average: 1 by default, and otherwise from 1e-12 to 1e12, or 0.
    ///
    /// With weight 0 the rank is absent, under any `Op`: its tensor is not read, and still
    /// receives the result.
    pub fn weight(self, weight: f64) -> Self {
        Self { weight, ..self }
    }

    /// Among the chunks that are ready, those of higher priority go first. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// This rank's weight counts, but its tensor is not read: it is zero in a sum or an average,
    /// and left out of a minimum or a maximum. If no rank has data, no tensor is written.
    pub fn without_data(self) -> Self {
        Self { has_data: false, ..self }
    }

    /// Compresses a sum or an average of floating-point numbers between hosts. Residuals and momentum
    /// belong to the name, and start afresh when its compression, length, type or `Op` changes.
    pub fn compression(self, compression: Compression) -> Self {
        self.coding(Coding { compression, ..self.coding })
    }

    /// The learning rate at which the result, a gradient, will be applied. It matters only to a
    /// [`compression`](Self::compression) with error feedback: when the rate rises, the residuals shrink in
    /// proportion, so that what was kept back during a warm-up does not arrive at the full rate. Give the
    /// same rate on all ranks. Trainers and stores do this by themselves.
    pub fn learning_rate(self, rate: f64) -> Self {
        self.coding(Coding { step_size: Some(StepSize::of_rate(rate)), ..self.coding })
    }

    pub(crate) fn coding(self, coding: Coding) -> Self {
        Self { coding, ..self }
    }

    pub(crate) fn rule(self) -> Rule {
        match self.op {
            Op::Sum => Rule::Sum,
            Op::Average => Rule::Average,
            Op::Min => Rule::Min,
            Op::Max => Rule::Max,
        }
    }

    pub(crate) fn weighting(self, name: &str) -> Result<Weighting> {
        let weight = self.weight;
        if weight != 0.0 && !WEIGHTS.contains(&weight) {
            let accepted = "0, or from 1e-12 to 1e12";
            return Err(Error::input(format_args!(
                "the weight of {name:?} is {weight}, but must be {accepted}"
            )));
        }
        if let Some(StepSize { learning_rate, .. }) = self.coding.step_size
            && (learning_rate < 0.0 || learning_rate.is_nan())
        {
            return Err(Error::input(format_args!(
                "the learning rate of {name:?} is {learning_rate}, but must be 0 or more"
            )));
        }
        let contributors = u32::from(self.has_data && weight != 0.0);
        Ok(Weighting { weight: weight.abs(), contributors, weighted: false })
    }
}

/// What went into a result. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outcome(pub(crate) Weighting);

impl Outcome {
    /// The sum of all ranks' weights in a `push_pull`.
    pub fn weight(&self) -> f64 {
        self.0.weight
    }

    /// How many ranks sent data. If none did, the tensor is as it was.
    pub fn contributors(&self) -> usize {
        self.0.contributors as usize
    }
}
