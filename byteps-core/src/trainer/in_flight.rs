//! A buffer that a background all-reduce can take over, since an all-reduce that outlasts a call
//! must own its tensor.

use std::ops::{Deref, DerefMut};

use crate::{Outcome, Pending, Reduction, Result, Runtime, Tensor};

/// A tensor that is idle, in flight in an all-reduce, or lost because its all-reduce failed. Only
/// an idle tensor may be dereferenced.
pub(super) struct InFlightBuffer<B> {
    idle: Option<B>,
    in_flight: Option<Pending<B>>,
}

impl<B: Tensor + Send + 'static> InFlightBuffer<B> {
    pub fn new(tensor: B) -> Self {
        Self { idle: Some(tensor), in_flight: None }
    }

    pub fn send(&mut self, bps: &Runtime, name: &str, reduction: Reduction) -> Result<()> {
        let tensor = self.idle.take().expect("the buffer is not in flight");
        self.in_flight = Some(bps.push_pull_async(name, tensor, reduction)?);
        Ok(())
    }

    /// Waits for the all-reduce that `send` started, and takes the tensor back. Returns `None` if
    /// no all-reduce was in flight.
    pub fn collect(&mut self) -> Result<Option<Outcome>> {
        let Some(in_flight) = self.in_flight.take() else { return Ok(None) };
        let (tensor, outcome) = in_flight.wait()?;
        self.idle = Some(tensor);
        Ok(Some(outcome))
    }
}

impl<B> Deref for InFlightBuffer<B> {
    type Target = B;

    fn deref(&self) -> &B {
        self.idle.as_ref().expect("the buffer is not in flight")
    }
}

impl<B> DerefMut for InFlightBuffer<B> {
    fn deref_mut(&mut self) -> &mut B {
        self.idle.as_mut().expect("the buffer is not in flight")
    }
}
