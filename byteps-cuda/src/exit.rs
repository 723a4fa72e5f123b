//! Keeps the runtime's shutdown at exit ahead of CUDA's own.
//!
//! Exit handlers run in reverse order of registration, and the driver and NCCL register theirs when
//! they start, which is after `byteps::init`. So byteps's handler is registered again after each
//! has started.

use std::sync::{Once, OnceLock};

static REGISTER: OnceLock<fn()> = OnceLock::new();

/// Sets the function that registers byteps's exit handler, for `byteps::init`. The handler may then
/// run more than once.
#[doc(hidden)]
pub fn keep_exit_handler_first(register: fn()) {
    let _ = REGISTER.set(register);
}

pub(crate) fn after_driver_starts() {
    static ONCE: Once = Once::new();
    if let Some(register) = REGISTER.get() {
        ONCE.call_once(register);
    }
}

pub(crate) fn after_nccl_starts() {
    static ONCE: Once = Once::new();
    if let Some(register) = REGISTER.get() {
        ONCE.call_once(register);
    }
}
