//! The `Fabric` trait, which makes the links between members on any kind of network.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mio::Registry;

use super::Transport;
use crate::plan::LinkSpeed;
use crate::sys::sockets::KeepWaiting;
use crate::wire::control::LinkAddress;
use crate::wire::fault::Fault;
use crate::wire::handshake::Secret;

/// Makes the links of one kind of network, and the transports that use them.
///
/// To set up links, members `listen` and exchange their addresses through the coordinator. Each
/// then calls `connect` for all its outgoing links, and `accept` once. These calls block. A method
/// that takes `keep_waiting` calls that function now and then, and gives up when the function
/// fails.
pub(crate) trait Fabric: Clone + Send + 'static {
    /// The handle on which incoming links are accepted. It serves any number of calls of `accept`.
    /// The listening stops once it and all links that it has accepted have been dropped.
    type Listener: Send;
    /// One link between two lanes. If its connection breaks, its transport makes that again.
    type Link: Send + 'static;

    /// The name of this kind of network in log lines, such as "TCP".
    const NAME: &str;

    /// Starts to listen. Returns the address that peers must pass to `connect`, and the listener.
    fn listen(&self, route: ControlRoute) -> Result<(LinkAddress, Self::Listener), Fault>;

    /// Connects to a listener, without waiting for that peer's `accept`. Before the link is used,
    /// this member must pass it to its own `accept`, which authenticates outgoing links too.
    fn connect(
        &self,
        address: &LinkAddress,
        timeout: Duration,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<Self::Link>;

    /// Accepts the expected links, and runs the handshakes on the accepted and the outgoing links.
    /// In a handshake, both ends prove that they know the job's token (shared
    /// secret). Returns the accepted links with their ids. Any other incoming connection is closed.
    ///
    /// A failure goes to `report` while all links are still open, since peers would report their
    /// closing as further failures.
    fn accept<E>(
        &self,
        handshakes: PeerHandshakes<'_, Self::Listener, Self::Link>,
        report: impl FnOnce(HandshakeFailure) -> E,
    ) -> Result<Vec<(usize, Self::Link)>, E>;

    /// Measures the rate and the round-trip time of a link, whose other end must call
    /// `answer_measurement`. The link cannot be used afterwards.
    fn measure(
        &self,
        link: &Self::Link,
        effort: Effort,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<LinkSpeed>;

    /// Answers a peer that calls `measure` on this link, and returns when the measurement is over.
    fn answer_measurement(
        &self,
        link: &Self::Link,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<()>;

    /// Makes a lane's transport, which has no links until some are attached. It registers its
    /// descriptors with `registry`, under `mio::Token`s up to `usize::MAX / 2`.
    fn transport(&self, registry: &Registry) -> io::Result<Box<dyn Transport>>;
}

/// The addresses over which members have reached the coordinator. By default, a member listens for
/// its peers on the same network.
#[derive(Clone, Copy)]
pub(crate) struct ControlRoute {
    /// This process's end of its connection to the coordinator.
    pub own_address: SocketAddr,
    /// The address at which other hosts reached the coordinator, if any did.
    pub coordinator_ip: Option<IpAddr>,
}

/// The arguments of `Fabric::accept`: the links that a member must accept, and those that it has
/// connected. Each link has an id, which tells the accepting end which link it is.
pub(crate) struct PeerHandshakes<'a, Listener, Link> {
    pub secret: Secret,
    /// The listener to accept links on. It may be `None` if there is no link to accept.
    pub listener: Option<&'a Listener>,
    /// The ids of the links to accept. A connecting peer sends its link's id in the handshake.
    pub expected: Vec<usize>,
    /// The links that this member has connected, each with the id to send in its handshake.
    pub outgoing: &'a [(usize, Link)],
    /// How long the authentication handshake on an outgoing link may take.
    pub timeout: Duration,
    pub keep_waiting: KeepWaiting<'a>,
}

/// Why `Fabric::accept` failed.
pub(crate) struct HandshakeFailure {
    /// The index in `PeerHandshakes::outgoing` of the link that failed, if the failure was on such
    /// a link.
    pub outgoing: Option<usize>,
    pub cause: io::Error,
}

impl From<io::Error> for HandshakeFailure {
    fn from(cause: io::Error) -> Self {
        Self { outgoing: None, cause }
    }
}

/// How long the measurement of a link's speed goes on. It sends test messages of doubling size,
/// until one has `block_bytes_max` bytes or takes at least the time `slow`.
#[derive(Clone, Copy)]
pub(crate) struct Effort {
    pub block_bytes_max: usize,
    /// The measurement stops at the first test message that takes at least this long, and at least
    /// several round trips.
    pub slow: Duration,
}

impl Effort {
    /// The measurement of a link's speed at start-up, which takes some 40 ms on a slow link, and
    /// less on a fast one.
    pub const BRIEF: Self = Self { block_bytes_max: 2 << 20, slow: Duration::from_millis(8) };

    /// The measurement of a link's speed by `byteps doctor`, which takes ten times as long as the
    /// measurement at start-up. That outlasts a switch's burst allowance and TCP's slow start.
    pub const THOROUGH: Self = Self { block_bytes_max: 64 << 20, slow: Duration::from_millis(80) };
}
