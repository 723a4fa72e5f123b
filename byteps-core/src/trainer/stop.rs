//! How one rank's wish to stop reaches the others.
//!
//! Ranks that wait for each other send the wish in the `ControlTensor`, so all learn of it at the
//! same step. Asynchronous ranks exchange no such tensor while they train. So one that wants to stop
//! adds 1 to a number that the owners store, and all of them keep reading that number in the background.

use super::minibatch::{BatchPlace, DataPlace, DataPlan};
use super::{Model, Replica};
use crate::runtime::{SigtermWatch, StopRequest};
use crate::store_client::{Aggregation, PendingRequest, StoredTensor};
use crate::tensor::values::{OwnedValues, Values};
use crate::{ErrorKind, OnLoss, Op, Reduction, Result, Runtime};

/// Whether this rank wants the training loop to stop.
pub(super) struct StopWish {
    request: StopRequest,
    sigterm: Option<SigtermWatch>,
    /// Whether SIGTERM makes this rank leave a job that goes on, and is no wish that all stop.
    leaves_alone: bool,
    /// The stored count of the ranks that want to stop, while asynchronous ranks are in the loop.
    count: Option<StoredTensor>,
    /// The read of `count` that an earlier batch started.
    pull: Option<PendingRequest>,
    /// How many loops have ended. Each has a `count` of its own.
    loops: usize,
}

impl StopWish {
    pub fn new(bps: &Runtime) -> Self {
        let leaves_alone = bps.on_loss() != OnLoss::Stop;
        Self {
            request: bps.attachment(),
            sigterm: None,
            leaves_alone,
            count: None,
            pull: None,
            loops: 0,
        }
    }

    /// Makes SIGTERM count as a wish to stop, in place of ending the process.
    pub fn watch_sigterm(&mut self) {
        self.sigterm.get_or_insert_with(SigtermWatch::new);
    }

    /// Whether this rank wants to stop. A signal becomes a request, which the rank's other trainers
    /// see too.
    pub fn is_set(&self) -> bool {
        if self.has_signal() && !self.leaves_alone {
            self.request.set();
        }
        self.request.is_set()
    }

    pub fn has_signal(&self) -> bool {
        self.sigterm.as_ref().is_some_and(SigtermWatch::has_come)
    }

    /// Returns a function that says whether this rank has had a signal or a request to stop.
    pub fn checker(&self) -> impl Fn() -> bool + use<> {
        let (request, has_signal) =
            (self.request.clone(), self.sigterm.as_ref().map(SigtermWatch::checker));
        move || request.is_set() || has_signal.as_ref().is_some_and(|has_signal| has_signal())
    }

    /// On an asynchronous rank, tells the others if this rank wants to stop, and returns whether any
    /// rank is known to.
    fn share(&mut self) -> Result<bool> {
        let Some(count) = &self.count else { return Ok(false) };
        if self.is_set() {
            count.push(number(1.0)?, Reduction::from(Op::Sum).into())?.wait()?;
        } else if self.pull.as_ref().is_none_or(PendingRequest::is_done)
            && let Some(last_pull) = self.pull.replace(count.pull()?)
            && last_pull.into_values()?.as_values() != Values::new(&[0.0_f32])
        {
            self.request.set();
        }
        Ok(self.request.is_set())
    }
}

fn number(value: f32) -> Result<OwnedValues> {
    OwnedValues::new(Values::new(&[value]))
}

impl<M: Model> Replica<M> {
    /// At the first batch of an asynchronous rank's loop, compares the ranks' `plan`s and creates the
    /// stored count of those that want to stop. It then waits for all ranks, and otherwise does nothing.
    pub fn begin_asynchronous_loop(&mut self, plan: DataPlan) -> Result<()> {
        if !self.coupling.is_async() || self.stop.count.is_some() {
            return Ok(());
        }
        let own = BatchPlace {
            plan,
            start: DataPlace::default(),
            samples: 0,
            retaken: 0,
            ends_epoch: false,
        }
        .facts();
        let all = self.bps.all_gather::<i64>("sampler", bytemuck::cast_slice(&own))?;
        let mut facts = all.iter().zip(own.iter().zip(BatchPlace::FACT_NAMES).cycle());
        if let Some((_, (_, name))) = facts.find(|&(&theirs, (&ours, _))| theirs as u64 != ours) {
            let message = format!(
                "the ranks of {} differ in their {name}; give every rank the same Sampler",
                self.label
            );
            return Err(self.bps.fail(ErrorKind::Mismatch, &message));
        }
        let name = format!("stop.{}", self.stop.loops);
        let (count, load) = StoredTensor::create_accumulator(
            &self.bps,
            name,
            number(0.0)?,
            Aggregation::Asynchronous,
        )?;
        self.stop.count = Some(count);
        load.wait().map(drop)
    }

    /// Whether this rank must leave the loop now, because some rank wants to stop.
    pub fn must_stop(&mut self) -> Result<bool> {
        // This passes a signal on to the rank's other trainers, in case that only they step.
        self.stop.is_set();
        Ok(self.stop.share()? || self.control.has_stop())
    }

    /// Forgets any wish to stop once the loop has ended, and lets SIGTERM end the process again.
    pub fn forget_stop(&mut self) -> Result<()> {
        self.control.clear_stop();
        let stop = &mut self.stop;
        stop.request.clear();
        if let Some(watch) = stop.sigterm.take() {
            watch.end_and_pass_on();
        }
        stop.loops += 1;
        stop.count = None;
        stop.pull.take().map_or(Ok(()), |pull| pull.wait().map(drop))
    }
}
