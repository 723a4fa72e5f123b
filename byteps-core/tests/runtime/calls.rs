//! The ways to call: blocking, in batches, asynchronous, from several threads, and wrongly.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use byteps_core::{Config, ErrorKind, Op, Runtime};

use crate::job::*;

#[test]
fn ranks_know_their_place() {
    let places = Job { servers: 2, ..INTERLEAVED }.run(|bps| {
        assert_eq!((bps.size(), bps.hosts(), bps.servers()), (7, 3, 2));
        (bps.local_rank(), bps.local_size())
    });
    assert_eq!(places, [(0, 4), (0, 2), (1, 4), (0, 1), (1, 2), (2, 4), (3, 4)]);
}

#[test]
fn with_no_launcher_a_job_has_one_rank() {
    let bps = Runtime::start(Config::new()).unwrap();
    let mut values = [1.5_f32, -2.0];
    let outcome = bps.push_pull("values", &mut values, Op::Average.weight(3.0)).unwrap();
    assert_eq!((values, outcome.weight(), outcome.contributors()), ([1.5, -2.0], 3.0, 1));
    assert_eq!(bps.all_gather("ranks", &[bps.rank() as i32, bps.size() as i32]), Ok(vec![0, 1]));
    assert_eq!(bps.broadcast_async("one", 7_u8, 0).unwrap().wait().unwrap().0, 7);
    bps.shutdown().unwrap();
    assert_eq!(bps.barrier().unwrap_err().kind(), ErrorKind::ShutDown);
}

#[test]
fn no_rank_passes_a_barrier_before_all_have_come() {
    for route in ROUTES {
        let arrived = AtomicUsize::new(0);
        route.run(|bps| {
            for round in 1..=200 {
                arrived.fetch_add(1, SeqCst);
                bps.barrier().unwrap();
                assert!(arrived.load(SeqCst) >= 4 * round);
            }
        });
    }
}

#[test]
fn a_batch_meets_single_calls_and_other_orders() {
    for route in ROUTES {
        route.run(|bps| {
            let (mut first, mut second, mut copied) =
                (vec![1_i32; 50_000], [2_i32], bps.rank() as u8);
            if bps.rank() == 0 {
                bps.broadcast("copied", &mut copied, 2).unwrap();
                bps.push_pull("twice", &mut first, Op::Sum).unwrap();
                bps.push_pull("twice", &mut second, Op::Sum).unwrap();
            } else {
                let mut batch = bps.batch();
                batch.push_pull("twice", &mut first, Op::Sum).unwrap();
                batch.push_pull("twice", &mut second, Op::Sum).unwrap();
                batch.broadcast("copied", &mut copied, 2).unwrap();
                let outcomes = batch.run().unwrap();
                assert_eq!(Vec::from_iter(outcomes.iter().map(|o| o.contributors())), [4, 4, 1]);
            }
            assert_eq!((first, second, copied), (vec![4; 50_000], [8], 2));
            assert_eq!(bps.batch().run(), Ok(vec![]));
        });
    }
}

#[test]
fn awaited_operations_finish_with_no_caller_driving() {
    for route in ROUTES {
        route.run(|bps| {
            pollster::block_on(async {
                for round in 0..50 {
                    let sum = bps.push_pull_async("sum", vec![round; 40_000], Op::Sum).unwrap();
                    let ranks = bps.all_gather_async("ranks", &[bps.rank() as u8]).unwrap();
                    bps.barrier_async().unwrap().await.unwrap();
                    assert_eq!(ranks.await.unwrap().0, [0, 1, 2, 3]);
                    assert_eq!(sum.await.unwrap().0, vec![4 * round; 40_000]);
                }
            });
        });
    }
}

#[test]
fn a_dropped_or_forgotten_handle_still_contributes() {
    for route in ROUTES {
        route.run(|bps| {
            let pending = bps.push_pull_async("sum", [1_i64; 20_000], Op::Sum).unwrap();
            match bps.rank() {
                0 => drop(pending),
                1 => std::mem::forget(pending),
                _ => assert!(pending.wait().unwrap().0 == [4; 20_000]),
            }
            bps.shutdown().unwrap();
        });
    }
}

#[test]
fn threads_of_one_rank_take_turns_driving() {
    for route in ROUTES {
        route.run(|bps| {
            let work = |thread: i32| {
                let own = bps.namespace(&thread.to_string());
                for round in 0..150 {
                    let mut values = vec![thread + round; 1 + (round as usize % 3) * 20_000];
                    if (round + bps.rank() as i32) % 3 == 0 {
                        values =
                            own.push_pull_async("x", values, Op::Sum).unwrap().wait().unwrap().0;
                    } else {
                        own.push_pull("x", &mut values, Op::Sum).unwrap();
                    }
                    assert!(values.iter().all(|&value| value == 4 * (thread + round)));
                }
            };
            thread::scope(|scope| {
                (0..3).for_each(|thread| drop(scope.spawn(move || work(thread))))
            });
        });
    }
}

#[test]
fn namespaces_keep_equal_looking_names_apart() {
    TWO_BY_TWO.run(|bps| {
        let (a, nested, dotted) =
            (bps.namespace("a"), bps.namespace("a").namespace("b"), bps.namespace("a.b"));
        let mut calls =
            vec![(1, &bps, "a.b.c"), (2, &a, "b.c"), (3, &nested, "c"), (4, &dotted, "c")];
        calls.rotate_left(bps.rank());
        let submit = |(value, space, name): (i32, &Runtime, _)| {
            (value, space.push_pull_async(name, value, Op::Sum))
        };
        for (value, pending) in Vec::from_iter(calls.into_iter().map(submit)) {
            assert_eq!(pending.unwrap().wait().unwrap().0, 4 * value);
        }
    });
}

#[test]
fn a_refused_argument_sends_nothing_and_the_job_goes_on() {
    let sums = Runtime::threads(2, |bps| {
        let mut value = 1.0_f32;
        if bps.rank() == 0 {
            let weights = [-1.0, f64::NAN, f64::INFINITY, 1e-300];
            let mut errors = weights
                .map(|w| bps.push_pull("x", &mut value, Op::Average.weight(w)).unwrap_err())
                .to_vec();
            errors.push(bps.broadcast("x", &mut value, 2).unwrap_err());
            assert!(errors.iter().all(|error| error.to_string().contains("\"x\"")), "{errors:?}");
            errors.push(bps.push_pull("", &mut value, Op::Sum).unwrap_err());
            assert!(errors.iter().all(|error| error.kind() == ErrorKind::Input), "{errors:?}");
        }
        bps.push_pull("x", &mut value, Op::Sum).map(|_| value)
    });
    assert_eq!(sums, Ok(vec![Ok(2.0), Ok(2.0)]));
}
