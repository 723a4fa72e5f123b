//! What a forked child, such as a data loader, must not inherit.
//!
//! Others learn of a death from the closing of its sockets, and a child's copies would keep those
//! open. So in the child they are replaced by a socket that leads nowhere. This is the crate's only
//! global state, since a fork's handler takes no argument.

use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// A bit for each descriptor, up to Linux's usual limit. A death behind a higher one is left to the
/// heartbeats.
static PRIVATE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicU64 = AtomicU64::new(0);

/// Only makes system calls, since the child of a process with threads may do nothing else.
extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    // SAFETY: each bit is that of an open descriptor, whose owner only ever reads, writes or closes it.
    unsafe {
        let dead_end = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        for (at, word) in PRIVATE.iter().enumerate().take(WORDS_USED.load(Relaxed)) {
            let bits = word.swap(0, Relaxed);
            for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
                libc::dup3(dead_end, 64 * at as i32 + bit, libc::O_CLOEXEC);
            }
        }
        libc::close(dead_end);
    }
}

/// The process in which something was made. Asking costs no system call.
#[derive(Clone, Copy)]
pub(crate) struct Birthplace(u64);

impl Birthplace {
    pub fn here() -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler is fit for a child, and the C library forgets it if this code is unloaded.
        HANDLER.call_once(|| unsafe { _ = libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_elsewhere(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

/// A socket that forked children do not keep open.
pub(crate) struct Private<T: AsRawFd>(T, Birthplace);

impl<T: AsRawFd> Private<T> {
    pub fn new(socket: T) -> Self {
        let private = Self(socket, Birthplace::here());
        if let Some((at, bit)) = private.place() {
            WORDS_USED.fetch_max(at + 1, Relaxed);
            PRIVATE[at].fetch_or(bit, Relaxed);
        }
        private
    }

    fn place(&self) -> Option<(usize, u64)> {
        let number = self.0.as_raw_fd() as usize;
        (number / 64 < PRIVATE.len() && !self.1.is_elsewhere())
            .then(|| (number / 64, 1 << (number % 64)))
    }
}

impl<T: AsRawFd> Drop for Private<T> {
    fn drop(&mut self) {
        self.place().inspect(|&(at, bit)| _ = PRIVATE[at].fetch_and(!bit, Relaxed));
    }
}

impl<T: AsRawFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> DerefMut for Private<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
