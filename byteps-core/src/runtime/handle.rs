//! The handle to a job, its namespaces, and its end.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use super::config::{Config, invalid};
use super::labels::Labels;
use super::member::Member;
use super::roster_log;
use crate::error::{Error, ErrorKind, Result};
use crate::lock;
use crate::log::{self, Text};
use crate::pipeline::{Label, Seat, Statistics, Submission};
use crate::plan::{Name, Roster};
use crate::protocol::fault::Fault;
use crate::transport::arena::Arena;

/// One rank's part in a job.
///
/// Operations match between ranks by name, and by how often the name has been used; never by the
/// order of calls. Clones are cheap and can be used from any thread. Dropping the last one is a
/// [`shutdown`](Self::shutdown).
///
/// When an operation returns an error other than [`ErrorKind::Input`], the job is over, and what
/// its tensor holds is unspecified.
#[derive(Clone)]
pub struct Runtime {
    job: Arc<Job>,
    namespace: Arc<Namespace>,
}

struct Job {
    rank: usize,
    roster: Arc<Roster>,
    servers: usize,
    names_used: AtomicUsize,
    root: Arc<Namespace>,
    presence: Presence,
}

enum Presence {
    /// A job of one, which has no threads and no sockets. It holds what calls return after its end.
    Alone(Mutex<Option<Error>>),
    Joined(Member),
}

#[derive(Default)]
struct Namespace {
    path: Vec<String>,
    labels: Mutex<Labels>,
    children: Mutex<HashMap<String, Arc<Namespace>>>,
    trainers: AtomicUsize,
}

impl Runtime {
    /// Joins the job that `config` describes, and returns when all its processes are connected.
    pub fn start(config: Config) -> Result<Self> {
        config.check()?;
        let is_alone =
            config.shape().ranks == 1 && config.servers == 0 && config.coordinator.is_none();
        let rank = match (config.rank, &config.foreign_launcher) {
            (Some(rank), _) => rank,
            (None, Some(error)) => return Err(error.clone()),
            (None, None) if is_alone => 0,
            (None, None) => return Err(invalid("a job is configured, but BYTEPS_RANK is not set")),
        };
        let (roster, presence) = if is_alone {
            roster_log::alone();
            if config.timeline.is_some() {
                log::warning!("a job of one exchanges nothing, so it writes no timeline");
            }
            (Arc::new(Roster::new(1, &[0])), Presence::Alone(Mutex::default()))
        } else {
            let member = Member::join(&config, Some(rank))?;
            (member.roster.clone(), Presence::Joined(member))
        };
        let (servers, names_used, root) = (config.servers, AtomicUsize::new(0), Arc::default());
        Ok(Self::of(Arc::new(Job { rank, roster, servers, names_used, root, presence })))
    }

    fn of(job: Arc<Job>) -> Self {
        Self { namespace: job.root.clone(), job }
    }

    /// This rank, from 0 to `size() - 1`.
    pub fn rank(&self) -> usize {
        self.job.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.job.roster.ranks
    }

    /// This rank's index among those that it shares memory with.
    pub fn local_rank(&self) -> usize {
        self.job.roster.local_index(self.rank())
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        self.job.roster.neighbours(self.rank()).len()
    }

    /// The number of hosts that have ranks.
    pub fn hosts(&self) -> usize {
        self.job.roster.worker_hosts.len()
    }

    /// The number of dedicated servers.
    pub fn servers(&self) -> usize {
        self.job.servers
    }

    /// Where this rank's bytes and time have gone so far. A job of one exchanges nothing, and counts
    /// nothing.
    pub fn statistics(&self) -> Statistics {
        self.member()
            .and_then(|member| member.seat.meter())
            .map(Statistics::read)
            .unwrap_or_default()
    }

    fn member(&self) -> Option<&Member> {
        if let Presence::Joined(member) = &self.job.presence { Some(member) } else { None }
    }

    pub(super) fn arena(&self) -> Option<&Arc<Arena>> {
        self.member()?.arena.as_ref()
    }

    /// A handle to the same job whose names, and barrier, are apart from those of any other
    /// namespace. Namespaces nest.
    pub fn namespace(&self, name: &str) -> Self {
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
        match &self.job.presence {
            Presence::Joined(member) => member.shut_down(),
            Presence::Alone(ended) => match lock(ended).get_or_insert_with(Error::shut_down) {
                error if error.kind() == ErrorKind::ShutDown => Ok(()),
                verdict => Err(verdict.clone()),
            },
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

    fn end_with(&self, fault: Fault, if_alone: Error) -> Error {
        match &self.job.presence {
            Presence::Joined(member) => member.report(fault),
            Presence::Alone(ended) => lock(ended).get_or_insert(if_alone).clone(),
        }
    }

    /// Counts the trainers of this namespace, from zero.
    pub(crate) fn next_trainer_id(&self) -> usize {
        self.namespace.trainers.fetch_add(1, Relaxed)
    }

    pub(super) fn label(&self, name: &str) -> Arc<Label> {
        lock(&self.namespace.labels).find(name, || Label {
            id: self.job.names_used.fetch_add(1, Relaxed),
            name: Name { namespaces: self.namespace.path.clone(), name: name.to_owned() },
            rehearsed: None.into(),
            spare_home: None.into(),
        })
    }

    /// Submits all or nothing. Returns the seat to wait in, unless they have already finished.
    pub(super) fn submit(
        &self,
        submissions: impl IntoIterator<Item = Submission>,
        will_wait: bool,
    ) -> Result<Option<&Arc<Seat>>> {
        match &self.job.presence {
            Presence::Joined(Member { seat, .. }) => {
                seat.submit(submissions.into_iter(), will_wait).map(|()| Some(seat))
            }
            Presence::Alone(ended) => {
                lock(ended).clone().map_or(Ok(()), Err)?;
                for submission @ Submission { share, .. } in submissions {
                    submission.finish(Ok(share));
                }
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
    /// The shutdown that no one asked for. A verdict that no caller has seen goes to the log.
    fn end_unasked(&self, failure: Option<String>) {
        let Presence::Joined(member) = &self.presence else { return };
        if member.is_forked() {
            return;
        }
        let was_told = member.seat.has_told();
        if let Some(what) = failure.or_else(|| std::thread::panicking().then(|| "panicked".into()))
        {
            member.report(Fault::Failed { kind: ErrorKind::PeerLost, what });
        } else if let (Err(verdict), false) = (member.shut_down(), was_told) {
            log::error!("rank {}: {verdict}", self.rank);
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
            Presence::Alone(ended) => lock(ended).is_none(),
            Presence::Joined(member) => member.seat.end.result().is_none(),
        };
        is_running.then_some(runtime)
    }

    /// Does what dropping the last handle would, or ends the job with this rank's `failure`.
    pub fn end(&self, failure: Option<String>) {
        self.0.upgrade().inspect(|job| job.end_unasked(failure));
    }
}
