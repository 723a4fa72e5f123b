//! The process's own runtime.

use std::sync::{Mutex, Once, PoisonError};

use byteps_core::internal::WeakRuntime;
use byteps_core::{Config, Result, Runtime};

/// The runtime that [`init`] returned last.
static CURRENT: Mutex<Option<WeakRuntime>> = Mutex::new(None);
/// The runtimes that were given to [`end_at_exit`].
static OTHERS: Mutex<Vec<Runtime>> = Mutex::new(Vec::new());

/// Joins the job that the `BYTEPS_*` environment variables or the launcher's describe; with none set,
/// a job of one.
///
/// While that runtime is running, another call returns a handle to it. It shuts down when its last
/// handle is dropped, or else when the process exits. A shutdown waits for the other ranks, so a
/// rank that fails should call [`Runtime::abort`]; a panic or an exit with a status other than 0
/// also ends the job at once.
///
/// # Errors
/// Fails if an environment variable is not valid, if the system refuses a socket, a mapping or a
/// thread, or if the job does not form within the start-up limit.
pub fn init() -> Result<Runtime> {
    let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(runtime) = current.as_ref().and_then(WeakRuntime::running) {
        return Ok(runtime);
    }
    let runtime = Runtime::start(Config::from_env()?)?;
    *current = Some(runtime.downgrade());
    arrange_exit();
    Ok(runtime)
}

/// Makes the process's exit end `runtime`, as it ends the runtime of [`init`].
#[doc(hidden)]
pub fn end_at_exit(runtime: Runtime) {
    OTHERS.lock().unwrap_or_else(PoisonError::into_inner).push(runtime);
    arrange_exit();
}

fn arrange_exit() {
    static AT_EXIT: Once = Once::new();
    AT_EXIT.call_once(call_at_exit);
    #[cfg(feature = "cuda")]
    byteps_cuda::keep_exit_handler_first(call_at_exit);
}

/// Registers the exit handler, with glibc's `on_exit`, which passes it the exit status.
#[cfg(target_env = "gnu")]
fn call_at_exit() {
    use std::ffi::{c_int, c_void};
    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn exiting(status: c_int, _: *mut c_void) {
        at_exit(status);
    }
    // SAFETY: that is glibc's signature, and `exiting` lives as long as the program.
    unsafe { on_exit(exiting, std::ptr::null_mut()) };
}

/// Registers the exit handler. Other C libraries do not pass it the exit status.
#[cfg(not(target_env = "gnu"))]
fn call_at_exit() {
    extern "C" fn exiting() {
        at_exit(0);
    }
    // SAFETY: `exiting` lives as long as the program.
    unsafe { libc::atexit(exiting) };
}

/// Ends the process's runtimes. Without this, `process::exit` or a handle in a static would look
/// like a death to other ranks.
fn at_exit(status: i32) {
    // Another thread may be inside `init`, waiting for the job to form.
    let current = CURRENT.try_lock().ok().and_then(|mut current| current.take());
    let failure = (status != 0).then(|| format!("exited with status {status}"));
    let others = OTHERS.try_lock().map(|mut all| std::mem::take(&mut *all)).unwrap_or_default();
    // The runtimes end concurrently, since other ranks may end theirs in another order.
    let end = || {
        let start = |other: Runtime| {
            let failure = failure.clone();
            std::thread::spawn(move || other.downgrade().end(failure))
        };
        let threads = Vec::from_iter(others.into_iter().map(start));
        if let Some(runtime) = current {
            runtime.end(failure);
        }
        for thread in threads {
            let _ = thread.join();
        }
    };
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(end));
}
