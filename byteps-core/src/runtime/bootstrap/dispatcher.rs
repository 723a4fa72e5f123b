//! Passes each of the coordinator's notices to the part of the member that it is for.

use std::sync::{Arc, OnceLock};

use crossbeam_channel::Sender;

use crate::engine::Progress;
use crate::error::Error;
use crate::log;
use crate::membership::join::is_for_joiner;
use crate::wire::control::{ClockReading, Notice};

/// The destinations of a member's notices. It runs on the thread that reads them.
pub(super) struct NoticeDispatcher {
    /// Gets the notices of start-up. It is closed when the job ends, which wakes its reader.
    pub bootstrap: Option<Sender<Notice>>,
    /// Takes the coordinator's time to the timeline.
    pub clock_readings: crossbeam_channel::Sender<ClockReading>,
    /// Holds the verdict once the job has ended, which ends every wait of start-up.
    pub verdict: Arc<OnceLock<Error>>,
    /// Takes all other notices to the engine.
    pub progress: Arc<Progress>,
}

impl NoticeDispatcher {
    pub fn dispatch(&mut self, notice: Notice) {
        match &notice {
            Notice::Heartbeat => {}
            Notice::Warning(text) => log::warning!("{text}"),
            Notice::Clock(reading) => {
                let _ = self.clock_readings.send(*reading);
            }
            Notice::Verdict(verdict) => self.end(verdict.clone(), notice),
            Notice::Finish => self.end(Error::shut_down(), notice),
            _ if is_for_joiner(&notice) => {
                if let Some(bootstrap) = &self.bootstrap {
                    let _ = bootstrap.send(notice);
                }
            }
            _ => self.progress.notify(notice),
        }
    }

    fn end(&mut self, verdict: Error, last_notice: Notice) {
        let _ = self.verdict.set(verdict);
        self.bootstrap = None;
        self.progress.notify(last_notice);
    }
}
