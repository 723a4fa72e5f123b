//! The path of a chunk: the stages, the engine that polls them, and who drives the engine.
//!
//! ```text
//! one host     COORDINATE_REDUCE → REDUCE → BROADCAST
//! a lone rank  PUSH ⇢ owner ⇢ PULL
//! otherwise    COORDINATE_REDUCE → REDUCE → PUSH ⇢ owner ⇢ PULL → COORDINATE_BROADCAST → BROADCAST
//! ```

mod coordinate;
mod engine;
mod network;
mod operations;
mod seat;
mod stage;
mod staging;
mod ticket;

pub(crate) use engine::{Engine, Parts};
pub(crate) use operations::{Label, Submission};
pub(crate) use seat::Seat;
pub(crate) use ticket::Ticket;
