//! Checks that the ranks' [`Sharder`](super::Sharder)s split the data in the same way.
//!
//! Ranks that step together send a hash of their `Split`s, which are their sharders' settings, in
//! the `ControlTensor`. The details travel only when some rank has a new split and the hashes
//! differ. Asynchronous ranks never wait for each other, so each writes its split once to a table
//! that the owners store, and compares it with the splits already there.

use bytemuck::{cast, cast_slice};
use xxhash_rust::xxh3::xxh3_64;

use super::share_log::{SPLITS_MAX, ShareLog, Split, SplitWords};
use crate::store_client::{Aggregation, StoredTensor};
use crate::tensor::values::{OwnedValues, Values};
use crate::{Error, ErrorKind, Op, Reduction, Result, Runtime};

/// A hash of the `Sharder` settings that a rank has used, which the rank sends in the
/// `ControlTensor`.
#[derive(Clone, Copy, Default)]
pub(super) struct SplitSummary {
    pub hash: u64,
    /// Whether the rank has used `Sharder` settings that have not been compared with the other
    /// ranks' yet.
    pub is_new: bool,
}

/// Checks that this rank's `Sharder`s split their data sets as the other ranks' do.
pub(super) struct ShareCheck {
    log: ShareLog,
    /// The `Sharder` settings that `summary` is the hash of.
    splits: Vec<Split>,
    summary: SplitSummary,
    /// A stored value with a [`SplitRow`] for each rank, through which asynchronous ranks compare
    /// their `Sharder` settings. It is `None` for other ranks, in a job of one, and once this rank
    /// has filled in its row.
    table: Option<StoredTensor>,
}

/// A rank's epoch and `Sharder` settings, as a row of the stored table through which asynchronous
/// ranks compare those settings. The owners add only floats, so the epoch and the settings are cut
/// into 32-bit integers, and each f64 holds such an integer plus one. A row that contains a zero
/// has not been fully written.
type SplitRow = [f64; 10];

fn encode_row(epoch: usize, split: Split) -> SplitRow {
    let mut words = [epoch as u64; 5];
    words[1..].copy_from_slice(&split.encode());
    cast::<_, [u32; 10]>(words).map(|half| f64::from(half) + 1.0)
}

fn decode_row(row: &SplitRow) -> Option<(usize, Split)> {
    if row.contains(&0.0) {
        return None;
    }
    let [epoch, split @ ..]: [u64; 5] = cast(row.map(|number| (number - 1.0) as u32));
    Some((epoch as usize, Split::decode(split)?))
}

fn table_of(rows: &[SplitRow]) -> Result<OwnedValues> {
    OwnedValues::new(Values::new(rows.as_flattened()))
}

impl ShareCheck {
    /// Starts checking that all ranks' `Sharder`s have the same settings. All ranks must call it,
    /// since asynchronous ranks create the stored `table` together.
    pub fn new(bps: &Runtime, is_async: bool) -> Result<Self> {
        let mut table = None;
        if is_async && bps.size() > 1 {
            let empty = table_of(&vec![SplitRow::default(); bps.size()])?;
            let (stored_tensor, load) = StoredTensor::create_accumulator(
                bps,
                "sharders".into(),
                empty,
                Aggregation::Asynchronous,
            )?;
            load.wait()?;
            table = Some(stored_tensor);
        }
        let log = bps.attachment::<ShareLog>();
        Ok(Self { log, splits: Vec::new(), summary: SplitSummary::default(), table })
    }

    /// Returns a hash of the `Sharder` settings that this rank has used, to send in the
    /// `ControlTensor`.
    pub fn summarize(&mut self) -> SplitSummary {
        if self.log.count() != self.splits.len() {
            self.splits = self.log.splits();
            self.splits.sort();
            self.summary = SplitSummary { hash: xxh3_64(cast_slice(&self.words())), is_new: true };
        }
        self.summary
    }

    fn words(&self) -> Vec<SplitWords> {
        self.splits.iter().map(|split| split.encode()).collect()
    }

    /// Ends the job if a rank's `Sharder` settings disagree with those of the lowest rank that has
    /// any. All ranks must call it, after they have all-reduced their [hashes](Self::summarize).
    ///
    /// A rank may have used settings (a `Split`) that another has not, as when it evaluates alone.
    /// Two ranks disagree only if each has a `Split` that the other lacks, and those two are both
    /// shuffled or both in order.
    pub fn compare(&mut self, bps: &Runtime, may_differ: bool) -> Result<()> {
        self.summary.is_new = false;
        if !may_differ {
            return Ok(());
        }
        let mut own = self.words();
        own.resize(SPLITS_MAX, SplitWords::default());
        let all = bps.all_gather::<i64>("sharders", cast_slice(&own))?;
        let decode = |words: &[SplitWords]| -> Vec<Split> {
            words.iter().copied().filter_map(Split::decode).collect()
        };
        let by_rank = cast_slice(&all).chunks(SPLITS_MAX).map(decode).enumerate();
        let mut by_rank = by_rank.filter(|(_, splits)| !splits.is_empty());
        let Some((first, firsts)) = by_rank.next() else { return Ok(()) };
        for (other, others) in by_rank {
            for is_shuffled in [true, false] {
                let only_in = |these: &[Split], those: &[Split]| {
                    let mut extra = these.iter().copied().filter(|split| !those.contains(split));
                    extra.find(|split| split.seed.is_some() == is_shuffled)
                };
                if let Some((ours, theirs)) =
                    only_in(&firsts, &others).zip(only_in(&others, &firsts))
                {
                    return Err(mismatch(bps, [(first, ours), (other, theirs)]));
                }
            }
        }
        Ok(())
    }

    /// On an asynchronous rank, ends the job if another rank has stored different `Sharder`
    /// settings for the same epoch. It checks once, at the rank's first batch from a `Sharder`, and
    /// waits only for the owners. On any other rank it does nothing.
    pub fn compare_with_owners(&mut self, bps: &Runtime, epoch: usize) -> Result<()> {
        let Some(table) = &self.table else { return Ok(()) };
        let Some(own) = self.log.for_training().last().map(|share| share.split) else {
            return Ok(());
        };
        let mut rows = vec![SplitRow::default(); bps.size()];
        rows[bps.rank()] = encode_row(epoch, own);
        // Each rank reads the table only after the owners have stored all of that rank's row, so of
        // any two ranks, at least one sees the other's row.
        table.push_pull(table_of(&rows)?, Reduction::from(Op::Sum).into())?.wait()?;
        let rows = table.pull()?.into_values()?;
        self.table = None;
        for (rank, row) in cast_slice::<_, SplitRow>(rows.bytes()).iter().enumerate() {
            // Compare only settings of the same epoch: resumed ranks may be in different epochs,
            // and a program may use a new seed in each.
            if let Some((their_epoch, theirs)) = decode_row(row)
                && their_epoch == epoch
                && theirs != own
            {
                return Err(mismatch(bps, [(rank, theirs), (bps.rank(), own)]));
            }
        }
        Ok(())
    }
}

fn mismatch(bps: &Runtime, mut splits_by_rank: [(usize, Split); 2]) -> Error {
    splits_by_rank.sort();
    let [(first, firsts), (other, others)] = splits_by_rank;
    let message = format!(
        "the ranks' Sharders differ, so some samples would be repeated and others left out: rank \
         {first} shares out {firsts}, and rank {other} {others}; give the Sharder the same number \
         of samples, seed and settings on every rank"
    );
    bps.fail(ErrorKind::Mismatch, &message)
}
