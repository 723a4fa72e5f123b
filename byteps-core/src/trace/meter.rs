//! The counters that the engine updates as it works, and that any thread can read.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use super::stage::{Stage, StageEvent};
use crate::wire::status::HeartbeatCounters;

/// A counter that any thread may read, but only one thread at a time writes. So it needs no atomic
/// read-modify-write instruction.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, more: u64) {
        self.set(self.get().wrapping_add(more));
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Adds up intervals of time in one atomic, so that any thread can read the total without a lock.
/// The atomic holds `2 * (sum of stop times - sum of start times)` in nanoseconds, plus one while
/// the stopwatch runs.
#[derive(Default)]
struct Stopwatch(Counter);

impl Stopwatch {
    /// Starts or stops the stopwatch. Starts and stops must alternate.
    #[inline]
    fn switch(&self, runs: bool, now: u64) {
        let stop = (2 * now).wrapping_sub(1);
        self.0.add(if runs { stop.wrapping_neg() } else { stop });
    }

    fn read(&self, now: impl FnOnce() -> u64) -> Duration {
        let reading = self.0.get() as i64;
        let running = if reading % 2 == 0 { 0 } else { now() as i64 };
        Duration::from_nanos(((reading >> 1) + running).max(0) as u64)
    }
}

#[derive(Default)]
struct StageMeter {
    /// How many chunks are in the stage. It is below zero for a moment if the host's leader orders
    /// a chunk's next stage before this rank has counted the end of the previous one.
    chunks: AtomicI64,
    /// The total time for which the stage has had chunks. The clock is read only when the stage
    /// gets its first chunk or loses its last.
    time: Stopwatch,
}

/// One lane's counters.
#[derive(Default)]
pub(crate) struct LaneMeter {
    pub sent_bytes: Counter,
    pub received_bytes: Counter,
    pub staged_bytes: Counter,
    pub window_bytes: Counter,
}

/// A member's counters. Times are in nanoseconds since `origin`.
pub(crate) struct Meter {
    origin: Instant,
    stages: [StageMeter; Stage::ALL.len()],
    blocked: Stopwatch,
    /// When a pipeline stage last became empty or non-empty, or a waiting caller began to run the
    /// engine. It is kept so that the clock has to be read less often.
    changed_at: Counter,
    /// Whether `changed_at` is recent enough to stand for the present: a waiting caller set it just
    /// before the current `Engine::step`. If so, the first stage that gets a chunk reuses that
    /// time, and does not read the clock.
    is_reading_new: AtomicBool,
    /// When this rank last went from having no operation under way to having a chunk in a pipeline
    /// stage. It is zero while the rank is idle.
    busy_since: Counter,
    pub chunk_bytes: usize,
    pub operations: Counter,
    /// The trainer's count of steps plus one, or zero if no trainer has reported a count.
    steps: Counter,
    /// When the count of steps last changed.
    stepped_at: Counter,
    pub bytes: Counter,
    pub copied_bytes: Counter,
    pub bytes_from_gpu: Counter,
    pub bytes_to_gpu: Counter,
    pub pinned_bytes: Counter,
    pub nccl_calls: Counter,
    /// For each rank, the total time of the operations to which that rank was the last to
    /// contribute. See `Statistics::time_last`.
    pub nanos_last: Box<[Counter]>,
    /// Each lane's counters. They have their own cache lines, since each lane has its own thread.
    pub lanes: Box<[CachePadded<LaneMeter>]>,
    /// The counters of the lane that carries messages between the ranks of this host.
    pub neighbour_lane: LaneMeter,
    pub has_sockets: AtomicBool,
}

impl Meter {
    pub fn new(ranks: usize, lanes: usize, chunk_bytes: usize) -> Self {
        Self {
            origin: Instant::now(),
            stages: Default::default(),
            blocked: Stopwatch::default(),
            changed_at: Counter::default(),
            is_reading_new: AtomicBool::new(false),
            busy_since: Counter::default(),
            chunk_bytes,
            operations: Counter::default(),
            steps: Counter::default(),
            stepped_at: Counter::default(),
            bytes: Counter::default(),
            copied_bytes: Counter::default(),
            bytes_from_gpu: Counter::default(),
            bytes_to_gpu: Counter::default(),
            pinned_bytes: Counter::default(),
            nccl_calls: Counter::default(),
            nanos_last: (0..ranks).map(|_| Counter::default()).collect(),
            lanes: (0..lanes).map(|_| CachePadded::default()).collect(),
            neighbour_lane: LaneMeter::default(),
            has_sockets: AtomicBool::new(false),
        }
    }

    /// The counters that travel with each heartbeat.
    pub fn counters(&self) -> HeartbeatCounters {
        let over_lanes = |counter: fn(&LaneMeter) -> &Counter| {
            let lanes = self.lanes.iter().filter(|_| self.has_sockets.load(Relaxed));
            lanes.map(|lane| counter(lane).get()).fold(0, u64::saturating_add)
        };
        HeartbeatCounters {
            step: self.steps.get().checked_sub(1),
            stepped_at: Duration::from_nanos(self.stepped_at.get()),
            operations: self.operations.get(),
            blocked: self.blocked(),
            elapsed: self.elapsed(),
            sent_bytes: over_lanes(|lane| &lane.sent_bytes),
            received_bytes: over_lanes(|lane| &lane.received_bytes),
        }
    }

    /// Records a trainer's count of steps.
    pub fn note_steps(&self, steps: u64) {
        if self.steps.get() != steps.saturating_add(1) {
            self.stepped_at.set(self.now());
            self.steps.set(steps.saturating_add(1));
        }
    }

    /// The time since this member's engine was built.
    pub fn elapsed(&self) -> Duration {
        self.origin.elapsed()
    }

    #[inline]
    fn now(&self) -> u64 {
        self.elapsed().as_nanos() as u64
    }

    /// Records that `chunks` chunks have each entered or left pipeline stages as `events` says.
    /// This updates each stage's number of chunks and its busy time.
    #[inline]
    pub fn count(&self, chunks: usize, events: &[StageEvent]) {
        let chunks = chunks as i64;
        let mut now = None;
        for &event in events {
            let (from, to) = match event {
                StageEvent::Enters(stage) => (None, Some(stage)),
                StageEvent::Starts(_) => (None, None),
                StageEvent::Moves(from, to) => (Some(from), Some(to)),
                StageEvent::Ends(stage) => (Some(stage), None),
            };
            if let Some(stage) = from {
                self.change(stage, -chunks, &mut now);
            }
            if let Some(stage) = to {
                self.change(stage, chunks, &mut now);
            }
        }
    }

    /// Adds `by` to the number of chunks in `stage`, and starts or stops the stage's stopwatch if
    /// the stage becomes non-empty or empty. `now` caches the clock's reading across calls.
    #[inline]
    fn change(&self, stage: Stage, by: i64, now: &mut Option<u64>) {
        let StageMeter { chunks, time } = &self.stages[stage as usize];
        let before = chunks.load(Relaxed);
        chunks.store(before + by, Relaxed);
        if (before > 0) != (before + by > 0) {
            let is_new = self.is_reading_new.load(Relaxed) && self.is_idle();
            let read = || if is_new { self.changed_at.get() } else { self.now() };
            let now = *now.get_or_insert_with(read);
            time.switch(before <= 0, now);
            self.changed_at.set(now);
            if self.is_idle() {
                self.busy_since.set(now);
            }
        }
    }

    /// Counts a finished operation. `last` is the rank whose contribution came last, and is charged
    /// with the time since this rank became busy. It is given only for the first operation to
    /// finish in that time. `is_idle` says whether this rank has no operations left.
    #[inline]
    pub fn finish(&self, bytes: usize, last: Option<usize>, is_idle: bool) {
        self.operations.add(1);
        self.bytes.add(bytes as u64);
        if let Some(nanos) = last.and_then(|rank| self.nanos_last.get(rank)) {
            let now = if is_idle { self.changed_at.get() } else { self.now() };
            nanos.add(now.saturating_sub(self.busy_since.get()));
        }
        if is_idle {
            self.busy_since.set(0);
            self.end_turn();
        }
    }

    /// Stops timing the pipeline's stages at the end of the job, by counting each as empty.
    pub fn stop(&self) {
        for stage in Stage::ALL {
            self.change(stage, -self.stages[stage as usize].chunks.load(Relaxed), &mut None);
        }
    }

    /// Each pipeline stage's name, and for how long it has had chunks.
    pub fn stage_times(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        let time = |stage: Stage| self.stages[stage as usize].time.read(|| self.now());
        Stage::ALL.into_iter().map(move |stage| (stage.name(), time(stage)))
    }

    fn is_idle(&self) -> bool {
        self.busy_since.get() == 0
    }

    /// Starts to count the rank's blocked time. A caller that waits for an operation calls this
    /// when it begins to run the engine.
    #[inline]
    pub fn block(&self) {
        self.changed_at.set(self.now());
        self.is_reading_new.store(true, Relaxed);
        self.blocked.switch(true, self.changed_at.get());
    }

    /// Marks the cached time `changed_at` as stale, so that the next stage to get a chunk reads the
    /// clock again. It is called after each `Engine::step`, and when the rank becomes idle.
    pub fn end_turn(&self) {
        self.is_reading_new.store(false, Relaxed);
    }

    /// Stops counting the rank's blocked time. If the wait has succeeded and the rank is idle, its
    /// last chunk has only just finished, so that moment (`changed_at`) is used and the clock is
    /// not read again.
    pub fn unblock(&self, has_succeeded: bool) {
        let now = if has_succeeded && self.is_idle() { self.changed_at.get() } else { self.now() };
        self.blocked.switch(false, now);
    }

    /// Stops counting the rank's blocked time, just after a stage has become empty.
    #[inline]
    pub fn unblock_at_last_change(&self) {
        self.blocked.switch(false, self.changed_at.get());
    }

    pub fn blocked(&self) -> Duration {
        self.blocked.read(|| self.now())
    }
}
