//! What members say about their progress, and what the coordinator makes of it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Travels with each heartbeat, so it is known even of a member that has since frozen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HeartbeatCounters {
    /// That of the trainer which stepped last.
    pub step: Option<u64>,
    pub operations: u64,
}

/// Why a rank asks the coordinator to find out who waits for whom.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum StallReport {
    /// Its caller has long been blocked. It says so again every second.
    Blocked,
    /// An operation is worth a warning.
    Stalled(Wait),
    /// An operation is beyond this limit.
    Overdue(Wait, Duration),
}

/// What an operation needs in order to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Need {
    AllRanks,
    /// That the slowest rank catches up, under a bound on staleness.
    Pushes,
    Owners,
}

/// An operation that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub declared: u32,
    pub round: u64,
    pub need: Need,
    pub age: Duration,
}

/// What a rank's callers do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Caller {
    Busy,
    /// It can do nothing until this has ended.
    Blocked(Wait),
    /// It will submit nothing more.
    Gone,
}

/// A member's answer to a survey.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub survey: u64,
    pub caller: Caller,
    /// Whether more than one thread has ever called, so that another might yet.
    pub has_threads: bool,
    pub detects_deadlocks: bool,
    /// The oldest few.
    pub waits: Vec<Wait>,
    /// For each key of the survey, how many operations of all ranks it has submitted. `None` while
    /// some name has no key yet.
    pub submitted: Option<Vec<u64>>,
    /// The operations that it has been given, and that have finished; the bytes sent and received.
    pub counts: [u64; 4],
    pub pulse: HeartbeatCounters,
}

/// A job as `byteps status` shows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// Tells this job from others.
    pub job: String,
    /// `forming`, `running`, `finished` or `failed`.
    pub state: String,
    /// Why it failed.
    pub verdict: Option<String>,
    /// The ranks, and then the servers.
    pub members: Vec<MemberStatus>,
    /// The operations that have been under way longest.
    pub waits: Vec<WaitStatus>,
}

/// One process of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberStatus {
    /// Such as `rank 3` or `server 0`.
    pub name: String,
    /// `missing`, `joined`, `computing`, `blocked`, `serving`, `left` or `silent`.
    pub state: String,
    /// Its host's name.
    pub host: Option<String>,
    /// Its process id there.
    pub pid: Option<u32>,
    /// The seconds since it was last heard from.
    pub heartbeat_age: Option<f64>,
    /// Its trainer's count of steps.
    pub step: Option<u64>,
    /// How many operations it has finished.
    pub operations: u64,
}

/// An operation that some ranks are waiting for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitStatus {
    /// The tensor's name, with its namespaces.
    pub tensor: String,
    /// For how long.
    pub seconds: f64,
    /// The ranks that have submitted it.
    pub waiting: Vec<usize>,
    /// Those that have not.
    pub missing: Vec<usize>,
    /// The same as a sentence.
    pub summary: String,
}
