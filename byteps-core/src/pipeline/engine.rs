//! One engine per member polls all its stages, and routes chunks from each to the next.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use super::coordinate::Coordinate;
use super::network::{Network, Pulled};
use super::operations::{NameId, Operations, Submission};
use super::stage::Event::{Ends, Enters, Moves, Starts};
use super::stage::Stage;
use super::staging::{Reduced, Staging};
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::plan::{MemberId, Roster};
use crate::protocol::control::{Notice, Request, Who};
use crate::protocol::fault::Fault;
use crate::protocol::host_log::{Entry, HostLog, Signal};
use crate::transport::Transport;
use crate::transport::control_link::Control;
use crate::transport::shm::Segment;

/// Tokens below these are the transport's.
pub(super) const DOORBELL: Token = Token(usize::MAX - 1);
const TIMER: Token = Token(usize::MAX - 2);

/// How often a sleeping driver looks for operations that have stalled.
const STALL_CHECK_PERIOD: Duration = Duration::from_secs(5);

pub(crate) enum Input {
    Submit(Submission),
    /// Nothing more will be submitted.
    Leave,
    Notice(Notice),
}

/// What start-up has found and connected.
pub(crate) struct Parts {
    pub me: MemberId,
    pub roster: Arc<Roster>,
    pub chunk_bytes: usize,
    pub credit: Option<usize>,
    pub control: Control,
    pub poll: Poll,
    pub segment: Option<Segment>,
    pub transport: Option<Box<dyn Transport>>,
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
    host: Option<(Coordinate, Staging)>,
    operations: Operations,
    me: MemberId,
    roster: Arc<Roster>,
    control: Control,
    poll: Poll,
    events: Events,
    phase: Phase,
    is_asleep: bool,
    stalls_checked_at: Instant,
    pub(super) has_spare_cores: bool,
}

impl Engine {
    pub fn new(parts: Parts) -> io::Result<Self> {
        let Parts { me, roster, chunk_bytes, credit, control, poll, has_spare_cores, .. } = parts;
        let watch = |source: &dyn AsFd, token| {
            let source = source.as_fd().as_raw_fd();
            poll.registry().register(&mut SourceFd(&source), token, Interest::READABLE)
        };
        let mut host = None;
        if let Some(segment) = parts.segment.map(Arc::new) {
            let neighbours = roster.neighbours(me);
            let (size, index) = (neighbours.len(), neighbours.partition_point(|&rank| rank < me));
            watch(segment.doorbell(index), DOORBELL)?;
            let log = HostLog::new(size, roster.ranks, chunk_bytes);
            let coordinate = Coordinate::new(segment.clone(), neighbours.to_vec(), index, log);
            host = Some((coordinate, Staging::new(segment, size, index)));
        }
        let network = |transport| Network::new(transport, me, roster.clone(), chunk_bytes, credit);
        let network = parts.transport.map(network).transpose()?;
        network.iter().try_for_each(|network| watch(&network.timer(), TIMER))?;
        Ok(Self {
            network,
            host,
            operations: Operations::new(me, roster.ranks, chunk_bytes),
            me,
            roster,
            control,
            poll,
            events: Events::with_capacity(256),
            phase: Phase::Running,
            is_asleep: false,
            stalls_checked_at: Instant::now(),
            has_spare_cores,
        })
    }

    /// How the job ended, once it has.
    pub(super) fn outcome(&self) -> Option<&Result<()>> {
        if let Phase::Ended(outcome) = &self.phase { Some(outcome) } else { None }
    }

    /// How many operations have finished.
    pub(super) fn finished(&self) -> u64 {
        self.operations.finished
    }

    pub(super) fn has_network(&self) -> bool {
        self.network.is_some()
    }

    /// Whether others may need this member to act.
    pub(super) fn is_needed(&self) -> bool {
        self.has_network() || !self.operations.is_idle()
    }

    pub(super) fn handle(&mut self, input: Input) {
        let handled = match (input, &self.phase) {
            (Input::Submit(submission), Phase::Ended(outcome)) => {
                return submission.finish(Err(closing_error(outcome)));
            }
            (_, Phase::Ended(_)) => return,
            (Input::Submit(submission), _) => self.operations.submit(submission),
            (Input::Leave, Phase::Running) => return self.phase = Phase::Leaving,
            (Input::Notice(Notice::Declared(keys)), _) => self.operations.handle_declared(keys),
            (Input::Notice(Notice::Left(rank, rounds)), _) => {
                self.operations.handle_left(rank, rounds)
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
    pub(super) fn crash(&mut self) {
        let (kind, what) = (ErrorKind::Protocol, "hit a bug in byteps; please report its output");
        self.report(Fault::Failed { kind, what: what.into() });
        self.end(Err(Error::new(kind, format_args!("{} {what}", self.who()))));
    }

    fn who(&self) -> Who<'_> {
        Who { member: self.me, ranks: self.roster.ranks, profile: None }
    }

    fn end(&mut self, outcome: Result<()>) {
        let (sent, received) = self.network.take().map_or((0, 0), |network| network.traffic());
        let copied = self.host.take().map_or(0, |(_, staging)| staging.copied_bytes);
        log::info!(
            "{} is done: {} operations on {} bytes; {copied} bytes copied through shared memory, \
             {sent} sent and {received} received over TCP",
            self.who(),
            self.operations.finished,
            self.operations.finished_bytes,
        );
        self.operations.fail_all(&closing_error(&outcome));
        self.phase = Phase::Ended(outcome);
    }

    /// Gives every stage a turn. Returns whether there may be more to do at once.
    pub(super) fn step(&mut self) -> bool {
        if matches!(self.phase, Phase::Frozen | Phase::Ended(_)) {
            return false;
        }
        let worked = self.poll_stages();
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

    fn poll_stages(&mut self) -> Result<bool, Fault> {
        if let Some(names) = self.operations.poll_declare() {
            self.control.send(Request::Declare(names));
        }
        let mut worked = false;
        while let Some(id) = self.operations.poll_started() {
            self.route(id)?;
            worked = true;
        }
        Ok(worked | self.poll_host()? | self.poll_network()?)
    }

    /// Puts an operation's chunks into the first stage of its route.
    fn route(&mut self, id: NameId) -> Result<(), Fault> {
        let operation = &self.operations[id];
        let (parts, Submission { signature, priority, .. }) =
            (operation.partition.parts(), &operation.submission);
        if let Some((coordinate, _)) = &mut self.host {
            operation.trace_all(0..parts, &[Enters(Stage::CoordinateReduce)]);
            let (declared, signature, priority) =
                (operation.declaration.key, *signature, *priority);
            coordinate.signal(Signal::Ready { declared, signature, priority });
        } else if let Some(network) = &mut self.network {
            operation.trace_all(0..parts, &[Enters(Stage::Push)]);
            for part in 0..parts {
                network.push((id, part, operation.share(part)), &self.operations)?;
            }
        } else {
            self.operations.set_result(id, operation.share(0));
            self.operations.finish_parts(id, parts);
        }
        Ok(())
    }

    fn poll_host(&mut self) -> Result<bool, Fault> {
        let Some((coordinate, staging)) = &mut self.host else { return Ok(false) };
        let mut worked = coordinate.poll()?;
        while let Some(Entry { work, declared, parts }) =
            coordinate.poll_entry(staging.has_room())?
        {
            let fits = |&id: &NameId| parts.end <= self.operations[id].partition.parts();
            let Some(id) = self.operations.running(declared).filter(fits) else {
                let leader = self.roster.neighbours(self.me)[0];
                return Err(Fault::nonsense(leader, "a log entry that no one was ready for"));
            };
            staging.append((work, id, parts), &self.operations, &self.roster);
            worked = true;
        }
        worked |= staging.poll(&mut self.operations);
        while let (Some(network), Some(Reduced { id, part, share })) =
            (&mut self.network, staging.poll_reduced())
        {
            network.push((id, part, share), &self.operations)?;
        }
        Ok(worked)
    }

    fn poll_network(&mut self) -> Result<bool, Fault> {
        if self.has_network() {
            self.gather_events(Duration::ZERO);
        }
        let Some(network) = &mut self.network else { return Ok(false) };
        let mut worked = network.poll(&self.operations)?;
        while let Some(Pulled { id, part, share }) = network.poll_pulled() {
            self.operations.set_result(id, share);
            let operation = &self.operations[id];
            if let Some((coordinate, _)) = &mut self.host {
                let next = Moves(Stage::Pull, Stage::CoordinateBroadcast);
                operation.trace(part, &[Starts(Stage::Pull), next]);
                let (key, priority) = (operation.key(part), operation.submission.priority);
                coordinate.signal(Signal::Arrived { key, priority });
            } else {
                operation.trace(part, &[Starts(Stage::Pull), Ends(Stage::Pull)]);
                self.operations.finish_parts(id, 1);
            }
            worked = true;
        }
        Ok(worked)
    }

    /// Tells the host's other ranks whether to ring. After saying so, step once more.
    pub(super) fn set_asleep(&mut self, asleep: bool) {
        // Whoever rings clears the flag, so it is set anew every time.
        if (std::mem::replace(&mut self.is_asleep, asleep) || asleep)
            && let Some((_, staging)) = &self.host
        {
            staging.set_asleep(asleep);
        }
    }

    /// Waits up to `timeout` for the doorbell, a socket or the timer.
    pub(super) fn gather_events(&mut self, timeout: Duration) {
        // It can only be interrupted, and then there are no events.
        let _ = self.poll.poll(&mut self.events, Some(timeout));
        let Some(network) = &mut self.network else { return };
        for event in &self.events {
            match event.token() {
                DOORBELL => {}
                TIMER => network.handle_timer(),
                _ => network.notify(event),
            }
        }
    }

    pub(super) fn sleep(&mut self) {
        self.gather_events(STALL_CHECK_PERIOD);
        let now = Instant::now();
        if now - self.stalls_checked_at >= STALL_CHECK_PERIOD {
            self.stalls_checked_at = now;
            self.operations.warn_of_stalls(now);
        }
    }
}

/// What a call returns after the job has ended this way.
pub(super) fn closing_error(outcome: &Result<()>) -> Error {
    outcome.clone().err().unwrap_or_else(Error::shut_down)
}
