//! The calls of a `KVStore` that only push.

use super::operands::{Inputs, StoreInputs};
use super::{KVStore, StoreKey, first_error};
use crate::Result;

impl KVStore {
    /// Sums the `values`, one per device, and starts to push that sum. It copies them, and waits
    /// neither for the network nor for the other workers. On an asynchronous store, though, it
    /// waits while more than 16 pushes of the key are under way.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the key has not been initialised, or the values have
    /// the wrong length or type. On a synchronous store such an error for an initialised key makes
    /// the owners skip that update for all workers, and the other workers get an `Input` error from
    /// their next pull of the key or barrier.
    pub fn push<'a>(&self, key: impl Into<StoreKey>, values: impl Inputs<'a>) -> Result<()> {
        self.check_may_push()?;
        let inputs = StoreInputs::of(values);
        let overdue = self.with_key(&key.into(), |key_state| {
            key_state.push(inputs, false, self.priority)?;
            Ok(key_state.push_to_wait_for())
        })?;
        if let Some(push) = overdue {
            push.wait()?;
        }
        Ok(())
    }

    /// [`push`](Self::push) for a list of keys. If one is refused, the others are still pushed.
    ///
    /// # Errors
    ///
    /// The first error of any `push`.
    pub fn push_all<'a>(
        &self,
        values: impl IntoIterator<Item = (impl Into<StoreKey>, impl Inputs<'a>)>,
    ) -> Result<()> {
        first_error(values.into_iter().map(|(key, values)| self.push(key, values)))
    }
}
