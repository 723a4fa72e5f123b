//! A non-blocking NCCL communicator. Its calls return at once, even when a peer is dead, so the
//! thread that makes them can always give up and abort.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use byteps_core::internal::device::{Collective, CollectiveKind, CommunicatorId};
use byteps_core::{DType, Error, Result, bf16, f16};
use crossbeam_utils::Backoff;

use super::{Nccl, sys};
use crate::driver::cuda;
use crate::stream::OwnStream;

/// How often a call is polled without sleeping. A launch finishes within that, and a sleep would add
/// to its latency, so it is longer than [`Backoff`]'s own limit. Setting up takes seconds, and should
/// not cost a core.
const BUSY_POLLS: usize = 200;
/// The sleep between later polls.
const PAUSE: Duration = Duration::from_micros(200);

/// How long NCCL's report of a broken connection is held back. It usually follows from a rank's
/// death, and the job should end with the error that names that rank.
const PEER_ERROR_DELAY: Duration = Duration::from_millis(300);

/// The NCCL version whose layout of `ncclConfig_t` is in [`sys`].
const CONFIG_VERSION: u32 = 21_700;

macro_rules! nccl {
    ($self:ident.$function:ident($($argument:expr),*)) => {
        $self.nccl.check(stringify!($function), ($self.nccl.functions.$function)($($argument),*))
    };
}

/// One rank's NCCL communicator. It lives on one thread, where the stream's context is current.
pub(super) struct Comm<'a> {
    nccl: &'static Nccl,
    handle: sys::ncclComm_t,
    rank: usize,
    size: usize,
    stream: &'a OwnStream,
    /// Set by another thread to end any wait.
    stop: &'a AtomicBool,
}

impl<'a> Comm<'a> {
    /// Joins the communicator `id`, and waits until NCCL has set it up.
    pub fn join(
        id: CommunicatorId,
        rank: usize,
        size: usize,
        stream: &'a OwnStream,
        stop: &'a AtomicBool,
    ) -> Result<Self> {
        let mut comm =
            Self { nccl: super::library()?, handle: null_mut(), rank, size, stream, stop };
        let id = sys::ncclUniqueId { internal: id.map(|byte| byte as _) };
        let mut config = sys::ncclConfig_t {
            size: size_of::<sys::ncclConfig_t>(),
            magic: sys::NCCL_API_MAGIC,
            version: CONFIG_VERSION,
            blocking: 0,
            cgaClusterSize: sys::NCCL_CONFIG_UNDEF_INT,
            minCTAs: sys::NCCL_CONFIG_UNDEF_INT,
            maxCTAs: sys::NCCL_CONFIG_UNDEF_INT,
            netName: null(),
        };
        let (size, rank) = (size as c_int, rank as c_int);
        // SAFETY: the pointers are to live values, which NCCL is done with when it returns.
        unsafe {
            nccl!(comm.ncclCommInitRankConfig(&mut comm.handle, size, id, rank, &mut config))?
        };
        comm.wait_until_ready("setting up NCCL")?;
        Ok(comm)
    }

    /// Returns whether NCCL is still busy in the background, or the error that it has met there.
    pub fn check(&self, what: &str) -> Result<bool> {
        let mut state = sys::ncclSuccess;
        // SAFETY: the communicator is alive, and the pointer is to a live integer.
        unsafe { nccl!(self.ncclCommGetAsyncError(self.handle, &mut state))? };
        if matches!(state, sys::ncclSystemError | sys::ncclRemoteError) {
            let since = Instant::now();
            while since.elapsed() < PEER_ERROR_DELAY && !self.stop.load(Relaxed) {
                std::thread::sleep(PAUSE);
            }
        }
        self.nccl.check(what, state)?;
        Ok(state == sys::ncclInProgress)
    }

    /// Waits until the last call has taken effect. NCCL allows no other call before that.
    fn wait_until_ready(&self, what: &str) -> Result<()> {
        let backoff = Backoff::new();
        let mut polls = 0;
        while self.check(what)? {
            if self.stop.load(Relaxed) {
                return Err(Error::device("NCCL was aborted"));
            }
            polls += 1;
            if polls < BUSY_POLLS {
                backoff.snooze();
            } else {
                std::thread::sleep(PAUSE);
            }
        }
        Ok(())
    }

    /// Launches calls as one NCCL group, and returns once the group is queued on the stream.
    ///
    /// # Safety
    /// The ranges must be device memory that stays valid, and otherwise unused, until the stream
    /// has passed the group or the communicator is dropped.
    pub unsafe fn launch(&self, group: &[Collective]) -> Result<()> {
        // Neighbouring chunks have the same factor, and share an operator.
        let mut operators: Vec<((DType, f64), sys::ncclRedOp_t)> = Vec::new();
        let mut chosen = Vec::with_capacity(group.len());
        for call in group {
            let mut operator = sys::ncclSum;
            if let CollectiveKind::Sum { dtype, scale, has_data, .. } = call.kind {
                if !has_data {
                    // A factor of zero would not do: the tensor may hold NaNs.
                    // SAFETY: the caller's promise.
                    unsafe {
                        cuda!(cuMemsetD8Async(call.address, 0, call.bytes, self.stream.handle))?
                    };
                }
                if let Some(scale) = scale {
                    if operators.last().is_none_or(|last| last.0 != (dtype, scale)) {
                        operators.push(((dtype, scale), self.scaled_sum(dtype, scale)?));
                    }
                    operator = operators[operators.len() - 1].1;
                }
            }
            chosen.push(operator);
        }
        // SAFETY: the caller's promise. The group is ended even after an error, and the operators
        // are destroyed after their last use. Aborting frees those that an error leaves.
        unsafe {
            nccl!(self.ncclGroupStart())?;
            let added = group.iter().zip(chosen).try_for_each(|(call, op)| self.add(call, op));
            added.and(nccl!(self.ncclGroupEnd()))?;
            self.wait_until_ready("launching NCCL calls")?;
            operators.iter().try_for_each(|&(_, op)| nccl!(self.ncclRedOpDestroy(op, self.handle)))
        }
    }

    /// Creates the operator of a sum in which this rank's elements are first multiplied by `scale`,
    /// rounded to their type.
    fn scaled_sum(&self, dtype: DType, scale: f64) -> Result<sys::ncclRedOp_t> {
        let mut scalar: u64 = match dtype {
            DType::F64 => scale.to_bits(),
            DType::F16 => f16::from_f64(scale).to_bits().into(),
            DType::BF16 => bf16::from_f64(scale).to_bits().into(),
            _ => (scale as f32).to_bits().into(),
        };
        let mut operator = 0;
        let dtype = type_of(dtype)?;
        let read_now = sys::ncclScalarHostImmediate;
        let scalar = (&raw mut scalar).cast();
        // SAFETY: the pointers are to live values, and the scalar's low bytes come first.
        unsafe {
            nccl!(self.ncclRedOpCreatePreMulSum(
                &mut operator,
                scalar,
                dtype,
                read_now,
                self.handle
            ))?
        };
        Ok(operator)
    }

    /// Adds one call to the open group.
    ///
    /// # Safety
    /// As for `launch`.
    unsafe fn add(&self, call: &Collective, op: sys::ncclRedOp_t) -> Result<()> {
        let Collective { address, bytes, kind } = *call;
        let data = address as *mut c_void;
        let comm = self.handle;
        let stream = self.stream.handle.cast();
        // SAFETY: the caller's promise. Each call is in place, in the way that NCCL defines it.
        unsafe {
            match kind {
                CollectiveKind::Sum { dtype, root, .. } => {
                    let count = bytes / dtype.size();
                    let dtype = type_of(dtype)?;
                    match root.map(|root| root as c_int) {
                        Some(root) => {
                            nccl!(self.ncclReduce(data, data, count, dtype, op, root, comm, stream))
                        }
                        None => {
                            nccl!(self.ncclAllReduce(data, data, count, dtype, op, comm, stream))
                        }
                    }
                }
                CollectiveKind::Broadcast { root } => {
                    nccl!(self.ncclBroadcast(
                        data,
                        data,
                        bytes,
                        sys::ncclUint8,
                        root as c_int,
                        comm,
                        stream
                    ))
                }
                CollectiveKind::Gather => {
                    let piece = bytes / self.size;
                    let own = data.wrapping_byte_add(self.rank * piece);
                    nccl!(self.ncclAllGather(own, data, piece, sys::ncclUint8, comm, stream))
                }
            }
        }
    }
}

pub(super) fn type_of(dtype: DType) -> Result<sys::ncclDataType_t> {
    Ok(match dtype {
        DType::F32 => sys::ncclFloat32,
        DType::F64 => sys::ncclFloat64,
        DType::F16 => sys::ncclFloat16,
        DType::BF16 => sys::ncclBfloat16,
        DType::U8 => sys::ncclUint8,
        DType::I8 => sys::ncclInt8,
        DType::I32 => sys::ncclInt32,
        DType::I64 => sys::ncclInt64,
        _ => return Err(Error::device(format_args!("NCCL cannot sum {dtype}"))),
    })
}

/// Aborts the communicator, even after a job that went well: all work is done by then, and aborting
/// waits for no peer.
impl Drop for Comm<'_> {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the communicator is alive, no call on it is under way, and it is not used again.
            let _ = unsafe { nccl!(self.ncclCommAbort(self.handle)) };
        }
    }
}
