//! C: deaths and exits. `chaos.rs` strikes at random moments, and the command's tests have the launcher.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use byteps::{Config, Op, Runtime};
use rustix::process::Signal;

use crate::job::{Job, Running, Who, start_all};
use crate::process::{Process, byteps};
use crate::rank::{Rank, as_process, as_rank};

/// Strikes a process in each kind of job. A death must be noticed without the help of heartbeats.
fn strike(has_scheduler: bool, victim: Who, signal: Signal, judge: impl Fn(Running)) {
    let heartbeat = if signal == Signal::STOP { 4 } else { 600 };
    let strike = |job: Job| {
        let job =
            Job { servers: 1, has_scheduler, ..job }.with("BYTEPS_HEARTBEAT_TIMEOUT", heartbeat);
        let mut running = job.start().under_way();
        let victim = running.take(victim);
        victim.signal(signal);
        (running, victim)
    };
    Vec::from_iter(Job::every("aab").map(strike))
        .into_iter()
        .for_each(|(running, _victim)| judge(running));
}

#[test]
fn c1_a_killed_or_frozen_rank_is_named() {
    as_rank(|rank| rank.work(usize::MAX));
    strike(false, Who::Rank(1), Signal::KILL, |job| job.verdict(&["rank 1 (", ") died"]));
    strike(false, Who::Rank(1), Signal::STOP, |job| {
        job.verdict(&["rank 1 (", ") sent no heartbeat for 4s"])
    });
}

#[test]
fn c1_a_panic_is_named() {
    as_rank(|rank| {
        rank.work(2).and_then(|()| if rank.is(1) { panic!("a bug") } else { rank.work(1) })
    });
    for mut running in start_all(Job::every("aab")) {
        running.take(Who::Rank(1)).expect_status(101);
        running.verdict(&["rank 1 (", ") panicked"]);
    }
}

#[test]
fn c2_a_lost_server_or_coordinator_is_named() {
    as_rank(|rank| rank.work(usize::MAX));
    strike(false, Who::Server(0), Signal::KILL, |job| job.verdict(&["server 0 (", ") died"]));
    strike(true, Who::Scheduler, Signal::KILL, |job| job.verdict(&["the coordinator at", "died"]));
    strike(false, Who::Rank(0), Signal::KILL, |job| {
        job.verdict(&["rank 0 (", "runs the coordinator, died"])
    });
    strike(false, Who::Rank(0), Signal::STOP, |job| {
        job.verdict(&["rank 0 (", "no heartbeat for 4s"])
    });
}

#[test]
fn c2_every_survivor_is_told_in_types_who_was_lost() {
    as_rank(|rank| {
        let refusal = rank.reduce("", vec![1_f32], Op::Sum).unwrap_err();
        assert!(!refusal.job_has_ended() && refusal.lost().is_empty(), "{refusal}");
        let verdict = rank.work(usize::MAX).unwrap_err();
        eprintln!("lost {:?}, blaming {:?}", verdict.lost(), verdict.culprit());
        Err(verdict)
    });
    for (has_scheduler, victim, expected) in [
        (false, Who::Rank(1), "lost [Rank(1)], blaming Some(1)"),
        (false, Who::Server(0), "lost [Server(0)], blaming None"),
        (true, Who::Scheduler, "lost [Coordinator], blaming None"),
        (true, Who::Rank(0), "lost [Rank(0)], blaming Some(0)"),
        (false, Who::Rank(0), "lost [Rank(0), Coordinator], blaming Some(0)"),
    ] {
        let mut running = Job { servers: 1, has_scheduler, ..Job::new("aab") }.start().under_way();
        let killed = running.take(victim);
        killed.signal(Signal::KILL);
        running.errors();
        for rank in (0..3).filter(|&rank| Who::Rank(rank) != victim) {
            assert!(running.rank(rank).stderr().contains(expected), "{}", running.logs());
        }
    }
}

#[test]
fn c3_a_death_while_the_job_forms_is_named_to_those_who_wait() {
    as_rank(|rank| rank.work(1));
    for signal in [Signal::KILL, Signal::INT] {
        let mut running = Job::new("aabb").prepare();
        (0..3).for_each(|rank| running.add(Who::Rank(rank)));
        let have_joined = |_: &Process| {
            let mut status = running.as_member(
                Who::Scheduler,
                byteps(["status", "--coordinator", &running.job.address]),
            );
            let status = String::from_utf8(status.output().unwrap().stdout).unwrap();
            (status.matches("joined").count() == 3).then_some(())
        };
        running.rank(0).wait_for("three ranks", have_joined);
        running.take(Who::Rank(2)).signal(signal);
        // A rank that comes a moment too late gets the verdict too.
        running.rank(1).wait_for("verdict", |rank| rank.stderr().find("byteps: "));
        running.add(Who::Rank(3));
        running.verdict(&["rank 2 (", ") died"]);
    }
}

#[test]
fn c3_no_shutdown_drop_or_exit_waits_for_a_dead_peer() {
    as_process(|| {
        let rank = Rank::new(byteps::init()?);
        rank.work(1)?;
        match rank.rank() {
            0 => return rank.shutdown(),
            1 => drop(rank),
            2 => std::process::exit(0),
            _ => rank.hold(),
        }
        Ok(())
    });
    for signal in [Signal::KILL, Signal::INT, Signal::STOP] {
        for running in
            start_all(Job::on_both("aabb").map(|job| job.with("BYTEPS_HEARTBEAT_TIMEOUT", 4)))
        {
            let mut running = running.under_way();
            let mut victim = running.take(Who::Rank(3));
            victim.signal(signal);
            // These two have no call that could return the verdict.
            for mut rank in [1, 2].map(|rank| running.take(Who::Rank(rank))) {
                rank.expect_status(0);
                rank.expect_stderr(": rank 3 (");
            }
            running.verdict(&["rank 3 ("]);
            assert!(signal == Signal::STOP || victim.wait().signal() == Some(signal.as_raw()));
        }
    }
}

/// Counts this process's threads, descriptors, and mappings of shared memory.
pub fn holdings() -> [usize; 3] {
    let count = |folder| fs::read_dir(folder).unwrap().count();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    [count("/proc/self/task"), count("/proc/self/fd"), maps.matches("memfd:").count()]
}

#[test]
fn c5_init_works_again_after_a_shutdown_and_nothing_leaks() {
    as_process(|| {
        let mut after_the_first = None;
        for _ in 0..8 {
            let rank = Rank::new(byteps::init()?);
            rank.shared::<f32>(1000).and_then(|_| rank.work(2)).and_then(|()| rank.shutdown())?;
            drop(rank);
            // A thread that has been joined may be listed for a moment longer.
            let first = *after_the_first.get_or_insert_with(holdings);
            let is_level =
                || holdings().iter().zip(first).all(|(now, first)| *now <= first).then_some(());
            assert!(
                crate::process::eventually(is_level).is_some(),
                "{:?}, after {first:?}",
                holdings()
            );
        }
        Ok(())
    });
    Job::every("aab").for_each(|job| drop(job.succeed()));
}

#[test]
fn c5_two_runtimes_share_a_process() {
    as_rank(|first| {
        let config = Config::from_env()?.coordinator(first.case());
        let second = Rank::new(Runtime::start(config)?);
        let (mut one, mut other) = (first.rounds("x", 1000)?, second.rounds("x", 70_000)?);
        (0..3).try_for_each(|_| one.run(1).and_then(|()| other.run(1)))?;
        first.barrier()?;
        let verdict = second.abort("it is over");
        assert_eq!(second.push_pull("x", &mut [1_f32], Op::Sum).map(drop), Err(verdict));
        one.run(1)
    });
    Job::every("aab").for_each(|job| drop(job.case(crate::cluster::free_address()).succeed()));
}
