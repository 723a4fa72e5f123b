//! The trainer, with real ranks as threads and a model that needs no framework.

mod agreement;
mod device;
mod equivalence;
mod faults;
mod optimizers;
mod oracle;
mod overlap;
mod priority;
mod processes;
mod remote;
mod sharder;
mod steps;
mod toy;
