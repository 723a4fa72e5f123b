//! Saves trainers to a checkpoint.
//!
//! This file adds what every trainer has: its counts and rates, its place in the data, its untrained
//! tensors and the program's own state. The `Strategy` adds the trained tensors and the optimizer's
//! state.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use bytemuck::cast_slice;

use super::checkpoint_format::{COUNTS, RATES, SavedCounts, SavedData, TrainerMetadata};
use super::control::Activity;
use super::epoch_position::EpochPosition;
use super::kept::GatheredValues;
use super::model_tensor::TensorRole;
use super::recovery::RoundResult;
use super::trainers::AnyTrainer;
use super::{DistributedTrainer, Model, ROOT, Replica, Strategy, Trainers};
use crate::state::{self, CheckpointWriter, Manifest, PREFIX, Scope};
use crate::tensor::values::Values;
use crate::{Error, ErrorKind, Result};

/// The small parts of a trainer's checkpoint, which have been gathered from all ranks.
pub(super) struct GatheredState {
    manifest: Manifest,
    counts: Vec<i64>,
    rates: Vec<f64>,
    values: GatheredValues,
}

impl<M: Model> DistributedTrainer<M> {
    /// Writes a checkpoint, from which training can resume bit for bit, to one safetensors file on
    /// rank 0. It has the model, the optimizer's state wherever that is kept, the schedule, the place
    /// in the data, the compression's residuals, and what you [keep](Self::keep). The file that was
    /// there becomes `PATH.previous`, and a crash during the save leaves it intact.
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
        Trainers::of(self).save(path)
    }
}

impl<M: Model> Trainers<'_, M> {
    /// [Saves](DistributedTrainer::save) all of these trainers to one file. Every rank must call it:
    /// one that waits in `finish_epoch` cannot join.
    ///
    /// # Errors
    ///
    /// As for the save of one trainer.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.check_usable("save")?;
        self.first.check_names()?;
        self.others.iter().try_for_each(|other| other.check_names())?;
        self.others.iter_mut().try_for_each(|other| other.settle())?;
        let DistributedTrainer { replica, batch_loop, .. } = &mut *self.first;
        if replica.is_behind_others() || replica.recovery.replay_round().is_some() {
            return Ok(());
        }
        // A batch that only another of the trainers has stepped on must not come again.
        if let Some(last) = batch_loop.handed_out
            && replica.accumulated.batches == 0
            && self.others.iter().any(|other| other.place() == last.end())
        {
            replica.move_past(&last);
        }
        let saved = self.commit(|this| this.try_save(path.as_ref()));
        self.first.replica.recovery.record_round(RoundResult::Saved);
        saved
    }

    fn try_save(&mut self, path: &Path) -> Result<()> {
        let DistributedTrainer { replica, strategy, .. } = &mut *self.first;
        let highest =
            replica.round(|replica| replica.announce(&mut **strategy, Activity::Saving))?;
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
        let written = replica.write_checkpoint(&**strategy, &mut self.others, path);
        written.map_err(|cause| replica.end_job_unless_file_error(cause))
    }
}

impl<M: Model> Replica<M> {
    pub fn manifest(&self, strategy: &dyn Strategy<M>) -> Manifest {
        let optimizers = self.trained.iter().map(|trained| {
            let optimizer = self.groups[trained.group].optimizer.as_ref();
            (format!("parameter '{}'", trained.name()), optimizer)
        });
        Manifest::new(&strategy.checkpoint_kind(), &self.bps, optimizers)
    }

    pub fn check_names(&self) -> Result<()> {
        let mut tensors = self.tensors.iter();
        let Some(tensor) = tensors.find(|tensor| tensor.parameter.name().starts_with(PREFIX))
        else {
            return Ok(());
        };
        Err(Error::input(format_args!("'{}' cannot be saved: {PREFIX} is reserved", tensor.name())))
    }

    /// Ends the job, unless `cause` is a failure to write or read the checkpoint file. Returns the
    /// error for the caller.
    pub fn end_job_unless_file_error(&mut self, cause: Error) -> Error {
        if cause.kind() == ErrorKind::Checkpoint { cause } else { self.end_job(cause) }
    }

    /// Takes part in a save that other ranks have called. Only those ranks are told if the file
    /// cannot be written.
    pub fn join_save(&mut self, strategy: &dyn Strategy<M>) -> Result<()> {
        match self.write_checkpoint(strategy, &mut [], Path::new("")) {
            Err(cause) if cause.kind() != ErrorKind::Checkpoint => Err(self.end_job(cause)),
            _ => Ok(()),
        }
    }

    /// Ends the job unless this rank has the same `others` and keeps the same state as `rank`. All
    /// ranks must call it.
    pub fn check_same_contents(&self, others: &[&mut dyn AnyTrainer], rank: usize) -> Result<()> {
        let kept = others.iter().map(|other| other.describe_kept());
        let kept: Vec<_> = [self.kept.describe()].into_iter().chain(kept).collect();
        let own = format!("{} trainer(s) that keep {}", kept.len(), kept.join(" and "));
        let theirs = state::broadcast_object(&self.bps, rank, own.clone())?;
        if theirs == own {
            return Ok(());
        }
        let message = format!(
            "the checkpoint is for {theirs} on rank {rank}, but for {own} on rank {}; all ranks must \
             keep the same names, and save or load several trainers in the same call",
            self.bps.rank()
        );
        Err(self.bps.fail(ErrorKind::Mismatch, &message))
    }

    /// Writes a checkpoint, once the `ControlTensor` has shown that some rank is in `save`. All
    /// ranks must call it. The file goes to the `path` of the lowest rank that is in `save`.
    fn write_checkpoint(
        &mut self,
        strategy: &dyn Strategy<M>,
        others: &mut [&mut dyn AnyTrainer],
        path: &Path,
    ) -> Result<()> {
        let saver = self.control.deciding_rank();
        let path: OsString = state::broadcast_object(&self.bps, saver, path.into())?;
        self.check_same_contents(others, saver)?;
        let own = self.gather_state(strategy)?;
        let of_others = others.iter_mut().map(|other| other.gather_state());
        let of_others = of_others.collect::<Result<Vec<_>>>()?;
        let manifests = of_others.iter().map(|state| state.manifest.clone()).collect();
        let manifest = Manifest { others: manifests, ..own.manifest.clone() };
        state::save(&self.bps.clone(), path.as_ref(), manifest, |writer| {
            self.add_state(strategy, &own, writer)?;
            for (index, (other, state)) in others.iter_mut().zip(&of_others).enumerate() {
                writer.select_trainer(index + 1);
                other.add_state(state, writer)?;
            }
            Ok(())
        })
    }

    /// Gathers the small parts of a checkpoint. All ranks must call it.
    pub fn gather_state(&mut self, strategy: &dyn Strategy<M>) -> Result<GatheredState> {
        // After a resume, the program repeats the batches whose gradients have been accumulated but
        // not applied. So the checkpoint has the position in the epoch from before those batches.
        let position = self.accumulated.position_before.unwrap_or(self.position);
        let counts = SavedCounts {
            steps: self.steps as i64,
            skipped_steps: self.skips.total as i64,
            epoch: self.epoch as i64,
            batches: position.batches as i64,
        };
        let rates: Vec<_> = self.groups.iter().map(|group| group.rate).collect();
        let bps = &self.bps;
        let counts = bps.all_gather::<i64>(COUNTS, cast_slice(&[counts]))?;
        let rates = bps.all_gather(RATES, &rates)?;
        let progress =
            bps.all_gather::<i64>("checkpoint.progress", cast_slice(&position.encode()))?;
        let cursors = bps.all_gather("checkpoint.cursors", &[self.cursor as i64])?;
        let mut frozen = BTreeMap::new();
        if !self.saves_frozen && bps.rank() == ROOT {
            for tensor in self.tensors.iter().filter(|tensor| tensor.role == TensorRole::Frozen) {
                let hash = tensor.hash(&mut self.model)?;
                frozen.insert(tensor.parameter.name().into(), format!("{hash:016x}"));
            }
        }
        let metadata = TrainerMetadata {
            groups: self.groups_to_save(),
            progress: cast_slice(&progress).iter().copied().map(EpochPosition::decode).collect(),
            data: self.order.map(|order| SavedData {
                order,
                cursors: cast_slice(&cursors).into(),
                returned: self.positions_to_retake(),
            }),
            schedule: self.schedule.to_save(),
            frozen,
        };
        let metadata = serde_json::to_value(metadata).expect("the metadata holds only plain data");
        let manifest = Manifest { trainer: Some(metadata), ..self.manifest(strategy) };
        Ok(GatheredState { manifest, counts, rates, values: self.kept.gather_values(&self.bps)? })
    }

    /// Adds all of this trainer's tensors to a checkpoint. All ranks must call it.
    pub fn add_state(
        &mut self,
        strategy: &dyn Strategy<M>,
        state: &GatheredState,
        writer: &mut CheckpointWriter<'_>,
    ) -> Result<()> {
        let ranks = self.bps.size();
        for (name, table) in
            [(COUNTS, Values::new(&state.counts)), (RATES, Values::new(&state.rates))]
        {
            writer.add_values(
                Scope::Replicated,
                name,
                &[ranks, table.layout().len / ranks],
                table,
            )?;
        }
        self.kept.add_to(writer, &state.values)?;
        // A resumed run repeats the batches that are still accumulating, so it needs the model's
        // buffers, such as BatchNorm's statistics, from before those batches.
        let is_within_step = self.accumulated.batches > 0;
        if is_within_step {
            self.buffers.swap(&mut self.model)?;
        }
        let untrained = self.save_tensors(writer, Scope::Replicated, |role| !role.is_trained());
        let added = untrained.and_then(|()| strategy.save(self, writer));
        if is_within_step {
            self.buffers.swap(&mut self.model)?;
        }
        added
    }
}
