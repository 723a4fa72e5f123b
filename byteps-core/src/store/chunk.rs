//! One chunk of a stored value, with what its optimizer remembers.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::{cast_slice, cast_slice_mut};

use super::update_config::Plane;
use crate::compute::optim::{Moments, Optimizer, Rates, Real};
use crate::error::{Error, Result};
use crate::tensor::DType;
use crate::tensor::values::{OwnedValues, Values, narrow};

pub(super) struct Chunk {
    value: OwnedValues,
    /// For 16 bits, the value with its low bits. Like the moments, it is made when first needed.
    master: Option<OwnedValues>,
    moments: Vec<OwnedValues>,
    pub updates: i64,
}

/// One update.
#[derive(Clone, Copy)]
pub(super) struct Descent<'a> {
    /// Without one, the gradient becomes the value.
    pub optimizer: Option<&'a Optimizer>,
    pub rates: Rates,
    /// What the whole value has had, beyond what its chunks count.
    pub updates: i64,
}

impl Chunk {
    pub fn new(value: Values<'_>, updates: i64) -> Result<Self> {
        let mut own = OwnedValues::zeros(value.layout())?;
        own.bytes_mut().copy_from_slice(value.as_bytes());
        Ok(Self { value: own, master: None, moments: Vec::new(), updates })
    }

    pub fn value(&self) -> Values<'_> {
        self.value.as_values()
    }

    pub fn clear_state(&mut self) {
        (self.moments, self.updates) = (Vec::new(), 0);
    }

    pub fn clear_value(&mut self) {
        self.value.bytes_mut().fill(0);
        self.master = None;
    }

    fn make_state(&mut self, moments: usize) -> Result<()> {
        let layout = self.value.layout();
        if layout.dtype.is_narrow() && self.master.is_none() {
            self.master = Some(self.value.copy()?.converted(DType::F32)?);
        }
        while self.moments.len() < moments {
            self.moments.push(OwnedValues::zeros(layout.widened())?);
        }
        Ok(())
    }

    /// Updates the elements `run`. `gradient` is as long, and in their type or, for 16 bits, in f32.
    pub fn update(&mut self, run: Range<usize>, gradient: &[u8], how: Descent<'_>) -> Result<()> {
        let dtype = self.value.layout().dtype;
        let bytes = run.start * dtype.size()..run.end * dtype.size();
        let Some(optimizer) = how.optimizer else {
            let value = &mut self.value.bytes_mut()[bytes];
            match dtype.is_narrow() {
                true => narrow(cast_slice(gradient), dtype, value),
                false => value.copy_from_slice(gradient),
            }
            self.master = None;
            return Ok(());
        };
        if let Some(objection) = optimizer.objection(dtype) {
            return Err(Error::input(objection));
        }
        self.make_state(optimizer.moments().len())?;
        let descend = if dtype == DType::F64 { Self::descend::<f64> } else { Self::descend::<f32> };
        catch_unwind(AssertUnwindSafe(|| descend(self, run.clone(), gradient, optimizer, how)))
            .map_err(|_| {
                Error::input(format_args!("the optimizer {:?} panicked", optimizer.family()))
            })?;
        if let Some(master) = &self.master {
            narrow(&cast_slice(master.bytes())[run], dtype, &mut self.value.bytes_mut()[bytes]);
        }
        Ok(())
    }

    fn descend<R: Real>(
        &mut self,
        run: Range<usize>,
        gradient: &[u8],
        optimizer: &Optimizer,
        how: Descent<'_>,
    ) {
        fn part<'a, R: Real>(all: &'a mut OwnedValues, run: &Range<usize>) -> &'a mut [R] {
            &mut cast_slice_mut(all.bytes_mut())[run.clone()]
        }
        let weights = part::<R>(self.master.as_mut().unwrap_or(&mut self.value), &run);
        let slices = self.moments.iter_mut().map(|moment| part(moment, &run));
        let moments = Moments::new(self.updates.saturating_add(how.updates), slices);
        optimizer.descend(weights, cast_slice(gradient), moments, how.rates);
    }

    /// Calls `visit` with stretches of the plane, and where each lies in a chunk of the value.
    pub fn visit(&mut self, plane: Plane, mut visit: impl FnMut(&mut [u8], usize)) -> Result<()> {
        let is_narrow = self.value.layout().dtype.is_narrow();
        let (all, half) = match plane {
            Plane::Master { half } if is_narrow => {
                self.make_state(0)?;
                (self.master.as_mut().unwrap_or(&mut self.value), Some(half))
            }
            Plane::Moment { index, half } => {
                self.make_state(usize::from(index) + 1)?;
                (&mut self.moments[usize::from(index)], is_narrow.then_some(half))
            }
            _ => (&mut self.value, None),
        };
        match half {
            None => visit(all.bytes_mut(), 0),
            Some(half) => {
                let halves = all.bytes_mut().chunks_mut(2).skip((half != 0).into()).step_by(2);
                halves.enumerate().for_each(|(at, half)| visit(half, 2 * at));
            }
        }
        Ok(())
    }
}
