//! Users' own optimizers.

use std::any::TypeId;
use std::fmt;
use std::sync::{Arc, Mutex};

use super::{MOMENTS_MAX, Optimizer, Rates, Slices, State, UpdateRule};
use crate::tensor::array::Array;
use crate::tensor::values::OwnedValues;
use crate::{Error, Result, lock};

const SETTINGS_MAX: usize = 64;
const NAME_BYTES_MAX: usize = 256;

/// An optimizer of your own, for [`Optimizer::custom`]. It updates one element at a time, so it can
/// run wherever a part of a tensor lies: on a worker, or on the owners of a
/// [`KVStore`](crate::KVStore).
///
/// A dedicated server has only the code that it was built with. Start it from your own program,
/// with [`Config::formula`](crate::Config::formula).
///
/// ```
/// use byteps_core::{Formula, Hyperparameters, Optimizer};
///
/// struct Signum;
///
/// impl Formula for Signum {
///     const NAME: &str = "signum";
///     const MOMENTS: &[&str] = &["momentum"];
///
///     fn update(weight: &mut f32, gradient: f32, moments: &mut [f32], now: &Hyperparameters) {
///         let keep = now.settings[0] as f32;
///         moments[0] = keep * moments[0] + (1.0 - keep) * gradient;
///         *weight -= now.learning_rate as f32 * moments[0].signum();
///     }
/// }
///
/// let optimizer = Optimizer::custom::<Signum>(0.01, &[0.9]);
/// ```
pub trait Formula: 'static {
    /// The name that identifies the formula in other processes and in checkpoints.
    const NAME: &'static str;

    /// The names of the numbers that the formula keeps for each element: at most four. They start
    /// at zero.
    const MOMENTS: &'static [&'static str];

    /// Updates one weight. The result must depend on nothing but the arguments. For 16-bit values,
    /// `weight` is the f32 master copy.
    fn update(weight: &mut f32, gradient: f32, moments: &mut [f32], now: &Hyperparameters<'_>);
}

/// The settings that a [`Formula`] gets for one update. On a store they are sent with the push.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Hyperparameters<'a> {
    /// The learning rate at this step.
    pub learning_rate: f64,
    /// The settings that were given to [`Optimizer::custom`].
    pub settings: &'a [f64],
    /// The number of this update of the tensor, from 1.
    pub updates: u64,
}

impl<'a> Hyperparameters<'a> {
    /// Builds the settings by hand, to test a formula.
    pub fn new(learning_rate: f64, settings: &'a [f64], updates: u64) -> Self {
        Self { learning_rate, settings, updates }
    }
}

/// A function that applies a `Formula` to every element of a slice. Its arguments are the weights,
/// the gradient, the moments, the gradient's scale and the settings.
type SliceUpdate = fn(&mut [f32], &[f32], [&mut [f32]; MOMENTS_MAX], f32, &Hyperparameters<'_>);

/// A [`Formula`] with its type erased, so that it can be stored and looked up by name.
#[derive(Clone, Copy)]
pub(super) struct ErasedFormula {
    pub name: &'static str,
    pub moments: &'static [&'static str],
    id: TypeId,
    update_slices: SliceUpdate,
}

impl ErasedFormula {
    fn of<F: Formula>() -> Self {
        let update_slices: SliceUpdate = |weights, gradient, mut moments, scale, now| {
            let count = F::MOMENTS.len();
            let mut element_moments = [0.0; MOMENTS_MAX];
            for (at, (weight, gradient)) in weights.iter_mut().zip(gradient).enumerate() {
                for (value, moment) in element_moments.iter_mut().zip(&moments[..count]) {
                    *value = moment[at];
                }
                F::update(weight, scale * gradient, &mut element_moments[..count], now);
                for (moment, value) in moments[..count].iter_mut().zip(element_moments) {
                    moment[at] = value;
                }
            }
        };
        Self { name: F::NAME, moments: F::MOMENTS, id: TypeId::of::<F>(), update_slices }
    }
}

impl PartialEq for ErasedFormula {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl fmt::Debug for ErasedFormula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

/// An optimizer that runs a user's formula.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Custom {
    pub formula: ErasedFormula,
    pub learning_rate: f64,
    pub settings: Vec<f64>,
}

impl Optimizer {
    /// An optimizer that runs your own [`Formula`], with up to 64 `settings` that are passed to it.
    pub fn custom<F: Formula>(learning_rate: f64, settings: &[f64]) -> Self {
        Self(UpdateRule::Custom(Custom {
            formula: ErasedFormula::of::<F>(),
            learning_rate,
            settings: settings.into(),
        }))
    }
}

impl Custom {
    pub fn validate(&self) -> Result<()> {
        let ErasedFormula { name, moments, .. } = self.formula;
        let is_taken = |(at, moment): (usize, &&str)| {
            moments[..at].contains(moment)
                || ["updates", "master"].contains(moment)
                || moment.contains('/')
        };
        let problem = if name.len() > NAME_BYTES_MAX {
            format!("has a name of over {NAME_BYTES_MAX} bytes")
        } else if moments.len() > MOMENTS_MAX || self.settings.len() > SETTINGS_MAX {
            format!("has more than {MOMENTS_MAX} moments or {SETTINGS_MAX} settings")
        } else if let Some((_, moment)) = moments.iter().enumerate().find(|&m| is_taken(m)) {
            format!("needs another name for its moment {moment:?}")
        } else {
            return Ok(());
        };
        Err(Error::input(format_args!("the formula {name:?} {problem}")))
    }

    /// Applies one step of the formula to f32 slices in host memory. `updates` is the step's
    /// number, counted from 1.
    pub fn update(&self, slices: Slices<'_, f32>, updates: i64, rates: Rates) {
        let Slices { weights, gradient, moments } = slices;
        let now = Hyperparameters::new(rates.learning_rate, &self.settings, updates as u64);
        let scale = rates.gradient_scale as f32;
        crate::reentry::forbid(|| {
            (self.formula.update_slices)(weights, gradient, moments, scale, &now)
        });
    }

    /// Applies one step of the formula to arrays on a device, and returns the new weights. A
    /// `Formula` runs on the CPU, so the arrays are downloaded, updated and uploaded again.
    pub fn update_array<A: Array>(
        &self,
        weights: &A,
        gradient: &A,
        state: &mut State<A>,
        rates: Rates,
    ) -> Result<A> {
        let read = |array: &A| array.download(OwnedValues::new)?;
        let moments = state.moments.iter().map(|(name, moment)| Ok((*name, read(moment)?)));
        let mut on_host =
            State { updates: state.updates, moments: moments.collect::<Result<_>>()? };
        let mut values = read(weights)?;
        let gradient = read(gradient)?;
        let slices = Slices::new(values.bytes_mut(), gradient.bytes(), on_host.slices().slices);
        self.update(slices, state.updates, rates);
        for ((_, moment), (_, new)) in state.moments.iter_mut().zip(&on_host.moments) {
            *moment = moment.upload(new.as_values())?;
        }
        weights.upload(values.as_values())
    }
}

/// The custom formulas that a process can run as the owner of a stored value. Clones share one set.
#[derive(Clone, Debug, Default)]
pub(crate) struct Formulas(Arc<Mutex<Vec<ErasedFormula>>>);

impl Formulas {
    /// Returns an independent copy of the set, which does not get formulas that are added to `self`
    /// later.
    pub fn detached(&self) -> Self {
        Self(Arc::new(lock(&self.0).clone().into()))
    }

    /// Returns an independent copy of the set that also holds `F`.
    pub fn and<F: Formula>(&self) -> Self {
        let more = self.detached();
        lock(&more.0).push(ErasedFormula::of::<F>());
        more
    }

    /// Adds the optimizer's custom formula, if it has one. Fails if another formula has the same
    /// name.
    pub fn learn(&self, optimizer: &Optimizer) -> Result<()> {
        let UpdateRule::Custom(Custom { formula, .. }) = &optimizer.0 else { return Ok(()) };
        let mut known = lock(&self.0);
        match known.iter().find(|known| known.name == formula.name) {
            None => known.push(*formula),
            Some(known) if known == formula => {}
            Some(_) => {
                return Err(Error::input(format_args!("two formulas are named {formula:?}")));
            }
        }
        Ok(())
    }

    pub(super) fn find(&self, name: &str) -> Option<ErasedFormula> {
        lock(&self.0).iter().find(|formula| formula.name == name).copied()
    }
}
