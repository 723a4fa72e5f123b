//! EASGD, EAMSGD and Downpour: each rank trains its own copy of the model, and every so many steps
//! exchanges with the *centre*, a copy that the owners store. EASGD's paper calls that the center
//! variable.
//!
//! The owners only add. Under EASGD and EAMSGD, a rank reads the centre, works out once its *move*,
//! which is the amount to add to the centre, pushes the move, and subtracts that same move from its
//! own weights. So an exchange never changes the sum of the centre and all ranks' weights, however
//! exchanges overlap. Under all three algorithms, an exchange is computed in f32 for a model of 16
//! bits.

use bytemuck::{cast_slice, cast_slice_mut};

use super::elastic::{Algorithm, Elastic};
use super::meetings::Exchanges;
use super::{FetchedWeights, Strategy, StrategyRestore};
use crate::compute::optim::Real;
use crate::state::{Checkpoint, CheckpointWriter, PREFIX, Scope};
use crate::store_client::{Aggregation, PendingRequest, StoredTensor};
use crate::tensor::values::OwnedValues;
use crate::trainer::control::Activity;
use crate::trainer::model_tensor::TensorRole;
use crate::trainer::update::Apply;
use crate::trainer::{Model, Replica, Step};
use crate::{DType, Op, Reduction, Result};

/// The strategy in which each rank trains its own weights, and periodically exchanges changes with
/// the *centre*, a shared copy of the weights that the owners store.
///
/// Apart from `lookaheads`, each list either is empty or has one item for each trained tensor.
pub(super) struct LocalSgd {
    settings: Elastic,
    /// Nesterov's look-ahead factor for each parameter group: the model holds the weights plus this
    /// factor times the optimizer's velocity. It is 0 except for EAMSGD.
    lookaheads: Vec<f64>,
    centre: Vec<StoredTensor>,
    /// The values of `centre`, the shared weights, as this rank last received them.
    last_seen: Vec<OwnedValues>,
    /// The requests, not yet waited for, that add this rank's latest changes to the shared weights
    /// in `centre`.
    pushes: Vec<PendingRequest>,
    /// For Downpour, this rank's weights just after it last took the shared weights from `centre`.
    /// Its next push is the change since then.
    anchors: Vec<OwnedValues>,
}

impl LocalSgd {
    /// Stores the model's trained weights with the owners, as the shared copy `centre`. All ranks
    /// must call it.
    pub fn start<M: Model>(
        settings: Elastic,
        lookaheads: Vec<f64>,
        replica: &mut Replica<M>,
    ) -> Result<Self> {
        let Replica { bps, model, trained, .. } = replica;
        let aggregation =
            if settings.is_synchronous { Aggregation::Sum } else { Aggregation::Asynchronous };
        let mut centre = Vec::new();
        let mut loads = Vec::new();
        for trained in trained {
            let name = format!("centre.{}", trained.name());
            let values = trained.tensor.read(model)?.widened(None)?;
            let (stored, load) = StoredTensor::create_accumulator(bps, name, values, aggregation)?;
            centre.push(stored);
            loads.push(load);
        }
        let mut strategy = Self {
            settings,
            lookaheads,
            centre,
            last_seen: Vec::new(),
            pushes: Vec::new(),
            anchors: Vec::new(),
        };
        let loads = replica.store_first_values(&strategy.centre, loads)?;
        let values = loads.into_iter().map(PendingRequest::into_values).collect::<Result<_>>()?;
        strategy.start_from(values)?;
        Ok(strategy)
    }

    /// Notes that the shared weights in `centre` and this rank's weights are both these `values`.
    fn start_from(&mut self, values: Vec<OwnedValues>) -> Result<()> {
        if self.is_downpour() {
            self.anchors = OwnedValues::copy_all(&values)?;
        }
        self.last_seen = values;
        Ok(())
    }

    /// The steps in which this rank exchanges with the shared weights.
    pub fn exchanges(&self) -> Exchanges {
        let Elastic { period, is_synchronous, .. } = self.settings;
        Exchanges {
            first_step: if self.is_downpour() { period } else { 1 },
            period,
            is_synchronous,
        }
    }

    fn is_downpour(&self) -> bool {
        self.settings.algorithm == Algorithm::Downpour
    }

    /// Whether the owners' reply to a push has the new shared weights. Asynchronous EASGD and
    /// EAMSGD instead pull those weights before they push.
    fn pushes_bring_centre(&self) -> bool {
        self.settings.is_synchronous || self.is_downpour()
    }

    /// Starts to add `moves`, this rank's change for each trained tensor, to the shared weights in
    /// `centre`. With `None`, this rank joins a synchronous exchange and adds nothing.
    fn push(&mut self, moves: Option<Vec<OwnedValues>>) -> Result<()> {
        self.wait_for_pushes()?;
        let (reduction, buffers) = match moves {
            Some(moves) => (Reduction::from(Op::Sum), moves),
            None => (Op::Sum.without_data(), OwnedValues::copy_all(&self.last_seen)?),
        };
        for (stored, buffer) in self.centre.iter().zip(buffers) {
            let push = if self.pushes_bring_centre() {
                stored.push_pull(buffer, reduction.into())
            } else {
                stored.push(buffer, reduction.into())
            };
            self.pushes.push(push?);
        }
        Ok(())
    }

    /// Waits until the owners have added this rank's changes to the shared weights, and puts any
    /// new shared weights that have come back into `last_seen`.
    fn wait_for_pushes(&mut self) -> Result<()> {
        let bring_centre = self.pushes_bring_centre();
        for (last_seen, push) in self.last_seen.iter_mut().zip(self.pushes.drain(..)) {
            let values = push.into_values()?;
            if bring_centre {
                *last_seen = values;
            }
        }
        Ok(())
    }

    /// Updates `last_seen` to the current shared weights. Synchronous ranks need no pull, since
    /// their last exchange returned those weights.
    fn refresh_centre(&mut self) -> Result<()> {
        let mut pulls = Vec::new();
        if !self.settings.is_synchronous {
            pulls = self.centre.iter().map(StoredTensor::pull).collect::<Result<_>>()?;
        }
        self.wait_for_pushes()?;
        for (last_seen, pull) in self.last_seen.iter_mut().zip(pulls) {
            *last_seen = pull.into_values()?;
        }
        Ok(())
    }

    /// Returns whether an exchange with the shared weights in `centre` is due at this count of
    /// steps. If so, a synchronous rank first tells the ranks that have run out of batches, which
    /// must join the exchange. A job that survives losses has no such ranks.
    fn begin_exchange<M: Model>(&self, replica: &mut Replica<M>) -> Result<bool> {
        let is_due = replica.steps.is_multiple_of(self.settings.period);
        if is_due && self.settings.is_synchronous && !replica.survives_losses() {
            replica.exchange_control(Activity::Stepping)?;
            replica.check_shares()?;
        }
        Ok(is_due)
    }

    /// Makes a step of EASGD or EAMSGD. Once in a period, the step also moves
    /// `alpha * (weights - shared weights)` from this rank's weights to the shared ones. That term
    /// and the gradient are both taken at the weights from before the step.
    fn elastic_step<M: Model>(
        &mut self,
        replica: &mut Replica<M>,
        apply: Apply<'_, M>,
    ) -> Result<Step> {
        if !self.begin_exchange(replica)? {
            return replica.step_alone(apply);
        }
        self.refresh_centre()?;
        let alpha = self.settings.alpha_among(replica.bps.size());
        let mut moves = Vec::new();
        for (trained, centre) in replica.trained.iter().zip(&self.last_seen) {
            let mut moved = trained.wide_weights(&mut replica.model)?;
            let lookahead = self.lookaheads[trained.group];
            if lookahead > 0.0
                && let Some(velocity) = trained.slot.part("momentum")?
            {
                let velocity = velocity.as_values().as_bytes();
                combine(&mut moved, velocity, |ahead, velocity| ahead - lookahead * velocity);
            }
            combine(&mut moved, centre.bytes(), |weight, centre| alpha * (weight - centre));
            moves.push(moved);
        }
        self.push(Some(OwnedValues::copy_all(&moves)?))?;

        let step = replica.step_alone(apply)?;
        for (trained, moved) in replica.trained.iter_mut().zip(moves) {
            let mut weights = trained.wide_weights(&mut replica.model)?;
            combine(&mut weights, moved.bytes(), |weight, moved| weight - moved);
            trained.set_wide_weights(&mut replica.model, weights)?;
        }
        Ok(step)
    }

    /// Adds to the shared weights in `centre` the change in this rank's weights since its last
    /// exchange, and makes the result this rank's weights.
    fn downpour_exchange<M: Model>(&mut self, replica: &mut Replica<M>) -> Result<()> {
        let mut moves = Vec::new();
        for (trained, anchor) in replica.trained.iter().zip(&self.anchors) {
            let mut moved = trained.wide_weights(&mut replica.model)?;
            combine(&mut moved, anchor.bytes(), |weight, anchor| weight - anchor);
            moves.push(moved);
        }
        self.push(Some(moves))?;
        self.wait_for_pushes()?;
        self.anchors = OwnedValues::copy_all(&self.last_seen)?;
        for (trained, centre) in replica.trained.iter_mut().zip(&self.last_seen) {
            trained.set_wide_weights(&mut replica.model, centre.copy()?)?;
        }
        Ok(())
    }

    /// Gives synchronous ranks that have all run out of batches the same count of steps. If any
    /// rank still has accumulated batches, all ranks take one more step, since that step may
    /// exchange with the shared weights, which needs every rank.
    fn align_steps<M: Model>(
        &mut self,
        replica: &mut Replica<M>,
        apply: Apply<'_, M>,
    ) -> Result<()> {
        replica.steps = *replica.control.steps().end() as u64;
        let mut batches = replica.accumulated.batches as i64;
        replica.bps.push_pull("batches left", &mut batches, Op::Max)?;
        if batches > 0 {
            self.step(replica, apply)?;
        }
        Ok(())
    }
}

impl<M: Model> Strategy<M> for LocalSgd {
    fn step(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<Step> {
        if !self.is_downpour() {
            return self.elastic_step(replica, apply);
        }
        let step = replica.step_alone(apply)?;
        // Downpour computes the next gradient at the shared weights, so a rank exchanges with them
        // at the end of this step, and not at the start of the next.
        if self.begin_exchange(replica)? {
            self.downpour_exchange(replica)?;
        }
        Ok(step)
    }

    fn join_step(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        if !self.settings.is_synchronous {
            return Ok(());
        }
        replica.check_shares()?;
        match replica.control.activity() {
            Activity::Stepping => self.push(None),
            _ => self.align_steps(replica, apply),
        }
    }

    fn finish_epoch(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        if self.settings.is_synchronous {
            return replica.join_until_all_finish(self, apply);
        }
        if replica.accumulated.batches > 0 {
            self.step(replica, apply)?;
        }
        Ok(())
    }

    fn finish_training(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        // Under Downpour, the shared weights in `centre` lack each rank's steps since its last
        // exchange. An asynchronous rank adds those steps before it waits for the other ranks.
        // Synchronous ranks first wait for each other, in `finish_epoch`, and then add them.
        self.finish_epoch(replica, apply)?;
        self.push_unsent(replica)?;
        if !self.settings.is_synchronous {
            replica.join_until_all_finish(self, apply)?;
        }
        let weights = self.fetch_weights(replica)?;
        if self.is_downpour() {
            self.anchors = OwnedValues::copy_all(&self.last_seen)?;
        }
        replica.adopt_trained_model(weights)
    }

    fn push_unsent(&mut self, replica: &mut Replica<M>) -> Result<()> {
        if self.is_downpour() { self.downpour_exchange(replica) } else { Ok(()) }
    }

    fn take_shared_weights(&mut self, replica: &mut Replica<M>) -> Result<()> {
        self.wait_for_pushes()?;
        let pulls = self.centre.iter().map(StoredTensor::pull).collect::<Result<Vec<_>>>()?;
        self.start_from(
            pulls.into_iter().map(PendingRequest::into_values).collect::<Result<_>>()?,
        )?;
        for (trained, centre) in replica.trained.iter_mut().zip(&self.last_seen) {
            trained.set_wide_weights(&mut replica.model, centre.copy()?)?;
        }
        Ok(())
    }

    fn quiesce(&mut self) -> Result<()> {
        self.wait_for_pushes()
    }

    fn fetch_weights(&mut self, _: &Replica<M>) -> Result<FetchedWeights> {
        self.refresh_centre()?;
        Ok(OwnedValues::copy_all(&self.last_seen)?.into_iter().enumerate().collect())
    }

    fn save(&self, replica: &mut Replica<M>, writer: &mut CheckpointWriter<'_>) -> Result<()> {
        replica.save_tensors(writer, Scope::PerRank, |_| true)?;
        replica.save_optimizer_states(writer, Scope::PerRank)?;
        for (trained, anchor) in replica.trained.iter().zip(&self.anchors) {
            writer.add_flat(Scope::PerRank, &anchor_name(trained.name()), anchor.as_values())?;
        }
        // Under the trained parameters' own names, the checkpoint has the shared weights in `centre`.
        let scope = Scope::Replicated;
        for (trained, stored) in replica.trained.iter().zip(&self.centre) {
            let parameter = &trained.tensor.parameter;
            let wide = match writer.is_listing() {
                true => OwnedValues::EMPTY,
                false => stored.pull_together()?.into_values()?,
            };
            if parameter.dtype().is_narrow() {
                let (name, shape) = (centre_name(parameter.name()), [stored.layout.len]);
                writer.add(scope, &name, DType::F32, &shape, |sink| sink(wide.bytes()))?;
            }
            writer.add(scope, parameter.name(), parameter.dtype(), parameter.shape(), |sink| {
                sink(wide.converted(parameter.dtype())?.bytes())
            })?;
        }
        Ok(())
    }

    fn load(
        &mut self,
        replica: &Replica<M>,
        checkpoint: &mut Checkpoint,
    ) -> Result<StrategyRestore<'_, M>> {
        let mut centre = Vec::new();
        for (at, saved) in
            replica.take_tensors(checkpoint, Scope::Replicated, TensorRole::is_trained)?
        {
            centre.push(if saved.layout.dtype.is_narrow() {
                let name = centre_name(replica.tensors[at].parameter.name());
                checkpoint.take_flat(Scope::Replicated, &name, saved.layout.widened())?
            } else {
                saved
            });
        }
        let has_own_state = checkpoint.saved_ranks() == replica.bps.size();
        let (mut own_tensors, mut states, mut anchors) = (Vec::new(), Vec::new(), Vec::new());
        if has_own_state {
            own_tensors = replica.take_tensors(checkpoint, Scope::PerRank, |_| true)?;
            states = replica.take_optimizer_states(checkpoint, Scope::PerRank)?;
            for (trained, old) in replica.trained.iter().zip(&self.anchors) {
                let name = anchor_name(trained.name());
                anchors.push(checkpoint.take_flat(Scope::PerRank, &name, old.layout())?);
            }
        }
        let apply = move |replica: &mut Replica<M>, checkpoint: &Checkpoint| {
            let centre = centre.iter().map(|saved| checkpoint.read(saved));
            let centre = centre.collect::<Result<Vec<_>>>()?;
            for ((trained, stored), values) in
                replica.trained.iter().zip(&mut self.centre).zip(&centre)
            {
                let weights = values.copy()?.converted(trained.tensor.parameter.dtype())?;
                trained.tensor.write(&mut replica.model, weights.as_values())?;
                stored.restore(values.copy()?, Vec::new())?;
            }
            self.start_from(centre)?;
            if !has_own_state {
                return replica.reset_optimizer_states();
            }
            replica.restore_tensors(checkpoint, &own_tensors)?;
            replica.restore_optimizer_states(checkpoint, &states)?;
            let mut anchors = self.anchors.iter_mut().zip(anchors);
            anchors.try_for_each(|(anchor, saved)| checkpoint.read_into(&saved, anchor.bytes_mut()))
        };
        let restart_note =
            (!has_own_state).then_some(" from the centre, with a fresh optimizer, and");
        Ok(StrategyRestore { apply: Box::new(apply), restart_note })
    }

    fn checkpoint_kind(&self) -> String {
        format!("trainer with {}", self.settings.name())
    }
}

/// The name in a checkpoint of a 16-bit parameter's shared f32 weights, `LocalSgd::centre`.
fn centre_name(parameter: &str) -> String {
    format!("{PREFIX}centre/{parameter}")
}

fn anchor_name(parameter: &str) -> String {
    format!("{PREFIX}anchor/{parameter}")
}

/// Sets `own[i] = formula(own[i], other[i])` for every element. The two buffers are both f32 or
/// both f64.
fn combine(own: &mut OwnedValues, other: &[u8], formula: impl Fn(f64, f64) -> f64) {
    fn combine<R: Real>(own: &mut [u8], other: &[u8], formula: impl Fn(f64, f64) -> f64) {
        let pairs = cast_slice_mut::<_, R>(own).iter_mut().zip(cast_slice::<_, R>(other));
        pairs.for_each(|(own, &other)| *own = R::of(formula((*own).into(), other.into())));
    }
    match own.layout().dtype {
        DType::F64 => combine::<f64>(own.bytes_mut(), other, formula),
        _ => combine::<f32>(own.bytes_mut(), other, formula),
    }
}
