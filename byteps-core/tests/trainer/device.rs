//! What the trainer asks of a device.

use byteps_core::{Adam, DistributedTrainer, ErrorKind, Result, Runtime};

use crate::remote::{OnDevice, READS, ROOM, Remote};
use crate::toy::{agreed, assert_close, assert_error, job};

/// Trains for so many steps of two batches each.
fn train(bps: &Runtime, steps: usize) -> Result<DistributedTrainer<OnDevice<Vec<f32>>>> {
    let model = OnDevice([1.0, 2.0, 3.0].map(|value| Remote(vec![value + bps.rank() as f32; 2])));
    let builder = DistributedTrainer::builder(bps, model).accumulate(2).clip_norm(1.0);
    let mut trainer = builder.build(Adam::new(0.1))?;
    for _ in 0..2 * steps {
        trainer.step(Some(Remote(vec![1.0 + bps.rank() as f32, -1.0])), 1)?;
    }
    Ok(trainer)
}

#[test]
fn a_step_reads_the_device_once_and_only_checks_and_saving_read_tensors() {
    let values = agreed(2, |bps| {
        let mut trainer = train(&bps, 5)?;
        assert_eq!(READS.take(), [5, 0]);
        trainer.finish_epoch()?;
        assert_eq!(READS.take(), [0, 2]);
        trainer.optimizer_state()?;
        assert_eq!(READS.take(), [0, 4]);
        Ok(trainer.into_model().0.map(|array| array.0).concat())
    });
    // With a constant gradient, each of Adam's steps is as long as the rate.
    assert_close(&values, &[0.5, 1.5, 1.5, 2.5, 3.0, 3.0]);
}

#[test]
fn a_device_that_fails_at_any_operation_ends_the_job_for_all_ranks() {
    let operations = agreed(2, |bps| train(&bps, 1).map(|_| usize::MAX - ROOM.get()));
    assert!(operations > 30, "{operations}");
    for room in 0..operations {
        let errors = job(2, |bps| {
            ROOM.set([usize::MAX, room][bps.rank()]);
            Ok(train(&bps, 2).unwrap_err())
        });
        for error in errors {
            assert_error(&error, ErrorKind::Device, &["out of memory"]);
            assert_eq!(error.culprit(), Some(1));
        }
    }
}
