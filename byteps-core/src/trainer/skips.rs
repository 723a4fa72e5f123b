//! Steps that are skipped because a gradient is not finite, and the end of a job that does nothing
//! else.

use super::agreement::list;
use super::{DistributedTrainer, Model, ROOT, Step};
use crate::log::warning;
use crate::{Error, Result};

/// After this many skipped steps in a row, training is not going to recover.
const IN_A_ROW_MAX: u64 = 100;

/// What one rank's own gradients for a tensor were like, since steps began to be skipped.
///
/// The exchange replaces a gradient by the average, so a rank must look before it sends. That costs
/// a pass over the gradient, and it looks only while steps are being skipped.
///
/// The greater of two explains the skips better.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) struct OwnGradients {
    /// In how many steps they were not finite.
    non_finite: u64,
    /// The largest sum of squares in the other steps.
    squares_max: f64,
}

impl OwnGradients {
    pub fn add(&mut self, squares: f64) {
        if squares.is_finite() {
            self.squares_max = self.squares_max.max(squares);
        } else {
            self.non_finite += 1;
        }
    }
}

/// The position of the first of the greatest.
fn worst(all: &[OwnGradients]) -> usize {
    (0..all.len()).fold(0, |worst, at| if all[at] > all[worst] { at } else { worst })
}

impl<M: Model> DistributedTrainer<M> {
    /// Ends a step, which has been counted, because `what` is not finite.
    pub(super) fn skip(&mut self, what: &str) -> Result<Step> {
        self.skipped_steps += 1;
        self.skipped_in_a_row += 1;
        if self.skipped_steps.is_power_of_two() && self.speaks_for_step() {
            let (label, steps, skipped) = (&self.label, self.steps, self.skipped_steps);
            warning!(
                "{label} skips step {steps}, because {what} is not finite ({skipped} skipped so far)"
            );
        }
        self.buffers.roll_back(&mut self.model)?;
        if self.skipped_in_a_row >= IN_A_ROW_MAX {
            self.give_up()?;
        }
        for trained in &mut self.trained {
            trained.own_gradients.get_or_insert_default();
        }
        Ok(Step::Skipped)
    }

    /// Whether this rank logs what happened in a step. Of ranks that step together, one is enough.
    pub(super) fn speaks_for_step(&self) -> bool {
        self.bps.rank() == ROOT || self.mode.steps_alone()
    }

    /// Notes a step that was not skipped.
    pub(super) fn end_run_of_skips(&mut self) {
        if std::mem::take(&mut self.skipped_in_a_row) > 0 {
            self.trained.iter_mut().for_each(|trained| trained.own_gradients = None);
        }
    }

    /// Always fails. The rank that is most to blame gets the reason with which to end the job, so
    /// that it is the verdict's culprit. The others get that verdict.
    fn give_up(&self) -> Result<()> {
        let by_tensor: Vec<_> =
            self.trained.iter().map(|trained| trained.own_gradients.unwrap_or_default()).collect();
        let at = worst(&by_tensor);
        let (parameter, own) = (self.trained[at].entry.name(), by_tensor[at]);
        let mut non_finite_ranks = vec![self.bps.rank()];
        if !self.mode.steps_alone() {
            let all = self.bps.all_gather("skips", &[own.non_finite as f64, own.squares_max])?;
            let decode = |&[non_finite, squares_max]: &[f64; 2]| OwnGradients {
                non_finite: non_finite as u64,
                squares_max,
            };
            let by_rank: Vec<_> = all.as_chunks().0.iter().map(decode).collect();
            if worst(&by_rank) != self.bps.rank() {
                // The culprit never comes to this barrier, so it ends with the verdict.
                return self.bps.barrier();
            }
            non_finite_ranks = (0..by_rank.len()).filter(|&r| by_rank[r].non_finite > 0).collect();
        }
        let cause = if own.non_finite > 0 {
            let ranks = list(&non_finite_ranks);
            format!("{ranks} gave gradients with NaN or infinity, such as that of '{parameter}'")
        } else {
            format!(
                "the gradients were too large to add up; the largest, of '{parameter}' on rank {}, \
                 had the norm {:.3e}",
                self.bps.rank(),
                own.squares_max.sqrt()
            )
        };
        Err(Error::input(format_args!(
            "{IN_A_ROW_MAX} steps in a row were skipped, up to step {}, because {cause}; check the \
             data and the loss there, or lower the learning rate or the loss scale",
            self.steps
        )))
    }
}
