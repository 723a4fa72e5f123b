//! The descriptors that wake the progress thread, or a caller that sleeps while it runs the engine.
//!
//! There are two epolls. The engine's holds its sockets, timers and eventfds, and a caller that
//! runs the engine sleeps on it. The progress thread sleeps on a second epoll, which watches the
//! engine's. So one call turns the progress thread's interest in all of the engine's descriptors on
//! or off.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

pub(super) use mio::Poll;
use mio::Registry;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::tokens::{DOORBELL, watch};
use crate::shm::segment::Doorbell;

pub(super) struct Wakeups {
    doorbell: Doorbell,
    engine_epoll: Registry,
    progress_epoll: OwnedFd,
}

impl Wakeups {
    /// Creates the descriptors, and also returns the epoll to build the engine on. That epoll's
    /// events do not wake the progress thread until `set_armed(true)`.
    pub fn new() -> io::Result<(Self, Poll)> {
        let poll = Poll::new()?;
        let doorbell = Doorbell::new()?;
        let engine_epoll = poll.registry().try_clone()?;
        watch(&engine_epoll, &doorbell, DOORBELL)?;
        let progress_epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&progress_epoll, &engine_epoll, EventData::new_u64(0), EventFlags::ONESHOT)?;
        epoll::add(&progress_epoll, &doorbell, EventData::new_u64(0), EventFlags::ONESHOT)?;
        Ok((Self { doorbell, engine_epoll, progress_epoll }, poll))
    }

    /// Puts an event in the engine's epoll. That wakes a caller that sleeps on it, or the progress
    /// thread after `set_armed(true)`.
    pub fn ring_doorbell(&self) {
        self.doorbell.ring();
    }

    /// Sets whether an event in the engine's epoll wakes the progress thread. The first such
    /// wake-up turns the setting off again.
    pub fn set_armed(&self, armed: bool) {
        self.report_once(
            &self.engine_epoll,
            if armed { EventFlags::IN } else { EventFlags::empty() },
        );
    }

    /// Wakes the progress thread, even after `set_armed(false)`. It does not wake a caller that
    /// sleeps on the engine's epoll.
    pub fn wake_progress_thread(&self) {
        // Ask the progress thread's epoll to report when the eventfd is writable. It always is, so
        // the thread wakes at once.
        self.report_once(&self.doorbell, EventFlags::OUT);
    }

    fn report_once(&self, source: impl AsFd, events: EventFlags) {
        let flags = events | EventFlags::ONESHOT;
        // The call fails only on a descriptor that is not in the epoll, and `new` added both.
        let _ = epoll::modify(&self.progress_epoll, source, EventData::new_u64(0), flags);
    }

    /// Blocks the progress thread until it is woken, for at most `timeout`. A signal may end the
    /// sleep early.
    pub fn sleep(&self, timeout: Duration) {
        let mut event = libc::epoll_event { events: 0, u64: 0 };
        let milliseconds = timeout.as_millis() as i32;
        // This calls libc because Valgrind objects to rustix's version.
        // SAFETY: the descriptor is open, and there is room for one event.
        unsafe { libc::epoll_wait(self.progress_epoll.as_raw_fd(), &mut event, 1, milliseconds) };
    }
}
