//! Sorting what the coordinator sends.

use std::net::SocketAddr;
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};

use crate::engine::Progress;
use crate::error::{Error, ErrorKind};
use crate::log;
use crate::wire::control::{ClockReading, Notice};

/// Passes start-up notices to `startup`, the time to `readings` and the rest to the seat. The loss of
/// the coordinator becomes a verdict like any other; a verdict also goes to `verdict`, and closes
/// `startup`.
pub(super) fn postman(
    address: SocketAddr,
    progress: Arc<Progress>,
    startup: Sender<Notice>,
    readings: Sender<ClockReading>,
    verdict: Arc<OnceLock<Error>>,
) -> impl FnMut(Result<Notice, String>) {
    let mut startup = Some(startup);
    let (mut name, mut culprit) = (format!("the coordinator at {address}"), None);
    move |notice| {
        let notice = notice.unwrap_or_else(|how| {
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
            Notice::Warning(text) => return log::warning!("{text}"),
            Notice::Clock(reading) => return readings.send(*reading).unwrap_or(()),
            Notice::Verdict(error) => drop((verdict.set(error.clone()), startup.take())),
            Notice::Finish => drop((verdict.set(Error::shut_down()), startup.take())),
            _ => {}
        }
        progress.notify(notice);
    }
}
