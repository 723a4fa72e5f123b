//! An operation that goes on in the background, and what keeps its array alive.

use std::sync::{Mutex, PoisonError};

use byteps::internal::foreign::Foreign;
use byteps::{Pending, Runtime};
use pyo3::prelude::*;

use crate::waiting::wait;

struct Underway {
    pending: Pending<Foreign>,
    _capsule: Py<PyAny>,
}

/// Those whose handles were dropped too early. The engine cannot free an array, which takes the GIL.
static ORPHANS: Mutex<Vec<Underway>> = Mutex::new(Vec::new());

#[pyclass(frozen, module = "byteps._native")]
pub struct Handle {
    bps: Runtime,
    /// `None` only while it is dropped.
    underway: Option<Underway>,
}

impl Handle {
    pub fn new(bps: &Runtime, pending: Pending<Foreign>, capsule: Bound<'_, PyAny>) -> Self {
        let mut orphans = ORPHANS.lock().unwrap_or_else(PoisonError::into_inner);
        let ended = Vec::from_iter(orphans.extract_if(.., |orphan| orphan.pending.is_done()));
        // Freeing an array may run any Python code.
        drop((orphans, ended));
        Self { bps: bps.clone(), underway: Some(Underway { pending, _capsule: capsule.unbind() }) }
    }
}

#[pymethods]
impl Handle {
    fn done(&self) -> bool {
        self.underway.as_ref().is_none_or(|underway| underway.pending.is_done())
    }

    /// Returns how many ranks sent data.
    fn wait(&self, py: Python<'_>) -> PyResult<usize> {
        let join =
            |underway: &Underway| underway.pending.join().map(|outcome| outcome.contributors());
        wait(py, &self.bps, || self.underway.as_ref().map_or(Ok(0), join))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(orphan) = self.underway.take_if(|underway| !underway.pending.is_done()) {
            ORPHANS.lock().unwrap_or_else(PoisonError::into_inner).push(orphan);
        }
    }
}
