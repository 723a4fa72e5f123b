//! The built-in optimizers, against trajectories recorded from PyTorch.

use byteps_core::{Adam, AdamW, DistributedTrainer, Element, ErrorKind, Optimizer, Sgd, bf16, f16};
use serde_json::Value;

use crate::toy::{Toy, agreed, assert_error, job, scalar};

fn numbers(array: &Value) -> Vec<f64> {
    array.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

/// Sets only what the case sets, so that the defaults are tested too.
fn optimizer(case: &Value) -> Optimizer {
    let params = &case["params"];
    let rate = params["lr"].as_f64().unwrap_or(0.001);
    macro_rules! configure {
        ($optimizer:expr, $($key:literal => |$it:ident, $value:ident| $set:expr),*) => {{
            let mut optimizer = $optimizer;
            $(if let ($it, Some($value)) = (optimizer.clone(), params.get($key)) {
                optimizer = $set;
            })*
            match params["weight_decay"].as_f64() {
                Some(decay) => optimizer.weight_decay(decay).into(),
                None => optimizer.into(),
            }
        }};
        ($adam:expr) => {
            configure!($adam,
                "betas" => |adam, betas| adam.betas(numbers(betas)[0], numbers(betas)[1]),
                "eps" => |adam, epsilon| adam.epsilon(epsilon.as_f64().unwrap()))
        };
    }
    match case["optimizer"].as_str().unwrap() {
        "sgd" => configure!(Sgd::new(rate),
            "momentum" => |sgd, momentum| sgd.momentum(momentum.as_f64().unwrap()),
            "dampening" => |sgd, dampening| sgd.dampening(dampening.as_f64().unwrap()),
            "nesterov" => |sgd, nesterov| sgd.nesterov(nesterov.as_bool().unwrap())),
        "adam" => configure!(Adam::new(rate)),
        "adamw" => configure!(AdamW::new(rate)),
        other => panic!("no optimizer {other}"),
    }
}

fn replay_pytorch<T: Element + Into<f64>>(convert: fn(f64) -> T) {
    let oracle: Value =
        serde_json::from_str(include_str!("../data/torch_optimizers.json")).unwrap();
    let (inputs, cases) = (&oracle["inputs"]["float32"], oracle["cases"].as_array().unwrap());
    assert_eq!(cases.len(), 14);
    let tensor = |array| Toy(vec![("w", numbers(array).into_iter().map(convert).collect())]);
    job(2, |bps| {
        for case in cases {
            let mut trainer =
                DistributedTrainer::new(&bps, tensor(&inputs["weight"]), optimizer(case))?;
            for (t, gradient) in inputs["grads"].as_array().unwrap().iter().enumerate() {
                if let Some(rate) = case["learning_rates"][t].as_f64() {
                    trainer.set_learning_rate(rate)?;
                }
                trainer.step(tensor(gradient).0, 1)?;
                let wanted = numbers(&case["steps"][t]["weight"]);
                for (&got, want) in trainer.model().get("w").iter().zip(wanted) {
                    let (got, name): (f64, _) = (got.into(), &case["name"]);
                    let close = (got - want).abs() <= 1e-6 + 1e-5 * want.abs();
                    assert!(close, "{name}, step {t}: {got}, not {want}");
                }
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

/// Each update is too small to change a 16-bit weight of 1 by itself.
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
