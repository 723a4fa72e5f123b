//! Training that makes no progress: steps that are all skipped, and parameters with no gradient.

use byteps_core::{ErrorKind, KVStore, Sgd, Step, StoreType, Values, f16};

use crate::members::{Processes, as_member};
use crate::modes::{MODES, start};
use crate::toy::{Toy, Trainer, agreed, assert_error, is, job, named, scalar, verdict};

fn pair(a: f32, b: f32) -> Toy {
    Toy::new(&[("a", &[a]), ("b", &[b])])
}

#[test]
fn the_hundredth_skipped_step_in_a_row_ends_the_job_and_names_the_rank() {
    for mode in MODES {
        let error = verdict(3, |bps| {
            let mut trainer = start(&bps, pair(0.0, 0.0), mode)?;
            let b = if bps.rank() == 1 { f32::NAN } else { 1.0 };
            // Rank 0 has run out of batches by then.
            for _ in 0..[50, 100, 100][bps.rank()] {
                trainer.wait_all()?;
                trainer.step(pair(1.0, b).0, 1)?;
            }
            trainer.finish_epoch()?;
            trainer.finish_training()
        });
        let phrases = ["100 steps in a row", "because rank 1 gave gradients with NaN", "of 'b'"];
        assert_error(&error, ErrorKind::Aborted, &phrases);
        assert_eq!(error.culprit(), Some(1), "{mode}");
    }
}

#[test]
fn all_ranks_that_pushed_such_gradients_are_named() {
    let error = verdict(3, |bps| {
        let mut trainer = start(&bps, pair(0.0, 0.0), "ranks")?;
        for _ in 0..100 {
            trainer.begin_backward(1)?;
            trainer.push("a", Values::new(&[[f32::INFINITY, 1.0, f32::NAN][bps.rank()]]))?;
            trainer.step(named(&[("b", &[1.0])]), 1)?;
        }
        Ok(())
    });
    assert_error(&error, ErrorKind::Aborted, &["because ranks 0, 2 gave gradients", "of 'a'"]);
}

#[test]
fn if_only_the_sum_overflows_the_rank_with_the_largest_gradient_is_named() {
    let error = verdict(2, |bps| {
        let builder = Trainer::builder(&bps, scalar(f16::ZERO)).sum_over_workers(true);
        let store = KVStore::new(&bps, StoreType::DistSync)?;
        let mut trainer = builder.kvstore(&store).build(Sgd::new(0.1))?;
        for _ in 0..100 {
            trainer.step(scalar(f16::from_f32([40e3, 60e3][bps.rank()])).0, 1)?;
        }
        Ok(())
    });
    assert_error(&error, ErrorKind::Aborted, &["too large to add up", "of 'w' on rank 1"]);
}

#[test]
fn one_good_step_starts_the_count_of_skips_again() {
    for mode in MODES {
        let skipped = agreed(2, |bps| {
            let mut trainer = start(&bps, scalar(0.0), mode)?;
            for step in 1..200 {
                trainer.wait_all()?;
                let outcome =
                    trainer.step(scalar(if step == 100 { 1.0 } else { f32::NAN }).0, 1)?;
                assert_eq!(outcome == Step::Skipped, step != 100, "{mode}");
            }
            trainer.finish_training()?;
            Ok(trainer.skipped_steps())
        });
        assert_eq!(skipped, 198, "{mode}");
    }
}

#[test]
fn parameters_with_no_gradient_are_named_once_after_ten_steps_or_a_shorter_epoch() {
    as_member(|bps, argument| {
        let (steps, mode) = argument.split_once(' ').unwrap();
        let mut trainer = start(bps, pair(0.0, 0.0), mode).unwrap();
        for _ in 0..steps.parse().unwrap() {
            trainer.wait_all().unwrap();
            trainer.step(named(&[("a", &[1.0])]), 1).unwrap();
        }
        trainer.finish_epoch().and_then(|()| trainer.finish_training()).unwrap();
    });
    for (steps, mode) in MODES.map(|mode| (25, mode)).into_iter().chain([(3, "ranks")]) {
        let log = Processes::start(&[0, 0], 0, 64, &format!("{steps} {mode}")).succeed();
        let warning = format!("in {} step(s), so they do not learn: 'b'.", steps.min(10));
        let speakers = if ["ranks", "layers", "store"].contains(&mode) { 1 } else { 2 };
        assert_eq!(log.matches(&warning).count(), speakers, "{mode}: {log}");
    }
}

#[test]
fn one_gradient_on_one_rank_counts_and_frozen_parameters_need_none() {
    job(2, |bps| {
        let model = Toy(["frozen", "never", "once"].map(|name| (name, vec![0.0])).into());
        let mut trainer =
            Trainer::builder(&bps, model).freeze(is("frozen")).build(Sgd::new(0.1))?;
        trainer.step(if bps.rank() == 1 { named(&[("once", &[0.0])]) } else { Vec::new() }, 1)?;
        trainer.step(Vec::new(), 1)?;
        assert_eq!(trainer.parameters_without_gradient(), ["never"]);
        Ok(())
    });
}
