//! Where the end of an operation is announced.

use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use super::callbacks::Callback;
use crate::compute::kernels::Weighting;
use crate::error::Result;

/// Once it is done, nothing touches the operation's buffer, or the ticket, any more.
#[derive(Default)]
pub(crate) struct Completion {
    result: OnceLock<Result<Weighting>>,
    /// Follows `result`, in an order that the seat's count of waiters can rely on.
    done: AtomicBool,
}

impl Completion {
    pub fn result(&self) -> Option<&Result<Weighting>> {
        self.done.load(SeqCst).then(|| self.result.get())?
    }

    /// Only the first result counts.
    pub fn finish(&self, result: Result<Weighting>) {
        let _ = self.result.set(result);
        self.done.store(true, SeqCst);
    }
}

/// Owns the ticket and the tensor of an asynchronous call, whose handle may be dropped or forgotten.
pub(crate) trait CompletionOwner: Send + Sync {
    fn completion(&self) -> &Completion;

    /// Gives up the engine's reference, once the ticket is done. It runs none of the program's code,
    /// and adds to `callbacks` what would.
    fn release(self: Arc<Self>, callbacks: &mut Vec<Callback>);
}

/// The engine's end of a ticket.
pub(crate) enum Completer {
    /// The ticket lies with a caller that blocks, which costs no allocation.
    Lent(Lent),
    Kept(Arc<dyn CompletionOwner>),
}

pub(crate) struct Lent(Option<NonNull<Completion>>);

// SAFETY: it stands for a `&Completion`, and tickets are `Sync`.
unsafe impl Send for Lent {}

impl Completer {
    /// For an operation whose end no one will ask about. An `Option` would make every submission larger.
    pub const NOBODY: Self = Self::Lent(Lent(None));

    /// # Safety
    /// The ticket must stay where it is until it is done, or the stub is dropped.
    pub unsafe fn lend(completion: &Completion) -> Self {
        Self::Lent(Lent(Some(completion.into())))
    }

    /// Where its ticket lies, which tells it from all others.
    pub fn address(&self) -> usize {
        match self {
            Self::Lent(Lent(completion)) => completion.map_or(0, |lent| lent.addr().get()),
            Self::Kept(keeper) => std::ptr::from_ref(keeper.completion()).addr(),
        }
    }

    pub fn finish(self, result: Result<Weighting>, callbacks: &mut Vec<Callback>) {
        match self {
            // SAFETY: the promise made to `lend`. The ticket may be gone as soon as it is done, so
            // this does not go through `Completion::finish`, which would hold a reference beyond that.
            Self::Lent(Lent(Some(completion))) => unsafe {
                let _ = (*completion.as_ptr()).result.set(result);
                (*completion.as_ptr()).done.store(true, SeqCst);
            },
            Self::Lent(Lent(None)) => {}
            Self::Kept(keeper) => {
                keeper.completion().finish(result);
                keeper.release(callbacks);
            }
        }
    }
}
