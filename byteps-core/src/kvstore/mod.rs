//! MXNet's key-value store, built on the store client and the runtime's collectives.

mod agreement;
mod checkpoint;
mod compression;
mod device_buffers;
mod init;
mod key;
mod key_state;
mod local_sum;
mod operands;
mod optimizers;
mod options;
mod pull;
mod pull_calls;
mod push;
mod push_pull;
mod rounds;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

pub use self::key::StoreKey;
use self::key_state::KeyState;
pub use self::operands::{InPlace, Inputs, Outputs, RowSparse};
pub use self::options::{StoreOptions, StoreType};
pub use self::pull::Pull;
use crate::compute::optim::{Optimizer, Rates};
use crate::store_client::StalenessClocks;
use crate::{Compression, Error, Memory, Result, Runtime, lock};

/// Values that the job keeps under keys, spread over its owners: MXNet's `KVStore`.
///
/// A worker [pushes](Self::push) to a key, and [pulls](Self::pull) its value. Without an
/// [optimizer](Self::set_optimizer) the sum of the workers' pushes replaces the value; with one, it
/// is the gradient. A worker's calls on one key take effect in the order in which it makes them.
///
/// ```
/// use byteps_core::{KVStore, Runtime, Sgd, StoreType};
///
/// let weights = Runtime::threads(2, |bps| {
///     let kv = KVStore::new(&bps, StoreType::DistSync)?;
///     kv.init("w", &[1.0_f32, 1.0])?;
///     kv.set_optimizer(Sgd::new(0.5))?;
///     kv.push("w", &[1.0, kv.rank() as f32])?;
///     let mut w = [0.0_f32; 2];
///     kv.pull("w", &mut w).map(|()| w)
/// })?;
/// assert_eq!(weights, [Ok([0.0, 0.5]), Ok([0.0, 0.5])]);
/// # Ok::<(), byteps_core::Error>(())
/// ```
///
/// All workers must call `init`, `broadcast`, `set_optimizer`, `set_gradient_compression`,
/// `barrier`, `save` and `load` at the same points; these wait for the others. Clones are cheap,
/// and can be used from any thread.
///
/// Besides the errors that each call lists, any call that sends fails once the job has ended, with
/// the reason why it did. In a job with a [policy for losses](crate::OnLoss), the store and its calls
/// outlive a lost process.
#[derive(Clone)]
pub struct KVStore {
    shared: Arc<SharedStore>,
    priority: i32,
    /// The view of the round that this handle is for, if it is for one; see `KVStore::commit`.
    view: Option<Runtime>,
}

/// What all clones of a [`KVStore`] share.
struct SharedStore {
    /// A runtime in this store's own namespace. For a local store, it belongs to a separate job of
    /// one rank.
    bps: Runtime,
    /// The name of this store in errors and warnings.
    label: String,
    options: StoreOptions,
    /// This rank's count of pushes for each key and trainer, if the store has a bound on staleness.
    clocks: Option<StalenessClocks>,
    /// The keys and their settings. The lock is never held while waiting for other ranks, except in
    /// `save` and `load`.
    state: Mutex<StoreState>,
}

struct StoreState {
    keys: BTreeMap<StoreKey, KeyState>,
    /// A hash of the set of keys, by which workers compare their sets. It is the sum of the hashes
    /// of the keys' names, so it does not depend on their order.
    keys_hash: u64,
    /// The keys that some other worker may not have initialised yet, oldest first.
    unconfirmed: Vec<StoreKey>,
    /// The optimizer that keys get when they are initialised later. They get `rates` and
    /// `compression` too.
    optimizer: Option<Optimizer>,
    rates: Rates,
    compression: Compression,
}

impl KVStore {
    /// Creates a store, of a [`StoreType`] or with [`StoreOptions`]. It sends nothing.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if a store that is not `dist_async` is given a bound on
    /// staleness.
    pub fn new(bps: &Runtime, options: impl Into<StoreOptions>) -> Result<Self> {
        let options = options.into();
        let store_type = options.store_type;
        if options.staleness.is_some() && store_type != StoreType::DistAsync {
            return Err(Error::input(format_args!(
                "a {store_type} store has no staleness to bound"
            )));
        }
        let job = if store_type.is_distributed() {
            bps.clone()
        } else {
            Runtime::alone(bps.node().config.devices, bps.cores().clone())
        };
        let (bps, label) = job.claim("kvstore", options.name.as_deref());
        let clocks = options.staleness.map(|staleness| StalenessClocks::new(&bps, staleness));
        let state = StoreState {
            keys: BTreeMap::new(),
            keys_hash: 0,
            unconfirmed: Vec::new(),
            optimizer: None,
            rates: Rates { learning_rate: 0.0, gradient_scale: 1.0 },
            compression: Compression::none(),
        };
        Ok(Self {
            shared: Arc::new(SharedStore { bps, label, options, clocks, state: state.into() }),
            priority: 0,
            view: None,
        })
    }

    /// This worker's rank, from 0. On a local store it is 0. Under `shrink` it may change.
    pub fn rank(&self) -> usize {
        self.place_among_workers().0
    }

    /// The number of workers. On a local store it is 1.
    pub fn num_workers(&self) -> usize {
        self.place_among_workers().1
    }

    /// The type that the store was created with.
    pub fn store_type(&self) -> StoreType {
        self.options().store_type
    }

    /// A handle to the same store, whose pushes and pulls have this priority, as in
    /// `kv.priority(-3).push(3, &gradient)`. Higher goes first, and the default is 0.
    #[must_use]
    pub fn priority(&self, priority: i32) -> Self {
        Self { priority, ..self.clone() }
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        self.view.as_ref().unwrap_or(&self.shared.bps)
    }

    pub(crate) fn options(&self) -> &StoreOptions {
        &self.shared.options
    }

    pub(crate) fn clocks(&self) -> Option<&StalenessClocks> {
        self.shared.clocks.as_ref()
    }

    pub(crate) fn is_async(&self) -> bool {
        self.store_type() == StoreType::DistAsync
    }

    /// Whether the store may take GPU memory for its copies of GPU tensors, and sum them with NCCL.
    fn works_on_devices(&self) -> bool {
        self.store_type().works_on_devices() && !self.survives_losses()
    }

    fn state(&self) -> Result<MutexGuard<'_, StoreState>> {
        self.runtime().check_caller()?;
        Ok(lock(&self.shared.state))
    }

    /// Calls `work` with the state of a key. Fails unless every worker has initialised the key.
    fn with_key<R>(
        &self,
        key: &StoreKey,
        work: impl FnOnce(&mut KeyState) -> Result<R>,
    ) -> Result<R> {
        let label = &self.shared.label;
        let result = match self.state()?.keys.get_mut(key) {
            Some(key_state) if key_state.is_confirmed => work(key_state),
            Some(_) => Err(Error::input(format_args!(
                "key {key} of {label} cannot be used yet: the workers have so far initialised \
                 different keys"
            ))),
            None => Err(Error::input(format_args!("{label} has no key {key}; init it first"))),
        };
        result.map_err(|cause| self.runtime().escalate(cause))
    }

    /// Copies a value that has arrived in the first of the `outputs` to the others.
    fn copy_from_first_output(&self, outputs: &mut [Memory<'_>]) -> Result<()> {
        let Some((first, others)) = outputs.split_first_mut() else { return Ok(()) };
        let bps = self.runtime();
        let copied = others.iter_mut().try_for_each(|output| bps.copier().copy(first, output));
        copied.map_err(|cause| bps.escalate(cause))
    }
}

/// Runs the iterator to its end, since the other workers wait for every key, and returns the first
/// error.
fn first_error(results: impl Iterator<Item = Result<()>>) -> Result<()> {
    results.reduce(Result::and).unwrap_or(Ok(()))
}

impl fmt::Debug for KVStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KVStore").field("options", self.options()).finish_non_exhaustive()
    }
}
