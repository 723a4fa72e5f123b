//! Several workers train as one process does on all their batches together.

use std::ops::Range;

use byteps_core::{AdamW, DistributedTrainer, Optimizer, Sgd};
use fastrand::Rng;

use crate::toy::{Gradients, Toy, agreed, assert_close, named};

const FEATURES: usize = 19;

fn start(rank: usize) -> Toy {
    let w: Vec<_> = (0..FEATURES).map(|at| (at as f32 + rank as f32).cos() / 4.0).collect();
    Toy::new(&[("w", &w), ("b", &[rank as f32])])
}

/// The gradient of the mean squared error of `tanh(w·x + b)`. It is NaN for no samples.
fn backward(model: &Toy, samples: Range<usize>) -> Gradients {
    let (mut w_sum, mut b_sum) = ([0.0; FEATURES], 0.0);
    for sample in samples.clone() {
        let x: [f32; FEATURES] = std::array::from_fn(|at| ((sample * 31 + at * at) as f32).sin());
        let dot: f32 = x.iter().zip(model.get("w")).map(|(x, w)| x * w).sum();
        let y = (dot + model.get("b")[0]).tanh();
        let slope = 2.0 * (y - x[0] * x[1]) * (1.0 - y * y);
        w_sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += slope * x);
        b_sum += slope;
    }
    let mean = |sum: f32| sum / samples.len() as f32;
    named(&[("w", &w_sum.map(mean)), ("b", &[mean(b_sum)])])
}

/// Runs two epochs, in which each rank has batches of the given sizes, and the same in one process.
fn compare(sizes: &[Vec<usize>], accumulation: usize, optimizer: Optimizer) {
    // Number the samples step by step, so that those of one step are a range.
    let (mut batches, mut steps, mut next) = (vec![Vec::new(); sizes.len()], Vec::new(), 0);
    for step in 0..sizes.iter().map(|own| own.len().div_ceil(accumulation)).max().unwrap() {
        let first = next;
        for (own, batches) in sizes.iter().zip(&mut batches) {
            for size in own.iter().skip(step * accumulation).take(accumulation) {
                batches.push(next..next + size);
                next += size;
            }
        }
        steps.push(first..next);
    }
    let train = |batches: &[Vec<Range<usize>>], accumulation| {
        agreed(batches.len(), |bps| {
            let mut trainer = DistributedTrainer::builder(&bps, start(bps.rank()))
                .accumulate(accumulation)
                .clip_norm(1.5)
                .build(optimizer.clone())?;
            for _ in 0..2 {
                for batch in &batches[bps.rank()] {
                    trainer.step(backward(trainer.model(), batch.clone()), batch.len())?;
                }
                trainer.finish_epoch()?;
            }
            Ok((trainer.steps(), trainer.into_model()))
        })
    };
    let busy_steps = steps.iter().filter(|samples| !samples.is_empty()).count() as u64;
    let (together, alone) = (train(&batches, accumulation), train(&[steps], 1));
    assert_eq!([together.0, alone.0], [2 * busy_steps; 2]);
    assert_eq!(alone.1 == start(0), busy_steps == 0);
    for name in ["w", "b"] {
        assert_close(together.1.get(name), alone.1.get(name));
    }
}

#[test]
fn one_two_and_three_workers_with_uneven_batches_match_one_process_after_20_steps() {
    for workers in 1..=3 {
        let sizes = |rank: usize| (0..10).map(|step| 1 + (5 * rank + 3 * step) % 11).collect();
        let sizes: Vec<_> = (0..workers).map(sizes).collect();
        compare(&sizes, 1, Sgd::new(0.05).momentum(0.9).weight_decay(0.01).into());
        compare(&sizes, 1, AdamW::new(0.01).into());
    }
}

/// Ranks run out at any point, even within an accumulation, and batches may be empty.
#[test]
fn any_numbers_of_batches_match_one_process() {
    for seed in 0..24 {
        let mut rng = Rng::with_seed(seed);
        let (workers, accumulation) = (rng.usize(1..=4), rng.usize(1..=3));
        let mut own_sizes = || (0..rng.usize(0..8)).map(|_| rng.usize(0..6)).collect();
        let sizes: Vec<_> = (0..workers).map(|_| own_sizes()).collect();
        println!("seed {seed}: batches {sizes:?}, {accumulation} to a step");
        compare(&sizes, accumulation, Sgd::new(0.05).momentum(0.5).nesterov(true).into());
    }
}
