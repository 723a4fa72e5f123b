//! Synchronous data parallelism with a sharded optimizer, which is stage 1 of ZeRO.
//!
//! Each rank keeps the optimizer's state for its shards alone. A step reduces each shard's gradient
//! to that rank, which makes the update and broadcasts the new weights. Those two exchanges are a
//! reduce-scatter and an all-gather of the whole model, and the result has the bits of `replicated`.
//!
//! The new weights travel in the gradient's memory, and reach the model only once all have come. So
//! a failure leaves the model whole.

use super::{Strategy, StrategyOptions};
use crate::compute::optim::Rates;
use crate::runtime::Call;
use crate::state::Shard;
use crate::trainer::control::Activity;
use crate::trainer::slot::GradientSlot;
use crate::trainer::update::Apply;
use crate::trainer::{Model, Replica, Step};
use crate::{Op, Result};

/// The strategy in which every rank keeps the same weights, and updates its own shards of them.
pub(super) struct Sharded {
    /// The ranks compare their parameters after every so many steps, or never if it is 0.
    drift_check_interval: u64,
    /// For each shard of each trained tensor, the names of its two exchanges.
    names: Vec<Vec<ExchangeNames>>,
}

struct ExchangeNames {
    gradient: String,
    weights: String,
}

impl Sharded {
    pub fn new<M: Model>(options: &StrategyOptions, replica: &Replica<M>) -> Self {
        let names = replica.trained.iter().map(|trained| {
            let names_of = |shard: &Shard| {
                let name = format!("{}@{}", trained.name(), shard.rank);
                ExchangeNames {
                    gradient: format!("gradient.{name}"),
                    weights: format!("weights.{name}"),
                }
            };
            trained.shards.iter().map(names_of).collect()
        });
        Self { drift_check_interval: options.drift_check_interval, names: names.collect() }
    }

    /// Makes a step. A rank that has run out of batches calls it too, with `is_stepping` false.
    fn make_step<M: Model>(&self, replica: &mut Replica<M>, is_stepping: bool) -> Result<Step> {
        let samples = self.scatter_gradients(replica, is_stepping)?;
        replica.adopt_rates(is_stepping);
        let squares = if samples > 0.0 { sums_of_squares(replica)? } else { Vec::new() };
        let step =
            replica.apply_or_skip_by(samples, &squares, &mut |replica, gradient_scale| {
                update_own_shards(replica, gradient_scale)?;
                // The step has been counted, but a failure here leaves the weights of the step before.
                self.gather_weights(replica).inspect_err(|_| replica.steps -= 1)
            })?;
        if replica.steps.is_multiple_of(self.drift_check_interval) && step != Step::Empty {
            replica.check_drift(self.drift_check_interval)?;
        }
        Ok(step)
    }

    /// Reduces each shard's gradient to its rank, notes which tensors have a gradient, and returns
    /// the number of samples over all ranks.
    fn scatter_gradients<M: Model>(
        &self,
        replica: &mut Replica<M>,
        is_stepping: bool,
    ) -> Result<f64> {
        let own_samples = std::mem::take(&mut replica.accumulated).samples;
        let status = is_stepping.then(|| replica.status(Activity::Stepping));
        let mut batch = replica.bps.batch();
        if let Some(status) = status {
            replica.control.add_to(&mut batch, status, &replica.groups)?;
        }
        for (trained, names) in replica.trained.iter_mut().zip(&self.names) {
            let has_data = trained.pack(own_samples)?;
            let op = trained.reduction(own_samples, has_data);
            let memories = trained.slot.shard_memories(&trained.shards)?;
            for ((memory, shard), names) in memories.into_iter().zip(&trained.shards).zip(names) {
                batch.add_in_place(
                    &names.gradient,
                    Call::Reduce { op, root: shard.rank },
                    memory,
                )?;
            }
        }
        replica.buffers.add_to(&mut batch, &mut replica.model)?;
        replica.loss.add_to(&mut batch)?;
        let outcomes = batch.run()?;
        replica.check_steps()?;
        replica.check_shares()?;

        let mut at = usize::from(is_stepping);
        let samples = outcomes[at].weight();
        for trained in &mut replica.trained {
            trained.has_gradient = outcomes[at].contributors() > 0;
            at += trained.shards.len();
        }
        Ok(samples)
    }

    /// Broadcasts each shard's new weights from its rank, and then gives them to the model.
    fn gather_weights<M: Model>(&self, replica: &mut Replica<M>) -> Result<()> {
        let mut batch = replica.bps.batch();
        let tensors = replica.trained.iter_mut().zip(&self.names);
        for (trained, names) in tensors.filter(|(trained, _)| trained.has_gradient) {
            let memories = trained.slot.shard_memories(&trained.shards)?;
            for ((memory, shard), names) in memories.into_iter().zip(&trained.shards).zip(names) {
                batch.add_in_place(&names.weights, Call::Broadcast { root: shard.rank }, memory)?;
            }
        }
        batch.run()?;
        let mut updated = replica.trained.iter_mut().filter(|trained| trained.has_gradient);
        updated.try_for_each(|trained| trained.slot.install(&trained.tensor, &mut replica.model))
    }
}

/// Returns the sum of the squares of each reduced gradient that the step has. Each rank adds up the
/// blocks of its shards. An all-reduce then fills in the other ranks' blocks, and adds only zeros to
/// them, so the sums have the bits that one rank would get.
fn sums_of_squares<M: Model>(replica: &mut Replica<M>) -> Result<Vec<f64>> {
    let present = replica.trained.iter_mut().filter(|trained| trained.has_gradient);
    let by_tensor = GradientSlot::own_block_sums(present.map(|trained| &mut trained.slot))?;
    let mut all = by_tensor.concat();
    replica.bps.push_pull("squares", &mut all, Op::Sum)?;
    let mut all = all.into_iter();
    Ok(by_tensor.iter().map(|own| all.by_ref().take(own.len()).sum()).collect())
}

fn update_own_shards<M: Model>(replica: &mut Replica<M>, gradient_scale: f64) -> Result<()> {
    for trained in replica.trained.iter_mut().filter(|trained| trained.has_gradient) {
        let group = &replica.groups[trained.group];
        let rates = Rates { learning_rate: replica.schedule.rate_of(group), gradient_scale };
        if let Some(optimizer) = &group.optimizer {
            trained.slot.update_shard(&trained.tensor, &mut replica.model, optimizer, rates)?;
        }
    }
    Ok(())
}

/// A sharded trainer always has built-in optimizers, so `apply` goes unused.
impl<M: Model> Strategy<M> for Sharded {
    fn step(&mut self, replica: &mut Replica<M>, _: Apply<'_, M>) -> Result<Step> {
        self.make_step(replica, true)
    }

    fn join_step(&mut self, replica: &mut Replica<M>, _: Apply<'_, M>) -> Result<()> {
        self.make_step(replica, false).map(drop)
    }

    fn finish_epoch(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        replica.join_until_all_finish(self, apply)?;
        replica.check_drift(self.drift_check_interval)
    }

    fn end_sampled_epoch(&mut self, replica: &mut Replica<M>, _: Apply<'_, M>) -> Result<()> {
        replica.check_drift(self.drift_check_interval)
    }

    fn finish_training(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        replica.join_until_all_finish(self, apply)?;
        replica.adopt_trained_model(Vec::new())
    }
}
