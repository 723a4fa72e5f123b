//! How bytes move between hosts: the links that carry tensors, and the connections to the
//! coordinator.
//!
//! The `Fabric` makes links: it listens, connects, accepts and measures. The engine sees only a `Transport`,
//! which moves one lane's frames. `links` has the transport between hosts, whose bytes go over TCP or `rdma`,
//! and `neighbours` has the one within a host. Each must pass `conformance`.
//!
//! The connections to the coordinator (`control`) are always TCP.

pub(crate) mod authenticate;
#[cfg(test)]
mod conformance;
pub(crate) mod control;
pub(crate) mod discovery;
pub(crate) mod fabric;
mod links;
pub(crate) mod mailbox;
pub(crate) mod neighbours;
pub(crate) mod no_links;
pub(crate) mod peer_socket;
pub(crate) mod rdma;
pub(crate) mod resume;
mod swap;
mod tls;
pub(crate) mod vote_log;

use std::any::Any;
use std::io;
use std::time::{Duration, Instant};

pub(crate) use self::links::{Acceptor, NewLink};
use crate::plan::Peer;
use crate::tensor::Span;
use crate::wire::fault::Fault;
use crate::wire::frame::{Header, Outgoing};
use crate::wire::pool::Block;

/// Links for one lane, each with the peer at its other end. A link is a `NewLink`, except in the simulator.
/// The engine only passes it on, and the `Transport` downcasts it.
pub(crate) type Links = Vec<(Peer, Box<dyn Any + Send>)>;

/// The memory that an incoming frame's payload is read into. If `payload` lies in a pooled buffer,
/// `block` holds that buffer and keeps it alive.
pub(crate) struct ReceiveBuffer {
    pub payload: Span,
    pub block: Option<Block>,
}

/// An event that a lane's epoll has reported for a descriptor that the lane's `Transport`
/// registered.
#[derive(Clone, Copy)]
pub(crate) struct Readiness {
    /// The `mio::Token` under which the descriptor was registered.
    pub token: usize,
    pub is_readable: bool,
    pub is_writable: bool,
    /// Whether the other end has closed the link, or the link has failed.
    pub is_closed: bool,
}

/// Whether a transport may keep a frame that it has written, in case it must write it again.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Retention {
    /// A send waits for the frame's release, so the transport keeps a copy instead. If the payload is larger
    /// than a small message, the peer is waiting for it. The transport may then treat it as `Briefly`.
    PreferCopy,
    /// The payload lies in scarce memory, so the transport should have it acknowledged at once.
    Briefly,
    /// The transport may keep the frame until the peer's next frame acknowledges it.
    UntilAcknowledged,
}

/// Moves frames between one lane and its peers, in order for each peer, and each exactly once. Where
/// possible, an implementation does not copy payloads through buffers of its own.
///
/// # Safety
/// Payloads may lie in the user's tensors, which are only lent. So an implementation must:
/// - never write an outgoing payload, nor read it after giving the frame to `Endpoint::released`;
/// - touch the buffer that `Endpoint::buffer_for` returns only until it gives that same buffer,
///   with all of the payload in it, to `Endpoint::received`;
/// - touch no payload once the transport has been dropped, nor let a device do so.
pub(crate) unsafe trait Transport: Send {
    /// Queues a frame to be sent to the peer `to`.
    ///
    /// # Safety
    /// The payload must stay alive and unwritten until the transport passes the frame to
    /// `Endpoint::released`, or the transport is dropped.
    unsafe fn send(&mut self, to: Peer, frame: Outgoing) -> Result<(), Fault>;

    /// Adds links. They must come from the `Fabric` that made this transport.
    fn attach(&mut self, links: Links) -> io::Result<()>;

    /// Notes that one of this transport's descriptors is ready. `poll` does the reading and
    /// writing.
    fn notify(&mut self, readiness: Readiness);

    /// Returns the network's round-trip time: the shortest time seen on each link, and of those the
    /// longest. It excludes the time that the peer takes to answer.
    fn round_trip(&mut self, now: Instant) -> Duration;

    /// Sends and receives a bounded amount without waiting. Returns whether `poll` should be called
    /// again before the next `notify`.
    fn poll(&mut self, endpoint: &mut dyn Endpoint) -> Result<bool, Fault>;
}

/// The callbacks through which a `Transport` gets receive buffers from its lane, and hands the lane
/// the frames that it has received or sent.
///
/// # Safety
/// The payload that `buffer_for` returns must stay alive, and be used by nothing but the transport,
/// until `received` is called for it or the transport is dropped.
pub(crate) unsafe trait Endpoint {
    /// Checks an incoming header, and returns a buffer that is exactly as long as its payload.
    ///
    /// `None` means that there is no room yet. The transport must then deliver nothing more from
    /// this peer, and ask again at each `poll`. The lane is woken when there may be room.
    fn buffer_for(&mut self, from: Peer, header: &Header) -> Result<Option<ReceiveBuffer>, Fault>;

    /// Handles a frame that has fully arrived. Its payload is in the buffer that `buffer_for`
    /// returned for it.
    fn received(
        &mut self,
        from: Peer,
        header: Header,
        receive_buffer: ReceiveBuffer,
    ) -> Result<(), Fault>;

    /// Says whether the transport may keep this frame after it has written it.
    fn retention(&self, frame: &Outgoing) -> Retention;

    /// Notes that an outgoing frame is on its way. It is called once for each frame.
    fn written(&mut self, frame: &Outgoing);

    /// Notes that a payload of so many `bytes` must be copied, since an RDMA adapter cannot read it in place.
    fn staged(&mut self, _bytes: usize) {}

    /// Takes back a written frame, whose payload the transport will not read again. A frame must be
    /// released before the peer's answer to it goes to `buffer_for`.
    fn released(&mut self, frame: Outgoing);

    /// Takes back a frame that has just been written, from a transport that keeps no frames.
    fn sent(&mut self, frame: Outgoing) {
        self.written(&frame);
        self.released(frame);
    }
}
