//! Hyperparameters that change, and users' own optimizers.

use std::thread;

use byteps_core::{
    Config, ErrorKind, Formula, Hyperparameters, InPlace, KVStore, Optimizer, Result, Runtime, Sgd,
    StoreType, serve,
};

use crate::job::scheduler;
use crate::support::*;

#[test]
fn a_new_rate_or_scale_applies_at_the_very_next_push() {
    for job in layouts() {
        for store_type in [StoreType::DistSync, StoreType::DistAsync] {
            job.with_store(store_type, |kv| {
                kv.init_all([("a", &[0_f32; 30]), ("b", &[0_f32; 30])])?;
                kv.set_optimizer(Sgd::new(1.0))?;
                kv.set_optimizer_for(
                    ["b"],
                    Optimizer::mxnet("sgd", &[("learning_rate", 1.0), ("lr_mult", 0.5)])?,
                )?;
                // None of the pushes is waited for, so the settings have changed before most leave.
                let push = || kv.push_all([("a", &[-1_f32; 30]), ("b", &[-1_f32; 30])]);
                push()?;
                kv.set_learning_rate(16.0).and_then(|()| push())?;
                kv.set_gradient_scale(16.0).and_then(|()| push())?;
                kv.set_learning_rate_for(["a"], 256.0).and_then(|()| push())?;
                kv.barrier()?;
                assert_eq!(pulled::<f32>(kv, "a", 30)?, [4.0 * (1.0 + 16.0 + 256.0 + 4096.0); 30]);
                assert_eq!(pulled::<f32>(kv, "b", 30)?, [2.0 * (1.0 + 16.0 + 256.0 + 256.0); 30]);
                Ok(())
            });
        }
    }
}

/// An optimizer that moves by the rate times the setting times the number of the update, against
/// the sign of the sum of all gradients so far.
struct Sign;

impl Formula for Sign {
    const NAME: &str = "sign";
    const MOMENTS: &[&str] = &["sum"];

    fn update(weight: &mut f32, gradient: f32, moments: &mut [f32], now: &Hyperparameters) {
        assert!(!gradient.is_nan(), "a formula with a bug");
        moments[0] += gradient;
        *weight -=
            (now.learning_rate * now.settings[0]) as f32 * now.updates as f32 * moments[0].signum();
    }
}

fn descend(bps: &Runtime, gradients: &[f32]) -> Result<Vec<f32>> {
    let kv = KVStore::new(bps, StoreType::DistSync)?;
    kv.set_optimizer(Optimizer::custom::<Sign>(0.5, &[4.0]))?;
    kv.init(0, &[0_f32; 20])?;
    gradients.iter().try_for_each(|&gradient| kv.push(0, &[gradient; 20]))?;
    pulled(&kv, 0, 20)
}

/// Runs a job of two ranks, and a server that owns some of the value.
fn with_server(configure: fn(Config) -> Config, gradients: &[f32]) -> Vec<Result<Vec<f32>>> {
    let (_scheduler, config) = scheduler(Config::new().size(2).servers(1).partition_bytes(8));
    thread::scope(|scope| {
        scope.spawn(|| serve(configure(config.clone().host_id("server"))));
        let configs = [0, 1].map(|rank| config.clone().rank(rank, 2).host_id(rank.to_string()));
        let ranks =
            configs.map(|config| scope.spawn(|| descend(&Runtime::start(config)?, gradients)));
        ranks.map(|rank| rank.join().unwrap()).into()
    })
}

#[test]
fn a_formula_runs_on_ranks_and_on_servers_that_were_told_of_it() {
    let (gradients, want) = ([3.0, -1.0, -5.0], Ok(vec![-2.0 - 4.0 + 6.0; 20]));
    assert_eq!(descend(&Runtime::start(Config::new()).unwrap(), &gradients), want);
    assert_eq!(
        descend(&Runtime::start(Config::new()).unwrap(), &gradients[..2]),
        Ok(vec![-6.0; 20])
    );
    assert_eq!(with_server(Config::formula::<Sign>, &gradients[..2]), vec![Ok(vec![-6.0; 20]); 2]);
    for result in with_server(|config| config, &gradients) {
        assert_fails(result, ErrorKind::Config, &["server 0", "custom:sign", "Config::formula"]);
    }
}

#[test]
fn a_formula_that_panics_is_named_in_a_verdict() {
    let alone = descend(&Runtime::start(Config::new()).unwrap(), &[f32::NAN]);
    for result in with_server(Config::formula::<Sign>, &[f32::NAN]).into_iter().chain([alone]) {
        assert_fails(result, ErrorKind::Aborted, &["custom:sign", "panicked"]);
    }
}

#[test]
fn what_no_optimizer_can_use_is_refused() {
    PAIR.with_store(StoreType::DistSync, |kv| {
        kv.init("integers", &[1]).and_then(|()| kv.init("doubles", &[1_f64]))?;
        assert_fails(kv.set_optimizer(Sgd::new(f64::NAN)), ErrorKind::Input, &["learning rate"]);
        assert_fails(kv.set_optimizer_for(["typo"], adder()), ErrorKind::Input, &["no key 'typo'"]);
        kv.set_optimizer(Optimizer::custom::<Sign>(0.1, &[1.0]))?;
        assert_fails(kv.set_gradient_scale(f64::INFINITY), ErrorKind::Input, &["scale"]);
        assert_fails(kv.push("integers", &[1]), ErrorKind::Input, &["floating-point"]);
        assert_fails(kv.pushpull("doubles", InPlace, &mut 1_f64), ErrorKind::Input, &["f32"]);
        kv.barrier()
    });
    assert_fails(Optimizer::mxnet("lamb", &[]), ErrorKind::Input, &["adagrad"]);
    assert_fails(Optimizer::mxnet("sgd", &[("lr", 0.1)]), ErrorKind::Input, &["learning_rate"]);
    assert_fails(Optimizer::mxnet("adam", &[("beta1", 1.0)]), ErrorKind::Input, &["beta1"]);
}

#[test]
fn the_gradient_scale_reaches_keys_whose_optimizer_comes_later() {
    PAIR.with_store(StoreType::Local, |kv| {
        kv.init_all([("a", &[0_f32]), ("b", &[0_f32])])?;
        kv.set_optimizer_for(["a"].iter(), adder()).and_then(|()| kv.set_gradient_scale(0.5))?;
        kv.init("c", &[0_f32]).and_then(|()| kv.set_optimizer_for(["b", "c"], adder()))?;
        for key in ["a", "b", "c"] {
            let mut outputs = vec![vec![1_f32]; 2];
            kv.pushpull(key, InPlace, &mut outputs)?;
            assert_eq!(outputs, [[1.0]; 2]);
        }
        Ok(())
    });
}
