//! A process's presence in a job, as a rank or a server: its threads, and how they end.

use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::bootstrap::data_listener::Doorway;
use super::bootstrap::{self, Joined};
use super::scheduler::Scheduler;
use super::sigterm::{RankInProcess, SigtermGuard};
use crate::config::Config;
use crate::engine::{Seat, Setting, is_in_callback};
use crate::error::{Error, Result};
use crate::lock;
use crate::net::control_link::{Control, ControlLink};
use crate::shm::arena::Arena;
use crate::sys::fork::Birthplace;
use crate::trace::timeline::Timeline;
use crate::wire::control::Request;
use crate::wire::fault::Fault;

/// The name of a thread that every member has. A child process tells by it that it descends from one.
pub(crate) const ENGINE_THREAD: &str = "byteps-engine";

pub(super) struct Member {
    pub setting: Setting,
    pub seat: Arc<Seat>,
    /// `None` without neighbours.
    pub arena: Option<Arc<Arena>>,
    pub doorway: Doorway,
    control: Control,
    _rank_in_process: Option<RankInProcess>,
    birthplace: Birthplace,
    watcher: Mutex<Option<JoinHandle<()>>>,
    threads: Mutex<Option<Threads>>,
}

/// The link, the linker, the coordinator and the timeline: joined in this order at the job's end.
type Threads = (ControlLink, Option<JoinHandle<()>>, Option<Scheduler>, Option<Timeline>);

/// Makes this thread a dedicated server of the job at `config`'s coordinator, until the job ends.
///
/// A server sums chunks and contributes none. It helps when it has a link of its own: on a host
/// without ranks, in a job of several hosts.
///
/// Once the job has formed, SIGTERM does not end the process, so that pre-empted ranks can still save.
/// Exit when this returns. The signal is left alone if the program handles it, or is a rank too.
pub fn serve(config: Config) -> Result<()> {
    config.check()?;
    let member = Member::join(&config, None)?;
    let _guard = SigtermGuard::new("server");
    member.wait_for_end()
}

impl Member {
    /// `rank` is `None` for a server.
    pub fn join(config: &Config, rank: Option<usize>) -> Result<Self> {
        let Joined { setting, linker, seat, arena, link, scheduler, timeline, doorway } =
            bootstrap::join(config, rank)?;
        let watched = seat.clone();
        let watcher = thread::Builder::new().name(ENGINE_THREAD.into());
        let watcher =
            watcher.spawn(move || watched.watch()).map_err(Error::system("start a thread"))?;
        let control = link.control.clone();
        Ok(Self {
            setting,
            seat,
            arena,
            doorway,
            control,
            _rank_in_process: rank.map(|_| RankInProcess::new()),
            birthplace: Birthplace::here(),
            watcher: Mutex::new(Some(watcher)),
            threads: Mutex::new(Some((link, linker, scheduler, timeline))),
        })
    }

    pub fn shut_down(&self) -> Result<()> {
        self.seat.close();
        self.wait_for_end()
    }

    /// Returns the verdict.
    pub fn report(&self, fault: Fault) -> Error {
        self.control.send(Request::Fault(fault));
        self.wait_for_end().err().unwrap_or_else(Error::shut_down)
    }

    fn wait_for_end(&self) -> Result<()> {
        let outcome = self.seat.wait_for_end();
        // The lock is kept, so that no caller goes on to exit while the coordinator still writes.
        let mut threads = lock(&self.threads);
        if let Some((link, linker, scheduler, timeline)) = threads.take() {
            drop(link);
            let _ = linker.map(JoinHandle::join);
            drop((scheduler, timeline));
        }
        drop(threads);
        // The watcher may still run callbacks, and a callback may be what has called this function.
        let watcher = lock(&self.watcher).take_if(|_| !is_in_callback());
        let _ = watcher.map(JoinHandle::join);
        outcome
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.birthplace.is_elsewhere() {
            // Closing would shut down the parent's sockets, and joining would never return.
            std::mem::forget(self.threads.get_mut().map(Option::take));
            std::mem::forget(self.watcher.get_mut().map(Option::take));
        }
    }
}
