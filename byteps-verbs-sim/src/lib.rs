//! A simulation of libibverbs and its adapters, for tests only. It says nothing about speed.
//!
//! A test calls [`load`], or gives [`env()`] to its child processes. It then picks a behaviour by naming a device
//! in `BYTEPS_RDMA_DEVICE`:
//!
//! | Device | Behaviour |
//! |---|---|
//! | `sound` | Works. It is the default, since it is the only InfiniBand adapter that is up. |
//! | `roce` | Works, on Ethernet with a small MTU and only a link-local address. Its first connection times out once. |
//! | `flaky` | Fails each queue pair after a few hundred writes, before or after delivering the last. Its GID then moves. |
//! | `dying` | Does that once, and its port then stays down. |
//! | `down` | Has a port that is down. |
//! | `unplugged` | Has an active port, but its packets reach no one. |
//! | `tight` | Refuses to register more than 4 MiB at once. |
//!
//! The simulation takes the freedoms that an adapter has. It reads a write's memory only some time after the
//! write was posted. It reports a write as finished so late that the peer's answer often comes first. It raises
//! an event only for a completion that comes after the queue was armed.
//!
//! What an adapter would refuse, or punish only now and then, is a **violation**, and aborts the process:
//! - a key that is unknown or of another protection domain, a range outside its region, or a missing access right;
//! - memory that changes or is deregistered before its write is reported as finished;
//! - registering memory that a fork copies on write, or unmapping memory while it is registered;
//! - a write that finds the peer not ready, or without a receive request; a queue that overflows;
//! - a change of state that lacks an attribute; destroying an object that is in use, or has unacknowledged events.

#![allow(clippy::missing_safety_doc, reason = "each function has the contract of libibverbs's own")]

mod completions;
mod devices;
mod memory;
mod queue_pair;
#[allow(dead_code)]
#[path = "../../byteps-core/src/net/rdma/sys.rs"]
mod sys;
mod wire;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, process};

/// Set this variable to run the tests on the machine's real libibverbs and adapter instead.
const REAL_VARIABLE: &str = "TEST_REAL_RDMA";

/// Whether the tests use a real adapter, which has none of the simulated devices.
pub fn is_real() -> bool {
    env::var_os(REAL_VARIABLE).is_some()
}

/// The path of the simulation's shared library, which Cargo puts in the directory of the test programs.
fn library() -> PathBuf {
    let path = env::current_exe().unwrap().with_file_name("libbyteps_verbs_sim.so");
    assert!(path.exists(), "{} has not been built", path.display());
    path
}

/// Makes this process use the simulation.
pub fn load() {
    if !is_real() {
        // SAFETY: the library has no initialisers.
        std::mem::forget(unsafe { libloading::Library::new(library()) }.unwrap());
    }
}

/// The variables that make a job's process use RDMA, on the simulation.
pub fn env() -> [(&'static str, OsString); 2] {
    let choice =
        if is_real() { (REAL_VARIABLE, "1".into()) } else { ("LD_PRELOAD", library().into()) };
    [("BYTEPS_TRANSPORT", "rdma".into()), choice]
}

/// How often this process has registered memory with the simulation so far.
pub fn registrations() -> u64 {
    // SAFETY: the simulation is loaded already, and its function has this signature.
    unsafe {
        let library = libloading::Library::new(library()).unwrap();
        library.get::<extern "C" fn() -> u64>("simulated_registrations").unwrap()()
    }
}

#[track_caller]
fn require(condition: bool, rule: &str) {
    if !condition {
        violation(rule);
    }
}

fn violation(rule: &str) -> ! {
    eprintln!("a violation of the simulated libibverbs's rules: {rule}");
    process::abort()
}

/// Sets `errno`, and returns the null pointer with which a call reports that error.
fn refuse<T>(error: i32) -> *mut T {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = error };
    std::ptr::null_mut()
}

/// An object as the program sees it: the C struct, and after it the simulation's state.
#[repr(C)]
struct Handle<Public, State> {
    public: Public,
    state: Arc<State>,
}

/// The simulation's state behind a C struct.
trait Object: Sized {
    type Public;

    fn export(self: Arc<Self>, public: Self::Public) -> *mut Self::Public {
        Box::into_raw(Box::new(Handle { public, state: self })).cast()
    }

    /// # Safety
    /// `object` must come from `export`, and must not have been given to `take_back`.
    unsafe fn of(object: *mut Self::Public) -> Arc<Self> {
        // SAFETY: the caller's promise.
        unsafe { (*object.cast::<Handle<Self::Public, Self>>()).state.clone() }
    }

    /// Frees the C struct. No other object may still refer to it.
    ///
    /// # Safety
    /// As for `of`.
    unsafe fn take_back(object: *mut Self::Public) -> Self {
        // SAFETY: the caller's promise.
        let handle = unsafe { Box::from_raw(object.cast::<Handle<Self::Public, Self>>()) };
        Arc::into_inner(handle.state).unwrap_or_else(|| violation("an object in use is destroyed"))
    }
}
