//! Runs the handshake, in which both ends prove that they know the job's token (shared secret), on
//! real sockets: on one socket, or between a member and all its peers at once.

use std::io;
use std::time::Instant;

use super::fabric::{HandshakeFailure, PeerHandshakes};
use super::peer_socket::PeerSocket;
use crate::sys::fork::CloseOnFork;
use crate::sys::sockets::{KeepWaiting, Socket, is_own_user, is_transient, poll_readable, random};
use crate::wire::handshake::{
    HANDSHAKE_MESSAGE_BYTES_MAX, Handshake, HandshakeError, ListenerId, Secret,
};

/// How many accepted connections may be waiting to authenticate or to join, in addition to one for
/// each member that is still expected. The oldest are closed to make room for new ones.
pub(crate) const UNADMITTED_MAX: usize = 64;

/// Starts the listener's end of an authentication handshake, with a random nonce.
pub(crate) fn listener(secret: Secret, own: ListenerId) -> io::Result<Handshake> {
    Ok(Handshake::listener(secret, own, random()?))
}

/// Starts the connecting end of an authentication handshake, with a random nonce.
pub(crate) fn caller(secret: Secret, listener: ListenerId, id: usize) -> io::Result<Handshake> {
    Ok(Handshake::caller(secret, listener, id as u64, random()?))
}

/// Why the authentication handshake was refused, if that is what `error` reports.
pub(crate) fn refusal_in(error: &io::Error) -> Option<HandshakeError> {
    error.get_ref()?.downcast_ref().copied()
}

/// Takes an authentication handshake as far as it can go without waiting. Once the other end has
/// proven that it knows the job's token (shared secret), returns the id by which the connecting end
/// named this link.
///
/// The error's kind is `InvalidData` if the other end is another program, and `PermissionDenied`
/// for any other refusal.
pub(crate) fn advance(handshake: &mut Handshake, socket: &PeerSocket) -> io::Result<Option<usize>> {
    let mut outcome = Ok(None);
    loop {
        // A handshake's messages are so short that they always fit into a new socket's send buffer.
        let unsent = std::mem::take(&mut handshake.unsent);
        if !unsent.is_empty() {
            socket.send_short(&unsent)?;
        }
        match outcome {
            Ok(None) => {}
            Ok(Some(id)) => return Ok(Some(id as usize)),
            Err(HandshakeError::Foreign) => {
                return Err(io::Error::new(io::ErrorKind::InvalidData, HandshakeError::Foreign));
            }
            Err(refusal) => return Err(io::Error::new(io::ErrorKind::PermissionDenied, refusal)),
        }
        if handshake.needs_binding() {
            let Some(binding) = socket.advance_tls(handshake.role)? else { return Ok(None) };
            handshake.bind(binding);
            continue;
        }
        let room = &mut [0; HANDSHAKE_MESSAGE_BYTES_MAX][..handshake.missing()];
        match socket.receive(room) {
            Ok(0) => return Ok(None),
            Ok(count) => outcome = handshake.handle(&room[..count]),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(io::Error::new(error.kind(), "it hung up"));
            }
            Err(error) => return Err(error),
        }
    }
}

/// Blocks until a handshake has ended, or `keep_waiting` fails. It returns what [`advance`] does.
pub(crate) fn run(
    handshake: &mut Handshake,
    socket: &PeerSocket,
    keep_waiting: KeepWaiting<'_>,
) -> io::Result<usize> {
    loop {
        if let Some(id) = advance(handshake, socket)? {
            return Ok(id);
        }
        keep_waiting()?;
        poll_readable([socket].into_iter())?;
    }
}

/// Accepts the expected peers, and runs the authentication handshakes on their sockets and on the
/// outgoing sockets, as `Fabric::accept` describes. It serves the Unix sockets of one host.
pub(crate) fn all_peers<E>(
    handshakes: PeerHandshakes<'_, Socket, PeerSocket>,
    report: impl FnOnce(HandshakeFailure) -> E,
) -> Result<Vec<(usize, PeerSocket)>, E> {
    // These sockets stay open until `report` has returned, so that no peer sees a socket close and
    // reports that as the cause of the failure.
    let (mut unproven, mut accepted) = (Vec::new(), Vec::new());
    run_all(handshakes, &mut unproven, &mut accepted).map_err(report)?;
    Ok(accepted)
}

/// Runs the authentication handshakes until all expected and all outgoing links have passed. An
/// incoming socket waits in `unproven`, and moves to `accepted` once it has authenticated as an
/// expected link.
fn run_all(
    handshakes: PeerHandshakes<'_, Socket, PeerSocket>,
    unproven: &mut Vec<(PeerSocket, Handshake)>,
    accepted: &mut Vec<(usize, PeerSocket)>,
) -> Result<(), HandshakeFailure> {
    let PeerHandshakes { secret, mut expected, outgoing, timeout, keep_waiting, .. } = handshakes;
    // These sockets never leave the host.
    let (secret, begun) = (secret.with_tls(false), Instant::now());
    let mut unanswered = Vec::new();
    for (index, &(id, _)) in outgoing.iter().enumerate() {
        unanswered.push((index, caller(secret, ListenerId::ANY, id)?));
    }
    loop {
        for (index, mut handshake) in std::mem::take(&mut unanswered) {
            let failed = |cause| HandshakeFailure { outgoing: Some(index), cause };
            let (_, socket) = &outgoing[index];
            match advance(&mut handshake, socket).map_err(failed)? {
                None if begun.elapsed() > timeout => {
                    return Err(failed(io::ErrorKind::TimedOut.into()));
                }
                None => unanswered.push((index, handshake)),
                Some(_) => {}
            }
        }
        if let Some(listening) = handshakes.listener.filter(|_| !expected.is_empty()) {
            match listening.accept() {
                Ok((socket, address)) if !address.is_unix() || is_own_user(&socket) => {
                    unproven.push((
                        PeerSocket::new(CloseOnFork::new(socket)),
                        listener(secret, ListenerId::ANY)?,
                    ));
                }
                Err(cause) if !is_transient(&cause) => return Err(cause.into()),
                _ => {}
            }
        }
        unproven.drain(..unproven.len().saturating_sub(expected.len() + UNADMITTED_MAX));
        for (socket, mut handshake) in std::mem::take(unproven) {
            match advance(&mut handshake, &socket) {
                Ok(None) => unproven.push((socket, handshake)),
                Ok(Some(id)) => {
                    if let Some(index) = expected.iter().position(|&expected| expected == id) {
                        accepted.push((expected.swap_remove(index), socket));
                    }
                }
                Err(_) => {}
            }
        }
        if expected.is_empty() && unanswered.is_empty() {
            return Ok(());
        }
        keep_waiting()?;
        let connected = unanswered.iter().map(|&(index, _)| &outgoing[index].1);
        let incoming = unproven.iter().map(|(socket, _)| socket);
        let listening = handshakes.listener.filter(|_| !expected.is_empty());
        poll_readable(connected.chain(incoming).map(|socket| &**socket).chain(listening))?;
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use super::*;
    use crate::net::peer_socket::give_up_after;
    use crate::wire::handshake::Role;

    /// Returns the calling and the listening end of a new connection.
    fn connection() -> [PeerSocket; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let calling = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let ends = [calling, listener.accept().unwrap().0];
        ends.map(|end| PeerSocket::new(CloseOnFork::new(end.into())))
    }

    fn patience() -> impl Fn() -> io::Result<()> {
        give_up_after(Duration::from_secs(30), io::ErrorKind::TimedOut)
    }

    /// Runs both ends of a handshake, while `meanwhile` runs. Returns the caller's and the listener's result.
    fn shake(ends: [&PeerSocket; 2], meanwhile: impl FnOnce()) -> [io::Result<usize>; 2] {
        let secret = Secret::of_token("a");
        let handshakes = [caller(secret, ListenerId::ANY, 7), listener(secret, ListenerId::ANY)];
        let mut ends = ends.into_iter();
        std::thread::scope(|scope| {
            let threads = handshakes.map(|handshake| {
                let end = ends.next().unwrap();
                scope.spawn(move || run(&mut handshake.unwrap(), end, &patience()))
            });
            meanwhile();
            threads.map(|thread| thread.join().unwrap())
        })
    }

    #[test]
    fn both_ends_prove_the_token_inside_tls() {
        let [calling, listening] = connection();
        assert_eq!(shake([&calling, &listening], || ()).map(Result::unwrap), [7, 7]);
        assert!(calling.is_encrypted() && listening.is_encrypted());
    }

    #[test]
    fn a_relay_between_two_tls_sessions_is_refused() {
        let ([calling, facing_caller], [facing_listener, listening]) = (connection(), connection());
        let pass = |from: &PeerSocket, to: &PeerSocket, len| {
            let mut message = vec![0; len];
            from.receive_all(&mut message, &patience()).unwrap();
            to.send_short(&message).unwrap();
        };
        let results = shake([&calling, &listening], || {
            pass(&facing_listener, &facing_caller, 32);
            pass(&facing_caller, &facing_listener, 1);
            for (end, role) in [(&facing_caller, Role::Listener), (&facing_listener, Role::Caller)]
            {
                while end.advance_tls(role).unwrap().is_none() {
                    poll_readable([end].into_iter()).unwrap();
                }
            }
            pass(&facing_caller, &facing_listener, HANDSHAKE_MESSAGE_BYTES_MAX);
            pass(&facing_listener, &facing_caller, 32);
        });
        let refusals = results.map(|result| refusal_in(&result.unwrap_err()));
        assert_eq!(refusals, [Some(HandshakeError::OtherToken); 2]);
    }
}
