//! The memory that the ranks of one host share.
//!
//! `segment` lays out what each rank has there: a `ControlBlock` with its progress counters and two
//! `SignalRing`s, a ring buffer for large tensors, an `EagerRing` for small tensors, and a
//! `PairRing` for its messages to each other rank. `arena` is the separate memory of the user's
//! shared buffers, and of groups.

pub(crate) mod arena;
pub(crate) mod control_block;
pub(crate) mod copying;
pub(crate) mod eager_ring;
#[cfg(test)]
mod model_tests;
pub(crate) mod pair_ring;
pub(crate) mod ring_size;
pub(crate) mod segment;
mod signal_ring;

// The ring buffers and `ControlBlock` import these items from here, so that `model_tests.rs` can
// compile the same files with a model checker's versions.
use std::sync::atomic::{AtomicU64, fence};

use crate::tensor::Span;
