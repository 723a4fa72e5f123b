//! Copies of some of the model's tensors, through which all ranks take the root's values. The
//! exchange works on the copy, so that one that fails cannot damage the model.

use super::ROOT;
use super::model::Model;
use super::replica::{Entry, Role};
use crate::tensor::array::Arithmetic;
use crate::{Batch, Result, Runtime};

/// The values of some entries. Every method must be given the same entries.
struct Snapshot<M: Model> {
    /// Those on the host, end to end.
    packed: Vec<u8>,
    /// Those on a device, where the copies stay.
    arrays: Vec<M::Array>,
}

fn on_device(entries: &[Entry]) -> impl Iterator<Item = &Entry> {
    entries.iter().filter(|entry| entry.is_on_device())
}

fn on_host(entries: &[Entry]) -> impl Iterator<Item = &Entry> {
    entries.iter().filter(|entry| !entry.is_on_device())
}

impl<M: Model> Snapshot<M> {
    const EMPTY: Self = Self { packed: Vec::new(), arrays: Vec::new() };

    fn take(&mut self, model: &mut M, entries: &[Entry]) -> Result<()> {
        self.packed.clear();
        self.arrays.clear();
        for entry in on_host(entries) {
            entry.visit_values(model, |bytes| self.packed.extend_from_slice(bytes))?;
        }
        for entry in on_device(entries) {
            self.arrays.push(entry.array(model)?.converted(entry.parameter.dtype())?);
        }
        Ok(())
    }

    fn submit<'a>(
        &'a mut self,
        batch: &mut Batch<'a>,
        name: &str,
        entries: &[Entry],
    ) -> Result<()> {
        if !self.packed.is_empty() {
            batch.broadcast(name, &mut self.packed, ROOT)?;
        }
        on_device(entries).zip(&mut self.arrays).try_for_each(|(entry, array)| {
            batch.broadcast(&format!("{name}.{}", entry.parameter.name()), array, ROOT)
        })
    }

    fn restore(&self, model: &mut M, entries: &[Entry]) -> Result<()> {
        let mut packed = &self.packed[..];
        for entry in on_host(entries) {
            entry.visit_values(model, |bytes| {
                let (own, rest) = packed.split_at(bytes.len());
                bytes.copy_from_slice(own);
                packed = rest;
            })?;
        }
        let mut arrays = on_device(entries).zip(&self.arrays);
        arrays.try_for_each(|(entry, array)| model.set_array(entry.index, array))
    }
}

/// The copy is gone before the gradients, which are as large, are allocated.
pub(super) fn take_roots_values<M: Model>(
    bps: &Runtime,
    model: &mut M,
    entries: &[Entry],
) -> Result<()> {
    let mut snapshot = Snapshot::EMPTY;
    snapshot.take(model, entries)?;
    let mut batch = bps.batch();
    snapshot.submit(&mut batch, "parameters", entries)?;
    batch.run()?;
    snapshot.restore(model, entries)
}

/// The model's buffers, which travel with the gradients.
pub(super) struct Buffers<M: Model> {
    entries: Vec<Entry>,
    travelling: Snapshot<M>,
    /// The values that all ranks last agreed on.
    agreed: Snapshot<M>,
}

impl<M: Model> Buffers<M> {
    pub fn new(model: &mut M, entries: &[Entry]) -> Result<Self> {
        let entries: Vec<_> = entries.iter().filter(|e| e.role == Role::Buffer).cloned().collect();
        let mut agreed = Snapshot::EMPTY;
        agreed.take(model, &entries)?;
        Ok(Self { entries, travelling: Snapshot::EMPTY, agreed })
    }

    /// Adds the broadcast of the buffers, if the model has any, to an exchange.
    pub fn submit<'a>(&'a mut self, batch: &mut Batch<'a>, model: &mut M) -> Result<()> {
        self.travelling.take(model, &self.entries)?;
        self.travelling.submit(batch, "buffers", &self.entries)
    }

    /// Takes this rank's own values, in place of a broadcast.
    pub fn keep(&mut self, model: &mut M) -> Result<()> {
        self.travelling.take(model, &self.entries)
    }

    /// Gives the model the values that were broadcast.
    pub fn adopt(&mut self, model: &mut M) -> Result<()> {
        std::mem::swap(&mut self.agreed, &mut self.travelling);
        self.roll_back(model)
    }

    /// Trades the model's values for those of the last step.
    pub fn swap(&mut self, model: &mut M) -> Result<()> {
        self.keep(model).and_then(|()| self.roll_back(model))?;
        std::mem::swap(&mut self.agreed, &mut self.travelling);
        Ok(())
    }

    /// Gives the model the values of the last step that was not skipped.
    pub fn roll_back(&self, model: &mut M) -> Result<()> {
        self.agreed.restore(model, &self.entries)
    }
}
