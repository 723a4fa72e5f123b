//! The stored values that this process keeps as an owner.
//!
//! Each lane borrows its own part of them, a `Shard`, for as long as it runs, so it takes no lock
//! to read or update a value.

mod chunk;
mod clocks;
mod held;
mod inbox;
pub(crate) mod packet;
mod shard;
mod update_config;
mod value;

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, Weak};

pub(crate) use self::clocks::Clocks;
pub(crate) use self::held::HeldChunks;
pub(crate) use self::inbox::RowInbox;
pub(crate) use self::shard::{Access, Shard};
pub(crate) use self::update_config::{
    PushCount, StoredPiece, UPDATE_CONFIG_BYTES_MAX, UpdateConfig, UpdateKind,
};
use crate::compute::optim::Formulas;
use crate::lock;
use crate::sys::fork::ForkGuard;

/// All the stored values that this process owns, as one `Shard` per lane, and the custom optimizers
/// that may update them. Clones share the same values.
#[derive(Clone, Default)]
pub(crate) struct ShardStore {
    pub formulas: Formulas,
    pub inbox: RowInbox,
    /// Each lane's part of the stored values, by lane index. A part is missing here while its lane
    /// has borrowed it.
    idle: Arc<Mutex<HashMap<usize, Shard>>>,
    /// The values that outlive this view, by the numbers of their names. No lane borrows these.
    surviving: Arc<Mutex<HashMap<u32, Weak<Mutex<HeldChunks>>>>>,
}

impl ShardStore {
    pub fn new(formulas: Formulas) -> Self {
        Self { formulas, ..Self::default() }
    }

    /// Has the lanes serve the requests for a copy of the value `declared` from these `chunks`, for as
    /// long as the caller keeps them.
    pub fn serve(&self, declared: u32, chunks: &Arc<Mutex<HeldChunks>>) {
        lock(&self.surviving).insert(declared, Arc::downgrade(chunks));
    }

    /// Gives a lane exclusive access to its part of the stored values. Any earlier `ShardLoan` for
    /// that lane must have been dropped.
    pub fn lend(&self, lane: usize) -> ShardLoan {
        let shard = lock(&self.idle).remove(&lane).unwrap_or_default();
        ShardLoan { shard, lane, store: self.clone(), fork_guard: ForkGuard::here() }
    }
}

/// One lane's exclusive access to its part of this process's stored values. Dropping it returns
/// that part to the `ShardStore`.
pub(crate) struct ShardLoan {
    shard: Shard,
    lane: usize,
    store: ShardStore,
    fork_guard: ForkGuard,
}

impl ShardLoan {
    pub fn formulas(&self) -> &Formulas {
        &self.store.formulas
    }

    pub fn inbox(&self) -> &RowInbox {
        &self.store.inbox
    }

    /// The chunks that `ShardStore::serve` was given for the value `declared`.
    pub fn surviving(&self, declared: u32) -> Option<Arc<Mutex<HeldChunks>>> {
        lock(&self.store.surviving).get(&declared)?.upgrade()
    }
}

impl Deref for ShardLoan {
    type Target = Shard;

    fn deref(&self) -> &Shard {
        &self.shard
    }
}

impl DerefMut for ShardLoan {
    fn deref_mut(&mut self) -> &mut Shard {
        &mut self.shard
    }
}

impl Drop for ShardLoan {
    fn drop(&mut self) {
        // In a forked child the lock may be held for ever, and the values are of no use.
        if !self.fork_guard.is_elsewhere() {
            lock(&self.store.idle).insert(self.lane, std::mem::take(&mut self.shard));
        }
    }
}
