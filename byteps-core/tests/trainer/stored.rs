//! Trainers on a store.

use std::sync::Barrier;

use byteps_core::{
    Adam, DistributedTrainer, Element, ErrorKind, KVStore, Optimizer, Result, Runtime, Sgd, Step,
    StoreType, TrainerBuilder, Values, f16,
};

use crate::job::{Job, ROUTES};
use crate::toy::*;

type Builder = TrainerBuilder<Toy>;

fn on_store<T: Element>(
    bps: &Runtime,
    kv: &KVStore,
    model: Toy<T>,
    setting: Option<bool>,
) -> TrainerBuilder<Toy<T>> {
    let builder = DistributedTrainer::builder(bps, model).kvstore(kv);
    match setting {
        Some(is_on) => builder.update_on_kvstore(is_on),
        None => builder,
    }
}

/// One step on the loss `|4 - 2w|`. Returns the new `w`.
fn descend(trainer: &mut Trainer) -> Result<f32> {
    let gradient = -2.0 * (4.0 - 2.0 * trainer.model().get("w")[0]).signum();
    trainer.step(scalar(gradient).0, 1).map(|_| trainer.model().get("w")[0])
}

#[test]
fn two_trainers_share_a_store_one_after_the_other() {
    for n in 1..=4 {
        let ends = agreed(n, |bps| {
            let kv = KVStore::new(&bps, StoreType::DistSync)?;
            let train = |start| {
                descend(
                    &mut on_store(&bps, &kv, scalar(start), None)
                        .sum_over_workers(true)
                        .build(Sgd::new(0.1))?,
                )
            };
            Ok([train(1.0)?, train(3.0)?])
        });
        assert_close(&ends, &[1.0 + 0.2 * n as f32, 3.0 - 0.2 * n as f32]);
    }
}

#[test]
fn two_trainers_with_different_optimizers_and_the_store_itself_do_not_disturb_each_other() {
    let settings = [None, Some(true), Some(false)];
    for (job, store_type) in
        ROUTES.into_iter().zip([StoreType::DistSync, StoreType::DistDeviceSync].repeat(2))
    {
        job.run(|bps| {
            let kv = KVStore::new(&bps, store_type)?;
            kv.init("w", &[0_f32]).and_then(|()| kv.set_optimizer(Sgd::new(1.0)))?;
            for (one, other) in
                settings.into_iter().flat_map(|one| settings.map(|other| (one, other)))
            {
                // Only rank 0's first value counts, and the first step follows at once.
                let start = |value: f32, setting| {
                    on_store(&bps, &kv, scalar(value + 9.0 * bps.rank() as f32), setting)
                        .sum_over_workers(true)
                };
                let mut first = start(1.0, one).build(Sgd::new(0.1).momentum(0.5))?;
                let mut second = start(3.0, other).build(Adam::new(0.25))?;
                assert_eq!(
                    [first.update_on_kvstore(), second.update_on_kvstore()],
                    [one, other].map(|setting| setting != Some(false))
                );
                let ends = [
                    descend(&mut first)?,
                    descend(&mut second)?,
                    descend(&mut first)?,
                    descend(&mut second)?,
                ];
                assert_close(&ends, &[1.8, 2.75, 3.0, 2.5]);
                kv.push("w", &[1_f32])?;
            }
            let mut own = 0_f32;
            kv.pull("w", &mut own).map(|()| assert_eq!(own, -36.0))
        })
        .into_iter()
        .for_each(Result::unwrap);
    }
}

#[test]
fn trainers_are_matched_by_name_or_else_checked_against_their_parameters() {
    let models = || {
        [("a", Toy::new(&[("w", &[1_f32])])), ("b", Toy::new(&[("w", &[3_f32]), ("bias", &[0.0])]))]
    };
    let error = verdict(2, |bps| {
        let (kv, mut models) = (KVStore::new(&bps, StoreType::DistSync)?, models());
        models.rotate_left(bps.rank());
        models.into_iter().try_for_each(|(_, model)| {
            on_store(&bps, &kv, model, None).build(Sgd::new(0.1)).map(drop)
        })
    });
    assert_error(&error, ErrorKind::Mismatch, &["parameter 'bias'", "name them"]);
    let ends = agreed(2, |bps| {
        let kv = KVStore::new(&bps, StoreType::DistSync)?;
        let train = |(name, model)| {
            descend(&mut on_store(&bps, &kv, model, None).name(name).build(Sgd::new(0.1))?)
        };
        let threads = std::thread::scope(|scope| {
            models().map(|one| scope.spawn(|| train(one))).map(|thread| thread.join().unwrap())
        });
        threads.into_iter().collect::<Result<Vec<_>>>()
    });
    assert_close(&ends, &[1.2, 2.8]);
}

/// Trains for two epochs in which the ranks have different batches, and the rate changes. One step
/// has an infinite gradient, and in one no rank has a gradient for `b`.
fn train<T: Element>(
    bps: &Runtime,
    setting: Option<bool>,
    sums: bool,
    of: fn(f32) -> T,
) -> Result<Toy<T>> {
    let (kv, rank) = (KVStore::new(bps, StoreType::DistSync)?, bps.rank());
    let values = |seed: usize, len| {
        Vec::from_iter((0..len).map(|at| of(((seed * 31 + at * 7) % 23) as f32 / 23.0 - 0.4)))
    };
    let model = Toy(vec![("a", values(rank, 70)), ("b", values(9, 3)), ("mean", values(rank, 2))]);
    let slow = Optimizer::mxnet("nag", &[("momentum", 0.9), ("lr_mult", 0.5), ("wd", 0.1)])?;
    let builder =
        on_store(bps, &kv, model, setting).group("slow", is("b"), slow).buffers(is("mean"));
    let mut trainer = builder.accumulate(2).sum_over_workers(sums).build(Adam::new(0.01))?;
    for _ in 0..2 {
        for batch in 0..9 - 2 * rank {
            let step = trainer.steps() as usize;
            trainer.set_learning_rate(0.01 / (1 + step) as f64)?;
            *trainer.model_mut().get_mut("mean") = values(step + rank, 2);
            let mut gradients =
                vec![("a", values(batch + 5 * rank, 70)), ("b", values(step + rank, 3))];
            gradients.truncate(if step == 1 { 1 } else { 2 });
            if (step, rank) == (5, 1) {
                gradients[0].1[69] = of(f32::INFINITY);
            }
            trainer.begin_backward(1 + (batch + rank) % 3)?;
            trainer.push("a", Values::new(&gradients.remove(0).1))?;
            trainer.step(gradients, 1 + (batch + rank) % 3)?;
        }
        trainer.finish_epoch()?;
    }
    assert_eq!((trainer.steps(), trainer.skipped_steps(), trainer.epoch()), (10, 1, 2));
    Ok(trainer.into_model())
}

#[test]
fn the_store_makes_the_same_bits_as_the_ranks_whatever_the_rates_and_batch_sizes() {
    for (job, sums) in ROUTES.into_iter().zip([false, true, false, true]) {
        Job { chunk_bytes: 64, ..job }.run(|bps| {
            assert_eq!(train(&bps, None, sums, |x| x), train(&bps, Some(false), sums, |x| x));
            assert_eq!(
                train(&bps, None, !sums, f16::from_f32),
                train(&bps, Some(false), !sums, f16::from_f32)
            );
            train(&bps, None, sums, f64::from).unwrap();
        });
    }
}

#[test]
fn a_new_rate_and_batch_size_count_at_that_very_step() {
    let ends = agreed(2, |bps| {
        let kv = KVStore::new(&bps, StoreType::DistSync)?;
        let mut trainer = on_store(&bps, &kv, scalar(0.0), Some(true)).build(Sgd::new(1.0))?;
        let mut step = |rate, samples: [usize; 2]| {
            trainer.set_learning_rate(rate)?;
            let step = trainer.step(scalar([-4.0, -8.0][bps.rank()]).0, samples[bps.rank()])?;
            assert!(
                matches!(step, Step::Stored { samples: all, .. } if all == samples[0] + samples[1])
            );
            Ok(trainer.model().get("w")[0])
        };
        Ok([step(1.0, [1, 1])?, step(10.0, [1, 1])?, step(100.0, [3, 1])?])
    });
    assert_eq!(ends, [6.0, 66.0, 566.0]);
}

#[test]
fn update_on_kvstore_follows_the_table_and_refusals_give_the_reason() {
    use StoreType::*;
    // For unset, true and false: S if the store updates, W if the worker does, E for an error.
    let table = [
        (None, ["WEW", "EEE"]),
        (Some(Local), ["WSW", "SSE"]),
        (Some(Device), ["WSW", "SSE"]),
        (Some(DistSync), ["SSW", "SSE"]),
        (Some(DistDeviceSync), ["SSW", "SSE"]),
        (Some(DistAsync), ["SSE", "SSE"]),
    ];
    let sparsities: [fn(Builder) -> Builder; 3] =
        [|b| b, |b| b.sparse_gradients(is("w")), |b| b.sparse_weights(is("w"))];
    job(1, |bps| {
        for (store_type, rows) in table {
            for (sparse, at) in sparsities.into_iter().zip([0, 1, 1]) {
                let outcome = |setting: Option<bool>| {
                    let kv = store_type.map(|store_type| KVStore::new(&bps, store_type).unwrap());
                    let builder = kv
                        .iter()
                        .fold(sparse(Trainer::builder(&bps, scalar(1.0))), Builder::kvstore);
                    match setting
                        .into_iter()
                        .fold(builder, Builder::update_on_kvstore)
                        .build(Sgd::new(0.1))
                    {
                        Ok(mut trainer) => {
                            descend(&mut trainer).and_then(|_| trainer.finish_training()).unwrap();
                            assert_close(trainer.model().get("w"), &[1.2]);
                            if trainer.update_on_kvstore() { 'S' } else { 'W' }
                        }
                        Err(error) => {
                            let reasons = ["sparse", "dist_async", "no kvstore"];
                            assert!(
                                reasons.iter().any(|why| error.to_string().contains(why)),
                                "{error}"
                            );
                            'E'
                        }
                    }
                };
                assert_eq!(
                    String::from_iter([None, Some(true), Some(false)].map(outcome)),
                    rows[at],
                    "{store_type:?}"
                );
            }
        }
        Ok(())
    });
    job(2, |bps| {
        let [local, kv] =
            [Local, DistSync].map(|store_type| KVStore::new(&bps, store_type).unwrap());
        let builder = |kv| on_store(&bps, kv, scalar(1_f32), None);
        for (result, phrase) in [
            (builder(&local).build(Sgd::new(0.1)), "use dist_sync"),
            (builder(&kv).clip_norm(1.0).build(Sgd::new(0.1)), "update_on_kvstore(false)"),
            (builder(&kv).layer_by_layer(true).build(Sgd::new(0.1)), "layer_by_layer"),
            (builder(&kv).build_external(0.1), "build_external"),
        ] {
            assert_error(&result.unwrap_err(), ErrorKind::Input, &[phrase]);
        }
        let trainer = builder(&kv).build(Sgd::new(0.1))?;
        assert_error(&trainer.optimizer_state().unwrap_err(), ErrorKind::Input, &["use save"]);
        Ok(())
    });
}

#[test]
fn sparse_gradients_leave_other_rows_alone_and_sparse_weights_come_only_when_asked_for() {
    for (job, has_sparse_weights) in ROUTES.into_iter().zip([false, true, true, false]) {
        Job { chunk_bytes: 16, ..job }
            .run(|bps| {
                let (kv, rank) = (KVStore::new(&bps, StoreType::DistSync)?, bps.rank());
                let builder =
                    on_store(&bps, &kv, Toy::new(&[("table", &[8_f32; 12]), ("w", &[8.0])]), None);
                let builder = if has_sparse_weights {
                    builder.sparse_weights(is("table"))
                } else {
                    builder.sparse_gradients(is("table"))
                };
                let mut trainer = builder.build(Sgd::new(1.0).weight_decay(0.5))?;
                // Ranks 0 to 2 touch their own row and the last, with 1, 1 and 2 samples.
                let mut gradient = [-0.0; 12];
                (gradient[2 * rank], gradient[11]) = (4.0, 1.0);
                if rank < 3 {
                    trainer.step(named(&[("table", &gradient)]), 1 + rank / 2)?;
                }
                trainer.finish_epoch()?;
                let want = [3.0, 4.0, 3.0, 4.0, 2.0, 4.0, 8.0, 8.0, 8.0, 8.0, 4.0, 3.0];
                assert_eq!(
                    trainer.with_centre(|model| model.clone())?,
                    Toy::new(&[("table", &want), ("w", &[8.0])])
                );
                if has_sparse_weights {
                    trainer.pull_rows("table", &[5, 1])?;
                    assert_eq!(
                        trainer.model().get("table"),
                        [8.0, 8.0, 3.0, 4.0, 8.0, 8.0, 8.0, 8.0, 8.0, 8.0, 4.0, 3.0]
                    );
                    assert_error(
                        &trainer.pull_rows("table", &[6]).unwrap_err(),
                        ErrorKind::Input,
                        &["row 6"],
                    );
                    trainer.finish_training()?;
                }
                assert_error(
                    &trainer.pull_rows("w", &[0]).unwrap_err(),
                    ErrorKind::Input,
                    &["no sparse weights"],
                );
                assert_eq!(trainer.model().get("table"), want);
                Ok(())
            })
            .into_iter()
            .for_each(Result::<()>::unwrap);
    }
}

#[test]
fn on_an_asynchronous_store_no_rank_waits_for_another_before_the_end() {
    for job in ROUTES {
        let turns = Barrier::new(4);
        let ends = job.run(|bps| {
            let kv = KVStore::new(&bps, StoreType::DistAsync)?;
            let mut trainer =
                on_store(&bps, &kv, scalar(0_f32), None).clip_norm(2.0).build(Sgd::new(0.5))?;
            // Each trains for two epochs while the others do nothing.
            for turn in 0..4 {
                for step in (1..=6).filter(|_| turn == bps.rank()) {
                    trainer.step(scalar(-8.0).0, 1)?;
                    assert_eq!(trainer.model().get("w"), [(6 * turn + step) as f32]);
                    if step % 3 == 0 {
                        assert_eq!(trainer.step(scalar(f32::NAN).0, 1)?, Step::Skipped);
                        trainer.finish_epoch()?;
                    }
                }
                turns.wait();
            }
            assert_eq!(trainer.with_centre(|model| model.get("w")[0])?, 24.0);
            trainer.finish_training().map(|()| trainer.into_model())
        });
        assert_eq!(ends, vec![Ok(scalar(24.0)); 4]);
    }
}

#[test]
fn a_bound_on_staleness_holds_ranks_together_and_never_blocks_one_with_more_batches() {
    let ends = agreed(3, |bps| {
        let kv = KVStore::new(&bps, StoreType::DistAsync.staleness(1))?;
        let model = Toy::new(&[("w", &[0_f32; 3])]);
        let mut trainer = on_store(&bps, &kv, model, None).build(Sgd::new(1.0))?;
        let mut own = [0.0; 3];
        own[bps.rank()] = -1.0;
        for epoch in 0..2 + bps.rank() {
            for step in 1..=10 + 10 * bps.rank() {
                trainer.step(named(&[("w", &own)]), 1)?;
                // The others have begun the step before, so the one before that is in.
                let least = trainer.model().get("w").iter().copied().fold(f32::MAX, f32::min);
                assert!(epoch > 0 || least >= step.min(10) as f32 - 2.0, "{least} at step {step}");
            }
            trainer.finish_epoch()?;
            if epoch == 1 {
                trainer.average_metric("loss", 0.0, 1)?;
            }
        }
        trainer.finish_training().map(|()| trainer.into_model())
    });
    assert_eq!(ends.get("w"), [20.0, 60.0, 120.0]);
}

#[test]
fn a_rank_that_waits_for_one_trainer_of_a_store_holds_up_none_of_the_others() {
    let ends = agreed(2, |bps| {
        let kv = KVStore::new(&bps, StoreType::DistAsync.staleness(1))?;
        let build = || on_store(&bps, &kv, scalar(0_f32), None).build(Sgd::new(1.0));
        let steps = |trainers: &mut [Trainer]| {
            let mut step =
                |_| trainers.iter_mut().try_for_each(|one| one.step(scalar(-1.0).0, 1).map(drop));
            (0..2 + 4 * bps.rank()).try_for_each(&mut step)
        };
        let mut trainers = vec![build()?];
        steps(&mut trainers)?;
        trainers.push(build()?);
        steps(&mut trainers).and_then(|()| kv.barrier()).and_then(|()| steps(&mut trainers))?;
        trainers.iter_mut().try_for_each(Trainer::finish_training)?;
        Ok(Vec::from_iter(trainers.into_iter().map(Trainer::into_model)))
    });
    assert_eq!(ends, [scalar(24.0), scalar(16.0)]);
}

#[test]
fn a_sparse_parameter_without_a_gradient_sits_the_step_out() {
    for store_type in [StoreType::DistSync, StoreType::DistAsync] {
        job(1, |bps| {
            let (kv, model) = (
                KVStore::new(&bps, store_type)?,
                Toy::new(&[("table", &[0_f32; 2]), ("w", &[0.0])]),
            );
            let mut trainer = on_store(&bps, &kv, model, None)
                .sparse_gradients(is("table"))
                .build(Adam::new(0.1))?;
            (0..5).try_for_each(|_| trainer.step(scalar(1.0).0, 1).map(drop))?;
            trainer.step(named(&[("table", &[1.0; 2])]), 1)?;
            assert_close(trainer.model().get("table"), &[-0.1; 2]);
            Ok(())
        });
    }
}
