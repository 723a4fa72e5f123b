//! How far a rank is through its epoch.

use serde::{Deserialize, Serialize};

/// How far a rank is through the present epoch, and what sizes its batches have had. A checkpoint
/// has an `EpochPosition` for each rank.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct EpochPosition {
    /// How many batches the rank has taken in this epoch. A checkpoint keeps this number in its
    /// `byteps/counts` tensor, and not in its JSON metadata.
    #[serde(skip)]
    pub batches: usize,
    /// How many samples the rank has taken in this epoch. It is too low if the epoch was resumed
    /// from a checkpoint that lacks this number.
    pub samples: u64,
    /// The number of samples in the epoch's first batch, or 0 if that is not known. Until that
    /// batch comes, it is the previous epoch's number.
    pub batch_size: u64,
    /// How many batches have had `batch_size` samples since `batch_size` last changed, in earlier
    /// epochs too.
    pub full_batches: u64,
    /// Whether the batches of any epoch have differed in size, other than by a short one at its
    /// end.
    pub sizes_vary: bool,
    /// Whether the rank seems to have no batches left: its last batch was smaller than
    /// `batch_size`, or it has called `finish_epoch`.
    pub has_run_out: bool,
    /// How many samples the rank took in the whole previous epoch, if that is known.
    pub last_epoch_samples: Option<u64>,
}

impl EpochPosition {
    /// The position from a checkpoint that has the count of batches and nothing else.
    pub fn of_unknown_sizes(batches: usize) -> Self {
        Self { batches, ..Self::default() }
    }

    pub fn add_batch(&mut self, samples: u64) {
        if self.batches == 0 && samples != self.batch_size {
            self.batch_size = samples;
            self.full_batches = 0;
        }
        self.sizes_vary |= self.has_run_out || samples > self.batch_size;
        self.has_run_out = samples < self.batch_size;
        self.full_batches = self.full_batches.saturating_add((samples == self.batch_size).into());
        self.samples = self.samples.saturating_add(samples);
        self.batches += 1;
    }

    /// Encodes every field but `batches`, for sending to the rank that writes a checkpoint.
    pub fn encode(&self) -> [u64; 6] {
        let sizes_vary = self.sizes_vary.into();
        let has_run_out = self.has_run_out.into();
        let last_epoch = self.last_epoch_samples.unwrap_or(u64::MAX);
        [self.samples, self.batch_size, self.full_batches, sizes_vary, has_run_out, last_epoch]
    }

    pub fn decode(words: [u64; 6]) -> Self {
        let [samples, batch_size, full_batches, sizes_vary, has_run_out, last_epoch] = words;
        Self {
            batches: 0,
            samples,
            batch_size,
            full_batches,
            sizes_vary: sizes_vary != 0,
            has_run_out: has_run_out != 0,
            last_epoch_samples: (last_epoch != u64::MAX).then_some(last_epoch),
        }
    }

    pub fn start_next_epoch(&mut self) {
        let last = std::mem::take(self);
        if last.batch_size > 0 {
            self.batch_size = last.batch_size;
            self.full_batches = last.full_batches;
            self.sizes_vary = last.sizes_vary;
            self.last_epoch_samples = Some(last.samples);
        }
    }
}
