//! Every call beside the all-reduce in place: against a reference, by its bits, and by its bytes.

use byteps_core::{ErrorKind, Op, Runtime, f16};

use crate::cases::Heap;
use crate::every_call::run_every_call;
use crate::job::*;
use crate::verdicts::{assert_says, verdict};

#[test]
fn every_call_matches_its_reference_on_every_layout() {
    let layouts = [ONE_HOST, TWO_BY_TWO, FOUR_HOSTS, THREE_AND_ONE, INTERLEAVED];
    let variants: [fn(Job) -> Job; 4] = [
        |job| job,
        |job| Job { servers: 1, lanes: &[2, 1, 3], ..job },
        |job| Job { servers: 4, credit: Some(1), ..job },
        |job| Job { chunk_bytes: 80_000, lanes: &[2], ..job },
    ];
    let jobs = layouts
        .into_iter()
        .flat_map(|job| variants.map(|vary| vary(Job { chunk_bytes: 256, ..job })));
    for (seed, job) in (0..).step_by(3).zip(jobs) {
        let rounds = if job.chunk_bytes > 256 { 1 } else { 3 };
        job.run(|bps| {
            (seed..seed + rounds)
                .for_each(|seed| run_every_call(&bps, &Heap, seed, job.chunk_bytes));
            bps.shutdown().unwrap();
        });
    }
    run_every_call(&Runtime::start(Default::default()).unwrap(), &Heap, 0, 256);
}

#[test]
fn a_reduce_into_an_output_and_an_unequal_gather_in_place_work_alone_and_in_a_batch() {
    TWO_BY_TWO.run(|bps| {
        let (me, counts) = (bps.rank(), [1, 0, 2, 1]);
        let input = [me as i32 + 1; 2];
        let own_piece = [0, 2, 2, 3].map(|rank| if rank == me { 10 + me as i32 } else { -1 });
        let (mut sums, mut gathered) = ([[-1; 2]; 2], [own_piece; 2]);
        bps.reduce_into("sum", &input, &mut sums[0], Op::Sum, 2).unwrap();
        bps.all_gather_unequal_in_place("pieces", &mut gathered[0], &counts).unwrap();
        let mut batch = bps.batch();
        batch.reduce_into("sum", &input, &mut sums[1], Op::Sum, 2).unwrap();
        batch.all_gather_unequal_in_place("pieces", &mut gathered[1], &counts).unwrap();
        batch.run().unwrap();
        assert_eq!(sums, [[if me == 2 { 10 } else { -1 }; 2]; 2]);
        assert_eq!(gathered, [[10, 12, 12, 13]; 2]);
    });
}

#[test]
fn a_rooted_reduction_has_the_bits_of_the_all_reduce() {
    const PIECE: usize = 1001;
    for job in ROUTES.into_iter().chain([FOUR_HOSTS, INTERLEAVED]) {
        Job { chunk_bytes: 512, ..job }.run(|bps| {
            let (me, mut rng) = (bps.rank(), fastrand::Rng::with_seed(bps.rank() as u64));
            let floats = Vec::from_iter((0..bps.size() * PIECE).map(|_| 4e4 * (rng.f32() - 0.5)));
            let halves = Vec::from_iter(floats.iter().map(|&x| f16::from_f32(3.0 * x)));
            let average = if me == 2 {
                Op::Average.without_data()
            } else {
                Op::Average.weight(1.0 + me as f64)
            };
            macro_rules! compare {
                ($input:ident, $how:expr) => {{
                    let (mut all, mut at_root, mut piece) =
                        ($input.clone(), $input.clone(), $input[..PIECE].to_vec());
                    let outcome = bps.push_pull("all", &mut all, $how).unwrap();
                    assert_eq!(
                        bps.reduce("root", &mut at_root, $how, 1).unwrap().weight(),
                        outcome.weight()
                    );
                    let scattered =
                        bps.reduce_scatter("pieces", &$input, &mut piece, $how).unwrap();
                    assert_eq!(scattered.contributors(), outcome.contributors());
                    let bits = |values: &[_]| bytemuck::cast_slice::<_, u8>(values).to_vec();
                    assert_eq!(bits(&piece), bits(&all[me * PIECE..][..PIECE]), "{job:?}");
                    assert_eq!(
                        bits(&at_root),
                        bits(if me == 1 { &all } else { &$input }),
                        "{job:?}"
                    );
                }};
            }
            compare!(floats, Op::Sum);
            compare!(floats, average);
            compare!(floats, Op::Product);
            compare!(halves, Op::Sum);
            compare!(halves, average);
        });
    }
}

#[test]
fn no_link_carries_more_than_the_call_needs() {
    const PIECE: usize = 1 << 18;
    type Call = fn(&Runtime, &mut [u8], &mut [u8]);
    // Each call, with the most pieces that a host must send or receive.
    let calls: [(Call, usize); 7] = [
        (|bps, all, own| _ = bps.reduce_scatter("a", &*all, own, Op::Sum).unwrap(), 3),
        (|bps, all, own| bps.all_gather_into("b", &*own, all).unwrap(), 3),
        (|bps, all, _| _ = bps.reduce("c", all, Op::Sum, 1).unwrap(), 4),
        (|bps, all, _| bps.broadcast("d", all, 1).unwrap(), 4),
        (|bps, all, own| bps.gather("e", &*own, all, 1).unwrap(), 3),
        (|bps, all, own| bps.scatter("f", &*all, own, 1).unwrap(), 3),
        (|bps, all, _| bps.all_to_all("g", &vec![0_u8; all.len()], all).unwrap(), 3),
    ];
    Job { chunk_bytes: 4096, ..FOUR_HOSTS }.run(|bps| {
        let (mut all, mut own) = (vec![1_u8; 4 * PIECE], vec![1_u8; PIECE]);
        for (index, (call, pieces)) in calls.into_iter().enumerate() {
            let before = bps.statistics();
            bps.barrier().unwrap();
            call(&bps, &mut all, &mut own);
            bps.barrier().unwrap();
            let after = bps.statistics();
            bps.barrier().unwrap();
            let most = (after.sent_bytes - before.sent_bytes)
                .max(after.received_bytes - before.received_bytes);
            assert!(
                most as f64 <= 1.06 * (pieces * PIECE) as f64,
                "call {index} moved {most} bytes"
            );
        }
    });
}

#[test]
fn pieces_and_values_of_any_length_are_gathered() {
    TWO_BY_TWO.run(|bps| {
        let piece = |rank: usize| vec![rank as f64; 30_000 * (rank % 3)];
        assert_eq!(
            bps.all_gather_unequal("pieces", &piece(bps.rank())).unwrap(),
            [0, 1, 2, 3].map(piece)
        );
        let value = |rank: usize| (format!("rank {rank}"), vec![Some(rank); rank]);
        assert_eq!(
            bps.all_gather_values("values", &value(bps.rank())).unwrap(),
            [0, 1, 2, 3].map(value)
        );
    });
}

#[test]
fn a_batch_has_one_outcome_for_each_call() {
    TWO_BY_TWO.run(|bps| {
        let (me, own) = (bps.rank() as i32, [bps.rank() as i32; 4]);
        let (mut exchanged, mut sum, mut gathered, mut piece) = ([0; 4], 1, [0; 16], [0]);
        let mut batch = bps.batch();
        batch.all_to_all("exchanged", &own, &mut exchanged).unwrap();
        batch.push_pull("sum", &mut sum, Op::Sum.weight(2.0)).unwrap();
        batch.gather("gathered", &own, &mut gathered, 3).unwrap();
        batch.reduce_scatter("piece", &own, &mut piece, Op::Max).unwrap();
        let weights: Vec<_> = batch.run().unwrap().iter().map(|outcome| outcome.weight()).collect();
        assert_eq!((weights.len(), weights[1], weights[3]), (4, 8.0, 4.0));
        assert_eq!(
            (exchanged, sum, gathered[15], piece),
            ([0, 1, 2, 3], 4, if me == 3 { 3 } else { 0 }, [3])
        );
    });
}

#[test]
fn bad_arguments_are_refused_and_the_job_goes_on() {
    ONE_HOST.run(|bps| {
        let (four, mut three, mut out) = ([1_i32; 4], [0_i32; 3], [0_i32; 4]);
        let compressed = Op::Sum.compression("onebit".parse().unwrap());
        for (result, words) in [
            (bps.reduce("a", &mut out, Op::Sum, 4).map(drop), "the root of \"a\" is 4"),
            (bps.reduce("a", &mut [0.0_f32], compressed, 0).map(drop), "that all ranks get"),
            (
                bps.push_pull("a", &mut [0.0_f32], Op::BitOr).map(drop),
                "a bitwise or needs integers",
            ),
            (bps.push_pull_into("a", &four, &mut three, Op::Sum).map(drop), "needs one of 3 x i32"),
            (
                bps.push_pull_into("a", &four, &mut [0_u8; 4], Op::Sum).map(drop),
                "needs one of 4 x u8",
            ),
            (
                bps.reduce_scatter("a", &four, &mut three, Op::Sum).map(drop),
                "needs one of 12 x i32",
            ),
            (bps.all_to_all("a", &four, &mut three), "3 elements, which are not 4 equal pieces"),
            (bps.all_to_all("a", &four, &mut [0; 8]), "1 x i32 for this rank in its input"),
            (bps.all_to_all_unequal("a", &four, &mut out, &[2, 2], &[1; 4]), "has 2 counts"),
            (bps.all_to_all_unequal("a", &four, &mut out, &[1; 4], &[usize::MAX; 4]), "add up to"),
            (bps.send(&four, bps.rank(), 0), "this rank itself"),
            (bps.recv(&mut out, 4, 0).map(drop), "the ranks are 0 to 3"),
        ] {
            assert_says(&result.unwrap_err(), ErrorKind::Input, &[words]);
        }
        let refusal = bps.gather_async("a", vec![1], vec![2], 9).unwrap_err();
        assert_eq!(refusal.take_tensor(), Some((vec![1], vec![2])));
        bps.all_to_all("a", &four, &mut out).unwrap();
        assert_eq!(out, four);
    });
}

#[test]
fn a_reduction_without_any_data_leaves_its_output_alone() {
    for hosts in [&[0][..], &[0, 0], &[0, 1]] {
        Job { hosts, ..ONE_HOST }.run(|bps| {
            let mut output = [7];
            bps.push_pull_into("absent", &[1], &mut output, Op::Sum.weight(0.0)).unwrap();
            assert_eq!(output, [7]);
        });
    }
}

#[test]
fn ranks_that_disagree_get_a_verdict() {
    for job in [ONE_HOST, TWO_BY_TWO, FOUR_HOSTS] {
        let job = Job { chunk_bytes: 256, ..job };
        let error = verdict(job, |bps| {
            bps.reduce("loss", &mut [0; 999], Op::Sum, usize::from(bps.rank() == 3)).map(drop)
        });
        assert_says(&error, ErrorKind::Mismatch, &["\"loss\"", "to root 0", "to root 1"]);
        let error = verdict(job, |bps| bps.scatter("seeds", &[0; 4], &mut [0], bps.rank()));
        assert_says(&error, ErrorKind::Mismatch, &["seeds (the root of this scatter)"]);
        let error = verdict(job, |bps| match bps.rank() {
            2 => bps.push_pull("grad", &mut [0; 400], Op::Sum).map(drop),
            _ => bps.reduce_scatter("grad", &[0; 400], &mut [0; 100], Op::Sum).map(drop),
        });
        assert_says(
            &error,
            ErrorKind::Mismatch,
            &["\"grad\"", "reduce_scatter (sum) of 100 x i32"],
        );
        let error = verdict(job, |bps| {
            let counts = if bps.rank() == 0 { [1, 1, 0, 2] } else { [1; 4] };
            bps.all_to_all_unequal("tokens", &[0; 4], &mut [0; 4], &[1; 4], &counts)?;
            bps.barrier()
        });
        assert_says(
            &error,
            ErrorKind::Mismatch,
            &["all_to_all \"tokens\"", "sent a message of 1 x i32"],
        );
    }
}
