//! DiLoCo, plain and streaming, with and without sites.

use std::ops::Range;

use byteps_core::{
    AdamW, Compression, DiLoCo, Elastic, ErrorKind, OnLoss, Result, Runtime, Sampler, Sgd, bf16,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::job::{FOUR_HOSTS, Job, ROUTES};
use crate::toy::*;

const NAMES: [&str; 3] = ["a", "b", "c"];

fn numbers(array: &Value) -> Vec<f32> {
    array.as_array().unwrap().iter().map(|number| number.as_f64().unwrap() as f32).collect()
}

fn toy(weights: &[f32]) -> Toy {
    Toy(NAMES.into_iter().zip(weights.chunks(weights.len() / 3).map(Vec::from)).collect())
}

fn weights(trainer: &Trainer) -> Vec<f32> {
    NAMES.iter().flat_map(|name| trainer.model().get(name)).copied().collect()
}

#[test]
fn each_rank_follows_the_trajectory_of_torchft() {
    let data: Value = serde_json::from_str(include_str!("../data/diloco.json")).unwrap();
    for case in data["cases"].as_array().unwrap() {
        let number = |name: &str| case[name].as_f64().unwrap();
        let settings = DiLoCo::new()
            .period(number("period") as u64)
            .outer_learning_rate(number("outer_rate"))
            .outer_momentum(number("outer_momentum"))
            .fragments(number("fragments") as usize)
            .delay(number("delay") as u64)
            .mix(number("mix"));
        job(3, |bps| {
            let builder =
                Trainer::builder(&bps, toy(&numbers(&data["start"]))).diloco(settings.clone());
            let mut trainer = match case["inner"] == "sgd" {
                true => builder.build(Sgd::new(0.1))?,
                false => builder.build(AdamW::new(0.1).weight_decay(0.1))?,
            };
            let [curvature, target] =
                ["curvatures", "targets"].map(|name| numbers(&data[name][bps.rank()]));
            for expected in case["weights"][bps.rank()].as_array().unwrap() {
                let own = weights(&trainer);
                let gradient =
                    Vec::from_iter((0..6).map(|at| curvature[at] * (own[at] - target[at])));
                trainer.step(toy(&gradient).0, 1)?;
                assert_close(&weights(&trainer), &numbers(expected));
            }
            Ok(())
        });
    }
}

/// Trains on the batches of a sampler until it has made so many `steps`, and returns the last weights.
fn train(
    trainer: &mut Trainer,
    steps: u64,
    mut after_step: impl FnMut(&mut Trainer) -> Result<()>,
) -> Result<Vec<f32>> {
    let mut sampler = Sampler::indexed(50, 7).steps(steps);
    while let Some(batch) = trainer.next_batch(&mut sampler)? {
        let target = batch.iter().sum::<usize>() as f32 / (50 * batch.len().max(1)) as f32;
        let slope = |(at, weight): (usize, f32)| (1 + at % 3) as f32 * (weight - target);
        let gradient = Vec::from_iter(weights(trainer).into_iter().enumerate().map(slope));
        trainer.step_on(&batch, toy(&gradient).0, target)?;
        after_step(trainer)?;
    }
    Ok(weights(trainer))
}

fn start(len: usize) -> Toy {
    toy(&Vec::from_iter((0..len).map(|at| (at % 13) as f32 / 13.0)))
}

#[test]
fn averaging_after_every_step_is_synchronous_sgd_however_the_sites_lie() {
    let expected = agreed(4, |bps| {
        train(&mut Trainer::builder(&bps, start(600)).build(Sgd::new(0.1))?, 20, |_| Ok(()))
    });
    let layouts = ROUTES.into_iter().chain([Job { on_loss: OnLoss::Shrink, ..FOUR_HOSTS }]);
    for (layout, sites) in
        layouts.flat_map(|one| ["abcdefg", "aabaccb", "aaaaaaa"].map(|sites| (one, sites)))
    {
        for got in layout.run(|bps| {
            let settings = DiLoCo::new().period(1).outer_learning_rate(1.0).outer_momentum(0.0);
            let settings = settings.site(&sites[bps.rank()..=bps.rank()]);
            let builder = Trainer::builder(&bps, start(600)).diloco(settings);
            train(&mut builder.build(Sgd::new(0.1))?, 20, |_| Ok(()))
        }) {
            assert_close(&got.unwrap(), &expected);
        }
    }
}

#[test]
fn the_ranks_of_a_site_have_the_same_weights_at_every_step() {
    let seen = job(4, |bps| {
        let settings = DiLoCo::new().period(6).fragments(3).delay(1).mix(0.5);
        let builder =
            Trainer::builder(&bps, start(6)).diloco(settings.site(["x", "y"][bps.rank() % 2]));
        let mut seen = Vec::new();
        let last = train(&mut builder.build(AdamW::new(0.1))?, 20, |trainer| {
            seen.push(weights(trainer));
            Ok(())
        })?;
        Ok((seen, last))
    });
    assert!(seen[0] == seen[2] && seen[1] == seen[3]);
    assert!(seen[0].0[10] != seen[1].0[10] && seen[0].1 == seen[1].1);
}

#[test]
fn ranks_with_unequal_numbers_of_batches_lose_no_step() {
    let streaming = DiLoCo::new().period(9).fragments(3).delay(2).mix(0.5);
    for (settings, sites) in
        [(DiLoCo::new().period(4), "abc"), (streaming.clone(), "abc"), (streaming, "aab")]
    {
        let (steps, last) = agreed(3, |bps| {
            let settings = settings.clone().outer_learning_rate(1.0).outer_momentum(0.0);
            let settings = settings.site(&sites[bps.rank()..=bps.rank()]);
            let mut trainer =
                Trainer::builder(&bps, toy(&[0.0; 3])).diloco(settings).build(Sgd::new(1.0))?;
            for epoch in 0..3 {
                for _ in 0..[0, 5, 10][(bps.rank() + epoch) % 3] {
                    trainer.step(toy(&[-1.0; 3]).0, 1)?;
                }
                trainer.finish_epoch()?;
                trainer.average_metric("epoch", 1.0, 1)?;
            }
            trainer.finish_training()?;
            Ok((trainer.steps(), weights(&trainer)))
        });
        assert_eq!(steps, 30);
        assert!(last.iter().all(|weight| (15.0..=30.0).contains(weight)), "{last:?}");
    }
}

#[test]
fn a_checkpoint_that_a_rank_without_batches_has_joined_resumes_with_the_same_bits() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("uneven");
    let run = |is_resumed: bool| {
        agreed(2, |bps| {
            let builder =
                Trainer::builder(&bps, start(3)).diloco(DiLoCo::new().period(10).delay(4));
            let mut trainer = builder.build(Sgd::new(0.1))?;
            if is_resumed {
                trainer.load(&path)?;
            }
            for step in if is_resumed { 23 } else { 1 }..=[13, 32][bps.rank()] {
                trainer.step(toy(&weights(&trainer)).0, 1)?;
                if step == 22 {
                    trainer.save(&path)?;
                }
            }
            trainer.finish_training().map(|()| weights(&trainer))
        })
    };
    assert_eq!(run(false), run(true));
}

#[test]
fn a_resumed_run_has_the_bits_of_an_unbroken_one_wherever_it_was_saved() {
    let folder = TempDir::new().unwrap();
    let path = |step: u64| folder.path().join(step.to_string());
    let saves: Range<u64> = 7..12;
    for (sites, codec) in [("abcd", Compression::top_k(0.1)), ("aabb", Compression::none())] {
        let build = |bps: &Runtime, period| {
            let settings = DiLoCo::new().period(period).fragments(3).delay(2).mix(0.5);
            let settings = settings.site(&sites[bps.rank()..=bps.rank()]);
            Trainer::builder(bps, start(60_000))
                .diloco(settings)
                .compression(codec)
                .build(AdamW::new(0.02))
        };
        let unbroken = FOUR_HOSTS.run(|bps| {
            train(&mut build(&bps, 12)?, 30, |trainer| match saves.contains(&trainer.steps()) {
                true => trainer.save(path(trainer.steps())),
                false => Ok(()),
            })
        });
        let resume = |bps: Runtime, step, period| {
            let mut trainer = build(&bps, period)?;
            trainer.load(path(step))?;
            train(&mut trainer, 30, |_| Ok(()))
        };
        for step in saves.clone() {
            assert!(FOUR_HOSTS.run(|bps| resume(bps, step, 12)) == unbroken, "{sites} {step}");
        }
        assert!(unbroken[0].is_ok());
        // Other numbers of ranks and other periods go on from the same file.
        for (ranks, period) in [(3, 12), (4, 9)] {
            let last = agreed(ranks, |bps| resume(bps, 11, period));
            assert!(last.iter().all(|weight| weight.abs() < 2.0));
        }
    }
}

#[test]
fn weights_of_16_bits_keep_the_small_changes_of_the_outer_step() {
    let weight = agreed(2, |bps| {
        let settings = DiLoCo::new().period(2).outer_learning_rate(1.0).outer_momentum(0.0);
        let mut trainer =
            Trainer::builder(&bps, scalar(bf16::ONE)).diloco(settings).build(Sgd::new(1e-3))?;
        for _ in 0..500 {
            trainer.step(scalar(bf16::ONE).0, 1)?;
        }
        trainer.with_centre(|model| model.get("w")[0].to_f32())
    });
    assert_eq!(weight, 0.5);
}

#[test]
fn wrong_settings_are_refused_by_name() {
    let plain = DiLoCo::new;
    for (settings, phrase) in [
        (plain().period(0), "period is 0"),
        (plain().fragments(4), "fragments are 4"),
        (plain().fragments(3), "multiple of the 3 fragments"),
        (plain().delay(100), "delay is 100"),
        (plain().outer_learning_rate(f64::NAN), "rate is NaN"),
        (plain().outer_momentum(1.0), "momentum is 1"),
        (plain().mix(-0.5), "mix is -0.5"),
    ] {
        let error = verdict(1, |bps| {
            Trainer::builder(&bps, start(3)).diloco(settings.clone()).build(Sgd::new(0.1)).map(drop)
        });
        assert_error(&error, ErrorKind::Input, &[phrase]);
    }
    let error = verdict(1, |bps| {
        Trainer::builder(&bps, start(3))
            .diloco(plain())
            .elastic(Elastic::easgd())
            .build(Sgd::new(0.1))
            .map(drop)
    });
    assert_error(&error, ErrorKind::Input, &["DiLoCo cannot go with elastic"]);
    let error = verdict(2, |bps| {
        Trainer::builder(&bps, start(3))
            .diloco(plain().period(5 + bps.rank() as u64))
            .build(Sgd::new(0.1))
            .map(drop)
    });
    assert_error(&error, ErrorKind::Mismatch, &["diloco", "period 5", "period 6"]);
}
