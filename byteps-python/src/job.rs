//! A rank's part in a job, and a coordinator for one of PyTorch's groups.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use byteps::{ChangedProcess, Config, Runtime, Scheduler, ViewChange};
use pyo3::prelude::*;

use crate::call::{Call, ReduceArguments, all_unsigned};
use crate::handle::Handle;
use crate::operands::Arrays;
use crate::shared::SharedBuffer;
use crate::waiting::{raise, wait, wait_on_thread};

/// A call's input or output, if it has one: a DLPack capsule, or an address.
type Array<'py> = Option<Bound<'py, PyAny>>;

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

/// Converts a timeout of PyTorch's. Returns `None` if the environment's limit overrides it.
fn time_limit(seconds: f64) -> Option<Duration> {
    let is_overridden = std::env::var_os("BYTEPS_OPERATION_TIMEOUT").is_some();
    (!is_overridden).then(|| Duration::from_secs_f64(seconds.clamp(0.001, 3e7)))
}

/// Converts a change to the package's `ViewChange`.
fn describe<'py>(py: Python<'py>, change: &ViewChange) -> PyResult<Bound<'py, PyAny>> {
    let [lost, left, joined] = [&change.lost, &change.left, &change.joined].map(|all| {
        Vec::from_iter(all.iter().map(|ChangedProcess { rank, host, pid, .. }| (rank, host, pid)))
    });
    let ViewChange { view, ranks, reason, seconds, .. } = change;
    let fields = (view, ranks, lost, left, joined, reason, seconds, change.to_string());
    py.import("byteps._views")?.call_method1("change_of", fields)
}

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
            if let Some(limit) = time_limit(timeout) {
                config = config.operation_timeout(limit);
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

    #[getter]
    fn gains_from_shared_buffers(&self) -> bool {
        self.0.gains_from_shared_buffers()
    }

    #[getter]
    fn hosts(&self) -> usize {
        self.0.hosts()
    }

    #[getter]
    fn compute_threads(&self) -> usize {
        self.0.compute_threads()
    }

    /// How many bytes this rank has copied into and out of its host's rings. Only tests ask.
    #[getter]
    fn copied_bytes(&self) -> u64 {
        self.0.statistics().copied_bytes
    }

    #[getter]
    fn on_loss(&self) -> String {
        self.0.on_loss().to_string()
    }

    #[getter]
    fn min_ranks(&self) -> usize {
        self.0.min_ranks()
    }

    #[getter]
    fn view_number(&self) -> u32 {
        self.0.view_number()
    }

    #[getter]
    fn is_joiner(&self) -> bool {
        self.0.is_joiner()
    }

    fn next_view(&self, py: Python<'_>) -> PyResult<Self> {
        wait(py, &self.0, || self.0.next_view().map(Self))
    }

    fn current_view(&self, py: Python<'_>) -> PyResult<Self> {
        wait(py, &self.0, || self.0.current_view().map(Self))
    }

    fn admit_joiners(&self, py: Python<'_>) -> PyResult<Self> {
        wait(py, &self.0, || self.0.admit_joiners().map(Self))
    }

    fn changes_since<'py>(&self, py: Python<'py>, view: u32) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.0.changes_since(view).iter().map(|change| describe(py, change)).collect()
    }

    fn shared(&self, py: Python<'_>, bytes: usize) -> PyResult<SharedBuffer> {
        SharedBuffer::new(py, &self.0, bytes)
    }

    fn namespace(&self, name: &str) -> Self {
        Self(self.0.namespace(name))
    }

    /// Returns a handle whose calls end the job if they take longer than `seconds`, unless
    /// `BYTEPS_OPERATION_TIMEOUT` sets the limit.
    fn with_timeout(&self, seconds: f64) -> Self {
        Self(time_limit(seconds).map_or_else(|| self.0.clone(), |it| self.0.with_time_limit(it)))
    }

    /// Makes a group of these ranks. Only they call this.
    fn group(&self, py: Python<'_>, name: &str, ranks: Vec<i64>) -> PyResult<Self> {
        let ranks = all_unsigned(&ranks, "rank")?;
        wait(py, &self.0, || self.0.group(name, &ranks).map(Self))
    }

    /// Runs any call, and returns how many ranks sent data.
    #[pyo3(signature = (call, name, input, output, label=None))]
    fn run(
        &self,
        py: Python<'_>,
        call: &Call,
        name: &str,
        input: Array<'_>,
        output: Array<'_>,
        label: Option<&str>,
    ) -> PyResult<usize> {
        // SAFETY: the arguments outlive the call.
        let mut arrays = unsafe { Arrays::lend(call, input.as_ref(), output.as_ref())? };
        wait(py, &self.0, move || {
            Ok(self.0.run_call(name, call.as_core(), label, arrays.operands())?.contributors())
        })
    }

    /// Runs several calls, each with its input and its output, at the same time.
    fn run_all(
        &self,
        py: Python<'_>,
        calls: Vec<(Bound<'_, Call>, Array<'_>, Array<'_>)>,
        name: &str,
        label: &str,
    ) -> PyResult<()> {
        let mut lent = Vec::with_capacity(calls.len());
        for (call, input, output) in &calls {
            // SAFETY: `calls` keeps the arrays until this function returns.
            let arrays = unsafe { Arrays::lend(call.get(), input.as_ref(), output.as_ref())? };
            lent.push((call.get(), arrays));
        }
        wait(py, &self.0, move || {
            let calls = lent.iter_mut().map(|(call, arrays)| (call.as_core(), arrays.operands()));
            self.0.run_calls(name, Some(label), calls).map(drop)
        })
    }

    /// Starts any call in the background.
    #[pyo3(signature = (call, name, input, output, label=None))]
    fn start(
        &self,
        call: &Call,
        name: &str,
        input: Array<'_>,
        output: Array<'_>,
        label: Option<&str>,
    ) -> PyResult<Handle> {
        // SAFETY: the handle keeps the arguments.
        let arrays = unsafe { Arrays::lend(call, input.as_ref(), output.as_ref())? };
        let pending = self.0.start_call(name, call.as_core(), label, arrays, Arrays::operands);
        let owners = [input, output].map(|owner| owner.map(Bound::unbind));
        Ok(Handle::new(&self.0, pending.map_err(raise)?, owners))
    }

    /// Runs an all-reduce in place, and returns how many ranks sent data.
    #[pyo3(signature = (array, name, how, learning_rate=None))]
    fn reduce(
        &self,
        py: Python<'_>,
        array: Bound<'_, PyAny>,
        name: &str,
        how: ReduceArguments,
        learning_rate: Option<f64>,
    ) -> PyResult<usize> {
        self.run(py, &Call::all_reduce(how, learning_rate)?, name, None, Some(array), None)
    }

    #[pyo3(signature = (array, name, how, learning_rate=None))]
    fn start_reduce(
        &self,
        array: Bound<'_, PyAny>,
        name: &str,
        how: ReduceArguments,
        learning_rate: Option<f64>,
    ) -> PyResult<Handle> {
        self.start(&Call::all_reduce(how, learning_rate)?, name, None, Some(array), None)
    }

    fn forget_residuals(&self, name: &str) -> PyResult<()> {
        self.0.forget_residuals(name).map_err(raise)
    }

    fn start_broadcast(&self, array: Bound<'_, PyAny>, name: &str, root: i64) -> PyResult<Handle> {
        self.start(&Call::broadcast(root)?, name, None, Some(array), None)
    }

    fn start_gather(&self, array: Bound<'_, PyAny>, name: &str) -> PyResult<Handle> {
        self.start(&Call::all_gather(), name, None, Some(array), None)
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
