//! Sets the optimizer that the owners apply to pushes, and its learning rate and gradient scale.

use xxhash_rust::xxh3::xxh3_64;

use super::agreement::StoreCall;
use super::{KVStore, StoreKey};
use crate::compute::optim::{Optimizer, Rates, check_non_negative};
use crate::{Error, Result};

impl KVStore {
    /// Makes the owners treat later pushes as gradients, for all keys, also those initialised
    /// later. The values stay, and the optimizer's state starts anew. All workers must give the
    /// same optimizer. Trainers on the store keep their own optimizers and rates.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the optimizer's settings are invalid.
    /// [`Mismatch`](crate::ErrorKind::Mismatch), which ends the job, if the workers give different
    /// optimizers.
    pub fn set_optimizer(&self, optimizer: impl Into<Optimizer>) -> Result<()> {
        let optimizer = optimizer.into();
        self.agree_on_optimizer(&optimizer, None)?;
        let mut state = self.state()?;
        for key_state in state.keys.values_mut() {
            key_state.tensor.set_optimizer(Some(optimizer.clone()));
        }
        state.rates.learning_rate = optimizer.learning_rate();
        state.optimizer = Some(optimizer);
        Ok(())
    }

    /// [`set_optimizer`](Self::set_optimizer) for some keys, which must have been initialised.
    ///
    /// # Errors
    ///
    /// As for `set_optimizer`, and [`Input`](crate::ErrorKind::Input) if a key has not been
    /// initialised.
    pub fn set_optimizer_for(
        &self,
        keys: impl IntoIterator<Item = impl Into<StoreKey>>,
        optimizer: impl Into<Optimizer>,
    ) -> Result<()> {
        let keys = self.existing_keys(keys)?;
        let optimizer = optimizer.into();
        self.agree_on_optimizer(&optimizer, Some(&keys))?;
        let mut state = self.state()?;
        for (key, key_state) in &mut state.keys {
            if keys.binary_search(key).is_ok() {
                key_state.tensor.set_optimizer(Some(optimizer.clone()));
            }
        }
        Ok(())
    }

    /// Sets the learning rate of all keys, from this worker's next push on. It sends nothing: the
    /// rate travels with each push. On a synchronous store, the workers' pushes for one update must
    /// have the same rate.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the rate is negative or not finite, or there is no
    /// optimizer.
    pub fn set_learning_rate(&self, rate: f64) -> Result<()> {
        check_non_negative("the learning rate", rate)?;
        self.change_rates(None, |rates| rates.learning_rate = rate)
    }

    /// [`set_learning_rate`](Self::set_learning_rate) for some keys.
    ///
    /// # Errors
    ///
    /// As for `set_learning_rate`, and [`Input`](crate::ErrorKind::Input) if a key has not been
    /// initialised.
    pub fn set_learning_rate_for(
        &self,
        keys: impl IntoIterator<Item = impl Into<StoreKey>>,
        rate: f64,
    ) -> Result<()> {
        check_non_negative("the learning rate", rate)?;
        self.change_rates(Some(self.existing_keys(keys)?), |rates| rates.learning_rate = rate)
    }

    /// Has the optimizers multiply each gradient by `scale`, such as one over the batch size, on
    /// top of an MXNet optimizer's own `rescale_grad`. Like the learning rate, the scale travels
    /// with each push. Setting a new optimizer does not reset it. The default is 1.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the scale is negative or not finite, or there is no
    /// optimizer.
    pub fn set_gradient_scale(&self, scale: f64) -> Result<()> {
        check_non_negative("the gradient scale", scale)?;
        self.change_rates(None, |rates| rates.gradient_scale = scale)
    }

    /// Applies `change` to the learning rate and gradient scale of `keys`, which must be sorted.
    /// `None` means all keys, including those that are initialised later.
    fn change_rates(&self, keys: Option<Vec<StoreKey>>, change: impl Fn(&mut Rates)) -> Result<()> {
        let state = &mut *self.state()?;
        let is_chosen =
            |key: &StoreKey| keys.as_ref().is_none_or(|keys| keys.binary_search(key).is_ok());
        let chosen = state.keys.values_mut().filter(|key_state| is_chosen(&key_state.key));
        let chosen: Vec<_> = chosen.collect();
        let affects_later_keys = keys.is_none() && state.optimizer.is_some();
        if !affects_later_keys
            && chosen.iter().all(|key_state| key_state.tensor.optimizer().is_none())
        {
            return Err(Error::input("there is no optimizer to use it; call set_optimizer first"));
        }
        for key_state in chosen {
            let mut rates = key_state.tensor.rates();
            change(&mut rates);
            key_state.tensor.set_rates(rates);
        }
        if keys.is_none() {
            change(&mut state.rates);
        }
        Ok(())
    }

    /// Sorts the `keys` and drops repeats. Fails if one has not been initialised.
    fn existing_keys(
        &self,
        keys: impl IntoIterator<Item = impl Into<StoreKey>>,
    ) -> Result<Vec<StoreKey>> {
        let mut keys: Vec<StoreKey> = keys.into_iter().map(Into::into).collect();
        keys.sort_unstable();
        keys.dedup();
        keys.iter().try_for_each(|key| self.with_key(key, |_| Ok(()))).map(|()| keys)
    }

    /// Clears the optimizer's state of these `keys`, or of all, in a store that survives losses. Other
    /// stores leave that to the next push.
    fn clear_held_states(&self, keys: Option<&[StoreKey]>) -> Result<()> {
        if !self.survives_losses() || self.is_behind_others() {
            return Ok(());
        }
        self.wait_for_own()?;
        let is_chosen = |key: &StoreKey| keys.is_none_or(|keys| keys.binary_search(key).is_ok());
        self.commit(|kv| {
            let state = kv.state()?;
            let mut chosen = state.keys.values().filter(|one| is_chosen(&one.key));
            chosen.try_for_each(|key_state| key_state.tensor.clear_held_state())
        })
    }

    /// Checks an optimizer, and ends the job unless all workers set the same one for the same keys.
    fn agree_on_optimizer(&self, optimizer: &Optimizer, keys: Option<&[StoreKey]>) -> Result<()> {
        self.runtime().check_caller()?;
        optimizer.validate()?;
        self.runtime().formulas().learn(optimizer)?;
        let description = format!("{keys:?} {}", optimizer.describe());
        let hash = xxh3_64(description.as_bytes());
        if self.agree_on_setting(StoreCall::SetOptimizer, hash)? {
            return self.clear_held_states(keys);
        }
        Err(self.disagree(format_args!(
            "set different optimizers, or for different keys; that of worker {} is {}",
            self.rank(),
            optimizer.describe()
        )))
    }
}
