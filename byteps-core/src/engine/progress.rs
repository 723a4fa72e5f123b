//! Who drives the engine.
//!
//! A caller that waits takes the engine from its seat and drives it, so a blocking call involves no
//! other thread. Further callers park until their operation ends or the seat is free. While no
//! caller waits, a *watcher* thread sleeps on the engine's descriptors and drives it when they
//! stir: that is how exchange overlaps with computation, and how an owner serves meanwhile. The watcher
//! also runs the callbacks of operations that have ended.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use mio::{Poll, Registry};
use rustix::event::epoll::{self, EventData, EventFlags};

use super::callbacks::CallbackQueue;
use super::completion::Completion;
use super::interrupt;
use super::operation::Submission;
use super::tokens::{DOORBELL, watch};
use super::{Engine, Input, STALL_CHECK_PERIOD, closing_error};
use crate::compute::kernels::Weighting;
use crate::error::{Error, Result};
use crate::net::Links;
use crate::shm::segment::Doorbell;
use crate::sys::fork::ForkGuard;
use crate::trace::meter::Meter;
use crate::wire::control::Notice;
use crate::{lock, log};

/// With a core to itself, a driver takes this many idle turns back to back. A neighbour that is
/// about to answer does so in the time that a pause and a look at the clock would take.
const QUICK_TURNS: u32 = 16;

/// Then it only spins for this long. After that it also yields, in case the rank that it waits
/// for has landed on the same core.
const SPIN: Duration = Duration::from_micros(20);

/// A yield that takes this long has let another thread run. Spinning would only hold that one up.
const YIELD_TAKEN: Duration = Duration::from_micros(2);

/// How long an idle driver stays awake, with a core to itself and without. Waking costs tens of
/// microseconds; staying awake on a shared core costs the others far more.
const AWAKE_SPARE: Duration = Duration::from_millis(2);
const AWAKE_CROWDED: Duration = Duration::from_micros(50);

pub(crate) struct Progress {
    state: Mutex<State>,
    /// Tells parked callers that an operation has ended or the seat is free.
    changed: Condvar,
    parked: AtomicUsize,
    has_mail: AtomicBool,
    driver_sleeps: AtomicBool,
    /// Wakes a sleeping driver, or else the watcher.
    doorbell: Doorbell,
    /// The watcher's epoll, which holds the engine's and reports it once per arming.
    watch: OwnedFd,
    watched: Registry,
    callbacks: CallbackQueue,
    /// Done when the job has ended.
    pub end: Completion,
    /// Whether a caller has been given an error.
    told: AtomicBool,
    meter: OnceLock<Arc<Meter>>,
    fork_guard: ForkGuard,
}

#[derive(Default)]
struct State {
    /// `None` while someone drives.
    driver: Option<Box<Driver>>,
    mail: Vec<Input>,
    /// What submitting returns from now on.
    closed: Option<Error>,
    is_armed: bool,
    /// The thread that has called; zero if none has, and `SEVERAL` if more than one.
    caller: u64,
}

const SEVERAL: u64 = u64::MAX;

impl State {
    /// A caller that is blocked proves a deadlock only if no other thread has ever called.
    fn note_caller(&mut self) {
        static THREADS: AtomicU64 = AtomicU64::new(1);
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Relaxed));
        let thread = THREAD.with(|thread| *thread);
        if self.caller == 0 {
            self.caller = thread;
        } else if self.caller != thread && std::mem::replace(&mut self.caller, SEVERAL) != SEVERAL {
            self.mail.push(Input::Threads);
        }
    }
}

/// The engine, and the mail that is being read to it.
struct Driver {
    engine: Engine,
    mail: Vec<Input>,
    /// Whether the last yield was taken.
    shares_core: bool,
}

impl Progress {
    /// An empty seat, which can already take mail, and the poll to build its engine on.
    pub fn new() -> io::Result<(Self, Poll)> {
        let (poll, doorbell) = (Poll::new()?, Doorbell::new()?);
        let watched = poll.registry().try_clone()?;
        watch(&watched, &doorbell, DOORBELL)?;
        let watch = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&watch, &watched, EventData::new_u64(0), EventFlags::ONESHOT)?;
        epoll::add(&watch, &doorbell, EventData::new_u64(0), EventFlags::ONESHOT)?;
        let progress = Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            parked: AtomicUsize::new(0),
            has_mail: AtomicBool::new(false),
            driver_sleeps: AtomicBool::new(false),
            doorbell,
            watch,
            watched,
            callbacks: CallbackQueue::default(),
            end: Completion::default(),
            told: AtomicBool::new(false),
            meter: OnceLock::new(),
            fork_guard: ForkGuard::here(),
        };
        Ok((progress, poll))
    }

    pub fn install(&self, engine: Engine) {
        self.meter.get_or_init(|| engine.meter.clone());
        self.leave(Box::new(Driver { engine, mail: Vec::new(), shares_core: false }), true);
    }

    /// `None` before the engine is installed.
    pub fn meter(&self) -> Option<&Meter> {
        self.meter.get().map(Arc::as_ref)
    }

    /// Submits all or nothing. A caller that `will_wait` must do so next, and saves a wake-up.
    pub fn submit(
        &self,
        submissions: impl Iterator<Item = Submission>,
        will_wait: bool,
    ) -> Result<()> {
        let mut state = lock(&self.state);
        if let Some(error) = &state.closed {
            return self.tell(Err(error.clone()));
        }
        state.note_caller();
        let earlier = state.mail.len();
        state.mail.extend(submissions.map(Input::Submit));
        // In place, since each move of a submission shows in the time of a tiny sum.
        for input in &mut state.mail[earlier..] {
            if let Input::Submit(submission) = input {
                submission.take_turn();
            }
        }
        self.post(state, [], will_wait);
        Ok(())
    }

    /// Refuses further submissions, and tells the job.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        if state.closed.is_none() {
            state.closed = Some(Error::shut_down());
            self.post(state, [Input::Leave], false);
        }
    }

    pub fn notify(&self, notice: Notice) {
        self.post(lock(&self.state), [Input::Notice(notice)], false);
    }

    pub fn attach(&self, by_lane: Vec<Links>) {
        self.post(lock(&self.state), [Input::Links(by_lane)], false);
    }

    fn post(
        &self,
        mut state: MutexGuard<'_, State>,
        mail: impl IntoIterator<Item = Input>,
        will_wait: bool,
    ) {
        state.mail.extend(mail);
        let had_mail = self.has_mail.swap(true, SeqCst);
        let wants_watcher = state.driver.is_some() && !will_wait;
        drop(state);
        // Whoever posted the unread mail has already seen to it that it will be read.
        if !had_mail && (wants_watcher || self.driver_sleeps.load(SeqCst)) {
            self.doorbell.ring();
        }
    }

    /// Passes a result on to a caller.
    pub fn tell<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.told.store(true, Relaxed))
    }

    pub fn has_told(&self) -> bool {
        self.told.load(Relaxed)
    }

    pub fn wait_for_end(&self) -> Result<()> {
        self.wait(&self.end).map(drop)
    }

    /// Returns when the ticket is done, and never unwinds before that.
    pub fn wait(&self, completion: &Completion) -> Result<Weighting> {
        let (mut blocked_since, mut is_resumed) = (None, false);
        loop {
            if let Some(result) = completion.result() {
                return self.tell(result.clone());
            }
            if is_resumed {
                interrupt::look_up();
            }
            self.fork_guard.check_caller()?;
            if let Some(outcome) = self.end.result() {
                // The end finishes every ticket, but for one that a panic in the engine has lost.
                let lost = || Err(closing_error(&outcome.clone().map(drop)));
                return self.tell(completion.result().cloned().unwrap_or_else(lost));
            }
            let _guard = AbortOnPanic::new();
            let mut state = lock(&self.state);
            if let Some(mut driver) = state.driver.take() {
                if driver.engine.has_network() {
                    // Otherwise the first packet would wake the watcher for nothing.
                    self.arm(&mut state, false);
                }
                // Only if a turn is sure to follow: the last driver may have just ended the wait.
                if completion.result().is_none() {
                    self.collect(&mut state, &mut driver.mail);
                }
                drop(state);
                // While any callers wait, one of them drives.
                let meter = self.meter().filter(|_| !std::ptr::eq(completion, &self.end));
                meter.inspect(|meter| meter.block());
                driver.engine.watchdog.awaited =
                    Some((std::ptr::from_ref(completion).addr(), blocked_since));
                self.drive(&mut driver, completion, std::mem::replace(&mut is_resumed, true));
                blocked_since = driver.engine.watchdog.awaited.take().and_then(|(_, since)| since);
                meter.inspect(|meter| meter.unblock(matches!(completion.result(), Some(Ok(_)))));
                self.leave(driver, false);
                continue;
            }
            self.parked.fetch_add(1, SeqCst);
            if completion.result().is_none() {
                let patience =
                    if interrupt::is_wanted() { interrupt::PERIOD } else { Duration::MAX };
                let woken = self.changed.wait_timeout(state, patience);
                is_resumed = woken.unwrap_or_else(PoisonError::into_inner).1.timed_out();
            }
            self.parked.fetch_sub(1, SeqCst);
        }
    }

    /// Until the ticket is done, or it is time for a glance. A wait that `is_resumed` after one has long
    /// been idle, and sleeps at once.
    fn drive(&self, driver: &mut Driver, completion: &Completion, mut is_resumed: bool) {
        let has_spare_cores = driver.engine.has_spare_cores;
        let awake = if has_spare_cores { AWAKE_SPARE } else { AWAKE_CROWDED };
        driver.engine.set_asleep(false);
        let (mut idle_turns, mut idle_since, mut glance_at) = (0_u32, None, None);
        while completion.result().is_none() {
            if self.turn(driver) {
                (idle_turns, idle_since, is_resumed) = (0, None, false);
                continue;
            }
            let may_spin = has_spare_cores && !driver.shares_core && !is_resumed;
            if may_spin && idle_turns < QUICK_TURNS {
                idle_turns += 1;
                continue;
            }
            if self.end.result().is_some() {
                return;
            }
            let now = Instant::now();
            let idle = now - *idle_since.get_or_insert(now);
            if may_spin && idle < SPIN {
                std::hint::spin_loop();
            } else if idle < awake && !is_resumed {
                std::thread::yield_now();
                driver.shares_core = now.elapsed() >= YIELD_TAKEN;
            } else {
                let mut patience = STALL_CHECK_PERIOD;
                if interrupt::is_wanted() {
                    if now >= *glance_at.get_or_insert(now + interrupt::PERIOD) {
                        return;
                    }
                    patience = interrupt::PERIOD;
                }
                self.driver_sleeps.store(true, SeqCst);
                driver.engine.set_asleep(true);
                if self.turn(driver) {
                    idle_since = None;
                } else {
                    driver.engine.sleep(patience);
                }
                driver.engine.set_asleep(false);
                self.driver_sleeps.store(false, SeqCst);
            }
        }
    }

    /// `mail` is empty, and is filled newest first.
    fn collect(&self, state: &mut State, mail: &mut Vec<Input>) {
        self.has_mail.store(false, Relaxed);
        std::mem::swap(&mut state.mail, mail);
        mail.reverse();
    }

    /// Reads the mail and steps the engine. Returns whether there may be more to do at once.
    fn turn(&self, Driver { engine, mail, .. }: &mut Driver) -> bool {
        if mail.is_empty() && self.has_mail.load(SeqCst) {
            self.collect(&mut lock(&self.state), mail);
        }
        let has_mail = !mail.is_empty();
        let finished = engine.finished();
        let worked = catch_unwind(AssertUnwindSafe(|| {
            std::iter::from_fn(|| mail.pop()).for_each(|input| engine.handle(input));
            engine.step()
        }));
        let worked = worked.unwrap_or_else(|_| {
            engine.crash();
            true
        });
        let has_ended = self.end.result().is_none() && engine.outcome().is_some();
        if let (true, Some(outcome)) = (has_ended, engine.outcome().cloned()) {
            let mut state = lock(&self.state);
            state.closed = Some(closing_error(&outcome));
            mail.append(&mut state.mail);
            drop(state);
            mail.drain(..).for_each(|input| engine.handle(input));
            self.hand_over_callbacks(engine);
            self.end.finish(outcome.map(|()| Weighting::default()));
        }
        self.hand_over_callbacks(engine);
        if (has_ended || engine.finished() > finished) && self.parked.load(SeqCst) > 0 {
            let _parked_callers_are_waiting = lock(&self.state);
            self.changed.notify_all();
        }
        worked || has_mail
    }

    /// Gives the engine's callbacks to the watcher, and wakes it even if it is not armed.
    #[inline]
    fn hand_over_callbacks(&self, engine: &mut Engine) {
        if !engine.callbacks().is_empty() {
            self.callbacks.append(engine.callbacks());
            // The doorbell is always writable, so this reports it at once, and only once.
            let (data, flags) = (EventData::new_u64(0), EventFlags::OUT | EventFlags::ONESHOT);
            let _ = epoll::modify(&self.watch, &self.doorbell, data, flags);
        }
    }

    /// Puts the engine back, so that the watcher wakes when there is something to do.
    fn leave(&self, mut driver: Box<Driver>, mut has_work: bool) {
        if driver.engine.is_needed() {
            driver.engine.set_asleep(true);
            has_work |= self.turn(&mut driver);
        }
        let mut state = lock(&self.state);
        state.driver = Some(driver);
        self.arm(&mut state, true);
        if has_work || self.has_mail.load(SeqCst) || self.end.result().is_some() {
            self.doorbell.ring();
        }
        if self.parked.load(SeqCst) > 0 {
            self.changed.notify_all();
        }
    }

    fn arm(&self, state: &mut State, armed: bool) {
        if std::mem::replace(&mut state.is_armed, armed) != armed {
            let events = if armed { EventFlags::IN } else { EventFlags::empty() };
            let (data, flags) = (EventData::new_u64(0), events | EventFlags::ONESHOT);
            // It fails only on a descriptor that was not added, and this one was.
            let _ = epoll::modify(&self.watch, &self.watched, data, flags);
        }
    }

    /// The watcher's life, which ends with the job.
    pub fn watch(&self) {
        let mut event = libc::epoll_event { events: 0, u64: 0 };
        let timeout = STALL_CHECK_PERIOD.as_millis() as i32;
        let _guard = AbortOnPanic::new();
        while self.end.result().is_none() {
            // It can only be interrupted, and a needless look does no harm. Valgrind objects to rustix's.
            // SAFETY: the descriptor is open, and there is room for one event.
            unsafe { libc::epoll_wait(self.watch.as_raw_fd(), &mut event, 1, timeout) };
            self.callbacks.run_all();
            let mut state = lock(&self.state);
            state.is_armed = false;
            let Some(mut driver) = state.driver.take() else { continue };
            drop(state);
            driver.engine.set_asleep(false);
            driver.engine.sleep(Duration::ZERO);
            let mut has_work = true;
            while has_work && self.parked.load(SeqCst) == 0 && self.callbacks.is_empty() {
                has_work = self.turn(&mut driver);
            }
            self.leave(driver, has_work);
            self.callbacks.run_all();
        }
        self.callbacks.run_all();
    }
}

/// Aborts the process if a panic unwinds past it.
///
/// A panic in the engine ends the job with an error. If ending the job panics too, the stages may still
/// refer to tensors that callers have only lent, so no caller can safely return, and none would be woken.
pub(super) struct AbortOnPanic {
    was_panicking: bool,
}

impl AbortOnPanic {
    pub fn new() -> Self {
        Self { was_panicking: std::thread::panicking() }
    }
}

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.was_panicking {
            log::error!("byteps panicked while it was ending its job, and must abort the process");
            std::process::abort();
        }
    }
}
