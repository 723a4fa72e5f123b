//! The time and the timers that an engine sees while its thread runs a simulation.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec, timerfd_settime};

thread_local! {
    static NOW: Cell<Option<Instant>> = const { Cell::new(None) };
    static ALARMS: RefCell<Vec<(Duration, Alarm)>> = const { RefCell::new(Vec::new()) };
}

/// `None` outside a simulation.
pub(crate) fn now() -> Option<Instant> {
    NOW.get()
}

pub(super) fn set(now: Option<Instant>) {
    NOW.set(now);
}

/// In place of arming the timer, which would expire in real time.
pub(crate) fn set_alarm(timer: &OwnedFd, delay: Duration) {
    ALARMS.with_borrow_mut(|alarms| alarms.push((delay, Alarm(timer.try_clone().unwrap()))));
}

/// Those set since the last call, each with its delay.
pub(super) fn take_alarms() -> Vec<(Duration, Alarm)> {
    ALARMS.take()
}

pub(super) struct Alarm(OwnedFd);

impl Alarm {
    /// Returns once the timer has expired, so the engine's next look is sure to see that.
    pub fn ring(self) {
        let after = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
        let at_once = Itimerspec { it_interval: after(0), it_value: after(1) };
        timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &at_once).unwrap();
        while poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None) != Ok(1) {}
    }
}
