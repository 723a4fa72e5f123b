//! The buffers for frames' payloads and an owner's sums, reused so that the steady state allocates
//! nothing per chunk.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::fault::Fault;
use crate::error::{ErrorKind, MEMORY_ADVICE};
use crate::tensor::Span;
use crate::tensor::mapping::page_bytes;
use crate::tensor::registrable::{self, Pages};

/// The most bytes that a pool keeps free. Buffers beyond this go back to the allocator, so that a
/// burst does not stay resident.
const FREE_BYTES_MAX: usize = 32 << 20;

/// The most bytes of a pool that an RDMA adapter may send from in place. These buffers are never freed, so none
/// is registered twice. Buffers beyond this are on the heap, and are copied when they are sent.
const REGISTRABLE_BYTES_MAX: usize = 64 << 20;

/// The size of the smallest payload that is worth sending in place over RDMA.
pub(crate) const IN_PLACE_BYTES_MIN: usize = 4 << 10;

/// A reference-counted buffer from a `Pool`. Its memory stays alive and in place while any clone
/// exists.
#[derive(Clone)]
pub(crate) struct Block(Arc<BlockMemory>);

enum BlockMemory {
    /// It is made of 64-bit words, so that elements of any type are aligned.
    Heap(Box<[UnsafeCell<u64>]>),
    /// The pages count in their pool's total of registrable bytes.
    Registrable { pages: Pages, total: Arc<AtomicUsize> },
}

// SAFETY: the bytes are exposed only as a `Span` (address and length). Access through that is
// `unsafe`, so its user must rule out races.
unsafe impl Sync for BlockMemory {}

impl Drop for BlockMemory {
    fn drop(&mut self) {
        if let Self::Registrable { pages, total } = self {
            total.fetch_sub(pages.span().len(), Relaxed);
        }
    }
}

impl Block {
    /// The buffer's first `len` bytes.
    pub fn span(&self, len: usize) -> Span {
        self.whole().slice(0..len)
    }

    fn whole(&self) -> Span {
        match &*self.0 {
            BlockMemory::Heap(words) => {
                Span::new(UnsafeCell::raw_get(words.as_ptr()).cast(), size_of_val(&**words))
            }
            BlockMemory::Registrable { pages, .. } => pages.span(),
        }
    }
}

/// Free buffers. Their sizes are powers of two, and the list is indexed by the base-2 logarithm of the size.
#[derive(Default)]
struct FreeBlocks(Vec<Vec<Block>>);

impl FreeBlocks {
    fn pop(&mut self, size: usize) -> Option<Block> {
        self.0.get_mut(size.ilog2() as usize)?.pop()
    }

    fn push(&mut self, block: Block) {
        let class = block.whole().len().ilog2() as usize;
        self.0.resize_with(self.0.len().max(class + 1), Vec::new);
        self.0[class].push(block);
    }
}

/// Keeps free buffers for reuse.
#[derive(Default)]
pub(crate) struct Pool {
    free: FreeBlocks,
    free_bytes: usize,
    free_registrable: FreeBlocks,
    /// The size of all registrable buffers, free or not, if the pool makes any.
    registrable_bytes: Option<Arc<AtomicUsize>>,
}

impl Pool {
    /// Makes a pool for buffers that are sent. If this process uses RDMA, they are registrable.
    pub fn for_sending() -> Self {
        Self { registrable_bytes: registrable::is_enabled().then(Arc::default), ..Self::default() }
    }

    /// Takes a buffer of at least `len` bytes. A reused buffer keeps its old contents.
    pub fn take(&mut self, len: usize) -> Result<Block, Fault> {
        let size = len.next_power_of_two().max(8);
        if let Some(block) = self.take_registrable(size) {
            return Ok(block);
        }
        if let Some(block) = self.free.pop(size) {
            self.free_bytes -= size;
            return Ok(block);
        }
        let words = bytemuck::try_zeroed_slice_box(size / 8).map_err(|()| Fault::Failed {
            kind: ErrorKind::System,
            what: format!("has no memory for a chunk of {len} bytes; {MEMORY_ADVICE}"),
        })?;
        Ok(Block(Arc::new(BlockMemory::Heap(words))))
    }

    fn take_registrable(&mut self, size: usize) -> Option<Block> {
        let total = self.registrable_bytes.as_ref().filter(|_| size >= IN_PLACE_BYTES_MIN)?;
        let size = size.max(page_bytes());
        self.free_registrable.pop(size).or_else(|| {
            let has_room = total.load(Relaxed) + size <= REGISTRABLE_BYTES_MAX;
            let pages = has_room.then(|| Pages::new(size))?.ok()?;
            total.fetch_add(size, Relaxed);
            Some(Block(Arc::new(BlockMemory::Registrable { pages, total: total.clone() })))
        })
    }

    /// Gives a buffer back. The pool keeps it if no clone of `block` is left, and there is room.
    pub fn release(&mut self, block: Block) {
        let size = block.whole().len();
        match *block.0 {
            _ if Arc::strong_count(&block.0) > 1 => {}
            BlockMemory::Registrable { .. } => self.free_registrable.push(block),
            BlockMemory::Heap(_) if self.free_bytes + size > FREE_BYTES_MAX => {}
            BlockMemory::Heap(_) => {
                self.free.push(block);
                self.free_bytes += size;
            }
        }
    }
}
