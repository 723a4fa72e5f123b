//! MXNet's optimizers, under MXNet's names for them and for their settings.

use std::fmt;

use self::MxnetOption::*;
use super::adam::power;
use super::operand::{Operand, Operands};
use super::{Optimizer, Rates, UpdateRule, check_epsilon, check_fraction, check_non_negative};
use crate::compute::codec::StepSize;
use crate::{Error, Result};

/// Which of MXNet's optimizers is meant.
#[derive(Clone, Copy, Debug, PartialEq)]
enum MxnetKind {
    Test,
    Sgd,
    Nag,
    Adam,
    AdaGrad,
    RmsProp,
}

const KINDS: [(&str, MxnetKind); 6] = [
    ("test", MxnetKind::Test),
    ("sgd", MxnetKind::Sgd),
    ("nag", MxnetKind::Nag),
    ("adam", MxnetKind::Adam),
    ("adagrad", MxnetKind::AdaGrad),
    ("rmsprop", MxnetKind::RmsProp),
];

/// One setting of an MXNet optimizer, whatever that optimizer calls it. The discriminant is its
/// index in [`Mxnet::settings`].
#[derive(Clone, Copy, PartialEq)]
enum MxnetOption {
    LearningRate,
    RateFactor,
    WeightDecay,
    DecayFactor,
    Rescale,
    GradientLimit,
    /// The decay rate of the first running average. `Beta2` is that of the second.
    Beta1,
    Beta2,
    Epsilon,
    Centred,
    WeightLimit,
}

const SETTINGS: usize = WeightLimit as usize + 1;

/// A setting's name in MXNet, which `MxnetOption` it is, and its default.
type OptionSpec = (&'static str, MxnetOption, f64);

impl MxnetKind {
    /// Lists the settings that this optimizer accepts.
    fn settings(self) -> impl Iterator<Item = OptionSpec> {
        let own: &[OptionSpec] = match self {
            Self::Test => &[],
            Self::Sgd | Self::Nag => &[("momentum", Beta1, 0.0)],
            Self::Adam => {
                &[("beta1", Beta1, 0.9), ("beta2", Beta2, 0.999), ("epsilon", Epsilon, 1e-8)]
            }
            Self::AdaGrad => &[("eps", Epsilon, 1e-7)],
            Self::RmsProp => &[
                ("gamma1", Beta1, 0.9),
                ("gamma2", Beta2, 0.9),
                ("epsilon", Epsilon, 1e-8),
                ("centered", Centred, 0.0),
                ("clip_weights", WeightLimit, f64::INFINITY),
            ],
        };
        let rate = if matches!(self, Self::Adam | Self::RmsProp) { 0.001 } else { 0.01 };
        let common = [
            ("rescale_grad", Rescale, 1.0),
            ("learning_rate", LearningRate, rate),
            ("lr_mult", RateFactor, 1.0),
            ("wd", WeightDecay, 0.0),
            ("wd_mult", DecayFactor, 1.0),
            ("clip_gradient", GradientLimit, f64::INFINITY),
        ];
        let used = if self == Self::Test { 1 } else { common.len() };
        common.into_iter().take(used).chain(own.iter().copied())
    }
}

/// One of MXNet's optimizers with its settings.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Mxnet {
    kind: MxnetKind,
    /// The settings' values, indexed by [`MxnetOption`]. Those that the optimizer does not have are
    /// zero.
    pub settings: [f64; SETTINGS],
}

impl Optimizer {
    /// One of MXNet's optimizers, with MXNet's formula, names and defaults.
    ///
    /// | `name` | its own settings |
    /// |---|---|
    /// | `test`, which adds the gradient | |
    /// | `sgd`, `nag` | `momentum` |
    /// | `adam` | `beta1`, `beta2`, `epsilon` |
    /// | `adagrad` | `eps` |
    /// | `rmsprop` | `gamma1`, `gamma2`, `epsilon`, `centered` (0 or 1), `clip_weights` |
    ///
    /// All take `rescale_grad`, and all but `test` take `learning_rate`, `lr_mult`, `wd`, `wd_mult`
    /// and `clip_gradient`. `multi_precision` is accepted and always on.
    ///
    /// ```
    /// # use byteps_core::Optimizer;
    /// let sgd = Optimizer::mxnet("sgd", &[("learning_rate", 0.1), ("momentum", 0.9)])?;
    /// # Ok::<(), byteps_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// Fails if `name` is not in the table, if the optimizer has no such setting, or if a value is
    /// out of range.
    pub fn mxnet(name: &str, settings: &[(&str, f64)]) -> Result<Self> {
        let mut mxnet = Mxnet::named(name).ok_or_else(|| {
            let known = KINDS.map(|(name, _)| name).join(", ");
            Error::input(format_args!("there is no optimizer {name:?}; MXNet's are {known}"))
        })?;
        for &(given, value) in settings.iter().filter(|(given, _)| *given != "multi_precision") {
            let known = || mxnet.kind.settings();
            let Some((_, setting, _)) = known().find(|(known, ..)| *known == given) else {
                let known = known().map(|(name, ..)| name).collect::<Vec<_>>().join(", ");
                return Err(Error::input(format_args!(
                    "the optimizer {name:?} has no setting {given:?}; it has {known}"
                )));
            };
            mxnet.settings[setting as usize] = value;
        }
        mxnet.validate()?;
        Ok(Self(UpdateRule::Mxnet(mxnet)))
    }
}

impl Mxnet {
    /// Returns the optimizer of this name, in upper or lower case, with its default settings.
    pub fn named(name: &str) -> Option<Self> {
        let &(_, kind) = KINDS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?;
        let mut settings = [0.0; SETTINGS];
        for (_, setting, default) in kind.settings() {
            settings[setting as usize] = default;
        }
        Some(Self { kind, settings })
    }

    pub fn name(&self) -> &'static str {
        KINDS[self.kind as usize].0
    }

    fn get(&self, setting: MxnetOption) -> f64 {
        self.settings[setting as usize]
    }

    pub fn learning_rate(&self) -> f64 {
        self.get(LearningRate)
    }

    pub fn step_size(&self, rates: Rates) -> StepSize {
        let has_rate = self.kind != MxnetKind::Test;
        let rate = if has_rate { rates.learning_rate * self.get(RateFactor) } else { 1.0 };
        // The momentum of SGD and NAG holds steps that are already multiplied by their learning
        // rate. So even with momentum, the update depends only on the product of the rate and the
        // gradient, which is what `is_linear` means.
        let is_sgd = matches!(self.kind, MxnetKind::Sgd | MxnetKind::Nag);
        StepSize {
            learning_rate: rate as f32,
            gradient_scale: (self.get(Rescale) * rates.gradient_scale).abs() as f32,
            is_linear: is_sgd && self.get(GradientLimit).is_infinite(),
        }
    }

    pub fn validate(&self) -> Result<()> {
        self.kind.settings().try_for_each(|(name, setting, _)| {
            let value = self.get(setting);
            let must_be = |holds, requirement| super::require(holds, name, value, requirement);
            match setting {
                Rescale => must_be(value.is_finite(), "finite"),
                GradientLimit | WeightLimit => must_be(value > 0.0, "above 0"),
                Centred => must_be(value == 0.0 || value == 1.0, "0 or 1"),
                Beta1 | Beta2 => check_fraction(name, value),
                Epsilon => check_epsilon(value),
                _ => check_non_negative(name, value),
            }
        })
    }

    pub fn moments(&self) -> &'static [&'static str] {
        match self.kind {
            MxnetKind::Sgd | MxnetKind::Nag if self.get(Beta1) > 0.0 => &["momentum"],
            MxnetKind::Test | MxnetKind::Sgd | MxnetKind::Nag => &[],
            MxnetKind::Adam => &["mean", "variance"],
            MxnetKind::AdaGrad => &["history"],
            MxnetKind::RmsProp if self.get(Centred) == 0.0 => &["mean_square"],
            MxnetKind::RmsProp => &["mean_square", "mean", "momentum"],
        }
    }

    /// Applies one optimizer step. `updates` is the step's number, counted from 1.
    pub fn update<O: Operands>(&self, operands: O, updates: i64, rates: Rates) -> O::Output {
        let rate = rates.learning_rate * self.get(RateFactor);
        let decay = self.get(WeightDecay) * self.get(DecayFactor);
        let scale = self.get(Rescale) * rates.gradient_scale;
        let [limit, beta1, beta2, epsilon, weight_limit] =
            [GradientLimit, Beta1, Beta2, Epsilon, WeightLimit].map(|setting| self.get(setting));
        // Some optimizers clip the gradient before they add the weight decay, and some after.
        let clip_first =
            move |g: O::Value, w: &O::Value| g.times(scale).clamped(limit).mix(1.0, decay, w);
        let clip_last = move |g: O::Value, w: &O::Value| g.mix(scale, decay, w).clamped(limit);
        match self.kind {
            MxnetKind::Test => operands.run(move |w, g, []| w.mix(1.0, scale, &g)),
            MxnetKind::Sgd | MxnetKind::Nag if beta1 == 0.0 => {
                operands.run(move |w, g, []| w.mix(1.0, -rate, &clip_first(g, &w)))
            }
            MxnetKind::Sgd => operands.run(move |w, g, [m]| {
                *m = m.mix(beta1, -rate, &clip_first(g, &w));
                w.mix(1.0, 1.0, m)
            }),
            MxnetKind::Nag => operands.run(move |w, g, [m]| {
                let g = clip_first(g, &w);
                *m = m.mix(beta1, -rate, &g);
                w.mix(1.0, 1.0, &m.mix(beta1, -rate, &g))
            }),
            MxnetKind::Adam => {
                let [bias1, bias2] = [beta1, beta2].map(|beta| 1.0 - power(beta, updates));
                let rate = rate * bias2.sqrt() / bias1;
                operands.run(move |w, g, [m, v]| {
                    let g = clip_last(g, &w);
                    *m = m.mix(beta1, 1.0 - beta1, &g);
                    *v = v.mix(beta2, 1.0 - beta2, &g.squared());
                    w.mix(1.0, -rate, &m.divided_by(&v.square_root().plus(epsilon)))
                })
            }
            MxnetKind::AdaGrad => operands.run(move |w, g, [history]| {
                let g = g.times(scale).clamped(limit);
                *history = history.mix(1.0, 1.0, &g.squared());
                w.mix(
                    1.0,
                    -rate,
                    &g.divided_by(&history.plus(epsilon).square_root()).mix(1.0, decay, &w),
                )
            }),
            MxnetKind::RmsProp if self.get(Centred) == 0.0 => operands.run(move |w, g, [n]| {
                let g = clip_last(g, &w);
                *n = n.mix(beta1, 1.0 - beta1, &g.squared());
                w.mix(1.0, -rate, &g.divided_by(&n.plus(epsilon).square_root()))
                    .clamped(weight_limit)
            }),
            MxnetKind::RmsProp => operands.run(move |w, g, [n, mean, delta]| {
                let g = clip_last(g, &w);
                *n = n.mix(beta1, 1.0 - beta1, &g.squared());
                *mean = mean.mix(beta1, 1.0 - beta1, &g);
                let deviation = n.mix(1.0, -1.0, &mean.squared()).plus(epsilon).square_root();
                *delta = delta.mix(beta2, -rate, &g.divided_by(&deviation));
                w.mix(1.0, 1.0, delta).clamped(weight_limit)
            }),
        }
    }
}

impl fmt::Display for Mxnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MXNet's {}", self.name())?;
        let mut changed = self.kind.settings().filter(|&(_, s, default)| self.get(s) != default);
        changed.try_for_each(|(name, setting, _)| write!(f, " {name}={}", self.get(setting)))
    }
}
