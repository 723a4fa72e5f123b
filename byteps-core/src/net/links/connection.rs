//! The channel under one link, and its replacement after a break. Nothing here waits for the peer, so a
//! lane's other links go on meanwhile.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::channel::Channel;
use super::link::{NewLink, Reconnection};
use super::{tune, watch};
use crate::log;
use crate::net::peer_socket::PeerSocket;
use crate::net::rdma::{self, Adapter, Pairing};
use crate::net::resume::{Dial, PositionExchange, reset_on_close};
use crate::plan::MemberId;
use crate::wire::fault::Fault;

/// How often `Connection::advance` must be called while a connection is broken.
pub(super) const RECONNECT_TICK: Duration = Duration::from_millis(20);

/// The most time that one call of `Connection::advance` counts towards an outage. A longer gap means
/// that this process was itself suspended.
const GAP_MAX: Duration = Duration::from_millis(500);

/// One end of a link's connection. Call `advance` at every event for its token, and every
/// `RECONNECT_TICK` while it `is_broken`.
pub(super) struct Connection {
    state: State,
    peer: MemberId,
    /// The adapter that carries the link's bytes, unless its socket does.
    adapter: Option<Arc<Adapter>>,
    reconnection: Reconnection,
    outage: Option<Outage>,
    registry: Arc<Registry>,
    token: Token,
    /// How long an outage may last.
    outage_max: Duration,
}

enum State {
    /// The socket is authenticated, and this end has yet to say how much it has received.
    Authenticated(PeerSocket),
    /// This end waits to hear how much the peer has received.
    Resuming(PeerSocket, PositionExchange),
    /// The two ends are connecting their queue pairs. The peer has received so many bytes.
    Pairing(PeerSocket, Box<Pairing>, u64),
    Open(Channel),
    /// This end is calling the peer.
    Calling(Box<Dial>),
    /// This end waits for the peer's call.
    Awaiting,
}

/// The time from a break until the link carries frames again.
struct Outage {
    cause: String,
    length: Duration,
    counted_at: Instant,
}

impl Connection {
    /// Takes over a link's socket, and registers it under `token`.
    pub fn new(
        link: NewLink,
        peer: MemberId,
        adapter: Option<Arc<Adapter>>,
        registry: Arc<Registry>,
        token: Token,
        outage_max: Duration,
    ) -> io::Result<Self> {
        let (socket, reconnection) = link.into_parts()?;
        if let Reconnection::Await(calls) = &reconnection {
            calls.announce_to(registry.clone(), token);
        }
        watch(&registry, &socket, token)?;
        let state = State::Authenticated(socket);
        Ok(Self { state, peer, adapter, reconnection, outage: None, registry, token, outage_max })
    }

    /// The channel, if it is ready for frames.
    pub fn channel(&self) -> Option<&Channel> {
        if let State::Open(channel) = &self.state { Some(channel) } else { None }
    }

    pub fn channel_mut(&mut self) -> Option<&mut Channel> {
        if let State::Open(channel) = &mut self.state { Some(channel) } else { None }
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_deref()
    }

    pub fn is_broken(&self) -> bool {
        self.outage.is_some()
    }

    pub fn outage_max(&self) -> Duration {
        self.outage_max
    }

    /// Gives up the channel, which has failed for this `cause`, and starts to get another.
    pub fn handle_break(&mut self, cause: impl ToString) {
        let now = Instant::now();
        let begin = || Outage { cause: cause.to_string(), length: Duration::ZERO, counted_at: now };
        // A failure that repeats at once, as on a port that is down, must not make the two ends spin.
        let call_at = if self.is_broken() { now + RECONNECT_TICK } else { now };
        self.outage.get_or_insert_with(begin);
        let next = match self.reconnection {
            Reconnection::Call(target) => State::Calling(Box::new(Dial::new(target, call_at))),
            Reconnection::Await(_) => State::Awaiting,
        };
        if let State::Open(channel) = std::mem::replace(&mut self.state, next) {
            reset_on_close(&channel.socket);
        }
    }

    /// Works towards an open channel, given that this end has `received` so many bytes. When a channel
    /// has just opened, it returns how many bytes the peer has received. It fails if the link is lost.
    #[inline]
    pub fn advance(&mut self, received: u64) -> Result<Option<u64>, Fault> {
        if let Reconnection::Await(calls) = &self.reconnection
            && let Some(socket) = calls.take()
        {
            self.handle_break("the peer found it broken");
            self.state = State::Authenticated(socket);
        }
        if self.channel().is_some() { Ok(None) } else { self.reconnect(received) }
    }

    #[cold]
    fn reconnect(&mut self, received: u64) -> Result<Option<u64>, Fault> {
        let now = Instant::now();
        if let Some(outage) = &mut self.outage {
            let gap = now - std::mem::replace(&mut outage.counted_at, now);
            // Under RDMA, a long gap may also come from the kernel's search for unreachable peers.
            outage.length += if self.adapter.is_some() { gap } else { gap.min(GAP_MAX) };
        }
        if let State::Calling(dial) = &mut self.state {
            match dial.advance(now) {
                Ok(Some(socket)) => self.state = State::Authenticated(socket),
                Ok(None) => {
                    // If the socket cannot be registered, the ticks still take the call further.
                    let _ = dial.socket().map(|socket| watch(&self.registry, socket, self.token));
                }
                Err(refusal) => return Err(self.loss(&format!("was refused: {refusal}"))),
            }
        }
        match self.open(received) {
            Ok(None) => {}
            Ok(position) => return Ok(position),
            Err(cause) => match rdma::own_fault(&cause) {
                Some(fault) => return Err(fault),
                None => self.handle_break(cause),
            },
        }
        let length = self.outage.as_ref().map_or(Duration::ZERO, |outage| outage.length);
        let limit = self.outage_max;
        // The first report makes the verdict. So an end that knows the cause gives up a little sooner.
        let knows_cause = || length >= limit - limit / 10 && self.port_error().is_some();
        if self.is_broken() && (length >= limit || knows_cause()) {
            return Err(self.loss(&format!("timed out after {limit:?} (BYTEPS_HEARTBEAT_TIMEOUT)")));
        }
        Ok(None)
    }

    /// Takes an authenticated socket as far towards `State::Open` as it can go without waiting.
    fn open(&mut self, received: u64) -> io::Result<Option<u64>> {
        loop {
            self.state = match std::mem::replace(&mut self.state, State::Awaiting) {
                State::Authenticated(socket) => {
                    tune(&socket)?;
                    socket.set_nonblocking(true)?;
                    watch(&self.registry, &socket, self.token)?;
                    let exchange = PositionExchange::start(&socket, received)?;
                    State::Resuming(socket, exchange)
                }
                State::Resuming(socket, mut exchange) => {
                    let Some(position) = exchange.advance(&socket)? else {
                        self.state = State::Resuming(socket, exchange);
                        return Ok(None);
                    };
                    let Some(adapter) = &self.adapter else {
                        self.take_up(Channel::new(socket, None, position))?;
                        return Ok(Some(position));
                    };
                    let pairing = Pairing::start(adapter, &socket)?;
                    watch(&self.registry, &pairing.stream, self.token)?;
                    State::Pairing(socket, Box::new(pairing), position)
                }
                State::Pairing(socket, mut pairing, position) => {
                    if !pairing.advance(&socket)? {
                        self.state = State::Pairing(socket, pairing, position);
                        return Ok(None);
                    }
                    self.take_up(Channel::new(socket, Some(pairing.stream), position))?;
                    return Ok(Some(position));
                }
                other => {
                    self.state = other;
                    return Ok(None);
                }
            };
        }
    }

    /// Starts to use a channel that is ready, which ends any outage.
    fn take_up(&mut self, channel: Channel) -> io::Result<()> {
        // The event for a close that came together with the position has been used up, so have the
        // socket reported once more.
        let interest = Interest::READABLE | Interest::WRITABLE;
        let socket = channel.socket.as_raw_fd();
        self.registry.reregister(&mut SourceFd(&socket), self.token, interest)?;
        // Only the calling end logs, so that one break makes one line.
        if let (Some(Outage { cause, length, .. }), Reconnection::Call(target)) =
            (self.outage.take(), &self.reconnection)
        {
            let address = target.address;
            log::warning!("reconnected the link to {address} after {length:.1?}: {cause}");
        }
        self.state = State::Open(channel);
        Ok(())
    }

    /// Says that this end's RDMA port is down, if it is.
    fn port_error(&self) -> Option<io::Error> {
        self.adapter.as_ref()?.current_port().err()
    }

    /// The fault of a link that is lost. `how` continues a sentence about the reconnection.
    fn loss(&self, how: &str) -> Fault {
        let first_cause = self.outage.as_ref().map_or("it broke", |outage| &outage.cause);
        let cause = self.port_error().map_or(first_cause.into(), |error| error.to_string());
        Fault::LinkLost { peer: self.peer, cause: format!("{cause}, and reconnecting {how}") }
    }
}
