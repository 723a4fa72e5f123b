//! What the C ABI and the Python package share: tensors that are only an address.

use std::ffi::c_void;
use std::ops::Range;

use byteps_core::{DType, Error, InPlace, KVStore, Memory, Result, StoreKey, Tensor};
use byteps_cuda::RawTensor;

/// Elements that another language owns.
#[derive(Debug)]
pub struct Foreign {
    bytes: Range<usize>,
    dtype: DType,
    on_gpu: Option<RawTensor>,
}

impl Foreign {
    /// Describes `len` elements at `address`. With `gpu`, the address is on the GPU of that
    /// ordinal, and the stream orders its use.
    ///
    /// # Errors
    /// Fails if the address is null or misaligned, if the length overflows, or if there is no such
    /// GPU.
    ///
    /// # Safety
    /// Unless the call fails, the address must be that of `len` elements, which stay allocated and
    /// in no other use until the operation has ended. On a GPU, the rules of [`RawTensor::new`]
    /// apply.
    pub unsafe fn new(
        address: *mut c_void,
        len: usize,
        dtype: DType,
        gpu: Option<(usize, *mut c_void)>,
    ) -> Result<Self> {
        let start = address.expose_provenance();
        let refuse = |why: &str| {
            Err(Error::input(format_args!("the tensor of {len} x {dtype} at {start:#x} {why}")))
        };
        let bytes = len.checked_mul(dtype.size()).filter(|&bytes| isize::try_from(bytes).is_ok());
        let Some(end) = bytes.and_then(|bytes| start.checked_add(bytes)) else {
            return refuse("is larger than any memory");
        };
        if len > 0 && start == 0 {
            return refuse("has a null address");
        }
        if len > 0 && !start.is_multiple_of(dtype.size()) {
            return refuse("is not aligned for its type");
        }
        if let Some((ordinal, _)) = gpu {
            // A missing driver is an input error here. As a device error it would end the job.
            let count = byteps_cuda::devices().map_err(Error::input)?;
            if ordinal >= count {
                return refuse(&format!("is said to be on GPU {ordinal}, but there are {count}"));
            }
        }
        // SAFETY: the caller's promise.
        let on_gpu = gpu.map(|(ordinal, stream)| unsafe {
            RawTensor::new(ordinal, start as u64, len, dtype, stream.cast())
        });
        // An empty tensor gets an address that is not null, and is aligned for every type.
        let bytes = if len > 0 { start..end } else { 8..8 };
        Ok(Self { bytes, dtype, on_gpu })
    }
}

impl Tensor for Foreign {
    fn memory(&mut self) -> Result<Memory<'_>> {
        if let Some(on_gpu) = &mut self.on_gpu {
            return on_gpu.memory();
        }
        let start = std::ptr::with_exposed_provenance_mut(self.bytes.start);
        // SAFETY: `new` has checked the address, and has its caller's promise for the rest.
        Ok(unsafe { Memory::raw(start, self.bytes.len() / self.dtype.size(), self.dtype) })
    }
}

/// Runs a [`KVStore::pushpull`] whose tensors may overlap, which Rust's types would rule out.
///
/// # Errors
/// Fails as [`KVStore::pushpull`] does.
pub fn pushpull(
    kv: &KVStore,
    key: StoreKey,
    values: &mut [Foreign],
    outputs: &mut [Foreign],
) -> Result<()> {
    let overlap = |one: &Foreign, other: &Foreign| {
        one.bytes.start < other.bytes.end && other.bytes.start < one.bytes.end
    };
    let are_apart = outputs
        .iter()
        .enumerate()
        .all(|(at, one)| !outputs[..at].iter().any(|other| overlap(one, other)));
    let shape = |one: &Foreign| (one.bytes.clone(), one.dtype);
    if are_apart && values.iter().map(shape).eq(outputs.iter().map(shape)) {
        kv.pushpull(key, InPlace, Vec::from_iter(outputs))
    } else if are_apart && !values.iter().any(|one| outputs.iter().any(|other| overlap(one, other)))
    {
        kv.pushpull(key, Vec::from_iter(values), Vec::from_iter(outputs))
    } else {
        kv.pushpull_async(key, Vec::from_iter(values))?.wait(Vec::from_iter(outputs))
    }
}
