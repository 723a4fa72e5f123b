//! The job's coordinator, as a launcher sees it.

use std::time::Duration;

use byteps::internal::observer::Observer;
use byteps::{Error, Scheduler};

pub enum Arbiter {
    Here(Scheduler),
    Elsewhere(Observer),
}

impl Arbiter {
    pub fn verdict(&self) -> Option<Error> {
        match self {
            Self::Here(scheduler) => scheduler.verdict(),
            Self::Elsewhere(observer) => observer.verdict(),
        }
    }

    /// One that is elsewhere may not have started yet, and is given `patience` to.
    pub fn abort(&self, culprit: Option<usize>, reason: &str, patience: Duration) {
        match self {
            Self::Here(scheduler) => scheduler.abort(culprit, reason),
            Self::Elsewhere(observer) => observer.abort(culprit, reason, patience),
        }
    }
}
