//! Where the end of an operation is announced.

use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use super::callbacks::Callback;
use crate::compute::kernels::Share;
use crate::error::Result;

/// Once it is done, nothing touches the operation's buffer, or the ticket, any more.
#[derive(Default)]
pub(crate) struct Ticket {
    result: OnceLock<Result<Share>>,
    /// Follows `result`, in an order that the seat's count of waiters can rely on.
    done: AtomicBool,
}

impl Ticket {
    pub fn result(&self) -> Option<&Result<Share>> {
        self.done.load(SeqCst).then(|| self.result.get())?
    }

    /// Only the first result counts.
    pub fn finish(&self, result: Result<Share>) {
        let _ = self.result.set(result);
        self.done.store(true, SeqCst);
    }
}

/// Owns the ticket and the tensor of an asynchronous call, whose handle may be dropped or forgotten.
pub(crate) trait Keeper: Send + Sync {
    fn ticket(&self) -> &Ticket;

    /// Gives up the engine's reference, once the ticket is done. It runs none of the program's code,
    /// and adds to `callbacks` what would.
    fn release(self: Arc<Self>, callbacks: &mut Vec<Callback>);
}

/// The engine's end of a ticket.
pub(crate) enum Stub {
    /// The ticket lies with a caller that blocks, which costs no allocation.
    Lent(Lent),
    Kept(Arc<dyn Keeper>),
}

pub(crate) struct Lent(NonNull<Ticket>);

// SAFETY: it stands for a `&Ticket`, and tickets are `Sync`.
unsafe impl Send for Lent {}

impl Stub {
    /// # Safety
    /// The ticket must stay where it is until it is done, or the stub is dropped.
    pub unsafe fn lend(ticket: &Ticket) -> Self {
        Self::Lent(Lent(ticket.into()))
    }

    /// Where its ticket lies, which tells it from all others.
    pub fn address(&self) -> usize {
        match self {
            Self::Lent(Lent(ticket)) => ticket.addr().get(),
            Self::Kept(keeper) => std::ptr::from_ref(keeper.ticket()).addr(),
        }
    }

    pub fn finish(self, result: Result<Share>, callbacks: &mut Vec<Callback>) {
        match self {
            // SAFETY: the promise made to `lend`. The ticket may be gone as soon as it is done, so
            // this does not go through `Ticket::finish`, which would hold a reference beyond that.
            Self::Lent(Lent(ticket)) => unsafe {
                let _ = (*ticket.as_ptr()).result.set(result);
                (*ticket.as_ptr()).done.store(true, SeqCst);
            },
            Self::Kept(keeper) => {
                keeper.ticket().finish(result);
                keeper.release(callbacks);
            }
        }
    }
}
