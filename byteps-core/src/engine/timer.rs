//! The engine's time, and a one-shot timer that wakes it like any other descriptor. In tests, the
//! simulator can take over both.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

#[cfg(test)]
use crate::simulator::clock;

/// For whatever decides by the time. What only measures reads the system's clock.
pub(super) fn now() -> Instant {
    #[cfg(test)]
    if let Some(simulated) = clock::now() {
        return simulated;
    }
    Instant::now()
}

pub(super) struct Timer {
    descriptor: OwnedFd,
    is_set: bool,
}

impl Timer {
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let descriptor = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        Ok(Self { descriptor, is_set: false })
    }

    /// Does nothing if it is already set. `delay` is under a second.
    pub fn set(&mut self, delay: Duration) {
        if !std::mem::replace(&mut self.is_set, true) {
            #[cfg(test)]
            if clock::now().is_some() {
                return clock::set_alarm(&self.descriptor, delay);
            }
            let after = |nanos: u32| Timespec { tv_sec: 0, tv_nsec: nanos.into() };
            let once = Itimerspec { it_interval: after(0), it_value: after(delay.subsec_nanos()) };
            // It fails only on a bad descriptor or time, and these are neither.
            let _ =
                rustix::time::timerfd_settime(&self.descriptor, TimerfdTimerFlags::empty(), &once);
        }
    }

    pub fn handle_event(&mut self) {
        self.is_set = false;
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
