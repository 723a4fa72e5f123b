//! Trainers whose ranks step by themselves: EASGD, Downpour, DiLoCo, and those on an asynchronous store.

use std::thread;
use std::time::Duration;

use byteps::{DiLoCo, Elastic, KVStore, REQUEUE_STATUS, Sampler, Sgd, StoreType};
use rustix::process::Signal;

use crate::job::Job;
use crate::job::Who::{Rank, Server};
use crate::model::{Net, Trainer};
use crate::program::{as_member, number};
use crate::rank::is_released;
use crate::steering::{POLICIES, job, unbroken};

const SAMPLES: usize = 301;
const WEIGHTS: usize = 20_000;

/// Trains until the test releases it. Under Downpour and on a store, `marks` ends as the count of each
/// sample's uses. `weights` goes towards the mean of the samples' indices.
pub fn as_trainer() {
    as_member(|rank| {
        let tensors = vec![("marks", vec![0.0; SAMPLES]), ("weights", vec![0.0; WEIGHTS])];
        let builder = Trainer::builder(rank, Net::new(&rank.place, tensors));
        let builder = builder.group("marks", |p| p.name() == "marks", Sgd::new(1.0));
        let averaging = DiLoCo::new().outer_learning_rate(1.0).outer_momentum(0.0);
        let builder = match &rank.case()[..] {
            "easgd" => builder.elastic(Elastic::easgd().period(3)),
            "synchronous easgd" => builder.elastic(Elastic::eamsgd().period(3).synchronous()),
            "synchronous downpour" => builder.elastic(Elastic::downpour().period(1).synchronous()),
            "diloco" => builder.diloco(averaging.period(1)),
            "streaming diloco" => {
                let site = (number("BYTEPS_RANK").unwrap() / 2).to_string();
                builder.diloco(
                    DiLoCo::new()
                        .period(10)
                        .fragments(2)
                        .delay(3)
                        .mix(0.5)
                        .outer_momentum(0.3)
                        .site(site),
                )
            }
            _ => builder
                .kvstore(&KVStore::new(rank, StoreType::DistAsync.staleness(3))?)
                .sparse_gradients(|p| p.name() == "marks"),
        };
        let mut trainer = builder.build(Sgd::new(0.02).momentum(0.5))?;
        let mut sampler =
            Sampler::indexed(SAMPLES, 8).steps(number("TEST_STEPS").unwrap_or(u64::MAX));
        let mut first_step = None;
        while let Some(batch) = trainer.next_batch(&mut sampler)? {
            let mut marks = vec![0.0; SAMPLES];
            // DiLoCo weighs each rank's change by its part of the batch.
            let mark = match rank.case() == "diloco" {
                true => -1.0 / batch.len() as f32,
                false => -1.0,
            };
            batch.iter().for_each(|&sample| marks[sample] = mark);
            let target = batch.iter().sum::<usize>() as f32 / batch.len() as f32;
            let weights = trainer.model().tensors[1].1.iter().map(|own| own - target).collect();
            trainer.step_on(&batch, vec![("marks", marks), ("weights", weights)], 0.0)?;
            if trainer.steps() == *first_step.get_or_insert(trainer.steps() + 60) {
                eprintln!("under way");
            }
            if trainer.steps() % 50 == 0 {
                trainer.save("elastic.safetensors")?;
            }
            is_released().then(|| trainer.request_stop());
            thread::sleep(Duration::from_millis(1));
        }
        let [(_, marks), (_, weights)] = &trainer.model().tensors[..] else { unreachable!() };
        assert!(weights.iter().all(|weight| (100.0..200.0).contains(weight)), "{}", weights[0]);
        let losses = rank.changes_since(0).iter().map(|change| change.lost.len()).sum::<usize>();
        let epochs = trainer.epoch() as f32;
        // A lost rank's samples since the last meeting are used again. An asynchronous push that a change
        // of the view has interrupted may be missing.
        let missing = match &rank.case()[..] {
            "synchronous downpour" => 0.0,
            "store" => rank.current_view()?.view_number() as f32,
            _ => epochs,
        };
        if !rank.is_joiner() && missing < epochs {
            let counts = epochs - missing..=epochs + 1.0 + losses as f32;
            assert!(marks.iter().all(|count| counts.contains(count)), "{counts:?}: {marks:?}");
        }
        if rank.case() == "diloco" {
            assert!(marks.iter().all(|&mark| mark >= 0.999 * epochs / 8.0), "{epochs}: {marks:?}");
        }
        eprintln!("result: {} {:016x}", trainer.steps(), trainer.parameter_hash()?);
        Ok(())
    });
}

#[test]
fn the_centre_and_the_samples_outlive_the_loss_of_each_rank() {
    as_trainer();
    let cases = ["synchronous downpour", "store", "easgd", "synchronous easgd"];
    for (case, policy) in cases.into_iter().zip(POLICIES.into_iter().cycle()) {
        let mut running = job("aabc", policy).case(case).start().under_way();
        for victim in [Rank(0), Rank(3)] {
            running.kill(victim);
            running.restart(victim);
        }
        running.release().result();
    }
}

#[test]
fn diloco_goes_on_without_a_rank_or_a_site_and_takes_them_back() {
    as_trainer();
    for (case, policy) in
        [("diloco", "shrink"), ("streaming diloco", "shrink"), ("streaming diloco", "replace")]
    {
        let mut running = job("aabcd", policy).case(case).start().under_way();
        for victim in [Rank(0), Rank(3), Rank(4)] {
            running.kill(victim);
            running.restart(victim);
        }
        running.release().result();
    }
}

#[test]
fn synchronous_easgd_keeps_its_bits_when_it_loses_its_servers() {
    as_trainer();
    let job = Job { servers: 2, ..job("abc", "shrink").case("synchronous easgd") };
    let mut running = job.clone().start().under_way();
    running.kill(Server(0));
    running.restart(Server(0));
    running.kill(Server(1));
    let result = running.release().result();
    assert_eq!(result, unbroken(&job, &result));
}

#[test]
fn ranks_that_get_sigterm_together_leave_in_turn_and_take_no_chunk_with_them() {
    as_trainer();
    let mut running = job("aaaa", "shrink").case("easgd").start().under_way();
    let leavers = [1, 2, 3].map(|rank| running.take(Rank(rank)));
    leavers.iter().for_each(|leaver| leaver.signal(Signal::TERM));
    for mut leaver in leavers {
        leaver.expect_status(REQUEUE_STATUS.into());
    }
    running.release().result();
}
