//! The stored values that outlive their views.
//!
//! Under a policy for losses the ranks hold all stored values, and every chunk has at least two holders.
//! Before a new view runs, `restore` gives each chunk to its holders in that view. A thread of the
//! runtime does that, so it does not matter what the ranks' programs are doing.

mod restore;
mod value;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};

pub(super) use self::restore::restore;
pub(crate) use self::value::{Holders, SurvivingValue, ValueName};
use crate::error::Result;
use crate::lock;
use crate::runtime::handle::Runtime;

/// A rank's state that must be carried from one view to the next, such as pushes that have to be sent again.
///
/// It is kept until the job ends, so it must hold no `Runtime`. Lock it with [`Runtime::lock_in_view`].
pub(crate) trait ViewFollower: Send + Sync {
    /// Stops using the old view. The stored values must not change from then until `enter_view`.
    fn leave_view(&self, _next: &Runtime) -> Result<()> {
        Ok(())
    }

    /// Goes on in a `view` whose stored values have been restored. It must not wait for other ranks.
    fn enter_view(&self, view: &Runtime) -> Result<()>;

    /// Waits until this rank's synchronous pushes have ended, which may take in joiners.
    fn finish_pushes(&self, _job: &Runtime) -> Result<()> {
        Ok(())
    }
}

/// All of a rank's surviving values, and their followers.
#[derive(Default)]
struct Catalogue {
    values: Mutex<BTreeMap<ValueName, Arc<Mutex<SurvivingValue>>>>,
    followers: Mutex<Vec<Arc<dyn ViewFollower>>>,
    /// The latest view for which `restore` has begun.
    view: AtomicU32,
    /// Held by `restore`, since that may not have failed in one view before it begins in the next.
    restoring: Mutex<()>,
    /// Held by the one thread that takes joiners in for the stores.
    admitting: Mutex<()>,
}

impl Runtime {
    fn catalogue(&self) -> Arc<Catalogue> {
        self.attachment()
    }

    /// This rank's record of the stored value with this `name`, if the job has such a value.
    pub(crate) fn surviving_value(&self, name: &ValueName) -> Option<Arc<Mutex<SurvivingValue>>> {
        lock(&self.catalogue().values).get(name).cloned()
    }

    /// Adds a value to those that are restored in each view, unless one has that name already.
    pub(crate) fn add_surviving_value(&self, value: SurvivingValue) -> Arc<Mutex<SurvivingValue>> {
        let catalogue = self.catalogue();
        let mut values = lock(&catalogue.values);
        values.entry(value.name.clone()).or_insert_with(|| Arc::new(value.into())).clone()
    }

    /// Whether the job has values whose chunks only two ranks hold.
    pub(crate) fn has_values_on_two_ranks(&self) -> bool {
        lock(&self.catalogue().values).values().any(|value| lock(value).holders == Holders::Two)
    }

    pub(crate) fn add_follower(&self, follower: Arc<dyn ViewFollower>) {
        lock(&self.catalogue().followers).push(follower);
    }

    /// Waits until this rank's synchronous pushes to all stores have ended.
    pub(super) fn finish_stored_pushes(&self) -> Result<()> {
        let followers = lock(&self.catalogue().followers).clone();
        followers.iter().try_for_each(|follower| follower.finish_pushes(self))
    }

    /// Returns the view that runs now. Unlike `current_view`, it also waits if the view has failed and the
    /// election has yet to begin.
    pub(crate) fn running_view(&self) -> Result<Self> {
        let mut view = self.current_view()?;
        while view.membership.is_some() && !view.communicator().is_running() {
            view = view.next_view()?;
        }
        Ok(view)
    }

    /// Locks the `state` of a `ViewFollower`, and returns it with the view that the follower is in.
    pub(crate) fn lock_in_view<'a, T>(
        &self,
        state: &'a Mutex<T>,
    ) -> Result<(Self, MutexGuard<'a, T>)> {
        self.check_caller()?;
        let (catalogue, mut view) = (self.catalogue(), self.current_view()?);
        loop {
            let guard = lock(state);
            let latest = catalogue.view.load(SeqCst);
            if latest <= view.view_number() {
                return Ok((view, guard));
            }
            drop(guard);
            view = view.view_from(latest)?;
        }
    }

    /// Returns the view that runs now. While that has too few ranks, it takes in joiners, which the other
    /// ranks must do too.
    pub(crate) fn view_with_enough_ranks(&self) -> Result<Self> {
        let catalogue = self.catalogue();
        let _only_thread = lock(&catalogue.admitting);
        loop {
            let view = self.current_view()?;
            if !view.has_too_few_ranks() {
                return Ok(view);
            }
            view.admit_without_state()?;
        }
    }
}
