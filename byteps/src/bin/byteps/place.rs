//! Tensors that lie on the CPU or on a GPU, as decided at run time.

use std::ops::DerefMut;
use std::ptr::null_mut;
use std::sync::Arc;

use byteps::cuda::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DeviceRepr};
use byteps::cuda::{self, Gpu, RawTensor};
use byteps::{Element, Memory, Tensor};

use crate::Result;

pub enum Place {
    Cpu,
    Gpu(Arc<CudaStream>),
}

/// The default stream of a GPU. The ordinal wraps around, so that ranks can take turns.
pub fn open_gpu(ordinal: usize) -> Result<Arc<CudaStream>> {
    Ok(CudaContext::new(ordinal % cuda::devices()?)?.default_stream())
}

impl Place {
    pub fn hold<T: Element + DeviceRepr>(&self, host: Vec<T>) -> Result<Buffer<T>> {
        let twin = match self {
            Self::Cpu => Twin::None,
            Self::Gpu(stream) if host.is_empty() => {
                let ordinal = stream.context().ordinal();
                // SAFETY: there are no elements, and the default stream is always alive.
                Twin::Empty(unsafe { RawTensor::new(ordinal, 0, 0, T::DTYPE, null_mut()) })
            }
            Self::Gpu(stream) => Twin::Slice(Gpu(stream.clone_htod(&host)?)),
        };
        Ok(Buffer { host, twin })
    }
}

/// A tensor. If it lies on a GPU, `host` is only what it is written from and read into.
pub struct Buffer<T, H = Vec<T>> {
    host: H,
    twin: Twin<T>,
}

enum Twin<T> {
    None,
    Slice(Gpu<CudaSlice<T>>),
    /// The driver may refuse to allocate nothing.
    Empty(RawTensor),
}

impl<T: DeviceRepr, H: DerefMut<Target = [T]>> Buffer<T, H> {
    pub fn on_cpu(host: H) -> Self {
        Self { host, twin: Twin::None }
    }

    pub fn on_gpu(&mut self) -> Option<&mut CudaSlice<T>> {
        match &mut self.twin {
            Twin::Slice(Gpu(slice)) => Some(slice),
            Twin::None | Twin::Empty(_) => None,
        }
    }

    /// `fill` must set every element. They are in place when this returns.
    pub fn write(&mut self, fill: impl FnOnce(&mut [T])) -> Result {
        fill(&mut self.host);
        if let Twin::Slice(Gpu(slice)) = &mut self.twin {
            let stream = slice.stream().clone();
            stream.memcpy_htod(&*self.host, slice)?;
            stream.synchronize()?;
        }
        Ok(())
    }

    pub fn read(&mut self) -> Result<&[T]> {
        if let Twin::Slice(Gpu(slice)) = &self.twin {
            slice.stream().memcpy_dtoh(slice, &mut *self.host)?;
            slice.stream().synchronize()?;
        }
        Ok(&self.host)
    }
}

impl<T: Element, H: DerefMut<Target = [T]>> Tensor for Buffer<T, H> {
    fn memory(&mut self) -> byteps::Result<Memory<'_>> {
        match &mut self.twin {
            Twin::None => Ok(Memory::host(&mut self.host)),
            Twin::Slice(slice) => slice.memory(),
            Twin::Empty(raw) => raw.memory(),
        }
    }
}
