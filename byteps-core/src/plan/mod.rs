//! What every process works out alike, without asking: who is where, how a tensor is cut, and who
//! carries and owns each chunk. From that follows what an exchange costs.

pub mod cost;
mod lanes;
mod partition;
mod placement;
mod route;
mod signature;
mod view;

pub(crate) use lanes::{LANES_MAX, Peer};
pub(crate) use partition::{
    Key, NARROW_VALUE_CHUNK_BYTES_MAX, PARTS_MAX, Partition, chunk_bytes_for, stream_bytes,
};
pub(crate) use placement::{Roster, Stream};
pub(crate) use route::{Residence, Route, Topology, route};
pub(crate) use signature::{
    Action, NAME_BYTES_MAX, NAMES_MAX, Name, Rule, Signature, TENSOR_BYTES_MAX,
};
pub(crate) use view::View;

/// A process of the job: the ranks in order, then the servers.
pub(crate) type MemberId = usize;

/// What goes before each chunk on a link.
pub(crate) const HEADER_BYTES: usize = 64;
