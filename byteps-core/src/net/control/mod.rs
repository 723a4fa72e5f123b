//! The TCP connections between the coordinator and the other processes. No tensor travels on them.
//!
//! A process opens a `connection`. A member then hands it to the threads of a `link`. The coordinator
//! has all the other ends in its `server`.

pub(crate) mod connection;
pub(crate) mod link;
pub(crate) mod server;
