//! The engine's clock, and a one-shot timer that wakes the engine like any other descriptor. In
//! tests, the simulator can take over both.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use mio::{Registry, Token};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::tokens::watch;
#[cfg(test)]
use crate::simulator::clock;

/// The current time, for code that makes decisions by it. The simulator may replace this clock.
/// Code that only measures durations uses `Instant::now` instead.
pub(super) fn now() -> Instant {
    #[cfg(test)]
    if let Some(simulated) = clock::now() {
        return simulated;
    }
    Instant::now()
}

pub(super) struct Timer {
    /// The timerfd. It is `None` in a job of one rank, whose engine has no epoll to sleep on.
    descriptor: Option<OwnedFd>,
    is_set: bool,
}

impl Timer {
    /// Makes a timer that wakes the epoll of `registry` with `token`. Without a registry, the timer
    /// never fires.
    pub fn new(registry: Option<&Registry>, token: Token) -> io::Result<Self> {
        let Some(registry) = registry else { return Ok(Self { descriptor: None, is_set: false }) };
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let descriptor = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        watch(registry, &descriptor, token)?;
        Ok(Self { descriptor: Some(descriptor), is_set: false })
    }

    /// Starts the timer, unless it is already running. `delay` must be under a second.
    pub fn set(&mut self, delay: Duration) {
        let Some(descriptor) = &self.descriptor else { return };
        if std::mem::replace(&mut self.is_set, true) {
            return;
        }
        #[cfg(test)]
        if clock::now().is_some() {
            clock::set_alarm(descriptor, delay);
            return;
        }
        let after = |nanos: u32| Timespec { tv_sec: 0, tv_nsec: nanos.into() };
        let once = Itimerspec { it_interval: after(0), it_value: after(delay.subsec_nanos()) };
        // The call fails only on a bad descriptor or time, and both are valid here.
        let _ = rustix::time::timerfd_settime(descriptor, TimerfdTimerFlags::empty(), &once);
    }

    /// Notes that the timer has fired, so that it can be set again.
    pub fn handle_event(&mut self) {
        self.is_set = false;
    }
}
