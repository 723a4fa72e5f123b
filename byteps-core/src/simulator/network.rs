//! All that is yet to happen, in order of simulated time: messages on their way, and timers.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use rustc_hash::{FxHashMap, FxHashSet};

use super::clock::Alarm;
use super::scenario::{Pace, up_to};
use super::trouble::Trouble;
use crate::plan::HEADER_BYTES;
use crate::wire::control::{Notice, Request};

/// A member's number, or one of the next two.
pub(super) type ProcessId = usize;
pub(super) const COORDINATOR: ProcessId = usize::MAX;
pub(super) const OBSERVER: ProcessId = usize::MAX - 1;

pub(super) enum Message {
    Request(Request),
    Notice(Notice),
    Frame([u8; HEADER_BYTES], Vec<u8>),
    Closed,
}

pub(super) enum Event {
    Arrival(ProcessId, Message),
    /// The kernel gives up on the connection to this node.
    Broken(ProcessId),
    /// The node's periodic work: the coordinator's tick, a heartbeat, or a request for the status.
    Tick,
    /// The coordinator may have been silent for too long.
    Silence,
    /// The engine gets the processor.
    Turn,
    /// The engine's longest sleep is over.
    Watchdog,
    Alarm(Alarm),
    /// The caller goes on with its program.
    Resume,
    Strike(Trouble),
}

pub(super) struct SimulatedNetwork {
    pub now: Duration,
    pub random: Rng,
    pub pace: Pace,
    /// By time, and then in the order of scheduling.
    agenda: BTreeMap<(Duration, u64), (ProcessId, Event)>,
    scheduled: u64,
    /// The number of the event that was taken last.
    taken: u64,
    /// By sender and receiver: nothing arrives earlier, so that a connection keeps its order.
    clear_at: FxHashMap<(ProcessId, ProcessId), Duration>,
    cut: FxHashSet<(ProcessId, ProcessId)>,
}

impl SimulatedNetwork {
    pub fn new(seed: u64, pace: Pace) -> Self {
        let (now, agenda, clear_at, cut) = Default::default();
        let random = Rng::with_seed(seed);
        Self { now, random, pace, agenda, scheduled: 0, taken: 0, clear_at, cut }
    }

    pub fn after(&mut self, delay: Duration, process_id: ProcessId, event: Event) {
        self.scheduled += 1;
        self.agenda.insert((self.now + delay, self.scheduled), (process_id, event));
    }

    /// After a wait for the processor.
    pub fn soon(&mut self, process_id: ProcessId, event: Event) {
        let delay = up_to(&mut self.random, self.pace.turn);
        self.after(delay, process_id, event);
    }

    /// Puts back the event that was taken last. It stays ahead of all that was scheduled after it.
    pub fn postpone(&mut self, until: Duration, process_id: ProcessId, event: Event) {
        self.agenda.insert((until, self.taken), (process_id, event));
    }

    pub fn send(&mut self, from: ProcessId, to: ProcessId, message: Message) {
        let is_control = from.max(to) == COORDINATOR;
        let most = if is_control { self.pace.control } else { self.pace.data };
        let clear_at = self.clear_at.entry((from, to)).or_default();
        *clear_at = (self.now + up_to(&mut self.random, most)).max(*clear_at);
        let delay = *clear_at - self.now;
        self.after(delay, to, Event::Arrival(from, message));
    }

    /// Holds back what is sent from now on.
    pub fn hold(&mut self, from: ProcessId, to: ProcessId, time: Duration) {
        let clear_at = self.clear_at.entry((from, to)).or_default();
        *clear_at = (self.now + time).max(*clear_at);
    }

    /// Loses all that is on its way between the two, or will be.
    pub fn cut(&mut self, one: ProcessId, other: ProcessId) {
        self.cut.extend([(one, other), (other, one)]);
    }

    /// Moves the time on to the next event.
    pub fn next(&mut self) -> Option<(ProcessId, Event)> {
        loop {
            let (key, (process_id, event)) = self.agenda.pop_first()?;
            (self.now, self.taken) = key;
            if !matches!(event, Event::Arrival(from, _) if self.cut.contains(&(from, process_id))) {
                return Some((process_id, event));
            }
        }
    }
}
