//! Operations that go on in the background.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use super::op::Outcome;
use crate::engine::{Callback, Completion, CompletionOwner, NameEntry, Progress};
use crate::error::{Error, Result};
use crate::lock;

/// An operation under way, which owns its tensor. Call [`wait`](Self::wait), or `.await` it on any
/// executor. Dropping it does not cancel the operation, since other ranks count on it.
///
/// A thread of byteps wakes the task that awaits it, and drops the tensor of one that was dropped. A
/// waker or a `Drop` may call byteps, but the rank makes no progress in the background until it returns.
#[must_use = "the result, and any error, comes from `wait` or `.await`"]
pub struct Pending<B> {
    pub(super) progress: Option<Arc<Progress>>,
    pub(super) name_entry: Arc<NameEntry>,
    pub(super) home: Arc<CallState<B>>,
    /// `CallState::leave`, whose bounds `Pending` does not have.
    pub(super) leave: fn(&Arc<CallState<B>>, &NameEntry),
    /// `CallState::return_tensor`, for the same reason.
    pub(super) return_tensor: fn(&CallState<B>, Error) -> Error,
}

/// Where an asynchronous call's tensor stays in place, since its elements may lie in the value.
pub(super) struct CallState<B> {
    pub completion: Completion,
    /// Not to be looked into between submission and the end of the operation.
    pub tensor: Mutex<Option<B>>,
    waker: Mutex<Option<Waker>>,
}

impl<B: Send + 'static> CallState<B> {
    /// An empty one: the one that this name's last call left, if it can be had.
    pub fn find(name_entry: &NameEntry) -> Arc<Self> {
        let empty =
            Self { completion: Completion::default(), tensor: None.into(), waker: None.into() };
        let spare = lock(&name_entry.spare_call_state).take();
        if let Some(mut home) = spare.and_then(|spare| spare.downcast().ok())
            && let Some(unused) = Arc::get_mut(&mut home)
        {
            *unused = empty;
            return home;
        }
        Arc::new(empty)
    }

    /// Moves the tensor into `error`. The operation must have ended, or never have been submitted.
    pub fn return_tensor(&self, error: Error) -> Error {
        match lock(&self.tensor).take() {
            Some(tensor) => error.returning(tensor),
            None => error,
        }
    }

    pub fn leave(home: &Arc<Self>, name_entry: &NameEntry) {
        *lock(&name_entry.spare_call_state) = Some(home.clone());
    }
}

impl<B: Send + 'static> CompletionOwner for CallState<B> {
    fn completion(&self) -> &Completion {
        &self.completion
    }

    fn release(self: Arc<Self>, callbacks: &mut Vec<Callback>) {
        callbacks.extend(lock(&self.waker).take().map(Callback::Wake));
        if let Some(abandoned) = Arc::into_inner(self) {
            callbacks.push(Callback::Drop(Box::new(abandoned)));
        }
    }
}

impl<B> Pending<B> {
    /// Whether `wait` would return at once.
    pub fn is_done(&self) -> bool {
        self.home.completion.result().is_some()
    }

    /// Blocks until the operation ends, and returns its tensor.
    ///
    /// # Errors
    /// Fails if the job has ended first. [`Error::take_tensor`] then gives the tensor back.
    pub fn wait(self) -> Result<(B, Outcome)> {
        self.finish()
    }

    /// A [`wait`](Self::wait) that several threads may share, and that leaves the tensor where it is.
    #[doc(hidden)]
    pub fn join(&self) -> Result<Outcome> {
        wait(self.progress.as_ref(), &self.home.completion)
    }

    fn finish(&self) -> Result<(B, Outcome)> {
        let outcome = match self.join() {
            Ok(outcome) => outcome,
            Err(error) if self.is_done() => return Err((self.return_tensor)(&self.home, error)),
            // This thread may not wait, so the engine still has the tensor.
            Err(error) => return Err(error),
        };
        let tensor = lock(&self.home.tensor).take();
        let tensor =
            tensor.ok_or_else(|| Error::input("this operation has already been awaited"))?;
        (self.leave)(&self.home, &self.name_entry);
        Ok((tensor, outcome))
    }
}

/// Without a seat, the ticket is already done.
pub(crate) fn wait(progress: Option<&Arc<Progress>>, completion: &Completion) -> Result<Outcome> {
    match progress {
        Some(progress) => progress.wait(completion),
        None => completion.result().cloned().unwrap_or_else(|| Err(Error::shut_down())),
    }
    .map(Outcome)
}

impl<B> Future for Pending<B> {
    type Output = Result<(B, Outcome)>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.is_done() {
            // The engine takes this lock too, so the old waker is dropped after it is released.
            let waker = context.waker().clone();
            let _replaced = lock(&self.home.waker).replace(waker);
        }
        // The end may have come just before the waker was there.
        if self.is_done() { Poll::Ready(self.finish()) } else { Poll::Pending }
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
