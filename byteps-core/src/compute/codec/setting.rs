//! The compression setting that users give to an operation, a trainer or a store.

use super::{Codec, MAGNITUDE_MAX};
use crate::error::{Error, Result};

/// How floating-point tensors are made smaller on their way between hosts.
///
/// Each host encodes the sum of its ranks. The owner decodes, sums and encodes again, and every
/// rank gets the same bits. All ranks must give the same setting. Tensors under
/// [`min_compress_bytes`](crate::Config::min_compress_bytes), and all tensors in a job of one host,
/// are sent uncompressed. A NaN or an infinity reaches every rank, at the element where it was.
///
/// It parses from, and prints as, a codec with any options: `f16`, `int8`, `topk:0.01`,
/// `onebit,momentum=0.9`. Parameters are checked when the setting is parsed or used.
///
/// ```
/// use byteps_core::{Compression, Op, Runtime};
///
/// let compression: Compression = "topk:0.01,momentum=0.9".parse()?;
/// assert_eq!(compression, Compression::top_k(0.01).momentum(0.9));
/// # let bps = Runtime::start(byteps_core::Config::new())?;
/// let mut gradient = vec![0.5_f32; 100_000];
/// bps.push_pull("gradient", &mut gradient, Op::Average.compression(compression))?;
/// # Ok::<(), byteps_core::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq)]
#[must_use]
pub struct Compression {
    pub(crate) codec: Codec,
    pub(crate) has_feedback: bool,
    pub(crate) momentum: f32,
    pub(crate) seed: u64,
}

impl Default for Compression {
    fn default() -> Self {
        Self::none()
    }
}

impl Compression {
    pub(super) const fn of(codec: Codec) -> Self {
        use Codec::*;
        let has_feedback = matches!(codec, OneBit | TwoBit { .. } | TopK { .. } | RandomK { .. });
        Self { codec, has_feedback, momentum: 0.0, seed: 0 }
    }

    /// `none`: tensors are sent uncompressed.
    pub const fn none() -> Self {
        Self::of(Codec::Exact)
    }

    /// `f16`: rounds to 11 significant bits. Magnitudes under 3e-8 become zero, and an element over
    /// 65,504 is sent uncompressed, as is the rest of its block of up to 4,096 elements.
    pub const fn f16() -> Self {
        Self::of(Codec::F16)
    }

    /// `bf16`: rounds to 8 significant bits, over the range of f32.
    pub const fn bf16() -> Self {
        Self::of(Codec::Bf16)
    }

    /// `int8`: rounds to a multiple of 1/127 of the largest magnitude in each group of 256
    /// elements.
    pub const fn int8() -> Self {
        Self::of(Codec::Int8)
    }

    /// `onebit`: sends each element's sign, times the mean magnitude in its group of 256 elements.
    /// Error feedback is on by default.
    pub const fn one_bit() -> Self {
        Self::of(Codec::OneBit)
    }

    /// `2bit:T`, MXNet's codec: sends `threshold`, with the element's sign, for an element that
    /// reaches it, and zero for any other. Error feedback is on by default. The sums that come back
    /// are not compressed.
    ///
    /// On a store, each rank applies this codec to its own pushes, however small they are, and even
    /// in a job of one host.
    pub const fn two_bit(threshold: f64) -> Self {
        Self::of(Codec::TwoBit { threshold: threshold as f32 })
    }

    /// `topk:F`: sends the largest `fraction` of each 4,096 elements (2,048 for f64), and at least
    /// one. Error feedback is on by default.
    pub const fn top_k(fraction: f64) -> Self {
        Self::of(Codec::TopK { fraction: fraction as f32 })
    }

    /// `randomk:F`: sends a random `fraction` of the elements, the same ones on all hosts. Error
    /// feedback is on by default. Without it, the elements are scaled up so that the result is
    /// unbiased.
    pub const fn random_k(fraction: f64) -> Self {
        Self::of(Codec::RandomK { fraction: fraction as f32 })
    }

    /// `dithering:L`: rounds up or down at random, without bias, to a multiple of 1/`levels` of the
    /// largest magnitude in each group of 256 elements. An element takes 2 bits with one level, 4
    /// bits with up to 7, and 8 bits with up to 127.
    pub const fn dithering(levels: u8) -> Self {
        Self::of(Codec::Dithering { levels })
    }

    /// `natural:L`: [`dithering`](Self::dithering) with each level half the one above it.
    pub const fn natural_dithering(levels: u8) -> Self {
        Self::of(Codec::Natural { levels })
    }

    /// `feedback` or `no-feedback`: whether each sender keeps its compression error, and adds that
    /// to the next tensor of the same name. Feedback takes four bytes an element on each host, and
    /// as many again over all owners.
    pub const fn error_feedback(self, is_on: bool) -> Self {
        Self { has_feedback: is_on, ..self }
    }

    /// `momentum=M`: applies Nesterov's momentum before the codec, as BytePS does, so use an
    /// optimizer without momentum. It also applies to tensors that are sent uncompressed. The
    /// default is 0.
    pub const fn momentum(self, momentum: f64) -> Self {
        Self { momentum: momentum as f32, ..self }
    }

    /// `seed=N`: seeds random-k and dithering. Their choices follow from the seed, the tensor's
    /// name and the number of rounds so far. The default is 0.
    pub const fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(crate) fn is_none(self) -> bool {
        self == Self::none()
    }

    /// Fails if a parameter or an option is out of range.
    pub(crate) fn check(self) -> Result<()> {
        let refuse = |why| Err(Error::input(format_args!("the compression {self} {why}")));
        match self.codec {
            _ if !(0.0..1.0).contains(&self.momentum) => {
                refuse("needs a momentum of at least 0 and under 1")
            }
            Codec::Exact if !self.is_none() => refuse("has options, but no codec"),
            Codec::TwoBit { threshold } if !(1e-30..=MAGNITUDE_MAX).contains(&threshold) => {
                refuse("needs a threshold from 1e-30 to 1e34, such as 0.5")
            }
            Codec::TopK { fraction } | Codec::RandomK { fraction }
                if !(fraction > 0.0 && fraction < 1.0) =>
            {
                refuse("needs the fraction to send, above 0 and under 1, such as 0.01")
            }
            Codec::Dithering { levels } | Codec::Natural { levels } => match levels {
                0 | 128.. => refuse("needs from 1 to 127 levels"),
                1 if self.has_feedback => refuse(
                    "needs two levels or more for error feedback, which would grow without end",
                ),
                _ => Ok(()),
            },
            _ => Ok(()),
        }
    }
}
