//! The control tensor: a few integers that synchronous ranks all-reduce whenever they exchange
//! gradients or weights. It tells all ranks whether any of them still has batches, which learning
//! rates apply, whether they split the data alike, and whether one of them wants to stop.
//!
//! The tensor is reduced with `Max`. Each half of each f64 learning rate sits in the low 32 bits of
//! an i64, and the next bit is the parameter group's `has_own_rate`. Above that bit are the
//! sender's rank, reversed, and then its `Activity`, which says what trainer call the sender is in.
//! So all rates come from one rank: the lowest of the ranks with the highest `Activity`.

use std::ops::RangeInclusive;

use xxhash_rust::xxh3::xxh3_64;

use super::groups::{GroupRate, ParameterGroup};
use super::minibatch::BatchPlace;
use super::share_check::SplitSummary;
use crate::{Batch, ErrorKind, Op, Result, Runtime};

/// The name of the `ControlTensor`'s all-reduce. Users see it in an error or a warning when some
/// rank has not called `step`, `finish_epoch` or `save`.
pub(super) const NAME: &str = "step_or_finish_or_save";

/// How the phrase starts that `average_metric` gives to `agree_on_call`.
pub(super) const METRIC_CALL: &str = "averages the metric";

/// Which call of the trainer a rank is in. The more recently a rank ran the user's loop, and so the
/// user's learning-rate schedule, the higher the variant's value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Activity {
    /// The rank has run out of batches, and has already joined one of the other ranks' steps from
    /// `finish_epoch` or `finish_training`.
    Waiting = 0,
    /// The rank has just run out of batches: it is in `finish_epoch` or `finish_training`, and has
    /// not yet joined the other ranks' steps from there.
    Finishing = 1,
    /// The rank is in `DistributedTrainer::save`.
    Saving = 2,
    /// The rank is in `DistributedTrainer::step`.
    Stepping = 3,
}

/// The bit, in a learning rate's elements of the `ControlTensor`, that is set if the program has
/// given that parameter group a rate with `set_group_learning_rate`.
const OWN_RATE: i64 = 1 << 32;
const RANK_SHIFT: u32 = 33;
const ACTIVITY_SHIFT: u32 = 61;
const RANK_MAX: i64 = (1 << (ACTIVITY_SHIFT - RANK_SHIFT)) - 1;
/// The value of an element of the `ControlTensor` that a rank leaves unset. The all-reduce takes
/// the maximum, so any other rank's value replaces this one.
const UNSET: i64 = i64::MIN;

/// This constant and the next six are indices into `ControlTensor::pairs`. The first three pairs
/// hold the hash of the phrase given to `agree_on_call`, the step count, and the hash of the
/// `Sharder` settings. Each holds the number and its bitwise complement, so that a `Max` all-reduce
/// gives both the largest and the smallest number that any rank sent.
const CALL: usize = 0;
const STEPS: usize = 1;
const SPLITS: usize = 2;
/// The index in `ControlTensor::pairs` of a flag, which is 1 if any rank has `Sharder` settings
/// that have not been compared with the other ranks'.
const NEW_SPLITS: usize = 3;
/// The index in `ControlTensor::pairs` of a flag, which is 1 if any rank wants the loop to stop.
const STOP: usize = 4;
/// The index in `ControlTensor::pairs` of the first of the `BatchPlace::facts` of the step's batch.
/// Each is there with its complement.
const BATCH: usize = 5;
/// The index in `ControlTensor::pairs` of the first parameter group's learning rate. The other
/// groups' rates follow.
const RATES: usize = BATCH + BatchPlace::FACT_NAMES.len();

/// What one rank writes into the `ControlTensor`, besides its learning rates.
pub(super) struct ControlStatus {
    pub rank: usize,
    pub activity: Activity,
    pub steps: u64,
    pub splits: SplitSummary,
    pub wants_stop: bool,
    /// The batch that ends the step, if the rank is in `step_on`.
    pub batch: Option<BatchPlace>,
}

/// A small tensor that the ranks all-reduce to learn which trainer call the others are in, their
/// step counts and learning rates, and whether their `Sharder` settings differ. Ranks that make
/// every step together send it with each step. Its getters read the last all-reduce's result.
pub(super) struct ControlTensor {
    pairs: Vec<[i64; 2]>,
    /// Whether this rank has warned that another rank's learning rates replace its own.
    pub has_warned_of_rates: bool,
}

fn with_complement(number: u64) -> [i64; 2] {
    [number as i64, !(number as i64)]
}

impl ControlTensor {
    pub fn new(groups: usize) -> Self {
        Self { pairs: vec![[UNSET; 2]; RATES + groups], has_warned_of_rates: false }
    }

    /// Writes this rank's status and learning rates into the tensor, and returns its elements for
    /// the all-reduce.
    pub fn fill(&mut self, status: ControlStatus, groups: &[ParameterGroup]) -> &mut [i64] {
        let ControlStatus { rank, activity, steps, splits, wants_stop, batch } = status;
        let precedence =
            (activity as i64) << ACTIVITY_SHIFT | (RANK_MAX - rank as i64) << RANK_SHIFT;
        self.pairs[CALL] = [UNSET; 2];
        self.pairs[STEPS] = with_complement(steps);
        self.pairs[SPLITS] = with_complement(splits.hash);
        self.pairs[NEW_SPLITS] = [splits.is_new.into(); 2];
        self.pairs[STOP] = [wants_stop.into(); 2];
        let facts = batch.as_ref().map(BatchPlace::facts).unwrap_or_default();
        self.pairs[BATCH..RATES].copy_from_slice(&facts.map(with_complement));
        for (pair, group) in self.pairs[RATES..].iter_mut().zip(groups) {
            let halves: [u32; 2] = bytemuck::cast(group.rate);
            let own_rate = if group.has_own_rate { OWN_RATE } else { 0 };
            *pair = halves.map(|half| precedence | own_rate | i64::from(half));
        }
        self.pairs.as_flattened_mut()
    }

    /// Returns the elements for an all-reduce in the background, whose result must go to `take_result`.
    pub fn words(status: ControlStatus, groups: &[ParameterGroup]) -> Vec<i64> {
        Self::new(groups.len()).fill(status, groups).to_vec()
    }

    pub fn take_result(&mut self, words: &[i64]) {
        self.pairs.as_flattened_mut().copy_from_slice(words);
    }

    /// Adds this tensor's all-reduce to `batch`. Only a rank in `step` calls this. A rank that has
    /// run out of data all-reduces the tensor separately, to learn whether others are still
    /// training.
    pub fn add_to<'a>(
        &'a mut self,
        batch: &mut Batch<'a>,
        status: ControlStatus,
        groups: &[ParameterGroup],
    ) -> Result<()> {
        batch.push_pull(NAME, self.fill(status, groups), Op::Max)
    }

    /// Whether the ranks must compare their `Sharder` settings in full: some rank has new settings,
    /// and the ranks' hashes of their settings differ.
    pub fn splits_may_differ(&self) -> bool {
        let [largest, not_smallest] = self.pairs[SPLITS];
        self.pairs[NEW_SPLITS][0] == 1 && largest != !not_smallest
    }

    /// Whether some rank wants the loop to stop.
    pub fn has_stop(&self) -> bool {
        self.pairs[STOP][0] == 1
    }

    /// Whether some rank is in `agree_on_call`.
    pub fn has_call(&self) -> bool {
        self.pairs[CALL] != [UNSET; 2]
    }

    /// Makes the loop stop. All ranks must call it after the same step.
    pub fn set_stop(&mut self) {
        self.pairs[STOP] = [1; 2];
    }

    pub fn clear_stop(&mut self) {
        self.pairs[STOP] = [0; 2];
    }

    /// Says how the ranks' batches differ, if they do, in words that follow "the ranks differ in".
    pub fn difference_of_batches(&self) -> Option<String> {
        let facts = BatchPlace::FACT_NAMES.iter().zip(&self.pairs[BATCH..RATES]);
        let (at, (name, &[largest, not_smallest])) = facts
            .enumerate()
            .find(|(_, (_, [largest, not_smallest]))| *largest != !not_smallest)?;
        let (one, another) = (!not_smallest as u64, largest as u64);
        Some(match at {
            0 => format!("their {name}: one has left the loop, or calls step"),
            _ => format!("their {name}, which is {one} on one and {another} on another"),
        })
    }

    /// The highest `Activity` that any rank sent: stepping is above saving, and saving is above
    /// having run out of batches.
    pub fn activity(&self) -> Activity {
        use Activity::*;
        [Waiting, Finishing, Saving, Stepping]
            [(self.pairs[RATES][0] >> ACTIVITY_SHIFT) as usize % 4]
    }

    /// The fewest and the most steps that a rank has taken.
    pub fn steps(&self) -> RangeInclusive<i64> {
        let [most, not_fewest] = self.pairs[STEPS];
        !not_fewest..=most
    }

    /// The rank whose learning rates all ranks take: the lowest rank that is in `step`, or if there
    /// is none, the lowest of the ranks with the highest `Activity`.
    pub fn deciding_rank(&self) -> usize {
        (RANK_MAX - (self.pairs[RATES][0] >> RANK_SHIFT & RANK_MAX)) as usize
    }

    /// The learning rate that `deciding_rank` sent for the parameter group with this index.
    pub fn rate(&self, group: usize) -> GroupRate {
        let pair = self.pairs[RATES + group];
        GroupRate {
            rate: bytemuck::cast(pair.map(|word| word as u32)),
            is_own: pair[0] & OWN_RATE != 0,
        }
    }

    /// Ends the job unless all ranks are about to make the same `call`, a phrase such as "loads a
    /// checkpoint" that follows "rank 3" in the error message. The check all-reduces this tensor,
    /// and not one of its own, so that it also meets a rank that is in `step`. That rank would
    /// otherwise wait for ever.
    ///
    /// Returns false if other ranks are saving and `may_join_save` is set. This rank must then join
    /// their save, and try again.
    pub fn agree_on_call(
        &mut self,
        bps: &Runtime,
        call: &str,
        advice: &str,
        may_join_save: bool,
    ) -> Result<bool> {
        let stop = self.pairs[STOP];
        self.pairs.fill([UNSET; 2]);
        self.pairs[STOP] = stop;
        self.pairs[CALL] = with_complement(xxh3_64(call.as_bytes()));
        bps.push_pull(NAME, self.pairs.as_flattened_mut(), Op::Max)?;
        let [largest, not_smallest] = self.pairs[CALL];
        let others = if self.pairs[RATES][0] != UNSET {
            let theirs = match self.activity() {
                Activity::Stepping => "step",
                Activity::Saving if may_join_save => return Ok(false),
                Activity::Saving => "save",
                // An asynchronous rank that has left the loop to stop joins the others' metrics.
                _ if may_join_save && self.has_stop() && call.starts_with(METRIC_CALL) => {
                    return Ok(true);
                }
                _ => "finish_epoch or finish_training",
            };
            format!("rank {} is in {theirs}", self.deciding_rank())
        } else if largest != !not_smallest {
            "another rank averages another metric, or one of them loads".to_owned()
        } else {
            return Ok(true);
        };
        let message = format!("rank {} {call} while {others}; {advice}", bps.rank());
        Err(bps.fail(ErrorKind::Mismatch, &message))
    }
}
