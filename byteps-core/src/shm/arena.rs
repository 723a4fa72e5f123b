//! The memory of shared buffers, which hold tensors that a host's ranks reduce without copying
//! them. It is one `memfd` per rank, which the host's other ranks map too.
//!
//! A rank allocates from its own [`Arena`]. During an operation it tells the carrier where its data
//! lies in the file, and the carrier reads and writes it through a [`NeighbourArena`].

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::fs::FallocateFlags;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::Resource;

use crate::error::with_limit;
use crate::sys::fork::children_forked;
use crate::tensor::Span;
use crate::tensor::mapping::{Mapping, page_bytes};
use crate::tensor::registrable::{self, Pages};
use crate::{lock, log};

/// The file that this rank's shared buffers are allocated from.
pub(crate) struct Arena {
    file: OwnedFd,
    /// The process that made the arena. A forked child has the same pages, and must not free them.
    pid: u32,
    /// Whether a buffer was ever allocated. `locate` checks this first, so that operations in a job
    /// without shared buffers take no lock.
    was_used: AtomicBool,
    state: Mutex<ArenaState>,
}

#[derive(Default)]
struct ArenaState {
    /// The size of the file. It only grows, at least doubling each time, so that other ranks rarely
    /// map it anew. Free pages take no memory.
    file_bytes: usize,
    /// The start and end of each free range of the file. No two touch.
    free: BTreeMap<usize, usize>,
    /// Each buffer's range of the file, by the buffer's address.
    buffers: BTreeMap<usize, Range<usize>>,
    /// Set when the job has ended. Buffers that are allocated later are private.
    is_retired: bool,
    /// Set if another rank may still have been working on the file when the job ended. The file's
    /// pages are then never freed.
    may_be_in_use: bool,
}

/// The memory of one shared buffer, which starts as zeros. Its pages are private if they cannot be
/// shared.
pub(crate) struct ArenaBlock {
    pages: Pages,
    arena: Option<Arc<Arena>>,
    /// How many children this process had forked before the pages were mapped. Any later child maps
    /// them too.
    children_before: u64,
}

impl ArenaBlock {
    /// Allocates at least `bytes`. Without an arena there is no one to share with, and the pages
    /// are private.
    pub fn new(arena: Option<&Arc<Arena>>, bytes: usize) -> io::Result<Self> {
        // Refuse more than the machine's RAM and swap. The kernel would not: it would hand out
        // shared pages until it had to kill a process.
        let machine = rustix::system::sysinfo();
        if bytes as u64 / u64::from(machine.mem_unit.max(1)) > machine.totalram + machine.totalswap
        {
            return Err(io::Error::other("it is more than this machine has"));
        }
        let bytes = bytes.max(1).next_multiple_of(page_bytes());
        let children_before = children_forked();
        let (pages, arena) = match arena.map_or(Ok(None), |arena| arena.allocate(bytes))? {
            Some(mapping) => (Pages::from_mapping(mapping), arena.cloned()),
            None => (Pages::visible_to_children(bytes)?, None),
        };
        Ok(Self { pages, arena, children_before })
    }

    pub fn start(&self) -> *mut u8 {
        self.span().start()
    }

    /// All of the buffer's memory, which is a whole number of pages.
    pub fn span(&self) -> Span {
        self.pages.span()
    }
}

impl Drop for ArenaBlock {
    fn drop(&mut self) {
        if let Some(arena) = self.arena.as_ref().filter(|arena| arena.pid == std::process::id()) {
            let range = lock(&arena.state).buffers.remove(&self.start().addr());
            let Some(range) = range else { return };
            // Reuse the range only if no child was forked during this buffer's life. Such a child
            // still maps the range, and must not reach the next buffer there.
            if arena.free_pages(&range) && children_forked() == self.children_before {
                lock(&arena.state).add_free(range);
            }
        }
    }
}

impl Arena {
    pub fn new(file: OwnedFd) -> Self {
        let pid = std::process::id();
        Self { file, pid, was_used: AtomicBool::new(false), state: Mutex::default() }
    }

    /// Allocates `bytes` in the arena's file, which grows if needed, and maps them. Returns `None`
    /// in a forked child and after the job's end, where the memory could not be shared.
    fn allocate(&self, bytes: usize) -> io::Result<Option<Mapping>> {
        if self.pid != std::process::id() {
            return Ok(None);
        }
        let mut state = lock(&self.state);
        if state.is_retired {
            return Ok(None);
        }
        let start = loop {
            match state.take_free(bytes) {
                Some(start) => break start,
                None => self.grow(&mut state, bytes)?,
            }
        };
        // Unlock first: allocating the pages takes long, and the engine needs the lock for
        // `locate`.
        drop(state);
        // Allocating the pages up front makes a lack of memory an error, and not a SIGBUS later.
        let take_pages = || {
            rustix::fs::fallocate(&self.file, FallocateFlags::empty(), start as u64, bytes as u64)
        };
        let taken = rustix::io::retry_on_intr(take_pages).map_err(io::Error::from);
        let mapping = taken.and_then(|()| Mapping::shared(&self.file, start..start + bytes));
        if mapping.is_err() && self.free_pages(&(start..start + bytes)) {
            lock(&self.state).add_free(start..start + bytes);
        }
        let mapping = mapping?;
        lock(&self.state).buffers.insert(mapping.span().start().addr(), start..start + bytes);
        self.was_used.store(true, Relaxed);
        Ok(Some(mapping))
    }

    /// Sets `bytes` of zeros aside for a group's shared memory, and returns their offset in the file.
    /// Their pages take memory only once they are touched.
    pub fn reserve(&self, bytes: usize) -> io::Result<usize> {
        let bytes = bytes.next_multiple_of(page_bytes());
        let mut state = lock(&self.state);
        loop {
            match state.take_free(bytes) {
                Some(start) => return Ok(start),
                None => self.grow(&mut state, bytes)?,
            }
        }
    }

    /// Frees what `reserve` has set aside. No rank may use it any more.
    pub fn release(&self, start: usize, bytes: usize) {
        let range = start..start + bytes.next_multiple_of(page_bytes());
        // The range is not used again if a child was ever forked, since that child may still map it.
        if self.free_pages(&range) && children_forked() == 0 {
            lock(&self.state).add_free(range);
        }
    }

    /// Extends the file by at least `bytes`, and marks the new range as free.
    fn grow(&self, state: &mut ArenaState, bytes: usize) -> io::Result<()> {
        let grown = state.file_bytes + bytes.max(state.file_bytes);
        // Growing the file beyond `RLIMIT_FSIZE` would raise SIGXFSZ.
        if rustix::process::getrlimit(Resource::Fsize).current.is_some_and(|max| grown as u64 > max)
        {
            return Err(io::Error::other("it is over the limit on file sizes (ulimit -f)"));
        }
        rustix::fs::ftruncate(&self.file, grown as u64)?;
        let old_end = std::mem::replace(&mut state.file_bytes, grown);
        state.add_free(old_end..grown);
        Ok(())
    }

    /// Gives a range's pages back to the system. Returns whether the range then reads as zeros,
    /// which the next buffer there relies on.
    fn free_pages(&self, range: &Range<usize>) -> bool {
        if lock(&self.state).may_be_in_use {
            return false;
        }
        // Freeing pages takes long, so it is not done under the lock. No operation uses this range,
        // so no other rank will touch it.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&self.file, punch, range.start as u64, range.len() as u64).is_ok()
    }

    /// The offset of `tensor` in the arena's file, if it lies within one shared buffer.
    pub fn locate(&self, tensor: Span) -> Option<usize> {
        // A relaxed load is enough: whoever passed the tensor to this thread also made its
        // allocation visible.
        if self.was_used.load(Relaxed) { lock(&self.state).locate(tensor) } else { None }
    }

    /// Stops sharing memory at the end of the job, since another rank may hear of that end much
    /// later or never. Each of `tensors` that lies in a shared buffer gets private copies of its
    /// pages, so that no other rank can change it, nor read what this rank writes there next.
    ///
    /// # Safety
    /// The tensors must be alive, and not in use in this process.
    pub unsafe fn retire(&self, tensors: impl Iterator<Item = Span>) {
        let mut state = lock(&self.state);
        let page = page_bytes();
        state.is_retired = true;
        let shared = tensors.filter(|tensor| tensor.len() > 0);
        let shared: Vec<_> = shared.filter(|&tensor| state.locate(tensor).is_some()).collect();
        state.may_be_in_use = !shared.is_empty();
        // Remap each tensor's whole buffer as private, since remapping a part would split the
        // mapping, which fails at `vm.max_map_count`. Each buffer is remapped once, before any
        // tensor is copied, since two tensors may lie in one buffer.
        let buffers = BTreeMap::from_iter(shared.iter().filter_map(|&tensor| {
            let (&address, range) = state.buffer_at(tensor)?;
            Some((address, (tensor.start().with_addr(address), range)))
        }));
        for (start, range) in buffers.into_values() {
            registrable::unlist(start.addr());
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            let (len, offset) = (range.len(), range.start as u64);
            // SAFETY: the call replaces the pages of a live buffer, in one step, by the same pages
            // of the same file, so whatever else lies in them keeps its value.
            let mapped =
                unsafe { rustix::mm::mmap(start.cast(), len, access, flags, &self.file, offset) };
            if let Err(cause) = mapped {
                // Abort, because returning would give the program a `&mut` to memory that another
                // process may write.
                log::error!(
                    "the job has ended, but a shared buffer cannot be taken back from the other ranks \
                     of this host, so the process must abort: {}",
                    with_limit(cause)
                );
                std::process::abort();
            }
        }
        for tensor in shared {
            for index in (0..tensor.len()).step_by(page).chain([tensor.len() - 1]) {
                let byte = tensor.start().wrapping_add(index);
                // SAFETY: `retire` requires the tensors to be alive, and not in use in this
                // process. The write is what makes the kernel copy the page.
                unsafe { byte.write_volatile(byte.read_volatile()) };
            }
        }
    }
}

impl ArenaState {
    /// Takes `bytes` from the first free range that has them, and returns their offset.
    fn take_free(&mut self, bytes: usize) -> Option<usize> {
        let (&start, &end) = self.free.iter().find(|&(start, end)| end - start >= bytes)?;
        self.free.remove(&start);
        if start + bytes < end {
            self.free.insert(start + bytes, end);
        }
        Some(start)
    }

    /// Marks `range` as free, and merges it with the free ranges that it touches.
    fn add_free(&mut self, range: Range<usize>) {
        let end = self.free.remove(&range.end).unwrap_or(range.end);
        let before =
            self.free.range(..range.start).next_back().filter(|(_, end)| **end == range.start);
        self.free.insert(before.map_or(range.start, |(&start, _)| start), end);
    }

    /// The address and the range of the last buffer that starts at or before `tensor`.
    fn buffer_at(&self, tensor: Span) -> Option<(&usize, &Range<usize>)> {
        self.buffers.range(..=tensor.start().addr()).next_back()
    }

    fn locate(&self, tensor: Span) -> Option<usize> {
        let (buffer, range) = self.buffer_at(tensor)?;
        let inside = tensor.start().addr() - buffer;
        (inside + tensor.len() <= range.len()).then_some(range.start + inside)
    }
}

/// This rank's mappings of the file of shared buffers (`Arena`) of another rank on its host.
pub(crate) struct NeighbourArena {
    file: Arc<OwnedFd>,
    /// The mappings made so far, oldest first. Each covers the whole file at the size that it had
    /// when it was mapped. The older mappings are kept so that `Span`s into them stay valid.
    mappings: Vec<Mapping>,
}

impl NeighbourArena {
    pub fn new(file: OwnedFd) -> Self {
        Self { file: Arc::new(file), mappings: Vec::new() }
    }

    /// Another way into the same file, which takes no further descriptor.
    pub fn share(&self) -> Self {
        Self { file: self.file.clone(), mappings: Vec::new() }
    }

    /// Maps `len` bytes at `offset`, which is on a page boundary, by themselves.
    pub(super) fn map(&self, offset: usize, len: usize) -> io::Result<Mapping> {
        let end = offset.saturating_add(len);
        self.check_within_file(end)?;
        Mapping::shared(&self.file, offset..end)
    }

    /// Returns the file's size, or fails if that is less than `end`.
    fn check_within_file(&self, end: usize) -> io::Result<usize> {
        let file_bytes = rustix::fs::fstat(&self.file)?.st_size as usize;
        if end > file_bytes {
            return Err(io::Error::other("it lies outside the neighbour's memory"));
        }
        Ok(file_bytes)
    }

    /// Returns `len` bytes at `offset` in the other rank's file, and maps the file anew if they are
    /// not mapped yet. The span is valid as long as `self` lives.
    pub fn span(&mut self, offset: usize, len: usize) -> io::Result<Span> {
        let end = offset.saturating_add(len);
        if let Some(whole) = self.mappings.last().map(Mapping::span).filter(|m| end <= m.len()) {
            return Ok(whole.slice(offset..end));
        }
        let file_bytes = self.check_within_file(end)?;
        let whole = self.mappings.push_mut(Mapping::shared(&self.file, 0..file_bytes)?);
        Ok(whole.span().slice(offset..end))
    }
}
