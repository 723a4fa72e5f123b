//! Checkpoints: named tensors, which rank 0 gathers and writes, or reads and spreads.
//!
//! All ranks call each function that takes a runtime, and all get the same error.

pub(crate) mod file;
mod residuals;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use self::residuals::{Leftovers, gather_residuals};
use crate::compute::optim::Optimizer;
use crate::log::Text;
use crate::tensor::values::{Layout, OwnedValues};
use crate::{DType, Error, ErrorKind, Result, Runtime};

/// Begins the name of all that is no parameter or key.
pub(crate) const PREFIX: &str = "byteps/";
const WORKER: &str = "byteps/worker/";
const HOST: &str = "byteps/host/";

/// What wrote a checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub kind: String,
    pub workers: usize,
    /// That of each rank.
    #[serde(default)]
    pub hosts: Vec<usize>,
    /// The optimizer's family for each group or key.
    pub optimizers: BTreeMap<String, String>,
    /// What a trainer records of its groups and its batches. A file may lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trainer: Option<serde_json::Value>,
}

impl Manifest {
    pub fn new<'a>(
        kind: &str,
        bps: &Runtime,
        optimizers: impl Iterator<Item = (String, Option<&'a Optimizer>)>,
    ) -> Self {
        let family =
            |optimizer: Option<&Optimizer>| optimizer.map_or("none".into(), Optimizer::family);
        let optimizers = optimizers.map(|(name, optimizer)| (name, family(optimizer))).collect();
        let hosts = (0..bps.size()).filter_map(|rank| bps.view().roster.host_of(rank)).collect();
        Self { kind: kind.into(), workers: bps.size(), hosts, optimizers, trainer: None }
    }

    /// Why a checkpoint with this label is of no use to the one whose label is `own`.
    fn objection(&self, own: &Self) -> Option<String> {
        if self.kind != own.kind {
            return Some(format!("it was saved by a {}, not a {}", Text(&self.kind), own.kind));
        }
        own.optimizers.iter().find_map(|(name, ours)| {
            let theirs = Text(self.optimizers.get(name).filter(|theirs| *theirs != ours)?);
            Some(format!("the optimizer of {} was {theirs}, and is now {}", Text(name), Text(ours)))
        })
    }
}

pub(crate) struct Saved {
    pub shape: Vec<usize>,
    pub values: OwnedValues,
}

impl From<OwnedValues> for Saved {
    fn from(values: OwnedValues) -> Self {
        Self { shape: vec![values.layout().len], values }
    }
}

pub(crate) type Tensors = BTreeMap<String, Saved>;

/// The name of one part of a tensor's optimizer state.
pub(crate) fn state_name(tensor: &str, part: &str) -> String {
    format!("{PREFIX}state/{tensor}/{part}")
}

fn failure(verb: &str, path: &Path, why: impl Display) -> Error {
    Error::new(ErrorKind::Checkpoint, format_args!("cannot {verb} the checkpoint {path:?}: {why}"))
}

/// Writes rank 0's `shared` tensors to its `path`, and each rank's `own` if the ranks have any.
pub(crate) fn save(
    bps: &Runtime,
    path: &Path,
    label: Manifest,
    mut shared: Tensors,
    own: Option<Tensors>,
) -> Result<()> {
    if let Some(mut own) = own {
        for rank in 0..bps.size() {
            let theirs = spread(
                bps,
                rank,
                if rank == bps.rank() { std::mem::take(&mut own) } else { [].into() },
            )?;
            let kept = theirs.into_iter().filter(|_| bps.rank() == 0);
            shared.extend(kept.map(|(name, saved)| (format!("{WORKER}{rank}/{name}"), saved)));
        }
    }
    let written = if bps.rank() == 0 { file::write(path, label, &shared) } else { Ok(()) };
    agree(bps, written.map_err(|cause| failure("save", path, cause)))
}

/// A checkpoint, as far as it concerns this rank.
pub(crate) struct Loaded {
    pub workers: usize,
    /// [`Manifest::trainer`], as JSON.
    pub trainer: Option<String>,
    pub shared: Contents,
    /// Empty unless the job has as many workers as the one that saved.
    pub own: Contents,
    /// Empty unless they are also on the same hosts.
    host: Contents,
    /// On rank 0, whether that has left out residuals.
    lacks_residuals: bool,
}

/// Reads rank 0's `path`, which must suit `label`. `None` if there is no such file and none `is_needed`.
pub(crate) fn load(
    bps: &Runtime,
    path: &Path,
    label: &Manifest,
    is_needed: bool,
) -> Result<Option<Loaded>> {
    let mut shared = Tensors::new();
    let found = match (bps.rank() == 0).then(|| file::read(path)) {
        None => Ok(None),
        Some(Err(cause)) if cause.kind() == io::ErrorKind::NotFound && !is_needed => Ok(None),
        Some(Err(cause)) => Err(failure("load", path, cause)),
        Some(Ok((saved, tensors))) => {
            shared = tensors;
            let trainer = saved.trainer.as_ref().map(ToString::to_string);
            let facts = Ok(Some((saved.workers, saved.hosts == label.hosts, trainer)));
            saved.objection(label).map_or(facts, |why| Err(failure("load", path, why)))
        }
    };
    let Some((workers, is_same_layout, trainer)) = tell(bps, 0, found)?? else { return Ok(None) };
    let (mut lacks_residuals, host) = (false, label.hosts[bps.rank()]);
    let mut deal = |prefix: &str, holders: usize, me: usize, is_usable: bool| -> Result<Tensors> {
        let mut all: Tensors = shared.extract_if(.., |name, _| name.starts_with(prefix)).collect();
        let mut own = Tensors::new();
        if tell(bps, 0, !all.is_empty())? && is_usable {
            for holder in 0..holders {
                let prefix = format!("{prefix}{holder}/");
                let theirs = all.extract_if(.., |name, _| name.starts_with(&prefix));
                let theirs = theirs.map(|(name, saved)| (name[prefix.len()..].to_owned(), saved));
                let theirs = spread(bps, 0, theirs.collect())?;
                own.extend(theirs.into_iter().filter(|_| holder == me));
            }
        }
        lacks_residuals |= all.keys().any(|name| name.contains(residuals::COMPRESSION));
        Ok(own)
    };
    let own = deal(WORKER, bps.size(), bps.rank(), workers == bps.size())?;
    let host = deal(HOST, bps.hosts(), host, is_same_layout)?;
    let [shared, own, host] =
        [spread(bps, 0, shared)?, own, host].map(|tensors| Contents { path: path.into(), tensors });
    Ok(Some(Loaded { workers, trainer, shared, own, host, lacks_residuals }))
}

/// Tensors that have been read. Take all that is needed and [finish](Loaded::finish), before
/// changing anything.
pub(crate) struct Contents {
    path: Box<Path>,
    tensors: Tensors,
}

impl Contents {
    pub fn refuse(&self, why: impl Display) -> Error {
        failure("load", &self.path, why)
    }

    pub fn take(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Result<OwnedValues> {
        let (found, hint, name) = (self.tensors.remove(name), hint(name), Text(name));
        let saved = found.ok_or_else(|| self.refuse(format_args!("it lacks \"{name}\"{hint}")))?;
        let found = saved.values.layout().dtype;
        if (found, &saved.shape[..]) == (dtype, shape) {
            return Ok(saved.values);
        }
        Err(self.refuse(format_args!(
            "its \"{name}\" is {found}{:?}, not {dtype}{shape:?}{hint}",
            saved.shape
        )))
    }

    /// A tensor's optimizer state, in the order of [`Optimizer::parts`].
    pub fn take_state(
        &mut self,
        tensor: &str,
        layout: Layout,
        optimizer: Option<&Optimizer>,
    ) -> Result<Vec<OwnedValues>> {
        let parts = optimizer.into_iter().flat_map(|optimizer| optimizer.parts(layout));
        parts
            .map(|(part, Layout { dtype, len })| {
                self.take(&state_name(tensor, part), dtype, &[len])
            })
            .collect()
    }

    fn finish(&self) -> Result<()> {
        let Some(name) = self.tensors.keys().next() else { return Ok(()) };
        Err(self.refuse(format_args!("nothing here matches its \"{}\"{}", Text(name), hint(name))))
    }
}

/// What a program has probably changed, if one of the format's own tensors does not fit it.
fn hint(name: &str) -> &'static str {
    match name.strip_prefix(PREFIX) {
        Some("rates") => "; has the number of parameter groups changed?",
        Some(rest) if rest.starts_with("state/") => {
            "; has its optimizer gained or lost its momentum, or has it been frozen or thawed?"
        }
        _ => "",
    }
}

/// Fails with the error of the lowest rank that has one.
pub(crate) fn agree<T>(bps: &Runtime, own: Result<T>) -> Result<T> {
    let failed = bps.all_gather("checkpoint.failed", &[u8::from(own.is_err())])?;
    match failed.iter().position(|&failed| failed != 0) {
        Some(rank) => tell(bps, rank, own.as_ref().err().cloned())?.map_or(own, Err),
        None => own,
    }
}

/// Gives every rank the `message` of `root`.
pub(crate) fn tell<T: Serialize + DeserializeOwned>(
    bps: &Runtime,
    root: usize,
    message: T,
) -> Result<T> {
    let mut bytes = postcard::to_stdvec(&message).expect("messages hold only plain data");
    let mut len = bytes.len() as i64;
    bps.broadcast("checkpoint.length", &mut len, root)?;
    bytes.resize(len as usize, 0);
    bps.broadcast("checkpoint.message", &mut bytes, root)?;
    let garbled = |_| bps.fail(ErrorKind::Protocol, &format!("rank {root} sent a garbled message"));
    postcard::from_bytes(&bytes).map_err(garbled)
}

/// Gives every rank the `tensors` of `root`. The others pass none.
fn spread(bps: &Runtime, root: usize, mut tensors: Tensors) -> Result<Tensors> {
    let list = tensors
        .iter()
        .map(|(name, saved)| (name.clone(), saved.shape.clone(), saved.values.layout()));
    for (name, shape, layout) in tell(bps, root, list.collect::<Vec<_>>())? {
        if bps.rank() != root {
            let values =
                OwnedValues::zeros(layout).map_err(|cause| bps.abort(&cause.to_string()))?;
            tensors.insert(name, Saved { shape, values });
        }
    }
    let mut batch = bps.batch();
    for saved in tensors.values_mut() {
        batch.broadcast("checkpoint.tensor", saved.values.bytes_mut(), root)?;
    }
    batch.run().map(|_| tensors)
}
