//! A record of how a rank's [`Sharder`](super::Sharder)s have split their data sets.
//!
//! A sharder sends nothing and knows no trainer. It writes to this record, and the rank's trainers
//! read it: to compare the ranks' settings, and to learn how long a resumed epoch is.

use std::fmt;
use std::sync::{Arc, Mutex};

use crate::lock;

/// The most `Split`s, or different settings of a `Sharder`, that a `ShareLog` records. The earliest
/// are kept, so that a rank which is ahead of another has all the `Split`s of that other rank.
pub(super) const SPLITS_MAX: usize = 64;

/// The settings with which a `Sharder` split a data set. The ranks' parts cover the set without
/// overlap only if their settings are equal. The epoch is left out, because ranks may go through
/// their parts at their own pace.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub(super) struct Split {
    /// The seed of the shuffle, or `None` if the samples are not shuffled.
    pub seed: Option<u64>,
    pub samples: usize,
    pub equal_shares: bool,
}

/// A [`Split`] encoded for sending to other ranks. All zeros stand for no `Split`.
pub(super) type SplitWords = [u64; 4];

const IN_ORDER: u64 = 1;
const SHUFFLED: u64 = 2;

impl Split {
    pub fn encode(self) -> SplitWords {
        let order = if self.seed.is_some() { SHUFFLED } else { IN_ORDER };
        [order, self.seed.unwrap_or(0), self.samples as u64, self.equal_shares.into()]
    }

    pub fn decode([order, seed, samples, equal_shares]: SplitWords) -> Option<Self> {
        let seed = match order {
            IN_ORDER => None,
            SHUFFLED => Some(seed),
            _ => return None,
        };
        Some(Self { seed, samples: samples as usize, equal_shares: equal_shares != 0 })
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.seed {
            Some(seed) => write!(f, "{} samples shuffled with seed {seed}", self.samples)?,
            None => write!(f, "{} samples in order", self.samples)?,
        }
        f.write_str(if self.equal_shares { " with equal_shares" } else { "" })
    }
}

/// One rank's part of a data set: how the set was split, and how many samples the rank got.
#[derive(Clone, Copy, PartialEq, Debug)]
pub(super) struct DataShare {
    pub split: Split,
    pub len: usize,
}

/// A record of the parts of data sets that `Sharder`s have given to one rank. Clones refer to the
/// same record.
#[derive(Clone, Debug, Default)]
pub(crate) struct ShareLog(Arc<Mutex<ShareRecord>>);

#[derive(Debug, Default)]
struct ShareRecord {
    /// The parts of data sets that `Sharder`s have given this rank, without repeats and oldest
    /// first. At most `SPLITS_MAX` are kept.
    shares: Vec<DataShare>,
    requests: u64,
}

impl ShareLog {
    pub(super) fn record(&self, share: DataShare) {
        let mut record = lock(&self.0);
        record.requests += 1;
        if record.shares.len() < SPLITS_MAX && !record.shares.contains(&share) {
            record.shares.push(share);
        }
    }

    /// How many times the program has asked a `Sharder` for this rank's indices.
    pub(super) fn requests(&self) -> u64 {
        lock(&self.0).requests
    }

    /// How many different settings of a `Sharder` are recorded.
    pub(super) fn count(&self) -> usize {
        lock(&self.0).shares.len()
    }

    pub(super) fn splits(&self) -> Vec<Split> {
        lock(&self.0).shares.iter().map(|share| share.split).collect()
    }

    /// This rank's parts of data sets that its training loop may be going through, the oldest
    /// first. If any are shuffled, the unshuffled ones are taken to be for evaluation, and left
    /// out. A log that has reached `SPLITS_MAX` returns nothing, because it may lack the part in
    /// use.
    pub(super) fn for_training(&self) -> Vec<DataShare> {
        let shares = &lock(&self.0).shares;
        if shares.len() == SPLITS_MAX {
            return Vec::new();
        }
        let is_shuffled = |share: &DataShare| share.split.seed.is_some();
        let any_shuffled = shares.iter().any(is_shuffled);
        shares.iter().copied().filter(|share| is_shuffled(share) == any_shuffled).collect()
    }
}
