//! How a store's collective calls outlive the views of a job that has a policy for losses.
//!
//! Each is one or more committed rounds, which take effect on all workers or on none. A joiner sets its stores up before
//! it calls `admit_joiners`. The others have made those calls long ago, so on a joiner they send nothing.

use super::{KVStore, StoreKey};
use crate::{Error, OnLoss, Result};

impl KVStore {
    /// How many times this worker has pushed the key. On a synchronous store, a
    /// [joiner](crate::Runtime::is_joiner) starts from the number of updates that the key has had, and
    /// so learns where to go on.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the key has not been initialised.
    pub fn pushes(&self, key: impl Into<StoreKey>) -> Result<u64> {
        self.with_key(&key.into(), |key_state| Ok(key_state.pushes))
    }

    /// This worker's rank and the number of workers. Under `replace` they stay as they are while a worker is
    /// missing, since its replacement will take its place.
    pub(super) fn place_among_workers(&self) -> (usize, usize) {
        let view = self.runtime().current_view().unwrap_or_else(|_| self.runtime().clone());
        match view.plan().filter(|_| self.survives_losses() && view.on_loss() == OnLoss::Replace) {
            Some(plan) => {
                (plan.ranks()[view.rank()].seat.unwrap_or_default(), plan.terms.ranks_min)
            }
            None => (view.rank(), view.size()),
        }
    }

    pub(super) fn survives_losses(&self) -> bool {
        self.runtime().on_loss() != OnLoss::Stop && !self.runtime().is_group()
    }

    /// Whether this process came to a running job, which has not taken it in yet.
    pub(super) fn is_behind_others(&self) -> bool {
        self.runtime().is_outside()
    }

    /// Fails on a joiner that has not been taken in, whose pushes would repeat the program's start.
    pub(super) fn check_may_push(&self) -> Result<()> {
        if !self.is_behind_others() {
            return Ok(());
        }
        Err(Error::input(format_args!(
            "this process has joined a running job, so it must call admit_joiners before it pushes to {}; \
             the store's `pushes` then says where to go on",
            self.shared.label
        )))
    }

    /// Runs `attempt` as the job's next committed round, in one view after another until it commits. It gets a handle
    /// whose runtime is for that view. Without a policy for losses, there is only one attempt.
    ///
    /// `attempt` must not wait for a synchronous push, since that wait may take in joiners.
    pub(super) fn commit<T>(&self, mut attempt: impl FnMut(&Self) -> Result<T>) -> Result<T> {
        if !self.survives_losses() {
            return attempt(self);
        }
        loop {
            let view = self.runtime().current_view()?;
            let in_view = Self { view: Some(view.clone()), ..self.clone() };
            if let Some(result) = view.try_commit_with_file(|| attempt(&in_view))? {
                return Ok(result);
            }
        }
    }
}
