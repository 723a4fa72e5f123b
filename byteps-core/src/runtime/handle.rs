//! `Runtime`, a rank's handle to its job: starting it, making namespaces, and shutting down or
//! aborting.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::group::GroupHandle;
use super::node::{Namespace, Node};
use super::view_parts::RuntimeInner;
use super::views::{self, Membership};
use super::{communicator::Communicator, roster_log};
use crate::compute::cores::Cores;
use crate::compute::optim::Formulas;
use crate::config::{Config, invalid};
use crate::engine::DeviceSettings;
use crate::engine::{NameEntry, Progress, Submission};
use crate::error::{Error, ErrorKind, Result};
use crate::lock;
use crate::log::{self, Text};
use crate::plan::View;
use crate::shm::arena::Arena;
use crate::tensor::copier::Copier;
use crate::trace::statistics::Statistics;
use crate::trace::timeline::StepEvent;
use crate::wire::election::ViewPlan;
use crate::wire::fault::Fault;

/// One rank's part in a job, or in a [group](Self::group) of its ranks.
///
/// Operations match between ranks by name, and by how often the name has been used; never by the
/// order of calls. Clones are cheap and can be used from any thread. Dropping the last one is a
/// [`shutdown`](Self::shutdown).
///
/// When an operation returns an error other than [`ErrorKind::Input`] or [`ErrorKind::Checkpoint`],
/// what its tensor holds is unspecified. The job is then over, as [`Error::job_has_ended`] says,
/// unless the kind is [`ErrorKind::ViewChanged`].
#[derive(Clone)]
pub struct Runtime {
    /// The process's part in all the job's views, if the job has a policy for losses.
    pub(super) membership: Option<Arc<Membership>>,
    pub(super) inner: Arc<RuntimeInner>,
    pub(super) namespace: Arc<Namespace>,
    /// The group that this handle is for, unless it is for the whole job.
    pub(super) group: Option<Arc<GroupHandle>>,
    /// The time limit of this handle's calls, if they have one other than the job's.
    pub(super) time_limit: Option<Duration>,
}

impl Runtime {
    /// Joins the job that `config` describes, and returns when all its processes are connected.
    ///
    /// # Errors
    /// [`Config`](ErrorKind::Config) if a setting is not valid, or the process has no rank in a job
    /// that needs one. [`Startup`](ErrorKind::Startup) if the coordinator cannot be reached or
    /// turns this process away, or the job does not form in time. [`System`](ErrorKind::System) if
    /// the operating system refuses a socket, a mapping or a thread.
    /// [`PeerLost`](ErrorKind::PeerLost), or any other verdict, if the job fails while it forms.
    pub fn start(config: Config) -> Result<Self> {
        config.check()?;
        let is_alone =
            config.shared().ranks == 1 && config.servers == 0 && config.coordinator.is_none();
        let rank = match (config.rank, &config.launch.rank_error) {
            (Some(rank), _) => rank,
            (None, Some(error)) => return Err(error.clone()),
            (None, None) if is_alone => 0,
            (None, None) => {
                let why =
                    config.launch.alone_warning.clone().unwrap_or("BYTEPS_RANK is not set".into());
                return Err(invalid(format_args!("a job is configured, but {why}")));
            }
        };
        if is_alone {
            roster_log::alone();
            if let Some(why) = &config.launch.alone_warning {
                log::warning!(
                    "{why}, so this process trains alone; if that is meant, set BYTEPS_RANK=0 and \
                     BYTEPS_SIZE=1"
                );
            }
            if config.timeline.is_some() {
                log::warning!("a job of one exchanges nothing, so it writes no timeline");
            }
            let all_cores = || std::thread::available_parallelism().map_or(1, usize::from);
            let cores = Cores::new(config.threads.unwrap_or_else(all_cores));
            return Ok(Self::alone(config.devices, cores));
        }
        let (inner, membership) = views::join(config, Some(rank))?;
        Ok(Self::at_root(inner, membership))
    }

    /// Starts a job whose only member is this rank. It has no coordinator, progress thread or
    /// sockets.
    pub(crate) fn alone(devices: DeviceSettings, cores: Cores) -> Self {
        let node = Node::new(Config { devices, ..Config::new() });
        Self::new(Communicator::alone(&node, cores), node)
    }

    /// The cores over which this rank spreads large computations.
    pub(crate) fn cores(&self) -> &Cores {
        &self.communicator().cores
    }

    /// This rank's share of the third-level cache, in bytes.
    pub(crate) fn cache_share_bytes(&self) -> usize {
        crate::sys::cache::third_level_bytes() / self.local_size()
    }

    fn new(communicator: Communicator, node: Node) -> Self {
        Self::at_root(Arc::new(RuntimeInner::new(communicator, node)), None)
    }

    /// Makes a handle in the outermost namespace.
    pub(super) fn at_root(inner: Arc<RuntimeInner>, membership: Option<Arc<Membership>>) -> Self {
        let namespace = inner.node.root_namespace.clone();
        Self { membership, inner, namespace, group: None, time_limit: None }
    }

    /// The members of this handle's view, if the job has a policy for losses.
    pub(crate) fn plan(&self) -> Option<&Arc<ViewPlan>> {
        self.inner.plan.as_ref()
    }

    /// This rank's number, from 0 to `size() - 1`.
    pub fn rank(&self) -> usize {
        self.view().me
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.view().roster.ranks
    }

    /// This rank's index on its machine, if a launcher such as torchrun gives one. Otherwise it is
    /// the index among the ranks that share memory with this one. A group does not change it.
    pub fn local_rank(&self) -> usize {
        let given = self.node().config.launch.local_rank;
        given.unwrap_or_else(|| self.communicator().view.local_index())
    }

    /// The number of ranks that share memory with this one, itself included.
    pub fn local_size(&self) -> usize {
        self.view().roster.neighbours(self.rank()).len()
    }

    /// Whether a shared buffer spares copies: if the host has other ranks, or RDMA can send from it.
    #[doc(hidden)]
    pub fn gains_from_shared_buffers(&self) -> bool {
        self.local_size() > 1 || (self.hosts() > 1 && self.node().config.rdma.is_on)
    }

    /// The number of hosts that have ranks.
    pub fn hosts(&self) -> usize {
        self.view().roster.worker_hosts.len()
    }

    /// How many threads share this rank's large computations. By default that is the number of cores
    /// that it has to itself, or 1 if it has none.
    pub fn compute_threads(&self) -> usize {
        self.cores().count()
    }

    /// The number of dedicated servers.
    pub fn servers(&self) -> usize {
        self.view().lanes.len() - self.size()
    }

    /// Returns how many bytes this rank has moved so far, and how long it has waited. A lone rank
    /// without a coordinator exchanges nothing, and counts nothing.
    pub fn statistics(&self) -> Statistics {
        self.communicator().meter().map(Statistics::read).unwrap_or_default()
    }

    pub(crate) fn node(&self) -> &Node {
        &self.inner.node
    }

    pub(crate) fn communicator(&self) -> &Communicator {
        &self.inner.communicator
    }

    pub(crate) fn view(&self) -> &Arc<View> {
        self.group.as_ref().map_or(&self.communicator().view, |group| &group.view)
    }

    /// Whether `other` is a handle to the same job, or to the same group of it.
    pub(crate) fn has_same_ranks(&self, other: &Self) -> bool {
        let is_whole_job = self.group.is_none() && other.group.is_none();
        let memberships = self.membership.as_ref().zip(other.membership.as_ref());
        Arc::ptr_eq(self.view(), other.view())
            || (is_whole_job && memberships.is_some_and(|(own, other)| Arc::ptr_eq(own, other)))
    }

    /// The custom optimizer formulas that this process can apply to the stored values that it owns.
    pub(crate) fn formulas(&self) -> &Formulas {
        &self.node().shards.formulas
    }

    /// What makes this rank's blocking copies to and from devices.
    pub(crate) fn copier(&self) -> &Copier {
        &self.node().copier
    }

    /// Returns a clone of this rank's one value of type `T`, which starts as `T::default()`. Code
    /// that is built on the runtime, such as the trainer, shares state this way.
    pub(crate) fn attachment<T: Clone + Default + Send + 'static>(&self) -> T {
        self.node().attachment()
    }

    /// The shared memory from which `SharedBuffer`s are allocated. It is `None` unless the host has
    /// other ranks.
    pub(crate) fn arena(&self) -> Option<&Arc<Arena>> {
        self.communicator().threaded_driver()?.arena.as_ref()
    }

    /// Returns a handle to the same job whose tensor names, and whose barrier, are apart from those
    /// of any other namespace. Namespaces nest.
    pub fn namespace(&self, name: &str) -> Self {
        if self.node().fork_guard.is_elsewhere() {
            // In a forked child the lock on the namespaces may be held for ever. Any handle will
            // do, since the child's operations are refused anyway.
            return self.clone();
        }
        Self { namespace: self.namespace.child(name), ..self.clone() }
    }

    /// Returns a handle on which `run_call`, `start_call` and `group` have this time limit, in place
    /// of [`Config::operation_timeout`]. A call that exceeds it ends the job.
    #[doc(hidden)]
    #[must_use]
    pub fn with_time_limit(&self, limit: Duration) -> Self {
        Self { time_limit: Some(limit), ..self.clone() }
    }

    /// Ends this rank's part in the job, for all clones of this handle. The operations that it has
    /// submitted still finish, and it goes on summing chunks for the other ranks. The call returns
    /// when they have all shut down too.
    ///
    /// # Errors
    /// The job's verdict, if it has one. That is [`PeerLost`](ErrorKind::PeerLost) if one rank has
    /// submitted an operation, and another rank shut down without submitting it.
    /// [`Input`](ErrorKind::Input) in a forked child, a `tracing` subscriber or an optimizer's
    /// formula.
    pub fn shutdown(&self) -> Result<()> {
        self.check_caller()?;
        match &self.membership {
            Some(membership) => membership.end_with(|view| view.communicator.shut_down()),
            None => self.communicator().shut_down(),
        }
    }

    /// Ends the job for all ranks, with a verdict that names this rank and gives `reason`. Returns
    /// the job's verdict, which is the earlier verdict if the job had already failed.
    pub fn abort(&self, reason: &str) -> Error {
        let what = format!("aborted the job: {}", Text(reason));
        let alone = Error::new(ErrorKind::Aborted, format_args!("rank 0 {what}")).blaming(Some(0));
        self.end_with(Fault::Failed { kind: ErrorKind::Aborted, what }, alone)
    }

    /// Ends the job with a verdict of exactly this `kind` and `message`, unless the job already has
    /// one. Returns the job's verdict.
    pub(crate) fn fail(&self, kind: ErrorKind, message: &str) -> Error {
        self.end_with(Fault::Stated { kind, message: message.into() }, Error::new(kind, message))
    }

    /// Ends the job if `error` is a device's failure, since the other ranks would wait for this one
    /// in vain. Returns the verdict, or any other error unchanged.
    pub(crate) fn escalate(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Device => self.end_with(Fault::device(error.clone()), error),
            _ => error,
        }
    }

    /// Ends a job of several ranks with `fault`, and returns the verdict.
    pub(crate) fn report(&self, fault: Fault) -> Error {
        self.end_with(fault, Error::shut_down())
    }

    /// Ends the job with `fault`, and returns the verdict. A lone rank without a coordinator ends
    /// with the error `if_alone` instead.
    fn end_with(&self, fault: Fault, if_alone: Error) -> Error {
        if let Err(refusal) = self.check_caller() {
            return refusal;
        }
        let Some(membership) = &self.membership else {
            return self.communicator().fail(fault, if_alone);
        };
        let fail =
            |view: &RuntimeInner| Err(view.communicator.fail(fault.clone(), if_alone.clone()));
        membership.end_with(fail).err().unwrap_or_else(Error::shut_down)
    }

    /// Returns a new namespace for one trainer or store, and the label by which messages refer to
    /// that trainer or store. Different ranks' calls get the same namespace if they have the same
    /// `kind` and `name`, and come at the same place in the order of such calls.
    pub(crate) fn claim(&self, kind: &str, name: Option<&str>) -> (Self, String) {
        let parent = self.namespace(&name.map_or(kind.into(), |name| format!("{kind}:{name}")));
        let id = if self.membership.is_some() && self.group.is_none() {
            // A store outlives its view, so a later view must not give its namespace out again.
            let counts: Arc<Mutex<HashMap<Vec<String>, usize>>> = self.attachment();
            let mut counts = lock(&counts);
            let count = counts.entry(parent.namespace.path.clone()).or_default();
            std::mem::replace(count, *count + 1)
        } else {
            parent.namespace.claims.fetch_add(1, Relaxed)
        };
        let label = name.map_or(format!("{kind} {id}"), |name| format!("{kind} '{}'", Text(name)));
        (parent.namespace(&id.to_string()), label)
    }

    /// Queues an operation that is submitted when this rank shuts down. It must own all the memory
    /// that it uses.
    pub(crate) fn submit_at_shutdown(&self, submission: Submission) {
        self.communicator().submit_at_shutdown(submission);
    }

    /// Swaps `empty` with the list of submissions that is kept for reuse by the next `Batch`. It
    /// does not wait for the lock, which in a forked child may be held for ever.
    pub(super) fn swap_spare_list(&self, empty: Vec<Submission>) -> Vec<Submission> {
        match self.inner.spare_list.try_lock() {
            Ok(mut spare) => std::mem::replace(&mut spare, empty),
            Err(_) => empty,
        }
    }

    /// Fails if called in a forked child, from a `tracing` subscriber or from a custom optimizer's
    /// formula. Call it before taking any lock.
    #[inline]
    pub(crate) fn check_caller(&self) -> Result<()> {
        self.node().fork_guard.check_caller()
    }

    /// Returns what this rank keeps about the tensor `name` in this namespace. The entry is made at
    /// the name's first use.
    #[inline]
    pub(crate) fn name_entry(&self, name: &str) -> Result<Arc<NameEntry>> {
        self.check_caller()?;
        self.node().name_entry(&self.namespace, name)
    }

    /// Records a trainer's count of steps, for `byteps status`.
    pub(crate) fn note_steps(&self, steps: u64) {
        if let Some(meter) = self.communicator().meter() {
            meter.note_steps(steps);
        }
    }

    /// Records an `event` of a trainer's `step`, which counts from 1, if a timeline is being written.
    pub(crate) fn trace_step(&self, step: u64, event: StepEvent) {
        let driver = self.communicator().threaded_driver();
        if let Some(recorder) = driver.and_then(|driver| driver.recorder.as_ref()) {
            recorder.record_step(step, event);
        }
    }

    /// Submits all the operations or none. Returns the `Progress` on which to wait for them, or
    /// `None` if they have already finished.
    pub(crate) fn submit(
        &self,
        submissions: impl IntoIterator<Item = Submission>,
        will_wait: bool,
    ) -> Result<Option<&Arc<Progress>>> {
        self.check_caller()?;
        self.communicator().submit(submissions.into_iter(), will_wait)
    }

    /// Returns a handle that does not keep the runtime alive.
    #[doc(hidden)]
    pub fn downgrade(&self) -> WeakRuntime {
        WeakRuntime {
            inner: Arc::downgrade(&self.inner),
            membership: self.membership.as_ref().map(Arc::downgrade),
        }
    }
}

#[cfg(test)]
impl Runtime {
    /// Makes the runtime of a rank that has joined a simulated job.
    pub(crate) fn simulated(config: Config, view: View, driver: super::ThreadedDriver) -> Self {
        Self::new(Communicator::new(view, driver), Node::new(config))
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut runtime = f.debug_struct("Runtime");
        runtime.field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}

/// A handle that does not keep its runtime alive, by which `byteps::init` finds that runtime again.
#[doc(hidden)]
pub struct WeakRuntime {
    inner: Weak<RuntimeInner>,
    membership: Option<Weak<Membership>>,
}

impl WeakRuntime {
    /// Returns the runtime, unless it was dropped or its job is over.
    pub fn running(&self) -> Option<Runtime> {
        if let Some(membership) = &self.membership {
            let membership = membership.upgrade()?;
            return Some(Runtime::at_root(membership.latest_view()?, Some(membership)));
        }
        let runtime = Runtime::at_root(self.inner.upgrade()?, None);
        let is_alone = runtime.communicator().threaded_driver().is_none();
        let is_running = if is_alone && runtime.check_caller().is_err() {
            // This is a lone rank, called from a forked child or from inside the engine, so the
            // engine's lock must not be taken. Inside the engine the job is running. For a forked
            // child it counts as over, so that the child can start a job of its own.
            !runtime.node().fork_guard.is_elsewhere()
        } else {
            runtime.communicator().is_running()
        };
        is_running.then_some(runtime)
    }

    /// Shuts the rank down, as dropping its last `Runtime` would. If `failure` says what went
    /// wrong, it ends the job with `PeerLost` instead.
    pub fn end(&self, failure: Option<String>) {
        match &self.membership {
            Some(membership) => {
                membership.upgrade().map(|membership| membership.end_implicitly(failure))
            }
            None => self.inner.upgrade().map(|inner| inner.end_implicitly(failure)),
        };
    }
}
