//! Settings from environment variables.

use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::os::unix::fs::OpenOptionsExt;

use super::config::{Config, invalid};
use super::variables::{self, count, parsed, seconds, switch, text};
use crate::error::Result;
use crate::pipeline::Patience;
use crate::{log, timeline};

const TOKEN_BYTES_MAX: u64 = 4096;

impl Config {
    /// The settings in the `BYTEPS_*` environment variables, and this process's place in the job from
    /// those or from its launcher's. With none set, it is a job of one.
    pub fn from_env() -> Result<Self> {
        let or_else = |name, other| text(name)?.map_or_else(|| text(other), |own| Ok(Some(own)));
        let config = Self {
            size: count("BYTEPS_SIZE")?,
            coordinator: text("BYTEPS_COORDINATOR")?,
            host_id: text("BYTEPS_HOST_ID")?.unwrap_or_default(),
            token: token()?,
            interface: or_else("BYTEPS_INTERFACE", "DMLC_INTERFACE")?,
            ports: parsed("BYTEPS_PORT_RANGE", "LOW-HIGH, such as 29400-29499", ports)?,
            advertised: or_else("BYTEPS_ADVERTISE_ADDRESS", "DMLC_NODE_HOST")?,
            ..Self::tuning_from_env()?
        };
        let config = config.under_launcher()?;
        config.check().map(|()| config)
    }

    /// Only the variables that say nothing about who is in the job.
    pub(super) fn tuning_from_env() -> Result<Self> {
        parsed(log::LEVEL_VARIABLE, log::LEVELS, log::parse_level)?;
        variables::mention_unread();
        let usual = Self::new();
        let patience = Patience {
            warning: seconds("BYTEPS_STALL_WARNING")?.unwrap_or(usual.patience.warning),
            limit: seconds("BYTEPS_OPERATION_TIMEOUT")?,
            detects_deadlocks: switch("BYTEPS_DEADLOCK_DETECTION")?.unwrap_or(true),
        };
        Ok(Self {
            partition_bytes: count("BYTEPS_PARTITION_BYTES")?,
            min_compress_bytes: count("BYTEPS_MIN_COMPRESS_BYTES")?
                .unwrap_or(usual.min_compress_bytes),
            lanes: count("BYTEPS_LANES")?,
            // To BytePS, 0 is the default.
            scheduling_credit: count("BYTEPS_SCHEDULING_CREDIT")?.filter(|&chunks| chunks > 0),
            startup_timeout: seconds("BYTEPS_STARTUP_TIMEOUT")?.unwrap_or(usual.startup_timeout),
            heartbeat_timeout: seconds("BYTEPS_HEARTBEAT_TIMEOUT")?
                .unwrap_or(usual.heartbeat_timeout),
            patience,
            nccl: switch("BYTEPS_NCCL")?.unwrap_or(usual.nccl),
            timeline: timeline()?,
            ..usual
        })
    }
}

/// No error shows any of it.
fn token() -> Result<String> {
    let own = text("BYTEPS_TOKEN").map_err(|_| {
        invalid("BYTEPS_TOKEN is empty or not text, but must be some text, or unset")
    })?;
    let (None, Some(path)) = (&own, text("BYTEPS_TOKEN_FILE")?) else {
        return Ok(own.unwrap_or_default());
    };
    let refuse =
        |why: &dyn std::fmt::Display| invalid(format_args!("BYTEPS_TOKEN_FILE is {path:?}: {why}"));
    let mut token = String::new();
    // Opening a named pipe would wait for a writer, who may never come.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
    let read = file.and_then(|file| {
        rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::empty())?;
        file.take(TOKEN_BYTES_MAX + 1).read_to_string(&mut token)
    });
    let is_long = read.map_err(|cause| refuse(&cause))? as u64 > TOKEN_BYTES_MAX;
    match token.trim_start_matches('\u{feff}').trim() {
        token if token.is_empty() || is_long => {
            Err(refuse(&"it must hold from 1 to 4096 bytes of text"))
        }
        token => Ok(token.to_owned()),
    }
}

fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (low, high) = text.split_once(['-', ':']).unwrap_or((text, text));
    Some(low.trim().parse().ok()?..=high.trim().parse().ok()?)
}

/// The defaults are BytePS's.
fn timeline() -> Result<Option<timeline::Settings>> {
    let step = |name, usual| count(name).map(|step| step.unwrap_or(usual) as u64);
    let steps = step("BYTEPS_TRACE_START_STEP", 10)?..=step("BYTEPS_TRACE_END_STEP", 20)?;
    let directory = text("BYTEPS_TRACE_DIR")?.as_deref().unwrap_or("trace").into();
    let is_on = switch("BYTEPS_TRACE_ON")?.unwrap_or(false);
    Ok(is_on.then_some(timeline::Settings { directory, steps }))
}
