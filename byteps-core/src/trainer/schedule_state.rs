//! Where a trainer is in its [`Schedule`].
//!
//! A schedule counts steps. If the batch size changes in a run of so many epochs, the run gets
//! another number of steps. The schedule then goes on counting in steps of the first size, by the
//! samples that pass, so it still ends with the run.

use serde::{Deserialize, Serialize};

use super::groups::ParameterGroup;
use super::minibatch::BatchPlace;
use super::{Model, Replica, Schedule};
use crate::log::warning;
use crate::{Error, Result};

/// A bound on counts of samples, which keeps the arithmetic on them within 64 bits.
const SAMPLES_MAX: u64 = 1 << 60;

/// A trainer's schedule and its place in that, as a checkpoint has them. The fields' names are part
/// of the file format.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct ScheduleClock {
    pub schedule: Option<Schedule>,
    /// How many samples, over all ranks, the schedule counts as one step. It is 0 before the first
    /// batch from a `Sampler`.
    step_samples: u64,
    /// By how many samples the schedule is ahead of the trainer's count of steps.
    lead_samples: i64,
    /// How many steps of `step_samples` the run has, if that is known.
    run_steps: Option<u64>,
}

impl ScheduleClock {
    /// Whether a trainer could have saved this clock.
    pub fn is_valid(&self) -> bool {
        self.step_samples.max(self.lead_samples.unsigned_abs()) <= SAMPLES_MAX
            && self.schedule.is_none_or(|schedule| schedule.check().is_ok())
    }

    pub fn factor(&self, steps: u64) -> f64 {
        let lead = self.lead_samples as f64 / self.step_samples.max(1) as f64;
        let steps = (steps as f64 + lead).max(0.0);
        self.schedule.map_or(1.0, |schedule| schedule.factor(steps, self.run_steps))
    }
}

pub(super) struct ScheduleState {
    pub clock: ScheduleClock,
    /// The schedule that the program gave to the builder.
    built: Option<Schedule>,
    /// The schedule of a checkpoint that has been loaded, until the next batch shows whether it goes
    /// on.
    loaded: Option<Schedule>,
    /// The schedule's factor for the step that is being made.
    factor: f64,
}

impl ScheduleState {
    pub fn new(schedule: Option<Schedule>) -> Self {
        let clock = ScheduleClock { schedule, ..ScheduleClock::default() };
        Self { clock, built: schedule, loaded: None, factor: 1.0 }
    }

    /// The clock as a checkpoint must have it.
    pub fn to_save(&self) -> ScheduleClock {
        ScheduleClock { schedule: self.loaded.or(self.clock.schedule), ..self.clock }
    }

    pub fn restore(&mut self, saved: ScheduleClock) {
        self.loaded = self.built.and(saved.schedule);
        self.clock = ScheduleClock { schedule: self.built, ..saved };
    }

    /// Fixes the schedule's factor for the step that follows the first `steps` steps.
    pub fn fix_factor(&mut self, steps: u64) {
        self.factor = self.clock.factor(steps);
    }

    /// The learning rate of a parameter group in the step for which `fix_factor` was called.
    pub fn rate_of(&self, group: &ParameterGroup) -> f64 {
        group.rate * self.factor
    }

    /// Counts a step that has taken this many `samples` of the data, the last of them from `batch`.
    /// The number is negative if a lost rank has given more back.
    pub fn count_step(&mut self, samples: i64, batch: &BatchPlace) {
        let ScheduleClock { step_samples, lead_samples, .. } = &mut self.clock;
        if batch.plan.steps.is_some() {
            return;
        }
        let step_samples = *step_samples as i64;
        *lead_samples = lead_samples.saturating_add(samples - step_samples);
        if batch.ends_epoch {
            // An epoch's last step counts as a whole one, however few samples it has.
            *lead_samples = lead_samples.saturating_add((-*lead_samples).rem_euclid(step_samples));
        }
    }
}

impl<M: Model> Replica<M> {
    /// Tells the schedule of a `batch` from a `Sampler`, of which `batches_per_step` make a step.
    pub fn plan_schedule(&mut self, batch: &BatchPlace, batches_per_step: usize) {
        let ScheduleState { clock, loaded, built, .. } = &mut self.schedule;
        let plan = &batch.plan;
        let step_samples = plan.batch_size.saturating_mul(batches_per_step as u64).min(SAMPLES_MAX);
        if clock.step_samples == 0 {
            clock.step_samples = step_samples;
        }
        // A program that computes its schedule from the batch size would now give other numbers of
        // steps than the clock counts in.
        let is_resized = step_samples != clock.step_samples && plan.steps.is_none();
        if let Some(loaded) = loaded.take().filter(|_| is_resized) {
            if Some(loaded) != *built && self.bps.rank() == super::ROOT {
                warning!(
                    "{}: the batch size has changed, so the checkpoint's schedule goes on, in steps \
                     of {} samples: {loaded:?}",
                    self.label,
                    clock.step_samples
                );
            }
            clock.schedule = Some(loaded);
        }
        let epoch_steps = plan.order.samples.map(|samples| samples.div_ceil(clock.step_samples));
        let by_epochs =
            epoch_steps.zip(plan.epochs).map(|(steps, epochs)| steps.saturating_mul(epochs));
        clock.run_steps = by_epochs.into_iter().chain(plan.steps).min();
    }

    /// Fails if the schedule ends with the run, and the run's length is unknown.
    pub fn check_schedule(&self) -> Result<()> {
        let ScheduleClock { schedule, run_steps, .. } = self.schedule.clock;
        if run_steps.is_some() || !schedule.is_some_and(|schedule| schedule.needs_run_steps()) {
            return Ok(());
        }
        Err(Error::input(format_args!(
            "the schedule of {} ends with the run, but the run's length is unknown; give the \
             schedule `over(steps)`, or use a Sampler with `steps` or with indexed data",
            self.label
        )))
    }
}
