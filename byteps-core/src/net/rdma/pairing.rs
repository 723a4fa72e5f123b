//! Connects two `RdmaStream`s over an authenticated socket. No step waits for the peer's process.

use std::io;
use std::sync::Arc;

use super::adapter::Adapter;
use super::stream::{RdmaStream, StreamAddress};
use crate::net::peer_socket::PeerSocket;
use crate::net::swap::Swap;

/// A stream that is being connected. Call `advance` whenever the socket or `stream` is readable.
pub(crate) struct Pairing {
    pub stream: RdmaStream,
    step: Step,
}

enum Step {
    /// Each end tells the other where its queue pair and its ring are.
    Addresses(Swap<StreamAddress>),
    /// Each end says that its queue pair is connected, so that no packet comes too early.
    Readiness(Swap<u8>),
    /// A first note shows that packets get through. TCP may take another network, so it says nothing of that.
    Probe,
}

impl Pairing {
    pub fn start(adapter: &Arc<Adapter>, socket: &PeerSocket) -> io::Result<Self> {
        let stream = RdmaStream::new(adapter)?;
        let step = Step::Addresses(Swap::start(socket, stream.address())?);
        Ok(Self { stream, step })
    }

    /// Goes as far as it can without waiting, and returns whether `stream` is ready. After an error of the kind
    /// `TimedOut`, it may be called again.
    pub fn advance(&mut self, socket: &PeerSocket) -> io::Result<bool> {
        loop {
            self.step = match &mut self.step {
                Step::Addresses(swap) => {
                    let Some(peer) = swap.advance(socket)? else { return Ok(false) };
                    self.stream.connect(&peer)?;
                    Step::Readiness(Swap::start(socket, 0)?)
                }
                Step::Readiness(swap) => {
                    let Some(_) = swap.advance(socket)? else { return Ok(false) };
                    self.stream.send_note()?;
                    Step::Probe
                }
                Step::Probe => {
                    self.stream.handle_event()?;
                    socket.check_quiet()?;
                    return Ok(self.stream.has_finished_sending());
                }
            };
        }
    }
}
