//! The bounded pool of pinned (page-locked) host memory through which chunks leave a device and
//! return to it.
//!
//! A bounded pool would deadlock if its blocks could wait for another rank's program, since ranks
//! may submit in different orders. So the pool has two regions, and neither's blocks wait for that:
//!
//! - An *outbound* block holds a chunk from its copy off the device until it has been sent. It waits
//!   only for the window, which an owner frees whether or not the other hosts have come.
//! - A *working* block is taken only once all that it needs is there: for a result whose header has
//!   arrived, for an owner's own chunk when every other host's has come, or for work that the
//!   host's leader has ordered. It waits only for the device, for the rest of a frame, or for the
//!   host's other ranks to follow that order.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::error::{Error, MEMORY_ADVICE, Result};
use crate::lock;
use crate::tensor::Span;
use crate::tensor::registrable::Pages;

/// The size of the pool, unless the user has set another. Each of its two regions covers the
/// window of a 100 Gbit/s link with a round trip of over half a millisecond.
pub(crate) const PINNED_BYTES_DEFAULT: usize = 16 << 20;

/// Blocks start at multiples of this, which suits both SIMD loads and a GPU's copy engines.
const ALIGNMENT: usize = 256;

/// One region of the pool, from which any thread can take blocks of any size.
pub(in crate::engine) struct Region {
    pages: Pages,
    free_list: Mutex<FreeList>,
}

struct FreeList {
    /// The free byte ranges, in order. No two of them touch.
    ranges: Vec<Range<usize>>,
    /// Where the last block that was taken ends. The next block starts there if it can, so that
    /// consecutive chunks are adjacent, and share one copy.
    cursor: usize,
    /// Whether a request has been refused since a block was last released.
    has_refused: bool,
    /// Whether a block has been released after a refusal, and `Region::poll_relief` has yet to say
    /// so.
    is_relieved: bool,
}

impl Region {
    /// Allocates at least `bytes`. The memory is not pinned yet.
    pub fn new(bytes: usize) -> Result<Arc<Self>> {
        let pages = Pages::new(bytes).map_err(|_| {
            Error::device(format_args!("no host memory for {bytes} bytes; {MEMORY_ADVICE}"))
        })?;
        let ranges = Vec::from_iter(std::iter::once(0..pages.span().len()));
        let free_list = FreeList { ranges, cursor: 0, has_refused: false, is_relieved: false };
        Ok(Arc::new(Self { pages, free_list: Mutex::new(free_list) }))
    }

    /// All of the region's memory.
    pub fn span(&self) -> Span {
        self.pages.span()
    }

    /// Takes a block of `len` bytes, which keeps whatever it last held. Returns `None` if there is
    /// no room now. A region with no block in use has room for any block up to its own size.
    pub fn take(self: &Arc<Self>, len: usize) -> Option<PinnedBlock> {
        let start = lock(&self.free_list).take(len.next_multiple_of(ALIGNMENT))?;
        Some(PinnedBlock { region: self.clone(), start, len })
    }

    /// Returns whether a request that was refused is worth repeating, because a block has been
    /// released since. It says so once.
    pub fn poll_relief(&self) -> bool {
        std::mem::take(&mut lock(&self.free_list).is_relieved)
    }
}

impl FreeList {
    /// Takes `bytes` from the first range after the cursor that is long enough, or else from the
    /// first such range of all. Returns where they start.
    fn take(&mut self, bytes: usize) -> Option<usize> {
        if bytes == 0 {
            return Some(0);
        }
        let at_cursor = self.ranges.partition_point(|range| range.end <= self.cursor);
        let mut indices = (at_cursor..self.ranges.len()).chain(0..at_cursor);
        let Some(index) = indices.find(|&index| self.ranges[index].len() >= bytes) else {
            self.has_refused = true;
            return None;
        };
        let start = self.ranges[index].start;
        self.cursor = start + bytes;
        self.ranges[index].start = self.cursor;
        if self.ranges[index].is_empty() {
            self.ranges.remove(index);
        }
        Some(start)
    }

    fn release(&mut self, mut freed: Range<usize>) {
        self.is_relieved |= std::mem::take(&mut self.has_refused);
        let index = self.ranges.partition_point(|range| range.start < freed.start);
        if self.ranges.get(index).is_some_and(|next| next.start == freed.end) {
            freed.end = self.ranges.remove(index).end;
        }
        match self.ranges[..index].last_mut() {
            Some(previous) if previous.end == freed.start => previous.end = freed.end,
            _ => self.ranges.insert(index, freed),
        }
    }
}

/// A part of a `Region` that nothing else uses. Dropping it gives it back.
pub(in crate::engine) struct PinnedBlock {
    region: Arc<Region>,
    start: usize,
    len: usize,
}

impl PinnedBlock {
    pub fn span(&self) -> Span {
        self.region.span().slice(self.start..self.start + self.len)
    }

    /// Whether `next` starts where this block ends, in the same region.
    pub fn is_followed_by(&self, next: &Self) -> bool {
        Arc::ptr_eq(&self.region, &next.region) && self.start + self.len == next.start
    }
}

impl Drop for PinnedBlock {
    fn drop(&mut self) {
        if self.len > 0 {
            let end = self.start + self.len.next_multiple_of(ALIGNMENT);
            lock(&self.region.free_list).release(self.start..end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_an_emptied_region_is_whole_again() {
        const BYTES: usize = 64 << 10;
        let mut rng = fastrand::Rng::with_seed(1);
        let region = Region::new(BYTES).unwrap();
        let mut blocks: Vec<PinnedBlock> = Vec::new();
        for _ in 0..5000 {
            let Some(new) = region.take(rng.usize(0..BYTES / 8)) else {
                assert!(!region.poll_relief());
                blocks.swap_remove(rng.usize(0..blocks.len()));
                assert!(region.poll_relief());
                continue;
            };
            let is_apart = |old: &PinnedBlock| {
                old.start + old.len <= new.start || new.start + new.len <= old.start
            };
            assert!(blocks.iter().all(is_apart));
            blocks.extend((new.len > 0).then_some(new));
        }
        blocks.clear();
        assert_eq!(region.take(BYTES).map(|block| block.span().len()), Some(BYTES));
    }
}
