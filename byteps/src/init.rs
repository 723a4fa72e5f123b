//! The process's own runtime.

use std::sync::{Mutex, Once, PoisonError};

use byteps_core::{Config, Result, Runtime, WeakRuntime};

static CURRENT: Mutex<Option<WeakRuntime>> = Mutex::new(None);

/// Joins the job that the `BYTEPS_*` environment variables describe; with none set, a job of one.
///
/// While that runtime is running, another call returns a handle to it. It shuts down when its last
/// handle is dropped, or else when the process exits.
pub fn init() -> Result<Runtime> {
    let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(runtime) = current.as_ref().and_then(WeakRuntime::running) {
        return Ok(runtime);
    }
    let runtime = Runtime::start(Config::from_env()?)?;
    *current = Some(runtime.downgrade());
    static AT_EXIT: Once = Once::new();
    // SAFETY: `at_exit` is a plain function that lives as long as the program and cannot unwind.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    Ok(runtime)
}

/// Without this, `process::exit` or a handle in a static would look like a death to other ranks.
extern "C" fn at_exit() {
    // Another thread may be inside `init`, waiting for the job to form.
    let current = CURRENT.try_lock().ok().and_then(|mut current| current.take());
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| current.map(|it| it.end())));
}
