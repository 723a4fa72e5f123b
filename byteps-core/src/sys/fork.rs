//! Keeps a forked child, such as a data loader, from holding the job's sockets or using the
//! runtime.
//!
//! Other processes learn of a rank's death from the closing of its sockets, and a child's copies
//! would keep those sockets open. So in the child they are replaced by an unconnected socket. The
//! state is global, since a fork's handler takes no argument.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::error::{Error, Result};
use crate::reentry;

/// A bitmap of the descriptors that a forked child must not keep. It covers the descriptors up to
/// Linux's usual limit. A socket with a higher number stays open in the child, and then only
/// missing heartbeats reveal the parent's death.
static CLOSE_ON_FORK: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// One more than the highest index in the bitmap `CLOSE_ON_FORK` that has ever had a bit set. A
/// forked child scans only that far.
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);
/// How many forks lie between this process and the first of its ancestors that used byteps.
static FORKS: AtomicU64 = AtomicU64::new(0);
static CHILDREN: AtomicU64 = AtomicU64::new(0);

/// Returns a count that rises whenever this process forks.
pub(crate) fn children_forked() -> u64 {
    CHILDREN.load(SeqCst)
}

extern "C" fn before_fork() {
    CHILDREN.fetch_add(1, SeqCst);
}

/// Replaces the descriptors in `CLOSE_ON_FORK` with an unconnected socket, in a new child. It
/// neither allocates nor locks, since the child of a process with threads may do neither.
extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    // SAFETY: `dup3` must replace only descriptors whose owners allow that. `CloseOnFork` keeps a
    // descriptor's bit set only while it owns that open socket, and the socket is only ever read,
    // written or closed, which stays sound after the replacement. `dead_end` is opened and closed
    // only here.
    unsafe {
        let dead_end = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        for (at, word) in CLOSE_ON_FORK.iter().enumerate().take(WORDS_USED.load(Relaxed)) {
            let bits = word.swap(0, Relaxed);
            for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
                libc::dup3(dead_end, 64 * at as i32 + bit, libc::O_CLOEXEC);
            }
        }
        libc::close(dead_end);
    }
}

/// Remembers the process in which it was made, so that a forked child can be detected without a
/// system call.
#[derive(Clone, Copy)]
pub(crate) struct ForkGuard(u64);

impl ForkGuard {
    /// Makes a `ForkGuard` that remembers this process. The first call installs the
    /// `pthread_atfork` handlers.
    pub fn here() -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: `pthread_atfork` needs handlers that may run during a fork, and these use only
        // atomics and system calls. The C library unregisters them if this library is unloaded.
        HANDLER.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), None, Some(in_child));
        });
        Self(FORKS.load(Relaxed))
    }

    /// Whether this process is a forked child of the one that made the guard.
    #[inline]
    pub fn is_elsewhere(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }

    /// Fails if a byteps call from here could deadlock. That is so in a forked child, which has
    /// none of the threads that may have held byteps's locks. It is also so in user code that
    /// byteps is itself calling, such as a `tracing` subscriber.
    #[inline]
    pub fn check_caller(self) -> Result<()> {
        if self.is_elsewhere() {
            return Err(Error::input(
                "this process was forked from a rank, and only the rank itself can use its byteps runtime",
            ));
        }
        reentry::check()
    }
}

/// A socket that forked children do not keep open.
pub(crate) struct CloseOnFork<T> {
    /// Marks the descriptor as one that a forked child must not keep. The mark must be dropped
    /// before `socket`, since another file may get the descriptor's number once the socket is
    /// closed.
    flag: DescriptorFlag,
    socket: T,
}

/// Marks a descriptor as one that a forked child must not keep. Its bit in `CLOSE_ON_FORK` stays
/// set until this value is dropped.
struct DescriptorFlag {
    descriptor: usize,
    fork_guard: ForkGuard,
}

impl DescriptorFlag {
    /// Returns the descriptor's word index and bit mask in the bitmap `CLOSE_ON_FORK`. Returns
    /// `None` if the descriptor is too high for the bitmap, or was marked by the process that
    /// forked this one.
    fn position(&self) -> Option<(usize, u64)> {
        let is_tracked =
            self.descriptor / 64 < CLOSE_ON_FORK.len() && !self.fork_guard.is_elsewhere();
        is_tracked.then(|| (self.descriptor / 64, 1 << (self.descriptor % 64)))
    }
}

impl Drop for DescriptorFlag {
    fn drop(&mut self) {
        if let Some((word, bit)) = self.position() {
            CLOSE_ON_FORK[word].fetch_and(!bit, Relaxed);
        }
    }
}

impl<T: AsRawFd> CloseOnFork<T> {
    pub fn new(socket: T) -> Self {
        let flag = DescriptorFlag {
            descriptor: socket.as_raw_fd() as usize,
            fork_guard: ForkGuard::here(),
        };
        if let Some((word, bit)) = flag.position() {
            WORDS_USED.fetch_max(word + 1, Relaxed);
            CLOSE_ON_FORK[word].fetch_or(bit, Relaxed);
        }
        Self { flag, socket }
    }

    /// Converts the socket to another type. `convert` must keep the descriptor.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> CloseOnFork<U> {
        CloseOnFork { flag: self.flag, socket: convert(self.socket) }
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<T> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.socket
    }
}

impl<T> DerefMut for CloseOnFork<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.socket
    }
}
