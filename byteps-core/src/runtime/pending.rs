//! Operations that go on in the background.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use super::op::Outcome;
use crate::error::{Error, Result};
use crate::lock;
use crate::pipeline::{Seat, Ticket};

/// An operation under way, which owns its tensor. Call [`wait`](Self::wait), or `.await` it on any
/// executor. Dropping it does not cancel the operation, since other ranks count on it.
#[must_use = "the result, and any error, comes from `wait` or `.await`"]
pub struct Pending<B> {
    seat: Option<Arc<Seat>>,
    ticket: Arc<Ticket>,
    /// Not to be looked into before the ticket is done.
    home: Arc<Mutex<Option<B>>>,
}

impl<B> Pending<B> {
    pub(super) fn new(
        seat: Option<Arc<Seat>>,
        ticket: Arc<Ticket>,
        home: Arc<Mutex<Option<B>>>,
    ) -> Self {
        Self { seat, ticket, home }
    }

    /// Whether `wait` would return at once.
    pub fn is_done(&self) -> bool {
        self.ticket.result().is_some()
    }

    /// Blocks until the operation ends, and returns its tensor.
    pub fn wait(self) -> Result<(B, Outcome)> {
        self.finish()
    }

    fn finish(&self) -> Result<(B, Outcome)> {
        let outcome = wait(self.seat.as_ref(), &self.ticket)?;
        let tensor = lock(&self.home).take();
        Ok((
            tensor.ok_or_else(|| Error::input("this operation has already been awaited"))?,
            outcome,
        ))
    }
}

/// Without a seat, the ticket is already done.
pub(super) fn wait(seat: Option<&Arc<Seat>>, ticket: &Ticket) -> Result<Outcome> {
    match seat {
        Some(seat) => seat.wait(ticket),
        None => ticket.result().cloned().unwrap_or_else(|| Err(Error::shut_down())),
    }
    .map(Outcome)
}

impl<B> Future for Pending<B> {
    type Output = Result<(B, Outcome)>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.ticket.wake_later(context.waker());
        if self.is_done() { Poll::Ready(self.finish()) } else { Poll::Pending }
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
