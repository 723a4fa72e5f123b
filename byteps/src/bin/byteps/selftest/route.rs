//! The route that a row's tensors really took, read from what the runtime logs at INFO.

use std::fmt;

use super::processes::TestProcesses;
use crate::run::Role;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Route {
    pub nccl: bool,
    /// Whether chunks were copied between a GPU and the host.
    pub copies: bool,
    pub shared_memory: bool,
    pub tcp: bool,
    pub server: bool,
}

/// Pairs of a text that the runtime may log and the remark that the table shows for it.
const REMARKS: [(&str, &str); 4] = [
    ("because ranks share a GPU", "ranks share a GPU"),
    ("because not every rank of its host has NCCL", "without NCCL"),
    ("for min, max and averages", "min, max and integer averages through the host"),
    ("cannot pin host memory", "pageable memory"),
];

impl Route {
    /// Reads the route from the processes' log lines. A row on GPUs has CPU tensors too, for
    /// comparison. So there shared memory counts only if the runtime logs that GPU tensors fell
    /// back to it.
    pub fn taken(processes: &TestProcesses, is_on_gpu: bool) -> Self {
        let mut route = Self::default();
        for (role, line) in processes.lines() {
            let has_received = is_positive_before(line, " received over TCP");
            route.nccl |= line.contains(" sums with NCCL ");
            route.copies |= is_positive_before(line, " bytes from CUDA device");
            route.shared_memory |= if is_on_gpu {
                line.contains(" uses shared memory because ")
            } else {
                is_positive_before(line, " bytes copied through shared memory")
            };
            route.tcp |= has_received;
            route.server |= has_received && matches!(role, Role::Server(_));
        }
        route
    }

    /// Whether this is the `intended` route. Copies are allowed beside NCCL, because even on one
    /// host some operations go through the host's memory.
    pub fn fulfils(self, intended: Self) -> bool {
        self == Self { copies: intended.copies || (intended.nccl && self.copies), ..intended }
    }
}

pub fn remarks(processes: &TestProcesses) -> impl Iterator<Item = &str> {
    let was_logged = |text| processes.lines().any(|(_, line)| line.contains(text));
    REMARKS.into_iter().filter(move |remark| was_logged(remark.0)).map(|remark| remark.1)
}

/// Whether `line` has `text`, with a number above zero as the word before it.
fn is_positive_before(line: &str, text: &str) -> bool {
    let word = line.split_once(text).and_then(|(before, _)| before.rsplit(' ').next());
    word.is_some_and(|word| word.parse().is_ok_and(|count: u64| count > 0))
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            (self.nccl, "NCCL"),
            (self.copies, "copies"),
            (self.shared_memory, "shared memory"),
            (self.tcp, "TCP"),
            (self.server, "server"),
        ];
        let used: Vec<_> = parts.iter().filter(|part| part.0).map(|part| part.1).collect();
        if used.is_empty() { f.write_str("none") } else { f.write_str(&used.join(" + ")) }
    }
}
