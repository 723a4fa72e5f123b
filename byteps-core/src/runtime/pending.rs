//! Operations that go on in the background.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use super::op::Outcome;
use crate::engine::{Callback, Keeper, Label, Seat, Ticket};
use crate::error::{Error, Result};
use crate::lock;

/// An operation under way, which owns its tensor. Call [`wait`](Self::wait), or `.await` it on any
/// executor. Dropping it does not cancel the operation, since other ranks count on it.
///
/// A thread of byteps wakes the task that awaits it, and drops the tensor of one that was dropped. A
/// waker or a `Drop` may call byteps, but the rank makes no progress in the background until it returns.
#[must_use = "the result, and any error, comes from `wait` or `.await`"]
pub struct Pending<B> {
    pub(super) seat: Option<Arc<Seat>>,
    pub(super) label: Arc<Label>,
    pub(super) home: Arc<Home<B>>,
    /// `Home::leave`, whose bounds `Pending` does not have.
    pub(super) leave: fn(&Arc<Home<B>>, &Label),
}

/// Where an asynchronous call's tensor stays in place, since its elements may lie in the value.
pub(super) struct Home<B> {
    pub ticket: Ticket,
    /// Not to be looked into between submission and the end of the operation.
    pub tensor: Mutex<Option<B>>,
    waker: Mutex<Option<Waker>>,
}

impl<B: Send + 'static> Home<B> {
    /// An empty one: the one that this name's last call left, if it can be had.
    pub fn find(label: &Label) -> Arc<Self> {
        let empty = Self { ticket: Ticket::default(), tensor: None.into(), waker: None.into() };
        let spare = lock(&label.spare_home).take();
        if let Some(mut home) = spare.and_then(|spare| spare.downcast().ok())
            && let Some(unused) = Arc::get_mut(&mut home)
        {
            *unused = empty;
            return home;
        }
        Arc::new(empty)
    }

    pub fn leave(home: &Arc<Self>, label: &Label) {
        *lock(&label.spare_home) = Some(home.clone());
    }
}

impl<B: Send + 'static> Keeper for Home<B> {
    fn ticket(&self) -> &Ticket {
        &self.ticket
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
        self.home.ticket.result().is_some()
    }

    /// Blocks until the operation ends, and returns its tensor.
    pub fn wait(self) -> Result<(B, Outcome)> {
        self.finish()
    }

    /// A [`wait`](Self::wait) that several threads may share, and that leaves the tensor where it is.
    #[doc(hidden)]
    pub fn join(&self) -> Result<Outcome> {
        wait(self.seat.as_ref(), &self.home.ticket)
    }

    fn finish(&self) -> Result<(B, Outcome)> {
        let outcome = wait(self.seat.as_ref(), &self.home.ticket)?;
        let tensor = lock(&self.home.tensor).take();
        let tensor =
            tensor.ok_or_else(|| Error::input("this operation has already been awaited"))?;
        (self.leave)(&self.home, &self.label);
        Ok((tensor, outcome))
    }
}

/// Without a seat, the ticket is already done.
pub(crate) fn wait(seat: Option<&Arc<Seat>>, ticket: &Ticket) -> Result<Outcome> {
    match seat {
        Some(seat) => seat.wait(ticket),
        None => ticket.result().cloned().unwrap_or_else(|| Err(Error::shut_down())),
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
