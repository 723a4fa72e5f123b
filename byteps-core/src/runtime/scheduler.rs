//! A coordinator with a socket and a thread.

use std::fmt;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, TryRecvError};

use super::sigterm::SigtermGuard;
use crate::config::launcher::Root;
use crate::config::token::Token;
use crate::config::{Config, invalid};
use crate::error::{Error, ErrorKind, Process, Result};
use crate::log::Text;
use crate::membership::coordinator::{Coordinator, JobSpec};
use crate::net::control::server::ControlServer;
use crate::net::discovery::DiscoverySocket;
use crate::sys::fork::CloseOnFork;
use crate::sys::sockets;
use crate::wire::handshake::{ListenerId, Secret};

/// How long a stopping coordinator lets members read their last notice.
const LINGER: Duration = Duration::from_millis(500);

/// How long it stays for those who had yet to join a job that has failed. Without its verdict they
/// would wait out the start-up limit, and could not say why.
const LINGER_FOR_LATECOMERS: Duration = Duration::from_secs(2);

/// The coordinator of one job, for a launcher or a process of its own. It holds the roster, gives
/// out keys, hears heartbeats and issues the verdict; no tensor passes through it.
///
/// A job needs none: rank 0 takes the part if no one listens at the coordinator's address. Once a job
/// has finished, its ranks may start another with the same scheduler. Dropping a scheduler ends its job.
pub struct Scheduler {
    address: SocketAddr,
    endings: Arc<Endings>,
    waker: mio::Waker,
    /// Where verdicts are sent, until closing it stops the thread.
    running: Option<(Sender<Abort>, JoinHandle<()>)>,
}

/// Whose coordinator it is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StartedBy {
    Launcher,
    Alone,
    Rank,
}

/// A verdict, and what is dropped once it has been given.
type Abort = (Error, Sender<()>);

#[derive(Default)]
struct Endings {
    first: OnceLock<Result<()>>,
    /// No job follows one that has a verdict.
    verdict: OnceLock<Error>,
}

impl Scheduler {
    /// Listens at the coordinator's address in `config`, for a job of its size and number of
    /// servers. Port 0 takes any free port.
    pub fn start(config: &Config) -> Result<Self> {
        Self::open(config, StartedBy::Launcher)
    }

    /// For a process that has nothing else to do, and must not wait for ever if no rank comes. Once
    /// all members have joined, SIGTERM does not end the process, so that pre-empted ranks can still save.
    #[doc(hidden)]
    pub fn start_alone(config: &Config) -> Result<Self> {
        Self::open(config, StartedBy::Alone)
    }

    fn open(config: &Config, purpose: StartedBy) -> Result<Self> {
        config.check()?;
        let rendezvous = config.rendezvous("a scheduler")?;
        // BytePS's variables count machines, and only the ranks know how many each has.
        if config.size.is_none() && !matches!(config.launch.root, Root::Scheduler(_)) {
            return Err(invalid("a scheduler needs the number of ranks: set BYTEPS_SIZE"));
        }
        let secret = Token::of(config)?.secret;
        let listener =
            rendezvous.listen().map_err(Error::system(&format!("listen on {rendezvous}")))?;
        Self::on(listener, config, secret, rendezvous.job, purpose)
    }

    pub(super) fn on(
        listener: CloseOnFork<TcpListener>,
        config: &Config,
        secret: Secret,
        job: u64,
        purpose: StartedBy,
    ) -> Result<Self> {
        let start = || -> io::Result<Self> {
            let spec = JobSpec {
                ranks: config.size.unwrap_or(0),
                servers: config.servers,
                salt: sockets::random()?,
                startup_timeout: config.startup_timeout,
                is_reusable: purpose == StartedBy::Launcher,
            };
            let address = listener.local_addr()?;
            let nearby = if address.ip().is_unspecified() {
                (Ipv4Addr::LOCALHOST, address.port()).into()
            } else {
                address
            };
            let discovery = DiscoverySocket::new(nearby, secret)?;
            let mut coordinator = Coordinator::new(spec, Instant::now());
            if purpose == StartedBy::Alone {
                coordinator.begin_waiting(Instant::now());
            }
            let id = ListenerId { job, port: address.port() };
            let (server, waker) = ControlServer::new(listener, discovery, secret, id, coordinator)?;
            let (endings, (sender, aborts)) = (Arc::<Endings>::default(), crossbeam_channel::unbounded());
            let published = endings.clone();
            let thread = thread::Builder::new().name("byteps-coordinator".into());
            let thread = thread.spawn(move || coordinate(server, &aborts, &published, purpose))?;
            Ok(Self { address, endings, waker, running: Some((sender, thread)) })
        };
        start().map_err(Error::system("start the coordinator"))
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Blocks until every rank of its first job has shut down, or there is a verdict.
    pub fn wait(&self) -> Result<()> {
        self.endings.first.wait().clone()
    }

    /// The job's verdict, if it has one.
    pub fn verdict(&self) -> Option<Error> {
        self.endings.verdict.get().cloned()
    }

    /// Ends the job, unless it has ended, with `reason` as its verdict. Processes that join later
    /// get it too. `culprit` is the rank to blame, if any.
    pub fn abort(&self, culprit: Option<usize>, reason: &str) {
        let verdict = Error::new(ErrorKind::Aborted, Text(reason)).blaming(culprit);
        let (sender, done) = crossbeam_channel::bounded(0);
        if self.running.as_ref().is_some_and(|(aborts, _)| aborts.send((verdict, sender)).is_ok()) {
            let _ = self.waker.wake();
            let _ = done.recv();
        }
    }
}

fn coordinate(
    mut server: ControlServer,
    aborts: &Receiver<Abort>,
    endings: &Endings,
    purpose: StartedBy,
) {
    let (mut stopped_at, mut sigterm_guard) = (None, None);
    let is_needed = |server: &ControlServer, stopped_for| {
        (server.has_members() && stopped_for < LINGER)
            || (server.coordinator.expects_latecomers() && stopped_for < LINGER_FOR_LATECOMERS)
    };
    while stopped_at.is_none_or(|at: Instant| is_needed(&server, at.elapsed())) {
        server.turn();
        if purpose == StartedBy::Alone
            && server.coordinator.vacancies() == 0
            && server.has_members()
        {
            sigterm_guard.get_or_insert_with(|| SigtermGuard::new("scheduler"));
        }
        let abort = aborts.try_recv();
        match &abort {
            Ok((verdict, _)) => server.coordinator.end(Err(verdict.clone())),
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => {
                // After a job that has finished, an early caller for the next must just try again.
                if server.coordinator.outcome().is_none() {
                    let stopped = Error::loss(&[Process::Coordinator], "the coordinator was stopped");
                    server.coordinator.end(Err(stopped));
                    server.coordinator.forget_latecomers();
                }
                stopped_at.get_or_insert_with(Instant::now);
            }
        }
        if let Some(ended) = server.coordinator.outcome() {
            ended.as_ref().err().map(|verdict| endings.verdict.get_or_init(|| verdict.clone()));
            endings.first.get_or_init(|| ended.clone());
        }
        server.send_notices();
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        if let Some((verdicts, thread)) = self.running.take() {
            drop(verdicts);
            let _ = self.waker.wake();
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler").field("address", &self.address).finish_non_exhaustive()
    }
}
