//! The native side of the KVStore. No call keeps an array beyond its return.

use byteps::internal::foreign::{self, Foreign};
use byteps::{KVStore, Optimizer, Result, RowSparse, Runtime, StoreKey, StoreOptions, StoreType};
use pyo3::prelude::*;

use crate::dlpack::Access;
use crate::job::Job;
use crate::operands::lend;
use crate::waiting::{raise, wait};

#[derive(FromPyObject)]
enum Key {
    Number(i64),
    Name(String),
}

impl From<Key> for StoreKey {
    fn from(key: Key) -> Self {
        match key {
            Key::Number(number) => number.into(),
            Key::Name(name) => name.into(),
        }
    }
}

/// DLPack capsules or addresses.
type Arrays<'py> = Vec<Bound<'py, PyAny>>;

/// Lends each array's elements to an operation.
///
/// # Safety
/// The arrays must outlive the use of the tensors, and an address must be as it is described.
unsafe fn lend_all(arrays: &Arrays<'_>, usage: Access) -> PyResult<Vec<Foreign>> {
    // SAFETY: the caller's promise.
    arrays.iter().map(|array| unsafe { lend(array, usage) }).collect()
}

#[pyclass(frozen, module = "byteps._native")]
pub struct Store {
    kv: KVStore,
    bps: Runtime,
}

impl Store {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&KVStore) -> Result<T> + Send,
    ) -> PyResult<T> {
        wait(py, &self.bps, || call(&self.kv))
    }
}

#[pymethods]
impl Store {
    /// Creates a store. A local store needs no job.
    #[new]
    fn new(job: Option<&Job>, kind: &str, staleness: Option<u64>) -> PyResult<Self> {
        let make = || {
            let bps =
                job.map_or_else(|| Runtime::start(byteps::Config::new()), |job| Ok(job.0.clone()))?;
            let mut options = StoreOptions::from(kind.parse::<StoreType>()?);
            if let Some(staleness) = staleness {
                options = options.staleness(staleness);
            }
            Ok(Self { kv: KVStore::new(&bps, options)?, bps })
        };
        make().map_err(raise)
    }

    #[getter]
    fn kind(&self) -> String {
        self.kv.store_type().to_string()
    }

    #[getter]
    fn rank(&self) -> usize {
        self.kv.rank()
    }

    #[getter]
    fn num_workers(&self) -> usize {
        self.kv.num_workers()
    }

    fn init(&self, py: Python<'_>, keys: Vec<Key>, values: Arrays<'_>) -> PyResult<()> {
        // SAFETY: the arrays outlive the call.
        let mut values = unsafe { lend_all(&values, Access::Read)? };
        self.call(py, move |kv| kv.init_all(keys.into_iter().zip(&mut values)))
    }

    fn push(&self, py: Python<'_>, key: Key, values: Arrays<'_>, priority: i32) -> PyResult<()> {
        // SAFETY: the arrays outlive the call.
        let mut values = unsafe { lend_all(&values, Access::Read)? };
        self.call(py, move |kv| kv.priority(priority).push(key, Vec::from_iter(&mut values)))
    }

    fn push_rows(
        &self,
        py: Python<'_>,
        key: Key,
        rows: (Vec<Vec<usize>>, usize),
        values: Arrays<'_>,
        priority: i32,
    ) -> PyResult<()> {
        // SAFETY: the arrays outlive the call.
        let mut values = unsafe { lend_all(&values, Access::Read)? };
        let (rows, row_len) = rows;
        self.call(py, move |kv| {
            let sparse = rows
                .iter()
                .zip(&mut values)
                .map(|(rows, values)| RowSparse::new(rows, row_len, values));
            kv.priority(priority).push(key, Vec::from_iter(sparse))
        })
    }

    fn pull(
        &self,
        py: Python<'_>,
        keys: Vec<Key>,
        outputs: Vec<Arrays<'_>>,
        priority: i32,
    ) -> PyResult<()> {
        // SAFETY: the arrays outlive the call.
        let mut outputs = outputs
            .iter()
            .map(|all| unsafe { lend_all(all, Access::Compute) })
            .collect::<PyResult<Vec<_>>>()?;
        self.call(py, move |kv| {
            kv.priority(priority)
                .pull_all(keys.into_iter().zip(outputs.iter_mut().map(Vec::from_iter)))
        })
    }

    fn pushpull(
        &self,
        py: Python<'_>,
        key: Key,
        values: Arrays<'_>,
        outputs: Arrays<'_>,
        priority: i32,
    ) -> PyResult<()> {
        // SAFETY: the arrays outlive the call.
        let mut values = unsafe { lend_all(&values, Access::Read)? };
        // SAFETY: the arrays outlive the call.
        let mut outputs = unsafe { lend_all(&outputs, Access::Compute)? };
        self.call(py, move |kv| {
            foreign::pushpull(&kv.priority(priority), key.into(), &mut values, &mut outputs)
        })
    }

    fn pull_rows(
        &self,
        py: Python<'_>,
        key: Key,
        rows: (Vec<usize>, usize),
        outputs: Arrays<'_>,
        priority: i32,
    ) -> PyResult<Vec<usize>> {
        let (rows, row_len) = rows;
        // SAFETY: the arrays outlive the call.
        let mut outputs = unsafe { lend_all(&outputs, Access::Compute)? };
        self.call(py, move |kv| {
            kv.priority(priority).row_sparse_pull(key, &rows, row_len, Vec::from_iter(&mut outputs))
        })
    }

    fn set_optimizer(
        &self,
        py: Python<'_>,
        name: &str,
        settings: Vec<(String, f64)>,
    ) -> PyResult<()> {
        let settings = Vec::from_iter(settings.iter().map(|(name, value)| (&name[..], *value)));
        self.call(py, |kv| kv.set_optimizer(Optimizer::mxnet(name, &settings)?))
    }

    fn set_learning_rate(&self, rate: f64) -> PyResult<()> {
        self.kv.set_learning_rate(rate).map_err(raise)
    }

    fn set_compression(&self, py: Python<'_>, codec: &str) -> PyResult<()> {
        self.call(py, |kv| kv.set_gradient_compression(codec.parse()?))
    }

    fn pushes(&self, key: Key) -> PyResult<u64> {
        self.kv.pushes(key).map_err(raise)
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, KVStore::barrier)
    }

    fn save(&self, py: Python<'_>, path: std::path::PathBuf) -> PyResult<()> {
        self.call(py, |kv| kv.save(path))
    }

    fn load(&self, py: Python<'_>, path: std::path::PathBuf) -> PyResult<()> {
        self.call(py, |kv| kv.load(path))
    }
}
