//! A process dies or freezes: every other one ends with an error that names it, not an echo.

use rustix::process::Signal;

use crate::cluster::{Cluster, Layout};
use crate::process::{Process, run_script};

const ONE_HOST: Layout = Layout::new("aaa");
const TWO_HOSTS: Layout = Layout { servers: 1, ..Layout::new("aabb") };
const LONE_RANKS: Layout = Layout::new("abc");
const LAYOUTS: [Layout; 3] = [ONE_HOST, TWO_HOSTS, LONE_RANKS];

/// Sends the signal to the victim in a running job. Every other process must fail, and the first
/// party that its error names must be `named`.
fn strike(layout: Layout, victim: fn(&mut Cluster) -> Process, signal: Signal, named: &str) {
    // A death must be noticed without the help of heartbeats.
    let heartbeat = if signal == Signal::STOP { "3" } else { "600" };
    let mut cluster = Cluster::running(layout, &[("BYTEPS_HEARTBEAT_TIMEOUT", heartbeat)]);
    let victim = victim(&mut cluster);
    victim.signal(signal);
    for process in cluster.processes() {
        process.expect_status(1);
        let stderr = process.stderr();
        let error = stderr.lines().rfind(|line| line.starts_with("byteps: ")).expect(&stderr);
        let parties = ["rank ", "server", "coordinator"];
        let first = parties.iter().filter_map(|party| error.find(party)).min().expect(error);
        assert!(error[first..].starts_with(named), "{layout:?}: {error}");
    }
}

#[test]
fn a_killed_rank_is_named() {
    for layout in LAYOUTS {
        strike(layout, |job| job.ranks.remove(2), Signal::KILL, "rank 2");
    }
}

#[test]
fn a_killed_rank_is_named_by_the_coordinator_in_rank_0() {
    for layout in LAYOUTS {
        let layout = Layout { scheduler: false, ..layout };
        strike(layout, |job| job.ranks.remove(1), Signal::KILL, "rank 1");
    }
}

#[test]
fn a_killed_rank_0_that_holds_the_coordinator_is_named() {
    for layout in LAYOUTS {
        let layout = Layout { scheduler: false, ..layout };
        strike(layout, |job| job.ranks.remove(0), Signal::KILL, "rank 0");
    }
}

#[test]
fn a_frozen_rank_is_named() {
    for layout in [ONE_HOST, TWO_HOSTS] {
        strike(layout, |job| job.ranks.remove(2), Signal::STOP, "rank 2");
    }
}

#[test]
fn a_frozen_rank_0_that_holds_the_coordinator_is_named() {
    let layout = Layout { scheduler: false, ..TWO_HOSTS };
    strike(layout, |job| job.ranks.remove(0), Signal::STOP, "rank 0");
}

#[test]
fn a_killed_server_is_named() {
    for layout in LAYOUTS {
        let layout = Layout { servers: 2, ..layout };
        strike(layout, |job| job.servers.remove(1), Signal::KILL, "server");
    }
}

#[test]
fn a_frozen_server_is_named() {
    strike(TWO_HOSTS, |job| job.servers.remove(0), Signal::STOP, "server");
}

#[test]
fn a_killed_scheduler_is_named() {
    for layout in LAYOUTS {
        strike(layout, |job| job.scheduler.take().unwrap(), Signal::KILL, "coordinator");
    }
}

#[test]
fn a_frozen_scheduler_is_named() {
    strike(TWO_HOSTS, |job| job.scheduler.take().unwrap(), Signal::STOP, "coordinator");
}

#[test]
fn the_launcher_raises_its_own_limit_on_descriptors_or_names_it() {
    let run = |limit: &str, status| {
        let script =
            format!("ulimit {limit} 40; exec $0 run -n 30 sh -c 'ulimit -n; exec sleep 1'");
        Process::run(&mut run_script("-n 1", &script), status)
    };
    assert_eq!(run("-Sn", 0).stdout().lines().filter(|line| line.ends_with(" 40")).count(), 30);
    run("-n", 126).expect_stderr("raise ulimit -n");
}

#[test]
fn a_rank_that_runs_out_of_descriptors_names_the_limit() {
    for rank in [0, 5] {
        let script = format!("[ $RANK = {rank} ] && ulimit -n 30; exec $0 bench --sizes 4");
        let stderr = Process::run(&mut run_script("-n 12", &script), 1).stderr();
        assert!(stderr.contains("raise ulimit -n") && !stderr.contains("firewall"), "{stderr}");
    }
}
