//! The loop in which the trainer hands out the batches: `next_batch` and `step_on`.
//!
//! Every rank sees every batch, so all ranks run the user's code equally often. No step happens
//! anywhere but in `step_on`.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::{Arc, Mutex};

use super::auto_checkpoint::AutoCheckpoint;
use super::minibatch::{BatchPlace, DataPlace, DataPlan};
use super::recovery::Deal;
use super::update::Apply;
use super::{DistributedTrainer, Minibatch, Model, Replica, Sampler, Step, Trainers, Update};
use crate::{Error, OnLoss, Result, lock};

/// What a step did, from [`DistributedTrainer::step_on`]. It is the same on all ranks, except under
/// EASGD or Downpour and on an asynchronous store, where it is about this rank's batches alone.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepSummary {
    /// The trainer's [count of steps](DistributedTrainer::steps), this one included.
    pub number: u64,
    /// The mean loss over all ranks' samples in this step, or NaN if there were none.
    pub loss: f64,
    /// The default parameter group's learning rate in this step.
    pub learning_rate: f64,
    /// Whether the update was applied or skipped, and the gradient's norm.
    pub outcome: Step,
}

/// What a trainer that hands out batches remembers between two calls of `next_batch`.
#[derive(Default)]
pub(super) struct LoopState {
    /// The batch that was handed out last, unless a load or `finish_epoch` has moved the place since.
    pub handed_out: Option<BatchPlace>,
    /// The labels of the trainers that have stepped on the batches.
    pub trainers: Arc<Mutex<BTreeSet<String>>>,
    pub auto_checkpoint: Option<AutoCheckpoint>,
}

impl<M: Model> DistributedTrainer<M> {
    /// Returns this rank's part of the next batch, or `None` at the end of the run. All ranks must
    /// call it, and then [`step_on`](Self::step_on).
    ///
    /// The trainer keeps the epoch and the place in it. So after a [load](Self::load) the loop goes
    /// on where it was, also with another number of ranks or another batch size. Every rank gets
    /// every batch, so the loop may save, average a metric, step another trainer or `break` at any
    /// step, as long as all ranks do so alike. A batch on which no trainer steps is skipped by the
    /// next call.
    ///
    /// This call also makes the saves of [`auto_checkpoint`](Self::auto_checkpoint), obeys
    /// [`request_stop`](Self::request_stop), and ends the run with
    /// [`finish_training`](Self::finish_training).
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the data is empty or cannot be opened, or if the run is
    /// in mid-epoch and the data or its seed have changed.
    /// [`Checkpoint`](crate::ErrorKind::Checkpoint) if a save fails; a further call goes on training.
    pub fn next_batch<T>(&mut self, sampler: &mut Sampler<'_, T>) -> Result<Option<Minibatch<T>>> {
        Trainers::of(self).next_batch(sampler)
    }

    /// Returns the batch that will follow `batch` unless the job's ranks change, for a loader that reads
    /// ahead. Returns `None` after the last epoch.
    ///
    /// # Errors
    ///
    /// As for `next_batch`.
    #[doc(hidden)]
    pub fn batch_after<T>(
        &self,
        sampler: &mut Sampler<'_, T>,
        batch: &Minibatch<T>,
    ) -> Result<Option<Minibatch<T>>> {
        let (plan, start) = (batch.place.plan, batch.place.end());
        let is_finished = plan.epochs.is_some_and(|epochs| start.epoch as u64 >= epochs);
        (!is_finished).then(|| self.read_batch(sampler, start, batch.deal.clone())).transpose()
    }

    fn read_batch<T>(
        &self,
        sampler: &mut Sampler<'_, T>,
        start: DataPlace,
        deal: Deal,
    ) -> Result<Minibatch<T>> {
        let (plan, returned) =
            (sampler.plan(deal.ranks)?, self.replica.returned.positions_from(start));
        let (items, place) = sampler.read(plan, start, &returned, &deal)?;
        let (weight, is_padding) = (items.len(), place.samples <= deal.own as u64);
        let trainers = self.batch_loop.trainers.clone();
        Ok(Minibatch { items, weight, is_padding, place, deal, trainers })
    }

    /// Takes this rank's mean `loss` over a `batch` and the `gradients` of that loss, and makes a
    /// [step](Self::step) with all ranks' together.
    ///
    /// It returns `None` if the batch was only [accumulated](super::TrainerBuilder::accumulate). An
    /// epoch's last batch always makes a step. Several trainers may step on the same batch.
    ///
    /// # Errors
    ///
    /// As for `step`. The job ends if the ranks' samplers differ, or one rank has skipped a batch.
    pub fn step_on<T>(
        &mut self,
        batch: &Minibatch<T>,
        gradients: M::Gradients,
        loss: impl Into<f64>,
    ) -> Result<Option<StepSummary>> {
        self.expect_built_in("step_on")?;
        self.take_minibatch(batch, gradients, loss.into(), &mut Replica::apply_built_in)
    }

    /// [`step_on`](Self::step_on) for your own optimizer, which `optimize` runs as in
    /// [`step_with`](Self::step_with).
    ///
    /// # Errors
    ///
    /// As for `step_on` and `step_with`.
    pub fn step_on_with<T, E: Display>(
        &mut self,
        batch: &Minibatch<T>,
        gradients: M::Gradients,
        loss: impl Into<f64>,
        mut optimize: impl FnMut(Update<'_, M>) -> Result<(), E>,
    ) -> Result<Option<StepSummary>> {
        self.expect_external("step_on")?;
        self.take_minibatch(batch, gradients, loss.into(), &mut |replica, scale| {
            replica.apply_external(scale, &mut optimize)
        })
    }

    fn take_minibatch<T>(
        &mut self,
        batch: &Minibatch<T>,
        gradients: M::Gradients,
        loss: f64,
        apply: Apply<'_, M>,
    ) -> Result<Option<StepSummary>> {
        self.replica.check_running()?;
        // An earlier step on the batch may have found that it does not end its epoch after all.
        let own = self
            .batch_loop
            .handed_out
            .filter(|own| (own.start, own.plan) == (batch.place.start, batch.place.plan));
        let mut place = own.unwrap_or(batch.place);
        if self.replica.repeats_steps() && (own.is_none() || self.replica.place() > place.start) {
            return Err(OnLoss::Replace
                .refusal("a second step on a batch, which a new rank could not repeat"));
        }
        self.replica.plan_schedule(&place, self.batches_per_step);
        self.add_batch(gradients, batch.samples())?;
        if let Some(own) = own {
            self.replica.note_dealt(own, &batch.deal);
        }
        lock(&batch.trainers).insert(self.replica.label.clone());
        let accumulated = &mut self.replica.accumulated;
        accumulated.data_samples += place.samples;
        if batch.samples() > 0 {
            accumulated.loss_sum += loss * batch.samples() as f64;
        }
        if accumulated.batches < self.batches_per_step && !place.ends_epoch {
            self.replica.trace_accumulation();
            return Ok(None);
        }

        let data_samples = accumulated.data_samples;
        let (steps_before, learning_rate) = (self.steps(), self.learning_rate());
        let replica = &mut self.replica;
        let returned_before = replica.returned.count();
        replica.stepping_on = Some(place);
        replica.loss.begin(replica.accumulated.loss_sum, replica.accumulated.samples);
        let outcome = replica.make_step(&mut *self.strategy, apply);
        replica.stepping_on = None;
        let loss = replica.loss.end();
        let outcome = outcome.map_err(|cause| Trainers::of(self).halt_step(cause))?;
        let replica = &mut self.replica;
        let lost_samples = replica.returned.count() - returned_before;
        if lost_samples > 0 {
            place.ends_epoch = false;
            self.batch_loop.handed_out = Some(place);
        }
        if replica.steps > steps_before {
            replica.schedule.count_step(data_samples as i64 - lost_samples as i64, &place);
        }
        // A trainer may step several times on one batch.
        let is_first_end = place.ends_epoch && replica.epoch <= place.start.epoch;
        replica.move_past(&place);
        if is_first_end {
            replica.or_end_job(|replica| self.strategy.end_sampled_epoch(replica, apply))?;
            replica.warn_of_unused();
        }
        Ok(Some(StepSummary { number: replica.steps, loss, learning_rate, outcome }))
    }
}

impl<M: Model> Trainers<'_, M> {
    /// [`DistributedTrainer::next_batch`] of the first trainer, whose automatic checkpoints hold all
    /// of these trainers.
    ///
    /// # Errors
    ///
    /// As for that call.
    pub fn next_batch<T>(&mut self, sampler: &mut Sampler<'_, T>) -> Result<Option<Minibatch<T>>> {
        self.check_usable("next_batch")?;
        self.check_all_are_saved()?;
        let plan = sampler.plan(self.first.replica.bps.size())?;
        let is_joining = self.first.replica.recovery.lacks_state;
        let batch =
            if self.enter_loop(plan)? { self.hand_out(sampler, plan, is_joining)? } else { None };
        if batch.is_none() {
            self.first.replica.recovery.end_loop();
        }
        Ok(batch)
    }

    /// Does what is due between two batches, and reads the next. A rank that `is_joining` has just got
    /// its state from ranks that have done a part of that.
    fn hand_out<T>(
        &mut self,
        sampler: &mut Sampler<'_, T>,
        plan: DataPlan,
        is_joining: bool,
    ) -> Result<Option<Minibatch<T>>> {
        let DistributedTrainer { replica, batch_loop, .. } = &mut *self.first;
        let start = match batch_loop.handed_out {
            Some(last) => {
                // The program is done with the last batch, even if it made no step on it.
                if replica.accumulated.batches == 0 {
                    replica.move_past(&last);
                }
                last.end()
            }
            None => {
                if !is_joining {
                    replica.control.clear_stop();
                }
                replica.place()
            }
        };
        let is_finished = plan.epochs.is_some_and(|epochs| start.epoch as u64 >= epochs)
            || plan.steps.is_some_and(|steps| replica.steps >= steps);
        if !is_finished {
            replica.check_order(batch_loop.handed_out.as_ref(), start, &plan)?;
        } else if is_joining {
            return Err(replica.bps.drop_out(
                "has joined in a loop that is over, while the other ranks go on; let the program \
                 come to its loops in the same way in every process",
            ));
        }
        replica.or_end_job(|replica| replica.begin_asynchronous_loop(plan))?;
        let on_loss = replica.bps.on_loss();
        let begins_step = !self.is_within_step();
        if on_loss != OnLoss::Stop && begins_step && !is_joining {
            self.first.replica.recovery.end_step();
            if !is_finished {
                self.change_members()?;
            }
        }
        if self.save_or_stop(is_finished)? {
            return Ok(None);
        }
        if self.first.replica.repeats_steps() && begins_step {
            self.remember_step_start()?;
        }

        let batch = self.first.read_batch(sampler, start, self.first.replica.deal())?;
        let DistributedTrainer { replica, batch_loop, batches_per_step, .. } = &mut *self.first;
        replica.plan_schedule(&batch.place, *batches_per_step);
        batch_loop.handed_out = Some(batch.place);
        Ok(Some(batch))
    }
}

impl<M: Model> Replica<M> {
    /// The place in the data from which a run that is saved now would resume.
    pub fn place(&self) -> DataPlace {
        DataPlace { epoch: self.epoch, cursor: self.cursor, retaken: self.returned.retaken }
    }

    /// Notes that all samples up to the end of `batch` have been trained on.
    pub fn move_past(&mut self, batch: &BatchPlace) {
        let end = batch.end();
        if end.epoch != self.epoch {
            self.position.start_next_epoch();
        }
        (self.epoch, self.cursor) = (end.epoch, end.cursor);
        self.returned.move_to(end);
        self.order = Some(batch.plan.order);
        self.has_just_ended_epoch = batch.ends_epoch;
    }

    /// Fails if `start` is in mid-epoch, and the epoch began with other data than `plan` describes.
    fn check_order(
        &self,
        last: Option<&BatchPlace>,
        start: DataPlace,
        plan: &DataPlan,
    ) -> Result<()> {
        match last.map(|last| last.plan.order).or(self.order) {
            Some(order) if start.cursor > 0 && order != plan.order => {
                Err(Error::input(format_args!(
                    "{} is {} samples into an epoch of {order}, but this Sampler has {}; use the \
                     same data and seed, or give up the rest of the epoch with finish_epoch",
                    self.label, start.cursor, plan.order
                )))
            }
            None if self.position.batches > 0 => Err(Error::input(format_args!(
                "{} is in the middle of an epoch whose batches did not come from a Sampler; end that \
                 epoch with the loop that began it, or give up its rest with finish_epoch",
                self.label
            ))),
            _ => Ok(()),
        }
    }
}
