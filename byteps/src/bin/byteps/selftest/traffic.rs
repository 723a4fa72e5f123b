//! What a rank's counters say about one kind of tensor, and how a rank reports that to the command.

use byteps::Runtime;
use byteps::internal::doctor::rdma_port_in_use;
use serde_json::{Value, json};

use super::processes::{Report, TestProcesses};
use crate::Result;
use crate::buffer::Location;

/// The kinds of tensor whose traffic is counted separately, because their routes differ.
#[derive(Clone, Copy, PartialEq)]
pub enum TensorKind {
    Cpu,
    /// GPU tensors, in operations that NCCL can do.
    Gpu,
    /// GPU tensors in operations of all kinds, including min, max and averages of integers.
    GpuMixed,
}

impl TensorKind {
    /// The kind of the tensors that are at `location`, in operations that NCCL can do.
    pub fn at(location: &Location) -> Self {
        match location {
            Location::Cpu => Self::Cpu,
            Location::Gpu(_) => Self::Gpu,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Gpu => "gpu",
            Self::GpuMixed => "gpu_mixed",
        }
    }
}

/// How much one rank's counters grew while it exchanged some tensors.
pub struct Traffic {
    pub nccl_calls: u64,
    /// The bytes copied between a GPU and the host, in both directions.
    pub gpu_copy_bytes: u64,
    pub shared_memory_bytes: u64,
    /// The bytes sent to other hosts and received from them.
    pub network_bytes: u64,
    /// Whether those went over RDMA.
    pub is_rdma: bool,
    /// The size of the rank's pinned memory afterwards.
    pub pinned_bytes: u64,
    /// How many servers the rank's job has.
    pub servers: u64,
}

impl Traffic {
    /// Runs `exchange`, and reports its traffic. It must exchange only tensors of this `kind`, and
    /// must wait for them.
    pub fn report<R>(
        bps: &Runtime,
        kind: TensorKind,
        exchange: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let before = bps.statistics();
        let result = exchange()?;
        let after = bps.statistics();
        let growth = |count: fn(&byteps::Statistics) -> u64| count(&after) - count(&before);
        Report::Traffic.send(json!({
            "kind": kind.name(),
            "nccl_calls": growth(|counts| counts.nccl_calls),
            "gpu_copy_bytes": growth(|counts| counts.bytes_from_gpu + counts.bytes_to_gpu),
            "shared_memory_bytes": growth(|counts| counts.copied_bytes),
            "network_bytes": growth(|counts| counts.sent_bytes + counts.received_bytes),
            "is_rdma": rdma_port_in_use(bps).is_some(),
            "pinned_bytes": after.pinned_bytes,
            "servers": bps.servers(),
        }));
        Ok(result)
    }

    /// Collects what all ranks have reported for tensors of this `kind`.
    pub fn collect(processes: &TestProcesses, kind: TensorKind) -> Vec<Self> {
        processes.reports(Report::Traffic).filter_map(|line| Self::parse(line, kind)).collect()
    }

    fn parse(line: &str, kind: TensorKind) -> Option<Self> {
        let report: Value = serde_json::from_str(line).ok()?;
        (report["kind"] == kind.name()).then_some(Self {
            nccl_calls: report["nccl_calls"].as_u64()?,
            gpu_copy_bytes: report["gpu_copy_bytes"].as_u64()?,
            shared_memory_bytes: report["shared_memory_bytes"].as_u64()?,
            network_bytes: report["network_bytes"].as_u64()?,
            is_rdma: report["is_rdma"].as_bool()?,
            pinned_bytes: report["pinned_bytes"].as_u64()?,
            servers: report["servers"].as_u64()?,
        })
    }
}
