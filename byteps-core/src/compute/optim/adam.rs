//! Adam, and AdamW, which differs only in how the weights decay.

use super::{Moments, Rates, Real, State, check_epsilon, check_fraction, check_non_negative};
use crate::Result;
use crate::tensor::array::{Arithmetic, Array, Elementwise};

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

    /// How slowly the mean and the variance forget. The defaults are 0.9 and 0.999.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: [beta1, beta2], ..self }
    }

    /// Keeps the divisor away from zero. The default is 1e-8.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The L2 penalty, added to the gradient. The default is 0.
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

    /// For update number `updates`: the weights' share in the gradient, what they are multiplied
    /// by, the rate with the mean's bias undone, and the root of the variance's bias.
    fn coefficients(&self, updates: i64, rates: Rates, decay: Decay) -> [f64; 4] {
        let [penalty, shrink] = match decay {
            Decay::Penalty => [self.weight_decay, 1.0],
            Decay::Decoupled => [0.0, 1.0 - rates.learning_rate * self.weight_decay],
        };
        let [bias1, bias2] = self.betas.map(|beta| 1.0 - power(beta, updates));
        [penalty, shrink, rates.learning_rate / bias1, bias2.sqrt()]
    }

    pub(super) fn update<R: Real>(
        &self,
        weights: &mut [R],
        gradient: &[R],
        state: Moments<'_, R>,
        rates: Rates,
        decay: Decay,
    ) {
        let [penalty, shrink, rate, bias2_root] =
            self.coefficients(state.updates, rates, decay).map(R::of);
        let [scale, epsilon] = [rates.gradient_scale, self.epsilon].map(R::of);
        let [keep1, keep2] = self.betas.map(R::of);
        let [take1, take2] = self.betas.map(|beta| R::of(1.0 - beta));
        let [mean, variance, ..] = state.slices;
        for ((w, &g), (m, v)) in weights.iter_mut().zip(gradient).zip(mean.iter_mut().zip(variance))
        {
            let g = scale * g + penalty * *w;
            *m = keep1 * *m + take1 * g;
            *v = keep2 * *v + take2 * g * g;
            *w = shrink * *w - rate * (*m / (v.sqrt() / bias2_root + epsilon));
        }
    }

    pub(super) fn update_array<A: Array>(
        &self,
        weights: &A,
        gradient: &A,
        state: &mut State<A>,
        rates: Rates,
        decay: Decay,
    ) -> Result<A> {
        let [penalty, shrink, rate, bias2_root] = self.coefficients(state.updates, rates, decay);
        let [beta1, beta2] = self.betas;
        let [(_, m), (_, v)] = &mut state.moments[..] else {
            unreachable!("the state of another optimizer")
        };
        let g = gradient.mix(rates.gradient_scale, penalty, weights)?;
        *m = m.mix(beta1, 1.0 - beta1, &g)?;
        *v = v.mix(beta2, 1.0, &g.times(1.0 - beta2)?.compute(Elementwise::Multiply(&g))?)?;
        drop(g);
        let unbias = Elementwise::Affine { factor: bias2_root.recip(), offset: self.epsilon };
        let divisor = v.compute(Elementwise::Sqrt)?.compute(unbias)?;
        weights.mix(shrink, -rate, &m.compute(Elementwise::Divide(&divisor))?)
    }
}

pub(super) enum Decay {
    /// Added to the gradient.
    Penalty,
    /// Applied to the weights.
    Decoupled,
}

/// By squaring, because the last bit of `powi` and `powf` may differ between machines.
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

    /// The share of each weight that a step at rate 1 takes away. The default is 0.01.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self(self.0.weight_decay(weight_decay))
    }
}
