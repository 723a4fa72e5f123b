//! The handle to a job, its namespaces, and its end.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use super::member::Member;
use super::names::NameTable;
use super::roster_log;
use crate::compute::optim::Formulas;
use crate::config::{Config, invalid};
use crate::engine::{InlineDriver, NameEntry, Progress, Submission};
use crate::error::{Error, ErrorKind, Result};
use crate::lock;
use crate::log::{self, Text};
use crate::plan::View;
use crate::plan::{NAME_BYTES_MAX, NAMES_MAX, Name};
use crate::shm::arena::Arena;
use crate::store::ShardStore;
use crate::sys::fork::ForkGuard;
use crate::trace::statistics::Statistics;
use crate::wire::fault::Fault;

/// One rank's part in a job.
///
/// Operations match between ranks by name, and by how often the name has been used; never by the
/// order of calls. Clones are cheap and can be used from any thread. Dropping the last one is a
/// [`shutdown`](Self::shutdown).
///
/// When an operation returns an error other than [`ErrorKind::Input`] or
/// [`ErrorKind::Checkpoint`], the job is over, and what its tensor holds is unspecified.
#[derive(Clone)]
pub struct Runtime {
    job: Arc<Job>,
    namespace: Arc<Namespace>,
}

struct Job {
    view: View,
    shards: ShardStore,
    servers: usize,
    local_rank: usize,
    names_used: AtomicUsize,
    root: Arc<Namespace>,
    presence: Presence,
    fork_guard: ForkGuard,
    /// What is submitted just before the shutdown.
    at_shutdown: Mutex<Vec<Submission>>,
    /// The last batch's list, emptied. An allocator gives a long one back to the system, and the next
    /// batch would fault in every page again.
    spare_list: Mutex<Vec<Submission>>,
    /// What the layers above the runtime keep for each job, one value of each type.
    attachments: Mutex<Vec<Box<dyn Any + Send>>>,
}

enum Presence {
    /// A job of one, which has no threads and no sockets.
    Alone(Box<Mutex<InlineDriver>>),
    Joined(Box<Member>),
}

#[derive(Default)]
struct Namespace {
    path: Vec<String>,
    names: Mutex<NameTable>,
    children: Mutex<HashMap<String, Arc<Namespace>>>,
    claims: AtomicUsize,
}

impl Runtime {
    /// Joins the job that `config` describes, and returns when all its processes are connected.
    pub fn start(config: Config) -> Result<Self> {
        config.check()?;
        let is_alone =
            config.shape().ranks == 1 && config.servers == 0 && config.coordinator.is_none();
        let rank = match (config.rank, &config.launch.refusal) {
            (Some(rank), _) => rank,
            (None, Some(error)) => return Err(error.clone()),
            (None, None) if is_alone => 0,
            (None, None) => {
                let why = config.launch.doubt.clone().unwrap_or("BYTEPS_RANK is not set".into());
                return Err(invalid(format_args!("a job is configured, but {why}")));
            }
        };
        if is_alone {
            roster_log::alone();
            if let Some(doubt) = &config.launch.doubt {
                log::warning!(
                    "{doubt}, so this process trains alone; if that is meant, set BYTEPS_RANK=0 and \
                     BYTEPS_SIZE=1"
                );
            }
            if config.timeline.is_some() {
                log::warning!("a job of one exchanges nothing, so it writes no timeline");
            }
            return Ok(Self::alone());
        }
        let shards = ShardStore::new(config.formulas.detached());
        let member = Member::join(&config, shards.clone(), Some(rank))?;
        Ok(Self::new(member.view.clone(), shards, &config, Presence::Joined(member.into())))
    }

    /// A new job of one.
    pub(crate) fn alone() -> Self {
        let (view, shards) = (View::alone(), ShardStore::default());
        let driver = Mutex::new(InlineDriver::new(view.clone(), shards.clone()));
        Self::new(view, shards, &Config::new(), Presence::Alone(driver.into()))
    }

    fn new(view: View, shards: ShardStore, config: &Config, presence: Presence) -> Self {
        let local_rank = config.launch.local_rank.unwrap_or(view.roster.local_index(view.me));
        let servers = config.servers;
        let (names_used, root, at_shutdown, spare_list) = Default::default();
        Self::of(Arc::new(Job {
            view,
            shards,
            servers,
            local_rank,
            names_used,
            root,
            presence,
            fork_guard: ForkGuard::here(),
            at_shutdown,
            spare_list,
            attachments: Mutex::default(),
        }))
    }

    fn of(job: Arc<Job>) -> Self {
        Self { namespace: job.root.clone(), job }
    }

    /// This rank, from 0 to `size() - 1`.
    pub fn rank(&self) -> usize {
        self.job.view.me
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.job.view.roster.ranks
    }

    /// This rank's index on its machine, as another launcher gives it; or else among the ranks that it
    /// shares memory with.
    pub fn local_rank(&self) -> usize {
        self.job.local_rank
    }

    /// The number of ranks that it shares memory with, itself included.
    pub fn local_size(&self) -> usize {
        self.job.view.roster.neighbours(self.rank()).len()
    }

    /// The number of hosts that have ranks.
    pub fn hosts(&self) -> usize {
        self.job.view.roster.worker_hosts.len()
    }

    /// The number of dedicated servers.
    pub fn servers(&self) -> usize {
        self.job.servers
    }

    /// Where this rank's bytes and time have gone so far. A job of one exchanges nothing, and counts
    /// nothing.
    pub fn statistics(&self) -> Statistics {
        self.member()
            .and_then(|member| member.progress.meter())
            .map(Statistics::read)
            .unwrap_or_default()
    }

    pub(crate) fn member(&self) -> Option<&Member> {
        if let Presence::Joined(member) = &self.job.presence { Some(member) } else { None }
    }

    pub(crate) fn view(&self) -> &View {
        &self.job.view
    }

    /// The custom optimizers that this process can run as an owner.
    pub(crate) fn formulas(&self) -> &Formulas {
        &self.job.shards.formulas
    }

    /// A clone of the job's one value of type `T`, which is made at the first call.
    pub(crate) fn attachment<T: Clone + Default + Send + 'static>(&self) -> T {
        if self.job.fork_guard.is_elsewhere() {
            // The lock may be held for ever, and a forked child takes no part in the job.
            return T::default();
        }
        let mut attachments = lock(&self.job.attachments);
        if let Some(found) = attachments.iter().find_map(|one| one.downcast_ref::<T>()) {
            return found.clone();
        }
        let made = T::default();
        attachments.push(Box::new(made.clone()));
        made
    }

    pub(crate) fn arena(&self) -> Option<&Arc<Arena>> {
        self.member()?.arena.as_ref()
    }

    /// A handle to the same job whose names, and barrier, are apart from those of any other
    /// namespace. Namespaces nest.
    pub fn namespace(&self, name: &str) -> Self {
        if self.job.fork_guard.is_elsewhere() {
            // The lock may be held for ever, and every call on the result is refused anyway.
            return self.clone();
        }
        let mut children = lock(&self.namespace.children);
        let namespace = children.entry(name.to_owned()).or_insert_with(|| {
            let path = [&self.namespace.path[..], &[name.to_owned()]].concat();
            Arc::new(Namespace { path, ..Namespace::default() })
        });
        Self { job: self.job.clone(), namespace: namespace.clone() }
    }

    /// Ends this rank's part, for all clones. What it has submitted still finishes, and it serves
    /// the other ranks until they have shut down too; then this returns. If one of them needs
    /// more from this rank, that is a verdict.
    pub fn shutdown(&self) -> Result<()> {
        self.check_caller()?;
        match &self.job.presence {
            Presence::Joined(member) => self.job.leave(member),
            Presence::Alone(driver) => lock(driver).end(Ok(())),
        }
    }

    /// Ends the job for all ranks, with a verdict that names this rank and gives `reason`. Returns
    /// the job's verdict, which is an earlier one if there was one.
    pub fn abort(&self, reason: &str) -> Error {
        let what = format!("aborted the job: {}", Text(reason));
        let alone = Error::new(ErrorKind::Aborted, format_args!("rank 0 {what}")).blaming(Some(0));
        self.end_with(Fault::Failed { kind: ErrorKind::Aborted, what }, alone)
    }

    /// Ends the job with exactly this verdict, unless it already has one.
    pub(crate) fn fail(&self, kind: ErrorKind, message: &str) -> Error {
        self.end_with(Fault::Stated { kind, message: message.into() }, Error::new(kind, message))
    }

    /// A device's failure ends the job, since the other ranks will wait for this one in vain.
    pub(crate) fn escalate(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Device => self.end_with(Fault::device(error.clone()), error),
            _ => error,
        }
    }

    /// Ends a job of several ranks. Returns the verdict.
    pub(crate) fn report(&self, fault: Fault) -> Error {
        self.end_with(fault, Error::shut_down())
    }

    fn end_with(&self, fault: Fault, if_alone: Error) -> Error {
        if let Err(refusal) = self.check_caller() {
            return refusal;
        }
        match &self.job.presence {
            Presence::Joined(member) => member.report(fault),
            Presence::Alone(driver) => {
                lock(driver).end(Err(if_alone)).err().unwrap_or_else(Error::shut_down)
            }
        }
    }

    /// A namespace that no other trainer or store has, and what messages call its holder. Ranks match
    /// by `kind` and `name`, and then by the order of their claims.
    pub(crate) fn claim(&self, kind: &str, name: Option<&str>) -> (Self, String) {
        let family = self.namespace(&name.map_or(kind.into(), |name| format!("{kind}:{name}")));
        let id = family.namespace.claims.fetch_add(1, Relaxed);
        let name_entry =
            name.map_or(format!("{kind} {id}"), |name| format!("{kind} '{}'", Text(name)));
        (family.namespace(&id.to_string()), name_entry)
    }

    /// Leaves an operation that owns all it needs, to be submitted when this rank shuts down.
    pub(crate) fn submit_at_shutdown(&self, submission: Submission) {
        lock(&self.job.at_shutdown).push(submission);
    }

    /// Exchanges an empty list for the spare one. It does not wait for the lock, which in a forked child
    /// may be held for ever.
    pub(super) fn swap_spare_list(&self, empty: Vec<Submission>) -> Vec<Submission> {
        match self.job.spare_list.try_lock() {
            Ok(mut spare) => std::mem::replace(&mut spare, empty),
            Err(_) => empty,
        }
    }

    /// Fails in a forked child, a `tracing` subscriber and an optimizer's formula. Call it before taking
    /// any lock.
    #[inline]
    pub(crate) fn check_caller(&self) -> Result<()> {
        self.job.fork_guard.check_caller()
    }

    pub(crate) fn name_entry(&self, name: &str) -> Result<Arc<NameEntry>> {
        self.check_caller()?;
        lock(&self.namespace.names).find(name, || {
            let path = &self.namespace.path;
            if path.iter().map(|namespace| namespace.len() + 1).sum::<usize>() > NAME_BYTES_MAX {
                return Err(Error::input(format_args!("the namespaces of {name:?} have over {NAME_BYTES_MAX} bytes")));
            }
            let id = self.job.names_used.fetch_update(Relaxed, Relaxed, |used| (used < NAMES_MAX).then_some(used + 1));
            let too_many = |_| {
                Error::input(format_args!(
                    "{name:?} would be one more than the limit of {NAMES_MAX} names; use the same names at every step"
                ))
            };
            Ok(NameEntry {
                id: id.map_err(too_many)?,
                name: Name { namespaces: path.clone(), name: name.to_owned() },
                warmed_up: None.into(),
                spare_call_state: None.into(),
                position: Default::default(),
                compression_state: Default::default(),
            })
        })
    }

    /// For `byteps status`.
    pub(crate) fn note_steps(&self, steps: u64) {
        self.member()
            .and_then(|member| member.progress.meter())
            .inspect(|meter| meter.steps.set(steps.saturating_add(1)));
    }

    /// Submits all or nothing. Returns the seat to wait in, unless they have already finished.
    pub(crate) fn submit(
        &self,
        submissions: impl IntoIterator<Item = Submission>,
        will_wait: bool,
    ) -> Result<Option<&Arc<Progress>>> {
        self.check_caller()?;
        let submissions = submissions.into_iter();
        match &self.job.presence {
            Presence::Joined(member) => {
                member.progress.submit(submissions, will_wait).map(|()| Some(&member.progress))
            }
            Presence::Alone(driver) => {
                let mut driver = lock(driver);
                driver.check_running()?;
                submissions.for_each(|submission| driver.run(submission));
                Ok(None)
            }
        }
    }

    #[doc(hidden)]
    pub fn downgrade(&self) -> WeakRuntime {
        WeakRuntime(Arc::downgrade(&self.job))
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut runtime = f.debug_struct("Runtime");
        runtime.field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}

impl Job {
    fn leave(&self, member: &Member) -> Result<()> {
        let at_shutdown = std::mem::take(&mut *lock(&self.at_shutdown));
        if !at_shutdown.is_empty() {
            // If the job has ended, the shutdown says how.
            let _ = member.progress.submit(at_shutdown.into_iter(), false);
        }
        member.shut_down()
    }

    /// The shutdown that no one asked for. A verdict that no caller has seen goes to the log.
    fn end_unasked(&self, failure: Option<String>) {
        let Presence::Joined(member) = &self.presence else { return };
        if self.fork_guard.check_caller().is_err() {
            return;
        }
        let was_told = member.progress.has_told();
        if let Some(what) = failure.or_else(|| std::thread::panicking().then(|| "panicked".into()))
        {
            member.report(Fault::Failed { kind: ErrorKind::PeerLost, what });
        } else if let (Err(verdict), false) = (self.leave(member), was_told) {
            log::error!("rank {}: {verdict}", self.view.me);
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.end_unasked(None);
    }
}

/// For `byteps::init`, which must find its runtime again without keeping it alive.
#[doc(hidden)]
pub struct WeakRuntime(Weak<Job>);

impl WeakRuntime {
    /// The runtime, unless it was dropped or its job is over.
    pub fn running(&self) -> Option<Runtime> {
        let runtime = Runtime::of(self.0.upgrade()?);
        let is_running = match &runtime.job.presence {
            // A forked child cannot use its parent's job of one, but can start its own.
            Presence::Alone(_) if runtime.job.fork_guard.is_elsewhere() => false,
            Presence::Alone(alone) => {
                runtime.check_caller().is_err() || lock(alone).check_running().is_ok()
            }
            Presence::Joined(member) => member.progress.end.result().is_none(),
        };
        is_running.then_some(runtime)
    }

    /// Does what dropping the last handle would, or ends the job with this rank's `failure`.
    pub fn end(&self, failure: Option<String>) {
        self.0.upgrade().inspect(|job| job.end_unasked(failure));
    }
}
