//! Trajectories recorded from PyTorch's optimizers. The candle adapter's tests replay them too.

use byteps_core::{Adam, AdamW, Optimizer, Sgd};
use serde_json::Value;

pub struct Case {
    pub optimizer: Optimizer,
    /// The weights before the first step.
    pub weights: Vec<f64>,
    pub steps: Vec<Step>,
}

pub struct Step {
    /// The learning rate to set first.
    pub rate: Option<f64>,
    pub gradient: Vec<f64>,
    name: String,
    weights: Vec<f64>,
}

impl Step {
    #[track_caller]
    pub fn assert_weights(&self, got: Vec<f64>) {
        let Self { name, weights, .. } = self;
        let is_close = |(got, want): (&f64, &f64)| (got - want).abs() <= 1e-6 + 1e-5 * want.abs();
        let all_close = got.len() == weights.len() && got.iter().zip(weights).all(is_close);
        assert!(all_close, "{name}: {got:?}, not {weights:?}");
    }
}

pub fn cases() -> Vec<Case> {
    let oracle: Value =
        serde_json::from_str(include_str!("../data/torch_optimizers.json")).unwrap();
    let (inputs, cases) = (&oracle["inputs"]["float32"], oracle["cases"].as_array().unwrap());
    assert_eq!(cases.len(), 14);
    let case = |case: &Value| {
        let steps =
            inputs["grads"].as_array().unwrap().iter().enumerate().map(|(t, gradient)| Step {
                rate: case["learning_rates"][t].as_f64(),
                gradient: numbers(gradient),
                name: format!("{}, step {t}", case["name"]),
                weights: numbers(&case["steps"][t]["weight"]),
            });
        Case {
            optimizer: optimizer(case),
            weights: numbers(&inputs["weight"]),
            steps: steps.collect(),
        }
    };
    cases.iter().map(case).collect()
}

fn numbers(array: &Value) -> Vec<f64> {
    array.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

/// Builds the optimizer with only the settings that the case has, so that the defaults are tested
/// too.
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
