//! One attempt to get a hearing from the coordinator, before any thread serves the connection.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use crate::net::authenticate;
use crate::sys::fork::CloseOnFork;
use crate::sys::sockets::{self, send_all};
use crate::wire::control::{self, MESSAGE_BYTES_MAX, Notice, Request};
use crate::wire::handshake::{ListenerId, Secret};

/// A connection whose other end has proven the token.
pub(crate) struct ControlConnection {
    pub stream: CloseOnFork<TcpStream>,
}

impl ControlConnection {
    /// A listener that says nothing within `timeout` is `WouldBlock`.
    pub fn open(
        address: SocketAddr,
        secret: Secret,
        expected: ListenerId,
        timeout: Duration,
    ) -> io::Result<Self> {
        let socket = sockets::connect_tcp(address, timeout, &|| Ok(()))?;
        let (mut handshake, begun) = (authenticate::caller(secret, expected, 0)?, Instant::now());
        while authenticate::advance(&mut handshake, &socket)?.is_none() {
            if begun.elapsed() >= timeout {
                return Err(io::Error::new(
                    io::ErrorKind::WouldBlock,
                    "something listens there, but says nothing",
                ));
            }
            sockets::pause([&socket].into_iter())?;
        }
        socket.set_tcp_nodelay(true)?;
        Ok(Self { stream: socket.map(Into::into) })
    }

    pub fn send(&self, request: &Request) -> io::Result<()> {
        let mut bytes = Vec::new();
        control::encode(request, &mut bytes);
        send_all(&*self.stream, &bytes)
    }

    /// Reads one notice, and nothing beyond it. Silence for `timeout` is `WouldBlock`.
    pub fn receive(&self, timeout: Option<Duration>) -> io::Result<Notice> {
        self.stream.set_read_timeout(timeout)?;
        let (mut stream, mut len) = (&*self.stream, [0; 4]);
        stream.read_exact(&mut len)?;
        let mut bytes = len.to_vec();
        stream
            .take(u32::from_le_bytes(len).min(MESSAGE_BYTES_MAX as u32).into())
            .read_to_end(&mut bytes)?;
        let garbled = |_| {
            io::Error::new(io::ErrorKind::InvalidData, "another version of byteps answers there")
        };
        control::decode(&mut bytes, MESSAGE_BYTES_MAX)
            .map_err(garbled)?
            .ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}
