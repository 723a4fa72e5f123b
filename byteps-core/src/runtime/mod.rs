//! Start-up, and the handles that programs use.
//!
//! A `Runtime` is a handle to two things with different lifetimes. The `node` has what belongs to
//! the process, and the `communicator` what belongs to one set of members. `bootstrap` makes a
//! communicator on a node. A job that survives losses has a new pair of them for each of its `views`.

pub(crate) mod batch;
pub(crate) mod bootstrap;
pub(crate) mod calls;
mod communicator;
mod compression;
mod exchanges;
mod expansion;
mod general;
mod group;
pub(crate) mod handle;
mod messages;
mod names;
pub(crate) mod node;
pub(crate) mod op;
pub(crate) mod pending;
mod reductions;
mod relay;
mod residuals;
mod roster_log;
mod scheduler;
mod server;
mod shared;
mod sigterm;
mod stop_request;
mod threaded_driver;
mod threads;
mod view_parts;
mod views;

pub use batch::Batch;
pub use general::{Call, Operands};
pub use handle::{Runtime, WeakRuntime};
pub(crate) use op::CompressionOptions;
pub use op::{Op, Outcome, Reduction};
pub use pending::Pending;
pub(crate) use residuals::{ResidualSnapshot, Residuals, ResidualsGuard};
pub use scheduler::Scheduler;
pub use server::serve;
pub use shared::SharedBuffer;
pub(crate) use sigterm::SigtermWatch;
pub(crate) use stop_request::StopRequest;
#[cfg(test)]
pub(crate) use threaded_driver::ThreadedDriver;
pub(crate) use views::{
    Admission, Holders, StateTransfer, SurvivingValue, ValueName, ViewFollower,
};

pub(crate) use crate::trace::timeline::StepEvent;
pub(crate) use crate::wire::election::ViewPlan;
pub use crate::wire::election::{ChangedProcess, OnLoss, ViewChange};
