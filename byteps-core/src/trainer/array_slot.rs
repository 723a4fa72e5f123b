//! The arithmetic on the gradient and the optimizer's state of one trained tensor on a device. The
//! gradient and the state stay on that device.

use super::slot_buffers::SlotBuffers;
use crate::compute::optim::{Optimizer, Rates};
use crate::tensor::array::{Arithmetic, Array, Elementwise};
use crate::{DType, Result};

/// The arithmetic for a trained tensor on a device. Arrays that are passed in must have that
/// tensor's dtype and length.
impl<A: Array> SlotBuffers<A> {
    /// Makes the gradient `keep * gradient + take * incoming`. With `keep` 0 the old gradient is
    /// not read.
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

    /// Converts the gradient to the dtype in which it is sent, which is the tensor's own.
    pub fn pack(&mut self) -> Result<()> {
        if let Some(narrow) = &mut self.narrow {
            **narrow = self.gradient.converted(narrow.dtype())?;
        }
        Ok(())
    }

    /// Converts a 16-bit gradient from the dtype in which it was sent back to f32. Returns the
    /// gradient, whatever its dtype.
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
        // A weight that differs from its rounded f32 master copy is an initial value, or was
        // changed by the user. The master copy takes that value.
        *master = master.compute(Elementwise::KeepWhereEqual {
            pair: [&master.converted(weights.dtype())?, weights],
            otherwise: &weights.converted(DType::F32)?,
        })?;
        *master = optimizer.update_array(master, &self.gradient, &mut self.state, rates)?;
        master.converted(weights.dtype())
    }
}
