//! A connected socket, through which all reading and writing goes. It encrypts once its handshake has
//! chosen TLS.

use std::io::{self, IoSlice};
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::tls::TlsSession;
use crate::lock;
use crate::sys::sockets::{KeepWaiting, Socket, receive_now, send_now};
use crate::wire::handshake::{Binding, Role};

/// How often a blocking read or write asks whether it should give up.
const CHECK_PERIOD: Duration = Duration::from_millis(50);

/// A connection to another process. It dereferences to its socket, for options and for polling.
///
/// Under TLS, bytes can wait in this process, where the kernel's events do not show them. So a reader must
/// go on until it gets nothing, or ask `has_buffered`, and a writer must `flush` while it `has_unsent`.
pub(crate) struct PeerSocket {
    socket: Socket,
    tls: OnceLock<Box<Mutex<TlsSession>>>,
}

impl Deref for PeerSocket {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.socket
    }
}

impl AsFd for PeerSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl PeerSocket {
    pub fn new(socket: Socket) -> Self {
        // A handshake sends several small messages in a row. A Unix socket has no such option.
        let _ = socket.set_tcp_nodelay(true);
        Self { socket, tls: OnceLock::new() }
    }

    pub fn is_encrypted(&self) -> bool {
        self.tls.get().is_some()
    }

    /// Starts TLS, or takes its handshake further, without waiting. Once that has ended, it returns a value
    /// that only the two ends of the TLS session know.
    pub fn advance_tls(&self, role: Role) -> io::Result<Option<Binding>> {
        let session = match self.tls.get() {
            Some(session) => session,
            None => {
                let new = TlsSession::new(role)?;
                self.tls.get_or_init(|| Box::new(new.into()))
            }
        };
        lock(session).advance_handshake(&self.socket)
    }

    /// Sends some of the bytes without waiting, and returns how many. That is 0 if there is no room.
    pub fn send(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.tls.get() {
            Some(session) => lock(session).send(&self.socket, slices),
            None => send_now(&self.socket, slices),
        }
    }

    /// Sends a message so short that it fits into a new connection's buffer.
    pub fn send_short(&self, bytes: &[u8]) -> io::Result<()> {
        self.send(&[IoSlice::new(bytes)]).map(drop)
    }

    /// Whether some bytes that `send` has taken have yet to reach the kernel.
    pub fn has_unsent(&self) -> bool {
        self.tls.get().is_some_and(|session| lock(session).has_unsent())
    }

    /// Gives the kernel those bytes without waiting, and returns whether it has taken all.
    pub fn flush(&self) -> io::Result<bool> {
        self.tls.get().map_or(Ok(true), |session| lock(session).flush(&self.socket))
    }

    /// Reads into the `outputs` in turn, without waiting. Returns 0 if nothing has come, and fails if the
    /// connection has ended.
    pub fn receive_into(&self, outputs: [&mut [u8]; 2]) -> io::Result<usize> {
        match self.tls.get() {
            Some(session) => lock(session).receive(&self.socket, outputs),
            None => receive_now(&self.socket, outputs),
        }
    }

    pub fn receive(&self, output: &mut [u8]) -> io::Result<usize> {
        self.receive_into([output, &mut []])
    }

    /// Fails if the connection has ended, or has brought bytes although none are due.
    pub fn check_quiet(&self) -> io::Result<()> {
        match self.receive(&mut [0])? {
            0 => Ok(()),
            _ => Err(io::Error::other("the peer has sent bytes out of turn")),
        }
    }

    /// Whether `receive` may return bytes although the kernel has none.
    pub fn has_buffered(&self) -> bool {
        self.tls.get().is_some_and(|session| lock(session).has_buffered())
    }

    /// Blocks until the kernel has all the `bytes`, or `keep_waiting` fails.
    pub fn send_all(&self, mut bytes: &[u8], keep_waiting: KeepWaiting<'_>) -> io::Result<()> {
        while !(bytes.is_empty() && self.flush()?) {
            let count = if bytes.is_empty() { 0 } else { self.send(&[IoSlice::new(bytes)])? };
            bytes = &bytes[count..];
            if count == 0 {
                self.wait_briefly(PollFlags::OUT, keep_waiting)?;
            }
        }
        Ok(())
    }

    /// Blocks until `output` is full, or `keep_waiting` fails.
    pub fn receive_all(
        &self,
        mut output: &mut [u8],
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<()> {
        while !output.is_empty() {
            match self.receive(output)? {
                0 => self.wait_briefly(PollFlags::IN, keep_waiting)?,
                count => output = &mut output[count..],
            }
        }
        Ok(())
    }

    fn wait_briefly(&self, event: PollFlags, keep_waiting: KeepWaiting<'_>) -> io::Result<()> {
        keep_waiting()?;
        let period = Timespec::try_from(CHECK_PERIOD).ok();
        // The poll can only fail by being interrupted, and the caller then tries again.
        let _ = rustix::event::poll(&mut [PollFd::new(self, event)], period.as_ref());
        Ok(())
    }
}

/// Returns a `KeepWaiting` that fails with an error of this `kind` once `limit` has passed.
pub(crate) fn give_up_after(limit: Duration, kind: io::ErrorKind) -> impl Fn() -> io::Result<()> {
    let begun = Instant::now();
    move || if begun.elapsed() < limit { Ok(()) } else { Err(kind.into()) }
}
