//! Stochastic gradient descent.

use super::{Moments, Rates, Real, State, check_fraction, check_non_negative};
use crate::tensor::array::{Arithmetic, Array};
use crate::{Error, Result};

/// Stochastic gradient descent, as in `torch.optim.SGD`.
///
/// ```text
/// g = gradient + weight_decay * w
/// m = momentum * m + (1 - dampening) * g      (m = g on the first step)
/// w -= learning_rate * m                      (Nesterov: g + momentum * m in place of m)
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Sgd {
    pub(super) learning_rate: f64,
    pub(super) momentum: f64,
    dampening: f64,
    nesterov: bool,
    pub(super) weight_decay: f64,
}

impl Sgd {
    /// Plain descent, with no momentum and no weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, momentum: 0.0, dampening: 0.0, nesterov: false, weight_decay: 0.0 }
    }

    /// How much of the last step carries over, from 0 (the default) to below 1.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// How much of each new gradient is kept out of the momentum, from 0 (the default) to below 1.
    pub fn dampening(self, dampening: f64) -> Self {
        Self { dampening, ..self }
    }

    /// Uses Nesterov's form, which needs a momentum and no dampening. Off by default.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// The L2 penalty, added to the gradient. The default is 0.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    pub(super) fn settings(&self) -> Vec<f64> {
        vec![self.momentum, self.dampening, f64::from(self.nesterov), self.weight_decay]
    }

    pub(super) fn from_settings(learning_rate: f64, settings: &[f64]) -> Option<Self> {
        let &[momentum, dampening, nesterov, weight_decay] = settings else { return None };
        Some(Self { learning_rate, momentum, dampening, nesterov: nesterov != 0.0, weight_decay })
    }

    pub(super) fn validate(&self) -> Result<()> {
        check_fraction("the momentum", self.momentum)?;
        check_fraction("the dampening", self.dampening)?;
        check_non_negative("the weight decay", self.weight_decay)?;
        if self.nesterov && (self.momentum == 0.0 || self.dampening != 0.0) {
            return Err(Error::input("Nesterov's form needs a momentum above 0 and no dampening"));
        }
        Ok(())
    }

    pub(super) fn moments(&self) -> &'static [&'static str] {
        if self.momentum == 0.0 { &[] } else { &["momentum"] }
    }

    /// The share of the gradient that goes into the momentum in update number `updates`.
    fn intake(&self, updates: i64) -> f64 {
        if updates == 1 { 1.0 } else { 1.0 - self.dampening }
    }

    pub(super) fn update<R: Real>(
        &self,
        weights: &mut [R],
        gradient: &[R],
        state: Moments<'_, R>,
        rates: Rates,
    ) {
        let [rate, scale] = [rates.learning_rate, rates.gradient_scale].map(R::of);
        let [momentum, intake, decay] =
            [self.momentum, self.intake(state.updates), self.weight_decay].map(R::of);
        let elements = weights.iter_mut().zip(gradient);
        if self.momentum == 0.0 {
            return elements.for_each(|(w, &g)| *w = *w - rate * (scale * g + decay * *w));
        }
        let [velocity, ..] = state.slices;
        for ((w, &g), m) in elements.zip(velocity) {
            let g = scale * g + decay * *w;
            *m = momentum * *m + intake * g;
            *w = *w - rate * if self.nesterov { g + momentum * *m } else { *m };
        }
    }

    pub(super) fn update_array<A: Array>(
        &self,
        weights: &A,
        gradient: &A,
        state: &mut State<A>,
        rates: Rates,
    ) -> Result<A> {
        let descend = |direction: &A| weights.mix(1.0, -rates.learning_rate, direction);
        let g = gradient.mix(rates.gradient_scale, self.weight_decay, weights)?;
        let Some((_, m)) = state.moments.first_mut() else { return descend(&g) };
        *m = m.mix(self.momentum, self.intake(state.updates), &g)?;
        if self.nesterov { descend(&g.mix(1.0, self.momentum, m)?) } else { descend(m) }
    }
}
