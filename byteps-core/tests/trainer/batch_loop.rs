//! The loop in which the trainer hands out the batches.

use std::path::Path;

use byteps_core::{ErrorKind, REQUEUE_STATUS, Result, Runtime, Sampler, Schedule, Sgd};

use crate::members::{Processes, as_member};
use crate::modes::{self, MODES};
use crate::toy::{
    Gradients, Toy, Trainer, agreed, assert_close, assert_error, job, scalar, verdict,
};

const SAMPLES: usize = 23;

/// The gradient of a loss that is minus the mean of the batch's elements of `w`. So under plain SGD an
/// element grows each time that its sample counts.
fn one_hot(batch: &[usize]) -> Gradients {
    let mut gradient = vec![0.0; SAMPLES];
    batch.iter().for_each(|&at| gradient[at] -= 1.0 / batch.len() as f32);
    vec![("w", gradient)]
}

fn zeros() -> Toy {
    Toy(vec![("w", vec![0.0; SAMPLES])])
}

fn sampler(is_stream: bool, batch_size: usize) -> Sampler<'static> {
    match is_stream {
        true => Sampler::stream(
            |epoch| Ok((0..SAMPLES).map(move |at| (at + epoch) % SAMPLES)),
            batch_size,
        ),
        false => Sampler::indexed(SAMPLES, batch_size).seed(3),
    }
}

#[test]
fn any_number_of_ranks_makes_the_steps_of_one_process() {
    let run = |ranks, is_stream, accumulate| {
        agreed(ranks, |bps| {
            let mut trainer =
                Trainer::builder(&bps, zeros()).accumulate(accumulate).build(Sgd::new(1.0))?;
            let (mut sampler, mut losses) = (sampler(is_stream, 11).epochs(2), Vec::new());
            while let Some(batch) = trainer.next_batch(&mut sampler)? {
                let loss = batch.iter().sum::<usize>() as f64 / batch.len() as f64;
                // What a rank computes on padding must not count, whatever it is.
                let loss = if batch.is_padding() { f64::NAN } else { loss };
                losses.extend(
                    trainer.step_on(&batch, one_hot(&batch), loss)?.map(|step| step.loss as f32),
                );
            }
            assert_eq!((trainer.epoch(), trainer.steps()), (2, losses.len() as u64));
            Ok((losses, trainer.model().get("w").to_vec()))
        })
    };
    for (is_stream, accumulate, steps) in [(false, 1, 6), (true, 1, 6), (false, 2, 4)] {
        let (losses, weights) = run(1, is_stream, accumulate);
        assert_eq!(losses.len(), steps);
        for ranks in [2, 3, 12] {
            let got = run(ranks, is_stream, accumulate);
            assert_close(&got.0, &losses);
            assert_close(&got.1, &weights);
        }
    }
}

#[test]
fn a_batch_counts_for_the_samples_that_it_is_set_to_even_without_its_items() {
    let loss = agreed(2, |bps| {
        let mut trainer = Trainer::builder(&bps, zeros()).build(Sgd::new(1.0))?;
        let mut batch = trainer.next_batch(&mut sampler(false, 4))?.unwrap();
        let items = batch.take_items();
        assert_eq!((items.len(), batch.len()), (2, 0));
        batch.set_samples([3, 1][bps.rank()]);
        Ok(trainer.step_on(&batch, one_hot(&items), [1.0, 5.0][bps.rank()])?.unwrap().loss)
    });
    assert_eq!(loss, 2.0);
}

#[test]
fn a_resume_under_other_ranks_and_batch_sizes_takes_each_sample_once_and_ends_the_schedule() {
    let mut random = fastrand::Rng::with_seed(19);
    for case in 0..12 {
        let directory = tempfile::tempdir().unwrap();
        let (path, is_stream) = (directory.path().join("run"), case % 3 == 0);
        let (mut seen, mut rates) = (Vec::new(), Vec::new());
        let first_size = random.usize(2..7);
        for leg in 0.. {
            let (ranks, steps) = (random.usize(1..4), random.usize(1..5));
            let size = if leg == 0 { first_size } else { random.usize(1..9) };
            let legs = job(ranks, |bps| {
                // A program that works its schedule out from the batch size gives other numbers each time.
                let total = 3 * SAMPLES.div_ceil(size) as u64;
                let schedule = Schedule::linear(0.0);
                let schedule = if is_stream { schedule.over(total) } else { schedule };
                let mut trainer =
                    Trainer::builder(&bps, zeros()).schedule(schedule).build(Sgd::new(1.0))?;
                trainer.resume(&path)?;
                let (mut sampler, mut seen, mut rates) =
                    (sampler(is_stream, size).epochs(3), vec![], vec![]);
                while rates.len() < steps
                    && let Some(batch) = trainer.next_batch(&mut sampler)?
                {
                    seen.extend(batch[..batch.samples()].iter().map(|&at| (batch.epoch(), at)));
                    rates.push(
                        trainer.step_on(&batch, one_hot(&batch), 0.0)?.unwrap().learning_rate,
                    );
                }
                trainer.save(&path)?;
                Ok((seen, rates, (trainer.epoch() == 3).then(|| trainer.learning_rate())))
            });
            seen.extend(legs.iter().flat_map(|leg| leg.0.clone()));
            rates.extend(legs[0].1.clone());
            if let Some(last_rate) = legs[0].2 {
                assert_eq!(last_rate, 0.0, "case {case}");
                break;
            }
        }
        seen.sort_unstable();
        assert!(
            seen.into_iter().eq((0..3).flat_map(|epoch| (0..SAMPLES).map(move |at| (epoch, at))))
        );
        assert!(rates[0] == 1.0 && rates.is_sorted_by(|a, b| a > b && *b > 0.0), "{rates:?}");
    }
}

/// Trains two models on batches of which the last has fewer samples than there are ranks. Returns all
/// that must be equal on the ranks.
fn gan(bps: &Runtime, path: &Path, last_step: u64) -> Result<(Toy, Toy, Toy, Vec<f64>)> {
    let mut critic = Trainer::new(bps, zeros(), Sgd::new(0.1).momentum(0.9))?;
    let mut generator = Trainer::new(bps, scalar(1.0), Sgd::new(0.1).momentum(0.5))?;
    let average = critic.keep_tensors("average", scalar(0.0_f32))?;
    let metrics = critic.keep("metrics", Vec::new())?;
    critic.with(&mut generator).auto_checkpoint(path, 2)?;
    let mut sampler = sampler(false, 11).epochs(4);
    while let Some(batch) = critic.with(&mut generator).next_batch(&mut sampler)? {
        for _ in 0..2 {
            critic.step_on(&batch, one_hot(&batch), 0.0)?;
        }
        let score =
            batch.iter().map(|&at| critic.model().get("w")[at]).sum::<f32>() / batch.len() as f32;
        let step = generator.step_on(&batch, scalar(score).0, score)?.unwrap();
        average.update(|own| {
            own.0[0].1[0] = 0.9 * own.0[0].1[0] + 0.1 * generator.model().get("w")[0]
        });
        let metric = critic.average_metric("score", score.into(), batch.samples())?;
        assert_eq!(metric, step.loss);
        metrics.update(|all| all.push(metric));
        if step.number == last_step {
            break;
        }
    }
    Ok((critic.into_model(), generator.into_model(), average.get(), metrics.get()))
}

#[test]
fn a_gan_a_moving_average_a_metric_and_a_break_work_with_unequal_batch_counts() {
    let directory = tempfile::tempdir().unwrap();
    let run =
        |name: &str, last_step| agreed(3, |bps| gan(&bps, &directory.path().join(name), last_step));
    let unbroken = run("unbroken", 0);
    assert_eq!(unbroken.3.len(), 12);
    for last_step in [3, 5, 9] {
        assert_eq!(run("broken", last_step).3, unbroken.3[..last_step as usize]);
    }
    assert_eq!(run("broken", 0), unbroken);
}

#[test]
fn a_trainer_that_the_automatic_checkpoint_would_lack_is_named() {
    let directory = tempfile::tempdir().unwrap();
    let error = verdict(1, |bps| {
        let [mut first, mut second] =
            [(); 2].map(|()| Trainer::new(&bps, zeros(), Sgd::new(1.0)).unwrap());
        first.auto_checkpoint(directory.path().join("run"), 5)?;
        let mut sampler = sampler(false, 4);
        while let Some(batch) = first.next_batch(&mut sampler)? {
            second.step_on(&batch, one_hot(&batch), 0.0)?;
        }
        Ok(())
    });
    assert_error(
        &error,
        ErrorKind::Input,
        &["trainer 1 steps on the batches", "with(&mut second)"],
    );
}

#[test]
fn ranks_that_differ_in_their_data_or_skip_a_batch_get_a_verdict() {
    let differ = |sampler_of: fn(usize) -> Sampler<'static>, skips: bool, phrase| {
        let error = verdict(2, |bps| {
            let mut trainer = Trainer::new(&bps, zeros(), Sgd::new(1.0))?;
            let mut sampler = sampler_of(bps.rank());
            if skips && bps.rank() == 1 {
                trainer.next_batch(&mut sampler)?;
            }
            while let Some(batch) = trainer.next_batch(&mut sampler)? {
                trainer.step_on(&batch, one_hot(&batch), 0.0)?;
            }
            Ok(())
        });
        assert_error(&error, ErrorKind::Mismatch, &[phrase]);
    };
    differ(|rank| Sampler::indexed(9, 4).seed(rank as u64), false, "seed, which is 0 on one and 1");
    differ(
        |rank| Sampler::indexed(9 + rank, 4),
        false,
        "number of samples, which is 9 on one and 10",
    );
    differ(|rank| Sampler::stream(move |_| Ok(0..8 + rank), 4), false, "end of the epoch");
    differ(|_| Sampler::indexed(9, 4), true, "place in the epoch");
}

#[test]
fn other_data_in_mid_epoch_is_refused_until_the_epoch_is_given_up() {
    agreed(2, |bps| {
        let mut trainer = Trainer::new(&bps, zeros(), Sgd::new(1.0))?;
        let batch = trainer.next_batch(&mut sampler(false, 4))?.unwrap();
        trainer.step_on(&batch, one_hot(&batch), 0.0)?;
        let mut other = sampler(false, 4).seed(4).epochs(2);
        let error = trainer.next_batch(&mut other).unwrap_err();
        assert_error(&error, ErrorKind::Input, &["4 samples into", "seed 3", "seed 4"]);
        trainer.finish_epoch()?;
        assert_eq!(trainer.next_batch(&mut other)?.unwrap().epoch(), 1);
        Ok(())
    });
}

fn train_until_stopped(
    bps: &Runtime,
    trainer: &mut Trainer,
    stop_at: u64,
    steps: u64,
) -> Result<()> {
    let mut sampler = sampler(false, 5).steps(steps);
    while let Some(batch) = trainer.next_batch(&mut sampler)? {
        if bps.rank() == 1 && trainer.steps() == stop_at {
            bps.request_stop();
        }
        trainer.wait_all()?;
        trainer.step_on(&batch, one_hot(&batch), 0.0)?;
        if steps == u64::MAX {
            trainer.average_metric("size", 1.0, batch.samples())?;
        }
    }
    Ok(())
}

#[test]
fn finish_epoch_after_an_epochs_last_batch_skips_nothing() {
    agreed(2, |bps| {
        let mut trainer = Trainer::new(&bps, zeros(), Sgd::new(1.0))?;
        let mut sampler = sampler(false, 8).epochs(4);
        while let Some(batch) = trainer.next_batch(&mut sampler)? {
            trainer.step_on(&batch, one_hot(&batch), 0.0)?;
            if batch.ends_epoch() {
                trainer.finish_epoch()?;
            }
        }
        assert_eq!((trainer.steps(), trainer.epoch()), (12, 4));
        Ok(())
    });
}

#[test]
fn one_ranks_request_ends_the_loop_in_every_mode_and_a_later_loop_goes_on() {
    for mode in MODES {
        agreed(3, |bps| {
            let mut trainer = modes::start(&bps, zeros(), mode)?;
            train_until_stopped(&bps, &mut trainer, 6, u64::MAX)?;
            let steps = trainer.steps();
            assert!(mode.contains("async") || (7..=9).contains(&steps), "{mode}: {steps}");
            train_until_stopped(&bps, &mut trainer, u64::MAX, 20)?;
            assert_eq!(trainer.steps(), 20, "{mode}");
            Ok(trainer.into_model())
        });
    }
}

#[test]
fn a_request_makes_all_processes_save_and_exit_and_the_resumed_run_has_the_same_bits() {
    const STEPS: u64 = 40;
    as_member(|bps, argument| {
        let (mode, path) = argument.split_once(':').unwrap();
        let mut trainer = modes::start(bps, zeros(), mode).unwrap();
        trainer.auto_checkpoint(path, 3).unwrap();
        train_until_stopped(bps, &mut trainer, 6, STEPS).unwrap();
    });
    for mode in MODES {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("run");
        let mut stopped = Processes::start(&[0, 1], 1, 4096, &format!("{mode}:{}", path.display()));
        let logs = stopped.wait();
        let statuses: Vec<_> =
            stopped.members.iter_mut().map(|one| one.wait().unwrap().code()).collect();
        assert_eq!(
            statuses,
            [REQUEUE_STATUS, REQUEUE_STATUS, 0].map(|code| Some(code.into())),
            "{logs:?}"
        );

        let finish = |path: &Path| {
            agreed(2, |bps| {
                let mut trainer = modes::start(&bps, zeros(), mode)?;
                trainer.resume(path)?;
                train_until_stopped(&bps, &mut trainer, u64::MAX, STEPS)?;
                Ok((trainer.steps(), trainer.into_model()))
            })
        };
        let (resumed, unbroken) = (finish(&path), finish(&directory.path().join("none")));
        assert!(resumed.0 == STEPS && (mode.contains("async") || resumed == unbroken), "{mode}");
    }
}
