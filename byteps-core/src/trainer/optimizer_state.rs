//! Reads and restores the optimizer's state on this rank, as named tensors.

use std::fmt;

use super::{DistributedTrainer, Model};
use crate::log::Text;
use crate::state::{Scope, StateDict};
use crate::tensor::array::Array;
use crate::tensor::values::{Layout, OnHost, OwnedValues, Values, ValuesMut};
use crate::{Error, Result};

/// Named tensors on the host, from [`DistributedTrainer::optimizer_state`].
pub struct OptimizerState<'a>(StateDict<'a>);

impl OptimizerState<'_> {
    /// Each tensor's name and values.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Values<'_>)> {
        self.0.iter()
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

/// One tensor of the optimizer's state, on the host or on a device.
pub(super) enum StatePart<'a, A> {
    Host(Values<'a>),
    Device(&'a A),
}

pub(super) enum StatePartMut<'a, A> {
    Host(ValuesMut<'a>),
    Device(&'a mut A),
}

impl<'a, A: Array> StatePart<'a, A> {
    pub fn on_host(self) -> Result<OnHost<'a>> {
        match self {
            Self::Host(values) => Ok(OnHost::Borrowed(values)),
            Self::Device(array) => array.download(OwnedValues::new)?.map(OnHost::Owned),
        }
    }
}

impl<A: Array> StatePartMut<'_, A> {
    /// Overwrites the part with `values`, which must have its layout.
    pub fn set(self, values: Values<'_>) -> Result<()> {
        match self {
            Self::Host(own) => own.into_bytes().copy_from_slice(values.as_bytes()),
            Self::Device(array) => *array = array.upload(values)?,
        }
        Ok(())
    }
}

impl<M: Model> DistributedTrainer<M> {
    /// The state that, with the model's values, lets training go on with the same bits. Unlike
    /// [`save`](Self::save) it sends nothing, so it works after a failure too. It is the same on
    /// all ranks, unless they are [elastic](super::Elastic). What is on a device is copied to the
    /// host.
    ///
    /// `steps`, `skipped_steps` and `learning_rate/GROUP` belong to the trainer. With a built-in
    /// optimizer each trained parameter has `NAME/updates`, its moments such as `NAME/momentum`,
    /// and for 16 bits `NAME/master`, all under `parameter/`.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) while updates are [due](Self::wait_all), or if a store
    /// makes the updates. A copy from a device can fail too.
    pub fn optimizer_state(&self) -> Result<OptimizerState<'_>> {
        self.replica.expect_none_deferred("optimizer_state")?;
        self.expect_state_here()?;
        let mut dict = StateDict::default();
        for (name, part) in self.state() {
            dict.insert(self.state_scope(), name, part.on_host()?);
        }
        Ok(OptimizerState(dict))
    }

    fn expect_state_here(&self) -> Result<()> {
        if !self.update_on_kvstore() {
            return Ok(());
        }
        Err(Error::input(format_args!(
            "the optimizer's state of {} is on its store; use save and load",
            self.replica.label
        )))
    }

    fn state_scope(&self) -> Scope {
        if self.replica.steps_alone() { Scope::PerRank } else { Scope::Replicated }
    }

    /// Every tensor of the state, with its name.
    fn state(&self) -> Vec<(String, StatePart<'_, M::Array>)> {
        let count = |count| {
            StatePart::Host(Values::new::<i64>(bytemuck::cast_slice(std::slice::from_ref(count))))
        };
        let mut state = vec![
            ("steps".to_owned(), count(&self.replica.steps)),
            ("skipped_steps".to_owned(), count(&self.replica.skips.total)),
        ];
        for group in &self.replica.groups {
            let rate = Values::new(std::slice::from_ref(&group.rate));
            state.push((format!("learning_rate/{}", group.name), StatePart::Host(rate)));
        }
        if self.replica.is_external() {
            return state;
        }
        for trained in &self.replica.trained {
            let name = trained.name();
            let parts = trained.slot.state().into_iter();
            state.extend(parts.map(|(part, values)| (format!("parameter/{name}/{part}"), values)));
        }
        state
    }

    /// Restores what [`optimizer_state`](Self::optimizer_state) gave, in any order. It sends
    /// nothing, so every rank must restore the same state.
    ///
    /// # Errors
    ///
    /// As for `optimizer_state`, and [`Input`](crate::ErrorKind::Input) if the state does not fit
    /// the model or the optimizer. Nothing has then changed.
    pub fn restore_optimizer_state<'a>(
        &mut self,
        saved: impl IntoIterator<Item = (impl AsRef<str>, Values<'a>)>,
    ) -> Result<()> {
        self.replica.expect_none_deferred("you load a saved model and state")?;
        self.expect_state_here()?;
        let scope = self.state_scope();
        let mut dict = StateDict::default();
        for (name, values) in saved {
            dict.insert(scope, name.as_ref(), OnHost::Borrowed(values));
        }
        let refuse = |name: &str, problem: String| {
            Error::input(format_args!("'{}' of the saved optimizer state {problem}", Text(name)))
        };
        let mut sources = Vec::new();
        for (name, own) in self.state() {
            let own = match own {
                StatePart::Host(values) => values.layout(),
                StatePart::Device(array) => Layout::of(array),
            };
            let saved =
                dict.remove(scope, &name).ok_or_else(|| refuse(&name, "is missing".into()))?;
            let source = saved.values.as_values();
            if source.layout() != own {
                return Err(refuse(&name, format!("has {}, not {own}", source.layout())));
            }
            if !name.starts_with("parameter/") || name.ends_with("/updates") {
                check_scalar(source).map_err(|problem| refuse(&name, problem))?;
            }
            sources.push(saved.values);
        }
        if let Some(name) = dict.names().next() {
            return Err(refuse(name, "belongs to another model or optimizer".into()));
        }
        let mut pairs = self.state_mut().into_iter().zip(sources);
        pairs.try_for_each(|(target, source)| target.set(source.as_values()))?;
        self.replica.guess_own_rates();
        Ok(())
    }

    /// The tensors of [`Self::state`], in the same order, to be overwritten.
    fn state_mut(&mut self) -> Vec<StatePartMut<'_, M::Array>> {
        let replica = &mut self.replica;
        let is_external = replica.is_external();
        let mut state = Vec::new();
        for count in [&mut replica.steps, &mut replica.skips.total] {
            let count: &mut [i64] = bytemuck::cast_slice_mut(std::slice::from_mut(count));
            state.push(StatePartMut::Host(ValuesMut::new(count)));
        }
        for group in &mut replica.groups {
            state.push(StatePartMut::Host(ValuesMut::new(std::slice::from_mut(&mut group.rate))));
        }
        if !is_external {
            state.extend(replica.trained.iter_mut().flat_map(|trained| trained.slot.state_mut()));
        }
        state
    }
}

/// Checks that a saved count or learning rate is possible.
fn check_scalar(scalar: Values<'_>) -> Result<(), String> {
    match (scalar.as_slice::<i64>(), scalar.as_slice::<f64>()) {
        (Some([count]), _) if *count < 0 => Err(format!("is {count}, which is no count")),
        (_, Some([rate])) if !rate.is_finite() || *rate < 0.0 => {
            Err(format!("is {rate}, which is no learning rate"))
        }
        _ => Ok(()),
    }
}
