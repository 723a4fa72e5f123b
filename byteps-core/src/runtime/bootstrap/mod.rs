//! How a process joins a job: it reaches the coordinator, finds out who shares its host, and
//! connects to them and to its peers on other hosts. Every wait ends when a verdict comes.
//!
//! `membership::join::Joiner` decides each step. This module does the I/O that it asks for.

pub(crate) mod connect;
mod dispatcher;
mod host;
mod links;

use std::io;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{Builder, JoinHandle};

use crossbeam_channel::Receiver;
use mio::Poll;

use self::connect::{Admitted, ClientRole, connect_to_coordinator};
use self::dispatcher::NoticeDispatcher;
pub(crate) use self::host::own_info;
use super::node::{Node, fabric_of};
use super::roster_log;
use super::scheduler::Scheduler;
use crate::compute::cores::Cores;
use crate::config::Config;
use crate::engine::{Engine, Parts, Progress};
use crate::error::{Error, Result};
use crate::membership::join::{self, JoinAction, Joiner};
use crate::net::Acceptor;
use crate::net::control::connection::ControlConnection;
use crate::net::control::link::ControlLink;
use crate::net::fabric::{ControlRoute, Fabric};
use crate::net::rdma::Adapter;
use crate::plan::View;
use crate::shm::arena::Arena;
use crate::shm::segment::PIECE_BYTES;
use crate::store::ShardStore;
use crate::sys::sockets::{self, Socket};
use crate::trace::timeline::{Recorder, Timeline};
use crate::wire::control::{LinkAddress, Notice, PeerInfo, Request, Welcome};
use crate::wire::control_sender::ControlSender;
use crate::wire::election::{Contact, NodeId, VoteLogPlace};
use crate::wire::fault::Fault;
use crate::wire::handshake::Secret;

/// What start-up needs so that the job can survive losses.
pub(super) struct ViewHooks<'a> {
    pub id: NodeId,
    /// The record of votes that this process offers its host.
    pub vote_log: Option<VoteLogPlace>,
    pub is_later_view: bool,
    /// The view's coordinator, if an election has put it in this process.
    pub scheduler: Option<Scheduler>,
    /// Sees each of the coordinator's messages.
    pub watch: Box<dyn FnMut(&Notice) + Send>,
    /// Returns how the others reach this process between views, if the job has a policy for losses.
    pub make_contact: &'a mut MakeContact<'a>,
}

type MakeContact<'a> = dyn FnMut(&Welcome, ControlRoute) -> Result<Option<Contact>, Fault> + 'a;

/// The result of start-up: what a member has once all members of the job are connected.
pub(super) struct Joined {
    pub view: View,
    /// The `Progress` that holds the engine. No thread runs the engine yet.
    pub progress: Arc<Progress>,
    /// The shared memory from which `SharedBuffer`s are allocated. It is `None` unless the host has
    /// other ranks.
    pub arena: Option<Arc<Arena>>,
    pub cores: Cores,
    pub route: ControlRoute,
    pub adapter: Weak<Adapter>,
    /// How each member is reached between views, if the job has a policy for losses.
    pub contacts: Vec<Contact>,
    pub threads: JobThreads,
}

/// The threads that start-up has started, and that end with the job.
pub(super) struct JobThreads {
    pub link: ControlLink,
    /// The thread that makes the links that start-up did not make, when they are first needed. It
    /// ends when `link`, the connection to the coordinator, does.
    pub link_thread: Option<JoinHandle<()>>,
    /// The coordinator, if it runs in this process.
    pub scheduler: Option<Scheduler>,
    pub timeline: Option<Timeline>,
}

impl JobThreads {
    /// Ends the threads one after another, and waits for each.
    pub fn join(self) {
        drop(self.link);
        if let Some(link_thread) = self.link_thread {
            let _ = link_thread.join();
        }
        drop(self.scheduler);
        drop(self.timeline);
    }
}

/// Joins the job that `node` is configured for, as this `rank`, or as a server if that is `None`.
pub(super) fn join(node: &Node, rank: Option<usize>, hooks: ViewHooks<'_>) -> Result<Joined> {
    let config = &node.config;
    let unprepared = |cause: io::Error| Error::system("prepare to join the job")(cause);
    let info = own_info(config, rank).map_err(unprepared)?;
    let info = PeerInfo { node: hooks.id, vote_log: hooks.vote_log, ..info };
    let local_listener = sockets::listen_local(info.local_socket).map_err(unprepared)?;
    let (progress, poll) = Progress::new().map_err(unprepared)?;
    let progress = Arc::new(progress);

    let hello = |connection: &ControlConnection, runs_coordinator: bool| {
        let reached_at = connection.reached_at()?;
        let coordinator_ip = (!reached_at.is_loopback()).then_some(reached_at);
        let runs_coordinator = runs_coordinator || hooks.scheduler.is_some();
        let info = PeerInfo { runs_coordinator, coordinator_ip, ..info.clone() };
        Ok(join::hello(config.shared(), config.heartbeat_timeout, info))
    };
    let role = rank.map_or(ClientRole::Server, ClientRole::Rank);
    let Admitted { connection, scheduler, secret } = connect_to_coordinator(config, role, hello)?;
    let scheduler = scheduler.or(hooks.scheduler);

    let verdict = Arc::new(OnceLock::new());
    let (notice_sender, notices) = crossbeam_channel::unbounded();
    let (reading_sender, readings) = crossbeam_channel::unbounded();
    let mut dispatcher = NoticeDispatcher {
        bootstrap: Some(notice_sender),
        clock_readings: reading_sender,
        verdict: verdict.clone(),
        progress: progress.clone(),
        survives_losses: hooks.is_later_view,
        watch: hooks.watch,
    };
    let deliver = move |notice| dispatcher.dispatch(notice);
    let metered = progress.clone();
    let counters = move || metered.meter().map(|meter| meter.counters()).unwrap_or_default();
    let unusable = |cause: io::Error| Error::system("talk to the coordinator")(cause);
    let own_address = connection.own_address().map_err(unusable)?;
    let link = ControlLink::start(connection, secret, config.heartbeat_timeout, counters, deliver)
        .map_err(unusable)?;

    let client = BootstrapClient { control: link.control.clone(), notices, verdict };
    let fail = |fault| client.report_and_wait(fault);
    let mut joiner = Joiner::new(PIECE_BYTES);
    let welcome = client.await_welcome(&mut joiner).map_err(fail)?;
    let start = |settings| Timeline::start(settings, &welcome, link.control.clone(), readings);
    let timeline = rank.and(config.timeline.as_ref()).map(start).transpose().map_err(fail)?;
    joiner.handle_leader(host::find_leader(&welcome));

    let coordinator_ip = welcome.infos.iter().find_map(|info| info.coordinator_ip);
    let route = ControlRoute { own_address, coordinator_ip };
    let contact = (hooks.make_contact)(&welcome, route).map_err(fail)?;
    let process = host::local_process(config, &welcome.infos, welcome.member);
    let adapter = config.rdma.is_on.then(|| Adapter::open(&config.rdma, process));
    let fabric = Fabric { adapter: adapter.transpose().map_err(fail)?, ..fabric_of(config) };
    let adapter = fabric.adapter.as_ref().map_or_else(Weak::new, Arc::downgrade);
    let mut bootstrap = Bootstrap {
        joiner,
        client: client.clone(),
        config: config.clone(),
        secret: secret.salted(welcome.salt),
        welcome,
        fabric,
        route,
        listener: None,
    };
    let recorder = timeline.as_ref().map(|timeline| timeline.recorder.clone());
    let built =
        bootstrap.build_engine(node.shards.clone(), recorder, &local_listener, poll, contact);
    let BuiltEngine { view, engine, arena, cores, contacts } = built.map_err(fail)?;
    let link_thread = bootstrap.into_link_thread(&view, progress.clone()).map_err(fail)?;
    progress.install(engine);
    let threads = JobThreads { link, link_thread, scheduler, timeline };
    Ok(Joined { view, progress, arena, cores, route, adapter, contacts, threads })
}

/// What start-up uses to send requests to the coordinator, and to receive its messages and the
/// job's verdict.
#[derive(Clone)]
struct BootstrapClient {
    control: ControlSender,
    notices: Receiver<Notice>,
    verdict: Arc<OnceLock<Error>>,
}

impl BootstrapClient {
    /// Waits for the next step of start-up, which the state machine `Joiner` decides. Meanwhile it
    /// passes messages between the `Joiner` and the coordinator.
    ///
    /// It also fails once the job has a verdict. The caller may report that fault like any other,
    /// since `send_fault` then drops it.
    fn next_action(&self, joiner: &mut Joiner) -> Result<JoinAction, Fault> {
        loop {
            match joiner.poll_action() {
                Some(JoinAction::Send(request)) => self.control.send(request),
                Some(action) => return Ok(action),
                None => joiner.handle_notice(self.notices.recv().or(Err(Fault::out_of_turn()))?)?,
            }
        }
    }

    fn await_welcome(&self, joiner: &mut Joiner) -> Result<Arc<Welcome>, Fault> {
        match self.next_action(joiner)? {
            JoinAction::FindLeader(welcome) => Ok(welcome),
            _ => Err(Fault::out_of_turn()),
        }
    }

    /// Reports a fault to the coordinator, unless this member has a verdict. It may have given up on a
    /// coordinator that is only frozen, and that would take the fault for the first cause.
    fn send_fault(&self, fault: Fault) {
        if self.verdict.get().is_none() {
            self.control.send(Request::Fault(fault));
        }
    }

    /// Reports a fault to the coordinator, and waits for the job's verdict.
    fn report_and_wait(&self, fault: Fault) -> Error {
        self.send_fault(fault);
        self.verdict.wait().clone()
    }

    /// Reports a fault to the coordinator, waits for the job's verdict, and returns the fault. The
    /// wait keeps the caller's links open, so that its peers do not report a broken link as a
    /// second cause.
    fn report(&self, fault: Fault) -> Fault {
        self.report_and_wait(fault.clone());
        fault
    }

    /// Fails once the job has a verdict.
    fn keep_waiting(&self) -> io::Result<()> {
        self.verdict.get().map_or(Ok(()), |verdict| Err(io::Error::other(verdict.clone())))
    }
}

/// The state of start-up once the coordinator has sent its `Welcome`, which lists the job's
/// members.
struct Bootstrap {
    joiner: Joiner,
    client: BootstrapClient,
    config: Config,
    welcome: Arc<Welcome>,
    /// The secret that members prove they know when they connect to each other. It is salted for
    /// this job.
    secret: Secret,
    fabric: Fabric,
    route: ControlRoute,
    /// The listener for peers and its address, once some peer has had to connect to this member.
    listener: Option<(LinkAddress, Acceptor)>,
}

struct BuiltEngine {
    view: View,
    engine: Engine,
    arena: Option<Arc<Arena>>,
    cores: Cores,
    contacts: Vec<Contact>,
}

impl Bootstrap {
    /// Returns the next step of start-up that the state machine `Joiner` asks for. Steps that only
    /// listen for peers or measure a link are carried out here, and not returned.
    fn next_action(&mut self) -> Result<JoinAction, Fault> {
        loop {
            match self.client.next_action(&mut self.joiner)? {
                JoinAction::Listen { is_needed } => {
                    let address = self.listen(is_needed)?;
                    self.joiner.handle_listening(address);
                }
                JoinAction::MeasureLinks(plans) => {
                    let probes =
                        plans.iter().filter_map(|plan| self.measure_link(plan).transpose());
                    let probes = probes.collect::<Result<_, _>>()?;
                    self.joiner.handle_measured(probes);
                }
                other => return Ok(other),
            }
        }
    }

    /// Goes through the remaining steps of start-up, and returns when every member has built its
    /// engine.
    fn build_engine(
        &mut self,
        shards: ShardStore,
        recorder: Option<Recorder>,
        local_listener: &Socket,
        poll: Poll,
        contact: Option<Contact>,
    ) -> Result<BuiltEngine, Fault> {
        let mut memory = None;
        let (view, plan) = loop {
            match self.next_action()? {
                JoinAction::ShareMemory(host) => {
                    memory = Some(self.share_memory(&host, local_listener)?);
                }
                JoinAction::Connect(view, plan) => break (view, plan),
                _ => return Err(Fault::out_of_turn()),
            }
        };
        let by_lane = self.connect_lanes(&plan, view.lanes[view.me])?;
        let connections = self.open_transports(by_lane, poll.registry());
        let arena = memory.as_ref().map(|memory| memory.arena.clone());
        let own_cores = join::own_cores(view.me, &self.welcome.infos, &view.roster);
        // Each lane but the first has a thread, which needs one of those cores.
        let spare_cores = own_cores.saturating_sub(view.lanes[view.me] - 1);
        let cores = Cores::new(self.config.threads.unwrap_or(spare_cores));
        let parts = Parts {
            view: view.clone(),
            shards,
            credit: self.config.scheduling_credit,
            devices: self.config.devices,
            timeouts: self.config.timeouts,
            control: self.client.control.clone(),
            recorder,
            poll: Some(poll),
            memory,
            connections: connections.map_err(Fault::system("set up its sockets"))?,
            has_spare_cores: own_cores > 0,
            cores: cores.clone(),
        };
        let engine = Engine::new(parts).map_err(Fault::system("start its engine"))?;
        self.joiner.handle_connected(contact);
        let JoinAction::Start(contacts) = self.next_action()? else {
            return Err(Fault::out_of_turn());
        };
        roster_log::joined(&self.welcome, &view, &self.fabric.describe());
        Ok(BuiltEngine { view, engine, arena, cores, contacts })
    }

    /// Starts the thread that makes links on demand. Most jobs never link every pair of members, and
    /// the number of pairs grows with the square of the job's size. There is no thread if start-up
    /// has made every link that could be needed.
    fn into_link_thread(
        mut self,
        view: &View,
        progress: Arc<Progress>,
    ) -> Result<Option<JoinHandle<()>>, Fault> {
        if view.roster.is_fully_linked() {
            return Ok(None);
        }
        let lanes = view.lanes[view.me];
        let link = move || {
            let fault = loop {
                let by_lane = self.next_action().and_then(|action| match action {
                    JoinAction::ConnectMore(plan) => self.connect_lanes(&plan, lanes),
                    _ => Err(Fault::out_of_turn()),
                });
                match by_lane {
                    Ok(by_lane) => progress.attach(by_lane),
                    Err(fault) => break fault,
                }
            };
            self.client.send_fault(fault);
        };
        let thread = Builder::new().name("byteps-linker".into()).spawn(link);
        thread.map(Some).map_err(Fault::system("start a thread"))
    }
}
