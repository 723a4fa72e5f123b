//! Keeps a program's code from calling byteps while byteps is in the middle of calling that code.
//!
//! A `tracing` subscriber and a custom optimizer formula run on a thread that may hold the engine
//! or a lock. A byteps call from there would wait for that same thread, so it is refused instead.

use std::cell::Cell;

use crate::error::{Error, Result};

thread_local!(static IS_IN_USER_CODE: Cell<bool> = const { Cell::new(false) });

/// Runs `user_code`, and makes any call into byteps from that code fail: until it returns or
/// unwinds, [`check`] fails on this thread.
pub(crate) fn forbid<R>(user_code: impl FnOnce() -> R) -> R {
    struct RestoreFlag(bool);

    impl Drop for RestoreFlag {
        fn drop(&mut self) {
            IS_IN_USER_CODE.set(self.0);
        }
    }

    let _restore = RestoreFlag(IS_IN_USER_CODE.replace(true));
    user_code()
}

/// Fails if this thread is running user code that byteps has called through [`forbid`], since such
/// code must not call byteps.
#[inline]
pub(crate) fn check() -> Result<()> {
    if !IS_IN_USER_CODE.get() {
        return Ok(());
    }
    Err(Error::input(
        "byteps cannot be called from a tracing subscriber that is handling a line of byteps, or from \
         an optimizer's formula; make the call from another thread",
    ))
}
