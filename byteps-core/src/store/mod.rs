//! The stored values that this process keeps as an owner.
//!
//! They belong to the process, and outlive the communicator that wrote them. Each lane borrows one
//! shard of them for as long as it runs, so it takes no lock to read or update a value.

mod chunk;
mod clocks;
pub(crate) mod packet;
mod shard;
mod update_config;
mod value;

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

pub(crate) use self::clocks::Clocks;
pub(crate) use self::shard::{Access, Shard};
pub(crate) use self::update_config::{
    PushCount, StoredPiece, UPDATE_CONFIG_BYTES_MAX, UpdateConfig, UpdateKind,
};
use crate::compute::optim::Formulas;
use crate::lock;
use crate::sys::fork::ForkGuard;

/// All of a process's shards, and the custom optimizers that may update them. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct ShardStore {
    pub formulas: Formulas,
    /// The shards that no lane has borrowed, by the index of their lane.
    idle: Arc<Mutex<HashMap<usize, Shard>>>,
}

impl ShardStore {
    pub fn new(formulas: Formulas) -> Self {
        Self { formulas, idle: Arc::default() }
    }

    /// Lends a lane its shard. An earlier loan of that shard must have been dropped.
    pub fn lend(&self, lane: usize) -> ShardLoan {
        let shard = lock(&self.idle).remove(&lane).unwrap_or_default();
        ShardLoan { shard, lane, store: self.clone(), fork_guard: ForkGuard::here() }
    }
}

/// A shard that one lane has to itself. Dropping the loan gives the shard back.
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
