//! The rows of the selftest's table, and how each is laid out on the machine's hardware.

use super::hardware::Hardware;
use super::rank::Task;
use super::route::Route;

/// The most GPUs that a row with [`Hosts::AllGpus`] uses.
const GPUS_MAX: usize = 8;

pub struct Row {
    pub name: &'static str,
    task: Task,
    hosts: Hosts,
    servers: usize,
    nccl: Nccl,
}

enum Hosts {
    /// The number of ranks on each host.
    Of(&'static [usize]),
    /// One host, with a rank for each GPU, and at least two.
    AllGpus,
}

/// What a row does about NCCL.
#[derive(Clone, Copy, PartialEq)]
enum Nccl {
    Required,
    IfPresent,
    /// NCCL is left on, and byteps must see that it is of no use.
    Unused,
    /// NCCL is left on, but all ranks are on one GPU, so byteps must do without it.
    Impossible,
    Off,
}

const fn row(name: &'static str, task: Task, hosts: Hosts, servers: usize, nccl: Nccl) -> Row {
    Row { name, task, hosts, servers, nccl }
}

pub const CPU_ROWS: [Row; 5] = {
    use {Hosts::*, Nccl::*, Task::*};
    [
        row("CPU, one host", Operations, Of(&[3]), 0, Unused),
        row("CPU, two hosts", Operations, Of(&[2, 2]), 0, Unused),
        row("CPU, with a server", Operations, Of(&[2, 1]), 1, Unused),
        row("CPU, lone ranks", Operations, Of(&[1, 1, 1]), 0, Unused),
        row("CPU, a rank is killed", Outlive, Of(&[2, 1]), 0, Unused),
    ]
};

/// The rows for GPUs. Those that need least come first, so that the first failure points at its
/// cause.
pub const GPU_ROWS: [Row; 11] = {
    use {Hosts::*, Nccl::*, Task::*};
    [
        row("GPU, lone ranks", Operations, Of(&[1, 1]), 0, Unused),
        row("GPU, shared by ranks", Operations, Of(&[3]), 0, Impossible),
        row("GPU, NCCL off", Operations, Of(&[2, 1]), 0, Off),
        row("GPU, NCCL on one host", NcclOperations, AllGpus, 0, Required),
        row("GPU, NCCL on two hosts", NcclOperations, Of(&[2, 2]), 0, Required),
        row("GPU, NCCL with a server", NcclOperations, Of(&[2, 1]), 1, Required),
        row("GPU, kernel on one host", Kernel, Of(&[3]), 0, Required),
        row("GPU, kernel on two hosts", Kernel, Of(&[3, 1]), 0, Required),
        row("GPU, waits for the stream", AfterStream, Of(&[2, 1]), 0, IfPresent),
        row("GPU, in_stream order", InStream, Of(&[2, 1]), 0, IfPresent),
        row("GPU, a rank is killed", Outlive, Of(&[2]), 0, IfPresent),
    ]
};

/// A row's job.
pub struct RowPlan {
    pub task: Task,
    /// The number of ranks on each host.
    pub hosts: Vec<usize>,
    pub servers: usize,
    /// The ranks take turns at this many GPUs; with none, tensors are on the CPU.
    pub gpus: usize,
    pub is_nccl_off: bool,
    /// Whether each rank gets an `NCCL_HOSTID` of its own, so that NCCL accepts several on one GPU.
    pub has_host_ids: bool,
    /// Why the GPUs of a host exchange tensors without NCCL, if they do.
    pub why_no_nccl: Option<&'static str>,
    pub intended: Route,
}

impl Row {
    /// Lays the row out on `hardware`. The error says why the row cannot run.
    pub fn plan(&self, hardware: Option<&Hardware>, uses_rdma: bool) -> Result<RowPlan, String> {
        let present = hardware.map_or(0, |hardware| hardware.gpus.len());
        let gpus = if self.nccl == Nccl::Impossible { 1 } else { present };
        let hosts = match self.hosts {
            Hosts::Of(hosts) => hosts.to_vec(),
            Hosts::AllGpus => vec![gpus.clamp(2, GPUS_MAX)],
        };
        let uses_nccl = match (self.nccl, hardware.map(|hardware| &hardware.nccl)) {
            (Nccl::Required, Some(Err(missing))) => return Err(missing.clone()),
            (Nccl::Required | Nccl::IfPresent, Some(Ok(_))) => true,
            _ => false,
        };
        if hardware.is_some_and(|it| it.is_exclusive) && hosts.iter().sum::<usize>() > gpus {
            return Err("ranks would share a GPU, which its compute mode forbids".into());
        }
        let largest = hosts.iter().copied().max().unwrap_or(0);
        let intended = Route {
            nccl: uses_nccl,
            copies: gpus > 0 && (!uses_nccl || hosts.len() > 1),
            shared_memory: largest > 1 && !uses_nccl,
            tcp: hosts.len() > 1 && !uses_rdma,
            rdma: hosts.len() > 1 && uses_rdma,
            server: self.servers > 0,
        };
        let is_nccl_off = self.nccl == Nccl::Off;
        let has_host_ids = uses_nccl && largest > gpus;
        let has_nccl = !is_nccl_off && hardware.is_some_and(|hardware| hardware.nccl.is_ok());
        let why = if has_nccl { "ranks share a GPU" } else { "without NCCL" };
        let why_no_nccl = (intended.copies && intended.shared_memory).then_some(why);
        let Self { task, servers, .. } = *self;
        Ok(RowPlan { task, hosts, servers, gpus, is_nccl_off, has_host_ids, why_no_nccl, intended })
    }
}

impl RowPlan {
    /// Formats the number of ranks on each host, such as `2+1`.
    pub fn layout(&self) -> String {
        self.hosts.iter().map(usize::to_string).collect::<Vec<_>>().join("+")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_that_admit_one_process_get_no_more() {
        let gpus = vec![String::new(); 3];
        let hardware = Hardware { gpus, is_exclusive: true, driver: 0, nccl: Ok(String::new()) };
        let skipped = GPU_ROWS.iter().filter(|row| row.plan(Some(&hardware), false).is_err());
        let skipped: Vec<_> = skipped.map(|row| row.name).collect();
        assert_eq!(
            skipped,
            ["GPU, shared by ranks", "GPU, NCCL on two hosts", "GPU, kernel on two hosts"]
        );
    }
}
