//! The locks, atomics and clock that `progress.rs` and `completion.rs` are built on.
//!
//! `model_tests.rs` compiles those two files a second time, with a model checker's versions of
//! these items.

pub(super) use std::hint::spin_loop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
pub(super) use std::sync::atomic::{AtomicBool, AtomicUsize};
pub(super) use std::sync::{Condvar, Mutex, MutexGuard};
pub(super) use std::thread::{panicking, yield_now};
pub(super) use std::time::Instant;

pub(super) use crate::lock;

/// Returns a number that identifies the calling thread, counted from 1. It is cheaper than
/// `std::thread::current`.
#[inline]
pub(super) fn thread_number() -> u64 {
    static THREADS: AtomicU64 = AtomicU64::new(1);
    thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Relaxed));
    THREAD.with(|thread| *thread)
}
