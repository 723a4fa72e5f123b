//! The links between hosts: `listen` chooses the address, `acceptor` and `link` make links, `measure` times
//! one, and `transport` moves frames. A `channel` carries a link's bytes, over TCP or RDMA. `connection` and
//! `outbox` let a link outlive its channel.

mod acceptor;
mod channel;
mod connection;
mod link;
mod listen;
pub(super) mod measure;
mod outbox;
mod ticker;
mod transport;

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

pub(crate) use self::acceptor::Acceptor;
pub(super) use self::channel::Channel;
pub(crate) use self::link::NewLink;
pub(super) use self::transport::LinkTransport;
use super::resume::{STALL_TIMEOUT, break_when_silent, round_trip_of};
use crate::plan::LONG_ROUND_TRIP;
use crate::sys::sockets::Socket;

/// Sets the options of a socket that carries tensors.
pub(super) fn tune(socket: &Socket) -> io::Result<()> {
    // On a short link, transfers with BBR take up to five times as long as with CUBIC if the rate is
    // limited. On a long one, CUBIC slows to a crawl at the smallest loss. Where the better one is not
    // allowed, the system's default stays.
    let is_long = round_trip_of(socket).is_some_and(|round_trip| round_trip >= LONG_ROUND_TRIP);
    let _ = socket.set_tcp_congestion(if is_long { b"bbr" } else { b"cubic" });
    break_when_silent(socket, STALL_TIMEOUT)
}

/// Has `registry` report under `token` when a descriptor becomes readable or writable, unless it
/// already does.
fn watch(registry: &Registry, source: &impl AsFd, token: Token) -> io::Result<()> {
    let interest = Interest::READABLE | Interest::WRITABLE;
    match registry.register(&mut SourceFd(&source.as_fd().as_raw_fd()), token, interest) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        registered => registered,
    }
}
