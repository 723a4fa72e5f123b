//! Gradients that leave during the backward pass, and updates that wait for the next forward pass.
//!
//! Neither changes any arithmetic. An update is made when the user asks for it, never when its
//! gradient happens to arrive, so nothing that a program can see depends on timing.

use super::exchange::{PRIORITY_FIRST, Trained};
use super::replica::Entry;
use super::slot::Incoming;
use super::{DistributedTrainer, Mode, Model, Step};
use crate::compute::optim::Rates;
use crate::log::{Text, warning};
use crate::tensor::values::{Layout, Values};
use crate::{Error, Result};

/// How far the present batch has come.
#[derive(Default)]
pub(super) struct Pass {
    /// From `begin_backward`.
    samples: Option<usize>,
    waits: usize,
    pushes: usize,
}

/// The number of updates that the last step left for later.
#[derive(Default)]
pub(super) struct Due(usize);

impl Due {
    pub fn any(&self) -> bool {
        self.0 > 0
    }
}

impl Drop for Due {
    fn drop(&mut self) {
        if self.0 > 0 && !std::thread::panicking() {
            warning!(
                "a trainer was dropped while {} parameter(s) lacked their last update; call \
                 wait_all or finish_epoch first",
                self.0
            );
        }
    }
}

/// The priority of a gradient that `ahead` others should overtake.
fn priority_behind(ahead: usize) -> i32 {
    PRIORITY_FIRST - i32::try_from(ahead).unwrap_or(i32::MAX)
}

impl<M: Model> DistributedTrainer<M> {
    /// Announces the backward pass of a batch of `samples`, whose gradients may then be
    /// [pushed](Self::push). [`step`](Self::step) ends the batch, with the same `samples`.
    pub fn begin_backward(&mut self, samples: usize) -> Result<()> {
        self.check_running()?;
        self.expect_no_pushes("begin_backward")?;
        self.model.check_for_new_parameters()?;
        self.pass.samples = Some(samples);
        Ok(())
    }

    /// Takes a copy of one parameter's whole gradient for this batch, and starts its exchange while
    /// the backward pass goes on. Leave it out of what you then give to [`step`](Self::step).
    ///
    /// Ranks may push any of their gradients, in any order; the result has the same bits. Those that
    /// the forward pass [waited](Self::wait) for first overtake the rest, and otherwise those that
    /// are pushed last. A batch that only [accumulates](super::TrainerBuilder::accumulate) sends
    /// nothing, and the gradient of a frozen parameter or a buffer is ignored. A trainer that is
    /// elastic, or updates on a store, sends nothing before the step.
    ///
    /// After an [`Input`](crate::ErrorKind::Input) error the batch is as it was before the call.
    pub fn push(&mut self, name: &str, gradient: Values<'_>) -> Result<()> {
        self.push_incoming(name, gradient.layout(), Incoming::Host(gradient.as_bytes()))
    }

    /// [`push`](Self::push) for a parameter [on a device](super::Parameter::on_device).
    pub fn push_array(&mut self, name: &str, gradient: M::Array) -> Result<()> {
        self.push_incoming(name, Layout::of(&gradient), Incoming::Device(gradient))
    }

    /// Call this before the forward pass reads a parameter. A trainer that goes
    /// [layer by layer](super::TrainerBuilder::layer_by_layer) then waits for that parameter's
    /// gradient from the last step, and updates it. Any other only notes the order of the calls.
    pub fn wait(&mut self, name: &str) -> Result<()> {
        self.check_running()?;
        let Some(at) = self.find_trained(name)? else { return Ok(()) };
        let trained = &mut self.trained[at];
        if !std::mem::replace(&mut trained.is_awaited, true) {
            trained.priority = priority_behind(self.pass.waits);
            self.pass.waits += 1;
        }
        self.update_if_due(at).map_err(|cause| self.end_job(cause))
    }

    /// Makes all updates that are still due. When going
    /// [layer by layer](super::TrainerBuilder::layer_by_layer), call it before you evaluate, save or
    /// change the model. One rank may call it alone. [`finish_epoch`](Self::finish_epoch) includes it.
    pub fn wait_all(&mut self) -> Result<()> {
        self.check_running()?;
        self.update_all_due().map_err(|cause| self.end_job(cause))
    }

    /// Whether the model has a parameter of this name that is neither frozen nor a buffer.
    pub fn trains(&self, name: &str) -> bool {
        self.position(name).is_some()
    }

    pub(super) fn position(&self, name: &str) -> Option<usize> {
        self.trained.binary_search_by(|trained| trained.entry.parameter.name().cmp(name)).ok()
    }

    /// `None` for a tensor of the model that is not trained.
    fn find_trained(&self, name: &str) -> Result<Option<usize>> {
        let (found, by_name) = (self.position(name), |e: &Entry| e.parameter.name().cmp(name));
        if found.is_some() || self.entries.binary_search_by(by_name).is_ok() {
            return Ok(found);
        }
        Err(Error::input(format_args!(
            "{} has no parameter '{}'; names look like '{}'",
            self.label,
            Text(name),
            self.entries[0].name()
        )))
    }

    fn push_incoming(
        &mut self,
        name: &str,
        layout: Layout,
        gradient: Incoming<'_, M::Array>,
    ) -> Result<()> {
        self.check_running()?;
        let Some(samples) = self.pass.samples else {
            return Err(Error::input(
                "a gradient is weighted by its batch's samples, so call begin_backward before push",
            ));
        };
        let Some(at) = self.find_trained(name)? else { return Ok(()) };
        let entry = &self.trained[at].entry;
        if entry.is_on_device() != matches!(gradient, Incoming::Device(_)) {
            let call = if entry.is_on_device() { "push_array" } else { "push" };
            return Err(Error::input(format_args!(
                "the gradient of '{}' needs {call}",
                Text(name)
            )));
        }
        entry.check("the gradient of", layout)?;
        self.trained[at].expect_gradient(samples)?;

        let count = self.trained.len();
        let trained = &mut self.trained[at];
        if !trained.is_awaited {
            trained.priority = priority_behind(2 * count - self.pass.pushes);
        }
        trained.is_pushed = true;
        self.pass.pushes += 1;
        if samples == 0 {
            return Ok(());
        }
        self.take_pushed(at, samples as f64, gradient).map_err(|cause| self.end_job(cause))
    }

    fn take_pushed(
        &mut self,
        at: usize,
        samples: f64,
        gradient: Incoming<'_, M::Array>,
    ) -> Result<()> {
        let (trained, total) = (&mut self.trained[at], self.pending.samples + samples);
        trained.slot.blend_in(gradient, [trained.samples / total, samples / total])?;
        trained.samples = total;
        let goes_now = matches!(self.mode, Mode::Replicated);
        if !goes_now || self.pending.batches + 1 < self.accumulation {
            return Ok(());
        }
        self.note_step_size(at);
        self.trained[at].send(&self.bps, total, self.outlook.as_mut())
    }

    pub(super) fn expect_no_pushes(&self, call: &str) -> Result<()> {
        if self.pass.pushes == 0 {
            return Ok(());
        }
        Err(Error::input(format_args!(
            "gradients of a batch have been pushed to {}; end it with a step before {call}",
            self.label
        )))
    }

    pub(super) fn expect_samples(&self, samples: usize) -> Result<()> {
        match self.pass.samples {
            Some(begun) if begun != samples => Err(Error::input(format_args!(
                "the step has {samples} sample(s), but begin_backward announced {begun}"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn expect_none_due(&self, call: &str) -> Result<()> {
        if self.due.0 == 0 {
            return Ok(());
        }
        Err(Error::input(format_args!(
            "{} has yet to update {} parameter(s); call wait_all before {call}",
            self.label, self.due.0
        )))
    }

    pub(super) fn end_pass(&mut self) {
        self.pass = Pass::default();
        for trained in &mut self.trained {
            (trained.is_awaited, trained.is_pushed) = (false, false);
        }
    }

    /// Counts a step whose gradients are still under way, and leaves its updates to `wait`.
    pub(super) fn defer(&mut self, samples: f64) -> Result<Step> {
        self.buffers.adopt(&mut self.model)?;
        for trained in &mut self.trained {
            trained.due = Some(self.groups[trained.group].rate);
        }
        self.due.0 = self.trained.len();
        self.steps += 1;
        self.note_applied_step();
        Ok(Step::Started { samples: samples as usize })
    }

    pub(super) fn update_all_due(&mut self) -> Result<()> {
        (0..self.trained.len()).try_for_each(|at| self.update_if_due(at))
    }

    fn update_if_due(&mut self, at: usize) -> Result<()> {
        let trained = &mut self.trained[at];
        let Some(learning_rate) = trained.due.take() else { return Ok(()) };
        self.due.0 -= 1;
        if trained.collect()?.is_none_or(|outcome| outcome.contributors() == 0) {
            return Ok(());
        }
        trained.has_had_gradient = true;
        let optimizer = self.groups[trained.group].optimizer.as_ref();
        let optimizer = optimizer.expect("an external trainer does not go layer by layer");
        let rates = Rates { learning_rate, gradient_scale: 1.0 };
        trained.slot.unpack()?;
        trained.slot.update(&trained.entry, &mut self.model, optimizer, rates)
    }

    /// After a failure they can no longer be made, and must not keep the user from saving.
    pub(super) fn give_up_due(&mut self) {
        self.trained.iter_mut().for_each(|trained| trained.due = None);
        self.due.0 = 0;
    }
}

impl<M: Model> Trained<M> {
    /// Refuses a gradient, from a batch of `samples`, that would make the result wrong.
    pub(super) fn expect_gradient(&self, samples: usize) -> Result<()> {
        let problem = if self.is_pushed {
            "has already been pushed for this batch; give its whole gradient once"
        } else if self.due.is_some() && samples > 0 {
            "has a gradient, but still lacks its last update; call wait before the forward pass \
             reads it"
        } else {
            return Ok(());
        };
        Err(Error::input(format_args!("parameter '{}' {problem}", self.entry.name())))
    }
}
