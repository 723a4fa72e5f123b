//! A rank that is a process of its own, and is killed.

use std::env;
use std::process::{Command, Stdio};

use byteps_core::{Adam, Config, ErrorKind, Result, Runtime, Scheduler, Values};

use crate::toy::{Toy, Trainer, job};

const THIS_TEST: &str = "processes::a_killed_process_leaves_the_survivor_at_a_whole_step";
/// A variable that is set in the child process, which runs this same test as rank 1.
const COORDINATOR: &str = "TRAINER_TEST_COORDINATOR";
const LEN: usize = 200_000;

fn start(bps: &Runtime) -> Result<Trainer> {
    let model = Toy(vec![("a", vec![bps.rank() as f32; LEN]), ("b", vec![1.0; 3])]);
    Trainer::builder(bps, model).accumulate(2).clip_norm(10.0).build(Adam::new(0.1))
}

/// Trains for three steps. The ranks differ in their batches, and rank 1 has no gradient for `b`.
/// With `pushes`, the gradient of `a` is pushed before the step.
fn epoch(rank: usize, trainer: &mut Trainer, until_step: u64, pushes: bool) -> Result<()> {
    for batch in 0..[6, 3][rank] {
        if trainer.steps() == until_step {
            return Ok(());
        }
        let value = (batch + rank) as f32 - 2.5;
        let mut gradients = vec![("a", vec![value; LEN]), ("b", vec![-value; 3])];
        gradients.truncate(2 - rank);
        if pushes {
            trainer.begin_backward(1 + batch + rank)?;
            trainer.push("a", Values::new(&gradients.remove(0).1))?;
        }
        trainer.step(gradients, 1 + batch + rank)?;
    }
    trainer.finish_epoch()
}

fn train(rank: usize, trainer: &mut Trainer, until_step: u64, pushes: bool) -> Result<()> {
    while trainer.steps() < until_step {
        epoch(rank, trainer, until_step, pushes)?;
    }
    Ok(())
}

fn kill_on(host: &str, pushes: bool) {
    let scheduler = Scheduler::start(&Config::new().size(2).coordinator("127.0.0.1:0")).unwrap();
    let address = scheduler.address().to_string();
    let mut child = Command::new(env::current_exe().unwrap())
        .args(["--exact", THIS_TEST])
        .env(COORDINATOR, &address)
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let bps = Runtime::start(Config::new().rank(0, 2).coordinator(address).host_id(host)).unwrap();
    let mut survivor = start(&bps).unwrap();
    train(0, &mut survivor, 6, pushes).unwrap();
    let error = std::thread::scope(|scope| {
        scope.spawn(|| child.kill().unwrap());
        train(0, &mut survivor, u64::MAX, pushes).unwrap_err()
    });
    child.wait().unwrap();
    assert_eq!((error.kind(), error.culprit()), (ErrorKind::PeerLost, Some(1)), "{error}");

    // Rank 1 goes on to the end of the epoch, so it may find the root gone.
    let steps = survivor.steps();
    let unbroken = job(2, |bps| {
        let mut trainer = start(&bps)?;
        _ = train(bps.rank(), &mut trainer, steps, false);
        Ok(trainer)
    });
    assert!(survivor.model() == unbroken[0].model(), "after {steps} steps");
    assert_eq!(survivor.optimizer_state().unwrap(), unbroken[0].optimizer_state().unwrap());
}

#[test]
fn a_killed_process_leaves_the_survivor_at_a_whole_step() {
    if let Ok(address) = env::var(COORDINATOR) {
        let bps = Runtime::start(Config::new().rank(1, 2).coordinator(address).host_id("one"));
        _ = bps.and_then(|bps| train(1, &mut start(&bps)?, u64::MAX, false));
        return;
    }
    // The ranks exchange through shared memory in one run, and over TCP in the other.
    for pushes in [false, true] {
        kill_on("one", pushes);
        kill_on("another", pushes);
    }
}
