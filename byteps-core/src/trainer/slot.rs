//! One interface to a gradient's arithmetic, which is on slices for a tensor on the host and on the
//! framework's arrays for one on a device.

use super::model::Model;
use super::model_tensor::{IncomingGradient, ModelTensor};
use super::slot_buffers::SlotBuffers;
use crate::compute::optim::{Optimizer, Rates};
use crate::tensor::array::{Array, Elementwise};
use crate::tensor::values::{Layout, OnHost, OwnedValues, Values};
use crate::{Error, Memory, Outcome, Reduction, Result, Runtime, Tensor};

/// One trained tensor's gradient, on its way from the backward pass to the update, and its
/// optimizer's state. Methods take the tensor that the slot was made for.
///
/// The gradient of a 16-bit tensor accumulates in f32. *Packing* converts it to the tensor's own
/// type, in which it travels, and *unpacking* converts it back. For other types both do nothing.
pub(super) enum GradientSlot<M: Model> {
    Host(SlotBuffers<OwnedValues>),
    Device(SlotBuffers<M::Array>),
}

impl<M: Model> GradientSlot<M> {
    /// Makes the slot for `tensor`. With no optimizer it holds only the gradient.
    pub fn new(tensor: &ModelTensor, model: &M, optimizer: Option<&Optimizer>) -> Result<Self> {
        let layout = tensor.parameter.layout();
        if !layout.dtype.is_float() {
            return Err(Error::input(format_args!(
                "parameter '{}' is of type {}, which cannot be trained; freeze it or make it a buffer",
                tensor.name(),
                layout.dtype,
            )));
        }
        if !tensor.is_on_device() {
            return SlotBuffers::new(layout, optimizer, OwnedValues::zeros).map(Self::Host);
        }
        let weights = tensor.array(model)?;
        let zeros = |layout: Layout| weights.compute(Elementwise::Zero(layout.dtype));
        SlotBuffers::new(layout, optimizer, zeros).map(Self::Device)
    }

    /// Makes the gradient `keep * gradient + take * incoming`. With `keep` 0 the old gradient is
    /// not read.
    pub fn blend(
        &mut self,
        incoming: IncomingGradient<'_, M::Array>,
        keep: f64,
        take: f64,
    ) -> Result<()> {
        match (self, incoming) {
            (Self::Host(slot), IncomingGradient::Host(values)) => slot.blend(keep, take, values),
            (Self::Device(slot), IncomingGradient::Device(array)) => {
                slot.blend(keep, take, array)?
            }
            _ => unreachable!("the gradient lies where its tensor does"),
        }
        Ok(())
    }

    pub fn scale(&mut self, factor: f64) -> Result<()> {
        match self {
            Self::Host(slot) => slot.scale(factor),
            Self::Device(slot) => slot.scale(factor)?,
        }
        Ok(())
    }

    /// Puts the gradient into the type that it travels in.
    pub fn pack(&mut self) -> Result<()> {
        match self {
            Self::Host(slot) => slot.pack(),
            Self::Device(slot) => slot.pack()?,
        }
        Ok(())
    }

    /// Copies the packed buffer into the model, after a store has replaced the gradient there by
    /// the new weights.
    pub fn install(&mut self, tensor: &ModelTensor, model: &mut M) -> Result<()> {
        match self {
            Self::Host(slot) => tensor.write(model, slot.export(1.0)),
            Self::Device(slot) => model.set_array(tensor.index, slot.packed()),
        }
    }

    /// The gradient times `scale`, in the tensor's own type.
    pub fn read(&mut self, scale: f64) -> Result<OnHost<'_>> {
        match self {
            Self::Host(slot) => Ok(OnHost::Borrowed(slot.export(scale))),
            Self::Device(slot) => download(&slot.export(scale)?),
        }
    }

    /// Starts the packed gradient's all-reduce. Until [`Self::collect`], only the optimizer's state
    /// may be used.
    pub fn send(&mut self, bps: &Runtime, name: &str, reduction: Reduction) -> Result<()> {
        match self {
            Self::Host(slot) => slot.packed().send(bps, name, reduction),
            Self::Device(slot) => slot.packed().send(bps, name, reduction),
        }
    }

    /// Waits for the exchange that [`Self::send`] started, if there is one.
    pub fn collect(&mut self) -> Result<Option<Outcome>> {
        match self {
            Self::Host(slot) => slot.packed().collect(),
            Self::Device(slot) => slot.packed().collect(),
        }
    }

    /// Converts the packed buffer back into the gradient.
    pub fn unpack(&mut self) -> Result<()> {
        match self {
            Self::Host(slot) => slot.unpack(),
            Self::Device(slot) => _ = slot.unpack()?,
        }
        Ok(())
    }

    /// Unpacks the gradient, and returns the sum of its squares.
    pub fn unpack_squares(&mut self) -> Result<f64> {
        match self {
            Self::Host(slot) => Ok(slot.unpack_squares()),
            Self::Device(_) => Ok(Self::unpack_squares_of_all([self].into_iter())?[0]),
        }
    }

    /// [`Self::unpack_squares`] for many slots. Those on a device are read together.
    pub fn unpack_squares_of_all<'a>(slots: impl Iterator<Item = &'a mut Self>) -> Result<Vec<f64>>
    where
        M: 'a,
    {
        let mut sums = Vec::new();
        let mut arrays = Vec::new();
        for slot in slots {
            sums.push(match slot {
                Self::Host(slot) => Some(slot.unpack_squares()),
                Self::Device(slot) => {
                    arrays.push(slot.unpack()?);
                    None
                }
            });
        }
        let read = if arrays.is_empty() { Vec::new() } else { Array::sums_of_squares(&arrays)? };
        let mut read = read.into_iter();
        let sums = sums.into_iter().map(|sum| sum.or_else(|| read.next()));
        sums.collect::<Option<_>>()
            .ok_or_else(|| Error::input("the model left out a sum of squares"))
    }

    /// Runs the optimizer on the tensor, with the unpacked gradient.
    pub fn update(
        &mut self,
        tensor: &ModelTensor,
        model: &mut M,
        optimizer: &Optimizer,
        rates: Rates,
    ) -> Result<()> {
        match self {
            Self::Host(slot) => {
                tensor.visit_values(model, |weights| slot.update(weights, optimizer, rates))
            }
            Self::Device(slot) => {
                let weights = slot.update(&tensor.array(model)?, optimizer, rates)?;
                model.set_array(tensor.index, &weights)
            }
        }
    }

    /// The gradients times `scale`, in the form that the framework's optimizers take.
    pub fn export_all<'a>(
        slots: impl Iterator<Item = (&'a ModelTensor, &'a mut Self)>,
        model: &M,
        scale: f64,
    ) -> Result<M::Gradients>
    where
        M: 'a,
    {
        let mut on_host = Vec::new();
        let mut on_device = Vec::new();
        for (tensor, slot) in slots {
            match slot {
                Self::Host(slot) => on_host.push((tensor.index, slot.export(scale))),
                Self::Device(slot) => on_device.push((tensor.index, slot.export(scale)?)),
            }
        }
        let mut gradients = model.collect_gradients(on_host.into_iter())?;
        for (index, array) in on_device {
            model.insert_gradient_array(&mut gradients, index, array)?;
        }
        Ok(gradients)
    }

    /// One part of the optimizer's state, on the host, if the optimizer has such a part.
    pub fn part(&self, name: &str) -> Result<Option<OnHost<'_>>> {
        let count = |updates| OnHost::Borrowed(Values::new(std::slice::from_ref(updates)));
        Ok(match self {
            Self::Host(slot) if name == "updates" => Some(count(&slot.state.updates)),
            Self::Device(slot) if name == "updates" => Some(count(&slot.state.updates)),
            Self::Host(slot) => slot.part(name).map(|part| OnHost::Borrowed(part.as_values())),
            Self::Device(slot) => slot.part(name).map(download).transpose()?,
        })
    }

    /// Overwrites one part of the optimizer's state with `values` of its layout. It does nothing if
    /// the optimizer has no such part.
    pub fn set_part(&mut self, name: &str, values: Values<'_>) -> Result<()> {
        let count = || bytemuck::pod_read_unaligned(values.as_bytes());
        match self {
            Self::Host(slot) if name == "updates" => slot.state.updates = count(),
            Self::Device(slot) if name == "updates" => slot.state.updates = count(),
            Self::Host(slot) => {
                if let Some(part) = slot.part_mut(name) {
                    part.bytes_mut().copy_from_slice(values.as_bytes());
                }
            }
            Self::Device(slot) => {
                if let Some(part) = slot.part_mut(name) {
                    *part = part.upload(values)?;
                }
            }
        }
        Ok(())
    }
}

fn download(array: &impl Array) -> Result<OnHost<'static>> {
    array.download(OwnedValues::new)?.map(OnHost::Owned)
}

/// A slot is exchanged as its packed gradient.
impl<M: Model> Tensor for GradientSlot<M> {
    fn memory(&mut self) -> Result<Memory<'_>> {
        match self {
            Self::Host(slot) => slot.packed().memory(),
            Self::Device(slot) => slot.packed().memory(),
        }
    }
}
