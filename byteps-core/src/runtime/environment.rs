//! Settings from environment variables.

use std::time::Duration;

use super::config::{Config, invalid};
use crate::error::Result;
use crate::{log, timeline};

/// Where other launchers put the number of ranks.
const FOREIGN_SIZES: [&str; 5] =
    ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "DMLC_NUM_WORKER"];

impl Config {
    /// The settings in the `BYTEPS_*` environment variables. With none set, it is a job of one.
    pub fn from_env() -> Result<Self> {
        let config = Self {
            rank: count("BYTEPS_RANK")?,
            size: count("BYTEPS_SIZE")?,
            coordinator: text("BYTEPS_COORDINATOR")?,
            servers: count("BYTEPS_NUM_SERVERS")?.unwrap_or(0),
            host_id: text("BYTEPS_HOST_ID")?.unwrap_or_default(),
            token: text("BYTEPS_TOKEN")?.unwrap_or_default(),
            foreign_launcher: refuse_foreign_launcher().err(),
            ..Self::tuning_from_env()?
        };
        if config.rank.is_some() && config.size.is_none() {
            return Err(invalid("BYTEPS_RANK is set, so BYTEPS_SIZE must be too"));
        }
        config.check()?;
        Ok(config)
    }

    /// Only the variables that say nothing about who is in the job.
    pub(super) fn tuning_from_env() -> Result<Self> {
        parsed(log::LEVEL_VARIABLE, log::LEVELS, log::parse_level)?;
        let usual = Self::new();
        Ok(Self {
            partition_bytes: count("BYTEPS_PARTITION_BYTES")?,
            min_compress_bytes: count("BYTEPS_MIN_COMPRESS_BYTES")?
                .unwrap_or(usual.min_compress_bytes),
            lanes: count("BYTEPS_LANES")?,
            scheduling_credit: count("BYTEPS_SCHEDULING_CREDIT")?,
            startup_timeout: seconds("BYTEPS_STARTUP_TIMEOUT")?.unwrap_or(usual.startup_timeout),
            heartbeat_timeout: seconds("BYTEPS_HEARTBEAT_TIMEOUT")?
                .unwrap_or(usual.heartbeat_timeout),
            nccl: switch("BYTEPS_NCCL")?.unwrap_or(usual.nccl),
            timeline: timeline()?,
            ..usual
        })
    }
}

/// The defaults are BytePS's.
fn timeline() -> Result<Option<timeline::Settings>> {
    let step = |name, usual| count(name).map(|step| step.unwrap_or(usual) as u64);
    let steps = step("BYTEPS_TRACE_START_STEP", 10)?..=step("BYTEPS_TRACE_END_STEP", 20)?;
    let directory = text("BYTEPS_TRACE_DIR")?.as_deref().unwrap_or("trace").into();
    let is_on = switch("BYTEPS_TRACE_ON")?.unwrap_or(false);
    Ok(is_on.then_some(timeline::Settings { directory, steps }))
}

/// Fails if another launcher started several processes, each of which would train alone.
fn refuse_foreign_launcher() -> Result<()> {
    for name in FOREIGN_SIZES {
        if let Ok(Some(size @ 2..)) = count(name) {
            return Err(invalid(format_args!(
                "{name} is {size}, but BYTEPS_RANK is not set, so every process would train alone: \
                 set BYTEPS_RANK, BYTEPS_SIZE and BYTEPS_COORDINATOR, or use `byteps run`; to train \
                 alone, set BYTEPS_RANK=0 and BYTEPS_SIZE=1"
            )));
        }
    }
    Ok(())
}

fn parsed<T>(name: &str, accepted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let Some(value) = std::env::var_os(name) else { return Ok(None) };
    let parsed = value.to_str().map(str::trim).filter(|text| !text.is_empty()).and_then(parse);
    parsed
        .map(Some)
        .ok_or_else(|| invalid(format_args!("{name} is {value:?}, but must be {accepted}")))
}

fn text(name: &str) -> Result<Option<String>> {
    parsed(name, "some text, or unset", |text| Some(text.to_owned()))
}

fn count(name: &str) -> Result<Option<usize>> {
    parsed(name, "a whole number", |text| text.parse().ok())
}

fn seconds(name: &str) -> Result<Option<Duration>> {
    parsed(name, "a number of seconds", |text| Duration::try_from_secs_f64(text.parse().ok()?).ok())
}

fn switch(name: &str) -> Result<Option<bool>> {
    parsed(name, "1 or 0", |text| match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "on" => Some(true),
        "0" | "false" | "off" => Some(false),
        _ => None,
    })
}
