//! Every operation and dtype against a plain reference, and the promise of the same bits.

use byteps_core::{DType, Op, bf16, f16};

use crate::cases::{Case, Heap, Kind, cases, run_shuffled};
use crate::job::*;
use crate::shared::Shared;

/// Runs the cases, and returns the results that all ranks agree on.
fn results(job: Job, cases: &[Case], seed: u64) -> Vec<Vec<u8>> {
    results_sharing(job, cases, seed, |_| false)
}

fn results_sharing(job: Job, cases: &[Case], seed: u64, shares: fn(usize) -> bool) -> Vec<Vec<u8>> {
    println!("seed {seed}: {job:?}");
    let mut ranks = job.run(|bps| {
        let shared = Shared(bps.clone());
        let results =
            run_shuffled(cases.len(), seed, bps.rank(), |i, name, priority| {
                match shares(bps.rank()) {
                    true => cases[i].submit(&bps, &shared, name, priority),
                    false => cases[i].submit(&bps, &Heap, name, priority),
                }
            });
        bps.shutdown().unwrap();
        results
    });
    let last = ranks.pop().unwrap();
    ranks.iter().for_each(|rank| assert_same(cases, rank, &last, |_| true));
    last
}

fn assert_same(cases: &[Case], one: &[Vec<u8>], other: &[Vec<u8>], covers: fn(&Case) -> bool) {
    for (index, case) in cases.iter().enumerate().filter(|(_, case)| covers(case)) {
        assert!(one[index] == other[index], "different bits: {case:?}");
    }
}

#[test]
fn bits_do_not_depend_on_order_chunk_size_window_or_servers() {
    let layouts = [ONE_HOST, TWO_BY_TWO, FOUR_HOSTS, THREE_AND_ONE, INTERLEAVED];
    for (seed, layout) in (0..).zip(layouts) {
        let cases = cases(seed, layout.hosts.len(), 512, 6);
        let usual = results(layout, &cases, seed);
        for servers in 0..=3 {
            let (chunk_bytes, credit) =
                [(512, None), (512, Some(1)), (72, None), (256, Some(3))][servers];
            let job = Job { servers, chunk_bytes, credit, ..layout };
            assert_same(&cases, &results(job, &cases, seed + 10 * servers as u64), &usual, |_| {
                true
            });
        }
    }
}

#[test]
fn bits_do_not_depend_on_how_four_ranks_fill_equal_hosts() {
    let cases = cases(7, 4, 256, 6);
    let [one, two, four] = [ONE_HOST, TWO_BY_TWO, FOUR_HOSTS]
        .map(|layout| results(Job { chunk_bytes: 256, ..layout }, &cases, 7));
    let is_promised = |case: &Case| match (case.dtype, case.kind) {
        (DType::F32 | DType::F64, _) => true,
        (_, Kind::Reduce(Op::Average)) | (DType::F16 | DType::BF16, Kind::Reduce(Op::Sum)) => false,
        _ => true,
    };
    assert_same(&cases, &one, &two, is_promised);
    assert_same(&cases, &one, &four, is_promised);
}

/// Large tensors fill the staging rings and the sockets, and their chunks are cut into several
/// pieces.
#[test]
fn full_size_chunks_match_the_reference() {
    for (seed, route) in (20..).zip(ROUTES) {
        let cases = cases(seed, 4, 64 << 10, 1);
        let large = results(Job { chunk_bytes: 150_000, ..route }, &cases, seed);
        assert_same(&cases, &results(route, &cases, seed), &large, |_| true);
    }
}

#[test]
fn bits_do_not_depend_on_lanes() {
    let [_, two_by_two, one_server, four_servers] = ROUTES;
    for (seed, route) in (40..).zip([FOUR_HOSTS, two_by_two, one_server, four_servers]) {
        let (route, cases) = (Job { chunk_bytes: 512, ..route }, cases(seed, 4, 512, 4));
        let usual = results(route, &cases, seed);
        for (lanes, credit) in
            [(&[2][..], None), (&[1, 4, 2, 3, 6], Some(1)), (&[1, 1, 1, 1, 4], None)]
        {
            let results = results(Job { lanes, credit, ..route }, &cases, seed);
            assert_same(&cases, &results, &usual, |_| true);
        }
    }
}

#[test]
fn bits_do_not_depend_on_which_ranks_use_shared_buffers() {
    let layouts = [ONE_HOST, Job { hosts: &[0, 0], ..ONE_HOST }, TWO_BY_TWO, INTERLEAVED];
    for (seed, layout) in (50..).zip(layouts) {
        for (chunk_bytes, each) in [(3000, 3), (100_000, 1)] {
            let job = Job { chunk_bytes, lanes: &[2, 1], ..layout };
            let cases = cases(seed, job.hosts.len(), chunk_bytes.min(40_000), each);
            let usual = results(job, &cases, seed);
            for shares in [|_| true, |rank| rank % 2 == 0, |rank| rank == 1] {
                assert_same(&cases, &results_sharing(job, &cases, seed, shares), &usual, |_| true);
            }
        }
    }
}

#[test]
fn a_job_of_one_matches_the_reference() {
    results(Job { hosts: &[0], ..ONE_HOST }, &cases(30, 1, 64, 2), 30);
}

#[test]
fn averages_of_16_bit_floats_do_not_overflow_on_the_way() {
    for route in ROUTES {
        route.run(|bps| {
            let op = Op::Average.weight(1000.0 + bps.rank() as f64);
            let (mut half, mut brain) = ([f16::MAX, f16::MIN], [bf16::MAX, bf16::MIN]);
            bps.push_pull("half", &mut half, op).unwrap();
            bps.push_pull("brain", &mut brain, op).unwrap();
            assert_eq!((half, brain), ([f16::MAX, f16::MIN], [bf16::MAX, bf16::MIN]));
        });
    }
}

#[test]
fn non_finite_values_reach_every_rank_and_absent_ones_none() {
    const NAN: f32 = f32::NAN;
    const INF: f32 = f32::INFINITY;
    for route in ROUTES {
        route.run(|bps| {
            let odd_nan = f32::from_bits(0xffc0_0001 + bps.rank() as u32);
            let own =
                [[odd_nan, 1.0, INF], [1.0, INF, 1.0], [odd_nan; 3], [1.0, 1.0, -INF]][bps.rank()];
            let weight = if bps.rank() == 2 { 0.0 } else { 1.0 };
            for (op, expected) in [
                (Op::Sum, [NAN, INF, NAN]),
                (Op::Average, [NAN, INF, NAN]),
                (Op::Min, [NAN, 1.0, -INF]),
                (Op::Max, [NAN, INF, INF]),
            ] {
                let mut values = own;
                bps.push_pull("values", &mut values, op.weight(weight)).unwrap();
                assert_eq!(values.map(f32::to_bits), expected.map(f32::to_bits), "{op:?}");
            }
            let mut copied = odd_nan;
            bps.broadcast("copied", &mut copied, 3).unwrap();
            assert_eq!(copied.to_bits(), 0xffc0_0004);
        });
    }
}

#[test]
fn a_tensor_with_more_chunks_than_keys_gets_larger_ones() {
    Job { chunk_bytes: 8, hosts: &[0, 0, 1], ..ONE_HOST }.run(|bps| {
        let mut values: Vec<i64> = (0..70_001).collect();
        bps.push_pull("values", &mut values, Op::Sum).unwrap();
        assert!(values.into_iter().eq((0..70_001).map(|x| 3 * x)));
    });
}
