//! Jobs of real processes that survive losses. A test's name begins with its row in the table of
//! `docs/internals/testing.md`.

#[allow(dead_code)]
#[path = "../command/cluster.rs"]
mod cluster;
mod elastic;
mod endings;
#[allow(dead_code)]
#[path = "../failures/job.rs"]
mod job;
#[allow(dead_code)]
#[path = "../failures/lab.rs"]
mod lab;
mod losses;
#[path = "../failures/model.rs"]
mod model;
mod partitions;
#[allow(dead_code)]
#[path = "../command/process.rs"]
mod process;
mod program;
mod programs;
#[allow(dead_code)]
#[path = "../failures/rank.rs"]
mod rank;
#[allow(dead_code)]
#[path = "../../../byteps-core/tests/trainer/remote.rs"]
mod remote;
mod soak;
mod steering;
mod stores;
