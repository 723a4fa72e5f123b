//! Stochastic gradient descent.

use super::{Rates, Real, State, check_fraction, check_non_negative};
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
    momentum: f64,
    dampening: f64,
    nesterov: bool,
    weight_decay: f64,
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

    pub(super) fn update<R: Real>(
        &self,
        weights: &mut [R],
        gradient: &[R],
        state: &mut State<R>,
        rates: Rates,
    ) {
        let dampening = if state.updates == 1 { 0.0 } else { self.dampening };
        let [rate, scale] = [rates.learning_rate, rates.gradient_scale].map(R::of);
        let [momentum, intake, decay] =
            [self.momentum, 1.0 - dampening, self.weight_decay].map(R::of);
        let elements = weights.iter_mut().zip(gradient);
        let Some((_, velocity)) = state.moments.first_mut() else {
            return elements.for_each(|(w, &g)| *w = *w - rate * (scale * g + decay * *w));
        };
        for ((w, &g), m) in elements.zip(velocity) {
            let g = scale * g + decay * *w;
            *m = momentum * *m + intake * g;
            *w = *w - rate * if self.nesterov { g + momentum * *m } else { *m };
        }
    }
}
