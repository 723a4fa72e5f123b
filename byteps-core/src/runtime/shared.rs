//! Tensors that a host's ranks sum where they lie.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::handle::Runtime;
use crate::error::{Error, Result};
use crate::shm::arena::ArenaBlock;
use crate::tensor::Element;
use crate::tensor::memory::{Memory, Tensor};

/// Elements in memory that the ranks of this host can reach, made by [`Runtime::shared`].
///
/// It is a slice like any other, and this rank's own: others touch it only during an operation on
/// it, which borrows it. An operation on it, or on any part of it, needs no staging copy inside the
/// host, except that a few kilobytes are still copied, because that is quicker. Other ranks may pass
/// ordinary memory under the same name, and the result has the same bits.
///
/// It may outlive the runtime. A forked child sees the same memory, not a copy, and sees zeros once the
/// rank has dropped the buffer. So a program that forks must not use the buffer in the child while the
/// rank writes or drops it.
pub struct SharedBuffer<T> {
    lease: ArenaBlock,
    len: usize,
    elements: PhantomData<T>,
}

impl Runtime {
    /// A [`SharedBuffer`] of `len` zeros. It involves no other rank, but takes whole pages and a few
    /// system calls, so keep it from step to step.
    ///
    /// ```
    /// use byteps_core::{Op, Runtime};
    ///
    /// let sums = Runtime::threads(2, |bps| {
    ///     let mut gradient = bps.shared::<f32>(100_000)?;
    ///     gradient.fill(1.5);
    ///     bps.push_pull("gradient", &mut gradient, Op::Sum).map(|_| gradient[0])
    /// })?;
    /// assert_eq!(sums, [Ok(3.0), Ok(3.0)]);
    /// # Ok::<(), byteps_core::Error>(())
    /// ```
    pub fn shared<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        let lease =
            ArenaBlock::new(self.arena(), len.saturating_mul(size_of::<T>())).map_err(|cause| {
                let dtype = T::DTYPE;
                Error::input(format_args!(
                    "no memory for a shared buffer of {len} x {dtype}: {cause}"
                ))
            })?;
        Ok(SharedBuffer { lease, len, elements: PhantomData })
    }
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the lease is aligned to a page and long enough, and any bits are an element.
        // Other ranks write only to what an operation has borrowed mutably. Forking is unsafe, and
        // whoever forks must keep to the rule in this type's documentation.
        unsafe { std::slice::from_raw_parts(self.lease.start().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`; they also read only that.
        unsafe { std::slice::from_raw_parts_mut(self.lease.start().cast(), self.len) }
    }
}

impl<T: Element> Tensor for SharedBuffer<T> {
    fn memory(&mut self) -> Result<Memory<'_>> {
        Ok(Memory::host(self))
    }
}

impl<T: Element> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut buffer = f.debug_struct("SharedBuffer");
        buffer.field("dtype", &T::DTYPE).field("len", &self.len).finish_non_exhaustive()
    }
}
