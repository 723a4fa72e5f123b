//! The coordinator's sockets.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::net::SendFlags;

use super::rendezvous::is_passing;
use crate::protocol::control::{self, HELLO_BYTES_MAX, MESSAGE_BYTES_MAX, Notice, Request};
use crate::protocol::coordinator::{Connection, Coordinator, TICK};
use crate::timeline::Origin;

const LISTENER: Token = Token(usize::MAX - 1);
const WAKER: Token = Token(usize::MAX - 2);

/// How long a connection may stay without joining.
const STRANGER_PATIENCE: Duration = Duration::from_secs(30);

struct Client {
    stream: TcpStream,
    accepted_at: Instant,
    received: Vec<u8>,
    unsent: Vec<u8>,
}

pub(crate) struct ControlServer {
    pub coordinator: Coordinator,
    poll: Poll,
    events: Events,
    listener: TcpListener,
    clients: BTreeMap<Connection, Client>,
    accepted: Connection,
    ticked_at: Instant,
    origin: Origin,
}

impl ControlServer {
    /// The waker interrupts `turn`.
    pub fn new(
        listener: std::net::TcpListener,
        coordinator: Coordinator,
    ) -> io::Result<(Self, Waker)> {
        let (poll, mut listener) = (Poll::new()?, TcpListener::from_std(listener));
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        let waker = Waker::new(poll.registry(), WAKER)?;
        let (events, clients) = (Events::with_capacity(256), BTreeMap::new());
        let (ticked_at, origin) = (Instant::now(), Origin::now());
        Ok((
            Self { coordinator, poll, events, listener, clients, accepted: 0, ticked_at, origin },
            waker,
        ))
    }

    /// Whether a member is still connected, and so may not have read its last notice.
    pub fn has_members(&self) -> bool {
        self.clients.keys().any(|&connection| self.coordinator.is_member(connection))
    }

    /// Waits up to a tick for something to happen, and deals with it. Call `send_notices` next.
    pub fn turn(&mut self) {
        // It can only be interrupted, and then there are no events.
        let _ = self.poll.poll(&mut self.events, Some(TICK));
        let now = Instant::now();
        let ready: Vec<_> = self.events.iter().map(|event| event.token().0).collect();
        self.accept(now);
        for connection in ready {
            if self.serve(now, connection).is_none() {
                self.clients.remove(&connection);
                self.coordinator.handle_closed(now, connection);
            }
        }
        if now - self.ticked_at >= TICK {
            self.ticked_at = now;
            self.coordinator.handle_tick(now);
            self.clients.retain(|&connection, client| {
                self.coordinator.is_member(connection)
                    || now - client.accepted_at < STRANGER_PATIENCE
            });
        }
    }

    /// Runs every turn, so that a connection refused for want of descriptors is tried again.
    fn accept(&mut self, now: Instant) {
        while let Ok((mut stream, _)) = self.listener.accept() {
            self.accepted += 1;
            let (token, interest) = (Token(self.accepted), Interest::READABLE | Interest::WRITABLE);
            let registered = self.poll.registry().register(&mut stream, token, interest);
            if registered.and_then(|()| stream.set_nodelay(true)).is_ok() {
                let (received, unsent) = (Vec::new(), Vec::new());
                self.clients.insert(token.0, Client { stream, accepted_at: now, received, unsent });
            }
        }
    }

    /// `None` if the connection is finished.
    fn serve(&mut self, now: Instant, connection: Connection) -> Option<()> {
        let client = self.clients.get_mut(&connection)?;
        client.flush();
        let mut buffer = [0; 16 << 10];
        loop {
            match client.stream.read(&mut buffer) {
                Ok(count @ 1..) => client.received.extend(&buffer[..count]),
                Err(error) if is_passing(&error) => return Some(()),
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
                if !self.coordinator.is_member(connection) {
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
            && let Ok(count) = rustix::net::send(&self.stream, &self.unsent, SendFlags::NOSIGNAL)
        {
            self.unsent.drain(..count);
        }
    }
}
