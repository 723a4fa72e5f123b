//! Reaching the coordinator, which may start later than its members.

use std::io::{self, ErrorKind as Io};
use std::time::{Duration, Instant};

use crate::config::rendezvous::Rendezvous;
use crate::config::token::Token;
use crate::config::{Config, invalid};
use crate::error::{Error, ErrorKind, Process, Result};
use crate::log;
use crate::log::REMINDER_PERIOD;
use crate::net::authenticate::refusal_in;
use crate::net::control::connection::ControlConnection;
use crate::runtime::scheduler::{Scheduler, StartedBy};
use crate::wire::control::{Notice, Request, RetryReason};
use crate::wire::handshake::{HandshakeError, Secret};

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_DELAY_MAX: Duration = Duration::from_millis(250);

/// How long a process goes on looking for its own coordinator, once it has met a coordinator with
/// another token whose job has the same name and still lacks members. That coordinator may be
/// another user's. This applies only if the ports were derived from the job's name, and not given.
const OTHER_TOKEN_TIMEOUT: Duration = Duration::from_secs(3);

/// The kind of process that connects to the coordinator.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ClientRole {
    Rank(usize),
    Server,
    /// A launcher that only observes the job. It logs no warnings while it waits for the
    /// coordinator.
    Launcher,
}

/// What a process has once the coordinator has admitted it to the job.
pub(crate) struct Admitted {
    /// The connection to the coordinator, on which this process has been admitted.
    pub connection: ControlConnection,
    /// The coordinator, if this process has started it.
    pub scheduler: Option<Scheduler>,
    /// The job's secret, which this process and the coordinator have proven to each other that they
    /// know.
    pub secret: Secret,
}

/// Why one attempt to join has failed. Another attempt may succeed.
enum ConnectError {
    Later(RetryReason),
    Failed(io::Error),
}

impl std::fmt::Display for ConnectError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Later(RetryReason::SizeUnknown) => f.write_str("no rank has joined it yet"),
            Self::Later(RetryReason::Finished) => f.write_str(
                "its job has finished, and no other has begun; a rank leaves its job when it shuts down \
                 or drops its last Runtime, so keep the handle that init returns",
            ),
            Self::Failed(cause) => cause.fmt(f),
        }
    }
}

/// Connects to the coordinator and sends the request that `hello` makes, trying again until the
/// start-up timeout. If no one listens and the address is on its host, rank 0 starts the
/// coordinator itself. The second argument of `hello` says whether this process has started the
/// coordinator.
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
    let started = Instant::now();
    let limit = config.startup_timeout;
    let mut scheduler = None;
    let mut reminders = 1;
    let mut occupied_since = None;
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
        // If this process runs the coordinator, read any verdict from it directly. The coordinator
        // may have run out of file descriptors, and so been unable to send the verdict.
        if let Some(verdict) = scheduler.as_ref().and_then(Scheduler::verdict) {
            return Err(verdict);
        }
        let cause = if let ConnectError::Failed(cause) = &failure { Some(cause) } else { None };
        let kind = cause.map(io::Error::kind);
        let may_coordinate = role == ClientRole::Rank(0) && rendezvous.is_for_rank_0;
        let mut listen_error = None;
        if may_coordinate && scheduler.is_none() && cause.is_some() {
            match rendezvous.listen() {
                Ok(listener) => {
                    let job = rendezvous.job;
                    let own = Scheduler::with_listener(
                        listener,
                        config,
                        token.secret,
                        job,
                        StartedBy::Rank,
                    );
                    scheduler = Some(own?);
                    continue;
                }
                Err(cause) => listen_error = Some(cause.kind()),
            }
        }
        let is_taken = listen_error == Some(Io::AddrInUse);
        // Another program probably holds the port if rank 0 keeps failing to listen there, or if
        // whatever listens there stays silent. Silence counts only on a port that the user gave,
        // since other listeners are normal on ports that were derived from the job's name. A closed
        // connection does not count, since a proxy hangs up until the coordinator is there.
        let is_given = rendezvous.is_given;
        let seems_occupied = is_taken || (is_given && kind == Some(Io::WouldBlock));
        occupied_since = seems_occupied.then(|| occupied_since.unwrap_or(begun));
        let occupied_timeout = if is_taken {
            ATTEMPT_TIMEOUT.min(config.heartbeat_timeout)
        } else {
            config.heartbeat_timeout
        };
        let refusal = cause.and_then(refusal_in);
        // A coordinator with another token may be this job's, with the token set wrongly, or
        // another job's. If it stops refusing the token, its job has filled up or ended without
        // this process, so it was another job's and `OTHER_TOKEN_TIMEOUT` starts again.
        let has_other_token = refusal == Some(HandshakeError::OtherToken);
        other_token_since = has_other_token.then(|| other_token_since.unwrap_or(begun));
        if is_given && let Some(HandshakeError::Forwarded { port }) = refusal {
            return refuse(format_args!(
                "cannot use {rendezvous} for the coordinator: something there passes the call on to port \
                 {port}; if that is a tunnel or a proxy of yours, set BYTEPS_COORDINATOR and BYTEPS_TOKEN"
            ));
        }
        if (is_given && kind == Some(Io::PermissionDenied))
            || other_token_since.is_some_and(|since| since.elapsed() >= OTHER_TOKEN_TIMEOUT)
        {
            let address = if is_given { "BYTEPS_COORDINATOR" } else { "MASTER_PORT" };
            return refuse(format_args!(
                "was turned away: the coordinator at {rendezvous} has another token; {}. If it belongs to \
                 another job, give this one another {address}",
                token.advice()
            ));
        }
        if (is_given && kind == Some(Io::InvalidData))
            || occupied_since.is_some_and(|since| since.elapsed() >= occupied_timeout)
        {
            return refuse(format_args!(
                "cannot use {rendezvous} for the coordinator: {failure}; another program holds that port, or the \
                 coordinator is frozen"
            ));
        }
        let waited = started.elapsed();
        let has_finished = matches!(failure, ConnectError::Later(RetryReason::Finished));
        let hint = match kind {
            Some(Io::PermissionDenied) => ", or this one with another BYTEPS_TOKEN",
            _ if listen_error == Some(Io::AddrNotAvailable) => {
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
        // When a job has finished, the servers that a launcher started wait for a next job. That
        // seldom comes, so their wait is not worth a repeated warning.
        let is_idle = has_finished && role == ClientRole::Server;
        if waited >= REMINDER_PERIOD * reminders && role != ClientRole::Launcher && !is_idle {
            reminders = waited.div_duration_f64(REMINDER_PERIOD) as u32 + 1;
            log::warning!("{who} is still waiting for the coordinator at {rendezvous}: {failure}");
        }
        std::thread::sleep((waited / 4).clamp(Duration::from_millis(5), RETRY_DELAY_MAX));
    }
}

/// Picks, from the failures at two of the coordinator's possible addresses, the one that tells the
/// user more.
fn more_informative(earlier: io::Error, later: io::Error) -> io::Error {
    let says_nothing = earlier.kind() == Io::ConnectionRefused;
    if says_nothing || refusal_in(&later) == Some(HandshakeError::OtherToken) {
        later
    } else {
        earlier
    }
}

/// Tries each of the coordinator's possible addresses once, and sends the request that `hello`
/// makes to the first that answers. The outer error is final, and the inner one allows another
/// attempt.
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
                made.map_err(|cause| more_informative(earlier, cause))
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
    let sent = connection.send(&request);
    match sent.and_then(|()| connection.receive(Some(config.heartbeat_timeout))) {
        Ok(Notice::Verdict(verdict)) => Err(verdict),
        Ok(Notice::Later(reason)) => Ok(Err(ConnectError::Later(reason))),
        Ok(_) => Ok(Ok(connection)),
        // The answer has timed out, but the coordinator may yet admit this process. So do not try
        // again, which would claim the same rank twice.
        Err(cause) if cause.kind() == Io::WouldBlock => {
            let message = format_args!(
                "the coordinator at {rendezvous} stopped answering: it is frozen or cut off"
            );
            Err(Error::loss(&[Process::Coordinator], message))
        }
        Err(cause) => Ok(Err(ConnectError::Failed(cause))),
    }
}
