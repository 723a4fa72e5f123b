//! The trainer, with real ranks as threads and a model that needs no framework.

mod agreement;
mod batch_loop;
mod checkpoints;
mod cores;
mod device;
mod diloco;
mod elastic;
mod equivalence;
mod faults;
mod format_1;
mod groups;
#[allow(dead_code)]
#[path = "../runtime/job.rs"]
mod job;
mod kept;
#[path = "../store/processes.rs"]
mod members;
mod modes;
mod optimizers;
mod oracle;
mod overlap;
mod priority;
mod processes;
mod remote;
mod resume;
mod schedules;
mod sharded;
mod sharder;
mod stalled;
mod steps;
mod stored;
mod toy;
