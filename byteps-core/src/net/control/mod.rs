//! The TCP connections between the coordinator and the other processes. No tensor travels on them.
//!
//! A process opens a `ControlConnection`. A member then hands that connection to the threads of a
//! `ControlLink`. The coordinator's ends of all connections are in its `ControlServer`.

pub(crate) mod connection;
pub(crate) mod link;
pub(crate) mod server;
