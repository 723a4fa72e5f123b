//! What carries a link's bytes from one break to the next: its socket, or an RDMA stream beside that.

use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::net::peer_socket::PeerSocket;
use crate::net::rdma::{Adapter, LocalKey, Pairing, RdmaStream};
use crate::sys::sockets::{KeepWaiting, poll_readable};

/// How often the first connecting of a queue pair may time out, as it can on RoCE while the hosts' ARP caches
/// are empty.
const TIMEOUTS_MAX: usize = 10;

pub(in crate::net) struct Channel {
    rdma: Option<Box<RdmaStream>>,
    /// With `rdma`, the socket carries nothing. Its end shows that the peer has gone, or has found the link
    /// broken.
    pub socket: PeerSocket,
    /// How many of the link's outgoing bytes earlier channels have delivered.
    start: u64,
}

impl Channel {
    /// Makes a channel whose first byte is the one at the position `start` of the link's stream.
    pub fn new(socket: PeerSocket, rdma: Option<RdmaStream>, start: u64) -> Self {
        Self { rdma: rdma.map(Box::new), socket, start }
    }

    /// Makes a link's first channel, and blocks until it is ready.
    pub fn open(
        socket: PeerSocket,
        adapter: Option<&Arc<Adapter>>,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<Self> {
        let Some(adapter) = adapter else { return Ok(Self::new(socket, None, 0)) };
        let mut pairing = Pairing::start(adapter, &socket)?;
        let mut timeouts = 0;
        loop {
            match pairing.advance(&socket) {
                Ok(true) => break,
                Ok(false) => {}
                Err(cause)
                    if cause.kind() == io::ErrorKind::TimedOut && timeouts < TIMEOUTS_MAX =>
                {
                    timeouts += 1;
                }
                Err(cause) => return Err(cause),
            }
            keep_waiting()?;
            poll_readable([socket.as_fd(), pairing.stream.as_fd()].iter())?;
        }
        Ok(Self::new(socket, Some(pairing.stream), 0))
    }

    pub fn is_rdma(&self) -> bool {
        self.rdma.is_some()
    }

    /// Whether a read that returns less than was asked for shows that nothing more has come.
    pub fn empties_on_short_read(&self) -> bool {
        self.is_rdma() || !self.socket.is_encrypted()
    }

    /// Takes note of what an RDMA adapter has done. It also looks at the socket if that `may_have_ended`.
    pub fn handle_event(&mut self, may_have_ended: bool) -> io::Result<()> {
        let Some(stream) = &mut self.rdma else { return Ok(()) };
        let handled = stream.handle_event();
        // The end of the socket comes first, since a peer that has gone fails the queue pair too.
        if may_have_ended || handled.is_err() {
            self.socket.check_quiet()?;
        }
        handled
    }

    /// Sends some of the bytes without waiting, and returns how many. That is 0 if there is no room. RDMA sends
    /// a slice from where it lies if `key_of` its index returns a key.
    ///
    /// # Safety
    /// A slice with a key must be registered under it. It must stay so, and unwritten, for as long as
    /// `is_reading_first` covers it and this channel is alive.
    pub unsafe fn send(
        &mut self,
        slices: &[IoSlice<'_>],
        key_of: impl Fn(usize) -> Option<LocalKey>,
    ) -> io::Result<usize> {
        match &mut self.rdma {
            // SAFETY: the caller's promise.
            Some(stream) => unsafe { stream.send(slices, key_of) },
            None => self.socket.send(slices),
        }
    }

    /// Whether an RDMA adapter may still read, where they lie, any of the link's first `count` bytes. The
    /// peer's answer to a write can come before the adapter reports that it has finished that write.
    pub fn is_reading_first(&self, count: u64) -> bool {
        let own_count = count.saturating_sub(self.start);
        self.rdma.as_ref().is_some_and(|stream| stream.is_reading_first(own_count))
    }

    /// Reads into the `outputs` in turn, without waiting. Returns 0 if nothing has come.
    pub fn receive_into(&mut self, outputs: [&mut [u8]; 2]) -> io::Result<usize> {
        match &mut self.rdma {
            Some(stream) => stream.receive(outputs),
            None => self.socket.receive_into(outputs),
        }
    }

    /// Blocks until all the `bytes` are on their way, or `keep_waiting` fails.
    pub fn send_all(&mut self, mut bytes: &[u8], keep_waiting: KeepWaiting<'_>) -> io::Result<()> {
        if !self.is_rdma() {
            return self.socket.send_all(bytes, keep_waiting);
        }
        while !bytes.is_empty() {
            // SAFETY: no slice has a key.
            match unsafe { self.send(&[IoSlice::new(bytes)], |_| None)? } {
                0 => self.wait_briefly(keep_waiting)?,
                count => bytes = &bytes[count..],
            }
        }
        Ok(())
    }

    /// Blocks until `output` is full, or `keep_waiting` fails.
    pub fn receive_all(
        &mut self,
        mut output: &mut [u8],
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<()> {
        while !output.is_empty() {
            match self.receive_into([output, &mut []])? {
                0 => self.wait_briefly(keep_waiting)?,
                count => output = &mut output[count..],
            }
        }
        Ok(())
    }

    fn wait_briefly(&mut self, keep_waiting: KeepWaiting<'_>) -> io::Result<()> {
        keep_waiting()?;
        let stream = self.rdma.as_ref().map(|stream| stream.as_fd());
        poll_readable([Some(self.socket.as_fd()), stream].iter().flatten())?;
        self.handle_event(true)
    }
}
