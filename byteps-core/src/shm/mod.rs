//! The memory that the ranks of one host share.
//!
//! `segment` lays out what each rank has there: a `control_block` with its cursors and two
//! `signal_ring`s, a staging ring, and an `eager_ring`. `arena` is the separate memory of the
//! user's shared buffers.

pub(crate) mod arena;
pub(crate) mod control_block;
pub(crate) mod eager_ring;
mod mapping;
#[cfg(test)]
mod model_tests;
pub(crate) mod segment;
mod signal_ring;

// The rings and the control block take these from here, so that `model_tests.rs` can compile the same
// files with a model checker's versions.
use std::sync::atomic::{AtomicU64, fence};

use crate::tensor::Span;
