//! A run that resumes in mid-epoch, with the same batch size or another.

use std::path::Path;

use byteps_core::{ErrorKind, Result, Runtime, Sgd, Sharder};

use crate::toy::{Trainer, assert_error, job, scalar, verdict};

/// The loop of the documentation, and the ways in which programs vary it.
#[derive(Clone, Copy, Debug)]
struct Loop {
    samples: usize,
    batch_size: usize,
    drops_short_batch: bool,
    has_sharder: bool,
    /// Gives the count that `step` is told, from a batch's samples and its number.
    weight: fn(usize, usize) -> usize,
}

fn plain(samples: usize, batch_size: usize) -> Loop {
    Loop { samples, batch_size, drops_short_batch: false, has_sharder: true, weight: |len, _| len }
}

fn start(bps: &Runtime) -> Result<Trainer> {
    Trainer::new(bps, scalar(0.0), Sgd::new(1.0))
}

impl Loop {
    fn batches(&self, bps: &Runtime, epoch: usize) -> Vec<Vec<usize>> {
        let share = match self.has_sharder {
            true => Sharder::new(bps, self.samples).shuffled(epoch),
            false => (0..self.samples).collect(),
        };
        let is_taken = |batch: &&[usize]| !self.drops_short_batch || batch.len() == self.batch_size;
        share.chunks(self.batch_size).filter(is_taken).map(Vec::from).collect()
    }

    /// Trains for two epochs, and saves after each step in a file named for its number.
    fn save_every_step(&self, bps: &Runtime, directory: &Path) -> Result<()> {
        let mut trainer = start(bps)?;
        for epoch in 0..2 {
            for (at, batch) in self.batches(bps, epoch).iter().enumerate() {
                trainer.step(scalar(1.0).0, (self.weight)(batch.len(), at))?;
                trainer.save(directory.join(trainer.steps().to_string()))?;
            }
            trainer.finish_epoch()?;
        }
        Ok(())
    }

    /// Goes on to the end of the third epoch. Returns how many samples the resumed epoch took.
    fn resume(&self, bps: &Runtime, directory: &Path, step: usize) -> Result<usize> {
        let mut trainer = start(bps)?;
        trainer.load(directory.join(step.to_string()))?;
        let mut taken = Vec::new();
        for epoch in trainer.epoch()..3 {
            let mut samples = 0;
            for (at, batch) in self.batches(bps, epoch).iter().enumerate().skip(trainer.batches()) {
                trainer.step(scalar(1.0).0, (self.weight)(batch.len(), at))?;
                samples += batch.len();
            }
            trainer.finish_epoch()?;
            taken.push(samples);
        }
        Ok(taken[0])
    }

    /// Calls `check` with the directory of this loop's checkpoints, each one's step, and the
    /// samples that its epoch had taken.
    fn for_each_checkpoint(&self, check: impl Fn(&Path, usize, usize)) {
        let directory = tempfile::tempdir().unwrap();
        job(1, |bps| self.save_every_step(&bps, directory.path()));
        let per_epoch = job(1, |bps| Ok(self.batches(&bps, 0).len()))[0];
        for step in 1..=2 * per_epoch {
            let batches = (step - 1) % per_epoch + 1;
            check(directory.path(), step, self.samples.min(batches * self.batch_size));
        }
    }

    fn resume_alone(&self, directory: &Path, step: usize) -> Result<usize> {
        job(1, |bps| Ok(self.resume(&bps, directory, step))).remove(0)
    }
}

#[test]
fn another_batch_size_is_an_error_that_names_both_sizes() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    job(2, |bps| plain(1920, 32).save_every_step(&bps, path));
    assert_eq!(job(2, |bps| plain(1920, 32).resume(&bps, path, 15)), [480, 480]);
    // These would take 720, 240, 30 and none of the 480 samples that remain.
    for (size, named) in [(16, "16;"), (48, "48;"), (62, "30 (or 62"), (64, "64 or more")] {
        let error = verdict(2, |bps| plain(1920, size).resume(&bps, path, 15).map(drop));
        let new = format!("this run has batch size {named}");
        assert_error(&error, ErrorKind::Aborted, &["with batch size 32, after 480 samples", &new]);
    }
}

#[test]
fn wherever_the_save_was_a_new_batch_size_gives_an_error_or_the_remaining_samples() {
    for (samples, old_size) in [(12, 3), (13, 3), (17, 2), (23, 4)] {
        plain(samples, old_size).for_each_checkpoint(|directory, step, seen| {
            for size in 1..=samples {
                let case = format!("{samples} samples, step {step}, from {old_size} to {size}");
                match plain(samples, size).resume_alone(directory, step) {
                    Ok(taken) => assert_eq!(taken, samples - seen, "{case}"),
                    Err(error) => {
                        let old = format!("with batch size {old_size},");
                        assert_error(&error, ErrorKind::Aborted, &[&old]);
                        // After the epoch's last step, a larger size skips the right samples.
                        assert!(size < old_size || (size > old_size && seen < samples), "{case}");
                    }
                }
            }
        });
    }
}

#[test]
fn a_loop_that_keeps_its_batch_size_resumes_from_every_step() {
    let weights: [fn(usize, usize) -> usize; 3] =
        [|len, _| len, |len, _| 5 * len, |len, at| len + at * at % 3];
    for samples in [12, 14] {
        for weight in weights {
            for [drops_short_batch, has_sharder] in [[false, true], [true, true], [false, false]] {
                let same = Loop { drops_short_batch, has_sharder, weight, ..plain(samples, 3) };
                let whole = if drops_short_batch { 12 } else { samples };
                same.for_each_checkpoint(|directory, step, seen| {
                    let taken = same.resume_alone(directory, step);
                    assert_eq!(taken, Ok(whole - seen), "{same:?} from step {step}");
                });
            }
        }
    }
}

#[test]
fn another_batch_size_is_also_found_without_a_sharder() {
    let own = |size| Loop { has_sharder: false, ..plain(60, size) };
    let directory = tempfile::tempdir().unwrap();
    job(1, |bps| own(6).save_every_step(&bps, directory.path()));
    for (step, size) in [(1, 3), (2, 8), (5, 3), (5, 8)] {
        let error = own(size).resume_alone(directory.path(), step).unwrap_err();
        let new = format!("this run has batch size {size};");
        assert_error(&error, ErrorKind::Aborted, &["with batch size 6,", &new]);
    }
}

#[test]
fn the_batch_size_may_change_between_epochs_and_in_a_loop_that_skips_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    job(2, |bps| plain(80, 4).save_every_step(&bps, path));
    job(2, |bps| {
        let mut trainer = start(&bps)?;
        trainer.load(path.join("5"))?;
        trainer.finish_epoch()?;
        trainer.save(path.join("0"))?;
        assert_eq!(plain(80, 7).resume(&bps, path, 0)?, 40);

        trainer.load(path.join("5"))?;
        for batch in plain(80, 7).batches(&bps, 0) {
            trainer.step(scalar(1.0).0, batch.len())?;
        }
        trainer.finish_epoch()?;
        assert_eq!(trainer.steps(), 5 + 6);
        Ok(())
    });
}

#[test]
fn a_program_may_give_up_the_rest_of_the_epoch_and_take_any_batch_size() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    job(1, |bps| plain(40, 4).save_every_step(&bps, path));
    for (step, size, has_sharder) in [(5, 4, true), (15, 4, true), (15, 8, true), (15, 8, false)] {
        job(1, |bps| {
            let next = Loop { has_sharder, ..plain(40, size) }.batches(&bps, 2);
            let mut trainer = start(&bps)?;
            trainer.load(path.join(step.to_string()))?;
            if trainer.batches() > 0 {
                trainer.finish_epoch()?;
            }
            for batch in next {
                trainer.step(scalar(1.0).0, batch.len())?;
            }
            trainer.finish_epoch()?;
            assert_eq!(trainer.steps(), (step + 40 / size) as u64);
            Ok(())
        });
    }
}

#[test]
fn a_loop_that_cycles_through_its_share_resumes_before_a_short_batch() {
    let directory = tempfile::tempdir().unwrap();
    job(1, |bps| plain(14, 3).save_every_step(&bps, directory.path()));
    job(1, |bps| {
        let mut trainer = start(&bps)?;
        trainer.load(directory.path().join("4"))?;
        let cycle = (0..3).flat_map(|pass| plain(14, 3).batches(&bps, pass));
        for batch in cycle.skip(trainer.batches()) {
            trainer.step(scalar(1.0).0, batch.len())?;
        }
        trainer.finish_epoch()?;
        assert_eq!(trainer.steps(), 15);
        Ok(())
    });
}
