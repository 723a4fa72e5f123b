//! A checkpoint that commit 43936ec wrote, in mid-epoch and with three groups.
//!
//! At that commit, two ranks ran `train` on `start(bps, ["encoder", "head"])` until step 8, and
//! saved.

use byteps_core::{Adam, Result, Runtime, Sharder};

use crate::members::{Processes, as_member};
use crate::toy::{Toy, Trainer, agreed, is};

const FILE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/checkpoints/v1-trainer-groups.safetensors");

fn start(bps: &Runtime, groups: [&str; 2]) -> Result<Trainer> {
    let model = Toy(["body", "encoder", "head"].map(|name| (name, vec![1.0, -2.0])).into());
    let mut builder = Trainer::builder(bps, model);
    for name in groups {
        builder = builder.group(name, is(name), Adam::new(if name == "head" { 1.0 } else { 1e-5 }));
    }
    builder.build(Adam::new(0.01))
}

/// Three epochs of five steps, or until `last_step`.
fn train(bps: &Runtime, trainer: &mut Trainer, last_step: u64) -> Result<()> {
    let sharder = Sharder::new(bps, 37).seed(7);
    for epoch in trainer.epoch()..3 {
        for batch in sharder.shuffled(epoch).chunks(4).skip(trainer.batches()) {
            let target = batch.iter().sum::<usize>() as f32 / 64.0;
            let mut gradients = trainer.model().0.clone();
            gradients.iter_mut().flat_map(|(_, values)| values).for_each(|x| *x -= target);
            trainer.step(gradients, batch.len())?;
            if trainer.steps() == 3 {
                trainer.set_learning_rate(0.003)?;
            }
            if trainer.steps() == last_step {
                return Ok(());
            }
        }
        trainer.finish_epoch()?;
    }
    Ok(())
}

#[test]
fn it_resumes_with_the_bits_of_an_unbroken_run_in_either_order_of_the_groups() {
    let unbroken = agreed(2, |bps| {
        let mut trainer = start(&bps, ["encoder", "head"])?;
        train(&bps, &mut trainer, u64::MAX)?;
        Ok(trainer.into_model())
    });
    let again = tempfile::NamedTempFile::new().unwrap();
    for groups in [["encoder", "head"], ["head", "encoder"]] {
        let resumed = agreed(2, |bps| {
            let mut trainer = start(&bps, groups)?;
            trainer.load(FILE)?;
            assert_eq!((trainer.steps(), trainer.epoch(), trainer.batches()), (8, 1, 3));
            // The file has no count of samples, so neither has one that is saved in the same epoch.
            train(&bps, &mut trainer, 9)?;
            trainer.save(&again)?;
            trainer.load(&again)?;
            train(&bps, &mut trainer, u64::MAX)?;
            Ok(trainer.into_model())
        });
        assert_eq!(resumed, unbroken, "{groups:?}");
    }
}

#[test]
fn only_another_order_of_the_groups_gets_a_warning() {
    as_member(|bps, order| {
        let (first, second) = order.split_once(' ').unwrap();
        start(bps, [first, second]).unwrap().load(FILE).unwrap();
    });
    let log = |order| Processes::start(&[0, 0], 0, 64, order).succeed();
    assert_eq!(log("encoder head"), "");
    assert_eq!(log("head encoder").matches("their order seems to differ").count(), 1);
}
