//! `byteps._native`, on which the Python package is built. `_native.pyi` has its types.

mod dlpack;
mod handle;
mod job;
mod store;
mod waiting;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::handle::Handle;
    #[pymodule_export]
    use crate::job::{Coordinator, Job};
    #[pymodule_export]
    use crate::store::Store;
}
