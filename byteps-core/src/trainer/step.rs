//! Takes a batch's gradients and makes a step. `step` and `finish_epoch` are the calls of a loop in
//! which each rank has batches of its own.

use std::fmt::Display;

use super::update::Apply;
use super::{DistributedTrainer, Model, Replica, Strategy, Trainers};
use crate::runtime::StepEvent;
use crate::{Error, Result};

/// What a call of [`DistributedTrainer::step`] did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Step {
    /// The batch's gradients were accumulated for a later step, and no parameter was updated.
    Accumulated,
    /// The parameters were updated. With [EASGD or Downpour](super::Elastic), or on an asynchronous
    /// store, this and the other outcomes are about this rank's batch alone.
    #[non_exhaustive]
    Applied {
        /// How many samples, over all ranks, went into the update.
        samples: usize,
        /// The norm of the averaged gradient, before clipping.
        gradient_norm: f64,
    },
    /// A synchronous store updated the parameters. No rank has seen the whole gradient, so there is
    /// no norm.
    #[non_exhaustive]
    Stored {
        /// How many samples, over all ranks, went into the update.
        samples: usize,
    },
    /// The step has been counted, but its updates are deferred: each parameter is updated when it
    /// is [waited](DistributedTrainer::wait) for. Only a trainer that goes
    /// [layer by layer](super::TrainerBuilder::layer_by_layer) returns this.
    #[non_exhaustive]
    Started {
        /// How many samples, over all ranks, go into the update.
        samples: usize,
    },
    /// The averaged gradient held an infinity or NaN, or on a synchronous store it might have. No
    /// rank changed its parameters, and the model's buffers went back to their values of the step
    /// before. The hundredth such step in a row is an error instead, which ends the job and names
    /// the rank that gave the gradient.
    Skipped,
    /// No rank had any samples, so there was nothing to do.
    Empty,
}

/// What your own optimizer is given for one step. It is the same on all ranks, except under EASGD
/// or Downpour.
#[non_exhaustive]
pub struct Update<'a, M: Model> {
    /// The model to update.
    pub model: &'a mut M,
    /// The averaged and clipped gradients. Parameters that are not trained, or that had no gradient
    /// on any rank, are left out.
    pub gradients: M::Gradients,
    /// The learning rate for this step, which follows [`DistributedTrainer::set_learning_rate`].
    pub learning_rate: f64,
}

impl<M: Model> DistributedTrainer<M> {
    /// Takes the gradients of a loss that is the *mean* over a batch of `samples`, averages them
    /// with the other ranks' in proportion to their samples, and updates the model.
    ///
    /// If this rank has no gradient for a parameter, it contributes zeros to the average. If no
    /// rank has one, the parameter and its optimizer state stay as they are. With 0 samples the
    /// gradients are not read. Gradients that were [pushed](Self::push) must not be given again.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if a gradient has the wrong length or type or was pushed
    /// already, or if the trainer has no built-in optimizer; the batch is then not taken. The job
    /// ends if the ranks split their data differently or drift apart, or if a hundred steps in a
    /// row are skipped.
    pub fn step(&mut self, gradients: M::Gradients, samples: usize) -> Result<Step> {
        self.expect_built_in("step")?;
        self.take_batch(gradients, samples, &mut Replica::apply_built_in)
    }

    /// Ends this rank's epoch. Call it when the rank has run out of batches. It sends the gradients
    /// of batches that are still [accumulating](super::TrainerBuilder::accumulate), and then takes
    /// part in the other ranks' steps, contributing no samples, until they have all run out.
    ///
    /// While a rank waits here, it takes part in this trainer's remaining steps and saves, and in
    /// no other call. If the loop also makes other calls that all ranks must join, such as another
    /// trainer's `step`, give the ranks equal numbers of batches with
    /// [`Sharder::equal_shares`](super::Sharder::equal_shares).
    ///
    /// An asynchronous trainer does not wait here; see [`finish_training`](Self::finish_training).
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if gradients have been pushed for a batch that has had no
    /// step, or the trainer has no built-in optimizer. The job ends as it does in
    /// [`step`](Self::step).
    pub fn finish_epoch(&mut self) -> Result<()> {
        self.expect_built_in("finish_epoch")?;
        self.end_epoch(&mut Replica::apply_built_in)
    }

    /// [`step`](Self::step) for a trainer from
    /// [`build_external`](super::TrainerBuilder::build_external): `optimize` makes the update, if
    /// there is one to make. Its failure ends the job, because the replicas would differ.
    ///
    /// # Errors
    ///
    /// As for `step`, and [`Input`](crate::ErrorKind::Input) if the trainer has a built-in
    /// optimizer.
    pub fn step_with<E: Display>(
        &mut self,
        gradients: M::Gradients,
        samples: usize,
        mut optimize: impl FnMut(Update<'_, M>) -> Result<(), E>,
    ) -> Result<Step> {
        self.expect_external("step")?;
        self.take_batch(gradients, samples, &mut |replica, scale| {
            replica.apply_external(scale, &mut optimize)
        })
    }

    /// [`finish_epoch`](Self::finish_epoch) for your own optimizer: `optimize` is called for each
    /// step that is still to come, and must do what it does in [`step_with`](Self::step_with).
    ///
    /// # Errors
    ///
    /// As for `finish_epoch`, and [`Input`](crate::ErrorKind::Input) if the trainer has a built-in
    /// optimizer. A failure of `optimize` ends the job.
    pub fn finish_epoch_with<E: Display>(
        &mut self,
        mut optimize: impl FnMut(Update<'_, M>) -> Result<(), E>,
    ) -> Result<()> {
        self.expect_external("finish_epoch")?;
        self.end_epoch(&mut |replica, scale| replica.apply_external(scale, &mut optimize))
    }

    pub(super) fn expect_built_in(&self, call: &str) -> Result<()> {
        if !self.replica.is_external() {
            return Ok(());
        }
        Err(Error::input(format_args!("{} has no optimizer; call {call}_with", self.replica.label)))
    }

    pub(super) fn expect_external(&self, call: &str) -> Result<()> {
        if self.replica.is_external() {
            return Ok(());
        }
        Err(Error::input(format_args!(
            "{} has a built-in optimizer; call {call}, or build it with build_external",
            self.replica.label
        )))
    }

    /// Accumulates a batch, and makes a step once `batches_per_step` batches have been accumulated.
    fn take_batch(
        &mut self,
        gradients: M::Gradients,
        samples: usize,
        apply: Apply<'_, M>,
    ) -> Result<Step> {
        self.replica.check_running()?;
        if self.replica.survives_losses() {
            let feature = "step, since only the trainer can take a lost rank's samples back; use next_batch and step_on";
            return Err(self.replica.bps.on_loss().refusal(feature));
        }
        self.add_batch(gradients, samples)?;
        if self.replica.accumulated.batches < self.batches_per_step {
            self.replica.trace_accumulation();
            return Ok(Step::Accumulated);
        }
        self.replica.make_step(&mut *self.strategy, apply)
    }

    /// Checks a batch's gradients, and adds them to those of the coming step.
    pub(super) fn add_batch(&mut self, gradients: M::Gradients, samples: usize) -> Result<()> {
        self.replica.bps.trace_step(self.replica.steps + 1, StepEvent::BatchGiven);
        self.replica.check_schedule()?;
        self.expect_samples(samples)?;
        self.replica.model.check_for_new_parameters()?;
        self.check_batch(samples).map_err(|cause| self.replica.end_job(cause))?;
        if samples > 0 {
            self.accumulate(&gradients, samples)
                .map_err(|cause| self.replica.bps.escalate(cause))?;
        }
        drop(gradients);
        self.reset_calls();
        let replica = &mut self.replica;
        replica.has_just_ended_epoch = false;
        replica.accumulated.batches += 1;
        replica.accumulated.position_before.get_or_insert(replica.position);
        replica.position.add_batch(samples as u64);
        Ok(())
    }

    /// Fails if the user's loop would repeat or miss samples: because asynchronous ranks split the
    /// data differently, or because the batch size has changed since a checkpoint from mid-epoch.
    fn check_batch(&mut self, samples: usize) -> Result<()> {
        let replica = &mut self.replica;
        replica.shares.compare_with_owners(&replica.bps, replica.epoch)?;
        if let Some(check) = &mut self.resume_check
            && !check.check_batch(samples as u64, &replica.position)?
        {
            self.resume_check = None;
        }
        Ok(())
    }

    /// Adds a batch's gradients to the running mean in each tensor's `GradientSlot`.
    fn accumulate(&mut self, gradients: &M::Gradients, samples: usize) -> Result<()> {
        let replica = &mut self.replica;
        // Check all gradients first, so that a batch with one invalid gradient changes nothing.
        for trained in &replica.trained {
            if trained.tensor.visit_gradient(&replica.model, gradients, |_| Ok(()))?.is_some() {
                trained.expect_gradient(samples)?;
            }
        }
        replica.accumulated.samples += samples as f64;
        let total = replica.accumulated.samples;
        for trained in &mut replica.trained {
            let keep = trained.samples / total;
            let take = samples as f64 / total;
            trained.tensor.visit_gradient(&replica.model, gradients, |gradient| {
                trained.samples = total;
                trained.slot.blend(gradient, keep, take)
            })?;
        }
        Ok(())
    }

    fn end_epoch(&mut self, apply: Apply<'_, M>) -> Result<()> {
        self.expect_between_batches("finish_epoch")?;
        let replica = &mut self.replica;
        if replica.is_behind_others() {
            return Ok(());
        }
        if let Some(mut check) = self.resume_check.take()
            && replica.or_end_job(|replica| check.check_end_of_epoch(&replica.position))?
        {
            self.resume_check = Some(check);
        }
        replica.position.has_run_out = true;
        let finished = replica.or_end_job(|replica| self.strategy.finish_epoch(replica, apply));
        finished.map_err(|cause| Trainers::of(self).halt_step(cause))?;
        let replica = &mut self.replica;
        replica.warn_of_unused();
        replica.epoch += usize::from(!std::mem::take(&mut replica.has_just_ended_epoch));
        replica.cursor = 0;
        replica.returned = Default::default();
        replica.position.start_next_epoch();
        self.batch_loop.handed_out = None;
        Ok(())
    }
}

impl<M: Model> Replica<M> {
    /// Makes a step with the accumulated batches.
    pub fn make_step(
        &mut self,
        strategy: &mut dyn Strategy<M>,
        apply: Apply<'_, M>,
    ) -> Result<Step> {
        let step = self.round(|replica| strategy.step(replica, apply));
        self.bps.trace_step(self.steps, StepEvent::StepEnds);
        step
    }

    /// Tells the timeline that the trainer returns from a batch without a step.
    pub fn trace_accumulation(&self) {
        self.bps.trace_step(self.steps + 1, StepEvent::BatchAccumulated);
    }
}
