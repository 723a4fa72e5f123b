//! The learning rates of parameter groups, in a warm-up and in a checkpoint.

use byteps_core::{ErrorKind, Result, Runtime, Sgd};

use crate::toy::{Toy, Trainer, agreed, assert_error, job};

/// Starts a trainer in which each parameter is one number, and a group takes those whose letters it
/// lists.
fn start(bps: &Runtime, default_rate: f64, groups: &[(&str, &str, f64)]) -> Result<Trainer> {
    let mut builder = Trainer::builder(bps, filled(0.0));
    for &(name, letters, rate) in groups {
        builder = builder.group(name, |p| letters.contains(p.name()), Sgd::new(rate));
    }
    builder.build(Sgd::new(default_rate))
}

fn filled(value: f32) -> Toy {
    Toy(["a", "b", "c", "d"].map(|name| (name, vec![value])).into())
}

/// Takes a step, and returns the rate at which each parameter moved.
fn rates_of_step(trainer: &mut Trainer) -> Result<Vec<f32>> {
    *trainer.model_mut() = filled(0.0);
    trainer.step(filled(-1.0).0, 1)?;
    Ok(trainer.model().0.iter().map(|(_, values)| values[0]).collect())
}

#[test]
fn a_checkpoint_finds_each_group_by_its_parameters_or_its_name() {
    let file = tempfile::NamedTempFile::new().unwrap();
    job(2, |bps| {
        let mut saver = start(&bps, 0.5, &[("encoder", "a", 1e-5), ("head", "b", 1.0)])?;
        saver.set_group_learning_rate("head", 2.0)?;
        saver.save(&file)?;
        for (groups, want) in [
            ([("head", "b", 1.0), ("encoder", "a", 1e-5)], [1e-5, 2.0, 0.5, 0.5]),
            ([("top", "b", 1.0), ("bottom", "a", 1e-5)], [1e-5, 2.0, 0.5, 0.5]),
            ([("head", "bc", 1.0), ("encoder", "a", 1e-5)], [1e-5, 2.0, 2.0, 0.5]),
        ] {
            let mut trainer = start(&bps, 0.1, &groups)?;
            trainer.load(&file)?;
            assert_eq!(rates_of_step(&mut trainer)?, want, "{groups:?}");
        }
        let mut other = start(&bps, 0.25, &[("encoder", "a", 4.0), ("new", "c", 8.0)])?;
        let error = other.load(&file).unwrap_err();
        assert_error(&error, ErrorKind::Checkpoint, &["the group 'new'", "\"head\""]);
        assert_eq!(rates_of_step(&mut other)?, [4.0, 0.25, 8.0, 0.25]);
        Ok(())
    });
}

#[test]
fn groups_built_at_rate_zero_follow_the_warm_up() {
    agreed(2, |bps| {
        let groups = [("follows", "a", 0.0), ("fixed", "b", 4.0), ("own", "c", 0.0)];
        let mut trainer = start(&bps, 0.0, &groups)?;
        trainer.set_group_learning_rate("own", 2.0)?;
        for rate in [0.25, 0.0, 0.5] {
            trainer.set_learning_rate(rate.into())?;
            assert_eq!(rates_of_step(&mut trainer)?, [rate, 4.0, 2.0, rate]);
        }
        Ok(())
    });
}

#[test]
fn a_group_at_rate_zero_stays_there_beside_a_default_group_that_learns() {
    agreed(1, |bps| {
        let mut trainer = start(&bps, 1.0, &[("still", "a", 0.0)])?;
        trainer.set_learning_rate(0.5)?;
        assert_eq!(rates_of_step(&mut trainer)?, [0.0, 0.5, 0.5, 0.5]);
        Ok(())
    });
}

#[test]
fn a_groups_own_rate_reaches_a_rank_that_ran_out_and_outlives_a_checkpoint() {
    let file = tempfile::NamedTempFile::new().unwrap();
    job(2, |bps| {
        let groups = [("follows", "a", 0.0), ("stopped", "b", 0.0)];
        let mut trainer = start(&bps, 0.0, &groups)?;
        if bps.rank() == 1 {
            trainer.set_group_learning_rate("stopped", 0.0)?;
            trainer.set_learning_rate(0.25)?;
            trainer.step(filled(1.0).0, 1)?;
        }
        trainer.finish_epoch()?;
        trainer.save(&file)?;
        let mut resumed = start(&bps, 0.0, &groups)?;
        resumed.load(&file)?;
        for trainer in [&mut trainer, &mut resumed] {
            trainer.set_learning_rate(0.5)?;
            assert_eq!(rates_of_step(trainer)?, [0.5, 0.0, 0.5, 0.5]);
        }
        Ok(())
    });
}
