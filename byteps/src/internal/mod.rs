//! What the command and the bindings need. It may change in any release.

#[cfg(feature = "cuda")]
pub mod foreign;

pub use byteps_core::internal::*;

pub use crate::init::end_at_exit;

pub use byteps_core::{LocalWeights, OuterOptimizer};
