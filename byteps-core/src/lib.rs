//! The runtime behind the `byteps` crate, which is the one to depend on.

#[cfg(not(all(target_os = "linux", target_endian = "little", target_pointer_width = "64")))]
compile_error!("byteps runs on 64-bit little-endian Linux");

// The layers, from the lowest. Each uses only those listed before it, which `tests/layers.rs`
// checks.
mod error;

mod reentry;

mod log;

mod sys;

mod tensor;

mod compute;

mod plan;

mod wire;

mod membership;

mod store;

mod collective;

mod shm;

mod trace;

mod net;

mod engine;

mod config;

mod runtime;

mod store_client;

mod state;

mod kvstore;

mod diloco;

mod trainer;

#[doc(hidden)]
pub mod internal;

#[cfg(test)]
mod simulator;

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;

pub use compute::codec::Compression;
pub use compute::optim::{Adam, AdamW, Formula, Hyperparameters, Optimizer, Sgd};
pub use config::Config;
pub use diloco::{DiLoCo, LocalWeights, OuterOptimizer};
pub use error::{Error, ErrorKind, Process, Result};
pub use half::{bf16, f16};
pub use kvstore::{
    InPlace, Inputs, KVStore, Outputs, Pull, RowSparse, StoreKey, StoreOptions, StoreType,
};
pub use runtime::{
    Batch, ChangedProcess, OnLoss, Op, Outcome, Pending, Reduction, Runtime, Scheduler,
    SharedBuffer, ViewChange, serve,
};
pub use tensor::memory::{Memory, Tensor};
pub use tensor::readable::Readable;
pub use tensor::values::{Values, ValuesMut};
pub use tensor::{DType, Element, array};
pub use trace::statistics::Statistics;
pub use trainer::{
    DistributedTrainer, Elastic, IntoModel, Kept, Minibatch, Model, OptimizerState, Parameter,
    REQUEUE_STATUS, Sampler, Schedule, Sharder, Step, StepSummary, TrainerBuilder, Trainers,
    Update,
};

/// Locks a mutex even if a panic has poisoned it, since a rank must still be able to report that
/// panic and end.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
