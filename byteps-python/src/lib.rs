//! `byteps._native`, on which the Python package is built. `_native.pyi` has its types.

mod call;
mod diloco;
mod dlpack;
mod handle;
mod job;
mod module;
mod operands;
mod shared;
mod store;
mod trainer;
mod waiting;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::call::Call;
    #[pymodule_export]
    use crate::diloco::Outer;
    #[pymodule_export]
    use crate::handle::Handle;
    #[pymodule_export]
    use crate::job::{Coordinator, Job};
    #[pymodule_export]
    use crate::shared::SharedBuffer;
    #[pymodule_export]
    use crate::store::Store;
    #[pymodule_export]
    use crate::trainer::{Batch, Trainer};

    /// Declares that this thread calls byteps only while the program's own thread waits for it.
    #[pyfunction]
    fn mark_helper_thread() {
        byteps::internal::mark_helper_thread();
    }
}
