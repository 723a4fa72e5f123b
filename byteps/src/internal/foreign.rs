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
    /// With `gpu`, the address is on the GPU of that ordinal, and the stream orders its use.
    ///
    /// # Safety
    /// Unless it is refused, the address must be that of `len` elements, which stay allocated and
    /// in no other use until the operation has ended. On a GPU, as for [`RawTensor::new`].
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
        // Otherwise the lack of a driver would count as a failure of the device, and end the job.
        let ordinal = gpu.map(|(ordinal, _)| {
            Ok::<_, Error>((ordinal, byteps_cuda::devices().map_err(Error::input)?))
        });
        if let Some((ordinal, count)) =
            ordinal.transpose()?.filter(|(ordinal, count)| ordinal >= count)
        {
            return refuse(&format!("is said to be on GPU {ordinal}, but there are {count}"));
        }
        // SAFETY: the caller's promise.
        let on_gpu = gpu.map(|(ordinal, stream)| unsafe {
            RawTensor::new(ordinal, start as u64, len, dtype, stream.cast())
        });
        Ok(Self { bytes: if len > 0 { start..end } else { 8..8 }, dtype, on_gpu })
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

/// A [`KVStore::pushpull`] whose tensors may lie in each other, which Rust's types would rule out.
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
