//! The statistics that a rank keeps of its own work.

use std::time::Duration;

use byteps_core::{Config, Op, Runtime, Statistics};

use crate::job::*;

const BYTES: u64 = 8 << 20;

fn after_one_sum(job: Job) -> Vec<Statistics> {
    job.run(|bps| {
        bps.push_pull("x", &mut vec![1_u8; BYTES as usize], Op::Sum).unwrap();
        bps.shutdown().unwrap();
        bps.statistics()
    })
}

fn stages_used(statistics: &Statistics) -> Vec<&str> {
    statistics.stages.iter().filter(|stage| !stage.1.is_zero()).map(|stage| stage.0).collect()
}

#[test]
fn bytes_and_stages_are_those_of_the_route() {
    for statistics in after_one_sum(ONE_HOST) {
        assert_eq!((statistics.operations, statistics.bytes), (1, BYTES));
        assert_eq!((statistics.copied_bytes, statistics.sent_bytes), (BYTES * 3 / 2, 0));
        assert_eq!(stages_used(&statistics), ["COORDINATE_REDUCE", "REDUCE", "BROADCAST"]);
        assert!(statistics.stages.iter().all(|stage| stage.1 <= statistics.elapsed));
        assert!(!statistics.blocked.is_zero() && statistics.blocked <= statistics.elapsed);
    }
    let ranks = after_one_sum(Job { lanes: &[3], ..FOUR_HOSTS });
    // Only the totals agree, since an owner that is kept waiting sends one more header for each
    // chunk to say so.
    let total = |bytes: fn(&Statistics) -> u64| ranks.iter().map(bytes).sum::<u64>();
    assert_eq!(total(|rank| rank.sent_bytes), total(|rank| rank.received_bytes));
    for statistics in ranks {
        let payloads = BYTES * 3 / 2;
        for bytes in [statistics.sent_bytes, statistics.received_bytes] {
            assert!((payloads..payloads + payloads / 500).contains(&bytes), "{statistics}");
        }
        assert_eq!((statistics.copied_bytes, statistics.lanes), (0, 3));
        assert_eq!(stages_used(&statistics), ["PUSH", "PULL"]);
        assert!(statistics.to_string().contains("; time in PUSH "), "{statistics}");
    }
}

#[test]
fn every_rank_can_name_the_one_that_is_late() {
    for route in ROUTES {
        for late in [0, 3] {
            route.run(|bps| {
                let mut gradients = vec![vec![1.0_f32; 30_000]; 8];
                for _ in 0..8 {
                    if bps.rank() == late {
                        std::thread::sleep(Duration::from_millis(50));
                    }
                    let mut batch = bps.batch();
                    for (gradient, name) in gradients.iter_mut().zip(0..) {
                        batch.push_pull(&name.to_string(), gradient, Op::Max).unwrap();
                    }
                    batch.run().unwrap();
                }
                let statistics = bps.statistics();
                assert!(statistics.time_last.iter().sum::<Duration>() <= statistics.elapsed);
                assert_eq!(statistics.usually_last().unwrap().0, late, "{route:?}: {statistics:?}");
                assert!(statistics.to_string().contains(&format!("rank {late} was usually last")));
            });
        }
    }
}

/// A slow rank is named as the straggler. The rank that comes last to the quick calls after it has
/// kept no one waiting.
#[test]
fn a_long_wait_outweighs_many_short_ones() {
    for route in ROUTES {
        route.run(|bps| {
            for _ in 0..4 {
                if bps.rank() == 2 {
                    std::thread::sleep(Duration::from_millis(300));
                }
                (0..10).for_each(|_| bps.barrier().unwrap());
            }
            let statistics = bps.statistics();
            let named = statistics.usually_last().unwrap().0;
            assert!(named == 2 || bps.rank() == 2, "{route:?}: {statistics:?}");
        });
    }
}

#[test]
fn waits_under_way_count_as_blocked_and_only_once() {
    ONE_HOST.run(|bps| {
        std::thread::scope(|scope| {
            if bps.rank() == 0 {
                for name in ["a", "b", "c"] {
                    let bps = bps.namespace(name);
                    scope.spawn(move || bps.barrier().unwrap());
                }
                while bps.statistics().blocked < Duration::from_millis(100) {
                    std::thread::sleep(Duration::from_millis(10));
                }
                return bps.barrier().unwrap();
            }
            bps.barrier().unwrap();
            ["a", "b", "c"].iter().for_each(|name| bps.namespace(name).barrier().unwrap());
        });
        let statistics = bps.statistics();
        assert!(statistics.blocked <= statistics.elapsed, "{statistics}");
    });
}

#[test]
fn all_ranks_take_one_chunk_size_from_the_link() {
    let apart = |rank: usize, config: Config| config.host_id(rank.to_string());
    let sizes = Runtime::threads_with(3, apart, |bps| {
        let mut values = vec![1_i32; 300_000];
        bps.push_pull("x", &mut values, Op::Sum).unwrap();
        assert_eq!(values, [3; 300_000]);
        bps.statistics().chunk_bytes
    })
    .unwrap();
    assert!((16 << 10..=256 << 10).contains(&sizes[0]) && sizes == [sizes[0]; 3], "{sizes:?}");
}
