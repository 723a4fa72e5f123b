//! The handle of an operation that runs in the background, which keeps the operation's array alive.

use std::sync::{Mutex, PoisonError};

use byteps::internal::foreign::Foreign;
use byteps::{Pending, Runtime};
use pyo3::prelude::*;

use crate::waiting::wait;

struct InFlight {
    pending: Pending<Foreign>,
    _capsule: Py<PyAny>,
}

/// Operations whose handles were dropped before they ended. They are kept here because the engine
/// cannot free an array: that takes the GIL.
static ORPHANS: Mutex<Vec<InFlight>> = Mutex::new(Vec::new());

#[pyclass(frozen, module = "byteps._native")]
pub struct Handle {
    bps: Runtime,
    /// The operation. It is `None` only while the handle is dropped.
    operation: Option<InFlight>,
}

impl Handle {
    pub fn new(bps: &Runtime, pending: Pending<Foreign>, capsule: Bound<'_, PyAny>) -> Self {
        let mut orphans = ORPHANS.lock().unwrap_or_else(PoisonError::into_inner);
        let ended = Vec::from_iter(orphans.extract_if(.., |orphan| orphan.pending.is_done()));
        // The lock is released first, because freeing an array may run any Python code.
        drop(orphans);
        drop(ended);
        Self { bps: bps.clone(), operation: Some(InFlight { pending, _capsule: capsule.unbind() }) }
    }
}

#[pymethods]
impl Handle {
    fn done(&self) -> bool {
        self.operation.as_ref().is_none_or(|operation| operation.pending.is_done())
    }

    /// Waits for the operation, and returns how many ranks sent data.
    fn wait(&self, py: Python<'_>) -> PyResult<usize> {
        let join =
            |operation: &InFlight| operation.pending.join().map(|outcome| outcome.contributors());
        wait(py, &self.bps, || self.operation.as_ref().map_or(Ok(0), join))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(orphan) = self.operation.take_if(|operation| !operation.pending.is_done()) {
            ORPHANS.lock().unwrap_or_else(PoisonError::into_inner).push(orphan);
        }
    }
}
