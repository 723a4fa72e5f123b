//! The handshake on real sockets, and the meeting of a member with all its peers at once.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, SendFlags};

use crate::sys::fork::CloseOnFork;
use crate::sys::sockets::{KeepWaiting, Socket, is_own_user, is_passing, pause, random};
use crate::wire::handshake::{GREETING_BYTES_MAX, Handshake, ListenerId, Refusal, Secret};

/// Connections that have not yet proven the token, beyond the members still expected. The oldest
/// make way for new ones.
pub(crate) const STRANGERS_MAX: usize = 64;

pub(crate) fn listener(secret: Secret, own: ListenerId) -> io::Result<Handshake> {
    Ok(Handshake::listener(secret, own, random()?))
}

pub(crate) fn caller(secret: Secret, listener: ListenerId, id: usize) -> io::Result<Handshake> {
    Ok(Handshake::caller(secret, listener, id as u64, random()?))
}

/// Why the handshake was refused, if that is what `error` reports.
pub(crate) fn refusal_in(error: &io::Error) -> Option<Refusal> {
    error.get_ref()?.downcast_ref().copied()
}

/// Does what can be done without waiting. Returns the caller's id once the other end is proven.
///
/// Another program is `InvalidData`, and any other refusal `PermissionDenied`.
pub(crate) fn advance(handshake: &mut Handshake, socket: impl AsFd) -> io::Result<Option<usize>> {
    let mut outcome = Ok(None);
    loop {
        // These few bytes always fit into a new socket's buffer.
        let unsent = std::mem::take(&mut handshake.unsent);
        if !unsent.is_empty() {
            rustix::net::send(&socket, &unsent, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
        }
        match outcome {
            Ok(None) => {}
            Ok(Some(id)) => return Ok(Some(id as usize)),
            Err(Refusal::Foreign) => {
                return Err(io::Error::new(io::ErrorKind::InvalidData, Refusal::Foreign));
            }
            Err(refusal) => return Err(io::Error::new(io::ErrorKind::PermissionDenied, refusal)),
        }
        let room = &mut [0; GREETING_BYTES_MAX][..handshake.missing()];
        match rustix::net::recv(&socket, &mut *room, RecvFlags::DONTWAIT).map_err(io::Error::from) {
            Ok((0, _)) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up")),
            Ok((count, _)) => outcome = handshake.handle(&room[..count]),
            Err(error) if is_passing(&error) => return Ok(None),
            Err(error) => return Err(error),
        }
    }
}

/// Sockets, each with the id that its caller gave.
pub(crate) type Identified = Vec<(usize, Socket)>;

/// With the index of the call that it is about, if any.
pub(crate) type Failure = (Option<usize>, io::Error);

/// A member's side of one round of connections.
pub(crate) struct PeerHandshakes<'a> {
    pub secret: Secret,
    /// Where it is called, and the ids of the callers.
    pub callers: Option<(&'a Socket, Vec<usize>)>,
    /// The calls that it has made, each with the id to give.
    pub calls: &'a [(usize, Socket)],
    /// How long a call may go unanswered.
    pub patience: Duration,
    pub keep_waiting: KeepWaiting<'a>,
}

impl PeerHandshakes<'_> {
    /// Returns the callers once all, and all who were called, are proven. Anyone else is dropped.
    ///
    /// A failure goes to `explain` while all sockets are still open, since closing them has echoes.
    pub fn hold<E>(self, explain: impl FnOnce(Failure) -> E) -> Result<Identified, E> {
        let (mut strangers, mut accepted) = (Vec::new(), Vec::new());
        self.greet(&mut strangers, &mut accepted).map_err(explain).map(|()| accepted)
    }

    fn greet(
        &self,
        strangers: &mut Vec<(Socket, Handshake)>,
        accepted: &mut Identified,
    ) -> Result<(), Failure> {
        let (Self { secret, calls, patience, keep_waiting, .. }, begun) = (self, Instant::now());
        let (listener, mut expected) = self.callers.clone().unzip();
        let (expected, own) = (expected.get_or_insert_default(), |cause| (None, cause));
        let greet =
            |(at, &(id, _)): (usize, &(usize, _))| Ok((at, caller(*secret, ListenerId::ANY, id)?));
        let mut unanswered =
            calls.iter().enumerate().map(greet).collect::<io::Result<Vec<_>>>().map_err(own)?;
        loop {
            for (at, mut handshake) in std::mem::take(&mut unanswered) {
                match advance(&mut handshake, &calls[at].1).map_err(|cause| (Some(at), cause))? {
                    None if begun.elapsed() > *patience => {
                        return Err((Some(at), io::ErrorKind::TimedOut.into()));
                    }
                    None => unanswered.push((at, handshake)),
                    Some(_) => {}
                }
            }
            let accept = |listener: &Socket| {
                listener.accept().map(|(socket, address)| (CloseOnFork::new(socket), address))
            };
            match listener.filter(|_| !expected.is_empty()).map(accept) {
                Some(Ok((socket, address))) if !address.is_unix() || is_own_user(&socket) => {
                    strangers
                        .push((socket, self::listener(*secret, ListenerId::ANY).map_err(own)?));
                }
                Some(Err(cause)) if !is_passing(&cause) => return Err(own(cause)),
                _ => {}
            }
            strangers.drain(..strangers.len().saturating_sub(expected.len() + STRANGERS_MAX));
            for (socket, mut handshake) in std::mem::take(strangers) {
                match advance(&mut handshake, &socket) {
                    Ok(None) => strangers.push((socket, handshake)),
                    Ok(Some(id)) => {
                        let at = expected.iter().position(|&expected| expected == id);
                        accepted.extend(at.map(|at| (expected.swap_remove(at), socket)));
                    }
                    Err(_) => {}
                }
            }
            if expected.is_empty() && unanswered.is_empty() {
                return Ok(());
            }
            keep_waiting().map_err(own)?;
            let waited_for = unanswered.iter().map(|&(at, _)| &calls[at].1);
            let listener = listener.filter(|_| !expected.is_empty());
            pause(waited_for.chain(strangers.iter().map(|one| &one.0)).chain(listener))
                .map_err(own)?;
        }
    }
}
