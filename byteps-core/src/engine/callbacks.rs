//! The program's own code that the end of an asynchronous operation sets off.
//!
//! Such code may make a blocking call or drop the last `Runtime`, and both need the engine. So the
//! engine only collects the callbacks, and the watcher thread runs them while it does not hold the engine.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use crate::lock;

pub(crate) enum Callback {
    /// Wakes a task that awaits the operation.
    Wake(Waker),
    /// Drops the tensor of an operation whose `Pending` was dropped.
    Drop(Box<dyn Send>),
}

thread_local!(static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is a watcher that is running a callback.
pub(crate) fn is_in_callback() -> bool {
    IS_IN_CALLBACK.get()
}

/// The callbacks that wait for the watcher thread.
#[derive(Default)]
pub(super) struct CallbackQueue {
    waiting: Mutex<Vec<Callback>>,
    has_any: AtomicBool,
}

impl CallbackQueue {
    /// Moves all of `callbacks` into the queue.
    pub fn append(&self, callbacks: &mut Vec<Callback>) {
        lock(&self.waiting).append(callbacks);
        self.has_any.store(true, SeqCst);
    }

    pub fn is_empty(&self) -> bool {
        !self.has_any.load(SeqCst)
    }

    /// Runs callbacks until none is left. The caller must not hold the engine.
    pub fn run_all(&self) {
        while self.has_any.swap(false, SeqCst) {
            let callbacks = std::mem::take(&mut *lock(&self.waiting));
            IS_IN_CALLBACK.set(true);
            for callback in callbacks {
                // The panic hook has reported a panic, and the other callbacks must still run.
                let _ = catch_unwind(AssertUnwindSafe(|| match callback {
                    Callback::Wake(waker) => waker.wake(),
                    Callback::Drop(tensor) => drop(tensor),
                }));
            }
            IS_IN_CALLBACK.set(false);
        }
    }
}
