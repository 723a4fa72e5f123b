//! The seam between a step's decisions and its arithmetic, which is on slices for a tensor on the
//! host and on the framework's arrays for one on a device.

use super::array_slot::ArraySlot;
use super::host_slot::{self, HostSlot};
use super::model::Model;
use super::replica::Entry;
use super::state::{Part, PartMut};
use crate::compute::optim::{Optimizer, Rates};
use crate::tensor::array::Array;
use crate::tensor::values::{OnHost, OwnedValues, Values};
use crate::{Error, Memory, Outcome, Reduction, Result, Runtime, Tensor};

/// One trained tensor's gradient, on its way from the backward pass to the update, and its
/// optimizer state. Methods take the entry that the slot was made for.
pub(super) enum Slot<M: Model> {
    Host(Box<dyn HostSlot>),
    Device(ArraySlot<M::Array>),
}

/// A gradient of the tensor's type and length, which lies where the tensor does.
pub(super) enum Incoming<'a, A> {
    Host(&'a [u8]),
    Device(A),
}

impl<M: Model> Slot<M> {
    /// With no optimizer the slot holds only the gradient.
    pub fn new(entry: &Entry, model: &M, optimizer: Option<&Optimizer>) -> Result<Self> {
        let layout = entry.parameter.layout();
        if entry.is_on_device() && layout.dtype.is_float() {
            return ArraySlot::new(&entry.array(model)?, optimizer).map(Self::Device);
        }
        host_slot::new(layout, optimizer).map(Self::Host).ok_or_else(|| {
            Error::input(format_args!(
                "parameter '{}' is of type {}, which cannot be trained; freeze it or make it a buffer",
                entry.name(),
                layout.dtype,
            ))
        })
    }

    /// Makes the gradient `keep * gradient + take * incoming`, and returns whether there was one in
    /// `incoming`. With `keep` 0 the old gradient is not read.
    pub fn blend(
        &mut self,
        entry: &Entry,
        model: &M,
        incoming: &M::Gradients,
        [keep, take]: [f64; 2],
    ) -> Result<bool> {
        let blended = match self {
            Self::Host(slot) => {
                entry.visit_gradient(model, incoming, |bytes| slot.blend(keep, take, bytes))?
            }
            Self::Device(slot) => {
                let incoming = entry.gradient_array(model, incoming)?;
                incoming.map(|array| slot.blend(keep, take, array)).transpose()?
            }
        };
        Ok(blended.is_some())
    }

    /// [`Self::blend`] for a gradient that comes by itself.
    pub fn blend_in(
        &mut self,
        incoming: Incoming<'_, M::Array>,
        [keep, take]: [f64; 2],
    ) -> Result<()> {
        match (self, incoming) {
            (Self::Host(slot), Incoming::Host(bytes)) => slot.blend(keep, take, bytes),
            (Self::Device(slot), Incoming::Device(array)) => slot.blend(keep, take, array)?,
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

    /// Makes what is packed, which a store has replaced by the new weights, the tensor's values.
    pub fn install(&mut self, entry: &Entry, model: &mut M) -> Result<()> {
        match self {
            Self::Host(slot) => entry.write(model, slot.export(1.0)),
            Self::Device(slot) => model.set_array(entry.index, slot.traveller()),
        }
    }

    /// The gradient times `scale`, in the tensor's own type.
    pub fn read(&mut self, scale: f64) -> Result<OnHost<'_>> {
        match self {
            Self::Host(slot) => Ok(OnHost::Borrowed(slot.export(scale))),
            Self::Device(slot) => {
                slot.export(scale)?.download(OwnedValues::new)?.map(OnHost::Owned)
            }
        }
    }

    /// Starts the packed gradient's exchange. Until [`Self::collect`], only the state may be used.
    pub fn send(&mut self, bps: &Runtime, name: &str, how: Reduction) -> Result<()> {
        match self {
            Self::Host(slot) => slot.send(bps, name, how),
            Self::Device(slot) => slot.traveller().send(bps, name, how),
        }
    }

    /// Waits for the exchange that [`Self::send`] started, if there is one.
    pub fn collect(&mut self) -> Result<Option<Outcome>> {
        match self {
            Self::Host(slot) => slot.collect(),
            Self::Device(slot) => slot.traveller().collect(),
        }
    }

    /// Makes what is packed the gradient.
    pub fn unpack(&mut self) -> Result<()> {
        match self {
            Self::Host(slot) => slot.unpack(),
            Self::Device(slot) => _ = slot.unpack()?,
        }
        Ok(())
    }

    /// Unpacks the gradient, and returns the sum of its squares.
    pub fn receive(&mut self) -> Result<f64> {
        match self {
            Self::Host(slot) => Ok(slot.receive()),
            Self::Device(_) => Ok(Self::receive_all([self].into_iter())?[0]),
        }
    }

    /// [`Self::receive`] for many slots. Those on a device are read together.
    pub fn receive_all<'a>(slots: impl Iterator<Item = &'a mut Self>) -> Result<Vec<f64>>
    where
        M: 'a,
    {
        let (mut sums, mut arrays) = (Vec::new(), Vec::new());
        for slot in slots {
            sums.push(match slot {
                Self::Host(slot) => Some(slot.receive()),
                Self::Device(slot) => {
                    slot.unpack().map(|array| arrays.push(array)).map(|()| None)?
                }
            });
        }
        let read = if arrays.is_empty() { Vec::new() } else { Array::sums_of_squares(&arrays)? };
        let mut read = read.into_iter();
        let sums = sums.into_iter().map(|sum| sum.or_else(|| read.next()));
        sums.collect::<Option<_>>()
            .ok_or_else(|| Error::input("the model left out a sum of squares"))
    }

    pub fn update(
        &mut self,
        entry: &Entry,
        model: &mut M,
        optimizer: &Optimizer,
        rates: Rates,
    ) -> Result<()> {
        match self {
            Self::Host(slot) => {
                entry.visit_values(model, |weights| slot.update(weights, optimizer, rates))
            }
            Self::Device(slot) => {
                let weights = slot.update(&entry.array(model)?, optimizer, rates)?;
                model.set_array(entry.index, &weights)
            }
        }
    }

    /// The gradients times `scale`, in the form that the framework's optimizers take.
    pub fn export_all<'a>(
        slots: impl Iterator<Item = (&'a Entry, &'a mut Self)>,
        model: &M,
        scale: f64,
    ) -> Result<M::Gradients>
    where
        M: 'a,
    {
        let (mut on_host, mut on_device) = (Vec::new(), Vec::new());
        for (entry, slot) in slots {
            match slot {
                Self::Host(slot) => on_host.push((entry.index, slot.export(scale))),
                Self::Device(slot) => on_device.push((entry.index, slot.export(scale)?)),
            }
        }
        let mut gradients = model.collect_gradients(on_host.into_iter())?;
        for (index, array) in on_device {
            model.insert_gradient_array(&mut gradients, index, array)?;
        }
        Ok(gradients)
    }

    /// The parts of the optimizer's state, by name.
    pub fn state(&self) -> Vec<(&'static str, Part<'_, M::Array>)> {
        match self {
            Self::Host(slot) => {
                slot.state().into_iter().map(|(name, values)| (name, Part::Host(values))).collect()
            }
            Self::Device(slot) => slot.state(),
        }
    }

    /// One of those parts on the host, if the optimizer has it.
    pub fn part(&self, name: &str) -> Result<Option<OnHost<'_>>> {
        let found = self.state().into_iter().find(|(known, _)| *known == name);
        found.map(|(_, part)| part.on_host()).transpose()
    }

    /// `values` has the layout of the part, if the optimizer has it.
    pub fn set_part(&mut self, name: &str, values: Values<'_>) -> Result<()> {
        let at = self.state().iter().position(|(known, _)| *known == name);
        at.map_or(Ok(()), |at| self.state_mut().swap_remove(at).set(values))
    }

    /// The same parts in the same order.
    pub fn state_mut(&mut self) -> Vec<PartMut<'_, M::Array>> {
        match self {
            Self::Host(slot) => slot.state_mut().into_iter().map(PartMut::Host).collect(),
            Self::Device(slot) => slot.state_mut(),
        }
    }
}

/// The packed gradient.
impl<M: Model> Tensor for Slot<M> {
    fn memory(&mut self) -> Result<Memory<'_>> {
        match self {
            Self::Host(slot) => Ok(slot.packed()),
            Self::Device(slot) => slot.traveller().memory(),
        }
    }
}
