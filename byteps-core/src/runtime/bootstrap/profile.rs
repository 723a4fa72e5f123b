//! What this process can find out about its machine.

use std::io;

use rustix::thread::CpuSet;

use crate::config::Config;
use crate::plan::{MemberId, Roster};
use crate::sys::sockets;
use crate::wire::control::PeerInfo;

/// Without what it learns when it reaches the coordinator.
pub(super) fn own(config: &Config, rank: Option<usize>) -> io::Result<PeerInfo> {
    let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    Ok(PeerInfo {
        rank,
        hostname,
        pid: std::process::id(),
        host_id: config.host_id.clone(),
        // Without it, more members count as possible neighbours, and are tried.
        machine: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        processors: (0..CpuSet::MAX_CPU)
            .filter(|&cpu| allowed.is_set(cpu))
            .map(|cpu| cpu as u16)
            .collect(),
        cores: std::thread::available_parallelism().map_or(1, usize::from),
        lanes: config.lanes,
        local_socket: sockets::random()?,
        runs_coordinator: false,
        coordinator_ip: None,
    })
}

/// A member's cores, shared out among all the busy members that may run on them.
pub(super) fn own_cores(member: MemberId, profiles: &[PeerInfo], roster: &Roster) -> usize {
    let own = &profiles[member];
    let busy = roster.worker_hosts.iter().chain(&roster.server_hosts).flatten();
    let rivals = busy.map(|&member| &profiles[member]).filter(|other| {
        let is_shared = |cpu| own.processors.binary_search(cpu).is_ok();
        other.machine == own.machine && other.processors.iter().any(is_shared)
    });
    own.cores / rivals.count().max(1)
}
