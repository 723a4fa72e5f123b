//! A trainer's checkpoints.

use std::fs;
use std::path::{Path, PathBuf};

use byteps_core::{
    Adam, DistributedTrainer, Elastic, Element, ErrorKind, KVStore, Result, Runtime, Sgd,
    StoreType, f16,
};

use crate::job::{Job, ROUTES};
use crate::members::{Processes, as_member};
use crate::toy::*;

/// The modes that give the same bits on every run.
const MODES: [&str; 6] = ["ranks", "layers", "store", "easgd", "eamsgd", "downpour"];

struct Run<T> {
    mode: &'static str,
    len: usize,
    of: fn(f32) -> T,
    accumulate: usize,
}

const fn run(mode: &'static str) -> Run<f32> {
    Run { mode, len: 50, of: |x| x, accumulate: 1 }
}

impl<T: Element + Into<f64>> Run<T> {
    fn start(&self, bps: &Runtime) -> Result<Trainer<T>> {
        let filled = |value: f32, len| vec![(self.of)(value + bps.rank() as f32); len];
        let model = Toy(vec![
            ("w", filled(1.0, self.len)),
            ("table", filled(2.0, 6)),
            ("mean", filled(0.0, 1)),
            ("ice", filled(3.0, 1)),
        ]);
        let builder = DistributedTrainer::builder(bps, model).buffers(is("mean")).freeze(is("ice"));
        let builder = builder.accumulate(self.accumulate);
        let builder = builder.group("slow", is("table"), Sgd::new(0.01).momentum(0.5));
        let on = |store_type| KVStore::new(bps, store_type).unwrap();
        let elastic = |elastic: Elastic| elastic.period(3).synchronous();
        match self.mode {
            "ranks" => builder,
            "layers" => builder.layer_by_layer(true),
            "store" => builder.kvstore(&on(StoreType::DistSync)),
            "async" => builder.kvstore(&on(StoreType::DistAsync)),
            "easgd" => builder.elastic(elastic(Elastic::easgd())),
            "free" => builder.elastic(Elastic::easgd().period(3)),
            "eamsgd" => return builder.elastic(elastic(Elastic::eamsgd())).build(Sgd::new(0.01)),
            _ => builder.elastic(elastic(Elastic::downpour())),
        }
        .build(Adam::new(0.01))
    }

    /// Trains to the end of the third epoch, in which later ranks have more batches. `after` a step
    /// says whether to go on.
    fn train(
        &self,
        bps: &Runtime,
        trainer: &mut Trainer<T>,
        mut after: impl FnMut(&mut Trainer<T>) -> Result<bool>,
    ) -> Result<()> {
        for epoch in trainer.epoch()..3 {
            for batch in trainer.batches()..3 + 2 * bps.rank() {
                if trainer.steps() == 2 {
                    trainer.set_learning_rate(0.02)?;
                }
                trainer.wait_all()?;
                let target = (epoch + batch * bps.rank()) as f64;
                let gradient = |name| {
                    (
                        name,
                        trainer
                            .model()
                            .get(name)
                            .iter()
                            .map(|&x| (self.of)((x.into() - target) as f32))
                            .collect(),
                    )
                };
                let gradients = vec![gradient("w"), gradient("table")];
                let mean = &mut trainer.model_mut().get_mut("mean")[0];
                *mean = (self.of)(((*mean).into() + target) as f32);
                trainer.step(gradients, 1 + batch)?;
                if !after(trainer)? {
                    return Ok(());
                }
            }
            trainer.finish_epoch()?;
        }
        trainer.finish_training()
    }

    /// Trains to the end and returns the model's hash, after starting from `from` if there is such
    /// a file.
    fn finish(
        &self,
        bps: &Runtime,
        from: &Path,
        after: impl FnMut(&mut Trainer<T>) -> Result<bool>,
    ) -> Result<u64> {
        let mut trainer = self.start(bps)?;
        trainer.resume(from)?;
        self.train(bps, &mut trainer, after).and_then(|()| trainer.parameter_hash())
    }

    fn resumes_from_every_step(&self, job: Job) {
        let directory = tempfile::tempdir().unwrap();
        let place = |step: u64| directory.path().join(step.to_string());
        Job { chunk_bytes: 64, ..job }.run(|bps| {
            let want = self.finish(&bps, &place(0), |_| Ok(true)).unwrap();
            // At most steps rank 0 has run out of batches, and learns the path from the others.
            let saving = self.finish(&bps, &place(0), |trainer| {
                trainer.save(place(trainer.steps())).map(|()| true)
            });
            assert_eq!(saving, Ok(want), "{}", self.mode);
            for step in [1, 3, 4, 8, 9, 10, 17, 27] {
                assert!(place(step).exists());
                assert_eq!(
                    self.finish(&bps, &place(step), |_| Ok(true)),
                    Ok(want),
                    "{} from {step}",
                    self.mode
                );
            }
        });
    }
}

#[test]
fn a_run_that_is_resumed_has_the_same_bits_in_every_synchronous_mode() {
    for (mode, job) in MODES.into_iter().zip(ROUTES.into_iter().cycle()) {
        run(mode).resumes_from_every_step(job);
        Run { mode, len: 50, of: f16::from_f32, accumulate: 1 }.resumes_from_every_step(ROUTES[1]);
    }
}

#[test]
fn a_save_among_accumulating_batches_changes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let place = |number: usize| directory.path().join(number.to_string());
    for mode in MODES {
        let run = Run { accumulate: 2, ..run(mode) };
        job(3, |bps| {
            let want = run.finish(&bps, &place(99), |_| Ok(true));
            let save = |trainer: &mut Trainer| {
                trainer.save(place(7 * trainer.epoch() + trainer.batches())).map(|()| true)
            };
            assert_eq!(run.finish(&bps, &place(99), save), want, "{mode}");
            for batch in 1..=21 {
                assert_eq!(
                    run.finish(&bps, &place(batch), |_| Ok(true)),
                    want,
                    "{mode} from {batch}"
                );
            }
            want
        });
    }
}

#[test]
fn asynchronous_ranks_that_save_at_their_own_steps_are_joined_by_those_that_wait() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for mode in ["async", "free"] {
        agreed(2, |bps| {
            let mut trainer = run(mode).start(&bps)?;
            for _ in 0..3 {
                for _ in 0..3 + 4 * bps.rank() {
                    trainer.step(vec![("w", vec![1.0; 50])], 1)?;
                    if trainer.steps().is_multiple_of(2) {
                        trainer.save(file.path())?;
                    }
                }
                trainer.finish_epoch()?;
                assert_eq!(trainer.average_metric("loss", bps.rank() as f64, 1)?, 0.5);
            }
            trainer.finish_training().and_then(|()| trainer.load(file.path()))?;
            assert_eq!((trainer.steps(), trainer.epoch()), [(9, 3), (20, 2)][bps.rank()]);
            trainer.with_centre(|model| model.get("w").to_vec())
        });
    }
}

#[test]
fn killed_during_a_save_and_resumed_it_has_the_same_bits() {
    let large = |mode| Run { len: 1 << 20, ..run(mode) };
    as_member(|bps, argument| {
        let (mode, path) = argument.split_once(' ').unwrap();
        let save = |trainer: &mut Trainer| trainer.save(path).map(|()| true);
        let mode = MODES.into_iter().find(|known| *known == mode).unwrap();
        eprintln!("hash {}", large(mode).finish(bps, path.as_ref(), save).unwrap());
    });
    for mode in ["store", "easgd"] {
        let directory = tempfile::tempdir().unwrap();
        let [path, partial] = ["model", "model.partial"].map(|name| directory.path().join(name));
        let start = || Processes::start(&[0, 1], 1, 1 << 16, &format!("{mode} {}", path.display()));
        let want = agreed(2, |bps| large(mode).finish(&bps, &path, |_| Ok(true)));
        // A kill may come too late, when the file has just been renamed.
        let (mut torn, mut attempts) = (0, 0..200);
        while torn < 2 {
            attempts.next().expect("every kill came too late");
            _ = fs::remove_file(&partial);
            let mut job = start();
            let is_writing =
                || path.exists() && fs::metadata(&partial).is_ok_and(|file| file.len() > 0);
            while !is_writing() && job.members[0].try_wait().unwrap().is_none() {
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
            job.members[0].kill().unwrap();
            if job.wait()[0].0 {
                fs::remove_file(&path).unwrap();
            }
            torn += usize::from(partial.exists());
        }
        assert_eq!(start().succeed().matches(&format!("hash {want}")).count(), 2, "{mode}");
        assert!(!partial.exists());
    }
}

fn saved_at(run: &Run<f32>, ranks: usize, step: u64, path: &Path) -> Vec<(Toy, Toy)> {
    job(ranks, |bps| {
        let (mut trainer, mut seen) = (run.start(&bps)?, None);
        run.train(&bps, &mut trainer, |trainer| {
            if trainer.steps() == step {
                trainer.save(path)?;
                seen = Some((trainer.model().clone(), trainer.with_centre(Toy::clone)?));
                trainer.average_metric("no rank goes on before all have looked", 0.0, 1)?;
            }
            Ok(true)
        })?;
        Ok(seen.unwrap())
    })
}

#[test]
fn the_optimizer_may_move_between_the_ranks_and_the_store() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let want = agreed(2, |bps| run("ranks").finish(&bps, "none".as_ref(), |_| Ok(true)));
    for (from, to) in [("ranks", "store"), ("store", "ranks")] {
        saved_at(&run(from), 2, 7, file.path());
        assert_eq!(agreed(2, |bps| run(to).finish(&bps, file.path(), |_| Ok(true))), want);
    }
}

#[test]
fn other_numbers_of_ranks_restart_the_epoch_from_the_centre_with_a_warning() {
    as_member(|bps, argument| {
        let (mode, path) = argument.split_once(' ').unwrap();
        let mut trainer = run(if mode == "store" { "store" } else { "easgd" }).start(bps).unwrap();
        trainer.load(path).unwrap();
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    for mode in MODES.into_iter().chain(["async", "free"]) {
        let (run, step) = (run(mode), if ["async", "free"].contains(&mode) { 2 } else { 7 });
        let saved = saved_at(&run, 2, step, file.path());
        for ranks in [1, 2, 3] {
            job(ranks, |bps| {
                let mut trainer = run.start(&bps)?;
                trainer.load(file.path())?;
                let batches = if ranks == 2 { 2 } else { 0 };
                assert_eq!(
                    (trainer.steps(), trainer.epoch(), trainer.batches()),
                    (step, step as usize / 5, batches)
                );
                let want = if ranks == 2 && mode != "async" && mode != "layers" {
                    &saved[bps.rank()].0
                } else {
                    &saved[0].1
                };
                assert_eq!(trainer.model(), want, "{mode} on {ranks}");
                assert_eq!(
                    trainer.with_centre(|model| model.get("w").to_vec())?,
                    saved[0].1.get("w")
                );
                bps.barrier().and_then(|()| run.train(&bps, &mut trainer, |_| Ok(true)))
            });
        }
        let warnings = |hosts| {
            Processes::start(hosts, 0, 64, &format!("{mode} {}", file.path().display())).succeed()
        };
        if ["store", "easgd"].contains(&mode) {
            assert_eq!(warnings(&[0, 1]), "");
            let warning = warnings(&[0, 0, 0]);
            assert!(
                warning.contains("is of 2 rank(s), and this job has 3")
                    && warning.lines().count() == 1,
                "{warning}"
            );
            assert_eq!(warning.contains("from the centre"), mode == "easgd");
        }
    }
}

#[test]
fn a_changed_setting_is_named_with_the_tensor_that_it_spoils() {
    let file = tempfile::NamedTempFile::new().unwrap();
    job(2, |bps| {
        let start = || Trainer::builder(&bps, Toy::new(&[("w", &[0.0]), ("v", &[0.0])]));
        let (plain, heavy) = (|| Sgd::new(0.1), || Sgd::new(0.1).momentum(0.9));
        for (mut saver, mut loader, phrase) in [
            (start().build(heavy())?, start().build(plain())?, "lost its momentum"),
            (start().build(plain())?, start().build(heavy())?, "gained or lost"),
            (start().build(heavy())?, start().freeze(is("v")).build(heavy())?, "frozen"),
            (
                start().build(plain())?,
                start().group("slow", is("v"), plain()).build(plain())?,
                "number of parameter groups",
            ),
        ] {
            saver.save(&file)?;
            assert_error(&loader.load(&file).unwrap_err(), ErrorKind::Checkpoint, &[phrase]);
        }
        Ok(())
    });
}

#[test]
fn a_checkpoint_of_something_else_is_refused_and_changes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let place = |name: &str| directory.path().join(name);
    for (name, run) in [("easgd", run("easgd")), ("longer", Run { len: 51, ..run("ranks") })] {
        saved_at(&run, 2, 2, &place(name));
    }
    job(2, |bps| KVStore::new(&bps, StoreType::DistSync)?.save(place("store")));
    job(2, |bps| {
        Trainer::new(&bps, Toy::new(&[("w", &[0.0; 50])]), Sgd::new(0.1))?.save(place("sgd"))
    });
    for mode in ["ranks", "store"] {
        agreed(2, |bps| {
            let (want, mut trainer) =
                (run(mode).finish(&bps, &place("none"), |_| Ok(true))?, run(mode).start(&bps)?);
            run(mode).train(&bps, &mut trainer, |trainer| Ok(trainer.steps() < 2))?;
            for (name, phrase) in [
                ("easgd", "saved by a trainer with EASGD, not a trainer"),
                ("longer", "\"w\" is f32[51], not f32[50]"),
                ("store", "saved by a store"),
                ("sgd", "parameter 'w' was sgd, and is now adam"),
                ("none", "No such file"),
            ] {
                assert_error(
                    &trainer.load(place(name)).unwrap_err(),
                    ErrorKind::Checkpoint,
                    &[phrase],
                );
            }
            assert_error(
                &trainer.save(place("store/below")).unwrap_err(),
                ErrorKind::Checkpoint,
                &["cannot save"],
            );
            run(mode).train(&bps, &mut trainer, |_| Ok(true))?;
            trainer.parameter_hash().map(|hash| assert_eq!(hash, want))
        });
    }
}

#[test]
fn a_rank_that_saves_alone_is_told_that_all_must() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for mode in ["ranks", "store", "easgd"] {
        let error = verdict(2, |bps| {
            let save = |trainer: &mut Trainer| {
                if bps.rank() == 0 { trainer.save(file.path()) } else { Ok(()) }
            };
            run(mode)
                .finish(&bps, "none".as_ref(), |trainer| save(trainer).map(|()| true))
                .map(drop)
        });
        assert_error(&error, ErrorKind::Mismatch, &["rank 0 saves", "all ranks must call save"]);
    }
}

#[test]
fn format_version_1_opens() {
    for mode in ["store", "eamsgd", "downpour"] {
        let path = PathBuf::from(env!("CARGO_MANIFEST_DIR"))
            .join(format!("tests/data/checkpoints/v1-trainer-{mode}.safetensors"));
        let run = Run { mode, len: 5, of: f16::from_f32, accumulate: 1 };
        agreed(2, |bps| {
            let mut trainer = run.start(&bps)?;
            trainer.load(&path)?;
            assert_eq!((trainer.steps(), trainer.epoch(), trainer.batches()), (7, 1, 2));
            run.train(&bps, &mut trainer, |_| Ok(true))?;
            assert_eq!(trainer.parameter_hash(), run.finish(&bps, "none".as_ref(), |_| Ok(true)));
            Ok(())
        });
    }
}
