//! GPU tensors on the simulated driver, with a process for each rank. Nothing here runs on a real
//! GPU.

#[path = "../../../byteps-core/tests/runtime/cases.rs"]
mod cases;
mod conformance;
mod fallbacks;
mod faults;
mod job;
mod rank;
#[path = "../../../byteps-core/tests/trainer/remote.rs"]
mod remote;
mod routes;
mod streams;
mod trainer;
