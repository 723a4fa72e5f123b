//! The reduction kernels' conversions of f16 and bf16, whose arithmetic is done in f32.
//!
//! Converting costs more than adding. So as much as possible is done on 16 bits, where a vector
//! holds twice as many elements.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::number::{TILE, Tile, Widen, map};

/// Returns `nan` if the 16-bit float `bits` is a NaN, and else `otherwise`. `infinity` and `nan`
/// are the bits of that type's infinity and of `f32::NAN` converted to it. So every NaN gets the
/// same bits.
#[inline(always)]
fn unless_nan(bits: u16, infinity: u16, nan: u16, otherwise: u16) -> u16 {
    if (bits & 0x7fff) as i16 > infinity as i16 { nan } else { otherwise }
}

/// Whether all these 16-bit floats are finite. `infinity` is the bits of their type's infinity.
#[inline(always)]
fn are_below(tile: Tile<u16>, infinity: u16) -> bool {
    let mut are_below = true;
    for bits in tile {
        are_below &= bits & infinity != infinity;
    }
    are_below
}

/// Converts between bf16 and f32. A bf16 is the upper half of an f32. So of two neighbours in 32
/// bits, a shift widens the first and a mask the second, and no element has to move to another SIMD
/// lane.
impl Widen<f32> for bf16 {
    #[inline(always)]
    unsafe fn widen<const BITS: usize>(tile: &Tile<Self>) -> Tile<f32> {
        let pairs: [u32; TILE / 2] = cast(*tile);
        let (mut even, mut odd) = (pairs, pairs);
        for i in 0..TILE / 2 {
            even[i] <<= 16;
            odd[i] &= 0xffff_0000;
        }
        cast([even, odd])
    }

    #[inline(always)]
    unsafe fn narrow<const BITS: usize>(tile: &Tile<f32>) -> Tile<Self> {
        let [even, odd]: [[u32; TILE / 2]; 2] = cast(*tile);
        let (mut upper, mut lower) = (even, even);
        for i in 0..TILE / 2 {
            upper[i] = even[i] >> 16 | odd[i] & 0xffff_0000;
            lower[i] = even[i] & 0xffff | odd[i] << 16;
        }
        let (mut kept, dropped): (Tile<u16>, Tile<u16>) = (cast(upper), cast(lower));
        for i in 0..TILE {
            // Round to nearest, with ties to even.
            let rounded = kept[i].wrapping_add(u16::from(dropped[i] | kept[i] & 1 > 0x8000));
            // Testing the upper 16 bits finds every NaN, since a NaN here either came from a bf16
            // input or has its quiet bit set.
            kept[i] = unless_nan(kept[i], 0x7f80, 0x7fc0, rounded);
        }
        cast(kept)
    }

    #[inline(always)]
    fn are_finite(tile: &Tile<Self>) -> bool {
        are_below(cast(*tile), 0x7f80)
    }
}

impl Widen<f32> for f16 {
    #[inline(always)]
    unsafe fn widen<const BITS: usize>(tile: &Tile<Self>) -> Tile<f32> {
        match BITS {
            // SAFETY: `Widen::widen` requires AVX2 and F16C when `BITS` is 256.
            #[cfg(target_arch = "x86_64")]
            256 => unsafe { by_vector(tile, |halves: __m128i| _mm256_cvtph_ps(halves)) },
            // SAFETY: `Widen::widen` requires AVX-512F when `BITS` is 512.
            #[cfg(target_arch = "x86_64")]
            512 => unsafe { by_vector(tile, |halves: __m256i| _mm512_cvtph_ps(halves)) },
            _ => map(tile, Self::to_f32_const),
        }
    }

    #[inline(always)]
    unsafe fn narrow<const BITS: usize>(tile: &Tile<f32>) -> Tile<Self> {
        let bits: Tile<u16> = match BITS {
            // SAFETY: `Widen::narrow` requires AVX2 and F16C when `BITS` is 256.
            #[cfg(target_arch = "x86_64")]
            256 => unsafe { by_vector(tile, |x| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x)) },
            // SAFETY: `Widen::narrow` requires AVX-512F when `BITS` is 512.
            #[cfg(target_arch = "x86_64")]
            512 => unsafe { by_vector(tile, |x| _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x)) },
            _ => map(tile, |x| Self::from_f32_const(x).to_bits()),
        };
        map(&bits, |bits| Self::from_bits(unless_nan(bits, 0x7c00, 0x7e00, bits)))
    }

    #[inline(always)]
    fn are_finite(tile: &Tile<Self>) -> bool {
        are_below(cast(*tile), 0x7c00)
    }
}

/// Converts a `Tile` with an instruction that takes a vector `V` of `T` and gives a vector `W` of
/// `U`.
///
/// # Safety
/// All four types must be plain numbers or vectors, of which any bits are valid.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn by_vector<T, U: Copy + Default, V, W>(
    tile: &Tile<T>,
    convert: impl Fn(V) -> W,
) -> Tile<U> {
    const { assert!(size_of::<V>() / size_of::<T>() == size_of::<W>() / size_of::<U>()) };
    let mut converted = [U::default(); TILE];
    let (from, to) = (tile.as_ptr().cast::<V>(), converted.as_mut_ptr().cast::<W>());
    for i in 0..size_of::<Tile<T>>() / size_of::<V>() {
        // SAFETY: `V` and `W` have equally many elements, so both tiles hold more than `i` vectors.
        // `by_vector` requires any bits to be valid for these types.
        unsafe { to.add(i).write_unaligned(convert(from.add(i).read_unaligned())) };
    }
    converted
}
