//! The coordinator's end of one process's session: its sockets, its two streams, and the judgement
//! whether the process is gone.

use std::io;
use std::time::{Duration, Instant};

use super::stream::SendLog;
use crate::net::peer_socket::PeerSocket;
use crate::net::resume::{PositionExchange, STALL_TIMEOUT, break_when_silent, reset_on_close};
use crate::wire::handshake::Handshake;

/// How long a member has to call again, if it has probably died.
const DOUBT_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a member has to call again and hear how the job has ended.
const ENDED_TIMEOUT: Duration = Duration::from_secs(5);

/// What the ends of a member's connections say about the member.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// Only the network is known to have failed. The heartbeat timeout decides.
    None,
    /// The member has probably died. Either a forwarded connection was closed, which the proxy may
    /// have done by itself, or a connection was reset before there was a lifeline.
    Doubtful,
    /// The member's own kernel has closed a connection in an orderly way.
    Certain,
}

/// One process that is connected to the coordinator, or a member that may call again.
pub(super) struct Client {
    /// The socket of the session's streams, unless it has broken.
    pub socket: Option<PeerSocket>,
    /// The state of the authentication handshake. It becomes `None` once the other end has proven
    /// that it knows the job's token (shared secret).
    pub handshake: Option<Handshake>,
    pub accepted_at: Instant,
    /// The key by which the process names its session.
    pub key: Option<u64>,
    /// Whether a proxy may stand between the process and the coordinator.
    pub is_forwarded: bool,
    /// The bytes that have been read, and not yet decoded.
    pub undecoded: Vec<u8>,
    /// How many bytes of the process's stream have been read.
    pub received: u64,
    pub log: SendLog,
    /// Set while a new socket waits to hear how much the member has received.
    resuming: Option<PositionExchange>,
    /// Why a write has failed. The kernel reports that only once, and a later read would look like
    /// an orderly close.
    write_error: Option<io::Error>,
    lifeline: Option<PeerSocket>,
    has_had_lifeline: bool,
    evidence: Evidence,
    /// Since when the member has had neither a socket nor a lifeline.
    away_since: Option<Instant>,
}

impl Client {
    pub fn new(socket: PeerSocket, handshake: Handshake, now: Instant) -> Self {
        Self {
            socket: Some(socket),
            handshake: Some(handshake),
            accepted_at: now,
            key: None,
            is_forwarded: false,
            undecoded: Vec::new(),
            received: 0,
            log: SendLog::default(),
            resuming: None,
            write_error: None,
            lifeline: None,
            has_had_lifeline: false,
            evidence: Evidence::None,
            away_since: None,
        }
    }

    /// Goes on with the session on a new socket.
    pub fn resume(&mut self, socket: PeerSocket) {
        let Ok(exchange) = PositionExchange::start(&socket, self.received) else { return };
        self.resuming = Some(exchange);
        self.write_error = None;
        let old = self.socket.replace(socket);
        self.handle_return(old);
    }

    pub fn set_lifeline(&mut self, socket: PeerSocket) {
        self.has_had_lifeline = true;
        let old = self.lifeline.replace(socket);
        self.handle_return(old);
    }

    /// Notes that the member has made a new connection, in place of the `old` one if that had not
    /// been found broken.
    fn handle_return(&mut self, old: Option<PeerSocket>) {
        if let Some(old) = old {
            reset_on_close(&old);
        }
        self.evidence = Evidence::None;
        self.away_since = None;
        for socket in self.socket.iter().chain(&self.lifeline) {
            // Without the option, a break is only noticed later.
            let _ = break_when_silent(socket, STALL_TIMEOUT);
        }
    }

    /// Writes as much as the socket takes. If a write fails, the next `read` finds the failure.
    pub fn flush(&mut self) {
        if let (Some(socket), None, None) = (&self.socket, &self.resuming, &self.write_error) {
            self.write_error = self.log.flush(socket).err();
        }
    }

    /// Reads some more bytes into `undecoded`, and returns whether there were any. If the connection
    /// has ended, `socket` becomes `None`.
    pub fn read(&mut self, now: Instant, buffer: &mut [u8]) -> bool {
        match self.read_socket(buffer) {
            Ok(count) => {
                self.undecoded.extend(&buffer[..count]);
                self.received += count as u64;
                count > 0
            }
            Err(error) => {
                let socket = self.socket.take();
                let cause = self.write_error.take().unwrap_or(error);
                self.handle_end(now, socket, &cause);
                false
            }
        }
    }

    fn read_socket(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(socket) = &self.socket else { return Ok(0) };
        if let Some(exchange) = &mut self.resuming {
            let Some(position) = exchange.advance(socket)? else { return Ok(0) };
            self.log.rewind(position).or(Err(io::ErrorKind::InvalidData))?;
            self.resuming = None;
            self.write_error = self.log.flush(socket).err();
        }
        socket.receive(buffer)
    }

    /// Looks whether the lifeline has ended.
    pub fn check_lifeline(&mut self, now: Instant) {
        if let Some(Err(cause)) = self.lifeline.as_ref().map(|one| one.receive(&mut [0; 8])) {
            let lifeline = self.lifeline.take();
            self.handle_end(now, lifeline, &cause);
        }
    }

    /// Weighs the `cause` for which one of the two connections has ended, and closes its socket.
    fn handle_end(&mut self, now: Instant, socket: Option<PeerSocket>, cause: &io::Error) {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        // A write fails with `BrokenPipe` if the other end had closed in an orderly way before.
        let evidence = match cause.kind() {
            UnexpectedEof | BrokenPipe if self.is_forwarded => Evidence::Doubtful,
            UnexpectedEof | BrokenPipe => Evidence::Certain,
            ConnectionReset if !self.has_had_lifeline => Evidence::Doubtful,
            _ => Evidence::None,
        };
        self.evidence = self.evidence.max(evidence);
        if let Some(socket) = socket {
            reset_on_close(&socket);
        }
        if self.socket.is_none() && self.lifeline.is_none() {
            self.away_since = Some(now);
        }
    }

    /// Whether a member's session is over. `is_link_lost` says that some member has just lost a link
    /// for good, which settles a doubt. `has_job_ended` says that no heartbeat timeout runs any more.
    pub fn is_gone(&self, now: Instant, is_link_lost: bool, has_job_ended: bool) -> bool {
        self.away_since.is_some_and(|since| match self.evidence {
            Evidence::Certain => true,
            Evidence::Doubtful => is_link_lost || now >= since + DOUBT_TIMEOUT,
            Evidence::None => has_job_ended && now >= since + ENDED_TIMEOUT,
        })
    }
}
