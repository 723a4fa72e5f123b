//! Who is in the job, as state machines without I/O: `handle_*` feeds a machine and `poll_*` drains it.
//!
//! `coordinator` is the coordinator's side. A member's side is `join`, for start-up, and `heartbeat`.
//! `runtime::bootstrap` and `net::control` run these machines on sockets and threads, and the simulator
//! runs the same ones on its own clock and network.

pub(crate) mod coordinator;
pub(crate) mod heartbeat;
pub(crate) mod join;
#[cfg(any(test, fuzzing))]
pub(crate) mod samples;
#[cfg(test)]
mod tests;
