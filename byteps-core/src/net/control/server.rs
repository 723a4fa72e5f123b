//! The coordinator's sockets.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::net::SendFlags;

use crate::error::Error;
use crate::membership::coordinator::{ConnectionId, Coordinator, TICK};
use crate::net::authenticate::{self, STRANGERS_MAX};
use crate::net::discovery::DiscoverySocket;
use crate::sys::fork::CloseOnFork;
use crate::sys::sockets::is_transient;
use crate::trace::timeline::Origin;
use crate::wire::control::{self, HELLO_BYTES_MAX, MESSAGE_BYTES_MAX, Notice, Request};
use crate::wire::handshake::{Handshake, ListenerId, Secret};

const LISTENER: Token = Token(usize::MAX - 1);
const WAKER: Token = Token(usize::MAX - 2);
const DISCOVERY: Token = Token(usize::MAX - 3);

/// How long a connection may stay without joining.
const STRANGER_PATIENCE: Duration = Duration::from_secs(30);

/// The most that one turn accepts, so that a flood cannot keep heartbeats from being heard.
const ACCEPTS_MAX: usize = 32;

struct Client {
    stream: CloseOnFork<TcpStream>,
    /// Until it has proven the token.
    handshake: Option<Handshake>,
    accepted_at: Instant,
    received: Vec<u8>,
    unsent: Vec<u8>,
}

pub(crate) struct ControlServer {
    pub coordinator: Coordinator,
    poll: Poll,
    events: Events,
    listener: CloseOnFork<TcpListener>,
    discovery: DiscoverySocket,
    /// What callers must prove.
    secret: Secret,
    id: ListenerId,
    /// Whether the listener may have more.
    is_called: bool,
    clients: BTreeMap<ConnectionId, Client>,
    accepted: ConnectionId,
    refused: u64,
    ticked_at: Instant,
    origin: Origin,
}

impl ControlServer {
    /// The waker interrupts `turn`.
    pub fn new(
        listener: CloseOnFork<std::net::TcpListener>,
        discovery: DiscoverySocket,
        secret: Secret,
        id: ListenerId,
        coordinator: Coordinator,
    ) -> io::Result<(Self, Waker)> {
        let (poll, mut listener) = (Poll::new()?, listener.map(TcpListener::from_std));
        poll.registry().register(&mut *listener, LISTENER, Interest::READABLE)?;
        poll.registry().register(
            &mut SourceFd(&discovery.listener.as_raw_fd()),
            DISCOVERY,
            Interest::READABLE,
        )?;
        let waker = Waker::new(poll.registry(), WAKER)?;
        let server = Self {
            coordinator,
            poll,
            events: Events::with_capacity(256),
            listener,
            discovery,
            secret,
            id,
            is_called: false,
            clients: BTreeMap::new(),
            accepted: 0,
            refused: 0,
            ticked_at: Instant::now(),
            origin: Origin::now(),
        };
        Ok((server, waker))
    }

    /// Whether a member is still connected, and so may not have read its last notice.
    pub fn has_members(&self) -> bool {
        self.clients.keys().any(|&connection| self.coordinator.is_member(connection))
    }

    /// Waits up to a tick for something to happen, and deals with it. Call `send_notices` next.
    pub fn turn(&mut self) {
        // It can only be interrupted, and then there are no events.
        let _ = self
            .poll
            .poll(&mut self.events, Some(if self.is_called { Duration::ZERO } else { TICK }));
        let now = Instant::now();
        let ready: Vec<_> = self.events.iter().map(|event| event.token().0).collect();
        for connection in ready {
            if connection == DISCOVERY.0 {
                while self.discovery.answer() {}
            } else if self.serve(now, connection).is_none() {
                self.clients.remove(&connection);
                self.coordinator.handle_closed(now, connection);
            }
        }
        self.accept(now);
        if now - self.ticked_at >= TICK {
            self.ticked_at = now;
            self.coordinator.handle_tick(now);
            let is_late = |connection: &ConnectionId| {
                now - self.clients[connection].accepted_at >= STRANGER_PATIENCE
            };
            Vec::from_iter(self.strangers().filter(is_late))
                .iter()
                .for_each(|late| _ = self.clients.remove(late));
        }
    }

    /// Oldest first.
    fn strangers(&self) -> impl Iterator<Item = ConnectionId> {
        let is_known = |&one: &ConnectionId| {
            self.coordinator.is_member(one) || self.coordinator.is_observer(one)
        };
        self.clients.keys().copied().filter(move |one| !is_known(one))
    }

    /// Runs every turn, so that a connection refused for want of descriptors is tried again.
    fn accept(&mut self, now: Instant) {
        self.is_called = false;
        for _ in 0..ACCEPTS_MAX {
            let mut stream = match self.listener.accept() {
                Ok((stream, _)) => CloseOnFork::new(stream),
                Err(error) if is_transient(&error) => return,
                Err(error) => return self.handle_shortage(now, error),
            };
            self.accepted += 1;
            let (connection, interest) = (self.accepted, Interest::READABLE | Interest::WRITABLE);
            let registered =
                self.poll.registry().register(&mut *stream, Token(connection), interest);
            let ready = registered.and_then(|()| stream.set_nodelay(true));
            if let Ok(handshake) = ready.and_then(|()| authenticate::listener(self.secret, self.id))
            {
                let (handshake, received, unsent) = (Some(handshake), Vec::new(), Vec::new());
                self.clients.insert(
                    connection,
                    Client { stream, handshake, accepted_at: now, received, unsent },
                );
            }
            // A member that is turned out with the strangers tries again.
            let surplus = self.strangers().count() > STRANGERS_MAX + self.coordinator.vacancies();
            let oldest = self.strangers().next().filter(|_| surplus);
            oldest.map(|oldest| self.clients.remove(&oldest));
        }
        self.is_called = true;
    }

    /// Strangers make way. If there are none, a job that is still forming cannot be had.
    fn handle_shortage(&mut self, now: Instant, cause: io::Error) {
        if !matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
            return;
        }
        let oldest = self.strangers().next();
        match oldest {
            Some(oldest) if now - self.clients[&oldest].accepted_at >= 5 * TICK => {
                _ = self.clients.remove(&oldest)
            }
            None if self.coordinator.vacancies() > 0 && self.coordinator.outcome().is_none() => {
                let what =
                    "let all members join, since the coordinator needs a descriptor for each";
                self.coordinator.end(Err(Error::system(what)(cause)));
            }
            _ => {}
        }
    }

    /// `None` if the connection is finished.
    fn serve(&mut self, now: Instant, connection: ConnectionId) -> Option<()> {
        let client = self.clients.get_mut(&connection)?;
        if let Some(handshake) = &mut client.handshake {
            handshake.is_full = self.coordinator.is_running();
            let greeted = authenticate::advance(handshake, &*client.stream);
            if greeted.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied)
            {
                self.refused += 1;
                // While the job forms, it may be one of its own. Later it is a stranger.
                if !self.coordinator.is_running()
                    && 10_u64.pow(self.refused.ilog10()) == self.refused
                {
                    let from = client.stream.peer_addr().ok()?.ip().to_canonical();
                    crate::log::warning!(
                        "turned away {} caller(s) with another token, the last from {from}; if that is a \
                         process of this job, give all its processes the same secret in BYTEPS_TOKEN",
                        self.refused
                    );
                }
            }
            if greeted.ok()?.is_none() {
                return Some(());
            }
            client.handshake = None;
        }
        client.flush();
        let mut buffer = [0; 16 << 10];
        loop {
            match client.stream.read(&mut buffer) {
                Ok(count @ 1..) => client.received.extend(&buffer[..count]),
                Err(error) if is_transient(&error) => return Some(()),
                _ => return None,
            }
            loop {
                let is_member = self.coordinator.is_member(connection);
                let len_max = if is_member { MESSAGE_BYTES_MAX } else { HELLO_BYTES_MAX };
                let Some(request) = control::decode(&mut client.received, len_max).ok()? else {
                    break;
                };
                if let (true, &Request::Clock(asked_at)) = (is_member, &request) {
                    control::encode(&Notice::Clock(self.origin.read(asked_at)), &mut client.unsent);
                    client.flush();
                }
                self.coordinator.handle_request(now, connection, request);
                if !self.coordinator.is_member(connection)
                    && !self.coordinator.is_observer(connection)
                {
                    // It was refused. Let the refusal go out, and hear no more from it.
                    self.send_notices();
                    return None;
                }
            }
        }
    }

    pub fn send_notices(&mut self) {
        while let Some((connection, notice)) = self.coordinator.poll_notice() {
            if let Some(client) = self.clients.get_mut(&connection) {
                control::encode(&notice, &mut client.unsent);
                client.flush();
            }
        }
    }
}

impl Client {
    /// A failed write is left for the next read to find.
    fn flush(&mut self) {
        while !self.unsent.is_empty()
            && let Ok(count) = rustix::net::send(&*self.stream, &self.unsent, SendFlags::NOSIGNAL)
        {
            self.unsent.drain(..count);
        }
    }
}
