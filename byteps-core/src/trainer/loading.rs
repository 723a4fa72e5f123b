//! Loads trainers from a checkpoint. Nothing changes until every rank has accepted the whole file.

use std::path::Path;

use bytemuck::cast_slice;
use serde::Deserialize;

use super::checkpoint_format::{COUNTS, RATES, SavedCounts, TrainerMetadata};
use super::epoch_position::EpochPosition;
use super::groups::GroupRate;
use super::minibatch::{DataOrder, DataPlace};
use super::model_tensor::TensorRole;
use super::recovery::{ReturnedSamples, RoundResult};
use super::resume_check::ResumeCheck;
use super::schedule_state::ScheduleClock;
use super::snapshot::ModelBuffers;
use super::trainers::AnyTrainer;
use super::{DistributedTrainer, Model, ROOT, Replica, Trainers};
use crate::log::{Text, warning};
use crate::state::{self, Checkpoint, Manifest, Scope};
use crate::{DType, Error, Result};

/// Changes a trainer to what a checkpoint has. All ranks must call it.
pub(super) type RestoreTrainer<'a> = Box<dyn FnOnce(&Checkpoint) -> Result<()> + 'a>;

/// How far a checkpoint says that this rank has come, checked and not yet applied.
struct SavedProgress {
    counts: SavedCounts,
    place: DataPlace,
    returned: ReturnedSamples,
    order: Option<DataOrder>,
    position: EpochPosition,
    schedule: ScheduleClock,
    /// The learning rate of each parameter group.
    rates: Vec<GroupRate>,
    /// Set if the parameter groups may have been matched with the wrong saved learning rates. It
    /// says, for a warning, how they were matched.
    uncertain_match: Option<&'static str>,
    /// Whether a loop over a `Sharder` restarts a partly finished epoch, because the number of ranks
    /// has changed.
    restarts_epoch: bool,
}

impl<M: Model> DistributedTrainer<M> {
    /// Restores what [`save`](Self::save) wrote to rank 0's `path`. All ranks must call it, on a
    /// trainer with the same parameters and kinds of optimizer. Each group takes the learning rate of
    /// the saved group with the same parameters, or else with the same name.
    ///
    /// [`next_batch`](Self::next_batch) then goes on with the first sample that had not been trained
    /// on. The numbers of ranks and servers, the batch size, `shard_optimizer` and
    /// `update_on_kvstore` may all have changed. With another number of ranks under EASGD or
    /// Downpour, all ranks start from their shared copy of the weights, and a warning says so.
    ///
    /// A loop over a [`Sharder`](super::Sharder) goes on from [`epoch`](Self::epoch) and
    /// [`batches`](Self::batches). It must keep its batch size until the epoch ends, or the job ends
    /// with an error that names both sizes. With another number of ranks, it starts the epoch again.
    ///
    /// # Errors
    ///
    /// A file that is missing, damaged, newer or does not fit is an error of kind
    /// [`Checkpoint`](crate::ErrorKind::Checkpoint) on all ranks, and changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        Trainers::of(self).load(path)
    }

    /// [`load`](Self::load) if there is a file at `path`. Returns whether there was.
    ///
    /// # Errors
    ///
    /// As for `load`, except that a missing file is no error.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<bool> {
        Trainers::of(self).resume(path)
    }

    /// Takes all that this trainer needs from a checkpoint, and fails if the file does not fit.
    pub(super) fn take_state(&mut self, checkpoint: &mut Checkpoint) -> Result<RestoreTrainer<'_>> {
        let Self { replica, strategy, resume_check, batch_loop, .. } = self;
        let metadata = checkpoint.trainer_metadata().map(TrainerMetadata::deserialize).transpose();
        let metadata = metadata.map_err(|_| checkpoint.refuse(GARBLED))?;
        if let Some(metadata) = &metadata {
            replica.check_frozen(checkpoint, metadata)?;
        }
        let untrained =
            replica.take_tensors(checkpoint, Scope::Replicated, |role| !role.is_trained())?;
        let of_strategy = strategy.load(replica, checkpoint)?;
        let progress = replica.take_progress(checkpoint, metadata)?;
        let of_program = replica.kept.take_from(checkpoint, &replica.label)?;
        Ok(Box::new(move |checkpoint| {
            if replica.bps.rank() == ROOT {
                replica.warn_of_changes(checkpoint, &progress, of_strategy.restart_note);
            }
            replica.restore_progress(progress);
            replica.restore_tensors(checkpoint, &untrained)?;
            (of_strategy.apply)(replica, checkpoint)?;
            of_program.into_iter().try_for_each(|restore| restore(checkpoint))?;
            replica.buffers = ModelBuffers::new(&mut replica.model, &replica.tensors)?;
            *resume_check = ResumeCheck::new(replica.position, &replica.bps.attachment());
            batch_loop.handed_out = None;
            Ok(())
        }))
    }
}

const GARBLED: &str = "it is damaged: its metadata is garbled";

impl<M: Model> Trainers<'_, M> {
    /// [Loads](DistributedTrainer::load) all of these trainers from a file that they saved together.
    ///
    /// # Errors
    ///
    /// As for the load of one trainer. If the file does not fit one of them, none is changed.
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
        self.check_usable("load")?;
        if self.first.replica.is_behind_others() {
            return Ok(true);
        }
        if let Some(RoundResult::Loaded(has_loaded)) = self.first.replica.recovery.replay_round() {
            return Ok(has_loaded);
        }
        let mut has_begun = false;
        let mut loaded = self.commit(|this| this.load_checkpoint(path, must_exist, &mut has_begun));
        let replica = &mut self.first.replica;
        if has_begun && replica.survives_losses() && loaded != Ok(true) {
            loaded = Err(Error::input(format_args!(
                "rank 0 was lost in the middle of a load, and the next rank cannot load {path:?}"
            )));
        }
        replica.recovery.record_round(RoundResult::Loaded(loaded == Ok(true)));
        loaded.map_err(|cause| replica.end_job_unless_file_error(cause))
    }

    /// Makes one attempt at a load, and notes in `has_begun` if that has changed the trainers.
    fn load_checkpoint(
        &mut self,
        path: &Path,
        must_exist: bool,
        has_begun: &mut bool,
    ) -> Result<bool> {
        self.others.iter_mut().try_for_each(|other| other.settle())?;
        let DistributedTrainer { replica, strategy, .. } = &mut *self.first;
        replica.apply_all_deferred()?;
        let advice = "all ranks must load at the same point";
        replica.agree_on_call(&mut **strategy, "loads a checkpoint", advice)?;
        replica.check_same_contents(&self.others, ROOT)?;
        let (bps, label) = (replica.bps.clone(), replica.label.clone());
        let others = self.others.iter().map(|other| other.manifest()).collect();
        let manifest = Manifest { others, ..self.first.manifest() };
        let Some(mut checkpoint) = Checkpoint::load(&bps, path, &manifest, must_exist)? else {
            return Ok(false);
        };

        let first: &mut dyn AnyTrainer = self.first;
        let others = self.others.iter_mut().map(|other| &mut **other as &mut dyn AnyTrainer);
        let restores = [first].into_iter().chain(others).enumerate().map(|(index, trainer)| {
            checkpoint.select_trainer(index);
            trainer.take_state(&mut checkpoint)
        });
        let restores = restores.collect::<Result<Vec<_>>>();
        let restores =
            restores.and_then(|restores| checkpoint.check_all_taken().map(|()| restores));
        let restores = state::agree_on_result(&bps, restores)?;
        checkpoint.warn_of_unused_residuals(&label);
        *has_begun = true;
        restores.into_iter().try_for_each(|restore| restore(&checkpoint))?;
        Ok(true)
    }
}

impl<M: Model> Replica<M> {
    /// Fails unless the model has the very frozen tensors that the checkpoint leaves out.
    fn check_frozen(&mut self, checkpoint: &Checkpoint, metadata: &TrainerMetadata) -> Result<()> {
        for (name, saved_hash) in &metadata.frozen {
            let found = self.tensors.binary_search_by(|tensor| tensor.parameter.name().cmp(name));
            let problem = match found.map(|at| &self.tensors[at]) {
                Ok(tensor) if tensor.role == TensorRole::Frozen => {
                    if format!("{:016x}", tensor.hash(&mut self.model)?) == *saved_hash {
                        continue;
                    }
                    "has other values here; load the same base weights before you build the trainer"
                }
                _ => "is not a frozen tensor of this model",
            };
            let name = Text(name);
            return Err(checkpoint.refuse(format_args!("it leaves out '{name}', which {problem}")));
        }
        Ok(())
    }

    fn take_progress(
        &self,
        checkpoint: &mut Checkpoint,
        metadata: Option<TrainerMetadata>,
    ) -> Result<SavedProgress> {
        let saved_ranks = checkpoint.saved_ranks();
        let groups = self.groups.len();
        let counts = checkpoint.take(Scope::Replicated, COUNTS, DType::I64, &[saved_ranks, 4])?;
        let rates =
            checkpoint.take(Scope::Replicated, RATES, DType::F64, &[saved_ranks, groups])?;
        let (counts, rates) = (checkpoint.read(&counts)?, checkpoint.read(&rates)?);
        let rates: &[f64] = cast_slice(rates.bytes());
        if saved_ranks == 0
            || cast_slice::<_, i64>(counts.bytes()).iter().any(|&count| count < 0)
            || !rates.iter().all(|rate| rate.is_finite() && *rate >= 0.0)
        {
            return Err(checkpoint.refuse("it is damaged: its counts or rates are impossible"));
        }
        let counts: &[SavedCounts] = cast_slice(counts.bytes());
        if let Some(metadata) = &metadata
            && (metadata.groups.len() != groups
                || metadata.progress.len() != saved_ranks
                || metadata.data.as_ref().is_some_and(|data| !data.is_valid(saved_ranks))
                || !metadata.schedule.is_valid())
        {
            return Err(checkpoint.refuse(GARBLED));
        }

        let is_same_size = saved_ranks == self.bps.size();
        let row = if is_same_size { self.bps.rank() } else { ROOT };
        let batches = if is_same_size { counts[row].batches as usize } else { 0 };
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
        // Ranks that make every step together must all start from the same step and epoch counts.
        let mut row = if self.steps_alone() { row } else { ROOT };
        let data = metadata.as_ref().and_then(|metadata| metadata.data.as_ref());
        let place_of = |row: usize| DataPlace {
            epoch: counts[row].epoch as usize,
            cursor: data.map_or(0, |data| data.cursors[row]),
            retaken: 0,
        };
        if data.is_some() && (!is_same_size || self.survives_losses()) {
            // Asynchronous ranks may have come unequally far, and these must go on from one place. No
            // sample is left out from the slowest.
            row = (0..saved_ranks).min_by_key(|&row| place_of(row)).unwrap_or(ROOT);
        }
        Ok(SavedProgress {
            counts: counts[row],
            place: place_of(row),
            returned: data
                .map(|data| ReturnedSamples::of_positions(&data.returned))
                .unwrap_or_default(),
            order: data.map(|data| data.order),
            position,
            schedule: metadata.as_ref().map(|metadata| metadata.schedule).unwrap_or_default(),
            rates,
            uncertain_match,
            restarts_epoch: data.is_none()
                && !is_same_size
                && counts.iter().any(|counts| counts.batches > 0),
        })
    }

    fn restore_progress(&mut self, progress: SavedProgress) {
        self.steps = progress.counts.steps as u64;
        self.skips.total = progress.counts.skipped_steps as u64;
        self.end_run_of_skips();
        (self.epoch, self.cursor) = (progress.place.epoch, progress.place.cursor);
        self.returned = progress.returned;
        self.order = progress.order;
        self.has_just_ended_epoch = false;
        self.position = progress.position;
        self.schedule.restore(progress.schedule);
        self.accumulated = Default::default();
        self.recovery.forget_batches();
        for trained in &mut self.trained {
            trained.samples = 0.0;
        }
        // A file with a schedule has peak rates, and one without has the rates of its last step.
        let (had_schedule, has_schedule) =
            (progress.schedule.schedule.is_some(), self.schedule.clock.schedule.is_some());
        let factor = if has_schedule { 1.0 } else { progress.schedule.factor(self.steps) };
        if had_schedule || !has_schedule {
            for (group, saved) in self.groups.iter_mut().zip(progress.rates) {
                group.take_rate(GroupRate { rate: saved.rate * factor, ..saved });
            }
        }
        self.bps.note_steps(self.steps);
    }

    /// Warns of the ways in which resumed training may differ from training that was never
    /// interrupted. `restart_note` says what the ranks lose of their own state, if anything.
    fn warn_of_changes(
        &self,
        checkpoint: &Checkpoint,
        progress: &SavedProgress,
        restart_note: Option<&str>,
    ) {
        let path = checkpoint.path();
        if progress.restarts_epoch || restart_note.is_some() {
            let DataPlace { epoch, cursor, .. } = progress.place;
            let place = if cursor == 0 { "the start".into() } else { format!("sample {cursor}") };
            warning!(
                "{}: the checkpoint {path:?} is of {} rank(s), and this job has {}, so they \
                 restart{} at {place} of epoch {epoch}",
                self.label,
                checkpoint.saved_ranks(),
                self.bps.size(),
                restart_note.unwrap_or_default(),
            );
        }
        if let Some(basis) = progress.uncertain_match {
            warning!(
                "{}: the checkpoint {path:?} does not say which parameters each group had, so the \
                 groups take its learning rates by {basis}",
                self.label
            );
        }
    }
}
