//! Times a `pushpull` of 64 MiB on a `dist_sync` store whose owners run SGD with momentum.
//!
//! It is one rank under any launcher. `benches/store.py` runs it beside MXNet, whose side is
//! `benches/peers/mxnet_pushpull.py`. Rank 0 prints one line of JSON.

use std::time::Instant;

use byteps::{KVStore, Op, Optimizer, Result, StoreType};

const LEN: usize = 16 << 20;
const WARM_UPS: usize = 2;
const ITERATIONS: usize = 9;

/// The data repeats after this many elements. It is prime, so that a misplaced chunk shows.
const PERIOD: usize = 251;

fn main() -> Result<()> {
    let bps = byteps::init()?;
    let kv = KVStore::new(&bps, StoreType::DistSync)?;
    let gradient: Vec<_> = (0..LEN).map(|at| (at % PERIOD) as f32).collect();
    let mut weights = vec![0_f32; LEN];
    kv.init(0, &weights)?;
    kv.set_optimizer(Optimizer::mxnet("sgd", &[("learning_rate", 0.5), ("momentum", 0.5)])?)?;

    let mut times_us = Vec::new();
    let mut velocity = 0.0;
    let mut moved = 0.0;
    for _ in 0..WARM_UPS + ITERATIONS {
        kv.barrier()?;
        let start = Instant::now();
        kv.pushpull(0, &gradient, &mut weights)?;
        times_us.push(start.elapsed().as_secs_f64() * 1e6);
        velocity = 0.5 * velocity - 0.5 * bps.size() as f32;
        moved += velocity;
    }
    let is_close = |(got, g): (&f32, &f32)| (got - moved * g).abs() <= 1e-5 * (moved * g).abs();
    if !weights.iter().zip(&gradient).all(is_close) {
        return Err(bps.abort("the weights are wrong"));
    }
    let times_us = &mut times_us[WARM_UPS..];
    bps.push_pull("times", times_us, Op::Max)?;
    times_us.sort_by(f64::total_cmp);
    if bps.rank() == 0 {
        println!(
            "{}",
            serde_json::json!({ "peer": "byteps", "median_us": times_us[ITERATIONS / 2] })
        );
    }
    bps.shutdown()
}
