//! Order between the caller's stream and an operation, in both directions.
//!
//! The operation waits for an event on the caller's stream. The other way round an event will not
//! do, because the work that it would follow is not on any stream until the network has answered.
//! So the stream waits for a counter in host memory, which is raised when the operation ends.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex};

use byteps_core::Result;
use byteps_core::internal::device::Fence;
use cudarc::driver::sys::{self, CUstream};

use crate::device::{Context, Cuda};
use crate::driver::{cuda, wait_for_counter};
use crate::lock;
use crate::stream::Event;

/// How many operations can hold streams of one GPU at a time. Further ones wait on the host.
const COUNTERS: usize = 4096;

#[repr(C, align(4096))]
struct Counters([AtomicU32; COUNTERS]);

/// A counter that no operation has, and the value that it has reached. A stream waits for "at
/// least", so it passes even if the counter has since been raised again for another operation.
#[derive(Clone, Copy)]
struct Flag {
    counter: &'static AtomicU32,
    address: u64,
    value: u32,
}

pub(crate) struct Flags {
    context: Arc<Context>,
    /// `None` before the first use.
    free: Mutex<Option<Vec<Flag>>>,
}

impl Flags {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, free: Mutex::default() }
    }

    /// `None` if all are in use, or the driver will not map them.
    fn take(&self) -> Result<Option<Flag>> {
        let mut free = lock(&self.free);
        if free.is_none() {
            *free = Some(self.context.enter(|| Ok(Self::map().unwrap_or_default()))?);
        }
        Ok(free.as_mut().and_then(Vec::pop))
    }

    /// The counters are never freed, since nothing tells when the last stream has looked at them.
    fn map() -> Result<Vec<Flag>> {
        let counters: &'static Counters =
            Box::leak(Box::new(Counters([const { AtomicU32::new(0) }; _])));
        let (start, mut address) = (NonNull::from(counters).as_ptr().cast(), 0);
        // SAFETY: the memory lives for ever, and the device only reads it.
        unsafe {
            cuda!(cuMemHostRegister_v2(
                start,
                size_of::<Counters>(),
                sys::CU_MEMHOSTREGISTER_DEVICEMAP
            ))?;
            cuda!(cuMemHostGetDevicePointer_v2(&mut address, start, 0))?;
        }
        let addresses = (address..).step_by(size_of::<AtomicU32>());
        Ok(counters
            .0
            .iter()
            .zip(addresses)
            .map(|(counter, address)| Flag { counter, address, value: 0 })
            .collect())
    }
}

pub(crate) struct StreamFence {
    cuda: Arc<Cuda>,
    stream: CUstream,
    event: Event,
    held: Option<Flag>,
    /// If its handle is gone, the slice is dropped after the fence, on whichever thread ends the
    /// operation. cudarc then needs a current context, and does not see to it.
    is_of_owned_slice: bool,
}

// SAFETY: the stream's handle is used only in `hold_stream`, which the runtime calls on the thread
// that made the fence. That matters for the per-thread default stream, which candle uses.
unsafe impl Send for StreamFence {}

impl StreamFence {
    /// # Safety
    /// `stream` must be a stream of the GPU's primary context that outlives the call which starts
    /// the operation.
    pub unsafe fn new(cuda: Arc<Cuda>, stream: CUstream, is_of_owned_slice: bool) -> Result<Self> {
        let event = Event::new(&cuda.context)?;
        // SAFETY: the caller's promise.
        unsafe { event.record(stream)? };
        Ok(Self { cuda, stream, event, held: None, is_of_owned_slice })
    }
}

impl Fence for StreamFence {
    fn is_passed(&mut self) -> Result<bool> {
        self.event.is_passed()
    }

    fn hold_stream(&mut self) -> Result<bool> {
        let Some(flag) = self.cuda.flags.take()? else { return Ok(false) };
        let Flag { address, value, .. } =
            *self.held.insert(Flag { value: flag.value.wrapping_add(1), ..flag });
        // SAFETY: the promise made to `new`; the counter is mapped for ever.
        let wait = || unsafe { wait_for_counter(self.stream, address, value) };
        self.cuda.context.enter(wait).map(|()| true)
    }
}

impl Drop for StreamFence {
    fn drop(&mut self) {
        if let Some(flag) = self.held {
            flag.counter.store(flag.value, Release);
            lock(&self.cuda.flags.free).get_or_insert_default().push(flag);
        }
        if self.is_of_owned_slice {
            self.cuda.context.bind_if_none();
        }
    }
}
