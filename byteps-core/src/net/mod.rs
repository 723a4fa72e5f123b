//! How bytes move: shared memory inside a host, a `Transport` between hosts, and the connections to
//! the coordinator.

pub(crate) mod authenticate;
pub(crate) mod control_call;
pub(crate) mod control_link;
pub(crate) mod control_server;
pub(crate) mod discovery;
pub(crate) mod no_links;
pub(crate) mod probe;
pub(crate) mod tcp;

use std::io;
use std::time::{Duration, Instant};

use mio::event::Event;

use crate::plan::Peer;
use crate::tensor::Span;
use crate::wire::fault::Fault;
use crate::wire::frame::{Header, Outgoing};
use crate::wire::pool::Block;

/// Connections of one lane, and who is at their other ends.
pub(crate) type Links = Vec<(Peer, crate::sys::sockets::Socket)>;

/// Where a frame's payload goes. `block`, if there is one, keeps `payload` alive.
pub(crate) struct ReceiveBuffer {
    pub payload: Span,
    pub block: Option<Block>,
}

/// Moves frames between one lane and its peers, in order per peer, without copying payloads
/// through buffers of its own where it can. Once it is dropped it touches no payload.
pub(crate) trait Transport: Send {
    /// Queues a frame.
    ///
    /// # Safety
    /// The payload must stay alive and unwritten until `Endpoint::sent` returns the frame.
    unsafe fn send(&mut self, to: Peer, frame: Outgoing) -> Result<(), Fault>;

    /// Takes further connections.
    fn attach(&mut self, sockets: Links) -> io::Result<()>;

    /// Takes note of an event on a descriptor that it registered.
    fn notify(&mut self, event: &Event);

    /// The shortest round trip seen to the furthest peer, without anyone's time to answer.
    fn round_trip(&mut self, now: Instant) -> Duration;

    /// Does a bounded amount of work without waiting. Returns whether it should be called again
    /// before the next event.
    fn poll(&mut self, endpoint: &mut dyn Endpoint) -> Result<bool, Fault>;
}

/// What a transport delivers to.
///
/// # Safety
/// The payload that `land` returns must stay alive and unused until `received` is called for it or
/// the transport is dropped.
pub(crate) unsafe trait Endpoint {
    /// Checks a header. The landing's length is that of the payload.
    fn land(&mut self, from: Peer, header: &Header) -> Result<ReceiveBuffer, Fault>;

    fn received(
        &mut self,
        from: Peer,
        header: Header,
        receive_buffer: ReceiveBuffer,
    ) -> Result<(), Fault>;

    fn sent(&mut self, frame: Outgoing);
}
