//! Pushing during the backward pass, and waiting layer by layer, give the bits of plain steps.

use byteps_core::{
    AdamW, DistributedTrainer, Element, ErrorKind, Op, Result, Runtime, Sgd, Step, Update, Values,
    bf16, f16,
};
use fastrand::Rng;

use crate::remote::{OnDevice, ROOM, Remote};
use crate::toy::{Toy, Trainer, agreed, assert_error, is, job, named, scalar, verdict};

/// The layers' names and lengths in forward order, which is not that of the names. One travels in
/// several chunks.
const LAYERS: [(&str, usize); 5] = [("z", 3), ("a", 40_000), ("m", 17), ("empty", 0), ("b", 1)];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Plain,
    Pushing,
    LayerByLayer,
}

/// The conversions from and to `f32`.
type Casts<T> = (fn(f32) -> T, fn(T) -> f32);

/// Trains for two epochs of random batches, whose gradients depend on the weights. Ranks run out at
/// any point, and a batch may be empty, lack gradients or have an infinite one. Returns all that a
/// run leaves.
fn train<T: Element>(
    seed: u64,
    mode: Mode,
    clips: bool,
    (narrow, widen): Casts<T>,
) -> (u64, Vec<(String, Vec<u8>)>) {
    agreed(1 + seed as usize % 4, |bps| {
        let mut data = Rng::with_seed(100 * seed + bps.rank() as u64);
        let mut whims = data.fork();
        let tensors = LAYERS.into_iter().chain([("statistics", 2), ("frozen", 2)]);
        let model = Toy(tensors.map(|(name, len)| (name, vec![narrow(0.5); len])).collect());
        let builder = DistributedTrainer::builder(&bps, model)
            .buffers(is("statistics"))
            .freeze(is("frozen"))
            .group("slow", is("m"), AdamW::new(0.01))
            .accumulate(data.usize(1..=2))
            .drift_check_interval(5)
            .layer_by_layer(mode == Mode::LayerByLayer);
        let builder = if clips { builder.clip_norm(1.0) } else { builder };
        let mut trainer = builder.build(Sgd::new(0.1).momentum(0.9))?;
        for _ in 0..2 {
            for _ in 0..data.usize(0..9) {
                let mut gradients = Vec::new();
                for (name, _) in LAYERS.into_iter().chain([("frozen", 2)]) {
                    if data.u8(..5) == 0 {
                        continue;
                    }
                    trainer.wait(name)?;
                    let offset = if data.u8(..150) == 0 { f32::INFINITY } else { data.f32() };
                    let weights = trainer.model().get(name).iter();
                    let gradient: Vec<_> = weights.map(|&w| narrow(widen(w) - offset)).collect();
                    gradients.push((name, gradient));
                }
                let statistic = &mut trainer.model_mut().get_mut("statistics")[0];
                *statistic = narrow(widen(*statistic) + data.f32());
                let samples = data.usize(0..6);
                if mode != Mode::Plain && whims.u8(..5) > 0 {
                    trainer.begin_backward(samples)?;
                    whims.shuffle(&mut gradients);
                    for (name, gradient) in gradients.split_off(whims.usize(..=gradients.len())) {
                        trainer.push(name, Values::new(&gradient))?;
                    }
                }
                trainer.set_learning_rate(0.1 / (1 + trainer.steps()) as f64)?;
                trainer.step(gradients, samples)?;
                if whims.u8(..8) == 0 {
                    trainer.wait_all()?;
                }
            }
            trainer.finish_epoch()?;
        }
        let hash = trainer.parameter_hash()?;
        let state = trainer.optimizer_state()?;
        Ok((hash, state.iter().map(|(name, part)| (name.into(), part.as_bytes().into())).collect()))
    })
}

fn compare<T: Element>(seeds: std::ops::Range<u64>, casts: Casts<T>) {
    for seed in seeds {
        let run = |mode, clips| train(seed, mode, clips, casts);
        let plain = run(Mode::Plain, false);
        assert!(run(Mode::Pushing, false) == plain, "seed {seed}, pushing");
        assert!(run(Mode::LayerByLayer, false) == plain, "seed {seed}, layer by layer");
        assert!(run(Mode::Pushing, true) == run(Mode::Plain, true), "seed {seed}, clipping");
    }
}

#[test]
fn any_pushes_in_any_order_give_the_bits_of_plain_steps() {
    compare::<f32>(0..12, (|x| x, |x| x));
}

#[test]
fn the_other_types_give_the_bits_of_plain_steps() {
    compare(13..15, (f16::from_f32, f16::to_f32));
    compare(17..19, (bf16::from_f32, bf16::to_f32));
    compare(21..22, (f64::from, |x| x as f32));
}

fn pair() -> Toy {
    Toy::new(&[("a", &[0.0]), ("b", &[0.0])])
}

fn layered(bps: &Runtime, model: Toy) -> Result<Trainer> {
    Trainer::builder(bps, model).layer_by_layer(true).build(Sgd::new(1.0))
}

/// The other rank joins the exchange by its name, so this ends only if `push` has started it.
#[test]
fn a_push_starts_its_exchange_before_the_step() {
    let seen = job(2, |bps| {
        let mut trainer = Trainer::new(&bps, pair(), Sgd::new(1.0))?;
        let mut gradient = 1.0_f32;
        if bps.rank() == 0 {
            trainer.begin_backward(3)?;
            trainer.push("b", Values::new(&[5.0_f32]))?;
        } else {
            let names = bps.namespace("trainer").namespace("0");
            names.push_pull("gradient.b", &mut gradient, Op::Average)?;
        }
        bps.barrier().map(|()| gradient)
    });
    assert_eq!(seen[1], 4.0);
}

#[test]
fn each_parameter_is_updated_when_it_is_waited_for_at_the_rate_of_its_step() {
    let model = agreed(2, |bps| {
        let mut trainer = layered(&bps, pair())?;
        let step = trainer.step(named(&[("a", &[1.0]), ("b", &[2.0])]), 4)?;
        assert!(matches!(step, Step::Started { samples: 8, .. }), "{step:?}");
        assert_eq!((trainer.steps(), trainer.model()), (1, &pair()));
        trainer.set_learning_rate(9.0)?;
        trainer.wait("b")?;
        trainer.wait("b")?;
        assert_eq!(trainer.model(), &Toy::new(&[("a", &[0.0]), ("b", &[-2.0])]));
        Ok(trainer.into_model())
    });
    assert_eq!(model, Toy::new(&[("a", &[-1.0]), ("b", &[-2.0])]));
}

#[test]
fn layer_by_layer_skips_a_whole_step_only_if_an_average_is_not_finite() {
    let step_with = |values: [f32; 2], samples| {
        agreed(2, |bps| {
            let mut trainer = layered(&bps, pair())?;
            trainer.begin_backward(samples)?;
            trainer.push("b", Values::new(&[values[bps.rank()]]))?;
            let step = trainer.step(named(&[("a", &[1.0])]), samples)?;
            Ok((step, trainer.into_model()))
        })
    };
    assert_eq!(step_with([1.0, f32::NAN], 1), (Step::Skipped, pair()));
    assert_eq!(step_with([f32::INFINITY, 0.0], 1), (Step::Skipped, pair()));
    // The weighted sums of these overflow an f32, but their averages fit.
    for (values, samples, average) in [([3e38, 3e38], 1, 3e38_f32), ([1e30, 0.0], 1 << 32, 5e29)] {
        let (step, _) = step_with(values, samples);
        let Step::Applied { gradient_norm, .. } = step else { panic!("{step:?}") };
        assert_eq!(gradient_norm, f64::from(average));
    }
}

#[test]
fn pushed_gradients_reach_the_users_own_optimizer() {
    let seen = agreed(2, |bps| {
        let mut trainer = Trainer::builder(&bps, pair()).build_external(1.0)?;
        trainer.begin_backward(1)?;
        trainer.push(["a", "b"][bps.rank()], Values::new(&[[2.0_f32, 6.0][bps.rank()]]))?;
        let mut seen = Vec::new();
        trainer.step_with(Vec::new(), 1, |update: Update<'_, Toy>| {
            seen = update.gradients;
            Ok::<(), String>(())
        })?;
        Ok(seen)
    });
    assert_eq!(seen, named(&[("a", &[1.0]), ("b", &[3.0])]));
}

#[track_caller]
fn assert_refused<R: std::fmt::Debug>(result: Result<R>, phrase: &str) {
    assert_error(&result.unwrap_err(), ErrorKind::Input, &[phrase]);
}

#[test]
fn a_misplaced_call_is_refused_and_the_batch_goes_on() {
    let model = agreed(2, |bps| {
        let mut trainer = Trainer::new(&bps, pair(), Sgd::new(1.0))?;
        let (one, wrong) = (Values::new(&[1.0_f32]), Values::new(&[50.0_f32]));
        assert_refused(trainer.push("a", wrong), "call begin_backward before push");
        trainer.begin_backward(7)?;
        trainer.begin_backward(2)?;
        assert_refused(trainer.push("A\n", wrong), r"no parameter 'A\n'; names look like 'a'");
        assert_refused(trainer.wait("c"), "no parameter 'c'");
        assert_refused(trainer.push("a", Values::new(&[50.0_f64])), "f64, not 1 elements of f32");
        trainer.push("a", one)?;
        assert_refused(trainer.push("a", wrong), "'a' has already been pushed");
        assert_refused(trainer.step(named(&[("a", &[50.0])]), 2), "'a' has already been pushed");
        assert_refused(trainer.step(Vec::new(), 3), "begin_backward announced 2");
        assert_refused(trainer.begin_backward(2), "end it with a step");
        assert_refused(trainer.finish_epoch(), "end it with a step");
        trainer.step(named(&[("b", &[2.0])]), 2)?;
        assert_refused(trainer.push("a", wrong), "call begin_backward before push");
        trainer.finish_epoch()?;
        Ok(trainer.into_model())
    });
    assert_eq!(model, Toy::new(&[("a", &[-1.0]), ("b", &[-2.0])]));
}

#[test]
fn nothing_is_computed_or_saved_from_weights_that_lack_an_update() {
    let model = agreed(2, |bps| {
        let (fresh, mut trainer) = (layered(&bps, scalar(0.0))?, layered(&bps, scalar(0.0))?);
        trainer.step(scalar(1.0).0, 1)?;
        assert_refused(trainer.step(scalar(50.0).0, 1), "'w' has a gradient, but still lacks");
        trainer.begin_backward(1)?;
        assert_refused(trainer.push("w", Values::new(&[50.0_f32])), "call wait before");
        assert_refused(trainer.optimizer_state(), "call wait_all");
        let saved = fresh.optimizer_state()?;
        assert_refused(trainer.restore_optimizer_state(saved.iter()), "call wait_all");
        let hash = trainer.parameter_hash()?;
        assert_eq!(hash, layered(&bps, scalar(-1.0))?.parameter_hash()?);
        trainer.step(scalar(2.0).0, 1)?;
        Ok(trainer.into_model())
    });
    assert_eq!(model, scalar(-3.0));
}

#[test]
fn layer_by_layer_refuses_what_needs_all_gradients_and_ranks_that_differ_in_it() {
    let error = verdict(2, |bps| {
        let builder = |is_on| Trainer::builder(&bps, pair()).layer_by_layer(is_on);
        assert_refused(builder(true).clip_norm(1.0).build(Sgd::new(1.0)), "clip_norm needs all");
        assert_refused(builder(true).build_external(1.0), "needs a built-in optimizer");
        builder(bps.rank() == 1).build(Sgd::new(1.0)).map(drop)
    });
    assert_error(&error, ErrorKind::Mismatch, &["layer_by_layer: false on rank 0, true on rank 1"]);
}

#[test]
fn a_step_that_fails_after_pushes_is_whole_and_later_calls_get_its_verdict() {
    for is_layered in [false, true] {
        job(2, |bps| {
            let one = || scalar(f16::ONE);
            let builder = DistributedTrainer::builder(&bps, one()).layer_by_layer(is_layered);
            let mut trainer = builder.build(Sgd::new(1.0).momentum(0.5))?;
            trainer.step(one().0, 1)?;
            trainer.wait("w")?;
            bps.barrier().ok();
            if bps.rank() == 1 {
                bps.abort("enough");
                return Ok(());
            }
            let batch = |trainer: &mut Trainer<f16>| {
                trainer.begin_backward(1)?;
                trainer.push("w", Values::new(&[f16::ONE]))?;
                trainer.step(Vec::new(), 1)
            };
            let error = batch(&mut trainer).unwrap_err();
            assert_eq!(error.culprit(), Some(1));
            assert_eq!(batch(&mut trainer), Err(error.clone()));
            assert_eq!(trainer.step(one().0, 1), Err(error));
            trainer.optimizer_state()?;
            assert_eq!((trainer.steps(), trainer.into_model()), (1, scalar(f16::ZERO)));
            Ok(())
        });
    }
}

#[test]
fn an_update_that_fails_while_others_are_due_ends_the_job_and_the_state_can_be_saved() {
    let error = verdict(2, |bps| {
        let mut trainer = layered(&bps, pair())?;
        let mut run = || {
            trainer.step(pair().0, 1)?;
            if bps.rank() == 1 {
                trainer.model_mut().get_mut("a").pop();
            }
            trainer.wait("a")?;
            trainer.finish_epoch()
        };
        let result = run();
        trainer.optimizer_state().unwrap();
        result
    });
    assert_error(&error, ErrorKind::Aborted, &["parameter 'a' has 0 elements"]);
}

fn train_on_device(bps: &Runtime, mode: Mode) -> Result<Vec<f32>> {
    let model = OnDevice([1.0, 2.0, 3.0].map(|value| Remote(vec![value; 2])));
    let builder =
        DistributedTrainer::builder(bps, model).layer_by_layer(mode == Mode::LayerByLayer);
    let mut trainer = builder.build(AdamW::new(0.1))?;
    for _ in 0..2 + bps.rank() {
        trainer.wait_all()?;
        let gradient = Remote(vec![trainer.model().0[0].0[0], bps.rank() as f32]);
        if mode == Mode::Plain {
            trainer.step(Some(gradient), 1 + bps.rank())?;
            continue;
        }
        trainer.begin_backward(1 + bps.rank())?;
        assert_refused(trainer.push("a", Values::new(&gradient.0)), "needs push_array");
        trainer.push_array("b", gradient.clone())?;
        trainer.push_array("a", gradient)?;
        trainer.step(None, 1 + bps.rank())?;
    }
    trainer.finish_epoch()?;
    Ok(trainer.into_model().0.map(|array| array.0).concat())
}

#[test]
fn arrays_give_the_bits_of_plain_steps() {
    let run = |mode| agreed(3, |bps| train_on_device(&bps, mode));
    assert_eq!([run(Mode::Pushing), run(Mode::LayerByLayer)], [(); 2].map(|()| run(Mode::Plain)));
}

#[test]
fn a_device_that_fails_at_any_operation_ends_the_job_for_all_ranks() {
    let run = |bps: &Runtime| train_on_device(bps, Mode::LayerByLayer).and_then(|_| bps.barrier());
    let operations = job(2, |bps| run(&bps).map(|()| usize::MAX - ROOM.get()))[1];
    for room in 0..operations {
        let error = verdict(2, |bps| {
            ROOM.set([usize::MAX, room][bps.rank()]);
            run(&bps)
        });
        assert_error(&error, ErrorKind::Device, &["out of memory"]);
    }
}
