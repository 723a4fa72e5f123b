//! The job's coordinator, as a launcher sees it.

use byteps::observer::Observer;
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

    pub fn abort(&self, culprit: Option<usize>, reason: &str) {
        match self {
            Self::Here(scheduler) => scheduler.abort(culprit, reason),
            Self::Elsewhere(observer) => observer.abort(culprit, reason),
        }
    }
}
