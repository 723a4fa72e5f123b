//! The address and the stream of a candle tensor on a GPU.

use candle_core::cuda::CudaStorageSlice;
use candle_core::{Error, Result, Storage, Tensor};

use crate::DType;
use crate::cuda::RawTensor;
use crate::cuda::cudarc::driver::DevicePtr;

/// Describes a GPU tensor of type `dtype` for an operation. Use the result on this thread: candle's
/// default stream is per thread, so its handle means another stream on any other.
///
/// # Safety
/// Until the operation that takes the result has ended, the tensor must live, and its storage must
/// not be used through any tensor.
pub(super) unsafe fn describe(tensor: &Tensor, dtype: DType) -> Result<RawTensor> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cuda(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets())
    else {
        return Err(Error::msg("the tensor is not contiguous memory of a GPU"));
    };
    let stream = storage.device.cuda_stream();
    macro_rules! address {
        ($($dtype:ident)*) => {
            match (&storage.slice, dtype) {
                $((CudaStorageSlice::$dtype(slice), DType::$dtype) => slice.device_ptr(&stream).0,)*
                _ => return Err(Error::msg(format!("the tensor's storage is not of {dtype}"))),
            }
        };
    }
    let address = address!(F32 F64 F16 BF16 U8 I32 I64) + (start * dtype.size()) as u64;
    // If cudarc failed to order the stream after the tensor's writer, it has only recorded the
    // error.
    stream.context().check_err().map_err(Error::wrap)?;
    let gpu = stream.context().ordinal();
    // SAFETY: candle works in the GPU's primary context, and has put what wrote the tensor on this
    // stream, which the tensor keeps alive. The caller's promise covers the elements.
    Ok(unsafe { RawTensor::new(gpu, address, end - start, dtype, stream.cu_stream()) })
}
