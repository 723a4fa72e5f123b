//! The leader's side of both COORDINATE stages: it turns the signals of a host's ranks into the one
//! order in which they all use shared memory.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::fault::Fault;
use super::queue::Queue;
use crate::plan::{Key, MemberId, Partition, Signature};

/// The most chunks in one entry: what an urgent tensor may have to wait behind.
const ENTRY_PARTS_MAX: usize = 16;

/// What a host's ranks do together with a run of chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    /// Fold into the carrier's buffer.
    Reduce,
    /// Copy from the carrier's buffer to everyone's.
    Broadcast,
    /// Both in one go, when the host is the whole job.
    Exchange,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub work: Work,
    pub declared: u32,
    pub parts: Range<usize>,
}

/// A message between a leader and another rank of its host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    /// To the leader: this rank's buffer for the name is in place.
    Ready { declared: u32, signature: Signature, priority: i32 },
    /// To the leader: this carrier has the chunk's result.
    Arrived { key: Key, priority: i32 },
    /// From the leader: the next entry of the log.
    Log(Entry),
}

impl Signal {
    pub fn encode(&self) -> [u64; 5] {
        match *self {
            Self::Ready { declared, signature, priority } => {
                let [bytes, rest] = signature.encode();
                [0, declared.into(), priority as u64, bytes, rest]
            }
            Self::Arrived { key, priority } => [1, key.0, priority as u64, 0, 0],
            Self::Log(Entry { work, declared, ref parts }) => {
                [2, declared.into(), work as u64, parts.start as u64, parts.end as u64]
            }
        }
    }

    pub fn decode([kind, a, b, c, d]: [u64; 5]) -> Option<Self> {
        let (declared, priority) = (a as u32, b as i32);
        Some(match kind {
            0 => Self::Ready { declared, signature: Signature::decode([c, d])?, priority },
            1 => Self::Arrived { key: Key(a), priority },
            2 => {
                let work = *[Work::Reduce, Work::Broadcast, Work::Exchange].get(b as usize)?;
                Self::Log(Entry { work, declared, parts: c as usize..d as usize })
            }
            _ => return None,
        })
    }
}

/// A name that some of the host's ranks are ready for.
struct Gathering {
    first: (MemberId, Signature),
    ready: usize,
    priority: i32,
}

pub(crate) struct HostLog {
    host_size: usize,
    job_size: usize,
    chunk_bytes: usize,
    gathering: FxHashMap<u32, Gathering>,
    queue: Queue<Entry>,
}

impl HostLog {
    pub fn new(host_size: usize, job_size: usize, chunk_bytes: usize) -> Self {
        let (gathering, queue) = (FxHashMap::default(), Queue::new());
        Self { host_size, job_size, chunk_bytes, gathering, queue }
    }

    pub fn handle_signal(&mut self, from: MemberId, signal: Signal) -> Result<(), Fault> {
        match signal {
            Signal::Ready { declared, signature, priority } => {
                let new = Gathering { first: (from, signature), ready: 0, priority };
                let name = self.gathering.entry(declared).or_insert(new);
                Fault::check_agreement(declared, name.first, (from, signature))?;
                name.ready += 1;
                name.priority = name.priority.max(priority);
                if name.ready == self.host_size {
                    let alone = self.host_size == self.job_size;
                    let work = if alone { Work::Exchange } else { Work::Reduce };
                    let parts = Partition::new(signature, self.chunk_bytes, self.job_size).parts();
                    self.queue.push(name.priority, Entry { work, declared, parts: 0..parts });
                    self.gathering.remove(&declared);
                }
            }
            Signal::Arrived { key, priority } => {
                let (declared, parts) = (key.declared(), key.part()..key.part() + 1);
                self.queue.push(priority, Entry { work: Work::Broadcast, declared, parts });
            }
            Signal::Log(_) => return Err(Fault::nonsense(from, "a log entry for its leader")),
        }
        Ok(())
    }

    /// The next entry of the log. Priority applies only to what has not been taken yet, so take an
    /// entry when there is room to work on it.
    pub fn poll_entry(&mut self) -> Option<Entry> {
        let head = self.queue.with_first(|run| {
            let start = run.parts.start;
            (run.parts.len() > ENTRY_PARTS_MAX).then(|| {
                run.parts.start += ENTRY_PARTS_MAX;
                Entry { parts: start..run.parts.start, ..*run }
            })
        })?;
        head.or_else(|| self.queue.pop())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::plan::Rule;

    fn ready(declared: u32, parts: u64, priority: i32) -> Signal {
        let signature = Signature { bytes: parts * 8, dtype: DType::U8, rule: Rule::Sum };
        Signal::decode(Signal::Ready { declared, signature, priority }.encode()).unwrap()
    }

    #[test]
    fn an_urgent_tensor_overtakes_once_every_rank_is_ready() {
        let mut log = HostLog::new(2, 2, 8);
        let next = |log: &mut HostLog| log.poll_entry().map(|entry| (entry.declared, entry.parts));
        log.handle_signal(0, ready(1, 40, -5)).unwrap();
        log.handle_signal(1, ready(2, 1, -1)).unwrap();
        assert_eq!(next(&mut log), None);
        log.handle_signal(1, ready(1, 40, -5)).unwrap();
        assert_eq!(next(&mut log), Some((1, 0..16)));
        log.handle_signal(0, ready(2, 1, -1)).unwrap();
        let rest: Vec<_> = std::iter::from_fn(|| next(&mut log)).collect();
        assert_eq!(rest, [(2, 0..1), (1, 16..32), (1, 32..40)]);
    }
}
