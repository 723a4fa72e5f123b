//! A trainer's checkpoints. `docs/checkpoints.md` lists what is in one.

use std::ffi::OsString;
use std::path::Path;

use bytemuck::cast_slice;
use serde::{Deserialize, Serialize};

use super::control::Standing;
use super::epoch_position::EpochPosition;
use super::groups::{GroupRate, SavedGroup};
use super::resume_check::ResumeCheck;
use super::snapshot::Buffers;
use super::{DistributedTrainer, Mode, Model, ROOT};
use crate::log::warning;
use crate::runtime::Kept;
use crate::state::{
    self, Contents, Leftovers, Loaded, Manifest, PREFIX, Saved, Tensors, state_name,
};
use crate::tensor::values::{Layout, OwnedValues, Values};
use crate::{DType, Element, Error, ErrorKind, Result};

/// Each has a row for every rank. The counts are of steps, skipped steps, epochs, and the present
/// epoch's batches.
const COUNTS: &str = "byteps/counts";
const RATES: &str = "byteps/rates";

fn centre_name(parameter: &str) -> String {
    format!("{PREFIX}centre/{parameter}")
}

fn anchor_name(parameter: &str) -> String {
    format!("{PREFIX}anchor/{parameter}")
}

/// The trainer's part of a checkpoint's metadata.
#[derive(Serialize, Deserialize)]
struct Metadata {
    /// In the order of the columns of [`RATES`].
    groups: Vec<SavedGroup>,
    /// For each rank.
    progress: Vec<EpochPosition>,
}

impl Metadata {
    /// `None` for a file that was written without it.
    fn read(loaded: &Loaded, groups: usize) -> Result<Option<Self>> {
        let Some(text) = &loaded.trainer else { return Ok(None) };
        match serde_json::from_str::<Self>(text) {
            Ok(read) if read.groups.len() == groups && read.progress.len() == loaded.workers => {
                Ok(Some(read))
            }
            _ => Err(loaded.shared.refuse("it is damaged: its metadata is garbled")),
        }
    }
}

/// What a checkpoint has for this rank, checked and not yet applied.
struct Restoration {
    /// Of steps, skipped steps and epochs.
    counts: [u64; 3],
    progress: EpochPosition,
    /// For each group.
    rates: Vec<GroupRate>,
    /// What the groups were matched by, if that may be wrong.
    doubt_of_groups: Option<&'static str>,
    /// For each entry.
    values: Vec<OwnedValues>,
    /// For each trained tensor; the last two only if this rank is elastic, and has such.
    states: Vec<Vec<OwnedValues>>,
    centre: Vec<OwnedValues>,
    anchors: Vec<OwnedValues>,
    /// For each trained tensor that has residuals.
    residuals: Vec<Kept>,
    leftovers: Leftovers,
    /// Whether the checkpoint has something of single ranks that cannot be used.
    loses_some: bool,
}

impl<M: Model> DistributedTrainer<M> {
    /// Writes all that it takes to go on with the same bits to one safetensors file on rank 0: the
    /// model, the optimizer's state wherever it is, the residuals, the centre, and each rank's place. A crash leaves
    /// the file that was there.
    ///
    /// All ranks must call it after the same step, or after `finish_epoch`. A rank that has run out
    /// of batches joins by itself, in `finish_epoch`; if it is asynchronous, in its next
    /// `average_metric` or `finish_training`. It changes nothing: batches that are still accumulating
    /// go on doing so, and a resumed run takes them again.
    ///
    /// If the file cannot be written, the error is of kind [`Checkpoint`](ErrorKind::Checkpoint) and
    /// the job goes on.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.prepare_for("save")?;
        if let Some(entry) =
            self.entries.iter().find(|entry| entry.parameter.name().starts_with(PREFIX))
        {
            let name = entry.name();
            return Err(Error::input(format_args!(
                "'{name}' cannot be saved: {PREFIX} is reserved"
            )));
        }
        self.round(Standing::Saving, &mut Self::apply_if_built_in)?;
        if self.control.standing() == Standing::Stepping {
            let (own, other) = (self.bps.rank(), self.control.leader());
            let message = format!(
                "rank {own} saves {} while rank {other} is in step; all ranks must call save, after \
                 the same step, although only rank 0 writes",
                self.label
            );
            let verdict = self.bps.fail(ErrorKind::Mismatch, &message);
            return Err(self.end_job(verdict));
        }
        self.write_checkpoint(path.as_ref())
    }

    /// Restores what [`save`](Self::save) wrote to rank 0's `path`. All ranks must call it, on a
    /// trainer with the same parameters and kinds of optimizer. Go on from
    /// [`epoch`](Self::epoch) and [`batches`](Self::batches). Each group takes the learning rate of
    /// the saved group with the same parameters, or else with the same name.
    ///
    /// After a save in mid-epoch, the batch size must stay the same until that epoch ends. Otherwise
    /// [`step`](Self::step) or [`finish_epoch`](Self::finish_epoch) ends the job, and names both sizes.
    ///
    /// The number of ranks and servers may differ, and so may `update_on_kvstore`. With another number
    /// of ranks the epoch starts again, and elastic ranks start from the centre, with a warning.
    ///
    /// A file that is missing, damaged, newer or does not fit is an error of kind
    /// [`Checkpoint`](ErrorKind::Checkpoint) on all ranks, and changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.restore(path.as_ref(), true).map(drop)
    }

    /// [`load`](Self::load) if there is a file at `path`. Returns whether there was.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<bool> {
        self.restore(path.as_ref(), false)
    }

    fn checkpoint_label(&self) -> Manifest {
        let kind = match &self.mode {
            Mode::Elastic(centre) => format!("trainer with {}", centre.settings.name()),
            _ => "trainer".to_owned(),
        };
        let optimizers = self.trained.iter().map(|trained| {
            let optimizer = self.groups[trained.group].optimizer.as_ref();
            (format!("parameter '{}'", trained.entry.parameter.name()), optimizer)
        });
        Manifest::new(&kind, &self.bps, optimizers)
    }

    /// A failure to write or read leaves the job as it was. Any other ends it.
    fn unless_harmless(&mut self, cause: Error) -> Error {
        if cause.kind() == ErrorKind::Checkpoint { cause } else { self.end_job(cause) }
    }

    /// For a rank that finds others saving. They are the ones to hear if it cannot be written.
    pub(super) fn join_save(&mut self) -> Result<()> {
        match self.write_checkpoint(Path::new("")) {
            Err(cause) if cause.kind() != ErrorKind::Checkpoint => Err(cause),
            _ => Ok(()),
        }
    }

    /// Follows a round in which some rank was saving. The path of the lowest such rank counts.
    fn write_checkpoint(&mut self, path: &Path) -> Result<()> {
        let mut write = || {
            let path: OsString = state::tell(&self.bps, self.control.leader(), path.into())?;
            // The buffers go with the last step, and not with the batches since.
            let is_within_step = self.pending.batches > 0;
            if is_within_step {
                self.buffers.swap(&mut self.model)?;
            }
            let (shared, own) = self.gather()?;
            if is_within_step {
                self.buffers.swap(&mut self.model)?;
            }
            let label =
                Manifest { trainer: Some(self.gather_metadata()?), ..self.checkpoint_label() };
            state::save(&self.bps, path.as_ref(), label, shared, own)
        };
        write().map_err(|cause| self.unless_harmless(cause))
    }

    /// A resumed run takes the batches that are still accumulating again, so they do not count.
    fn progress_to_save(&self) -> EpochPosition {
        self.pending.progress_before.unwrap_or(self.progress)
    }

    fn gather_metadata(&self) -> Result<serde_json::Value> {
        let own = self.progress_to_save().encode();
        let all = self.bps.all_gather::<i64>("checkpoint.progress", cast_slice(&own))?;
        let progress = cast_slice(&all).iter().copied().map(EpochPosition::decode).collect();
        let metadata = Metadata { groups: self.groups_to_save(), progress };
        Ok(serde_json::to_value(metadata).expect("the metadata holds only plain data"))
    }

    fn table<T: Element>(&self, name: &str, row: &[T]) -> Result<(String, Saved)> {
        let values = OwnedValues::new(Values::new(&self.bps.all_gather(name, row)?))?;
        Ok((name.into(), Saved { shape: vec![self.bps.size(), row.len()], values }))
    }

    /// What the ranks have in common, complete only on the root; and what is this rank's own.
    fn gather(&mut self) -> Result<(Tensors, Option<Tensors>)> {
        let batches = self.progress_to_save().batches;
        let counts = [self.steps, self.skipped_steps, self.epoch as u64, batches as u64];
        let rates: Vec<_> = self.groups.iter().map(|group| group.rate).collect();
        let mut shared = Tensors::from([
            self.table::<i64>(COUNTS, cast_slice(&counts))?,
            self.table(RATES, &rates)?,
        ]);
        let (mut here, is_root) = (Tensors::new(), self.bps.rank() == ROOT);
        if is_root || matches!(self.mode, Mode::Elastic(_)) {
            for entry in &self.entries {
                let (shape, values) =
                    (entry.parameter.shape().into(), entry.read(&mut self.model)?);
                here.insert(entry.parameter.name().into(), Saved { shape, values });
            }
            let has_state = !self.is_external() && !self.update_on_kvstore();
            for trained in self.trained.iter().filter(|_| has_state) {
                for (part, values) in trained.slot.state() {
                    let name = state_name(trained.entry.parameter.name(), part);
                    here.insert(name, values.on_host()?.into_owned()?.into());
                }
            }
        }
        let parameters = self.trained.iter().map(|trained| &trained.entry.parameter);
        match &mut self.mode {
            Mode::Replicated => {}
            Mode::Stored(stored) => {
                for (parameter, stored_tensor) in parameters.zip(&stored.stored_tensors) {
                    let (values, state) = (
                        stored_tensor.fetch_together()?.into_values()?,
                        stored_tensor.read_state()?,
                    );
                    here.entry(parameter.name().into()).and_modify(|saved| saved.values = values);
                    let state = state.into_iter().filter(|_| is_root);
                    here.extend(
                        state.map(|(part, v)| (state_name(parameter.name(), part), v.into())),
                    );
                }
            }
            Mode::Elastic(centre) => {
                for entry in self.entries.iter().filter(|_| is_root) {
                    let name = entry.parameter.name();
                    let Saved { shape, values } = &here[name];
                    shared.insert(
                        name.into(),
                        Saved { shape: shape.clone(), values: values.copy()? },
                    );
                }
                for (at, parameter) in parameters.enumerate() {
                    let (name, wide) = (
                        parameter.name(),
                        centre.stored_tensors[at].fetch_together()?.into_values()?,
                    );
                    let anchor = centre.anchors.get(at).map(OwnedValues::copy).transpose()?;
                    here.extend(anchor.map(|anchor| (anchor_name(name), anchor.into())));
                    let Some(saved) = shared.get_mut(name) else { continue };
                    saved.values = wide.copy()?.converted(parameter.dtype())?;
                    shared.extend(
                        parameter.dtype().is_narrow().then(|| (centre_name(name), wide.into())),
                    );
                }
                return Ok((shared, Some(here)));
            }
        }
        shared.append(&mut here);
        let mut own = None;
        for (name, residuals) in self.residuals() {
            let Some(residuals) = residuals else { continue };
            state::gather_residuals(&self.bps, (name, &residuals), &mut shared, &mut own)?;
        }
        Ok((shared, own))
    }

    fn restore(&mut self, path: &Path, is_needed: bool) -> Result<bool> {
        self.prepare_for("load")?;
        let mut restore = || {
            self.update_all_due()?;
            self.meet("loads a checkpoint", "all ranks must load at the same point")?;
            let Some(loaded) = state::load(&self.bps, path, &self.checkpoint_label(), is_needed)?
            else {
                return Ok(false);
            };
            let (then, now) = (loaded.workers, self.bps.size());
            let restoration = state::agree(&self.bps, self.check(loaded))?;
            if restoration.loses_some && self.bps.rank() == ROOT {
                let own = if restoration.centre.is_empty() {
                    ""
                } else {
                    " from the centre, with a fresh optimizer, and"
                };
                warning!(
                    "{}: the checkpoint {path:?} is of {then} rank(s), and this job has {now}, so they \
                     restart{own} at the start of epoch {}",
                    self.label,
                    restoration.counts[2]
                );
            }
            if let Some(basis) = restoration.doubt_of_groups.filter(|_| self.bps.rank() == ROOT) {
                warning!(
                    "{}: the checkpoint {path:?} does not say which parameters each group had, so \
                     the groups take its learning rates by {basis}",
                    self.label
                );
            }
            self.apply(restoration).map(|()| true)
        };
        restore().map_err(|cause| self.unless_harmless(cause))
    }

    fn take_values(&self, contents: &mut Contents) -> Result<Vec<OwnedValues>> {
        let parameters = self.entries.iter().map(|entry| &entry.parameter);
        parameters.map(|p| contents.take(p.name(), p.dtype(), p.shape())).collect()
    }

    fn take_states(&self, contents: &mut Contents) -> Result<Vec<Vec<OwnedValues>>> {
        let take = |trained: &super::Trained<M>| {
            let (parameter, group) = (&trained.entry.parameter, &self.groups[trained.group]);
            contents.take_state(parameter.name(), parameter.layout(), group.optimizer.as_ref())
        };
        self.trained.iter().map(take).collect()
    }

    fn check(&self, mut loaded: Loaded) -> Result<Restoration> {
        let (workers, shared, own) = (loaded.workers, &mut loaded.shared, &mut loaded.own);
        let (is_same_size, groups) = (workers == self.bps.size(), self.groups.len());
        let mut values = self.take_values(shared)?;
        let counts = shared.take(COUNTS, DType::I64, &[workers, 4])?;
        let rates = shared.take(RATES, DType::F64, &[workers, groups])?;
        let (counts, rates) =
            (cast_slice::<_, [u64; 4]>(counts.bytes()), cast_slice::<_, f64>(rates.bytes()));
        let is_count = |&count: &u64| count <= i64::MAX as u64;
        if workers == 0
            || !counts.as_flattened().iter().all(is_count)
            || !rates.iter().all(|r| r.is_finite() && *r >= 0.0)
        {
            return Err(shared.refuse("it is damaged: its counts or rates are impossible"));
        }
        // Ranks that step together must all start from the same counts.
        let row = if is_same_size { self.bps.rank() } else { ROOT };
        let [steps, skipped_steps, epoch, _] =
            counts[if self.mode.steps_alone() { row } else { ROOT }];
        let batches = if is_same_size { counts[row][3] as usize } else { 0 };
        let mut loses_some = !is_same_size && counts.iter().any(|counts| counts[3] > 0);

        let (mut states, mut centre, mut anchors) = Default::default();
        if let Mode::Elastic(elastic) = &self.mode {
            loses_some = !is_same_size;
            let take_wide = |contents: &mut Contents, name: &str, narrow: Layout| {
                contents.take(name, narrow.widened().dtype, &[narrow.len])
            };
            let trained =
                self.entries.iter().zip(&values).filter(|(entry, _)| entry.role.is_trained());
            let take_centre = |(entry, values): (&super::Entry, &OwnedValues)| match values
                .layout()
                .dtype
                .is_narrow()
            {
                true => take_wide(shared, &centre_name(entry.parameter.name()), values.layout()),
                false => values.copy(),
            };
            centre = trained.map(take_centre).collect::<Result<_>>()?;
            if is_same_size {
                (values, states) = (self.take_values(own)?, self.take_states(own)?);
                let anchored =
                    self.trained.iter().take(elastic.anchors.len()).map(|t| &t.entry.parameter);
                anchors = anchored
                    .map(|p| take_wide(own, &anchor_name(p.name()), p.layout()))
                    .collect::<Result<_>>()?;
            }
        } else {
            states = self.take_states(shared)?;
        }
        let take =
            |(name, residuals): (_, Option<_>)| Some(loaded.take_residuals(name, &residuals?));
        let residuals = self.residuals().filter_map(take).collect::<Result<_>>()?;

        let metadata = Metadata::read(&loaded, groups)?;
        let progress = match &metadata {
            Some(metadata) if is_same_size => EpochPosition { batches, ..metadata.progress[row] },
            _ => EpochPosition::of_unknown_sizes(batches),
        };
        let rates = &rates[row * groups..][..groups];
        let (rates, doubt_of_groups) = match &metadata {
            Some(metadata) => {
                let matched = self.match_groups(&metadata.groups, rates);
                (matched.map_err(|why| loaded.shared.refuse(why))?, None)
            }
            None => self.match_groups_by_ratio(rates),
        };
        Ok(Restoration {
            counts: [steps, skipped_steps, epoch],
            progress,
            rates,
            doubt_of_groups,
            values,
            states,
            centre,
            anchors,
            residuals,
            leftovers: loaded.finish()?,
            loses_some,
        })
    }

    fn apply(&mut self, restoration: Restoration) -> Result<()> {
        let Restoration {
            counts: [steps, skipped_steps, epoch],
            progress,
            rates,
            values,
            mut states,
            centre,
            anchors,
            residuals,
            leftovers,
            ..
        } = restoration;
        leftovers.warn(&self.bps, &self.label);
        (self.steps, self.skipped_steps) = (steps, skipped_steps);
        self.end_run_of_skips();
        self.epoch = epoch as usize;
        self.progress = progress;
        self.pending = Default::default();
        self.resume_check = ResumeCheck::new(progress, &self.bps.attachment());
        for (group, restored) in self.groups.iter_mut().zip(rates) {
            group.take_rate(restored);
        }
        for (entry, values) in self.entries.iter().zip(&values) {
            entry.write(&mut self.model, values.as_values())?;
        }
        self.buffers = Buffers::new(&mut self.model, &self.entries)?;
        let is_fresh = states.is_empty();
        states.resize_with(self.trained.len(), Vec::new);
        let values = self.entries.iter().zip(values).filter(|(entry, _)| entry.role.is_trained());
        for (at, ((_, values), mut state)) in values.zip(states).enumerate() {
            let trained = &mut self.trained[at];
            trained.samples = 0.0;
            if let Mode::Stored(stored) = &mut self.mode {
                stored.stored_tensors[at].restore(values, state)?;
                continue;
            }
            if let Some(optimizer) =
                self.groups[trained.group].optimizer.as_ref().filter(|_| is_fresh)
            {
                let parts = optimizer.parts(values.layout()).into_iter();
                state =
                    parts.map(|(_, layout)| OwnedValues::zeros(layout)).collect::<Result<_>>()?;
            }
            let mut parts = trained.slot.state_mut().into_iter().zip(state);
            parts.try_for_each(|(part, values)| part.set(values.as_values()))?;
        }
        if let Mode::Elastic(elastic) = &mut self.mode {
            for (stored_tensor, values) in elastic.stored_tensors.iter_mut().zip(&centre) {
                stored_tensor.restore(values.copy()?, Vec::new())?;
            }
            elastic.start_from(centre)?;
            if !is_fresh {
                elastic.anchors = anchors;
            }
        }
        let mut pairs = self.residuals().filter_map(|(_, residuals)| residuals).zip(residuals);
        pairs.try_for_each(|(residuals, kept)| residuals.restore(kept))
    }
}
