//! `SharedBuffer`: a tensor in shared memory, which a host's ranks reduce without copying it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::handle::Runtime;
use crate::error::{Error, Result};
use crate::shm::arena::ArenaBlock;
use crate::tensor::Element;
use crate::tensor::memory::{Memory, Tensor};

/// A tensor in memory that the other ranks of this host can reach. [`Runtime::shared`] makes one.
///
/// An operation on the buffer, or on any part of it, needs no staging copy inside the host. Tensors
/// of a few kilobytes are still copied, because that is quicker. Other ranks may pass ordinary
/// memory under the same name, and the result has the same bits.
///
/// The buffer is a slice like any other, and belongs to this rank. Other ranks touch it only during
/// an operation, which borrows it.
///
/// It may outlive the runtime. A forked child sees the same memory, not a copy, and sees zeros once
/// the rank has dropped the buffer. So a program that forks must not use the buffer in the child
/// while the rank writes or drops it.
pub struct SharedBuffer<T> {
    block: ArenaBlock,
    len: usize,
    elements: PhantomData<T>,
}

impl Runtime {
    /// Allocates a [`SharedBuffer`] of `len` zeros. This involves no other rank, but takes whole
    /// pages and a few system calls, so keep the buffer from step to step.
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
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the memory cannot be allocated. The job goes on.
    pub fn shared<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let block = ArenaBlock::new(self.arena(), bytes).map_err(|cause| {
            let dtype = T::DTYPE;
            Error::input(format_args!("no memory for a shared buffer of {len} x {dtype}: {cause}"))
        })?;
        Ok(SharedBuffer { block, len, elements: PhantomData })
    }
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `from_raw_parts` needs aligned, valid elements that do not change while the slice
        // lives. `block` is aligned to a page and holds `len` elements, and any bits are a valid
        // `Element`. Other ranks write only to what an operation has borrowed mutably. Forking is
        // unsafe, and whoever forks must keep to the rule in `SharedBuffer`'s documentation.
        unsafe { std::slice::from_raw_parts(self.block.start().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: `from_raw_parts_mut` needs aligned, valid elements and sole access to them.
        // `block` is aligned to a page and holds `len` elements, and any bits are a valid
        // `Element`. Other ranks read and write only what an operation has borrowed, and
        // `&mut self` rules out such a borrow.
        unsafe { std::slice::from_raw_parts_mut(self.block.start().cast(), self.len) }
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
