//! What every process works out alike, without asking: who is where, how a tensor is cut, and who
//! carries and owns each chunk.

mod partition;
mod placement;
mod signature;

pub(crate) use partition::{Key, PARTS_MAX, Partition};
pub(crate) use placement::Roster;
pub(crate) use signature::{Name, Rule, Signature, TENSOR_BYTES_MAX};

/// A process of the job: the ranks in order, then the servers.
pub(crate) type MemberId = usize;
