//! Checks that a run which resumes in mid-epoch keeps its batch size.
//!
//! The user's loop skips as many batches as had been taken before the save. With another batch size
//! that is another number of samples, so some would be repeated or left out. The trainer is never
//! told the batch size. It sees each batch's number of samples, and how many indices a `Sharder`
//! has given this rank. So it must tell a new batch size from these harmless cases: a short last
//! batch, a loop that drops that batch, a save after the epoch's last step, and batches that always
//! vary, as when `samples` counts tokens.

use std::cell::Cell;
use std::fmt::Display;

use super::epoch_position::EpochPosition;
use super::share_log::ShareLog;
use crate::log::warning;
use crate::{Error, Result};

/// After this many batches of one size, a program is taken to have a fixed batch size. Fewer may be
/// equal by chance.
const FIXED_AFTER: u64 = 3;

/// Checks that one rank keeps its batch size after loading a checkpoint from mid-epoch. It watches
/// the rank's batches until their size is clear.
pub(super) struct ResumeCheck {
    saved: EpochPosition,
    log: ShareLog,
    /// How many times the program had asked a `Sharder` for indices before the checkpoint was
    /// loaded.
    requests_at_load: u64,
    /// Whether the program has called `DistributedTrainer::batches` to learn how many batches to
    /// skip. A program that has not, as for fine-tuning, starts its loop anew, and may take any
    /// batch size.
    pub skips_batches: Cell<bool>,
    /// The number of samples in the first batch since the checkpoint was loaded.
    first_batch: Option<u64>,
    /// How many batches in a row have had the size `first_batch`, counting that first batch.
    repeats: u64,
    /// Set if the resumed epoch has ended early, and only the next epoch's first batch can tell
    /// whether a new batch size was the cause.
    early_end: Option<EarlyEnd>,
}

/// What is known of a resumed epoch that has ended sooner than the saved batch size explains.
struct EarlyEnd {
    /// The smallest new batch size that would explain why the resumed epoch ended early.
    size_min: u64,
    /// Whether the epoch is known to have had samples that the user's loop did not train on.
    has_left_samples: bool,
}

impl ResumeCheck {
    /// Starts checking that a run which was resumed in mid-epoch keeps its batch size. Returns
    /// `None` if the run was saved between epochs, or had no fixed batch size.
    pub fn new(saved: EpochPosition, log: &ShareLog) -> Option<Self> {
        let is_needed = saved.batches > 0 && saved.batch_size > 0 && !saved.sizes_vary;
        is_needed.then(|| Self {
            saved,
            log: log.clone(),
            requests_at_load: log.requests(),
            skips_batches: Cell::new(false),
            first_batch: None,
            repeats: 0,
            early_end: None,
        })
    }

    /// Fails if a batch of `samples` shows that the batch size has changed since the checkpoint.
    /// `now` is the position in the epoch before this batch. Returns whether checking must go on.
    pub fn check_batch(&mut self, samples: u64, now: &EpochPosition) -> Result<bool> {
        if !self.skips_batches.get() {
            return Ok(false);
        }
        if let Some(early_end) = &self.early_end {
            if samples >= early_end.size_min {
                if early_end.has_left_samples {
                    return Err(self.changed_to(samples));
                }
                warning!(
                    "the resumed epoch ended after {} samples, and the batch size has gone from {} \
                     to {samples}; any samples that were left in that epoch have not been trained on",
                    self.saved.samples,
                    self.saved.batch_size
                );
            }
            return Ok(false);
        }
        let first = *self.first_batch.get_or_insert(samples);
        if samples > first {
            // A larger batch after a smaller one shows that the program has no fixed batch size.
            return Ok(false);
        }
        let taken = (now.batches - self.saved.batches) as u64;
        if samples == first && self.repeats == taken {
            self.repeats += 1;
        }
        // Batches of equal size are evidence of a fixed batch size, whether they came before the
        // checkpoint or after it.
        let is_fixed = self.saved.full_batches.saturating_add(self.repeats) > FIXED_AFTER;
        if first == self.saved.batch_size || first == 0 || !is_fixed {
            return Ok(true);
        }
        match taken {
            0 if self.may_be_last(samples) => Ok(true),
            0 => Err(self.changed_at_first_batch(samples)),
            _ => Err(self.changed_to(first)),
        }
    }

    /// Fails if the length of the resumed epoch, which is ending, shows that the batch size has
    /// changed since the checkpoint. Returns whether the next batch must still be checked.
    pub fn check_end_of_epoch(&mut self, now: &EpochPosition) -> Result<bool> {
        if self.early_end.is_some() {
            return Ok(true);
        }
        if !self.skips_batches.get() || self.is_whole_epoch(now.samples) {
            return Ok(false);
        }
        self.early_end = match self.first_batch {
            None => self.check_end_without_batches()?,
            Some(first) => self.check_end_after_batches(first, now)?,
        };
        Ok(self.early_end.is_some())
    }

    /// Checks for a changed batch size when the user's loop has skipped every batch of the resumed
    /// epoch, as it does if the size has grown enough. Returns an `EarlyEnd` if the next batch must
    /// decide.
    fn check_end_without_batches(&self) -> Result<Option<EarlyEnd>> {
        let EpochPosition { batches, samples, batch_size, last_epoch_samples, .. } = self.saved;
        if self.saved.has_run_out {
            return Ok(None);
        }
        // A program that has not asked a `Sharder` for indices since the load may be giving up the
        // epoch on purpose.
        let has_taken_share = self.log.requests() > self.requests_at_load;
        let early_end = match self.share_len().filter(|_| has_taken_share) {
            Some(len) => {
                let left = len - samples;
                let size_min = len.div_ceil(batches as u64);
                // A loop may drop a short last batch. So untrained samples prove a new batch size
                // only if they fill a batch, or if the previous epoch dropped none.
                if left >= batch_size || last_epoch_samples == Some(len) {
                    let error = self.changed_to(format_args!(
                        "{size_min} or more, since its loop took none of the remaining {left} \
                         samples"
                    ));
                    return Err(Error::input(format_args!(
                        "{error}. If the loop leaves them out on purpose, call finish_epoch right \
                         after the load"
                    )));
                }
                EarlyEnd { size_min, has_left_samples: true }
            }
            None => EarlyEnd { size_min: batch_size.saturating_add(1), has_left_samples: false },
        };
        Ok((self.saved.full_batches >= FIXED_AFTER).then_some(early_end))
    }

    /// Fails if the batches since the checkpoint was loaded, the first of which had `first`
    /// samples, are exactly those that another batch size would give. Returns an `EarlyEnd` instead
    /// if the old size could explain them too.
    fn check_end_after_batches(&self, first: u64, now: &EpochPosition) -> Result<Option<EarlyEnd>> {
        let samples = now.samples - self.saved.samples;
        let batches = (now.batches - self.saved.batches) as u64;
        let Some(size) = self.size_that_leaves(samples) else { return Ok(None) };
        if first != size.min(samples) || batches != samples.div_ceil(size) {
            return Ok(None);
        }
        // A loop that kept the old batch size, and stopped early after one batch, looks the same.
        // So the next epoch's first batch must decide whether the size has changed.
        if first == self.saved.batch_size && self.saved.last_epoch_samples != self.share_len() {
            return Ok(Some(EarlyEnd { size_min: size, has_left_samples: true }));
        }
        Err(self.changed_to(size))
    }

    /// Whether the first batch since the checkpoint was loaded, which has `samples` samples, can be
    /// the epoch's short last batch.
    fn may_be_last(&self, samples: u64) -> bool {
        let total = self.saved.samples.saturating_add(samples);
        samples < self.saved.batch_size
            && !self.saved.has_run_out
            && (self.share_len().is_none() || self.is_whole_epoch(total))
    }

    fn is_whole_epoch(&self, samples: u64) -> bool {
        self.saved.last_epoch_samples == Some(samples)
            || self.log.for_training().iter().any(|share| share.len as u64 == samples)
    }

    /// How many samples this rank's training loop goes through in an epoch, if a `Sharder` gave
    /// them out. A `DataShare` with fewer samples than the checkpoint has counted is ignored: it is
    /// of another data set, or `step` is given a count of something other than samples.
    fn share_len(&self) -> Option<u64> {
        let lens = self.log.for_training().into_iter().map(|share| share.len as u64);
        lens.filter(|&len| len >= self.saved.samples).min()
    }

    /// The new batch size at which skipping the checkpoint's number of batches leaves exactly
    /// `samples` of this rank's samples for the epoch, if there is such a size.
    fn size_that_leaves(&self, samples: u64) -> Option<u64> {
        let skipped = self.share_len()?.checked_sub(samples)?;
        let batches = self.saved.batches as u64;
        let size = skipped / batches;
        (skipped.is_multiple_of(batches) && size > 0 && size != self.saved.batch_size)
            .then_some(size)
    }

    fn changed_at_first_batch(&self, samples: u64) -> Error {
        match self.size_that_leaves(samples).filter(|&size| size > samples) {
            Some(size) => self.changed_to(format_args!(
                "{samples} (or {size}, if this batch is the epoch's last)"
            )),
            None => self.changed_to(samples),
        }
    }

    fn changed_to(&self, new_size: impl Display) -> Error {
        let EpochPosition { batches, samples, batch_size, .. } = self.saved;
        Error::input(format_args!(
            "the checkpoint was saved in mid-epoch with batch size {batch_size}, after {samples} \
             samples, but this run has batch size {new_size}; skipping {batches} batch(es) then \
             repeats or leaves out samples. Resume with batch size {batch_size}, and change it \
             after finish_epoch"
        ))
    }
}
