//! How `byteps status` finds the jobs on its host, with no file that a crash could leave behind.
//!
//! Members and schedulers listen on an abstract Unix socket, which `/proc/net/unix` lists. They
//! tell a process of the same user the coordinator's address, and the `Secret` that authenticates
//! to the coordinator. That user could read their environment anyway.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use rustix::net::SendFlags;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::sys::fork::CloseOnFork;
use crate::sys::sockets::{is_own_user, listen, peer_of, random};
use crate::wire::handshake::Secret;

/// How long `find` waits in all for this host's byteps processes to say where their coordinators
/// are. A frozen process never answers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// The prefix of the names of the Unix sockets on which this user's processes answer
/// `byteps status`.
fn prefix() -> String {
    format!("byteps-job-{}-", rustix::process::geteuid().as_raw())
}

/// The socket on which a process tells `byteps status` where its coordinator is.
pub(crate) struct DiscoverySocket {
    pub listener: CloseOnFork<Socket>,
    /// The answer to send: the coordinator's address and the secret that authenticates to it,
    /// encoded.
    message: Vec<u8>,
}

impl DiscoverySocket {
    pub fn new(coordinator: SocketAddr, secret: Secret) -> io::Result<Self> {
        let listener = listen(&SockAddr::unix(format!("\0{}{:032x}", prefix(), random()?))?)?;
        let message = postcard::to_stdvec(&(coordinator, secret)).map_err(io::Error::other)?;
        Ok(Self { listener, message })
    }

    /// Accepts one connection without waiting, and sends it the coordinator's address and secret if
    /// the other end is a process of the same user that is visible in this pid namespace. Returns
    /// whether a connection was accepted.
    pub fn answer(&self) -> bool {
        let Ok((caller, _)) = self.listener.accept() else { return false };
        // A process of another container may have the same user and network, but must not learn the
        // secret. Its pid shows as 0 here.
        let is_visible = peer_of(caller.as_raw_fd()).is_some_and(|peer| peer.pid != 0);
        if is_own_user(&caller) && is_visible {
            // A failed send is ignored, since the other end has then closed its socket.
            let _ = rustix::net::send(
                &caller,
                &self.message,
                SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
            );
        }
        true
    }
}

/// Returns the address and the secret of the coordinator of each of this user's jobs that has a
/// process in this network namespace.
pub(crate) fn find() -> io::Result<Vec<(SocketAddr, Secret)>> {
    let table = std::fs::read("/proc/net/unix")?;
    let prefix = format!("@{}", prefix());
    let table = String::from_utf8_lossy(&table);
    let mut names: Vec<_> =
        table.split_whitespace().filter(|word| word.starts_with(&prefix)).collect();
    names.sort_unstable();
    names.dedup();
    let connect = |name: &str| {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).ok()?;
        socket.connect(&SockAddr::unix(format!("\0{}", &name[1..])).ok()?).ok()?;
        (is_own_user(&socket) && socket.set_nonblocking(false).is_ok()).then_some(socket)
    };
    let due = Instant::now() + ANSWER_TIMEOUT;
    let mut found = Vec::new();
    // Connect to 256 sockets at a time, since there may be more sockets than this process may have
    // descriptors.
    for names in names.chunks(256) {
        for socket in Vec::from_iter(names.iter().filter_map(|name| connect(name))) {
            let left = due.saturating_duration_since(Instant::now()).max(Duration::from_millis(5));
            let mut message = Vec::new();
            let read = socket
                .set_read_timeout(Some(left))
                .and_then(|()| socket.take(128).read_to_end(&mut message));
            if read.is_ok()
                && let Ok(job) = postcard::from_bytes(&message)
                && !found.contains(&job)
            {
                found.push(job);
            }
        }
    }
    Ok(found)
}
