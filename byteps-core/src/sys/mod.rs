//! Thin wrappers of the operating system: sockets, and what a forked child must not inherit.

pub(crate) mod fork;
pub(crate) mod sockets;
