//! The state dictionary: named tensors, each with a `Scope` that says whether it belongs to the
//! job, a rank or a host.

use std::collections::BTreeMap;

use super::{PREFIX, Scope};
use crate::Runtime;
use crate::tensor::values::{OnHost, OwnedValues, Values};

/// A tensor in host memory, with its shape.
pub(crate) struct StateTensor<'a> {
    pub shape: Vec<usize>,
    pub values: OnHost<'a>,
}

impl<'a> From<OnHost<'a>> for StateTensor<'a> {
    /// Makes a tensor of one dimension from the `values`.
    fn from(values: OnHost<'a>) -> Self {
        Self { shape: vec![values.as_values().layout().len], values }
    }
}

impl From<OwnedValues> for StateTensor<'_> {
    fn from(values: OwnedValues) -> Self {
        OnHost::Owned(values).into()
    }
}

/// Training state as tensors, looked up by `Scope` and name. The tensors may be borrowed, as from
/// an optimizer.
#[derive(Default)]
pub(crate) struct StateDict<'a> {
    /// Each tensor, with its position in the order of insertion.
    tensors: BTreeMap<(Scope, String), (usize, StateTensor<'a>)>,
    insertions: usize,
    keeps_only_per_rank: bool,
}

impl<'a> StateDict<'a> {
    /// An empty dictionary for [`save`](super::save). Only rank 0 writes the file, so on the other
    /// ranks it discards every tensor that is not [`Scope::PerRank`], to spare their memory.
    pub fn for_saving(bps: &Runtime) -> Self {
        Self { keeps_only_per_rank: bps.rank() != 0, ..Self::default() }
    }

    /// Whether `insert` would keep a tensor of this `Scope`, so that the tensor is worth reading.
    pub fn keeps(&self, scope: Scope) -> bool {
        scope == Scope::PerRank || !self.keeps_only_per_rank
    }

    /// Adds a tensor, in place of any with the same scope and name.
    pub fn insert(
        &mut self,
        scope: Scope,
        name: impl Into<String>,
        tensor: impl Into<StateTensor<'a>>,
    ) {
        if self.keeps(scope) {
            self.tensors.insert((scope, name.into()), (self.insertions, tensor.into()));
            self.insertions += 1;
        }
    }

    /// [`insert`](Self::insert) for a tensor with a shape.
    pub fn insert_shaped(
        &mut self,
        scope: Scope,
        name: &str,
        shape: &[usize],
        values: OwnedValues,
    ) {
        self.insert(
            scope,
            name,
            StateTensor { shape: shape.into(), values: OnHost::Owned(values) },
        );
    }

    pub fn contains(&self, scope: Scope, name: &str) -> bool {
        self.tensors.contains_key(&(scope, name.to_owned()))
    }

    pub fn remove(&mut self, scope: Scope, name: &str) -> Option<StateTensor<'a>> {
        self.tensors.remove(&(scope, name.to_owned())).map(|(_, tensor)| tensor)
    }

    /// The tensors' names, sorted by scope and then by name.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(|(_, name)| name.as_str())
    }

    /// Each tensor's name and values, in the order of insertion.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Values<'_>)> {
        let mut all: Vec<_> = self.tensors.iter().collect();
        all.sort_unstable_by_key(|(_, (order, _))| order);
        all.into_iter().map(|((_, name), (_, tensor))| (name.as_str(), tensor.values.as_values()))
    }

    pub(super) fn into_tensors(self) -> impl Iterator<Item = (Scope, String, StateTensor<'a>)> {
        self.tensors.into_iter().map(|((scope, name), (_, tensor))| (scope, name, tensor))
    }
}

/// The name in a checkpoint of one part of a tensor's optimizer state, such as its momentum.
pub(crate) fn optimizer_part_name(tensor: &str, part: &str) -> String {
    format!("{PREFIX}state/{tensor}/{part}")
}
