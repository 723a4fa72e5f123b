//! Tensors that lie on the CPU or on a GPU, as decided at run time.

use std::ops::DerefMut;
use std::ptr::null_mut;
use std::sync::Arc;

use byteps::cuda::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DeviceRepr};
use byteps::cuda::{self, Gpu, RawTensor};
use byteps::{Element, Memory, Tensor};

use crate::Result;

/// The device that a command keeps its tensors on.
pub enum Location {
    Cpu,
    Gpu(Arc<CudaStream>),
}

/// Opens a GPU and returns its default stream. The ordinal wraps around, so that more ranks than
/// GPUs can share them in turn.
pub fn open_gpu(ordinal: usize) -> Result<Arc<CudaStream>> {
    Ok(CudaContext::new(ordinal % cuda::devices()?)?.default_stream())
}

impl Location {
    /// Makes a tensor on this device from the elements in `host`.
    pub fn hold<T: Element + DeviceRepr>(&self, host: Vec<T>) -> Result<Buffer<T>> {
        let gpu_part = match self {
            Self::Cpu => GpuPart::None,
            Self::Gpu(stream) if host.is_empty() => {
                let ordinal = stream.context().ordinal();
                // SAFETY: there are no elements, and the default stream is always alive.
                GpuPart::Empty(unsafe { RawTensor::new(ordinal, 0, 0, T::DTYPE, null_mut()) })
            }
            Self::Gpu(stream) => GpuPart::Slice(Gpu(stream.clone_htod(&host)?)),
        };
        Ok(Buffer { host, gpu_part })
    }
}

/// A tensor on either kind of device. For one on a GPU, `host` only stages its reads and writes.
pub struct Buffer<T, H = Vec<T>> {
    host: H,
    gpu_part: GpuPart<T>,
}

/// The part of a [`Buffer`] that is on a GPU, if any.
enum GpuPart<T> {
    None,
    Slice(Gpu<CudaSlice<T>>),
    /// A GPU tensor without elements, for which the driver may refuse to allocate.
    Empty(RawTensor),
}

impl<T: DeviceRepr, H: DerefMut<Target = [T]>> Buffer<T, H> {
    pub fn on_cpu(host: H) -> Self {
        Self { host, gpu_part: GpuPart::None }
    }

    pub fn on_gpu(&mut self) -> Option<&mut CudaSlice<T>> {
        match &mut self.gpu_part {
            GpuPart::Slice(Gpu(slice)) => Some(slice),
            GpuPart::None | GpuPart::Empty(_) => None,
        }
    }

    /// Overwrites the tensor with what `fill` writes, which must be every element. The copy has
    /// finished when this returns.
    pub fn write(&mut self, fill: impl FnOnce(&mut [T])) -> Result {
        fill(&mut self.host);
        if let GpuPart::Slice(Gpu(slice)) = &mut self.gpu_part {
            let stream = slice.stream().clone();
            stream.memcpy_htod(&*self.host, slice)?;
            stream.synchronize()?;
        }
        Ok(())
    }

    pub fn read(&mut self) -> Result<&[T]> {
        if let GpuPart::Slice(Gpu(slice)) = &self.gpu_part {
            slice.stream().memcpy_dtoh(slice, &mut *self.host)?;
            slice.stream().synchronize()?;
        }
        Ok(&self.host)
    }
}

impl<T: Element, H: DerefMut<Target = [T]>> Tensor for Buffer<T, H> {
    fn memory(&mut self) -> byteps::Result<Memory<'_>> {
        match &mut self.gpu_part {
            GpuPart::None => Ok(Memory::host(&mut self.host)),
            GpuPart::Slice(slice) => slice.memory(),
            GpuPart::Empty(raw) => raw.memory(),
        }
    }
}
