//! A plain `ncclAllReduce`, which `byteps bench` compares byteps with.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use byteps_core::internal::device::{Collectives, CommunicatorId, Device};
use byteps_core::{Element, Error, Result};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut};

use super::communicator::type_of;
use super::{Nccl, library, sys};
use crate::device::Cuda;
use crate::driver::cuda;

/// A communicator with NCCL's default settings, called on the caller's thread and stream, so that
/// none of byteps's costs are in its time. It blocks, and may wait for ever for a rank that is dead.
pub struct Baseline {
    nccl: &'static Nccl,
    cuda: Arc<Cuda>,
    stream: Arc<CudaStream>,
    handle: sys::ncclComm_t,
}

impl Baseline {
    /// Identifies the stream's GPU. NCCL refuses two ranks with the same id.
    ///
    /// # Errors
    /// Fails if the GPU cannot be opened.
    pub fn device_id(stream: &CudaStream) -> Result<u64> {
        Ok(Cuda::get(stream.context().ordinal())?.id())
    }

    /// Creates a communicator's id. One rank calls this, and all join with the id.
    ///
    /// # Errors
    /// Fails if NCCL is missing, or if it or the driver reports an error.
    pub fn new_id(stream: &CudaStream) -> Result<CommunicatorId> {
        Cuda::get(stream.context().ordinal())?.new_id()
    }

    /// Joins the communicator `id`, and returns once all ranks have joined.
    ///
    /// # Errors
    /// Fails if NCCL is missing, or if it or the driver reports an error.
    pub fn join(
        stream: Arc<CudaStream>,
        id: CommunicatorId,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let nccl = library()?;
        let cuda = Cuda::get(stream.context().ordinal())?;
        let id = sys::ncclUniqueId { internal: id.map(|byte| byte as _) };
        let mut handle = null_mut();
        let init = nccl.functions.ncclCommInitRankConfig;
        let (size, rank) = (size as c_int, rank as c_int);
        // SAFETY: the first pointer is to a live handle, and a null configuration is the default.
        cuda.context.enter(|| unsafe {
            nccl.check("ncclCommInitRankConfig", init(&mut handle, size, id, rank, null_mut()))
        })?;
        Ok(Self { nccl, cuda, stream, handle })
    }

    /// Sums each slice in place, all in one group, and waits for the stream.
    ///
    /// # Errors
    /// Fails if a slice is on another GPU, or if NCCL or the driver reports an error.
    pub fn sum<'a, T: Element>(
        &self,
        slices: impl Iterator<Item = &'a mut CudaSlice<T>>,
    ) -> Result<()> {
        let Self { nccl, handle, .. } = *self;
        let stream = self.stream.cu_stream();
        let functions = &nccl.functions;
        let dtype = type_of(T::DTYPE)?;
        let locate = |slice: &mut CudaSlice<T>| {
            if slice.context() != self.stream.context() {
                return Err(Error::input("a tensor is not on the baseline's GPU"));
            }
            Ok((slice.len(), slice.device_ptr_mut(&self.stream).0 as *mut c_void))
        };
        let ranges = slices.map(locate).collect::<Result<Vec<_>>>()?;
        // SAFETY: the communicator and the stream are alive. The slices are on their GPU, and are
        // borrowed until the stream has been waited for. The group is ended even after an error.
        self.cuda.context.enter(|| unsafe {
            nccl.check("ncclGroupStart", (functions.ncclGroupStart)())?;
            let added = ranges.iter().try_for_each(|&(len, data)| {
                let all_reduce = functions.ncclAllReduce;
                let code = all_reduce(data, data, len, dtype, sys::ncclSum, handle, stream.cast());
                nccl.check("ncclAllReduce", code)
            });
            let ended = nccl.check("ncclGroupEnd", (functions.ncclGroupEnd)());
            added.and(ended).and(cuda!(cuStreamSynchronize(stream)))
        })
    }
}

impl Drop for Baseline {
    fn drop(&mut self) {
        // SAFETY: the communicator is alive, no call on it is under way, and it is not used again.
        let abort = || Ok(unsafe { (self.nccl.functions.ncclCommAbort)(self.handle) });
        let _ = self.cuda.context.enter(abort);
    }
}
