//! Trainers that compress their gradients.

use byteps_core::{
    Compression, KVStore, Result, Runtime, Sgd, Step, StoreType, TrainerBuilder, Values,
};

use crate::job::*;
use crate::support::{TWO_HOSTS, noise};
use crate::toy::{Toy, Trainer, is};
use crate::*;

pub const NAMES: [&str; 3] = ["a", "b", "small"];

pub fn model(len: usize) -> Toy {
    Toy(vec![("a", vec![0.0; len]), ("b", vec![0.0; len]), ("small", vec![0.0; 3])])
}

/// The gradients of the squared distance to this rank's own noise.
pub fn gradients(bps: &Runtime, model: &Toy) -> Vec<(&'static str, Vec<f32>)> {
    let gradient = |name| {
        let mut gradient = model.get(name).to_vec();
        add(&mut gradient, &noise(bps.rank(), model.get(name).len()), -1.0);
        (name, gradient)
    };
    NAMES.map(gradient).into()
}

fn train(bps: &Runtime, builder: TrainerBuilder<Toy>, sgd: Sgd, steps: usize) -> Result<Toy> {
    let mut trainer = builder.build(sgd)?;
    for _ in 0..steps {
        trainer.wait_all()?;
        trainer.step(gradients(bps, trainer.model()), 8)?;
    }
    trainer.finish_epoch().and_then(|()| trainer.finish_training()).map(|()| trainer.into_model())
}

#[test]
fn replicas_stay_equal_and_find_the_optimum_wherever_the_optimizer_is() {
    let mut want = vec![0.0; LEN];
    (0..4).for_each(|rank| add(&mut want, &noise(rank, LEN), 0.25));
    for text in ["int8", "onebit", "topk:0.2"] {
        for store_type in [None, Some(StoreType::DistSync), Some(StoreType::DistAsync)] {
            let got = same(TWO_BY_TWO.run(|bps| {
                let builder = Trainer::builder(&bps, model(LEN)).compression(codec(text));
                let store = store_type.map(|store_type| match store_type {
                    StoreType::DistAsync => KVStore::new(&bps, store_type.staleness(1)).unwrap(),
                    _ => KVStore::new(&bps, store_type).unwrap(),
                });
                let rate = if store_type == Some(StoreType::DistAsync) { 0.01 } else { 0.04 };
                let builder = store.iter().fold(builder, TrainerBuilder::kvstore);
                train(&bps, builder, Sgd::new(rate), 80).unwrap()
            }));
            let error = error(got.get("a"), &want);
            assert!(error < 0.25, "{text} on {store_type:?}: {error}");
        }
    }
}

#[test]
fn a_parameter_may_have_its_own_and_a_store_lends_its() {
    TWO_HOSTS.run(|bps| {
        let builder = || Trainer::builder(&bps, model(LEN));
        let run = |builder| train(&bps, builder, Sgd::new(0.1), 2).unwrap();
        let [exact, one_bit, top] =
            ["none", "onebit", "topk:0.1"].map(|text| run(builder().compression(codec(text))));
        assert!(exact.get("a") != one_bit.get("a") && exact.get("small") == one_bit.get("small"));
        let mixed =
            builder().compression_for(is("b"), Compression::none()).compression(codec("onebit"));
        let mixed = run(mixed);
        assert!(mixed.get("a") == one_bit.get("a") && mixed.get("b") == exact.get("b"));

        let kv = KVStore::new(&bps, StoreType::DistSync).unwrap();
        kv.set_gradient_compression(codec("topk:0.1")).unwrap();
        let on_store = || builder().kvstore(&kv).update_on_kvstore(false);
        assert!(
            run(on_store()) == top && run(on_store().compression(Compression::none())) == exact
        );
    });
}

#[test]
fn a_trainer_on_a_two_bit_store_sends_each_ranks_own_bits() {
    for job in [ONE_HOST, TWO_BY_TWO, THREE_AND_ONE] {
        job.run(|bps| {
            let kv = KVStore::new(&bps, StoreType::DistSync).unwrap();
            kv.set_gradient_compression(Compression::two_bit(0.5)).unwrap();
            for (is_stored, sums, samples, want) in [
                (true, true, [1; 4], [-1.0, -2.0]),
                (false, true, [1; 4], [-1.0, -2.0]),
                (true, false, [2; 4], [-0.25, -0.5]),
                (false, false, [1, 3, 2, 2], [-0.25, -0.5]),
            ] {
                let builder = Trainer::builder(&bps, Toy::new(&[("w", &[0_f32])])).kvstore(&kv);
                let builder = builder.update_on_kvstore(is_stored).sum_over_workers(sums);
                let mut trainer = builder.build(Sgd::new(1.0)).unwrap();
                // The first two ranks send at the second step, and the others at the first.
                for (gradient, want) in [[0.3, 0.7], [0.3, 0.0]].into_iter().zip(want) {
                    trainer
                        .step(vec![("w", vec![gradient[bps.rank() / 2]])], samples[bps.rank()])
                        .unwrap();
                    assert_eq!(trainer.model().get("w"), [want], "{is_stored} {sums}");
                }
            }
        });
    }
}

#[test]
fn the_codecs_momentum_is_the_optimizers_nesterov_momentum() {
    for job in [ONE_HOST, TWO_BY_TWO] {
        job.run(|bps| {
            let builder = || Trainer::builder(&bps, model(LEN));
            let want =
                train(&bps, builder(), Sgd::new(0.1).momentum(0.9).nesterov(true), 9).unwrap();
            let got =
                train(&bps, builder().compression(codec("f16,momentum=0.9")), Sgd::new(0.1), 9)
                    .unwrap();
            assert!(NAMES.iter().all(|name| error(got.get(name), want.get(name)) < 5e-3));
        });
    }
}

#[test]
fn overlap_and_uneven_epochs_give_the_same_bits() {
    let run = |overlaps: bool| {
        same(THREE_AND_ONE.run(|bps| {
            let builder = Trainer::builder(&bps, model(LEN)).layer_by_layer(overlaps);
            let mut trainer =
                builder.compression(codec("randomk:0.2,momentum=0.5")).build(Sgd::new(0.1))?;
            for _ in 0..2 {
                for _ in 0..5 - bps.rank() {
                    trainer.wait_all()?;
                    let mut gradients = gradients(&bps, trainer.model());
                    if overlaps {
                        let (name, gradient) = gradients.remove(bps.rank() % 2);
                        trainer
                            .begin_backward(4)
                            .and_then(|()| trainer.push(name, Values::new(&gradient)))?;
                    }
                    trainer.step(gradients, 4)?;
                }
                trainer.finish_epoch()?;
            }
            trainer.parameter_hash()
        }))
    };
    assert_eq!(run(false).unwrap(), run(true).unwrap());
}

#[test]
fn nothing_of_a_skipped_step_is_sent_later() {
    for text in ["topk:0.01", "onebit,momentum=0.9"] {
        Job { servers: 1, ..TWO_BY_TWO }.run(|bps| {
            let builder = || Trainer::builder(&bps, model(LEN)).compression(codec(text));
            let mut trainer = builder().build(Sgd::new(0.1)).unwrap();
            let mut wild = gradients(&bps, trainer.model());
            wild.iter_mut().for_each(|(_, gradient)| gradient.iter_mut().for_each(|x| *x *= 1e30));
            wild[1].1[0] = if bps.rank() == 2 { f32::INFINITY } else { 0.0 };
            assert_eq!(trainer.step(wild, 8), Ok(Step::Skipped));
            (0..3).for_each(|_| _ = trainer.step(gradients(&bps, trainer.model()), 8).unwrap());
            assert!(
                trainer.into_model() == train(&bps, builder(), Sgd::new(0.1), 3).unwrap(),
                "{text}"
            );
        });
    }
}

#[test]
fn residuals_that_overflow_a_sum_of_f16_skip_the_step_also_layer_by_layer() {
    use byteps_core::f16;
    TWO_HOSTS.run(|bps| {
        let builder = Trainer::builder(&bps, Toy(vec![("a", vec![f16::ZERO; LEN])]));
        let builder = builder.sum_over_workers(true).compression(codec("onebit,momentum=0.9"));
        let mut trainer = builder.layer_by_layer(true).build(Sgd::new(1e-4)).unwrap();
        let mut gradient = vec![f16::ZERO; LEN];
        gradient[..16].fill(f16::from_f32(5000.0));
        let mut skipped = 0;
        for _ in 0..95 {
            let step = trainer.step(vec![("a", gradient.clone())], 1).unwrap();
            skipped += usize::from(step == Step::Skipped);
            trainer.wait_all().unwrap();
        }
        assert!(skipped > 0 && trainer.model().get("a").iter().all(|x| x.is_finite()));
    });
}
