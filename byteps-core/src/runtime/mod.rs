//! Start-up, and the handles that programs use.

pub(crate) mod batch;
pub(crate) mod bootstrap;
pub(crate) mod calls;
mod compression;
pub(crate) mod handle;
pub(crate) mod member;
mod names;
pub(crate) mod op;
pub(crate) mod pending;
mod residuals;
mod roster_log;
mod scheduler;
mod shared;
mod sigterm;
mod threads;

pub use batch::Batch;
pub use handle::{Runtime, WeakRuntime};
pub use member::serve;
pub(crate) use op::Coding;
pub use op::{Op, Outcome, Reduction};
pub use pending::Pending;
pub(crate) use residuals::{Holder, Kept, Residuals, ResidualsGuard};
pub use scheduler::Scheduler;
pub use shared::SharedBuffer;
