//! What every process computes for itself, with the same result: which members share a host, how a
//! tensor is cut into chunks, who carries and owns each chunk, and which route an operation takes.
//! The module `cost` uses these to predict how long an all-reduce takes.

mod copies;
pub mod cost;
mod lanes;
mod network;
mod partition;
mod placement;
mod route;
mod scope;
mod shares;
mod signature;
mod view;

pub(crate) use copies::CopyId;
pub(crate) use lanes::{LANES_MAX, Peer};
pub use network::LONG_ROUND_TRIP;
pub(crate) use network::{LinkSpeed, Probe};
pub(crate) use partition::{
    Key, NARROW_VALUE_CHUNK_BYTES_MAX, PARTS_MAX, Partition, USUAL_CHUNK_BYTES_MAX,
    chunk_bytes_for, stream_bytes,
};
pub(crate) use placement::{Placement, Roster, TensorStream};
pub(crate) use route::{Residence, Route, Topology, route};
pub(crate) use scope::Scope;
pub(crate) use signature::{
    Action, NAME_BYTES_MAX, NAMES_MAX, Name, Participants, Rule, Signature, TENSOR_BYTES_MAX,
};
pub(crate) use view::{View, Views, WHOLE_JOB};

/// The index of a *member*, which is a rank or a server. The ranks come first, in order.
pub(crate) type MemberId = usize;

/// The size of the header that goes before each chunk on a link.
pub(crate) const HEADER_BYTES: usize = 64;
