//! What a codec has kept back moves the weights as far as it would have at the rate of its time.

use byteps_core::{Adam, KVStore, Op, Optimizer, Result, Sgd, StoreType};

use crate::job::*;
use crate::support::{noise, pulled};
use crate::toy::{Toy, Trainer};
use crate::*;

/// Pairs of a learning rate for the gradients, and another for the time in which the residuals
/// drain.
const RISE_AND_FALL: [(f64, f64); 2] = [(1e-4, 0.1), (0.1, 1e-4)];

const STEPS: usize = 5;
const DRAINING_STEPS: usize = 40;

/// A rank's gradient, which is zero while the residuals drain.
fn gradient(rank: usize, step: usize) -> Vec<f32> {
    if step < STEPS { noise(4 * step + rank, LEN) } else { vec![0.0; LEN] }
}

/// The weights after plain SGD at `rate` on the sum of four ranks' gradients.
fn exact_weights(rate: f64) -> Vec<f32> {
    let mut weights = vec![0.0; LEN];
    for index in 0..4 * STEPS {
        add(&mut weights, &gradient(index % 4, index / 4), -rate as f32);
    }
    weights
}

#[track_caller]
fn assert_trained_at(rate: f64, weights: &[f32]) {
    let error = error(weights, &exact_weights(rate));
    assert!(error < 0.01, "off by {error} times all of the training at rate {rate}");
}

fn new_store(kv: &KVStore, optimizer: impl Into<Optimizer>, text: &str) -> Result<()> {
    kv.init(0, &vec![0_f32; LEN])?;
    kv.set_optimizer(optimizer)?;
    kv.set_gradient_compression(codec(text))
}

fn push_steps(kv: &KVStore, steps: std::ops::Range<usize>) -> Result<Vec<f32>> {
    steps.into_iter().try_for_each(|step| kv.push(0, &gradient(kv.rank(), step)))?;
    kv.barrier().and_then(|()| pulled(kv, 0, LEN))
}

#[test]
fn a_stores_residuals_follow_the_rate_and_the_gradient_scale() {
    for store_type in [StoreType::DistSync, StoreType::DistAsync] {
        for (first, later) in RISE_AND_FALL {
            for changes_scale in [false, true] {
                let weights = same(TWO_BY_TWO.with_store(store_type, |kv| {
                    new_store(kv, Sgd::new(first), "topk:0.1")?;
                    push_steps(kv, 0..STEPS)?;
                    if changes_scale {
                        kv.set_gradient_scale(later / first)?;
                    } else {
                        kv.set_learning_rate(later)?;
                    }
                    push_steps(kv, STEPS..DRAINING_STEPS)
                }));
                assert_trained_at(first, &weights);
            }
        }
    }
}

#[test]
fn two_bit_residuals_from_a_rate_of_zero_never_arrive() {
    let weights = same(TWO_BY_TWO.with_store(StoreType::DistSync, |kv| {
        new_store(kv, Sgd::new(0.0), "2bit:0.05")?;
        push_steps(kv, 0..STEPS)?;
        kv.set_learning_rate(1.0)?;
        push_steps(kv, STEPS..2 * STEPS)
    }));
    assert!(weights.iter().all(|&weight| weight == 0.0));
}

#[test]
fn a_checkpoint_knows_the_rate_of_its_residuals() {
    let file = tempfile::NamedTempFile::new().unwrap();
    TWO_BY_TWO.with_store(StoreType::DistSync, |kv| {
        new_store(kv, Sgd::new(1e-4), "topk:0.1")?;
        push_steps(kv, 0..STEPS).and_then(|_| kv.save(&file))
    });
    let weights = same(TWO_BY_TWO.with_store(StoreType::DistSync, |kv| {
        new_store(kv, Sgd::new(0.1), "topk:0.1")?;
        kv.load(&file).and_then(|()| kv.set_learning_rate(0.1))?;
        push_steps(kv, STEPS..DRAINING_STEPS)
    }));
    assert_trained_at(1e-4, &weights);
}

#[test]
fn a_falling_rate_does_not_feed_adam_a_grown_residual() {
    // Adam's steps are proportional to its rate, as long as the gradients that it sees are the
    // same.
    let moved_at = |rate: f64| {
        same(TWO_BY_TWO.with_store(StoreType::DistAsync, |kv| {
            new_store(kv, Adam::new(1e-3), "topk:0.1")?;
            if kv.rank() == 0 {
                (0..STEPS).try_for_each(|step| kv.push(0, &gradient(0, step)))?;
            }
            let before = push_steps(kv, 0..0)?;
            kv.barrier().and_then(|()| kv.set_learning_rate(rate))?;
            if kv.rank() == 0 {
                kv.push(0, &gradient(0, STEPS))?;
            }
            let mut moved = push_steps(kv, 0..0)?;
            add(&mut moved, &before, -1.0);
            Ok(Vec::from_iter(moved.iter().map(|step| step / rate as f32)))
        }))
    };
    assert!(error(&moved_at(1e-5), &moved_at(1e-3)) < 0.01);
}

#[test]
fn a_trainers_residuals_follow_the_rate() {
    for is_on_store in [false, true] {
        for (first, later) in RISE_AND_FALL {
            let weights = same(TWO_BY_TWO.run(|bps| {
                let store = KVStore::new(&bps, StoreType::DistSync).unwrap();
                let builder = Trainer::builder(&bps, Toy(vec![("w", vec![0.0; LEN])]));
                let builder = builder.compression(codec("topk:0.1")).sum_over_workers(true);
                let builder = if is_on_store { builder.kvstore(&store) } else { builder };
                let mut trainer = builder.build(Sgd::new(first)).unwrap();
                for step in 0..DRAINING_STEPS {
                    trainer.set_learning_rate(if step < STEPS { first } else { later }).unwrap();
                    trainer.step(vec![("w", gradient(bps.rank(), step))], 1).unwrap();
                }
                trainer.into_model().get("w").to_vec()
            }));
            assert_trained_at(first, &weights);
        }
    }
}

#[test]
fn a_push_pull_that_is_told_the_rate_shrinks_its_residuals_when_that_rises() {
    let weights = same(TWO_BY_TWO.run(|bps| {
        let mut weights = vec![0.0; LEN];
        for step in 0..DRAINING_STEPS {
            let rate = if step < STEPS { 1e-4 } else { 0.1 };
            let how = Op::Sum.compression(codec("topk:0.1")).learning_rate(rate);
            // The rate rises in a step in which no rank has data.
            let how = if step == STEPS { how.without_data() } else { how };
            let mut sum = gradient(bps.rank(), step);
            bps.push_pull("gradient", &mut sum, how).unwrap();
            add(&mut weights, &sum, -rate as f32);
        }
        let refused = bps.push_pull("x", &mut 1_f32, Op::Sum.weight(1.0).learning_rate(-1.0));
        assert!(refused.unwrap_err().to_string().contains("must be 0 or more"));
        weights
    }));
    assert_trained_at(1e-4, &weights);
}
