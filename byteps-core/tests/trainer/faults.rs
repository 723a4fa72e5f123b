//! Steps that fail, and input that is refused.

use byteps_core::{
    Adam, DistributedTrainer, ErrorKind, Result, Runtime, Sgd, TrainerBuilder, Update, Values,
};

use crate::toy::{Toy, Trainer, agreed, assert_error, is, job, named, scalar, verdict};

/// A model that is large enough to travel in several chunks.
fn large(value: f32) -> Toy {
    Toy(vec![("a", vec![value; 100_000]), ("b", vec![-value; 3])])
}

fn train(trainer: &mut Trainer, until: u64) -> Result<()> {
    while trainer.steps() < until {
        trainer.step(large(trainer.steps() as f32 - 1.5).0, 1)?;
    }
    Ok(())
}

#[test]
fn after_a_failed_step_the_state_is_whole_and_resumes_with_the_same_bits() {
    let start = |bps: &Runtime, model| Trainer::new(bps, model, Adam::new(0.1));
    let failed = job(2, |bps| {
        let mut trainer = start(&bps, large(1.0))?;
        trainer.set_learning_rate(0.3)?;
        train(&mut trainer, 3)?;
        bps.barrier().ok();
        if bps.rank() == 1 {
            bps.shutdown().ok();
            return Ok(None);
        }
        let error = train(&mut trainer, 6).unwrap_err();
        assert_error(&error, ErrorKind::PeerLost, &["finish_epoch"]);
        assert_eq!(error.culprit(), Some(1));
        Ok(Some(trainer))
    });
    let failed = failed.into_iter().flatten().next().unwrap();
    assert_eq!(failed.steps(), 3);
    let (model, state) = (failed.model(), failed.optimizer_state().unwrap());

    let resumed = agreed(2, |bps| {
        let mut trainer = start(&bps, model.clone())?;
        trainer.restore_optimizer_state(state.iter())?;
        train(&mut trainer, 6)?;
        trainer.parameter_hash()
    });
    let unbroken = agreed(2, |bps| {
        let mut trainer = start(&bps, large(1.0))?;
        trainer.set_learning_rate(0.3)?;
        train(&mut trainer, 6)?;
        trainer.parameter_hash()
    });
    assert_eq!(resumed, unbroken);
}

#[test]
fn a_state_that_does_not_fit_is_refused_and_changes_nothing() {
    job(1, |bps| {
        let start = || Trainer::new(&bps, large(1.0), Adam::new(0.1));
        let (mut source, mut target, fresh) = (start()?, start()?, start()?);
        train(&mut source, 2)?;
        for (name, values, phrase) in [
            ("parameter/b/mean", None, "is missing"),
            ("parameter/b/mean", Some(Values::new(&[0_f32])), "1 elements of f32, not 3"),
            ("parameter/b/updates", Some(Values::new(&[-1_i64])), "no count"),
            ("learning_rate/default", Some(Values::new(&[f64::NAN])), "no learning rate"),
            ("parameter/c/mean", Some(Values::new(&[0_f32])), "another model"),
        ] {
            let saved = source.optimizer_state()?;
            let mut state: Vec<_> = saved.iter().collect();
            state.retain(|part| part.0 != name);
            state.extend(values.map(|values| (name, values)));
            let error = target.restore_optimizer_state(state).unwrap_err();
            assert_error(&error, ErrorKind::Input, &[name, phrase]);
            assert_eq!(target.optimizer_state()?, fresh.optimizer_state()?);
        }
        Ok(())
    });
}

#[test]
fn a_batch_with_a_misshapen_gradient_is_refused_whole_and_the_job_goes_on() {
    let model = agreed(2, |bps| {
        let model = Toy::new(&[("a", &[0.0]), ("b", &[0.0])]);
        let mut trainer = Trainer::new(&bps, model, Sgd::new(1.0))?;
        if bps.rank() == 1 {
            let error = trainer.step(named(&[("a", &[50.0]), ("b", &[1.0, 2.0])]), 9).unwrap_err();
            assert_error(&error, ErrorKind::Input, &["gradient of 'b' has 2 elements"]);
        }
        trainer.step(named(&[("a", &[1.0]), ("b", &[2.0])]), 1)?;
        Ok(trainer.into_model())
    });
    assert_eq!(model, Toy::new(&[("a", &[-1.0]), ("b", &[-2.0])]));
}

#[test]
fn a_parameter_that_changed_its_length_ends_the_job_before_any_other_is_updated() {
    let error = verdict(2, |bps| {
        let mut trainer = Trainer::new(&bps, large(1.0), Sgd::new(1.0))?;
        if bps.rank() == 0 {
            return train(&mut trainer, 2);
        }
        trainer.model_mut().get_mut("b").pop();
        let result = train(&mut trainer, 2);
        assert!(trainer.model().get("a") == large(1.0).get("a"));
        result
    });
    assert_error(&error, ErrorKind::Aborted, &["parameter 'b' has 2 elements of f32, not 3"]);
}

#[test]
fn a_failure_of_the_users_optimizer_reaches_every_rank() {
    let error = verdict(2, |bps| {
        let mut trainer = Trainer::builder(&bps, scalar(0.0)).build_external(1.0)?;
        let optimize = |_: Update<'_, Toy>| [Ok(()), Err("out of memory")][bps.rank()];
        trainer.step_with(scalar(1.0).0, 1, optimize)?;
        trainer.finish_epoch_with(optimize)
    });
    assert_error(&error, ErrorKind::Aborted, &["the optimizer failed: out of memory"]);
    assert_eq!(error.culprit(), Some(1));
}

#[test]
fn senseless_trainers_are_refused_and_the_job_goes_on() {
    type Setup = fn(TrainerBuilder<Toy>) -> TrainerBuilder<Toy>;
    let setups: [(Setup, &str); 7] = [
        (|builder| builder.accumulate(0), "at least 1"),
        (|builder| builder.clip_norm(0.0), "clip_norm is 0"),
        (|builder| builder.clip_norm(f64::NAN), "clip_norm is NaN"),
        (|builder| builder.freeze(is("W")), "freeze selects no parameter"),
        (|builder| builder.freeze(is("w")), "nothing to train"),
        (|builder| builder.group("default", is("w"), Sgd::new(1.0)), "two groups"),
        (|builder| builder.group("g", is("w"), Sgd::new(-1.0)), "learning rate is -1"),
    ];
    job(2, |bps| {
        let sgd = || Sgd::new(1.0);
        let plain = || Trainer::builder(&bps, scalar(0.0));
        let refuses = |error, phrase| assert_error(&error, ErrorKind::Input, &[phrase]);
        for (setup, phrase) in setups {
            refuses(setup(plain()).build(sgd()).unwrap_err(), phrase);
        }
        refuses(plain().group("g", is("w"), sgd()).build_external(1.0).unwrap_err(), "groups");
        refuses(Trainer::new(&bps, Toy::<f32>(Vec::new()), sgd()).unwrap_err(), "no parameters");
        let twins = Toy::new(&[("w", &[0.0]), ("w", &[0.0])]);
        refuses(Trainer::new(&bps, twins, sgd()).unwrap_err(), "two parameters are named 'w'");
        refuses(DistributedTrainer::new(&bps, scalar(0_i32), sgd()).unwrap_err(), "type i32");

        let mut trainer = plain().build(sgd())?;
        refuses(trainer.set_learning_rate(f64::NAN).unwrap_err(), "learning rate is NaN");
        let optimize = |_: Update<'_, Toy>| Ok::<(), String>(());
        refuses(trainer.step_with(Vec::new(), 1, optimize).unwrap_err(), "build_external");
        trainer.finish_epoch()
    });
}
