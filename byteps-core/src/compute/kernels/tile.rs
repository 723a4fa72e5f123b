//! The fast reduction kernel. It evaluates the whole pairwise tree of inputs in one pass over
//! memory, one `Tile` of elements at a time.
//!
//! The kernel is written once, and compiled once per instruction set. Each element goes through the
//! same operations in the same order whatever the vector width, and Rust never fuses a multiply
//! with an add, so every path gives the same bits.

use std::iter::once;
use std::mem::MaybeUninit;
use std::ops::Range;

use half::{bf16, f16};

use super::number::{Accumulator, TILE, Tile, Widen, map};
use super::{Combine, Isa, access};
use crate::compute::LINE_BYTES;
use crate::compute::interleaving::streams_for;
use crate::compute::streaming::{AHEAD_BYTES, prefetch_for_writing};
use crate::tensor::{DType, Span};

/// The most partial results that evaluating a reduction tree keeps on its stack. It is enough for
/// 2^23 inputs.
const DEPTH_MAX: usize = 24;

/// The shortest output for which the kernel first reduces the elements before the next cache line,
/// so that its other loads and stores do not straddle lines.
const ALIGNED_BYTES_MIN: usize = 2048;

/// One step of evaluating the pairwise reduction tree, in postfix order. The `f64` is what the
/// input is multiplied by in an average.
#[derive(Clone, Copy, Debug)]
pub(super) enum TreeStep {
    /// Starts a new subtree of the reduction tree with this input.
    Push(Span, f64),
    /// Combines the current subtree with an input on its right.
    Join(Span, f64),
    /// Combines the two most recent subtrees of the reduction tree.
    Merge,
}

/// The scaling that is applied to an average once its inputs are summed.
#[derive(Clone, Copy, Debug)]
pub(super) enum FinalScale {
    Keep,
    Times(f64),
    Over(f64),
}

impl FinalScale {
    /// Returns the scaling that divides by `divisor`. Multiplying is quicker, and gives the same
    /// bits where the reciprocal is exact: for a power of two well within the range of f32.
    pub fn divide_by(divisor: f64) -> Self {
        let is_power_of_two = divisor.to_bits().trailing_zeros() >= f64::MANTISSA_DIGITS - 1;
        if is_power_of_two && (1e-30..1e30).contains(&divisor) {
            Self::Times(divisor.recip())
        } else {
            Self::Over(divisor)
        }
    }
}

/// One reduction, ready to run: the steps of its pairwise tree, and the memory that gets the
/// result.
pub(super) struct ReducePass<'a> {
    pub steps: &'a [TreeStep],
    pub final_scale: FinalScale,
    pub output: Span,
    pub copies: &'a [Span],
    /// Whether the pass stops at a result that is not finite, so that `OverflowPass` can finish it.
    /// It is set only for a 16-bit sum or an f32 average.
    pub may_overflow: bool,
}

/// The outcome of a `ReducePass`. It stops at the first `Tile` whose result has an infinity or a NaN.
/// The error lists the elements that it has not written by then.
type PassResult = Result<(), Vec<Range<usize>>>;

/// The elements that a pass takes in whole tiles. They lie in `count` runs of `len` from `start`,
/// which take turns (see `compute/interleaving.rs`).
#[derive(Clone, Copy)]
struct Streams {
    start: usize,
    count: usize,
    len: usize,
}

impl Streams {
    #[inline(always)]
    fn start_of(self, stream: usize) -> usize {
        self.start + stream * self.len
    }

    /// Lists which of `all` elements remain when the tile at `offset` in stream `next` is due.
    #[cold]
    fn remaining(self, offset: usize, next: usize, all: usize) -> Vec<Range<usize>> {
        let rest_of = |stream| {
            let done = if stream < next { offset + TILE } else { offset };
            self.start_of(stream) + done..self.start_of(stream + 1)
        };
        (0..self.count).map(rest_of).chain(once(self.start_of(self.count)..all)).collect()
    }
}

const SUM: u8 = 0;
const AVERAGE: u8 = 1;
const MIN: u8 = 2;
const MAX: u8 = 3;
const PRODUCT: u8 = 4;
const BIT_AND: u8 = 5;
const BIT_OR: u8 = 6;
const BIT_XOR: u8 = 7;

impl ReducePass<'_> {
    /// Runs the pass with the kernel for this instruction set, type and operator.
    ///
    /// # Safety
    /// All spans must be alive, of one length, not in use elsewhere, and pairwise the same or
    /// disjoint. `isa` must come from `Isa::available`, and the steps must form one tree.
    pub unsafe fn run(&self, isa: Isa, dtype: DType, combine: Combine) -> PassResult {
        type KernelFn<'a> = unsafe fn(&ReducePass<'a>, Isa) -> PassResult;
        /// Picks the kernel for elements `E`, which are accumulated in `A` and averaged in `M`.
        fn pick<'a, E, A, M>(combine: Combine) -> KernelFn<'a>
        where
            E: Widen<A> + Widen<M>,
            A: Accumulator,
            M: Accumulator,
        {
            match combine {
                Combine::Sum | Combine::Copy => ReducePass::dispatch::<E, A, SUM>,
                Combine::Average => ReducePass::dispatch::<E, M, AVERAGE>,
                Combine::Min => ReducePass::dispatch::<E, A, MIN>,
                Combine::Max => ReducePass::dispatch::<E, A, MAX>,
                Combine::Product => ReducePass::dispatch::<E, A, PRODUCT>,
                // A bitwise operator treats every bit alike, so one kernel serves all types.
                Combine::BitAnd => ReducePass::dispatch::<u8, u8, BIT_AND>,
                Combine::BitOr => ReducePass::dispatch::<u8, u8, BIT_OR>,
                Combine::BitXor => ReducePass::dispatch::<u8, u8, BIT_XOR>,
            }
        }
        let run = match dtype {
            DType::F32 => pick::<f32, f32, f32>(combine),
            DType::F64 => pick::<f64, f64, f64>(combine),
            DType::F16 => pick::<f16, f32, f32>(combine),
            DType::BF16 => pick::<bf16, f32, f32>(combine),
            DType::U8 => pick::<u8, u8, f64>(combine),
            DType::I8 => pick::<i8, i8, f64>(combine),
            DType::I32 => pick::<i32, i32, f64>(combine),
            DType::I64 => pick::<i64, i64, f64>(combine),
        };
        // SAFETY: `dispatch` needs what `ReducePass::run` requires of its caller: valid spans,
        // steps that form one tree, and an `isa` that the processor has.
        unsafe { run(self, isa) }
    }

    unsafe fn dispatch<E: Widen<A>, A: Accumulator, const OP: u8>(&self, isa: Isa) -> PassResult {
        // SAFETY: `ReducePass::run` requires valid spans, steps that form one tree, and an `isa`
        // that the processor has.
        unsafe {
            match isa {
                Isa::Baseline => self.sweep::<E, A, OP, 128>(),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => self.sweep_avx2::<E, A, OP>(),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512 => self.sweep_avx512::<E, A, OP>(),
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn sweep_avx2<E: Widen<A>, A: Accumulator, const OP: u8>(&self) -> PassResult {
        // SAFETY: `ReducePass::run` requires valid spans and steps, and `dispatch` calls this only
        // for `Isa::Avx2`.
        unsafe { self.sweep::<E, A, OP, 256>() }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw,f16c")]
    unsafe fn sweep_avx512<E: Widen<A>, A: Accumulator, const OP: u8>(&self) -> PassResult {
        // SAFETY: `ReducePass::run` requires valid spans and steps, and `dispatch` calls this only
        // for `Isa::Avx512`.
        unsafe { self.sweep::<E, A, OP, 512>() }
    }

    /// Reduces all elements. `BITS` is the width of the instruction set's vectors.
    #[inline(always)]
    unsafe fn sweep<E: Widen<A>, A: Accumulator, const OP: u8, const BITS: usize>(
        &self,
    ) -> PassResult {
        let len = self.output.len() / size_of::<E>();
        let to_line = self.output.start().addr().wrapping_neg() % LINE_BYTES;
        let head = if self.output.len() < ALIGNED_BYTES_MIN { 0 } else { to_line / size_of::<E>() };
        // More than two inputs are enough streams by themselves.
        let count = if self.steps.len() == 2 { streams_for(self.output.len(), BITS) } else { 1 };
        let whole = Streams { start: head, count, len: (len - head) / TILE / count * TILE };
        // SAFETY: `ReducePass::run` requires all spans to be alive, otherwise unused and of one
        // length, which is `len` elements. Every tile lies within that length.
        unsafe {
            if head > 0 && !self.tile::<E, A, OP, BITS>(self.steps, self.copies, 0, head) {
                return Err(once(0..len).collect());
            }
            // These arms spell out the commonest reduction trees, so that those compile to
            // straight-line code, with their inputs in registers.
            use TreeStep::{Join, Merge, Push};
            match (self.steps, self.copies) {
                (&[Push(a, w), Join(b, x)], &[copy]) if matches!(OP, SUM | AVERAGE) => {
                    self.tiles::<E, A, OP, BITS>(&[Push(a, w), Join(b, x)], &[copy], whole)?;
                }
                (&[Push(a, w), Join(b, x)], copies) if matches!(OP, SUM | AVERAGE) => {
                    self.tiles::<E, A, OP, BITS>(&[Push(a, w), Join(b, x)], copies, whole)?;
                }
                (&[Push(a, w), Join(b, x), Push(c, y), Join(d, z), Merge], copies)
                    if matches!(OP, SUM | AVERAGE) =>
                {
                    let steps = [Push(a, w), Join(b, x), Push(c, y), Join(d, z), Merge];
                    self.tiles::<E, A, OP, BITS>(&steps, copies, whole)?;
                }
                (steps, copies) => self.tiles::<E, A, OP, BITS>(steps, copies, whole)?,
            }
            for start in (whole.start_of(count)..len).step_by(TILE) {
                if !self.tile::<E, A, OP, BITS>(
                    self.steps,
                    self.copies,
                    start,
                    TILE.min(len - start),
                ) {
                    return Err(once(start..len).collect());
                }
            }
        }
        Ok(())
    }

    /// Reduces the elements of `streams`.
    #[inline(always)]
    unsafe fn tiles<E: Widen<A>, A: Accumulator, const OP: u8, const BITS: usize>(
        &self,
        steps: &[TreeStep],
        copies: &[Span],
        streams: Streams,
    ) -> PassResult {
        for offset in (0..streams.len).step_by(TILE) {
            for stream in 0..streams.count {
                let start = streams.start_of(stream) + offset;
                // The memory after a stream may be in use on another core, so it is left alone.
                if BITS == 512 && offset + AHEAD_BYTES / size_of::<E>() < streams.len {
                    self.prefetch_outputs::<E>(copies, start * size_of::<E>() + AHEAD_BYTES);
                }
                // SAFETY: `sweep` passes `streams` that lie within every span, and `ReducePass::run`
                // requires the spans to be alive and otherwise unused.
                if !unsafe { self.tile::<E, A, OP, BITS>(steps, copies, start, TILE) } {
                    let all = self.output.len() / size_of::<E>();
                    return Err(streams.remaining(offset, stream, all));
                }
            }
        }
        Ok(())
    }

    /// Starts to take the outputs' lines for the tile that begins at byte `offset`.
    #[inline(always)]
    fn prefetch_outputs<E>(&self, copies: &[Span], offset: usize) {
        for line in 0..size_of::<Tile<E>>() / LINE_BYTES {
            let at = offset + line * LINE_BYTES;
            prefetch_for_writing(self.output.start().wrapping_add(at));
            for copy in copies {
                prefetch_for_writing(copy.start().wrapping_add(at));
            }
        }
    }

    /// Reduces the `count` elements from `start`. Every input is read before an output is written,
    /// so an output may be one of the inputs. Returns `false`, and writes nothing, if a result may have
    /// overflowed.
    #[inline(always)]
    unsafe fn tile<E: Widen<A>, A: Accumulator, const OP: u8, const BITS: usize>(
        &self,
        steps: &[TreeStep],
        copies: &[Span],
        start: usize,
        count: usize,
    ) -> bool {
        let (offset, bytes) = (start * size_of::<E>(), count * size_of::<E>());
        let mut stack = [const { MaybeUninit::<Tile<A>>::uninit() }; DEPTH_MAX];
        let mut depth = 0;
        let [TreeStep::Push(first, scale), ref rest @ ..] = *steps else { return true };
        // SAFETY: `ReducePass::run` requires live spans and steps that form one tree, and `sweep`
        // and `tiles` keep `offset + bytes` within every span. In a tree, each `Merge` follows the
        // `Push` that wrote the stack entry which it reads.
        unsafe {
            let mut top = load::<E, A, OP, BITS>(first.start().add(offset), bytes, scale);
            for step in rest {
                top = match *step {
                    TreeStep::Push(input, scale) => {
                        stack[depth].write(top);
                        depth += 1;
                        load::<E, A, OP, BITS>(input.start().add(offset), bytes, scale)
                    }
                    TreeStep::Join(input, scale) => {
                        let right = load::<E, A, OP, BITS>(input.start().add(offset), bytes, scale);
                        combine::<A, OP>(&top, &right)
                    }
                    TreeStep::Merge => {
                        depth -= 1;
                        combine::<A, OP>(stack[depth].assume_init_ref(), &top)
                    }
                };
            }
            match (OP, self.final_scale) {
                (AVERAGE, FinalScale::Times(factor)) => top = map(&top, |x| x.times(factor)),
                (AVERAGE, FinalScale::Over(divisor)) => top = map(&top, |x| x.over(divisor)),
                _ => {}
            }
            let result = E::narrow::<BITS>(&top);
            let has_check = matches!((OP, size_of::<E>()), (SUM, 2) | (AVERAGE, 4));
            if has_check && self.may_overflow && !E::are_finite(&result) {
                return false;
            }
            access::write::<E, BITS>(&result, self.output.start().add(offset), bytes);
            for copy in copies {
                access::write::<E, BITS>(&result, copy.start().add(offset), bytes);
            }
        }
        true
    }
}

/// Loads one `Tile` of an input, converts it to the arithmetic type `A`, and multiplies it by
/// `scale` if the reduction is an average.
///
/// # Safety
/// `from` must be readable for `bytes` bytes, which must be at most the size of a `Tile`.
#[inline(always)]
unsafe fn load<E: Widen<A>, A: Accumulator, const OP: u8, const BITS: usize>(
    from: *const u8,
    bytes: usize,
    scale: f64,
) -> Tile<A> {
    // SAFETY: `load` requires `from` to be readable for `bytes`, and any bits are a valid element.
    // `dispatch` chose `BITS` for an instruction set that the processor has.
    let wide = unsafe { E::widen::<BITS>(&access::read::<E, BITS>(from, bytes)) };
    if OP == AVERAGE { map(&wide, |x| x.times(scale)) } else { wide }
}

#[inline(always)]
fn combine<A: Accumulator, const OP: u8>(left: &Tile<A>, right: &Tile<A>) -> Tile<A> {
    let mut combined = *right;
    for i in 0..TILE {
        let (a, b) = (left[i], right[i]);
        combined[i] = match OP {
            MIN if (a < b) | a.is_nan() => a,
            MAX if (a > b) | a.is_nan() => a,
            MIN | MAX => b,
            PRODUCT => a.product(b),
            BIT_AND => a.bitwise(b, |a, b| a & b),
            BIT_OR => a.bitwise(b, |a, b| a | b),
            BIT_XOR => a.bitwise(b, |a, b| a ^ b),
            _ => a.plus(b),
        };
    }
    combined
}
