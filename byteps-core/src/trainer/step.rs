//! One step: accumulate, exchange, decide, update.
//!
//! The exchange works on the trainer's own buffers, and the model is touched only once it has
//! succeeded. Every decision is taken from its result, which has the same bits on all ranks, so
//! the ranks decide alike with no further message.

use std::fmt::Display;

use super::control::Standing;
use super::slot::Slot;
use super::{DistributedTrainer, Model, ROOT, agreement};
use crate::log::warning;
use crate::optim::Rates;
use crate::{Error, ErrorKind, Result};

/// What a call of [`DistributedTrainer::step`] did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Step {
    /// The batch was added to those that await the next exchange.
    Accumulated,
    /// The parameters were updated.
    #[non_exhaustive]
    Applied {
        /// The samples of all ranks that went into the update.
        samples: usize,
        /// The norm of the averaged gradient, before clipping.
        gradient_norm: f64,
    },
    /// The step counts, and each parameter is updated when it is
    /// [waited](DistributedTrainer::wait) for. Only a trainer that goes
    /// [layer by layer](super::TrainerBuilder::layer_by_layer) returns this.
    #[non_exhaustive]
    Started {
        /// The samples of all ranks that go into the update.
        samples: usize,
    },
    /// The averaged gradient held an infinity or NaN. No rank changed its parameters, and the
    /// buffers went back to their values of the step before.
    Skipped,
    /// No rank had any samples, so there was nothing to do.
    Empty,
}

/// What your own optimizer is given for one step. It is the same on all ranks.
#[non_exhaustive]
pub struct Update<'a, M: Model> {
    /// The model to update.
    pub model: &'a mut M,
    /// Averaged and clipped. Parameters that are not trained, or that had no gradient on any rank,
    /// have none.
    pub gradients: M::Gradients,
    /// The rate for this step, which follows [`DistributedTrainer::set_learning_rate`].
    pub learning_rate: f64,
}

/// The batches that this rank has taken since the last exchange.
#[derive(Default)]
pub(super) struct Pending {
    pub batches: usize,
    pub samples: f64,
}

/// Updates the model with the averaged gradients times a scale.
type Apply<'a, M> = &'a mut dyn FnMut(&mut DistributedTrainer<M>, f64) -> Result<()>;

impl<M: Model> DistributedTrainer<M> {
    /// Takes the gradients of a loss that is the *mean* over a batch of `samples`, averages them
    /// with the other ranks' in proportion to their samples, and updates the model.
    ///
    /// A parameter with no gradient counts as zero here. If it has none on any rank, it and its
    /// optimizer state stay as they are. With 0 samples the gradients are not read. Those that
    /// were [pushed](Self::push) must not be given again.
    pub fn step(&mut self, gradients: M::Gradients, samples: usize) -> Result<Step> {
        self.expect_built_in("step")?;
        self.take_batch(gradients, samples, &mut Self::apply_built_in)
    }

    /// Call this when this rank has run out of batches. It sends those that are still
    /// [accumulating](super::TrainerBuilder::accumulate), and then takes part in the other ranks'
    /// steps, with no weight, until they have all run out.
    ///
    /// It stands in for this trainer's steps only. If the loop also makes other calls that all
    /// ranks must join, such as another trainer's `step`, give the ranks equal numbers of batches
    /// with [`Sharder::equal_shares`](super::Sharder::equal_shares).
    pub fn finish_epoch(&mut self) -> Result<()> {
        self.expect_built_in("finish_epoch")?;
        self.keep_step(&mut Self::apply_built_in)
    }

    /// [`step`](Self::step) for a trainer from
    /// [`build_external`](super::TrainerBuilder::build_external): `optimize` makes the update, if
    /// there is one to make. Its failure ends the job, because the replicas would differ.
    pub fn step_with<E: Display>(
        &mut self,
        gradients: M::Gradients,
        samples: usize,
        mut optimize: impl FnMut(Update<'_, M>) -> Result<(), E>,
    ) -> Result<Step> {
        self.expect_external("step")?;
        self.take_batch(gradients, samples, &mut |this, scale| this.hand_over(scale, &mut optimize))
    }

    /// [`finish_epoch`](Self::finish_epoch) for your own optimizer: `optimize` is called for each
    /// step that is still to come, and must do what it does in [`step_with`](Self::step_with).
    pub fn finish_epoch_with<E: Display>(
        &mut self,
        mut optimize: impl FnMut(Update<'_, M>) -> Result<(), E>,
    ) -> Result<()> {
        self.expect_external("finish_epoch")?;
        self.keep_step(&mut |this, scale| this.hand_over(scale, &mut optimize))
    }

    pub(super) fn is_external(&self) -> bool {
        self.groups[0].optimizer.is_none()
    }

    fn expect_built_in(&self, call: &str) -> Result<()> {
        if !self.is_external() {
            return Ok(());
        }
        Err(Error::input(format_args!("{} has no optimizer; call {call}_with", self.label)))
    }

    fn expect_external(&self, call: &str) -> Result<()> {
        if self.is_external() {
            return Ok(());
        }
        Err(Error::input(format_args!(
            "{} has a built-in optimizer; call {call}, or build it with build_external",
            self.label
        )))
    }

    fn take_batch(
        &mut self,
        gradients: M::Gradients,
        samples: usize,
        apply: Apply<'_, M>,
    ) -> Result<Step> {
        self.check_running()?;
        self.expect_samples(samples)?;
        if samples > 0 {
            self.accumulate(&gradients, samples).map_err(|e| self.bps.escalate(e))?;
        }
        drop(gradients);
        self.end_pass();
        self.pending.batches += 1;
        if self.pending.batches < self.accumulation {
            return Ok(Step::Accumulated);
        }
        self.round(Standing::Stepping, apply)
    }

    fn keep_step(&mut self, apply: Apply<'_, M>) -> Result<()> {
        self.check_running()?;
        self.expect_no_pushes("finish_epoch")?;
        self.end_pass();
        self.round(Standing::Finishing, apply)?;
        while self.control.anyone_stepping() {
            self.round(Standing::Waiting, apply)?;
        }
        self.check_drift().map_err(|cause| self.end_job(cause))
    }

    fn accumulate(&mut self, gradients: &M::Gradients, samples: usize) -> Result<()> {
        // A batch with one bad gradient must leave no trace of its others.
        for trained in &self.trained {
            if trained.entry.check_gradient(&self.model, gradients)? {
                trained.expect_gradient(samples)?;
            }
        }
        let samples = samples as f64;
        self.pending.samples += samples;
        let total = self.pending.samples;
        for trained in &mut self.trained {
            let shares = [trained.samples / total, samples / total];
            if trained.slot.blend(&trained.entry, &self.model, gradients, shares)? {
                trained.samples = total;
            }
        }
        Ok(())
    }

    fn round(&mut self, standing: Standing, apply: Apply<'_, M>) -> Result<Step> {
        self.exchange_and_act(standing, apply).map_err(|cause| self.end_job(cause))
    }

    fn exchange_and_act(&mut self, standing: Standing, apply: Apply<'_, M>) -> Result<Step> {
        self.update_all_due()?;
        let batched = self.exchange(standing)?;
        let sure = self.outlook.as_mut().and_then(|outlook| std::mem::take(outlook).sure_samples());
        let is_checked = (self.steps + 1).is_multiple_of(self.drift_check_interval);
        if let Some(samples) = sure.filter(|_| standing == Standing::Stepping && !is_checked) {
            self.adopt_rates(standing);
            return self.defer(samples);
        }
        let samples = self.collect_all(batched)?;
        self.adopt_rates(standing);
        self.settle(samples, apply)
    }

    /// Makes a verdict of an error that only this rank has, since the others count on it to go on.
    pub(super) fn end_job(&mut self, cause: Error) -> Error {
        let verdict = match cause.kind() {
            ErrorKind::Input => self.bps.abort(&format!("{}: {cause}", self.label)),
            _ => self.bps.escalate(cause),
        };
        self.give_up_due();
        self.verdict.insert(verdict).clone()
    }

    pub(super) fn check_running(&self) -> Result<()> {
        self.verdict.clone().map_or(Ok(()), Err)
    }

    /// Acts on the result of the exchange.
    fn settle(&mut self, samples: f64, apply: Apply<'_, M>) -> Result<Step> {
        if samples == 0.0 {
            self.buffers.adopt(&mut self.model)?;
            return Ok(Step::Empty);
        }
        let has_gradients = self.trained.iter().any(|trained| trained.has_average);
        if !has_gradients && !std::mem::replace(&mut self.warned_of_no_gradients, true) {
            warning!(
                "{}: no rank has a gradient for any trained parameter, so this step changes \
                 nothing; does the loss depend on the variables that the trainer was given?",
                self.label
            );
        }
        let averaged = self.trained.iter_mut().filter(|trained| trained.has_average);
        let sums = Slot::receive_all(averaged.map(|trained| &mut trained.slot))?;
        let (mut squares, mut first_non_finite) = (0.0, None);
        for (trained, sum) in self.trained.iter().filter(|trained| trained.has_average).zip(sums) {
            // If the model cannot be reached, find out before any of it has changed.
            trained.entry.check_values(&mut self.model)?;
            squares += sum;
            if !squares.is_finite() {
                first_non_finite.get_or_insert(&trained.entry);
            }
        }
        self.steps += 1;
        let step = if let Some(entry) = first_non_finite {
            self.skipped_steps += 1;
            if self.skipped_steps.is_power_of_two() && self.bps.rank() == ROOT {
                warning!(
                    "{} skips step {}, because the gradient of '{}' is not finite ({} skipped so far)",
                    self.label,
                    self.steps,
                    entry.name(),
                    self.skipped_steps
                );
            }
            self.buffers.roll_back(&mut self.model)?;
            Step::Skipped
        } else {
            let gradient_norm = squares.sqrt();
            let clip = self.norm_max.filter(|&norm_max| gradient_norm > norm_max);
            self.buffers.adopt(&mut self.model)?;
            apply(self, clip.map_or(1.0, |norm_max| norm_max / gradient_norm))?;
            Step::Applied { samples: samples as usize, gradient_norm }
        };
        if self.steps.is_multiple_of(self.drift_check_interval) {
            self.check_drift()?;
        }
        Ok(step)
    }

    fn apply_built_in(&mut self, gradient_scale: f64) -> Result<()> {
        for trained in self.trained.iter_mut().filter(|trained| trained.has_average) {
            let group = &self.groups[trained.group];
            let optimizer = group.optimizer.as_ref().expect("the trainer is not external");
            let rates = Rates { learning_rate: group.rate, gradient_scale };
            trained.slot.update(&trained.entry, &mut self.model, optimizer, rates)?;
        }
        Ok(())
    }

    fn hand_over<E: Display>(
        &mut self,
        scale: f64,
        optimize: impl FnOnce(Update<'_, M>) -> Result<(), E>,
    ) -> Result<()> {
        let averaged = self.trained.iter_mut().filter(|trained| trained.has_average);
        let averaged = averaged.map(|trained| (&trained.entry, &mut trained.slot));
        let gradients = Slot::export_all(averaged, &self.model, scale)?;
        let learning_rate = self.learning_rate();
        optimize(Update { model: &mut self.model, gradients, learning_rate })
            .map_err(|cause| Error::input(format_args!("the optimizer failed: {cause}")))
    }

    fn check_drift(&mut self) -> Result<()> {
        if self.drift_check_interval == 0 || self.bps.size() == 1 {
            return Ok(());
        }
        agreement::check_drift(&self.bps, &self.label, self.steps, &mut self.model, &self.entries)
    }
}
