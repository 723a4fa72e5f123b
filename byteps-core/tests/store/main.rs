//! The store, with ranks as threads and as processes.

mod calls;
mod checkpoints;
mod faults;
#[allow(dead_code)]
#[path = "../runtime/job.rs"]
mod job;
mod mxnet_device;
mod optimizers;
mod oracle;
mod overflow;
mod processes;
mod rows;
mod staleness;
mod support;
