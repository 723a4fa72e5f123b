//! EASGD, EAMSGD and Downpour.

use std::sync::Barrier;

use byteps_core::{
    Adam, DistributedTrainer, Elastic, ErrorKind, KVStore, Result, Runtime, Sgd, StoreType, bf16,
};
use serde_json::Value;

use crate::job::{Job, ROUTES};
use crate::toy::*;

fn numbers(array: &Value) -> Vec<f32> {
    array.as_array().unwrap().iter().map(|number| number.as_f64().unwrap() as f32).collect()
}

#[track_caller]
fn assert_matches(got: &[f32], want: &Value, case: &Value) {
    let is_close = |(got, want): (&f32, &f32)| (got - want).abs() <= 1e-6 + 1e-5 * want.abs();
    assert!(
        got.len() == 3 && got.iter().zip(&numbers(want)).all(is_close),
        "{}: {got:?}, not {want}",
        case["name"]
    );
}

fn centre(trainer: &mut Trainer) -> Result<Vec<f32>> {
    trainer.with_centre(|model| model.get("w").to_vec())
}

/// Returns the velocity, or zeros if there is none, and the weights without EAMSGD's lookahead.
fn own_state(trainer: &Trainer, delta: f32) -> Result<(Vec<f32>, Vec<f32>)> {
    let state = trainer.optimizer_state()?;
    let velocity = state.iter().find(|(name, _)| name.ends_with("momentum"));
    let velocity = velocity.map_or(vec![0.0; 3], |(_, values)| values.as_slice().unwrap().to_vec());
    let weights = trainer
        .model()
        .get("w")
        .iter()
        .zip(&velocity)
        .map(|(ahead, v)| ahead - delta * v)
        .collect();
    Ok((velocity, weights))
}

/// Replays a recorded case, and returns how many steps this rank compared.
fn replay(bps: &Runtime, case: &Value, turns: &Barrier) -> Result<usize> {
    let (rank, number) = (bps.rank(), |name: &str| case["params"][name].as_f64());
    let is_downpour = case["algorithm"] == "downpour";
    let elastic = match number("delta") {
        _ if is_downpour => Elastic::downpour(),
        Some(_) => Elastic::eamsgd(),
        None => Elastic::easgd(),
    };
    let elastic = number("alpha")
        .into_iter()
        .fold(elastic, Elastic::alpha)
        .period(number("tau").unwrap() as u64);
    let elastic = if case["mode"] == "sync" { elastic.synchronous() } else { elastic };
    // The paper's momentum is the default.
    let delta = number("delta").unwrap_or(0.0);
    let sgd = Sgd::new(number("eta").unwrap()).momentum(if delta == 0.99 { 0.0 } else { delta });
    let mut trainer = Trainer::builder(bps, Toy(vec![("w", numbers(&case["start"]))]))
        .elastic(elastic)
        .build(sgd)?;
    let gradient = |trainer: &Trainer| {
        let factors =
            numbers(&case["curvature"][rank]).into_iter().zip(numbers(&case["target"][rank]));
        vec![(
            "w",
            factors
                .zip(trainer.model().get("w"))
                .map(|((c, target), x)| c * (x - target))
                .collect(),
        )]
    };
    let (mut compared, mut unfinished) = (0, None);
    for step in case["steps"].as_array().unwrap() {
        let own = |name: &str| if case["mode"] == "sync" { &step[name][rank] } else { &step[name] };
        if step.get("worker").is_none_or(|worker| worker == rank) {
            let (velocity, weights) = if is_downpour {
                // A trainer's step ends with the exchange that begins the paper's next one.
                unfinished.take().map(|gradient| trainer.step(gradient, 1)).transpose()?;
                let (_, gradient) = &unfinished.insert(gradient(&trainer))[0];
                let moved = trainer.model().get("w").iter().zip(gradient);
                (
                    Vec::new(),
                    moved.map(|(x, g): (_, &f32)| x - number("eta").unwrap() as f32 * g).collect(),
                )
            } else {
                trainer.step(gradient(&trainer), 1)?;
                own_state(&trainer, delta as f32)?
            };
            assert_matches(&weights, own("local"), case);
            assert_matches(&centre(&mut trainer)?, &step["centre"], case);
            if delta > 0.0 {
                assert_matches(&velocity, own("velocity"), case);
            }
            compared += 1;
        }
        turns.wait();
    }
    Ok(compared)
}

#[test]
fn every_trajectory_of_the_published_equations() {
    let oracle: Value = serde_json::from_str(include_str!("../data/easgd.json")).unwrap();
    let mut compared = 0;
    for case in oracle["cases"].as_array().unwrap() {
        let ranks = case["num_workers"].as_u64().unwrap() as usize;
        for (hosts, servers) in [(&[0, 0, 0], 0), (&[0, 1, 1], 2)] {
            let (job, turns) = (
                Job { hosts: &hosts[..ranks], servers, chunk_bytes: 8, ..ROUTES[0] },
                Barrier::new(ranks),
            );
            compared += job.run(|bps| replay(&bps, case, &turns).unwrap()).iter().sum::<usize>();
        }
    }
    assert_eq!(compared, 2 * (18 + 24 + 14 + 12 + 18 + 18 + 12 + 18));
}

/// The ranks run freely, with pauses drawn from the seed, and the chunks of one exchange reach
/// their owners at different times. What the gradients have added is known, and nothing else may
/// change.
#[test]
fn exchanges_never_change_the_centre_plus_the_sum_of_the_ranks() {
    for (seed, job) in (0..24).zip(ROUTES.into_iter().cycle()) {
        let mut shared = fastrand::Rng::with_seed(seed);
        let elastic = Elastic::easgd().alpha(0.01 + 0.38 * shared.f64()).period(shared.u64(1..4));
        let elastic = if seed % 3 == 0 { elastic.synchronous() } else { elastic };
        let ends = Job { chunk_bytes: 24, ..job }.run(|bps| -> Result<_> {
            let mut random = fastrand::Rng::with_seed(4 * seed + bps.rank() as u64);
            let builder = DistributedTrainer::builder(&bps, Toy(vec![("w", vec![1.0; 20])]));
            let (mut trainer, mut added) =
                (builder.elastic(elastic.clone()).build(Sgd::new(1.0))?, [0.0; 20]);
            for _ in 0..random.usize(5..40) {
                let gradient: [f64; 20] = std::array::from_fn(|_| 100.0 * (random.f64() - 0.5));
                added.iter_mut().zip(gradient).for_each(|(sum, gradient)| *sum -= gradient);
                trainer.step(named(&[("w", &gradient)]), 1)?;
                std::thread::sleep(std::time::Duration::from_micros(random.u64(..200)));
            }
            trainer.finish_epoch()?;
            let own: Vec<_> =
                trainer.model().get("w").iter().zip(added).map(|(x, added)| x - added).collect();
            trainer.finish_training().map(|()| (own, trainer.into_model()))
        });
        let (own, centres): (Vec<_>, Vec<_>) = ends.into_iter().map(Result::unwrap).unzip();
        assert!(centres.iter().all(|centre| *centre == centres[0]), "seed {seed}");
        for (at, centre) in centres[0].get("w").iter().enumerate() {
            let total = centre + own.iter().map(|own| own[at]).sum::<f64>();
            assert!(
                (total - 5.0).abs() < 1e-9 && (centre - 1.0).abs() > 1e-6,
                "seed {seed}: {total}"
            );
        }
    }
}

#[test]
fn a_slow_rank_holds_up_no_one_and_one_that_has_ended_still_serves() {
    for (job, elastic) in ROUTES.into_iter().zip([
        Elastic::easgd(),
        Elastic::eamsgd(),
        Elastic::downpour(),
        Elastic::easgd(),
    ]) {
        let others_are_done = Barrier::new(4);
        Job { chunk_bytes: 8, servers: 0, ..job }.run(|bps| {
            let builder = Trainer::builder(&bps, Toy::new(&[("w", &[0.0; 16])]))
                .elastic(elastic.clone().period(2));
            let mut trainer = builder.build(Sgd::new(0.1).momentum(0.5)).unwrap();
            let mut train = |target: f32| {
                for _ in 0..300 {
                    let gradient = trainer.model().get("w").iter().map(|x| x - target).collect();
                    trainer.step(vec![("w", gradient)], 1)?;
                }
                trainer.finish_epoch().and_then(|()| centre(&mut trainer))
            };
            if bps.rank() != 1 {
                assert!(train(5.0).unwrap().iter().all(|c| (c - 5.0).abs() < 0.01));
            }
            others_are_done.wait();
            if bps.rank() == 1 {
                assert!(train(-5.0).unwrap().iter().all(|c| (c + 5.0).abs() < 0.01));
            }
            bps.shutdown().unwrap();
        });
    }
}

#[test]
fn downpour_loses_no_step_whenever_a_rank_ends() {
    for elastic in [Elastic::downpour(), Elastic::downpour().synchronous()] {
        let end = agreed(3, |bps| {
            let builder = Trainer::builder(&bps, scalar(0.0))
                .accumulate(2)
                .elastic(elastic.clone().period(3));
            let mut trainer = builder.build(Sgd::new(1.0))?;
            for _ in 0..2 {
                (0..1 + 8 * bps.rank())
                    .try_for_each(|_| trainer.step(scalar(-1.0).0, 1).map(drop))?;
                trainer.finish_epoch()?;
            }
            trainer
                .finish_training()
                .and_then(|()| trainer.finish_training())
                .map(|()| trainer.into_model())
        });
        assert_eq!(end, scalar(2.0 * (1.0 + 5.0 + 9.0)));
    }
}

#[test]
fn a_model_of_sixteen_bits_keeps_small_steps_through_exchanges() {
    let end = agreed(2, |bps| {
        let builder = DistributedTrainer::builder(&bps, scalar(bf16::ONE))
            .elastic(Elastic::downpour().period(1));
        let mut trainer = builder.build(Sgd::new(1.0 / 1024.0))?;
        (0..256).try_for_each(|_| trainer.step(scalar(-bf16::ONE).0, 1).map(drop))?;
        trainer.finish_training().map(|()| trainer.into_model())
    });
    assert_eq!(end, scalar(bf16::from_f32(1.5)));
}

#[test]
fn the_defaults_are_the_papers() {
    let centres = agreed(3, |bps| {
        let mut trainer = Trainer::builder(&bps, scalar(0.0))
            .elastic(Elastic::easgd().synchronous())
            .build(Sgd::new(1.0))?;
        let step = |_| {
            trainer
                .step(scalar(-1.0).0, 1)
                .and_then(|_| centre(&mut trainer))
                .map(|centre| centre[0])
        };
        (0..11).map(step).collect::<Result<Vec<_>>>()
    });
    // The first exchange that moves it is in step 10, when three ranks are 10 away.
    assert_close(&centres[9..], &[0.0, 3.0 * 0.3 * 10.0]);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    job(3, |bps| {
        let builder = |elastic| Trainer::builder(&bps, scalar(0.0)).elastic(elastic);
        let (kv, sgd) = (KVStore::new(&bps, StoreType::DistAsync)?, || Sgd::new(0.1));
        for (result, phrase) in [
            (builder(Elastic::easgd().alpha(0.5).synchronous()).build(sgd()), "below 0.5000"),
            (builder(Elastic::easgd().alpha(1.0)).build(sgd()), "cannot be stable"),
            (builder(Elastic::eamsgd().alpha(0.0)).build(sgd()), "above 0"),
            (builder(Elastic::easgd().alpha(f64::NAN)).build(sgd()), "alpha is NaN"),
            (builder(Elastic::downpour().alpha(0.1)).build(sgd()), "no alpha"),
            (builder(Elastic::easgd().period(0)).build(sgd()), "period"),
            (builder(Elastic::eamsgd()).build(Adam::new(0.1)), "needs Sgd"),
            (builder(Elastic::easgd()).kvstore(&kv).build(sgd()), "a kvstore"),
            (builder(Elastic::easgd()).layer_by_layer(true).build(sgd()), "layer_by_layer"),
        ] {
            assert_error(&result.unwrap_err(), ErrorKind::Input, &[phrase]);
        }
        builder(Elastic::easgd().alpha(0.49).synchronous()).build(Adam::new(0.1)).map(drop)
    });
    let error = verdict(2, |bps| {
        let elastic = Elastic::easgd().period(1 + bps.rank() as u64);
        Trainer::builder(&bps, scalar(0.0)).elastic(elastic).build(Sgd::new(0.1)).map(drop)
    });
    assert_error(&error, ErrorKind::Mismatch, &["EASGD with period 2"]);
}
