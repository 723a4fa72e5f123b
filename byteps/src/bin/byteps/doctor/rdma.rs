//! What to change for RDMA, given what was found.

use byteps::internal::doctor::Port;

use super::advice::{Findings, Severity};
use super::facts::Facts;

/// The least `ulimit -l` that leaves room for a job's rings and buffers, and for a small model in shared buffers.
const LOCKED_BYTES_MIN: u64 = 1 << 30;

/// The largest MTU of RDMA, which needs an Ethernet MTU of about 100 bytes more.
const MTU_MAX: usize = 4096;

impl Findings<'_> {
    pub fn check_rdma(&mut self) {
        let job = self.job;
        if job.hosts.len() == 1 && !job.uses_rdma {
            return;
        }
        let severity = if job.uses_rdma { Severity::Problem } else { Severity::Advice };
        let ports = Vec::from_iter(job.ranks.iter().filter_map(|facts| facts.rdma_port.as_ref()));
        self.of_ranks(severity, |facts, _| {
            let is_expected = job.uses_rdma || facts.has_rdma_device || !ports.is_empty();
            let why = facts.rdma_lack.as_ref().filter(|_| is_expected)?;
            Some(format!("cannot use RDMA: {}", why.replace(char::is_control, " ")))
        });
        if ports.len() < job.ranks.len() {
            return;
        }
        if job.hosts.len() == 1 {
            self.add(Severity::Advice, "no RDMA link was tested, since all ranks share one host; run this on several hosts, or run `byteps selftest`");
        }
        let is_of_another_kind = |port: &Port| port.is_ethernet != ports[0].is_ethernet;
        self.of_ports(severity, |port| {
            is_of_another_kind(port).then(|| {
                format!("which cannot reach rank 0's {}; choose ports of one kind with BYTEPS_RDMA_DEVICE", ports[0])
            })
        });
        if !job.uses_rdma && !ports.iter().copied().any(is_of_another_kind) {
            self.add(Severity::Advice, "every host has an active RDMA port; if you trust that network, since RDMA is not encrypted, set BYTEPS_TRANSPORT=rdma and run this again");
        }
        self.of_ranks(severity, |facts, _| {
            let limit = facts.locked_memory_limit.filter(|&limit| limit < LOCKED_BYTES_MIN)? >> 10;
            Some(format!("may lock {limit} KiB, and RDMA locks the buffers that it sends from; set ulimit -l unlimited, or in Docker --ulimit memlock=-1"))
        });
        self.of_ports(Severity::Advice, |port| {
            let advice = if port.is_ethernet {
                "raise the MTU of its Ethernet interface and the switches to 4200"
            } else {
                "raise it in the subnet manager"
            };
            (port.mtu < MTU_MAX).then(|| format!("whose MTU is below {MTU_MAX}; {advice}"))
        });
        self.of_ports(Severity::Advice, |port| {
            (port.is_ethernet && !port.gid?.is_routable).then(|| {
                "whose GID no router passes on; give its interface an IP address, and check BYTEPS_RDMA_GID_INDEX".into()
            })
        });
    }

    /// Like `of_ranks`, for a `check` of each rank's port. Its message is a clause about that port.
    fn of_ports(&mut self, severity: Severity, check: impl Fn(&Port) -> Option<String>) {
        self.of_ranks(severity, |facts: &Facts, _| {
            let port = facts.rdma_port.as_ref()?;
            Some(format!("has the RDMA port {port}, {}", check(port)?))
        });
    }
}
