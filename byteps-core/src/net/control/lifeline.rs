//! A member's end of its lifeline: the idle connection whose orderly closing tells the coordinator
//! that the member has died.

use std::io;
use std::time::{Duration, Instant};

use crate::net::peer_socket::PeerSocket;
use crate::net::resume::{Dial, DialTarget, STALL_TIMEOUT, break_when_silent, reset_on_close};

/// How long a member waits before it tries again, after the coordinator has refused or closed its
/// lifeline.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Keeps a lifeline connected. Call `advance` when `socket` is readable, and at the time `due`.
/// Losing the lifeline never ends the job by itself.
pub(super) struct Lifeline {
    target: DialTarget,
    state: State,
    /// When the coordinator's end closed a lifeline in an orderly way, as it does when it dies.
    pub closed_at: Option<Instant>,
}

enum State {
    Calling(Box<Dial>),
    Open(PeerSocket),
}

impl Lifeline {
    pub fn new(target: DialTarget, now: Instant) -> Self {
        Self { target, state: State::Calling(Box::new(Dial::new(target, now))), closed_at: None }
    }

    pub fn socket(&self) -> Option<&PeerSocket> {
        match &self.state {
            State::Calling(dial) => dial.socket(),
            State::Open(socket) => Some(socket),
        }
    }

    pub fn due(&self) -> Option<Instant> {
        if let State::Calling(dial) = &self.state { Some(dial.due()) } else { None }
    }

    pub fn advance(&mut self, now: Instant) {
        match &mut self.state {
            State::Calling(dial) => match dial.advance(now) {
                Ok(None) => {}
                Ok(Some(socket)) => {
                    // Without the option, a break is only noticed later.
                    let _ = break_when_silent(&socket, STALL_TIMEOUT);
                    self.state = State::Open(socket);
                    self.closed_at = None;
                }
                Err(_) => self.call_at(now + RETRY_PAUSE),
            },
            State::Open(socket) => {
                let Err(error) = socket.receive(&mut [0; 8]) else { return };
                reset_on_close(socket);
                let is_orderly = error.kind() == io::ErrorKind::UnexpectedEof;
                self.closed_at = is_orderly.then_some(now);
                self.call_at(if is_orderly { now + RETRY_PAUSE } else { now });
            }
        }
    }

    fn call_at(&mut self, time: Instant) {
        self.state = State::Calling(Box::new(Dial::new(self.target, time)));
    }
}
