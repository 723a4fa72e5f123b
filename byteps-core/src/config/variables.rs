//! Reads and parses environment variables, and logs those that look like settings but are ignored.

use std::time::Duration;

use super::invalid;
use crate::error::Result;
use crate::log;

const PREFIX: &str = "BYTEPS_";

/// The names of the environment variables that byteps reads, without their leading `BYTEPS_`.
const KNOWN: &str = "ADVERTISE_ADDRESS COORDINATOR DEADLOCK_DETECTION ENCRYPT FORCE_DISTRIBUTED GLOBAL_RANK \
    HEARTBEAT_TIMEOUT HOST_ID INTERFACE LANES LOCAL_RANK LOCAL_SIZE LOG_HIDE_TIME LOG_LEVEL \
    MIN_COMPRESS_BYTES MIN_RANKS NCCL NUM_SERVERS ON_LOSS OPERATION_TIMEOUT PARTITION_BYTES \
    PINNED_BYTES PORT_RANGE RANK RDMA_DEVICE RDMA_GID_INDEX RDMA_TRAFFIC_CLASS RESTARTS \
    SCHEDULING_CREDIT SITE SIZE STALL_WARNING STARTUP_TIMEOUT THREADS TOKEN TOKEN_FILE TORCH TRACE_DIR \
    TRACE_END_STEP TRACE_ON TRACE_START_STEP TRANSPORT";

/// Prefixes of the environment variables that the original BytePS reads at run time or when it is
/// built, and that mean nothing here. Each is given without its leading `BYTEPS_`.
const LEGACY_PREFIXES: &str = "BUILT_IN_HASH_COEF CPU_BLACKLIST CUDA_ DEBUG_SAMPLE_TENSOR ENABLE_ASYNC ENABLE_GDB \
    ENABLE_IPC ENABLE_MIXED_MODE IPC_ KEY_HASH_FN MIXED_MODE_BOUND MPICXX_SHOW MULTITHREADED_CPU \
    NCCL_GROUP_SIZE NCCL_HOME NCCL_LINK NCCL_NUM_RINGS NUMA_ OMP_THREAD_PER_GPU PCIE_SWITCH_SIZE \
    RDMA_RX_DEPTH RDMA_START_DEPTH REDUCE_ROOTS SERVER_ SOCKET_PATH TELEMETRY_ON THREADPOOL_SIZE UCX_ USE_MPI VISIBLE_CPU_CORES WITHOUT_ WITH_";
/// The variables of ps-lite, BytePS's transport, that mean nothing here.
const PS_LITE_VARIABLES: [&str; 3] = ["DMLC_ENABLE_UCX", "DMLC_LOCAL", "PS_VERBOSE"];
/// The variables that turn RDMA on in ps-lite.
const PS_LITE_RDMA_VARIABLES: [&str; 2] = ["DMLC_ENABLE_RDMA", "DMLC_USE_RDMA"];

/// Logs each variable that is set but ignored. A variable that may be misspelt gets a warning with
/// the nearest known name.
pub(crate) fn log_ignored() {
    for (name, _) in std::env::vars_os() {
        let name = name.to_string_lossy();
        let own = name.strip_prefix(PREFIX);
        let shown = log::Text(&name);
        let is_inherited =
            |own: &str| LEGACY_PREFIXES.split(' ').any(|start| own.starts_with(start));
        if PS_LITE_RDMA_VARIABLES.contains(&&*name) {
            log::info!(
                "{shown} is a setting of BytePS that has no meaning here; BYTEPS_TRANSPORT=rdma turns RDMA on"
            );
        } else if PS_LITE_VARIABLES.contains(&&*name) || own.is_some_and(is_inherited) {
            log::info!("{shown} is a setting of BytePS that has no meaning here, and is ignored");
        } else if let Some(own) = own.filter(|&own| !KNOWN.split(' ').any(|known| known == own)) {
            let own = own.to_ascii_uppercase();
            let likeness =
                |known: &&str| (1e6 * strsim::normalized_damerau_levenshtein(&own, known)) as u32;
            let nearest = KNOWN.split(' ').max_by_key(likeness).unwrap_or_default();
            log::warning!(
                "{shown} is no setting of byteps, and is ignored; the nearest is {PREFIX}{nearest}"
            );
        }
    }
}

/// Fails if `BYTEPS_ENABLE_ASYNC` is on. In BytePS that variable changes the algorithm, so ignoring
/// it would train in another way than the user asked for.
pub(crate) fn refuse_enable_async() -> Result<()> {
    const NAME: &str = "BYTEPS_ENABLE_ASYNC";
    if switch(NAME).is_ok_and(|is_on| is_on != Some(true)) {
        return Ok(());
    }
    Err(invalid(format_args!(
        "{NAME} is set, but here the program chooses asynchronous training: unset it, and use \
         byteps.torch.EASGD or KVStore(\"dist_async\") in Python, or in Rust the trainer's \
         .elastic(Elastic::downpour().period(1)), which is BytePS's algorithm"
    )))
}

pub(crate) fn is_set(name: &str) -> bool {
    std::env::var_os(name).is_some()
}

/// Parses the variable `name`, or returns `None` if it is not set. If `parse` refuses the value,
/// the error says that the value must be `accepted`, a phrase such as "a whole number".
pub(crate) fn parsed<T>(
    name: &str,
    accepted: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let Some(value) = std::env::var_os(name) else { return Ok(None) };
    let parsed = value.to_str().map(str::trim).filter(|text| !text.is_empty()).and_then(parse);
    parsed
        .map(Some)
        .ok_or_else(|| invalid(format_args!("{name} is {value:?}, but must be {accepted}")))
}

pub(crate) fn text(name: &str) -> Result<Option<String>> {
    parsed(name, "some text, or unset", |text| Some(text.to_owned()))
}

pub(crate) fn count(name: &str) -> Result<Option<usize>> {
    parsed(name, "a whole number", |text| text.parse().ok())
}

pub(crate) fn port(name: &str) -> Result<Option<u16>> {
    parsed(name, "a port, from 1 to 65535", |text| text.parse().ok().filter(|&port| port > 0))
}

pub(crate) fn seconds(name: &str) -> Result<Option<Duration>> {
    parsed(name, "a number of seconds", |text| Duration::try_from_secs_f64(text.parse().ok()?).ok())
}

pub(crate) fn switch(name: &str) -> Result<Option<bool>> {
    parsed(name, "1 or 0", crate::log::parse_switch)
}
