//! What a step does, with numbers that can be checked by hand.

use std::convert::Infallible;

use byteps_core::{Adam, DistributedTrainer, ErrorKind, Sgd, Step, Update};

use crate::toy::{Toy, Trainer, agreed, assert_close, assert_error, is, named, scalar};

fn zeros(names: &[&'static str]) -> Toy {
    Toy(names.iter().map(|&name| (name, vec![0.0])).collect())
}

fn values(trainer: &Trainer) -> Vec<f32> {
    trainer.model().0.iter().flat_map(|(_, values)| values.clone()).collect()
}

#[test]
fn a_missing_gradient_counts_as_zero_and_a_parameter_with_none_is_untouched() {
    let after = agreed(2, |bps| {
        let model = Toy::new(&[("some", &[0.0]), ("none", &[0.0])]);
        let mut trainer = DistributedTrainer::new(&bps, model, Sgd::new(1.0).momentum(0.5))?;
        trainer.step(named(&[("some", &[4.0]), ("none", &[4.0])]), 1)?;
        match bps.rank() {
            0 => trainer.step(Vec::new(), 3)?,
            _ => trainer.step(named(&[("some", &[8.0])]), 1)?,
        };
        Ok(values(&trainer))
    });
    // Momentum would have moved the second parameter by 2 as well.
    assert_eq!(after, [-4.0 - (2.0 + 8.0 / 4.0), -4.0]);
}

#[test]
fn accumulation_weighs_batches_that_lack_a_gradient() {
    let after = agreed(1, |bps| {
        let model = zeros(&["early", "late"]);
        let mut trainer = Trainer::builder(&bps, model).accumulate(2).build(Sgd::new(1.0))?;
        assert_eq!(trainer.step(named(&[("early", &[8.0])]), 1)?, Step::Accumulated);
        let step = trainer.step(named(&[("late", &[8.0])]), 3)?;
        assert!(matches!(step, Step::Applied { samples: 4, .. }), "{step:?}");
        Ok(values(&trainer))
    });
    assert_eq!(after, [-2.0, -6.0]);
}

#[test]
fn accumulating_waits_for_no_other_rank() {
    let after = agreed(2, |bps| {
        let mut trainer = Trainer::builder(&bps, scalar(0.0)).accumulate(3).build(Sgd::new(1.0))?;
        if bps.rank() == 1 {
            trainer.step(scalar(1.0).0, 1)?;
            trainer.step(scalar(3.0).0, 1)?;
        }
        bps.barrier()?;
        trainer.finish_epoch()?;
        Ok((trainer.steps(), values(&trainer)))
    });
    assert_eq!(after, (1, vec![-2.0]));
}

#[test]
fn clipping_sees_the_averaged_gradient_of_all_parameters() {
    let after = agreed(2, |bps| {
        let mut trainer =
            Trainer::builder(&bps, zeros(&["a", "b"])).clip_norm(2.5).build(Sgd::new(1.0))?;
        let noise = [100.0, -100.0][bps.rank()];
        let step = trainer.step(named(&[("a", &[3.0 + noise]), ("b", &[4.0])]), 1)?;
        assert!(matches!(step, Step::Applied { gradient_norm: 5.0, .. }), "{step:?}");
        trainer.step(named(&[("a", &[1.0 + noise])]), 1)?;
        Ok(values(&trainer))
    });
    assert_eq!(after, [-1.5 - 1.0, -2.0]);
}

#[test]
fn a_non_finite_step_leaves_no_trace_on_any_rank() {
    let train = |poisons: &[f32]| {
        agreed(3, |bps| {
            let model = zeros(&["a", "b", "statistic"]);
            let mut trainer =
                Trainer::builder(&bps, model).buffers(is("statistic")).build(Adam::new(0.1))?;
            let gradients = |b| named(&[("a", &[1.0]), ("b", &[b])]);
            trainer.model_mut().get_mut("statistic")[0] = 7.0;
            trainer.step(gradients(2.0), 1)?;
            for (rank, &poison) in poisons.iter().enumerate() {
                let own = if bps.rank() == rank { poison } else { 1.0 };
                trainer.model_mut().get_mut("statistic")[0] = own;
                assert_eq!(trainer.step(gradients(own), 1)?, Step::Skipped);
            }
            trainer.step(gradients(-3.0), 1)?;
            assert_eq!(trainer.skipped_steps(), poisons.len() as u64);
            Ok(values(&trainer))
        })
    };
    assert_eq!(train(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]), train(&[]));
}

#[test]
fn a_step_with_no_samples_anywhere_does_nothing() {
    let after = agreed(2, |bps| {
        let mut trainer = Trainer::new(&bps, scalar(1.0), Sgd::new(1.0).weight_decay(0.5))?;
        Ok((trainer.step(scalar(f32::NAN).0, 0)?, trainer.steps(), values(&trainer)))
    });
    assert_eq!(after, (Step::Empty, 0, vec![1.0]));
}

#[test]
fn groups_keep_their_optimizers_and_ratios_and_frozen_parameters_stay() {
    let after = agreed(2, |bps| {
        let mut model = zeros(&["body", "head", "frozen"]);
        model.get_mut("frozen")[0] = 5.0 + bps.rank() as f32;
        let mut trainer = Trainer::builder(&bps, model)
            .freeze(is("frozen"))
            .group("fast", |parameter| parameter.name() != "body", Adam::new(10.0))
            .build(Sgd::new(1.0))?;
        let gradients = named(&[("body", &[2.0]), ("head", &[2.0]), ("frozen", &[f32::NAN])]);
        trainer.set_learning_rate(0.5)?;
        trainer.step(gradients.clone(), 1)?;
        trainer.set_group_learning_rate("fast", 1.0)?;
        trainer.step(gradients, 1)?;
        let error = trainer.set_group_learning_rate("fats", 1.0).unwrap_err();
        assert_error(&error, ErrorKind::Input, &["'fats'", "\"fast\""]);
        Ok(values(&trainer))
    });
    // Under a constant gradient, Adam moves by its learning rate.
    assert_close(&after, &[-2.0, -5.0 - 1.0, 5.0]);
}

#[test]
fn the_schedule_reaches_ranks_that_ran_out_and_lasts_into_the_next_epoch() {
    let after = agreed(3, |bps| {
        let mut trainer = Trainer::new(&bps, scalar(0.0), Sgd::new(64.0))?;
        for _ in 0..2 {
            for _ in 0..[1, 3, 0][bps.rank()] {
                trainer.step(scalar(1.0).0, 1)?;
                trainer.set_learning_rate(trainer.learning_rate() / 2.0)?;
            }
            trainer.finish_epoch()?;
        }
        Ok((values(&trainer), trainer.learning_rate()))
    });
    assert_eq!(after, (vec![-(64.0 + 32.0 + 16.0 + 8.0 + 4.0 + 2.0)], 1.0));
}

#[test]
fn when_rates_differ_the_lowest_stepping_rank_decides() {
    let rate = agreed(3, |bps| {
        let mut trainer = Trainer::new(&bps, scalar(0.0), Sgd::new(1.0))?;
        trainer.set_learning_rate([0.9, 0.1, 0.7][bps.rank()])?;
        if bps.rank() > 0 {
            trainer.step(scalar(1.0).0, 1)?;
        }
        trainer.finish_epoch()?;
        assert_eq!(values(&trainer), [-0.1]);
        Ok(trainer.learning_rate())
    });
    assert_eq!(rate, 0.1);
}

#[test]
fn buffers_follow_the_root_even_after_it_ran_out() {
    let after = agreed(2, |bps| {
        let mut trainer = Trainer::builder(&bps, zeros(&["w", "count"]))
            .buffers(is("count"))
            .drift_check_interval(1)
            .build(Sgd::new(1.0))?;
        for batch in 1..=[2, 4][bps.rank()] {
            trainer.model_mut().get_mut("count")[0] += [1.0, 100.0][bps.rank()];
            trainer.step(named(&[("w", &[1.0]), ("count", &[9.0])]), 1)?;
            assert_eq!(trainer.model().get("count"), [batch.min(2) as f32]);
        }
        trainer.finish_epoch()?;
        Ok(values(&trainer))
    });
    assert_eq!(after, [-4.0, 2.0]);
}

#[test]
fn the_users_optimizer_gets_the_same_updates_on_every_rank() {
    let updates = agreed(2, |bps| {
        let model = zeros(&["unused", "w"]);
        let mut trainer = Trainer::builder(&bps, model).clip_norm(4.0).build_external(1.0)?;
        let mut updates = Vec::new();
        let mut optimize = |update: Update<'_, Toy>| {
            update.model.get_mut("w")[0] -= update.gradients[0].1[0];
            updates.push((update.gradients, update.learning_rate));
            Ok::<(), Infallible>(())
        };
        for &(gradient, rate) in [&[(1.0, 0.5)][..], &[(5.0, 0.5), (8.0, 0.25)]][bps.rank()] {
            trainer.set_learning_rate(rate)?;
            trainer.step_with(scalar(gradient).0, 1, &mut optimize)?;
        }
        assert_error(
            &trainer.finish_epoch().unwrap_err(),
            ErrorKind::Input,
            &["finish_epoch_with"],
        );
        trainer.finish_epoch_with(&mut optimize)?;
        assert_eq!(values(&trainer), [0.0, -7.0]);
        Ok(updates)
    });
    assert_eq!(updates, [(scalar(3.0).0, 0.5), (scalar(4.0).0, 0.25)]);
}

#[test]
fn metrics_are_weighted_by_samples() {
    agreed(3, |bps| {
        let mut trainer = Trainer::new(&bps, scalar(0.0), Sgd::new(1.0))?;
        let (mean, samples) = [(f64::NAN, 0), (1.0, 3), (5.0, 1)][bps.rank()];
        assert_eq!(trainer.average_metric("loss", mean, samples)?, 2.0);
        assert!(trainer.average_metric("loss", 1.0, 0)?.is_nan());
        Ok(())
    });
}

#[test]
fn several_trainers_never_collide() {
    let after = agreed(2, |bps| {
        let names = [None, None, Some("0"), Some("twin"), Some("twin")];
        let mut trainers = Vec::new();
        for name in names {
            let builder = Trainer::builder(&bps, scalar(0.0));
            let builder = if let Some(name) = name { builder.name(name) } else { builder };
            trainers.push(builder.build(Sgd::new(1.0))?);
        }
        // They step side by side, so shared names would mix their gradients.
        std::thread::scope(|scope| {
            for (at, trainer) in trainers.iter_mut().enumerate() {
                let gradient = scalar((at + 2 * bps.rank()) as f32).0;
                scope.spawn(move || {
                    (0..20).for_each(|_| _ = trainer.step(gradient.clone(), 1).unwrap())
                });
            }
        });
        Ok(trainers.iter().flat_map(values).collect::<Vec<_>>())
    });
    assert_eq!(after, [-20.0, -40.0, -60.0, -80.0, -100.0]);
}
