//! A link from when it is connected until a transport takes it over.

use std::cell::{Cell, Ref, RefCell};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::acceptor::IncomingCalls;
use super::tune;
use crate::net::authenticate;
use crate::net::peer_socket::PeerSocket;
use crate::net::resume::{Dial, DialTarget, is_refusal, round_trip_of};
use crate::sys::sockets::{KeepWaiting, connect_tcp, poll_readable};
use crate::wire::handshake::{ListenerId, Secret};

/// A link's first socket, and the way to get another.
pub(crate) struct NewLink {
    /// The socket, which `authenticate` replaces if it breaks during the handshake.
    socket: RefCell<PeerSocket>,
    end: End,
}

enum End {
    /// This member has called `address`. `target` is set once the link has been authenticated.
    Calling {
        address: SocketAddr,
        target: Cell<Option<DialTarget>>,
    },
    Accepting(IncomingCalls),
}

/// How one end of a link gets a new socket after a break.
pub(super) enum Reconnection {
    Call(DialTarget),
    Await(IncomingCalls),
}

impl NewLink {
    pub(in crate::net) fn connect(
        address: SocketAddr,
        timeout: Duration,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<Self> {
        let socket = RefCell::new(PeerSocket::new(connect_tcp(address, timeout, keep_waiting)?));
        Ok(Self { socket, end: End::Calling { address, target: Cell::new(None) } })
    }

    pub(in crate::net) fn accepted(socket: PeerSocket, calls: IncomingCalls) -> Self {
        Self { socket: RefCell::new(socket), end: End::Accepting(calls) }
    }

    fn socket(&self) -> Ref<'_, PeerSocket> {
        self.socket.borrow()
    }

    /// Runs the handshake of a link that this member has connected. If the connection breaks
    /// meanwhile, it is made again. It gives up when `keep_waiting` fails.
    pub(in crate::net) fn authenticate(
        &self,
        secret: Secret,
        id: usize,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<()> {
        let End::Calling { address, target: known_target } = &self.end else { return Ok(()) };
        let round_trip = round_trip_of(&self.socket()).unwrap_or_default();
        let target =
            DialTarget { address: *address, secret, listener: ListenerId::ANY, id, round_trip };
        known_target.set(Some(target));
        tune(&self.socket())?;
        let mut handshake = authenticate::caller(secret, target.listener, id)?;
        loop {
            match authenticate::advance(&mut handshake, &self.socket()) {
                Ok(Some(_)) => return Ok(()),
                Ok(None) => keep_waiting()?,
                Err(error) if is_refusal(&error) => return Err(error),
                Err(_) => break,
            }
            poll_readable([&*self.socket()].into_iter())?;
        }
        let mut dial = Dial::new(target, Instant::now());
        loop {
            if let Some(socket) = dial.advance(Instant::now())? {
                self.socket.replace(socket);
                return Ok(());
            }
            keep_waiting()?;
            poll_readable(dial.socket().into_iter())?;
        }
    }

    /// Returns the first socket, for a link that is not made again if it breaks.
    pub(in crate::net) fn into_socket(self) -> PeerSocket {
        self.socket.into_inner()
    }

    /// Takes the link apart. Fails if it is an outgoing link that has not been authenticated.
    pub(super) fn into_parts(self) -> io::Result<(PeerSocket, Reconnection)> {
        let reconnection = match self.end {
            End::Calling { target, .. } => {
                Reconnection::Call(target.get().ok_or(io::ErrorKind::InvalidInput)?)
            }
            End::Accepting(calls) => Reconnection::Await(calls),
        };
        Ok((self.socket.into_inner(), reconnection))
    }
}
