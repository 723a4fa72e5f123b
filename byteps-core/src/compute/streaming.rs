//! Aids for memory that is not in this core's cache: prefetches, streaming stores, and page faults
//! taken in advance.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use rustix::mm::{Advice, madvise};

#[cfg(target_arch = "x86_64")]
use super::LINE_BYTES;
use super::kernels::Isa;

/// How far ahead of a pass its memory is prefetched. The processor's own prefetcher stops at the
/// end of each page.
pub(crate) const AHEAD_BYTES: usize = 2048;

/// Prefetches the memory that a pass will need soon after it has reached `block`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(crate) fn prefetch_ahead_of<T>(block: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..size_of_val(block) / LINE_BYTES {
        let ahead = block.as_ptr().wrapping_byte_add(AHEAD_BYTES + line * LINE_BYTES);
        // SAFETY: x86-64 has SSE, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(ahead.cast()) };
    }
}

/// Starts to take the cache line at `address` from other cores, ahead of a store to it.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(crate) fn prefetch_for_writing(address: *const u8) {
    // SAFETY: a prefetch never faults, and a 64-bit processor without this one ignores it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Copies `from` to `to`, which has the same length, past the caches. That spares reading `to`, and
/// so is nearly twice as fast if `to` is in no cache.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(crate) fn copy_past_caches(isa: Isa, from: &[u8], to: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if isa != Isa::Baseline {
        // A core reads several streams of memory faster than one, so the parts take turns.
        const PARTS: usize = 4;
        let head = to.as_ptr().align_offset(LINE_BYTES).min(to.len());
        let part_bytes = (to.len() - head) / PARTS / LINE_BYTES * LINE_BYTES;
        let tail = head + PARTS * part_bytes;
        to[..head].copy_from_slice(&from[..head]);
        to[tail..].copy_from_slice(&from[tail..]);
        // SAFETY: `isa` has been detected on this processor. Each line lies between `head` and `tail`,
        // so within both slices, and is aligned in `to`. The fence comes before any other use of `to`.
        return isa.run(
            #[inline(always)]
            || unsafe {
                for first in (head..head + part_bytes).step_by(LINE_BYTES) {
                    for part in 0..PARTS {
                        let at = first + part * part_bytes;
                        stream_line(isa, from.as_ptr().add(at), to.as_mut_ptr().add(at));
                    }
                }
                _mm_sfence();
            },
        );
    }
    to.copy_from_slice(from);
}

/// Copies one cache line with streaming stores.
///
/// # Safety
/// The processor must have `isa`, which is AVX2 or AVX-512. `from` must be readable and `to` writable
/// for a line, and `to` aligned to one. A fence must come before `to` is used again.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn stream_line(isa: Isa, from: *const u8, to: *mut u8) {
    // SAFETY: `stream_line` requires the instructions, the line and its alignment.
    unsafe {
        if isa == Isa::Avx512 {
            return _mm512_stream_si512(to.cast(), _mm512_loadu_si512(from.cast()));
        }
        for half in [0, LINE_BYTES / 2] {
            _mm256_stream_si256(to.add(half).cast(), _mm256_loadu_si256(from.add(half).cast()));
        }
    }
}

/// Gives newly allocated zeros their pages, ahead of a pass that reads and then writes them.
///
/// That pass would take two faults for each page, and the second interrupts every core on which the
/// process runs. On two cores that makes it over ten times as slow. All the pages become resident,
/// so this is only for memory that is used whole.
pub(crate) fn populate(bytes: &mut [u8]) {
    let page = rustix::param::page_size();
    let start = bytes.as_ptr().align_offset(page).min(bytes.len());
    let pages = &mut bytes[start..];
    let len = pages.len() / page * page;
    // SAFETY: the pages are borrowed, and this advice changes no byte. If the kernel is too old to
    // know it, the pages come by faults.
    let _ = unsafe { madvise(pages.as_mut_ptr().cast(), len, Advice::LinuxPopulateWrite) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_past_the_caches_writes_its_bytes_and_no_others_at_any_alignment() {
        let from: Vec<u8> = (1..=255).cycle().take(1000).collect();
        for isa in Isa::available() {
            for (start, len) in
                (0..70).flat_map(|start| [0, 1, 64, 129, 900].map(|len| (start, len)))
            {
                let (mut to, mut expected) = ([0; 1000], [0; 1000]);
                copy_past_caches(isa, &from[3..][..len], &mut to[start..][..len]);
                expected[start..][..len].copy_from_slice(&from[3..][..len]);
                assert_eq!(to, expected, "{len} bytes at {start} with {isa:?}");
            }
        }
    }
}
