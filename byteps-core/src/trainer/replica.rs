//! One rank's training state, apart from what is special to the trainer's `Strategy`.

use super::control::ControlTensor;
use super::deferred::DeferredUpdates;
use super::epoch_position::EpochPosition;
use super::groups::ParameterGroup;
use super::kept::KeptState;
use super::minibatch::{BatchPlace, DataOrder};
use super::model::Model;
use super::model_tensor::ModelTensor;
use super::recovery::{Recovery, ReturnedSamples};
use super::schedule_state::ScheduleState;
use super::share_check::ShareCheck;
use super::skips::SkipCounts;
use super::snapshot::ModelBuffers;
use super::step_loss::StepLoss;
use super::stop::StopWish;
use super::strategy::Coupling;
use super::trained_tensor::TrainedTensor;
use super::unused::UnusedCheck;
use crate::{Error, ErrorKind, Result, Runtime};

/// One rank's copy of the model, with its gradients, its optimizers and its place in the training.
pub(super) struct Replica<M: Model> {
    /// A runtime in this trainer's own namespace.
    pub bps: Runtime,
    /// This trainer's name in errors and log messages.
    pub label: String,
    pub coupling: Coupling,
    pub model: M,
    /// All of the model's tensors, sorted by name, which is the same order on all ranks.
    pub tensors: Vec<ModelTensor>,
    /// The trained tensors, sorted by name: those that are neither frozen nor model buffers.
    pub trained: Vec<TrainedTensor<M>>,
    pub buffers: ModelBuffers<M>,
    /// The parameter groups, with the default group first.
    pub groups: Vec<ParameterGroup>,
    /// The norm that gradients are clipped to.
    pub norm_max: Option<f64>,
    pub control: ControlTensor,
    pub accumulated: AccumulatedBatches,
    pub deferred: DeferredUpdates,
    pub steps: u64,
    pub epoch: usize,
    /// How many samples of the epoch's order have been trained on, if the batches come from a
    /// `Sampler`.
    pub cursor: u64,
    pub returned: ReturnedSamples,
    /// The order of the samples that `cursor` refers to.
    pub order: Option<DataOrder>,
    /// Whether the last batch from a `Sampler` ended its epoch, so that `finish_epoch` has none to end.
    pub has_just_ended_epoch: bool,
    /// The batch that ends the step which `step_on` is making.
    pub stepping_on: Option<BatchPlace>,
    pub loss: StepLoss,
    pub position: EpochPosition,
    pub schedule: ScheduleState,
    pub stop: StopWish,
    pub kept: KeptState,
    /// Whether checkpoints have the values of frozen tensors, and not only their hashes.
    pub saves_frozen: bool,
    pub skips: SkipCounts,
    pub shares: ShareCheck,
    pub unused: UnusedCheck,
    pub recovery: Recovery,
    /// The error that ended the job. The gradient buffers that were in flight at the time may be
    /// lost.
    pub failure: Option<Error>,
}

/// Counts the batches whose gradients this rank has accumulated since its last step.
#[derive(Default)]
pub(super) struct AccumulatedBatches {
    pub batches: usize,
    pub samples: f64,
    /// The sum of the batches' losses, each times its samples. Only `step_on` is told of losses.
    pub loss_sum: f64,
    /// How many samples of a `Sampler`'s data the batches have, over all ranks.
    pub data_samples: u64,
    /// Where in the epoch the rank was before the first of the accumulated batches.
    pub position_before: Option<EpochPosition>,
}

impl<M: Model> Replica<M> {
    /// Whether each step uses only this rank's gradients, as under EASGD or on an asynchronous
    /// store.
    pub fn steps_alone(&self) -> bool {
        self.coupling.steps_alone()
    }

    /// Whether the user's own optimizer makes the updates.
    pub fn is_external(&self) -> bool {
        self.groups[0].optimizer.is_none()
    }

    /// The index in `trained` of the tensor with this name.
    pub fn trained_index(&self, name: &str) -> Option<usize> {
        self.trained.binary_search_by(|trained| trained.name().cmp(name)).ok()
    }

    /// Fails if an earlier call has ended the job.
    pub fn check_running(&self) -> Result<()> {
        // A forked child shares the memory of the gradients with its parent, and must not write it.
        self.bps.check_caller()?;
        self.failure.clone().map_or_else(|| self.check_has_state(), Err)
    }

    /// Records that `cause` ends the job, and returns the error for the caller. An error that only
    /// this rank has aborts the job, since the other ranks would otherwise wait for this one. An
    /// error that ends only a view is returned as it is.
    pub fn end_job(&mut self, cause: Error) -> Error {
        let failure = match cause.kind() {
            ErrorKind::ViewChanged => return cause,
            ErrorKind::Input => self.bps.abort(&format!("{}: {cause}", self.label)),
            _ => self.bps.escalate(cause),
        };
        self.drop_deferred();
        self.failure.insert(failure).clone()
    }

    /// Runs `work`, and ends the job if it fails.
    pub fn or_end_job<R>(&mut self, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        work(self).map_err(|cause| self.end_job(cause))
    }
}
