//! Training with a parameter server: gradients go to the owners, which run the optimizer, and the
//! new weights come back.

use super::{FetchedWeights, Strategy, StrategyRestore};
use crate::compute::optim::Rates;
use crate::state::{Checkpoint, CheckpointWriter, SavedStoredTensor};
use crate::store_client::{Aggregation, Rows, StalenessClock, StoredTensor};
use crate::trainer::control::Activity;
use crate::trainer::model_tensor::Sparsity;
use crate::trainer::trained_tensor::{StepCounts, TrainedTensor};
use crate::trainer::update::Apply;
use crate::trainer::{Model, Replica, Step};
use crate::{KVStore, Op, Result, Tensor, Values};

/// The strategy in which the owners keep the weights and run the optimizer.
pub(super) struct OnStore {
    /// The stored weights of each trained tensor.
    weights: Vec<StoredTensor>,
    aggregation: Aggregation,
    /// Counts this rank's steps, if the store limits how far a rank may run ahead of the slowest.
    clock: Option<StalenessClock>,
}

/// How much this rank's gradients count in one update of the store, and which tensors that update
/// changes.
struct UpdateShare<'a> {
    /// The weight of this rank's gradients in the average: its number of samples, or 1 on an
    /// asynchronous store. `total_weight` is the sum over the ranks in the update.
    weight: f64,
    total_weight: f64,
    /// For each trained tensor, 1 if the update has a gradient for it from any rank.
    present: &'a [u8],
}

impl OnStore {
    /// Gives the owners the model's trained weights. All ranks must call it.
    pub fn start<M: Model>(store: &KVStore, sums: bool, replica: &mut Replica<M>) -> Result<Self> {
        let Replica { bps, model, trained, groups, .. } = replica;
        let synchronous = if sums { Aggregation::Sum } else { Aggregation::Average };
        let aggregation = if store.is_async() { Aggregation::Asynchronous } else { synchronous };
        let mut weights = Vec::new();
        let mut loads = Vec::new();
        for TrainedTensor { tensor, group, .. } in trained {
            let name = format!("weight.{}", tensor.parameter.name());
            let optimizer = groups[*group].optimizer.as_ref();
            let (stored, load) =
                StoredTensor::create(bps, name, tensor.read(model)?, optimizer, aggregation)?;
            weights.push(stored.with_compression(tensor.compression.unwrap_or_default()));
            loads.push(load);
        }
        let loads = replica.store_first_values(&weights, loads)?;
        loads.iter().try_for_each(|load| load.wait().map(drop))?;
        let clock = store.clocks().map(|clocks| clocks.add(&replica.bps, "steps")).transpose()?;
        Ok(Self { weights, aggregation, clock })
    }

    fn is_async(&self) -> bool {
        self.aggregation == Aggregation::Asynchronous
    }

    /// Makes a step on an asynchronous store, with this rank's gradients alone.
    fn step_async<M: Model>(&mut self, replica: &mut Replica<M>) -> Result<Step> {
        replica.step_alone(&mut |replica, gradient_scale| {
            if let Some(clock) = &self.clock {
                clock.wait_for_turn()?;
            }
            let contribution =
                UpdateShare { weight: 1.0, total_weight: 1.0, present: &own_present(replica) };
            self.push_and_pull(replica, contribution, gradient_scale)
        })
    }

    /// Makes a step on a synchronous store. An update that the owners have made cannot be taken
    /// back, so the ranks first agree on the learning rates, and on whether to step at all. A rank
    /// that has run out of batches calls it too, with `is_stepping` false.
    fn step_sync<M: Model>(&mut self, replica: &mut Replica<M>, is_stepping: bool) -> Result<Step> {
        let samples = replica.pack_own_gradients()?;
        let mut counts = StepCounts { samples, ..StepCounts::default() };
        let sums = replica.unpack_squares()?;
        for (trained, sum) in replica.trained.iter().filter(|one| one.has_gradient).zip(sums) {
            counts.add_gradient(sum, trained.squares_safe(replica.bps.size()));
        }
        let mut present = own_present(replica);
        let status = is_stepping.then(|| replica.status(Activity::Stepping));
        let mut batch = replica.bps.batch();
        if let Some(status) = status {
            replica.control.add_to(&mut batch, status, &replica.groups)?;
        }
        batch.push_pull("present", &mut present, Op::Max)?;
        counts.add_to(&mut batch)?;
        replica.buffers.add_to(&mut batch, &mut replica.model)?;
        replica.loss.add_to(&mut batch)?;
        batch.run()?;
        replica.check_steps()?;
        replica.check_shares()?;
        replica.adopt_rates(is_stepping);
        replica.schedule.fix_factor(replica.steps);

        if counts.samples == 0.0 {
            replica.buffers.adopt(&mut replica.model)?;
            return Ok(Step::Empty);
        }
        if counts.unsafe_gradients > 0.0 {
            replica.steps += 1;
            return replica.skip("some rank's gradient, or the sum that it would make,");
        }
        if counts.gradients == 0.0 {
            replica.warn_of_no_gradients();
        }
        let contribution =
            UpdateShare { weight: samples, total_weight: counts.samples, present: &present };
        self.push_and_pull(replica, contribution, 1.0)?;
        replica.steps += 1;
        for (trained, present) in replica.trained.iter_mut().zip(present) {
            trained.has_had_gradient |= present != 0;
        }
        replica.note_applied_step();
        replica.buffers.adopt(&mut replica.model)?;
        Ok(Step::Stored { samples: counts.samples as usize })
    }

    /// Pushes the gradients, which `TrainedTensor::pack` has converted for sending, and gives the
    /// model the new weights once all have arrived.
    fn push_and_pull<M: Model>(
        &mut self,
        replica: &mut Replica<M>,
        contribution: UpdateShare<'_>,
        gradient_scale: f64,
    ) -> Result<()> {
        let sums = self.aggregation == Aggregation::Sum;
        let row_scale = if sums { 1.0 } else { contribution.weight / contribution.total_weight };
        let mut row_pushes = Vec::new();
        let mut pulls = Vec::new();
        let mut batch = replica.bps.batch();
        for (at, trained) in replica.trained.iter_mut().enumerate() {
            let stored = &mut self.weights[at];
            let learning_rate = replica.schedule.rate_of(&replica.groups[trained.group]);
            stored.set_rates(Rates { learning_rate, gradient_scale });
            if trained.tensor.sparsity == Sparsity::Dense && stored.survives_losses() {
                let request = match trained.has_gradient {
                    true => {
                        let options = trained.reduction(contribution.weight, true).into();
                        stored.push_pull(trained.slot.read(1.0)?.into_owned()?, options)?
                    }
                    false => stored.pull()?,
                };
                pulls.push((at, request));
                continue;
            }
            if trained.tensor.sparsity == Sparsity::Dense {
                // The owners' reply, which has the new weights, overwrites the gradient's memory.
                if stored.is_async() && !trained.has_gradient {
                    stored.pull_in(&mut batch, trained.priority, trained.slot.memory())?;
                } else {
                    let options =
                        trained.reduction(contribution.weight, trained.has_gradient).into();
                    stored.push_pull_in(&mut batch, options, None, trained.slot.memory())?;
                }
                continue;
            }
            if contribution.present[at] != 0 {
                let gradient =
                    trained.has_gradient.then(|| trained.slot.read(row_scale)).transpose()?;
                let empty = Values::of_bytes(stored.layout.dtype, &[]);
                let gradient = gradient.as_ref().map_or(empty, |gradient| gradient.as_values());
                let (rows, values) = Rows::non_zero(gradient, trained.tensor.row_len())?;
                let rows = stored.prepare_rows(&rows, &values)?;
                row_pushes.push(stored.push_rows(rows, trained.priority)?);
            }
            if trained.tensor.sparsity == Sparsity::Gradient {
                let pull = if stored.is_async() { stored.pull() } else { stored.pull_together() };
                pulls.push((at, pull?));
            }
        }
        let outcomes = if batch.is_empty() { Vec::new() } else { batch.run()? };
        row_pushes.iter().try_for_each(|push| push.wait().map(drop))?;
        let pulled = pulls.into_iter().map(|(at, pull)| Ok((at, pull.into_values()?)));
        let pulled = pulled.collect::<Result<Vec<_>>>()?;

        let Replica { trained, model, .. } = replica;
        // If a tensor's values cannot be accessed, fail before any tensor has changed.
        trained.iter().try_for_each(|trained| trained.tensor.check_values(model))?;
        for (at, values) in pulled {
            trained[at].tensor.write(model, values.as_values())?;
        }
        let dense = trained.iter_mut().filter(|trained| trained.tensor.sparsity == Sparsity::Dense);
        for (trained, outcome) in dense.zip(outcomes) {
            if outcome.contributors() > 0 {
                trained.slot.install(&trained.tensor, model)?;
            }
        }
        Ok(())
    }
}

/// For each trained tensor, 1 if this rank has a gradient for it.
fn own_present<M: Model>(replica: &Replica<M>) -> Vec<u8> {
    replica.trained.iter().map(|trained| trained.has_gradient.into()).collect()
}

/// A trainer on a store always has built-in optimizers, which the owners run, so `apply` goes
/// unused.
impl<M: Model> Strategy<M> for OnStore {
    fn step(&mut self, replica: &mut Replica<M>, _: Apply<'_, M>) -> Result<Step> {
        if self.is_async() { self.step_async(replica) } else { self.step_sync(replica, true) }
    }

    fn join_step(&mut self, replica: &mut Replica<M>, _: Apply<'_, M>) -> Result<()> {
        if !self.is_async() {
            self.step_sync(replica, false)?;
        }
        Ok(())
    }

    fn finish_epoch(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        if !self.is_async() {
            return replica.join_until_all_finish(self, apply);
        }
        if replica.accumulated.batches > 0 {
            self.step_async(replica)?;
        }
        self.clock.as_ref().map_or(Ok(()), StalenessClock::pause)
    }

    fn finish_training(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        if self.is_async() && replica.accumulated.batches > 0 {
            self.step_async(replica)?;
        }
        replica.join_until_all_finish(self, apply)?;
        let weights = self.fetch_weights(replica)?;
        replica.adopt_trained_model(weights)
    }

    fn quiesce(&mut self) -> Result<()> {
        self.clock.as_ref().map_or(Ok(()), StalenessClock::restart_all)
    }

    fn fetch_weights(&mut self, replica: &Replica<M>) -> Result<FetchedWeights> {
        let mut pulls = Vec::new();
        for (at, trained) in replica.trained.iter().enumerate() {
            if self.is_async() || trained.tensor.sparsity == Sparsity::Weights {
                pulls.push((at, self.weights[at].pull()?));
            }
        }
        pulls.into_iter().map(|(at, pull)| Ok((at, pull.into_values()?))).collect()
    }

    fn save(&self, replica: &mut Replica<M>, writer: &mut CheckpointWriter<'_>) -> Result<()> {
        for (trained, stored) in replica.trained.iter().zip(&self.weights) {
            writer.add_stored(trained.name(), trained.tensor.parameter.shape(), stored)?;
        }
        Ok(())
    }

    fn load(
        &mut self,
        replica: &Replica<M>,
        checkpoint: &mut Checkpoint,
    ) -> Result<StrategyRestore<'_, M>> {
        let saved = replica.trained.iter().zip(&self.weights).map(|(trained, stored)| {
            checkpoint.take_stored(trained.name(), trained.tensor.parameter.shape(), stored)
        });
        let saved: Vec<SavedStoredTensor> = saved.collect::<Result<_>>()?;
        let apply = move |replica: &mut Replica<M>, checkpoint: &Checkpoint| {
            for ((trained, stored), saved) in
                replica.trained.iter().zip(&mut self.weights).zip(saved)
            {
                let weights = checkpoint.read(&saved.value)?;
                trained.tensor.write(&mut replica.model, weights.as_values())?;
                checkpoint.restore_stored(&saved, weights, stored)?;
            }
            Ok(())
        };
        Ok(StrategyRestore { apply: Box::new(apply), restart_note: None })
    }

    fn stored_weights(&self) -> Option<&[StoredTensor]> {
        Some(&self.weights)
    }
}
