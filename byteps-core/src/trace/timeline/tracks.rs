//! From a rank's events to the slices on its tracks, in Chrome's trace format.
//!
//! A rank is a process and a queue is a thread. Viewers refuse slices that overlap on a thread, and
//! thousands of chunks may be in a queue at once. So a slice is the end of a chunk's stay: from when
//! it entered or the chunk before it left, whichever is later, until it leaves. The slices of a
//! track then cover the time in which its queue was not empty, and each says how long its whole
//! stay was. A flow joins the slices of one chunk.

use std::fmt::{self, Write};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::clock::Nanoseconds;
use super::recorder::{Record, Subject};
use crate::plan::Key;
use crate::trace::stage::{Event, Stage};

/// Events are at least this far apart, and slices half as far, so that no viewer's rounding or
/// sorting can change their order.
const TICK: Nanoseconds = 10;

/// A chunk's time in one queue.
struct Stay {
    subject: Arc<Subject>,
    part: usize,
    stage: Stage,
    entered_at: Nanoseconds,
    started_at: Option<Nanoseconds>,
    flow: u64,
    is_first: bool,
}

/// Why a stay is over.
#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Moved,
    Done,
    CutOff,
}

pub(super) struct Tracks {
    rank: usize,
    stays: FxHashMap<Key, Stay>,
    /// For each queue that has a track, when the last chunk left it.
    left_at: FxHashMap<usize, Nanoseconds>,
    /// Each declared key's name, as a JSON string.
    names: FxHashMap<u32, String>,
    flows: u64,
    now: Nanoseconds,
    text: String,
}

/// Viewers take process 0 for the kernel's, and a thread with its process's id for the main one.
fn pid(rank: usize) -> usize {
    (rank + 1) * 100
}

/// The events that name a rank.
pub(super) fn process(rank: usize, name: &str) -> String {
    describe("process", pid(rank), pid(rank), name)
}

fn describe(kind: &str, pid: usize, tid: usize, name: &str) -> String {
    let event = |what: &str, args: Value| json!({"ph": "M", "name": format!("{kind}_{what}"), "pid": pid, "tid": tid, "args": args});
    let (name, order) = (json!({"name": name}), json!({"sort_index": tid}));
    format!("{},\n{}", event("name", name), event("sort_index", order))
}

impl Tracks {
    pub fn new(rank: usize) -> Self {
        let (stays, left_at, names, text) = Default::default();
        Self { rank, stays, left_at, names, flows: 0, now: 0, text }
    }

    pub fn is_empty(&self) -> bool {
        self.flows == 0
    }

    /// The events since the last call, each after a comma and on its own line.
    pub fn take_text(&mut self) -> String {
        std::mem::take(&mut self.text)
    }

    fn tick(&mut self, at: Nanoseconds) -> Nanoseconds {
        self.now = at.max(self.now + TICK);
        self.now
    }

    pub fn handle(&mut self, record: &Record, at: Nanoseconds) {
        let Record { ref subject, part, event, .. } = *record;
        let key = Key::new(subject.declared, part);
        let stage = match event {
            Event::Starts(stage) | Event::Moves(stage, _) | Event::Ends(stage) => stage,
            Event::Enters(stage) => {
                self.flows += 1;
                let flow = (self.rank as u64) << 44 | self.flows;
                let (subject, entered_at) = (subject.clone(), self.tick(at));
                let started_at = None;
                let stay =
                    Stay { subject, part, stage, entered_at, started_at, flow, is_first: true };
                self.stays.insert(key, stay);
                return;
            }
        };
        let Some(mut stay) = self.stays.remove(&key) else { return };
        // The host's log can call a chunk to BROADCAST before this rank has noticed that its share
        // of REDUCE is over. Then the chunk catches up, and the late news is passed over.
        if stage as usize > stay.stage as usize {
            stay = self.move_on(stay, stage, at);
        }
        match event {
            _ if stage as usize != stay.stage as usize => {}
            Event::Moves(_, next) => stay = self.move_on(stay, next, at),
            Event::Ends(_) => return self.write_slice(&stay, Exit::Done, at),
            _ => stay.started_at = Some(self.tick(at)),
        }
        self.stays.insert(key, stay);
    }

    fn move_on(&mut self, stay: Stay, stage: Stage, at: Nanoseconds) -> Stay {
        self.write_slice(&stay, Exit::Moved, at);
        Stay { stage, entered_at: self.now, started_at: None, is_first: false, ..stay }
    }

    /// Shows where the chunks are that the end of the job has caught on their way.
    pub fn cut_off(&mut self, at: Nanoseconds) {
        let mut stays: Vec<_> = self.stays.drain().map(|(_, stay)| stay).collect();
        stays.sort_unstable_by_key(|stay| stay.entered_at);
        stays.iter().for_each(|stay| self.write_slice(stay, Exit::CutOff, at));
    }

    /// Sets a counter's value.
    pub fn count(&mut self, name: &str, unit: &str, value: f64, at: Nanoseconds) {
        let (pid, ts) = (pid(self.rank), at as f64 / 1e3);
        let event = json!({"ph": "C", "name": name, "pid": pid, "ts": ts, "args": {unit: value}});
        let _ = write!(self.text, ",\n{event}");
    }

    fn write_slice(&mut self, stay: &Stay, exit: Exit, at: Nanoseconds) {
        let Stay { ref subject, part, stage, entered_at, flow, .. } = *stay;
        let (left_at, pid, queue) = (self.tick(at), pid(self.rank), stage.name());
        let tid = pid + 1 + stage as usize;
        let previous = self.left_at.insert(tid, left_at);
        if previous.is_none() {
            let _ = write!(self.text, ",\n{}", describe("thread", pid, tid, queue));
        }
        let begins_at = entered_at.max(previous.unwrap_or(0)) + TICK / 2;
        let started_at = stay.started_at.unwrap_or(left_at);
        let [ts, dur, waited, worked] =
            [begins_at, left_at - begins_at, started_at - entered_at, left_at - started_at]
                .map(Microseconds);
        let name = self.names.entry(subject.declared);
        let name = name.or_insert_with(|| json!(subject.name.to_string()).to_string());
        let (key, step) = (Key::new(subject.declared, part).0, subject.step);
        let flow_in = if stay.is_first { "" } else { r#""flow_in":true,"# };
        let flow_out = if exit == Exit::Moved { r#""flow_out":true,"# } else { "" };
        let unfinished = if exit == Exit::CutOff { r#","unfinished":true"# } else { "" };
        // Writing to a string cannot fail.
        let _ = write!(
            self.text,
            ",\n{{\"ph\":\"X\",\"name\":{name},\"cat\":\"{queue}\",\"pid\":{pid},\"tid\":{tid},\
             \"ts\":{ts},\"dur\":{dur},"
        );
        if !(flow_in.is_empty() && flow_out.is_empty()) {
            let _ = write!(self.text, "\"bind_id\":\"{flow:#x}\",{flow_in}{flow_out}");
        }
        let _ = write!(
            self.text,
            "\"args\":{{\"step\":{step},\"part\":{part},\"key\":{key},\"waited_us\":{waited},\
             \"worked_us\":{worked}{unfinished}}}}}"
        );
    }
}

/// Shows nanoseconds, which must not be negative, in the format's unit.
struct Microseconds(Nanoseconds);

impl fmt::Display for Microseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}
