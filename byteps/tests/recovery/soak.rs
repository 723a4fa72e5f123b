//! Kills and freezes at random moments, of ranks, servers and the coordinator.
//!
//! `RECOVERY_FAULTS` sets the number of faults for each policy, and `RECOVERY_SEED` the seed. A seed fixes
//! the faults, but not what the processes have got to when they strike.

use std::time::Duration;
use std::{fs, thread};

use fastrand::Rng;
use rustix::process::Signal;

use crate::job::Who::{self, Rank};
use crate::job::{Job, Running, error_of};
use crate::process::{Process, eventually};
use crate::program::{as_trainer, number};
use crate::steering::{impatient_job, job};
use crate::{elastic, stores};

/// One fault in so many is a freeze, which takes as long as the heartbeat timeout.
const FREEZE_PERIOD: u64 = 12;

/// Runs a job through its faults. If they `may_coincide`, one in four comes with a second.
fn soak(policy: &str, case: &str, may_coincide: bool) -> Running {
    let mut rng = Rng::with_seed(number("RECOVERY_SEED").unwrap_or(1));
    let job = Job { servers: 1, has_scheduler: true, ..impatient_job("aabc", policy) }.case(case);
    let mut running = job.start().under_way();
    let (mut faults, mut freezes) = (0, 0);
    while faults < number("RECOVERY_FAULTS").unwrap_or(15) {
        thread::sleep(Duration::from_micros(rng.u64(..30_000)));
        let mut victims = vec![running.members[rng.usize(..running.members.len())].0];
        // The loss of the hosts b and c together would leave no majority.
        let second = *rng.choice(&[Rank(0), Rank(1), Who::Server(0)]).unwrap();
        victims
            .extend((rng.u8(..4) == 0 && second != victims[0] && may_coincide).then_some(second));
        let mut frozen = Vec::new();
        for &victim in &victims {
            faults += 1;
            if rng.u64(..FREEZE_PERIOD) == 0 && victim != Who::Scheduler {
                frozen.push(running.freeze(victim));
            } else {
                running.kill(victim);
            }
            thread::sleep(Duration::from_micros(rng.u64(..10_000)));
        }
        for mut victim in frozen {
            freezes += 1;
            running.wait_until_said(&format!("pid {}) was lost", victim.child.id()));
            victim.signal(Signal::CONT);
            assert!(error_of(&mut victim).is_some(), "{}", victim.stderr());
        }
        victims.retain(|&victim| victim != Who::Scheduler);
        victims.iter().for_each(|&victim| running.add(victim));
        victims.iter().for_each(|&victim| running.wait_until_joined(victim));
    }
    println!("{policy}, {case}: {faults} faults, of which {freezes} were freezes");
    running
}

#[test]
fn random_faults_under_shrink() {
    as_trainer();
    soak("shrink", "accumulate", true).finish();
}

#[test]
fn random_faults_under_replace() {
    as_trainer();
    soak("replace", "accumulate", true).finish();
}

#[test]
#[ignore = "a soak"]
fn random_faults_of_a_synchronous_store() {
    stores::as_synchronous_worker();
    soak("replace", "exact", true).release().result();
    soak("shrink", "plain", true).release().result();
}

#[test]
#[ignore = "a soak"]
fn random_faults_of_an_asynchronous_store() {
    stores::as_asynchronous_worker();
    soak("shrink", "bounded", false).release().result();
}

#[test]
#[ignore = "a soak"]
fn random_faults_of_ranks_that_step_by_themselves() {
    elastic::as_trainer();
    soak("shrink", "synchronous downpour", true).release().result();
    soak("replace", "easgd", false).release().result();
    soak("shrink", "store", false).release().result();
}

/// A process's threads, descriptors, mappings and kilobytes of memory.
fn resources(process: &Process) -> [usize; 4] {
    let path = |name| format!("/proc/{}/{name}", process.child.id());
    let [threads, descriptors] =
        ["task", "fd"].map(|name| fs::read_dir(path(name)).unwrap().count());
    let [maps, statm] = ["maps", "statm"].map(|name| fs::read_to_string(path(name)).unwrap());
    [
        threads,
        descriptors,
        maps.lines().count(),
        4 * statm.split(' ').nth(1).unwrap().parse::<usize>().unwrap(),
    ]
}

/// Each fault makes two views: one without the victim, and one with its successor.
#[test]
fn g11_many_views_leak_nothing() {
    as_trainer();
    let mut running = job("aab", "shrink").start().under_way();
    let mut make_views = |faults| {
        for victim in (0..faults).map(|turn| Rank(1 + turn as usize % 2)) {
            running.kill(victim);
            running.restart(victim);
        }
        resources(running.rank(0))
    };
    let early = make_views(10);
    make_views(number("RECOVERY_FAULTS").unwrap_or(30));
    // The allocator keeps an arena for each thread that has run at the same time, up to a limit.
    let slack = [3, 8, 60, 40_000];
    let is_flat =
        || (0..4).all(|at| resources(running.rank(0))[at] <= early[at] + slack[at]).then_some(());
    assert!(eventually(is_flat).is_some(), "from {early:?} to {:?}", resources(running.rank(0)));
    println!(
        "threads, descriptors, mappings and kB: from {early:?} to {:?}",
        resources(running.rank(0))
    );
    running.finish();
}
