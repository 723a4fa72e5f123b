//! The gradient and the optimizer's state of one trained tensor on a device. They stay on that
//! device.

use super::in_flight::InFlightBuffer;
use super::optimizer_state::{StatePart, StatePartMut};
use crate::compute::optim::{Optimizer, Rates, State};
use crate::tensor::array::{Arithmetic, Array, Elementwise};
use crate::tensor::values::{Values, ValuesMut};
use crate::{DType, Result};

/// A [`GradientSlot`](super::slot::GradientSlot) on a device. Arrays that are passed in must have
/// the tensor's type and length.
pub(super) struct ArraySlot<A> {
    /// The gradient in the type of the arithmetic: f32 for a tensor of 16 bits, and otherwise the
    /// tensor's own.
    gradient: InFlightBuffer<A>,
    /// For a tensor of 16 bits, the gradient as it travels.
    narrow: Option<InFlightBuffer<A>>,
    /// For a tensor of 16 bits, the weights with the low bits that small updates would lose.
    master: Option<A>,
    state: State<A>,
}

impl<A: Array> ArraySlot<A> {
    /// Makes a slot on the device of the `weights`. With no optimizer it holds only the gradient.
    pub fn new(weights: &A, optimizer: Option<&Optimizer>) -> Result<Self> {
        let dtype = weights.dtype();
        let is_narrow = dtype.is_narrow();
        let zeros =
            || weights.compute(Elementwise::Zero(if is_narrow { DType::F32 } else { dtype }));
        let moments = optimizer.map_or(&[][..], Optimizer::moments);
        let moments = moments.iter().map(|&name| Ok((name, zeros()?))).collect::<Result<_>>()?;
        let narrow = is_narrow.then(|| weights.compute(Elementwise::Zero(dtype))).transpose()?;
        Ok(Self {
            gradient: InFlightBuffer::new(zeros()?),
            narrow: narrow.map(InFlightBuffer::new),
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

    /// The buffer that is exchanged.
    pub fn packed(&mut self) -> &mut InFlightBuffer<A> {
        self.narrow.as_mut().unwrap_or(&mut self.gradient)
    }

    /// Converts the packed buffer back into the gradient, and returns that.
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

    /// Runs the optimizer, and returns the new weights.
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
    pub fn state(&self) -> Vec<(&'static str, StatePart<'_, A>)> {
        let moments =
            self.state.moments.iter().map(|(name, moment)| (*name, StatePart::Device(moment)));
        let updates = StatePart::Host(Values::new(std::slice::from_ref(&self.state.updates)));
        let master = self.master.iter().map(|master| ("master", StatePart::Device(master)));
        moments.chain([("updates", updates)]).chain(master).collect()
    }

    /// The parts of [`Self::state`], in the same order, to be overwritten.
    pub fn state_mut(&mut self) -> Vec<StatePartMut<'_, A>> {
        let moments = self.state.moments.iter_mut().map(|(_, moment)| StatePartMut::Device(moment));
        let updates =
            StatePartMut::Host(ValuesMut::new(std::slice::from_mut(&mut self.state.updates)));
        moments.chain([updates]).chain(self.master.iter_mut().map(StatePartMut::Device)).collect()
    }
}
