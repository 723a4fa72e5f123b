//! A member's end of its session with the coordinator: the sockets, and their replacement after a
//! break. The `Session` belongs to the thread that reads, and the `SessionWriter` is shared.

use std::io;
use std::net::Shutdown;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::caller::Purpose;
use super::connection::ControlConnection;
use super::lifeline::Lifeline;
use super::stream::{NO_POSITION, SendLog};
use crate::net::peer_socket::PeerSocket;
use crate::net::resume::{
    Dial, DialTarget, PositionExchange, STALL_TIMEOUT, break_when_silent, reset_on_close,
};
use crate::wire::control::{MalformedMessage, Request};
use crate::{lock, log};

/// The shortest time after which a silent connection is replaced, whatever the heartbeat timeout.
const STALL_TIMEOUT_MIN: Duration = Duration::from_millis(500);

/// How often the reading thread looks whether the member has hung up, while no socket can wake it.
const CHECK_PERIOD: Duration = Duration::from_millis(20);

/// How long a member goes on calling a coordinator that has closed both connections in an orderly
/// way. Its process has probably died, and its host may be gone too, so that no refusal comes.
const CLOSED_TIMEOUT: Duration = Duration::from_secs(2);

/// The writing side of a session. It never blocks.
#[derive(Clone)]
pub(super) struct SessionWriter(Arc<Mutex<Shared>>);

struct Shared {
    log: SendLog,
    /// The socket, while the session is open.
    socket: Option<Arc<PeerSocket>>,
    /// How many bytes of the coordinator's stream have been read.
    received: u64,
    has_hung_up: bool,
}

impl Shared {
    /// Writes what the socket takes. If a write fails, the reading thread finds the failure.
    fn flush(&mut self) {
        if self.socket.as_ref().is_some_and(|socket| self.log.flush(socket).is_err()) {
            self.socket = None;
        }
    }
}

impl SessionWriter {
    /// Sends a request, or keeps it until the connection has been made again. A heartbeat takes an
    /// acknowledgement along.
    pub fn send(&self, request: &Request) {
        let shared = &mut *lock(&self.0);
        shared.log.push(request);
        if matches!(request, Request::Heartbeat(_)) {
            shared.log.push_acknowledgement(shared.received);
        }
        shared.flush();
    }

    /// Writes what the socket had no room for earlier. Returns whether there is still some of that.
    pub fn flush(&self) -> bool {
        let mut shared = lock(&self.0);
        shared.flush();
        shared
            .socket
            .as_ref()
            .is_some_and(|socket| shared.log.has_unwritten() || socket.has_unsent())
    }

    /// Ends the session for good, and wakes the reading thread.
    pub fn hang_up(&self) {
        let mut shared = lock(&self.0);
        shared.has_hung_up = true;
        if let Some(socket) = shared.socket.take() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// The reading side of a session. Call `read` when one of the `sockets` is readable, and at the time
/// `due`.
pub(super) struct Session {
    pub writer: SessionWriter,
    state: State,
    target: DialTarget,
    lifeline: Lifeline,
    /// How long the coordinator's host may acknowledge nothing before the connection is replaced.
    stall_timeout: Duration,
    /// When the connection broke and why, until it has been made again.
    outage: Option<(Instant, io::Error)>,
}

enum State {
    Open(Arc<PeerSocket>),
    Calling(Box<Dial>),
    /// The member waits to hear how much the coordinator has received.
    Resuming(PeerSocket, PositionExchange),
}

impl Session {
    /// Takes over a connection whose requests have all been answered. `silence_max` is the heartbeat
    /// timeout.
    pub fn new(connection: ControlConnection, silence_max: Duration) -> io::Result<Self> {
        let target = connection.target_for(Purpose::Resume);
        let lifeline = Lifeline::new(connection.target_for(Purpose::Lifeline), Instant::now());
        let log = SendLog::starting_at(connection.bytes_sent());
        let received = connection.bytes_received();
        let socket = Arc::new(connection.socket);
        // After an outage that is too short to break the connection, TCP may pause for as long
        // again. That must end well within the heartbeat timeout.
        let stall_timeout = (silence_max / 8).clamp(STALL_TIMEOUT_MIN, STALL_TIMEOUT);
        break_when_silent(&socket, stall_timeout)?;
        let shared = Shared { log, socket: Some(socket.clone()), received, has_hung_up: false };
        let writer = SessionWriter(Arc::new(Mutex::new(shared)));
        let state = State::Open(socket);
        Ok(Self { writer, state, target, lifeline, stall_timeout, outage: None })
    }

    pub fn sockets(&self) -> impl Iterator<Item = &PeerSocket> {
        let own = match &self.state {
            State::Open(socket) => Some(&**socket),
            State::Calling(dial) => dial.socket(),
            State::Resuming(socket, _) => Some(socket),
        };
        own.into_iter().chain(self.lifeline.socket())
    }

    /// When `read` must be called, even if no socket is readable.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        let own = match &self.state {
            State::Open(socket) => socket.has_buffered().then_some(now),
            State::Calling(dial) => Some(dial.due().min(now + CHECK_PERIOD)),
            State::Resuming(..) => Some(now + CHECK_PERIOD),
        };
        own.into_iter().chain(self.lifeline.due()).min()
    }

    /// Handles the coordinator's acknowledgement of `received` bytes.
    pub fn acknowledge(&self, received: u64) -> Result<(), MalformedMessage> {
        lock(&self.writer.0).log.acknowledge(received)
    }

    /// Reads from the coordinator without waiting, or works on a new connection. Returns how many
    /// bytes it has put into `buffer`. The error says why the coordinator is lost.
    pub fn read(&mut self, now: Instant, buffer: &mut [u8]) -> Result<usize, String> {
        if lock(&self.writer.0).has_hung_up {
            return Err("its connection closed".into());
        }
        self.lifeline.advance(now);
        if let State::Open(socket) = &self.state {
            match socket.receive(buffer) {
                Ok(count) => {
                    lock(&self.writer.0).received += count as u64;
                    return Ok(count);
                }
                Err(cause) => self.handle_break(now, cause),
            }
            return Ok(0);
        }
        self.reconnect(now).map(|()| 0).map_err(|how| {
            let cause = match &self.outage {
                Some((_, cause)) if cause.kind() == io::ErrorKind::TimedOut => "timed out",
                _ => "closed",
            };
            format!("its connection {cause}, and reconnecting {how}")
        })
    }

    /// Gives up the socket, which has failed for this `cause`, and starts to call again.
    fn handle_break(&mut self, now: Instant, cause: io::Error) {
        let calling = State::Calling(Box::new(Dial::new(self.target, now)));
        match std::mem::replace(&mut self.state, calling) {
            State::Open(socket) => reset_on_close(&socket),
            State::Resuming(socket, _) => reset_on_close(&socket),
            State::Calling(_) => {}
        }
        lock(&self.writer.0).socket = None;
        self.outage.get_or_insert((now, cause));
    }

    /// Works towards an open connection. The error continues a sentence about the reconnection.
    fn reconnect(&mut self, now: Instant) -> Result<(), String> {
        if let State::Calling(dial) = &mut self.state {
            let Some(socket) =
                dial.advance(now).map_err(|cause| format!("was refused: {cause}"))?
            else {
                let broken_at = self.outage.as_ref().map(|&(broken_at, _)| broken_at);
                let closed_at = self.lifeline.closed_at.and_then(|at| Some(at.max(broken_at?)));
                let is_late = closed_at.is_some_and(|at| now >= at + CLOSED_TIMEOUT);
                return if is_late { Err("got no answer".into()) } else { Ok(()) };
            };
            match self.start_resuming(&socket) {
                Ok(exchange) => self.state = State::Resuming(socket, exchange),
                Err(cause) => {
                    reset_on_close(&socket);
                    self.handle_break(now, cause);
                }
            }
        }
        let State::Resuming(socket, exchange) = &mut self.state else { return Ok(()) };
        match exchange.advance(socket) {
            Ok(None) => {}
            Ok(Some(NO_POSITION)) => return Err("was refused: this process is no member".into()),
            Ok(Some(position)) => return self.open(now, position),
            Err(cause) => self.handle_break(now, cause),
        }
        Ok(())
    }

    fn start_resuming(&self, socket: &PeerSocket) -> io::Result<PositionExchange> {
        break_when_silent(socket, self.stall_timeout)?;
        PositionExchange::start(socket, lock(&self.writer.0).received)
    }

    /// Goes on with the session on the new socket, after the `position` that the coordinator has
    /// named.
    fn open(&mut self, now: Instant, position: u64) -> Result<(), String> {
        let calling = State::Calling(Box::new(Dial::new(self.target, now)));
        let State::Resuming(socket, _) = std::mem::replace(&mut self.state, calling) else {
            return Ok(());
        };
        let socket = Arc::new(socket);
        let mut shared = lock(&self.writer.0);
        shared.log.rewind(position).or(Err("found it out of step".to_owned()))?;
        if shared.has_hung_up {
            return Ok(());
        }
        shared.socket = Some(socket.clone());
        shared.flush();
        drop(shared);
        self.state = State::Open(socket);
        if let Some((broken_at, cause)) = self.outage.take() {
            let (address, length) = (self.target.address, now - broken_at);
            log::warning!(
                "reconnected to the coordinator at {address} after {length:.1?}: {cause}"
            );
        }
        Ok(())
    }
}
