//! A member's side of failure detection: when it sends heartbeats, and when it gives up on the
//! coordinator. The coordinator answers every heartbeat, so a live coordinator is never silent for
//! long.
//!
//! Sending (`HeartbeatTimer`) and detecting (`CoordinatorMonitor`) are separate state machines, for
//! separate threads. So a blocked write cannot delay the detection, and the slow handling of a
//! `Notice` cannot delay a heartbeat.

use std::fmt;
use std::time::{Duration, Instant};

use crate::error::{Error, Process};
use crate::wire::control::{Notice, Request};
use crate::wire::status::HeartbeatCounters;

/// Returns how often a member sends a heartbeat, if the heartbeat timeout is `silence_max`.
pub(crate) fn heartbeat_period(silence_max: Duration) -> Duration {
    (silence_max / 5).min(Duration::from_secs(1))
}

/// Paces a member's heartbeats. Call `poll_heartbeat` at the time that `poll_timeout` gives.
pub(crate) struct HeartbeatTimer {
    period: Duration,
    due: Instant,
}

impl HeartbeatTimer {
    pub fn new(now: Instant, silence_max: Duration) -> Self {
        let period = heartbeat_period(silence_max);
        Self { period, due: now + period }
    }

    /// When the next heartbeat is due.
    pub fn poll_timeout(&self) -> Instant {
        self.due
    }

    /// Returns the heartbeat to send, if one is due. Heartbeats that were missed while the process
    /// was suspended are skipped.
    pub fn poll_heartbeat(&mut self, now: Instant, counters: HeartbeatCounters) -> Option<Request> {
        if now < self.due {
            return None;
        }
        self.due = now + self.period;
        Some(Request::Heartbeat(counters))
    }
}

/// Detects the loss of the coordinator, and makes the verdict with which this member then ends the
/// job.
///
/// Report all that happens on the connection with `handle_data`, `handle_notice` and
/// `handle_closed`. Call `handle_timeout` no later than `poll_timeout` says, and `poll_verdict`
/// after each of these.
pub(crate) struct CoordinatorMonitor {
    silence_max: Duration,
    /// How long the coordinator had been silent at `counted_at`.
    silence: Duration,
    counted_at: Instant,
    /// How the coordinator is named in the error that reports its loss.
    name: String,
    /// The processes that the verdict reports as lost: the coordinator, and rank 0 if the
    /// coordinator runs in rank 0's process.
    lost_with_it: &'static [Process],
    verdict: Option<Error>,
}

impl CoordinatorMonitor {
    pub fn new(now: Instant, silence_max: Duration, address: impl fmt::Display) -> Self {
        Self {
            silence_max,
            silence: Duration::ZERO,
            counted_at: now,
            name: format!("the coordinator at {address}"),
            lost_with_it: &[Process::Coordinator],
            verdict: None,
        }
    }

    /// Restarts the heartbeat timeout, since bytes have arrived from the coordinator. Any bytes
    /// count, even a part of a long message.
    pub fn handle_data(&mut self, now: Instant) {
        self.silence = Duration::ZERO;
        self.counted_at = now;
    }

    /// Learns from `Notice::Welcome` whether the coordinator runs in rank 0, so that losing the
    /// coordinator means losing rank 0. Other notices are ignored.
    pub fn handle_notice(&mut self, notice: &Notice) {
        if let Notice::Welcome(welcome) = notice
            && let Some(first) = welcome.infos.first().filter(|first| first.runs_coordinator)
        {
            self.name = format!("rank 0 ({first}), which runs the coordinator,");
            self.lost_with_it = &[Process::Rank(0), Process::Coordinator];
        }
    }

    /// Gives up on the coordinator, whose connection has closed or failed for this `cause`.
    pub fn handle_closed(&mut self, cause: &str) {
        let message = format_args!("{} died or is cut off: {cause}", self.name);
        self.verdict = Some(Error::loss(self.lost_with_it, message));
    }

    /// Counts the time since `counted_at` as the coordinator's silence, and gives up on the
    /// coordinator once the silence reaches the heartbeat timeout.
    ///
    /// One call counts one heartbeat period at most. A longer gap means that this process was
    /// itself suspended.
    pub fn handle_timeout(&mut self, now: Instant) {
        let limit = self.silence_max;
        self.silence += now.saturating_duration_since(self.counted_at).min(heartbeat_period(limit));
        self.counted_at = now;
        if self.silence >= limit {
            self.handle_closed(&format!(
                "it sent no heartbeat for {limit:?} (the limit is BYTEPS_HEARTBEAT_TIMEOUT)"
            ));
        }
    }

    /// When `handle_timeout` is due.
    pub fn poll_timeout(&self) -> Instant {
        self.counted_at + heartbeat_period(self.silence_max)
    }

    /// Takes the error that ends this member's job, once the coordinator has been found lost.
    pub fn poll_verdict(&mut self) -> Option<Error> {
        self.verdict.take()
    }
}
