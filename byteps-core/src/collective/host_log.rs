//! How a host's leader decides the order in which the host's ranks reduce and broadcast chunks.
//!
//! A host's ranks must use their shared memory, and call NCCL, in one order. So they send signals
//! to the leader, the host's lowest rank, which turns them into a *log* of work that every rank
//! follows.

use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::queue::Queue;
use crate::compute::kernels::{Combine, Weighting};
use crate::plan::{Key, MemberId, Partition, Rule, Signature};
use crate::wire::fault::Fault;

/// The most chunks in one `LogEntry`. It bounds the work that an urgent tensor has to wait behind.
const ENTRY_PARTS_MAX: usize = 16;

/// The leader ends a group of NCCL calls (as with `ncclGroupEnd`) once it has at least this many.
const GROUP_CALLS: usize = 32;

/// What a host's ranks do together with a range of consecutive chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Work {
    /// Reduce the ranks' chunks into the carrier's buffer.
    Reduce,
    /// Copy from the carrier's buffer to everyone's.
    Broadcast,
    /// Reduce and broadcast in one pass, with no network step between them. Only a job of one host
    /// does this.
    Exchange,
}

/// Why tensors on devices cannot be reduced by NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FallbackReason {
    /// NCCL cannot compute this reduction. Its min and max drop NaNs and cannot leave a rank out,
    /// and it cannot take a weighted average of integers.
    Rule,
    /// Some rank has no NCCL.
    NoLibrary,
    /// Two ranks use the same device.
    SharedDevice,
}

/// What moves the data between a host's ranks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Backend {
    SharedMemory,
    /// NCCL. It carries only the tensors' data, so the leader supplies the result's total weight
    /// and number of contributors.
    Collectives(Weighting),
    /// NCCL cannot be used. Each rank copies its tensor to CPU memory, and then tells the leader
    /// again that it is ready.
    Download(FallbackReason),
}

/// One of the ordered instructions that a leader gives its host's ranks: the work that all the
/// host's ranks do next, on consecutive chunks of one tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LogEntry {
    pub work: Work,
    pub backend: Backend,
    /// The number that the coordinator gave the tensor's name.
    pub declared: u32,
    pub parts: Range<usize>,
    /// The rank that contributed last, for the statistics. It is the last of this host's ranks,
    /// except in a `Work::Broadcast` entry, where it is the last in the whole job.
    pub last: u32,
    /// Whether this entry ends a group of NCCL calls, so that the ranks launch the group. All ranks
    /// must group the calls alike.
    pub closes_group: bool,
}

/// What a rank tells its leader about a tensor on a device, so that the leader can choose between
/// NCCL and shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceInfo {
    pub device: u64,
    pub has_collectives: bool,
    pub weighting: Weighting,
}

/// A message between a leader and another rank of its host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Signal {
    /// To the leader: this rank's tensor is ready for the operation on the name with the number
    /// `declared`.
    Ready { declared: u32, signature: Signature, priority: i32, device_info: Option<DeviceInfo> },
    /// To the leader: this rank, the carrier of the chunk `key`, has that chunk's result from its
    /// owner.
    Arrived { key: Key, priority: i32, backend: Backend, last: u32 },
    /// From the leader: the next work that the host's ranks do.
    Log(LogEntry),
}

/// An encoded `Signal`. Together with its sequence number in the shared-memory ring buffer, it
/// fills one cache line.
pub(crate) type SignalWords = [u64; 7];

impl Signal {
    pub fn encode(&self) -> SignalWords {
        let mut words = SignalWords::default();
        postcard::to_slice(self, bytemuck::bytes_of_mut(&mut words)).expect("every signal fits");
        words
    }

    pub fn decode(words: SignalWords) -> Option<Self> {
        postcard::from_bytes(bytemuck::bytes_of(&words)).ok()
    }
}

/// An operation that some of the host's ranks, but not yet all, are ready for.
struct MatchEntry {
    first_rank: MemberId,
    /// The signature that `first_rank` gave, which the others must agree with.
    signature: Signature,
    /// How many ranks are ready.
    ready: usize,
    /// The highest priority that any of the ready ranks gave.
    priority: i32,
    /// What each ready rank has said about its device. The list is empty if the tensors are in host
    /// memory.
    device_infos: Vec<(MemberId, DeviceInfo)>,
}

impl MatchEntry {
    /// Chooses between shared memory and NCCL, once every rank is ready.
    fn backend(&mut self) -> Backend {
        let Signature { rule, dtype, .. } = self.signature;
        if self.device_infos.is_empty() {
            return Backend::SharedMemory;
        }
        if self.device_infos.iter().any(|(_, device_info)| !device_info.has_collectives) {
            return Backend::Download(FallbackReason::NoLibrary);
        }
        self.device_infos.sort_unstable_by_key(|(_, device_info)| device_info.device);
        if self.device_infos.windows(2).any(|pair| pair[0].1.device == pair[1].1.device) {
            return Backend::Download(FallbackReason::SharedDevice);
        }
        let is_average = rule.combine() == Combine::Average;
        if matches!(rule, Rule::Min | Rule::Max) || (is_average && !dtype.is_float()) {
            return Backend::Download(FallbackReason::Rule);
        }
        // Add the weights in order of rank, so that the total weight does not depend on who came
        // first.
        self.device_infos.sort_unstable_by_key(|&(rank, _)| rank);
        let weightings = || self.device_infos.iter().map(|(_, device_info)| device_info.weighting);
        Backend::Collectives(Weighting {
            weight: weightings().map(|weighting| weighting.weight).sum(),
            contributors: weightings().filter(|weighting| weighting.has_data()).count() as u32,
            weighted: false,
        })
    }
}

/// The leader's state machine, which puts the work of its host's ranks in one order. Feed it with
/// `handle_signal`, and drain `poll_entry`.
pub(crate) struct HostLog {
    host_size: usize,
    job_size: usize,
    chunk_bytes: usize,
    /// The most bytes of a chunk that are copied through shared memory at a time.
    piece_bytes: usize,
    /// The operations that not all of the host's ranks are ready for yet, by the number of their
    /// name.
    matching: FxHashMap<u32, MatchEntry>,
    /// The work that is ready, and that `poll_entry` has not yet handed out to the ranks.
    queue: Queue<LogEntry>,
    /// How many NCCL calls have been handed out since the last group of calls ended.
    group_calls: usize,
}

impl HostLog {
    pub fn new(host_size: usize, job_size: usize, chunk_bytes: usize, piece_bytes: usize) -> Self {
        let matching = FxHashMap::default();
        let queue = Queue::new();
        Self { host_size, job_size, chunk_bytes, piece_bytes, matching, queue, group_calls: 0 }
    }

    pub fn handle_signal(&mut self, from: MemberId, signal: Signal) -> Result<(), Fault> {
        let closes_group = false;
        match signal {
            Signal::Ready { declared, signature, priority, device_info } => {
                let device_infos = Vec::new();
                let new =
                    MatchEntry { first_rank: from, signature, ready: 0, priority, device_infos };
                let entry = self.matching.entry(declared).or_insert(new);
                let first = entry.first_rank;
                Fault::check_agreement(declared, (first, entry.signature), (from, signature))?;
                if entry.ready > 0 && entry.device_infos.is_empty() != device_info.is_none() {
                    let (on_device, on_host) =
                        if device_info.is_some() { (from, first) } else { (first, from) };
                    return Err(Fault::Misplaced { declared, on_device, on_host });
                }
                entry.ready += 1;
                entry.priority = entry.priority.max(priority);
                entry.device_infos.extend(device_info.map(|info| (from, info)));
                if entry.ready < self.host_size {
                    return Ok(());
                }
                let partition = Partition::new(signature, self.chunk_bytes, self.job_size);
                let backend = entry.backend();
                // `Work::Exchange` reduces and broadcasts in one pass. An operation that needs an
                // owner, as one on a stored value does, can use it only if each chunk is
                // uncompressed and is copied through shared memory all at once.
                let is_one_piece = partition.range(0).len() <= self.piece_bytes;
                let may_exchange = !signature.needs_owner()
                    || (backend == Backend::SharedMemory
                        && is_one_piece
                        && !signature.codec_tag.is_active());
                let is_only_host = self.host_size == self.job_size;
                let work = if is_only_host && may_exchange { Work::Exchange } else { Work::Reduce };
                let parts = 0..partition.parts();
                let last = from as u32;
                let run = LogEntry { work, backend, declared, parts, last, closes_group };
                self.queue.push(entry.priority, run);
                self.matching.remove(&declared);
            }
            Signal::Arrived { key, priority, backend, last } => {
                let work = Work::Broadcast;
                let declared = key.declared();
                let parts = key.part()..key.part() + 1;
                // Results go before reductions of the same priority, since a finished tensor lets
                // its caller go on.
                let entry = LogEntry { work, backend, declared, parts, last, closes_group };
                self.queue.push_ahead(priority, entry);
            }
            Signal::Log(_) => {
                return Err(Fault::protocol_violation(from, "a log entry for its leader"));
            }
        }
        Ok(())
    }

    /// Takes the next work that all the host's ranks are to do. Priority applies only to what has
    /// not been taken yet, so call this only when the ranks have room for more work.
    pub fn poll_entry(&mut self) -> Option<LogEntry> {
        // An entry with many chunks stays in the queue, and only its first `ENTRY_PARTS_MAX` chunks
        // are taken, unless the tensor is handled as a whole.
        let head = self.queue.with_first(|run| {
            let start = run.parts.start;
            (!run.is_one_step() && run.parts.len() > ENTRY_PARTS_MAX).then(|| {
                run.parts.start += ENTRY_PARTS_MAX;
                LogEntry { parts: start..run.parts.start, ..*run }
            })
        })?;
        let mut entry = head.or_else(|| self.queue.pop())?;
        let is_collective = |entry: &LogEntry| matches!(entry.backend, Backend::Collectives(_));
        if is_collective(&entry) {
            self.group_calls += if entry.is_one_step() { 1 } else { entry.parts.len() };
        }
        let has_more = self.queue.first().is_some_and(is_collective);
        if self.group_calls >= GROUP_CALLS || (self.group_calls > 0 && !has_more) {
            entry.closes_group = true;
            self.group_calls = 0;
        }
        Some(entry)
    }
}

impl LogEntry {
    /// Whether the entry treats the tensor as a whole, and not chunk by chunk.
    fn is_one_step(&self) -> bool {
        matches!(
            (self.backend, self.work),
            (Backend::Download(_), _) | (Backend::Collectives(_), Work::Exchange)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Action, TENSOR_BYTES_MAX};
    use crate::tensor::DType;

    fn ready(declared: u32, parts: u64, priority: i32) -> Signal {
        let signature = Signature::new(parts * 8, DType::U8, Rule::Sum);
        Signal::Ready { declared, signature, priority, device_info: None }
    }

    #[test]
    fn an_urgent_tensor_overtakes_once_every_rank_is_ready() {
        let mut log = HostLog::new(2, 2, 8, 8);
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

    #[test]
    fn the_longest_signals_fit() {
        let weighting = Weighting { weight: 0.1, contributors: u32::MAX, weighted: true };
        let (declared, priority, backend) = (u32::MAX, i32::MIN, Backend::Collectives(weighting));
        let rule = Rule::Store { action: Action::Clock, check: u32::MAX };
        let signature = Signature::new(TENSOR_BYTES_MAX, DType::BF16, rule);
        let own = Weighting { contributors: 1, ..weighting };
        let device_info =
            Some(DeviceInfo { device: u64::MAX, has_collectives: true, weighting: own });
        let (work, parts) = (Work::Exchange, usize::MAX - 1..usize::MAX);
        for signal in [
            Signal::Ready { declared, signature, priority, device_info },
            Signal::Arrived { key: Key(u64::MAX), priority, backend, last: u32::MAX },
            Signal::Log(LogEntry {
                work,
                backend,
                declared,
                parts,
                last: u32::MAX,
                closes_group: true,
            }),
        ] {
            assert_eq!(Signal::decode(signal.encode()), Some(signal));
        }
    }
}
