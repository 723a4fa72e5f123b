//! The engine: one for each member, which polls all its stages from the start of the job to its end.

mod callbacks;
mod completion;
mod dispatch;
mod events;
mod inline;
mod interrupt;
#[cfg(test)]
mod model_tests;
mod operation;
mod operations;
mod progress;
mod stages;
mod sync;
#[cfg(test)]
mod tests;
mod timer;
mod tokens;
mod wakeups;
mod watchdog;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mio::{Events, Poll};

pub(crate) use self::watchdog::Timeouts;
use self::watchdog::Watchdog;
use crate::collective::host_log::HostLog;
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::net::Links;
use crate::plan::{Topology, View};
use crate::shm::segment::{HostMemory, PIECE_BYTES};
use crate::store::ShardStore;
use crate::trace::meter::Meter;
use crate::trace::statistics::Statistics;
use crate::trace::timeline::Recorder;
use crate::wire::control::{Notice, Request, Who};
use crate::wire::control_sender::ControlSender;
use crate::wire::fault::{BUG, Fault};
pub(crate) use callbacks::{Callback, is_in_callback};
pub(crate) use completion::{Completer, Completion, CompletionOwner};
pub(crate) use inline::InlineDriver;
pub use interrupt::with_interrupt_hook;
use operation::NameId;
pub(crate) use operation::{Extras, NameEntry, Packet, Submission};
use operations::Operations;
pub(crate) use progress::Progress;
use stages::coordinate::Coordinate;
use stages::devices::Devices;
use stages::eager::Eager;
pub(crate) use stages::network::Connections;
use stages::network::{LaneConfig, Network};
use stages::staging::Staging;
use timer::Timer;
use tokens::{DEVICE_TIMER, DOORBELL, watch};

/// The name of a thread that every member has. A child process tells by it that it descends from one.
pub(crate) const ENGINE_THREAD: &str = "byteps-engine";

/// The longest that a driver or the watcher sleeps before it looks for what has stalled.
pub(crate) const STALL_CHECK_PERIOD: Duration = Duration::from_secs(1);

pub(crate) enum Input {
    Submit(Submission),
    /// Nothing more will be submitted.
    Leave,
    Notice(Notice),
    /// A second thread has called.
    Threads,
    /// For each lane, the connections that let every rank reach every owner.
    Links(Vec<Links>),
}

/// What start-up has found and connected.
pub(crate) struct Parts {
    pub view: View,
    pub shards: ShardStore,
    /// The user's fixed window, in chunks.
    pub credit: Option<usize>,
    pub may_use_nccl: bool,
    pub timeouts: Timeouts,
    pub control: ControlSender,
    pub recorder: Option<Recorder>,
    /// `None` in a job of one, which has nothing to wait for but its devices.
    pub poll: Option<Poll>,
    pub memory: Option<HostMemory>,
    pub connections: Connections,
    /// Whether every member on this machine can have a processor to itself.
    pub has_spare_cores: bool,
}

#[derive(PartialEq)]
enum Phase {
    Running,
    /// Shut down, but some names have no key yet.
    Leaving,
    Draining,
    /// Only serving others, until they have left too.
    Drained,
    /// A fault is reported. Everything stays as it is until the verdict, so that closing sockets
    /// does not give others a second story.
    Frozen,
    Ended(Result<()>),
}

pub(crate) struct Engine {
    /// These refer to the buffers of `operations`, and go first.
    network: Option<Network>,
    /// `Some` until this rank can reach every owner: its own actions, which wait for that.
    unlinked: Option<Vec<NameId>>,
    host: Option<(Coordinate, Staging)>,
    /// Only in a job of one host.
    eager: Option<Eager>,
    devices: Option<Devices>,
    operations: Operations,
    pub meter: Arc<Meter>,
    device_timer: Timer,
    view: View,
    control: ControlSender,
    poll: Option<Poll>,
    events: Events,
    phase: Phase,
    is_asleep: bool,
    has_slept: bool,
    pub(crate) watchdog: Watchdog,
    has_spare_cores: bool,
}

impl Engine {
    pub fn new(parts: Parts) -> io::Result<Self> {
        let Parts { view, control, poll, has_spare_cores, .. } = parts;
        let View { me, ref roster, chunk_bytes, .. } = view;
        let registry = poll.as_ref().map(Poll::registry);
        let meter = Arc::new(Meter::new(roster.ranks, view.lanes[me], chunk_bytes));
        let segment = parts.memory.as_ref().map(|memory| memory.segment.clone());
        let devices = Devices::new(me, roster.clone(), segment, parts.may_use_nccl);
        let neighbours = roster.neighbours(me);
        let (mut host, mut eager) = (None, None);
        if let (Some(memory), Some(registry)) = (parts.memory, registry) {
            let index = roster.local_index(me);
            watch(registry, memory.segment.doorbell(index), DOORBELL)?;
            if neighbours.len() == roster.ranks {
                eager = Some(Eager::new(memory.segment.clone(), me, roster.ranks, meter.clone()));
            }
            let log = HostLog::new(neighbours.len(), roster.ranks, chunk_bytes, PIECE_BYTES);
            let coordinate =
                Coordinate::new(memory.segment.clone(), neighbours.to_vec(), index, log);
            host = Some((coordinate, Staging::new(memory, index, meter.clone())));
        }
        let topology = Topology {
            ranks: roster.ranks,
            local_ranks: neighbours.len(),
            eager_bytes_max: eager.as_ref().map_or(0, Eager::capacity),
        };
        let lanes =
            LaneConfig { view: &view, shards: &parts.shards, credit: parts.credit, meter: &meter };
        let network = Network::new(parts.connections, &lanes, registry)?;
        meter.has_sockets.store(network.has_sockets, Relaxed);
        Ok(Self {
            network: Some(network),
            unlinked: roster.has_indirect_peers().then(Vec::new),
            host,
            eager,
            devices: Some(devices),
            device_timer: Timer::new(registry, DEVICE_TIMER)?,
            operations: Operations::new(me, topology, meter.clone(), parts.recorder),
            meter,
            view,
            control,
            poll,
            events: Events::with_capacity(256),
            phase: Phase::Running,
            is_asleep: false,
            has_slept: false,
            watchdog: Watchdog::new(parts.timeouts),
            has_spare_cores,
        })
    }

    /// How the job ended, once it has.
    pub(crate) fn outcome(&self) -> Option<&Result<()>> {
        if let Phase::Ended(outcome) = &self.phase { Some(outcome) } else { None }
    }

    /// How many operations have finished.
    fn finished(&self) -> u64 {
        self.meter.operations.get()
    }

    /// The callbacks of operations that have ended, for the driver to take.
    fn callbacks(&mut self) -> &mut Vec<Callback> {
        &mut self.operations.callbacks
    }

    fn has_network(&self) -> bool {
        self.network.as_ref().is_some_and(|network| network.has_sockets)
    }

    /// Whether others may need this member to act.
    fn is_needed(&self) -> bool {
        self.has_network() || !self.operations.is_idle()
    }

    pub(crate) fn handle(&mut self, input: Input) {
        let handled = match (input, &self.phase) {
            (Input::Submit(submission), Phase::Ended(outcome)) => {
                return submission
                    .finish(Err(closing_error(outcome)), &mut self.operations.callbacks);
            }
            (_, Phase::Ended(_)) => return,
            (Input::Submit(submission), _) => self.operations.submit(submission),
            (Input::Links(by_lane), _) => self.handle_links(by_lane),
            (Input::Leave, Phase::Running) => return self.phase = Phase::Leaving,
            (Input::Notice(Notice::Declared(keys)), _) => self.operations.handle_declared(keys),
            (Input::Notice(Notice::Left(rank, rounds)), _) => {
                self.operations.handle_left(rank, rounds)
            }
            (Input::Threads, _) => return self.watchdog.has_threads = true,
            (Input::Notice(Notice::Survey(number, keys)), _) => {
                return self.answer_survey(number, &keys);
            }
            (Input::Notice(Notice::Verdict(verdict)), _) => return self.end(Err(verdict)),
            (Input::Notice(Notice::Finish), _) => return self.end(Ok(())),
            (Input::Leave | Input::Notice(_), _) => return,
        };
        handled.unwrap_or_else(|fault| self.report(fault));
    }

    fn report(&mut self, fault: Fault) {
        if std::mem::replace(&mut self.phase, Phase::Frozen) != Phase::Frozen {
            self.control.send(Request::Fault(fault));
        }
    }

    /// Ends the job here and now, after a panic in the engine.
    fn crash(&mut self) {
        self.report(Fault::bug());
        self.end(Err(Error::new(ErrorKind::Protocol, format_args!("{} {BUG}", self.who()))));
    }

    fn who(&self) -> Who<'_> {
        Who { member: self.view.me, ranks: self.view.roster.ranks, profile: None }
    }

    fn end(&mut self, outcome: Result<()>) {
        (self.network, self.eager) = (None, None);
        self.devices.take().into_iter().for_each(|devices| devices.stop(&mut self.operations));
        self.host.take().into_iter().for_each(|(_, staging)| staging.abandon(&self.operations));
        self.meter.stop();
        log::info!("{} is done: {}", self.who(), Statistics::read(&self.meter));
        self.operations.fail_all(&closing_error(&outcome));
        self.phase = Phase::Ended(outcome);
    }

    /// Gives every stage a turn. Returns whether there may be more to do at once.
    pub(crate) fn step(&mut self) -> bool {
        if matches!(self.phase, Phase::Frozen | Phase::Ended(_)) {
            return false;
        }
        if std::mem::take(&mut self.has_slept) {
            self.run_watchdog();
        }
        let worked = self.poll_stages();
        self.meter.end_turn();
        if self.phase == Phase::Leaving
            && let Some(rounds) = self.operations.rounds()
        {
            self.control.send(Request::Leaving(rounds));
            self.phase = Phase::Draining;
        }
        if self.phase == Phase::Draining && self.operations.is_idle() {
            self.control.send(Request::Drained);
            self.phase = Phase::Drained;
        }
        worked.unwrap_or_else(|fault| {
            self.report(fault);
            false
        })
    }

    /// Tells the host's other ranks whether to ring. After saying so, step once more.
    pub(crate) fn set_asleep(&mut self, asleep: bool) {
        // Whoever rings clears the flag, so it is set anew every time.
        if (std::mem::replace(&mut self.is_asleep, asleep) || asleep)
            && let Some((_, staging)) = &self.host
        {
            staging.set_asleep(asleep);
        }
    }

    /// Waits up to `timeout` for the doorbell, a socket or a timer. Returns whether one stirred.
    ///
    /// An event is reported only once, and what it announces may have come after the mail or a
    /// stage was last looked at. So after `true` there must be another turn before any sleep.
    #[must_use]
    fn gather_events(&mut self, timeout: Duration) -> bool {
        let Some(poll) = &mut self.poll else { return false };
        // It can only be interrupted, and then there are no events.
        let _ = poll.poll(&mut self.events, Some(timeout));
        for event in &self.events {
            match (event.token(), &mut self.network) {
                (DEVICE_TIMER, _) => self.device_timer.handle_event(),
                (DOORBELL, _) | (_, None) => {}
                (_, Some(network)) => network.notify(event),
            }
        }
        !self.events.is_empty()
    }

    /// Sleeps up to `timeout`. A turn must follow.
    pub(crate) fn sleep(&mut self, timeout: Duration) {
        let _ = self.gather_events(timeout);
        self.has_slept = true;
    }
}

/// What a call returns after the job has ended this way.
fn closing_error(outcome: &Result<()>) -> Error {
    outcome.clone().err().unwrap_or_else(Error::shut_down)
}
