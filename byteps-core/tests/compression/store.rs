//! A store with `set_gradient_compression`. The oracle's two-bit scenarios are among the store's
//! tests.

use byteps_core::{
    Compression, ErrorKind, InPlace, KVStore, Result, RowSparse, Sgd, StoreType, f16,
};

use crate::job::*;
use crate::support::{TWO_HOSTS, adder, assert_fails, noise, pulled};
use crate::*;

/// Applies MXNet's two-bit compression for one worker.
fn two_bits(residual: &mut [f32], gradient: &[f32], threshold: f32) -> Vec<f32> {
    let cut = |(residual, gradient): (&mut f32, &f32)| {
        *residual += gradient;
        let sent = if residual.abs() >= threshold { threshold.copysign(*residual) } else { 0.0 };
        *residual -= sent;
        sent
    };
    residual.iter_mut().zip(gradient).map(cut).collect()
}

/// Makes one round. `way` chooses which of the store's calls push and pull.
fn round(kv: &KVStore, way: usize, mut values: Vec<f32>) -> Result<Vec<f32>> {
    let (given, mut out) = (values.clone(), vec![77.0; values.len()]);
    match way % 4 {
        0 => kv.push(0, &values).and_then(|()| kv.pull(0, &mut out))?,
        1 => kv.pushpull(0, &values, &mut out)?,
        2 => kv.pushpull_async(0, &values)?.wait(&mut out)?,
        _ => return kv.pushpull(0, InPlace, &mut values).map(|()| values),
    }
    assert_eq!(bits(&values), bits(&given), "inputs are left alone");
    Ok(out)
}

#[test]
fn two_bits_are_each_ranks_own_on_any_hosts_by_every_call() {
    let crowded = Job { hosts: &[0, 0, 0, 0, 0, 0, 0, 0, 1], ..ONE_HOST };
    for job in ROUTES.into_iter().chain([crowded, Job { hosts: &[0], ..ONE_HOST }]) {
        for len in [5, 9001] {
            job.with_store(StoreType::DistSync, |kv| {
                kv.init(0, &vec![0_f32; len])?;
                kv.set_gradient_compression(Compression::two_bit(0.75))?;
                let mut residuals = vec![vec![0.0; len]; kv.num_workers()];
                for at in 0..8 {
                    let mut want = vec![0.0; len];
                    for (rank, residual) in residuals.iter_mut().enumerate() {
                        add(&mut want, &two_bits(residual, &noise(10 * at + rank, len), 0.75), 1.0);
                    }
                    assert!(round(kv, at, noise(10 * at + kv.rank(), len))? == want, "round {at}");
                }
                Ok(())
            });
        }
    }
}

#[test]
fn two_bits_stay_small_on_the_wire_when_a_host_has_summed_them() {
    let sent = Job { servers: 2, ..THREE_AND_ONE }.run(|bps| {
        let kv = KVStore::new(&bps, StoreType::DistSync).unwrap();
        kv.set_gradient_compression(Compression::two_bit(0.1)).unwrap();
        kv.init(0, &vec![f16::ZERO; 8 * LEN]).unwrap();
        let before = bps.statistics().sent_bytes;
        kv.push(0, &vec![f16::ONE; 8 * LEN]).unwrap();
        assert_eq!(same(pulled::<f16>(&kv, 0, 8 * LEN).unwrap()), f16::from_f32(0.4));
        (bps.statistics().sent_bytes - before) as f64 / LEN as f64
    });
    // The bounds are in bits for each element.
    assert!(
        (4.0..4.2).contains(&sent[..3].iter().sum()) && (2.0..2.1).contains(&sent[3]),
        "{sent:?}"
    );
}

#[test]
fn without_an_optimizer_a_round_is_a_compressed_sum_and_the_value_is_what_came_back() {
    for (text, _) in
        CODECS.into_iter().filter(|(text, _)| ["f16", "onebit", "topk:0.01"].contains(text))
    {
        Job { servers: 1, ..TWO_BY_TWO }.run(|bps| {
            let kv = KVStore::new(&bps, StoreType::DistSync).unwrap();
            kv.set_gradient_compression(codec(text))
                .and_then(|()| kv.init(0, &noise(0, LEN)))
                .unwrap();
            assert_eq!(pulled(&kv, 0, LEN), Ok(noise(0, LEN)));
            for at in 0..4 {
                let mut want = noise(10 * at + bps.rank(), LEN);
                let got = round(&kv, at, want.clone()).unwrap();
                bps.push_pull("x", &mut want, byteps_core::Op::Sum.compression(codec(text)))
                    .unwrap();
                let mut stored = vec![0.0; LEN];
                kv.row_sparse_pull(0, &[0], LEN, &mut stored).unwrap();
                assert!(got == want && stored == want, "{text}, round {at}");
            }
        });
    }
}

#[test]
fn an_optimizers_steps_come_back_compressed_and_lose_nothing_in_the_end() {
    for (text, ratio) in [("int8,feedback", 3.8), ("topk:0.1", 6.0), ("randomk:0.3", 3.2)] {
        let run = |job: Job| {
            same(job.run(|bps| {
                let kv = KVStore::new(&bps, StoreType::DistSync).unwrap();
                kv.init(0, &noise(99, LEN)).and_then(|()| kv.set_optimizer(Sgd::new(0.5))).unwrap();
                kv.set_gradient_compression(codec(text)).unwrap();
                let (mut got, mut want, mut received) = (Vec::new(), noise(99, LEN), 0);
                for at in 0..60 {
                    let given =
                        |rank| if at < 3 { noise(10 * at + rank, LEN) } else { vec![0.0; LEN] };
                    (0..4).for_each(|rank| add(&mut want, &given(rank), -0.5));
                    let before = bps.statistics().received_bytes;
                    got = round(&kv, at, given(bps.rank())).unwrap();
                    received = bps.statistics().received_bytes - before;
                    if at == 5 {
                        // A push of rows changes the value without changing the carriers' copies of
                        // it.
                        kv.push(0, RowSparse::new(&[7], 1, &[1_f32])).unwrap();
                        want[7] -= 2.0;
                    }
                }
                assert!(
                    job.servers < 4 || received as f64 * ratio < 4.0 * LEN as f64,
                    "{text}: {received}"
                );
                assert!(error(&got, &want) < 1e-4, "{text}: {}", error(&got, &want));
                assert!(pulled(&kv, 0, LEN) == Ok(got.clone()));
                bits(&got)
            }))
        };
        run(Job { chunk_bytes: 1000, ..TWO_BY_TWO });
        let in_lanes = Job { chunk_bytes: 16 << 10, lanes: &[2, 1], ..FOUR_HOSTS };
        assert!(run(Job { servers: 4, ..FOUR_HOSTS }) == run(in_lanes));
    }
}

#[test]
fn values_of_64_and_16_bits_keep_their_precision_under_an_optimizer() {
    TWO_HOSTS.with_store(StoreType::DistSync, |kv| {
        kv.set_gradient_compression(Compression::int8())?;
        kv.init(0, &vec![1e12_f64; LEN])
            .and_then(|()| kv.init(1, &vec![f16::from_f32(2048.0); LEN]))?;
        kv.set_optimizer(adder())?;
        for _ in 0..4 {
            kv.push(0, &vec![127.0 / 512.0; LEN])?;
            kv.push(1, &vec![f16::from_f32(127.0 / 512.0); LEN])?;
        }
        assert_eq!(same(pulled::<f64>(kv, 0, LEN)?), 1e12 + 127.0 / 64.0);
        assert_eq!(same(pulled::<f16>(kv, 1, LEN)?), f16::from_f32(2050.0));
        Ok(())
    });
}

#[test]
fn asynchronous_pushes_are_compressed_by_each_rank_and_all_arrive() {
    for text in ["topk:0.1", "2bit:0.25"] {
        Job { servers: 1, ..THREE_AND_ONE }.with_store(StoreType::DistAsync, |kv| {
            kv.init(0, &vec![0_f32; LEN]).and_then(|()| kv.set_optimizer(adder()))?;
            kv.set_gradient_compression(codec(text))?;
            let quarters =
                |rank| Vec::from_iter(noise(rank, LEN).iter().map(|x| (8.0 * x).round() / 4.0));
            let mut want = vec![0.0; LEN];
            (0..4).for_each(|rank| add(&mut want, &quarters(rank), 1.0));
            kv.push(0, &quarters(kv.rank())).and_then(|()| kv.barrier())?;
            assert!(error(&pulled(kv, 0, LEN)?, &want) > 0.5);
            kv.barrier()?;
            (0..12).try_for_each(|way| round(kv, way, vec![0.0; LEN]).map(drop))?;
            kv.barrier()?;
            assert!(pulled::<f32>(kv, 0, LEN)? == want, "{text}");
            Ok(())
        });
    }
}

#[test]
fn a_refused_push_leaves_the_value_and_a_nan_does_not_stay() {
    for text in ["onebit", "2bit"] {
        TWO_BY_TWO.with_store(StoreType::DistSync, |kv| {
            kv.init(0, &vec![0_f32; LEN])
                .and_then(|()| kv.set_gradient_compression(codec(text)))?;
            let mut given = noise(kv.rank(), LEN);
            given[9] = if kv.rank() == 3 { f32::NAN } else { 0.0 };
            assert!(round(kv, 0, given)?[9].is_nan());
            for optimizer in [None, Some(Sgd::new(0.1))] {
                optimizer.into_iter().try_for_each(|sgd| kv.set_optimizer(sgd))?;
                let before = round(kv, 0, noise(kv.rank(), LEN))?;
                assert!(before.iter().all(|x| x.is_finite()));
                let given = noise(kv.rank(), LEN - usize::from(kv.rank() == 2));
                assert_fails(round(kv, 0, given), ErrorKind::Input, &["key 0"]);
                assert!(pulled::<f32>(kv, 0, LEN)? == before, "{text}");
            }
            Ok(())
        });
    }
}

#[test]
fn an_optimizer_that_clips_the_weights_does_not_overshoot() {
    for text in ["topk:0.05", "randomk:0.2"] {
        TWO_HOSTS.with_store(StoreType::DistSync, |kv| {
            kv.init(0, &noise(99, LEN))?;
            let settings = [("learning_rate", 0.001), ("clip_weights", 0.01)];
            kv.set_optimizer(byteps_core::Optimizer::mxnet("rmsprop", &settings)?)?;
            kv.set_gradient_compression(codec(text))?;
            (0..100).try_for_each(|at| kv.push(0, &noise(2 * at + kv.rank(), LEN)))?;
            assert!(pulled::<f32>(kv, 0, LEN)?.iter().all(|x| x.abs() < 0.05), "{text}");
            Ok(())
        });
    }
}

#[test]
fn an_infinite_stored_value_stays_infinite() {
    TWO_HOSTS.with_store(StoreType::DistSync, |kv| {
        kv.init(0, &vec![f32::NEG_INFINITY; LEN])?;
        kv.set_gradient_compression(codec("int8")).and_then(|()| kv.set_optimizer(adder()))?;
        kv.push(0, &noise(0, LEN))?;
        assert_eq!(same(pulled::<f32>(kv, 0, LEN)?), f32::NEG_INFINITY);
        Ok(())
    });
}

#[test]
fn a_codec_that_is_set_again_after_none_starts_afresh() {
    TWO_HOSTS.with_store(StoreType::DistSync, |kv| {
        kv.init(0, &vec![0_f32; LEN])
            .and_then(|()| kv.set_gradient_compression(codec("topk:0.01")))?;
        kv.push(0, &noise(1, LEN))?;
        for text in ["none", "topk:0.01"] {
            kv.set_gradient_compression(codec(text))?;
        }
        assert_eq!(same(round(kv, 0, vec![0.0; LEN])?), 0.0);
        Ok(())
    });
}
