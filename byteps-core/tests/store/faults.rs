//! What goes wrong in MXNet's store, and what happens here. Its trainers' faults are among the
//! trainer's tests, and its misplaced rows in `rows`.

use std::io::{BufRead, BufReader};
use std::sync::Barrier;

use byteps_core::ErrorKind::{Input, Mismatch, PeerLost};
use byteps_core::{InPlace, KVStore, Result, RowSparse, Sgd, StoreType};

use crate::processes::{Processes, as_member};
use crate::support::*;

const SYNC: StoreType = StoreType::DistSync;
const TYPES: [StoreType; 3] = [StoreType::Local, SYNC, StoreType::DistAsync];

#[test]
fn keys_initialised_in_different_orders_are_matched_by_name() {
    for job in layouts() {
        job.with_store(SYNC, |kv| {
            let mut keys = [("a", 1), ("b", 2), ("c", 3)];
            keys.rotate_left(kv.rank() % 3);
            kv.init(keys[0].0, &[0; 20])?;
            assert_fails(pulled::<i32>(kv, keys[0].0, 20), Input, &["different keys"]);
            kv.init_all(keys[1..].iter().map(|key| (key.0, &[0; 20])))?;
            kv.push_all(keys.iter().map(|key| key.0).zip(&keys.map(|key| [key.1; 20])))?;
            keys.into_iter().try_for_each(|(key, value)| {
                pulled::<i32>(kv, key, 20).map(|got| assert_eq!(got, [4 * value; 20]))
            })
        });
    }
}

#[test]
fn two_pushes_of_one_worker_are_two_rounds() {
    for job in [PAIR, TWO_HOSTS] {
        let pushed = Barrier::new(2);
        job.with_store(SYNC, |kv| {
            kv.init(3, &[0])?;
            let start = || {
                Ok([kv.pushpull_async(3, &[1 + kv.rank() as i32])?, kv.pushpull_async(3, &[10])?])
            };
            let early: Option<Result<_>> = (kv.rank() == 0).then(start);
            // This rank's requests are behind its pushes on every link.
            kv.init("later", &[0])?;
            assert!(early.iter().flatten().flatten().all(|pull| !pull.is_done()));
            pushed.wait();
            let mut sums = [0; 2];
            early
                .unwrap_or_else(start)?
                .iter()
                .zip(&mut sums)
                .try_for_each(|(pull, sum)| pull.wait(sum))?;
            assert_eq!(sums, [3, 20]);
            Ok(())
        });
    }
}

#[test]
fn a_round_that_can_never_end_is_a_verdict_at_a_barrier_or_at_the_end() {
    let uneven = |kv: &KVStore| {
        kv.init_all([("even", &[0]), ("w", &[0])])?;
        (0..2 * kv.rank()).try_for_each(|_| kv.push("w", &[1]))
    };
    for job in [PAIR, TWO_HOSTS] {
        job.with_store(SYNC, |kv| {
            uneven(kv)?;
            Ok(assert_fails(kv.barrier(), Mismatch, &["pushed key 'w' from 0 to 2 times"]))
        });
        job.run(|bps| {
            let ended = uneven(&KVStore::new(&bps, SYNC).unwrap()).and_then(|()| bps.shutdown());
            assert_eq!(assert_fails(ended, PeerLost, &["'w'"]).culprit(), Some(0));
        });
    }
}

#[test]
fn inputs_are_left_alone() {
    for store_type in TYPES {
        PAIR.with_store(store_type, |kv| {
            let (mut input, mut output) = ([1_f32, 2.0], [0_f32; 2]);
            kv.init(3, &mut input)?;
            kv.set_optimizer(adder())?;
            kv.pushpull(3, &mut input, &mut output)?;
            kv.push(3, &mut input)?;
            kv.pull(3, &mut output)?;
            assert!(input == [1.0, 2.0] && output[0] >= 3.0);
            Ok(())
        });
    }
}

#[test]
fn an_asynchronous_push_needs_an_optimizer() {
    PAIR.with_store(StoreType::DistAsync, |kv| {
        kv.init(3, &[1_f32])?;
        assert_fails(kv.push(3, &[1_f32]), Input, &["key 3", "set_optimizer"]);
        assert_fails(kv.pushpull(3, InPlace, &mut 1_f32), Input, &["set_optimizer"]);
        assert_fails(kv.set_learning_rate(0.1), Input, &["set_optimizer"]);
        kv.barrier().and_then(|()| pulled::<f32>(kv, 3, 1)).map(|got| assert_eq!(got, [1.0]))
    });
}

#[test]
fn a_key_is_initialised_exactly_once() {
    for store_type in TYPES {
        PAIR.with_store(store_type, |kv| {
            for key in [byteps_core::StoreKey::from(3), "w\n".into()] {
                let shown = key.to_string();
                assert_fails(kv.push(key.clone(), &[1]), Input, &[&shown, "init it first"]);
                assert_fails(pulled::<i32>(kv, key.clone(), 1), Input, &["init it first"]);
                kv.init(key.clone(), &[5])?;
                let error = assert_fails(kv.init(key.clone(), &[6]), Input, &["exists already"]);
                assert!(!error.to_string().contains('\n'));
                assert_eq!(pulled::<i32>(kv, key, 1)?, [5]);
            }
            assert_fails(kv.init("x".repeat(5000), &[1]), Input, &["4096"]);
            kv.barrier()
        });
    }
}

#[test]
fn a_wrong_size_or_type_is_an_error_on_every_rank_and_changes_nothing() {
    type Bad = fn(&KVStore) -> Result<()>;
    let cases: [(Bad, &str); 7] = [
        (|kv| kv.push(3, &[1_f32; 29]), "has 29 elements of f32, not 30 elements of f32"),
        (|kv| kv.push(3, &[1_i32; 30]), "has 30 elements of i32"),
        (|kv| kv.push(3, [&[1_f32; 30][..], &[1_f32; 31]]), "has 31"),
        (|kv| kv.push(3, Vec::<&[f32]>::new()), "no value"),
        (|kv| kv.push(3, InPlace), "InPlace"),
        (|kv| kv.pushpull(3, &[1_f32; 29], &mut [0_f32; 30]), "has 29"),
        (|kv| kv.pushpull(3, &[1_f32; 30], &mut [0_f64; 30]), "an output of 30 elements of f64"),
    ];
    for (job, store_type) in layouts().map(|job| (job, SYNC)).chain(TYPES.map(|kind| (PAIR, kind)))
    {
        job.with_store(store_type, |kv| {
            kv.init(3, &[5_f32; 30])?;
            kv.set_optimizer(adder())?;
            for (bad, phrase) in cases {
                assert_fails(bad(kv), Input, &["key 3", phrase]);
                // If only one rank is wrong, the others get an error too, whichever call they push
                // with.
                let skipped = match kv.rank() {
                    _ if store_type != SYNC => continue,
                    0 => kv.pushpull(3, &[1_f32; 30], &mut [0_f32; 30]),
                    1 => bad(kv),
                    _ => kv.push(3, &[1_f32; 30]).and_then(|()| kv.pull(3, &mut [0_f32; 30])),
                };
                assert_fails(skipped, Input, &[if kv.rank() == 1 { phrase } else { "skipped" }]);
            }
            assert_fails(pulled::<f32>(kv, 3, 31), Input, &["an output of 31"]);
            assert_eq!(pulled::<f32>(kv, 3, 30)?, [5.0; 30]);
            kv.barrier().and_then(|()| kv.push(3, &[1_f32; 30])).and_then(|()| kv.barrier())?;
            pulled::<f32>(kv, 3, 30).map(|got| assert_eq!(got, [5.0 + kv.num_workers() as f32; 30]))
        });
    }
}

#[test]
fn a_skipped_round_is_reported_by_a_barrier_too() {
    PAIR.with_store(SYNC, |kv| {
        kv.init(3, &[0; 2])?;
        let pushed = kv.push(3, &[1, 1][kv.rank()..]);
        // Neither a pull that is dropped, nor one that is refused, hides the skipped round.
        drop(kv.pull_async(3)?);
        assert_fails(pulled::<i32>(kv, 3, 5), Input, &["an output of 5"]);
        kv.push(3, &[2, 2])?;
        assert_fails(pushed.and(kv.barrier()), Input, &["key 3"]);
        pulled::<i32>(kv, 3, 2).map(|got| assert_eq!(got, [4, 4]))
    });
}

#[test]
fn an_init_with_different_sizes_or_types_fails() {
    for job in layouts() {
        for store_type in [SYNC, StoreType::DistAsync] {
            job.with_store(store_type, |kv| {
                let value = vec![0_f32; if kv.rank() == 3 { 7 } else { 600 }];
                Ok(assert_fails(
                    kv.init(3, &value),
                    Mismatch,
                    &["init", "of 7 x f32", "of 600 x f32"],
                ))
            });
        }
    }
    PAIR.with_store(SYNC, |kv| {
        let init = if kv.rank() == 0 { kv.init(3, &[0_f32]) } else { kv.init(3, &[0_i32]) };
        Ok(assert_fails(init, Mismatch, &["1 x i32"]))
    });
}

#[test]
fn workers_that_disagree_get_a_verdict_that_says_about_what() {
    type Work = fn(&KVStore) -> Result<()>;
    let cases: [(Work, &str); 5] = [
        (|kv| kv.set_optimizer(Sgd::new(kv.rank() as f64)), "different optimizers"),
        (
            |kv| if kv.rank() == 0 { kv.barrier() } else { kv.init(4, &[0]) },
            "some in init and some in barrier",
        ),
        (|kv| kv.init(4 + kv.rank(), &[0]).and_then(|()| kv.barrier()), "different keys"),
        (
            |kv| {
                kv.set_learning_rate(kv.rank() as f64)
                    .and_then(|()| kv.pushpull(3, InPlace, &mut 0_f32))
            },
            "different learning rates",
        ),
        (
            |kv| match kv.rank() {
                0 => kv.pushpull(3, InPlace, &mut 0_f32),
                _ => kv.pushpull(3, RowSparse::new(&[0], 1, &[0_f32]), &mut 0_f32),
            },
            "push of rows",
        ),
    ];
    for job in pairs() {
        for (work, phrase) in cases {
            job.with_store(SYNC, |kv| {
                let begun = kv.init(3, &[0_f32]).and_then(|()| kv.set_optimizer(Sgd::new(0.1)));
                Ok(assert_fails(begun.and_then(|()| work(kv)), Mismatch, &[phrase]))
            });
        }
        job.run(|bps| {
            let kv = KVStore::new(&bps, [SYNC, StoreType::DistAsync][bps.rank()]).unwrap();
            assert_fails(kv.init(3, &[0]), Mismatch, &["different types"]);
        });
    }
}

#[test]
fn a_worker_or_server_that_dies_is_named_to_all_that_wait() {
    as_member(|bps, store_type| {
        let kv = KVStore::new(bps, store_type.parse::<StoreType>().unwrap()).unwrap();
        let mut value = vec![0_f32; 10_000];
        kv.init(3, &value).and_then(|()| kv.set_optimizer(adder())).unwrap();
        kv.pushpull(3, InPlace, &mut value).and_then(|()| kv.barrier()).unwrap();
        eprintln!("running");
        let error = (0..).find_map(|_| kv.pushpull(3, InPlace, &mut value).err()).unwrap();
        eprintln!("{:?}: {error}", error.kind());
    });
    for store_type in ["dist_sync", "dist_async"] {
        for (victim, name) in [(1, "rank 1"), (3, "server 0")] {
            let mut job = Processes::start(&[0, 0, 1], 1, 1024, store_type);
            for rank in &mut job.members[..3] {
                BufReader::with_capacity(1, rank.stderr.as_mut().unwrap())
                    .read_line(&mut String::new())
                    .unwrap();
            }
            job.members[victim].kill().unwrap();
            let ended = job.wait();
            for (_, log) in [&ended[0], &ended[2]] {
                assert!(log.contains(&format!("PeerLost: {name} (")), "{log}");
            }
        }
    }
}
