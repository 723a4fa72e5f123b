//! Gradient synchronisation for data-parallel training.
//!
//! ```
//! let bps = byteps::init()?;
//! let mut gradient = vec![bps.rank() as f32; 1000];
//! bps.push_pull("gradient", &mut gradient, byteps::Op::Average)?;
//! # Ok::<(), byteps::Error>(())
//! ```
//!
//! Start such a program with `byteps run -n 4 PROGRAM`. On its own it is a job of one.
//!
//! What these pages show stays compatible. Items that are hidden from them serve the command, the
//! bindings and the tests, and may change in any release.

#[cfg(feature = "burn")]
pub mod burn;
#[cfg(feature = "candle")]
pub mod candle;
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub mod foreign;
mod init;

pub use byteps_core::*;
#[cfg(feature = "cuda")]
pub use byteps_cuda as cuda;
#[doc(hidden)]
pub use init::end_at_exit;
pub use init::init;

#[cfg(all(doctest, feature = "candle"))]
#[doc = include_str!("../../README.md")]
struct Readme;
