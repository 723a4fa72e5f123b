//! The training program of most of these tests. It checks at every step that each sample has counted once
//! in each epoch, and that the average is over the samples that counted.
//!
//! It trains until the test releases it, or for `TEST_STEPS` steps. Words in `TEST_CASE` vary it.

use std::time::Duration;
use std::{env, thread};

use byteps::{Adam, KVStore, Minibatch, Result, Sampler, Schedule, Sgd, Step, StoreType};
use fastrand::Rng;
use rustix::process::{Signal, getpid, kill_process};

use crate::model::{Net, Tensors, Trainer};
use crate::rank::{Rank, as_process, is_released};

/// The batch size does not divide the samples, and an epoch's last batch has fewer than there are ranks.
const SAMPLES: usize = 37;
const BATCH_SIZE: usize = 7;
const WEIGHTS: usize = 30_000;
const RATE: f64 = 0.01;

/// The sample that kills every rank that gets it, in the case `poison`.
pub const POISON: usize = 23;

pub fn number(variable: &str) -> Option<u64> {
    env::var(variable).ok().map(|text| text.parse().unwrap())
}

pub fn die() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!()
}

/// In a rank's process, runs the program and exits.
pub fn as_trainer() {
    as_member(train);
}

/// In a rank's process, joins the job, runs `part`, shuts down and exits.
pub fn as_member(part: impl FnOnce(&Rank) -> Result<()>) {
    as_process(|| {
        let rank = Rank::new(byteps::init()?);
        part(&rank).and_then(|()| rank.shutdown())
    });
}

pub fn build(rank: &Rank) -> Result<Trainer> {
    // Each process starts from other weights, unless it is the first rank 0.
    let mut rng =
        Rng::with_seed(if rank.is(0) && !rank.is_joiner() { 1 } else { fastrand::u64(..) });
    let weights = (0..WEIGHTS).map(|_| rng.f32()).collect();
    let tensors =
        vec![("marks", vec![0.0; SAMPLES]), ("statistics", vec![0.0; 3]), ("weights", weights)];
    let mut builder = Trainer::builder(rank, Net::new(&rank.place, tensors))
        .group("marks", |p| p.name() == "marks", Sgd::new(RATE))
        .buffers(|p| p.name() == "statistics")
        .schedule(Schedule::cosine(0.5).over(50))
        .drift_check_interval(5)
        .accumulate(if rank.case().contains("accumulate") { 2 } else { 1 });
    if rank.case().contains("store") {
        builder = builder.kvstore(&KVStore::new(rank, StoreType::DistSync)?);
    }
    builder.build(Adam::new(RATE))
}

/// Makes a forward pass, which changes the statistics, and returns the gradients. That of `marks` is the
/// mean of the samples' one-hot vectors.
fn gradients(net: &mut Net, batch: &Minibatch<usize>, offset: f32) -> Tensors {
    let mut rng = Rng::with_seed(batch.seed());
    let statistic = &mut net.tensors[1].1[0];
    *statistic = 0.9 * *statistic + rng.f32();
    let (factor, shift) = (*statistic, rng.f32() + offset);
    let mut marks = vec![0.0; SAMPLES];
    batch.iter().for_each(|&sample| marks[sample] = 1.0 / batch.len() as f32);
    let weights = net.tensors[2].1.iter().map(|weight| factor * weight - shift).collect();
    vec![("marks", marks), ("weights", weights)]
}

fn train(rank: &Rank) -> Result<()> {
    let has = |word| rank.case().split(' ').any(|one| one == word);
    let mut trainer = build(rank)?;
    let counts = trainer.keep("counts", vec![0_usize; SAMPLES])?;
    let batches = trainer.keep("batches", 0_u32)?;
    let path = env::var("TEST_CHECKPOINT").ok();
    if let Some(path) = &path {
        trainer.auto_checkpoint(path, 3)?;
    }
    if rank.is_joiner() && has("slow_joiner") {
        rank.hold();
    }
    if rank.is_joiner() && has("frail_joiner") {
        die();
    }
    let sampler = match has("stream") {
        true => Sampler::stream(|_| Ok(0..SAMPLES), BATCH_SIZE),
        false => Sampler::indexed(SAMPLES, BATCH_SIZE),
    };
    let mut sampler = sampler.steps(number("TEST_STEPS").unwrap_or(u64::MAX));
    let mut has_stepped = false;
    while let Some(batch) = trainer.next_batch(&mut sampler)? {
        // A joiner must get this count from before the step, and the metric that the others have had.
        let count = batches.update(|count| std::mem::replace(count, *count + 1));
        let metric = trainer.average_metric("count", count.into(), 1)?;
        assert!((metric - f64::from(count)).abs() < 1e-6, "{metric} is not {count}");
        if has("poison") && !batch.is_padding() && batch.epoch() == 1 && batch.contains(&POISON) {
            die();
        }
        assert!(!(has("panic") && rank.is(1) && trainer.steps() == 3), "a bug in the program");
        let gradients = gradients(trainer.model_mut(), &batch, count as f32 % 3.0);
        thread::sleep(Duration::from_millis(2));
        if number("TEST_DEATH_STEP") == Some(trainer.steps() + 1) && !rank.is_joiner() {
            let delay = Duration::from_micros(number("TEST_DEATH_MICROS").unwrap_or(0));
            thread::spawn(move || {
                thread::sleep(delay);
                die()
            });
        }
        let Some(step) = trainer.step_on(&batch, gradients, 1.0)? else { continue };

        let samples = match step.outcome {
            Step::Applied { samples, .. } => samples,
            // Without a policy a store makes the updates, and keeps the marks of earlier steps.
            Step::Stored { .. } => {
                trainer.model_mut().tensors[0].1.fill(0.0);
                continue;
            }
            _ => 0,
        };
        let epochs = trainer.epoch();
        counts.update(|counts| {
            for (count, mark) in counts.iter_mut().zip(&mut trainer.model_mut().tensors[0].1) {
                let times = -f64::from(std::mem::take(mark)) * samples as f64 / step.learning_rate;
                assert!(
                    (times - times.round()).abs() < 1e-3,
                    "a wrong average: {times} of {samples}"
                );
                *count += times.round() as usize;
            }
            let most = if epochs > batch.epoch() { epochs } else { epochs + 1 };
            assert!(
                counts.iter().all(|count| (epochs..=most).contains(count)),
                "{epochs}: {counts:?}"
            );
        });
        if !std::mem::replace(&mut has_stepped, true) {
            eprintln!("under way");
        }
        for change in trainer.take_changes() {
            let (lost, left, joined) = (change.lost.len(), change.left.len(), change.joined.len());
            let is_root = trainer.is_root();
            eprintln!(
                "ranks={} lost={lost} left={left} joined={joined} root={is_root}: {change}",
                change.ranks
            );
            if has("abort") && is_root {
                return Err(rank.abort("enough"));
            }
            if has("mismatch") && is_root {
                trainer.average_metric("another", 0.0, 1)?;
            }
        }
        if samples < BATCH_SIZE && !batch.ends_epoch() {
            eprintln!("a short step");
        }
        if is_released() {
            trainer.request_stop();
        }
    }
    eprintln!("result: {} {:016x}", trainer.steps(), trainer.parameter_hash()?);
    Ok(())
}
