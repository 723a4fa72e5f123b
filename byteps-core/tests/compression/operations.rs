//! A compressed `push_pull`.

use byteps_core::{Compression, Config, Element, Op, Reduction, Runtime, bf16, f16};

use crate::job::*;
use crate::support::{TWO_HOSTS, noise};
use crate::*;

fn reduced(bps: &Runtime, name: &str, mut values: Vec<f32>, how: Reduction) -> Vec<f32> {
    bps.push_pull(name, &mut values, how).unwrap();
    values
}

fn sum_of_noise(ranks: usize, round: usize, weight: impl Fn(usize) -> f32) -> Vec<f32> {
    let mut sum = vec![0.0; LEN];
    (0..ranks).for_each(|rank| add(&mut sum, &noise(10 * round + rank, LEN), weight(rank)));
    sum
}

#[test]
fn all_ranks_get_the_same_bits_whatever_the_chunks_servers_lanes_and_order() {
    let run = |job: Job, is_reversed: bool| {
        same(job.run(|bps| {
            let mut all = Vec::new();
            for round in 0..3 {
                let mut texts = Vec::from_iter(CODECS.map(|(text, _)| text));
                texts.extend(["onebit,momentum=0.9", "randomk:0.1,no-feedback"]);
                texts.rotate_left(if is_reversed { 3 + bps.rank() } else { 0 });
                let start = |text| {
                    let how = Op::Average.weight(1.0 + bps.rank() as f64).compression(codec(text));
                    let values = noise(10 * round + bps.rank(), 5 * LEN);
                    (text, bps.push_pull_async(text, values, how).unwrap())
                };
                let started = Vec::from_iter(texts.into_iter().map(start));
                all.extend(
                    started
                        .into_iter()
                        .map(|(text, one)| (round, text, bits(&one.wait().unwrap().0))),
                );
            }
            all.sort();
            all
        }))
    };
    for job in [TWO_BY_TWO, THREE_AND_ONE, FOUR_HOSTS] {
        let want = run(job, false);
        assert!(run(Job { chunk_bytes: 40, servers: 1, credit: Some(1), ..job }, true) == want);
        assert!(
            run(Job { chunk_bytes: 1 << 20, servers: 4, lanes: &[2, 1, 3], ..job }, true) == want
        );
    }
}

#[test]
fn sixteen_bits_round_each_host_and_then_the_sum() {
    let round = |x: f32| f16::from_f32(x).to_f32();
    let got = same(TWO_BY_TWO.run(|bps| {
        reduced(&bps, "x", noise(bps.rank(), LEN), Op::Sum.compression(Compression::f16()))
    }));
    let [a, b, c, d] = [0, 1, 2, 3].map(|rank| noise(rank, LEN));
    assert!((0..LEN).all(|i| got[i] == round(round(a[i] + b[i]) + round(c[i] + d[i]))));
}

#[test]
fn pushes_and_pulls_both_shrink_but_two_bits_pull_whole() {
    Job { servers: 2, ..TWO_HOSTS }.run(|bps| {
        for (text, ratio) in CODECS {
            let before = bps.statistics();
            reduced(&bps, text, noise(bps.rank(), 8 * LEN), Op::Sum.compression(codec(text)));
            let (after, whole) = (bps.statistics(), 32.0 * LEN as f64);
            let out = whole / (after.sent_bytes - before.sent_bytes) as f64;
            let back = whole / (after.received_bytes - before.received_bytes) as f64;
            let want_back = if text.starts_with("2bit") { 0.99 } else { ratio };
            assert!(
                out > ratio && back > want_back && back < 1.2 * want_back,
                "{text}: {out}, {back}"
            );
        }
    });
}

#[test]
fn with_feedback_the_results_add_up_to_all_that_was_given() {
    // Once the input stops, the senders' and the owners' residuals drain.
    let texts = ["f16", "int8", "dithering:7", "natural:7", "onebit", "topk:0.1", "randomk:0.3"];
    Job { servers: 1, ..THREE_AND_ONE }.run(|bps| {
        for text in texts {
            let how = Op::Sum.compression(codec(text).error_feedback(true));
            let (mut got, mut want) = (vec![0.0; LEN], vec![0.0; LEN]);
            for round in 0..60 {
                let values =
                    if round < 3 { noise(10 * round + bps.rank(), LEN) } else { vec![0.0; LEN] };
                add(&mut got, &reduced(&bps, text, values, how), 1.0);
            }
            (0..3).for_each(|round| add(&mut want, &sum_of_noise(4, round, |_| 1.0), 1.0));
            let most = if text == "onebit" { 0.03 } else { 1e-4 };
            assert!(error(&got, &want) < most, "{text}: {}", error(&got, &want));
        }
    });
}

#[test]
fn random_codecs_follow_their_seed_and_are_unbiased_through_the_owner() {
    const ROUNDS: usize = 200;
    TWO_HOSTS.run(|bps| {
        for (text, once) in
            [("randomk:0.5,no-feedback", 1.0), ("dithering:1", 1.4), ("natural:4", 0.6)]
        {
            let draw = |space: &str, seed| {
                let how = Op::Sum.compression(codec(text).seed(seed));
                reduced(&bps.namespace(space), text, noise(bps.rank(), LEN), how)
            };
            assert!(draw("a", 1) == draw("b", 1) && draw("c", 2) != draw("d", 1), "{text}");
            let mut mean = vec![0.0; LEN];
            (0..ROUNDS).for_each(|_| add(&mut mean, &draw("a", 1), 1.0 / ROUNDS as f32));
            let error = error(&mean, &sum_of_noise(2, 0, |_| 1.0));
            assert!(error < 1.1 * once / (ROUNDS as f32).sqrt(), "{text}: {error}");
        }
    });
}

#[test]
fn weights_and_absent_ranks_count_as_without_compression() {
    for job in [TWO_BY_TWO, THREE_AND_ONE, FOUR_HOSTS] {
        job.run(|bps| {
            for (weights, has_data) in [
                ([1e-9, 5e-9, 2e-9, 3e-9], [true; 4]),
                ([1e11, 0.0, 3e11, 0.0], [true; 4]),
                ([0.0, 0.0, 0.0, 2.0], [true; 4]),
                ([1.0, 2.0, 3.0, 4.0], [true, false, false, false]),
                ([1.0; 4], [false; 4]),
            ] {
                let how = Op::Average.weight(weights[bps.rank()]);
                let how = if has_data[bps.rank()] { how } else { how.without_data() };
                let [mut got, mut want] = [(); 2].map(|()| noise(bps.rank(), LEN));
                let outcome =
                    bps.push_pull("x", &mut got, how.compression(Compression::f16())).unwrap();
                let exact = bps.push_pull("x", &mut want, how).unwrap();
                assert_eq!(outcome.contributors(), exact.contributors());
                assert!((outcome.weight() / exact.weight() - 1.0).abs() < 1e-12);
                assert!(error(&got, &want) < 5e-4, "{weights:?} {has_data:?}");
            }
        });
    }
}

#[test]
fn every_floating_type_and_shared_buffers_too() {
    fn check<T: Element + Into<f64>>(bps: &Runtime, of: fn(f32) -> T, top: f32) {
        let mut values = bps.shared::<T>(LEN).unwrap();
        let how = Op::Average.compression(Compression::int8().error_feedback(true));
        for round in 0..3 {
            let given = noise(10 * round + bps.rank(), LEN);
            values.iter_mut().zip(given).for_each(|(to, x)| *to = of(top * x.signum()));
            values[..100].fill(of(top));
            bps.push_pull("x", &mut values, how).unwrap();
            let got = Vec::from_iter(values.iter().map(|&x| (x.into() / f64::from(top)) as f32));
            let mut want = vec![0.0; LEN];
            for rank in 0..4 {
                add(
                    &mut want,
                    &Vec::from_iter(noise(10 * round + rank, LEN).iter().map(|x| x.signum())),
                    0.25,
                );
            }
            want[..100].fill(1.0);
            assert!(error(&got, &want) < 0.02, "{}: {}", T::DTYPE, error(&got, &want));
        }
    }
    TWO_BY_TWO.run(|bps| {
        check(&bps, |x| x, 1.0);
        check(&bps, f64::from, 1.0);
        check(&bps, f16::from_f32, f16::MAX.into());
        check(&bps, bf16::from_f32, 1.0);
        check(&bps, bf16::from_f32, bf16::MAX.into());
    });
}

#[test]
fn small_tensors_one_host_and_a_codec_that_gains_nothing_leave_the_bits_alone() {
    let is_exact = |bps: &Runtime, text: &str, len: usize| {
        let run = |how| reduced(bps, text, noise(bps.rank(), len), how);
        run(Op::Sum.compression(codec(text))) == run(Op::Sum.into())
    };
    ONE_HOST.run(|bps| assert!(CODECS.iter().all(|(text, _)| is_exact(&bps, text, LEN))));
    TWO_BY_TWO.run(|bps| {
        assert!(
            CODECS
                .iter()
                .all(|(text, _)| is_exact(&bps, text, 16_383) && !is_exact(&bps, text, 16_384))
        );
        assert!(is_exact(&bps, "topk:0.9", LEN));
    });
    let apart =
        |rank: usize, config: Config| config.host_id(rank.to_string()).min_compress_bytes(0);
    let any_size =
        |bps| CODECS.iter().all(|(text, _)| is_exact(&bps, text, 0) && !is_exact(&bps, text, 9));
    assert_eq!(Runtime::threads_with(2, apart, any_size).unwrap(), [true; 2]);
}

#[test]
fn momentum_applies_also_where_nothing_is_compressed() {
    let run = |bps: Runtime| {
        for len in [3, LEN] {
            let how = Op::Average.weight(3.0).compression(Compression::f16().momentum(0.5));
            let got = [4.0, 0.0, 8.0].map(|x| same(reduced(&bps, "x", vec![x; len], how)));
            assert_eq!(got, [6.0, 1.0, 12.5]);
        }
    };
    run(Runtime::start(Config::new()).unwrap());
    for job in ROUTES.into_iter().chain([Job { hosts: &[0], ..ONE_HOST }]) {
        job.run(run);
    }
}

#[test]
fn a_new_length_or_setting_under_an_old_name_starts_afresh() {
    Job { chunk_bytes: 16 << 10, servers: 1, ..TWO_BY_TWO }.run(|bps| {
        let first = ("topk:0.01", 9 * LEN);
        let run = |name, (text, len): (&str, usize)| {
            reduced(&bps, name, noise(bps.rank(), len), Op::Sum.compression(codec(text)))
        };
        let want = run("x", first);
        assert_ne!(run("x", first), want);
        for between in [("topk:0.01", LEN), ("onebit", 9 * LEN), ("2bit", 9 * LEN)] {
            run("x", between);
            assert!(run("x", first) == want, "{between:?}");
        }
    });
}

#[test]
fn nan_and_infinity_reach_every_rank_in_their_place_and_are_then_gone() {
    Job { servers: 1, ..THREE_AND_ONE }.run(|bps| {
        for (text, _) in CODECS {
            let how = Op::Average.compression(codec(text).error_feedback(true).momentum(0.5));
            for round in 0..4 {
                let mut values = noise(10 * round + bps.rank(), LEN);
                let odd = [(0, f32::NAN), (5000, f32::INFINITY), (LEN - 1, f32::NEG_INFINITY)];
                let odd = &odd[..if round == 1 { 3 } else { 0 }];
                odd.get(bps.rank().wrapping_sub(1)).inspect(|&&(at, x)| values[at] = x);
                let got = reduced(&bps, text, values, how).into_iter().enumerate();
                let found = got.filter(|(_, x)| !x.is_finite() || x.abs() > 100.0);
                let plain = |(at, x): (usize, f32)| (at, x.to_bits());
                assert!(
                    found.map(plain).eq(odd.iter().copied().map(plain)),
                    "{text}, round {round}"
                );
            }
        }
    });
}

#[test]
fn a_sum_without_compression_ends_the_residuals_of_its_name() {
    TWO_HOSTS.run(|bps| {
        let how = Op::Sum.compression(codec("topk:0.01"));
        reduced(&bps, "x", noise(1, LEN), how);
        reduced(&bps, "x", noise(2, LEN), Op::Sum.into());
        assert_eq!(same(reduced(&bps, "x", vec![0.0; LEN], how)), 0.0);
    });
}

#[test]
fn a_batch_that_is_dropped_changes_no_random_choice() {
    let run = |drops: bool| {
        TWO_HOSTS.run(|bps| {
            let how = Op::Sum.compression(codec("randomk:0.1"));
            if drops && bps.rank() == 1 {
                bps.batch().push_pull("x", &mut noise(0, LEN), how).unwrap();
            }
            reduced(&bps, "x", noise(bps.rank(), LEN), how)
        })
    };
    assert!(run(true) == run(false));
}
