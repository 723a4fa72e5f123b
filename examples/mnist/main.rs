//! Trains a classifier of handwritten digits on several workers.
//!
//! ```text
//! cargo run --release --example mnist -- --workers 2
//! ```

mod data;
mod device;
mod idx;
mod mode;
mod net;

use std::io::{self, Write};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use byteps::candle::overlap;
use byteps::{Compression, DistributedTrainer, Runtime, Sgd, Sharder};
use candle_core::{D, DType, Device, Module};
use candle_nn::VarMap;
use candle_nn::loss::cross_entropy;
use clap::Parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressIterator};

use crate::data::{DataSet, Digits};
use crate::device::{DeviceChoice, Hardware};
use crate::mode::Mode;
use crate::net::Net;

/// The most workers. Each is a thread with a model of its own, so a larger number is a typing
/// mistake.
const WORKERS_MAX: i64 = 1024;

/// Trains a classifier of handwritten digits on several workers.
#[derive(Parser)]
struct Options {
    /// Run this many workers as threads [default: be one rank of the launcher's job, or alone]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=WORKERS_MAX))]
    workers: Option<u16>,
    /// A directory with MNIST's four IDX files, gzipped or not [default: 1,797 embedded digits]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Passes over the training set [default: 2 with --data, else 30]
    #[arg(long, value_name = "N")]
    epochs: Option<NonZeroUsize>,
    /// Chooses the first weights and the order of the samples
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Samples per worker and step
    #[arg(long, value_name = "N", default_value = "64")]
    batch_size: NonZeroUsize,
    /// Where to train; a rank takes the GPU of its local rank, modulo the number visible
    #[arg(long, value_enum, default_value_t = DeviceChoice::Auto)]
    device: DeviceChoice,
    /// Exchange the gradients during the backward pass
    #[arg(long)]
    overlap: bool,
    /// How the workers share what they learn
    #[arg(long, value_enum, default_value_t = Mode::Sync)]
    mode: Mode,
    /// Steps between two exchanges of easgd or downpour [default: 10]
    #[arg(long, value_name = "N")]
    period: Option<NonZeroU64>,
    /// The rate of SGD [default: 0.01, and for sync that times the workers]
    #[arg(long, value_name = "RATE")]
    learning_rate: Option<f64>,
    /// The momentum of SGD; make it 0 with a compression that has its own
    #[arg(long, value_name = "M", default_value_t = 0.9)]
    momentum: f64,
    /// Compress gradients between hosts: f16, int8, onebit, topk:0.01 and so on
    #[arg(long, value_name = "CODEC", default_value_t = Compression::none())]
    compression: Compression,
    /// Save here after each epoch, and go on from there, at its learning rate, if the file exists
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Make the last worker sleep this long before each step, to see what a slow one costs
    #[arg(long, value_name = "MS", default_value_t = 0)]
    slow_worker: u64,
}

/// Writes a line of output.
type Print<'a> = &'a (dyn Fn(String) -> io::Result<()> + Sync);

fn main() -> ExitCode {
    match run(&Options::parse(), &|line| writeln!(io::stdout(), "{line}")) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options, print: Print<'_>) -> Result<()> {
    let prepare = || -> Result<_> {
        let hardware = options.device.resolve()?;
        Ok((hardware, options.data.as_deref().map_or_else(DataSet::embedded, DataSet::mnist)?))
    };
    // A rank that fails tells the others why, so that all of them report the same cause.
    let abort = |bps: &Runtime, cause| bps.abort(&format!("{cause:#}")).into();
    let work = |bps: Runtime, (hardware, data): &(Hardware, DataSet)| {
        train(&bps, hardware, data, options, print).map_err(|cause| abort(&bps, cause))
    };
    if let Some(workers) = options.workers {
        let is_launched = std::env::var_os("BYTEPS_RANK").is_some();
        ensure!(!is_launched, "--workers starts a job of its own; leave it out under a launcher");
        let prepared = prepare()?;
        Runtime::threads(workers.into(), |bps| work(bps, &prepared))?.into_iter().collect()
    } else {
        let bps = byteps::init()?;
        let prepared = prepare().map_err(|cause| abort(&bps, cause))?;
        work(bps, &prepared)
    }
}

fn train(
    bps: &Runtime,
    hardware: &Hardware,
    data: &DataSet,
    options: &Options,
    print: Print<'_>,
) -> Result<()> {
    let device = hardware.open(bps.local_rank())?;
    print(format!("rank={} device={}", bps.rank(), hardware.describe(bps.local_rank())))?;
    let varmap = VarMap::new();
    let net = Net::new(&varmap, data.train.side(), options.seed, &device)?;
    let mode = options.mode;
    let rate = mode.learning_rate(bps.size());
    let optimizer = Sgd::new(options.learning_rate.unwrap_or(rate)).momentum(options.momentum);
    let builder = DistributedTrainer::builder(bps, &varmap).compression(options.compression);
    let mut trainer = mode.choose(bps, builder, options.period)?.build(optimizer)?;
    let is_root = bps.rank() == 0;
    if is_root && bps.hosts() == 1 && options.compression != Compression::none() {
        eprintln!("note: nothing is compressed inside a host, and this job has only one");
    }
    if let Some(path) = &options.checkpoint
        && trainer.resume(path)?
        && is_root
    {
        print(format!("resumed after epoch {}", trainer.epoch()))?;
    }
    let sharder = Sharder::new(bps, data.train.len()).seed(options.seed);
    let test_share = Sharder::new(bps, data.test.len()).in_order();
    let is_last = bps.rank() + 1 == bps.size();
    let delay = Duration::from_millis(if is_last { options.slow_worker } else { 0 });

    let begun = Instant::now();
    let epochs_default = if options.data.is_some() { 2 } else { 30 };
    for epoch in trainer.epoch() + 1..=options.epochs.map_or(epochs_default, NonZeroUsize::get) {
        let start = Instant::now();
        let share = sharder.shuffled(epoch);
        let batches = share.chunks(options.batch_size.get());
        let mut loss_sum = 0.0;
        for batch in batches.clone().progress_with(progress_bar(is_root, batches.len())) {
            std::thread::sleep(delay);
            let (images, labels) = data.train.batch(batch, &device)?;
            let loss_of = |net: &Net| cross_entropy(&net.forward(&images)?, &labels);
            let (loss, gradients) = if options.overlap {
                overlap(&mut trainer, batch.len(), |vb| loss_of(&net.with_weights(&vb)?))?
            } else {
                let loss = loss_of(&net)?;
                (loss.clone(), loss.backward()?)
            };
            trainer.step(gradients, batch.len())?;
            loss_sum += f64::from(loss.to_scalar::<f32>()?) * batch.len() as f64;
        }
        trainer.finish_epoch()?;
        let time = start.elapsed().as_secs_f64();
        let mut loss = loss_sum / share.len() as f64;

        // A metric of all ranks would make them wait for each other, so in the asynchronous modes
        // the root reports its own loss and speed, and tests the centre by itself.
        let mut accuracy = 0.0;
        let mut samples = share.len();
        if mode == Mode::Sync {
            loss = trainer.average_metric("loss", loss, share.len())?;
            let own = evaluate(&net, &data.test, &test_share, &device)?;
            accuracy = trainer.average_metric("accuracy", own, test_share.len())?;
            samples = data.train.len();
        } else if is_root {
            let all = Vec::from_iter(0..data.test.len());
            accuracy = trainer.with_centre(|_| evaluate(&net, &data.test, &all, &device))??;
        }
        if is_root {
            let speed = samples as f64 / time;
            let seconds = begun.elapsed().as_secs_f64();
            print(format!(
                "epoch={epoch} loss={loss:.4} accuracy={accuracy:.4} samples/s={speed:.0} \
                 seconds={seconds:.3}"
            ))?;
        }
        if let Some(path) = &options.checkpoint {
            trainer.save(path)?;
        }
    }
    trainer.finish_training()?;
    let own = evaluate(&net, &data.test, &test_share, &device)?;
    let accuracy = trainer.average_metric("accuracy", own, test_share.len())?;
    if is_root {
        print(format!(
            "final accuracy={accuracy:.4} seconds={:.3}",
            begun.elapsed().as_secs_f64()
        ))?;
    }
    // All ranks print their hashes after the root's last line.
    bps.barrier()?;
    Ok(print(format!("rank={} parameters={:016x}", bps.rank(), trainer.parameter_hash()?))?)
}

/// Returns the fraction of `samples` that the net classifies correctly.
fn evaluate(net: &Net, digits: &Digits, samples: &[usize], device: &Device) -> Result<f64> {
    let mut correct = 0;
    for batch in samples.chunks(64) {
        let (images, labels) = digits.batch(batch, device)?;
        let hits = net.forward(&images)?.argmax(D::Minus1)?.eq(&labels)?;
        correct += hits.to_dtype(DType::U32)?.sum_all()?.to_scalar::<u32>()?;
    }
    Ok(f64::from(correct) / samples.len() as f64)
}

/// Makes a progress bar, which only the root draws, and only on a terminal.
fn progress_bar(is_root: bool, batches: usize) -> ProgressBar {
    let bar = if is_root { ProgressBar::new(batches as u64) } else { ProgressBar::hidden() };
    bar.with_finish(ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    /// The last accuracy that a run prints, and the hash that all its workers print.
    fn run_with(workers: usize, arguments: &str) -> (f64, String) {
        let arguments = format!("mnist --device cpu --workers {workers} {arguments}");
        let lines = Mutex::new(Vec::new());
        let print = |line| {
            lines.lock().unwrap().push(line);
            Ok(())
        };
        run(&Options::parse_from(arguments.split_whitespace()), &print).unwrap();

        let output = lines.into_inner().unwrap().join("\n");
        let values = |key| output.split_whitespace().filter_map(move |word| word.strip_prefix(key));
        let hashes: Vec<_> = values("parameters=").collect();
        assert_eq!(hashes, vec![hashes[0]; workers]);
        (values("accuracy=").next_back().unwrap().parse().unwrap(), hashes[0].to_owned())
    }

    #[test]
    fn two_workers_learn_the_embedded_digits_with_the_same_bits_with_and_without_overlap() {
        let first = run_with(2, "");
        assert!(first.0 >= 0.95, "{first:?}");
        assert_eq!(first, run_with(2, "--overlap"));
    }

    #[test]
    fn the_asynchronous_modes_learn_them_too_and_end_with_one_model() {
        for mode in ["async", "easgd --period 2", "downpour --period 2"] {
            let accuracy = run_with(2, &format!("--mode {mode}")).0;
            assert!(accuracy >= 0.9, "{mode}: {accuracy}");
        }
    }

    #[test]
    fn a_run_goes_on_from_its_checkpoint() {
        let directory = tempfile::tempdir().unwrap();
        let checkpoint = format!("--checkpoint {}", directory.path().join("digits").display());
        let first = run_with(2, &format!("--epochs 2 {checkpoint}"));
        assert_eq!(run_with(2, &format!("--epochs 1 {checkpoint}")), first);
        assert_eq!(run_with(2, &format!("--epochs 4 {checkpoint}")), run_with(2, "--epochs 4"));
    }

    #[test]
    fn a_senseless_number_of_workers_is_blamed_on_the_flag() {
        for workers in ["0", "100000"] {
            let error = Options::try_parse_from(["mnist", "--workers", workers]).err().unwrap();
            let error = error.to_string();
            assert!(error.contains("--workers") && error.contains("1..=1024"), "{error}");
        }
    }

    #[test]
    fn ranks_agree_when_one_has_a_batch_more_and_the_seed_matters() {
        // 1,438 samples are shares of 480, 479 and 479.
        let hash = |seed| run_with(3, &format!("--batch-size 479 --epochs 2 --seed {seed}")).1;
        assert_ne!(hash(1), hash(2));
    }
}
