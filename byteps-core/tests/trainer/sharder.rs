//! The sharder.

use byteps_core::Sharder;

use crate::toy::job;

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
