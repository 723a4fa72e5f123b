//! The test of `dist_device_sync` that MXNet disabled as flaky. The tests on the simulated driver
//! run it too.

use byteps_core::{KVStore, Optimizer, Result, Runtime, StoreType, Tensor};

const SHAPES: [usize; 2] = [2 * 3, 1200 * 1200];

/// Runs the test on one worker. `put` moves values to one of a worker's two devices, and `take`
/// moves them back.
pub fn run<B: Tensor>(
    bps: &Runtime,
    put: impl Fn(usize, Vec<f32>) -> B,
    take: impl Fn(usize, B) -> Vec<f32>,
) -> Result<()> {
    let kv = KVStore::new(bps, StoreType::DistDeviceSync)?;
    let (rank, n) = (kv.rank(), kv.num_workers());
    let on_both = |value: usize, len| [0, 1].map(|device| put(device, vec![value as f32; len]));
    let assert_all = |device, tensor, want: usize| {
        let wrong = take(device, tensor).into_iter().find(|&got| got != want as f32);
        assert_eq!(wrong, None, "it should be {want}");
    };
    kv.set_optimizer(Optimizer::mxnet("test", &[("rescale_grad", 2.0)])?)?;
    for (key, len) in SHAPES.repeat(2).into_iter().enumerate() {
        kv.init(key, &mut put(0, vec![1.0; len]))?;
        for round in 0..3 {
            let (mut inputs, mut outputs) = (on_both(rank + 1, len), on_both(0, len));
            if key < SHAPES.len() {
                kv.push(key, inputs.each_mut())?;
                kv.pull(key, outputs.each_mut())?;
            } else {
                kv.pushpull(key, inputs.each_mut(), outputs.each_mut())?;
            }
            for (device, (input, output)) in inputs.into_iter().zip(outputs).enumerate() {
                assert_all(device, output, 2 * n * (n + 1) * (round + 1) + 1);
                assert_all(device, input, rank + 1);
            }
        }
    }
    let keys = || (200..600).map(|number: usize| (number, number.to_string(), SHAPES[number % 2]));
    for (number, key, len) in keys() {
        kv.init(key, &mut put(0, vec![(number + rank) as f32; len]))?;
    }
    for (number, key, len) in keys() {
        let mut output = put(1, vec![0.0; len]);
        kv.pull(key, &mut output)?;
        assert_all(1, output, number);
    }
    kv.barrier()
}
