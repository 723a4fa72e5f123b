//! One round: exchange, decide, update.
//!
//! The exchange works on the trainer's own buffers, and the model is touched only once it has
//! succeeded. Every decision is taken from its result, which has the same bits on all ranks, so
//! the ranks decide alike with no further message.

use std::fmt::Display;

use super::control::Standing;
use super::slot::Slot;
use super::{DistributedTrainer, Mode, Model, Step, Update, agreement};
use crate::compute::optim::Rates;
use crate::store_client::Clock;
use crate::{Error, ErrorKind, Result};

/// Updates the model with the averaged gradients times a scale.
pub(super) type Apply<'a, M> = &'a mut dyn FnMut(&mut DistributedTrainer<M>, f64) -> Result<()>;

impl<M: Model> DistributedTrainer<M> {
    /// A step; or for a rank that is not stepping, its part in the others'. After that `control` says
    /// what they do. If that is to save, nothing has been sent or changed.
    pub(super) fn round(&mut self, standing: Standing, apply: Apply<'_, M>) -> Result<Step> {
        let mut act = || {
            self.update_all_due()?;
            self.check_for_unused();
            if standing != Standing::Stepping {
                self.come_to_rest()?;
                self.confer(standing)?;
                if [standing, self.control.standing()].contains(&Standing::Saving) {
                    return self.check_steps().map(|()| Step::Empty);
                }
            }
            match &self.mode {
                Mode::Replicated => self.exchange_and_act(standing, apply),
                Mode::Stored(stored) if !stored.is_async => self.step_on_store(standing),
                _ if standing == Standing::Stepping => self.step_alone(apply),
                _ => self.sit_out_exchange().map(|()| Step::Empty),
            }
        };
        let step = act().map_err(|cause| self.end_job(cause));
        self.bps.note_steps(self.steps);
        self.check_for_unused();
        step
    }

    /// Before a call that waits for all ranks: none may wait for this one's pushes.
    fn come_to_rest(&mut self) -> Result<()> {
        self.with_clock(Clock::meet).and_then(|()| self.wait_for_centre())
    }

    /// Waits until all ranks are about to do what `doing` says; see [`Control::meet`](super::Control::meet).
    pub(super) fn meet(&mut self, doing: &str, advice: &str) -> Result<()> {
        self.come_to_rest()?;
        // Asynchronous ranks count their own steps, so some save more often than others.
        while !self.control.meet(&self.bps, [doing, advice], self.mode.is_async())? {
            self.join_save()?;
            self.come_to_rest()?;
        }
        Ok(())
    }

    /// A step on this rank's own gradients.
    pub(super) fn step_alone(&mut self, apply: Apply<'_, M>) -> Result<Step> {
        let moves = self.pull_towards_centre()?;
        let samples = self.pack_own()?;
        self.buffers.keep(&mut self.model)?;
        let step = self.settle(samples, apply)?;
        // An elastic rank's exchanges follow its count, so an empty batch counts too.
        self.steps += u64::from(step == Step::Empty);
        self.end_elastic_step(moves).map(|()| step)
    }

    /// Steps on the batches that are still accumulating.
    pub(super) fn flush(&mut self, apply: Apply<'_, M>) -> Result<()> {
        if self.pending.batches == 0 { Ok(()) } else { self.step_alone(apply).map(drop) }
    }

    /// Readies this rank's gradients, and notes in `has_average` which there are. Returns their
    /// samples.
    pub(super) fn pack_own(&mut self) -> Result<f64> {
        let samples = std::mem::take(&mut self.pending).samples;
        for trained in &mut self.trained {
            trained.has_average = trained.pack(samples)?;
        }
        Ok(samples)
    }

    fn exchange_and_act(&mut self, standing: Standing, apply: Apply<'_, M>) -> Result<Step> {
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
        if !self.trained.iter().any(|trained| trained.has_average) {
            self.warn_of_no_gradients();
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
            // Other elements of such a gradient may be huge, and would be sent for many steps.
            self.trained.iter().for_each(|trained| trained.lease.forget());
            self.skip(&format!("the gradient of '{}'", entry.name()))?
        } else {
            let gradient_norm = squares.sqrt();
            let clip = self.norm_max.filter(|&norm_max| gradient_norm > norm_max);
            self.buffers.adopt(&mut self.model)?;
            apply(self, clip.map_or(1.0, |norm_max| norm_max / gradient_norm))?;
            for trained in &mut self.trained {
                trained.has_had_gradient |= trained.has_average;
            }
            self.note_applied_step();
            Step::Applied { samples: samples as usize, gradient_norm }
        };
        if self.steps.is_multiple_of(self.drift_check_interval) {
            self.check_drift()?;
        }
        Ok(step)
    }

    /// Notes a step that had samples and was not skipped.
    pub(super) fn note_applied_step(&mut self) {
        self.unused.steps += 1;
        self.end_run_of_skips();
    }

    /// For a call that is given no optimizer, and seldom has to step.
    pub(super) fn apply_if_built_in(&mut self, gradient_scale: f64) -> Result<()> {
        if self.is_external() {
            return Err(Error::input(
                "batches were still accumulating, and only your own optimizer could apply them; \
                 call finish_epoch_with before finish_training",
            ));
        }
        self.apply_built_in(gradient_scale)
    }

    pub(super) fn apply_built_in(&mut self, gradient_scale: f64) -> Result<()> {
        if let Mode::Stored(_) = self.mode {
            self.with_clock(|clock| clock.advance()?.wait().map(drop))?;
            return self.trade_with_store([1.0; 2], None, gradient_scale);
        }
        for trained in self.trained.iter_mut().filter(|trained| trained.has_average) {
            let group = &self.groups[trained.group];
            let optimizer = group.optimizer.as_ref().expect("the trainer is not external");
            let rates = Rates { learning_rate: group.rate, gradient_scale };
            trained.slot.update(&trained.entry, &mut self.model, optimizer, rates)?;
        }
        Ok(())
    }

    pub(super) fn hand_over<E: Display>(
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

    pub(super) fn check_drift(&mut self) -> Result<()> {
        if self.drift_check_interval == 0 || self.bps.size() == 1 {
            return Ok(());
        }
        agreement::check_drift(&self.bps, &self.label, self.steps, &mut self.model, &self.entries)
    }
}
