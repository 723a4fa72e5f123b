//! Pages mapped into this process.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::null_mut;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};

use super::Span;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub(crate) fn page_bytes() -> usize {
    rustix::param::page_size()
}

/// Creates a `memfd` of `bytes`. It is sealed against shrinking, so no process can cause a SIGBUS
/// in another by truncating it.
pub(crate) fn memory_file(bytes: usize) -> io::Result<OwnedFd> {
    let file = rustix::fs::memfd_create("byteps", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, bytes as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file)
}

/// A range of mapped pages. Dropping the `Mapping` unmaps them.
pub(crate) struct Mapping(Span);

// SAFETY: `&Mapping` exposes only a `Span` (address and length). Access through that is `unsafe`,
// so its user must rule out races.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `range` of a file, so that other processes see what is written. The range must start on
    /// a page boundary.
    pub fn shared(file: &OwnedFd, range: Range<usize>) -> io::Result<Self> {
        let (offset, len) = (range.start as u64, range.len());
        // SAFETY: a new mapping at an address that the kernel picks overlaps nothing.
        let start =
            unsafe { rustix::mm::mmap(null_mut(), len, ACCESS, MapFlags::SHARED, file, offset) };
        Self::new(start, len)
    }

    /// Maps `len` zeroed bytes that only this process sees.
    pub fn private(len: usize) -> io::Result<Self> {
        Self::anonymous(len, MapFlags::PRIVATE)
    }

    /// Maps `len` zeroed bytes that this process shares with the children that it forks.
    pub fn inherited(len: usize) -> io::Result<Self> {
        Self::anonymous(len, MapFlags::SHARED)
    }

    fn anonymous(len: usize, sharing: MapFlags) -> io::Result<Self> {
        // SAFETY: a new mapping at an address that the kernel picks overlaps nothing.
        let start = unsafe { rustix::mm::mmap_anonymous(null_mut(), len, ACCESS, sharing) };
        Self::new(start, len)
    }

    fn new(start: Result<*mut c_void, Errno>, len: usize) -> io::Result<Self> {
        match start {
            Ok(start) => Ok(Self(Span::new(start.cast(), len))),
            Err(Errno::NOMEM) => Err(io::Error::other(format!(
                "there is no room to map {len} bytes; see ulimit -v and vm.max_map_count"
            ))),
            Err(cause) => Err(cause.into()),
        }
    }

    pub fn span(&self) -> Span {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this `Mapping` owns the pages. Access through a `Span` of them is `unsafe`, and
        // its user must ensure that the `Mapping` is still alive.
        let _ = unsafe { rustix::mm::munmap(self.0.start().cast(), self.0.len()) };
    }
}
