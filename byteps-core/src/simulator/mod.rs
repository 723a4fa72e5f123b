//! A simulation of whole jobs in one thread, where a seed decides every delay and every failure.
//!
//! The coordinator and each member's engine are the product's, with all their stages and their
//! shared memory. The clock, the connections, the conversation at start-up and the threads that drive
//! an engine are stand-ins.
//!
//! A `Scenario` says what happens, a `World` plays it, and the `checker` judges the `Record`.

mod caller;
mod checker;
pub(crate) mod clock;
mod member;
mod network;
mod port;
mod scenario;
mod tests;
mod trouble;
mod world;
