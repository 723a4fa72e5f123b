//! The store, and trainers that use the owners, with their tensors in GPU memory.

use byteps_core::{
    Adam, Config, DistributedTrainer, Elastic, InPlace, KVStore, Result, RowSparse, Runtime, Sgd,
    StoreType,
};

use crate::cases::Place;
use crate::job::*;
use crate::rank::{Device, as_rank};
use crate::remote::{OnDevice, Remote, Store};

#[test]
fn mxnets_device_test() {
    as_rank(|bps, first| {
        let devices = [first, &Device::with_ordinal(2 + bps.rank())];
        let put = |device: usize, values| devices[device].put(values);
        crate::mxnet_device::run(bps, put, |device, tensor| devices[device].take(tensor)).unwrap();
    });
    // The layout and the seed depend on the process, so that repeated runs differ.
    let seed = u64::from(std::process::id());
    let job = if seed.is_multiple_of(2) { PAIR } else { layout(&[0, 1]) };
    Job { chunk_bytes: 256 << 10, seed, ..job }.run();
}

#[test]
fn rows_and_values_in_place_may_be_on_a_gpu_on_some_workers_only() {
    as_rank(|bps, device| {
        let kv = KVStore::new(bps, StoreType::DistSync).unwrap();
        let (mut on_gpu, mut on_host) = (device.put(vec![1_f32; 400]), vec![1_f32; 400]);
        kv.init(0, &mut on_gpu).and_then(|()| kv.set_optimizer(Sgd::new(1.0))).unwrap();
        match bps.rank() {
            0 => kv.pushpull(0, InPlace, &mut on_host).unwrap(),
            _ => kv.pushpull(0, InPlace, &mut on_gpu).unwrap(),
        }
        kv.push(0, RowSparse::new(&[199], 2, &mut device.put(vec![1_f32, 2.0]))).unwrap();
        let mut rows = device.put(vec![9_f32; 5]);
        kv.row_sparse_pull(0, &[199, 0], 2, &mut rows).unwrap();
        assert_eq!(device.take(rows), [-2.0, -2.0, -5.0, -8.0, 9.0]);
    });
    PAIR_AND_ONE.run();
}

/// Returns the model's values. Where the order of ranks would matter, only the last has batches.
fn train<S: Store>(bps: &Runtime, place: S, mode: &str) -> Result<Vec<f32>> {
    let array =
        |first: f32| Remote(place.beside((0..300).map(|at| first + at as f32 / 100.0).collect()));
    let builder = DistributedTrainer::builder(bps, OnDevice([1.0, 2.0, 3.0].map(array)));
    let builder = match mode {
        "easgd" => builder.elastic(Elastic::easgd().period(2).synchronous()),
        "2bit" => {
            let kv = KVStore::new(bps, StoreType::DistSync)?;
            kv.set_gradient_compression(mode.parse()?).map(|()| builder.kvstore(&kv))?
        }
        _ => {
            builder.kvstore(&KVStore::new(bps, mode.parse::<StoreType>()?)?).update_on_kvstore(true)
        }
    };
    let mut trainer = builder.build(Adam::new(0.1))?;
    let is_idle = mode == "dist_async" && bps.rank() + 1 < bps.size();
    for batch in (0..3 + bps.rank()).filter(|_| !is_idle) {
        trainer.step((batch != 1).then(|| array(batch as f32 - 2.505)), 1 + bps.rank())?;
    }
    trainer.finish_epoch().and_then(|()| trainer.finish_training())?;
    Ok(trainer.into_model().0.iter().flat_map(|array| array.0.read()).collect())
}

#[test]
fn a_model_in_gpu_memory_trains_on_the_owners_like_one_on_the_host() {
    as_rank(|bps, device| {
        let alone = Runtime::start(Config::new()).unwrap();
        for (bps, mode) in [
            (bps, "dist_sync"),
            (bps, "dist_async"),
            (bps, "easgd"),
            (bps, "2bit"),
            (&alone, "local"),
        ] {
            let got = train(bps, device.put(vec![0_f32]), mode).unwrap();
            let want = train(bps, Vec::new(), mode).unwrap();
            assert!(want[0] != 1.0 && got.len() == want.len());
            assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() <= 1e-4), "{mode}");
        }
    });
    let without_nccl = Job { env: &[("BYTEPS_NCCL", "0")], ..PAIR };
    let jobs = [ONE_HOST, TWO_BY_TWO, Job { servers: 1, ..THREE_AND_ONE }, LONE_GPUS, without_nccl];
    for (seed, job) in (0..).zip(jobs) {
        Job { seed, ..job }.run();
    }
}
