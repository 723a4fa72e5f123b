//! The `Fabric`, which makes the links between members on different hosts.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::Registry;

use super::Transport;
use super::links::{Acceptor, Channel, LinkTransport, NewLink, measure, tune};
use super::rdma::Adapter;
use super::resume::{STALL_TIMEOUT, break_when_silent};
use crate::plan::LinkSpeed;
use crate::sys::sockets::KeepWaiting;
use crate::wire::control::LinkAddress;
use crate::wire::fault::Fault;
use crate::wire::handshake::Secret;

/// Makes links, and the transports that use them. Each link has a TCP connection. If there is an `adapter`,
/// that connection only sets up the RDMA that carries the link's bytes.
///
/// To set up links, members `listen` and exchange their addresses through the coordinator. Each
/// then calls `connect` for all its outgoing links, and `accept` once. These calls block. A method
/// that takes `keep_waiting` calls that function now and then, and gives up when the function
/// fails.
#[derive(Clone, Default)]
pub(crate) struct Fabric {
    /// The interface or the subnet to listen on, if the user has chosen one.
    pub interface: Option<String>,
    /// The name or address that peers are told to connect to, if it differs from the address that
    /// this member listens on.
    pub advertised: Option<String>,
    /// The ports that this member may listen on; `None` for any.
    pub ports: Option<RangeInclusive<u16>>,
    /// The heartbeat timeout. A link fails if its connection cannot be made again within this time,
    /// even if both ends still reach the coordinator.
    pub silence_max: Duration,
    pub adapter: Option<Arc<Adapter>>,
}

impl Fabric {
    /// Says for log lines what carries the links' bytes.
    pub fn describe(&self) -> String {
        self.adapter.as_ref().map_or("TCP".into(), |adapter| format!("RDMA on {}", adapter.port))
    }

    /// Starts to listen. Returns the address that peers must pass to `connect`, and the listener. That serves
    /// any number of calls of `accept`, and listens until it and all links that it has accepted are dropped.
    pub fn listen(&self, route: ControlRoute) -> Result<(LinkAddress, Acceptor), Fault> {
        let (address, listener) = self.bind(route)?;
        Ok((LinkAddress(address.to_string()), listener))
    }

    /// Connects to a listener, without waiting for that peer's `accept`. Before the link is used,
    /// this member must pass it to its own `accept`, which authenticates outgoing links too.
    pub fn connect(
        &self,
        address: &LinkAddress,
        timeout: Duration,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<NewLink> {
        NewLink::connect(address.0.parse().map_err(io::Error::other)?, timeout, keep_waiting)
    }

    /// Accepts the expected links, and runs the handshakes on the accepted and the outgoing links.
    /// In a handshake, both ends prove that they know the job's token (shared
    /// secret). Returns the accepted links with their ids. Any other incoming connection is closed.
    ///
    /// A failure goes to `report` while all links are still open, since peers would report their
    /// closing as further failures.
    pub fn accept<E>(
        &self,
        handshakes: PeerHandshakes<'_, Acceptor, NewLink>,
        report: impl FnOnce(HandshakeFailure) -> E,
    ) -> Result<Vec<(usize, NewLink)>, E> {
        let mut accepted = Vec::new();
        run_handshakes(handshakes, &mut accepted).map_err(report)?;
        Ok(accepted)
    }

    /// Measures the rate and the round-trip time of a link, whose other end must call
    /// `answer_measurement`.
    pub fn measure(
        &self,
        link: NewLink,
        effort: Effort,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<LinkSpeed> {
        measure::measure(self.open_for_measuring(link, keep_waiting)?, effort, keep_waiting)
    }

    /// Answers a peer that calls `measure` on this link, and returns when the measurement is over.
    pub fn answer_measurement(
        &self,
        link: NewLink,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<()> {
        measure::answer(self.open_for_measuring(link, keep_waiting)?, keep_waiting)
    }

    /// Returns the channel of a link that is measured. It is not replaced if it breaks.
    fn open_for_measuring(
        &self,
        link: NewLink,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<Channel> {
        let socket = link.into_socket();
        tune(&socket)?;
        // The socket's timeout is a little longer than the heartbeat timeout. Heartbeats must time
        // out first, since only they can tell a frozen process from a broken link.
        let timeout = self.silence_max.min(Duration::from_secs(10_000)) + STALL_TIMEOUT;
        break_when_silent(&socket, timeout)?;
        Channel::open(socket, self.adapter.as_ref(), keep_waiting)
    }

    /// Makes a lane's transport, which has no links until some are attached. It registers its
    /// descriptors with `registry`, under `mio::Token`s up to `usize::MAX / 2`.
    pub fn transport(&self, registry: &Registry) -> io::Result<Box<dyn Transport>> {
        Ok(Box::new(LinkTransport::new(registry, self.silence_max, self.adapter.clone())?))
    }
}

/// Authenticates the outgoing links, and moves the expected ones to `accepted`. The listener's thread
/// answers the peers meanwhile, so no two members wait for each other.
fn run_handshakes(
    handshakes: PeerHandshakes<'_, Acceptor, NewLink>,
    accepted: &mut Vec<(usize, NewLink)>,
) -> Result<(), HandshakeFailure> {
    let PeerHandshakes { secret, listener, expected, outgoing, timeout, keep_waiting } = handshakes;
    let listener = listener.filter(|_| !expected.is_empty());
    if let Some(listener) = listener {
        listener.expect(expected.len(), secret)?;
    }
    let begun = Instant::now();
    let is_in_time = || {
        keep_waiting()?;
        if begun.elapsed() > timeout { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
    };
    for (index, (id, link)) in outgoing.iter().enumerate() {
        link.authenticate(secret, *id, &is_in_time)
            .map_err(|cause| HandshakeFailure { outgoing: Some(index), cause })?;
    }
    for id in expected {
        let listener = listener.ok_or(io::Error::from(io::ErrorKind::InvalidInput))?;
        let (socket, calls) = listener.wait_for(id, keep_waiting)?;
        accepted.push((id, NewLink::accepted(socket, calls)));
    }
    Ok(())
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
