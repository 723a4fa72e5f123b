//! A launcher's handle to the job's coordinator.

use std::time::Duration;

use byteps::internal::observer::Observer;
use byteps::{Error, Scheduler};

/// The coordinator runs in this launcher, or in another process that the launcher observes.
pub enum CoordinatorHandle {
    Local(Scheduler),
    Remote(Observer),
}

impl CoordinatorHandle {
    /// The error that ended the job, if it has failed.
    pub fn verdict(&self) -> Option<Error> {
        match self {
            Self::Local(scheduler) => scheduler.verdict(),
            Self::Remote(observer) => observer.verdict(),
        }
    }

    /// Aborts the job. A remote coordinator may not have started yet, and is waited for up to
    /// `timeout`.
    pub fn abort(&self, culprit: Option<usize>, reason: &str, timeout: Duration) {
        match self {
            Self::Local(scheduler) => scheduler.abort(culprit, reason),
            Self::Remote(observer) => observer.abort(culprit, reason, timeout),
        }
    }
}
