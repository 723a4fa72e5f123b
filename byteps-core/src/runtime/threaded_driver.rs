//! The threads of a rank or a server that has joined a job, and how they end.

use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use super::bootstrap::{self, JobThreads, Joined, ViewHooks};
use super::node::Node;
use super::sigterm::RankInProcess;
use crate::compute::cores::Cores;
use crate::engine::{ENGINE_THREAD, Progress, is_in_callback};
use crate::error::{Error, Result};
use crate::lock;
use crate::net::fabric::ControlRoute;
use crate::net::rdma::Adapter;
use crate::plan::View;
use crate::shm::arena::Arena;
use crate::sys::fork::ForkGuard;
use crate::trace::timeline::Recorder;
use crate::wire::control::Request;
use crate::wire::control_sender::ControlSender;
use crate::wire::election::Contact;
use crate::wire::fault::Fault;

/// A member's running engine, with its progress thread and its connection to the coordinator.
pub(crate) struct ThreadedDriver {
    pub progress: Arc<Progress>,
    /// The shared memory from which `SharedBuffer`s are allocated. It is `None` unless the host has
    /// other ranks.
    pub arena: Option<Arc<Arena>>,
    pub cores: Cores,
    pub route: ControlRoute,
    /// The RDMA adapter. It closes with the engine, so that a view that has ended keeps no memory registered.
    pub adapter: Weak<Adapter>,
    /// Takes the events for this rank's timeline, if it writes one.
    pub recorder: Option<Recorder>,
    pub control: ControlSender,
    _rank_in_process: Option<RankInProcess>,
    fork_guard: ForkGuard,
    progress_thread: Mutex<Option<JoinHandle<()>>>,
    other_threads: Mutex<Option<JobThreads>>,
}

impl ThreadedDriver {
    /// Joins the job as this `rank`, or as a server if that is `None`, and starts the progress
    /// thread. It also returns the members' contacts, if the job has a policy for losses.
    pub(super) fn join(
        node: &Node,
        rank: Option<usize>,
        hooks: ViewHooks<'_>,
    ) -> Result<(View, Self, Vec<Contact>)> {
        let Joined { view, progress, arena, cores, route, adapter, contacts, threads } =
            bootstrap::join(node, rank, hooks)?;
        let watched = progress.clone();
        let progress_thread = thread::Builder::new()
            .name(ENGINE_THREAD.into())
            .spawn(move || watched.watch())
            .map_err(Error::system("start a thread"))?;
        let driver = Self {
            progress,
            arena,
            cores,
            route,
            adapter,
            recorder: threads.timeline.as_ref().map(|timeline| timeline.recorder.clone()),
            control: threads.link.control.clone(),
            _rank_in_process: rank.map(|_| RankInProcess::new()),
            fork_guard: ForkGuard::here(),
            progress_thread: Mutex::new(Some(progress_thread)),
            other_threads: Mutex::new(Some(threads)),
        };
        Ok((view, driver, contacts))
    }

    /// Refuses further operations, and waits for the end of the job.
    pub fn shut_down(&self) -> Result<()> {
        self.progress.close();
        self.wait_for_end()
    }

    /// Reports a fault to the coordinator, waits for the end of the job, and returns its verdict.
    pub fn report(&self, fault: Fault) -> Error {
        self.control.send(Request::Fault(fault));
        self.wait_for_end().err().unwrap_or_else(Error::shut_down)
    }

    /// Waits until the job and this member's threads have ended.
    pub fn wait_for_end(&self) -> Result<()> {
        let outcome = self.progress.wait_for_end();
        // The lock is held while the threads are joined, so that a second caller cannot return, and
        // exit the process, while the coordinator's thread is still sending.
        let mut other_threads = lock(&self.other_threads);
        if let Some(threads) = other_threads.take() {
            threads.join();
        }
        drop(other_threads);
        // The progress thread runs wakers and drops tensors, and such a callback may have called
        // this function. That thread must not join itself.
        let progress_thread = lock(&self.progress_thread).take_if(|_| !is_in_callback());
        if let Some(thread) = progress_thread {
            let _ = thread.join();
        }
        outcome
    }
}

#[cfg(test)]
impl ThreadedDriver {
    /// Makes a `ThreadedDriver` that has no threads, for an engine that the simulator steps.
    pub fn simulated(progress: Arc<Progress>, control: ControlSender) -> Self {
        Self {
            progress,
            arena: None,
            cores: Cores::default(),
            route: ControlRoute { own_address: ([127, 0, 0, 1], 0).into(), coordinator_ip: None },
            adapter: Weak::new(),
            recorder: None,
            control,
            _rank_in_process: None,
            fork_guard: ForkGuard::here(),
            progress_thread: Mutex::default(),
            other_threads: Mutex::default(),
        }
    }
}

impl Drop for ThreadedDriver {
    fn drop(&mut self) {
        if self.fork_guard.is_elsewhere() {
            // In a forked child, leak the thread handles. Dropping `other_threads` would shut down
            // the parent's sockets, and hang in joining threads that the child does not have.
            std::mem::forget(self.other_threads.get_mut().map(Option::take));
            std::mem::forget(self.progress_thread.get_mut().map(Option::take));
        }
    }
}
