//! The engine's side of a timeline: it notes events, and never waits for the disk or the network.

use std::ops::RangeInclusive;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::clock::{Nanoseconds, now};
use crate::lock;
use crate::plan::Name;
use crate::trace::stage::Event;

/// While this many events wait to be written, which is 32 MB, new operations are left out. Those
/// under way go on, so that every chunk in the timeline has all its stages.
pub(super) const BACKLOG_MAX: usize = 1 << 20;

/// One use of a tensor.
pub(super) struct Subject {
    pub name: Name,
    pub declared: u32,
    pub step: u64,
}

pub(super) struct Record {
    pub subject: Arc<Subject>,
    pub part: usize,
    pub event: Event,
    pub at: Nanoseconds,
}

#[derive(Default)]
pub(super) struct Batch {
    /// In order of time, none later than `until`.
    pub records: Vec<Record>,
    pub until: Nanoseconds,
    pub left_out: u64,
    pub is_last: bool,
}

#[derive(Clone)]
pub(crate) struct Recorder(Arc<Shared>);

struct Shared {
    steps: RangeInclusive<u64>,
    batch: Mutex<Batch>,
    /// Tells the writer of a batch's first record, and of the end.
    changed: Condvar,
}

/// Where the events of one traced operation go.
pub(crate) struct TraceHandle {
    recorder: Recorder,
    subject: Arc<Subject>,
}

impl Recorder {
    pub(super) fn new(steps: RangeInclusive<u64>) -> Self {
        Self(Arc::new(Shared { steps, batch: Mutex::default(), changed: Condvar::new() }))
    }

    /// `None` if the operation does not belong in the timeline. `round` counts from zero.
    #[cold]
    pub fn begin(&self, name: &Name, declared: u32, round: u64) -> Option<Box<TraceHandle>> {
        let step = Some(round + 1).filter(|step| self.0.steps.contains(step))?;
        let mut batch = lock(&self.0.batch);
        if batch.records.len() >= BACKLOG_MAX {
            batch.left_out += 1;
            return None;
        }
        let subject = Arc::new(Subject { name: name.clone(), declared, step });
        Some(Box::new(TraceHandle { recorder: self.clone(), subject }))
    }

    /// Ends the timeline now. Later events are dropped.
    pub fn close(&self) {
        lock(&self.0.batch).is_last = true;
        self.0.changed.notify_all();
    }

    /// Waits for a record or the end, and gives all that is new in exchange for a spent batch.
    pub(super) fn take(&self, spent: &mut Batch) {
        spent.records.clear();
        let is_idle = |batch: &mut Batch| batch.records.is_empty() && !batch.is_last;
        let batch = self.0.changed.wait_while(lock(&self.0.batch), is_idle);
        let mut batch = batch.unwrap_or_else(PoisonError::into_inner);
        std::mem::swap(&mut batch.records, &mut spent.records);
        (spent.until, spent.is_last) = (now(), batch.is_last);
        spent.left_out = std::mem::take(&mut batch.left_out);
    }

    /// Returns early at the end.
    pub(super) fn pause(&self, length: Duration) {
        drop(
            self.0.changed.wait_timeout_while(lock(&self.0.batch), length, |batch| !batch.is_last),
        );
    }
}

impl TraceHandle {
    pub fn record(&self, part: usize, event: Event) {
        let Shared { batch, changed, .. } = &*self.recorder.0;
        let mut batch = lock(batch);
        if batch.is_last {
            return;
        }
        batch.records.push(Record { subject: self.subject.clone(), part, event, at: now() });
        if batch.records.len() == 1 {
            drop(batch);
            changed.notify_all();
        }
    }
}
