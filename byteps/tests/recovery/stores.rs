//! Programs on a plain `KVStore`, which outlives lost ranks and servers.

use std::thread;
use std::time::Duration;

use byteps::{
    Adam, Formula, Hyperparameters, KVStore, Optimizer, Result, RowSparse, Sgd, StoreOptions,
    StoreType,
};

use crate::job::Job;
use crate::job::Who::{Rank, Scheduler, Server};
use crate::program::{as_member, number};
use crate::rank::{assert_refused, is_released};
use crate::steering::{impatient_job, job};

/// The values have some ten chunks.
const LEN: usize = 160_000;
const ROW_LEN: usize = 16;

fn pulled(kv: &KVStore, key: &str) -> Result<Vec<f32>> {
    let mut values = vec![0.0; LEN];
    kv.pull(key, &mut values).map(|()| values)
}

fn hash(values: &[f32]) -> u32 {
    values.iter().fold(0, |hash, value| hash.wrapping_mul(31).wrapping_add(value.to_bits()))
}

/// Pushes the gradient of a `round`, times `factor`. Every third round has only some rows. The elements are
/// small integers, so their sums are exact.
fn push_round(kv: &KVStore, round: u64, factor: usize, wants_stop: bool) -> Result<()> {
    let element = |at: usize| (factor * (1 + (at + round as usize) % 5)) as f32;
    if round % 3 == 2 {
        let rows = [1 + round as usize % 1000, 9000];
        let values = Vec::from_iter((0..2 * ROW_LEN).map(element));
        return kv.push("w", RowSparse::new(&rows, ROW_LEN, &values));
    }
    let mut gradient = Vec::from_iter((0..LEN).map(element));
    gradient[0] = wants_stop.into();
    kv.push("w", &gradient)
}

/// Trains one key with Adam. If no round may lack a rank, it compares every result with a local store's.
pub fn as_synchronous_worker() {
    as_member(|rank| {
        let is_exact = rank.case() == "exact";
        let [kv, local] =
            [StoreType::DistSync, StoreType::Local].map(|kind| KVStore::new(rank, kind));
        let (kv, local) = (kv?, local?);
        local.init("w", &vec![1.0_f32; LEN])?;
        kv.init("w", &vec![if rank.is_joiner() { 7.0_f32 } else { 1.0 }; LEN])?;
        [&kv, &local].iter().try_for_each(|store| store.set_optimizer(Adam::new(0.01)))?;
        if rank.is_joiner() {
            assert_refused(kv.push("w", &vec![0.0_f32; LEN]), "must call admit_joiners");
            assert_refused(kv.init("other", &[0.0_f32]), "the running job stores no");
        }
        let ranks = number("BYTEPS_SIZE").unwrap() as usize;
        let mut has_pushed = false;
        let weights = loop {
            rank.admit_joiners()?;
            let round = kv.pushes("w")?;
            push_round(&kv, round, 1, is_released())?;
            let weights = pulled(&kv, "w")?;
            if is_exact {
                (local.pushes("w")?..=round)
                    .try_for_each(|at| push_round(&local, at, ranks, false))?;
                assert!(weights[1..] == pulled(&local, "w")?[1..], "round {round} is wrong");
            }
            if !std::mem::replace(&mut has_pushed, true) {
                eprintln!("under way");
            }
            if weights[0] != 1.0 {
                break weights;
            }
            thread::sleep(Duration::from_millis(2));
        };
        kv.barrier()?;
        kv.save("store.safetensors")?;
        kv.load("store.safetensors")?;
        assert!(weights == pulled(&kv, "w")?);
        eprintln!("result: {} {:08x}", kv.pushes("w")?, hash(&weights));
        Ok(())
    });
}

#[test]
fn a_synchronous_store_keeps_its_bits_when_servers_are_lost_and_ranks_are_replaced() {
    as_synchronous_worker();
    let job = Job { servers: 2, has_scheduler: true, ..job("aabc", "replace").case("exact") };
    let mut running = job.start().under_way();
    for victim in [Server(0), Scheduler, Rank(0), Server(1), Rank(3), Rank(1), Rank(2)] {
        running.kill(victim);
        running.restart(victim);
    }
    running.release().result();
}

#[test]
fn a_synchronous_store_goes_on_with_the_ranks_that_remain() {
    as_synchronous_worker();
    let mut running = job("aaab", "shrink").start().under_way();
    running.kill(Rank(0));
    running.kill(Rank(3));
    running.restart(Rank(0));
    running.kill(Rank(1));
    running.release().result();
}

/// Pushes its rank's number, and never waits for that. Rank 1 dies once, just before the call that the case
/// names.
pub fn as_worker_that_only_pushes() {
    as_member(|rank| {
        let kv = KVStore::new(rank, StoreType::DistSync)?;
        kv.init("w", &[0.0_f32])?;
        kv.set_optimizer(Sgd::new(1.0))?;
        let die_before = |call: &str| {
            if rank.case() == call && kv.rank() == 1 && !rank.is_joiner() {
                eprintln!("waits to be killed");
                thread::sleep(Duration::MAX);
            }
        };
        eprintln!("under way");
        while rank.admit_joiners().and_then(|_| kv.pushes("w"))? < 8 {
            let is_saving = kv.pushes("w")? == 4;
            if kv.pushes("w")? == 2 {
                die_before("push");
            } else if is_saving {
                die_before("push and save");
            }
            kv.push("w", &[(kv.num_workers() * 10_usize.pow(kv.rank() as u32)) as f32])?;
            if is_saving {
                die_before("save");
                kv.save("store.safetensors")?;
            }
        }
        let mut weight = [0.0_f32];
        kv.pull("w", &mut weight)?;
        assert_eq!(weight, [-8.0 * 333.0]);
        eprintln!("result: {weight:?}");
        Ok(())
    });
}

#[test]
fn a_replacement_finds_its_place_in_a_loop_that_pushes_and_saves() {
    as_worker_that_only_pushes();
    for case in ["push", "push and save", "save"] {
        let mut running = job("aab", "replace").case(case).start();
        running.wait_until(Rank(1), "waits to be killed");
        running.kill(Rank(1));
        running.restart(Rank(1));
        running.release().result();
    }
}

/// Sums the gradients in its state, and makes that sum the weight. So the weights show a loss of the state.
struct Tally;

impl Formula for Tally {
    const NAME: &str = "tally";
    const MOMENTS: &[&str] = &["sum"];

    fn update(weight: &mut f32, gradient: f32, moments: &mut [f32], _: &Hyperparameters) {
        moments[0] += gradient;
        *weight = moments[0];
    }
}

/// Pushes ones to every element of a column of its own, and checks all columns after each push.
pub fn as_asynchronous_worker() {
    as_member(|rank| {
        let mut options = StoreOptions::from(StoreType::DistAsync);
        if rank.case() == "bounded" {
            options = options.staleness(2);
        }
        let kv = KVStore::new(rank, options)?;
        kv.init("w", &vec![0.0_f32; LEN])?;
        kv.set_optimizer(Optimizer::custom::<Tally>(1.0, &[]))?;
        let votes = KVStore::new(rank, StoreType::DistSync)?;
        votes.init("stop", &[0.0_f32])?;
        let column = number("BYTEPS_RANK").unwrap() as usize;
        let ones = Vec::from_iter((0..LEN).map(|at| f32::from(at % ROW_LEN == column)));
        let all_rows = Vec::from_iter(0..LEN / ROW_LEN);
        let mut before = pulled(&kv, "w")?;
        let (mut has_pushed, mut stop) = (false, [0.0_f32]);
        while stop == [0.0] {
            let view = rank.admit_joiners()?;
            for turn in 0..10 {
                let mut now = vec![0.0_f32; LEN];
                if turn % 3 == 2 {
                    kv.push("w", RowSparse::new(&all_rows, ROW_LEN, &ones))?;
                    kv.row_sparse_pull("w", &all_rows, ROW_LEN, &mut now)?;
                } else {
                    kv.pushpull("w", &ones, &mut now)?;
                }
                let may_be_lost = view.current_view()?.view_number() != view.view_number();
                for (at, gain) in now.iter().zip(&before).map(|(now, old)| now - old).enumerate() {
                    assert!(gain >= 0.0, "element {at} has lost {gain}");
                    let is_right = gain == 1.0 || (gain == 0.0 && may_be_lost);
                    assert!(
                        at % ROW_LEN != column || is_right,
                        "a push counts {gain} times at {at}"
                    );
                }
                before = now;
            }
            if !std::mem::replace(&mut has_pushed, true) {
                eprintln!("under way");
            }
            votes.pushpull("stop", &[f32::from(is_released())], &mut stop)?;
        }
        kv.barrier()?;
        eprintln!("result: {:08x}", hash(&pulled(&kv, "w")?));
        Ok(())
    });
}

#[test]
fn an_asynchronous_push_counts_at_most_once_and_no_state_is_lost() {
    as_asynchronous_worker();
    for (hosts, case) in [("aaa", ""), ("aabbc", "bounded")] {
        let mut running = job(hosts, "shrink").case(case).start().under_way();
        for victim in [Rank(0), Rank(2), Rank(1)] {
            running.kill(victim);
            running.restart(victim);
        }
        running.release().result();
    }
}

#[test]
fn an_asynchronous_store_survives_a_frozen_rank_and_the_loss_of_a_whole_host() {
    as_asynchronous_worker();
    let job = Job { servers: 1, ..impatient_job("aabbc", "shrink") };
    let mut running = job.start().under_way();
    let _frozen = [running.freeze(Rank(2)), running.freeze(Rank(3))];
    running.wait_until(Rank(0), "has 3 rank(s)");
    running.kill(Server(0));
    running.release().result();
}

#[test]
fn the_loss_of_both_copies_of_a_chunk_ends_the_job() {
    as_asynchronous_worker();
    let mut running = impatient_job("aaaa", "shrink").start().under_way();
    let _frozen = [running.freeze(Rank(1)), running.freeze(Rank(2))];
    running.fail(&["every copy of a part of the stored value", "'w'"]);
}
