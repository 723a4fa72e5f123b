//! Tensors that live on an accelerator.
//!
//! `byteps::cuda` implements these traits for NVIDIA GPUs. They are internal, because a second kind of
//! device would change them. A device with only [`Device`], [`Stream`] and [`Fence`] has its chunks
//! copied to the host, sent along the route of CPU tensors, and copied back.
//!
//! Methods are called from any thread, and must not wait for the device unless they say so. Report
//! a failure with [`Error::device`]: it becomes the job's verdict.

use super::DType;
use crate::error::{Error, Result};

/// One accelerator.
pub trait Device: Send + Sync {
    /// For log lines, such as `CUDA device 0 (NVIDIA H100)`.
    fn name(&self) -> String;

    /// The same for the same hardware in every process of a host, and otherwise different.
    fn id(&self) -> u64;

    /// A new queue for copies. The runtime keeps one for each direction.
    fn stream(&self) -> Result<Box<dyn Stream>>;

    /// Prepares page-aligned host memory for fast copies. If this fails, the runtime warns and uses
    /// the memory as it is.
    ///
    /// # Safety
    /// The memory must stay allocated until it is passed to `unpin`.
    unsafe fn pin(&self, _start: *mut u8, _bytes: usize) -> Result<()> {
        Ok(())
    }

    /// Undoes a successful `pin`.
    ///
    /// # Safety
    /// No copy may be using the memory.
    unsafe fn unpin(&self, _start: *mut u8) {}

    /// The library that sums between a host's devices, or why there is none.
    #[doc(hidden)]
    fn collectives(&self) -> Result<&dyn Collectives> {
        Err(Error::device("it has no library of collectives"))
    }
}

/// Copies that run in the order in which they were started.
///
/// # Safety
/// A copy must touch only the memory that it was given, and none once a mark after it has been
/// passed. Dropping the stream must wait for its copies.
pub unsafe trait Stream: Send {
    /// Starts a copy from the device.
    ///
    /// # Safety
    /// Both ranges must stay valid, and otherwise unwritten, until a later mark has been passed.
    unsafe fn copy_to_host(&mut self, from: u64, to: *mut u8, bytes: usize) -> Result<()>;

    /// Starts a copy to the device.
    ///
    /// # Safety
    /// As for `copy_to_host`.
    unsafe fn copy_to_device(&mut self, from: *const u8, to: u64, bytes: usize) -> Result<()>;

    /// Puts a mark behind the copies started so far.
    fn mark(&mut self) -> Result<()>;

    /// Whether the oldest mark has been passed. If so, it is removed.
    fn poll_mark(&mut self) -> Result<bool>;
}

/// The point in the caller's work at which a tensor was handed over. It is dropped when the
/// operation has ended.
pub trait Fence: Send {
    /// Whether the caller's earlier work on the tensor is complete.
    fn is_passed(&mut self) -> Result<bool>;

    /// For [`Memory::in_stream`](crate::Memory::in_stream): makes the caller's later work wait, on
    /// the device, until this fence is dropped. Returns `false` if the device cannot.
    fn hold_stream(&mut self) -> Result<bool> {
        Ok(false)
    }
}

/// What a host's leader gives the other ranks, so that they join the same communicator.
#[doc(hidden)]
pub type CommunicatorId = [u8; 128];

#[doc(hidden)]
pub trait Collectives {
    fn name(&self) -> String;

    fn new_id(&self) -> Result<CommunicatorId>;

    /// Starts to join; groups may be launched at once.
    fn join(
        &self,
        id: CommunicatorId,
        rank: usize,
        size: usize,
    ) -> Result<Box<dyn DeviceCommunicator>>;
}

/// Dropping it aborts what is under way, and waits until no tensor is touched any more. It must not
/// abort before that, even after an error: the other ranks have to be warned first.
#[doc(hidden)]
pub trait DeviceCommunicator: Send {
    /// Starts calls as one group. All ranks launch the same groups in the same order.
    ///
    /// # Safety
    /// The ranges must stay valid, and otherwise unused, until the group has finished.
    unsafe fn launch(&mut self, group: Vec<Collective>) -> Result<()>;

    /// Whether the oldest group has finished. If so, it is removed.
    fn poll_group(&mut self) -> Result<bool>;
}

/// One call, in place. Roots are indices within the host.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Collective {
    pub address: u64,
    pub bytes: usize,
    pub kind: CollectiveKind,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum CollectiveKind {
    /// `Σ scale·x`, for `root` or else for all. A rank without data contributes zeros.
    Sum {
        dtype: DType,
        root: Option<usize>,
        scale: Option<f64>,
        has_data: bool,
    },
    Broadcast {
        root: usize,
    },
    /// The range has one equal piece per rank.
    Gather,
}
