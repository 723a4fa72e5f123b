//! Start-up and failure detection, as state machines without I/O. A `handle_*` method gives a
//! machine its input, and a `poll_*` method takes its output.
//!
//! `coordinator` is the coordinator's side. A member's side is `join`, for start-up, and
//! `heartbeat`. `runtime::bootstrap` and `net::control` run these machines on sockets and threads,
//! and the simulator runs the same machines on its own clock and network.

pub(crate) mod coordinator;
pub(crate) mod heartbeat;
pub(crate) mod join;
#[cfg(any(test, fuzzing))]
pub(crate) mod samples;
#[cfg(test)]
mod tests;
