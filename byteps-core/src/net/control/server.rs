//! The coordinator's sockets. They pass each incoming `Request` to the `Coordinator` state machine,
//! and send out its `Notice`s.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};

use super::caller::{CallerId, Purpose};
use super::client::Client;
use super::stream::{self, Item, NO_POSITION};
use crate::error::Error;
use crate::membership::coordinator::{ConnectionId, Coordinator, TICK};
use crate::net::authenticate::{self, UNADMITTED_MAX};
use crate::net::discovery::DiscoverySocket;
use crate::net::peer_socket::PeerSocket;
use crate::net::resume::PositionExchange;
use crate::sys::fork::CloseOnFork;
use crate::sys::sockets::is_transient;
use crate::trace::timeline::TimeZero;
use crate::wire::control::{HELLO_BYTES_MAX, MESSAGE_BYTES_MAX, Notice, Request};
use crate::wire::fault::Fault;
use crate::wire::handshake::{ListenerId, Secret};

const LISTENER: Token = Token(usize::MAX - 1);
const WAKER: Token = Token(usize::MAX - 2);
const DISCOVERY: Token = Token(usize::MAX - 3);

/// How long a connection may stay open without being admitted as a member, a launcher or
/// `byteps status`.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(30);

/// The most connections that one iteration of the event loop accepts, so that a flood of them
/// cannot keep heartbeats from being read.
const ACCEPTS_MAX: usize = 32;

/// For how long a member's report of a lost link counts against members that have probably died.
const LINK_LOSS_MEMORY: Duration = Duration::from_secs(1);

const READ_AND_WRITE: Interest = Interest::READABLE.add(Interest::WRITABLE);

/// A `Coordinator` with its listener and connections. To run it, call `turn` (one iteration of the
/// event loop) and `send_notices` in a loop.
pub(crate) struct ControlServer {
    pub coordinator: Coordinator,
    poll: Poll,
    events: Events,
    listener: CloseOnFork<TcpListener>,
    discovery: DiscoverySocket,
    /// The secret that a connecting process must prove that it knows.
    secret: Secret,
    id: ListenerId,
    /// Whether the last `accept` stopped at `ACCEPTS_MAX`, so that more connections may be waiting
    /// at the listener.
    has_backlog: bool,
    /// The sessions, each under the id of its first connection. That is also the token of all its
    /// later sockets, so the `Coordinator` never learns of a reconnection.
    clients: BTreeMap<ConnectionId, Client>,
    /// When a member last reported a link that it could not make again.
    link_lost_at: Option<Instant>,
    /// How many connections have been accepted, which is also the newest one's `ConnectionId`.
    accepted: ConnectionId,
    /// How many connections have failed authentication, as with a wrong token (shared secret).
    refused: u64,
    ticked_at: Instant,
    /// The coordinator's start, which is time zero in all ranks' timelines (profiling traces).
    origin: TimeZero,
}

impl ControlServer {
    /// Returns the `ControlServer`, and a waker that interrupts its wait for socket events.
    pub fn new(
        listener: CloseOnFork<std::net::TcpListener>,
        discovery: DiscoverySocket,
        secret: Secret,
        id: ListenerId,
        coordinator: Coordinator,
    ) -> io::Result<(Self, Waker)> {
        let poll = Poll::new()?;
        let mut listener = listener.map(TcpListener::from_std);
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
            has_backlog: false,
            clients: BTreeMap::new(),
            link_lost_at: None,
            accepted: 0,
            refused: 0,
            ticked_at: Instant::now(),
            origin: TimeZero::now(),
        };
        Ok((server, waker))
    }

    /// Whether a member is still connected, and so may not have read the coordinator's last
    /// message.
    pub fn has_members(&self) -> bool {
        self.clients.keys().any(|&connection| self.coordinator.is_member(connection))
    }

    /// Runs one iteration of the event loop: waits up to `TICK` for socket events, handles them,
    /// and checks the timeouts. Call `send_notices` next.
    pub fn turn(&mut self) {
        let timeout = if self.has_backlog { Duration::ZERO } else { TICK };
        // The poll can only fail by being interrupted, and then there are no events.
        let _ = self.poll.poll(&mut self.events, Some(timeout));
        let now = Instant::now();
        let ready: Vec<_> = self.events.iter().map(|event| event.token().0).collect();
        for connection in ready {
            if connection == DISCOVERY.0 {
                while self.discovery.answer() {}
            } else if self.serve(now, connection).is_none() || self.is_gone(now, connection) {
                self.close(now, connection);
            }
        }
        self.accept(now);
        if now - self.ticked_at >= TICK {
            self.ticked_at = now;
            let gone = self.clients.keys().copied().filter(|&one| self.is_gone(now, one));
            for connection in Vec::from_iter(gone) {
                self.close(now, connection);
            }
            self.coordinator.handle_tick(now);
            let is_late = |connection: &ConnectionId| {
                now - self.clients[connection].accepted_at >= ADMISSION_TIMEOUT
            };
            for late in Vec::from_iter(self.unadmitted().filter(is_late)) {
                self.clients.remove(&late);
            }
        }
    }

    /// Whether a session is over. Only a member's outlives its socket.
    fn is_gone(&self, now: Instant, connection: ConnectionId) -> bool {
        let Some(client) = self.clients.get(&connection) else { return false };
        if !self.coordinator.is_member(connection) {
            return client.socket.is_none();
        }
        let is_link_lost = self.link_lost_at.is_some_and(|at| now < at + LINK_LOSS_MEMORY);
        client.is_gone(now, is_link_lost, self.coordinator.outcome().is_some())
    }

    fn close(&mut self, now: Instant, connection: ConnectionId) {
        self.clients.remove(&connection);
        self.coordinator.handle_closed(now, connection);
    }

    /// Lists the connections that have not been admitted as a member, a launcher or
    /// `byteps status`, oldest first.
    fn unadmitted(&self) -> impl Iterator<Item = ConnectionId> {
        let is_known = |&one: &ConnectionId| {
            self.coordinator.is_member(one) || self.coordinator.is_observer(one)
        };
        self.clients.keys().copied().filter(move |one| !is_known(one))
    }

    /// Accepts waiting connections. Every iteration of the event loop does this, so that a
    /// connection which could not be accepted for lack of descriptors is tried again.
    fn accept(&mut self, now: Instant) {
        self.has_backlog = false;
        for _ in 0..ACCEPTS_MAX {
            let socket = match self.listener.accept() {
                Ok((stream, _)) => PeerSocket::new(CloseOnFork::new(OwnedFd::from(stream).into())),
                Err(error) if is_transient(&error) => return,
                Err(error) => return self.handle_accept_error(now, error),
            };
            self.accepted += 1;
            let connection = self.accepted;
            let source = &mut SourceFd(&socket.as_raw_fd());
            let registered =
                self.poll.registry().register(source, Token(connection), READ_AND_WRITE);
            if let Ok(handshake) =
                registered.and_then(|()| authenticate::listener(self.secret, self.id))
            {
                self.clients.insert(connection, Client::new(socket, handshake, now));
            }
            // If too many connections have yet to be admitted, close the oldest. If its process
            // belongs to the job, that process connects again. Each admitted process may be making
            // two new connections.
            let unadmitted = self.unadmitted().count();
            let expected = self.coordinator.vacancies() + 2 * (self.clients.len() - unadmitted);
            let surplus = unadmitted > UNADMITTED_MAX + expected;
            let oldest = self.unadmitted().next();
            if surplus && let Some(oldest) = oldest {
                self.clients.remove(&oldest);
            }
        }
        self.has_backlog = true;
    }

    /// Handles a lack of file descriptors by closing the oldest connection that has not been
    /// admitted, once it is half a second old. If there is no such connection and members are still
    /// missing, the job cannot form, and ends.
    fn handle_accept_error(&mut self, now: Instant, cause: io::Error) {
        if !matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
            return;
        }
        let oldest = self.unadmitted().next();
        match oldest {
            Some(oldest) if now - self.clients[&oldest].accepted_at >= 5 * TICK => {
                self.clients.remove(&oldest);
            }
            None if self.coordinator.vacancies() > 0 && self.coordinator.outcome().is_none() => {
                let what =
                    "let all members join, since the coordinator needs two descriptors for each";
                self.coordinator.end(Err(Error::system(what)(cause)));
            }
            _ => {}
        }
    }

    /// Reads from a connection, and gives its requests to the coordinator. Returns `None` if the
    /// connection is to be closed.
    fn serve(&mut self, now: Instant, connection: ConnectionId) -> Option<()> {
        let client = self.clients.get_mut(&connection)?;
        if let (Some(handshake), Some(socket)) = (&mut client.handshake, &client.socket) {
            handshake.is_full = self.coordinator.is_running();
            let advanced = authenticate::advance(handshake, socket);
            if advanced.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied)
            {
                self.refused += 1;
                // While the job forms, the refused process may belong to the job, so warn at the
                // 1st, 10th, 100th refusal, and so on. A running job already has all its processes.
                if !self.coordinator.is_running()
                    && 10_u64.pow(self.refused.ilog10()) == self.refused
                {
                    let from = socket.peer_addr().ok()?.as_socket()?.ip().to_canonical();
                    crate::log::warning!(
                        "turned away {} caller(s) with another token, the last from {from}; if that is a \
                         process of this job, give all its processes the same secret in BYTEPS_TOKEN",
                        self.refused
                    );
                }
            }
            let Some(caller) = advanced.ok()?.map(CallerId::decode) else { return Some(()) };
            if caller.purpose != Purpose::Begin {
                return self.join_session(connection, caller);
            }
            let from = socket.peer_addr().ok()?.as_socket()?;
            client.is_forwarded = from.port() != caller.port;
            client.key = Some(caller.key);
            client.handshake = None;
        }
        client.flush();
        client.check_lifeline(now);
        let mut buffer = [0; 16 << 10];
        while self.clients.get_mut(&connection)?.read(now, &mut buffer) {
            self.handle_requests(now, connection)?;
        }
        Some(())
    }

    /// Moves the socket of a newly authenticated `connection` to the member's session that `caller`
    /// names. Returns `None` if there is no such session.
    fn join_session(&mut self, connection: ConnectionId, caller: CallerId) -> Option<()> {
        let socket = self.clients.remove(&connection)?.socket?;
        let found = self.clients.iter_mut().find(|(session, client)| {
            client.key == Some(caller.key) && self.coordinator.is_member(**session)
        });
        let Some((&session, client)) = found else {
            // Read what the process has sent, since closing would otherwise reset the connection.
            let _ =
                PositionExchange::start(&socket, NO_POSITION).map(|mut one| one.advance(&socket));
            return None;
        };
        let source = &mut SourceFd(&socket.as_raw_fd());
        self.poll.registry().reregister(source, Token(session), READ_AND_WRITE).ok()?;
        // The new socket is writable, so the next turn serves the session.
        match caller.purpose {
            Purpose::Lifeline => client.set_lifeline(socket),
            _ => client.resume(socket),
        }
        Some(())
    }

    /// Gives the coordinator all whole requests that have been read from a connection. Returns
    /// `None` if the connection is to be closed.
    fn handle_requests(&mut self, now: Instant, connection: ConnectionId) -> Option<()> {
        let client = self.clients.get_mut(&connection)?;
        loop {
            let is_member = self.coordinator.is_member(connection);
            let is_admitted = is_member || self.coordinator.is_observer(connection);
            let len_max = if is_admitted { MESSAGE_BYTES_MAX } else { HELLO_BYTES_MAX };
            let request = match stream::decode(&mut client.undecoded, len_max).ok()? {
                None => return Some(()),
                Some(Item::Message(request)) => request,
                Some(Item::Acknowledgement(count)) if is_member => {
                    client.log.acknowledge(count).ok()?;
                    client.log.push_acknowledgement(client.received);
                    client.flush();
                    continue;
                }
                Some(Item::Acknowledgement(_)) => return None,
            };
            match request {
                Request::Clock(asked_at) if is_member => {
                    client.log.push(&Notice::Clock(self.origin.read(asked_at)));
                    client.flush();
                }
                Request::Fault(Fault::LinkLost { .. }) if is_member => {
                    self.link_lost_at = Some(now)
                }
                _ => {}
            }
            self.coordinator.handle_request(now, connection, request);
            if !self.coordinator.is_member(connection) && !self.coordinator.is_observer(connection)
            {
                // The process was refused. Send it the refusal, and close its connection.
                self.send_notices();
                return None;
            }
        }
    }

    /// Writes the coordinator's queued messages to their connections.
    pub fn send_notices(&mut self) {
        while let Some((connection, notice)) = self.coordinator.poll_notice() {
            if let Some(client) = self.clients.get_mut(&connection) {
                client.log.push(&notice);
                client.flush();
                if !self.coordinator.is_member(connection) {
                    client.log.forget_written();
                }
            }
        }
    }
}
