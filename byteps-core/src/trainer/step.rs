//! The calls of a training loop, and the batches that wait for a round.

use std::fmt::Display;

use super::control::Standing;
use super::epoch_position::EpochPosition;
use super::round::Apply;
use super::{DistributedTrainer, Model};
use crate::store_client::Clock;
use crate::{Error, Result};

/// What a call of [`DistributedTrainer::step`] did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Step {
    /// The batch was added to those that await the next exchange.
    Accumulated,
    /// The parameters were updated. For a trainer that is [elastic](super::Elastic) or on an
    /// asynchronous store, this and the other outcomes are about this rank's batch alone.
    #[non_exhaustive]
    Applied {
        /// The samples of all ranks that went into the update.
        samples: usize,
        /// The norm of the averaged gradient, before clipping.
        gradient_norm: f64,
    },
    /// A synchronous store updated the parameters. No rank has seen the whole gradient, so there is
    /// no norm.
    #[non_exhaustive]
    Stored {
        /// The samples of all ranks that went into the update.
        samples: usize,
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
    /// buffers went back to their values of the step before. The hundredth such step in a row is an
    /// error instead, which ends the job and names the rank that gave the gradient.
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
    /// Where the rank was before the first of these batches.
    pub progress_before: Option<EpochPosition>,
}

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
    ///
    /// An asynchronous trainer does not wait here; see [`finish_training`](Self::finish_training).
    pub fn finish_epoch(&mut self) -> Result<()> {
        self.expect_built_in("finish_epoch")?;
        self.end_epoch(&mut Self::apply_built_in)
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
        self.end_epoch(&mut |this, scale| this.hand_over(scale, &mut optimize))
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
        self.model.check_for_new_parameters()?;
        self.check_batch(samples).map_err(|cause| self.end_job(cause))?;
        if samples > 0 {
            self.accumulate(&gradients, samples).map_err(|e| self.bps.escalate(e))?;
        }
        drop(gradients);
        self.end_pass();
        self.pending.batches += 1;
        self.pending.progress_before.get_or_insert(self.progress);
        self.progress.add_batch(samples as u64);
        if self.pending.batches < self.accumulation {
            return Ok(Step::Accumulated);
        }
        self.round(Standing::Stepping, apply)
    }

    /// Fails if the batch shows that the loop does not go through the samples as it should.
    fn check_batch(&mut self, samples: usize) -> Result<()> {
        self.shares.compare_with_owners(&self.bps, self.epoch)?;
        if let Some(check) = &mut self.resume_check
            && !check.check_batch(samples as u64, &self.progress)?
        {
            self.resume_check = None;
        }
        Ok(())
    }

    fn end_epoch(&mut self, apply: Apply<'_, M>) -> Result<()> {
        self.prepare_for("finish_epoch")?;
        if let Some(mut check) = self.resume_check.take() {
            let goes_on = check.check_end_of_epoch(&self.progress);
            self.resume_check = goes_on.map_err(|cause| self.end_job(cause))?.then_some(check);
        }
        self.progress.has_run_out = true;
        if self.mode.is_async() {
            let paused = self.flush(apply).and_then(|()| self.with_clock(Clock::pause));
            paused.map_err(|cause| self.end_job(cause))?;
        } else {
            self.keep_step(apply)?;
            self.check_drift().map_err(|cause| self.end_job(cause))?;
        }
        self.warn_of_unused();
        self.epoch += 1;
        self.progress.start_next_epoch();
        Ok(())
    }

    /// For a call that comes between batches.
    pub(super) fn prepare_for(&mut self, call: &str) -> Result<()> {
        self.check_running()?;
        self.expect_no_pushes(call).map(|()| self.end_pass())
    }

    /// Takes part in the other ranks' steps and saves, until they are all here.
    pub(super) fn keep_step(&mut self, apply: Apply<'_, M>) -> Result<()> {
        let mut own = Standing::Finishing;
        loop {
            self.round(own, apply)?;
            match self.control.standing() {
                Standing::Stepping => own = Standing::Waiting,
                Standing::Saving => self.join_save()?,
                _ => return self.level_out(apply).map_err(|cause| self.end_job(cause)),
            }
        }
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
}
