//! Links over TCP: `listen` chooses the address, `acceptor` and `link` make links, `measure` times
//! one, and `transport` moves frames. `connection` and `outbox` let a link outlive its socket.

mod acceptor;
mod connection;
mod link;
mod listen;
mod measure;
mod outbox;
mod ticker;
mod transport;

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

pub(crate) use self::acceptor::Acceptor;
use self::link::NewLink;
use self::transport::TcpTransport;
use super::Transport;
use super::fabric::{ControlRoute, Effort, Fabric, HandshakeFailure, PeerHandshakes};
use super::resume::{STALL_TIMEOUT, break_when_silent, round_trip_of};
use crate::plan::{LONG_ROUND_TRIP, LinkSpeed};
use crate::sys::sockets::{KeepWaiting, Socket};
use crate::wire::control::LinkAddress;
use crate::wire::fault::Fault;

/// Makes links over TCP. Its `LinkAddress`es are socket addresses, as text.
#[derive(Clone, Default)]
pub(crate) struct TcpFabric {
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
}

impl Fabric for TcpFabric {
    type Listener = Acceptor;
    type Link = NewLink;

    const NAME: &str = "TCP";

    fn listen(&self, route: ControlRoute) -> Result<(LinkAddress, Acceptor), Fault> {
        let (address, listener) = self.bind(route)?;
        Ok((LinkAddress(address.to_string()), listener))
    }

    fn connect(
        &self,
        address: &LinkAddress,
        timeout: Duration,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<NewLink> {
        NewLink::connect(address.0.parse().map_err(io::Error::other)?, timeout, keep_waiting)
    }

    fn accept<E>(
        &self,
        handshakes: PeerHandshakes<'_, Acceptor, NewLink>,
        report: impl FnOnce(HandshakeFailure) -> E,
    ) -> Result<Vec<(usize, NewLink)>, E> {
        let mut accepted = Vec::new();
        run_handshakes(handshakes, &mut accepted).map_err(report)?;
        Ok(accepted)
    }

    fn measure(
        &self,
        link: &NewLink,
        effort: Effort,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<LinkSpeed> {
        self.tune_for_measuring(&link.socket())?;
        measure::measure(&link.socket(), effort, keep_waiting)
    }

    fn answer_measurement(&self, link: &NewLink, keep_waiting: KeepWaiting<'_>) -> io::Result<()> {
        self.tune_for_measuring(&link.socket())?;
        measure::answer(&link.socket(), keep_waiting)
    }

    fn transport(&self, registry: &Registry) -> io::Result<Box<dyn Transport>> {
        Ok(Box::new(TcpTransport::new(registry, self.silence_max)?))
    }
}

impl TcpFabric {
    /// Sets the options of a socket that is measured, and is not replaced if it breaks.
    fn tune_for_measuring(&self, socket: &Socket) -> io::Result<()> {
        tune(socket)?;
        // The socket's timeout is a little longer than the heartbeat timeout. Heartbeats must time
        // out first, since only they can tell a frozen process from a broken link.
        break_when_silent(socket, self.silence_max.min(Duration::from_secs(10_000)) + STALL_TIMEOUT)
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

/// Sets the options of a socket that carries tensors.
fn tune(socket: &Socket) -> io::Result<()> {
    // On a short link, transfers with BBR take up to five times as long as with CUBIC if the rate is
    // limited. On a long one, CUBIC slows to a crawl at the smallest loss. Where the better one is not
    // allowed, the system's default stays.
    let is_long = round_trip_of(socket).is_some_and(|round_trip| round_trip >= LONG_ROUND_TRIP);
    let _ = socket.set_tcp_congestion(if is_long { b"bbr" } else { b"cubic" });
    break_when_silent(socket, STALL_TIMEOUT)
}

/// Has `registry` report under `token` when a descriptor becomes readable or writable, unless it
/// already does.
fn watch(registry: &Registry, source: &Socket, token: Token) -> io::Result<()> {
    let interest = Interest::READABLE | Interest::WRITABLE;
    match registry.register(&mut SourceFd(&source.as_raw_fd()), token, interest) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        registered => registered,
    }
}
