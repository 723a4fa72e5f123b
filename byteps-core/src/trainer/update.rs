//! Turns a step's gradients into an update, or skips the step.
//!
//! Gradients are all-reduced in the trainer's own memory, and the model is touched only once that
//! has succeeded. Whether to clip or skip is decided from the reduced gradients, which have the
//! same bits on all ranks that make the step, so the ranks decide alike with no further message.

use std::fmt::Display;

use super::slot::GradientSlot;
use super::trained_tensor::TrainedTensor;
use super::{Model, Replica, Step, Update};
use crate::compute::optim::Rates;
use crate::runtime::StepEvent;
use crate::{Error, Result};

/// A function that updates the model with the gradients in the `GradientSlot`s, multiplied by the
/// `f64` argument.
pub(super) type Apply<'a, M> = &'a mut dyn FnMut(&mut Replica<M>, f64) -> Result<()>;

impl<M: Model> Replica<M> {
    /// Converts this rank's accumulated gradients to the dtypes in which they are sent, and notes
    /// which tensors have a gradient. Returns the number of accumulated samples.
    pub fn pack_own_gradients(&mut self) -> Result<f64> {
        let samples = std::mem::take(&mut self.accumulated).samples;
        for trained in &mut self.trained {
            trained.has_gradient = trained.pack(samples)?;
        }
        Ok(samples)
    }

    /// Unpacks each gradient that the step has, and returns the sum of its squares.
    pub fn unpack_squares(&mut self) -> Result<Vec<f64>> {
        let present = self.trained.iter_mut().filter(|trained| trained.has_gradient);
        GradientSlot::unpack_squares_of_all(present.map(|trained| &mut trained.slot))
    }

    /// Makes a step with this rank's own gradients and model buffers. It sends nothing, unless
    /// `apply` does.
    pub fn step_alone(&mut self, apply: Apply<'_, M>) -> Result<Step> {
        let samples = self.pack_own_gradients()?;
        self.step_with_packed(samples, apply)
    }

    /// [`step_alone`](Self::step_alone) with gradients over `samples` samples that have been packed.
    pub fn step_with_packed(&mut self, samples: f64, apply: Apply<'_, M>) -> Result<Step> {
        self.buffers.keep_own(&mut self.model)?;
        let step = self.apply_or_skip(samples, apply)?;
        // Ranks that step by themselves exchange every so many steps, so a step without samples counts
        // too.
        if step == Step::Empty {
            self.steps += 1;
        }
        Ok(step)
    }

    /// Clips and applies the gradients if they are finite, and otherwise skips the step. Either way
    /// the step is counted, unless `samples` is 0. The gradients cover `samples` samples, and must
    /// be in the dtypes in which they are sent.
    pub fn apply_or_skip(&mut self, samples: f64, apply: Apply<'_, M>) -> Result<Step> {
        let sums = if samples > 0.0 { self.unpack_squares()? } else { Vec::new() };
        self.apply_or_skip_by(samples, &sums, apply)
    }

    /// [`apply_or_skip`](Self::apply_or_skip), given the `sums` of the squares of each gradient that
    /// the step has.
    pub fn apply_or_skip_by(
        &mut self,
        samples: f64,
        sums: &[f64],
        apply: Apply<'_, M>,
    ) -> Result<Step> {
        if samples == 0.0 {
            self.buffers.adopt(&mut self.model)?;
            return Ok(Step::Empty);
        }
        if !self.trained.iter().any(|trained| trained.has_gradient) {
            self.warn_of_no_gradients();
        }
        let mut squares = 0.0;
        let mut first_non_finite = None;
        for (trained, sum) in self.trained.iter().filter(|trained| trained.has_gradient).zip(sums) {
            // If a tensor's values cannot be accessed, fail before any tensor has changed.
            trained.tensor.check_values(&mut self.model)?;
            squares += sum;
            if !squares.is_finite() {
                first_non_finite.get_or_insert(&trained.tensor);
            }
        }
        self.schedule.fix_factor(self.steps);
        self.steps += 1;
        if let Some(tensor) = first_non_finite {
            // The finite elements of a gradient with an infinity or NaN may be huge, and error
            // feedback would go on sending their residuals for many steps.
            self.trained.iter().for_each(TrainedTensor::forget_residuals);
            return self.skip(&format!("the gradient of '{}'", tensor.name()));
        }
        let gradient_norm = squares.sqrt();
        let clip = self.norm_max.filter(|&norm_max| gradient_norm > norm_max);
        self.buffers.adopt(&mut self.model)?;
        self.bps.trace_step(self.steps, StepEvent::OptimizerBegins);
        apply(self, clip.map_or(1.0, |norm_max| norm_max / gradient_norm))?;
        self.bps.trace_step(self.steps, StepEvent::OptimizerEnds);
        for trained in &mut self.trained {
            trained.has_had_gradient |= trained.has_gradient;
        }
        self.note_applied_step();
        Ok(Step::Applied { samples: samples as usize, gradient_norm })
    }

    /// Counts an applied step towards the warning about parameters without a gradient, and resets
    /// the count of steps skipped in a row.
    pub fn note_applied_step(&mut self) {
        self.unused.steps += 1;
        self.end_run_of_skips();
    }

    /// Runs each parameter group's built-in optimizer on this rank. Fails if the trainer uses the
    /// user's own optimizer, which happens only when `finish_training` finds accumulated batches to
    /// apply.
    pub fn apply_built_in(&mut self, gradient_scale: f64) -> Result<()> {
        if self.is_external() {
            return Err(Error::input(
                "batches were still accumulating, and only your own optimizer could apply them; \
                 call finish_epoch_with before finish_training",
            ));
        }
        for trained in self.trained.iter_mut().filter(|trained| trained.has_gradient) {
            let group = &self.groups[trained.group];
            let optimizer = group.optimizer.as_ref().expect("the trainer is not external");
            let rates = Rates { learning_rate: self.schedule.rate_of(group), gradient_scale };
            trained.slot.update(&trained.tensor, &mut self.model, optimizer, rates)?;
        }
        Ok(())
    }

    /// Gives the gradients, times `scale`, to the user's own optimizer.
    pub fn apply_external<E: Display>(
        &mut self,
        scale: f64,
        optimize: impl FnOnce(Update<'_, M>) -> Result<(), E>,
    ) -> Result<()> {
        let present = self.trained.iter_mut().filter(|trained| trained.has_gradient);
        let slots = present.map(|trained| (&trained.tensor, &mut trained.slot));
        let gradients = GradientSlot::export_all(slots, &self.model, scale)?;
        let learning_rate = self.schedule.rate_of(&self.groups[0]);
        optimize(Update { model: &mut self.model, gradients, learning_rate })
            .map_err(|cause| Error::input(format_args!("the optimizer failed: {cause}")))
    }
}
