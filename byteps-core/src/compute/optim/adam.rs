//! Adam, and AdamW, which differs only in how the weights decay.

use super::operand::{Operand, Operands};
use super::{Rates, check_epsilon, check_fraction, check_non_negative};
use crate::Result;

/// Adam, as in `torch.optim.Adam`.
///
/// ```text
/// g = gradient + weight_decay * w
/// m = beta1 * m + (1 - beta1) * g
/// v = beta2 * v + (1 - beta2) * g²
/// w -= learning_rate * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + epsilon)
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Adam {
    pub(super) learning_rate: f64,
    betas: [f64; 2],
    epsilon: f64,
    weight_decay: f64,
}

impl Adam {
    pub(super) const MOMENTS: &[&str] = &["mean", "variance"];

    /// Adam with the usual settings. A common rate is 0.001.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, betas: [0.9, 0.999], epsilon: 1e-8, weight_decay: 0.0 }
    }

    /// Sets the decay rates of the running mean and the running variance. The defaults are 0.9 and
    /// 0.999.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: [beta1, beta2], ..self }
    }

    /// Sets the term that keeps the divisor away from zero. The default is 1e-8.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets the L2 penalty, which is added to the gradient. The default is 0.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    pub(super) fn settings(&self) -> Vec<f64> {
        vec![self.betas[0], self.betas[1], self.epsilon, self.weight_decay]
    }

    pub(super) fn from_settings(learning_rate: f64, settings: &[f64]) -> Option<Self> {
        let &[beta1, beta2, epsilon, weight_decay] = settings else { return None };
        Some(Self { learning_rate, betas: [beta1, beta2], epsilon, weight_decay })
    }

    pub(super) fn validate(&self) -> Result<()> {
        check_fraction("beta1", self.betas[0])?;
        check_fraction("beta2", self.betas[1])?;
        check_non_negative("the weight decay", self.weight_decay)?;
        check_epsilon(self.epsilon)
    }

    /// Applies one Adam step. `updates` is the step's number, counted from 1.
    ///
    /// The order of the operations decides the last bit of each weight, so it must not change.
    pub(super) fn update<O: Operands>(
        &self,
        operands: O,
        updates: i64,
        rates: Rates,
        decay: WeightDecay,
    ) -> O::Output {
        let Self { betas: [beta1, beta2], epsilon, weight_decay, .. } = *self;
        let Rates { learning_rate, gradient_scale } = rates;
        let (penalty, shrink) = match decay {
            WeightDecay::Penalty => (weight_decay, 1.0),
            WeightDecay::Decoupled => (0.0, 1.0 - learning_rate * weight_decay),
        };
        let corrected_rate = learning_rate / (1.0 - power(beta1, updates));
        let bias2_root = (1.0 - power(beta2, updates)).sqrt();
        operands.run(move |w, g, [m, v]| {
            let g = g.mix(gradient_scale, penalty, &w);
            *m = m.mix(beta1, 1.0 - beta1, &g);
            *v = v.mix(beta2, 1.0, &g.times(1.0 - beta2).multiplied_by(&g));
            // If `g` is an array on a device, this frees its memory before more is allocated.
            drop(g);
            let direction = m.divided_by(&v.square_root().divide_then_add(bias2_root, epsilon));
            w.mix(shrink, -corrected_rate, &direction)
        })
    }
}

/// How the weight decay is applied.
pub(super) enum WeightDecay {
    /// The decay is added to the gradient, as in Adam.
    Penalty,
    /// The decay shrinks the weights directly, as in AdamW.
    Decoupled,
}

/// Raises `base` to `exponent` by repeated squaring. It avoids `powi` and `powf`, whose last bit
/// may differ between machines.
pub(super) fn power(mut base: f64, mut exponent: i64) -> f64 {
    let mut product = 1.0;
    while exponent > 0 {
        if exponent % 2 == 1 {
            product *= base;
        }
        base *= base;
        exponent /= 2;
    }
    product
}

/// Adam with decoupled weight decay, as in `torch.optim.AdamW`: the weights are multiplied by
/// `1 - learning_rate * weight_decay`, and then take [`Adam`]'s step with no penalty.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct AdamW(pub(super) Adam);

impl AdamW {
    /// AdamW with the usual settings. A common rate is 0.001.
    pub fn new(learning_rate: f64) -> Self {
        Self(Adam::new(learning_rate).weight_decay(0.01))
    }

    /// See [`Adam::betas`].
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self(self.0.betas(beta1, beta2))
    }

    /// See [`Adam::epsilon`].
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self(self.0.epsilon(epsilon))
    }

    /// Sets the fraction of each weight that a step with a learning rate of 1 takes away. The
    /// default is 0.01.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self(self.0.weight_decay(weight_decay))
    }
}
