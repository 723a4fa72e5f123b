//! The choice of vector instructions, which is made at run time.

use std::sync::LazyLock;

use crate::compute::float_mode::in_standard_mode;

/// An instruction set that this processor has. Get a value of this type only from `available` or
/// `best`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isa {
    /// What the crate was compiled for: SSE2 on x86-64, NEON on AArch64.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    /// Lists the instruction sets that this processor has, from the narrowest to the widest.
    pub fn available() -> Vec<Self> {
        #[allow(unused_mut)]
        let mut available = vec![Self::Baseline];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            available.push(Self::Avx2);
            if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw") {
                available.push(Self::Avx512);
            }
        }
        available
    }

    /// The widest instruction set that this processor has. Only the first call has to find out.
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<Isa> =
            LazyLock::new(|| Isa::available().pop().unwrap_or(Isa::Baseline));
        *BEST
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Baseline => "baseline SIMD",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => "AVX-512",
        }
    }

    #[inline(always)]
    pub fn vector_bits(self) -> usize {
        match self {
            Self::Baseline => 128,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => 256,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => 512,
        }
    }

    /// Runs `work` compiled for this instruction set. Only code that is inlined into `work` uses
    /// that instruction set. The thread's floating-point mode has no effect on `work`.
    #[inline(always)]
    pub fn run<R>(self, work: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,f16c")]
        fn avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512bw,f16c")]
        fn avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        in_standard_mode(
            #[inline(always)]
            || match self {
                Self::Baseline => work(),
                // SAFETY: this `Isa` comes from `Isa::available`, which has detected these instructions
                // on the processor.
                #[cfg(target_arch = "x86_64")]
                Self::Avx2 => unsafe { avx2(work) },
                // SAFETY: this `Isa` comes from `Isa::available`, which has detected these instructions
                // on the processor.
                #[cfg(target_arch = "x86_64")]
                Self::Avx512 => unsafe { avx512(work) },
            },
        )
    }
}
