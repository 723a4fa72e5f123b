//! Times a small tensor of high priority while a large one of low priority fills the links.
//!
//! It is one rank under any launcher, and is meant for links on which 100 MB take a while:
//! `benches/compare.py --rows urgent` provides them. `ITERS` sets the number of samples. Rank 0
//! prints one line of JSON.

use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, thread};

use byteps::{Op, Runtime};

const LARGE_BYTES: usize = 100_000_000;
const URGENT_BYTES: usize = 64 << 10;

/// The samples start between these fractions of the time that the large tensor takes alone.
const FIRST_SAMPLE: f64 = 0.15;
const LAST_SAMPLE: f64 = 0.6;

/// The data repeats after this many elements. It is prime, so that a misplaced chunk shows.
const PERIOD: usize = 251;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("urgent: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result {
    let samples = samples()?;
    let bps = byteps::init()?;

    // Sum each tensor once alone, which declares the names and shows how long the large one takes.
    time_sum(&bps, "urgent", URGENT_BYTES, Instant::now())?;
    let mut alone_us = time_sum(&bps, "large", LARGE_BYTES, Instant::now())?;
    bps.push_pull("time alone", &mut alone_us, Op::Min)?;

    // The ranks keep in step by the clock. A barrier before each sample would drain the queues that
    // the sample is meant to overtake.
    let large = contribution(&bps, LARGE_BYTES);
    bps.barrier()?;
    let start = Instant::now();
    let pending = bps.push_pull_async("large", large, Op::Sum.priority(-1))?;
    let mut times_us = Vec::with_capacity(samples);
    for sample in 0..samples {
        let fraction = FIRST_SAMPLE + (LAST_SAMPLE - FIRST_SAMPLE) * sample as f64 / samples as f64;
        let due = start + Duration::from_secs_f64(fraction * alone_us / 1e6);
        times_us.push(time_sum(&bps, "urgent", URGENT_BYTES, due)?);
    }
    if pending.is_done() {
        let why = "the large tensor ended first: it was not overtaken, or the links are too fast";
        return Err(bps.abort(why).into());
    }
    check(&bps, "large", &pending.wait()?.0)?;

    bps.push_pull("times", &mut times_us, Op::Max)?;
    times_us.sort_by(f64::total_cmp);
    if bps.rank() == 0 {
        let line = serde_json::json!({
            "peer": "byteps",
            "ranks": bps.size(),
            "bytes": URGENT_BYTES,
            "behind_bytes": LARGE_BYTES,
            "median_us": times_us[samples / 2].round(),
            "min_us": times_us[0].round(),
            "max_us": times_us[samples - 1].round(),
            "iters": samples,
        });
        println!("{line}");
    }
    Ok(bps.shutdown()?)
}

fn samples() -> Result<usize> {
    let value = env::var_os("ITERS").unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" | "0" => Ok(9),
        text => match text.parse() {
            Ok(samples @ 1..=1000) => Ok(samples),
            _ => Err(format!("ITERS is {value:?}, but must be a whole number up to 1000").into()),
        },
    }
}

/// Starts a sum of high priority when it is `due`, checks it, and returns its microseconds.
fn time_sum(bps: &Runtime, name: &str, bytes: usize, due: Instant) -> Result<f64> {
    let mut tensor = contribution(bps, bytes);
    thread::sleep(due.saturating_duration_since(Instant::now()));
    let start = Instant::now();
    bps.push_pull(name, &mut tensor, Op::Sum.priority(1))?;
    let time_us = start.elapsed().as_secs_f64() * 1e6;
    check(bps, name, &tensor)?;
    Ok(time_us)
}

/// Makes this rank's input. It has small integers, so that the sum is exact in any order.
fn contribution(bps: &Runtime, bytes: usize) -> Vec<f32> {
    let offset = bps.rank() % 2;
    (0..bytes / size_of::<f32>()).map(|i| (i % PERIOD + offset) as f32).collect()
}

fn check(bps: &Runtime, name: &str, tensor: &[f32]) -> Result {
    let ranks = bps.size();
    if tensor.iter().enumerate().all(|(i, &sum)| sum == (i % PERIOD * ranks + ranks / 2) as f32) {
        return Ok(());
    }
    Err(bps.abort(&format!("the sum of {name:?} is wrong")).into())
}
