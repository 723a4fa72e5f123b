//! The messages between a member and the coordinator. No tensor data is among them.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::election::{Contact, NodeId, OnLoss, ViewPlan, VoteLogPlace};
use super::fault::Fault;
use super::status::{HeartbeatCounters, Snapshot, StallReport, Status};
use crate::error::{Error, Result};
use crate::log::Text;
use crate::plan::{MemberId, Name, Probe};

/// The version string that all processes of a job must agree on. Raise the protocol's number with
/// any change to a message or a frame, so that two builds of one crate version refuse each other
/// with an error that names both strings.
pub(crate) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 8)");

/// The most bytes in a message from a process that has proven that it knows the job's token, but
/// has not joined.
pub(crate) const HELLO_BYTES_MAX: usize = 16 << 10;
/// The most bytes in a message from a member or from the coordinator.
pub(crate) const MESSAGE_BYTES_MAX: usize = 256 << 20;

/// What a process tells the others about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    /// The process's rank, or `None` for a server.
    pub rank: Option<usize>,
    pub node: NodeId,
    /// The record of votes that the process offers its host, if it has a policy for losses.
    pub vote_log: Option<VoteLogPlace>,
    pub hostname: String,
    pub pid: u32,
    pub host_id: String,
    /// The boot id of the running kernel, which all processes on one machine share.
    pub machine: String,
    /// The processors that the process may run on, sorted.
    pub processors: Vec<u16>,
    /// How many of its `processors` the process can keep busy, under its CPU quota.
    pub cores: usize,
    /// The process's number of lanes, if the user has set it.
    pub lanes: Option<usize>,
    pub encrypts: bool,
    pub uses_rdma: bool,
    /// The random name of the process's abstract Unix socket, at which the other ranks of its host
    /// reach it.
    pub local_socket: u128,
    pub runs_coordinator: bool,
    /// The address at which the process reached the coordinator, unless that was on loopback.
    pub coordinator_ip: Option<IpAddr>,
}

/// Displays a member as messages name it: `rank 3 (host node7, pid 4242)`.
pub(crate) struct Who<'a> {
    pub member: MemberId,
    pub ranks: usize,
    pub info: Option<&'a PeerInfo>,
}

impl fmt::Display for Who<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.member.checked_sub(self.ranks) {
            None => write!(f, "rank {}", self.member)?,
            Some(server) => write!(f, "server {server}")?,
        }
        self.info.map_or(Ok(()), |info| write!(f, " ({info})"))
    }
}

/// Returns the value of `BYTEPS_TRANSPORT`.
pub(crate) fn transport_name(uses_rdma: bool) -> &'static str {
    if uses_rdma { "rdma" } else { "tcp" }
}

impl PeerInfo {
    /// The name of the process's host, with its `BYTEPS_HOST_ID` if it has one.
    pub fn host_name(&self) -> String {
        let separator = if self.host_id.is_empty() { "" } else { "/" };
        format!("{}{separator}{}", self.hostname, self.host_id)
    }
}

impl fmt::Display for PeerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}, pid {}", Text(&self.host_name()), self.pid)
    }
}

/// The settings that all ranks must share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SharedConfig {
    pub ranks: usize,
    pub servers: usize,
    /// The chunk size, or `None` to choose it by the measured rate of a link.
    pub chunk_bytes: Option<usize>,
    pub min_compress_bytes: usize,
    pub on_loss: OnLoss,
    /// The fewest ranks that may make a step.
    pub ranks_min: usize,
}

/// A process's request to join the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub version: String,
    /// The settings of a rank. A server sends `None`, and takes the ranks' settings.
    pub config: Option<SharedConfig>,
    pub heartbeat_timeout: Duration,
    pub info: PeerInfo,
}

/// Where a member listens for its peers, as the text of a socket address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LinkAddress(pub String);

impl fmt::Display for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Text(&self.0).fmt(f)
    }
}

/// One member's part of a start-up round, which is an all-gather through the coordinator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum RoundAnswer {
    /// The lowest-numbered member that the sender can share memory with, which is its host's
    /// leader.
    Leader(MemberId),
    /// Where the sender listens for connections from other members, if any will connect to it.
    Address(Option<LinkAddress>),
    /// The links that the sender has measured.
    Links(Vec<Probe>),
    /// The sender has connected to its peers and built its engine. If the job has a policy for losses,
    /// it says how the others reach it between views.
    Connected { contact: Option<Box<Contact>>, chunk_bytes: usize },
}

/// What the coordinator assigns to a tensor's name: its number, and the position of its first chunk
/// when all tensors are laid end to end. `Roster::place` finds a chunk's owner from its position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Declaration {
    pub key: u32,
    pub position: u64,
}

/// How many collective operations a rank submitted on each name that all ranks use, as pairs of the
/// name's number and the count, sorted by number.
pub(crate) type Rounds = Vec<(u32, u64)>;

/// A message to the coordinator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Request {
    Hello(Box<Hello>),
    /// Sent in place of `Hello` by a launcher or `byteps status`, with its version. This observer
    /// is then told how the job ends, and may send `Status` and `Abort`.
    Observe(String),
    /// Asks for the job's status.
    Status,
    /// Ends the job with this verdict.
    Abort(Error),
    Heartbeat(HeartbeatCounters),
    StallReport(StallReport),
    /// Says what the member waits for, in answer to a `Notice::Probe`.
    Snapshot(Box<Snapshot>),
    Answer(RoundAnswer),
    /// Asks the coordinator to number these tensor names. Each name comes with its tensor's size in
    /// bytes.
    Declare(Vec<(Name, u64)>),
    Fault(Fault),
    /// The rank is shutting down, and says how many collective operations it has submitted on each
    /// name. It will submit no more.
    Leaving(Rounds),
    /// The rank has shut down, and all operations that it submitted have finished.
    Drained,
    /// Asks for the coordinator's time, and gives the member's own in nanoseconds.
    Clock(i64),
    /// Asks for links to these members, which start-up did not make.
    Link(Vec<MemberId>),
    /// Answers a `Notice::Accept`: the sender waits for these members' links at this address.
    Listening(Vec<MemberId>, LinkAddress),
    /// The sender has all it needs for the operations of the group `number`. If it leads several of
    /// the group's ranks on a host, `memory_at` is where their shared memory lies in its arena.
    GroupReady {
        number: u32,
        memory_at: Option<u64>,
    },
    /// The sender will start no more operations in the group with this number, and has none left.
    GroupLeft(u32),
    /// Says which view a job that survives losses has now, and how the job has ended if it has.
    Signpost(Box<ViewPlan>, Option<Result<()>>),
    /// Asks for the latest view that the coordinator has been told of.
    Locate,
}

/// What the coordinator tells each member once all have joined.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Welcome {
    /// The id of the member that gets this message.
    pub member: MemberId,
    pub config: SharedConfig,
    /// A random number that distinguishes this job from others with the same token.
    pub salt: u128,
    /// What each member has said about itself.
    pub infos: Vec<PeerInfo>,
}

/// A message from the coordinator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The job's verdict, or the refusal of a process that does not belong to it.
    Verdict(Error),
    /// Tells a process that it cannot join yet, and why. It should send its `Hello` again later.
    Later(RetryReason),
    Heartbeat,
    /// Asks the member what it waits for, which it answers with a `Snapshot`. The fields are this
    /// request's sequence number, and the numbers of the names whose submitted operations the
    /// member must count.
    Probe(u64, Vec<u32>),
    /// A warning for the member to log.
    Warning(String),
    Status(Box<Status>),
    Welcome(Welcome),
    /// The result of one start-up round (an all-gather through the coordinator): every member's
    /// part.
    Answers(Vec<RoundAnswer>),
    /// Answers a `Request::Declare`: the number and the placement of each of its tensor names, in
    /// the same order.
    Declared(Vec<Declaration>),
    /// Names the first rank to shut down, and how many collective operations it had submitted on
    /// each name. No rank can complete more than that many.
    Left(MemberId, Rounds),
    /// Every rank has shut down, and the job has ended without a verdict.
    Finish,
    Clock(ClockReading),
    /// Tells a member to listen for the links of these higher members.
    Accept(Vec<MemberId>),
    /// Tells a member to make its links to this lower member, which listens at this address.
    Connect(MemberId, LinkAddress),
    /// All ranks of a group are ready. `memory_at` has what each said in `Request::GroupReady`.
    GroupFormed {
        number: u32,
        memory_at: Vec<Option<u64>>,
    },
    /// All ranks have left the group with this number, so its memory can be freed.
    GroupEnded(u32),
    /// Answers a `Request::Signpost` or `Request::Locate` with the job's latest known view.
    Signpost(Option<Box<ViewPlan>>),
}

/// Why a process cannot join yet.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum RetryReason {
    /// The job has finished, and the coordinator has not begun another job.
    Finished,
    /// The coordinator learns the job's size from the first rank that joins, and none has joined
    /// yet.
    SizeUnknown,
}

/// The coordinator's answer to `Request::Clock`. Times are in nanoseconds: `asked_at` on the
/// member's clock, and the others on the coordinator's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ClockReading {
    pub asked_at: i64,
    pub read_at: i64,
    /// When the coordinator started.
    pub origin: i64,
    /// When the coordinator started, counted from 1970. It serves as the job's id, which
    /// distinguishes this job's timeline files from those of an earlier job.
    pub job: u64,
}

/// Appends a message: its length in four bytes, then its postcard encoding.
pub(crate) fn encode(message: &impl Serialize, into: &mut Vec<u8>) {
    let body = postcard::to_stdvec(message).expect("messages hold only plain data");
    into.extend((body.len() as u32).to_le_bytes());
    into.extend(body);
}

/// The error for bytes that are too long for a message, or cannot be decoded as one.
#[derive(Debug)]
pub(crate) struct MalformedMessage;

/// Removes the first message from `bytes` and returns it, or returns `None` if some of it has yet
/// to arrive.
pub(crate) fn decode<T: DeserializeOwned>(
    bytes: &mut Vec<u8>,
    len_max: usize,
) -> Result<Option<T>, MalformedMessage> {
    let Some((len, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let len = u32::from_le_bytes(*len) as usize;
    if len > len_max {
        return Err(MalformedMessage);
    }
    let Some(body) = rest.get(..len) else { return Ok(None) };
    let message = postcard::from_bytes(body).map_err(|_| MalformedMessage)?;
    bytes.drain(..4 + len);
    Ok(Some(message))
}
