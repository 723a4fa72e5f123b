//! Gives a joiner a trainer's state. Donors and joiners run the same code, so the parts come in one order.

use serde::{Deserialize, Serialize};

use super::ReturnedSamples;
use crate::runtime::StateTransfer;
use crate::trainer::agreement;
use crate::trainer::groups::GroupRate;
use crate::trainer::minibatch::DataOrder;
use crate::trainer::model_tensor::TensorRole;
use crate::trainer::schedule_state::ScheduleClock;
use crate::trainer::skips::SkipCounts;
use crate::trainer::{Model, Replica};
use crate::{Result, lock};

/// The small parts of a trainer's state at the start of a step. The program may change them before it
/// gives its gradients, and a joiner's program will do the same.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Progress {
    steps: u64,
    /// The count of steps at the last automatic save.
    pub saved_at_step: u64,
    skips: SkipCounts,
    epoch: usize,
    cursor: u64,
    returned: ReturnedSamples,
    order: Option<DataOrder>,
    has_just_ended_epoch: bool,
    rates: Vec<GroupRate>,
    schedule: ScheduleClock,
    have_had_gradients: Vec<bool>,
    kept_values: Vec<Vec<u8>>,
}

impl<M: Model> Replica<M> {
    pub fn remember_step_start(&mut self, saved_at_step: u64) -> Result<()> {
        let rates = self
            .groups
            .iter()
            .map(|group| GroupRate { rate: group.rate, is_own: group.has_own_rate });
        self.recovery.step_start = Some(Progress {
            steps: self.steps,
            saved_at_step,
            skips: self.skips,
            epoch: self.epoch,
            cursor: self.cursor,
            returned: self.returned.clone(),
            order: self.order,
            has_just_ended_epoch: self.has_just_ended_epoch,
            rates: rates.collect(),
            schedule: self.schedule.to_save(),
            have_had_gradients: self
                .trained
                .iter()
                .map(|trained| trained.has_had_gradient)
                .collect(),
            kept_values: self.kept.encode_values()?,
        });
        Ok(())
    }

    /// Undoes what the program has changed in the present step, which will not be made.
    pub(super) fn return_to_step_start(&mut self) -> Result<()> {
        let start = self.recovery.step_start.take();
        self.recovery.end_step();
        start.map_or(Ok(()), |start| self.take_progress_of_step(start))
    }

    fn take_progress_of_step(&mut self, start: Progress) -> Result<()> {
        (self.steps, self.skips) = (start.steps, start.skips);
        (self.epoch, self.cursor, self.returned) = (start.epoch, start.cursor, start.returned);
        (self.order, self.has_just_ended_epoch) = (start.order, start.has_just_ended_epoch);
        self.groups.iter_mut().zip(start.rates).for_each(|(group, rate)| group.take_rate(rate));
        for (trained, has_had) in self.trained.iter_mut().zip(start.have_had_gradients) {
            trained.has_had_gradient = has_had;
        }
        self.schedule.restore(start.schedule);
        self.kept.restore_values(&start.kept_values)
    }

    /// Gives this trainer's state to the joiners, or on a joiner takes it. `others` says how many more
    /// trainers will follow.
    pub fn hand_over(&mut self, transfer: &mut StateTransfer<'_>, others: usize) -> Result<()> {
        let mut description = self.recovery.description.clone();
        let contents =
            format!("{} and {others} more, which keeps {}", self.label, self.kept.describe());
        description.insert("the trainer in the loop".into(), contents);
        agreement::check_description(transfer.runtime(), &self.label, &description)?;

        let own =
            self.recovery.step_start.clone().map(|start| (start, self.recovery.results.clone()));
        let (start, results) = transfer.object(&own)?;
        // The ranks' buffers differ once they have made a forward pass. If the ranks step by themselves,
        // so does all else.
        let steps_alone = self.steps_alone();
        for tensor in &self.tensors {
            transfer.set_from_first(steps_alone || tensor.role == TensorRole::Buffer);
            tensor.hand_over(&mut self.model, transfer)?;
        }
        transfer.set_from_first(steps_alone);
        for trained in self.trained.iter_mut().filter(|_| !self.recovery.is_updated_on_store) {
            for (part, layout) in trained.optimizer_parts(&self.groups) {
                if transfer.is_joiner() {
                    trained.slot.fill_part(part, layout, |bytes| transfer.receive(bytes))?;
                } else if let Some(values) = trained.slot.part(part)? {
                    transfer.give(values.as_values().as_bytes())?;
                }
            }
        }
        self.kept.hand_over(transfer)?;
        if let Some(outer) = &self.recovery.outer_optimizer {
            lock(outer).hand_over(transfer)?;
        }
        if transfer.is_joiner() {
            self.take_progress_of_step(start.clone())?;
            self.buffers.remember(&mut self.model)?;
            (self.recovery.step_start, self.recovery.results) = (Some(start), results);
        }
        Ok(())
    }

    /// Makes a trainer that does not hand out the batches ready to step, after a handover.
    pub fn finish_joining(&mut self) {
        self.recovery.lacks_state = false;
        self.recovery.end_step();
    }
}
