//! `byteps doctor`.

use std::process::Command;

use serde_json::Value;

use crate::job::{Job, Running, Who};
use crate::lab::{Lab, host_of, in_lab};
use crate::process::{Process, byteps, run_script};

fn start(job: Job, arguments: &str, adjust: impl Fn(&Job, Who, &mut Command)) -> Running {
    let mut running = job.prepare();
    for who in running.job.everyone() {
        let mut command = running.as_member(who, byteps(arguments.split(' ')));
        adjust(&running.job, who, &mut command);
        running.add_as(who, &mut command);
    }
    running
}

fn on_hosts(lab: &Lab, hosts: &'static str, arguments: &str) -> Running {
    let job = Job { address: "10.7.0.1:29400".into(), ..Job::new(hosts) };
    start(job, arguments, |job, who, command| lab.place(host_of(job, who), command))
}

#[track_caller]
fn assert_says(process: &Process, phrases: &[&str]) {
    let report = process.stdout();
    assert!(phrases.iter().all(|phrase| report.contains(phrase)), "not {phrases:?} in:\n{report}");
}

#[test]
fn alone_it_says_how_to_start_it() {
    assert_says(
        &Process::run(&mut byteps(["doctor"]), 0),
        &["1 rank(s), 1 host(s)", "advice: this is a job of one"],
    );
}

#[test]
fn it_names_the_rank_whose_limit_is_too_low() {
    let script = "[ $RANK = 1 ] && ulimit -n 100; exec $0 doctor";
    let doctor = Process::run(&mut run_script("-n 2", script), 1);
    assert_says(
        &doctor,
        &["2 rank(s), 1 host(s)", "problem: rank 1 on host 0", "100 files", "raise ulimit -n"],
    );
}

#[test]
fn it_checks_the_devices() {
    let job = || Job { is_on_gpu: true, ..Job::new("aaa") };
    let ended = start(job(), "doctor", |_, _, _| {}).succeed();
    assert_says(ended.rank(0), &["3 GPU(s), NCCL 2.27.3"]);
    let ended = start(job().with("CUDA_VISIBLE_DEVICES", "0,1"), "doctor", |_, _, _| {}).succeed();
    assert_says(ended.rank(0), &["sees 2 GPUs for 3 ranks"]);
    let mut running =
        start(job().with_for(Who::Rank(2), "CUDA_VISIBLE_DEVICES", ""), "doctor", |_, _, _| {});
    let mut first = running.take(Who::Rank(0));
    first.expect_status(1);
    assert_says(&first, &["problem: rank 2 on host 0", "has no GPU"]);
}

#[test]
fn it_measures_each_link_and_finds_a_slow_host_and_a_faster_interface() {
    in_lab(|| {
        let lab = Lab::new(3);
        for (host, rate) in [(0, 40), (1, 4), (2, 40)] {
            lab.run_on(
                host,
                &format!("tc qdisc add dev eth0 root tbf rate {rate}mbit burst 8kb latency 100ms"),
            );
        }
        // The address never leaves the state in which it cannot be bound, since the interface has
        // no carrier.
        for host in (0..3).filter(|_| std::fs::exists("/proc/net/if_inet6").unwrap()) {
            lab.run_on(host, &format!("ip link add ib0 up type veth peer name ib1; ip address add fd00::{}/64 dev ib0", host + 1));
        }
        let ended = on_hosts(&lab, "aabc", "doctor --json").succeed();
        let report: Value = serde_json::from_str(&ended.rank(0).stdout()).unwrap();
        let networks = report["networks"].as_array().unwrap();
        assert_eq!(networks.len(), 2, "docker0 is no network");
        for link in networks[0]["links"].as_array().unwrap() {
            let limit = if link["from"] == 1 { 4e6 } else { 40e6 } / 8.0;
            assert!(
                link["bytes_per_second"]
                    .as_f64()
                    .is_some_and(|rate| rate > 0.0 && rate < 1.5 * limit),
                "{link}"
            );
        }
        assert!(networks.iter().all(|network| network["links"].as_array().unwrap().len() == 6));
        assert_says(
            ended.rank(0),
            &[
                "the load of host 1",
                "set BYTEPS_INTERFACE=10.8.0.0/24",
                "try int8",
                "are one machine",
            ],
        );

        lab.run_on(
            2,
            "ip neighbour replace 10.8.0.1 lladdr 02:00:00:00:00:99 dev fast0 nud permanent",
        );
        let ended = on_hosts(&lab, "abc", "doctor").succeed();
        assert_says(
            ended.rank(0),
            &["network in use: from ", "links failed", "host 2 to host 0 at 10.8.0.1: "],
        );
        assert!(!ended.rank(0).stdout().contains("set BYTEPS_INTERFACE"));
    });
}
