//! Synchronous data parallelism: the gradients are all-reduced, and every rank makes the same
//! update.
//!
//! A gradient is sent either in the step's `Batch` of collectives, which borrows it, or in a
//! background all-reduce of its own, which can start before the step and end after it. The ranks
//! need not choose alike.

use super::{Strategy, StrategyOptions, StrategyRestore};
use crate::compute::codec::StepSize;
use crate::compute::optim::Rates;
use crate::state::{Checkpoint, CheckpointWriter, Scope};
use crate::trainer::control::Activity;
use crate::trainer::model_tensor::TensorRole;
use crate::trainer::trained_tensor::StepCounts;
use crate::trainer::update::Apply;
use crate::trainer::{Model, Replica, Step};
use crate::{Outcome, Result};

/// The strategy in which every rank keeps the same weights and runs the optimizer.
pub(super) struct Replicated {
    /// The ranks compare their parameters after every so many steps, or never if it is 0.
    drift_check_interval: u64,
    /// This rank's counts of samples and gradients for the coming step. `None` unless
    /// `layer_by_layer` is on, under which these counts decide whether a step may return before its
    /// all-reduces have ended.
    counts: Option<StepCounts>,
}

impl Replicated {
    pub fn new(options: &StrategyOptions) -> Self {
        Self {
            drift_check_interval: options.drift_check_interval,
            counts: options.is_layer_by_layer.then(StepCounts::default),
        }
    }

    /// All-reduces the gradients. It then applies the update, leaves it for the next forward pass,
    /// or skips it if a gradient is not finite. A rank that has run out of batches calls it too,
    /// with `is_stepping` false.
    fn exchange_and_update<M: Model>(
        &mut self,
        replica: &mut Replica<M>,
        is_stepping: bool,
        apply: Apply<'_, M>,
    ) -> Result<Step> {
        let batched = self.exchange(replica, is_stepping)?;
        let checks_drift = (replica.steps + 1).is_multiple_of(self.drift_check_interval);
        if let Some(counts) = self.counts.as_mut().map(std::mem::take)
            && counts.is_sure_to_apply()
            && is_stepping
            && !checks_drift
        {
            replica.adopt_rates(is_stepping);
            return replica.defer_updates(counts.samples);
        }
        let samples = collect_all(replica, batched)?;
        replica.adopt_rates(is_stepping);
        let step = replica.apply_or_skip(samples, apply)?;
        if checks_drift && step != Step::Empty {
            replica.check_drift(self.drift_check_interval)?;
        }
        Ok(step)
    }

    /// Broadcasts the model's buffers, and all-reduces every gradient that `push` has not already
    /// sent. It waits for the collectives that it puts into a `Batch`, and not for all-reduces in
    /// the background. Returns the outcomes of that `Batch`, with any gradients' outcomes first.
    fn exchange<M: Model>(
        &mut self,
        replica: &mut Replica<M>,
        is_stepping: bool,
    ) -> Result<Vec<Outcome>> {
        let samples = std::mem::take(&mut replica.accumulated).samples;
        if !is_stepping {
            // The `ControlTensor` has been all-reduced already, and has the learning rates of the
            // ranks that step.
            replica.adopt_rates(is_stepping);
        }
        for at in 0..replica.trained.len() {
            set_step_size(replica, at);
        }
        let status = is_stepping.then(|| replica.status(Activity::Stepping));
        let mut batch = replica.bps.batch();
        if let Some(status) = status {
            replica.control.add_to(&mut batch, status, &replica.groups)?;
        }
        let unsent = replica.trained.iter_mut().filter(|trained| !trained.is_in_flight);
        if let Some(counts) = &mut self.counts {
            for trained in unsent {
                trained.send(&replica.bps, samples, Some(counts))?;
            }
            counts.samples = samples;
            counts.add_to(&mut batch)?;
        } else {
            for trained in unsent {
                trained.add_to(&mut batch, samples)?;
            }
        }
        replica.buffers.add_to(&mut batch, &mut replica.model)?;
        replica.loss.add_to(&mut batch)?;
        let mut outcomes = batch.run()?;
        if is_stepping {
            // Drop the outcome of the `ControlTensor`'s all-reduce, which precedes the gradients'.
            outcomes.remove(0);
        }
        replica.check_steps()?;
        replica.check_shares()?;
        Ok(outcomes)
    }
}

/// Tells a tensor's compression the learning rate and gradient scale of the coming step. With
/// clipping or the user's own optimizer, only the learning rate is known.
pub(super) fn set_step_size<M: Model>(replica: &mut Replica<M>, at: usize) {
    let trained = &mut replica.trained[at];
    let group = &replica.groups[trained.group];
    replica.schedule.fix_factor(replica.steps);
    let rates = Rates { learning_rate: replica.schedule.rate_of(group), gradient_scale: 1.0 };
    trained.set_step_size(match &group.optimizer {
        Some(optimizer) if replica.norm_max.is_none() => optimizer.step_size(rates),
        _ => StepSize::of_rate(rates.learning_rate),
    });
}

/// Waits for the background all-reduces, and notes which tensors have a gradient. `batched` has the
/// outcomes of the gradients that were all-reduced in the step's `Batch` instead. Returns the
/// number of samples over all ranks.
fn collect_all<M: Model>(replica: &mut Replica<M>, batched: Vec<Outcome>) -> Result<f64> {
    let mut batched = batched.into_iter();
    let mut samples = 0.0;
    for trained in &mut replica.trained {
        let outcome = trained.collect()?.or_else(|| batched.next());
        let outcome = outcome.expect("a gradient travels in the background or in the batch");
        trained.has_gradient = outcome.contributors() > 0;
        samples = outcome.weight();
    }
    Ok(samples)
}

impl<M: Model> Strategy<M> for Replicated {
    fn step(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<Step> {
        self.exchange_and_update(replica, true, apply)
    }

    fn join_step(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        self.exchange_and_update(replica, false, apply).map(drop)
    }

    fn finish_epoch(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        replica.join_until_all_finish(self, apply)?;
        replica.check_drift(self.drift_check_interval)
    }

    fn end_sampled_epoch(&mut self, replica: &mut Replica<M>, _: Apply<'_, M>) -> Result<()> {
        replica.apply_all_deferred()?;
        replica.check_drift(self.drift_check_interval)
    }

    fn finish_training(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        replica.join_until_all_finish(self, apply)?;
        replica.adopt_trained_model(Vec::new())
    }

    fn send_early(&mut self, replica: &mut Replica<M>, at: usize, samples: f64) -> Result<()> {
        set_step_size(replica, at);
        replica.trained[at].send(&replica.bps, samples, self.counts.as_mut())
    }
}

/// Adds the weights that all ranks have, the optimizer's state and any residuals to a checkpoint.
pub(super) fn save<M: Model>(
    replica: &mut Replica<M>,
    writer: &mut CheckpointWriter<'_>,
) -> Result<()> {
    replica.save_tensors(writer, Scope::Replicated, TensorRole::is_trained)?;
    replica.save_optimizer_states(writer, Scope::Replicated)?;
    for trained in &replica.trained {
        if let Some(residuals) = trained.residuals(&replica.bps) {
            writer.add_residuals(trained.name(), &residuals)?;
        }
    }
    Ok(())
}

/// Takes what [`save`] added from a checkpoint.
pub(super) fn load<'a, M: Model>(
    replica: &Replica<M>,
    checkpoint: &mut Checkpoint,
) -> Result<StrategyRestore<'a, M>> {
    let weights = replica.take_tensors(checkpoint, Scope::Replicated, TensorRole::is_trained)?;
    let states = replica.take_optimizer_states(checkpoint, Scope::Replicated)?;
    let mut saved_residuals = Vec::new();
    for trained in &replica.trained {
        if let Some(residuals) = trained.residuals(&replica.bps) {
            saved_residuals.push(checkpoint.take_residuals(trained.name(), &residuals)?);
        }
    }
    let apply = move |replica: &mut Replica<M>, checkpoint: &Checkpoint| {
        replica.restore_tensors(checkpoint, &weights)?;
        replica.restore_optimizer_states(checkpoint, &states)?;
        let residuals = replica.trained.iter().filter_map(|one| one.residuals(&replica.bps));
        residuals
            .zip(saved_residuals)
            .try_for_each(|(own, saved)| checkpoint.restore_residuals(&saved, &own))
    };
    Ok(StrategyRestore { apply: Box::new(apply), restart_note: None })
}
