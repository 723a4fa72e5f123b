//! The runtime behind the `byteps` crate, which is the one to depend on.

#[cfg(not(all(target_os = "linux", target_endian = "little", target_pointer_width = "64")))]
compile_error!("byteps runs on 64-bit little-endian Linux");

pub mod array;
mod checkpoint;
mod codec;
// For `byteps-cuda`. A second kind of device would change it.
#[doc(hidden)]
pub mod device;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod kernels;
mod kvstore;
mod log;
mod memory;
mod optim;
mod pipeline;
mod plan;
mod protocol;
mod reentry;
mod runtime;
#[cfg(test)]
mod simulator;
mod tensor;
mod timeline;
mod trainer;
mod transport;
mod values;

pub use codec::Compression;
#[doc(hidden)]
pub use codec::door::CodecKernel;
pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use error::{MEMORY_ADVICE, with_limit};
pub use half::{bf16, f16};
#[doc(hidden)]
pub use kernels::door::Kernel;
pub use kvstore::{
    InPlace, Inputs, KVStore, Outputs, Pull, RowSparse, StoreKey, StoreOptions, StoreType,
};
#[doc(hidden)]
pub use log::warn;
pub use memory::{Memory, Tensor};
pub use optim::{Adam, AdamW, Formula, Hyperparameters, Optimizer, Sgd};
pub use pipeline::Statistics;
#[doc(hidden)]
pub use pipeline::with_glance;
#[doc(hidden)]
pub use plan::cost;
pub use runtime::{
    Batch, Config, Op, Outcome, Pending, Reduction, Runtime, Scheduler, SharedBuffer, serve,
};
#[doc(hidden)]
pub use runtime::{WeakRuntime, checkup, observer};
pub use tensor::{DType, Element};
pub use trainer::{
    DistributedTrainer, Elastic, IntoModel, Model, OptimizerState, Parameter, Sharder, Step,
    TrainerBuilder, Update,
};
pub use values::{Values, ValuesMut};

/// Locks even after a panic elsewhere: ranks must still be able to report it and end.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
