//! The small tensor that travels with the gradients. It tells all ranks whether any of them still
//! has batches, and which learning rates apply.
//!
//! It is reduced with `Max`. Each half of each rate sits in the low 32 bits of a word, below the
//! sender's standing and its rank reversed, so the whole result comes from one rank: the lowest of
//! those with the highest standing.

use xxhash_rust::xxh3::xxh3_64;

use super::Group;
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

const RANK_SHIFT: u32 = 32;
const STANDING_SHIFT: u32 = 61;
const RANK_MAX: i64 = (1 << (STANDING_SHIFT - RANK_SHIFT)) - 1;
/// Loses against every word that a rank can send.
const SILENT: i64 = i64::MIN;

/// A pair of words for a metric's name, one for each group's rate, and one for the count of steps.
pub(super) struct Control {
    pairs: Vec<[i64; 2]>,
}

impl Control {
    pub fn new(groups: usize) -> Self {
        Self { pairs: vec![[SILENT; 2]; 2 + groups] }
    }

    /// The tensor to exchange.
    pub fn stage(
        &mut self,
        rank: usize,
        standing: Standing,
        steps: u64,
        rates: impl Iterator<Item = f64>,
    ) -> &mut [i64] {
        let claim = (standing as i64) << STANDING_SHIFT | (RANK_MAX - rank as i64) << RANK_SHIFT;
        let last = self.pairs.len() - 1;
        (self.pairs[0], self.pairs[last]) = ([SILENT; 2], [steps as i64, !(steps as i64)]);
        for (pair, rate) in self.pairs[1..].iter_mut().zip(rates) {
            let halves: [u32; 2] = bytemuck::cast(rate);
            *pair = halves.map(|half| claim | i64::from(half));
        }
        self.pairs.as_flattened_mut()
    }

    /// A stepping rank sends it with its gradients. Any other has done so by itself, since it must
    /// know that there is a step before it sends any.
    pub fn join<'a>(
        &'a mut self,
        batch: &mut Batch<'a>,
        (rank, standing, steps): (usize, Standing, u64),
        groups: &[Group],
    ) -> Result<()> {
        if standing != Standing::Stepping {
            return Ok(());
        }
        let words = self.stage(rank, standing, steps, groups.iter().map(|group| group.rate));
        batch.push_pull(NAME, words, Op::Max)
    }

    /// The highest of all ranks.
    pub fn standing(&self) -> Standing {
        use Standing::*;
        [Waiting, Finishing, Saving, Stepping][(self.pairs[1][0] >> STANDING_SHIFT) as usize % 4]
    }

    /// The fewest and the most steps that a rank has taken.
    pub fn steps(&self) -> (i64, i64) {
        let [most, not_fewest] = self.pairs[self.pairs.len() - 1];
        (!not_fewest, most)
    }

    /// The rank whose rates won.
    pub fn leader(&self) -> usize {
        (RANK_MAX - (self.pairs[1][0] >> RANK_SHIFT & RANK_MAX)) as usize
    }

    pub fn rates(&self) -> impl Iterator<Item = f64> {
        self.pairs[1..self.pairs.len() - 1]
            .iter()
            .map(|pair| bytemuck::cast(pair.map(|word| word as u32)))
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
        let hash = xxh3_64(doing.as_bytes()) as i64;
        self.pairs.fill([SILENT; 2]);
        self.pairs[0] = [hash, !hash];
        bps.push_pull(NAME, self.pairs.as_flattened_mut(), Op::Max)?;
        let [largest, not_smallest] = self.pairs[0];
        let others = if self.pairs[1][0] != SILENT {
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
