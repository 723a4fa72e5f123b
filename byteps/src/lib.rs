//! Gradient synchronisation for data-parallel training.
//!
//! ```
//! let bps = byteps::init()?;
//! let mut gradient = vec![bps.rank() as f32; 1000];
//! bps.push_pull("gradient", &mut gradient, byteps::Op::Average)?;
//! # Ok::<(), byteps::Error>(())
//! ```
//!
//! Start such a program with `byteps run -n 4 PROGRAM`. On its own it is a job of one.
//!
//! What these pages show stays compatible. Items that are hidden from them serve the command, the
//! bindings and the tests, and may change in any release.

#[cfg(feature = "burn")]
pub mod burn;
#[cfg(feature = "candle")]
pub mod candle;
mod init;
#[doc(hidden)]
pub mod internal;

pub use byteps_core::{
    Adam, AdamW, Batch, Compression, Config, DType, DistributedTrainer, Elastic, Element, Error,
    ErrorKind, Formula, Hyperparameters, InPlace, Inputs, IntoModel, KVStore, Memory, Model, Op,
    Optimizer, OptimizerState, Outcome, Outputs, Parameter, Pending, Process, Pull, Reduction,
    Result, RowSparse, Runtime, Scheduler, Sgd, Sharder, SharedBuffer, Statistics, Step, StoreKey,
    StoreOptions, StoreType, Tensor, TrainerBuilder, Update, Values, ValuesMut, array, bf16, f16,
    serve,
};
#[cfg(feature = "cuda")]
pub use byteps_cuda as cuda;
pub use init::init;

#[cfg(all(doctest, feature = "candle"))]
#[doc = include_str!("../../README.md")]
struct Readme;
