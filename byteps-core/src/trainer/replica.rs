//! This rank's copy of the model, behind checks of what the adapter hands over.

use xxhash_rust::xxh3::xxh3_64;

use super::model::{Layout, Model, Parameter};
use crate::log::Text;
use crate::{Error, Result};

/// What the trainer does with a tensor.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Trained { group: usize },
    Frozen,
    Buffer,
}

impl Role {
    pub fn is_trained(self) -> bool {
        matches!(self, Self::Trained { .. })
    }
}

/// One of the model's tensors.
#[derive(Clone)]
pub(super) struct Entry {
    /// The model's own number for it, which may differ between ranks.
    pub index: usize,
    pub parameter: Parameter,
    pub role: Role,
}

impl Entry {
    pub fn name(&self) -> Text<'_> {
        Text(self.parameter.name())
    }

    /// Lends the tensor's bytes to `visit`, provided that they are what the model declared.
    pub fn visit_values<R>(
        &self,
        model: &mut impl Model,
        visit: impl FnOnce(&mut [u8]) -> R,
    ) -> Result<R> {
        let mut result = None;
        model.visit_values(self.index, |values| {
            let checked = self.check("parameter", values.layout());
            result = Some(checked.map(|()| visit(values.into_bytes())));
        })?;
        result.unwrap_or_else(|| {
            Err(Error::input(format_args!("the model has no values for '{}'", self.name())))
        })
    }

    /// The same for the tensor's gradient, if it has one.
    pub fn visit_gradient<M: Model>(
        &self,
        model: &M,
        gradients: &M::Gradients,
        visit: impl FnOnce(&[u8]),
    ) -> Result<()> {
        let mut result = Ok(());
        model.visit_gradient(gradients, self.index, |values| {
            let checked = self.check("the gradient of", values.layout());
            result = checked.map(|()| visit(values.as_bytes()));
        })?;
        result
    }

    pub fn hash(&self, model: &mut impl Model) -> Result<u64> {
        self.visit_values(model, |bytes| xxh3_64(bytes))
    }

    fn check(&self, what: &str, found: Layout) -> Result<()> {
        let declared = self.parameter.layout();
        if found == declared {
            return Ok(());
        }
        Err(Error::input(format_args!("{what} '{}' has {found}, not {declared}", self.name())))
    }
}

/// Replaces the contents of `packed` with the values of `entries`, end to end.
pub(super) fn pack(model: &mut impl Model, entries: &[Entry], packed: &mut Vec<u8>) -> Result<()> {
    packed.clear();
    entries
        .iter()
        .try_for_each(|entry| entry.visit_values(model, |bytes| packed.extend_from_slice(bytes)))
}

/// The reverse of [`pack`].
pub(super) fn unpack(model: &mut impl Model, entries: &[Entry], mut packed: &[u8]) -> Result<()> {
    entries.iter().try_for_each(|entry| {
        entry.visit_values(model, |bytes| {
            let (own, rest) = packed.split_at(bytes.len());
            bytes.copy_from_slice(own);
            packed = rest;
        })
    })
}

/// The model's buffers, which travel as one tensor. The exchange works on a copy, so that one
/// that fails cannot damage the model.
pub(super) struct Buffers {
    entries: Vec<Entry>,
    travelling: Vec<u8>,
    /// The values that all ranks last agreed on.
    agreed: Vec<u8>,
}

impl Buffers {
    pub fn new(model: &mut impl Model, entries: &[Entry]) -> Result<Self> {
        let entries: Vec<_> = entries.iter().filter(|e| e.role == Role::Buffer).cloned().collect();
        let mut agreed = Vec::new();
        pack(model, &entries, &mut agreed)?;
        Ok(Self { entries, travelling: Vec::new(), agreed })
    }

    /// The tensor to broadcast, if the model has any buffers.
    pub fn stage(&mut self, model: &mut impl Model) -> Result<Option<&mut Vec<u8>>> {
        pack(model, &self.entries, &mut self.travelling)?;
        Ok((!self.travelling.is_empty()).then_some(&mut self.travelling))
    }

    /// Gives the model the values that were broadcast.
    pub fn adopt(&mut self, model: &mut impl Model) -> Result<()> {
        std::mem::swap(&mut self.agreed, &mut self.travelling);
        self.roll_back(model)
    }

    /// Gives the model the values of the last step that was not skipped.
    pub fn roll_back(&self, model: &mut impl Model) -> Result<()> {
        unpack(model, &self.entries, &self.agreed)
    }
}
