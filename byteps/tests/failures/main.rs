//! What goes wrong for users, in jobs of real processes. A test's name begins with its row in the
//! table of `docs/internals/testing.md`.

mod chaos;
#[allow(dead_code)]
#[path = "../command/cluster.rs"]
mod cluster;
mod disagreement;
mod doctor;
mod encryption;
mod endings;
mod endurance;
mod forks;
mod host;
mod job;
mod lab;
mod limits;
mod model;
mod networks;
mod numbers;
#[allow(dead_code)]
#[path = "../command/process.rs"]
mod process;
mod rank;
#[allow(dead_code)]
#[path = "../../../byteps-core/tests/trainer/remote.rs"]
mod remote;
mod resets;
mod sockets;
mod startup;
mod status;
mod tokens;
mod training;
