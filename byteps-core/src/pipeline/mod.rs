//! The path of a chunk: the stages, the engine that polls them, and who drives the engine.
//!
//! ```text
//! one host     COORDINATE_REDUCE → REDUCE → BROADCAST
//! a lone rank  PUSH ⇢ owner ⇢ PULL
//! otherwise    COORDINATE_REDUCE → REDUCE → PUSH ⇢ owner ⇢ PULL → COORDINATE_BROADCAST → BROADCAST
//! ```
//!
//! An action on a stored value that a rank takes by itself goes as if the rank were alone.
//!
//! For a compressed tensor, COMPRESS comes before PUSH and DECOMPRESS after PULL, in the lanes.
//!
//! For a tensor on a device, COPYD2H comes before those and COPYH2D after; see `devices`.

mod alone;
mod callbacks;
mod coordinate;
mod devices;
mod engine;
mod glance;
mod meter;
mod network;
mod operation;
mod operations;
mod parcels;
mod seat;
mod stage;
mod staging;
mod statistics;
mod ticket;
mod timer;
mod tokens;

pub(crate) use alone::Alone;
pub(crate) use callbacks::{Callback, is_in_callback};
pub(crate) use engine::{Engine, Parts, Patience};
#[cfg(test)]
pub(crate) use engine::{Input, STALL_CHECK_PERIOD};
pub use glance::with_glance;
pub(crate) use network::{Connections, Setting};
pub(crate) use operation::{Extras, Label, Packet, Submission};
pub(crate) use seat::Seat;
pub(crate) use stage::{Event, Stage};
pub use statistics::Statistics;
pub(crate) use ticket::{Keeper, Stub, Ticket};
