//! Passes over memory that another core has written, or that is in no cache.
//!
//! Such a pass waits for each cache line, and the processor's prefetcher fetches only so many ahead
//! of one *stream* of addresses. So the pass cuts its memory into a few streams, which take turns.
//! Between AMD Zen 2 cores that share no cache, that saves a quarter of the time, and prefetch
//! instructions gain nothing on top of it.
//!
//! On Zen 5 it is the other way round: a sum in four streams takes up to four times as long as in one.
//! So the newer processors, which are those with AVX-512, make each pass in a single stream.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use super::LINE_BYTES;
use super::kernels::Isa;
use crate::tensor::Span;

/// How many bytes of one stream a copy moves in each turn.
const TURN_BYTES: usize = 4 * LINE_BYTES;

/// The most streams. More of them would evict each other's lines from the first-level cache.
const STREAMS_MAX: usize = 4;

/// The shortest stream. The prefetcher follows only one stream in each page.
const STREAM_BYTES_MIN: usize = 4096;

/// Into how many streams a pass over `bytes` is cut, on a processor whose vectors are `vector_bits`
/// wide. It is at least 1.
#[inline(always)]
pub(crate) fn streams_for(bytes: usize, vector_bits: usize) -> usize {
    if vector_bits == 512 { 1 } else { (bytes / STREAM_BYTES_MIN).clamp(1, STREAMS_MAX) }
}

/// Copies `from` to `to`, which has the same length, in as many streams as suit the processor.
///
/// # Safety
/// Both spans must be alive, not in use elsewhere, and either the same or disjoint.
pub(crate) unsafe fn copy_interleaved(isa: Isa, to: Span, from: Span) {
    let streams = streams_for(to.len(), isa.vector_bits());
    if streams == 1 || to.start() == from.start() {
        // SAFETY: the caller's promise.
        return unsafe { to.copy_from(from) };
    }
    let head = to.start().align_offset(LINE_BYTES);
    let stream_bytes = (to.len() - head) / streams / TURN_BYTES * TURN_BYTES;
    let tail = head + streams * stream_bytes..to.len();
    // SAFETY: the spans are alive and disjoint, and `slice` has checked that both reach the end of
    // `tail`. Every line lies before that.
    unsafe {
        to.slice(0..head).copy_from(from.slice(0..head));
        to.slice(tail.clone()).copy_from(from.slice(tail));
        isa.run(
            #[inline(always)]
            move || {
                for first in (head..head + stream_bytes).step_by(TURN_BYTES) {
                    for stream in 0..streams {
                        let at = first + stream * stream_bytes;
                        copy_in_order(from.start().add(at), to.start().add(at), TURN_BYTES);
                    }
                }
            },
        );
    }
}

/// Copies whole cache lines, from the first to the last. The compiler would otherwise shuffle them,
/// which hides the stream from the prefetcher.
///
/// # Safety
/// `from` must be readable and `to` writable for `bytes`, and the two must not overlap.
#[inline(always)]
pub(super) unsafe fn copy_in_order(from: *const u8, to: *mut u8, bytes: usize) {
    for line in 0..bytes / LINE_BYTES {
        let at = line * LINE_BYTES;
        // SAFETY: the line lies within `bytes`.
        unsafe { from.add(at).copy_to_nonoverlapping(to.add(at), LINE_BYTES) };
        compiler_fence(SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_writes_its_bytes_and_no_others_at_any_length_and_alignment() {
        let mut rng = fastrand::Rng::with_seed(1);
        let from = Vec::from_iter((0..30_000).map(|_| rng.u8(1..)));
        for isa in Isa::available() {
            for _ in 0..300 {
                let (start, len) = (rng.usize(..70), rng.usize(..29_000));
                let source = &from[rng.usize(..70)..][..len];
                let (mut to, mut expected) = (vec![0; 30_000], vec![0; 30_000]);
                let destination = Span::of(&mut to[start..][..len]);
                // SAFETY: the spans lie in two different vectors, which nothing else uses meanwhile.
                unsafe { copy_interleaved(isa, destination, Span::read_only(source)) };
                expected[start..][..len].copy_from_slice(source);
                assert!(to == expected, "{len} bytes at {start} with {isa:?}");
            }
        }
    }
}
