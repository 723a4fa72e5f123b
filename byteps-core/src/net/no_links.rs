//! The transport of a job that has only one rank.

use std::io;
use std::time::{Duration, Instant};

use super::{Endpoint, Links, Readiness, Transport};
use crate::plan::Peer;
use crate::wire::fault::Fault;
use crate::wire::frame::Outgoing;

/// A transport without peers. The only rank owns every chunk, so it never sends a frame.
pub(crate) struct NoLinks;

// SAFETY: `Transport` only restricts access to payloads, and `NoLinks` never touches a payload.
unsafe impl Transport for NoLinks {
    unsafe fn send(&mut self, _to: Peer, _frame: Outgoing) -> Result<(), Fault> {
        Err(Fault::bug())
    }

    fn attach(&mut self, _links: Links) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn notify(&mut self, _readiness: Readiness) {}

    fn round_trip(&mut self, _now: Instant) -> Duration {
        Duration::ZERO
    }

    fn poll(&mut self, _endpoint: &mut dyn Endpoint) -> Result<bool, Fault> {
        Ok(false)
    }
}
