//! What a sound job starts from, for the simulator and the fuzz targets.

use std::time::Duration;

use super::coordinator::JobSpec;
use crate::plan::MemberId;
use crate::wire::control::{Hello, PeerInfo, Request, SharedConfig, VERSION};

pub(crate) const SILENCE_MAX: Duration = Duration::from_secs(3);
pub(crate) const STARTUP_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) fn shape(ranks: usize, servers: usize) -> SharedConfig {
    SharedConfig { ranks, servers, chunk_bytes: None, min_compress_bytes: 0 }
}

pub(crate) fn charter(SharedConfig { ranks, servers, .. }: SharedConfig) -> JobSpec {
    JobSpec { ranks, servers, salt: 2, startup_timeout: STARTUP_TIMEOUT, is_reusable: false }
}

/// The ranks come first among the processes. A process's number is its pid.
pub(crate) fn hello(shape: SharedConfig, process: MemberId, runs_coordinator: bool) -> Request {
    let rank = (process < shape.ranks).then_some(process);
    Request::Hello(Box::new(Hello {
        version: VERSION.into(),
        shape: rank.map(|_| shape),
        heartbeat_timeout: SILENCE_MAX,
        profile: PeerInfo { rank, pid: process as u32, runs_coordinator, ..PeerInfo::default() },
    }))
}
