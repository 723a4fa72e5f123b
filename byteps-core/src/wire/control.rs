//! The messages between a member and the coordinator. No tensor data is among them.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::fault::Fault;
use super::status::{HeartbeatCounters, Snapshot, StallReport, Status};
use crate::error::Error;
use crate::log::Text;
use crate::plan::{MemberId, Name};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The longest message from a process that has proven the token but not joined, and from one that has.
pub(crate) const HELLO_BYTES_MAX: usize = 16 << 10;
pub(crate) const MESSAGE_BYTES_MAX: usize = 256 << 20;

/// What a process tells the others about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    /// `None` for a server.
    pub rank: Option<usize>,
    pub hostname: String,
    pub pid: u32,
    pub host_id: String,
    /// Identifies the running kernel.
    pub machine: String,
    /// The processors that it may run on.
    pub processors: Vec<u16>,
    /// How many of them it can keep busy, under its CPU quota.
    pub cores: usize,
    /// `None` unless the user has chosen.
    pub lanes: Option<usize>,
    /// Names its abstract Unix socket.
    pub local_socket: u128,
    pub runs_coordinator: bool,
    /// Where it reached the coordinator, unless that was on loopback.
    pub coordinator_ip: Option<IpAddr>,
}

/// A member, as messages name it: `rank 3 (host node7, pid 4242)`.
pub(crate) struct Who<'a> {
    pub member: MemberId,
    pub ranks: usize,
    pub profile: Option<&'a PeerInfo>,
}

impl fmt::Display for Who<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.member.checked_sub(self.ranks) {
            None => write!(f, "rank {}", self.member)?,
            Some(server) => write!(f, "server {server}")?,
        }
        self.profile.map_or(Ok(()), |profile| write!(f, " ({profile})"))
    }
}

impl fmt::Display for PeerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}", Text(&self.hostname))?;
        if !self.host_id.is_empty() {
            write!(f, "/{}", Text(&self.host_id))?;
        }
        write!(f, ", pid {}", self.pid)
    }
}

/// The settings that all ranks must share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SharedConfig {
    pub ranks: usize,
    pub servers: usize,
    /// `None` leaves it to the link.
    pub chunk_bytes: Option<usize>,
    pub min_compress_bytes: usize,
}

/// What rank 0 has found out about the job's links, and made of it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LinkSettings {
    /// In bytes a second; zero in a job of one host.
    pub rate: f64,
    pub chunk_bytes: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub version: String,
    /// `None` from a server, which takes the ranks' settings.
    pub config: Option<SharedConfig>,
    pub heartbeat_timeout: Duration,
    pub info: PeerInfo,
}

/// Where a member listens for its peers, as text that only the fabric which wrote it can interpret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LinkAddress(pub String);

impl fmt::Display for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Text(&self.0).fmt(f)
    }
}

/// What each member says in one of the start-up rounds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum RoundAnswer {
    /// The lowest member that it can share memory with.
    Leader(MemberId),
    /// Where it accepts its peers, if it has any.
    Address(Option<LinkAddress>),
    /// Only that of rank 0 counts.
    Link(LinkSettings),
    Connected,
}

/// A name's key, and where its first chunk lies in the stream that `Roster::place` deals out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Declaration {
    pub key: u32,
    pub position: u64,
}

/// How many operations a rank submitted under each declared key, in order of key.
pub(crate) type Rounds = Vec<(u32, u64)>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Request {
    Hello(Box<Hello>),
    /// In place of a hello, from a launcher or `byteps status`, with its version. It then hears how
    /// the job ends, and may send the next two.
    Observe(String),
    Status,
    Abort(Error),
    Heartbeat(HeartbeatCounters),
    StallReport(StallReport),
    Snapshot(Box<Snapshot>),
    Answer(RoundAnswer),
    /// Names, each with its size in bytes.
    Declare(Vec<(Name, u64)>),
    Fault(Fault),
    /// The rank will submit nothing more.
    Leaving(Rounds),
    /// All that it submitted has finished.
    Drained,
    /// Asks for the coordinator's time, and gives the member's.
    Clock(i64),
    /// The rank must reach owners that are not among its peers.
    Links,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub member: MemberId,
    pub shape: SharedConfig,
    /// Tells this job from others with the same token.
    pub salt: u128,
    pub profiles: Vec<PeerInfo>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The job's verdict, or the refusal of a process that does not belong to it.
    Verdict(Error),
    /// Answers a hello that may be sent again later, and says why.
    Later(Delay),
    Heartbeat,
    /// Asks for a snapshot, with its number and the keys to count.
    Survey(u64, Vec<u32>),
    /// For the member's log.
    Warning(String),
    Status(Box<Status>),
    Welcome(Welcome),
    /// Every member's answer in a start-up round.
    Answers(Vec<RoundAnswer>),
    /// Answers a `Declare`, in its order.
    Declared(Vec<Declaration>),
    /// The first rank to leave. No one can complete more than it submitted.
    Left(MemberId, Rounds),
    /// Every rank has left.
    Finish,
    Clock(ClockReading),
    /// Every rank is to be connected to every owner, in one more round of addresses.
    Links,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Delay {
    /// The job has finished, and no next one has begun.
    Finished,
    /// The size of the job comes from its first rank, which has yet to join.
    Unsized,
}

/// Times are in nanoseconds: `asked_at` on the member's clock, the others on the coordinator's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ClockReading {
    pub asked_at: i64,
    pub read_at: i64,
    /// When the coordinator started.
    pub origin: i64,
    /// The same moment since 1970, which tells a job's timelines from those of an earlier one.
    pub job: u64,
}

/// Appends a message: its length in four bytes, then its postcard encoding.
pub(crate) fn encode(message: &impl Serialize, into: &mut Vec<u8>) {
    let body = postcard::to_stdvec(message).expect("messages hold only plain data");
    into.extend((body.len() as u32).to_le_bytes());
    into.extend(body);
}

/// Bytes that are not a message.
#[derive(Debug)]
pub(crate) struct Garbled;

/// Removes the first message from `bytes`, if all of it is there.
pub(crate) fn decode<T: DeserializeOwned>(
    bytes: &mut Vec<u8>,
    len_max: usize,
) -> Result<Option<T>, Garbled> {
    let Some((len, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let len = u32::from_le_bytes(*len) as usize;
    if len > len_max {
        return Err(Garbled);
    }
    let Some(body) = rest.get(..len) else { return Ok(None) };
    let message = postcard::from_bytes(body).map_err(|_| Garbled)?;
    bytes.drain(..4 + len);
    Ok(Some(message))
}
