//! A dedicated server: a member that owns chunks, and submits no operations.

use super::node::Node;
use super::sigterm::SigtermGuard;
use super::threaded_driver::ThreadedDriver;
use crate::config::Config;
use crate::error::Result;

/// Makes this thread a dedicated server of the job at `config`'s coordinator, until the job ends.
///
/// A server sums chunks and contributes none. It helps when it adds network bandwidth: on a host
/// without ranks, in a job of several hosts.
///
/// Once the job has formed, SIGTERM does not end the process, so that pre-empted ranks can still
/// save. The program should exit when this call returns. SIGTERM keeps its usual effect if the
/// program handles it, or also runs a rank.
///
/// # Errors
/// Fails if `config` is not valid, if the job does not form, or with the job's verdict if it has
/// one.
pub fn serve(config: Config) -> Result<()> {
    config.check()?;
    let node = Node::new(config);
    let (_, driver) = ThreadedDriver::join(&node, None)?;
    let _guard = SigtermGuard::new("server");
    driver.wait_for_end()
}
