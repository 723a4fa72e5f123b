//! A request on a stored tensor that is under way, and its answer.

use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use super::request::RequestBuffers;
use crate::engine::{Callback, Completion, CompletionOwner, Progress, Submission};
use crate::error::{ErrorKind, Result};
use crate::lock;
use crate::runtime::handle::Runtime;
use crate::runtime::op::Outcome;
use crate::runtime::pending::wait;
use crate::tensor::memory::{Memory, Tensor};
use crate::tensor::values::OwnedValues;

/// A request that runs in the background. Any number of callers may wait for it.
pub(crate) struct PendingRequest {
    progress: Option<Arc<Progress>>,
    state: Arc<RequestState>,
    /// What ends the request in place of the engine, if its tensor survives losses.
    resumption: Option<Box<dyn Resumption>>,
}

/// Carries a request through changes of the view, and puts its answer into its `RequestState`.
pub(super) trait Resumption: Send + Sync {
    /// Whether `finish` would wait for no other rank's program.
    fn is_done(&self, state: &RequestState) -> bool;

    fn poll(&self, state: &RequestState, context: &Context<'_>) -> Poll<()>;

    /// Blocks until the request has ended, or the job has.
    fn finish(&self, state: &RequestState) -> Result<()>;
}

/// What the engine and a [`PendingRequest`] share.
#[derive(Default)]
pub(super) struct RequestState {
    completion: Completion,
    /// The request's data and the space for its answer. The engine reads and writes them until
    /// `completion` has a result.
    pub buffers: Mutex<RequestBuffers>,
    wakers: Mutex<Vec<Waker>>,
}

impl RequestState {
    pub fn new(buffers: RequestBuffers) -> Arc<Self> {
        Arc::new(Self { buffers: buffers.into(), ..Self::default() })
    }

    pub fn has_ended(&self) -> bool {
        self.completion.result().is_some()
    }

    /// Ends a request that the engine does not have, with this `answer`.
    pub fn end(&self, outcome: Outcome, answer: RequestBuffers) {
        *lock(&self.buffers) = answer;
        self.completion.finish(Ok(outcome));
    }
}

impl CompletionOwner for RequestState {
    fn address(&self) -> usize {
        std::ptr::from_ref(&self.completion).addr()
    }

    fn finish(self: Arc<Self>, result: Result<Outcome>, callbacks: &mut Vec<Callback>) {
        self.completion.finish(result);
        callbacks.extend(lock(&self.wakers).drain(..).map(Callback::Wake));
        // Freeing device memory may wait for the device, which the engine must not do.
        if let Some(abandoned) = Arc::into_inner(self)
            && matches!(*lock(&abandoned.buffers), RequestBuffers::WholeOnDevice(_))
        {
            callbacks.push(Callback::Drop(Box::new(abandoned)));
        }
    }
}

impl PendingRequest {
    /// Gives the engine a `submission` that reports to `state`. If the view has ended, the request fails,
    /// and not this call.
    pub(super) fn submit(
        bps: &Runtime,
        submission: Submission,
        state: Arc<RequestState>,
    ) -> Result<Self> {
        let progress = match bps.submit([submission], false) {
            Err(cause) if cause.kind() == ErrorKind::ViewChanged => {
                state.completion.finish(Err(cause));
                None
            }
            progress => progress?.cloned(),
        };
        Ok(Self { progress, state, resumption: None })
    }

    /// A request that has ended with this `answer`.
    pub(super) fn ended(answer: RequestBuffers) -> Self {
        let state = Arc::<RequestState>::default();
        state.end(Outcome::default(), answer);
        Self { progress: None, state, resumption: None }
    }

    pub(super) fn resumable(state: Arc<RequestState>, resumption: Box<dyn Resumption>) -> Self {
        Self { progress: None, state, resumption: Some(resumption) }
    }

    /// The request's `Resumption`, if that has yet to end it.
    fn resumption(&self) -> Option<&dyn Resumption> {
        self.resumption.as_deref().filter(|_| !self.state.has_ended())
    }

    pub fn is_done(&self) -> bool {
        self.resumption().map_or_else(|| self.state.has_ended(), |one| one.is_done(&self.state))
    }

    /// Whether it is time to call `wait`: the request is done, or only `wait` can take in the joiners that it
    /// needs.
    pub fn is_ready(&self) -> bool {
        match self.resumption() {
            Some(one) => one.poll(&self.state, &Context::from_waker(Waker::noop())).is_ready(),
            None => self.state.has_ended(),
        }
    }

    pub fn poll(&self, context: &Context<'_>) -> Poll<()> {
        if let Some(resumption) = self.resumption() {
            return resumption.poll(&self.state, context);
        }
        let mut wakers = lock(&self.state.wakers);
        if self.is_done() {
            return Poll::Ready(());
        }
        if !wakers.iter().any(|waker| waker.will_wake(context.waker())) {
            wakers.push(context.waker().clone());
        }
        Poll::Pending
    }

    pub fn wait(&self) -> Result<Outcome> {
        if let Some(resumption) = self.resumption() {
            resumption.finish(&self.state)?;
        }
        wait(self.progress.as_ref(), &self.state.completion)
    }

    /// Waits for the request to end, and locks its buffers, which then hold the owners' answer.
    pub(super) fn buffers(&self) -> Result<MutexGuard<'_, RequestBuffers>> {
        self.wait()?;
        Ok(lock(&self.state.buffers))
    }

    /// Waits for the request to end, and calls `read` with the tensor that has come back. For a
    /// sparse-row request, that tensor is empty.
    pub fn with_value<R>(&self, read: impl FnOnce(Memory<'_>) -> R) -> Result<R> {
        Ok(match &mut *self.buffers()? {
            RequestBuffers::Whole(values) => read(values.memory()?),
            // SAFETY: only this request may use the buffer. Its operation has ended, and the lock on
            // its buffers is held.
            RequestBuffers::WholeOnDevice(values) => read(unsafe { values.lend() }),
            RequestBuffers::Packets(..) => read(Memory::host::<u8>(&mut [])),
        })
    }

    /// Waits for the request to end, and returns the tensor that has come back. A sparse-row
    /// request gives an empty tensor. So does a request on a device, which lets go of its buffer.
    pub fn into_values(self) -> Result<OwnedValues> {
        Ok(match std::mem::replace(&mut *self.buffers()?, RequestBuffers::NONE) {
            RequestBuffers::Whole(values) => values,
            RequestBuffers::WholeOnDevice(_) | RequestBuffers::Packets(..) => OwnedValues::EMPTY,
        })
    }
}
