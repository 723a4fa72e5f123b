//! How bytes move between hosts: the links that carry tensors, and the connections to the coordinator.
//!
//! Start-up and the engine reach the links through two traits. A `Fabric` makes links: it listens,
//! connects, accepts and measures. A `Transport` then moves one lane's frames over them.
//!
//! **A new transport** gets a folder beside `tcp/`, and implements both traits. `runtime::node::Node`
//! is the one place that chooses the fabric. The connections to the coordinator (`control/`) are
//! always TCP.

pub(crate) mod authenticate;
pub(crate) mod control;
pub(crate) mod discovery;
pub(crate) mod fabric;
pub(crate) mod no_links;
pub(crate) mod tcp;

use std::any::Any;
use std::io;
use std::time::{Duration, Instant};

use crate::plan::Peer;
use crate::tensor::Span;
use crate::wire::fault::Fault;
use crate::wire::frame::{Header, Outgoing};
use crate::wire::pool::Block;

/// Links for one lane, each with the peer at its other end. A link is a `Fabric::Link`. Its type is
/// erased on the way through the engine, and the transport of the same fabric recovers it.
pub(crate) type Links = Vec<(Peer, Box<dyn Any + Send>)>;

/// Where a frame's payload goes. `block`, if there is one, keeps `payload` alive.
pub(crate) struct ReceiveBuffer {
    pub payload: Span,
    pub block: Option<Block>,
}

/// What a lane's poll has reported about a descriptor that its transport registered.
#[derive(Clone, Copy)]
pub(crate) struct Readiness {
    /// The number under which the descriptor was registered.
    pub token: usize,
    pub is_readable: bool,
    pub is_writable: bool,
    /// Whether the other end has closed the link, or the link has failed.
    pub is_closed: bool,
}

/// Moves frames between one lane and its peers, in order for each peer. Where it can, it does not copy
/// payloads through buffers of its own.
///
/// # Safety
/// Payloads lie in the user's tensors, which are only lent. So an implementation must:
/// - only read an outgoing payload, and not after it has given the frame to `Endpoint::sent`;
/// - touch the buffer that `Endpoint::buffer_for` returns only until it gives that same buffer, with all of
///   the payload in it, to `Endpoint::received`;
/// - touch no payload once it has been dropped, nor let a device do so.
pub(crate) unsafe trait Transport: Send {
    /// Queues a frame.
    ///
    /// # Safety
    /// The payload must stay alive and unwritten until `Endpoint::sent` returns the frame, or the
    /// transport is dropped.
    unsafe fn send(&mut self, to: Peer, frame: Outgoing) -> Result<(), Fault>;

    /// Adds links, which this transport's own fabric has made.
    fn attach(&mut self, links: Links) -> io::Result<()>;

    /// Notes that one of its descriptors is ready. The work is left to `poll`.
    fn notify(&mut self, readiness: Readiness);

    /// The shortest round trip seen to the furthest peer, without the time that the peer takes to answer.
    fn round_trip(&mut self, now: Instant) -> Duration;

    /// Does a bounded amount of work without waiting. Returns whether it should be called again
    /// before the next `notify`.
    fn poll(&mut self, endpoint: &mut dyn Endpoint) -> Result<bool, Fault>;
}

/// The side of a lane that a transport delivers to.
///
/// # Safety
/// The payload that `buffer_for` returns must stay alive and unused until `received` is called for it or
/// the transport is dropped.
pub(crate) unsafe trait Endpoint {
    /// Checks an incoming header, and returns a buffer that is exactly as long as its payload.
    fn buffer_for(&mut self, from: Peer, header: &Header) -> Result<ReceiveBuffer, Fault>;

    /// Takes a frame whose whole payload is in the buffer that `buffer_for` gave for it.
    fn received(
        &mut self,
        from: Peer,
        header: Header,
        receive_buffer: ReceiveBuffer,
    ) -> Result<(), Fault>;

    /// Takes back a frame whose payload the transport no longer needs.
    fn sent(&mut self, frame: Outgoing);
}
