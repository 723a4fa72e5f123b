//! How `byteps status` finds the jobs on its host, with no file that a crash could leave behind.
//!
//! Members and schedulers listen on an abstract Unix socket, which `/proc/net/unix` lists. To a
//! process of the same user, who could read their environment anyway, they say where the coordinator
//! is and what proves the token there.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use rustix::net::SendFlags;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::sys::fork::CloseOnFork;
use crate::sys::sockets::{is_own_user, listen, peer_of, random};
use crate::wire::handshake::Secret;

/// For all beacons together. That of a frozen process never answers.
const PATIENCE: Duration = Duration::from_secs(1);

fn prefix() -> String {
    format!("byteps-job-{}-", rustix::process::geteuid().as_raw())
}

pub(crate) struct DiscoverySocket {
    pub listener: CloseOnFork<Socket>,
    message: Vec<u8>,
}

impl DiscoverySocket {
    pub fn new(coordinator: SocketAddr, secret: Secret) -> io::Result<Self> {
        let listener = listen(&SockAddr::unix(format!("\0{}{:032x}", prefix(), random()?))?)?;
        let message = postcard::to_stdvec(&(coordinator, secret)).map_err(io::Error::other)?;
        Ok(Self { listener, message })
    }

    /// Answers one caller without waiting. Returns whether there was one.
    pub fn answer(&self) -> bool {
        let Ok((caller, _)) = self.listener.accept() else { return false };
        // Another container may have the same user and network, and no business with this job.
        let is_visible = peer_of(caller.as_raw_fd()).is_some_and(|peer| peer.pid != 0);
        if is_own_user(&caller) && is_visible {
            // A caller that has gone needs no answer.
            let _ = rustix::net::send(
                &caller,
                &self.message,
                SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
            );
        }
        true
    }
}

/// The coordinators of this user's jobs that have a process in this network namespace.
pub(crate) fn find() -> io::Result<Vec<(SocketAddr, Secret)>> {
    let (table, prefix) = (std::fs::read("/proc/net/unix")?, format!("@{}", prefix()));
    let table = String::from_utf8_lossy(&table);
    let mut names: Vec<_> =
        table.split_whitespace().filter(|word| word.starts_with(&prefix)).collect();
    names.sort_unstable();
    names.dedup();
    let call = |name: &str| {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).ok()?;
        socket.connect(&SockAddr::unix(format!("\0{}", &name[1..])).ok()?).ok()?;
        (is_own_user(&socket) && socket.set_nonblocking(false).is_ok()).then_some(socket)
    };
    let (due, mut found) = (Instant::now() + PATIENCE, Vec::new());
    // Some at a time, since there may be more than this process may have descriptors.
    for names in names.chunks(256) {
        for socket in Vec::from_iter(names.iter().filter_map(|name| call(name))) {
            let left = due.saturating_duration_since(Instant::now()).max(Duration::from_millis(5));
            let mut message = Vec::new();
            let read = socket
                .set_read_timeout(Some(left))
                .and_then(|()| socket.take(128).read_to_end(&mut message));
            let job = read.ok().and_then(|_| postcard::from_bytes(&message).ok());
            found.extend(job.filter(|job| !found.contains(job)));
        }
    }
    Ok(found)
}
