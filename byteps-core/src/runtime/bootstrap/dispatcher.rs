//! Passes each `Notice`, a message from the coordinator, to the part of the member that it is for.

use std::sync::{Arc, OnceLock};

use crossbeam_channel::Sender;

use crate::engine::Progress;
use crate::error::Error;
use crate::log;
use crate::membership::join::is_for_joiner;
use crate::wire::control::{ClockReading, Notice, RoundAnswer};

/// Routes the coordinator's messages within a member. It runs on the thread that reads them.
pub(super) struct NoticeDispatcher {
    /// The channel for the coordinator's messages about start-up. It is closed when the job ends,
    /// which wakes its reader.
    pub bootstrap: Option<Sender<Notice>>,
    /// The channel that carries readings of the coordinator's clock to the `Timeline`, which
    /// records this rank's trace.
    pub clock_readings: crossbeam_channel::Sender<ClockReading>,
    /// Set when the job ends, to its verdict or else to a "shut down" error. Every wait during
    /// start-up gives up once it is set.
    pub verdict: Arc<OnceLock<Error>>,
    /// The handle through which the engine gets the coordinator's other messages: all but
    /// heartbeats, warnings, clock readings and those about start-up.
    pub progress: Arc<Progress>,
    /// Whether a loss ends only this view, and not the job.
    pub survives_losses: bool,
    /// Sees every message first.
    pub watch: Box<dyn FnMut(&Notice) + Send>,
}

impl NoticeDispatcher {
    pub fn dispatch(&mut self, notice: Notice) {
        let notice = match notice {
            Notice::Verdict(verdict) if self.survives_losses => {
                Notice::Verdict(verdict.ending_view())
            }
            notice => notice,
        };
        if let Notice::Answers(answers) = &notice {
            self.survives_losses |=
                matches!(answers.first(), Some(RoundAnswer::Connected { contact: Some(_), .. }));
        }
        (self.watch)(&notice);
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
