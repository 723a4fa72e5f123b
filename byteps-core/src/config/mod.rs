//! The settings of a process.

mod environment;
pub(crate) mod launcher;
pub(crate) mod rendezvous;
pub(crate) mod token;
pub(crate) mod variables;

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use crate::compute::cores::THREADS_MAX;
use crate::compute::optim::{Formula, Formulas};
use crate::engine::{DeviceSettings, Timeouts};
use crate::error::{Error, ErrorKind, Result};
use crate::net::rdma::RdmaSettings;
use crate::plan::{LANES_MAX, PARTS_MAX};
use crate::trace::timeline;
use crate::wire::control::SharedConfig;
use crate::wire::election::OnLoss;
use launcher::LaunchInfo;
use token::TokenText;

/// The settings with which a process takes part in a job.
///
/// [`from_env`](Self::from_env) reads them from the environment, and each setter names its
/// variable. The values are checked when the configuration is used, for example by
/// [`Runtime::start`](crate::Runtime::start).
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) rank: Option<usize>,
    pub(crate) size: Option<usize>,
    pub(crate) coordinator: Option<String>,
    pub(crate) servers: usize,
    pub(crate) host_id: String,
    /// The job's token, which is the secret that its processes share. If it is empty, the token in
    /// the user's token file is used.
    pub(crate) token: TokenText,
    pub(crate) encrypts: bool,
    pub(crate) rdma: RdmaSettings,
    /// The site that this rank belongs to under DiLoCo.
    pub(crate) site: Option<String>,
    pub(crate) job_id: Option<String>,
    pub(crate) partition_bytes: Option<usize>,
    pub(crate) min_compress_bytes: usize,
    pub(crate) lanes: Option<usize>,
    pub(crate) threads: Option<usize>,
    pub(crate) scheduling_credit: Option<usize>,
    pub(crate) startup_timeout: Duration,
    pub(crate) heartbeat_timeout: Duration,
    /// Whether the user has set `heartbeat_timeout`, whose default depends on `on_loss`.
    pub(crate) has_heartbeat_timeout: bool,
    pub(crate) on_loss: OnLoss,
    pub(crate) ranks_min: Option<usize>,
    pub(crate) devices: DeviceSettings,
    pub(crate) timeline: Option<timeline::Settings>,
    pub(crate) formulas: Formulas,
    pub(crate) timeouts: Timeouts,
    pub(crate) interface: Option<String>,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    /// The name or address that peers are told to connect to, if the user has set one.
    pub(crate) advertised: Option<String>,
    pub(crate) launch: LaunchInfo,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            rank: None,
            size: None,
            coordinator: None,
            servers: 0,
            host_id: String::new(),
            token: TokenText::default(),
            encrypts: true,
            rdma: RdmaSettings::default(),
            site: None,
            job_id: None,
            partition_bytes: None,
            min_compress_bytes: crate::plan::cost::COMPRESSED_BYTES_MIN,
            lanes: None,
            threads: None,
            scheduling_credit: None,
            startup_timeout: Duration::from_secs(300),
            heartbeat_timeout: default_heartbeat_timeout(OnLoss::Stop),
            has_heartbeat_timeout: false,
            on_loss: OnLoss::Stop,
            ranks_min: None,
            devices: DeviceSettings::default(),
            timeline: None,
            formulas: Formulas::default(),
            timeouts: Timeouts {
                warning: Duration::from_secs(60),
                limit: None,
                detects_deadlocks: true,
            },
            interface: None,
            ports: None,
            advertised: None,
            launch: LaunchInfo::default(),
        }
    }
}

/// A job that survives losses pays little for a false alarm, and much for a long wait.
fn default_heartbeat_timeout(on_loss: OnLoss) -> Duration {
    Duration::from_secs(if on_loss == OnLoss::Stop { 30 } else { 5 })
}

impl Config {
    /// Returns the settings of a job of one rank, with all defaults. It reads no environment
    /// variable.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets this process's rank, and the number of ranks (`BYTEPS_RANK`, `BYTEPS_SIZE`).
    pub fn rank(self, rank: usize, size: usize) -> Self {
        let launch = LaunchInfo { local_rank: None, ..self.launch };
        Self { rank: Some(rank), size: Some(size), launch, ..self }
    }

    /// Sets the number of ranks without setting a rank, for a [`Scheduler`](crate::Scheduler)
    /// (`BYTEPS_SIZE`).
    pub fn size(self, size: usize) -> Self {
        Self { size: Some(size), ..self }
    }

    /// Sets the coordinator's `host:port` (`BYTEPS_COORDINATOR`). If no scheduler listens there,
    /// rank 0 runs the coordinator at that address.
    pub fn coordinator(self, address: impl Into<String>) -> Self {
        Self { coordinator: Some(address.into()), ..self }
    }

    /// Sets how many dedicated servers the job waits for (`BYTEPS_NUM_SERVERS`). The default is
    /// none.
    pub fn servers(self, servers: usize) -> Self {
        Self { servers, ..self }
    }

    /// Sets a label for this process's host (`BYTEPS_HOST_ID`). Processes with different labels
    /// never share memory, even on one machine.
    pub fn host_id(self, id: impl Into<String>) -> Self {
        Self { host_id: id.into(), ..self }
    }

    /// Sets the secret that all processes of the job share (`BYTEPS_TOKEN`, or the text of the file
    /// `BYTEPS_TOKEN_FILE`). Both ends of every connection prove that they know it, without sending
    /// it.
    ///
    /// The default is the token in `~/.byteps/token`, which is made at first use. That is enough
    /// for one host, and for hosts that share the home folder.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: TokenText(token.into()), ..self }
    }

    /// Chooses whether all TCP connections are encrypted, with TLS 1.3 (`BYTEPS_ENCRYPT`). They are by
    /// default. Turn that off only on a network that you trust, and in all ranks and servers alike.
    pub fn encrypt(self, encrypts: bool) -> Self {
        Self { encrypts, ..self }
    }

    /// Chooses whether tensors go between hosts over RDMA, on InfiniBand or RoCE (`BYTEPS_TRANSPORT=rdma`).
    /// They go over TCP by default, because RDMA is not encrypted. All ranks and servers must agree.
    pub fn rdma(self, is_on: bool) -> Self {
        Self { rdma: RdmaSettings { is_on, ..self.rdma }, ..self }
    }

    /// Sets the adapters or ports that RDMA may use, such as `mlx5_0` or `mlx5_0:1,mlx5_1:1`
    /// (`BYTEPS_RDMA_DEVICE`). By default it may use any. Of the fastest, a process takes the one that is
    /// nearest to its GPU or its cores.
    pub fn rdma_device(self, names: impl Into<String>) -> Self {
        Self { rdma: RdmaSettings { devices: Some(names.into()), ..self.rdma }, ..self }
    }

    /// Sets which of its port's addresses RDMA uses (`BYTEPS_RDMA_GID_INDEX`). On RoCE, the default is the
    /// first IPv4 address with RoCE v2.
    pub fn rdma_gid_index(self, index: u8) -> Self {
        Self { rdma: RdmaSettings { gid_index: Some(index), ..self.rdma }, ..self }
    }

    /// Sets the traffic class of RDMA's packets (`BYTEPS_RDMA_TRAFFIC_CLASS`), by which a RoCE network picks
    /// its lossless queue. It is four times the DSCP plus the ECN bits, as `NCCL_IB_TC` is. The default is 0.
    pub fn rdma_traffic_class(self, traffic_class: u8) -> Self {
        Self { rdma: RdmaSettings { traffic_class, ..self.rdma }, ..self }
    }

    /// Sets an id that tells this job from others with the same token (shared secret), for the
    /// process groups of the PyTorch backend. The id is no secret. A process joins only a
    /// coordinator that has the same id.
    #[doc(hidden)]
    pub fn job_id(self, id: impl Into<String>) -> Self {
        Self { job_id: Some(id.into()), ..self }
    }

    /// Sets the size of the chunks into which tensors are cut, rounded down to a multiple of 8
    /// (`BYTEPS_PARTITION_BYTES`). Between hosts, the default suits the speed of the link, which is
    /// measured at start-up. Larger chunks cost less processor time, and leave links idle for
    /// longer.
    pub fn partition_bytes(self, bytes: usize) -> Self {
        Self { partition_bytes: Some(bytes), ..self }
    }

    /// Sets the size below which tensors are not [compressed](crate::Compression)
    /// (`BYTEPS_MIN_COMPRESS_BYTES`). The default is 65,536: biases and norms add little traffic,
    /// and are harmed most by lossy compression.
    pub fn min_compress_bytes(self, bytes: usize) -> Self {
        Self { min_compress_bytes: bytes, ..self }
    }

    /// Sets how many threads share this process's traffic with other hosts (`BYTEPS_LANES`), up to
    /// 64. Processes need not agree. By default a server, or a rank alone on its host, has several
    /// if the links are fast and it has cores to spare.
    pub fn lanes(self, lanes: usize) -> Self {
        Self { lanes: Some(lanes), ..self }
    }

    /// Sets how many threads share this process's large sums, copies, codecs and optimizer steps
    /// (`BYTEPS_THREADS`), up to 256. By default it has one for each of its spare cores. Results have
    /// the same bits for any number.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Sets how many chunks a rank may have sent without having their results yet
    /// (`BYTEPS_SCHEDULING_CREDIT`). By default a host may have up to four chunks in flight for each
    /// host that sums chunks, and more if a link with a long delay needs them. Too few leave the link
    /// idle; too many overflow switch queues and delay urgent tensors.
    pub fn scheduling_credit(self, chunks: usize) -> Self {
        Self { scheduling_credit: Some(chunks), ..self }
    }

    /// Sets how long the job may take to form (`BYTEPS_STARTUP_TIMEOUT`). The default is 5 minutes.
    pub fn startup_timeout(self, timeout: Duration) -> Self {
        Self { startup_timeout: timeout, ..self }
    }

    /// Sets how long a process may be silent before it counts as lost (`BYTEPS_HEARTBEAT_TIMEOUT`).
    /// The default is 30 seconds, or 5 with a [policy for losses](Self::on_loss). Heartbeats have
    /// their own thread, so a rank that computes for longer is not lost.
    pub fn heartbeat_timeout(self, timeout: Duration) -> Self {
        Self { heartbeat_timeout: timeout, has_heartbeat_timeout: true, ..self }
    }

    /// Sets what the job does when it loses a process (`BYTEPS_ON_LOSS`). By default it ends. All
    /// ranks must have the same policy.
    pub fn on_loss(mut self, on_loss: OnLoss) -> Self {
        if !self.has_heartbeat_timeout {
            self.heartbeat_timeout = default_heartbeat_timeout(on_loss);
        }
        Self { on_loss, ..self }
    }

    /// Sets the fewest ranks with which training goes on under [`OnLoss::Shrink`]
    /// (`BYTEPS_MIN_RANKS`). With fewer, the job waits for joiners until the start-up timeout. The
    /// default is 1.
    pub fn min_ranks(self, ranks: usize) -> Self {
        Self { ranks_min: Some(ranks), ..self }
    }

    /// Sets how long an operation may take before a warning names it and the ranks that it waits
    /// for (`BYTEPS_STALL_WARNING`). The default is a minute. The intervals between further
    /// warnings double.
    pub fn stall_warning(self, warning: Duration) -> Self {
        Self { timeouts: Timeouts { warning, ..self.timeouts }, ..self }
    }

    /// Sets how long an operation may take before that ends the job (`BYTEPS_OPERATION_TIMEOUT`).
    /// By default there is no limit, since a rank may be evaluating or saving. The limit is checked
    /// once a second.
    pub fn operation_timeout(self, limit: Duration) -> Self {
        Self { timeouts: Timeouts { limit: Some(limit), ..self.timeouts }, ..self }
    }

    /// Sets whether the job ends with an error when all ranks are blocked in calls that can never
    /// complete (`BYTEPS_DEADLOCK_DETECTION`). It does by default. Turn this off if a thread that
    /// has never called byteps may be the one to make the missing call.
    pub fn deadlock_detection(self, is_on: bool) -> Self {
        Self { timeouts: Timeouts { detects_deadlocks: is_on, ..self.timeouts }, ..self }
    }

    /// Sets the network that carries tensors to this process, as an interface such as `ib0` or a
    /// subnet such as `10.1.0.0/16` (`BYTEPS_INTERFACE`). The default is the network over which the
    /// process reached the coordinator.
    pub fn interface(self, name_or_subnet: impl Into<String>) -> Self {
        Self { interface: Some(name_or_subnet.into()), ..self }
    }

    /// Sets the ports on which this process may listen (`BYTEPS_PORT_RANGE`, as `LOW-HIGH`). A host
    /// needs one for each of its processes, and one for a coordinator whose port is not given. By
    /// default any port may be used.
    pub fn port_range(self, ports: RangeInclusive<u16>) -> Self {
        Self { ports: Some(ports), ..self }
    }

    /// Sets the name or address under which other hosts reach this process, if that is none of its
    /// host's own addresses (`BYTEPS_ADVERTISE_ADDRESS`). The process's ports must be forwarded
    /// under the same numbers.
    pub fn advertise_address(self, host: impl Into<String>) -> Self {
        Self { advertised: Some(host.into()), ..self }
    }

    /// Sets whether the GPUs of one host may be summed with NCCL (`BYTEPS_NCCL`), as they are by
    /// default. Without NCCL their tensors go through shared memory, which is slower, and gives the
    /// same bits as CPU tensors.
    pub fn nccl(self, allowed: bool) -> Self {
        Self { devices: DeviceSettings { may_use_nccl: allowed, ..self.devices }, ..self }
    }

    /// Sets how much pinned (page-locked) host memory a rank uses for copies to and from its GPUs
    /// (`BYTEPS_PINNED_BYTES`). The default is 16 MiB, and a rank always takes enough for two
    /// chunks. With too little, the copies no longer overlap with the network.
    pub fn pinned_bytes(self, bytes: usize) -> Self {
        Self { devices: DeviceSettings { pinned_bytes: bytes, ..self.devices }, ..self }
    }

    /// Records when each chunk passes each stage, in `directory/<rank>/comm.json`, for Perfetto
    /// (`BYTEPS_TRACE_ON`, `BYTEPS_TRACE_DIR`). Only these `steps` are recorded
    /// (`BYTEPS_TRACE_START_STEP`, `BYTEPS_TRACE_END_STEP`), where step `n` of a tensor is the
    /// `n`th operation on its name, counting from 1. By default there is no timeline.
    pub fn timeline(self, directory: impl Into<PathBuf>, steps: RangeInclusive<u64>) -> Self {
        Self { timeline: Some(timeline::Settings { directory: directory.into(), steps }), ..self }
    }

    /// Lets a [server](crate::serve) run this custom optimizer formula. Ranks do not need this
    /// call: a formula is registered there when it is given to a `KVStore` or a trainer. This
    /// setting has no environment variable.
    pub fn formula<F: Formula>(self) -> Self {
        Self { formulas: self.formulas.and::<F>(), ..self }
    }

    /// Returns the rank and the size that a runtime with these settings would have. The C ABI needs
    /// them before it starts the runtime.
    ///
    /// # Errors
    /// [`Config`](ErrorKind::Config) if the launcher's variables do not let this process be a rank.
    #[doc(hidden)]
    pub fn place(&self) -> Result<(usize, usize)> {
        match &self.launch.rank_error {
            Some(error) if self.rank.is_none() => Err(error.clone()),
            _ => Ok((self.rank.unwrap_or(0), self.shared().ranks)),
        }
    }

    /// The settings on which all ranks must agree.
    pub(crate) fn shared(&self) -> SharedConfig {
        let ranks = self.size.unwrap_or(1);
        SharedConfig {
            ranks,
            on_loss: self.on_loss,
            ranks_min: if self.on_loss == OnLoss::Shrink {
                self.ranks_min.unwrap_or(1)
            } else {
                ranks
            },
            servers: self.servers,
            chunk_bytes: self.partition_bytes.map(|bytes| bytes / 8 * 8),
            min_compress_bytes: self.min_compress_bytes,
        }
    }

    /// Fails if a value is out of its range. The message names the value's environment variable.
    pub(crate) fn check(&self) -> Result<()> {
        const YEAR: f64 = 365.0 * 24.0 * 3600.0;
        let SharedConfig { ranks, servers, .. } = self.shared();
        within("BYTEPS_SIZE", ranks, 1..=PARTS_MAX)?;
        within("BYTEPS_RANK", self.rank.unwrap_or(0), 0..=ranks - 1)?;
        within(
            "BYTEPS_MIN_RANKS",
            self.ranks_min.unwrap_or(1),
            1..=self.size.unwrap_or(PARTS_MAX),
        )?;
        if self.ranks_min.is_some() && self.on_loss != OnLoss::Shrink {
            return Err(invalid(format_args!(
                "BYTEPS_MIN_RANKS is set, but BYTEPS_ON_LOSS is {}; only shrink goes on with fewer ranks",
                self.on_loss
            )));
        }
        within("BYTEPS_NUM_SERVERS", servers, 0..=PARTS_MAX)?;
        within("BYTEPS_PARTITION_BYTES", self.partition_bytes.unwrap_or(8), 8..=1 << 28)?;
        within("BYTEPS_LANES", self.lanes.unwrap_or(1), 1..=LANES_MAX)?;
        within("BYTEPS_THREADS", self.threads.unwrap_or(1), 1..=THREADS_MAX)?;
        within("BYTEPS_PINNED_BYTES", self.devices.pinned_bytes, 0..=1 << 34)?;
        within("BYTEPS_SCHEDULING_CREDIT", self.scheduling_credit.unwrap_or(1), 1..=1 << 30)?;
        within("BYTEPS_STARTUP_TIMEOUT", self.startup_timeout.as_secs_f64(), 0.1..=YEAR)?;
        within("BYTEPS_HEARTBEAT_TIMEOUT", self.heartbeat_timeout.as_secs_f64(), 0.1..=YEAR)?;
        within("BYTEPS_STALL_WARNING", self.timeouts.warning.as_secs_f64(), 0.1..=YEAR)?;
        within(
            "BYTEPS_OPERATION_TIMEOUT",
            self.timeouts.limit.map_or(YEAR, |limit| limit.as_secs_f64()),
            0.1..=YEAR,
        )?;
        if let Some(ports) = &self.ports {
            within("the start of BYTEPS_PORT_RANGE", *ports.start(), 1..=(*ports.end()).max(1))?;
            within("the end of BYTEPS_PORT_RANGE", *ports.end(), 1..=u16::MAX)?;
        }
        within("the length of BYTEPS_HOST_ID", self.host_id.len(), 0..=255)?;
        if let Some(timeline) = &self.timeline {
            timeline.check()?;
        }
        let is_address = |address: &str| {
            let parts = address.rsplit_once(':');
            parts.is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
        };
        match &self.coordinator {
            Some(address) if !is_address(address) => Err(invalid(format_args!(
                "BYTEPS_COORDINATOR is {address:?}, but must be host:port, such as node0:29400"
            ))),
            _ => Ok(()),
        }
    }
}

/// Makes the error for a setting that is not valid.
pub(crate) fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Config, message)
}

/// Fails unless the `value` of the setting `name` lies in `range`.
fn within<T: PartialOrd + fmt::Display>(
    name: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    let (low, high) = (range.start(), range.end());
    if range.contains(&value) {
        return Ok(());
    }
    Err(invalid(format_args!("{name} is {value}, but must be from {low} to {high}")))
}
