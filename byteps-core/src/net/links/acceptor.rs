//! A member's listener for its peers. It stays open for as long as any link that it has accepted,
//! so that a peer whose connection has broken can call again.

use std::collections::HashMap;
use std::io;
use std::net::Shutdown;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mio::{Registry, Token};
use rustix::event::{PollFd, PollFlags};

use super::watch;
use crate::lock;
use crate::net::authenticate::{self, UNADMITTED_MAX};
use crate::net::peer_socket::PeerSocket;
use crate::sys::fork::CloseOnFork;
use crate::sys::sockets::{KeepWaiting, Socket, is_transient};
use crate::wire::handshake::{Handshake, ListenerId, Secret};

/// How often a wait for a link calls `keep_waiting`, and how long the thread pauses after `accept`
/// has failed.
const CHECK_PERIOD: Duration = Duration::from_millis(50);

/// A listener, and the thread that accepts and authenticates its connections. The thread starts
/// when links are first expected. Dropping the last clone stops the listening.
#[derive(Clone)]
pub(crate) struct Acceptor(Arc<AcceptorThread>);

struct AcceptorThread {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// What an `Acceptor` shares with its thread.
struct Shared {
    listener: Socket,
    arrivals: Mutex<Arrivals>,
    has_changed: Condvar,
    /// How many links have been expected so far. All their peers may call at once.
    expected: AtomicUsize,
    must_stop: AtomicBool,
}

#[derive(Default)]
struct Arrivals {
    /// The mailbox of each link, by the link's id.
    mailboxes: HashMap<usize, Arc<Mailbox>>,
    /// Why the last `accept` has failed, if it has.
    error: Option<io::Error>,
}

/// Where the thread leaves the newest socket of one link.
#[derive(Default)]
struct Mailbox {
    /// Whether there is a socket, which lets a lane look without taking the lock.
    is_full: AtomicBool,
    contents: Mutex<MailboxContents>,
}

#[derive(Default)]
struct MailboxContents {
    socket: Option<PeerSocket>,
    /// The epoll of the lane that uses the link, and the link's token there.
    lane: Option<(Arc<Registry>, Token)>,
}

/// The accepting end of one link, which gets each socket with which the peer calls.
pub(in crate::net) struct IncomingCalls {
    acceptor: Acceptor,
    id: usize,
    mailbox: Arc<Mailbox>,
}

impl Acceptor {
    /// Takes a listener that does not block.
    pub fn new(listener: Socket) -> Self {
        let shared = Shared {
            listener,
            arrivals: Mutex::default(),
            has_changed: Condvar::new(),
            expected: AtomicUsize::new(0),
            must_stop: AtomicBool::new(false),
        };
        Self(Arc::new(AcceptorThread { shared: Arc::new(shared), thread: Mutex::default() }))
    }

    /// Prepares for `count` more links. Callers must prove that they know `secret`, which must be
    /// the same at every call.
    pub(in crate::net) fn expect(&self, count: usize, secret: Secret) -> io::Result<()> {
        self.0.shared.expected.fetch_add(count, Relaxed);
        let mut thread = lock(&self.0.thread);
        if thread.is_none() {
            let shared = self.0.shared.clone();
            let builder = thread::Builder::new().name("byteps-acceptor".into());
            *thread = Some(builder.spawn(move || shared.run(secret))?);
        }
        Ok(())
    }

    /// Waits for the first socket of the link `id`.
    pub(in crate::net) fn wait_for(
        &self,
        id: usize,
        keep_waiting: KeepWaiting<'_>,
    ) -> io::Result<(PeerSocket, IncomingCalls)> {
        let Shared { arrivals, has_changed, .. } = &*self.0.shared;
        let mut arrivals = lock(arrivals);
        let mailbox = arrivals.mailboxes.entry(id).or_default().clone();
        loop {
            if let Some(socket) = mailbox.take() {
                return Ok((socket, IncomingCalls { acceptor: self.clone(), id, mailbox }));
            }
            arrivals.error.take().map_or_else(keep_waiting, Err)?;
            let waited = has_changed.wait_timeout(arrivals, CHECK_PERIOD);
            (arrivals, _) = waited.unwrap_or_else(PoisonError::into_inner);
        }
    }
}

impl Drop for AcceptorThread {
    fn drop(&mut self) {
        self.shared.must_stop.store(true, Release);
        // Shutting a listener down wakes the thread that polls it.
        let _ = self.shared.listener.shutdown(Shutdown::Both);
        if let Some(thread) = lock(&self.thread).take() {
            let _ = thread.join();
        }
    }
}

impl Shared {
    /// Accepts connections and runs their handshakes, until the `Acceptor` is dropped.
    fn run(&self, secret: Secret) {
        let mut unproven: Vec<(PeerSocket, Handshake)> = Vec::new();
        while !self.must_stop.load(Acquire) {
            match self.accept(secret) {
                Ok(accepted) => {
                    unproven.extend(accepted);
                    lock(&self.arrivals).error = None;
                }
                Err(_) if self.must_stop.load(Acquire) => return,
                Err(error) => {
                    lock(&self.arrivals).error = Some(error);
                    // Without a free descriptor the listener stays readable, and the loop would spin.
                    thread::sleep(CHECK_PERIOD);
                }
            }
            let unproven_max = self.expected.load(Relaxed) + UNADMITTED_MAX;
            unproven.drain(..unproven.len().saturating_sub(unproven_max));
            for (socket, mut handshake) in std::mem::take(&mut unproven) {
                match authenticate::advance(&mut handshake, &socket) {
                    Ok(None) => unproven.push((socket, handshake)),
                    Ok(Some(id)) => {
                        lock(&self.arrivals).mailboxes.entry(id).or_default().put(socket);
                        self.has_changed.notify_all();
                    }
                    Err(_) => {}
                }
            }
            let sockets = unproven.iter().map(|(socket, _)| &**socket).chain([&self.listener]);
            let mut watched = Vec::from_iter(sockets.map(|one| PollFd::new(one, PollFlags::IN)));
            // The poll can only fail by being interrupted, and the loop then looks at all again.
            let _ = rustix::event::poll(&mut watched, None);
        }
    }

    /// Accepts one connection, if one is waiting, and starts its handshake.
    fn accept(&self, secret: Secret) -> io::Result<Option<(PeerSocket, Handshake)>> {
        match self.listener.accept() {
            Ok((socket, _)) => {
                let socket = PeerSocket::new(CloseOnFork::new(socket));
                Ok(Some((socket, authenticate::listener(secret, ListenerId::ANY)?)))
            }
            Err(error) if is_transient(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Mailbox {
    /// Leaves a socket in place of any older one, and wakes the lane.
    fn put(&self, socket: PeerSocket) {
        let mut contents = lock(&self.contents);
        self.is_full.store(true, Release);
        // A new socket is writable, so the lane's epoll reports it at once. If it cannot be
        // registered, it is closed, and the peer calls again.
        let watched = contents.lane.as_ref().map(|(epoll, token)| watch(epoll, &socket, *token));
        if watched.is_none_or(|watched| watched.is_ok()) {
            contents.socket = Some(socket);
        }
    }

    fn take(&self) -> Option<PeerSocket> {
        if !self.is_full.load(Acquire) {
            return None;
        }
        let mut contents = lock(&self.contents);
        self.is_full.store(false, Release);
        contents.socket.take()
    }
}

impl IncomingCalls {
    /// Has each further socket announced by an event for `token` in `registry`.
    pub fn announce_to(&self, registry: Arc<Registry>, token: Token) {
        lock(&self.mailbox.contents).lane = Some((registry, token));
    }

    /// Takes the socket with which the peer has called again, if it has.
    pub fn take(&self) -> Option<PeerSocket> {
        self.mailbox.take()
    }
}

impl Drop for IncomingCalls {
    fn drop(&mut self) {
        lock(&self.acceptor.0.shared.arrivals).mailboxes.remove(&self.id);
    }
}
