//! Users' own optimizers.

use std::any::TypeId;
use std::fmt;
use std::sync::{Arc, Mutex};

use bytemuck::{cast_slice, cast_slice_mut};

use super::{MOMENTS_MAX, Moments, Optimizer, Rates, Real, State, UpdateRule};
use crate::tensor::array::Array;
use crate::{Error, Result, Values, lock};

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
    /// What processes and checkpoints know it by.
    const NAME: &'static str;

    /// The names of the numbers that it keeps for each element: at most four. They start at zero.
    const MOMENTS: &'static [&'static str];

    /// Moves one weight. It must depend on nothing but its arguments. For 16-bit values, `weight`
    /// is the master copy.
    fn update(weight: &mut f32, gradient: f32, moments: &mut [f32], now: &Hyperparameters<'_>);
}

/// What a [`Formula`] is told about one update. On a store it travels with the push.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Hyperparameters<'a> {
    /// The rate at this step.
    pub learning_rate: f64,
    /// What was given to [`Optimizer::custom`].
    pub settings: &'a [f64],
    /// The number of this update of the tensor, from 1.
    pub updates: u64,
}

impl<'a> Hyperparameters<'a> {
    /// For testing a formula.
    pub fn new(learning_rate: f64, settings: &'a [f64], updates: u64) -> Self {
        Self { learning_rate, settings, updates }
    }
}

type Sweep = fn(&mut [f32], &[f32], [&mut [f32]; MOMENTS_MAX], f32, &Hyperparameters<'_>);

/// A `Formula` as a value.
#[derive(Clone, Copy)]
pub(super) struct Code {
    pub name: &'static str,
    pub moments: &'static [&'static str],
    id: TypeId,
    sweep: Sweep,
}

impl Code {
    fn of<F: Formula>() -> Self {
        let sweep: Sweep = |weights, gradient, mut moments, scale, now| {
            let (count, mut own) = (F::MOMENTS.len(), [0.0; MOMENTS_MAX]);
            for (at, (weight, gradient)) in weights.iter_mut().zip(gradient).enumerate() {
                own.iter_mut().zip(&moments[..count]).for_each(|(own, all)| *own = all[at]);
                F::update(weight, scale * gradient, &mut own[..count], now);
                moments[..count].iter_mut().zip(own).for_each(|(all, own)| all[at] = own);
            }
        };
        Self { name: F::NAME, moments: F::MOMENTS, id: TypeId::of::<F>(), sweep }
    }
}

impl PartialEq for Code {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl fmt::Debug for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Custom {
    pub code: Code,
    pub learning_rate: f64,
    pub settings: Vec<f64>,
}

impl Optimizer {
    /// Your own [`Formula`], with up to 64 `settings` of its own.
    pub fn custom<F: Formula>(learning_rate: f64, settings: &[f64]) -> Self {
        Self(UpdateRule::Custom(Custom {
            code: Code::of::<F>(),
            learning_rate,
            settings: settings.into(),
        }))
    }
}

impl Custom {
    pub fn validate(&self) -> Result<()> {
        let Code { name, moments, .. } = self.code;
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

    /// `R` is `f32`.
    pub fn update<R: Real>(
        &self,
        weights: &mut [R],
        gradient: &[R],
        state: Moments<'_, R>,
        rates: Rates,
    ) {
        let (settings, updates) = (&self.settings, state.updates as u64);
        let now = Hyperparameters::new(rates.learning_rate, settings, updates);
        let (moments, scale) = (state.slices.map(cast_slice_mut), rates.gradient_scale as f32);
        let (weights, gradient) = (cast_slice_mut(weights), cast_slice(gradient));
        crate::reentry::forbid(|| (self.code.sweep)(weights, gradient, moments, scale, &now));
    }

    /// The formula is code for the host, so the arrays go there and back.
    pub fn update_array<A: Array>(
        &self,
        weights: &A,
        gradient: &A,
        state: &mut State<A>,
        rates: Rates,
    ) -> Result<A> {
        let read = |array: &A| array.download(|v| cast_slice::<u8, f32>(v.as_bytes()).to_vec());
        let moments = state.moments.iter().map(|(name, moment)| Ok((*name, read(moment)?)));
        let mut on_host =
            State { updates: state.updates, moments: moments.collect::<Result<_>>()? };
        let mut values = read(weights)?;
        self.update(&mut values, &read(gradient)?, on_host.slices(), rates);
        for ((_, moment), (_, new)) in state.moments.iter_mut().zip(&on_host.moments) {
            *moment = moment.upload(Values::new(new))?;
        }
        weights.upload(Values::new(&values))
    }
}

/// The formulas that a process can run as an owner. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Formulas(Arc<Mutex<Vec<Code>>>);

impl Formulas {
    /// A set that shares nothing with this one.
    pub fn detached(&self) -> Self {
        Self(Arc::new(lock(&self.0).clone().into()))
    }

    pub fn and<F: Formula>(&self) -> Self {
        let more = self.detached();
        lock(&more.0).push(Code::of::<F>());
        more
    }

    /// Makes the optimizer's formula known, if it has one.
    pub fn learn(&self, optimizer: &Optimizer) -> Result<()> {
        let UpdateRule::Custom(Custom { code, .. }) = &optimizer.0 else { return Ok(()) };
        let mut known = lock(&self.0);
        match known.iter().find(|known| known.name == code.name) {
            None => known.push(*code),
            Some(known) if known == code => {}
            Some(_) => return Err(Error::input(format_args!("two formulas are named {code:?}"))),
        }
        Ok(())
    }

    pub(super) fn find(&self, name: &str) -> Option<Code> {
        lock(&self.0).iter().find(|code| code.name == name).copied()
    }
}
