//! F: the trainer, against plain arithmetic. With `Work::Store` its optimizer is on the servers.

use byteps::{Adam, KVStore, Result, Sgd, StoreType, TrainerBuilder};
use rustix::process::Signal;

use crate::job::{Job, Who, Work};
use crate::model::{Net, Tensors, Trainer};
use crate::rank::{Rank, as_rank, assert_refused};

const LEN: usize = 20_000;

fn jobs() -> impl Iterator<Item = Job> {
    Job::every("aab")
        .filter(|job| job.work != Work::Operations)
        .map(|job| Job { servers: 1, ..job })
}

fn succeed() {
    jobs().for_each(|job| drop(job.succeed()));
}

fn all(values: &[(&'static str, f32)]) -> Tensors {
    values.iter().map(|&(name, value)| (name, vec![value; LEN])).collect()
}

fn builder(rank: &Rank, start: &[(&'static str, f32)]) -> Result<TrainerBuilder<Net>> {
    let builder = Trainer::builder(rank, Net::new(&rank.place, all(start)));
    Ok(match rank.work {
        Work::Store => {
            builder.kvstore(&KVStore::new(rank, StoreType::DistSync)?).update_on_kvstore(true)
        }
        _ => builder,
    })
}

#[track_caller]
fn assert_weights(trainer: &Trainer, want: &[f32]) {
    for ((name, values), want) in trainer.model().tensors.iter().zip(want) {
        assert!(
            values.iter().all(|value| (value - want).abs() < 1e-5),
            "{name} is {}, not {want}",
            values[0]
        );
    }
}

#[test]
fn f1_ranks_that_have_run_out_take_part_with_no_weight() {
    as_rank(|rank| {
        let mut trainer = builder(rank, &[("w", 0.0)])?.build(Sgd::new(1.0))?;
        for epoch in [1.0, 2.0] {
            for _ in 0..[1, 0, 3][rank.rank()] {
                trainer.step(all(&[("w", rank.rank() as f32)]), 4)?;
            }
            trainer.finish_epoch()?;
            assert_weights(&trainer, &[epoch * -(1.0 + 2.0 + 2.0)]);
        }
        Ok(())
    });
    succeed();
}

#[test]
fn f2_a_missing_gradient_is_zero_and_a_parameter_with_none_is_untouched() {
    as_rank(|rank| {
        let sgd = Sgd::new(1.0).weight_decay(0.5);
        let mut trainer = builder(rank, &[("some", 2.0), ("none", 2.0)])?.build(sgd)?;
        trainer.step(if rank.is(1) { all(&[("some", 6.0)]) } else { Vec::new() }, 1)?;
        assert_weights(&trainer, &[2.0 - (6.0 / 3.0 + 0.5 * 2.0), 2.0]);
        Ok(())
    });
    succeed();
}

#[test]
fn f3_a_new_rate_or_batch_size_counts_at_that_step() {
    as_rank(|rank| {
        let (mut trainer, mut want) = (builder(rank, &[("w", 0.0)])?.build(Sgd::new(1.0))?, 0.0);
        for (rate, samples) in [(1.0, [1, 1, 1]), (0.25, [1, 1, 6]), (2.0, [5, 2, 1])] {
            trainer.set_learning_rate(rate)?;
            trainer.step(all(&[("w", rank.rank() as f32)]), samples[rank.rank()])?;
            want -= rate as f32 * (samples[1] + 2 * samples[2]) as f32
                / samples.iter().sum::<usize>() as f32;
            assert_weights(&trainer, &[want]);
        }
        Ok(())
    });
    succeed();
}

/// Adam on gradients that depend on the step and on the weights.
fn train(rank: &Rank, trainer: &mut Trainer, until: u64) -> Result<()> {
    while trainer.steps() < until {
        let pull = (trainer.steps() % 3 + rank.rank() as u64) as f32;
        let gradient = |(name, values): &(&'static str, Vec<f32>)| {
            (*name, values.iter().map(|x| x - pull).collect())
        };
        trainer.step(trainer.model().tensors.iter().map(gradient).collect(), 1 + rank.rank())?;
    }
    Ok(())
}

#[test]
fn f4_a_run_that_is_stopped_and_resumed_has_the_bits_of_an_unbroken_one() {
    as_rank(|rank| {
        let start = || builder(rank, &[("a", 0.3), ("b", -1.0)])?.build(Adam::new(0.1));
        let mut trainer = start()?;
        if !trainer.resume(rank.case())? {
            return train(rank, &mut trainer, 4).and_then(|()| trainer.save(rank.case()));
        }
        let mut unbroken = start()?;
        assert_eq!(trainer.steps(), 4);
        train(rank, &mut trainer, 9).and_then(|()| train(rank, &mut unbroken, 9))?;
        assert!(trainer.model().tensors == unbroken.model().tensors);
        eprintln!("compared");
        Ok(())
    });
    for job in jobs() {
        let folder = tempfile::TempDir::new().unwrap();
        let job = job.case(folder.path().join("run.safetensors").display());
        job.clone().succeed();
        job.succeed().rank(2).expect_stderr("compared");
    }
}

#[test]
fn f5_accumulation_exchanges_once_and_clipping_sees_the_average() {
    as_rank(|rank| {
        let accumulating = || Ok(builder(rank, &[("w", 0.0)])?.accumulate(2));
        let (mut builder, mut want) = (accumulating()?, -2.0);
        if rank.work == Work::Store {
            assert_refused(accumulating()?.clip_norm(1.0).build(Sgd::new(1.0)), "clip");
        } else {
            (builder, want) = (builder.clip_norm(1.0), -(LEN as f32).sqrt().recip());
        }
        let mut trainer = builder.build(Sgd::new(1.0))?;
        // Each rank's own gradient is far longer than the average, which is 2.
        let own = [-400.0, 400.0, 3.0][rank.rank()];
        // A batch that exchanged anything would wait for rank 0, which is at the barrier.
        rank.is(0).then(|| rank.barrier()).transpose()?;
        trainer.step(all(&[("w", own)]), 1)?;
        (!rank.is(0)).then(|| rank.barrier()).transpose()?;
        trainer.step(all(&[("w", own + 2.0)]), 1)?;
        assert_weights(&trainer, &[want]);
        Ok(())
    });
    succeed();
}

#[test]
fn f6_the_roots_weights_win_and_other_models_and_drift_are_verdicts() {
    as_rank(|rank| {
        let (case, own) = (rank.case(), rank.rank() as f32);
        let second = if case == "names" && rank.is(2) { "c" } else { "b" };
        let builder = builder(rank, &[("a", 7.0 + own), (second, own)])?.drift_check_interval(2);
        let mut trainer = builder.build(Sgd::new(1.0))?;
        assert_weights(&trainer, &[7.0, 0.0]);
        if case == "drift" && rank.is(1) {
            trainer.model_mut().tensors[1].1[5] = 1e-3;
        }
        (0..2).try_for_each(|_| trainer.step(all(&[("a", 1.0)]), 1).map(drop))
    });
    for job in jobs() {
        job.clone().succeed();
        job.clone().case("names").start().verdict(&["'b'", "'c'", "rank 2"]);
        // On a store there is one copy, which every step brings back.
        match job.work {
            Work::Store => drop(job.case("drift").succeed()),
            _ => job.case("drift").start().verdict(&["drifted", "'b'"]),
        }
    }
}

#[test]
fn f7_after_a_failed_step_the_parameters_and_the_state_are_whole() {
    as_rank(|rank| {
        let names = [("a", 0.0), ("b", 0.0), ("c", 0.0)];
        let mut trainer = builder(rank, &names)?.build(Sgd::new(1.0).momentum(0.5))?;
        let error = loop {
            match trainer.step(all(&names.map(|(name, _)| (name, 1.0))), 1) {
                Ok(_) if trainer.steps() == 1 => eprintln!("under way"),
                Ok(_) => {}
                Err(error) => break error,
            }
        };
        let after = |(weight, velocity): (f32, f32), _| {
            (weight - (0.5 * velocity + 1.0), 0.5 * velocity + 1.0)
        };
        let (weight, velocity) = (0..trainer.steps()).fold((0.0, 0.0), after);
        assert_weights(&trainer, &[weight; 3]);
        if rank.work == Work::Trainer {
            let state = trainer.optimizer_state()?;
            let moments =
                Vec::from_iter(state.iter().filter(|(name, _)| name.contains("momentum")));
            assert!(
                moments.len() == 3
                    && moments
                        .iter()
                        .all(|(_, values)| values.as_slice() == Some(&[velocity; LEN][..]))
            );
        }
        Err(error)
    });
    for job in jobs() {
        let mut running = job.start().under_way();
        running.take(Who::Rank(2)).signal(Signal::KILL);
        running.verdict(&["rank 2 ("]);
    }
}
