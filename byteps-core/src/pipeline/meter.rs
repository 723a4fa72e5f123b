//! What the engine counts as it works, for any thread to read.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::{Duration, Instant};

use super::stage::{Event, Stage};

/// A number with one writer at a time, which therefore needs no locked instruction.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, more: u64) {
        self.set(self.get().wrapping_add(more));
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Runs while a stage has chunks. So the clock is read only when a stage fills or empties.
#[derive(Default)]
struct Stopwatch {
    /// Below zero for a moment when a chunk is logged for one stage before it has left another.
    chunks: AtomicI64,
    /// Twice the sum of all stops less all starts, in nanoseconds; plus one while it runs.
    reading: Counter,
}

/// Apart from the others, since each lane has its own thread.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct LaneMeter {
    pub sent_bytes: Counter,
    pub received_bytes: Counter,
    pub window_bytes: Counter,
}

pub(crate) struct Meter {
    origin: Instant,
    stages: [Stopwatch; Stage::ALL.len()],
    blocked_nanos: AtomicU64,
    pub chunk_bytes: usize,
    pub operations: Counter,
    pub bytes: Counter,
    pub copied_bytes: Counter,
    /// By rank.
    pub times_last: Box<[Counter]>,
    pub lanes: Box<[LaneMeter]>,
}

impl Meter {
    pub fn new(ranks: usize, lanes: usize, chunk_bytes: usize) -> Self {
        Self {
            origin: Instant::now(),
            stages: Default::default(),
            blocked_nanos: AtomicU64::new(0),
            chunk_bytes,
            operations: Counter::default(),
            bytes: Counter::default(),
            copied_bytes: Counter::default(),
            times_last: (0..ranks).map(|_| Counter::default()).collect(),
            lanes: (0..lanes).map(|_| LaneMeter::default()).collect(),
        }
    }

    /// The time since the job formed.
    pub fn elapsed(&self) -> Duration {
        self.origin.elapsed()
    }

    fn now(&self) -> u64 {
        self.elapsed().as_nanos() as u64
    }

    /// Counts the same events for each of `chunks`.
    #[inline]
    pub(super) fn count(&self, chunks: usize, events: &[Event]) {
        let (chunks, mut now) = (chunks as i64, None);
        for &event in events {
            let (from, to) = match event {
                Event::Enters(stage) => (None, Some(stage)),
                Event::Starts(_) => (None, None),
                Event::Moves(from, to) => (Some(from), Some(to)),
                Event::Ends(stage) => (Some(stage), None),
            };
            from.inspect(|&stage| self.change(stage, -chunks, &mut now));
            to.inspect(|&stage| self.change(stage, chunks, &mut now));
        }
    }

    #[inline]
    fn change(&self, stage: Stage, by: i64, now: &mut Option<u64>) {
        let Stopwatch { chunks, reading } = &self.stages[stage as usize];
        let before = chunks.load(Relaxed);
        chunks.store(before + by, Relaxed);
        if (before > 0) != (before + by > 0) {
            let stop = (2 * *now.get_or_insert_with(|| self.now())).wrapping_sub(1);
            reading.add(if before > 0 { stop } else { stop.wrapping_neg() });
        }
    }

    /// Empties every stage, at the end of the job.
    pub(super) fn stop(&self) {
        for stage in Stage::ALL {
            self.change(stage, -self.stages[stage as usize].chunks.load(Relaxed), &mut None);
        }
    }

    /// Each stage's name, and for how long it has had chunks.
    pub fn stage_times(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        Stage::ALL.into_iter().map(|stage| {
            let reading = self.stages[stage as usize].reading.get() as i64;
            let running = if reading % 2 == 0 { 0 } else { self.now() as i64 };
            (stage.name(), Duration::from_nanos(((reading >> 1) + running).max(0) as u64))
        })
    }

    /// Any thread may call it.
    pub fn add_blocked(&self, time: Duration) {
        self.blocked_nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    pub fn blocked(&self) -> Duration {
        Duration::from_nanos(self.blocked_nanos.load(Relaxed))
    }
}
