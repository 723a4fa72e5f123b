//! The public summary of a rank's counters: where its bytes and its time have gone.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::meter::{Counter, LaneMeter, Meter};

/// What a rank has done since the job formed, from
/// [`Runtime::statistics`](crate::Runtime::statistics). Printing it gives the summary that is
/// logged at INFO when the job ends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// How many of this rank's operations, such as all-reduces, have finished.
    pub operations: u64,
    /// The total size of the finished operations' tensors, in bytes.
    pub bytes: u64,
    /// The bytes copied into and out of the shared memory through which a host's ranks exchange
    /// chunks. A tensor in a `SharedBuffer` is not copied, unless it is
    /// [small](crate::SharedBuffer) or its result comes from another host.
    pub copied_bytes: u64,
    /// The bytes sent to other hosts, with headers. They include this host's contributions, and the
    /// results of the chunks that this rank sums for all hosts.
    pub sent_bytes: u64,
    /// The bytes received from other hosts, with headers. They include results, and other hosts'
    /// contributions to the chunks that this rank sums for all hosts.
    pub received_bytes: u64,
    /// How many of the `sent_bytes` were first copied into registered memory, to go over RDMA. GPU tensors
    /// and `SharedBuffer`s need no such copy, unless they are small. It is zero over TCP.
    pub staged_bytes: u64,
    /// The bytes that operations have copied from this rank's GPUs to host memory.
    pub bytes_from_gpu: u64,
    /// The bytes that operations have copied from host memory to this rank's GPUs.
    pub bytes_to_gpu: u64,
    /// The size of the pinned (page-locked) host memory that those copies go through. It is zero
    /// until an operation may need a copy, and if memory cannot be pinned.
    pub pinned_bytes: u64,
    /// How many NCCL collectives this rank has launched.
    pub nccl_calls: u64,
    /// The time since the job formed.
    pub elapsed: Duration,
    /// The time during which some thread was in a blocking call or in `wait`.
    pub blocked: Duration,
    /// The name of each stage of the pipeline, such as REDUCE or PUSH, in order, with the time
    /// during which some chunk was queued or being worked on there. Stages overlap, so the times
    /// add up to more than the communication takes.
    pub stages: Vec<(&'static str, Duration)>,
    /// For each rank `r`, the total time of this rank's operations to which `r` was the last to
    /// contribute. If operations overlap, as those of a training step do, only the first to finish
    /// counts, because the later ones wait for the network and not for a rank.
    pub time_last: Vec<Duration>,
    /// The size of the chunks into which tensors are cut, in bytes.
    pub chunk_bytes: usize,
    /// The current limit on the bytes that this rank has sent to other hosts and has no result for
    /// yet. It is zero if the rank has no connections to other hosts.
    pub window_bytes: u64,
    /// How many threads share this rank's connections to other hosts. It is zero if there are no
    /// such connections.
    pub lanes: usize,
}

impl Statistics {
    pub(crate) fn read(meter: &Meter) -> Self {
        let lanes = if meter.has_sockets.load(Relaxed) { &meter.lanes[..] } else { &[] };
        let over_lanes = |counter: fn(&LaneMeter) -> &Counter| {
            lanes.iter().map(|lane| counter(lane).get()).fold(0, u64::saturating_add)
        };
        Self {
            operations: meter.operations.get(),
            bytes: meter.bytes.get(),
            copied_bytes: meter.copied_bytes.get()
                + meter.neighbour_lane.sent_bytes.get()
                + meter.neighbour_lane.received_bytes.get(),
            sent_bytes: over_lanes(|lane| &lane.sent_bytes),
            received_bytes: over_lanes(|lane| &lane.received_bytes),
            staged_bytes: over_lanes(|lane| &lane.staged_bytes),
            bytes_from_gpu: meter.bytes_from_gpu.get(),
            bytes_to_gpu: meter.bytes_to_gpu.get(),
            pinned_bytes: meter.pinned_bytes.get(),
            nccl_calls: meter.nccl_calls.get(),
            blocked: meter.blocked(),
            stages: meter.stage_times().collect(),
            elapsed: meter.elapsed(),
            time_last: meter.nanos_last.iter().map(|n| Duration::from_nanos(n.get())).collect(),
            chunk_bytes: meter.chunk_bytes,
            window_bytes: over_lanes(|lane| &lane.window_bytes),
            lanes: lanes.len(),
        }
    }

    /// Returns the likely straggler: the rank with the greatest [`time_last`](Self::time_last), and
    /// that time as a fraction of the sum over all ranks. Check how large that time is too, since
    /// even among equally fast ranks some rank has the greatest. A slow rank's own statistics show
    /// little, since it hardly waits.
    pub fn usually_last(&self) -> Option<(usize, f64)> {
        let times = self.time_last.iter().copied().enumerate().rev();
        let (rank, time) = times.max_by_key(|&(_, time)| time).filter(|(_, t)| !t.is_zero())?;
        Some((rank, time.div_duration_f64(self.time_last.iter().sum())))
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.operations > 0 {
            write!(f, "{} operations on {} bytes; ", self.operations, self.bytes)?;
        }
        write!(
            f,
            "{} bytes copied through shared memory, {} sent and {} received between hosts",
            self.copied_bytes, self.sent_bytes, self.received_bytes,
        )?;
        if self.staged_bytes > 0 {
            write!(f, "; {} bytes copied to be sent over RDMA", self.staged_bytes)?;
        }
        if self.bytes_from_gpu + self.bytes_to_gpu + self.nccl_calls > 0 {
            write!(
                f,
                "; {} bytes copied from GPUs and {} to them, and {} NCCL calls",
                self.bytes_from_gpu, self.bytes_to_gpu, self.nccl_calls
            )?;
        }
        if self.operations == 0 && self.blocked.is_zero() {
            return Ok(());
        }
        write!(f, "; blocked for {:.1?} of {:.1?}", self.blocked, self.elapsed)?;
        let used = self.stages.iter().filter(|(_, time)| !time.is_zero());
        for (index, (stage, time)) in used.enumerate() {
            write!(f, "{} {stage} {time:.1?}", if index == 0 { "; time in" } else { "," })?;
        }
        let Some((rank, fraction)) = self.usually_last() else { return Ok(()) };
        let time = self.time_last[rank];
        let percent = 100.0 * fraction;
        write!(f, "; rank {rank} was usually last ({time:.1?}, {percent:.0}%)")
    }
}
