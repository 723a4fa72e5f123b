//! Configuration, start-up, and the handles that programs use.

mod batch;
mod calls;
pub mod checkup;
mod compression;
mod config;
mod environment;
mod handle;
mod labels;
pub(crate) mod launcher;
mod member;
pub mod observer;
mod op;
mod order;
mod pending;
mod residuals;
mod roster_log;
mod scheduler;
mod shared;
mod sigterm;
mod startup;
mod threads;
mod token;
pub(crate) mod variables;
mod venue;

pub use batch::Batch;
pub use config::Config;
pub use handle::{Runtime, WeakRuntime};
pub use member::serve;
pub(crate) use op::Coding;
pub use op::{Op, Outcome, Reduction};
pub(crate) use order::{Errand, Freight, Order};
pub use pending::Pending;
pub(crate) use residuals::{Holder, Kept, Lease, Residuals};
pub use scheduler::Scheduler;
pub use shared::SharedBuffer;
