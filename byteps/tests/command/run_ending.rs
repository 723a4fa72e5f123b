//! How `byteps run` ends: its exit status, and that it leaves no process behind.

use std::fs;

use rustix::process::Signal;

use crate::cluster::ENDLESS;
use crate::process::{Process, byteps, eventually, is_alive, run_script, send};

/// Prints the process ids of the rank, of a child, and of a child in a session of its own.
const FAMILY: &str = "sleep 600 & a=$!; setsid sleep 600 & echo $$ $a $!";

/// The process ids that the first `ranks` lines of output hold, by rank.
fn printed_pids(run: &Process, ranks: usize) -> Vec<u32> {
    let mut lines = run.wait_for_lines(ranks);
    lines.sort();
    lines.iter().flat_map(|line| line.split(' ').skip(1)).map(|pid| pid.parse().unwrap()).collect()
}

#[track_caller]
fn assert_gone(pids: &[u32]) {
    let left: Vec<_> = pids.iter().filter(|&&pid| is_alive(pid)).collect();
    assert!(left.is_empty(), "{left:?} are left of {pids:?}");
}

#[test]
fn a_command_that_never_joins_just_finishes() {
    for options in ["-n 2", "-n 2 --servers 2"] {
        // Rank 1 outlasts the time that it would have after a failure.
        let run = Process::run(&mut run_script(options, "sleep $((RANK * 3)); echo hi"), 0);
        assert_eq!(run.stdout(), "[0] hi\n[1] hi\n");
        assert_eq!(run.stderr(), "");
    }
}

#[test]
fn the_first_failure_gives_the_status() {
    for (failure, status, message) in [
        ("exit 7", 7, "byteps: rank 1 exited with status 7\n"),
        ("kill -KILL $$", 137, "byteps: rank 1 was killed by SIGKILL\n"),
    ] {
        let script = format!("if [ $RANK = 1 ]; then {failure}; fi; exec sleep 600");
        assert_eq!(Process::run(&mut run_script("-n 3", &script), status).stderr(), message);
    }
}

#[test]
fn a_rank_that_ends_before_joining_is_named_to_those_that_wait() {
    for (ending, status, cause) in [
        ("exit 0", 1, "rank 1 exited with status 0"),
        ("exit 7", 7, "rank 1 exited with status 7"),
        ("kill -KILL $$", 137, "rank 1 was killed by SIGKILL"),
    ] {
        // Rank 0 ignores SIGTERM, so that a busy machine gives it more time to report.
        let script = format!(r#"[ $RANK = 0 ] || {ending}; trap "" TERM; exec "$0" bench"#);
        let stderr = Process::run(&mut run_script("-n 2", &script), status).stderr();
        let reports = |line: &str| line.starts_with("[0] byteps: ") && line.contains(cause);
        assert!(stderr.lines().any(reports), "{stderr}");
    }
}

#[test]
fn the_blamed_rank_gives_the_status_although_it_ends_last() {
    // Rank 1's shell outlives its rank until rank 0 has failed, then exits on the SIGTERM.
    let script = r#"[ $RANK = 0 ] && exec "$0" bench --sizes 4K
        trap "exit 7" TERM; "$0" bench --sizes 4K & echo $! > pid; sleep 600 & wait"#;
    let mut run = Process::start(run_script("-n 2", script).envs([ENDLESS]));
    run.wait_for_lines(1);
    let pid =
        run.wait_for("pid", |run| fs::read_to_string(run.path("pid")).ok()?.trim().parse().ok());
    send(pid, Signal::KILL);
    run.expect_status(7);
}

#[test]
fn a_frozen_rank_is_removed() {
    let mut command = run_script("-n 2", r#"echo $$ > pid$RANK; exec "$0" bench --sizes 4K"#);
    let mut run = Process::start(command.envs([ENDLESS, ("BYTEPS_HEARTBEAT_TIMEOUT", "3")]));
    run.wait_for_lines(1);
    let frozen = fs::read_to_string(run.path("pid1")).unwrap().trim().parse().unwrap();
    send(frozen, Signal::STOP);
    assert!(!run.wait().success());
    run.expect_stderr("byteps: rank 1 ");
    assert_gone(&[frozen]);
}

#[test]
fn a_killed_server_gives_the_status() {
    let mut command = byteps("bench -n 2 --servers 1 --sizes 4K".split(' '));
    let mut run = Process::start(command.envs([ENDLESS]));
    run.wait_for_lines(1);
    let pids = run.children(3);
    let is_server = |pid: &&u32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().contains("\0server\0")
    };
    send(*pids.iter().find(is_server).unwrap(), Signal::KILL);
    run.expect_status(137);
    run.expect_stderr("byteps: server 0 was killed by SIGKILL");
    assert_gone(&pids);
}

#[test]
fn an_interrupt_leaves_no_descendant() {
    let signals = [Signal::INT, Signal::TERM, Signal::HUP];
    let script = format!("{FAMILY}; wait");
    let runs = signals.map(|signal| {
        let run = Process::start(&mut run_script("-n 2 --servers 1", &script));
        let pids = [printed_pids(&run, 2), run.children(3)].concat();
        run.signal(signal);
        (run, signal, pids)
    });
    for (mut run, signal, pids) in runs {
        run.expect_status(128 + signal.as_raw());
        assert_gone(&pids);
    }
}

#[test]
fn ranks_that_succeed_leave_no_descendant() {
    let run = Process::run(&mut run_script("-n 2", FAMILY), 0);
    assert_gone(&printed_pids(&run, 2));
}

#[test]
fn survivors_that_ignore_sigterm_are_killed() {
    let script = format!("trap '' TERM; {FAMILY}; wait");
    let mut run = Process::start(&mut run_script("-n 2 --grace 0.5", &script));
    let pids = printed_pids(&run, 2);
    send(pids[0], Signal::USR1);
    run.expect_status(128 + Signal::USR1.as_raw());
    run.expect_stderr("still running after 500ms were killed; `byteps run --grace`");
    assert_gone(&pids);
}

#[test]
fn a_launcher_killed_by_sigkill_takes_ranks_and_servers_with_it() {
    let script = "trap '' TERM; echo $$; exec sleep 600";
    let run = Process::start(&mut run_script("-n 2 --servers 1", script));
    run.wait_for_lines(2);
    let pids = run.children(3);
    run.signal(Signal::KILL);
    eventually(|| (!pids.iter().any(|&pid| is_alive(pid))).then_some(()));
    assert_gone(&pids);
}

#[test]
fn ranks_get_the_signal_that_the_launcher_got() {
    let script = "trap 'echo USR1' USR1; trap 'echo INT; exit' INT; echo ready
        while :; do sleep 0.1; done";
    let mut run = Process::start(&mut run_script("-n 1", script));
    run.wait_for_lines(1);
    run.signal(Signal::USR1);
    run.wait_for_lines(2);
    run.signal(Signal::INT);
    run.expect_status(130);
    assert_eq!(run.stdout(), "[0] ready\n[0] USR1\n[0] INT\n");
}
