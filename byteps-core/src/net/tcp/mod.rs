//! Links over TCP: `listen` chooses the address, `measure` times a link, and `transport` moves
//! frames.

mod listen;
mod measure;
mod transport;

use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use mio::Registry;
use socket2::TcpKeepalive;

use self::transport::TcpTransport;
use super::fabric::{ControlRoute, Effort, Fabric, HandshakeFailure, Measurement, PeerHandshakes};
use super::{Transport, authenticate};
use crate::sys::sockets::{self, KeepWaiting, Socket};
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
    /// The heartbeat timeout. A link fails if its peer acknowledges nothing for about this long,
    /// even if both ends still reach the coordinator.
    pub silence_max: Duration,
}

impl Fabric for TcpFabric {
    type Listener = Socket;
    type Link = Socket;

    const NAME: &str = "TCP";

    fn listen(&self, route: ControlRoute) -> Result<(LinkAddress, Socket), Fault> {
        let (address, listener) = self.bind(route)?;
        Ok((LinkAddress(address.to_string()), listener))
    }

    fn connect(
        &self,
        address: &LinkAddress,
        timeout: Duration,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<Socket> {
        sockets::connect_tcp(address.0.parse().map_err(io::Error::other)?, timeout, keep_waiting)
    }

    fn accept<E>(
        &self,
        handshakes: PeerHandshakes<'_, Socket, Socket>,
        report: impl FnOnce(HandshakeFailure) -> E,
    ) -> Result<Vec<(usize, Socket)>, E> {
        authenticate::all_peers(handshakes, report)
    }

    fn measure(
        &self,
        link: &Socket,
        effort: Effort,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<Measurement> {
        tune(link, self.silence_max)?;
        measure::measure(link, effort, keep_waiting)
    }

    fn answer_measurement(&self, link: &Socket, keep_waiting: KeepWaiting<'_>) -> io::Result<()> {
        tune(link, self.silence_max)?;
        measure::answer(link, keep_waiting)
    }

    fn transport(&self, registry: &Registry) -> io::Result<Box<dyn Transport>> {
        Ok(Box::new(TcpTransport::new(registry, self.silence_max)?))
    }
}

/// Sets the options of a socket that carries tensors.
fn tune(socket: &socket2::Socket, silence_max: Duration) -> io::Result<()> {
    // Prefer CUBIC: transfers with BBR take up to five times as long on rate-limited links. Where
    // CUBIC is not allowed, the system's default stays.
    let _ = socket.set_tcp_congestion(b"cubic");
    socket.set_tcp_nodelay(true)?;
    // The socket's timeout is a little longer than the heartbeat timeout. Heartbeats must time out
    // first, since only they can tell a frozen process from a broken link.
    let limit = silence_max.min(Duration::from_secs(10_000)) + Duration::from_secs(2);
    let probes = TcpKeepalive::new().with_time(limit / 2).with_interval(Duration::from_secs(1));
    socket.set_tcp_keepalive(&probes)?;
    socket.set_tcp_user_timeout(Some(limit))
}
