//! A and C: hosts with several interfaces, odd names, firewalls and broken links.

use std::fs;

use crate::chaos::exchange_in_every_way;
use crate::job::{Job, Running, Who, Work};
use crate::lab::{Lab, address, in_lab};
use crate::rank::as_rank;

/// The address and the port at each end of each TCP connection on a rank's host.
fn connections(running: &Running, rank: usize) -> Vec<[(String, u16); 2]> {
    let table =
        |name| fs::read_to_string(format!("/proc/{}/net/{name}", running.rank(rank).child.id()));
    let end = |text: &str| {
        let (ip, port) = text.split_once(':').unwrap();
        let ip = u32::from_str_radix(&ip[ip.len() - 8..], 16).unwrap().to_ne_bytes();
        (std::net::Ipv4Addr::from(ip).to_string(), u16::from_str_radix(port, 16).unwrap())
    };
    let tables = [table("tcp"), table("tcp6")];
    let rows = tables.iter().flatten().flat_map(|table| table.lines().skip(1));
    let rows = rows.map(|row| Vec::from_iter(row.split_whitespace())).filter(|row| row[3] == "01");
    rows.map(|row| [end(row[1]), end(row[2])]).collect()
}

/// Where rank 1 has called rank 0 for the tensors. Ends the job.
fn data_listener(running: Running) -> (String, u16) {
    let running = running.under_way();
    let is_coordinator = |port: u16| running.job.address.ends_with(&format!(":{port}"));
    let mut called =
        connections(&running, 1).into_iter().map(|[_, to]| to).filter(|to| !is_coordinator(to.1));
    let data_listener = called.next().unwrap();
    running.release().succeed();
    data_listener
}

fn as_holding_rank() {
    as_rank(|rank| rank.work(2).map(|()| rank.hold()));
}

#[test]
fn a2_the_interface_that_reached_the_coordinator_is_taken_unless_another_is_named() {
    as_holding_rank();
    in_lab(|| {
        let (lab, job) = (Lab::new(2), || Job::new("ab"));
        assert_eq!(data_listener(lab.start(job(), "10.7.0.1")).0, "10.7.0.1");
        for (name, value) in [
            ("BYTEPS_INTERFACE", "fast0"),
            ("BYTEPS_INTERFACE", "10.8.0.0/16"),
            ("DMLC_INTERFACE", "fast0"),
        ] {
            assert_eq!(data_listener(lab.start(job().with(name, value), "10.7.0.1")).0, "10.8.0.1");
        }
        let misnamed = job().with_for(Who::Rank(1), "BYTEPS_INTERFACE", "ib0");
        lab.start(misnamed, "10.7.0.1").verdict(&[
            "rank 1 (",
            "no address on \"ib0\"",
            "fast0 (10.8.0.2)",
        ]);
    });
}

#[test]
fn a2_an_unreachable_pair_is_named_at_start_up() {
    as_rank(|_| panic!("the job has formed"));
    in_lab(|| {
        let lab = Lab::new(4);
        lab.set_cut(1, 2, true);
        let silent = lab.start(Job::new("abcd"), "10.7.0.1");
        let refused = lab.start(Job::new("ab").with("BYTEPS_INTERFACE", "docker0"), "10.7.0.1");
        refused.verdict(&["the link between rank 1 (", "and rank 0 (", "connecting to 172.17.0.1"]);
        silent.verdict(&[
            "the link between rank 2 (",
            "and rank 1 (",
            "connecting to 10.7.0.2",
            "firewall",
        ]);
    });
}

#[test]
fn a3_the_roots_own_name_may_resolve_to_loopback_there() {
    as_rank(|rank| rank.work(2));
    in_lab(|| {
        let lab = Lab::new(3);
        lab.set_names(0, "127.0.1.1 root\n");
        (1..3).for_each(|host| lab.set_names(host, "10.7.0.1 root\n"));
        // With "aba", a rank that has come over loopback calls one on another host, and is called.
        for (hosts, has_scheduler) in [("aab", false), ("aba", false), ("abab", true)] {
            lab.start(Job { has_scheduler, servers: 1, ..Job::new(hosts) }, "root").succeed();
        }
    });
}

#[test]
fn a4_the_root_may_be_ipv6_or_a_name_that_resolves_only_later() {
    as_rank(|rank| rank.work(2));
    in_lab(|| {
        let lab = Lab::new(2);
        let running = lab.start(Job::new("aab"), "root.cluster");
        std::thread::sleep(std::time::Duration::from_millis(500));
        (0..2).for_each(|host| lab.set_names(host, "10.7.0.1 root.cluster\n"));
        running.succeed();
        lab.start(Job::new("ab").with("BYTEPS_STARTUP_TIMEOUT", 1), "nowhere")
            .fail(&["nowhere:", "lookup"]);
        if fs::exists("/proc/net/if_inet6").unwrap() {
            (0..2).for_each(|host| {
                lab.run_on(host, &format!("ip address add fd07::{}/64 dev eth0 nodad", host + 1))
            });
            lab.start(Job::new("aab"), "[fd07::1]").succeed();
        }
    });
}

#[test]
fn a6_a_port_range_and_an_advertised_address_are_kept_to() {
    as_holding_rank();
    in_lab(|| {
        let lab = Lab::new(2);
        lab.set_names(0, "10.8.0.1 outside\n");
        let job = Job::new("ab").with("BYTEPS_PORT_RANGE", "4000-4000");
        let mapped = job.with_for(Who::Rank(0), "BYTEPS_ADVERTISE_ADDRESS", "outside");
        assert_eq!(data_listener(lab.start(mapped, "10.7.0.1")), ("10.8.0.1".into(), 4000));
        let crowded = Job::new("aabb").with("BYTEPS_PORT_RANGE", "4100-4100");
        lab.start(crowded, "10.7.0.1")
            .verdict(&["every port of BYTEPS_PORT_RANGE=4100-4100 in use"]);
    });
}

#[test]
fn c1_a_link_that_goes_silent_is_named_although_both_ends_reach_the_coordinator() {
    as_rank(|rank| rank.work(usize::MAX));
    in_lab(|| {
        let lab = Lab::new(3);
        let start =
            |job: Job| lab.start(job.with("BYTEPS_HEARTBEAT_TIMEOUT", 4), &address(0)).under_way();
        let jobs = Vec::from_iter(Job::every("abc").map(start));
        lab.set_cut(1, 2, true);
        jobs.into_iter().for_each(|job| {
            job.verdict(&["the link between", "rank 1 (", "rank 2 (", "timed out"])
        });
    });
}

#[test]
fn c1_a_host_that_goes_silent_is_named() {
    as_rank(|rank| rank.work(usize::MAX));
    in_lab(|| {
        let lab = Lab::new(2);
        let mut running =
            lab.start(Job::new("aab").with("BYTEPS_HEARTBEAT_TIMEOUT", 3), &address(0)).under_way();
        lab.set_unplugged(1, true);
        let error = crate::job::error_of(&mut running.take(Who::Rank(2))).unwrap();
        assert!(error.starts_with("rank 0 (") && error.contains("died or is cut off"), "{error}");
        running.verdict(&["rank 2 (", "frozen or cut off"]);
    });
}

#[test]
fn a_host_with_a_slow_link_owns_nothing_and_every_call_still_works() {
    as_rank(|rank| rank.work(2).and_then(|()| exchange_in_every_way(rank, 0)));
    in_lab(|| {
        let lab = Lab::new(4);
        lab.run_on(0, "tc qdisc add dev eth0 root tbf rate 40mbit burst 32kb latency 50ms");
        for work in [Work::Operations, Work::Store] {
            let job = Job { work, servers: 1, ..Job::new("abbc") }.with("BYTEPS_LOG_LEVEL", "INFO");
            let logs = lab.start(job, &address(0)).succeed().logs();
            assert!(logs.contains("the links are unequal, so the hosts own 0.0%, "), "{logs}");
        }
    });
}
