//! Calls a listener again and again, without blocking, until a connection is authenticated or the
//! call is refused.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::{STALL_TIMEOUT, reset_on_close};
use crate::net::authenticate::{self, refusal_in};
use crate::net::peer_socket::PeerSocket;
use crate::sys::sockets;
use crate::wire::handshake::{Handshake, ListenerId, Secret};

/// How long an attempt waits for the other host to answer, in addition to a few round trips. It is
/// also the longest pause between two attempts.
const ATTEMPT_PERIOD: Duration = Duration::from_millis(250);

/// The pause after the first failed attempt. It doubles with each further one.
const PAUSE_MIN: Duration = Duration::from_millis(1);

/// After this many attempts in a row on which the other end hung up, the call counts as refused.
/// That is how a proxy behaves when nothing listens behind it.
const HANG_UPS_MAX: u32 = 10;

/// Whom a `Dial` calls, and how it authenticates.
#[derive(Clone, Copy)]
pub(crate) struct DialTarget {
    pub address: SocketAddr,
    pub secret: Secret,
    pub listener: ListenerId,
    /// The id that tells the listener which connection this is.
    pub id: usize,
    /// The network's round-trip time, or zero if that is not known.
    pub round_trip: Duration,
}

/// A call in progress. Call `advance` when `socket` is readable, and at the time `due`. A `Dial` has
/// no deadline of its own.
pub(crate) struct Dial {
    target: DialTarget,
    attempt: Option<Attempt>,
    due: Instant,
    pause: Duration,
    hang_ups: u32,
}

/// One connection that is being made or authenticated.
struct Attempt {
    socket: PeerSocket,
    handshake: Handshake,
    begun_at: Instant,
}

/// Whether an error shows that the process which was called is no longer there: nothing listens at
/// its address, or something else does.
pub(crate) fn is_refusal(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionRefused || refusal_in(error).is_some()
}

impl Dial {
    pub fn new(target: DialTarget, now: Instant) -> Self {
        Self { target, attempt: None, due: now, pause: PAUSE_MIN, hang_ups: 0 }
    }

    /// The socket of the current attempt. There is none between two attempts.
    pub fn socket(&self) -> Option<&PeerSocket> {
        self.attempt.as_ref().map(|attempt| &attempt.socket)
    }

    /// When `advance` must be called, even if the socket is not readable.
    pub fn due(&self) -> Instant {
        self.due
    }

    /// Goes as far as it can without waiting. Returns the socket, which does not block, once both
    /// ends have authenticated. Fails only if the call is refused.
    pub fn advance(&mut self, now: Instant) -> io::Result<Option<PeerSocket>> {
        let error = match self.advance_attempt(now) {
            Ok(true) => return Ok(self.attempt.take().map(|attempt| attempt.socket)),
            Ok(false) => return Ok(None),
            Err(error) => error,
        };
        if let Some(attempt) = self.attempt.take() {
            reset_on_close(&attempt.socket);
        }
        let has_hung_up = error.kind() == io::ErrorKind::UnexpectedEof;
        self.hang_ups = if has_hung_up { self.hang_ups + 1 } else { 0 };
        if is_refusal(&error) || self.hang_ups >= HANG_UPS_MAX {
            return Err(error);
        }
        // An attempt that has timed out has paused for long enough.
        self.due = if error.kind() == io::ErrorKind::TimedOut { now } else { now + self.pause };
        self.pause = (2 * self.pause).min(ATTEMPT_PERIOD);
        Ok(None)
    }

    /// Starts an attempt if one is due, and takes it further. Returns whether it has succeeded.
    fn advance_attempt(&mut self, now: Instant) -> io::Result<bool> {
        let DialTarget { address, secret, listener, id, round_trip } = self.target;
        if self.attempt.is_none() && now >= self.due {
            let handshake = authenticate::caller(secret, listener, id)?;
            let socket = sockets::start_connecting(address)?;
            sockets::refuse_own_echo(&socket, address)?;
            self.attempt =
                Some(Attempt { socket: PeerSocket::new(socket), handshake, begun_at: now });
            self.due = now + ATTEMPT_PERIOD + 4 * round_trip;
        }
        let Some(attempt) = &mut self.attempt else { return Ok(false) };
        // The listener speaks first. So a read serves to wait for the connection too, and it fails
        // if connecting has failed.
        if authenticate::advance(&mut attempt.handshake, &attempt.socket)?.is_some() {
            return Ok(true);
        }
        if now >= self.due {
            // Once its host has answered, a busy process gets more time for the handshake.
            self.due = attempt.begun_at + STALL_TIMEOUT + 4 * round_trip;
            if now >= self.due || attempt.socket.peer_addr().is_err() {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        Ok(false)
    }
}
