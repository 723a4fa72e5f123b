//! A trainer's checkpoints. `docs/reference/checkpoint-format.md` lists what is in one.
//!
//! This file saves and restores what every trainer has: its step and epoch counts, its learning
//! rates and each rank's position in the epoch. The `Strategy` adds the model and the optimizer's
//! state.

use std::ffi::OsString;
use std::path::Path;

use bytemuck::{Pod, Zeroable, cast_slice};
use serde::{Deserialize, Serialize};

use super::control::Activity;
use super::epoch_position::EpochPosition;
use super::groups::{GroupRate, SavedGroup};
use super::resume_check::ResumeCheck;
use super::snapshot::ModelBuffers;
use super::strategy::StrategyRestore;
use super::{DistributedTrainer, Model, ROOT, Replica, Strategy};
use crate::log::warning;
use crate::state::{self, Checkpoint, Manifest, PREFIX, Scope, StateDict};
use crate::tensor::values::{OwnedValues, Values};
use crate::{DType, Element, Error, ErrorKind, Result};

/// The name, in a checkpoint, of a table with the [`SavedCounts`] of each rank.
const COUNTS: &str = "byteps/counts";
/// The name, in a checkpoint, of a table with a row for each rank, and in it the learning rate of
/// each parameter group.
const RATES: &str = "byteps/rates";

/// One rank's progress in training, as a row of the checkpoint's [`COUNTS`] table.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SavedCounts {
    steps: i64,
    skipped_steps: i64,
    epoch: i64,
    /// How many batches the rank has taken in `epoch`.
    batches: i64,
}

/// The trainer's part of the JSON metadata in a checkpoint, `Manifest::trainer`. The fields' names
/// are part of the file format.
#[derive(Serialize, Deserialize)]
struct TrainerMetadata {
    /// The parameter groups, in the order of their learning rates in the [`RATES`] table.
    groups: Vec<SavedGroup>,
    /// Each rank's place in its epoch.
    progress: Vec<EpochPosition>,
}

impl TrainerMetadata {
    /// Parses the metadata. Returns `None` for a file that was written without it.
    fn read(checkpoint: &Checkpoint, groups: usize) -> Result<Option<Self>> {
        let Some(text) = &checkpoint.info.trainer else { return Ok(None) };
        let ranks = checkpoint.info.workers;
        match serde_json::from_str::<Self>(text) {
            Ok(read) if read.groups.len() == groups && read.progress.len() == ranks => {
                Ok(Some(read))
            }
            _ => Err(checkpoint.refuse("it is damaged: its metadata is garbled")),
        }
    }
}

/// What a checkpoint has for this rank, checked and not yet applied.
struct TrainerRestore<'a, M: Model> {
    counts: SavedCounts,
    position: EpochPosition,
    /// The learning rate of each parameter group.
    rates: Vec<GroupRate>,
    /// Set if the parameter groups may have been matched with the wrong saved learning rates. It
    /// says, for a warning, how they were matched.
    uncertain_match: Option<&'static str>,
    /// Whether the ranks restart a partly finished epoch, because the number of ranks has changed.
    restarts_epoch: bool,
    strategy: StrategyRestore<'a, M>,
}

impl<M: Model> DistributedTrainer<M> {
    /// Writes a checkpoint, from which training can resume bit for bit, to one safetensors file on
    /// rank 0. It has the model, the optimizer's state wherever that is kept, the compression's
    /// residuals, the weights that ranks share under EASGD or Downpour, and each rank's position in
    /// its epoch. A crash during the save leaves the previous file intact.
    ///
    /// All ranks must call it after the same step, or after `finish_epoch`. A rank that has run out
    /// of batches joins by itself, in `finish_epoch`; if it is asynchronous, in its next
    /// `average_metric` or `finish_training`. Saving changes nothing in the trainer: batches that
    /// are still accumulating go on doing so, and a resumed run takes them again.
    ///
    /// # Errors
    ///
    /// If the file cannot be written, the error is of kind [`Checkpoint`](ErrorKind::Checkpoint)
    /// and the job goes on. [`Mismatch`](ErrorKind::Mismatch), which ends the job, if another rank
    /// is in `step`. [`Input`](ErrorKind::Input) if a parameter's name starts with `byteps/`.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.expect_between_batches("save")?;
        let replica = &mut self.replica;
        let mut tensors = replica.tensors.iter();
        if let Some(tensor) = tensors.find(|tensor| tensor.parameter.name().starts_with(PREFIX)) {
            let name = tensor.name();
            return Err(Error::input(format_args!(
                "'{name}' cannot be saved: {PREFIX} is reserved"
            )));
        }
        let highest =
            replica.round(|replica| replica.announce(&mut *self.strategy, Activity::Saving))?;
        if highest == Activity::Stepping {
            let message = format!(
                "rank {} saves {} while rank {} is in step; all ranks must call save, after the same \
                 step, although only rank 0 writes",
                replica.bps.rank(),
                replica.label,
                replica.control.deciding_rank()
            );
            let mismatch = replica.bps.fail(ErrorKind::Mismatch, &message);
            return Err(replica.end_job(mismatch));
        }
        let written = replica.write_checkpoint(&*self.strategy, path.as_ref());
        written.map_err(|cause| replica.end_job_unless_file_error(cause))
    }

    /// Restores what [`save`](Self::save) wrote to rank 0's `path`. All ranks must call it, on a
    /// trainer with the same parameters and kinds of optimizer. Go on from
    /// [`epoch`](Self::epoch) and [`batches`](Self::batches). Each group takes the learning rate of
    /// the saved group with the same parameters, or else with the same name.
    ///
    /// After a save in mid-epoch, the batch size must stay the same until that epoch ends.
    /// Otherwise [`step`](Self::step) or [`finish_epoch`](Self::finish_epoch) ends the job, and
    /// names both sizes.
    ///
    /// The number of ranks and servers may differ, and so may `update_on_kvstore`. With another
    /// number of ranks the epoch starts again, and under EASGD or Downpour all ranks start from
    /// their shared copy of the weights. A warning says so.
    ///
    /// # Errors
    ///
    /// A file that is missing, damaged, newer or does not fit is an error of kind
    /// [`Checkpoint`](ErrorKind::Checkpoint) on all ranks, and changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.restore(path.as_ref(), true).map(drop)
    }

    /// [`load`](Self::load) if there is a file at `path`. Returns whether there was.
    ///
    /// # Errors
    ///
    /// As for `load`, except that a missing file is no error.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<bool> {
        self.restore(path.as_ref(), false)
    }

    fn restore(&mut self, path: &Path, must_exist: bool) -> Result<bool> {
        self.expect_between_batches("load")?;
        let replica = &mut self.replica;
        let loaded = replica.load_checkpoint(&mut *self.strategy, path, must_exist);
        let is_loaded = loaded.map_err(|cause| replica.end_job_unless_file_error(cause))?;
        if is_loaded {
            self.resume_check = ResumeCheck::new(replica.position, &replica.bps.attachment());
        }
        Ok(is_loaded)
    }
}

impl<M: Model> Replica<M> {
    fn manifest(&self, strategy: &dyn Strategy<M>) -> Manifest {
        let optimizers = self.trained.iter().map(|trained| {
            let optimizer = self.groups[trained.group].optimizer.as_ref();
            (format!("parameter '{}'", trained.name()), optimizer)
        });
        Manifest::new(&strategy.checkpoint_kind(), &self.bps, optimizers)
    }

    /// Ends the job, unless `cause` is a failure to write or read the checkpoint file. Returns the
    /// error for the caller.
    fn end_job_unless_file_error(&mut self, cause: Error) -> Error {
        if cause.kind() == ErrorKind::Checkpoint { cause } else { self.end_job(cause) }
    }

    /// Takes part in a save that other ranks have called. Only those ranks are told if the file
    /// cannot be written.
    pub fn join_save(&mut self, strategy: &dyn Strategy<M>) -> Result<()> {
        match self.write_checkpoint(strategy, Path::new("")) {
            Err(cause) if cause.kind() != ErrorKind::Checkpoint => Err(self.end_job(cause)),
            _ => Ok(()),
        }
    }

    /// Writes a checkpoint, once the `ControlTensor` has shown that some rank is in `save`. All
    /// ranks must call it. The file goes to the `path` of the lowest rank that is in `save`.
    fn write_checkpoint(&mut self, strategy: &dyn Strategy<M>, path: &Path) -> Result<()> {
        let path: OsString =
            state::broadcast_object(&self.bps, self.control.deciding_rank(), path.into())?;
        // After a resume, the program repeats the batches whose gradients have been accumulated but
        // not applied. So the checkpoint has the position in the epoch, and the model's buffers
        // (such as BatchNorm's statistics), from before those batches.
        let position = self.accumulated.position_before.unwrap_or(self.position);
        let is_within_step = self.accumulated.batches > 0;

        let mut dict = StateDict::for_saving(&self.bps);
        let counts = SavedCounts {
            steps: self.steps as i64,
            skipped_steps: self.skips.total as i64,
            epoch: self.epoch as i64,
            batches: position.batches as i64,
        };
        self.save_table::<i64>(&mut dict, COUNTS, cast_slice(&[counts]))?;
        let rates: Vec<_> = self.groups.iter().map(|group| group.rate).collect();
        self.save_table(&mut dict, RATES, &rates)?;
        if is_within_step {
            self.buffers.swap(&mut self.model)?;
        }
        strategy.save(self, &mut dict)?;
        if is_within_step {
            self.buffers.swap(&mut self.model)?;
        }

        let all =
            self.bps.all_gather::<i64>("checkpoint.progress", cast_slice(&position.encode()))?;
        let progress = cast_slice(&all).iter().copied().map(EpochPosition::decode).collect();
        let metadata = TrainerMetadata { groups: self.groups_to_save(), progress };
        let metadata = serde_json::to_value(metadata).expect("the metadata holds only plain data");
        let manifest = Manifest { trainer: Some(metadata), ..self.manifest(strategy) };
        state::save(&self.bps, path.as_ref(), manifest, dict)
    }

    /// Gathers a `row` from each rank, and adds the table of them to `dict`.
    fn save_table<T: Element>(
        &self,
        dict: &mut StateDict<'_>,
        name: &str,
        row: &[T],
    ) -> Result<()> {
        let values = OwnedValues::new(Values::new(&self.bps.all_gather(name, row)?))?;
        dict.insert_shaped(Scope::Replicated, name, &[self.bps.size(), row.len()], values);
        Ok(())
    }

    /// Loads a checkpoint, and returns whether there was one. It changes nothing until every rank
    /// has accepted the whole file.
    fn load_checkpoint(
        &mut self,
        strategy: &mut dyn Strategy<M>,
        path: &Path,
        must_exist: bool,
    ) -> Result<bool> {
        self.apply_all_deferred()?;
        self.agree_on_call(
            strategy,
            "loads a checkpoint",
            "all ranks must load at the same point",
        )?;
        let manifest = self.manifest(strategy);
        let Some(mut checkpoint) = Checkpoint::load(&self.bps, path, &manifest, must_exist)? else {
            return Ok(false);
        };
        let restore = self.check_checkpoint(strategy, &mut checkpoint);
        let restore = state::agree_on_result(&self.bps, restore)?;
        if self.bps.rank() == ROOT {
            self.warn_of_changes(&restore, path, checkpoint.info.workers);
        }
        checkpoint.warn_of_unused_residuals(&self.bps, &self.label);

        self.steps = restore.counts.steps as u64;
        self.skips.total = restore.counts.skipped_steps as u64;
        self.end_run_of_skips();
        self.epoch = restore.counts.epoch as usize;
        self.position = restore.position;
        self.accumulated = Default::default();
        for trained in &mut self.trained {
            trained.samples = 0.0;
        }
        for (group, rate) in self.groups.iter_mut().zip(restore.rates) {
            group.take_rate(rate);
        }
        (restore.strategy.apply)(self)?;
        self.buffers = ModelBuffers::new(&mut self.model, &self.tensors)?;
        Ok(true)
    }

    /// Takes all that this rank needs from a checkpoint, and fails if the file does not fit.
    fn check_checkpoint<'a>(
        &self,
        strategy: &'a mut dyn Strategy<M>,
        checkpoint: &mut Checkpoint,
    ) -> Result<TrainerRestore<'a, M>> {
        let saved_ranks = checkpoint.info.workers;
        let groups = self.groups.len();
        let values = self.take_tensors(checkpoint, Scope::Replicated)?;
        let counts = checkpoint.take(Scope::Replicated, COUNTS, DType::I64, &[saved_ranks, 4])?;
        let rates =
            checkpoint.take(Scope::Replicated, RATES, DType::F64, &[saved_ranks, groups])?;
        let rates: &[f64] = cast_slice(rates.bytes());
        if saved_ranks == 0
            || cast_slice::<_, i64>(counts.bytes()).iter().any(|&count| count < 0)
            || !rates.iter().all(|rate| rate.is_finite() && *rate >= 0.0)
        {
            return Err(checkpoint.refuse("it is damaged: its counts or rates are impossible"));
        }
        let counts: &[SavedCounts] = cast_slice(counts.bytes());
        let strategy = strategy.load(self, checkpoint, values)?;

        let is_same_size = saved_ranks == self.bps.size();
        let row = if is_same_size { self.bps.rank() } else { ROOT };
        let batches = if is_same_size { counts[row].batches as usize } else { 0 };
        let metadata = TrainerMetadata::read(checkpoint, groups)?;
        let position = match &metadata {
            Some(metadata) if is_same_size => EpochPosition { batches, ..metadata.progress[row] },
            _ => EpochPosition::of_unknown_sizes(batches),
        };
        let rates = &rates[row * groups..][..groups];
        let (rates, uncertain_match) = match &metadata {
            Some(metadata) => {
                let matched = self.match_groups(&metadata.groups, rates);
                (matched.map_err(|why| checkpoint.refuse(why))?, None)
            }
            None => self.match_groups_by_ratio(rates),
        };
        checkpoint.check_all_taken()?;
        Ok(TrainerRestore {
            // Ranks that make every step together must all start from the same step and epoch
            // counts.
            counts: counts[if self.steps_alone() { row } else { ROOT }],
            position,
            rates,
            uncertain_match,
            restarts_epoch: !is_same_size && counts.iter().any(|counts| counts.batches > 0),
            strategy,
        })
    }

    /// Warns of the ways in which resumed training may differ from training that was never
    /// interrupted.
    fn warn_of_changes(&self, restore: &TrainerRestore<'_, M>, path: &Path, saved_ranks: usize) {
        if restore.restarts_epoch || restore.strategy.restart_note.is_some() {
            warning!(
                "{}: the checkpoint {path:?} is of {saved_ranks} rank(s), and this job has {}, so \
                 they restart{} at the start of epoch {}",
                self.label,
                self.bps.size(),
                restore.strategy.restart_note.unwrap_or_default(),
                restore.counts.epoch
            );
        }
        if let Some(basis) = restore.uncertain_match {
            warning!(
                "{}: the checkpoint {path:?} does not say which parameters each group had, so the \
                 groups take its learning rates by {basis}",
                self.label
            );
        }
    }
}
