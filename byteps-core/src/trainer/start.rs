//! Starts a trainer: checks its settings, compares the ranks' models, and gives them rank 0's
//! values.

use super::agreement::{self, TrainerDescription};
use super::builder::{TrainerBuilder, UNSELECTED};
use super::control::ControlTensor;
use super::groups::ParameterGroup;
use super::model::Model;
use super::model_tensor::{ModelTensor, Sparsity, TensorRole};
use super::recovery::{self, Recovery};
use super::replica::Replica;
use super::schedule_state::ScheduleState;
use super::shard_plan::plan_shards;
use super::share_check::ShareCheck;
use super::slot::GradientSlot;
use super::snapshot::{ModelBuffers, broadcast_initial_values};
use super::stop::StopWish;
use super::strategy::{Requirements, StrategyKind};
use super::trained_tensor::TrainedTensor;
use super::{DistributedTrainer, ROOT};
use crate::compute::optim::{Optimizer, check_non_negative};
use crate::log::{Text, info, warning};
use crate::runtime::StepEvent;
use crate::state::Shard;
use crate::{Error, KVStore, Op, Result};

impl<M: Model> TrainerBuilder<M> {
    /// Builds the trainer. The learning `rate` and the `optimizer` are those of the default
    /// parameter group.
    pub(super) fn start(
        mut self,
        rate: f64,
        optimizer: Option<Optimizer>,
    ) -> Result<DistributedTrainer<M>> {
        self.groups.insert(0, ParameterGroup::new("default", rate, optimizer));
        self.model.as_ref().map_err(Error::clone)?;
        self.check_settings()?;
        if self.strategy.diloco.is_some() {
            self.strategy.outer_compression = self.compression.take().unwrap_or_default();
        }
        self.choose_compression()?;
        let kind = self.choose_strategy()?;
        let options = &self.strategy;
        let job = options.store.as_ref().map_or(&self.bps, KVStore::runtime);
        let (mut bps, label) = job.claim("trainer", self.name.as_deref());
        if let Some(clocks) = options.store.as_ref().and_then(KVStore::clocks) {
            clocks.restart()?;
        }
        let description = self.describe(&kind);
        // A joiner is compared with the other ranks, and gets their values, at its first batch.
        let recovery = Recovery::new(&bps, description.clone())?;
        let is_member = !recovery.lacks_state;
        if is_member {
            recovery::commit_in(&mut bps, |bps| {
                agreement::check_description(bps, &label, &description)
            })?;
        }
        // Check which tensors are trained, frozen or buffers only after the models have been
        // compared. A rank whose model lacks a layer is then told of that difference, and all ranks
        // fail with the same error.
        self.check_roles()?;

        let Self { model, tensors, groups, .. } = self;
        let mut model = model?;
        if is_member {
            let broadcast = |bps: &_| broadcast_initial_values(bps, &mut model, &tensors);
            recovery::commit_in(&mut bps, broadcast).map_err(|error| bps.escalate(error))?;
        }
        let escalate = |error| bps.escalate(error);
        let op = if options.sums { Op::Sum } else { Op::Average };
        let is_of_store = options.store.is_some();
        let to_train = tensors.iter().filter(|tensor| tensor.role.is_trained());
        let to_train: Vec<_> = to_train.map(|tensor| &tensor.parameter).collect();
        let model_bytes: usize = to_train.iter().map(|parameter| parameter.layout().bytes()).sum();
        let shards = options.is_sharded.then(|| plan_shards(&to_train, bps.size()));
        let mut shards = shards.into_iter().flatten();
        // A step reads the gradients, and writes a copy of them.
        let bypasses_caches = 2 * model_bytes > bps.cache_share_bytes();
        let mut trained = Vec::new();
        for tensor in &tensors {
            let TensorRole::Trained { group } = tensor.role else { continue };
            let optimizer = kind.optimizer_on_rank(&groups[group]);
            let shards = shards.next();
            let shard = shards.as_ref().map(|shards| Shard::elements_of(shards, bps.rank()));
            let slot = GradientSlot::new(&bps, tensor, &model, optimizer, shard, bypasses_caches)
                .map_err(escalate)?;
            let mut new = TrainedTensor::new(&bps, tensor.clone(), group, slot, op, is_of_store)?;
            new.shards = shards.unwrap_or_default();
            trained.push(new);
        }
        let coupling = kind.coupling(bps.on_loss());
        let mut replica = Replica {
            buffers: ModelBuffers::new(&mut model, &tensors).map_err(escalate)?,
            control: ControlTensor::new(groups.len()),
            shares: ShareCheck::new(&bps, coupling.is_async())?,
            stop: StopWish::new(&bps),
            bps,
            label,
            coupling,
            model,
            tensors,
            trained,
            groups,
            norm_max: self.norm_max,
            accumulated: Default::default(),
            deferred: Default::default(),
            steps: 0,
            epoch: 0,
            cursor: 0,
            returned: Default::default(),
            order: None,
            has_just_ended_epoch: false,
            stepping_on: None,
            loss: Default::default(),
            position: Default::default(),
            schedule: ScheduleState::new(self.schedule),
            kept: Default::default(),
            saves_frozen: self.saves_frozen,
            skips: Default::default(),
            unused: Default::default(),
            recovery,
            failure: None,
        };
        let strategy =
            kind.start(options, &mut replica).map_err(|error| replica.bps.escalate(error))?;
        replica.recovery.is_updated_on_store = strategy.stored_weights().is_some();
        let Replica { bps, label, trained, tensors, .. } = &replica;
        info!(
            "{label} trains {} of the model's {} tensors on {} rank(s) rank={}",
            trained.len(),
            tensors.len(),
            bps.size(),
            bps.rank()
        );
        bps.trace_step(0, StepEvent::Built);
        Ok(DistributedTrainer {
            replica,
            strategy,
            batches_per_step: self.batches_per_step,
            calls: Default::default(),
            batch_loop: Default::default(),
            resume_check: None,
        })
    }

    /// Sets `compression` on each tensor whose gradient is compressed, and clears it on all others.
    fn choose_compression(&mut self) -> Result<()> {
        let of_store = self.strategy.store.as_ref().map(KVStore::compression).transpose()?;
        let default = self.compression.or(of_store);
        let mut with_double_momentum = None;
        for tensor in &mut self.tensors {
            let own = tensor.compression.take();
            let compression = own.or(default).filter(|compression| !compression.is_none());
            let (Some(compression), TensorRole::Trained { group }) = (compression, tensor.role)
            else {
                continue;
            };
            compression.check()?;
            if tensor.sparsity == Sparsity::Dense {
                tensor.compression = Some(compression);
                if let Some(optimizer) = &self.groups[group].optimizer
                    && compression.momentum > 0.0
                    && optimizer
                        .parts(tensor.parameter.layout())
                        .iter()
                        .any(|(part, _)| *part == "momentum")
                {
                    with_double_momentum.get_or_insert(compression);
                }
            } else if own.is_some() {
                let name = tensor.name();
                return Err(Error::input(format_args!(
                    "parameter '{name}' is sparse, and rows are not compressed"
                )));
            } else if compression.momentum > 0.0 && self.bps.rank() == ROOT {
                warning!(
                    "parameter '{}' is sparse, so it gets none of the momentum of the compression \
                     {compression}; give its optimizer momentum",
                    tensor.name()
                );
            }
        }
        if let Some(compression) = with_double_momentum
            && self.bps.rank() == ROOT
        {
            warning!(
                "both the optimizer and the compression {compression} have momentum, which multiplies \
                 the two; leave it out of the optimizer"
            );
        }
        Ok(())
    }

    fn choose_strategy(&mut self) -> Result<StrategyKind> {
        let is_sparse =
            |tensor: &ModelTensor| tensor.role.is_trained() && tensor.sparsity != Sparsity::Dense;
        let needs = Requirements {
            trained_tensors: self.tensors.iter().filter(|tensor| tensor.role.is_trained()).count(),
            has_sparse: self.tensors.iter().any(is_sparse),
            is_external: self.groups[0].optimizer.is_none(),
            clips: self.norm_max.is_some(),
            compresses: self.tensors.iter().any(|tensor| tensor.compression.is_some()),
        };
        self.strategy.choose(&self.bps, &needs, &mut self.groups)
    }

    fn check_settings(&self) -> Result<()> {
        for (at, group) in self.groups.iter().enumerate() {
            check_non_negative("the learning rate", group.rate)?;
            if let Some(optimizer) = &group.optimizer {
                optimizer.validate()?;
            }
            if self.groups[..at].iter().any(|earlier| earlier.name == group.name) {
                let name = Text(&group.name);
                return Err(Error::input(format_args!("two groups are named '{name}'")));
            }
        }
        let same_name =
            |pair: &&[ModelTensor]| pair[0].parameter.name() == pair[1].parameter.name();
        if let Some(pair) = self.tensors.windows(2).find(same_name) {
            let name = pair[0].name();
            return Err(Error::input(format_args!("two parameters are named '{name}'")));
        }
        if let Some(schedule) = &self.schedule {
            schedule.check()?;
        }
        if self.batches_per_step == 0 {
            return Err(Error::input("accumulate needs at least 1 batch"));
        }
        match self.norm_max {
            Some(norm) if norm.is_nan() || norm <= 0.0 => {
                Err(Error::input(format_args!("clip_norm is {norm}; it must be above 0")))
            }
            Some(_) if self.strategy.is_layer_by_layer => Err(Error::input(
                "clip_norm needs all gradients before the first update, and layer_by_layer does \
                 not wait for them; leave out one of the two",
            )),
            _ => Ok(()),
        }
    }

    fn check_roles(&self) -> Result<()> {
        let Some(first) = self.tensors.first() else {
            return Err(Error::input("the model has no parameters; create its layers first"));
        };
        if let Some(what) = &self.empty_selection {
            return Err(Error::input(format_args!(
                "{what} selects no parameter that is still free; names look like '{}'",
                first.name()
            )));
        }
        if !self.tensors.iter().any(|tensor| tensor.role.is_trained()) {
            return Err(Error::input("every parameter is frozen or a buffer: nothing to train"));
        }
        for tensor in self.tensors.iter().filter(|tensor| tensor.parameter.dtype().is_float()) {
            let TensorRole::Trained { group } = tensor.role else { continue };
            let dtype = tensor.parameter.dtype();
            let optimizer = self.groups[group].optimizer.as_ref();
            if let Some(why) = optimizer.and_then(|optimizer| optimizer.unsupported_reason(dtype)) {
                return Err(Error::input(format_args!(
                    "parameter '{}' is {dtype}, and {why}",
                    tensor.name()
                )));
            }
        }
        Ok(())
    }

    /// Describes the parameters, groups and settings, which must be equal on all ranks.
    fn describe(&self, kind: &StrategyKind) -> TrainerDescription {
        let parameters = self.tensors.iter().map(|tensor| {
            let role = match tensor.role {
                UNSELECTED => String::new(),
                TensorRole::Trained { group } => {
                    format!(" in group '{}'", Text(&self.groups[group].name))
                }
                TensorRole::Frozen => " frozen".to_owned(),
                TensorRole::Buffer => " buffer".to_owned(),
            };
            let dtype = tensor.parameter.dtype();
            let shape = tensor.parameter.shape();
            // Ranks must agree on whether a tensor is on a device. A device rounds differently from
            // a CPU, so their copies would otherwise drift apart.
            let place = if tensor.is_on_device() { " on a device" } else { "" };
            let rows = match tensor.sparsity {
                Sparsity::Dense => "",
                Sparsity::Gradient => " with sparse gradients",
                Sparsity::Weights => " with sparse weights",
            };
            let codec = tensor.compression.map(|codec| format!(" with the compression {codec}"));
            let what = format!("{dtype}{shape:?}{place}{role}{rows}{}", codec.unwrap_or_default());
            (format!("parameter '{}'", tensor.name()), what)
        });
        let groups = self.groups.iter().enumerate().map(|(at, group)| {
            let optimizer = group.optimizer.as_ref().map_or("external".into(), Optimizer::describe);
            (format!("group {at} ('{}')", Text(&group.name)), optimizer)
        });
        let clip_norm = ("clip_norm", self.norm_max.map_or("off".into(), |norm| norm.to_string()));
        let schedule = ("schedule", self.schedule.map_or("off".into(), |one| format!("{one:?}")));
        let save_frozen = ("save_frozen", self.saves_frozen.to_string());
        let settings =
            self.strategy.describe(kind).into_iter().chain([clip_norm, schedule, save_frozen]);
        let settings = settings.map(|(name, value)| (format!("setting {name}"), value));
        parameters.chain(groups).chain(settings).collect()
    }
}
