//! Synchronises gradients for data-parallel training, as NCCL and Gloo do.
//!
//! Several copies of your program, the *ranks*, form a *job*. Each rank calls [`init`] to join the
//! job, and gets a [`Runtime`] on which it makes its calls. **The all-reduce is called
//! [`push_pull`](Runtime::push_pull)**, as in BytePS. This program averages a gradient with it:
//!
//! ```
//! use byteps::Op;
//!
//! let bps = byteps::init()?;
//! let mut gradient = vec![bps.rank() as f32; 1000];
//! bps.push_pull("gradient", &mut gradient, Op::Average)?;
//!
//! let mean_rank = (bps.size() - 1) as f32 / 2.0;
//! assert_eq!(gradient[0], mean_rank);
//! # Ok::<(), byteps::Error>(())
//! ```
//!
//! Start it with `byteps run -n 4 PROGRAM`, or under a launcher such as torchrun, `mpirun` or
//! `srun`. Without a launcher, it is the only rank of its job. For tests, [`Runtime::threads`] runs
//! the ranks as threads of one process.
//!
//! The ranks match their calls by name, here `"gradient"`. So unlike in NCCL, they may start
//! asynchronous calls in different orders.
//!
//! # Where to look
//!
//! | To | Use |
//! |---|---|
//! | join a job | [`init`], or [`Runtime::start`] with a [`Config`] |
//! | all-reduce | [`Runtime::push_pull`], with an [`Op`] |
//! | broadcast, gather or wait | [`Runtime::broadcast`], [`Runtime::all_gather`], [`Runtime::barrier`] |
//! | communicate while you compute | [`Runtime::push_pull_async`], which returns a [`Pending`] |
//! | start many calls together | [`Batch`] |
//! | spare copies within a machine | [`SharedBuffer`] |
//! | send fewer bytes between machines | [`Compression`] |
//! | train a model, and save it | [`DistributedTrainer`], with [`Sgd`], [`Adam`] or [`AdamW`] |
//! | give each rank its part of the data | [`Sampler`], or [`Sharder`] for a loop of your own |
//! | change the learning rate over a run | [`Schedule`] |
//! | survive pre-emption | [`DistributedTrainer::auto_checkpoint`] |
//! | train with EASGD or Downpour | [`Elastic`] |
//! | train across sites with DiLoCo | [`DiLoCo`] |
//! | use a parameter server | [`KVStore`] |
//! | train with another framework | [`Model`] |
//! | see where the time goes | [`Runtime::statistics`] |
//!
//! The guides are in the repository, under `docs/guides`.
//!
//! # Errors
//!
//! Calls fail with an [`Error`]. After one of kind [`ErrorKind::Input`] or
//! [`ErrorKind::Checkpoint`], the job goes on. Any other failure of an operation, such as a rank's
//! death or a deadlock, ends the job, and every live rank gets an error that names the cause. A
//! rank that fails for a reason of its own should call [`Runtime::abort`].
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `cli` | on | the commands `byteps` and `bpslaunch` |
//! | `cuda` | on | the module `cuda`, for tensors on NVIDIA GPUs; it needs no CUDA toolkit |
//! | `candle` | off | the module `candle`, for training candle models on the CPU |
//! | `candle-cuda` | off | the same on a GPU; it needs the CUDA toolkit |
//! | `burn` | off | the module `burn`, for training burn modules |
//! | `burn-train` | off | the same, and `burn::supervised_training` for burn's `Learner` |
//!
//! # Stability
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
    Adam, AdamW, Batch, ChangedProcess, Compression, Config, DType, DiLoCo, DistributedTrainer,
    Elastic, Element, Error, ErrorKind, Formula, Hyperparameters, InPlace, Inputs, IntoModel,
    KVStore, Kept, Memory, Minibatch, Model, OnLoss, Op, Optimizer, OptimizerState, Outcome,
    Outputs, Parameter, Pending, Process, Pull, REQUEUE_STATUS, Readable, Reduction, Result,
    RowSparse, Runtime, Sampler, Schedule, Scheduler, Sgd, Sharder, SharedBuffer, Statistics, Step,
    StepSummary, StoreKey, StoreOptions, StoreType, Tensor, TrainerBuilder, Trainers, Update,
    Values, ValuesMut, ViewChange, array, bf16, f16, serve,
};
#[cfg(feature = "cuda")]
pub use byteps_cuda as cuda;
pub use init::init;

/// Makes doctests of the Rust programs in the README and the guides.
#[cfg(all(doctest, feature = "candle"))]
mod pages {
    #[doc = include_str!("../../README.md")]
    struct Readme;
    #[doc = include_str!("../../docs/guides/checkpoints.md")]
    struct CheckpointsGuide;
    #[doc = include_str!("../../docs/guides/clusters.md")]
    struct ClustersGuide;
    #[doc = include_str!("../../docs/guides/collectives.md")]
    struct CollectivesGuide;
    #[doc = include_str!("../../docs/guides/compression.md")]
    struct CompressionGuide;
    #[doc = include_str!("../../docs/guides/elastic.md")]
    struct ElasticGuide;
    #[doc = include_str!("../../docs/guides/two-sites.md")]
    struct TwoSitesGuide;
    #[cfg(feature = "cuda")]
    #[doc = include_str!("../../docs/guides/gpu.md")]
    struct GpuGuide;
    #[doc = include_str!("../../docs/guides/kvstore.md")]
    struct KvStoreGuide;
    #[doc = include_str!("../../docs/guides/recovery.md")]
    struct RecoveryGuide;
    #[doc = include_str!("../../docs/guides/store-recovery.md")]
    struct StoreRecoveryGuide;
    #[doc = include_str!("../../docs/guides/training.md")]
    struct TrainingGuide;
    #[doc = include_str!("../../docs/guides/language-model.md")]
    struct LanguageModelTutorial;
    #[doc = include_str!("../../docs/guides/overlap.md")]
    struct OverlapGuide;
    #[doc = include_str!("../../docs/guides/own-loop.md")]
    struct OwnLoopGuide;
}
