//! The trainer, with real ranks as threads and a model that needs no framework.

mod agreement;
mod equivalence;
mod faults;
mod optimizers;
mod processes;
mod sharder;
mod steps;
mod toy;
