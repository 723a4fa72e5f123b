//! A job from outside, for the `byteps` command: its status, and its verdict for a launcher.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::config::Config;
use crate::config::token::Token;
use crate::error::{Error, ErrorKind, Result};
use crate::log::Text;
use crate::net::control::connection::ControlConnection;
use crate::net::discovery;
use crate::runtime::bootstrap::connect::{Admitted, ClientRole, connect_to_coordinator};
use crate::wire::control::{Notice, Request, VERSION};
use crate::wire::handshake::{ListenerId, Secret};
pub use crate::wire::status::{MemberStatus, Status, WaitStatus};

/// A survey takes up to two seconds when some member does not answer.
const STATUS_TIMEOUT: Duration = Duration::from_secs(4);

fn ask(address: SocketAddr, secret: Secret, expected: ListenerId) -> Result<Status> {
    let ask = || {
        let connection = ControlConnection::open(address, secret, expected, STATUS_TIMEOUT)?;
        connection
            .send(&Request::Observe(VERSION.into()))
            .and_then(|()| connection.send(&Request::Status))?;
        if let Notice::Verdict(refusal) = connection.receive(Some(STATUS_TIMEOUT))? {
            return Ok(Err(refusal));
        }
        loop {
            match connection.receive(Some(STATUS_TIMEOUT))? {
                Notice::Status(status) => return Ok(Ok(*status)),
                // It ended during the survey, and says so if asked again.
                Notice::Finish | Notice::Verdict(_) => connection.send(&Request::Status)?,
                _ => {}
            }
        }
    };
    ask().unwrap_or_else(|cause: io::Error| {
        let why = match cause.kind() {
            io::ErrorKind::PermissionDenied => {
                "it has another token; set BYTEPS_TOKEN or BYTEPS_TOKEN_FILE".into()
            }
            io::ErrorKind::WouldBlock => {
                "it does not answer, so it is frozen or another program".into()
            }
            _ => cause.to_string(),
        };
        Err(Error::new(
            ErrorKind::PeerLost,
            format_args!("cannot ask the coordinator at {address}: {why}"),
        ))
    })
}

/// That of the job whose coordinator and token `config` has.
pub fn status_of(config: &Config) -> Result<(SocketAddr, Status)> {
    let rendezvous = config.check().and_then(|()| config.rendezvous("status"))?;
    let addresses = rendezvous.addresses().map_err(Error::system(&format!("find {rendezvous}")))?;
    let token = Token::of(config)?;
    let mut tries = addresses.into_iter().map(|address| {
        let expected = rendezvous.expected_listener(address.port(), &token);
        Ok((address, ask(address, token.secret, expected)?))
    });
    let first = tries.next().expect("a venue has an address");
    first.or_else(|error| tries.find(Result::is_ok).unwrap_or(Err(error)))
}

/// Those of this user's jobs that have a process on this host, each with its coordinator's address.
pub fn local_statuses() -> Result<Vec<Result<(SocketAddr, Status)>>> {
    let mut all: Vec<Result<(SocketAddr, Status)>> = Vec::new();
    for (address, secret) in discovery::find().map_err(Error::system("list this host's sockets"))? {
        let found = ask(address, secret, ListenerId::ANY).map(|status| (address, status));
        let job =
            |one: &Result<(_, Status)>| one.as_ref().ok().map(|(_, status)| status.job.clone());
        if found.is_err() || !all.iter().any(|known| job(known) == job(&found)) {
            all.push(found);
        }
    }
    Ok(all)
}

/// What a launcher has in place of a [`Scheduler`](crate::Scheduler) if that is on another host.
pub struct Observer {
    connection: Arc<OnceLock<ControlConnection>>,
    verdict: Arc<OnceLock<Error>>,
}

impl Observer {
    /// Looks for the coordinator in the background, until the job or the process ends.
    pub fn start(config: Config) -> Result<Self> {
        config.check().and_then(|()| config.rendezvous("a launcher"))?;
        let observer = Self { connection: Arc::default(), verdict: Arc::default() };
        let (connection, verdict) = (observer.connection.clone(), observer.verdict.clone());
        let observe = move || {
            // If the coordinator cannot be reached or is lost, the ranks say so.
            let hello = |_: &ControlConnection, _| Ok(Request::Observe(VERSION.into()));
            let Ok(Admitted { connection: own, .. }) =
                connect_to_coordinator(&config, ClientRole::Launcher, hello)
            else {
                return;
            };
            // The ranks may form one job after another.
            let connection = connection.get_or_init(|| own);
            while let Ok(notice) = connection.receive(None) {
                if let Notice::Verdict(error) = notice {
                    return drop(verdict.set(error));
                }
            }
        };
        let thread = std::thread::Builder::new().name("byteps-observer".into());
        thread.spawn(observe).map(|_| observer).map_err(Error::system("start a thread"))
    }

    /// The job's verdict, if it has one.
    pub fn verdict(&self) -> Option<Error> {
        self.verdict.get().cloned()
    }

    /// As [`Scheduler::abort`](crate::Scheduler::abort), if the coordinator is reached within `patience`.
    pub fn abort(&self, culprit: Option<usize>, reason: &str, patience: Duration) {
        let begun = Instant::now();
        while self.connection.get().is_none() && begun.elapsed() < patience {
            std::thread::sleep(Duration::from_millis(5));
        }
        let verdict = Error::new(ErrorKind::Aborted, Text(reason)).blaming(culprit);
        // If it fails, the job has ended.
        let _ = self.connection.get().map(|connection| connection.send(&Request::Abort(verdict)));
    }
}
