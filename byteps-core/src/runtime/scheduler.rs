//! A coordinator with a socket and a thread.

use std::fmt;
use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::config::{Config, invalid};
use crate::error::{Error, ErrorKind, Result};
use crate::log::Text;
use crate::protocol::coordinator::{Charter, Coordinator};
use crate::transport::control_server::ControlServer;
use crate::transport::rendezvous;

/// How long a stopping coordinator lets members read their last notice.
const LINGER: Duration = Duration::from_millis(500);

/// The coordinator of one job, for a launcher or a process of its own. It holds the roster, gives
/// out keys, hears heartbeats and issues the verdict; no tensor passes through it.
///
/// A job needs none: rank 0 takes the part if no one listens at the coordinator's address. Dropping
/// a scheduler ends its job.
pub struct Scheduler {
    address: SocketAddr,
    outcome: Arc<OnceLock<Result<()>>>,
    waker: mio::Waker,
    /// Where verdicts are sent, until closing it stops the thread.
    running: Option<(Sender<Error>, JoinHandle<()>)>,
}

impl Scheduler {
    /// Listens at the coordinator's address in `config`, for a job of its size and number of
    /// servers. Port 0 takes any free port.
    pub fn start(config: &Config) -> Result<Self> {
        config.check()?;
        let address = config.address_for("a scheduler")?;
        if config.size.is_none() {
            return Err(invalid("a scheduler needs the number of ranks: set BYTEPS_SIZE"));
        }
        let listener = listen(address);
        Self::on(listener.map_err(Error::system(&format!("listen on {}", Text(address))))?, config)
    }

    pub(super) fn on(listener: TcpListener, config: &Config) -> Result<Self> {
        let start = || -> io::Result<Self> {
            let charter = Charter {
                ranks: config.shape().ranks,
                servers: config.servers,
                job: config.job(),
                secret: rendezvous::random()?,
                startup_timeout: config.startup_timeout,
            };
            let address = listener.local_addr()?;
            let (server, waker) =
                ControlServer::new(listener, Coordinator::new(charter, Instant::now()))?;
            let (outcome, (sender, verdicts)) = (Arc::new(OnceLock::new()), mpsc::channel());
            let published = outcome.clone();
            let thread = thread::Builder::new().name("byteps-coordinator".into());
            let thread = thread.spawn(move || coordinate(server, &verdicts, &published))?;
            Ok(Self { address, outcome, waker, running: Some((sender, thread)) })
        };
        start().map_err(Error::system("start the coordinator"))
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Blocks until every rank has shut down, or there is a verdict.
    pub fn wait(&self) -> Result<()> {
        self.outcome.wait().clone()
    }

    /// The job's verdict, if it has one.
    pub fn verdict(&self) -> Option<Error> {
        self.outcome.get()?.clone().err()
    }

    /// Ends the job, unless it has ended, with `reason` as its verdict. Processes that join later
    /// get it too. `culprit` is the rank to blame, if any.
    pub fn abort(&self, culprit: Option<usize>, reason: &str) {
        let verdict = Error::new(ErrorKind::Aborted, Text(reason)).blaming(culprit);
        if self.running.as_ref().is_some_and(|(verdicts, _)| verdicts.send(verdict).is_ok()) {
            let _ = self.waker.wake();
            self.outcome.wait();
        }
    }
}

/// Only on the first address of a name, so that two processes cannot both succeed.
pub(super) fn listen(address: &str) -> io::Result<TcpListener> {
    let first = address.to_socket_addrs()?.next();
    rendezvous::listen_tcp(first.ok_or_else(|| io::Error::other("the name has no address"))?)
}

fn coordinate(
    mut server: ControlServer,
    verdicts: &Receiver<Error>,
    outcome: &OnceLock<Result<()>>,
) {
    let mut stopped_at = None;
    while stopped_at.is_none_or(|at: Instant| server.has_members() && at.elapsed() < LINGER) {
        server.turn();
        match verdicts.try_recv() {
            Ok(verdict) => server.coordinator.end(Err(verdict)),
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => {
                let stopped = Error::new(ErrorKind::PeerLost, "the coordinator was stopped");
                server.coordinator.end(Err(stopped));
                stopped_at.get_or_insert_with(Instant::now);
            }
        }
        if let Some(ended) = server.coordinator.outcome() {
            outcome.get_or_init(|| ended.clone());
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
