//! Where a job listens.

use std::collections::HashSet;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use crate::cluster::{Cluster, ENDLESS, Layout};
use crate::process::{Process, byteps};

/// The addresses on which a process listens for TCP connections.
fn listening(pid: u32) -> Vec<IpAddr> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let files: HashSet<_> = descriptors.flat_map(|fd| fs::read_link(fd.path())).collect();
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    let rows = tables.iter().flatten().flat_map(|table| table.lines().skip(1));
    rows.map(|row| row.split_whitespace().collect::<Vec<_>>())
        .filter(|row| row[3] == "0A" && files.contains(Path::new(&format!("socket:[{}]", row[9]))))
        .map(|row| parse_address(row[1].split_once(':').unwrap().0))
        .collect()
}

/// The kernel prints an address as hexadecimal 32-bit words in the machine's byte order.
fn parse_address(hex: &str) -> IpAddr {
    let word = |at| u32::from_str_radix(&hex[at..at + 8], 16).unwrap().to_ne_bytes();
    let bytes: Vec<u8> = (0..hex.len()).step_by(8).flat_map(word).collect();
    match <[u8; 4]>::try_from(bytes.as_slice()) {
        Ok(v4) => v4.into(),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).unwrap()).to_canonical(),
    }
}

#[track_caller]
fn assert_loopback_alone(pids: impl IntoIterator<Item = u32>) {
    let addresses: Vec<_> = pids.into_iter().flat_map(listening).collect();
    assert!(!addresses.is_empty(), "the coordinator must listen somewhere");
    assert!(addresses.iter().all(IpAddr::is_loopback), "{addresses:?}");
}

#[test]
fn a_launched_job_listens_on_loopback_alone() {
    let mut command = byteps("bench -n 2 --servers 1 --sizes 4K".split(' '));
    let run = Process::start(command.envs([ENDLESS]));
    run.wait_for_lines(1);
    assert_loopback_alone(run.children(3).into_iter().chain([run.child.id()]));
}

#[test]
fn a_job_whose_coordinator_is_on_loopback_listens_there_alone() {
    for hosts in ["aa", "ab"] {
        let mut cluster = Cluster::running(Layout { hosts, servers: 1, scheduler: false }, &[]);
        assert_loopback_alone(cluster.processes().map(|process| process.child.id()));
    }
}
