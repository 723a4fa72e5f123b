//! A rank or a server: the real engine, with stand-ins for the threads around it and for start-up.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use super::caller::{Caller, Returned};
use super::clock;
use super::network::{COORDINATOR, Event, Message, Network};
use super::port::Port;
use super::scenario::Scenario;
use crate::engine::{Connections, Engine, Input, Parts, STALL_CHECK_PERIOD, Timeouts};
use crate::error::{Error, ErrorKind, Result};
use crate::membership::samples::SILENCE_MAX;
use crate::plan::View;
use crate::plan::{MemberId, Peer, Roster};
use crate::shm::segment::{HostMemory, Segment};
use crate::wire::control::{Answer, Link, Notice, Request, heartbeat_period};
use crate::wire::control_sender::ControlSender;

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
    /// Dropped before the caller's tensors.
    engine: Option<Engine>,
    caller: Caller,
    id: MemberId,
    control: ControlSender,
    requests: Receiver<Option<Request>>,
    port: Port,
    /// Until the engine takes it.
    memory: Option<HostMemory>,
    /// With its index on the host.
    segment: Option<(Arc<Segment>, usize)>,
    roster: Option<Arc<Roster>>,
    is_running: bool,
    /// Whether a turn is on the agenda.
    is_due: bool,
    is_asleep: bool,
    pub gives_up_at: Duration,
    pub diary: Diary,
}

impl Member {
    pub fn new(id: MemberId, scenario: &Scenario, memory: Option<(HostMemory, usize)>) -> Self {
        let (sender, requests) = mpsc::channel();
        Self {
            engine: None,
            caller: Caller::new(id, scenario),
            id,
            control: ControlSender(sender),
            requests,
            port: Port::default(),
            segment: memory.as_ref().map(|(memory, index)| (memory.segment.clone(), *index)),
            memory: memory.map(|(memory, _)| memory),
            roster: None,
            is_running: false,
            is_due: false,
            is_asleep: true,
            gives_up_at: SILENCE_MAX,
            diary: Diary::default(),
        }
    }

    pub fn handle(&mut self, event: Event, scenario: &Scenario, network: &mut Network) {
        match event {
            Event::Arrival(_, Message::Notice(notice)) => {
                self.gives_up_at = network.now + SILENCE_MAX;
                self.handle_notice(notice, scenario, network);
            }
            Event::Silence if network.now < self.gives_up_at => {
                network.after(self.gives_up_at - network.now, self.id, Event::Silence);
            }
            Event::Silence | Event::Arrival(COORDINATOR, _) => {
                self.diary.has_lost_coordinator = true;
                let verdict = Error::new(ErrorKind::PeerLost, "the coordinator is lost");
                self.handle_notice(Notice::Verdict(verdict), scenario, network);
            }
            Event::Arrival(from, message) => self.receive(from, message, network),
            Event::Broken(peer) => self.receive(peer, Message::Closed, network),
            Event::Tick => {
                self.control.send(Request::Heartbeat(Default::default()));
                network.after(heartbeat_period(SILENCE_MAX), self.id, Event::Tick);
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
                if let Some(time) = self.caller.resume(self.engine.as_mut().unwrap()) {
                    network.after(time, self.id, Event::Resume);
                }
                self.wake(network);
            }
            Event::Strike(_) => unreachable!("the world deals with troubles"),
        }
        self.flush(network);
    }

    fn receive(&mut self, from: MemberId, message: Message, network: &mut Network) {
        self.port.buffers().arrived.push_back((from, message));
        self.wake(network);
    }

    fn handle_notice(&mut self, notice: Notice, scenario: &Scenario, network: &mut Network) {
        match (notice, &mut self.engine) {
            (Notice::Heartbeat | Notice::Warning(_), _) => {}
            (Notice::Welcome(welcome), _) => {
                assert_eq!(welcome.member, self.id);
                self.control.send(Request::Answer(Answer::Leader(scenario.leaders[self.id])));
            }
            (Notice::Answers(answers), _) => self.handle_answers(&answers, scenario, network),
            (Notice::Verdict(verdict), None) => {
                self.diary.ending = Some((network.now, Err(verdict)))
            }
            (notice, engine) => {
                engine.as_mut().expect("a notice out of turn").handle(Input::Notice(notice));
                self.wake(network);
            }
        }
    }

    /// The rounds of start-up, in which no host is searched for and no link measured.
    fn handle_answers(&mut self, answers: &[Answer], scenario: &Scenario, network: &mut Network) {
        let next = match answers[0] {
            Answer::Leader(_) => {
                let leader = |answer: &Answer| match *answer {
                    Answer::Leader(leader) => leader,
                    other => panic!("{other:?} among the leaders"),
                };
                let leaders = Vec::from_iter(answers.iter().map(leader));
                self.roster = Some(Arc::new(Roster::new(scenario.ranks, &leaders)));
                Answer::Address(None)
            }
            Answer::Address(_) => {
                Answer::Link(Link { rate: 0.0, chunk_bytes: scenario.chunk_bytes })
            }
            Answer::Link(link) => {
                self.engine = Some(self.new_engine(link, scenario));
                Answer::Connected
            }
            Answer::Connected => {
                self.is_running = true;
                network.after(STALL_CHECK_PERIOD, self.id, Event::Watchdog);
                if self.id < scenario.ranks {
                    network.soon(self.id, Event::Resume);
                }
                return self.wake(network);
            }
        };
        self.control.send(Request::Answer(next));
    }

    /// Every member has one lane, since a further one is a thread.
    fn new_engine(&mut self, Link { chunk_bytes, .. }: Link, scenario: &Scenario) -> Engine {
        let (me, roster) = (self.id, self.roster.take().unwrap());
        let (lanes, credit) = (vec![1; scenario.leaders.len()], scenario.credit);
        self.diary.peers = Peer { member: me, lane: 0 }.meets(&roster.peers(me), &lanes);
        let first = self.port.connect(self.diary.peers.clone(), scenario.pace.data / 4);
        let parts = Parts {
            view: View { me, roster, lanes, chunk_bytes, ..View::alone() },
            shards: Default::default(),
            credit,
            may_use_nccl: false,
            timeouts: Timeouts { warning: scenario.warning, limit: None, detects_deadlocks: true },
            control: self.control.clone(),
            recorder: None,
            poll: Some(mio::Poll::new().unwrap()),
            memory: self.memory.take(),
            connections: Connections { first, further: Vec::new() },
            has_spare_cores: false,
        };
        Engine::new(parts).unwrap()
    }

    fn wake(&mut self, network: &mut Network) {
        if self.is_running && !std::mem::replace(&mut self.is_due, true) {
            network.soon(self.id, Event::Turn);
        }
    }

    /// Wakes the engine if a neighbour has rung.
    pub fn listen(&mut self, network: &mut Network) {
        let has_rung = |(segment, index): &(Arc<Segment>, usize)| {
            rustix::io::read(segment.doorbell(*index), &mut [0; 8]).is_ok()
        };
        if !self.is_due && self.segment.as_ref().is_some_and(has_rung) {
            self.wake(network);
        }
    }

    /// One step, and the last look before a sleep if it found nothing. Returns whether it worked.
    fn take_turn(&mut self, network: &mut Network) -> bool {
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
    fn flush(&mut self, network: &mut Network) {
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
        if self.caller.collect(engine) {
            network.soon(self.id, Event::Resume);
        }
        self.diary.returned.append(&mut self.caller.returned);
        self.diary.ending = engine.outcome().map(|outcome| (network.now, outcome.clone()));
    }

    /// What the kernel does when the process ends.
    pub fn close(&mut self, network: &mut Network) {
        self.is_running = false;
        for to in self.diary.peers.iter().map(|peer| peer.member).chain([COORDINATOR]) {
            network.send(self.id, to, Message::Closed);
        }
    }
}
