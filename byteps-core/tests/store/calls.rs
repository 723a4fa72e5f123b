//! What the calls do, on every route.

use std::sync::Barrier;

use byteps_core::{Config, ErrorKind, InPlace, KVStore, Op, Runtime, Sgd, StoreType, bf16, f16};

use crate::job::{Job, ONE_HOST, TWO_BY_TWO};
use crate::processes::{Processes, as_member};
use crate::support::*;

#[test]
fn mxnets_device_test() {
    as_member(|bps, _| {
        crate::mxnet_device::run(bps, |_, values| values, |_, values| values).unwrap()
    });
    // Which of the two layouts it is depends on the process, so that repeated runs take both.
    Processes::start(&[0, std::process::id() as usize % 2], 0, 256 << 10, "").succeed();
}

#[test]
fn a_push_waits_for_no_one_and_keys_may_come_in_any_order() {
    for job in layouts() {
        let turns = Barrier::new(4);
        job.with_store(StoreType::DistSync, |kv| {
            kv.init_all((0..6).map(|key| (key, &[0_f32; 50])))?;
            kv.set_optimizer(adder())?;
            // Each makes all its pushes before the next makes any.
            for turn in 0..4 {
                for step in (0..18).filter(|_| turn == kv.rank()) {
                    let key = if turn % 2 == 0 { step % 6 } else { 5 - step / 3 };
                    kv.priority(-key).push(key, &[(key + 1) as f32; 50])?;
                }
                turns.wait();
            }
            let mut outputs = vec![[0_f32; 50]; 6];
            kv.pull_all(outputs.iter_mut().enumerate())?;
            assert_eq!(outputs, Vec::from_iter((1..=6).map(|key| [12.0 * key as f32; 50])));
            Ok(())
        });
    }
}

#[test]
fn a_pull_in_the_background_has_the_value_as_of_its_start() {
    for (job, store_type) in
        layouts().zip([StoreType::DistSync, StoreType::DistDeviceSync].repeat(4))
    {
        job.with_store(store_type, |kv| {
            kv.init("w", &[7_i64; 30])?;
            let mut pulls = vec![kv.pull_async("w")?, kv.pushpull_async("w", &[1_i64; 30])?];
            kv.push("w", &[2_i64; 30])?;
            pulls.extend([kv.pull_async("w")?, kv.pull_async("w")?]);
            let mut own = [3_i64; 30];
            kv.pushpull("w", InPlace, &mut own)?;
            pulls.push(kv.pull_async("w")?);
            kv.push("w", &[9_i64; 30])?;
            for (pull, want) in pulls.iter().zip([7, 4, 8, 8, 12]).rev() {
                pollster::block_on(pull.ready());
                assert!(pull.is_done());
                pull.wait(&mut own)?;
                assert_eq!(own, [want; 30]);
            }
            Ok(())
        });
    }
}

#[test]
fn a_list_may_repeat_a_key_and_mix_sizes_down_to_nothing() {
    for job in layouts() {
        job.with_store(StoreType::DistSync, |kv| {
            let mut values = [vec![], vec![1.0_f64], vec![2.0; 33], vec![3.0; 33]];
            kv.init_all(values[..3].iter().enumerate())?;
            kv.set_optimizer(adder())?;
            kv.pushpull_all(
                [0, 1, 2, 2].into_iter().zip(&mut values).map(|(key, v)| (key, InPlace, v)),
            )?;
            assert_eq!(values, [vec![], vec![5.0], vec![10.0; 33], vec![22.0; 33]]);
            kv.pushpull_all(values[..3].iter_mut().enumerate().map(|(key, v)| (key, InPlace, v)))?;
            assert_eq!(values[..3], [vec![], vec![25.0], vec![62.0; 33]]);
            Ok(())
        });
    }
}

#[test]
fn the_bits_do_not_depend_on_chunks_servers_or_equal_hosts() {
    let train = |job: Job| {
        let results = job.with_store(StoreType::DistSync, |kv| {
            kv.init(0, &noise(9, 500))?;
            kv.set_optimizer(byteps_core::Adam::new(0.1))?;
            (0..5).try_for_each(|step| kv.push(0, &noise(4 * step + kv.rank(), 500)))?;
            pulled::<f32>(kv, 0, 500)
        });
        assert!(results.iter().all(|result| *result == results[0]));
        results[0].clone()
    };
    let want = train(ONE_HOST);
    for job in layouts().filter(|job| job.hosts != [0, 0, 0, 1]) {
        assert_eq!(train(job), want, "{job:?}");
    }
}

#[test]
fn one_host_gets_the_same_with_chunks_of_any_size_and_outputs_in_any_memory() {
    for chunk_bytes in [1000, 64 << 10, 200_000] {
        Job { chunk_bytes, ..ONE_HOST }.run(|bps| {
            let (kv, ones) =
                (KVStore::new(&bps, StoreType::DistSync).unwrap(), vec![1_f32; 70_000]);
            let (mut shared, mut heap) = (bps.shared::<f32>(70_000).unwrap(), ones.clone());
            let output = if bps.rank() % 2 == 0 { &mut shared[..] } else { &mut heap[..] };
            kv.init(0, &ones).and_then(|()| kv.set_optimizer(adder())).unwrap();
            kv.pushpull(0, &ones, &mut *output).unwrap();
            kv.pushpull(0, InPlace, &mut *output).unwrap();
            assert!(output.iter().all(|&value| value == 25.0) && ones == [1.0; 70_000]);
        });
    }
}

#[test]
fn sixteen_bits_are_summed_and_updated_in_f32() {
    let add = |kv: &KVStore| {
        kv.init(0, &[bf16::ONE])?;
        kv.set_optimizer(adder())?;
        // Neither a sum of the two, nor the value plus one, fits in the 8 bits of a bf16.
        let own = bf16::from_f32([1.0 / 1024.0, 1.0 / 1024.0 / 256.0][kv.rank()]);
        (0..1024).try_for_each(|_| kv.push(0, &[own]))?;
        kv.push(0, &[-bf16::ONE])?;
        assert_eq!(pulled::<bf16>(kv, 0, 1)?, [bf16::from_f32(1.0 / 256.0)]);
        // The sum of the two is too large for an f16.
        let mut large = vec![f16::from_f32(40_000.0); 100_000];
        kv.init(1, &large).and_then(|()| kv.set_gradient_scale(1.0 / 4.0))?;
        kv.pushpull(1, InPlace, &mut large)?;
        assert!(large.iter().all(|value| value.to_f32() == 60_000.0));
        Ok(())
    };
    for job in [TWO_HOSTS, PAIR, Job { chunk_bytes: 1 << 20, ..PAIR }] {
        job.with_store(StoreType::DistSync, add);
    }
}

#[test]
fn asynchronous_pushes_are_all_applied_and_workers_that_have_left_still_serve() {
    for job in layouts() {
        let left = Barrier::new(4);
        job.run(|bps| {
            let kv = KVStore::new(&bps, StoreType::DistAsync).unwrap();
            kv.init("w", &[0_f32; 100]).and_then(|()| kv.set_optimizer(adder())).unwrap();
            (0..40 * bps.rank()).try_for_each(|_| kv.push("w", &[1_f32; 100])).unwrap();
            kv.barrier().unwrap();
            left.wait();
            for step in (1..=50).filter(|_| bps.rank() == 2) {
                let mut value = [1_f32; 100];
                kv.pushpull("w", InPlace, &mut value).unwrap();
                assert_eq!(value, [(240 + step) as f32; 100]);
            }
            bps.shutdown().unwrap();
        });
    }
}

#[test]
fn large_values_are_spread_over_the_servers_and_a_synchronous_store_needs_no_further_links() {
    let job = Job { servers: 2, ..TWO_BY_TWO };
    let traffic = job.run(|bps| {
        let (kv, mut value) =
            (KVStore::new(&bps, StoreType::DistSync).unwrap(), vec![1_f32; 1 << 20]);
        kv.init(0, &value).and_then(|()| kv.barrier()).unwrap();
        let before = bps.statistics().sent_bytes;
        kv.pushpull(0, InPlace, &mut value).unwrap();
        bps.statistics().sent_bytes - before
    });
    // Each rank carries half of its host's sum, to one of the servers.
    assert!(traffic.iter().all(|&sent| (2 << 20..2_200_000).contains(&sent)), "{traffic:?}");
    let lanes = ONE_HOST.run(|bps| {
        let kv = KVStore::new(&bps, StoreType::DistSync).unwrap();
        kv.init(0, &[1_u8]).and_then(|()| kv.push(0, &[1_u8])).unwrap();
        (pulled::<u8>(&kv, 0, 1).unwrap(), bps.statistics().lanes)
    });
    assert_eq!(lanes, vec![(vec![4], 0); 4]);
}

#[test]
fn stores_are_apart_from_each_other_and_from_plain_operations() {
    PAIR.run(|bps| {
        let mut names = ["a", "b"];
        names.rotate_left(bps.rank());
        let mut stores =
            names.map(|name| (name, KVStore::new(&bps, StoreType::DistSync.named(name)).unwrap()));
        stores.sort_by_key(|&(name, _)| name);
        let local = KVStore::new(&bps, StoreType::Device).unwrap();
        assert_eq!((local.rank(), local.num_workers()), (0, 1));
        for (value, kv) in [(1, &stores[0].1), (2, &stores[1].1), (3, &local)] {
            kv.init(3, &[0]).and_then(|()| kv.init("3", &[-1])).unwrap();
            kv.push(3, &[value]).unwrap();
        }
        bps.push_pull("3", &mut 5, Op::Sum).unwrap();
        let read = |kv| [pulled::<i32>(kv, 3, 1).unwrap()[0], pulled(kv, "3", 1).unwrap()[0]];
        assert_eq!([&stores[0].1, &stores[1].1, &local].map(read), [[2, -1], [4, -1], [3, -1]]);
    });
}

#[test]
fn every_type_works_in_a_job_of_one() {
    for name in ["local", "device", "dist_sync", "dist_device_sync", "dist_async"] {
        let exercise = |bps: Runtime| {
            let kv = KVStore::new(&bps, name.parse::<StoreType>()?)?;
            assert_eq!(kv.store_type().to_string(), name);
            kv.init("w", &vec![1_f32; 100_000])?;
            kv.set_optimizer(Sgd::new(0.25))?;
            kv.push("w", &vec![vec![1_f32; 100_000], vec![2_f32; 100_000]])?;
            pulled::<f32>(&kv, "w", 100_000)
        };
        assert!(exercise(Runtime::start(Config::new()).unwrap()).unwrap() == [0.25; 100_000]);
        assert!(Runtime::threads(1, exercise).unwrap() == [Ok(vec![0.25; 100_000])]);
    }
    assert_fails("dist".parse::<StoreType>(), ErrorKind::Input, &["dist_device_sync"]);
}
