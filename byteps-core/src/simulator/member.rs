//! A rank or a server: the real membership machines and engine, with stand-ins for their threads.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::caller::{Caller, Returned};
use super::clock;
use super::network::{COORDINATOR, Event, Message, SimulatedNetwork};
use super::port::Port;
use super::program::Program;
use super::scenario::{Scenario, up_to};
use crate::config::Config;
use crate::engine::{Command, Connections, Engine, Parts, Progress, STALL_CHECK_PERIOD, Timeouts};
use crate::error::Result;
use crate::membership::heartbeat::{CoordinatorMonitor, HeartbeatTimer, heartbeat_period};
use crate::membership::join::{JoinAction, Joiner, LinkPlan, is_for_joiner};
use crate::membership::samples::SILENCE_MAX;
use crate::net::Links;
use crate::plan::{MemberId, Peer, View};
use crate::runtime::{Runtime, ThreadedDriver};
use crate::shm::segment::{HostMemory, PIECE_BYTES, Segment};
use crate::store::ShardStore;
use crate::wire::control::{LinkAddress, Notice};
use crate::wire::control_sender::{ControlReceiver, ControlSender};

/// What the checker learns of a member.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Diary {
    /// When and how its job ended.
    pub ending: Option<(Duration, Result<()>)>,
    /// Whether that is its own word for the loss of the coordinator.
    pub has_lost_coordinator: bool,
    pub returned: Vec<Returned>,
    /// The connections that the product's rule gave it, and whom it sent a frame.
    pub peers: Vec<Peer>,
    pub addressees: BTreeSet<MemberId>,
}

pub(super) struct Member {
    /// Dropped before the tensors of the caller and the program.
    engine: Option<Engine>,
    caller: Caller,
    /// Takes the caller's place in a scenario with a workload.
    program: Option<Program>,
    id: MemberId,
    control: ControlSender,
    requests: ControlReceiver,
    joiner: Joiner,
    heartbeats: HeartbeatTimer,
    monitor: CoordinatorMonitor,
    /// The instant at which simulated time began.
    origin: Instant,
    port: Port,
    /// Until the engine takes it.
    memory: Option<HostMemory>,
    /// With its index on the host.
    segment: Option<(Arc<Segment>, usize)>,
    is_running: bool,
    /// Whether a turn is on the agenda.
    is_due: bool,
    is_asleep: bool,
    pub diary: Diary,
}

impl Member {
    /// The member's first heartbeat is due `phase` after `origin`.
    pub fn new(
        id: MemberId,
        scenario: &Scenario,
        memory: Option<(HostMemory, usize)>,
        origin: Instant,
        phase: Duration,
    ) -> Self {
        let (control, requests) = ControlSender::new();
        let started_at = origin + phase - heartbeat_period(SILENCE_MAX);
        Self {
            engine: None,
            caller: Caller::new(id, scenario),
            program: None,
            id,
            control,
            requests,
            joiner: Joiner::new(PIECE_BYTES),
            heartbeats: HeartbeatTimer::new(started_at, SILENCE_MAX),
            monitor: CoordinatorMonitor::new(origin, SILENCE_MAX, "the simulator"),
            origin,
            port: Port::default(),
            segment: memory.as_ref().map(|(memory, index)| (memory.segment.clone(), *index)),
            memory: memory.map(|(memory, _)| memory),
            is_running: false,
            is_due: false,
            is_asleep: true,
            diary: Diary::default(),
        }
    }

    pub fn handle(&mut self, event: Event, scenario: &Scenario, network: &mut SimulatedNetwork) {
        let now = self.origin + network.now;
        match event {
            Event::Arrival(_, Message::Notice(notice)) => {
                self.monitor.handle_data(now);
                self.monitor.handle_notice(&notice);
                self.handle_notice(notice, scenario, network);
            }
            Event::Silence => {
                self.monitor.handle_timeout(now);
                network.after(self.monitor.poll_timeout() - now, self.id, Event::Silence);
            }
            Event::Arrival(COORDINATOR, _) => self.monitor.handle_closed("its connection closed"),
            Event::Arrival(from, message) => self.receive(from, message, network),
            Event::Broken(peer) => self.receive(peer, Message::Closed, network),
            Event::Tick => {
                if let Some(heartbeat) = self.heartbeats.poll_heartbeat(now, Default::default()) {
                    self.control.send(heartbeat);
                }
                network.after(self.heartbeats.poll_timeout() - now, self.id, Event::Tick);
            }
            Event::Turn => _ = self.take_turn(network),
            Event::Watchdog => {
                let has_overslept = !self.is_due && self.take_turn(network);
                assert!(!has_overslept, "member {} had work, and nothing woke it", self.id);
                network.after(STALL_CHECK_PERIOD, self.id, Event::Watchdog);
            }
            Event::Alarm(alarm) => {
                alarm.ring();
                self.wake(network);
            }
            Event::Resume => {
                let engine = self.engine.as_mut().unwrap();
                let compute_time = match &mut self.program {
                    Some(program) => program.resume(engine),
                    None => self.caller.resume(engine),
                };
                if let Some(time) = compute_time {
                    network.after(time, self.id, Event::Resume);
                }
                self.wake(network);
            }
            Event::Strike(_) => unreachable!("the world deals with troubles"),
        }
        if let Some(verdict) = self.monitor.poll_verdict() {
            self.diary.has_lost_coordinator = true;
            self.handle_notice(Notice::Verdict(verdict), scenario, network);
        }
        self.flush(network);
    }

    fn receive(&mut self, from: MemberId, message: Message, network: &mut SimulatedNetwork) {
        self.port.buffers().arrived.push_back((from, message));
        self.wake(network);
    }

    fn handle_notice(
        &mut self,
        notice: Notice,
        scenario: &Scenario,
        network: &mut SimulatedNetwork,
    ) {
        match (notice, &mut self.engine) {
            (Notice::Heartbeat | Notice::Warning(_), _) => {}
            (notice, _) if is_for_joiner(&notice) => {
                self.joiner.handle_notice(notice).unwrap();
                while let Some(action) = self.joiner.poll_action() {
                    self.act(action, scenario, network);
                }
            }
            (Notice::Verdict(verdict), None) => {
                self.diary.ending = Some((network.now, Err(verdict)))
            }
            (notice, engine) => {
                engine.as_mut().expect("a notice out of turn").handle(Command::Notice(notice));
                self.wake(network);
            }
        }
    }

    /// Does what the joiner asks for. The scenario says who shares a host, and links are made at once.
    fn act(&mut self, action: JoinAction, scenario: &Scenario, network: &mut SimulatedNetwork) {
        match action {
            JoinAction::Send(request) => self.control.send(request),
            JoinAction::FindLeader(welcome) => {
                assert_eq!(welcome.member, self.id);
                self.joiner.handle_leader(scenario.leaders[self.id]);
            }
            JoinAction::ShareMemory(_) => assert!(self.memory.is_some()),
            JoinAction::Listen { is_needed } => {
                self.joiner.handle_listening(is_needed.then(|| LinkAddress(self.id.to_string())));
            }
            JoinAction::MeasureLinks(_) => self.joiner.handle_measured(Vec::new()),
            JoinAction::Connect(view, plan) => {
                self.diary.peers = peers_of(&plan);
                let shards = self.start_program(&view, scenario, network);
                self.engine = Some(self.new_engine(view, shards, scenario));
                self.joiner.handle_connected(None);
            }
            JoinAction::Start(..) => {
                self.is_running = true;
                network.after(STALL_CHECK_PERIOD, self.id, Event::Watchdog);
                if self.id < scenario.ranks {
                    network.soon(self.id, Event::Resume);
                }
                self.wake(network);
            }
            JoinAction::ConnectMore(plan) => {
                let mut links = Links::new();
                for peer in peers_of(&plan) {
                    self.diary.peers.push(peer);
                    links.push((peer, Box::new(())));
                }
                self.engine.as_mut().unwrap().handle(Command::Links(vec![links]));
                self.wake(network);
            }
        }
    }

    /// Makes the rank's runtime and program, if the scenario has a workload. Returns where the member
    /// keeps stored values.
    fn start_program(
        &mut self,
        view: &View,
        scenario: &Scenario,
        network: &mut SimulatedNetwork,
    ) -> ShardStore {
        let Some(workload) = scenario.workload.filter(|_| self.id < scenario.ranks) else {
            return ShardStore::default();
        };
        let progress = Arc::new(Progress::new().unwrap().0);
        let driver = ThreadedDriver::simulated(progress.clone(), self.control.clone());
        let runtime = Runtime::simulated(Config::new().min_compress_bytes(0), view.clone(), driver);
        let shards = runtime.node().shards.clone();
        let compute_time = up_to(&mut network.random, 4 * scenario.pace.data);
        self.program = Some(Program::new(workload, compute_time, runtime, progress));
        shards
    }

    /// Builds the engine. Every member has one lane, since a further one would be a thread.
    fn new_engine(&mut self, view: View, shards: ShardStore, scenario: &Scenario) -> Engine {
        let first = self.port.connect(self.diary.peers.clone(), scenario.pace.data / 4);
        let parts = Parts {
            view,
            shards,
            credit: scenario.credit,
            devices: Default::default(),
            timeouts: Timeouts { warning: scenario.warning, limit: None, detects_deadlocks: true },
            control: self.control.clone(),
            recorder: None,
            poll: Some(mio::Poll::new().unwrap()),
            memory: self.memory.take(),
            connections: Connections { first, further: Vec::new() },
            has_spare_cores: false,
            cores: Default::default(),
        };
        Engine::new(parts).unwrap()
    }

    fn wake(&mut self, network: &mut SimulatedNetwork) {
        if self.is_running && !std::mem::replace(&mut self.is_due, true) {
            network.soon(self.id, Event::Turn);
        }
    }

    /// Wakes the engine if a neighbour has rung.
    pub fn listen(&mut self, network: &mut SimulatedNetwork) {
        let has_rung = |(segment, index): &(Arc<Segment>, usize)| {
            rustix::io::read(segment.doorbell(*index), &mut [0; 8]).is_ok()
        };
        if !self.is_due && self.segment.as_ref().is_some_and(has_rung) {
            self.wake(network);
        }
    }

    /// One step, and the last look before a sleep if it found nothing. Returns whether it worked.
    fn take_turn(&mut self, network: &mut SimulatedNetwork) -> bool {
        let engine = self.engine.as_mut().unwrap();
        if self.is_asleep {
            engine.sleep(Duration::ZERO);
        }
        engine.set_asleep(false);
        let worked = engine.step() || {
            engine.set_asleep(true);
            engine.step()
        };
        (self.is_asleep, self.is_due) = (!worked, false);
        if worked {
            self.wake(network);
        }
        worked
    }

    /// Passes on all that the last event has led to.
    fn flush(&mut self, network: &mut SimulatedNetwork) {
        for request in self.requests.try_iter().flatten() {
            network.send(self.id, COORDINATOR, Message::Request(request));
        }
        for (to, frame) in self.port.buffers().leaving.drain(..) {
            self.diary.addressees.insert(to);
            network.send(self.id, to, frame);
        }
        for (delay, alarm) in clock::take_alarms() {
            network.after(delay, self.id, Event::Alarm(alarm));
        }
        let Some(engine) = &mut self.engine else { return };
        let (is_released, returned) = match &mut self.program {
            Some(program) => (program.collect(engine), &mut program.returned),
            None => (self.caller.collect(engine), &mut self.caller.returned),
        };
        if is_released {
            network.soon(self.id, Event::Resume);
        }
        self.diary.returned.append(returned);
        self.diary.ending = engine.outcome().map(|outcome| (network.now, outcome.clone()));
    }

    /// What the kernel does when the process ends.
    pub fn close(&mut self, network: &mut SimulatedNetwork) {
        self.is_running = false;
        for to in self.diary.peers.iter().map(|peer| peer.member).chain([COORDINATOR]) {
            network.send(self.id, to, Message::Closed);
        }
    }
}

/// The peers at the other ends of all the links of `plan`.
fn peers_of(plan: &LinkPlan) -> Vec<Peer> {
    let outgoing = plan.outgoing.iter().map(|(link, _)| link);
    outgoing.chain(&plan.incoming).map(|link| link.peer).collect()
}
