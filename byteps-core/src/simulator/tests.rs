//! `SIMULATOR_SEEDS` is a range such as `0..10000`, or one seed to replay with its story printed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;

use fastrand::Rng;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::checker::{Ending, check, step_result};
use super::scenario::Scenario;
use super::workload::Workload;
use super::world::{Record, World};
use crate::plan::LinkSpeed;

pub(super) const SEEDS_VARIABLE: &str = "SIMULATOR_SEEDS";

pub(super) fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var(SEEDS_VARIABLE).ok()?;
    let number = |text: &str| text.parse::<u64>().expect("a seed, or a range such as 0..10000");
    Some(match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

fn judge(scenario: &Scenario, tells_story: bool) -> (Ending, Record) {
    let errors_only = tracing_subscriber::fmt().with_max_level(tracing::Level::ERROR).finish();
    let _quiet = (!tells_story).then(|| tracing::subscriber::set_default(errors_only));
    if tells_story {
        println!("{scenario:?}");
    }
    let record = World::play(scenario);
    for (member, diary) in record.diaries.iter().enumerate().filter(|_| tells_story) {
        println!(
            "member {member}: {} calls returned, then {:?}",
            diary.returned.len(),
            diary.ending
        );
    }
    let Scenario { mistake, troubles, .. } = scenario;
    let fail = |complaint| panic!("{complaint}\nmistake: {mistake:?}\ntroubles: {troubles:?}");
    (check(scenario, &record).unwrap_or_else(fail), record)
}

/// A healthy job, and the same job with something wrong. Returns the second run.
fn run(seed: u64, tells_story: bool) -> (Ending, Record) {
    let random = &mut Rng::with_seed(seed);
    let mut scenario = Scenario::healthy(random);
    let (_, healthy) = judge(&scenario, tells_story);
    scenario.spoil(random, &healthy.moments);
    judge(&scenario, tells_story)
}

#[test]
fn every_job_ends_in_the_right_results_or_in_one_true_verdict() {
    let seeds = chosen_seeds().unwrap_or(0..300);
    let count = seeds.clone().count();
    let (mut endings, mut failed, mut events, mut probes) = (BTreeMap::new(), Vec::new(), 0, 0);
    for seed in seeds {
        let Ok((ending, record)) = catch_unwind(|| run(seed, count == 1)) else {
            println!("seed {seed} failed; replay it with {SEEDS_VARIABLE}={seed}");
            failed.push(seed);
            continue;
        };
        *endings.entry(ending).or_insert(0) += 1;
        (events, probes) = (events + record.events, probes + record.probes);
    }
    println!("spoiled runs: {endings:?}, with {events} events and {probes} rounds of probes");
    assert!(failed.is_empty(), "{} of {count} seeds failed: {failed:?}", failed.len());
    let kinds = Ending::CoordinatorLost as usize + 1;
    assert!(count < 300 || endings.len() == kinds, "some ending was never reached");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        assert!(run(seed, false) == run(seed, false), "seed {seed}");
    }
}

/// Runs a workload three times: healthy, with other delays, and with something wrong. Returns how the
/// last run ended, and whether the results differ from the exact ones.
fn run_workload(seed: u64, tells_story: bool) -> (Workload, Ending, bool) {
    let random = &mut Rng::with_seed(seed);
    let workload = Workload::ALL[seed as usize % Workload::ALL.len()];
    let mut scenario = Scenario::of_workload(random, workload);
    let (ending, healthy) = judge(&scenario, tells_story);
    assert_eq!(ending, Ending::Finished);
    let results = &healthy.diaries[0].returned;

    let (_, reordered) = judge(&Scenario { seed: random.u64(..), ..scenario.clone() }, false);
    assert!(reordered.diaries[0].returned == *results, "the bits depend on the delays");

    scenario.spoil(random, &healthy.moments);
    let is_inexact = results[0].1 != Ok(step_result(scenario.ranks, workload, 0));
    (workload, judge(&scenario, tells_story).0, is_inexact)
}

#[test]
fn workloads_give_the_right_results_or_one_true_verdict() {
    let seeds = chosen_seeds().unwrap_or(0..160);
    let count = seeds.clone().count();
    let mut runs = Vec::new();
    for seed in seeds {
        let run = catch_unwind(|| run_workload(seed, count == 1));
        runs.push(run.unwrap_or_else(|_| panic!("replay it with {SEEDS_VARIABLE}={seed}")));
    }
    let mut endings = BTreeMap::new();
    for &(workload, ending, _) in &runs {
        *endings.entry((workload, ending)).or_insert(0) += 1;
    }
    println!("spoiled runs: {endings:?}");
    if count >= 160 {
        for workload in Workload::ALL {
            assert!(endings.contains_key(&(workload, Ending::Died)), "no death in {workload:?}");
        }
        let was_compressed =
            |&(workload, _, is_inexact): &_| workload == Workload::CompressedSum && is_inexact;
        assert!(runs.iter().any(was_compressed), "the codec never ran");
    }
}

#[test]
fn a_workload_replays_exactly() {
    for (seed, workload) in (0..).zip(Workload::ALL) {
        let scenario = Scenario::of_workload(&mut Rng::with_seed(seed), workload);
        assert!(judge(&scenario, false) == judge(&scenario, false), "{workload:?}");
    }
}

/// Returns the most connections to peers that any rank had.
fn run_large(hosts: usize, host_size: usize) -> usize {
    let scenario = Scenario::large(&mut Rng::with_seed(0), hosts, host_size);
    let (ending, record) = judge(&scenario, false);
    assert_eq!(ending, Ending::Finished);
    let roster = scenario.roster();
    for (rank, diary) in record.diaries.iter().enumerate() {
        // The simulator has a single lane. No machine or link gives a rank so many more that their
        // connections exceed the bound.
        let lanes = roster.lanes_for(
            rank,
            usize::MAX,
            LinkSpeed { bytes_per_second: f64::MAX, ..LinkSpeed::default() },
        );
        assert!(lanes * diary.peers.len() <= 300, "rank {rank} may have {lanes} lanes");
        assert_eq!(diary.addressees.len(), diary.peers.len(), "rank {rank} has an idle connection");
    }
    let most = record.diaries.iter().map(|diary| diary.peers.len()).max().unwrap();
    println!("{} ranks, at most {most} connections each, {} events", scenario.ranks, record.events);
    most
}

#[test]
fn a_rank_needs_one_connection_for_each_other_host() {
    assert_eq!(run_large(8, 4), 7);
}

#[test]
#[ignore = "takes ten seconds and up to 15,000 descriptors"]
fn no_rank_of_1024_on_128_hosts_needs_over_300_connections() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    assert!(run_large(128, 8) <= 300);
}
