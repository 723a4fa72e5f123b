//! MXNet's optimizers, by the names that it gives them and their settings.

use std::fmt;

use self::MxnetOption::*;
use super::adam::power;
use super::operand::{Operand, Operands};
use super::{Optimizer, Rates, UpdateRule, check_epsilon, check_fraction, check_non_negative};
use crate::compute::codec::StepSize;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Family {
    Test,
    Sgd,
    Nag,
    Adam,
    AdaGrad,
    RmsProp,
}

const FAMILIES: [(&str, Family); 6] = [
    ("test", Family::Test),
    ("sgd", Family::Sgd),
    ("nag", Family::Nag),
    ("adam", Family::Adam),
    ("adagrad", Family::AdaGrad),
    ("rmsprop", Family::RmsProp),
];

#[derive(Clone, Copy, PartialEq)]
enum MxnetOption {
    LearningRate,
    RateFactor,
    Decay,
    DecayFactor,
    Rescale,
    GradientLimit,
    /// How slowly the first and the second running average forget.
    Keep1,
    Keep2,
    Epsilon,
    Centred,
    WeightLimit,
}

const SETTINGS: usize = WeightLimit as usize + 1;

/// A setting's name, its meaning and its default.
type Known = (&'static str, MxnetOption, f64);

impl Family {
    fn settings(self) -> impl Iterator<Item = Known> {
        let own: &[Known] = match self {
            Self::Test => &[],
            Self::Sgd | Self::Nag => &[("momentum", Keep1, 0.0)],
            Self::Adam => {
                &[("beta1", Keep1, 0.9), ("beta2", Keep2, 0.999), ("epsilon", Epsilon, 1e-8)]
            }
            Self::AdaGrad => &[("eps", Epsilon, 1e-7)],
            Self::RmsProp => &[
                ("gamma1", Keep1, 0.9),
                ("gamma2", Keep2, 0.9),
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
            ("wd", Decay, 0.0),
            ("wd_mult", DecayFactor, 1.0),
            ("clip_gradient", GradientLimit, f64::INFINITY),
        ];
        let used = if self == Self::Test { 1 } else { common.len() };
        common.into_iter().take(used).chain(own.iter().copied())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Mxnet {
    family: Family,
    /// By `MxnetOption`. Those that the family lacks are zero.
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
    pub fn mxnet(name: &str, settings: &[(&str, f64)]) -> Result<Self> {
        let mut mxnet = Mxnet::named(name).ok_or_else(|| {
            let known = FAMILIES.map(|(name, _)| name).join(", ");
            Error::input(format_args!("there is no optimizer {name:?}; MXNet's are {known}"))
        })?;
        for &(given, value) in settings.iter().filter(|(given, _)| *given != "multi_precision") {
            let known = || mxnet.family.settings();
            let Some((_, setting, _)) = known().find(|(known, ..)| *known == given) else {
                let known = known().map(|(name, ..)| name).collect::<Vec<_>>().join(", ");
                return Err(Error::input(format_args!(
                    "the optimizer {name:?} has no setting {given:?}; it has {known}"
                )));
            };
            mxnet.settings[setting as usize] = value;
        }
        mxnet.validate().map(|()| Self(UpdateRule::Mxnet(mxnet)))
    }
}

impl Mxnet {
    /// With its defaults.
    pub fn named(name: &str) -> Option<Self> {
        let &(_, family) = FAMILIES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?;
        let mut settings = [0.0; SETTINGS];
        family.settings().for_each(|(_, setting, default)| settings[setting as usize] = default);
        Some(Self { family, settings })
    }

    pub fn name(&self) -> &'static str {
        FAMILIES[self.family as usize].0
    }

    fn get(&self, setting: MxnetOption) -> f64 {
        self.settings[setting as usize]
    }

    pub fn learning_rate(&self) -> f64 {
        self.get(LearningRate)
    }

    pub fn step_size(&self, rates: Rates) -> StepSize {
        let has_rate = self.family != Family::Test;
        let rate = if has_rate { rates.learning_rate * self.get(RateFactor) } else { 1.0 };
        // The momentum of these two holds steps, which a later rate does not multiply.
        let is_sgd = matches!(self.family, Family::Sgd | Family::Nag);
        StepSize {
            learning_rate: rate as f32,
            gradient_scale: (self.get(Rescale) * rates.gradient_scale).abs() as f32,
            is_linear: is_sgd && self.get(GradientLimit).is_infinite(),
        }
    }

    pub fn validate(&self) -> Result<()> {
        self.family.settings().try_for_each(|(name, setting, _)| {
            let value = self.get(setting);
            let must_be = |holds: bool, what: &str| match holds {
                true => Ok(()),
                false => Err(Error::input(format_args!("{name} is {value}; it must be {what}"))),
            };
            match setting {
                Rescale => must_be(value.is_finite(), "finite"),
                GradientLimit | WeightLimit => must_be(value > 0.0, "above 0"),
                Centred => must_be(value == 0.0 || value == 1.0, "0 or 1"),
                Keep1 | Keep2 => check_fraction(name, value),
                Epsilon => check_epsilon(value),
                _ => check_non_negative(name, value),
            }
        })
    }

    pub fn moments(&self) -> &'static [&'static str] {
        match self.family {
            Family::Sgd | Family::Nag if self.get(Keep1) > 0.0 => &["momentum"],
            Family::Test | Family::Sgd | Family::Nag => &[],
            Family::Adam => &["mean", "variance"],
            Family::AdaGrad => &["history"],
            Family::RmsProp if self.get(Centred) == 0.0 => &["mean_square"],
            Family::RmsProp => &["mean_square", "mean", "momentum"],
        }
    }

    /// Update number `updates`, from 1.
    pub fn update<O: Operands>(&self, operands: O, updates: i64, rates: Rates) -> O::Output {
        let rate = rates.learning_rate * self.get(RateFactor);
        let decay = self.get(Decay) * self.get(DecayFactor);
        let scale = self.get(Rescale) * rates.gradient_scale;
        let [limit, keep1, keep2, epsilon, weight_limit] =
            [GradientLimit, Keep1, Keep2, Epsilon, WeightLimit].map(|setting| self.get(setting));
        // Some families clip the gradient before they add the decay, and some after.
        let clip_first = move |g: O::X, w: &O::X| g.times(scale).within(limit).mix(1.0, decay, w);
        let clip_last = move |g: O::X, w: &O::X| g.mix(scale, decay, w).within(limit);
        match self.family {
            Family::Test => operands.run(move |w, g, []| w.mix(1.0, scale, &g)),
            Family::Sgd | Family::Nag if keep1 == 0.0 => {
                operands.run(move |w, g, []| w.mix(1.0, -rate, &clip_first(g, &w)))
            }
            Family::Sgd => operands.run(move |w, g, [m]| {
                *m = m.mix(keep1, -rate, &clip_first(g, &w));
                w.mix(1.0, 1.0, m)
            }),
            Family::Nag => operands.run(move |w, g, [m]| {
                let g = clip_first(g, &w);
                *m = m.mix(keep1, -rate, &g);
                w.mix(1.0, 1.0, &m.mix(keep1, -rate, &g))
            }),
            Family::Adam => {
                let [bias1, bias2] = [keep1, keep2].map(|beta| 1.0 - power(beta, updates));
                let rate = rate * bias2.sqrt() / bias1;
                operands.run(move |w, g, [m, v]| {
                    let g = clip_last(g, &w);
                    *m = m.mix(keep1, 1.0 - keep1, &g);
                    *v = v.mix(keep2, 1.0 - keep2, &g.squared());
                    w.mix(1.0, -rate, &m.over(&v.root().plus(epsilon)))
                })
            }
            Family::AdaGrad => operands.run(move |w, g, [history]| {
                let g = g.times(scale).within(limit);
                *history = history.mix(1.0, 1.0, &g.squared());
                w.mix(1.0, -rate, &g.over(&history.plus(epsilon).root()).mix(1.0, decay, &w))
            }),
            Family::RmsProp if self.get(Centred) == 0.0 => operands.run(move |w, g, [n]| {
                let g = clip_last(g, &w);
                *n = n.mix(keep1, 1.0 - keep1, &g.squared());
                w.mix(1.0, -rate, &g.over(&n.plus(epsilon).root())).within(weight_limit)
            }),
            Family::RmsProp => operands.run(move |w, g, [n, mean, delta]| {
                let g = clip_last(g, &w);
                *n = n.mix(keep1, 1.0 - keep1, &g.squared());
                *mean = mean.mix(keep1, 1.0 - keep1, &g);
                let deviation = n.mix(1.0, -1.0, &mean.squared()).plus(epsilon).root();
                *delta = delta.mix(keep2, -rate, &g.over(&deviation));
                w.mix(1.0, 1.0, delta).within(weight_limit)
            }),
        }
    }
}

impl fmt::Display for Mxnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MXNet's {}", self.name())?;
        let mut changed = self.family.settings().filter(|&(_, s, default)| self.get(s) != default);
        changed.try_for_each(|(name, setting, _)| write!(f, " {name}={}", self.get(setting)))
    }
}
