//! E: the results of operations, at the edges.

use byteps::{KVStore, Op, Sgd, StoreType, bf16, f16};

use crate::job::{Job, Work};
use crate::model::{Net, Trainer};
use crate::rank::{LEN, as_rank, assert_refused};

fn noise(seed: usize, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

#[test]
fn e1_an_average_is_weighted_by_samples() {
    as_rank(|rank| {
        // Each rank has the mean of its own part of the samples 0 to 9.
        let own = [0..1, 1..4, 4..10][rank.rank()].clone();
        let mean = vec![own.clone().sum::<usize>() as f32 / own.len() as f32; LEN];
        let average = match rank.work {
            Work::Operations => rank.reduce("x", mean, Op::Average.weight(own.len() as f64))?,
            work => {
                let builder =
                    Trainer::builder(rank, Net::new(&rank.place, vec![("w", vec![0.0; LEN])]));
                let kv = KVStore::new(rank, StoreType::DistSync)?;
                let mut trainer = builder
                    .kvstore(&kv)
                    .update_on_kvstore(work == Work::Store)
                    .build(Sgd::new(1.0))?;
                trainer.step(vec![("w", mean)], own.len())?;
                trainer.into_model().tensors[0].1.iter().map(|weight| -weight).collect()
            }
        };
        assert!(average.iter().all(|value| (value - 4.5).abs() < 1e-6), "{}", average[0]);
        Ok(())
    });
    Job::every("aab").for_each(|job| drop(job.succeed()));
}

#[test]
fn e2_the_bits_depend_on_neither_the_run_nor_chunks_nor_servers() {
    as_rank(|rank| {
        let mut rounds = rank.rounds("weights", LEN)?;
        let sums = (0..3).map(|round| rounds.sum(noise(10 * round + rank.rank(), LEN)));
        let bits = sums.collect::<byteps::Result<Vec<_>>>()?.concat().into_iter().map(f32::to_bits);
        eprintln!(
            "bits {:x}",
            bits.fold(0_u64, |hash, bits| hash.wrapping_mul(1_000_003).wrapping_add(bits.into()))
        );
        Ok(())
    });
    for job in Job::every("aabbc") {
        let variants = [
            job.clone(),
            job.clone().with("BYTEPS_PARTITION_BYTES", 3000),
            Job { servers: 2, ..job },
        ];
        let logs: String = variants.map(|job| job.succeed().logs()).concat();
        let bits: Vec<_> = logs.lines().filter(|line| line.starts_with("bits ")).collect();
        assert!(bits.len() == 15 && bits.iter().all(|one| *one == bits[0]), "{bits:?}");
    }
}

#[test]
fn e3_narrow_averages_do_not_overflow_and_non_finite_values_reach_all() {
    as_rank(|rank| {
        assert!(rank.reduce("f16", vec![f16::MAX; LEN], Op::Average)? == [f16::MAX; LEN]);
        assert!(rank.reduce("bf16", vec![bf16::MIN; LEN], Op::Average)? == [bf16::MIN; LEN]);
        let odd = vec![f32::from_bits(0x7fa0_0001), -0.0, f32::from_bits(1)];
        let mut copy = rank.place.put(if rank.is(1) { odd.clone() } else { vec![9.0; 3] });
        rank.broadcast("bits", &mut copy, 1)?;
        assert!(copy.get().iter().map(|x| x.to_bits()).eq(odd.iter().map(|x| x.to_bits())));

        let mut values = vec![1.0; LEN];
        values[rank.rank()] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1.0][rank.rank()];
        let sum = rank.rounds("weights", LEN)?.sum(values)?;
        match rank.work {
            Work::Trainer => assert!(sum == [0.0; LEN], "all skip the step"),
            _ => assert!(sum[0].is_nan() && sum[1..4] == [f32::INFINITY, f32::NEG_INFINITY, 4.0]),
        }
        Ok(())
    });
    Job::every("aabb").for_each(|job| drop(job.succeed()));
}

#[test]
fn e4_a_name_may_get_new_buffers_and_lengths_and_its_uses_keep_their_order() {
    as_rank(|rank| {
        let start =
            |(at, len)| rank.push_pull_async("x", rank.place.put(vec![at as f32; len]), Op::Sum);
        let lengths = [LEN, 3, 2 * LEN, 3, LEN];
        let pending = Vec::from_iter(lengths.into_iter().enumerate().map(start));
        for (at, pending) in pending.into_iter().enumerate().rev() {
            assert!(pending?.wait()?.0.get() == vec![3.0 * at as f32; lengths[at]]);
        }
        // A slice that is aligned for its type, but for no vector instruction.
        let mut bytes = vec![1_u8; LEN];
        rank.push_pull("x", &mut bytes[1..LEN - 2], Op::Sum)?;
        assert!(bytes[0] == 1 && bytes[1..LEN - 2] == [3; LEN - 3] && bytes[LEN - 2] == 1);

        let kv = KVStore::new(rank, StoreType::DistSync)?;
        let read_only: &'static [f32] = &[1.0, 2.0];
        kv.init(0, read_only).and_then(|()| kv.push(0, read_only))?;
        let mut pulled = rank.place.put(vec![0_f32; 2]);
        kv.pull(0, &mut pulled).map(|()| assert_eq!(pulled.get(), [3.0, 6.0]))?;

        let mut trainer =
            Trainer::new(rank, Net::new(&rank.place, vec![("w", vec![0.0; 2])]), Sgd::new(1.0))?;
        assert_refused(trainer.step(vec![("w", vec![1.0; 3])], 1), "'w'");
        trainer.step(vec![("w", vec![1.0; 2])], 1).map(drop)
    });
    Job::on_both("aab").for_each(|job| drop(job.succeed()));
}

#[test]
fn e4_a_misaligned_address_on_a_gpu_is_refused() {
    use byteps::cuda::cudarc::driver::DevicePtr;
    as_rank(|rank| {
        let stream = rank.place.0.as_ref().unwrap();
        let memory = stream.clone_htod(&[0_f32; 8]).unwrap();
        let address = memory.device_ptr(stream).0;
        // SAFETY: the elements lie within `memory`, which outlives the call.
        let mut tensor = unsafe {
            byteps::cuda::RawTensor::new(
                rank.rank(),
                address + 1,
                4,
                byteps::DType::F32,
                stream.cu_stream(),
            )
        };
        assert_refused(rank.push_pull("x", &mut tensor, Op::Sum), "align");
        rank.work(1)
    });
    Job { is_on_gpu: true, ..Job::new("aa") }.succeed();
}

#[test]
fn e5_a_tensor_may_have_no_element_or_one() {
    as_rank(|rank| rank.rounds("none", 0)?.run(2).and_then(|()| rank.rounds("one", 1)?.run(2)));
    Job::every("aab").for_each(|job| drop(job.succeed()));
}

#[test]
fn e5_a_job_may_have_a_hundred_thousand_names() {
    as_rank(|rank| {
        let (mut values, mut batch) = (Vec::from_iter((0..100_000).map(|at| [at])), rank.batch());
        let mut named = Vec::from_iter(values.iter_mut().enumerate());
        named.rotate_left(1000 * rank.rank());
        named
            .into_iter()
            .try_for_each(|(at, value)| batch.push_pull(&format!("n{at}"), value, Op::Sum))?;
        batch.run()?;
        assert!(values.into_iter().eq((0..100_000_i64).map(|at| [3 * at])));
        Ok(())
    });
    Job { servers: 1, ..Job::new("aab") }.succeed();
}

#[test]
#[ignore = "needs 10 GiB of memory"]
fn e5_a_tensor_may_have_over_4_gib_and_two_to_the_31_elements() {
    as_rank(|rank| {
        let period = Vec::from_iter((0..101_u8).cycle().take(101 << 10));
        let mut values = period.repeat((4 << 30) / period.len() + 100);
        rank.push_pull("x", &mut values, Op::Sum)?;
        let doubled = Vec::from_iter(period.iter().map(|value| 2 * value));
        assert!(values.chunks(period.len()).all(|stretch| stretch == doubled));
        eprintln!("summed");
        Ok(())
    });
    for hosts in ["aa", "ab"] {
        Job::new(hosts).succeed().rank(1).expect_stderr("summed");
    }
}
