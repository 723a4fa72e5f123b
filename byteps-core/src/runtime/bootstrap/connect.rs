//! Reaching the coordinator, which may start later than its members.

use std::io::{self, ErrorKind as Io};
use std::time::{Duration, Instant};

use crate::config::rendezvous::Rendezvous;
use crate::config::token::Token;
use crate::config::{Config, invalid};
use crate::error::{Error, ErrorKind, Process, Result};
use crate::log;
use crate::net::authenticate::refusal_in;
use crate::net::control::connection::ControlConnection;
use crate::runtime::scheduler::{Scheduler, StartedBy};
use crate::wire::control::{Delay, Notice, Request};
use crate::wire::handshake::{Refusal, Secret};

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE_MAX: Duration = Duration::from_millis(250);
const REMINDER_PERIOD: Duration = Duration::from_secs(10);

/// How long a process on derived ports looks for its own coordinator, once it has met one that is called
/// the same and still lacks members, but has another token. That one may be another user's.
const OTHER_TOKEN_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ClientRole {
    Rank(usize),
    Server,
    /// It waits in silence.
    Launcher,
}

pub(crate) struct Admitted {
    /// The coordinator has accepted the hello.
    pub connection: ControlConnection,
    /// If this process has become the coordinator.
    pub scheduler: Option<Scheduler>,
    /// What both ends have proven.
    pub secret: Secret,
}

/// Why an attempt is to be made again.
enum ConnectError {
    Later(Delay),
    Failed(io::Error),
}

impl std::fmt::Display for ConnectError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Later(Delay::Unsized) => f.write_str("no rank has joined it yet"),
            Self::Later(Delay::Finished) => f.write_str(
                "its job has finished, and no other has begun; a rank leaves its job when it shuts down \
                 or drops its last Runtime, so keep the handle that init returns",
            ),
            Self::Failed(cause) => cause.fmt(f),
        }
    }
}

/// Tries until the start-up limit. If no one listens and the address is its own, rank 0 becomes the
/// coordinator, and then `hello` is told so.
pub(crate) fn connect_to_coordinator(
    config: &Config,
    role: ClientRole,
    hello: impl Fn(&ControlConnection, bool) -> io::Result<Request>,
) -> Result<Admitted> {
    let who =
        if let ClientRole::Rank(rank) = role { format!("rank {rank}") } else { "a server".into() };
    let rendezvous = config.rendezvous(&who)?;
    if rendezvous.ports.contains(&0) {
        return Err(invalid(
            "the port in BYTEPS_COORDINATOR is 0, which only a scheduler can take",
        ));
    }
    let refuse = |why: std::fmt::Arguments<'_>| {
        Err(Error::new(ErrorKind::Startup, format_args!("{who} {why}")))
    };
    let (started, limit) = (Instant::now(), config.startup_timeout);
    let (mut scheduler, mut reminders, mut doubted_since) = (None, 1, None);
    let token = Token::of(config)?;
    let mut other_token_since = None;
    loop {
        let begun = Instant::now();
        let failure = match attempt(config, &rendezvous, &token, |connection| {
            hello(connection, scheduler.is_some())
        })? {
            Ok(connection) => return Ok(Admitted { connection, scheduler, secret: token.secret }),
            Err(failure) => failure,
        };
        // Its own coordinator may have had no descriptor to tell it with.
        scheduler.as_ref().and_then(Scheduler::verdict).map_or(Ok(()), Err)?;
        let kind =
            if let ConnectError::Failed(cause) = &failure { Some(cause.kind()) } else { None };
        let (mut is_taken, mut is_elsewhere) = (false, false);
        if role == ClientRole::Rank(0)
            && rendezvous.is_for_rank_0
            && scheduler.is_none()
            && kind.is_some()
        {
            match rendezvous.listen() {
                Ok(listener) => {
                    let own = Scheduler::on(
                        listener,
                        config,
                        token.secret,
                        rendezvous.job,
                        StartedBy::Rank,
                    );
                    scheduler = Some(own?);
                    continue;
                }
                Err(cause) => {
                    is_taken = cause.kind() == Io::AddrInUse;
                    is_elsewhere = cause.kind() == Io::AddrNotAvailable;
                }
            }
        }
        // On derived ports, others are to be expected. A proxy hangs up until the coordinator is there.
        let is_given = rendezvous.is_given;
        let is_doubtful = is_taken || (is_given && kind == Some(Io::WouldBlock));
        doubted_since = is_doubtful.then(|| doubted_since.unwrap_or(begun));
        let patience = if is_taken {
            ATTEMPT_TIMEOUT.min(config.heartbeat_timeout)
        } else {
            config.heartbeat_timeout
        };
        let refusal =
            if let ConnectError::Failed(cause) = &failure { refusal_in(cause) } else { None };
        // A job that has filled up or gone without this process was not its own.
        let has_other_token = refusal == Some(Refusal::OtherToken);
        other_token_since = has_other_token.then(|| other_token_since.unwrap_or(begun));
        if is_given && let Some(Refusal::Forwarded { port }) = refusal {
            return refuse(format_args!(
                "cannot use {rendezvous} for the coordinator: something there passes the call on to port \
                 {port}; if that is a tunnel or a proxy of yours, set BYTEPS_COORDINATOR and BYTEPS_TOKEN"
            ));
        }
        if (is_given && kind == Some(Io::PermissionDenied))
            || other_token_since.is_some_and(|since| since.elapsed() >= OTHER_TOKEN_PATIENCE)
        {
            let address = if is_given { "BYTEPS_COORDINATOR" } else { "MASTER_PORT" };
            return refuse(format_args!(
                "was turned away: the coordinator at {rendezvous} has another token; {}. If it belongs to \
                 another job, give this one another {address}",
                token.advice()
            ));
        }
        if (is_given && kind == Some(Io::InvalidData))
            || doubted_since.is_some_and(|since| since.elapsed() >= patience)
        {
            return refuse(format_args!(
                "cannot use {rendezvous} for the coordinator: {failure}; another program holds that port, or the \
                 coordinator is frozen"
            ));
        }
        let (waited, is_idle) =
            (started.elapsed(), matches!(failure, ConnectError::Later(Delay::Finished)));
        let hint = match kind {
            Some(Io::PermissionDenied) => ", or this one with another BYTEPS_TOKEN",
            _ if is_elsewhere => {
                "; that is no address of this host, so rank 0 cannot be the coordinator"
            }
            _ => "",
        };
        let failure = format_args!("{failure}{hint}");
        if waited >= limit {
            let there =
                if rendezvous.is_for_rank_0 { "rank 0 or a scheduler" } else { "the scheduler" };
            return refuse(format_args!(
                "did not reach the coordinator at {rendezvous} within {limit:?} (BYTEPS_STARTUP_TIMEOUT): {failure}; \
                 check that {there} runs there, and any firewall"
            ));
        }
        // A launcher's servers wait for a next job that seldom comes.
        let is_idle = is_idle && role == ClientRole::Server;
        if waited >= REMINDER_PERIOD * reminders && role != ClientRole::Launcher && !is_idle {
            reminders = waited.div_duration_f64(REMINDER_PERIOD) as u32 + 1;
            log::warning!("{who} is still waiting for the coordinator at {rendezvous}: {failure}");
        }
        std::thread::sleep((waited / 4).clamp(Duration::from_millis(5), PAUSE_MAX));
    }
}

/// Of the failures at two of the coordinator's possible addresses, the one that says more.
fn more_telling(earlier: io::Error, later: io::Error) -> io::Error {
    let says_nothing = earlier.kind() == Io::ConnectionRefused;
    if says_nothing || refusal_in(&later) == Some(Refusal::OtherToken) { later } else { earlier }
}

fn attempt(
    config: &Config,
    rendezvous: &Rendezvous,
    token: &Token,
    hello: impl Fn(&ControlConnection) -> io::Result<Request>,
) -> Result<Result<ControlConnection, ConnectError>> {
    let timeout = ATTEMPT_TIMEOUT.min(config.startup_timeout).min(config.heartbeat_timeout);
    let connection = rendezvous.addresses().and_then(|addresses| {
        let mut found = Err(Io::ConnectionRefused.into());
        for address in addresses {
            found = found.or_else(|earlier| {
                let expected = rendezvous.expected_listener(address.port(), token);
                let made = ControlConnection::open(address, token.secret, expected, timeout);
                made.map_err(|cause| more_telling(earlier, cause))
            });
        }
        found
    });
    let is_shortage =
        |cause: &io::Error| matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
    let connection = match connection {
        Err(cause) if is_shortage(&cause) => {
            return Err(Error::system("reach the coordinator")(cause));
        }
        Err(cause) => return Ok(Err(ConnectError::Failed(cause))),
        Ok(connection) => connection,
    };
    let request = hello(&connection).map_err(Error::system("prepare to join the job"))?;
    match connection
        .send(&request)
        .and_then(|()| connection.receive(Some(config.heartbeat_timeout)))
    {
        Ok(Notice::Verdict(verdict)) => Err(verdict),
        Ok(Notice::Later(delay)) => Ok(Err(ConnectError::Later(delay))),
        Ok(_) => Ok(Ok(connection)),
        // It may yet seat this process, which would then meet itself if it tried again.
        Err(cause) if cause.kind() == Io::WouldBlock => {
            let message = format_args!(
                "the coordinator at {rendezvous} stopped answering: it is frozen or cut off"
            );
            Err(Error::loss(&[Process::Coordinator], message))
        }
        Err(cause) => Ok(Err(ConnectError::Failed(cause))),
    }
}
