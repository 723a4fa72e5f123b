//! A process's presence in a job, as a rank or a server: its threads, and how they end.

use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::bootstrap::data_listener::DataListener;
use super::bootstrap::{self, Joined};
use super::scheduler::Scheduler;
use super::sigterm::{RankInProcess, SigtermGuard};
use crate::config::Config;
use crate::engine::{ENGINE_THREAD, Progress, is_in_callback};
use crate::error::{Error, Result};
use crate::lock;
use crate::net::control_link::ControlLink;
use crate::plan::View;
use crate::shm::arena::Arena;
use crate::store::ShardStore;
use crate::sys::fork::ForkGuard;
use crate::trace::timeline::Timeline;
use crate::wire::control::Request;
use crate::wire::control_sender::ControlSender;
use crate::wire::fault::Fault;

pub(crate) struct Member {
    pub view: View,
    pub progress: Arc<Progress>,
    /// `None` without neighbours.
    pub arena: Option<Arc<Arena>>,
    pub data_listener: DataListener,
    control: ControlSender,
    _rank_in_process: Option<RankInProcess>,
    fork_guard: ForkGuard,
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
    let member = Member::join(&config, ShardStore::new(config.formulas.detached()), None)?;
    let _guard = SigtermGuard::new("server");
    member.wait_for_end()
}

impl Member {
    /// `rank` is `None` for a server.
    pub fn join(config: &Config, shards: ShardStore, rank: Option<usize>) -> Result<Self> {
        let Joined { view, linker, progress, arena, link, scheduler, timeline, data_listener } =
            bootstrap::join(config, shards, rank)?;
        let watched = progress.clone();
        let watcher = thread::Builder::new().name(ENGINE_THREAD.into());
        let watcher =
            watcher.spawn(move || watched.watch()).map_err(Error::system("start a thread"))?;
        let control = link.control.clone();
        Ok(Self {
            view,
            progress,
            arena,
            data_listener,
            control,
            _rank_in_process: rank.map(|_| RankInProcess::new()),
            fork_guard: ForkGuard::here(),
            watcher: Mutex::new(Some(watcher)),
            threads: Mutex::new(Some((link, linker, scheduler, timeline))),
        })
    }

    pub fn shut_down(&self) -> Result<()> {
        self.progress.close();
        self.wait_for_end()
    }

    /// Returns the verdict.
    pub fn report(&self, fault: Fault) -> Error {
        self.control.send(Request::Fault(fault));
        self.wait_for_end().err().unwrap_or_else(Error::shut_down)
    }

    fn wait_for_end(&self) -> Result<()> {
        let outcome = self.progress.wait_for_end();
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
        if self.fork_guard.is_elsewhere() {
            // Closing would shut down the parent's sockets, and joining would never return.
            std::mem::forget(self.threads.get_mut().map(Option::take));
            std::mem::forget(self.watcher.get_mut().map(Option::take));
        }
    }
}
