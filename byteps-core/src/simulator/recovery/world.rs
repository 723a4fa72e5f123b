//! Plays a `Scenario`: it keeps the clock, and passes each event to its process.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::agent::Agent;
use super::checker::Checker;
use super::network::{Network, Packet};
use super::process::{Context, Ending, Input, Output, Process, Timer};
use super::scenario::{FOREVER, Scenario};
use crate::wire::election::{Contact, JobTerms, Message, NodeId, ViewPlan, Vote, VoteLogPlace};

/// How many times in one heartbeat timeout the `detector` looks for silent members.
const DETECTIONS_PER_TIMEOUT: u32 = 8;

/// The longest that a launcher takes to start a lost process again.
const RESTART_DELAY_MAX: Duration = Duration::from_millis(500);

enum Event {
    Input(usize, Input),
    /// A process wakes, and does what it was about to do when it froze.
    Resume(usize, Vec<Output>),
    Restart(usize),
    /// Some connections have closed.
    Detect,
    Tick,
}

pub(super) struct World<'a> {
    pub scenario: &'a Scenario,
    pub random: Rng,
    /// The time since the job started.
    pub now: Duration,
    pub processes: Vec<Process>,
    pub network: Network,
    pub checker: Checker,
    /// The latest view that has run.
    pub signpost: Arc<ViewPlan>,
    /// The process that last asked for promises.
    pub proposer: Option<usize>,
    pub faults_done: usize,
    pub packets_since_fault: usize,
    /// When the last fault ends, or the last joiner started.
    pub disturbed_until: Duration,
    started_at: Instant,
    /// The events to come, by their time and then by the order in which they were planned.
    events: BTreeMap<(Duration, u64), Box<Event>>,
    events_planned: u64,
    vote_logs: BTreeMap<NodeId, (u32, Vote)>,
    restarts_left: usize,
    tells_story: bool,
}

/// The index in `World::processes` of the process with this id.
pub(super) fn index_of(id: NodeId) -> usize {
    (id >> 8) as u8 as usize
}

/// Makes a process that is no member yet. A rank votes with `voter`, or else has a record of its own.
fn new_process(
    random: &mut Rng,
    index: usize,
    host: usize,
    seat: Option<usize>,
    voter: Option<NodeId>,
) -> Process {
    let index_bits = u64::from(u8::try_from(index).expect("at most 256 processes")) << 8;
    let id = random.u64(1..1 << 8) << 16 | index_bits | random.u64(..1 << 8);
    let contact = Contact {
        id,
        seat,
        address: SocketAddr::from(([192, 0, 2, host as u8], index as u16)),
        host: host.to_string(),
        machine: String::new(),
        pid: index as u32,
        vote_log: seat.map(|_| VoteLogPlace { voter: voter.unwrap_or(id), descriptor: 0 }),
    };
    let (started_at, frozen_for) = Default::default();
    Process { contact, host, started_at, agent: None, freeze: None, frozen_for, ended: None }
}

impl<'a> World<'a> {
    /// Runs the job until every process has ended or is frozen for ever. Panics if a check fails.
    pub fn play(scenario: &'a Scenario, tells_story: bool) -> Self {
        let mut world = Self::new(scenario, tells_story);
        let first = world.signpost.clone();
        let starts: Vec<_> = (0..world.processes.len())
            .map(|index| {
                world.run(index, |process, context| {
                    let contact = process.contact.clone();
                    process.agent = Some(Agent::start(contact, first.clone(), context));
                })
            })
            .collect();
        for (index, outputs) in starts.into_iter().enumerate() {
            world.carry_out(index, outputs);
        }
        world.plan(Duration::ZERO, Event::Tick);
        while let Some(((time, _), event)) = world.events.pop_first() {
            world.now = time;
            match *event {
                Event::Input(index, input) => world.give(index, input),
                Event::Resume(index, outputs) => world.carry_out(index, outputs),
                Event::Restart(index) => {
                    let lost = &world.processes[index];
                    world.start_joiner(lost.host, lost.contact.seat);
                }
                Event::Detect => world.detect_losses(),
                Event::Tick if world.is_over() => break,
                Event::Tick => {
                    world.check_progress();
                    world.detect_losses();
                    world.plan(scenario.timeout / DETECTIONS_PER_TIMEOUT, Event::Tick);
                }
            }
        }
        world
    }

    fn new(scenario: &'a Scenario, tells_story: bool) -> Self {
        let mut random = Rng::with_seed(scenario.seed);
        let ranks = scenario.rank_hosts.iter().enumerate().map(|(rank, &host)| (Some(rank), host));
        let servers = scenario.server_hosts.iter().map(|&host| (None, host));
        let mut processes = Vec::<Process>::new();
        for (index, (seat, host)) in ranks.chain(servers).enumerate() {
            let neighbour = processes.iter().find(|earlier| earlier.host == host);
            let voter = neighbour.and_then(|neighbour| neighbour.contact.voter());
            processes.push(new_process(&mut random, index, host, seat, voter));
        }
        let Scenario { on_loss, ranks_min, .. } = *scenario;
        let first = Arc::new(ViewPlan {
            terms: JobTerms {
                id: 1,
                on_loss,
                ranks_min,
                chunk_bytes: 0,
                min_compress_bytes: 0,
                encrypts: true,
                uses_rdma: false,
            },
            number: 0,
            members: processes.iter().map(|process| process.contact.clone()).collect(),
            coordinator: None,
            committed: 0,
            place_in_program: 0,
            changes: Vec::new(),
            troubles: Default::default(),
        });
        Self {
            scenario,
            random,
            now: Duration::ZERO,
            processes,
            network: Network {
                delay_max: scenario.delay_max,
                lateness_max: 3 * scenario.timeout,
                noisy_until: Duration::ZERO,
                cuts: Vec::new(),
            },
            checker: Checker::new(first.clone()),
            signpost: first,
            proposer: None,
            faults_done: 0,
            packets_since_fault: 0,
            disturbed_until: Duration::ZERO,
            started_at: Instant::now(),
            events: BTreeMap::new(),
            events_planned: 0,
            vote_logs: BTreeMap::new(),
            restarts_left: scenario.restarts,
            tells_story,
        }
    }

    pub fn process(&self, id: NodeId) -> &Process {
        &self.processes[index_of(id)]
    }

    /// Whether every member has ended, or never wakes. Joiners would then find that the job is over.
    fn is_over(&self) -> bool {
        let is_active = |one: &Process| one.ended.is_none() && one.frozen_for < FOREVER;
        !self.processes.iter().any(|process| process.agent.is_some() && is_active(process))
    }

    fn plan(&mut self, delay: Duration, event: Event) {
        if delay < FOREVER / 2 {
            self.events_planned += 1;
            self.events.insert((self.now + delay, self.events_planned), Box::new(event));
        }
    }

    pub fn tell(&self, what: fmt::Arguments<'_>) {
        if self.tells_story {
            println!("{:9.4} {what}", self.now.as_secs_f64());
        }
    }

    /// Gives a process an `input`, unless a cut, a freeze or the process's end is in the way.
    pub fn give(&mut self, index: usize, input: Input) {
        let receiver = &self.processes[index];
        if let Input::Packet(from, packet) = &input {
            let (sender, is_mail) = (self.process(*from), matches!(packet, Packet::Election(_)));
            if let Some(cut) = self.network.cut(self.now, sender.host, receiver.host) {
                // A mailbox tries to connect for one timeout, and the cut may heal in that time.
                let rest = cut.until - self.now;
                if matches!(packet, Packet::InView(..)) || rest < self.scenario.timeout {
                    let delay = rest + self.network.delay(&mut self.random);
                    self.plan(delay, Event::Input(index, input));
                }
                return;
            }
            if receiver.ended.is_some() && is_mail {
                let refusal = Input::Packet(receiver.contact.id, Packet::Refused);
                let delay = self.network.delay(&mut self.random);
                return self.plan(delay, Event::Input(index_of(*from), refusal));
            }
        }
        if receiver.ended.is_some() {
            return;
        }
        if let Some((_, until)) = receiver.freeze_at(self.now) {
            let delay = until - self.now + self.network.delay(&mut self.random);
            return self.plan(delay, Event::Input(index, input));
        }
        if !matches!(input, Input::Timer(_)) {
            self.tell(format_args!("{index} gets {input}"));
        }
        let outputs = self.run(index, |process, context| process.handle(input, context));
        self.carry_out(index, outputs);
    }

    fn run(
        &mut self,
        index: usize,
        act: impl FnOnce(&mut Process, &mut Context<'_>),
    ) -> Vec<Output> {
        let mut context = Context {
            now: self.now,
            instant: self.started_at + self.now,
            scenario: self.scenario,
            random: &mut self.random,
            checker: &mut self.checker,
            vote_logs: &mut self.vote_logs,
            signpost: &mut self.signpost,
            outputs: Vec::new(),
        };
        act(&mut self.processes[index], &mut context);
        context.outputs
    }

    /// Carries out a process's `outputs` in order. A fault may stop the process before any packet.
    pub fn carry_out(&mut self, index: usize, outputs: Vec<Output>) {
        let mut outputs = outputs.into_iter();
        while let Some(output) = outputs.next() {
            match &output {
                Output::Send(_, Packet::Election(envelope)) => match envelope.message {
                    Message::Knock(_) => {}
                    Message::Prepare(..) => {
                        self.proposer = Some(index);
                        self.count_packet(index);
                    }
                    _ => self.count_packet(index),
                },
                Output::Send(..) => self.count_packet(index),
                Output::SetTimer(..) | Output::Exit(_) => {}
            }
            let process = &self.processes[index];
            if process.ended.is_some() {
                return;
            }
            if let Some((_, until)) = process.freeze_at(self.now) {
                let rest = std::iter::once(output).chain(outputs).collect();
                return self.plan(until - self.now, Event::Resume(index, rest));
            }
            match output {
                Output::Send(to, packet) => self.send(process.contact.id, to, packet),
                Output::SetTimer(delay, timer) => {
                    self.plan(delay, Event::Input(index, Input::Timer(timer)));
                }
                Output::Exit(ending) => self.end(index, ending),
            }
        }
    }

    fn send(&mut self, from: NodeId, to: NodeId, packet: Packet) {
        let delays = self.network.delays(self.now, &packet, &mut self.random);
        let copies = std::iter::repeat_n(packet, delays.len());
        for (delay, copy) in delays.into_iter().zip(copies) {
            self.plan(delay, Event::Input(index_of(to), Input::Packet(from, copy)));
        }
    }

    /// Ends a process, unless it has ended.
    pub fn end(&mut self, index: usize, ending: Ending) {
        if self.processes[index].ended.is_some() {
            return;
        }
        self.tell(format_args!("{index} ends: {ending:?}"));
        if matches!(ending, Ending::Crashed | Ending::Excluded) {
            self.restart_later(index);
        }
        if ending != Ending::Finished {
            let delay = self.network.delay(&mut self.random);
            self.plan(delay, Event::Detect);
        }
        self.processes[index].ended = Some((self.now, ending));
    }

    /// Has a new process take the place of the one at `index`, if the scenario allows another restart.
    pub fn restart_later(&mut self, index: usize) {
        if let Some(left) = self.restarts_left.checked_sub(1) {
            self.restarts_left = left;
            let delay = RESTART_DELAY_MAX.mul_f64(self.random.f64());
            self.plan(delay, Event::Restart(index));
        }
    }

    /// Starts a process that asks to be taken in. It shares the vote of a live rank on its `host`. If
    /// there is none, it has a record of its own, as a real joiner has when it can share none.
    pub fn start_joiner(&mut self, host: usize, seat: Option<usize>) {
        let mut ranks = self.signpost.ranks().iter().map(|rank| self.process(rank.id));
        let neighbour = ranks.find(|rank| rank.host == host && rank.ended.is_none());
        let voter = neighbour.and_then(|neighbour| neighbour.contact.voter());
        let index = self.processes.len();
        let process = new_process(&mut self.random, index, host, seat, voter);
        self.tell(format_args!("{index} starts: {}", process.contact));
        self.processes.push(Process { started_at: self.now, ..process });
        self.note_disturbance(Duration::ZERO);
        self.plan(Duration::ZERO, Event::Input(index, Input::Timer(Timer::Knock)));
    }
}
