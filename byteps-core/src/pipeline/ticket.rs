//! Where the end of an operation is announced.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock};
use std::task::Waker;

use crate::error::Result;
use crate::kernels::Share;
use crate::lock;

/// Once it is done, nothing touches the operation's buffer any more.
#[derive(Default)]
pub(crate) struct Ticket {
    result: OnceLock<Result<Share>>,
    /// Follows `result`, in an order that the seat's count of waiters can rely on.
    done: AtomicBool,
    waker: Mutex<Option<Waker>>,
}

impl Ticket {
    pub fn result(&self) -> Option<&Result<Share>> {
        self.done.load(SeqCst).then(|| self.result.get())?
    }

    /// Only the first result counts.
    pub fn finish(&self, result: Result<Share>) {
        let _ = self.result.set(result);
        self.done.store(true, SeqCst);
        let waker = lock(&self.waker).take();
        waker.into_iter().for_each(Waker::wake);
    }

    /// Look at `result` again afterwards: it may have come just before.
    pub fn wake_later(&self, waker: &Waker) {
        *lock(&self.waker) = Some(waker.clone());
    }
}
