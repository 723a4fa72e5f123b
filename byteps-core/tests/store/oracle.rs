//! Answers recorded from MXNet 1.9.1: its store, and its optimizers.

use byteps_core::{
    Compression, Element, InPlace, KVStore, Optimizer, Result, RowSparse, StoreKey, StoreType, f16,
};
use serde_json::Value;

use crate::processes::{Processes, as_member};
use crate::support::{PAIR, pulled};

trait Number: Element + Into<f64> {
    fn of(value: f64) -> Self;
    /// How far from `want` a result may be.
    fn tolerance(want: f64) -> f64;
}

impl Number for f32 {
    fn of(value: f64) -> Self {
        value as f32
    }

    fn tolerance(want: f64) -> f64 {
        1e-6 + 1e-5 * want.abs()
    }
}

impl Number for f16 {
    fn of(value: f64) -> Self {
        f16::from_f64(value)
    }

    fn tolerance(want: f64) -> f64 {
        want.abs().log2().floor().exp2() / 1024.0
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn numbers<T: Number>(array: &Value) -> Vec<T> {
    list(array).iter().map(|number| T::of(number.as_f64().unwrap())).collect()
}

fn indices(array: &Value) -> Vec<usize> {
    list(array).iter().map(|number| number.as_u64().unwrap() as usize).collect()
}

#[track_caller]
fn assert_matches<T: Number>(
    got: &[T],
    want: &Value,
    is_exact: bool,
    what: impl std::fmt::Display,
) {
    let wide = |values: &[T]| values.iter().map(|&value| value.into()).collect::<Vec<f64>>();
    let (got, want) = (wide(got), wide(&numbers(want)));
    let is_close = |(got, want): (&f64, &f64)| match is_exact {
        true => got.to_bits() == want.to_bits(),
        false => (got - want).abs() <= T::tolerance(*want),
    };
    assert!(
        got.len() == want.len() && got.iter().zip(&want).all(is_close),
        "{what}: {got:?}, not {want:?}"
    );
}

/// Builds a case's optimizer, with the `lr_mult` and `wd_mult` that lie beside the `params`.
fn optimizer(name: &Value, case: &Value) -> Optimizer {
    let factors =
        ["lr_mult", "wd_mult"].into_iter().filter_map(|name| Some((name, case.get(name)?)));
    let params =
        case["params"].as_object().unwrap().iter().map(|(name, value)| (name.as_str(), value));
    let number = |value: &Value| value.as_f64().unwrap_or(f64::from(value == true));
    let settings: Vec<_> =
        params.chain(factors).map(|(name, value)| (name, number(value))).collect();
    Optimizer::mxnet(name.as_str().unwrap(), &settings).unwrap()
}

fn replay<T: Number>(kv: &KVStore, scenario: &Value) -> Result<()> {
    let (shape, is_exact) = (indices(&scenario["shape"]), scenario["exact"] == true);
    let (len, row_len) = (shape.iter().product(), shape[1..].iter().product());
    for step in list(&scenario["workers"][kv.rank()]) {
        let key: StoreKey = step["key"]
            .as_i64()
            .map_or_else(|| step["key"].as_str().unwrap_or("").into(), Into::into);
        let data = |value: &Value| numbers::<T>(value.get("data").unwrap_or(value));
        let given = step.get("values").map_or(&[][..], list);
        let inputs: Vec<_> = given.iter().map(data).collect();
        let mut outputs =
            vec![vec![T::of(77.0); len]; step["outputs"].as_u64().unwrap_or(1) as usize];
        let mut want = &step["expect"];
        match step["op"].as_str().unwrap() {
            "init" => kv.init(key, &data(&step["value"]))?,
            "broadcast" => {
                kv.broadcast(key, &data(&step["value"]), Vec::from_iter(&mut outputs))?
            }
            "push" if given[0].get("rows").is_some() => {
                let rows: Vec<_> = given.iter().map(|value| indices(&value["rows"])).collect();
                let sparse = rows
                    .iter()
                    .zip(&inputs)
                    .map(|(rows, data)| RowSparse::new(rows, row_len, data));
                kv.push(key, Vec::from_iter(sparse))?;
            }
            "push" => kv.push(key, Vec::from_iter(&inputs))?,
            "pull" => kv.pull(key, Vec::from_iter(&mut outputs))?,
            "pushpull" if step["in_place"] == true => {
                outputs = inputs;
                kv.pushpull(key, InPlace, Vec::from_iter(&mut outputs))?;
            }
            "pushpull" => {
                kv.pushpull(key, Vec::from_iter(&inputs), Vec::from_iter(&mut outputs))?
            }
            "row_sparse_pull" => {
                let rows =
                    kv.row_sparse_pull(key, &indices(&step["row_ids"]), row_len, &mut outputs[0])?;
                assert_eq!(rows, indices(&want["rows"]));
                outputs[0].truncate(rows.len() * row_len);
                want = &want["data"];
            }
            "set_optimizer" => kv.set_optimizer(optimizer(&step["name"], step))?,
            "set_gradient_compression" => {
                assert_eq!(step["params"]["type"], "2bit");
                let threshold = step["params"]["threshold"].as_f64().unwrap();
                kv.set_gradient_compression(Compression::two_bit(threshold))?;
            }
            "barrier" => kv.barrier()?,
            other => panic!("no operation {other}"),
        }
        for output in outputs.iter().filter(|_| !want.is_null()) {
            assert_matches(output, want, is_exact, format_args!("{}, {step}", scenario["name"]));
        }
    }
    Ok(())
}

#[test]
fn every_scenario_of_the_store_as_processes() {
    let oracle: Value = serde_json::from_str(include_str!("../data/kvstore.json")).unwrap();
    let scenarios = list(&oracle["scenarios"]);
    as_member(|bps, index| {
        let scenario = &scenarios[index.parse::<usize>().unwrap()];
        let store_type: StoreType = scenario["kvstore"].as_str().unwrap().parse().unwrap();
        let kv = KVStore::new(bps, store_type).unwrap();
        assert_eq!(scenario["num_workers"], kv.num_workers());
        let replay = if scenario["dtype"] == "float16" { replay::<f16> } else { replay::<f32> };
        replay(&kv, scenario).unwrap();
    });
    assert_eq!(scenarios.len(), 18);
    for (index, scenario) in scenarios.iter().enumerate() {
        let [ranks, servers] =
            ["num_workers", "num_servers"].map(|n| scenario[n].as_u64().unwrap() as usize);
        // Whole on one host; and cut across hosts and servers, with the first two ranks apart or
        // not.
        for (hosts, chunk_bytes) in [([0, 0, 0], 1 << 16), ([0, 1, 2], 8), ([0, 0, 1], 16)] {
            Processes::start(&hosts[..ranks], servers, chunk_bytes, &index.to_string()).succeed();
        }
    }
}

/// Replays a case in which only rank 0 has a gradient. Returns how many steps it compared.
fn descend<T: Number>(kv: &KVStore, case: &Value, inputs: &Value) -> Result<usize> {
    let (key, weights) = (case["name"].as_str().unwrap(), numbers::<T>(&inputs["weight"]));
    kv.init(key, &weights)?;
    kv.set_optimizer_for([key], optimizer(&case["optimizer"], case))?;
    for (t, gradient) in list(&inputs["grads"]).iter().enumerate() {
        if let Some(rate) = case["learning_rates"][t].as_f64() {
            kv.set_learning_rate_for([key], rate)?;
        }
        let own = if kv.rank() == 0 { numbers(gradient) } else { vec![T::of(0.0); weights.len()] };
        kv.push(key, &own)?;
        let got = pulled::<T>(kv, key, weights.len())?;
        assert_matches(&got, &case["steps"][t]["weight"], false, format_args!("{key}, step {t}"));
    }
    Ok(list(&inputs["grads"]).len())
}

#[test]
fn every_optimizer_on_the_owners_each_for_its_own_key() {
    let oracle: Value = serde_json::from_str(include_str!("../data/optimizers.json")).unwrap();
    let all_cases = |kv: &KVStore| {
        let sound = list(&oracle["cases"]).iter().filter(|case| case["mxnet_fault"] != true);
        let replay = |case: &Value| {
            let descend = if case["dtype"] == "float16" { descend::<f16> } else { descend::<f32> };
            descend(kv, case, &oracle["inputs"][case["dtype"].as_str().unwrap()])
        };
        sound.map(replay).sum::<Result<usize>>()
    };
    for job in crate::support::layouts() {
        let job = crate::job::Job { chunk_bytes: 8, ..job };
        assert_eq!(job.with_store(StoreType::DistSync, all_cases), [21 * 5; 4]);
    }
    assert_eq!(PAIR.with_store(StoreType::Local, all_cases), [21 * 5; 2]);
}
