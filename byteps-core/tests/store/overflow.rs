//! A sum or an average whose result fits its type does not overflow on the way.

use byteps_core::{
    Compression, Config, KVStore, OnLoss, Op, Optimizer, RowSparse, Runtime, StoreType, bf16, f16,
};

use crate::job::*;
use crate::support::{layouts, pulled};

/// A length that is odd, and more than a tile of the kernels.
const LEN: usize = 333;

/// The jobs to test, each with a length that suits it: every layout with tiny chunks, and one whose
/// chunks take several pieces of shared memory.
fn jobs() -> impl Iterator<Item = (Job, usize)> {
    let large = (Job { chunk_bytes: 1 << 20, ..TWO_BY_TWO }, 700_001);
    layouts().map(|job| (job, LEN)).chain([large])
}

/// A tensor that has `rare` in a few places, and `usual` in the others.
fn mostly<T: Copy>(len: usize, usual: T, rare: T) -> Vec<T> {
    let is_rare = |index: usize| index == len - 1 || index % (len / 3) == 70;
    (0..len).map(|index| if is_rare(index) { rare } else { usual }).collect()
}

fn halves(len: usize, usual: f32, rare: f32) -> Vec<f16> {
    mostly(len, f16::from_f32(usual), f16::from_f32(rare))
}

/// Plain SGD that subtracts the gradient divided by 1024.
fn scaled_sgd() -> Optimizer {
    Optimizer::mxnet("sgd", &[("learning_rate", 1.0), ("rescale_grad", 1.0 / 1024.0)]).unwrap()
}

#[test]
fn a_sum_of_16_bits_is_right_although_partial_sums_do_not_fit() {
    for (job, len) in jobs() {
        job.run(|bps| {
            let mut values = halves(len, 1.0, [40000.0, 40000.0, -40000.0, -39008.0][bps.rank()]);
            bps.push_pull("f16", &mut values, Op::Sum).unwrap();
            assert!(values == halves(len, 4.0, 992.0), "{job:?}");

            let huge = |factor: f32| bf16::from_f32(factor * 2_f32.powi(127));
            let mut values = mostly(len, bf16::ONE, huge([1.5, 1.5, -1.5, -1.0][bps.rank()]));
            bps.push_pull("bf16", &mut values, Op::Sum).unwrap();
            assert!(values == mostly(len, bf16::from_f32(4.0), huge(0.5)), "{job:?}");
        });
    }
}

#[test]
fn a_sum_that_does_not_fit_is_infinite_and_real_infinities_stay() {
    const INFINITY: f32 = f32::INFINITY;
    for job in layouts() {
        job.run(|bps| {
            let columns = [
                [40000.0, 40000.0, 1.0, 1.0],
                [-40000.0, -40000.0, 1.0, INFINITY],
                [INFINITY, 1.0, -INFINITY, 1.0],
            ];
            let mut values = columns.map(|column| f16::from_f32(column[bps.rank()]));
            bps.push_pull("x", &mut values, Op::Sum).unwrap();
            assert!(values[..2] == [f16::INFINITY; 2] && values[2].is_nan(), "{job:?}: {values:?}");
        });
    }
}

#[test]
fn large_weights_do_not_overflow_an_average() {
    for (job, len) in jobs() {
        job.run(|bps| {
            let huge = 2_f32.powi(120);
            let mut values = mostly(len, 1.0, huge * [1.0, 2.0, 3.0, -2.0][bps.rank()]);
            bps.push_pull("x", &mut values, Op::Average.weight(2_f64.powi(30))).unwrap();
            assert!(values == mostly(len, 1.0, huge), "{job:?}");

            let mut largest = [f32::MAX, f32::MIN];
            bps.push_pull("y", &mut largest, Op::Average.weight(0.7 + bps.rank() as f64)).unwrap();
            assert!(largest.iter().all(|x| (0.9999..=1.0).contains(&(x.abs() / f32::MAX))));
        });
    }
}

#[test]
fn only_a_chunk_that_overflows_takes_more_bytes() {
    const CHUNK_BYTES: u64 = TWO_BY_TWO.chunk_bytes as u64;
    let sent = |first: f32| -> u64 {
        let by_rank = TWO_BY_TWO.run(|bps| {
            let mut values = vec![f16::ONE; 8 * CHUNK_BYTES as usize];
            values[0] = f16::from_f32(if bps.rank() < 2 { first } else { -first });
            bps.push_pull("x", &mut values, Op::Sum).and_then(|_| bps.shutdown()).unwrap();
            assert_eq!(values[0], f16::ZERO);
            bps.statistics().sent_bytes
        });
        by_rank.into_iter().sum()
    };
    // Each of the 16 chunks goes to its owner and back, with a small header.
    assert!(sent(1.0) < 33 * CHUNK_BYTES);
    assert_eq!(sent(40000.0), sent(1.0) + 2 * CHUNK_BYTES);
}

#[test]
fn a_store_sums_a_round_without_overflow_with_or_without_compression() {
    for (job, len) in jobs() {
        for compression in [Compression::none(), Compression::top_k(0.1)] {
            job.with_store(StoreType::DistSync, |kv| {
                kv.init(0, &halves(len, 0.0, 0.0))?;
                kv.set_optimizer(scaled_sgd())?;
                kv.set_gradient_compression(compression)?;
                kv.push(0, &halves(len, 0.0, 40000.0))?;
                assert!(pulled::<f16>(kv, 0, len)? == halves(len, 0.0, -156.25), "{job:?}");
                Ok(())
            });
        }
    }
}

/// Makes two pushes from three devices, by the two ways that a push can take.
fn push_from_devices(kv: &KVStore, len: usize, compression: Compression) -> Vec<f16> {
    let mut weights = halves(len, 0.0, 0.0);
    kv.init(0, &weights).unwrap();
    kv.set_optimizer(scaled_sgd()).unwrap();
    kv.set_gradient_compression(compression).unwrap();
    let devices = vec![halves(len, 0.0, 32768.0); 3];
    kv.push(0, &devices).unwrap();
    kv.pushpull(0, &devices, &mut weights).unwrap();
    kv.barrier().and_then(|()| pulled(kv, 0, len)).unwrap()
}

#[test]
fn a_store_sums_a_workers_devices_without_overflow() {
    for compression in [Compression::none(), Compression::top_k(0.1)] {
        for (job, len) in jobs() {
            for store_type in [StoreType::DistSync, StoreType::DistAsync] {
                let is_refused = store_type == StoreType::DistAsync && job.on_loss != OnLoss::Stop;
                if is_refused && compression != Compression::none() {
                    continue;
                }
                let all =
                    job.with_store(store_type, |kv| Ok(push_from_devices(kv, len, compression)));
                assert!(all == vec![halves(len, 0.0, -768.0); 4], "{job:?}, {store_type}");
            }
        }
        let bps = Runtime::start(Config::new()).unwrap();
        let kv = KVStore::new(&bps, StoreType::Local).unwrap();
        assert!(push_from_devices(&kv, LEN, compression) == halves(LEN, 0.0, -192.0));
    }
}

#[test]
fn a_store_sums_rows_without_overflow() {
    for job in layouts() {
        for store_type in [StoreType::DistSync, StoreType::DistAsync] {
            job.with_store(store_type, |kv| {
                kv.init(0, &[f16::ZERO; 3 * 50])?;
                kv.set_optimizer(scaled_sgd())?;
                let row = |value: f32| [f16::from_f32(value); 50];
                let rows = [row(32768.0), row(1024.0), row(32768.0)].concat();
                kv.push(0, RowSparse::new(&[1, 2, 1], 50, &rows))?;
                kv.barrier()?;
                let expected = [row(0.0), row(-256.0), row(-4.0)].concat();
                assert!(pulled::<f16>(kv, 0, 150)? == expected, "{job:?}, {store_type}");
                Ok(())
            });
        }
    }
}
