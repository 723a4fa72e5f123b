//! The `mio::Token`s that identify the engine's own descriptors in an epoll. A transport's tokens
//! are below these.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

pub(super) const DOORBELL: Token = Token(usize::MAX - 1);
pub(super) const OWNER_TIMER: Token = Token(usize::MAX - 2);
pub(super) const DEVICE_TIMER: Token = Token(usize::MAX - 3);

/// Registers a descriptor, so that the poll reports `token` each time that it becomes readable.
pub(super) fn watch(registry: &Registry, source: &impl AsFd, token: Token) -> io::Result<()> {
    registry.register(&mut SourceFd(&source.as_fd().as_raw_fd()), token, Interest::READABLE)
}
