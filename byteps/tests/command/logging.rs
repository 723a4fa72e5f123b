//! `BYTEPS_LOG_LEVEL`: INFO shows that a job is distributed, and TRACE where a chunk goes.

use std::time::{Duration, SystemTime};

use crate::cluster::{Cluster, Layout};
use crate::process::{Process, byteps};

const SERVED: Layout = Layout { servers: 1, ..Layout::new("aabb") };

#[test]
fn a_job_that_goes_well_logs_nothing_by_default() {
    for process in Cluster::finished(SERVED, "1M", &[]).processes() {
        assert_eq!(process.stderr(), "");
    }
}

#[test]
fn each_line_starts_with_the_time_unless_that_is_hidden() {
    let log_with = |hide_time: &[(&str, &str)]| {
        let mut command = byteps(["bench", "--sizes", "4"]);
        command.envs([("BYTEPS_LOG_LEVEL", "INFO"), ("ITERS", "1")]).envs(hide_time.to_vec());
        let log = Process::run(&mut command, 0).stderr();
        assert_ne!(log, "");
        log
    };
    // A timestamp is rounded down to a microsecond.
    let before = SystemTime::now() - Duration::from_micros(1);
    for line in log_with(&[]).lines() {
        let (time, _) = line.split_once(" [byteps INFO] ").expect(line);
        let time = humantime::parse_rfc3339(time).expect(line);
        assert!((before..=SystemTime::now()).contains(&time), "{line}");
    }
    let log = log_with(&[("BYTEPS_LOG_HIDE_TIME", "1")]);
    assert!(log.lines().all(|line| line.starts_with("[byteps INFO] ")), "{log}");
}

#[test]
fn info_gives_the_roster() {
    let mut cluster = Cluster::finished(SERVED, "1M", &[("BYTEPS_LOG_LEVEL", "INFO")]);
    let log = cluster.ranks[0].stderr();
    assert!(log.contains("roster: 4 rank(s) on 2 host(s), 1 server(s)"), "{log}");
    for (host, members) in [
        ("worker host 0", &cluster.ranks[..2]),
        ("worker host 1", &cluster.ranks[2..]),
        ("server host 0", &cluster.servers),
    ] {
        let line = log.lines().find(|line| line.contains(host)).expect(&log);
        let is_listed = |member: &Process| line.contains(&format!("pid {})", member.child.id()));
        assert!(members.iter().all(is_listed), "{line}");
    }
    cluster.ranks[2].expect_stderr("shared memory with rank 3; TCP with rank 0");

    let log: String = cluster.processes().map(|process| process.stderr()).collect();
    assert!(!log.contains("getTask") && !log.contains("secret of the test"), "{log}");
}

/// For each rank, the queues through which the benchmark's one chunk went.
fn routes(hosts: &'static str) -> Vec<Vec<String>> {
    let cluster = Cluster::finished(Layout::new(hosts), "200", &[("BYTEPS_LOG_LEVEL", "TRACE")]);
    let logs = cluster.ranks.iter().map(|rank| rank.stderr());
    logs.enumerate().map(|(rank, log)| route(rank, &log)).collect()
}

/// Also checks the shape of each line, and that the chunk entered, was taken from and left each
/// queue in that order.
fn route(rank: usize, log: &str) -> Vec<String> {
    let declared = "Declared tensor byteps.bench.200, declared key (not PS key): ";
    let (_, after) = log.split_once(declared).expect(log);
    let (declared_key, _) = after.split_once(&format!(" rank={rank}\n")).expect(log);
    let key = declared_key.parse::<u64>().expect(log) << 16;
    let parts = format!("1 part(s), total_len=200, key_range=[{key}, {key}]");
    let partitioned = format!("byteps.bench.200 partitioned to {parts} rank={rank}\n");
    assert!(log.contains(&partitioned), "{log}");

    let task = format!("byteps.bench.200_0 key: {key} rank: {rank}");
    let added = format!(" addTask: {task}");
    let queue_of = |line: &str| Some(line.strip_suffix(&added)?.split_once("Queue ")?.1.to_owned());
    let mut queues: Vec<_> = log.lines().filter_map(queue_of).collect();
    let mut rest = log;
    for queue in &queues {
        for line in [
            format!("Queue {queue} addTask: {task}\n"),
            format!("Queue {queue} getTask: {task}\n"),
            format!("Rank={rank} finishes {queue}, tensor: byteps.bench.200_0, key={key}"),
        ] {
            rest = rest.split_once(&line).unwrap_or_else(|| panic!("no {line:?} in:\n{log}")).1;
        }
    }
    let second_sum = queues.split_off(queues.len() / 2);
    assert_eq!(queues, second_sum, "{log}");
    queues
}

#[test]
fn trace_follows_a_key_on_one_host() {
    for route in routes("aa") {
        assert_eq!(route, ["COORDINATE_REDUCE", "REDUCE", "BROADCAST"]);
    }
}

#[test]
fn trace_follows_a_key_through_each_hosts_carrier() {
    let whole =
        ["COORDINATE_REDUCE", "REDUCE", "PUSH", "PULL", "COORDINATE_BROADCAST", "BROADCAST"];
    for host in routes("aabb").chunks(2) {
        let (carriers, others): (Vec<_>, Vec<_>) = host.iter().partition(|route| **route == whole);
        assert_eq!(carriers.len(), 1, "{host:?}");
        assert!(!others[0].iter().any(|queue| queue == "PUSH" || queue == "PULL"), "{host:?}");
        assert_eq!(others[0].last().unwrap(), "BROADCAST");
    }
}

#[test]
fn trace_follows_a_key_between_lone_ranks() {
    for route in routes("ab") {
        assert_eq!(route, ["PUSH", "PULL"]);
    }
}
