//! `byteps status`. The tests run in network namespaces of their own, so that it finds no job of
//! another test.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::job::{Job, TOKEN, Who, Work};
use crate::lab::in_lab;
use crate::process::{Process, byteps, eventually};
use crate::rank::{LEN, as_rank};

/// After three steps, rank 1 computes and the others wait for it.
fn as_stalling_rank() {
    as_rank(|rank| {
        let mut rounds = rank.rounds("weights", LEN)?;
        rounds.run(3)?;
        rank.is(1).then(|| rank.hold());
        rounds.run(1)
    });
}

fn ask(address: &str) -> std::process::Command {
    let mut command = byteps(["status", "--coordinator", address]);
    command.env("BYTEPS_TOKEN", TOKEN);
    command
}

fn as_json(address: &str) -> Value {
    let all: Value =
        serde_json::from_str(&Process::run(ask(address).arg("--json"), 0).stdout()).unwrap();
    all[0].clone()
}

fn column(status: &Value, name: &str) -> Value {
    status["members"].as_array().unwrap().iter().map(|member| member[name].clone()).collect()
}

#[test]
fn it_shows_each_rank_and_what_waits_for_whom() {
    as_stalling_rank();
    for job in Job::every("aab") {
        let running = Job { servers: 1, ..job }.start().under_way();
        let (address, states) =
            (running.job.address.clone(), json!(["blocked", "computing", "blocked", "serving"]));
        running.wait_until_said("holding");
        let is_settled = |status: &Value| {
            column(status, "state") == states && status["waits"][0]["waiting"] == json!([0, 2])
        };
        let status = eventually(|| Some(as_json(&address)).filter(is_settled)).unwrap();
        assert_eq!(
            (&status["state"], &status["waits"][0]["missing"]),
            (&json!("running"), &json!([1]))
        );
        assert_eq!(column(&status, "pid")[1], running.rank(1).child.id());
        assert!(column(&status, "heartbeat_age")[1].as_f64().is_some_and(|age| age < 30.0));
        assert_eq!(
            column(&status, "step")[1],
            json!((running.job.work == Work::Trainer).then_some(3))
        );
        let text = Process::run(&mut ask(&address), 0).stdout();
        assert!(
            text.contains("ranks 0, 2 have waited")
                && text.contains("weights")
                && text.contains("which rank 1 ("),
            "{text}"
        );
        running.release().succeed();
    }
}

#[test]
fn it_shows_who_is_missing_or_silent_and_needs_the_token() {
    as_stalling_rank();
    let mut running = Job::new("aab").prepare();
    let address = running.job.address.clone();
    Process::run(&mut ask(&address), 1).expect_stderr("cannot ask the coordinator");
    running.add(Who::Rank(0));
    let is_forming = || {
        let status: Value =
            serde_json::from_slice(&ask(&address).arg("--json").output().unwrap().stdout).ok()?;
        (status[0]["state"] == "forming"
            && column(&status[0], "state") == json!(["joined", "missing", "missing"]))
        .then_some(())
    };
    eventually(is_forming).unwrap();
    (1..3).for_each(|rank| running.add(Who::Rank(rank)));
    running.wait_until_said("holding");
    let refused = Process::run(ask(&address).env("BYTEPS_TOKEN", "a guess"), 1);
    assert!(refused.stdout().is_empty() && refused.stderr().contains("another token"));
    running.rank(2).signal(Signal::STOP);
    assert_eq!(column(&as_json(&address), "state")[2], "silent");
    running.rank(2).signal(Signal::CONT);
    running.release().succeed();
}

#[test]
fn it_finds_the_users_jobs_on_its_host_without_arguments() {
    as_stalling_rank();
    in_lab(|| {
        Process::run(&mut byteps(["status"]), 1).expect_stderr("you have no job on this host");
        let jobs = [Job::new("aa"), Job::new("abc").with("BYTEPS_TOKEN", "its own")]
            .map(|job| job.start().under_way());
        let found = Process::run(&mut byteps(["status", "--json"]), 0).stdout();
        let found: Vec<Value> = serde_json::from_str(&found).unwrap();
        let mut sizes =
            Vec::from_iter(found.iter().map(|job| job["members"].as_array().unwrap().len()));
        sizes.sort_unstable();
        assert_eq!(sizes, [2, 3]);
        jobs.into_iter().for_each(|job| drop(job.release().succeed()));
    });
}

#[test]
fn asking_does_not_cut_short_the_time_that_a_second_thread_has() {
    as_rank(|rank| {
        let names = if rank.is(0) { ["a", "b"] } else { ["b", "a"] };
        std::thread::scope(|scope| {
            scope.spawn(|| (rank.hold(), rank.reduce(names[1], vec![1], byteps::Op::Sum)));
            rank.reduce(names[0], vec![1], byteps::Op::Sum).map(drop)
        })
    });
    let running = Job::new("ab").start();
    running.wait_until_said("holding");
    eventually(|| {
        (column(&as_json(&running.job.address), "state") == json!(["blocked", "blocked"]))
            .then_some(())
    })
    .unwrap();
    running.release().succeed();
}
