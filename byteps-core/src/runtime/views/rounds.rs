//! Runs rounds that take effect on all ranks or on none. `membership::ledger` says why that holds.

use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::runtime::handle::Runtime;
use crate::wire::election::ViewPlan;
use crate::{Op, lock};

impl Runtime {
    /// The view in which the last committed round got its result, which all ranks agree on.
    pub(crate) fn last_round_plan(&self) -> Option<Arc<ViewPlan>> {
        lock(&self.membership.as_ref()?.shared.state).last_round.clone()
    }

    /// How many rounds the job has committed, or `None` without a policy for losses.
    pub(crate) fn committed_rounds(&self) -> Option<u64> {
        Some(lock(&self.membership.as_ref()?.shared.state).ledger.applied())
    }

    /// Runs `attempt` in this handle's view as the job's next round. Returns its result if the round has
    /// committed, and `None` if the view has ended first and no rank has applied the round. The caller then
    /// tries again in the current view. Without a policy for losses, it only runs `attempt`.
    ///
    /// All ranks must make the same rounds in the same order. `attempt` must change nothing that a further
    /// attempt needs, and its result must be the same on all ranks as far as they act on it together.
    pub(crate) fn try_commit<T>(&self, attempt: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        self.try_round(false, attempt)
    }

    /// [`try_commit`](Self::try_commit) for a round that may fail because of a checkpoint's file. All ranks
    /// then have the same error, so that is a result like any other.
    pub(crate) fn try_commit_with_file<T>(
        &self,
        attempt: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        let round = self.try_commit(|| match attempt() {
            Err(cause) if cause.kind() != ErrorKind::Checkpoint => Err(cause),
            result => Ok(result),
        });
        round?.transpose()
    }

    pub(super) fn try_round<T>(
        &self,
        takes_joiners: bool,
        attempt: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        let Some((membership, plan)) = self.membership.as_ref().zip(self.plan()) else {
            return attempt().map(Some);
        };
        self.check_caller()?;
        let state = || lock(&membership.shared.state);
        let applied_before = {
            let mut state = state();
            state.ledger.begin(takes_joiners);
            state.ledger.applied()
        };
        let is_loss = |error: &Error| error.kind() == ErrorKind::ViewChanged;
        let result = match attempt() {
            Ok(result) => Some(result).filter(|_| state().ledger.hold(plan.number)),
            Err(error) if is_loss(&error) => None,
            Err(error) => return Err(error),
        };
        let has_applied = result.is_some()
            && match self.push_pull("commit", &mut 0_u8, Op::Max) {
                Ok(_) => state().ledger.apply(plan.number),
                Err(error) if is_loss(&error) => false,
                Err(error) => return Err(error),
            };
        if !has_applied {
            membership.view_from(plan.number + 1)?;
        }
        let mut state = state();
        if state.ledger.applied() == applied_before {
            return Ok(None);
        }
        state.last_round = Some(plan.clone());
        Ok(result)
    }
}
