//! Reading and restoring the optimizer's state, as named tensors.

use std::collections::BTreeMap;
use std::fmt;

use super::{DistributedTrainer, Mode, Model};
use crate::log::Text;
use crate::tensor::array::Array;
use crate::tensor::values::{Layout, OnHost, OwnedValues, Values, ValuesMut};
use crate::{Error, Result};

/// Named tensors on the host, from [`DistributedTrainer::optimizer_state`].
pub struct OptimizerState<'a>(Vec<(String, OnHost<'a>)>);

impl OptimizerState<'_> {
    /// Each tensor's name and values.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Values<'_>)> {
        self.0.iter().map(|(name, part)| (name.as_str(), part.as_values()))
    }
}

impl PartialEq for OptimizerState<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl fmt::Debug for OptimizerState<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

/// One tensor of the state, where it lives.
pub(super) enum Part<'a, A> {
    Host(Values<'a>),
    Device(&'a A),
}

pub(super) enum PartMut<'a, A> {
    Host(ValuesMut<'a>),
    Device(&'a mut A),
}

impl<'a, A: Array> Part<'a, A> {
    pub fn on_host(self) -> Result<OnHost<'a>> {
        match self {
            Self::Host(values) => Ok(OnHost::Borrowed(values)),
            Self::Device(array) => array.download(OwnedValues::new)?.map(OnHost::Owned),
        }
    }
}

impl<A: Array> PartMut<'_, A> {
    /// `values` has the part's layout.
    pub fn set(self, values: Values<'_>) -> Result<()> {
        match self {
            Self::Host(own) => own.into_bytes().copy_from_slice(values.as_bytes()),
            Self::Device(array) => *array = array.upload(values)?,
        }
        Ok(())
    }
}

impl<M: Model> DistributedTrainer<M> {
    /// What it takes, beside the model's values, to go on with the same bits. Unlike
    /// [`save`](Self::save) it sends nothing, so it works after a failure too. It is the same on all
    /// ranks, unless they are [elastic](super::Elastic). What is on a device is copied to the host,
    /// which can fail. So does a call while updates are [due](Self::wait_all), or made on a store.
    ///
    /// `steps`, `skipped_steps` and `learning_rate/GROUP` belong to the trainer. With a built-in
    /// optimizer each trained parameter has `NAME/updates`, its moments such as
    /// `NAME/momentum`, and for 16 bits `NAME/master`, all under `parameter/`.
    pub fn optimizer_state(&self) -> Result<OptimizerState<'_>> {
        self.expect_none_due("optimizer_state")?;
        self.expect_state_here()?;
        let on_host = self.state().into_iter().map(|(name, part)| Ok((name, part.on_host()?)));
        on_host.collect::<Result<_>>().map(OptimizerState)
    }

    fn expect_state_here(&self) -> Result<()> {
        match self.mode {
            Mode::Stored(_) => Err(Error::input(format_args!(
                "the optimizer's state of {} is on its store; use save and load",
                self.label
            ))),
            _ => Ok(()),
        }
    }

    fn state(&self) -> Vec<(String, Part<'_, M::Array>)> {
        let count = |count| {
            Part::Host(Values::new::<i64>(bytemuck::cast_slice(std::slice::from_ref(count))))
        };
        let mut state = vec![
            ("steps".to_owned(), count(&self.steps)),
            ("skipped_steps".to_owned(), count(&self.skipped_steps)),
        ];
        for group in &self.groups {
            let rate = Values::new(std::slice::from_ref(&group.rate));
            state.push((format!("learning_rate/{}", group.name), Part::Host(rate)));
        }
        for trained in self.trained.iter().filter(|_| !self.is_external()) {
            let name = trained.entry.parameter.name();
            let parts = trained.slot.state().into_iter();
            state.extend(parts.map(|(part, values)| (format!("parameter/{name}/{part}"), values)));
        }
        state
    }

    /// Takes back what [`optimizer_state`](Self::optimizer_state) gave, in any order. It sends
    /// nothing, so every rank must restore the same state. A state that does not fit is an error
    /// and changes nothing.
    pub fn restore_optimizer_state<'a>(
        &mut self,
        saved: impl IntoIterator<Item = (impl AsRef<str>, Values<'a>)>,
    ) -> Result<()> {
        self.expect_none_due("you load a saved model and state")?;
        self.expect_state_here()?;
        let mut saved: BTreeMap<_, _> =
            saved.into_iter().map(|(name, values)| (name.as_ref().to_owned(), values)).collect();
        let refuse = |name: &str, problem: String| {
            Error::input(format_args!("'{}' of the saved optimizer state {problem}", Text(name)))
        };
        let mut sources = Vec::new();
        for (name, own) in self.state() {
            let own = match own {
                Part::Host(values) => values.layout(),
                Part::Device(array) => Layout::of(array),
            };
            let source = saved.remove(&name).ok_or_else(|| refuse(&name, "is missing".into()))?;
            if source.layout() != own {
                return Err(refuse(&name, format!("has {}, not {own}", source.layout())));
            }
            if !name.starts_with("parameter/") || name.ends_with("/updates") {
                check_scalar(source).map_err(|problem| refuse(&name, problem))?;
            }
            sources.push(source);
        }
        if let Some(name) = saved.keys().next() {
            return Err(refuse(name, "belongs to another model or optimizer".into()));
        }
        let mut pairs = self.state_mut().into_iter().zip(sources);
        pairs.try_for_each(|(target, source)| target.set(source))?;
        self.guess_own_rates();
        Ok(())
    }

    /// In the order of [`Self::state`].
    fn state_mut(&mut self) -> Vec<PartMut<'_, M::Array>> {
        let is_external = self.is_external();
        let counts = [&mut self.steps, &mut self.skipped_steps].into_iter().map(|count| {
            ValuesMut::new::<i64>(bytemuck::cast_slice_mut(std::slice::from_mut(count)))
        });
        let rates =
            self.groups.iter_mut().map(|g| ValuesMut::new(std::slice::from_mut(&mut g.rate)));
        let slots = self.trained.iter_mut().filter(|_| !is_external);
        let scalars = counts.chain(rates).map(PartMut::Host);
        scalars.chain(slots.flat_map(|trained| trained.slot.state_mut())).collect()
    }
}

/// A count or a rate.
fn check_scalar(scalar: Values<'_>) -> Result<(), String> {
    match (scalar.as_slice::<i64>(), scalar.as_slice::<f64>()) {
        (Some([count]), _) if *count < 0 => Err(format!("is {count}, which is no count")),
        (_, Some([rate])) if !rate.is_finite() || *rate < 0.0 => {
            Err(format!("is {rate}, which is no learning rate"))
        }
        _ => Ok(()),
    }
}
