//! What each element type is computed in, and how it gets there and back.

use half::{bf16, f16};

/// Elements handled at a time: a few vector registers' worth.
pub(super) const TILE: usize = 64;
pub(super) type Tile<T> = [T; TILE];

/// A type that arithmetic is done in.
pub(super) trait Accumulator: Copy + Default + PartialOrd {
    fn plus(self, other: Self) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        false
    }

    // Only averages scale, and they accumulate in floats.
    #[inline(always)]
    fn times(self, _factor: f64) -> Self {
        self
    }

    #[inline(always)]
    fn over(self, _divisor: f64) -> Self {
        self
    }

    /// Which payload an operation on two NaNs keeps depends on the order of its operands, which the
    /// compiler may swap. So every NaN leaves as the same one.
    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }
}

/// An element type that can be computed in `A`. `F16C` says that the processor converts f16.
pub(super) trait Stored<A: Accumulator>: Copy + Default {
    fn widen(self) -> A;
    fn narrow(value: A) -> Self;

    /// # Safety
    /// If `F16C` is set, the processor must have that extension.
    #[inline(always)]
    unsafe fn widen_tile<const F16C: bool>(tile: &Tile<Self>) -> Tile<A> {
        map(tile, Self::widen)
    }

    /// # Safety
    /// As for `widen_tile`.
    #[inline(always)]
    unsafe fn narrow_tile<const F16C: bool>(tile: &Tile<A>) -> Tile<Self> {
        map(tile, Self::narrow)
    }
}

/// `array::map`, in a form that is always inlined and so takes the caller's instruction set.
#[inline(always)]
pub(super) fn map<T: Copy, U: Copy + Default>(tile: &Tile<T>, f: impl Fn(T) -> U) -> Tile<U> {
    let mut mapped = [U::default(); TILE];
    for i in 0..TILE {
        mapped[i] = f(tile[i]);
    }
    mapped
}

impl<A: Accumulator> Stored<A> for A {
    #[inline(always)]
    fn widen(self) -> A {
        self
    }

    #[inline(always)]
    fn narrow(value: A) -> A {
        value.canonical()
    }
}

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Accumulator for $float {
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn is_nan(self) -> bool { <$float>::is_nan(self) }
            #[inline(always)]
            fn times(self, factor: f64) -> Self { self * factor as Self }
            #[inline(always)]
            fn over(self, divisor: f64) -> Self { self / divisor as Self }
            #[inline(always)]
            fn canonical(self) -> Self {
                // On the bits, because the compiler may treat one NaN as being as good as another.
                let (bits, sign) = (self.to_bits(), (-0.0 as Self).to_bits());
                let is_nan = bits & !sign > Self::INFINITY.to_bits();
                Self::from_bits(if is_nan { Self::NAN.to_bits() } else { bits })
            }
        }
    )*};
}
floats!(f32, f64);

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Accumulator for $integer {
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
        }

        impl Stored<f64> for $integer {
            #[inline(always)]
            fn widen(self) -> f64 { self as f64 }
            #[inline(always)]
            fn narrow(value: f64) -> Self { value.round_ties_even() as Self }
        }
    )*};
}
integers!(u8, i8, i32, i64);

impl Stored<f32> for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    /// Rounds to nearest, ties to even, without a branch.
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.canonical().to_bits();
        Self::from_bits((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }
}

impl Stored<f32> for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32_const()
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self::from_f32_const(value.canonical())
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn widen_tile<const F16C: bool>(tile: &Tile<Self>) -> Tile<f32> {
        use std::arch::x86_64::{__m128i, _mm256_cvtph_ps, _mm256_setzero_ps};
        if !F16C {
            return map(tile, Self::widen);
        }
        // SAFETY: the caller promises F16C, which implies AVX. Both casts are between plain
        // numbers of one size.
        unsafe {
            let halves: [__m128i; TILE / 8] = std::mem::transmute(*tile);
            let mut singles = [_mm256_setzero_ps(); TILE / 8];
            for i in 0..TILE / 8 {
                singles[i] = _mm256_cvtph_ps(halves[i]);
            }
            std::mem::transmute(singles)
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn narrow_tile<const F16C: bool>(tile: &Tile<f32>) -> Tile<Self> {
        use std::arch::x86_64::{
            __m256, _MM_FROUND_TO_NEAREST_INT, _mm_setzero_si128, _mm256_cvtps_ph,
        };
        if !F16C {
            return map(tile, Self::narrow);
        }
        // SAFETY: as in `widen_tile`.
        unsafe {
            let singles: [__m256; TILE / 8] = std::mem::transmute(map(tile, f32::canonical));
            let mut halves = [_mm_setzero_si128(); TILE / 8];
            for i in 0..TILE / 8 {
                halves[i] = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(singles[i]);
            }
            std::mem::transmute(halves)
        }
    }
}
