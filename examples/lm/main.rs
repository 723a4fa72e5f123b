//! Trains a character-level language model: `cargo run --release --example lm -- --workers 2`.
//! `docs/guides/language-model.md` walks through it.

mod model;
#[cfg(test)]
mod tests;

use std::io::{Write, stderr, stdout};
use std::{fs, path::PathBuf, time::Duration, time::Instant};

use anyhow::{Context, Result, ensure};
use byteps::{AdamW, Compression, DiLoCo, DistributedTrainer, Elastic, Runtime, Sampler, Schedule};
use candle_core::{Device, Tensor};
use candle_nn::{VarMap, loss::cross_entropy, ops::softmax};
use clap::{Parser, ValueEnum, value_parser};
use indicatif::ProgressBar;
use model::{CONTEXT, Transformer};
use rand::{SeedableRng, distr::Distribution, distr::weighted::WeightedIndex, rngs::StdRng};

const DOCS: [&str; 4] = [
    include_str!("../../docs/guides/collectives.md"),
    include_str!("../../docs/guides/kvstore.md"),
    include_str!("../../docs/guides/training.md"),
    include_str!("../../docs/internals/architecture.md"),
];

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    /// Average the gradients at every step
    Sync,
    /// Pull each worker's weights towards a shared centre, once in a period
    Easgd,
    /// Average the workers' changes once in a period, half of the model at a time and in the background
    Diloco,
}

/// Trains a character-level transformer on several workers.
#[derive(Parser)]
struct Options {
    /// Run this many workers as threads [default: be one rank of the launcher's job, or alone]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    workers: Option<u16>,
    /// A UTF-8 text to learn [default: pages of byteps's own manual]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// The length of the run
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = value_parser!(u64).range(1..))]
    steps: u64,
    /// Passages of text in a step, over all workers
    #[arg(long, value_name = "N", default_value_t = 24)]
    batch_size: usize,
    /// The width of each of the model's four heads
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..=512))]
    head_width: u16,
    /// Chooses the first weights and the order of the passages
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// How the workers combine what they learn
    #[arg(long, value_enum, default_value_t = Mode::Sync)]
    mode: Mode,
    /// The steps between two exchanges of a weight, under easgd and diloco
    #[arg(long, value_name = "N", default_value_t = 32)]
    period: u64,
    /// Divide the optimizer's state among the workers
    #[arg(long)]
    shard: bool,
    /// Compress what crosses between hosts: f16, int8, onebit, topk:0.01 and so on
    #[arg(long, value_name = "CODEC", default_value_t = Compression::none())]
    compression: Compression,
    /// Resume from this file, and save to it every 100 steps, at the end and after SIGTERM
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Print the loss once in this many steps
    #[arg(long, value_name = "N", default_value_t = 50)]
    log_every: u64,
}

fn main() -> Result<()> {
    run(&Options::parse())
}

fn run(options: &Options) -> Result<()> {
    // A rank that fails tells the others why, so that all of them report the same cause.
    let work = |bps| train(&bps, options).map_err(|cause| bps.abort(&format!("{cause:#}")).into());
    let Some(workers) = options.workers else { return work(byteps::init()?) };
    ensure!(std::env::var_os("BYTEPS_RANK").is_none(), "leave --workers out under a launcher");
    Runtime::threads(workers.into(), work)?.into_iter().collect()
}

/// Returns the text's alphabet, and the text as indices into that.
fn read_text(options: &Options) -> Result<(Vec<char>, Vec<u32>)> {
    let read = |path| fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"));
    let text = options.data.as_ref().map_or(Ok(DOCS.concat()), read)?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let alphabet = Vec::from_iter(text.chars().collect::<std::collections::BTreeSet<_>>());
    let index = |character| alphabet.partition_point(|&known| known < character) as u32;
    let tokens: Vec<u32> = text.chars().map(index).collect();
    ensure!(tokens.len() > 10 * CONTEXT, "the text needs over {} characters", 10 * CONTEXT);
    Ok((alphabet, tokens))
}

fn train(bps: &Runtime, options: &Options) -> Result<()> {
    let (alphabet, tokens) = read_text(options)?;
    // Every tenth passage is held out, up to 256 of them.
    let (held_out, passages): (Vec<_>, Vec<_>) = (tokens.windows(CONTEXT + 1).step_by(CONTEXT))
        .enumerate()
        .partition(|(at, _)| at % 10 == 0 && *at < 2560);
    let varmap = VarMap::new();
    let width = 4 * usize::from(options.head_width);
    let model = Transformer::new(&varmap, alphabet.len(), width, options.seed)?;
    let loss_of = |passages: Vec<&[u32]>| {
        let passages = Tensor::new(passages, &Device::Cpu)?;
        let logits = model.forward(&passages.narrow(1, 0, CONTEXT)?)?;
        cross_entropy(&logits, &passages.narrow(1, 1, CONTEXT)?.flatten_all()?)
    };

    let builder = DistributedTrainer::builder(bps, &varmap);
    let builder = match options.mode {
        Mode::Sync => builder,
        Mode::Easgd => builder.elastic(Elastic::easgd().period(options.period)),
        Mode::Diloco => {
            let outer = DiLoCo::new().outer_learning_rate(0.8).outer_momentum(0.7);
            // This is the longest delay that two fragments allow, so it hides the most of the link.
            let delay = (options.period / 2).saturating_sub(1);
            let streaming = outer.fragments(2).delay(delay).mix(0.5);
            builder.diloco(streaming.period(options.period))
        }
    };
    let mut trainer = builder
        .group("norms", |p| p.shape().len() == 1, AdamW::new(6e-3).weight_decay(0.0))
        .schedule(Schedule::cosine(0.1).warm_up(options.steps / 20))
        .clip_norm(1.0)
        .shard_optimizer(options.shard)
        .compression(options.compression)
        .build(AdamW::new(6e-3).weight_decay(0.1))?;
    if let Some(path) = &options.checkpoint {
        trainer.auto_checkpoint(path, 100)?;
    }
    let sampler = Sampler::indexed(passages.len(), options.batch_size);
    let mut sampler = sampler.seed(options.seed).steps(options.steps);

    let bar =
        if trainer.is_root() { ProgressBar::new(options.steps) } else { ProgressBar::hidden() };
    let (start, mut in_model) = (Instant::now(), Duration::ZERO);
    while let Some(batch) = trainer.next_batch(&mut sampler)? {
        let pass = Instant::now();
        let loss = loss_of(batch.iter().map(|&at| passages[at].1).collect())?;
        let gradients = loss.backward()?;
        in_model += pass.elapsed();
        let step = trainer.step_on(&batch, gradients, loss.to_scalar::<f32>()?)?;
        let Some(step) = step.filter(|_| trainer.is_root()) else { continue };
        bar.set_position(step.number);
        if step.number.is_multiple_of(options.log_every) {
            bar.suspend(|| writeln!(stdout(), "step={} loss={:.6}", step.number, step.loss))?;
        }
    }
    bar.finish_and_clear();

    if trainer.is_root() {
        let [all, passes] = [start.elapsed(), in_model].map(|time| time.as_secs_f64());
        let line =
            format!("trained for {all:.2} s, of which {passes:.2} s in the model's passes\n");
        stderr().write_all(line.as_bytes())?;
        let loss = loss_of(held_out.iter().map(|(_, passage)| *passage).collect())?;
        let sample = write_sample(&model, &alphabet, &tokens[..CONTEXT])?;
        writeln!(stdout(), "sample: {sample:?}\nheld-out loss={:.6}", loss.to_scalar::<f32>()?)?;
    }
    Ok(writeln!(stdout(), "rank={} parameters={:016x}", bps.rank(), trainer.parameter_hash()?)?)
}

/// Lets the model continue the `prompt`, one character at a time.
fn write_sample(model: &Transformer, alphabet: &[char], prompt: &[u32]) -> Result<String> {
    let (mut tokens, mut random) = (prompt.to_vec(), StdRng::seed_from_u64(0));
    for _ in 0..200 {
        let context = Tensor::new(&tokens[tokens.len() - CONTEXT..], &Device::Cpu)?.unsqueeze(0)?;
        let odds = softmax(&(model.forward(&context)?.get(CONTEXT - 1)? / 0.7)?, 0)?;
        tokens.push(WeightedIndex::new(odds.to_vec1::<f32>()?)?.sample(&mut random) as u32);
    }
    Ok(tokens[CONTEXT..].iter().map(|&token| alphabet[token as usize]).collect())
}
