//! RDMA over InfiniBand and RoCE, as a stream of bytes that takes the place of a link's TCP socket.
//!
//! A link still makes and authenticates its TCP connection. Over that, `pairing` connects two queue pairs.
//! From then on the frames go through a `stream`, and the socket only shows whether the peer is still there.
//! So framing, acknowledgements and reconnection are those of every link.
//!
//! `sys` and `library` bind libibverbs. `ports` and `nearness` choose the port that `adapter` opens.

mod adapter;
#[cfg(test)]
mod layout_tests;
mod library;
mod nearness;
mod pairing;
mod ports;
mod queue_pair;
mod stream;
mod sys;

use std::path::Path;
use std::{env, fmt, io};

pub(crate) use self::adapter::{Adapter, LocalKey};
use self::nearness::Position;
pub(crate) use self::pairing::Pairing;
pub use self::ports::{Gid, Port};
pub(crate) use self::stream::RdmaStream;
use crate::error::ErrorKind;
use crate::wire::fault::Fault;

/// The user's settings for RDMA.
#[derive(Clone, Debug, Default)]
pub(crate) struct RdmaSettings {
    pub is_on: bool,
    /// The adapters or ports to choose from, with commas between them. `None` allows all.
    pub devices: Option<String>,
    pub gid_index: Option<u8>,
    pub traffic_class: u8,
}

/// Which of its machine's processes this one is.
#[derive(Clone, Copy)]
pub(crate) struct LocalProcess<'a> {
    /// The process's number among those of the job on this machine.
    pub index: usize,
    pub is_rank: bool,
    /// The processors that the process may run on.
    pub processors: &'a [u16],
}

/// Returns the port that `process` uses for RDMA. The error says why there is none.
pub(crate) fn choose_port(
    settings: &RdmaSettings,
    process: LocalProcess<'_>,
) -> Result<Port, String> {
    let LocalProcess { index, is_rank, processors } = process;
    let visible_gpus = env::var("CUDA_VISIBLE_DEVICES").ok();
    let local_rank = is_rank.then_some(index);
    let position = Position::new(Path::new("/"), visible_gpus.as_deref(), local_rank, processors);
    let ports = ports::list(settings.gid_index)?;
    ports::choose(&ports, settings, index, |port| position.nearness_of(&port.device))
}

/// An error that is this process's own, such as a refused registration. Reconnecting would not mend it.
#[derive(Debug)]
struct Unusable(String);

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot use RDMA: {}", self.0)
    }
}

impl std::error::Error for Unusable {}

impl From<Unusable> for io::Error {
    fn from(unusable: Unusable) -> Self {
        Self::other(unusable)
    }
}

impl From<&Unusable> for Fault {
    fn from(unusable: &Unusable) -> Self {
        Self::Failed { kind: ErrorKind::System, what: unusable.to_string() }
    }
}

/// Returns the fault for an error that lies with this process's use of RDMA, and not with a link.
pub(crate) fn own_fault(error: &io::Error) -> Option<Fault> {
    error.get_ref()?.downcast_ref::<Unusable>().map(Fault::from)
}
