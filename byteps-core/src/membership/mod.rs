//! Who is in the job, as state machines without I/O: `handle_*` feeds a machine and `poll_*` drains it.

pub(crate) mod coordinator;
#[cfg(any(test, fuzzing))]
pub(crate) mod samples;
