//! What members report about their progress, and the status of a job that the coordinator builds
//! from that.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A member's progress. It travels with each heartbeat, so the coordinator knows it even of a
/// member that has since frozen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HeartbeatCounters {
    /// The step count of the member's `DistributedTrainer`. With several, it is that of the last to
    /// take a step.
    pub step: Option<u64>,
    /// How many operations the member has finished.
    pub operations: u64,
}

/// Why a rank asks the coordinator to find out who waits for whom.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum StallReport {
    /// The rank's caller has long been blocked. The rank repeats this report every second.
    Blocked,
    /// An operation has taken long enough for a warning.
    Stalled(Wait),
    /// An operation has exceeded this operation timeout.
    Overdue(Wait, Duration),
}

/// What an operation needs in order to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Need {
    /// Every rank must submit the operation.
    AllRanks,
    /// The slowest rank must make more pushes to a stored value, because the staleness bound keeps
    /// this rank from getting further ahead.
    Pushes,
    /// Only the owners of the operation's chunks must answer.
    Owners,
}

/// An operation that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wait {
    /// The number that the coordinator gave to the operation's name.
    pub declared: u32,
    /// How many operations on the same name came before this operation.
    pub round: u64,
    pub need: Need,
    pub age: Duration,
}

/// What the threads that call byteps in a rank are doing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum CallerState {
    /// No thread is blocked in a call.
    Busy,
    /// A thread is blocked until this operation has ended.
    Blocked(Wait),
    /// The rank will submit nothing more.
    Gone,
}

/// A member's answer to `Notice::Probe`: what it waits for, and how much it has done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// The sequence number of the `Notice::Probe` that this answers.
    pub probe: u64,
    pub caller: CallerState,
    /// Whether more than one thread has ever called, so that another thread might yet make a
    /// missing call.
    pub has_threads: bool,
    pub detects_deadlocks: bool,
    /// The few oldest operations that are under way.
    pub waits: Vec<Wait>,
    /// For each name that the `Notice::Probe` lists, how many collective operations the member has
    /// submitted on it. It is `None` while the coordinator has yet to number one of the member's
    /// names.
    pub submitted: Option<Vec<u64>>,
    pub totals: MemberTotals,
    pub counters: HeartbeatCounters,
}

/// What a member has done since its start. While these stay the same, it is making no progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct MemberTotals {
    pub submitted: u64,
    pub finished: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

/// A job as `byteps status` shows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// An id that tells this job from others.
    pub job: String,
    /// The job's state: one of `forming`, `running`, `finished` and `failed`.
    pub state: String,
    /// Why the job failed, if it did.
    pub verdict: Option<String>,
    /// The ranks, and then the servers.
    pub members: Vec<MemberStatus>,
    /// The operations that have been under way longest.
    pub waits: Vec<WaitStatus>,
}

/// One process of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberStatus {
    /// The process's role and number, such as `rank 3` or `server 0`.
    pub name: String,
    /// The process's state: one of `missing`, `joined`, `computing`, `blocked`, `serving`, `left`
    /// and `silent`.
    pub state: String,
    /// The name of the process's host.
    pub host: Option<String>,
    /// The process's id on its host.
    pub pid: Option<u32>,
    /// The seconds since the coordinator last heard from the process.
    pub heartbeat_age: Option<f64>,
    /// The step count of the process's trainer.
    pub step: Option<u64>,
    /// How many operations the process has finished.
    pub operations: u64,
}

/// An operation that some ranks are waiting for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitStatus {
    /// The tensor's name, with its namespaces.
    pub tensor: String,
    /// How long the operation has been under way.
    pub seconds: f64,
    /// The ranks that have submitted the operation.
    pub waiting: Vec<usize>,
    /// The ranks that have not submitted it.
    pub missing: Vec<usize>,
    /// The other fields, summed up in one sentence.
    pub summary: String,
}
