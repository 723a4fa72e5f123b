//! Reaching the coordinator, and sorting what it sends.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, Result};
use crate::log::{self, Text};
use crate::pipeline::Seat;
use crate::protocol::control::{ClockReading, Notice};
use crate::runtime::config::{Config, invalid};
use crate::runtime::scheduler::{self, Scheduler};
use crate::transport::rendezvous;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE_MAX: Duration = Duration::from_millis(250);
const REMINDER_PERIOD: Duration = Duration::from_secs(10);

/// Connects, retrying until the start-up limit, since processes start in any order. If no one
/// listens and the address is its own, rank 0 becomes the coordinator.
pub(super) fn reach(
    config: &Config,
    rank: Option<usize>,
) -> Result<(TcpStream, Option<Scheduler>)> {
    let who = rank.map_or("a server".to_owned(), |rank| format!("rank {rank}"));
    let address = config.address_for(&who)?;
    if address.ends_with(":0") {
        return Err(invalid(
            "the port in BYTEPS_COORDINATOR is 0, which only a scheduler can take",
        ));
    }
    let (started, limit, shown) = (Instant::now(), config.startup_timeout, Text(address));
    let (mut scheduler, mut reminders) = (None, 1);
    loop {
        let cause = match connect(address, ATTEMPT_TIMEOUT.min(limit)) {
            Ok(stream) => return Ok((stream, scheduler)),
            Err(cause) => cause,
        };
        if rank == Some(0)
            && scheduler.is_none()
            && let Ok(listener) = scheduler::listen(address)
        {
            scheduler = Some(Scheduler::on(listener, config)?);
            continue;
        }
        let waited = started.elapsed();
        if waited >= limit {
            return Err(Error::new(
                ErrorKind::Startup,
                format_args!(
                    "{who} did not reach the coordinator at {shown} within {limit:?} \
                     (BYTEPS_STARTUP_TIMEOUT): {cause}; check that rank 0 or a scheduler runs there"
                ),
            ));
        }
        if waited >= REMINDER_PERIOD * reminders {
            reminders += 1;
            log::warning!("{who} is still waiting for the coordinator at {shown}: {cause}");
        }
        std::thread::sleep((waited / 4).clamp(Duration::from_millis(5), PAUSE_MAX));
    }
}

fn connect(address: &str, timeout: Duration) -> io::Result<TcpStream> {
    let mut result = Err(io::Error::other("the name has no address"));
    for address in address.to_socket_addrs()? {
        result = result.or_else(|_| rendezvous::connect_tcp(address, timeout));
    }
    result.map(Into::into)
}

/// Passes start-up notices to `startup`, the time to `readings` and the rest to the seat. The loss of
/// the coordinator becomes a verdict like any other; a verdict also goes to `verdict`, and closes
/// `startup`.
pub(super) fn postman(
    address: SocketAddr,
    seat: Arc<Seat>,
    startup: Sender<Notice>,
    readings: Sender<ClockReading>,
    verdict: Arc<OnceLock<Error>>,
) -> impl FnMut(Result<Notice, String>) {
    let mut startup = Some(startup);
    let (mut name, mut culprit) = (format!("the coordinator at {address}"), None);
    let mut has_answered = false;
    move |notice| {
        has_answered |= notice.is_ok();
        let notice = notice.unwrap_or_else(|how| {
            if !has_answered {
                let doubt = "another program may hold that port";
                let message = format_args!("{name} never answered: {how}; {doubt}");
                return Notice::Verdict(Error::new(ErrorKind::Startup, message));
            }
            let message = format_args!("{name} died or is cut off: {how}");
            Notice::Verdict(Error::new(ErrorKind::PeerLost, message).blaming(culprit))
        });
        if let Notice::Welcome(welcome) = &notice
            && let Some(first) = welcome.profiles.first().filter(|first| first.runs_coordinator)
        {
            (name, culprit) = (format!("rank 0 ({first}), which runs the coordinator,"), Some(0));
        }
        match &notice {
            Notice::Welcome(_) | Notice::Answers(_) | Notice::Links => {
                return drop(startup.as_ref().map(|startup| startup.send(notice)));
            }
            Notice::Heartbeat => return,
            Notice::Clock(reading) => return readings.send(*reading).unwrap_or(()),
            Notice::Verdict(error) => drop((verdict.set(error.clone()), startup.take())),
            Notice::Finish => drop((verdict.set(Error::shut_down()), startup.take())),
            _ => {}
        }
        seat.notify(notice);
    }
}
