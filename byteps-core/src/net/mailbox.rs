//! Carries the messages of elections between processes, whatever state their views are in.
//!
//! Each process keeps one listener for as long as it takes part in the job, so a refused connection
//! proves that the process is gone. Each message has a connection and a short-lived thread of its own,
//! so that a frozen process holds up no one. Such messages are rare.

use std::collections::HashSet;
use std::io;
use std::mem::{Discriminant, discriminant};
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::authenticate;
use super::control::connection::{ControlConnection, read_message};
use super::peer_socket::{PeerSocket, give_up_after};
use crate::lock;
use crate::sys::fork::CloseOnFork;
use crate::sys::sockets::{Socket, is_transient};
use crate::wire::control::{self, MESSAGE_BYTES_MAX};
use crate::wire::election::{Envelope, Message, NodeId};
use crate::wire::handshake::{ListenerId, Secret};

/// The most connections that are read at once. Further ones are closed, and their senders try again.
const READERS_MAX: usize = 256;

/// What a `Mailbox` tells its owner.
pub(crate) enum Mail {
    Received(Box<Envelope>),
    /// No such process listens at the address to which a message for it was sent.
    Refused(NodeId),
}

/// A message's receiver and its kind.
type SendKey = (NodeId, Discriminant<Message>);

type Deliver = Arc<dyn Fn(Mail) + Send + Sync>;

/// A process's listener for the messages of elections. Dropping it closes the listener.
pub(crate) struct Mailbox {
    listener: Arc<Socket>,
    secret: Secret,
    timeout: Duration,
    deliver: Deliver,
    /// The messages that are being sent.
    sending: Arc<Mutex<HashSet<SendKey>>>,
    acceptor: Option<JoinHandle<()>>,
}

/// The name under which the process `id` answers, and that no later process at its address has.
fn listener_of(id: NodeId) -> ListenerId {
    ListenerId { job: id, port: 0 }
}

/// Opens an authenticated connection to the mailbox of the process `id`.
pub(crate) fn connect(
    id: NodeId,
    address: SocketAddr,
    secret: Secret,
    timeout: Duration,
) -> io::Result<ControlConnection> {
    ControlConnection::open(address, secret, listener_of(id), timeout)
}

impl Mailbox {
    /// Starts to accept connections for the process `me`. Each may take up to `timeout`.
    pub fn start(
        listener: Socket,
        me: NodeId,
        secret: Secret,
        timeout: Duration,
        deliver: impl Fn(Mail) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let (listener, deliver): (_, Deliver) = (Arc::new(listener), Arc::new(deliver));
        let (accepting, delivering) = (listener.clone(), deliver.clone());
        let accept = move || accept_all(&accepting, listener_of(me), secret, timeout, &delivering);
        let acceptor = Some(Builder::new().name("byteps-mailbox".into()).spawn(accept)?);
        Ok(Self { listener, secret, timeout, deliver, sending: Arc::default(), acceptor })
    }

    /// Sends a message in the background. It is dropped if one of its kind is still on its way to that
    /// process, or if it cannot be delivered.
    pub fn send(&self, to: NodeId, address: SocketAddr, envelope: Envelope) {
        let key = (to, discriminant(&envelope.message));
        if !lock(&self.sending).insert(key) {
            return;
        }
        let (secret, timeout) = (self.secret, self.timeout);
        let (deliver, sending) = (self.deliver.clone(), self.sending.clone());
        let send = move || {
            let mut bytes = Vec::new();
            control::encode(&envelope, &mut bytes);
            let connection = connect(to, address, secret, timeout);
            // The answer may come before this thread ends, and call for another such message.
            lock(&sending).remove(&key);
            let is_in_time = give_up_after(timeout, io::ErrorKind::TimedOut);
            let sent =
                connection.and_then(|connection| connection.socket.send_all(&bytes, &is_in_time));
            use io::ErrorKind::{ConnectionRefused, InvalidData, PermissionDenied};
            if sent.is_err_and(|cause| {
                matches!(cause.kind(), ConnectionRefused | InvalidData | PermissionDenied)
            }) {
                deliver(Mail::Refused(to));
            }
        };
        if Builder::new().name("byteps-post".into()).spawn(send).is_err() {
            lock(&self.sending).remove(&key);
        }
    }

    /// Waits, for `timeout` at most, until the messages that are being sent have been written.
    pub fn flush(&self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        while Arc::strong_count(&self.sending) > 1 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // This makes `accept` fail, which ends its thread.
        let _ = self.listener.shutdown(Shutdown::Both);
        if let Some(acceptor) = self.acceptor.take() {
            let _ = acceptor.join();
        }
    }
}

fn accept_all(
    listener: &Socket,
    own: ListenerId,
    secret: Secret,
    timeout: Duration,
    deliver: &Deliver,
) {
    let readers = Arc::new(());
    loop {
        // The poll can only fail by being interrupted, and `accept` then finds nothing.
        let _ = rustix::event::poll(&mut [PollFd::new(&**listener, PollFlags::IN)], None);
        let socket = match listener.accept() {
            Ok((socket, _)) => PeerSocket::new(CloseOnFork::new(socket)),
            Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => return,
            Err(cause) => {
                // Without a free descriptor the listener stays readable, and this loop would spin.
                if !is_transient(&cause) {
                    std::thread::sleep(Duration::from_millis(10));
                }
                continue;
            }
        };
        if Arc::strong_count(&readers) <= READERS_MAX {
            let (deliver, reader) = (deliver.clone(), readers.clone());
            let read = move || {
                if let Ok(Some(envelope)) = read_envelope(&socket, own, secret, timeout) {
                    deliver(Mail::Received(envelope.into()));
                }
                drop(reader);
            };
            let _ = Builder::new().name("byteps-post".into()).spawn(read);
        }
    }
}

/// Authenticates the caller, and reads its one message. Returns `None` if that is garbled.
fn read_envelope(
    socket: &PeerSocket,
    own: ListenerId,
    secret: Secret,
    timeout: Duration,
) -> io::Result<Option<Envelope>> {
    let is_in_time = give_up_after(timeout, io::ErrorKind::TimedOut);
    authenticate::run(&mut authenticate::listener(secret, own)?, socket, &is_in_time)?;
    let mut bytes = read_message(socket, &give_up_after(timeout, io::ErrorKind::TimedOut))?;
    Ok(control::decode(&mut bytes, MESSAGE_BYTES_MAX).ok().flatten())
}
