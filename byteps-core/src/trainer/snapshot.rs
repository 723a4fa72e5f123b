//! Copies of some of the model's tensors, through which all ranks take rank 0's values. The
//! broadcast works on the copies, so that a failed broadcast cannot damage the model.

use super::ROOT;
use super::model::Model;
use super::model_tensor::{ModelTensor, TensorRole};
use crate::tensor::array::Arithmetic;
use crate::{Batch, Result, Runtime};

/// Copies of some tensors. Every method must be given the same tensors.
struct TensorCopies<M: Model> {
    /// The bytes of the tensors in CPU memory, end to end.
    packed: Vec<u8>,
    /// The copies of the tensors on a device, which stay on that device.
    arrays: Vec<M::Array>,
}

fn on_device(tensors: &[ModelTensor]) -> impl Iterator<Item = &ModelTensor> {
    tensors.iter().filter(|tensor| tensor.is_on_device())
}

fn on_host(tensors: &[ModelTensor]) -> impl Iterator<Item = &ModelTensor> {
    tensors.iter().filter(|tensor| !tensor.is_on_device())
}

impl<M: Model> TensorCopies<M> {
    const EMPTY: Self = Self { packed: Vec::new(), arrays: Vec::new() };

    fn take(&mut self, model: &mut M, tensors: &[ModelTensor]) -> Result<()> {
        self.packed.clear();
        self.arrays.clear();
        for tensor in on_host(tensors) {
            tensor.visit_values(model, |bytes| self.packed.extend_from_slice(bytes))?;
        }
        for tensor in on_device(tensors) {
            self.arrays.push(tensor.array(model)?.converted(tensor.parameter.dtype())?);
        }
        Ok(())
    }

    fn add_to<'a>(
        &'a mut self,
        batch: &mut Batch<'a>,
        name: &str,
        tensors: &[ModelTensor],
    ) -> Result<()> {
        if !self.packed.is_empty() {
            batch.broadcast(name, &mut self.packed, ROOT)?;
        }
        on_device(tensors).zip(&mut self.arrays).try_for_each(|(tensor, array)| {
            batch.broadcast(&format!("{name}.{}", tensor.parameter.name()), array, ROOT)
        })
    }

    fn restore(&self, model: &mut M, tensors: &[ModelTensor]) -> Result<()> {
        let mut packed = &self.packed[..];
        for tensor in on_host(tensors) {
            tensor.visit_values(model, |bytes| {
                let (own, rest) = packed.split_at(bytes.len());
                bytes.copy_from_slice(own);
                packed = rest;
            })?;
        }
        let mut arrays = on_device(tensors).zip(&self.arrays);
        arrays.try_for_each(|(tensor, array)| model.set_array(tensor.index, array))
    }
}

/// Gives the model rank 0's values. The copies are freed before the gradients, which are as large,
/// are allocated.
pub(super) fn broadcast_initial_values<M: Model>(
    bps: &Runtime,
    model: &mut M,
    tensors: &[ModelTensor],
) -> Result<()> {
    let mut copies = TensorCopies::EMPTY;
    copies.take(model, tensors)?;
    let mut batch = bps.batch();
    copies.add_to(&mut batch, "parameters", tensors)?;
    batch.run()?;
    copies.restore(model, tensors)
}

/// The model's buffers, such as BatchNorm's statistics, which are broadcast with each step's
/// gradients.
pub(super) struct ModelBuffers<M: Model> {
    tensors: Vec<ModelTensor>,
    /// The buffers' values for the present step: rank 0's after the broadcast, or this rank's after
    /// `keep_own`.
    exchanged: TensorCopies<M>,
    /// The buffers' values after the last step that was not skipped.
    agreed: TensorCopies<M>,
}

impl<M: Model> ModelBuffers<M> {
    pub fn new(model: &mut M, tensors: &[ModelTensor]) -> Result<Self> {
        let tensors: Vec<_> =
            tensors.iter().filter(|tensor| tensor.role == TensorRole::Buffer).cloned().collect();
        let mut agreed = TensorCopies::EMPTY;
        agreed.take(model, &tensors)?;
        Ok(Self { tensors, exchanged: TensorCopies::EMPTY, agreed })
    }

    /// Adds the broadcast of the buffers, if the model has any, to a `Batch` of collectives.
    pub fn add_to<'a>(&'a mut self, batch: &mut Batch<'a>, model: &mut M) -> Result<()> {
        self.exchanged.take(model, &self.tensors)?;
        self.exchanged.add_to(batch, "buffers", &self.tensors)
    }

    /// Takes this rank's own buffer values for the present step, in place of a broadcast from rank
    /// 0.
    pub fn keep_own(&mut self, model: &mut M) -> Result<()> {
        self.exchanged.take(model, &self.tensors)
    }

    /// Gives the model the buffer values of the present step, and keeps them for a later
    /// `roll_back`.
    pub fn adopt(&mut self, model: &mut M) -> Result<()> {
        std::mem::swap(&mut self.agreed, &mut self.exchanged);
        self.roll_back(model)
    }

    /// Swaps the model's buffer values with those from the end of the last step. A second call
    /// swaps them back.
    pub fn swap(&mut self, model: &mut M) -> Result<()> {
        self.keep_own(model)?;
        self.roll_back(model)?;
        std::mem::swap(&mut self.agreed, &mut self.exchanged);
        Ok(())
    }

    /// Gives the model the buffer values of the last step that was not skipped.
    pub fn roll_back(&self, model: &mut M) -> Result<()> {
        self.agreed.restore(model, &self.tensors)
    }
}
