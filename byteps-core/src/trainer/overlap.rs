//! The calls that overlap communication with computation: `push` sends a gradient during the
//! backward pass, and `wait` applies an update that `layer_by_layer` has deferred to the next
//! forward pass. Neither changes any arithmetic.

use super::model_tensor::{IncomingGradient, ModelTensor};
use super::trained_tensor::{PRIORITY_FIRST, TrainedTensor};
use super::{DistributedTrainer, Model, Replica};
use crate::log::Text;
use crate::tensor::values::{Layout, Values};
use crate::{Error, Result};

/// A record of the user's calls of `begin_backward`, `wait` and `push` for the present batch.
#[derive(Default)]
pub(super) struct BatchCalls {
    /// The batch's number of samples, as given to `begin_backward`.
    samples: Option<usize>,
    /// For how many different trained parameters the forward pass has called `wait`.
    waits: usize,
    pushes: usize,
}

/// The priority of a gradient that should be sent after `ahead` more urgent gradients.
fn priority_behind(ahead: usize) -> i32 {
    PRIORITY_FIRST - i32::try_from(ahead).unwrap_or(i32::MAX)
}

impl<M: Model> DistributedTrainer<M> {
    /// Announces the backward pass of a batch of `samples`, whose gradients may then be
    /// [pushed](Self::push). [`step`](Self::step) ends the batch, with the same `samples`.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if gradients of the last batch have been pushed and it
    /// has had no step, or if the model has gained parameters.
    pub fn begin_backward(&mut self, samples: usize) -> Result<()> {
        self.replica.check_running()?;
        self.expect_no_pushes("begin_backward")?;
        self.replica.model.check_for_new_parameters()?;
        self.calls.samples = Some(samples);
        Ok(())
    }

    /// Takes a copy of one parameter's whole gradient for this batch, and starts its all-reduce
    /// while the backward pass goes on. Leave it out of what you then give to [`step`](Self::step).
    ///
    /// Ranks may push any of their gradients, in any order; the result has the same bits. The
    /// earlier the forward pass [waited](Self::wait) for a parameter, the higher its gradient's
    /// priority. Gradients of the other parameters come after those, and among them the one pushed
    /// last is the most urgent. A batch that only [accumulates](super::TrainerBuilder::accumulate)
    /// sends nothing, and the gradient of a frozen parameter or a buffer is ignored. A trainer that
    /// uses EASGD or Downpour, or whose store makes the updates, sends nothing before the step.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if [`begin_backward`](Self::begin_backward) has not been
    /// called, the name is unknown, or the gradient has the wrong type, length or device, has been
    /// pushed already or belongs to a parameter whose last update is still deferred. The batch is
    /// then as it was before the call.
    pub fn push(&mut self, name: &str, gradient: Values<'_>) -> Result<()> {
        self.push_incoming(name, gradient.layout(), IncomingGradient::Host(gradient))
    }

    /// [`push`](Self::push) for a parameter [on a device](super::Parameter::on_device).
    ///
    /// # Errors
    ///
    /// As for `push`.
    pub fn push_array(&mut self, name: &str, gradient: M::Array) -> Result<()> {
        self.push_incoming(name, Layout::of(&gradient), IncomingGradient::Device(gradient))
    }

    /// Call this before the forward pass reads a parameter. A trainer that goes
    /// [layer by layer](super::TrainerBuilder::layer_by_layer) then waits for that parameter's
    /// gradient from the last step, and updates the parameter. Any other trainer only notes the
    /// order of the calls, to set the gradients' priorities.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the model has no such parameter. A failure of the
    /// all-reduce or the update ends the job.
    pub fn wait(&mut self, name: &str) -> Result<()> {
        self.replica.check_running()?;
        let Some(at) = self.find_trained(name)? else { return Ok(()) };
        let trained = &mut self.replica.trained[at];
        if !std::mem::replace(&mut trained.is_awaited, true) {
            trained.priority = priority_behind(self.calls.waits);
            self.calls.waits += 1;
        }
        self.replica.apply_deferred(at).map_err(|cause| self.replica.end_job(cause))
    }

    /// Applies all updates that the last step left for the next forward pass. When going
    /// [layer by layer](super::TrainerBuilder::layer_by_layer), call it before you evaluate, save
    /// or change the model. One rank may call it alone. [`finish_epoch`](Self::finish_epoch)
    /// includes it.
    ///
    /// # Errors
    ///
    /// A failure of an all-reduce or of an update ends the job.
    pub fn wait_all(&mut self) -> Result<()> {
        self.replica.check_running()?;
        self.replica.or_end_job(Replica::apply_all_deferred)
    }

    /// Whether the model has a parameter of this name that is neither frozen nor a buffer.
    pub fn trains(&self, name: &str) -> bool {
        self.replica.trained_index(name).is_some()
    }

    /// The index of the trained tensor with this name, or `None` if the tensor is frozen or a
    /// buffer. Fails if the model has no such tensor.
    fn find_trained(&self, name: &str) -> Result<Option<usize>> {
        let found = self.replica.trained_index(name);
        let by_name = |tensor: &ModelTensor| tensor.parameter.name().cmp(name);
        if found.is_some() || self.replica.tensors.binary_search_by(by_name).is_ok() {
            return Ok(found);
        }
        Err(Error::input(format_args!(
            "{} has no parameter '{}'; names look like '{}'",
            self.replica.label,
            Text(name),
            self.replica.tensors[0].name()
        )))
    }

    fn push_incoming(
        &mut self,
        name: &str,
        layout: Layout,
        gradient: IncomingGradient<'_, M::Array>,
    ) -> Result<()> {
        self.replica.check_running()?;
        let Some(samples) = self.calls.samples else {
            return Err(Error::input(
                "a gradient is weighted by its batch's samples, so call begin_backward before push",
            ));
        };
        let Some(at) = self.find_trained(name)? else { return Ok(()) };
        let tensor = &self.replica.trained[at].tensor;
        if tensor.is_on_device() != matches!(gradient, IncomingGradient::Device(_)) {
            let call = if tensor.is_on_device() { "push_array" } else { "push" };
            return Err(Error::input(format_args!(
                "the gradient of '{}' needs {call}",
                Text(name)
            )));
        }
        tensor.check("the gradient of", layout)?;
        self.replica.trained[at].expect_gradient(samples)?;

        let count = self.replica.trained.len();
        let trained = &mut self.replica.trained[at];
        if !trained.is_awaited {
            trained.priority = priority_behind(2 * count - self.calls.pushes);
        }
        trained.is_pushed = true;
        self.calls.pushes += 1;
        if samples == 0 {
            return Ok(());
        }
        self.take_pushed(at, samples as f64, gradient).map_err(|cause| self.replica.end_job(cause))
    }

    /// Accumulates a gradient that the user gave to `push`. If this batch is the last of its step,
    /// the `Strategy` may send the gradient at once.
    fn take_pushed(
        &mut self,
        at: usize,
        samples: f64,
        gradient: IncomingGradient<'_, M::Array>,
    ) -> Result<()> {
        let trained = &mut self.replica.trained[at];
        let total = self.replica.accumulated.samples + samples;
        trained.slot.blend(gradient, trained.samples / total, samples / total)?;
        trained.samples = total;
        if self.replica.accumulated.batches + 1 < self.batches_per_step {
            return Ok(());
        }
        self.strategy.send_early(&mut self.replica, at, total)
    }

    fn expect_no_pushes(&self, call: &str) -> Result<()> {
        if self.calls.pushes == 0 {
            return Ok(());
        }
        Err(Error::input(format_args!(
            "gradients of a batch have been pushed to {}; end it with a step before {call}",
            self.replica.label
        )))
    }

    /// Refuses a step whose `samples` are not those that `begin_backward` announced.
    pub(super) fn expect_samples(&self, samples: usize) -> Result<()> {
        match self.calls.samples {
            Some(begun) if begun != samples => Err(Error::input(format_args!(
                "the step has {samples} sample(s), but begin_backward announced {begun}"
            ))),
            _ => Ok(()),
        }
    }

    /// Fails, naming the user's `call`, if gradients have been given to `push` and their `step` has
    /// not followed, or if the job has ended. Otherwise it forgets the batch's `begin_backward` and
    /// `wait` calls.
    pub(super) fn expect_between_batches(&mut self, call: &str) -> Result<()> {
        self.replica.check_running()?;
        self.expect_no_pushes(call)?;
        self.reset_calls();
        Ok(())
    }

    /// Forgets the present batch's calls of `begin_backward`, `wait` and `push`, so that the next
    /// batch can begin.
    pub(super) fn reset_calls(&mut self) {
        self.calls = BatchCalls::default();
        for trained in &mut self.replica.trained {
            trained.is_awaited = false;
            trained.is_pushed = false;
        }
    }
}

impl<M: Model> TrainedTensor<M> {
    /// Fails if this tensor cannot take a gradient from a batch of `samples`: its gradient has been
    /// given to `push` already, or the batch has samples and the tensor still lacks its last
    /// update.
    pub(super) fn expect_gradient(&self, samples: usize) -> Result<()> {
        let problem = if self.is_pushed {
            "has already been pushed for this batch; give its whole gradient once"
        } else if self.deferred_rate.is_some() && samples > 0 {
            "has a gradient, but still lacks its last update; call wait before the forward pass \
             reads it"
        } else {
            return Ok(());
        };
        Err(Error::input(format_args!("parameter '{}' {problem}", self.tensor.name())))
    }
}
