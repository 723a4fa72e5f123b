//! A simulation of whole jobs in one thread, where a seed decides every delay and every failure.
//!
//! The coordinator is the product's, and so are each member's start-up, heartbeats and engine, with
//! all its stages and its shared memory. The clock, the connections and the threads that drive an engine
//! are stand-ins.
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
