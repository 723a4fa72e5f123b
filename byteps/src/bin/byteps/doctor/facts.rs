//! What a rank finds out about its own process and machine.

use byteps::internal::doctor::{self, Port};
use byteps::{Config, Runtime, cuda};
use rustix::net::{AddressFamily, SocketType, sockopt};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::{Deserialize, Serialize};

/// One rank's machine, limits and devices. A limit of `None` means unlimited.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Facts {
    pub hostname: String,
    /// The kernel's boot id, which tells machines apart whatever their names and containers.
    pub machine: String,
    pub has_host_id: bool,
    /// The number of cores that the process may use.
    pub cores: usize,
    pub machine_cores: usize,
    pub open_files_limit: Option<u64>,
    pub address_space_limit: Option<u64>,
    pub locked_memory_limit: Option<u64>,
    pub may_use_cubic: bool,
    pub may_use_bbr: bool,
    pub gpus: usize,
    pub nccl: Option<String>,
    /// Why there is no GPU, or else no NCCL.
    pub lack: Option<String>,
    /// Why a setting of NCCL in the environment makes byteps refuse it.
    pub nccl_refusal: Option<String>,
    /// What is unsafe about a setting of NCCL in the environment.
    pub nccl_warning: Option<String>,
    /// Whether the kernel has NVIDIA's module, and so probably a GPU.
    pub has_gpu_module: bool,
    /// The RDMA port that the rank uses, or would use.
    pub rdma_port: Option<Port>,
    /// Why there is no such port.
    pub rdma_lack: Option<String>,
    /// Whether the kernel knows of an RDMA adapter.
    pub has_rdma_device: bool,
}

impl Facts {
    pub fn own(bps: &Runtime, config: &Config) -> Self {
        let may_use = |congestion_control| {
            let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None);
            socket
                .and_then(|socket| sockopt::set_tcp_congestion(socket, congestion_control))
                .is_ok()
        };
        let gpus = cuda::devices();
        let nccl = gpus.clone().and_then(|_| cuda::nccl_version());
        let rdma_port = doctor::rdma_port_in_use(bps)
            .map_or_else(|| doctor::choose_rdma_port(config, bps.local_rank()), Ok);
        let may_lock_freely =
            capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK));
        // SAFETY: `sysconf` takes no pointer, and only returns a number.
        let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
        Self {
            hostname: rustix::system::uname().nodename().to_string_lossy().into(),
            machine: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
                .unwrap_or_default()
                .trim()
                .into(),
            has_host_id: std::env::var_os("BYTEPS_HOST_ID").is_some(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            machine_cores: online.max(1) as usize,
            open_files_limit: getrlimit(Resource::Nofile).current,
            address_space_limit: getrlimit(Resource::As).current,
            locked_memory_limit: getrlimit(Resource::Memlock).current.filter(|_| !may_lock_freely),
            may_use_cubic: may_use("cubic"),
            may_use_bbr: may_use("bbr"),
            gpus: gpus.unwrap_or(0),
            lack: nccl.as_ref().err().map(ToString::to_string),
            nccl: nccl.ok(),
            nccl_refusal: cuda::check_nccl_settings().err().as_ref().map(ToString::to_string),
            nccl_warning: cuda::nccl_settings_warning(),
            has_gpu_module: std::path::Path::new("/proc/driver/nvidia").exists(),
            rdma_lack: rdma_port.clone().err(),
            rdma_port: rdma_port.ok(),
            has_rdma_device: std::fs::read_dir("/sys/class/infiniband")
                .is_ok_and(|mut devices| devices.next().is_some()),
        }
    }
}
