//! How a `Sharder` splits a data set, and the check that all ranks split it alike.

use byteps_core::{ErrorKind, Result, Runtime, Sharder};

use crate::modes::{MODES, start};
use crate::toy::{assert_error, job, scalar, verdict};

#[test]
fn shares_interleave_into_one_process_shuffle_of_every_sample() {
    let lengths = [0, 1, 2, 7, 100];
    let shares =
        |size| job(size, |bps| Ok(lengths.map(|len| Sharder::new(&bps, len).seed(5).shuffled(3))));
    let alone = shares(1).remove(0);
    for size in [2, 3] {
        let shares = shares(size);
        for (case, len) in lengths.into_iter().enumerate() {
            assert_eq!(shares.iter().map(|own| own[case].len()).sum::<usize>(), len);
            let mut dealt: Vec<_> = (0..len).map(|at| shares[at % size][case][at / size]).collect();
            assert_eq!(dealt, alone[case]);
            dealt.sort();
            assert!(dealt.into_iter().eq(0..len), "{len} samples on {size} ranks");
        }
    }
}

#[test]
fn shuffles_depend_on_the_seed_and_the_epoch_and_favour_no_order() {
    job(1, |bps| {
        let shuffle = |len, seed, epoch| Sharder::new(&bps, len).seed(seed).shuffled(epoch);
        assert_ne!(shuffle(50, 0, 1), shuffle(50, 1, 0));
        assert_ne!(shuffle(50, 0, 1), shuffle(50, 1, 1));

        let mut counts = std::collections::HashMap::new();
        (0..6000).for_each(|epoch| *counts.entry(shuffle(3, 0, epoch)).or_insert(0) += 1);
        assert!(counts.values().all(|count| (880..1120).contains(count)), "{counts:?}");
        Ok(())
    });
}

/// Trains for two epochs on the shares of each epoch's sharder.
fn train(bps: &Runtime, mode: &str, sharder: impl Fn(usize) -> Sharder) -> Result<()> {
    let mut trainer = start(bps, scalar(0.0), mode)?;
    for epoch in 0..2 {
        for batch in sharder(epoch).shuffled(epoch).chunks(4) {
            trainer.wait_all()?;
            trainer.step(scalar(1.0).0, batch.len())?;
        }
        trainer.finish_epoch()?;
    }
    trainer.finish_training()
}

#[test]
fn seeds_that_differ_between_ranks_end_the_job_in_every_mode() {
    for mode in MODES {
        let error = verdict(2, |bps| {
            train(&bps, mode, |_| Sharder::new(&bps, 40).seed(u64::MAX - bps.rank() as u64))
        });
        let phrases = [
            "rank 0 shares out 40 samples shuffled with seed 18446744073709551615",
            "rank 1 40 samples shuffled with seed 18446744073709551614",
        ];
        assert_error(&error, ErrorKind::Mismatch, &phrases);
    }
}

#[test]
fn so_do_other_lengths_other_settings_and_seeds_that_differ_only_later() {
    type SharderOfEpoch = fn(&Runtime, usize) -> Sharder;
    let cases: [(SharderOfEpoch, &str); 3] = [
        (|bps, _| Sharder::new(bps, 41), "rank 2 41 samples"),
        (|bps, _| Sharder::new(bps, 40).equal_shares(), "with equal_shares"),
        (|bps, epoch| Sharder::new(bps, 40).seed(9 * epoch as u64), "seed 9"),
    ];
    for (odd, phrase) in cases {
        let error = verdict(3, |bps| {
            let usual = |epoch| Sharder::new(&bps, 40).seed(epoch as u64);
            train(&bps, "ranks", |e| if bps.rank() == 2 { odd(&bps, e) } else { usual(e) })
        });
        assert_error(&error, ErrorKind::Mismatch, &[phrase]);
    }
}

#[test]
fn ranks_may_cycle_at_their_own_pace_and_one_may_evaluate_alone() {
    for mode in MODES {
        job(2, |bps| {
            let mut trainer = start(&bps, scalar(0.0), mode)?;
            if bps.rank() == 0 {
                assert_eq!(Sharder::new(&bps, 7).in_order(), [0, 2, 4, 6]);
            }
            // Rank 0 has three samples in each pass, and rank 1 has two.
            let passes = (0..).flat_map(|at| Sharder::new(&bps, 5).seed(at as u64).shuffled(at));
            for _ in passes.take(200) {
                trainer.wait_all()?;
                trainer.step(scalar(1.0).0, 1)?;
            }
            trainer.finish_training()?;
            assert_eq!(trainer.steps(), 200);
            Ok(())
        });
    }
}

#[test]
fn the_comparison_adds_no_operation_to_a_usual_step() {
    job(2, |bps| {
        let mut trainer = start(&bps, scalar(0.0), "ranks")?;
        // This leaves the ranks with different records, which are compared in the first step.
        if bps.rank() == 0 {
            assert_eq!(Sharder::new(&bps, 3).in_order(), [0, 2]);
        }
        let mut operations = Vec::new();
        for epoch in 0..5 {
            trainer.step(scalar(1.0).0, Sharder::new(&bps, 8).shuffled(epoch).len())?;
            operations.push(bps.statistics().operations);
        }
        // Each step has two operations: the gradient's and the control tensor's.
        assert!(operations.windows(2).all(|pair| pair[1] - pair[0] == 2), "{operations:?}");
        Ok(())
    });
}
