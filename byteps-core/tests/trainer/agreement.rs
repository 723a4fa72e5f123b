//! Ranks that start from different models, or drift apart.

use byteps_core::{ErrorKind, Sgd};

use crate::toy::{Toy, Trainer, agreed, assert_error, is, named, scalar, verdict};

#[test]
fn the_roots_weights_win_in_whatever_order_the_models_list_them() {
    let (_, a, b) = agreed(3, |bps| {
        let own = bps.rank() as f32;
        let mut model = Toy::new(&[("a", &[own + 1.0]), ("b", &[own + 2.0, 3.0]), ("empty", &[])]);
        model.0.rotate_left(bps.rank());
        let mut trainer = Trainer::new(&bps, model, Sgd::new(1.0))?;
        trainer.step(named(&[("b", &[own, 0.0]), ("empty", &[])]), 1)?;
        let hash = trainer.parameter_hash()?;
        Ok((hash, trainer.model().get("a").to_vec(), trainer.model().get("b").to_vec()))
    });
    assert_eq!((a, b), (vec![1.0], vec![1.0, 3.0]));
}

#[test]
fn different_parameter_lists_are_a_verdict_that_shows_the_difference() {
    let error = verdict(3, |bps| {
        let model = match bps.rank() {
            2 => Toy::new(&[("same", &[0_f32]), ("resized", &[0.0; 3]), ("added", &[0.0])]),
            _ => Toy::new(&[("same", &[0.0]), ("resized", &[0.0; 2]), ("dropped", &[0.0])]),
        };
        Trainer::builder(&bps, model).name("critic").freeze(is("dropped")).build(Sgd::new(1.0))?;
        Ok(())
    });
    let phrases = [
        "trainer 'critic' is not the same on rank 2",
        "'added': missing on rank 0, f32[1] on rank 2",
        "'dropped': f32[1] frozen on rank 0, missing on rank 2",
        "'resized': f32[2] on rank 0, f32[3] on rank 2",
    ];
    assert_error(&error, ErrorKind::Mismatch, &phrases);
    assert!(!error.to_string().contains("'same'"), "{error}");
}

#[test]
fn different_optimizers_or_settings_are_a_verdict() {
    let error = verdict(2, |bps| {
        let own = [0.5, 0.25][bps.rank()];
        Trainer::builder(&bps, scalar(0.0)).clip_norm(own).build(Sgd::new(1.0).momentum(own))?;
        Ok(())
    });
    let phrases = ["momentum: 0.5", "momentum: 0.25", "clip_norm: 0.5 on rank 0, 0.25 on rank 1"];
    assert_error(&error, ErrorKind::Mismatch, &phrases);
}

#[test]
fn the_drift_check_names_the_first_trained_parameter_that_differs() {
    for (interval, found_at) in [(4, "after step 4"), (100, "after step 6")] {
        let error = verdict(3, |bps| {
            let model = Toy(["a", "b", "c", "d"].map(|name| (name, vec![1.0])).to_vec());
            let builder = Trainer::builder(&bps, model).freeze(is("a"));
            let mut trainer = builder.drift_check_interval(interval).build(Sgd::new(1.0))?;
            for name in ["a", "c", "d"].into_iter().filter(|_| bps.rank() == 1) {
                trainer.model_mut().get_mut(name)[0] = 1_f32.next_up();
            }
            for _ in 0..6 {
                trainer.step(named(&[("b", &[1.0])]), 1)?;
            }
            trainer.finish_epoch()
        });
        assert_error(&error, ErrorKind::Mismatch, &[found_at, "'c' is not the same on rank 1 "]);
    }
}

#[test]
fn a_metric_that_not_all_ranks_average_is_a_verdict_and_no_hang() {
    let out_of_step = verdict(2, |bps| {
        let mut trainer = Trainer::new(&bps, scalar(0.0), Sgd::new(1.0))?;
        for _ in 0..=bps.rank() {
            trainer.step(scalar(1.0).0, 1)?;
            trainer.average_metric("loss", 1.0, 1)?;
        }
        trainer.finish_epoch()
    });
    assert_error(&out_of_step, ErrorKind::Mismatch, &["'loss' while rank 0 is in finish_epoch"]);

    let misnamed = verdict(2, |bps| {
        let mut trainer = Trainer::new(&bps, scalar(0.0), Sgd::new(1.0))?;
        trainer.average_metric(["loss", "accuracy"][bps.rank()], 1.0, 1).map(drop)
    });
    assert_error(&misnamed, ErrorKind::Mismatch, &["another metric"]);
}

#[test]
fn state_restored_on_one_rank_only_is_a_verdict_and_no_hang() {
    let error = verdict(2, |bps| {
        let mut earlier = Trainer::new(&bps, scalar(0.0), Sgd::new(1.0))?;
        (0..3).try_for_each(|_| earlier.step(scalar(1.0).0, 1).map(drop))?;
        let builder = Trainer::builder(&bps, scalar(0.0)).drift_check_interval(4);
        let mut trainer = builder.build(Sgd::new(1.0))?;
        if bps.rank() == 0 {
            trainer.restore_optimizer_state(earlier.optimizer_state()?.iter())?;
        }
        (0..2).try_for_each(|_| trainer.step(scalar(1.0).0, 1).map(drop))
    });
    assert_error(&error, ErrorKind::Mismatch, &["from 0 to 3 steps", "on every rank"]);
}

#[test]
fn with_equal_shares_two_trainers_take_turns() {
    let steps = agreed(2, |bps| {
        let new = || Trainer::new(&bps, scalar(0.0), Sgd::new(1.0));
        let mut trainers = [new()?, new()?];
        for batch in byteps_core::Sharder::new(&bps, 65).equal_shares().shuffled(0).chunks(8) {
            for trainer in &mut trainers {
                trainer.step(scalar(1.0).0, batch.len())?;
            }
        }
        trainers.iter_mut().try_for_each(|trainer| trainer.finish_epoch())?;
        Ok(trainers.map(|trainer| trainer.steps()))
    });
    assert_eq!(steps, [4, 4]);
}
