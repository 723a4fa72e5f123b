//! The built-in optimizers, against trajectories recorded from PyTorch.

use byteps_core::{
    Adam, AdamW, DistributedTrainer, Element, ErrorKind, KVStore, Optimizer, Sgd, StoreType, bf16,
    f16,
};

use crate::oracle;
use crate::remote::{OnDevice, Remote};
use crate::toy::{Toy, Trainer, agreed, assert_close, assert_error, job, named, scalar};

fn replay_pytorch<T: Element + Into<f64>>(convert: fn(f64) -> T) {
    let tensor = |numbers: &[f64]| Toy(vec![("w", numbers.iter().copied().map(convert).collect())]);
    job(2, |bps| {
        for case in oracle::cases() {
            let mut trainer = DistributedTrainer::new(&bps, tensor(&case.weights), case.optimizer)?;
            for step in case.steps {
                step.rate.map(|rate| trainer.set_learning_rate(rate)).transpose()?;
                trainer.step(tensor(&step.gradient).0, 1)?;
                step.assert_weights(trainer.model().get("w").iter().map(|&w| w.into()).collect());
            }
        }
        Ok(())
    });
}

#[test]
fn optimizers_match_pytorch() {
    replay_pytorch(|number| number as f32);
    replay_pytorch(|number| number);
}

/// Trains with updates that are each too small to change a 16-bit weight of 1 by itself.
fn train_in_16_bits<T: Element + Into<f32>>(convert: fn(f32) -> T) {
    let filled = |value| Toy(vec![("w", vec![convert(value); 2500])]);
    job(2, |bps| {
        let mut trainer = DistributedTrainer::builder(&bps, filled(1.0))
            .accumulate(2)
            .build(Sgd::new(1.0 / 16384.0))?;
        let train = |trainer: &mut DistributedTrainer<Toy<T>>| {
            for batch in 0..256 {
                trainer.step(filled((2 * bps.rank() + batch % 2) as f32 + 0.5).0, 3)?;
            }
            Ok(trainer.model().get("w").iter().map(|&w| w.into()).collect::<Vec<f32>>())
        };
        // 128 steps with a mean gradient of 2.
        assert_eq!(train(&mut trainer)?, [1.0 - 1.0 / 64.0; 2500]);

        trainer.model_mut().get_mut("w")[7] = convert(-0.5);
        let weights = train(&mut trainer)?;
        assert_eq!(weights[6..8], [1.0 - 2.0 / 64.0, -0.5 - 1.0 / 64.0]);
        Ok(())
    });
}

#[test]
fn master_copies_keep_small_updates_and_follow_weights_set_from_outside() {
    train_in_16_bits(f16::from_f32);
    train_in_16_bits(bf16::from_f32);
}

#[test]
fn senseless_settings_are_refused() {
    let cases: [(Optimizer, &str); 8] = [
        (Sgd::new(-0.1).into(), "learning rate is -0.1"),
        (Adam::new(f64::NAN).into(), "learning rate is NaN"),
        (Sgd::new(0.1).momentum(9.0).into(), "momentum is 9"),
        (Sgd::new(0.1).dampening(-1.0).into(), "dampening is -1"),
        (Sgd::new(0.1).nesterov(true).into(), "needs a momentum"),
        (Adam::new(0.1).betas(0.9, 1.0).into(), "beta2 is 1"),
        (Adam::new(0.1).epsilon(1e-60).into(), "epsilon is 0 in f32"),
        (AdamW::new(0.1).weight_decay(f64::INFINITY).into(), "weight decay is inf"),
    ];
    agreed(1, |bps| {
        for (optimizer, phrase) in cases.clone() {
            let error = DistributedTrainer::new(&bps, scalar(0_f32), optimizer).unwrap_err();
            assert_error(&error, ErrorKind::Input, &[phrase]);
        }
        Ok(())
    });
}

#[test]
fn mxnets_optimizers_give_the_same_on_the_owners_on_the_ranks_and_on_a_device() {
    let all = [("learning_rate", 0.1), ("wd", 0.05), ("rescale_grad", 0.5), ("clip_gradient", 0.4)];
    let families: [(&str, &[(&str, f64)]); 7] = [
        ("sgd", &[]),
        ("sgd", &[("momentum", 0.9)]),
        ("nag", &[("momentum", 0.9)]),
        ("adam", &[]),
        ("adagrad", &[]),
        ("rmsprop", &[("clip_weights", 1.2)]),
        ("rmsprop", &[("centered", 1.0)]),
    ];
    for (name, own) in families {
        job(1, |bps| {
            let (optimizer, start) = (Optimizer::mxnet(name, &[&all, own].concat())?, [1.5, -0.5]);
            let kv = KVStore::new(&bps, StoreType::Local)?;
            kv.init("a", &start).and_then(|()| kv.set_optimizer(optimizer.clone()))?;
            let mut on_host = Trainer::new(&bps, Toy::new(&[("a", &start)]), optimizer.clone())?;
            let model = OnDevice([(); 3].map(|()| Remote(start.to_vec())));
            let (mut on_device, mut want) =
                (DistributedTrainer::new(&bps, model, optimizer)?, [0.0; 2]);
            for gradient in [[2.0, 0.1], [-0.3, -3.0], [0.2, 0.7]] {
                kv.pushpull("a", &gradient, &mut want)?;
                on_host.step(named(&[("a", &gradient)]), 1)?;
                on_device.step(Some(Remote(gradient.to_vec())), 1)?;
                assert_eq!(on_host.model().get("a"), want, "{name}");
                assert_close(&on_device.model().0[0].0, &want);
            }
            Ok(())
        });
    }
}
