//! Checks properties of every codec, by encoding and decoding seeded random inputs once.

use std::cmp::Reverse;

use fastrand::Rng;

use super::bench::CodecKernel;
use super::*;

const LENGTHS: [usize; 9] = [0, 1, 2, 7, 255, 257, 4096, 4097, 9001];
const GROUP: usize = 256;

const ALL: [&str; 16] = [
    "f16",
    "bf16",
    "int8",
    "onebit",
    "2bit:0.5",
    "topk:0.01",
    "topk:0.9",
    "topk:0.00001",
    "randomk:0.01",
    "randomk:0.7",
    "dithering:1",
    "dithering:7",
    "dithering:127",
    "natural:1",
    "natural:7",
    "natural:127",
];

fn kernel(text: &str) -> CodecKernel {
    CodecKernel::available(text.parse().unwrap()).pop().unwrap()
}

/// Encodes and decodes `values`.
fn through(kernel: &mut CodecKernel, values: &[f32]) -> Vec<f32> {
    let (payload, mut got) = (kernel.encode(values).to_vec(), vec![77.0; values.len()]);
    assert!(kernel.decode(&payload, &mut got));
    got
}

/// Makes test values. The seed picks their kind: uniform, spread over many orders of magnitude,
/// mostly zero, or full of ties.
fn sample(seed: u64, len: usize) -> Vec<f32> {
    let mut random = Rng::with_seed(seed);
    let draw = |_| {
        let uniform = random.f32() * 2.0 - 1.0;
        match seed % 4 {
            0 => uniform,
            1 => uniform * 10_f32.powi(random.i32(-12..4)),
            2 => uniform * f32::from(random.u8(..) == 0),
            _ => (uniform * 3.0).round(),
        }
    };
    (0..len).map(draw).collect()
}

/// Calls `check` with what was given and what came out, for many inputs.
fn for_samples(text: &str, check: impl Fn(&[f32], &[f32]) -> bool) {
    for (seed, len) in (0..8).flat_map(|seed| LENGTHS.map(|len| (seed, len))) {
        let given = sample(seed, len);
        let got = through(&mut kernel(text), &given);
        assert!(check(&given, &got), "{text}, seed {seed}, {len} elements");
    }
}

/// Calls `check` with each input element, its output, and the largest magnitude in its group.
fn for_elements(text: &str, check: impl Fn(f32, f32, f32) -> bool) {
    for_samples(text, |given, got| {
        given.chunks(GROUP).zip(got.chunks(GROUP)).all(|(given, got)| {
            let top = f32::from_bits(largest(given));
            given.iter().zip(got).all(|(&given, &got)| check(given, got, top))
        })
    });
}

fn squares(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum()
}

#[test]
fn sixteen_bits_round_to_nearest() {
    for_elements("f16", |given, got, _| got == half::f16::from_f32(given).to_f32());
    for_elements("bf16", |given, got, _| got == half::bf16::from_f32(given).to_f32());
}

#[test]
fn eight_bits_are_off_by_at_most_half_a_level() {
    for_elements("int8", |given, got, top| (given - got).abs() <= top / 254.0 * 1.001);
}

#[test]
fn two_bits_follow_mxnets_rule() {
    for_elements("2bit:1", |given, got, _| got == given.trunc().clamp(-1.0, 1.0));
}

#[test]
fn one_bit_leaves_the_least_error_that_signs_can() {
    for_samples("onebit", |given, got| {
        given.chunks(GROUP).zip(got.chunks(GROUP)).all(|(given, got)| {
            let (all, len) = (squares(given.iter().copied()), given.len() as f64);
            let bound = all - given.iter().map(|x| f64::from(x.abs())).sum::<f64>().powi(2) / len;
            (squares(given.iter().zip(got).map(|(a, b)| a - b)) - bound).abs() <= 1e-5 * all
        })
    });
}

#[test]
fn top_k_sends_exactly_the_largest_and_so_bounds_its_error() {
    for fraction in [0.00001, 0.01, 0.3, 0.99] {
        for_samples(&format!("topk:{fraction}"), |given, got| {
            given.chunks(4096).zip(got.chunks(4096)).all(|(given, got)| {
                let k = ((fraction * given.len() as f64).round() as usize).max(1);
                let (mut order, mut want) =
                    (Vec::from_iter(0..given.len()), vec![0.0; given.len()]);
                order.sort_by_key(|&at| Reverse(magnitude(given[at])));
                order[..k].iter().for_each(|&at| want[at] = given[at]);
                let error = squares(given.iter().zip(got).map(|(a, b)| a - b));
                let bound = (1.0 - k as f64 / given.len() as f64) * squares(given.iter().copied());
                got == want && error <= bound * 1.000_001
            })
        });
    }
}

#[test]
fn random_k_with_feedback_sends_k_elements_unchanged() {
    let given = Vec::from_iter((1..=4096).map(|x| x as f32));
    let got = through(&mut kernel("randomk:0.01"), &given);
    assert_eq!(got.iter().filter(|&&got| got != 0.0).count(), 41);
    assert!(got.iter().zip(&given).all(|(&got, &given)| got == 0.0 || got == given));
}

#[test]
fn dithering_takes_a_neighbouring_level() {
    for levels in [1_u8, 2, 7, 8, 127] {
        let step = |top: f32| top / f32::from(levels);
        for_elements(&format!("dithering:{levels}"), |given, got, top| {
            (given - got).abs() <= step(top) * 1.001
        });
        let lowest = |top: f32| top * 0.5_f32.powi(i32::from(levels) - 1);
        for_elements(&format!("natural:{levels}"), |given, got, top| {
            (given - got).abs() <= given.abs().max(lowest(top)) * 1.001 && given * got >= 0.0
        });
    }
}

#[test]
fn the_random_codecs_are_unbiased() {
    const ROUNDS: usize = 4000;
    let texts =
        ["randomk:0.1,no-feedback", "randomk:0.7,no-feedback", "dithering:1", "dithering:7"];
    for text in texts.into_iter().chain(["natural:1", "natural:3", "natural:127"]) {
        let (given, mut kernel) = (sample(4, 300), kernel(text));
        let mut moments = vec![(0.0, 0.0); given.len()];
        for _ in 0..ROUNDS {
            for (at, got) in through(&mut kernel, &given).into_iter().enumerate() {
                let error = f64::from(got - given[at]);
                moments[at] = (moments[at].0 + error, moments[at].1 + error * error);
            }
        }
        // Five standard deviations, and a little for a level that is hardly ever drawn.
        let is_fair = |(sum, squares): (f64, f64)| sum.abs() <= 5.0 * squares.sqrt() + 4.0;
        assert!(moments.iter().copied().all(is_fair), "{text}");
        assert!(is_fair(moments.iter().fold((0.0, 0.0), |a, b| (a.0 + b.0, a.1 + b.1))), "{text}");
    }
}

#[test]
fn with_feedback_what_was_sent_plus_the_residual_is_what_was_given() {
    for text in ALL.into_iter().filter(|text| !text.ends_with(":1")) {
        for (seed, len) in (0..).zip(LENGTHS) {
            let mut kernel = kernel(&format!("{text},feedback"));
            let (mut missing, mut moved) = (vec![0.0_f64; len], vec![0.0_f64; len]);
            for round in 0..30 {
                let given = sample(seed + 4 * round, len);
                for (at, sent) in through(&mut kernel, &given).into_iter().enumerate() {
                    missing[at] += f64::from(given[at]) - f64::from(sent);
                    moved[at] += f64::from(kernel.residual()[at].abs() + sent.abs());
                }
            }
            for (at, &residual) in kernel.residual().iter().enumerate() {
                let error = (missing[at] - f64::from(residual)).abs();
                assert!(error <= 2e-7 * moved[at], "{text}, {len} elements, at {at}: {error}");
            }
        }
    }
}

#[test]
fn momentum_is_nesterovs() {
    let mut kernel = kernel("f16,momentum=0.5");
    assert_eq!([4.0, 0.0, 8.0].map(|x| through(&mut kernel, &[x])[0]), [6.0, 1.0, 12.5]);
}

#[test]
fn what_a_codec_cannot_hold_arrives_as_it_is_and_leaves_no_trace() {
    for text in ALL {
        for odd in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX] {
            let options = if odd.is_finite() { "" } else { ",momentum=0.9" };
            let (mut kernel, mut given) = (kernel(&format!("{text}{options}")), sample(0, 9001));
            through(&mut kernel, &given);
            given[5000] = odd;
            let got = through(&mut kernel, &given);
            assert_eq!(got[5000].to_bits(), odd.to_bits(), "{text}");
            assert_eq!(got.iter().filter(|x| x.abs() < 1e4).count(), 9000, "{text}");
            for _ in 0..3 {
                assert!(
                    through(&mut kernel, &sample(4, 9001)).iter().all(|x| x.abs() < 1e5),
                    "{text}"
                );
            }
        }
    }
    assert_eq!(through(&mut kernel("f16"), &[70_000.5, 0.1]), [70_000.5, 0.1]);
}

#[test]
fn the_ends_of_the_range_stay_finite() {
    for text in ALL {
        for top in [f32::from_bits(1), f32::MIN_POSITIVE, 1e-35, 1.1e-35, 65_504.0, 1e34] {
            let given = Vec::from_iter(sample(3, 4096).into_iter().map(|x| x / 3.0 * top));
            assert!(
                through(&mut kernel(text), &given).iter().all(|x| x.is_finite()),
                "{text} {top}"
            );
        }
    }
}

#[test]
fn every_instruction_set_gives_the_same_bytes_and_the_seed_matters() {
    for text in ALL {
        let run = |mut kernel: CodecKernel| {
            let rounds = (0..4).map(|seed| through(&mut kernel, &sample(seed, 9001)));
            Vec::from_iter(rounds.flatten().map(f32::to_bits))
        };
        let all = CodecKernel::available(format!("{text},momentum=0.9").parse().unwrap());
        let all = Vec::from_iter(all.into_iter().map(run));
        assert!(all.iter().all(|bits| *bits == all[0]), "{text}");
        let is_random =
            ["randomk", "dithering", "natural"].iter().any(|name| text.starts_with(name));
        assert_eq!(
            run(kernel(&format!("{text},momentum=0.9,seed=1"))) != all[0],
            is_random,
            "{text}"
        );
    }
}

#[test]
fn a_decoder_refuses_any_other_length_and_survives_any_bytes() {
    let mut random = Rng::with_seed(6);
    for text in ALL {
        for len in LENGTHS {
            let (mut kernel, mut got) = (kernel(text), vec![0.0; len]);
            let payload = kernel.encode(&sample(0, len)).to_vec();
            assert!(!kernel.decode(&[&payload[..], &[0; 4]].concat(), &mut got), "{text}");
            for _ in 0..if len == 0 { 0 } else { 20 } {
                assert!(
                    !kernel.decode(&payload[..random.usize(..payload.len())], &mut got),
                    "{text}"
                );
                let mut damaged = payload.clone();
                let start = random.usize(..damaged.len());
                damaged[start..].iter_mut().take(64).for_each(|byte| *byte = random.u8(..));
                kernel.decode(&damaged, &mut got);
            }
        }
    }
    let (mut kernel, mut got) = (kernel("topk:0.1"), [0.0; 10]);
    let mut payload = kernel.encode(&[1.0; 10]).to_vec();
    payload[8] = 10;
    assert!(!kernel.decode(&payload, &mut got), "an index beyond the block");
}

#[test]
fn a_tag_survives_the_wire_and_one_with_impossible_parameters_does_not() {
    for text in ALL {
        let codec_tag = CodecTag::new(text.parse().unwrap(), Usage::Wire);
        assert_eq!(CodecTag::decode(codec_tag.encode()).map(CodecTag::setting), text.parse().ok());
    }
    let impossible =
        [Compression::top_k(f64::NAN), Compression::dithering(0), Compression::two_bit(0.0)];
    for compression in impossible {
        assert_eq!(CodecTag::decode(CodecTag::new(compression, Usage::Wire).encode()), None);
    }
    assert_eq!(CodecTag::decode(CodecTag::new(Compression::int8(), Usage::Tally).encode()), None);
    assert_eq!(CodecTag::decode(0xff), None);
}
