//! The path of a chunk: the stages, the engine that polls them, and who drives the engine.
//!
//! ```text
//! one host     COORDINATE_REDUCE → REDUCE → BROADCAST
//! a lone rank  PUSH ⇢ owner ⇢ PULL
//! otherwise    COORDINATE_REDUCE → REDUCE → PUSH ⇢ owner ⇢ PULL → COORDINATE_BROADCAST → BROADCAST
//! ```
//!
//! For a tensor on a device, COPYD2H comes before PUSH and COPYH2D after PULL; see `devices`.

mod coordinate;
mod devices;
mod engine;
mod network;
mod operations;
mod seat;
mod stage;
mod staging;
mod ticket;
mod timer;

pub(crate) use engine::{Engine, Parts};
pub(crate) use operations::{Label, Submission};
pub(crate) use seat::Seat;
pub(crate) use stage::{Event, Stage};
pub(crate) use ticket::Ticket;
