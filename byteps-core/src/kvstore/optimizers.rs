//! What the owners do with a push.

use xxhash_rust::xxh3::xxh3_64;

use super::agreement::Call;
use super::{KVStore, StoreKey};
use crate::compute::optim::{Optimizer, Rates, check_non_negative};
use crate::{Error, Result};

impl KVStore {
    /// Makes the owners treat later pushes as gradients, for all keys, also those initialised later.
    /// The values stay, and the optimizer's state starts anew. All workers must give the same.
    /// Trainers on the store keep their own optimizers and rates.
    pub fn set_optimizer(&self, optimizer: impl Into<Optimizer>) -> Result<()> {
        let optimizer = optimizer.into();
        self.agree_on(&optimizer, None)?;
        let mut state = self.state()?;
        state
            .entries
            .values_mut()
            .for_each(|entry| entry.stored_tensor.set_optimizer(Some(optimizer.clone())));
        state.rates.learning_rate = optimizer.learning_rate();
        state.optimizer = Some(optimizer);
        Ok(())
    }

    /// [`set_optimizer`](Self::set_optimizer) for some keys, which must have been initialised.
    pub fn set_optimizer_for(
        &self,
        keys: impl IntoIterator<Item = impl Into<StoreKey>>,
        optimizer: impl Into<Optimizer>,
    ) -> Result<()> {
        let (keys, optimizer) = (self.known(keys)?, optimizer.into());
        self.agree_on(&optimizer, Some(&keys))?;
        let mut state = self.state()?;
        let chosen =
            state.entries.values_mut().filter(|entry| keys.binary_search(&entry.key).is_ok());
        chosen.for_each(|entry| entry.stored_tensor.set_optimizer(Some(optimizer.clone())));
        Ok(())
    }

    /// Sets the learning rate of all keys, from this worker's next push on. It sends nothing: the
    /// rate travels with each push. The pushes of one synchronous round must agree on it.
    pub fn set_learning_rate(&self, rate: f64) -> Result<()> {
        check_non_negative("the learning rate", rate)?;
        self.change_rates(None, |rates| rates.learning_rate = rate)
    }

    /// [`set_learning_rate`](Self::set_learning_rate) for some keys.
    pub fn set_learning_rate_for(
        &self,
        keys: impl IntoIterator<Item = impl Into<StoreKey>>,
        rate: f64,
    ) -> Result<()> {
        check_non_negative("the learning rate", rate)?;
        self.change_rates(Some(self.known(keys)?), |rates| rates.learning_rate = rate)
    }

    /// Has the optimizers multiply each gradient by `scale`, such as one over the batch size, on top
    /// of any `rescale_grad`. It travels as the learning rate does, and outlasts a new optimizer.
    /// The default is 1.
    pub fn set_gradient_scale(&self, scale: f64) -> Result<()> {
        check_non_negative("the gradient scale", scale)?;
        self.change_rates(None, |rates| rates.gradient_scale = scale)
    }

    fn change_rates(&self, keys: Option<Vec<StoreKey>>, change: impl Fn(&mut Rates)) -> Result<()> {
        let state = &mut *self.state()?;
        let is_chosen =
            |key: &StoreKey| keys.as_ref().is_none_or(|keys| keys.binary_search(key).is_ok());
        let chosen = state.entries.values_mut().filter(|entry| is_chosen(&entry.key));
        let has_effect = keys.is_none() && state.optimizer.is_some();
        let chosen: Vec<_> = chosen.collect();
        if !has_effect && chosen.iter().all(|entry| entry.stored_tensor.optimizer().is_none()) {
            return Err(Error::input("there is no optimizer to use it; call set_optimizer first"));
        }
        for entry in chosen {
            let mut rates = entry.stored_tensor.rates();
            change(&mut rates);
            entry.stored_tensor.set_rates(rates);
        }
        if keys.is_none() {
            change(&mut state.rates);
        }
        Ok(())
    }

    /// Sorted, and each once.
    fn known(&self, keys: impl IntoIterator<Item = impl Into<StoreKey>>) -> Result<Vec<StoreKey>> {
        let mut keys: Vec<StoreKey> = keys.into_iter().map(Into::into).collect();
        keys.sort_unstable();
        keys.dedup();
        keys.iter().try_for_each(|key| self.with_entry(key, |_| Ok(()))).map(|()| keys)
    }

    fn agree_on(&self, optimizer: &Optimizer, keys: Option<&[StoreKey]>) -> Result<()> {
        self.runtime().check_caller()?;
        optimizer.validate()?;
        self.runtime().formulas().learn(optimizer)?;
        let description = format!("{keys:?} {}", optimizer.describe());
        match self.meet(Call::SetOptimizer, xxh3_64(description.as_bytes()))?.detail {
            true => Ok(()),
            false => Err(self.disagree(format_args!(
                "set different optimizers, or for different keys; that of worker {} is {}",
                self.rank(),
                optimizer.describe()
            ))),
        }
    }
}
