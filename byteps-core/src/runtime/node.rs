//! What a process keeps for one view of a job, apart from its links and its engine.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::names::NameTable;
use crate::config::Config;
use crate::engine::NameEntry;
use crate::error::{Error, Result};
use crate::lock;
use crate::net::fabric::Fabric;
use crate::plan::{NAME_BYTES_MAX, NAMES_MAX, Name, Participants, WHOLE_JOB};
use crate::store::ShardStore;
use crate::sys::fork::ForkGuard;
use crate::tensor::copier::Copier;

/// A process's own state. It holds no rank, size or link: those belong to a `Communicator`.
pub(crate) struct Node {
    pub config: Config,
    /// The stored values that this process owns. A communicator's lanes only borrow them.
    pub shards: ShardStore,
    pub copier: Copier,
    pub fork_guard: ForkGuard,
    pub(super) root_namespace: Arc<Namespace>,
    /// How many names all namespaces have together.
    names_used: AtomicUsize,
    /// The entries that sends and receives borrow, since they have no names of their own.
    message_entries: [Mutex<VecDeque<Arc<NameEntry>>>; 2],
    /// How many groups this rank has made under each name.
    groups_made: Mutex<HashMap<Name, usize>>,
    attachments: Attachments,
}

/// State that code built on the runtime, such as the trainer, shares within a rank, and that outlasts
/// its views. There is at most one value of each type.
pub(super) type Attachments = Arc<Mutex<Vec<Box<dyn Any + Send>>>>;

/// Returns what opens a process's listeners and makes its links. It has no RDMA adapter yet.
pub(crate) fn fabric_of(config: &Config) -> Fabric {
    Fabric {
        interface: config.interface.clone(),
        advertised: config.advertised.clone(),
        ports: config.ports.clone(),
        silence_max: config.heartbeat_timeout,
        adapter: None,
    }
}

/// A set of tensor names, apart from those of any other namespace.
#[derive(Default)]
pub(super) struct Namespace {
    /// The names of the namespaces from the root down to this one.
    pub path: Vec<String>,
    /// The number of the view whose ranks use the names.
    view_number: u32,
    /// A hash of `path` and `view_number`, which keeps this namespace's messages apart.
    pub seed: u64,
    names: Mutex<NameTable>,
    children: Mutex<HashMap<String, Arc<Namespace>>>,
    /// How many child namespaces `Runtime::claim` has given to trainers and stores.
    pub claims: AtomicUsize,
}

impl Node {
    /// Makes a node, which opens no descriptor and starts no thread.
    pub fn new(config: Config) -> Self {
        let formulas = config.formulas.detached();
        Self::with_attachments(Config { formulas, ..config }, Attachments::default())
    }

    pub(super) fn with_attachments(config: Config, attachments: Attachments) -> Self {
        Self {
            shards: ShardStore::new(config.formulas.clone()),
            config,
            copier: Copier::new(),
            fork_guard: ForkGuard::here(),
            root_namespace: Arc::default(),
            names_used: AtomicUsize::new(0),
            message_entries: Default::default(),
            groups_made: Mutex::default(),
            attachments,
        }
    }

    /// Returns a clone of this `Node`'s one value of type `T`, which starts as `T::default()`. Code
    /// that is built on the runtime, such as the trainer, shares state this way.
    pub fn attachment<T: Clone + Default + Send + 'static>(&self) -> T {
        if self.fork_guard.is_elsewhere() {
            // In a forked child the lock may be held for ever, and the child takes no part in the
            // job.
            return T::default();
        }
        let mut attachments = lock(&self.attachments);
        if let Some(found) = attachments.iter().find_map(|one| one.downcast_ref::<T>()) {
            return found.clone();
        }
        let made = T::default();
        attachments.push(Box::new(made.clone()));
        made
    }

    /// Returns what this rank keeps about the tensor `name` in `namespace`. The entry is made at
    /// the name's first use.
    #[inline]
    pub(super) fn name_entry(&self, namespace: &Namespace, name: &str) -> Result<Arc<NameEntry>> {
        lock(&namespace.names).find(name, || {
            self.new_name_entry(&namespace.path, name, Participants::View(namespace.view_number))
        })
    }

    /// Lends an entry to one send, or to one receive. It is free again when its borrower drops it.
    pub(super) fn message_entry(&self, is_send: bool) -> Result<Arc<NameEntry>> {
        /// How many entries are tried before a new one is made. Busy entries go to the back, so a few
        /// that stay busy for long do not hide the free ones.
        const TRIES: usize = 4;
        let mut entries = lock(&self.message_entries[usize::from(is_send)]);
        // Before the list grows past a power of two, all of it is tried. So it stays under twice the
        // most entries that were ever busy.
        let len = entries.len();
        for _ in 0..if len.is_power_of_two() { len } else { TRIES.min(len) } {
            entries.rotate_left(1);
            if let Some(free) = entries.back().filter(|entry| Arc::strong_count(entry) == 1) {
                return Ok(free.clone());
            }
        }
        let name = if is_send { "send" } else { "recv" };
        let new = Arc::new(self.new_name_entry(&[], name, Participants::View(WHOLE_JOB))?);
        entries.push_back(new.clone());
        Ok(new)
    }

    /// Counts a new group, and returns how many this rank had made before under the same `name`.
    pub(super) fn count_group(&self, name: Name) -> usize {
        let mut groups_made = lock(&self.groups_made);
        let count = groups_made.entry(name).or_default();
        std::mem::replace(count, *count + 1)
    }

    pub(super) fn new_name_entry(
        &self,
        path: &[String],
        name: &str,
        participants: Participants,
    ) -> Result<NameEntry> {
        if path.iter().map(|namespace| namespace.len() + 1).sum::<usize>() > NAME_BYTES_MAX {
            return Err(Error::input(format_args!(
                "the namespaces of {name:?} have over {NAME_BYTES_MAX} bytes"
            )));
        }
        let count_one = |used| (used < NAMES_MAX).then_some(used + 1);
        let Ok(id) = self.names_used.fetch_update(Relaxed, Relaxed, count_one) else {
            return Err(Error::input(format_args!(
                "{name:?} would be one more than the limit of {NAMES_MAX} names; use the same names \
                 at every step"
            )));
        };
        Ok(NameEntry::new(
            id,
            Name { namespaces: path.to_vec(), name: name.to_owned(), participants },
        ))
    }
}

impl Namespace {
    /// Returns the child namespace called `name`, and makes it if it does not exist yet.
    pub fn child(&self, name: &str) -> Arc<Self> {
        let new = || self.detached_child(name, self.view_number);
        lock(&self.children).entry(name.to_owned()).or_insert_with(new).clone()
    }

    /// Makes a child namespace for the view with this number, which `child` does not find.
    pub fn detached_child(&self, name: &str, view_number: u32) -> Arc<Self> {
        let path = [&self.path[..], &[name.to_owned()]].concat();
        let parent = xxh3_64_with_seed(&view_number.to_le_bytes(), self.seed);
        let seed = xxh3_64_with_seed(name.as_bytes(), parent);
        Arc::new(Self { path, view_number, seed, ..Self::default() })
    }
}
