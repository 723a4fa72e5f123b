//! Where a rank's bytes and time have gone.

use std::fmt;
use std::time::Duration;

use super::meter::{Counter, LaneMeter, Meter};

/// What a rank has done since the job formed, from [`Runtime::statistics`](crate::Runtime::statistics).
/// Printing it gives the summary that is logged at INFO when the job ends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The operations that have finished.
    pub operations: u64,
    /// The size of their tensors.
    pub bytes: u64,
    /// The bytes copied into and out of the host's staging memory. A shared buffer needs none,
    /// unless it is [small](crate::SharedBuffer) or its result comes from another host.
    pub copied_bytes: u64,
    /// The bytes sent to other hosts, with headers, as a carrier and as an owner.
    pub sent_bytes: u64,
    /// Likewise, the bytes received.
    pub received_bytes: u64,
    /// The time since the job formed.
    pub elapsed: Duration,
    /// The time that callers spent in blocking calls and in `wait`, added up over threads.
    pub blocked: Duration,
    /// The stages in the order of the pipeline, each with the time during which it had a chunk,
    /// queued or at work. Stages overlap, so the times add up to more than an exchange takes.
    pub stages: Vec<(&'static str, Duration)>,
    /// By rank, how often its contribution was the last to arrive. Of operations that overlap, such
    /// as a training step's, only the first to finish counts: the later ones wait for the links.
    pub times_last: Vec<u64>,
    /// The size of a chunk.
    pub chunk_bytes: usize,
    /// How many bytes may now be pushed but not yet pulled; zero without other hosts.
    pub window_bytes: u64,
    /// The threads that share this rank's connections; zero without other hosts.
    pub lanes: usize,
}

impl Statistics {
    pub(crate) fn read(meter: &Meter) -> Self {
        let over_lanes = |counter: fn(&LaneMeter) -> &Counter| {
            meter.lanes.iter().map(|lane| counter(lane).get()).fold(0, u64::saturating_add)
        };
        Self {
            operations: meter.operations.get(),
            bytes: meter.bytes.get(),
            copied_bytes: meter.copied_bytes.get(),
            sent_bytes: over_lanes(|lane| &lane.sent_bytes),
            received_bytes: over_lanes(|lane| &lane.received_bytes),
            blocked: meter.blocked(),
            stages: meter.stage_times().collect(),
            elapsed: meter.elapsed(),
            times_last: meter.times_last.iter().map(Counter::get).collect(),
            chunk_bytes: meter.chunk_bytes,
            window_bytes: over_lanes(|lane| &lane.window_bytes),
            lanes: meter.lanes.len(),
        }
    }

    /// The rank that was last most often, and the fraction of all times that it was. Among equally
    /// fast ranks some rank still is, so weigh it against [`blocked`](Self::blocked).
    pub fn usually_last(&self) -> Option<(usize, f64)> {
        let counts = self.times_last.iter().copied().enumerate().rev();
        let (rank, times) =
            counts.max_by_key(|&(_, times)| times).filter(|&(_, times)| times > 0)?;
        Some((rank, times as f64 / self.times_last.iter().sum::<u64>() as f64))
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} operations on {} bytes; {} bytes copied through shared memory, {} sent and {} \
             received over TCP",
            self.operations, self.bytes, self.copied_bytes, self.sent_bytes, self.received_bytes,
        )?;
        if self.operations == 0 {
            return Ok(());
        }
        write!(f, "; blocked for {:.1?} of {:.1?}", self.blocked, self.elapsed)?;
        let used = self.stages.iter().filter(|(_, time)| !time.is_zero());
        for (index, (stage, time)) in used.enumerate() {
            write!(f, "{} {stage} {time:.1?}", if index == 0 { "; time in" } else { "," })?;
        }
        self.usually_last().map_or(Ok(()), |(rank, fraction)| {
            write!(f, "; rank {rank} was last most often ({:.0}%)", 100.0 * fraction)
        })
    }
}
