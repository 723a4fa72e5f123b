//! Calls that may wait: they release the GIL, answer Ctrl-C, and raise `byteps.Error`.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use byteps::{Error, Result, Runtime};
use crossbeam_channel::RecvTimeoutError;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// Converts an error to the Python exception of its kind.
pub fn raise(error: Error) -> PyErr {
    let details = (format!("{:?}", error.kind()), error.to_string(), error.culprit());
    Python::attach(|py| {
        match py.import("byteps._errors").and_then(|errors| errors.call_method1("of_kind", details))
        {
            Ok(exception) => PyErr::from_value(exception),
            Err(_) => PyRuntimeError::new_err(error.to_string()),
        }
    })
}

/// Runs `work` without the GIL, and runs Python's signal handlers while it waits. An operation
/// cannot be cancelled, so a handler that raises ends the job.
pub fn wait<T: Send>(
    py: Python<'_>,
    bps: &Runtime,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    let (result, raised) = py.detach(|| {
        let raised = Rc::new(Cell::new(None));
        let bps = bps.clone();
        let noted = raised.clone();
        let check_signals = move || {
            let check =
                |py: Python<'_>| py.check_signals().map_err(|error| (error.to_string(), error));
            if let Some(Err((what, error))) = Python::try_attach(check) {
                noted.set(Some(error));
                bps.abort(&format!(
                    "its wait was interrupted by {}",
                    what.trim_end_matches([':', ' '])
                ));
            }
        };
        let result = byteps::internal::with_interrupt_hook(check_signals, work);
        (result, raised.take())
    });
    match raised {
        Some(exception) => Err(exception),
        None => result.map_err(raise),
    }
}

/// Runs `work` on another thread and waits for it, for calls that have no job yet to abort. If a
/// signal handler raises, `work` is left to go on by itself.
pub fn wait_on_thread<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = crossbeam_channel::bounded(1);
    std::thread::Builder::new()
        .name("byteps-init".into())
        .spawn(move || drop(sender.send(work())))?;
    py.detach(move || {
        loop {
            match receiver.recv_timeout(Duration::from_millis(100)) {
                Ok(result) => return result.map_err(raise),
                Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())?,
                Err(_) => {
                    return Err(PyRuntimeError::new_err(
                        "byteps has panicked; please report its output",
                    ));
                }
            }
        }
    })
}
