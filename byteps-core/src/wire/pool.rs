//! The buffers for frames' payloads and an owner's sums, reused so that the steady state allocates
//! nothing per chunk.

use std::cell::UnsafeCell;
use std::sync::Arc;

use super::fault::Fault;
use crate::error::{ErrorKind, MEMORY_ADVICE};
use crate::tensor::Span;

/// The most bytes that a pool keeps free. Buffers beyond this go back to the allocator, so that a
/// burst does not stay resident.
const FREE_BYTES_MAX: usize = 32 << 20;

/// A reference-counted buffer from a `Pool`. Its memory stays alive and in place while any clone
/// exists.
#[derive(Clone)]
pub(crate) struct Block(Arc<BlockWords>);

/// The memory of a pooled buffer. It is made of 64-bit words, so that elements of any type are
/// aligned.
struct BlockWords(Box<[UnsafeCell<u64>]>);

// SAFETY: the bytes are exposed only as a `Span` (address and length). Access through that is
// `unsafe`, so its user must rule out races.
unsafe impl Sync for BlockWords {}

impl Block {
    /// The buffer's first `len` bytes.
    pub fn span(&self, len: usize) -> Span {
        Span::new(UnsafeCell::raw_get(self.0.0.as_ptr()).cast(), self.size()).slice(0..len)
    }

    fn size(&self) -> usize {
        size_of_val(&*self.0.0)
    }
}

/// Keeps free buffers for reuse. Their sizes are powers of two, and `free` is indexed by the base-2
/// logarithm of the size.
#[derive(Default)]
pub(crate) struct Pool {
    free: Vec<Vec<Block>>,
    free_bytes: usize,
}

impl Pool {
    /// Takes a buffer of at least `len` bytes. A reused buffer keeps its old contents.
    pub fn take(&mut self, len: usize) -> Result<Block, Fault> {
        let size = len.next_power_of_two().max(8);
        if let Some(block) = self.free.get_mut(size.ilog2() as usize).and_then(Vec::pop) {
            self.free_bytes -= size;
            return Ok(block);
        }
        let words = bytemuck::try_zeroed_slice_box(size / 8).map_err(|()| Fault::Failed {
            kind: ErrorKind::System,
            what: format!("has no memory for a chunk of {len} bytes; {MEMORY_ADVICE}"),
        })?;
        Ok(Block(Arc::new(BlockWords(words))))
    }

    /// Gives a buffer back. The pool keeps it if no clone of `block` is left, and there is room.
    pub fn release(&mut self, block: Block) {
        let size = block.size();
        if Arc::strong_count(&block.0) == 1 && self.free_bytes + size <= FREE_BYTES_MAX {
            let class = size.ilog2() as usize;
            self.free.resize_with(self.free.len().max(class + 1), Vec::new);
            self.free[class].push(block);
            self.free_bytes += size;
        }
    }
}
