//! Gradient synchronisation for data-parallel training.

pub use byteps_core::*;
