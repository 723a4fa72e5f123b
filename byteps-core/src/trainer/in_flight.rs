//! The part of a slot that travels. An exchange that outlasts a call must own it.

use std::ops::{Deref, DerefMut};

use crate::{Outcome, Pending, Reduction, Result, Runtime, Tensor};

/// A tensor that is at home, away in an exchange, or lost with one that failed. Only one at home
/// may be dereferenced.
pub(super) struct Traveller<B> {
    home: Option<B>,
    away: Option<Pending<B>>,
}

impl<B: Tensor + Send + 'static> Traveller<B> {
    pub fn new(tensor: B) -> Self {
        Self { home: Some(tensor), away: None }
    }

    pub fn send(&mut self, bps: &Runtime, name: &str, how: Reduction) -> Result<()> {
        let tensor = self.home.take().expect("the traveller is at home");
        self.away = Some(bps.push_pull_async(name, tensor, how)?);
        Ok(())
    }

    /// Waits until it is back. `None` if it was not away.
    pub fn collect(&mut self) -> Result<Option<Outcome>> {
        let Some(away) = self.away.take() else { return Ok(None) };
        let (tensor, outcome) = away.wait()?;
        self.home = Some(tensor);
        Ok(Some(outcome))
    }
}

impl<B> Deref for Traveller<B> {
    type Target = B;

    fn deref(&self) -> &B {
        self.home.as_ref().expect("the traveller is at home")
    }
}

impl<B> DerefMut for Traveller<B> {
    fn deref_mut(&mut self) -> &mut B {
        self.home.as_mut().expect("the traveller is at home")
    }
}
