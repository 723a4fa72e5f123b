//! The small tensor that travels with the gradients. It tells all ranks whether any of them still
//! has batches, which learning rates apply, and whether they split the data alike.
//!
//! It is reduced with `Max`. Each half of each rate sits in the low 32 bits of a word, and the next
//! bit says whether the rate is the group's own. Above them are the sender's standing and its rank
//! reversed, so all rates come from one rank: the lowest of those with the highest standing.

use xxhash_rust::xxh3::xxh3_64;

use super::groups::{Group, GroupRate};
use super::share_check::SplitSummary;
use crate::{Batch, ErrorKind, Op, Result, Runtime};

/// Users see it in a verdict or a warning, when some rank has not made one of these calls.
pub(super) const NAME: &str = "step_or_finish_or_save";

/// How far a rank is through its epoch. The later a rank last ran the user's loop, and so the
/// user's learning-rate schedule, the higher it stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Standing {
    /// In `finish_epoch` since an earlier exchange.
    Waiting = 0,
    /// In the first exchange of `finish_epoch`.
    Finishing = 1,
    /// In `save`.
    Saving = 2,
    /// In `step`.
    Stepping = 3,
}

const OWN_RATE: i64 = 1 << 32;
const RANK_SHIFT: u32 = 33;
const STANDING_SHIFT: u32 = 61;
const RANK_MAX: i64 = (1 << (STANDING_SHIFT - RANK_SHIFT)) - 1;
/// Loses against every word that a rank can send.
const SILENT: i64 = i64::MIN;

/// Where each pair of words lies. The first three hold a number and its complement, so that the
/// result has the largest and the smallest number that any rank sent.
const MEETING: usize = 0;
const STEPS: usize = 1;
const SPLITS: usize = 2;
/// Ones if any rank has a split that has not been compared.
const NEW_SPLITS: usize = 3;
/// The first group's rate. The other groups' follow.
const RATES: usize = 4;

/// What one rank says in the control tensor, beside its rates.
pub(super) struct Status {
    pub rank: usize,
    pub standing: Standing,
    pub steps: u64,
    pub splits: SplitSummary,
}

pub(super) struct Control {
    pairs: Vec<[i64; 2]>,
}

fn with_complement(number: u64) -> [i64; 2] {
    [number as i64, !(number as i64)]
}

impl Control {
    pub fn new(groups: usize) -> Self {
        Self { pairs: vec![[SILENT; 2]; RATES + groups] }
    }

    /// The tensor to exchange.
    pub fn stage(&mut self, status: Status, groups: &[Group]) -> &mut [i64] {
        let Status { rank, standing, steps, splits } = status;
        let claim = (standing as i64) << STANDING_SHIFT | (RANK_MAX - rank as i64) << RANK_SHIFT;
        self.pairs[MEETING] = [SILENT; 2];
        self.pairs[STEPS] = with_complement(steps);
        self.pairs[SPLITS] = with_complement(splits.hash);
        self.pairs[NEW_SPLITS] = [splits.is_new.into(); 2];
        for (pair, group) in self.pairs[RATES..].iter_mut().zip(groups) {
            let halves: [u32; 2] = bytemuck::cast(group.rate);
            let own_rate = if group.has_own_rate { OWN_RATE } else { 0 };
            *pair = halves.map(|half| claim | own_rate | i64::from(half));
        }
        self.pairs.as_flattened_mut()
    }

    /// Adds the tensor to a stepping rank's gradients. A rank that is not stepping has no `status`
    /// here: it has sent the tensor by itself, since it must know that there is a step first.
    pub fn join<'a>(
        &'a mut self,
        batch: &mut Batch<'a>,
        status: Option<Status>,
        groups: &[Group],
    ) -> Result<()> {
        let Some(status) = status else { return Ok(()) };
        batch.push_pull(NAME, self.stage(status, groups), Op::Max)
    }

    /// Whether some rank has a new split of its data, and the ranks' hashes of theirs differ.
    pub fn splits_may_differ(&self) -> bool {
        let [largest, not_smallest] = self.pairs[SPLITS];
        self.pairs[NEW_SPLITS][0] == 1 && largest != !not_smallest
    }

    /// The highest of all ranks.
    pub fn standing(&self) -> Standing {
        use Standing::*;
        [Waiting, Finishing, Saving, Stepping]
            [(self.pairs[RATES][0] >> STANDING_SHIFT) as usize % 4]
    }

    /// The fewest and the most steps that a rank has taken.
    pub fn steps(&self) -> (i64, i64) {
        let [most, not_fewest] = self.pairs[STEPS];
        (!not_fewest, most)
    }

    /// The rank whose rates won.
    pub fn leader(&self) -> usize {
        (RANK_MAX - (self.pairs[RATES][0] >> RANK_SHIFT & RANK_MAX)) as usize
    }

    pub fn rates(&self) -> impl Iterator<Item = GroupRate> {
        self.pairs[RATES..].iter().map(|pair| GroupRate {
            rate: bytemuck::cast(pair.map(|word| word as u32)),
            is_own: pair[0] & OWN_RATE != 0,
        })
    }

    /// Makes sure that all ranks are about to do what `doing` says, which continues a sentence that
    /// starts with a rank. One that is in a step instead would wait for this rank for ever, and it
    /// has sent this same tensor. Returns false if some are saving instead, and this rank `may_join`.
    pub fn meet(
        &mut self,
        bps: &Runtime,
        [doing, advice]: [&str; 2],
        may_join: bool,
    ) -> Result<bool> {
        self.pairs.fill([SILENT; 2]);
        self.pairs[MEETING] = with_complement(xxh3_64(doing.as_bytes()));
        bps.push_pull(NAME, self.pairs.as_flattened_mut(), Op::Max)?;
        let [largest, not_smallest] = self.pairs[MEETING];
        let others = if self.pairs[RATES][0] != SILENT {
            let call = match self.standing() {
                Standing::Stepping => "step",
                Standing::Saving if may_join => return Ok(false),
                Standing::Saving => "save",
                _ => "finish_epoch or finish_training",
            };
            format!("rank {} is in {call}", self.leader())
        } else if largest != !not_smallest {
            "another rank averages another metric, or one of them loads".to_owned()
        } else {
            return Ok(true);
        };
        let message = format!("rank {} {doing} while {others}; {advice}", bps.rank());
        Err(bps.fail(ErrorKind::Mismatch, &message))
    }
}
