//! The route that a row's tensors really took, read from the ranks' counters.

use std::fmt;

use super::processes::TestProcesses;
use super::rows::RowPlan;
use super::traffic::{TensorKind, Traffic};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub nccl: bool,
    /// Whether chunks were copied between a GPU and the host.
    pub copies: bool,
    pub shared_memory: bool,
    pub tcp: bool,
    pub rdma: bool,
    /// Whether the job that used the network had a server. The ranks do not count its bytes separately.
    pub server: bool,
}

impl Route {
    /// Reads the route of the tensors that the row is about. A row on GPUs has CPU tensors too, for
    /// comparison, and those do not count.
    pub fn taken(plan: &RowPlan, processes: &TestProcesses) -> Self {
        let kind = if plan.gpus > 0 { TensorKind::Gpu } else { TensorKind::Cpu };
        Self::of(&Traffic::collect(processes, kind))
    }

    fn of(reports: &[Traffic]) -> Self {
        let any = |condition: fn(&Traffic) -> bool| reports.iter().any(condition);
        Self {
            nccl: any(|traffic| traffic.nccl_calls > 0),
            copies: any(|traffic| traffic.gpu_copy_bytes > 0),
            shared_memory: any(|traffic| traffic.shared_memory_bytes > 0),
            tcp: any(|traffic| traffic.network_bytes > 0 && !traffic.is_rdma),
            rdma: any(|traffic| traffic.network_bytes > 0 && traffic.is_rdma),
            server: any(|traffic| traffic.network_bytes > 0 && traffic.servers > 0),
        }
    }
}

/// Lists what the table says after the route, for a row that took its intended route.
pub fn remarks(plan: &RowPlan, processes: &TestProcesses) -> Vec<&'static str> {
    let mut remarks = Vec::from_iter(plan.why_no_nccl);
    if plan.has_host_ids {
        remarks.push("NCCL over sockets on a shared GPU");
    }
    let mixed = Traffic::collect(processes, TensorKind::GpuMixed);
    if plan.intended.nccl && Route::of(&mixed).shared_memory {
        remarks.push("min, max and integer averages through the host");
    }
    let mut on_gpus = mixed.into_iter().chain(Traffic::collect(processes, TensorKind::Gpu));
    if on_gpus.any(|traffic| traffic.gpu_copy_bytes > 0 && traffic.pinned_bytes == 0) {
        remarks.push("pageable memory");
    }
    remarks
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            (self.nccl, "NCCL"),
            (self.copies, "copies"),
            (self.shared_memory, "shared memory"),
            (self.tcp, "TCP"),
            (self.rdma, "RDMA"),
            (self.server, "server"),
        ];
        let used: Vec<_> = parts.iter().filter(|part| part.0).map(|part| part.1).collect();
        if used.is_empty() { f.write_str("none") } else { f.write_str(&used.join(" + ")) }
    }
}
