//! How a process joins a job: it reaches the coordinator, finds out who shares its host, and
//! connects to them and to its peers on other hosts. Every wait ends when a verdict comes.

pub(crate) mod data_listener;
mod dispatcher;
mod links;
mod profile;
pub(crate) mod reach;

use std::io;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};
use std::thread::{Builder, JoinHandle};

use rustix::io::Errno;

use self::data_listener::DataListener;
use self::reach::{Caller, Reached, reach};
use super::roster_log;
use super::scheduler::Scheduler;
use crate::config::Config;
use crate::engine::{Engine, Parts, Progress};
use crate::error::{Error, ErrorKind, Result, with_limit};
use crate::net::authenticate::{Failure, Identified, PeerHandshakes};
use crate::net::control_call::ControlCall;
use crate::net::control_link::ControlLink;
use crate::net::discovery::DiscoverySocket;
use crate::plan::View;
use crate::plan::{MemberId, Roster};
use crate::shm::arena::Arena;
use crate::shm::segment::HostMemory;
use crate::store::ShardStore;
use crate::sys::sockets;
use crate::sys::sockets::Socket;
use crate::trace::timeline::{Recorder, Timeline};
use crate::wire::control::{Answer, Hello, Notice, PeerInfo, Request, VERSION, Welcome};
use crate::wire::control_sender::ControlSender;
use crate::wire::fault::Fault;
use crate::wire::handshake::Secret;

pub(super) struct Joined {
    pub view: View,
    /// Makes the connections that few jobs need. It ends with the link.
    pub linker: Option<JoinHandle<()>>,
    pub progress: Arc<Progress>,
    pub arena: Option<Arc<Arena>>,
    pub link: ControlLink,
    pub scheduler: Option<Scheduler>,
    pub timeline: Option<Timeline>,
    pub data_listener: DataListener,
}

/// `rank` is `None` for a server.
pub(super) fn join(config: &Config, shards: ShardStore, rank: Option<usize>) -> Result<Joined> {
    let prepare = || -> io::Result<_> {
        let profile = profile::own(config, rank)?;
        Ok((sockets::listen_local(profile.local_socket)?, profile, Progress::new()?))
    };
    let (local_listener, profile, (progress, poll)) =
        prepare().map_err(Error::system("prepare to join the job"))?;
    let hello = |call: &ControlCall, runs_coordinator| {
        let coordinator_ip = Some(call.0.peer_addr()?.ip()).filter(|ip| !ip.is_loopback());
        Ok(Request::Hello(Box::new(Hello {
            version: VERSION.into(),
            shape: rank.map(|_| config.shape()),
            heartbeat_timeout: config.heartbeat_timeout,
            profile: PeerInfo { runs_coordinator, coordinator_ip, ..profile.clone() },
        })))
    };
    let Reached { call, scheduler, secret } =
        reach(config, rank.map_or(Caller::Server, Caller::Rank), hello)?;
    let locate = || -> io::Result<_> {
        let (own, theirs) = (call.0.local_addr()?, call.0.peer_addr()?);
        Ok((own, theirs, DiscoverySocket::new(theirs, secret)?))
    };
    let (own_address, their_address, beacon) =
        locate().map_err(Error::system("talk to the coordinator"))?;

    let (progress, verdict, (sender, notices)) =
        (Arc::new(progress), Arc::<OnceLock<_>>::default(), mpsc::channel());
    let (clock, readings) = mpsc::channel();
    let deliver =
        dispatcher::postman(their_address, progress.clone(), sender, clock, Arc::clone(&verdict));
    let watched = progress.clone();
    let pulse = move || watched.meter().map(|meter| meter.pulse()).unwrap_or_default();
    let link = ControlLink::start((call, beacon), config.heartbeat_timeout, pulse, deliver);
    let link = link.map_err(Error::system("talk to the coordinator"))?;
    let (control, failure) = (link.control.clone(), Arc::clone(&verdict));
    let connect = || {
        let talk = Talk { control: control.clone(), notices, verdict };
        let Notice::Welcome(welcome) = talk.next()? else { return Err(out_of_turn()) };
        let start = |settings| Timeline::start(settings, &welcome, control.clone(), readings);
        let timeline = rank.and(config.timeline.as_ref()).map(start).transpose()?;
        let recorder = timeline.as_ref().map(|timeline| timeline.recorder.clone());
        let data_listener = DataListener::new(config, &welcome, own_address);
        let startup = Startup {
            shards,
            config: config.clone(),
            secret,
            talk,
            welcome,
            recorder,
            data_listener: data_listener.clone(),
        };
        let (view, arena, engine) = startup.connect(local_listener, poll)?;
        let linker = startup.into_linker(view.clone(), progress.clone())?;
        progress.install(engine);
        Ok((view, linker, arena, timeline, data_listener))
    };
    match connect() {
        Ok((view, linker, arena, timeline, data_listener)) => {
            Ok(Joined { view, linker, progress, arena, link, scheduler, timeline, data_listener })
        }
        Err(fault) => {
            control.send(Request::Fault(fault));
            Err(failure.wait().clone())
        }
    }
}

/// The conversation with the coordinator.
struct Talk {
    control: ControlSender,
    notices: Receiver<Notice>,
    verdict: Arc<OnceLock<Error>>,
}

impl Talk {
    /// Fails once there is a verdict, and then the fault is of no account.
    fn next(&self) -> Result<Notice, Fault> {
        self.notices.recv().map_err(|_| out_of_turn())
    }

    /// Returns once there is a verdict, so that the caller can keep its sockets open until then.
    fn report(&self, fault: Fault) -> Fault {
        self.control.send(Request::Fault(fault.clone()));
        self.verdict.wait();
        fault
    }

    fn keep_waiting(&self) -> io::Result<()> {
        self.verdict.get().map_or(Ok(()), |verdict| Err(io::Error::other(verdict.clone())))
    }
}

fn out_of_turn() -> Fault {
    let what = "got a message out of turn from the coordinator".into();
    Fault::Failed { kind: ErrorKind::Protocol, what }
}

/// The fault if a process has run out of descriptors, whatever it was doing.
fn out_of_descriptors(cause: &io::Error) -> Option<Fault> {
    let what = "has too many open files: a rank needs two for each rank of its host, and one for \
                each connection; raise ulimit -n";
    matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::TOOMANYREFS))
        .then(|| Fault::Failed { kind: ErrorKind::System, what: what.into() })
}

fn cannot(what: &str) -> impl Fn(io::Error) -> Fault {
    move |cause| {
        out_of_descriptors(&cause).unwrap_or_else(|| Fault::Failed {
            kind: ErrorKind::System,
            what: format!("cannot {what}: {}", with_limit(cause)),
        })
    }
}

fn cannot_reach(peer: MemberId, place: impl std::fmt::Display) -> impl Fn(io::Error) -> Fault {
    move |cause| {
        let lost = Fault::LinkLost { peer, cause: format!("{place}: {cause}") };
        out_of_descriptors(&cause).unwrap_or(lost)
    }
}

type Connected = (View, Option<Arc<Arena>>, Engine);

struct Startup {
    shards: ShardStore,
    config: Config,
    secret: Secret,
    talk: Talk,
    welcome: Welcome,
    recorder: Option<Recorder>,
    data_listener: DataListener,
}

impl Startup {
    fn connect(&self, local_listener: Socket, poll: mio::Poll) -> Result<Connected, Fault> {
        let Welcome { member: me, shape, ref profiles, .. } = self.welcome;
        let leaders = self.round(Answer::Leader(self.find_leader()), |answer| match answer {
            Answer::Leader(leader) => Some(leader),
            _ => None,
        })?;
        let roster = Arc::new(Roster::new(shape.ranks, &leaders));
        let memory = self.share_memory(roster.neighbours(me), &local_listener)?;
        let arena = memory.as_ref().map(|memory| memory.arena.clone());
        let (link, view, connections) = self.link_up(&roster, poll.registry())?;
        let parts = Parts {
            view: view.clone(),
            shards: self.shards.clone(),
            credit: self.config.scheduling_credit,
            may_use_nccl: self.config.nccl,
            timeouts: self.config.timeouts,
            control: self.talk.control.clone(),
            recorder: self.recorder.clone(),
            poll: Some(poll),
            memory,
            connections,
            has_spare_cores: profile::own_cores(me, profiles, &roster) > 0,
        };
        let engine = Engine::new(parts).map_err(cannot("start its engine"))?;
        self.round(Answer::Connected, Some)?;
        roster_log::joined(&self.welcome, &roster, link, view.lanes[me]);
        Ok((view, arena, engine))
    }

    fn into_linker(
        self,
        view: View,
        progress: Arc<Progress>,
    ) -> Result<Option<JoinHandle<()>>, Fault> {
        let is_needed = view.roster.has_indirect_peers();
        let link = move || match self.link_all(&view) {
            Ok(by_lane) => progress.attach(by_lane),
            Err(fault) => self.talk.control.send(Request::Fault(fault)),
        };
        let thread = is_needed.then(|| Builder::new().name("byteps-linker".into()).spawn(link));
        thread.transpose().map_err(cannot("start a thread"))
    }

    /// Gives an answer, and returns everyone's.
    fn round<T>(&self, own: Answer, read: fn(Answer) -> Option<T>) -> Result<Vec<T>, Fault> {
        self.talk.control.send(Request::Answer(own));
        match self.talk.next()? {
            Notice::Answers(all) if all.len() == self.welcome.profiles.len() => {
                all.into_iter().map(|answer| read(answer).ok_or_else(out_of_turn)).collect()
            }
            _ => Err(out_of_turn()),
        }
    }

    /// Proves the token with those who call this member, and with those whom it has called.
    fn meet<E>(
        &self,
        callers: Option<(&Socket, Vec<usize>)>,
        calls: &[(usize, Socket)],
        explain: impl FnOnce(Failure) -> E,
    ) -> Result<Identified, E> {
        // Later than the heartbeats, which can tell a frozen process from a broken link.
        let patience = self.config.heartbeat_timeout + self.connect_timeout();
        let (secret, keep_waiting) =
            (self.secret.salted(self.welcome.salt), &|| self.talk.keep_waiting());
        PeerHandshakes { secret, callers, calls, patience, keep_waiting }.hold(explain)
    }

    /// The lowest member whose Unix socket this one can reach. Equal host names would prove
    /// nothing: containers on one machine may be apart, and machines may share a name.
    fn find_leader(&self) -> MemberId {
        let (me, profiles) = (self.welcome.member, &self.welcome.profiles);
        let is_neighbour = |&other: &MemberId| {
            let (theirs, ours) = (&profiles[other], &profiles[me]);
            (&theirs.machine, &theirs.host_id) == (&ours.machine, &ours.host_id)
                && sockets::connect_local(theirs.local_socket).is_ok()
        };
        (0..me).find(is_neighbour).unwrap_or(me)
    }

    fn share_memory(
        &self,
        host: &[MemberId],
        listener: &Socket,
    ) -> Result<Option<HostMemory>, Fault> {
        let &[leader, _, ..] = host else { return Ok(None) };
        let Welcome { member: me, ref profiles, .. } = self.welcome;
        let (keep_waiting, place) = (|| self.talk.keep_waiting(), "passing shared memory");
        let descriptors = if me == leader {
            let descriptors =
                HostMemory::create(host.len()).map_err(cannot("create shared memory"))?;
            let followers =
                self.meet(Some((listener, host[1..].to_vec())), &[], |(_, cause)| cause);
            for (rank, socket) in followers.map_err(cannot("accept the ranks of its host"))? {
                sockets::send_descriptors(&socket, &descriptors, &keep_waiting)
                    .map_err(cannot_reach(rank, place))?;
            }
            descriptors
        } else {
            let receive = || -> io::Result<_> {
                let call = [(me, sockets::connect_local(profiles[leader].local_socket)?)];
                self.meet(None, &call, |(_, cause)| cause)?;
                (0..HostMemory::descriptors(host.len()))
                    .map(|_| sockets::receive_descriptor(&call[0].1, &keep_waiting))
                    .collect()
            };
            receive().map_err(cannot_reach(leader, place))?
        };
        HostMemory::open(descriptors, host.partition_point(|&rank| rank < me))
            .map(Some)
            .map_err(cannot("map shared memory"))
    }
}
