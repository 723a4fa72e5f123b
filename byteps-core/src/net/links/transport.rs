//! Sends and receives frames over the links between hosts. Over TCP without TLS, payloads are written straight
//! from the tensors' memory, and large payloads are read straight into it.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Registry, Token};
use rustc_hash::FxHashMap;

use super::channel::Channel;
use super::connection::{Connection, RECONNECT_TICK};
use super::link::NewLink;
use super::outbox::{BadPosition, HEAD_BYTES, Outbox, PREFIX_BYTES, Prefix};
use super::ticker::Ticker;
use crate::net::rdma::Adapter;
use crate::net::resume::round_trip_of;
use crate::net::{Endpoint, Links, Readiness, ReceiveBuffer, Transport};
use crate::plan::Peer;
use crate::wire::fault::Fault;
use crate::wire::frame::{Header, Outgoing};

/// The size of the buffer through which headers and small payloads are read, many at a time.
const BUFFER_BYTES: usize = 16 << 10;

/// How many bytes past the end of a large payload one read from the socket may take. The number is
/// small because another large payload probably follows, and any part of it that lands in
/// `Link::buffer` has to be copied.
const LOOKAHEAD_BYTES: usize = 1 << 10;

/// How often the kernel is asked for the links' round-trip times.
const ROUND_TRIP_AGE_MAX: Duration = Duration::from_millis(100);

/// After this many bytes, or this many frames, a link acknowledges them even if it has no frame to
/// send. That bounds what the peer keeps beyond the data in flight.
const UNACKNOWLEDGED_BYTES_MAX: u64 = 1 << 20;
const UNACKNOWLEDGED_FRAMES_MAX: usize = 256;

/// The token of the timer that ticks while some link is broken, or has frames that are not acknowledged.
const TICKER: Token = Token(usize::MAX / 2);

/// The period of that timer while no link is broken. At each tick, a link acknowledges what it has got.
const WATCH_TICK: Duration = Duration::from_secs(1);

/// For how much longer than the heartbeat timeout a peer may acknowledge nothing before the connection is made
/// again. TCP does not notice if something on the path takes the bytes and drops them. A frozen peer must
/// be found by its heartbeats first.
const SILENCE_MARGIN: Duration = Duration::from_secs(3);

/// One lane's links.
pub(in crate::net) struct LinkTransport {
    /// The connections. A link's index is also its `mio::Token`.
    links: Vec<Link>,
    by_peer: FxHashMap<Peer, usize>,
    /// The indices of the links that `poll` must visit, because they may have data to read or
    /// write.
    active: Vec<usize>,
    /// When the kernel was last asked for the links' round-trip times, and the longest of those
    /// times.
    round_trip: Option<(Instant, Duration)>,
    registry: Arc<Registry>,
    ticker: Ticker,
    silence_max: Duration,
    adapter: Option<Arc<Adapter>>,
}

/// A connection to one lane of a peer, with the frames that are on their way in both directions.
struct Link {
    peer: Peer,
    /// The shortest round-trip time that the kernel has ever reported for this connection.
    round_trip: Option<Duration>,
    /// It is dropped before `outbox`, whose payloads an RDMA adapter may be reading.
    connection: Connection,
    /// Whether the link is in `LinkTransport::active`, the list of links that may have data to read
    /// or write.
    is_active: bool,
    readable: bool,
    writable: bool,
    hung_up: bool,
    /// Whether one of the link's descriptors has been reported since its last turn.
    has_event: bool,
    outbox: Outbox,
    /// How many bytes have been read, from all of the link's sockets together.
    received: u64,
    /// How many of those bytes have been acknowledged, and how many frames have come since.
    acknowledged: u64,
    unacknowledged_frames: usize,
    /// Whether the frame that is being read asks to be acknowledged at once.
    wants_answer: bool,
    /// Whether such a frame has come in full, and has not been acknowledged.
    owes_answer: bool,
    /// The position from which the link last had to write again, and when it first had to.
    stuck_at: Option<(u64, Instant)>,
    /// For how long the peer has owed an acknowledgement and sent nothing.
    silence: Duration,
    received_at_last_tick: u64,
    /// The frame that is being read, and how many bytes of its payload have arrived.
    incoming: Option<(Header, ReceiveBuffer, usize)>,
    buffer: Box<[u8]>,
    /// How many bytes at the front of `buffer` have been received but not yet parsed. Between reads
    /// they are at most the start of a frame's header, unless the link `is_stalled`.
    buffered: usize,
    /// How many bytes of small frames have come since the last large payload began.
    small_bytes: usize,
    /// Whether `buffer` starts with the header of a frame that must wait: for room in the lane, or for
    /// the RDMA adapter to finish with the frames that it acknowledges.
    is_stalled: bool,
}

impl LinkTransport {
    pub fn new(
        registry: &Registry,
        silence_max: Duration,
        adapter: Option<Arc<Adapter>>,
    ) -> io::Result<Self> {
        Ok(Self {
            links: Vec::new(),
            by_peer: FxHashMap::default(),
            active: Vec::new(),
            round_trip: None,
            registry: Arc::new(registry.try_clone()?),
            ticker: Ticker::new(registry, TICKER)?,
            silence_max,
            adapter,
        })
    }

    /// Adds a link to those that the next `poll` reads and writes, and returns the link.
    fn activate(&mut self, index: usize) -> Option<&mut Link> {
        let link = self.links.get_mut(index)?;
        if !std::mem::replace(&mut link.is_active, true) {
            self.active.push(index);
        }
        Some(link)
    }

    /// Has `poll` visit the links that need the tick, and stops the timer if there is none.
    fn handle_tick(&mut self) {
        self.ticker.take_tick();
        let mut next: Option<Duration> = None;
        for index in 0..self.links.len() {
            self.links[index].handle_tick(self.ticker.period());
            if let Some(period) = self.links[index].tick_period() {
                self.activate(index);
                next = Some(next.map_or(period, |next| next.min(period)));
            }
        }
        // A timer that cannot be set goes on as it is.
        let _ = self.ticker.set_period(next.unwrap_or_default());
    }
}

// SAFETY: `Transport` forbids touching a payload after giving it back, or after the drop. When a
// frame goes to `Endpoint::released`, the `Outbox` forgets its payload or has a copy of it. A buffer
// is removed from `incoming` when it goes, full, to `Endpoint::received`. This process touches payloads
// only inside `poll`. An RDMA adapter reads outgoing ones later, but `deliver` waits for it before it
// gives them back, and dropping a channel stops it.
unsafe impl Transport for LinkTransport {
    unsafe fn send(&mut self, to: Peer, frame: Outgoing) -> Result<(), Fault> {
        let link = self.by_peer.get(&to).copied().and_then(|index| self.activate(index));
        let link = link.ok_or_else(|| lost(to, "there is no connection"))?;
        // SAFETY: `Outbox::push` requires the same as this method.
        unsafe { link.outbox.push(frame) };
        Ok(())
    }

    fn attach(&mut self, links: Links) -> io::Result<()> {
        for (peer, link) in links {
            let link = *link.downcast::<NewLink>().or(Err(io::ErrorKind::InvalidInput))?;
            let index = self.links.len();
            let (adapter, registry) = (self.adapter.clone(), self.registry.clone());
            let connection = Connection::new(
                link,
                peer.member,
                adapter,
                registry,
                Token(index),
                self.silence_max,
            )?;
            let link = Link {
                peer,
                round_trip: None,
                connection,
                is_active: false,
                readable: false,
                writable: true,
                hung_up: false,
                has_event: false,
                outbox: Outbox::default(),
                received: 0,
                acknowledged: 0,
                unacknowledged_frames: 0,
                wants_answer: false,
                owes_answer: false,
                stuck_at: None,
                silence: Duration::ZERO,
                received_at_last_tick: 0,
                incoming: None,
                buffer: vec![0; BUFFER_BYTES].into(),
                buffered: 0,
                small_bytes: LOOKAHEAD_BYTES,
                is_stalled: false,
            };
            self.links.push(link);
            self.by_peer.insert(peer, index);
            self.activate(index);
        }
        Ok(())
    }

    fn notify(&mut self, readiness: Readiness) {
        if readiness.token == TICKER.0 {
            self.handle_tick();
        } else if let Some(link) = self.activate(readiness.token) {
            link.has_event = true;
            link.hung_up |= readiness.is_closed;
            link.readable |= readiness.is_readable || link.hung_up;
            link.writable |= readiness.is_writable;
        }
    }

    fn round_trip(&mut self, now: Instant) -> Duration {
        if let Some((asked_at, longest)) = self.round_trip
            && now - asked_at <= ROUND_TRIP_AGE_MAX
        {
            return longest;
        }
        let longest = self.links.iter_mut().filter_map(Link::round_trip).max().unwrap_or_default();
        self.round_trip = Some((now, longest));
        longest
    }

    fn poll(&mut self, endpoint: &mut dyn Endpoint) -> Result<bool, Fault> {
        let mut worked = false;
        let mut kept = 0;
        for turn in 0..self.active.len() {
            let index = self.active[turn];
            let link = &mut self.links[index];
            worked |= link.take_turn(endpoint)?;
            if link.connection.is_broken() || self.ticker.period().is_zero() {
                let period = link.tick_period().unwrap_or_default();
                self.ticker.set_period(period).map_err(Fault::system("watch a link"))?;
            }
            link.is_active =
                link.can_read() || link.can_write() || link.is_stalled || link.must_acknowledge();
            self.active[kept] = index;
            kept += usize::from(link.is_active);
        }
        self.active.truncate(kept);
        Ok(worked)
    }
}

fn lost(peer: Peer, cause: impl ToString) -> Fault {
    Fault::LinkLost { peer: peer.member, cause: cause.to_string() }
}

fn bad_position(peer: Peer) -> impl Fn(BadPosition) -> Fault {
    move |_| Fault::protocol_violation(peer.member, "an acknowledgement that fits nothing")
}

impl Link {
    /// Returns the link's shortest round-trip time. The minimum is kept here, because the kernel
    /// forgets its own minimum after some minutes, and its new minimum would include the queueing
    /// delay that our own traffic causes.
    fn round_trip(&mut self) -> Option<Duration> {
        let seen = self.connection.channel().and_then(|channel| round_trip_of(&channel.socket));
        self.round_trip = self.round_trip.into_iter().chain(seen).min();
        self.round_trip
    }

    /// How often the link needs `handle_tick`, if it does.
    fn tick_period(&self) -> Option<Duration> {
        if self.connection.is_broken() {
            return Some(RECONNECT_TICK);
        }
        (self.is_receiving() || self.outbox.awaits_acknowledgement()).then_some(WATCH_TICK)
    }

    /// Whether the peer waits for an acknowledgement from this end.
    fn is_receiving(&self) -> bool {
        self.unacknowledged_frames > 0 || self.incoming.is_some() || self.is_stalled
    }

    /// Shows the peer that this end is alive, and gives up a socket on which the peer has not done so.
    fn handle_tick(&mut self, period: Duration) {
        let is_open = self.connection.channel().is_some();
        let received_before = std::mem::replace(&mut self.received_at_last_tick, self.received);
        let has_heard = self.received != received_before || self.is_stalled;
        self.owes_answer |= is_open && has_heard && self.is_receiving();
        let is_silent = is_open && !has_heard && self.outbox.awaits_acknowledgement();
        self.silence = if is_silent { self.silence + period } else { Duration::ZERO };
        if self.silence > self.connection.outage_max().saturating_add(SILENCE_MARGIN) {
            self.handle_break(io::Error::other("the peer has acknowledged nothing"));
        }
    }

    fn can_read(&self) -> bool {
        self.readable && self.connection.channel().is_some()
    }

    fn can_write(&self) -> bool {
        let has_bytes =
            |channel: &Channel| self.outbox.has_unwritten() || channel.socket.has_unsent();
        self.writable && self.connection.channel().is_some_and(has_bytes)
    }

    /// Whether the peer needs an acknowledgement, even if no frame goes its way.
    fn must_acknowledge(&self) -> bool {
        self.owes_answer
            || self.received - self.acknowledged >= UNACKNOWLEDGED_BYTES_MAX
            || self.unacknowledged_frames >= UNACKNOWLEDGED_FRAMES_MAX
    }

    /// Makes at most one write and one read, or works on a new channel. Returns whether there may be
    /// more to do at once.
    fn take_turn(&mut self, endpoint: &mut dyn Endpoint) -> Result<bool, Fault> {
        let peer = self.peer;
        if std::mem::take(&mut self.has_event) {
            self.handle_rdma_event();
        }
        if let Some(position) = self.connection.advance(self.received)? {
            self.resume(position, endpoint)?;
        }
        if self.is_stalled {
            self.deliver(peer, endpoint)?;
        }
        if self.outbox.has_queued() || self.must_acknowledge() {
            self.stamp(endpoint)?;
        }
        let worked = !self.is_stalled || self.can_write();
        if self.can_write() {
            self.write(endpoint)?;
        }
        if self.can_read() && !self.is_stalled {
            self.read(peer, endpoint)?;
        }
        if self.owes_answer && self.connection.adapter().is_some() {
            // The peer's send may be waiting for this, and the frame may have been this lane's last work.
            self.stamp(endpoint)?;
            self.write(endpoint)?;
        }
        if self.connection.channel().is_none() {
            self.outbox.report_all(endpoint)?;
        }
        Ok(worked)
    }

    /// Takes an RDMA adapter's completions, which may bring both bytes and room.
    fn handle_rdma_event(&mut self) {
        let channel = self.connection.channel_mut().filter(|channel| channel.is_rdma());
        let Some(channel) = channel else { return };
        self.readable = true;
        self.writable = true;
        if let Err(error) = channel.handle_event(self.hung_up) {
            self.handle_break(error);
        }
    }

    /// Appends the queued frames to the outgoing stream, or else an acknowledgement alone.
    fn stamp(&mut self, endpoint: &mut dyn Endpoint) -> Result<(), Fault> {
        self.acknowledged = self.received;
        self.unacknowledged_frames = 0;
        self.owes_answer = false;
        self.outbox.stamp(self.received, self.connection.adapter(), endpoint)
    }

    /// Starts on a new channel, whose other end has received `position` bytes.
    ///
    /// Some networks pass a handshake but no large packet. So the link is lost if new sockets have
    /// brought the peer no further byte for as long as an outage may last.
    fn resume(&mut self, position: u64, endpoint: &mut dyn Endpoint) -> Result<(), Fault> {
        self.outbox.rewind(position, endpoint).map_err(bad_position(self.peer))?;
        self.readable = true;
        self.writable = true;
        let now = Instant::now();
        let earlier = self.stuck_at.filter(|&(stuck_position, _)| stuck_position == position);
        self.stuck_at = earlier.or(Some((position, now))).filter(|_| self.outbox.has_unwritten());
        let limit = self.connection.outage_max();
        if self.stuck_at.is_some_and(|(_, since)| now - since > limit) {
            let cause = format!("it timed out: for {limit:?}, new connections carried no data");
            return Err(lost(self.peer, cause));
        }
        Ok(())
    }

    /// Writes as many frames as one system call takes, and tells `endpoint` of them.
    fn write(&mut self, endpoint: &mut dyn Endpoint) -> Result<(), Fault> {
        let Some(channel) = self.connection.channel_mut() else { return Ok(()) };
        match self.outbox.write(channel) {
            Ok(had_room) => self.writable = had_room,
            Err(error) => self.handle_break(error),
        }
        self.outbox.report_written(endpoint)
    }

    /// Gives up the channel. What has been read from it stays, also a part of a frame.
    fn handle_break(&mut self, cause: io::Error) {
        self.hung_up = false;
        self.connection.handle_break(cause);
    }

    /// Makes one read from the channel. The bytes fill the rest of the incoming frame's payload, and
    /// any further bytes go into `buffer`.
    fn read(&mut self, peer: Peer, endpoint: &mut dyn Endpoint) -> Result<(), Fault> {
        let Some(channel) = self.connection.channel_mut() else { return Ok(()) };
        let mut payload: &mut [u8] = &mut [];
        if let Some((_, receive_buffer, filled)) = &self.incoming {
            // SAFETY: `Endpoint` promises that a buffer from `buffer_for` stays alive and otherwise
            // unused until it is given to `received`, and the buffer in `self.incoming` has not been
            // given back yet.
            payload = unsafe { &mut receive_buffer.payload.bytes_mut()[*filled..] };
        }
        let room = if self.small_bytes < LOOKAHEAD_BYTES { LOOKAHEAD_BYTES } else { BUFFER_BYTES };
        let wanted = payload.len();
        let spare = room - self.buffered;
        let must_read_on = self.hung_up || !channel.empties_on_short_read();
        let count = match channel.receive_into([payload, &mut self.buffer[self.buffered..room]]) {
            Ok(count) => count,
            Err(error) => {
                self.handle_break(error);
                return Ok(());
            }
        };
        self.received += count as u64;
        // A read that returns less than was asked for has emptied the socket, and more data will
        // bring another epoll event. After a hang-up no event will come, so read on until the end.
        // A read through TLS says less, so that too goes on until it gets nothing.
        self.readable = count == wanted + spare || (count > 0 && must_read_on);
        if let Some((_, _, filled)) = &mut self.incoming {
            *filled += count.min(wanted);
        }
        self.buffered += count.saturating_sub(wanted);
        self.deliver(peer, endpoint)
    }

    /// Parses the bytes in `buffer`: copies payload bytes to their frame's destination, and gives
    /// every complete frame to `endpoint`.
    fn deliver(&mut self, peer: Peer, endpoint: &mut dyn Endpoint) -> Result<(), Fault> {
        let mut unread = &self.buffer[..self.buffered];
        self.is_stalled = false;
        loop {
            let prefix = unread.first_chunk().map(|&bytes| Prefix::decode(bytes));
            let header = unread.get(PREFIX_BYTES..).and_then(<[u8]>::first_chunk);
            let (header, receive_buffer, filled) = match (self.incoming.take(), prefix.zip(header))
            {
                (Some(incoming), _) => incoming,
                (None, Some((prefix, bytes))) => {
                    let is_read = |channel: &Channel| channel.is_reading_first(prefix.received);
                    if self.connection.channel().is_some_and(is_read) {
                        self.is_stalled = true;
                        break;
                    }
                    // This comes first, since a result may land where its contribution lay.
                    let acknowledged = self.outbox.acknowledge(prefix.received, endpoint);
                    acknowledged.map_err(bad_position(peer))?;
                    if prefix.is_bare {
                        unread = &unread[HEAD_BYTES..];
                        continue;
                    }
                    self.wants_answer = prefix.wants_answer;
                    let header = Header::decode(bytes);
                    let header = header
                        .ok_or_else(|| Fault::protocol_violation(peer.member, "a garbled frame"))?;
                    let Some(receive_buffer) = endpoint.buffer_for(peer, &header)? else {
                        self.is_stalled = true;
                        break;
                    };
                    unread = &unread[HEAD_BYTES..];
                    self.small_bytes = match receive_buffer.payload.len() {
                        len @ ..=BUFFER_BYTES => self.small_bytes.saturating_add(HEAD_BYTES + len),
                        _ => 0,
                    };
                    (header, receive_buffer, 0)
                }
                (None, None) => break,
            };
            // SAFETY: `Endpoint` promises that a buffer from `buffer_for` stays alive and otherwise
            // unused until it is given to `received`, which happens only below.
            let mut missing = unsafe { &mut receive_buffer.payload.bytes_mut()[filled..] };
            let copied = missing.write(unread).unwrap_or(0);
            unread = &unread[copied..];
            if !missing.is_empty() {
                self.incoming = Some((header, receive_buffer, filled + copied));
                break;
            }
            self.unacknowledged_frames += 1;
            self.owes_answer |= self.wants_answer;
            endpoint.received(peer, header, receive_buffer)?;
        }
        let left = unread.len();
        self.buffer.copy_within(self.buffered - left..self.buffered, 0);
        self.buffered = left;
        Ok(())
    }
}
