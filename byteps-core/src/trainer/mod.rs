//! Data-parallel training, built on the runtime's operations alone.

mod agreement;
mod array_slot;
mod builder;
mod centre;
mod checkpoint;
mod control;
mod elastic;
mod epoch_position;
mod exchange;
mod groups;
mod host_slot;
mod in_flight;
mod mode;
mod model;
mod overlap;
mod replica;
mod resume_check;
mod round;
mod sharder;
mod share_check;
mod share_log;
mod skips;
mod slot;
mod snapshot;
mod start;
mod state;
mod step;
mod stored;
mod unused;

use std::fmt;

pub use builder::TrainerBuilder;
use control::Control;
pub use elastic::Elastic;
use epoch_position::EpochPosition;
use exchange::{Outlook, Trained};
use groups::Group;
use mode::Mode;
pub use model::{IntoModel, Model, Parameter};
use overlap::{Due, Pass};
use replica::Entry;
use resume_check::ResumeCheck;
pub use sharder::Sharder;
use share_check::ShareCheck;
use snapshot::Buffers;
pub use state::OptimizerState;
use step::Pending;
pub use step::{Step, Update};
use unused::UnusedCheck;

use crate::compute::optim::Optimizer;
use crate::log::{Text, warning};
use crate::{Error, Op, Result, Runtime};

/// The rank whose parameters and buffers the others take.
const ROOT: usize = 0;

/// Trains one model on all ranks, as one process would on all their batches together.
///
/// Every rank builds a trainer, calls [`step`](Self::step) for each of its batches, and calls
/// [`finish_epoch`](Self::finish_epoch) when it has no more. The ranks start from rank 0's
/// parameters and apply the same averaged gradients, so their copies stay equal bit for bit.
///
/// The trainer knows no framework. It reaches the parameters through a [`Model`]; the `candle`
/// feature of the `byteps` crate provides one for `VarMap`.
///
/// A step that fails leaves the parameters and the [optimizer's state](Self::optimizer_state)
/// whole, either all from before it or all from after it, and both can still be read. The
/// exception is a device that fails, or runs out of memory, during the update itself, and a
/// trainer that goes [layer by layer](TrainerBuilder::layer_by_layer).
///
/// To exchange gradients during the backward pass, see [`push`](Self::push). The
/// [builder](TrainerBuilder) also puts the optimizer [on a store](TrainerBuilder::kvstore), or lets
/// the ranks' copies part, as in [EASGD](TrainerBuilder::elastic).
pub struct DistributedTrainer<M: Model> {
    /// In this trainer's own namespace.
    bps: Runtime,
    /// What messages call this trainer.
    label: String,
    model: M,
    /// All tensors, in the order of their names, which is the same on all ranks.
    entries: Vec<Entry>,
    trained: Vec<Trained<M>>,
    mode: Mode,
    buffers: Buffers<M>,
    control: Control,
    /// The default group comes first.
    groups: Vec<Group>,
    accumulation: usize,
    norm_max: Option<f64>,
    drift_check_interval: u64,
    pending: Pending,
    pass: Pass,
    /// `None` unless the trainer goes layer by layer.
    outlook: Option<Outlook>,
    due: Due,
    /// What ended the job. The slots may have lost their gradients with it.
    verdict: Option<Error>,
    steps: u64,
    skipped_steps: u64,
    skipped_in_a_row: u64,
    epoch: usize,
    progress: EpochPosition,
    /// `None` unless the run has just been resumed in mid-epoch.
    resume_check: Option<ResumeCheck>,
    shares: ShareCheck,
    unused: UnusedCheck,
    warned_of_rates: bool,
}

impl<M: Model> DistributedTrainer<M> {
    /// Starts a trainer with the default settings, and gives the model rank 0's values. All ranks
    /// must call it. Ranks whose models or optimizers differ get a verdict that shows how.
    pub fn new(
        bps: &Runtime,
        model: impl IntoModel<M>,
        optimizer: impl Into<Optimizer>,
    ) -> Result<Self> {
        Self::builder(bps, model).build(optimizer)
    }

    /// For groups, frozen parameters, accumulation, clipping, or your own optimizer.
    pub fn builder(bps: &Runtime, model: impl IntoModel<M>) -> TrainerBuilder<M> {
        TrainerBuilder::new(bps, model.into_model())
    }

    /// The model, without any updates that have yet to be [waited](Self::wait_all) for.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// The model. A change to a trained parameter must be made alike on all ranks, and with
    /// [no update due](Self::wait_all).
    pub fn model_mut(&mut self) -> &mut M {
        &mut self.model
    }

    /// Ends the trainer, after making any updates that are [due](Self::wait_all). Batches that are
    /// still accumulating are dropped, so finish the epoch first.
    pub fn into_model(mut self) -> M {
        if let Err(cause) = self.update_all_due() {
            let verdict = self.end_job(cause);
            warning!("some parameters of {} lack their last update: {verdict}", self.label);
        }
        self.model
    }

    /// The steps so far, with those that were skipped and those taken in
    /// [`finish_epoch`](Self::finish_epoch). It is the same on all ranks, so base schedules on it.
    /// An elastic or asynchronous rank counts its own.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// How many of the steps were skipped because the gradient was not finite. The hundredth in a row
    /// ends the job.
    pub fn skipped_steps(&self) -> u64 {
        self.skipped_steps
    }

    /// How many epochs have been [finished](Self::finish_epoch), which is the number of this one.
    pub fn epoch(&self) -> usize {
        self.epoch
    }

    /// How many batches this rank has taken in this epoch. Skip that many after a
    /// [`load`](Self::load), with the same batch size.
    pub fn batches(&self) -> usize {
        if let Some(check) = &self.resume_check {
            check.skips_batches.set(true);
        }
        self.progress.batches
    }

    /// The mean of a metric over all ranks' samples, given its `mean` over this rank's `samples`.
    /// A rank with no samples may pass any mean. If no rank has any, the result is NaN.
    ///
    /// All ranks must average the same metrics in the same order, so do it after
    /// [`finish_epoch`](Self::finish_epoch) unless they have equal numbers of batches. Otherwise
    /// they get a verdict. It makes even asynchronous ranks wait for each other.
    pub fn average_metric(&mut self, name: &str, mut mean: f64, samples: usize) -> Result<f64> {
        let advice = "all ranks must average the same metrics in the same order, after finish_epoch if \
                      their numbers of batches differ";
        self.meet(&format!("averages the metric '{}'", Text(name)), advice)?;
        let total = self.bps.push_pull("metric", &mut mean, Op::Average.weight(samples as f64))?;
        Ok(if total.weight() > 0.0 { mean } else { f64::NAN })
    }

    /// A hash of this rank's parameters and buffers, for comparing ranks or runs. It sends nothing,
    /// but copies tensors that are on a device to the host. It first makes any updates that are
    /// [due](Self::wait_all).
    pub fn parameter_hash(&mut self) -> Result<u64> {
        self.update_all_due().map_err(|cause| self.end_job(cause))?;
        let hashes = self.entries.iter().map(|entry| entry.hash(&mut self.model));
        Ok(agreement::combine(&hashes.collect::<Result<Vec<_>>>()?))
    }
}

impl<M: Model> fmt::Debug for DistributedTrainer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DistributedTrainer")
            .field("label", &self.label)
            .field("tensors", &self.entries.len())
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}
