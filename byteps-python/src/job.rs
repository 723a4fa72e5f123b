//! A rank's part in a job, and a coordinator for one of PyTorch's groups.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use byteps::{Config, Error, Op, Result, Runtime, Scheduler};
use pyo3::prelude::*;

use crate::dlpack::{Access, lend};
use crate::handle::Handle;
use crate::waiting::{raise, wait, wait_on_thread};

#[pyclass(frozen, module = "byteps._native")]
pub struct Coordinator(Scheduler);

#[pymethods]
impl Coordinator {
    /// Starts a coordinator on a free port of `host`.
    #[new]
    fn new(host: &str, size: usize, job_id: &str) -> PyResult<Self> {
        let start = |config: Config| {
            Scheduler::start(
                &config.rank(0, size).servers(0).job_id(job_id).coordinator(format!("{host}:0")),
            )
        };
        Config::from_env().and_then(start).map(Self).map_err(raise)
    }

    #[getter]
    fn port(&self) -> u16 {
        self.0.address().port()
    }
}

/// A handle that keeps the process's own job alive. The interpreter's shutdown must not end the
/// job, because only the exit handler knows the exit status.
static PROCESS_JOB: Mutex<Option<Runtime>> = Mutex::new(None);

#[pyclass(frozen, module = "byteps._native")]
pub struct Job(pub Runtime);

fn reduction(
    (op, weight, priority, codec, has_data): &ReduceArguments,
    learning_rate: Option<f64>,
) -> Result<byteps::Reduction> {
    let op = match &op[..] {
        "sum" => Op::Sum,
        "average" => Op::Average,
        "min" => Op::Min,
        "max" => Op::Max,
        _ => {
            return Err(Error::input(format_args!(
                "the op is {op:?}, but must be sum, average, min or max"
            )));
        }
    };
    let mut how = op.weight(*weight).priority(*priority);
    if let Some(codec) = codec {
        how = how.compression(codec.parse()?);
    }
    if let Some(rate) = learning_rate {
        how = how.learning_rate(rate);
    }
    Ok(if *has_data { how } else { how.without_data() })
}

/// A reduction's settings as Python passes them, in one tuple: the op, the weight, the priority,
/// the codec, and whether there is data.
type ReduceArguments = (String, f64, i32, Option<String>, bool);

#[pymethods]
impl Job {
    #[staticmethod]
    fn init(py: Python<'_>) -> PyResult<Self> {
        wait_on_thread(py, || {
            let bps = byteps::init()?;
            let earlier =
                PROCESS_JOB.lock().unwrap_or_else(PoisonError::into_inner).replace(bps.clone());
            drop(earlier);
            Ok(Self(bps))
        })
    }

    /// Joins a job as `rank` of `size`. `coordinator` is an address and a job id. Without it, the
    /// job is the one that the environment describes, with its servers.
    #[staticmethod]
    fn join(
        py: Python<'_>,
        rank: usize,
        size: usize,
        coordinator: Option<(String, String)>,
        timeout: f64,
    ) -> PyResult<Self> {
        wait_on_thread(py, move || {
            let mut config =
                if size > 1 { Config::from_env()?.rank(rank, size) } else { Config::new() };
            if std::env::var_os("BYTEPS_OPERATION_TIMEOUT").is_none() {
                config = config.operation_timeout(Duration::from_secs_f64(timeout.clamp(0.1, 3e7)));
            }
            if let Some((address, job_id)) = coordinator {
                config = config.servers(0).coordinator(address).job_id(job_id);
            }
            Runtime::start(config).map(Self)
        })
    }

    /// A 16-bit hash of the token that `join` will use.
    #[staticmethod]
    fn token_checksum() -> PyResult<u16> {
        Config::from_env().and_then(|config| config.token_checksum()).map_err(raise)
    }

    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    #[getter]
    fn local_rank(&self) -> usize {
        self.0.local_rank()
    }

    #[getter]
    fn local_size(&self) -> usize {
        self.0.local_size()
    }

    fn namespace(&self, name: &str) -> Self {
        Self(self.0.namespace(name))
    }

    /// Runs an all-reduce, and returns how many ranks sent data.
    #[pyo3(signature = (capsule, name, how, learning_rate=None))]
    fn reduce(
        &self,
        py: Python<'_>,
        capsule: Bound<'_, PyAny>,
        name: &str,
        how: ReduceArguments,
        learning_rate: Option<f64>,
    ) -> PyResult<usize> {
        // SAFETY: the capsule outlives the call.
        let mut tensor = unsafe { lend(&capsule, Access::Compute) }.map_err(raise)?;
        wait(py, &self.0, move || {
            Ok(self.0.push_pull(name, &mut tensor, reduction(&how, learning_rate)?)?.contributors())
        })
    }

    #[pyo3(signature = (capsule, name, how, learning_rate=None))]
    fn start_reduce(
        &self,
        capsule: Bound<'_, PyAny>,
        name: &str,
        how: ReduceArguments,
        learning_rate: Option<f64>,
    ) -> PyResult<Handle> {
        // SAFETY: the handle keeps the capsule.
        let started = unsafe { lend(&capsule, Access::Compute) }.and_then(|tensor| {
            self.0.push_pull_async(name, tensor, reduction(&how, learning_rate)?)
        });
        Ok(Handle::new(&self.0, started.map_err(raise)?, capsule))
    }

    fn forget_residuals(&self, name: &str) -> PyResult<()> {
        self.0.forget_residuals(name).map_err(raise)
    }

    fn start_broadcast(
        &self,
        capsule: Bound<'_, PyAny>,
        name: &str,
        root: i64,
    ) -> PyResult<Handle> {
        let root = usize::try_from(root).map_err(|_| {
            raise(Error::input(format_args!("the root is {root}, but must be a rank")))
        })?;
        // SAFETY: the handle keeps the capsule.
        let started = unsafe { lend(&capsule, Access::Copy) }
            .and_then(|tensor| self.0.broadcast_async(name, tensor, root));
        Ok(Handle::new(&self.0, started.map_err(raise)?, capsule))
    }

    fn start_gather(&self, capsule: Bound<'_, PyAny>, name: &str) -> PyResult<Handle> {
        // SAFETY: the handle keeps the capsule.
        let started = unsafe { lend(&capsule, Access::Copy) }
            .and_then(|tensor| self.0.all_gather_in_place_async(name, tensor));
        Ok(Handle::new(&self.0, started.map_err(raise)?, capsule))
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, &self.0, || self.0.barrier())
    }

    /// Keeps the job and its coordinator running until the process exits, which ends them.
    fn end_at_exit(&self, coordinator: Option<Py<Coordinator>>) {
        std::mem::forget(coordinator);
        byteps::internal::end_at_exit(self.0.clone());
    }

    fn shutdown(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, &self.0, || self.0.shutdown())
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.0.abort(reason));
    }
}
