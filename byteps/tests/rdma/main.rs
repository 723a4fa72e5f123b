//! Jobs of real processes over RDMA. They use the simulated libibverbs, unless `TEST_REAL_RDMA` is set. The tests
//! in `simulated` need its devices, and `benches/rdma_check` runs the others on Soft-RoCE.

#[allow(dead_code)]
#[path = "../../../byteps-core/tests/runtime/cases.rs"]
mod cases;
#[allow(dead_code)]
#[path = "../command/cluster.rs"]
mod cluster;
#[path = "../../../byteps-core/tests/runtime/every_call.rs"]
mod every_call;
#[allow(dead_code)]
#[path = "../failures/job.rs"]
mod job;
mod jobs;
#[path = "../failures/model.rs"]
mod model;
#[allow(dead_code)]
#[path = "../command/process.rs"]
mod process;
#[allow(dead_code)]
#[path = "../recovery/program.rs"]
mod program;
#[allow(dead_code)]
#[path = "../failures/rank.rs"]
mod rank;
#[allow(dead_code)]
#[path = "../../../byteps-core/tests/trainer/remote.rs"]
mod remote;
mod simulated;
#[allow(dead_code)]
#[path = "../recovery/steering.rs"]
mod steering;

impl job::Job {
    fn over_rdma(self) -> Self {
        let variables = byteps_verbs_sim::env().into_iter();
        variables.fold(self, |job, (name, value)| job.with(name, value.display()))
    }
}
