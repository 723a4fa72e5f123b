//! BytePS's entry points: the process's one job.

use std::ffi::{c_char, c_int};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use byteps::{Config, Error, ErrorKind, Result, Runtime};

use crate::arguments::{index, text};
use crate::status::{number_of, status_of};

struct Job {
    rank: usize,
    size: usize,
    /// Whoever needs it first joins.
    runtime: OnceLock<Result<Runtime>>,
}

static JOB: Mutex<Option<Arc<Job>>> = Mutex::new(None);

fn slot() -> MutexGuard<'static, Option<Arc<Job>>> {
    JOB.lock().unwrap_or_else(PoisonError::into_inner)
}

fn job() -> Result<Arc<Job>> {
    slot().clone().ok_or_else(|| Error::input("byteps is not initialised; call byteps_init"))
}

pub(crate) fn runtime() -> Result<Runtime> {
    job()?.runtime.get_or_init(join).clone()
}

/// Waiting on a channel would leave a C thread with a handle that Rust never frees, and Valgrind reports.
fn join() -> Result<Runtime> {
    match std::thread::Builder::new().spawn(byteps::init) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(_) => byteps::init(),
    }
}

fn prepare() -> Result<()> {
    let mut slot = slot();
    if slot.as_ref().is_none_or(|job| job.runtime.get().is_some_and(Result::is_err)) {
        let (rank, size) = Config::from_env()?.place()?;
        *slot = Some(Job { rank, size, runtime: OnceLock::new() }.into());
    }
    Ok(())
}

fn init() -> Result<Runtime> {
    prepare().and_then(|()| runtime()).inspect_err(|_| *slot() = None)
}

/// Joins the job that the environment describes, and returns when all its processes are connected. With
/// no launcher it is a job of one. A further call does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_init() -> c_int {
    status_of(|| init().map(drop))
}

/// Only reads the environment, which gives byteps_rank and byteps_size. The job is joined by the first
/// other call.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_lazy_init() -> c_int {
    status_of(prepare)
}

/// Ends this rank's part. What it has started still finishes, and it serves the other ranks until they have
/// shut down too. Exiting with status 0 does the same. Without a job it does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_shutdown() -> c_int {
    let job = slot().take();
    // The others may be waiting for a rank that was initialised lazily and made no call.
    status_of(|| job.map_or(Ok(()), |job| job.runtime.get_or_init(join).clone()?.shutdown()))
}

/// The same as byteps_shutdown. Stores do not outlast it.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_suspend() -> c_int {
    byteps_shutdown()
}

/// Joins a job again, which may have other members. As in BytePS, it is the environment that describes
/// it. The numbers are checked against that job: `num_workers` must count its ranks or their hosts.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_resume(num_workers: c_int, num_servers: c_int) -> c_int {
    status_of(|| {
        let (workers, servers) =
            (index("number of workers", num_workers)?, index("number of servers", num_servers)?);
        let bps = init()?;
        let (size, hosts, has) = (bps.size(), bps.hosts(), bps.servers());
        if [size, hosts].contains(&workers) && (has == servers || hosts == 1) {
            return Ok(());
        }
        Err(bps.abort(&format!(
            "byteps_resume was given {workers} worker(s) and {servers} server(s), but the environment describes {size} rank(s) on {hosts} host(s), and {has} server(s)"
        )))
    })
}

/// Ends the job for all ranks at once, with an error that names this one and gives `reason`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn byteps_abort(reason: *const c_char) -> c_int {
    status_of(|| {
        // SAFETY: it is a string for the length of the call.
        let verdict = runtime()?.abort(unsafe { text("reason", reason)? });
        if verdict.kind() == ErrorKind::Aborted { Ok(()) } else { Err(verdict) }
    })
}

/// This process's rank, from 0; or -1 if byteps is not initialised.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_rank() -> c_int {
    number_of(|| Ok(job()?.rank))
}

/// The number of ranks, or -1.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_size() -> c_int {
    number_of(|| Ok(job()?.size))
}

/// This rank's index on its host, or -1.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_local_rank() -> c_int {
    number_of(|| Ok(runtime()?.local_rank()))
}

/// The number of ranks on its host, or -1.
#[unsafe(no_mangle)]
pub extern "C" fn byteps_local_size() -> c_int {
    number_of(|| Ok(runtime()?.local_size()))
}
