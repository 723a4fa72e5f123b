//! Row-sparse pushes and pulls.

use byteps_core::ErrorKind::Input;
use byteps_core::{
    Adam, KVStore, OnLoss, Optimizer, Result, RowSparse, Runtime, Sgd, StoreType, f16,
};

use crate::job::{FOUR_HOSTS, Job, TWO_BY_TWO};
use crate::support::*;

#[test]
fn without_an_optimizer_the_sum_is_stored_and_other_rows_become_zero() {
    for job in layouts() {
        job.with_store(StoreType::DistSync, |kv| {
            kv.init(3, &[9_f32; 30 * 3])?;
            kv.push(3, RowSparse::new(&[29, kv.rank(), 29], 3, &[1_f32, 2.0, 3.0].repeat(3)))?;
            let times = |row| if row == 29 { 8.0 } else { f32::from(row < 4) };
            let want = (0..30).flat_map(|row| [1.0, 2.0, 3.0].map(|value| value * times(row)));
            assert_eq!(pulled::<f32>(kv, 3, 90)?, Vec::from_iter(want));
            assert_eq!(kv.row_sparse_pull(3, &[], 3, &mut [0_f32; 0])?, [0; 0]);
            Ok(())
        });
    }
}

/// Some rows of 40, which may repeat, and 7 whole numbers for each.
fn some_rows(seed: usize) -> (Vec<usize>, Vec<f32>) {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let rows: Vec<_> = (0..random.usize(..12)).map(|_| random.usize(..40)).collect();
    let values = (0..7 * rows.len()).map(|_| f32::from(random.i8(-9..9))).collect();
    (rows, values)
}

#[test]
fn rows_that_span_chunks_match_a_lazy_update_worked_out_by_hand() {
    let (mut weights, mut momentum) = (noise(0, 280), vec![0_f32; 280]);
    for step in 0..8 {
        let mut sums = vec![None; 280];
        for (rows, values) in (0..4).map(|rank| some_rows(4 * step + rank)) {
            let places = rows.iter().flat_map(|row| 7 * row..7 * row + 7);
            places.zip(values).for_each(|(at, value)| *sums[at].get_or_insert(0.0) += value);
        }
        for (at, sum) in sums.into_iter().enumerate().filter_map(|(at, sum)| Some((at, sum?))) {
            momentum[at] = 0.5 * momentum[at] + (sum + 0.25 * weights[at]);
            weights[at] -= 0.125 * momentum[at];
        }
    }
    for job in layouts() {
        job.with_store(StoreType::DistSync, |kv| {
            kv.init("table", &noise(0, 280))?;
            kv.set_optimizer(Sgd::new(0.125).momentum(0.5).weight_decay(0.25))?;
            for (rows, values) in (0..8).map(|step| some_rows(4 * step + kv.rank())) {
                kv.push("table", RowSparse::new(&rows, 7, &values))?;
            }
            let (asked, mut got) = (some_rows(100 + kv.rank()).0, [0_f32; 84]);
            let rows = kv.row_sparse_pull("table", &asked, 7, &mut got)?;
            assert!(rows.is_sorted_by(|a, b| a < b) && asked.iter().all(|row| rows.contains(row)));
            assert!(
                rows.iter().zip(got.chunks(7)).all(|(row, got)| *got == weights[7 * row..][..7])
            );
            pulled::<f32>(kv, "table", 280).map(|got| assert_eq!(got, weights))
        });
    }
}

#[test]
fn pushes_of_rows_and_of_everything_share_one_count_of_updates() {
    let train = |kv: &KVStore, by_rows: fn(usize) -> bool| -> Result<Vec<f16>> {
        let (key, all) = (format!("{:?}", [0, 1].map(by_rows)), Vec::from_iter(0..40));
        let narrow = |seed| Vec::from_iter(noise(seed, 280).into_iter().map(f16::from_f32));
        kv.init(&key, &narrow(0))?;
        kv.set_optimizer_for([&key], Adam::new(0.01))?;
        for step in (0..6).filter(|_| kv.rank() == 0) {
            match by_rows(step) {
                true => kv.push(&key, RowSparse::new(&all, 7, &narrow(step + 1)))?,
                false => kv.push(&key, &narrow(step + 1))?,
            }
        }
        kv.barrier().and_then(|()| pulled(kv, key, 280))
    };
    for job in layouts() {
        job.with_store(StoreType::DistAsync, |kv| {
            assert_eq!(train(kv, |step| step % 2 == 0)?, train(kv, |_| false)?);
            Ok(())
        });
    }
}

#[test]
fn traffic_follows_the_rows_and_not_the_value() {
    let traffic = |bps: &Runtime, store_type, all_rows: usize, rows: usize| -> Result<u64> {
        let (kv, ids) = (
            KVStore::new(bps, store_type)?,
            Vec::from_iter((0..rows).map(|row| row * all_rows / rows)),
        );
        kv.init(0, &vec![0_f32; all_rows * 64])?;
        kv.set_optimizer(Optimizer::mxnet("sgd", &[("momentum", 0.9)])?)?;
        let bytes = || bps.statistics().sent_bytes + bps.statistics().received_bytes;
        let (before, mut values) = (bytes(), vec![1_f32; rows * 64]);
        kv.push(0, RowSparse::new(&ids, 64, &values))?;
        kv.row_sparse_pull(0, &ids, 64, &mut values).and_then(|_| kv.barrier())?;
        Ok(bytes() - before)
    };
    for store_type in [StoreType::DistSync, StoreType::DistAsync] {
        Job { servers: 2, ..TWO_BY_TWO }.run(|bps| {
            for (all_rows, rows) in [(1000, 100), (50_000, 100), (50_000, 1000)] {
                let (moved, payload) =
                    (traffic(&bps, store_type, all_rows, rows).unwrap(), 2 * 256 * rows as u64);
                assert!(
                    (payload..payload + payload / 20 + 3000).contains(&moved),
                    "{moved} for {payload}"
                );
            }
        });
    }
}

#[test]
fn under_a_policy_for_losses_only_the_pushed_rows_travel_too() {
    for store_type in [StoreType::DistSync, StoreType::DistAsync] {
        Job { on_loss: OnLoss::Shrink, ..FOUR_HOSTS }.run(|bps| {
            let kv = KVStore::new(&bps, store_type).unwrap();
            kv.init(0, &vec![0_f32; 5000 * 64]).and_then(|()| kv.set_optimizer(adder())).unwrap();
            let (before, ids) = (bps.statistics().sent_bytes, Vec::from_iter(0..100));
            kv.push(0, RowSparse::new(&ids, 64, &[1_f32; 100 * 64])).unwrap();
            kv.barrier().unwrap();
            // They go to the three other ranks, or to two owners.
            let sent = bps.statistics().sent_bytes - before;
            assert!(sent < 3 * 100 * (256 + 12) + 3000, "{sent} bytes");
            kv.barrier().unwrap();
            assert_eq!(pulled::<f32>(&kv, 0, 5000 * 64).unwrap()[6399..6401], [4.0, 0.0]);
            kv.barrier().unwrap();
        });
    }
}

#[test]
fn rows_that_do_not_fit_are_refused_and_their_round_is_skipped() {
    for job in layouts() {
        job.with_store(StoreType::DistSync, |kv| {
            kv.init_all([(3, &[5_f32; 30])])?;
            let cases = [
                (10, 3, "row 10, but there are 10"),
                (0, 4, "has 3 elements"),
                (usize::MAX, 3, "row"),
            ];
            for (row, row_len, phrase) in cases {
                let (row, row_len) = if kv.rank() == 2 { (row, row_len) } else { (9, 3) };
                let result =
                    kv.pushpull(3, RowSparse::new(&[row], row_len, &[1_f32; 3]), &mut [0_f32; 30]);
                assert_fails(result, Input, &[if kv.rank() == 2 { phrase } else { "skipped" }]);
            }
            assert_fails(kv.push(3, RowSparse::new(&[0], 0, &[0_f32; 0])), Input, &["rows of 0"]);
            assert_fails(kv.row_sparse_pull(3, &[0], 7, &mut [0_f32; 7]), Input, &["rows of 7"]);
            assert_fails(
                kv.row_sparse_pull(3, &[0, 1], 3, &mut [0_f32; 5]),
                Input,
                &["an output of 5"],
            );
            kv.init("empty", &[0_f32; 0])?;
            assert_fails(
                kv.push("empty", RowSparse::new(&[], 1 << 62, &[0_f32; 0])),
                Input,
                &["rows of"],
            );
            assert_fails(kv.init(4, RowSparse::new(&[0], 1, &[0_f32])), Input, &["whole value"]);
            pulled::<f32>(kv, 3, 30).map(|got| assert_eq!(got, [5.0; 30]))
        });
    }
}
