//! How a caller learns that its operation has ended: the engine finishes a `Completion` through a
//! `Completer`.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use super::callbacks::Callback;
use super::sync::AtomicBool;
use crate::compute::kernels::Weighting;
use crate::error::Result;

/// The result of one operation, once it has one. From then on the engine touches neither the
/// operation's tensor nor this value.
#[derive(Default)]
pub(crate) struct Completion {
    result: OnceLock<Result<Weighting>>,
    /// Set after `result`. It is sequentially consistent, so that either the driver sees a parked
    /// caller or that caller sees this flag.
    done: AtomicBool,
}

impl Completion {
    pub fn result(&self) -> Option<&Result<Weighting>> {
        if self.done.load(SeqCst) { self.result.get() } else { None }
    }

    /// Sets the result, unless there is one already.
    pub fn finish(&self, result: Result<Weighting>) {
        let _ = self.result.set(result);
        self.done.store(true, SeqCst);
    }
}

/// Owns the completion and the tensor of an asynchronous call, whose handle may be dropped or
/// forgotten.
pub(crate) trait CompletionOwner: Send + Sync {
    fn completion(&self) -> &Completion;

    /// Gives up the engine's reference, once the completion is done. It runs none of the program's
    /// code, and adds to `callbacks` what would.
    fn release(self: Arc<Self>, callbacks: &mut Vec<Callback>);
}

/// The engine's handle on a completion.
pub(crate) enum Completer {
    /// The completion lies on the stack of a blocked caller, which costs no allocation.
    Lent(LentCompletion),
    /// The completion belongs to an asynchronous call, which the engine keeps alive.
    Kept(Arc<dyn CompletionOwner>),
}

/// A pointer to a blocked caller's completion, or to none.
pub(crate) struct LentCompletion(Option<NonNull<Completion>>);

// SAFETY: it stands for a `&Completion`, and completions are `Sync`.
unsafe impl Send for LentCompletion {}

impl Completer {
    /// The completer of an operation that no one will wait for. An `Option` would make every
    /// submission larger.
    pub const NOBODY: Self = Self::Lent(LentCompletion(None));

    /// # Safety
    /// The completion must stay where it is until it is done, or until the completer is dropped.
    pub unsafe fn lend(completion: &Completion) -> Self {
        Self::Lent(LentCompletion(Some(completion.into())))
    }

    /// The address of the completion, which identifies it.
    pub fn address(&self) -> usize {
        match self {
            Self::Lent(LentCompletion(completion)) => {
                completion.map_or(0, |lent| lent.addr().get())
            }
            Self::Kept(owner) => std::ptr::from_ref(owner.completion()).addr(),
        }
    }

    pub fn finish(self, result: Result<Weighting>, callbacks: &mut Vec<Callback>) {
        match self {
            // SAFETY: the promise made to `lend`. The completion may be gone as soon as it is done,
            // so this does not go through `Completion::finish`, which would hold a reference beyond
            // that.
            Self::Lent(LentCompletion(Some(completion))) => unsafe {
                let _ = (*completion.as_ptr()).result.set(result);
                (*completion.as_ptr()).done.store(true, SeqCst);
            },
            Self::Lent(LentCompletion(None)) => {}
            Self::Kept(owner) => {
                owner.completion().finish(result);
                owner.release(callbacks);
            }
        }
    }
}
