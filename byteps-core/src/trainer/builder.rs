//! A trainer's settings.

use super::groups::ParameterGroup;
use super::model::{Model, Parameter};
use super::model_tensor::{ModelTensor, Sparsity, TensorRole};
use super::strategy::{Elastic, StrategyOptions};
use super::{DistributedTrainer, Schedule};
use crate::compute::optim::Optimizer;
use crate::log::Text;
use crate::{Compression, Error, KVStore, Result, Runtime};

/// The settings of a [`DistributedTrainer`], from [`DistributedTrainer::builder`].
///
/// [`group`](Self::group), [`freeze`](Self::freeze) and [`buffers`](Self::buffers) select
/// parameters. The first call that selects a parameter decides what happens to that parameter. A
/// call that has no parameter left to select is an error, since the cause is usually a misspelt
/// name.
#[must_use]
pub struct TrainerBuilder<M> {
    pub(super) bps: Runtime,
    /// The model, or the error with which the framework's adapter refused it. `build` returns that
    /// error.
    pub(super) model: Result<M>,
    /// All of the model's tensors, sorted by name.
    pub(super) tensors: Vec<ModelTensor>,
    /// The parameter groups that the user has added. `start` inserts the default group before them.
    pub(super) groups: Vec<ParameterGroup>,
    /// The name of the first builder call, such as `freeze`, that selected no parameter. It goes
    /// into the error that `build` returns.
    pub(super) empty_selection: Option<String>,
    pub(super) name: Option<String>,
    pub(super) batches_per_step: usize,
    pub(super) norm_max: Option<f64>,
    pub(super) compression: Option<Compression>,
    pub(super) schedule: Option<Schedule>,
    pub(super) saves_frozen: bool,
    pub(super) strategy: StrategyOptions,
}

/// The role of a tensor that no builder call has selected: it is trained in the default group.
pub(super) const UNSELECTED: TensorRole = TensorRole::Trained { group: 0 };

impl<M: Model> TrainerBuilder<M> {
    pub(super) fn new(bps: &Runtime, model: Result<M>) -> Self {
        let tensors = model.as_ref().map(ModelTensor::all_of).unwrap_or_default();
        Self {
            bps: bps.clone(),
            model,
            tensors,
            groups: Vec::new(),
            empty_selection: None,
            name: None,
            batches_per_step: 1,
            norm_max: None,
            compression: None,
            schedule: None,
            saves_frozen: true,
            strategy: StrategyOptions { drift_check_interval: 100, ..StrategyOptions::default() },
        }
    }

    /// Names this trainer, so that it is matched with the other ranks' trainers by name. Trainers
    /// with no name, or with the same name, are matched by the order in which they were built.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Trains the selected parameters with an optimizer of their own. The rest form the group
    /// `"default"`.
    pub fn group(
        mut self,
        name: &str,
        select: impl Fn(&Parameter) -> bool,
        optimizer: impl Into<Optimizer>,
    ) -> Self {
        let optimizer = optimizer.into();
        self.groups.push(ParameterGroup::new(name, optimizer.learning_rate(), Some(optimizer)));
        let role = TensorRole::Trained { group: self.groups.len() };
        self.assign(role, &format!("group '{}'", Text(name)), select)
    }

    /// Leaves the selected parameters untrained. They take rank 0's values at the start, and then
    /// stay as they are.
    pub fn freeze(self, select: impl Fn(&Parameter) -> bool) -> Self {
        self.assign(TensorRole::Frozen, "freeze", select)
    }

    /// Makes the selected parameters [buffers](Parameter::buffer): untrained tensors that the
    /// forward pass changes, such as BatchNorm's statistics. The framework's adapter may have
    /// marked some already.
    pub fn buffers(self, select: impl Fn(&Parameter) -> bool) -> Self {
        self.assign(TensorRole::Buffer, "buffers", select)
    }

    /// Accumulates the gradients of this many batches on this rank before each step. The default is
    /// 1.
    pub fn accumulate(self, batches: usize) -> Self {
        Self { batches_per_step: batches, ..self }
    }

    /// Scales the averaged gradient down when its norm, over all trained parameters, exceeds
    /// `norm_max`.
    pub fn clip_norm(self, norm_max: f64) -> Self {
        Self { norm_max: Some(norm_max), ..self }
    }

    /// Changes the learning rates from step to step. The optimizers' rates are then the peak rates.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule: Some(schedule), ..self }
    }

    /// Divides the optimizer's state among the ranks, as stage 1 of ZeRO does. Each rank updates its
    /// own shard of the weights, and gets the other ranks' shards from them. The result has the same
    /// bits as without this setting. Off by default.
    ///
    /// It cannot be combined with compression, `layer_by_layer`, `elastic`, updates on a store or
    /// [`build_external`](Self::build_external). Gradients that are
    /// [pushed](DistributedTrainer::push) wait for the step.
    pub fn shard_optimizer(mut self, is_on: bool) -> Self {
        self.strategy.is_sharded = is_on;
        self
    }

    /// Chooses whether checkpoints hold the [frozen](Self::freeze) parameters, which they do by
    /// default. Otherwise they hold a hash of each, and a load fails unless the model has the same
    /// values already.
    pub fn save_frozen(self, is_on: bool) -> Self {
        Self { saves_frozen: is_on, ..self }
    }

    /// Compares the ranks' parameters after every so many steps, and at the end of each epoch. A
    /// check reads the model once, copying it to the host if it is on a device. The default is 100;
    /// 0 turns all checks off. A difference ends the job. Nothing is checked with `elastic`, or
    /// when a `KVStore` makes the updates.
    pub fn drift_check_interval(mut self, steps: u64) -> Self {
        self.strategy.drift_check_interval = steps;
        self
    }

    /// Lets a step return while its gradients are still being all-reduced. Each parameter is then
    /// updated when the next forward pass [waits](DistributedTrainer::wait) for it. The result has
    /// the same bits as without this setting. Off by default.
    ///
    /// Steps are then not atomic: after a failure, some parameters may have had the last update and
    /// others not. It cannot be combined with [`clip_norm`](Self::clip_norm) or
    /// [`build_external`](Self::build_external), which need all gradients at once.
    pub fn layer_by_layer(mut self, is_on: bool) -> Self {
        self.strategy.is_layer_by_layer = is_on;
        self
    }

    /// Sums the ranks' gradients, as Gluon's trainer does, in place of averaging them by samples.
    /// Off by default.
    pub fn sum_over_workers(mut self, is_on: bool) -> Self {
        self.strategy.sums = is_on;
        self
    }

    /// Compresses the gradients between hosts. The default is that of the [store](Self::kvstore),
    /// or none. Sparse gradients are sent uncompressed, and a trainer with
    /// [EASGD or Downpour](Self::elastic) sends no gradients to compress.
    ///
    /// The error-feedback residuals are part of a checkpoint. A step that is skipped for a
    /// non-finite gradient resets them, unless a store makes the updates.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// [`compression`](Self::compression) for the selected parameters, in place of the trainer's.
    /// If several calls select a parameter, the last call counts.
    pub fn compression_for(
        self,
        select: impl Fn(&Parameter) -> bool,
        compression: Compression,
    ) -> Self {
        self.configure("compression_for", select, |tensor| tensor.compression = Some(compression))
    }

    /// Makes the trainer use a `KVStore`, which is a parameter server. Any number of trainers can
    /// share a store, each with its own keys and optimizers. On a `dist_async` store no rank waits
    /// for another: each step pushes this rank's gradients, and takes the weights as they then are.
    pub fn kvstore(mut self, store: &KVStore) -> Self {
        self.strategy.store = Some(store.clone());
        self
    }

    /// Chooses who runs the optimizer and keeps its state: the store's owners if true, and every
    /// rank if false. The default is true on a distributed store or with sparse parameters. False
    /// is an error with an asynchronous store or sparse parameters.
    ///
    /// When true, the store's weights replace the model's at each step, so a change made to the
    /// model is lost.
    pub fn update_on_kvstore(mut self, is_on: bool) -> Self {
        self.strategy.update_on_kvstore = Some(is_on);
        self
    }

    /// Pushes only those rows of the selected parameters' gradients that are not all zero, as for
    /// an embedding. The other rows get no decay and no momentum step. The whole weights still come
    /// back at each step. It needs a [`kvstore`](Self::kvstore), and can be combined with a group.
    pub fn sparse_gradients(self, select: impl Fn(&Parameter) -> bool) -> Self {
        self.configure("sparse_gradients", select, |tensor| tensor.sparsity = Sparsity::Gradient)
    }

    /// Like [`sparse_gradients`](Self::sparse_gradients), but the store sends back only the rows of
    /// the weights that you ask for with [`pull_rows`](DistributedTrainer::pull_rows).
    pub fn sparse_weights(self, select: impl Fn(&Parameter) -> bool) -> Self {
        self.configure("sparse_weights", select, |tensor| tensor.sparsity = Sparsity::Weights)
    }

    /// Trains with EASGD, EAMSGD or Downpour: each rank applies the optimizer to its own gradients,
    /// and periodically exchanges weight changes with the *centre*, a shared copy of the model.
    pub fn elastic(mut self, settings: Elastic) -> Self {
        self.strategy.elastic = Some(settings);
        self
    }

    /// Trains with DiLoCo: each site applies the optimizer to its own gradients, and the sites exchange their
    /// changes once in many steps. The trainer's [`compression`](Self::compression) then applies to those
    /// changes, and not to gradients.
    pub fn diloco(mut self, settings: crate::DiLoCo) -> Self {
        self.strategy.diloco = Some(settings);
        self
    }

    /// Says that a joiner gets the state of your own optimizer through
    /// [`keep_bytes`](DistributedTrainer::keep_bytes), so that the job may have a policy for losses.
    #[doc(hidden)]
    pub fn keeps_optimizer(mut self) -> Self {
        self.strategy.keeps_optimizer = true;
        self
    }

    /// Starts a trainer that updates the model with a built-in `optimizer`. All ranks must call it.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if a setting is invalid, two settings do not go together,
    /// a call such as `freeze` selected no parameter, or the model cannot be trained.
    /// [`Mismatch`](crate::ErrorKind::Mismatch), which ends the job, if the ranks' models,
    /// optimizers or settings differ; its message shows how.
    pub fn build(self, optimizer: impl Into<Optimizer>) -> Result<DistributedTrainer<M>> {
        let optimizer = optimizer.into();
        self.start(optimizer.learning_rate(), Some(optimizer))
    }

    /// Starts a trainer that hands the averaged gradients to your own optimizer, through
    /// [`step_with`](DistributedTrainer::step_with). All ranks must call it.
    ///
    /// The trainer does not apply the learning rate. It only sends the rate between ranks and gives
    /// it to your optimizer, so that a schedule also reaches the ranks that have run out of
    /// batches.
    ///
    /// # Errors
    ///
    /// As for [`build`](Self::build). Groups, `layer_by_layer`, EAMSGD and updates on a store all
    /// need a built-in optimizer, and are refused.
    pub fn build_external(self, learning_rate: f64) -> Result<DistributedTrainer<M>> {
        if !self.groups.is_empty() {
            return Err(Error::input("groups have built-in optimizers; use build with them"));
        }
        if self.strategy.is_layer_by_layer {
            return Err(Error::input(
                "layer_by_layer updates one parameter at a time, which needs a built-in optimizer; \
                 use build with it",
            ));
        }
        self.start(learning_rate, None)
    }

    /// Gives `role` to the selected tensors that have no other role yet. `what` names the builder
    /// call in an error message.
    fn assign(mut self, role: TensorRole, what: &str, select: impl Fn(&Parameter) -> bool) -> Self {
        let mut selected = false;
        for tensor in &mut self.tensors {
            // The program may know that the forward pass changes what the framework calls frozen.
            let is_free = [UNSELECTED, role].contains(&tensor.role)
                || (role == TensorRole::Buffer && tensor.parameter.is_frozen());
            if is_free && select(&tensor.parameter) {
                tensor.role = role;
                selected = true;
            }
        }
        if !selected {
            self.empty_selection.get_or_insert_with(|| what.to_owned());
        }
        self
    }

    /// Applies `change` to the selected tensors that are trained. `what` names the builder call in
    /// an error message.
    fn configure(
        mut self,
        what: &str,
        select: impl Fn(&Parameter) -> bool,
        change: impl Fn(&mut ModelTensor),
    ) -> Self {
        let is_selected =
            |tensor: &&mut ModelTensor| tensor.role.is_trained() && select(&tensor.parameter);
        let mut selected = self.tensors.iter_mut().filter(is_selected).peekable();
        if selected.peek().is_none() {
            self.empty_selection.get_or_insert_with(|| what.to_owned());
        }
        selected.for_each(change);
        self
    }
}
