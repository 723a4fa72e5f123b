//! Callbacks: the program's own code that runs when an asynchronous operation ends.
//!
//! Such code may make a blocking call or drop the last `Runtime`, and both need the engine. So the
//! engine only collects the callbacks, and the progress thread runs them while it does not hold the
//! engine.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;

use crossbeam_queue::SegQueue;

pub(crate) enum Callback {
    /// Wakes an async task that awaits the operation.
    Wake(Waker),
    /// Drops the tensor of an operation whose `Pending` handle the program has dropped.
    Drop(Box<dyn Send>),
}

thread_local!(static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is a progress thread that is running a callback.
pub(crate) fn is_in_callback() -> bool {
    IS_IN_CALLBACK.get()
}

/// The callbacks that wait for the progress thread.
#[derive(Default)]
pub(super) struct CallbackQueue(SegQueue<Callback>);

impl CallbackQueue {
    /// Moves all of `callbacks` into the queue.
    pub fn append(&self, callbacks: &mut Vec<Callback>) {
        callbacks.drain(..).for_each(|callback| self.0.push(callback));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Runs callbacks until none is left. The caller must not hold the engine.
    pub fn run_all(&self) {
        while let Some(callback) = self.0.pop() {
            IS_IN_CALLBACK.set(true);
            // Ignore a callback's panic: the panic hook has reported it, and the other callbacks
            // must still run.
            let _ = catch_unwind(AssertUnwindSafe(|| match callback {
                Callback::Wake(waker) => waker.wake(),
                Callback::Drop(tensor) => drop(tensor),
            }));
            IS_IN_CALLBACK.set(false);
        }
    }
}
