//! A timer that a lane's epoll reports again and again, until it is stopped.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

pub(super) struct Ticker {
    timer: OwnedFd,
    /// The time between two ticks, or zero while the timer is stopped.
    period: Duration,
}

impl Ticker {
    pub fn new(registry: &Registry, token: Token) -> io::Result<Self> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        registry.register(&mut SourceFd(&timer.as_raw_fd()), token, Interest::READABLE)?;
        Ok(Self { timer, period: Duration::ZERO })
    }

    pub fn period(&self) -> Duration {
        self.period
    }

    /// Ticks with this `period` from now on, or stops if that is zero.
    pub fn set_period(&mut self, period: Duration) -> io::Result<()> {
        if std::mem::replace(&mut self.period, period) != period {
            let tick = Timespec::try_from(period).map_err(io::Error::other)?;
            let ticks = Itimerspec { it_interval: tick, it_value: tick };
            rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &ticks)?;
        }
        Ok(())
    }

    /// Takes a tick. The next one is reported only after this call.
    pub fn take_tick(&self) {
        let _ = rustix::io::read(&self.timer, &mut [0; 8]);
    }
}
