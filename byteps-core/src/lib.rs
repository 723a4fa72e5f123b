//! The runtime behind the `byteps` crate, which is the one to depend on.

#[cfg(not(all(target_os = "linux", target_endian = "little", target_pointer_width = "64")))]
compile_error!("byteps runs on 64-bit little-endian Linux");

mod error;
mod tensor;

pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use tensor::{DType, Element, Tensor};
