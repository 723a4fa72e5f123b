//! Programs other than the plain training loop: one with a protocol of its own, one with two trainers, and
//! those that are refused.

use std::thread;
use std::time::Duration;

use byteps::{Compression, ErrorKind, KVStore, OnLoss, Op, Sampler, Sgd, StoreType};

use crate::job::Who::Rank;
use crate::model::{Net, Trainer};
use crate::rank::{as_process, as_rank, assert_refused, is_released};
use crate::steering::job;

#[test]
fn plain_operations_give_their_tensor_back_and_go_on_in_the_next_view() {
    as_process(|| {
        let mut bps = byteps::init()?;
        assert_eq!(bps.on_loss(), OnLoss::Shrink);
        let mut said = None;
        loop {
            bps = bps.admit_joiners()?;
            let own = vec![1.0, f32::from(is_released())];
            match bps.push_pull_async("sum", own, Op::Sum).and_then(|sum| sum.wait()) {
                Ok((sum, _)) if sum[1] > 0.0 => break,
                Ok((sum, _)) => assert_eq!(sum[0], bps.size() as f32),
                Err(error) => {
                    assert!(
                        error.kind() == ErrorKind::ViewChanged && !error.job_has_ended(),
                        "{error}"
                    );
                    assert_eq!(error.take_tensor::<Vec<f32>>().map(|tensor| tensor.len()), Some(2));
                    bps = bps.next_view()?;
                    continue;
                }
            }
            if said.replace(bps.view_number()) != Some(bps.view_number()) {
                eprintln!("under way with {} ranks", bps.size());
            }
            thread::sleep(Duration::from_millis(2));
        }
        assert_refused(bps.next_view(), "this view still runs");
        bps.barrier()?;
        bps.shutdown()
    });
    let mut running = job("aab", "shrink").start().under_way();
    running.kill(Rank(0));
    running.wait_until(Rank(2), "with 2 ranks");
    running.restart(Rank(0));
    running.release().succeed();
}

fn net(rank: &crate::rank::Rank) -> Net {
    Net::new(&rank.place, vec![("w", vec![fastrand::f32(); 10])])
}

#[test]
fn a_joiner_gets_the_state_of_two_trainers_and_finds_the_loop_that_the_others_are_in() {
    as_rank(|rank| {
        let mut first = Trainer::new(rank, net(rank), Sgd::new(0.1).momentum(0.5))?;
        let mut second = Trainer::new(rank, net(rank), Sgd::new(0.1).momentum(0.5))?;
        let average = first.keep_tensors::<Net>("average", net(rank))?;
        average.update(|average| average.tensors[0].1.fill(0.0));
        let mut has_stepped = false;
        for steps in [3, u64::MAX] {
            let mut sampler = Sampler::indexed(20, 6).steps(steps);
            while let Some(batch) = first.with(&mut second).next_batch(&mut sampler)? {
                let gradient = || vec![("w", vec![batch[0] as f32 - 9.5; 10])];
                first.step_on(&batch, gradient(), 0.0)?;
                second.step_on(&batch, gradient(), 0.0)?;
                average.update(|average| average.tensors[0].1[0] += first.model().tensors[0].1[0]);
                if first.steps() > 3 && !std::mem::replace(&mut has_stepped, true) {
                    eprintln!("under way");
                }
                is_released().then(|| first.request_stop());
                thread::sleep(Duration::from_millis(2));
            }
            // A joiner must not do this a second time to the state that it gets.
            second.model_mut().tensors[0].1[0] *= 0.5;
            second.average_metric("loss", 1.0, 1)?;
        }
        let (hashes, sum) = (
            [first.parameter_hash()?, second.parameter_hash()?],
            average.update(|net| net.tensors[0].1[0]),
        );
        eprintln!("result: {} {hashes:?} {sum}", second.steps());
        Ok(())
    });
    let mut running = job("aab", "shrink").start().under_way();
    for victim in [Rank(0), Rank(2), Rank(1)] {
        running.kill(victim);
        running.restart(victim);
    }
    running.finish();
}

#[test]
fn what_cannot_recover_is_refused() {
    as_rank(|rank| {
        let (builder, sgd) = (|| Trainer::builder(rank, net(rank)), || Sgd::new(0.1));
        assert_refused(
            builder().shard_optimizer(true).build(sgd()),
            "replace cannot go with shard_optimizer",
        );
        assert_refused(builder().layer_by_layer(true).build(sgd()), "layer_by_layer");
        assert_refused(builder().build_external(0.1), "build_external");
        let kv = KVStore::new(rank, StoreType::DistAsync)?;
        assert_refused(kv.set_gradient_compression(Compression::two_bit(0.5)), "dist_async");
        let compressed = builder().kvstore(&kv).compression(Compression::two_bit(0.5));
        assert_refused(compressed.build(sgd()), "dist_async");
        let mut trainer = builder().build(sgd())?;
        assert_refused(trainer.step(Vec::new(), 1), "use next_batch and step_on");
        let batch = trainer.next_batch(&mut Sampler::indexed(10, 2))?.unwrap();
        trainer.step_on(&batch, Vec::new(), 0.0)?;
        assert_refused(trainer.step_on(&batch, Vec::new(), 0.0), "a second step on a batch");
        assert_refused(builder().build(sgd()), "a second trainer");
        Ok(())
    });
    job("aa", "replace").succeed();
    job("aa", "replace")
        .with_for(Rank(1), "BYTEPS_ON_LOSS", "shrink")
        .start()
        .fail(&["BYTEPS_ON_LOSS="]);
    job("a", "replace")
        .with("BYTEPS_MIN_RANKS", 1)
        .start()
        .fail(&["only shrink goes on with fewer"]);
    job("a", "carry on").start().fail(&["must be stop, shrink or replace"]);
}
