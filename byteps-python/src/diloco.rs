//! The outer optimizer under `byteps.torch.DiLoCo`.

use std::sync::{Mutex, TryLockError};

use byteps::internal::{LocalWeights, OuterOptimizer};
use byteps::{Compression, DiLoCo, Error, Result, Runtime};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::job::Job;
use crate::module::call_back;
use crate::waiting::{raise, wait};

/// The settings, from Python's `_Settings`.
#[derive(FromPyObject)]
struct Settings {
    period: u64,
    outer_lr: f64,
    outer_momentum: f64,
    fragments: usize,
    delay: u64,
    mix: f64,
    compression: Option<String>,
    site: Option<String>,
}

/// Python's `_Parameters`, which reads and writes each parameter as the bytes of its f32 values.
struct Parameters(Py<PyAny>);

impl LocalWeights for Parameters {
    fn read(&mut self, tensor: usize, values: &mut [f32]) -> Result<()> {
        let bytes = call_back(|py| {
            Ok(self.0.bind(py).call_method1("read", (tensor,))?.cast::<PyByteArray>()?.to_vec())
        })?;
        if bytes.len() != size_of_val(values) {
            return Err(Error::input(format_args!("parameter {tensor} has changed its size")));
        }
        bytemuck::cast_slice_mut(values).copy_from_slice(&bytes);
        Ok(())
    }

    fn write(&mut self, tensor: usize, values: &[f32]) -> Result<()> {
        call_back(|py| self.0.call_method1(py, "write", (tensor, bytes_of(py, values))).map(drop))
    }
}

fn bytes_of<'py>(py: Python<'py>, values: &[f32]) -> Bound<'py, PyByteArray> {
    PyByteArray::new(py, bytemuck::cast_slice(values))
}

#[pyclass(frozen, module = "byteps._native")]
pub struct Outer {
    bps: Runtime,
    state: Mutex<(OuterOptimizer, Parameters)>,
}

impl Outer {
    /// Calls `work` without waiting for the lock, whose holder may need the interpreter.
    fn with<T>(
        &self,
        work: impl FnOnce(&mut OuterOptimizer, &mut Parameters) -> Result<T>,
    ) -> Result<T> {
        let mut state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                return Err(Error::input("another call of this optimizer is under way"));
            }
        };
        let (outer, parameters) = &mut *state;
        work(outer, parameters)
    }
}

#[pymethods]
impl Outer {
    #[new]
    fn new(
        py: Python<'_>,
        job: &Job,
        given: Settings,
        lengths: Vec<usize>,
        parameters: Py<PyAny>,
    ) -> PyResult<Self> {
        let mut settings = DiLoCo::new()
            .period(given.period)
            .outer_learning_rate(given.outer_lr)
            .outer_momentum(given.outer_momentum)
            .fragments(given.fragments)
            .delay(given.delay)
            .mix(given.mix);
        if let Some(site) = given.site {
            settings = settings.site(site);
        }
        let (bps, mut parameters) = (job.0.clone(), Parameters(parameters));
        let outer = wait(py, &bps, || {
            let compression =
                given.compression.map_or(Ok(Compression::none()), |codec| codec.parse())?;
            OuterOptimizer::start(&bps, settings, compression, &lengths, &mut parameters)
        })?;
        Ok(Self { bps, state: Mutex::new((outer, parameters)) })
    }

    fn site(&self) -> PyResult<Option<Job>> {
        self.with(|outer, _| Ok(outer.site().cloned().map(Job))).map_err(raise)
    }

    fn clock(&self) -> PyResult<u64> {
        self.with(|outer, _| Ok(outer.clock())).map_err(raise)
    }

    fn end_step(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, &self.bps, || self.with(|outer, parameters| outer.end_step(parameters)))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, &self.bps, || self.with(|outer, parameters| outer.finish(parameters)))
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<[Bound<'py, PyByteArray>; 2]> {
        self.with(|outer, _| {
            Ok([outer.shared_weights(), outer.momentum()].map(|part| bytes_of(py, part)))
        })
        .map_err(raise)
    }

    fn load(
        &self,
        shared: &Bound<'_, PyByteArray>,
        momentum: &Bound<'_, PyByteArray>,
        clock: u64,
    ) -> PyResult<()> {
        let [shared, momentum]: [Vec<f32>; 2] =
            [shared, momentum].map(|bytes| bytemuck::pod_collect_to_vec(&bytes.to_vec()));
        self.with(|outer, _| outer.load(&shared, &momentum, clock)).map_err(raise)
    }
}
