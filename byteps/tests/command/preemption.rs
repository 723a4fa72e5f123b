//! A job that gets SIGTERM can still save a checkpoint. The ranks are copies of the running test.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, fs, thread};

use byteps::{Config, KVStore, Runtime, Scheduler, StoreType};
use rustix::process::Signal;

use crate::cluster::free_address;
use crate::process::{Process, byteps, eventually, program, run_script, send};

/// Makes a copy of a test play a part. For a rank it holds the seconds between the signal and the save.
const PART: &str = "PREEMPTION_TEST_PART";
const CHECKPOINT: &str = "store.safetensors";
const LENGTH: usize = 100_000;

/// In a rank's process, fills a store, waits for a signal, saves and exits. Otherwise it does nothing.
fn act_as_rank() {
    let Ok(delay) = env::var(PART) else { return };
    let is_preempted = Arc::<AtomicBool>::default();
    for signal in [libc::SIGTERM, libc::SIGINT] {
        signal_hook::flag::register(signal, is_preempted.clone()).unwrap();
    }
    let bps = byteps::init().unwrap();
    let store = KVStore::new(&bps, StoreType::DistSync).unwrap();
    store.init("weights", &vec![7_f32; LENGTH]).unwrap();
    store.barrier().unwrap();
    println!("ready");
    eventually(|| is_preempted.load(Relaxed).then_some(())).unwrap();
    println!("preempted");
    thread::sleep(Duration::from_secs_f64(delay.parse().unwrap()));
    store.save(CHECKPOINT).unwrap();
    bps.shutdown().unwrap();
    std::process::exit(0);
}

/// The program and the arguments that run a copy of this test.
fn this_test() -> [String; 4] {
    let tests = env::current_exe().unwrap().into_os_string().into_string().unwrap();
    [tests, "--exact".into(), "--nocapture".into(), thread::current().name().unwrap().into()]
}

fn copy_of_this_test() -> Command {
    let [tests, arguments @ ..] = this_test();
    program(tests, arguments.iter().map(String::as_str))
}

#[track_caller]
fn wait_for_word(process: &Process, word: &str, ranks: usize) {
    process
        .wait_for(word, |process| (process.stdout().matches(word).count() == ranks).then_some(()));
}

#[track_caller]
fn expect_checkpoint(process: &Process) {
    assert!(fs::exists(process.path(CHECKPOINT)).unwrap(), "{}", process.stderr());
    let store = KVStore::new(&Runtime::start(Config::new()).unwrap(), StoreType::DistSync).unwrap();
    let mut weights = vec![0_f32; LENGTH];
    store.init("weights", &weights).unwrap();
    store.load(process.path(CHECKPOINT)).unwrap();
    store.pull("weights", &mut weights).unwrap();
    assert!(weights == [7.0; LENGTH]);
}

/// Starts two ranks on hosts of their own and a server, and waits until the ranks are ready.
fn launch(script: &str, delay_seconds: &str) -> Process {
    let mut command =
        run_script("-n 2 --servers 1", &format!("export BYTEPS_HOST_ID=$RANK; {script}"));
    let run = Process::start(command.args(this_test()).env(PART, delay_seconds));
    wait_for_word(&run, "ready", 2);
    run
}

const DIRECTLY: &str = r#"exec "$@""#;
/// The shell stays, and dies of the signal at once.
const THROUGH_A_SCRIPT: &str = r#""$@"; exit $?"#;

#[test]
fn the_launchers_servers_outlive_its_ranks() {
    act_as_rank();
    for signal in [Signal::TERM, Signal::INT] {
        let mut run = launch(DIRECTLY, "0.3");
        run.signal(signal);
        run.expect_status(128 + signal.as_raw());
        expect_checkpoint(&run);
    }
}

#[test]
fn a_rank_that_a_script_started_can_save_whoever_gets_the_signal() {
    act_as_rank();
    for signals_every_process in [false, true] {
        let mut run = launch(THROUGH_A_SCRIPT, "0.3");
        if signals_every_process {
            run.children(3).into_iter().for_each(|child| send(child, Signal::TERM));
        }
        run.signal(Signal::TERM);
        run.expect_status(143);
        expect_checkpoint(&run);
    }
}

#[test]
fn by_default_a_slow_save_is_not_cut_short_even_by_a_second_sigterm() {
    act_as_rank();
    let mut run = launch(DIRECTLY, "6");
    run.signal(Signal::TERM);
    wait_for_word(&run, "preempted", 2);
    run.signal(Signal::TERM);
    run.expect_status(143);
    expect_checkpoint(&run);
    run.expect_stderr("the ranks have 30s to exit after SIGTERM");
}

#[test]
fn a_second_ctrl_c_kills_at_once() {
    let script = "trap 'echo preempted' INT; echo ready; while :; do sleep 0.1; done";
    let mut run = Process::start(&mut run_script("-n 1 --grace 1000", script));
    for word in ["ready", "preempted"] {
        wait_for_word(&run, word, 1);
        run.signal(Signal::INT);
    }
    run.expect_status(130);
}

#[test]
fn a_server_and_a_scheduler_outlive_sigterm_until_the_ranks_have_left() {
    act_as_rank();
    let address = free_address();
    let start = |command: &mut Command, host: &str| {
        command.envs([("BYTEPS_COORDINATOR", &address[..]), ("BYTEPS_TOKEN", "of the test")]);
        command.envs([("BYTEPS_SIZE", "2"), ("BYTEPS_NUM_SERVERS", "1"), ("BYTEPS_HOST_ID", host)]);
        Process::start(command)
    };
    let scheduler = start(&mut byteps(["scheduler"]), "scheduler");
    scheduler.wait_for_lines(1);
    let mut helpers = [scheduler, start(&mut byteps(["server"]), "server")];
    let mut ranks = ["0", "1"]
        .map(|rank| start(copy_of_this_test().envs([("BYTEPS_RANK", rank), (PART, "0")]), rank));
    ranks.iter().for_each(|rank| wait_for_word(rank, "ready", 1));
    for times in 1..=2 {
        for helper in &helpers {
            helper.signal(Signal::TERM);
            helper.wait_for("warning", |helper| {
                (helper.stderr().matches("got SIGTERM").count() == times).then_some(())
            });
        }
    }
    ranks.iter().for_each(|rank| rank.signal(Signal::TERM));
    ranks.iter_mut().chain(&mut helpers).for_each(|process| process.expect_status(0));
    expect_checkpoint(&ranks[0]);
}

#[test]
fn before_the_job_has_formed_sigterm_ends_a_server_or_a_scheduler() {
    let address = free_address();
    let start = |arguments: &str| {
        let mut command = byteps(arguments.split(' ').chain(["--coordinator", &address]));
        Process::start(command.env("BYTEPS_TOKEN", "of the test"))
    };
    for victim in 0..2 {
        let mut processes = [start("scheduler -n 1 --servers 1"), start("server")];
        processes[1].wait_for("server", |_| {
            let mut status = start("status");
            status.wait();
            status.stdout().find("joined")
        });
        processes[victim].signal(Signal::TERM);
        assert_eq!(processes[victim].wait().signal(), Some(libc::SIGTERM));
    }
}

#[test]
fn sigterm_ends_a_process_that_is_both_a_server_and_a_rank() {
    if env::var_os(PART).is_some() {
        let job = Config::new().size(1).servers(1).token("of the test");
        let scheduler = Scheduler::start(&job.clone().coordinator("127.0.0.1:0")).unwrap();
        let job = job.coordinator(scheduler.address().to_string());
        let of_server = job.clone().host_id("server");
        thread::spawn(|| byteps::serve(of_server));
        let bps = Runtime::start(job.rank(0, 1)).unwrap();
        bps.push_pull("sum", &mut vec![1_f32; LENGTH], byteps::Op::Sum).unwrap();
        println!("ready");
        loop {
            thread::park();
        }
    }
    let mut process = Process::start(copy_of_this_test().env(PART, "both"));
    wait_for_word(&process, "ready", 1);
    process.signal(Signal::TERM);
    assert_eq!(process.wait().signal(), Some(libc::SIGTERM));
}
