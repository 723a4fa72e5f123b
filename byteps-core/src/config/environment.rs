//! Settings from environment variables.

use std::ops::RangeInclusive;

use super::Config;
use super::token;
use super::variables::{self, count, parsed, seconds, switch, text};
use crate::error::Result;
use crate::log;
use crate::trace::timeline;
use crate::wire::control::transport_name;

impl Config {
    /// Reads the settings from the `BYTEPS_*` environment variables. The rank, the size and the
    /// coordinator come from those too, or else from the variables of a launcher such as torchrun,
    /// mpirun or srun. With none of them set, the result describes a job of one rank.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if a variable cannot be parsed or is out of range, or
    /// if the file that `BYTEPS_TOKEN_FILE` names cannot be read. The message names the variable.
    pub fn from_env() -> Result<Self> {
        let or_else = |name, other| text(name)?.map_or_else(|| text(other), |own| Ok(Some(own)));
        let config = Self {
            size: count("BYTEPS_SIZE")?,
            coordinator: text("BYTEPS_COORDINATOR")?,
            host_id: text("BYTEPS_HOST_ID")?.unwrap_or_default(),
            token: token::TokenText(token::from_env()?.unwrap_or_default()),
            ..Self::tuning_from_env()?
        }
        .with(
            parsed("BYTEPS_ON_LOSS", "stop, shrink or replace", |text| text.parse().ok())?,
            Self::on_loss,
        )
        .with(count("BYTEPS_MIN_RANKS")?, Self::min_ranks)
        .with(or_else("BYTEPS_INTERFACE", "DMLC_INTERFACE")?, Self::interface)
        .with(
            parsed("BYTEPS_PORT_RANGE", "LOW-HIGH, such as 29400-29499", ports)?,
            Self::port_range,
        )
        .with(or_else("BYTEPS_ADVERTISE_ADDRESS", "DMLC_NODE_HOST")?, Self::advertise_address);
        let config = config.under_launcher()?;
        config.check()?;
        Ok(config)
    }

    /// Reads only the environment variables for the transport, timeouts, tuning and tracing, and none that gives
    /// ranks, addresses or the token.
    pub(crate) fn tuning_from_env() -> Result<Self> {
        parsed(log::LEVEL_VARIABLE, log::LEVELS, log::parse_level)?;
        switch(log::HIDE_TIME_VARIABLE)?;
        variables::refuse_enable_async()?;
        variables::log_ignored();
        // As in BytePS, `BYTEPS_SCHEDULING_CREDIT=0` means the default.
        let credit = count("BYTEPS_SCHEDULING_CREDIT")?.filter(|&chunks| chunks > 0);
        Self { timeline: timeline()?, site: text("BYTEPS_SITE")?, ..Self::new() }
            .with(credit, Self::scheduling_credit)
            .with(count("BYTEPS_PARTITION_BYTES")?, Self::partition_bytes)
            .with(count("BYTEPS_MIN_COMPRESS_BYTES")?, Self::min_compress_bytes)
            .with(count("BYTEPS_PINNED_BYTES")?, Self::pinned_bytes)
            .with(count("BYTEPS_LANES")?, Self::lanes)
            .with(count("BYTEPS_THREADS")?, Self::threads)
            .with(seconds("BYTEPS_STARTUP_TIMEOUT")?, Self::startup_timeout)
            .with(seconds("BYTEPS_HEARTBEAT_TIMEOUT")?, Self::heartbeat_timeout)
            .with(seconds("BYTEPS_STALL_WARNING")?, Self::stall_warning)
            .with(seconds("BYTEPS_OPERATION_TIMEOUT")?, Self::operation_timeout)
            .with(switch("BYTEPS_DEADLOCK_DETECTION")?, Self::deadlock_detection)
            .with(switch("BYTEPS_ENCRYPT")?, Self::encrypt)
            .with(switch("BYTEPS_NCCL")?, Self::nccl)
            .with_transport_from_env()
    }

    pub(crate) fn with_transport_from_env(self) -> Result<Self> {
        let byte = |name| parsed(name, "a number from 0 to 255", |text| text.parse().ok());
        Ok(self
            .with(parsed("BYTEPS_TRANSPORT", "tcp or rdma", is_rdma)?, Self::rdma)
            .with(text("BYTEPS_RDMA_DEVICE")?, Self::rdma_device)
            .with(byte("BYTEPS_RDMA_GID_INDEX")?, Self::rdma_gid_index)
            .with(byte("BYTEPS_RDMA_TRAFFIC_CLASS")?, Self::rdma_traffic_class))
    }

    /// Applies an environment variable's value, if it is set, through the public setter `set`, so
    /// that the variable and the setter always have the same effect.
    fn with<T>(self, value: Option<T>, set: fn(Self, T) -> Self) -> Self {
        if let Some(value) = value { set(self, value) } else { self }
    }
}

/// Parses the name of a transport, and returns whether it is RDMA.
fn is_rdma(text: &str) -> Option<bool> {
    [false, true].into_iter().find(|&is_rdma| text.eq_ignore_ascii_case(transport_name(is_rdma)))
}

/// Parses a range of ports: `LOW-HIGH`, `LOW:HIGH` or a single port.
fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (low, high) = text.split_once(['-', ':']).unwrap_or((text, text));
    Some(low.trim().parse().ok()?..=high.trim().parse().ok()?)
}

/// Reads the settings of the timeline (the profiling trace), or returns `None` if it is off. The
/// defaults are those of BytePS.
fn timeline() -> Result<Option<timeline::Settings>> {
    let step = |name, usual| count(name).map(|step| step.unwrap_or(usual) as u64);
    let steps = step("BYTEPS_TRACE_START_STEP", 10)?..=step("BYTEPS_TRACE_END_STEP", 20)?;
    let directory = text("BYTEPS_TRACE_DIR")?.as_deref().unwrap_or("trace").into();
    let is_on = switch("BYTEPS_TRACE_ON")?.unwrap_or(false);
    Ok(is_on.then_some(timeline::Settings { directory, steps }))
}
