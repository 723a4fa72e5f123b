//! Reads a timeline, and checks on the way what a viewer needs of any.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde_json::Value;

const QUEUES: [&str; 10] = [
    "COORDINATE_REDUCE",
    "REDUCE",
    "COPYD2H",
    "COMPRESS",
    "PUSH",
    "PULL",
    "DECOMPRESS",
    "COPYH2D",
    "COORDINATE_BROADCAST",
    "BROADCAST",
];

/// A chunk's stay in a queue, in nanoseconds.
#[derive(Debug)]
pub struct Stay {
    pub queue: String,
    pub entered: i64,
    pub started: i64,
    pub left: i64,
    pub is_unfinished: bool,
    flow: (Value, bool, bool),
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Chunk {
    pub tensor: String,
    pub step: u64,
    pub part: u64,
}

#[derive(Default)]
pub struct Trace {
    /// For each chunk and rank, its stays in order of time.
    pub chunks: BTreeMap<Chunk, BTreeMap<usize, Vec<Stay>>>,
    /// The largest that each rank admits to, in nanoseconds.
    pub clock_errors: BTreeMap<usize, i64>,
    pub ranks: BTreeSet<usize>,
}

fn nanoseconds(microseconds: &Value) -> i64 {
    (microseconds.as_f64().unwrap() * 1e3).round() as i64
}

pub fn route(stays: &[Stay]) -> String {
    stays.iter().map(|stay| stay.queue.as_str()).collect::<Vec<_>>().join(" ")
}

impl Trace {
    pub fn read(path: &Path) -> Self {
        Self::try_read(path).unwrap_or_else(|| panic!("{path:?} is missing or not JSON"))
    }

    pub fn try_read(path: &Path) -> Option<Self> {
        let json: Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        let (mut trace, mut ranks, mut tracks) =
            (Self::default(), BTreeMap::new(), BTreeMap::new());
        for event in json["traceEvents"].as_array().unwrap() {
            let (name, args) = (event["name"].as_str().unwrap(), &event["args"]);
            let (pid, tid) = (event["pid"].as_u64().unwrap(), event["tid"].as_u64());
            match (event["ph"].as_str().unwrap(), name) {
                ("M", "process_name") => {
                    let rank = args["name"].as_str().unwrap().split(' ').nth(1).unwrap();
                    assert_eq!(ranks.insert(pid, rank.parse::<usize>().unwrap()), None);
                }
                ("M", "thread_name") => {
                    let queue = args["name"].as_str().unwrap();
                    assert_eq!(tracks.insert((pid, tid), (queue, 0)), None);
                }
                ("C", "clock error") => {
                    let error = trace.clock_errors.entry(ranks[&pid]).or_default();
                    *error = nanoseconds(&args["us"]).max(*error);
                }
                ("X", _) => {
                    let (queue, free_at) = tracks.get_mut(&(pid, tid)).unwrap();
                    let (begin, length) = (nanoseconds(&event["ts"]), nanoseconds(&event["dur"]));
                    assert!(begin > *free_at && length > 0, "it overlaps another: {event}");
                    *free_at = begin + length;
                    trace.add(ranks[&pid], queue, event);
                }
                _ => {}
            }
        }
        let order = tracks.iter().map(|(&(pid, _), (queue, _))| {
            (pid, QUEUES.iter().position(|known| known == queue).unwrap())
        });
        assert!(order.is_sorted_by(|one, next| one < next), "{tracks:?}");
        trace.ranks = ranks.into_values().collect();
        trace.check_chunks();
        Some(trace)
    }

    fn add(&mut self, rank: usize, queue: &str, event: &Value) {
        let (tensor, args) = (event["name"].as_str().unwrap().to_owned(), &event["args"]);
        let [step, part, key] = ["step", "part", "key"].map(|field| args[field].as_u64().unwrap());
        let left = nanoseconds(&event["ts"]) + nanoseconds(&event["dur"]);
        let started = left - nanoseconds(&args["worked_us"]);
        let entered = started - nanoseconds(&args["waited_us"]);
        assert!(entered <= started && started <= left && key & 0xffff == part, "{event}");
        assert!(entered < nanoseconds(&event["ts"]) && event["cat"] == queue, "{event}");
        let flow = (event["bind_id"].clone(), event["flow_in"] == true, event["flow_out"] == true);
        let is_unfinished = args["unfinished"] == true;
        let stay = Stay { queue: queue.into(), entered, started, left, is_unfinished, flow };
        let ranks = self.chunks.entry(Chunk { tensor, step, part }).or_default();
        ranks.entry(rank).or_default().push(stay);
    }

    /// Each stay begins as the one before ends, and a flow of the chunk's own joins them.
    fn check_chunks(&self) {
        let mut flows = BTreeSet::new();
        for stays in self.chunks.values().flat_map(BTreeMap::values) {
            let (id, comes_in, _) = &stays[0].flow;
            assert!(!comes_in && id.as_str().is_none_or(|id| flows.insert(id)), "{stays:?}");
            for [one, next] in stays.array_windows() {
                assert_eq!(one.left, next.entered, "{stays:?}");
                assert!(one.flow.2 && next.flow.1 && next.flow.0 == *id, "{stays:?}");
            }
        }
    }

    pub fn of<'a>(
        &'a self,
        tensor: &'a str,
    ) -> impl Iterator<Item = (&'a Chunk, &'a BTreeMap<usize, Vec<Stay>>)> {
        self.chunks.iter().filter(move |(chunk, _)| chunk.tensor == tensor)
    }

    pub fn steps(&self, tensor: &str) -> Vec<u64> {
        let steps: BTreeSet<_> = self.of(tensor).map(|(chunk, _)| chunk.step).collect();
        steps.into_iter().collect()
    }

    /// How many chunks of the tensor have reached the end of their route, on all ranks together.
    pub fn finished(&self, tensor: &str) -> u64 {
        let lasts = self.of(tensor).flat_map(|(_, ranks)| ranks.values().flat_map(|s| s.last()));
        lasts.filter(|last| !last.flow.2 && !last.is_unfinished).count() as u64
    }
}
