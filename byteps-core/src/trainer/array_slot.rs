//! The numbers that the trainer keeps for one trained tensor on a device. They never leave it.

use super::in_flight::Traveller;
use super::state::{Part, PartMut};
use crate::compute::optim::{Optimizer, Rates, State};
use crate::tensor::array::{Arithmetic, Array, Elementwise};
use crate::tensor::values::{Values, ValuesMut};
use crate::{DType, Result};

/// What a [`HostSlot`](super::host_slot::HostSlot) is for slices. Arrays that are passed in have the
/// tensor's type and length.
pub(super) struct ArraySlot<A> {
    /// In the type of the arithmetic: f32 for a tensor of 16 bits, and otherwise the tensor's own.
    gradient: Traveller<A>,
    /// For a tensor of 16 bits, the gradient as it travels.
    narrow: Option<Traveller<A>>,
    /// For a tensor of 16 bits, the weights with the low bits that small updates would lose.
    master: Option<A>,
    state: State<A>,
}

impl<A: Array> ArraySlot<A> {
    /// With no optimizer the slot holds only the gradient.
    pub fn new(weights: &A, optimizer: Option<&Optimizer>) -> Result<Self> {
        let dtype = weights.dtype();
        let is_narrow = dtype.is_narrow();
        let zeros =
            || weights.compute(Elementwise::Zero(if is_narrow { DType::F32 } else { dtype }));
        let moments = optimizer.map_or(&[][..], Optimizer::moments);
        let moments = moments.iter().map(|&name| Ok((name, zeros()?))).collect::<Result<_>>()?;
        let narrow = is_narrow.then(|| weights.compute(Elementwise::Zero(dtype))).transpose()?;
        Ok(Self {
            gradient: Traveller::new(zeros()?),
            narrow: narrow.map(Traveller::new),
            master: (is_narrow && optimizer.is_some()).then(zeros).transpose()?,
            state: State { updates: 0, moments },
        })
    }

    /// Makes the gradient `keep * gradient + take * incoming`. With `keep` 0 it is not read.
    pub fn blend(&mut self, keep: f64, take: f64, mut incoming: A) -> Result<()> {
        if self.narrow.is_some() {
            incoming = incoming.converted(DType::F32)?;
        }
        *self.gradient = match keep {
            0.0 => incoming.times(take)?,
            _ => self.gradient.mix(keep, take, &incoming)?,
        };
        Ok(())
    }

    pub fn scale(&mut self, factor: f64) -> Result<()> {
        if factor != 1.0 {
            *self.gradient = self.gradient.times(factor)?;
        }
        Ok(())
    }

    /// Puts the gradient into the type that it travels in.
    pub fn pack(&mut self) -> Result<()> {
        if let Some(narrow) = &mut self.narrow {
            **narrow = self.gradient.converted(narrow.dtype())?;
        }
        Ok(())
    }

    /// What travels.
    pub fn traveller(&mut self) -> &mut Traveller<A> {
        self.narrow.as_mut().unwrap_or(&mut self.gradient)
    }

    /// Makes what is packed the gradient, and returns it.
    pub fn unpack(&mut self) -> Result<&A> {
        if let Some(narrow) = &self.narrow {
            *self.gradient = narrow.converted(DType::F32)?;
        }
        Ok(&self.gradient)
    }

    /// The gradient times `scale`, in the tensor's own type. It is a copy, which may be kept.
    pub fn export(&self, scale: f64) -> Result<A> {
        let scaled = self.gradient.times(scale)?;
        match &self.narrow {
            Some(narrow) => scaled.converted(narrow.dtype()),
            None => Ok(scaled),
        }
    }

    /// Returns the new weights.
    pub fn update(&mut self, weights: &A, optimizer: &Optimizer, rates: Rates) -> Result<A> {
        let Some(master) = &mut self.master else {
            return optimizer.update_array(weights, &self.gradient, &mut self.state, rates);
        };
        // The master follows any weight that was set from outside.
        *master = master.compute(Elementwise::KeepWhereEqual {
            pair: [&master.converted(weights.dtype())?, weights],
            otherwise: &weights.converted(DType::F32)?,
        })?;
        *master = optimizer.update_array(master, &self.gradient, &mut self.state, rates)?;
        master.converted(weights.dtype())
    }

    /// The parts of the optimizer's state, named and ordered as on the host.
    pub fn state(&self) -> Vec<(&'static str, Part<'_, A>)> {
        let moments = self.state.moments.iter().map(|(name, moment)| (*name, Part::Device(moment)));
        let updates = Part::Host(Values::new(std::slice::from_ref(&self.state.updates)));
        let master = self.master.iter().map(|master| ("master", Part::Device(master)));
        moments.chain([("updates", updates)]).chain(master).collect()
    }

    /// The same parts in the same order.
    pub fn state_mut(&mut self) -> Vec<PartMut<'_, A>> {
        let moments = self.state.moments.iter_mut().map(|(_, moment)| PartMut::Device(moment));
        let updates = PartMut::Host(ValuesMut::new(std::slice::from_mut(&mut self.state.updates)));
        moments.chain([updates]).chain(self.master.iter_mut().map(PartMut::Device)).collect()
    }
}
