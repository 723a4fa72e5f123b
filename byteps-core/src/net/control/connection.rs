//! A blocking connection to the coordinator, which a process uses directly until the heartbeat and
//! reading threads of a `ControlLink` take it over.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::caller::{CallerId, Purpose};
use crate::net::authenticate;
use crate::net::peer_socket::{PeerSocket, give_up_after};
use crate::net::resume::{DialTarget, round_trip_of};
use crate::sys::sockets::{self, KeepWaiting};
use crate::wire::control::{self, MESSAGE_BYTES_MAX, Notice, Request};
use crate::wire::handshake::{ListenerId, Secret};

/// An authenticated connection to the coordinator: both ends have proven that they know the job's
/// token (shared secret).
pub(crate) struct ControlConnection {
    pub socket: PeerSocket,
    /// How this connection was made.
    target: DialTarget,
    sent: AtomicU64,
    received: AtomicU64,
}

impl ControlConnection {
    /// Connects to `address` and runs the authentication handshake. The error's kind is
    /// `WouldBlock` if the listener says nothing within `timeout`.
    pub fn open(
        address: SocketAddr,
        secret: Secret,
        expected: ListenerId,
        timeout: Duration,
    ) -> io::Result<Self> {
        let socket = PeerSocket::new(sockets::connect_tcp(address, timeout, &|| Ok(()))?);
        let own_port = socket.local_addr()?.as_socket().map_or(0, |own| own.port());
        let id = CallerId::new(own_port)?.encode();
        let mut handshake = authenticate::caller(secret, expected, id)?;
        let is_in_time = give_up_after(timeout, io::ErrorKind::WouldBlock);
        let silence = |cause: io::Error| {
            io::Error::new(cause.kind(), "something listens there, but says nothing")
        };
        authenticate::run(&mut handshake, &socket, &|| is_in_time().map_err(silence))?;
        let round_trip = round_trip_of(&socket).unwrap_or_default();
        let target = DialTarget { address, secret, listener: expected, id, round_trip };
        let (sent, received) = Default::default();
        Ok(Self { socket, target, sent, received })
    }

    /// The address at which this connection has reached the coordinator.
    pub fn address(&self) -> SocketAddr {
        self.target.address
    }

    /// The coordinator's IP address, as the kernel has routed the connection.
    pub fn reached_at(&self) -> io::Result<IpAddr> {
        Ok(self.socket.peer_addr()?.as_socket().unwrap_or(self.target.address).ip())
    }

    /// This process's end of the connection.
    pub fn own_address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()?.as_socket().ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    /// Returns how to make a further connection of the same session.
    pub(super) fn target_for(&self, purpose: Purpose) -> DialTarget {
        let id = CallerId { purpose, ..CallerId::decode(self.target.id) }.encode();
        DialTarget { id, ..self.target }
    }

    pub(super) fn bytes_sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    pub(super) fn bytes_received(&self) -> u64 {
        self.received.load(Relaxed)
    }

    pub fn send(&self, request: &Request) -> io::Result<()> {
        let mut bytes = Vec::new();
        control::encode(request, &mut bytes);
        self.sent.fetch_add(bytes.len() as u64, Relaxed);
        self.socket.send_all(&bytes, &|| Ok(()))
    }

    /// Reads one message from the coordinator, and no byte beyond it. The error's kind is
    /// `WouldBlock` if nothing comes within `timeout`.
    pub fn receive(&self, timeout: Option<Duration>) -> io::Result<Notice> {
        let is_in_time = give_up_after(timeout.unwrap_or(Duration::MAX), io::ErrorKind::WouldBlock);
        let mut bytes = read_message(&self.socket, &is_in_time)?;
        self.received.fetch_add(bytes.len() as u64, Relaxed);
        let garbled = |_| {
            io::Error::new(io::ErrorKind::InvalidData, "another version of byteps answers there")
        };
        control::decode(&mut bytes, MESSAGE_BYTES_MAX)
            .map_err(garbled)?
            .ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

/// Reads one message with the length before it, and no byte beyond it.
pub(crate) fn read_message(
    socket: &PeerSocket,
    keep_waiting: KeepWaiting<'_>,
) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    socket.receive_all(&mut len, keep_waiting)?;
    let mut bytes = vec![0; len.len() + (u32::from_le_bytes(len) as usize).min(MESSAGE_BYTES_MAX)];
    let (front, message) = bytes.split_at_mut(len.len());
    front.copy_from_slice(&len);
    socket.receive_all(message, keep_waiting).map(|()| bytes)
}
