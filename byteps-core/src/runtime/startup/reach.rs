//! Reaching the coordinator, which may start later than its members.

use std::io::{self, ErrorKind as Io};
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::protocol::control::{Delay, Notice, Request};
use crate::runtime::config::{Config, invalid};
use crate::runtime::scheduler::{Purpose, Scheduler};
use crate::runtime::venue::Venue;
use crate::transport::control_call::ControlCall;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE_MAX: Duration = Duration::from_millis(250);
const REMINDER_PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub(in crate::runtime) enum Caller {
    Rank(usize),
    Server,
    /// It waits in silence.
    Launcher,
}

pub(in crate::runtime) struct Reached {
    /// The coordinator has accepted the hello.
    pub call: ControlCall,
    /// If this process has become the coordinator.
    pub scheduler: Option<Scheduler>,
}

/// Why an attempt is to be made again.
enum Setback {
    Later(Delay),
    Failed(io::Error),
}

impl std::fmt::Display for Setback {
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
pub(in crate::runtime) fn reach(
    config: &Config,
    caller: Caller,
    hello: impl Fn(&ControlCall, bool) -> io::Result<Request>,
) -> Result<Reached> {
    let who =
        if let Caller::Rank(rank) = caller { format!("rank {rank}") } else { "a server".into() };
    let venue = config.venue(&who)?;
    if venue.ports.contains(&0) {
        return Err(invalid(
            "the port in BYTEPS_COORDINATOR is 0, which only a scheduler can take",
        ));
    }
    let refuse = |why: std::fmt::Arguments<'_>| {
        Err(Error::new(ErrorKind::Startup, format_args!("{who} {why}")))
    };
    let (started, limit) = (Instant::now(), config.startup_timeout);
    let (mut scheduler, mut reminders, mut doubted_since) = (None, 1, None);
    let mut was_turned_away = false;
    loop {
        let begun = Instant::now();
        let setback = match attempt(config, &venue, |call| hello(call, scheduler.is_some()))? {
            Ok(call) => return Ok(Reached { call, scheduler }),
            Err(setback) => setback,
        };
        // Its own coordinator may have had no descriptor to tell it with.
        scheduler.as_ref().and_then(Scheduler::verdict).map_or(Ok(()), Err)?;
        let kind = if let Setback::Failed(cause) = &setback { Some(cause.kind()) } else { None };
        let (mut is_taken, mut is_elsewhere) = (false, false);
        if caller == Caller::Rank(0) && venue.is_for_rank_0 && scheduler.is_none() && kind.is_some()
        {
            match venue.listen() {
                Ok(listener) => {
                    scheduler =
                        Some(Scheduler::on(listener, config, (venue.label, Purpose::Rank))?);
                    continue;
                }
                Err(cause) => {
                    is_taken = cause.kind() == Io::AddrInUse;
                    is_elsewhere = cause.kind() == Io::AddrNotAvailable;
                }
            }
        }
        // On derived ports, others are to be expected. A proxy hangs up until the coordinator is there.
        let is_given = venue.label == 0;
        let is_doubtful = is_taken || (is_given && kind == Some(Io::WouldBlock));
        doubted_since = is_doubtful.then(|| doubted_since.unwrap_or(begun));
        let patience = if is_taken {
            ATTEMPT_TIMEOUT.min(config.heartbeat_timeout)
        } else {
            config.heartbeat_timeout
        };
        if is_given && kind == Some(Io::PermissionDenied) {
            return refuse(format_args!(
                "was turned away: the coordinator at {venue} belongs to another job; check BYTEPS_COORDINATOR \
                 and BYTEPS_TOKEN"
            ));
        }
        if (is_given && kind == Some(Io::InvalidData))
            || doubted_since.is_some_and(|since| since.elapsed() >= patience)
        {
            return refuse(format_args!(
                "cannot use {venue} for the coordinator: {setback}; another program holds that port, or the \
                 coordinator is frozen"
            ));
        }
        let (waited, is_idle) =
            (started.elapsed(), matches!(setback, Setback::Later(Delay::Finished)));
        was_turned_away |= kind == Some(Io::PermissionDenied);
        let hint = match kind {
            Some(Io::PermissionDenied) => ", or this one with another BYTEPS_TOKEN",
            // That coordinator has since given up waiting.
            Some(_) if was_turned_away => "; earlier, one there had another BYTEPS_TOKEN or job",
            _ if is_elsewhere => {
                "; that is no address of this host, so rank 0 cannot be the coordinator"
            }
            _ => "",
        };
        let setback = format_args!("{setback}{hint}");
        if waited >= limit {
            let there = if venue.is_for_rank_0 { "rank 0 or a scheduler" } else { "the scheduler" };
            return refuse(format_args!(
                "did not reach the coordinator at {venue} within {limit:?} (BYTEPS_STARTUP_TIMEOUT): {setback}; \
                 check that {there} runs there, and any firewall"
            ));
        }
        // A launcher's servers wait for a next job that seldom comes.
        let is_idle = is_idle && caller == Caller::Server;
        if waited >= REMINDER_PERIOD * reminders && caller != Caller::Launcher && !is_idle {
            reminders = waited.div_duration_f64(REMINDER_PERIOD) as u32 + 1;
            log::warning!("{who} is still waiting for the coordinator at {venue}: {setback}");
        }
        std::thread::sleep((waited / 4).clamp(Duration::from_millis(5), PAUSE_MAX));
    }
}

fn attempt(
    config: &Config,
    venue: &Venue,
    hello: impl Fn(&ControlCall) -> io::Result<Request>,
) -> Result<Result<ControlCall, Setback>> {
    let timeout = ATTEMPT_TIMEOUT.min(config.startup_timeout).min(config.heartbeat_timeout);
    let call = venue.addresses().and_then(|addresses| {
        let mut found = Err(Io::ConnectionRefused.into());
        for address in addresses {
            let is_dull = |cause: &io::Error| cause.kind() == Io::ConnectionRefused;
            // Of several failures, the one that says most.
            found = found.or_else(|earlier| {
                let made = ControlCall::make(address, (config.secret(), venue.label), timeout);
                made.map_err(|cause| if is_dull(&earlier) { cause } else { earlier })
            });
        }
        found
    });
    let is_shortage =
        |cause: &io::Error| matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
    let call = match call {
        Err(cause) if is_shortage(&cause) => {
            return Err(Error::system("reach the coordinator")(cause));
        }
        Err(cause) => return Ok(Err(Setback::Failed(cause))),
        Ok(call) => call,
    };
    let request = hello(&call).map_err(Error::system("prepare to join the job"))?;
    match call.send(&request).and_then(|()| call.receive(Some(config.heartbeat_timeout))) {
        Ok(Notice::Verdict(verdict)) => Err(verdict),
        Ok(Notice::Later(delay)) => Ok(Err(Setback::Later(delay))),
        Ok(_) => Ok(Ok(call)),
        // It may yet seat this process, which would then meet itself if it tried again.
        Err(cause) if cause.kind() == Io::WouldBlock => {
            let message = format_args!(
                "the coordinator at {venue} stopped answering: it is frozen or cut off"
            );
            Err(Error::new(ErrorKind::PeerLost, message))
        }
        Err(cause) => Ok(Err(Setback::Failed(cause))),
    }
}
