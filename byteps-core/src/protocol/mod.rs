//! What processes say to each other, and the state machines that decide. Nothing here touches a
//! socket, a thread or a clock: `handle_*` feeds a machine and `poll_*` drains it.

pub(crate) mod coder;
pub(crate) mod control;
pub(crate) mod coordinator;
pub(crate) mod fault;
pub(crate) mod frame;
pub(crate) mod handshake;
pub(crate) mod host_log;
pub(crate) mod owner;
pub(crate) mod planes;
pub(crate) mod pool;
pub(crate) mod queue;
#[cfg(any(test, fuzzing))]
pub(crate) mod samples;
pub(crate) mod status;
pub(crate) mod store;
pub(crate) mod window;
