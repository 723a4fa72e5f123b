//! Stochastic gradient descent.

use super::operand::{Operand, Operands};
use super::{Rates, check_fraction, check_non_negative};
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

    /// Sets how much of the last step carries over, from 0 (the default) to below 1.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Sets how much of each new gradient is kept out of the momentum, from 0 (the default) to
    /// below 1.
    pub fn dampening(self, dampening: f64) -> Self {
        Self { dampening, ..self }
    }

    /// Uses Nesterov's form, which needs a momentum and no dampening. Off by default.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Sets the L2 penalty, which is added to the gradient. The default is 0.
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

    /// Applies one SGD step. `updates` is the step's number, counted from 1.
    ///
    /// The order of the operations decides the last bit of each weight, so it must not change.
    pub(super) fn update<O: Operands>(&self, operands: O, updates: i64, rates: Rates) -> O::Output {
        let Self { momentum, dampening, nesterov, weight_decay, .. } = *self;
        let Rates { learning_rate, gradient_scale } = rates;
        let with_decay = move |g: O::Value, w: &O::Value| g.mix(gradient_scale, weight_decay, w);
        if momentum == 0.0 {
            return operands.run(move |w, g, []| w.mix(1.0, -learning_rate, &with_decay(g, &w)));
        }
        let gradient_share = if updates == 1 { 1.0 } else { 1.0 - dampening };
        operands.run(move |w, g, [m]| {
            let g = with_decay(g, &w);
            *m = m.mix(momentum, gradient_share, &g);
            let direction = if nesterov { g.mix(1.0, momentum, m) } else { m.clone() };
            w.mix(1.0, -learning_rate, &direction)
        })
    }
}
