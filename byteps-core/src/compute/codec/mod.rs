//! Compression: what users set, and the arithmetic that carriers and owners share.
//!
//! A codec works on *blocks* of a fixed length, in f32. So its results depend on neither the chunk
//! size nor the owners, and like the fold it gives the same bits on every instruction set.

pub(crate) mod bench;
mod counter_rng;
mod halves;
mod levels;
mod payload;
mod setting;
mod sparse;
mod step_size;
mod tag;
#[cfg(test)]
mod tests;
mod text;

use self::counter_rng::CounterRng;
pub(crate) use self::payload::{CodecScratch, Format, Sender, Sink};
pub use self::setting::Compression;
pub(crate) use self::step_size::{StepSize, rescale};
pub(crate) use self::tag::{CodecTag, Transfer, Usage};
use crate::tensor::DType;

/// Whole blocks of any type fit into this, and so into every chunk size that byteps chooses.
pub(crate) const BLOCK_BYTES: usize = 16 << 10;

const BLOCK_LEN_MAX: usize = BLOCK_BYTES / size_of::<f32>();

/// Up to here, no codec's arithmetic overflows.
const MAGNITUDE_MAX: f32 = 1e34;

fn block_len(dtype: DType) -> usize {
    (BLOCK_BYTES / dtype.size()).min(BLOCK_LEN_MAX)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Codec {
    /// Plain f32.
    Exact,
    F16,
    Bf16,
    Int8,
    OneBit,
    TwoBit {
        threshold: f32,
    },
    TopK {
        fraction: f32,
    },
    RandomK {
        fraction: f32,
    },
    Dithering {
        levels: u8,
    },
    Natural {
        levels: u8,
    },
    /// A host's sum of what its ranks have each cut to two bits: whole multiples of `unit`, up to
    /// `most`, and off by at most `slack` units through rounding.
    Tally {
        unit: f32,
        most: u8,
        slack: f32,
    },
}

/// Bytes that no encoder writes.
#[derive(Debug, PartialEq)]
pub(crate) struct Garbled;

/// What encoding or decoding a block needs besides.
struct Scratch {
    codes: [i8; BLOCK_LEN_MAX],
    maxima: [u32; BLOCK_LEN_MAX],
    candidates: Vec<u64>,
}

impl Codec {
    /// The size of a block of `len` elements, which is a multiple of four.
    fn bytes(self, len: usize) -> usize {
        let bytes = match self {
            Self::Exact => 4 * len,
            Self::F16 | Self::Bf16 => 2 * len,
            Self::TopK { fraction } => 6 * sparse::kept(fraction, len),
            Self::RandomK { fraction } => 4 * sparse::kept(fraction, len),
            _ => levels::bytes(self, len),
        };
        bytes.next_multiple_of(4)
    }

    /// How many times smaller it makes elements of `dtype`.
    pub fn ratio(self, dtype: DType) -> f64 {
        let len = block_len(dtype);
        (len * dtype.size()) as f64 / self.bytes(len) as f64
    }

    /// Whether owners encode their answers too. MXNet's do not.
    pub fn shrinks_pulls(self) -> bool {
        !matches!(self, Self::Exact | Self::TwoBit { .. } | Self::Tally { .. })
    }

    /// Fills `out`, which has the block's size. Returns false if the block must go as it is: it has
    /// a NaN, an infinity, or a number that the codec cannot hold.
    #[inline(always)]
    fn encode(
        self,
        values: &[f32],
        rng: CounterRng,
        scratch: &mut Scratch,
        out: &mut [u8],
    ) -> bool {
        let most = if self == Self::F16 { half::f16::MAX.into() } else { MAGNITUDE_MAX };
        if largest(values) > most.to_bits() {
            return false;
        }
        out.last_chunk_mut().into_iter().for_each(|padding| *padding = [0; 4]);
        match self {
            Self::Exact => out.copy_from_slice(bytemuck::cast_slice(values)),
            Self::F16 => halves::narrow(values, DType::F16, out),
            Self::Bf16 => halves::narrow(values, DType::BF16, out),
            Self::TopK { fraction } => sparse::encode_top(fraction, values, scratch, out),
            Self::RandomK { fraction } => sparse::encode_random(fraction, values, rng, out),
            _ => return levels::encode(self, values, rng, &mut scratch.codes, out),
        }
        true
    }

    /// `bytes` has the block's size, and lies on a multiple of four. Nothing else is assumed of it.
    #[inline(always)]
    fn decode(
        self,
        bytes: &[u8],
        rng: CounterRng,
        scratch: &mut Scratch,
        values: &mut [f32],
    ) -> Result<(), Garbled> {
        match self {
            Self::Exact => values.copy_from_slice(bytemuck::cast_slice(bytes)),
            Self::F16 => halves::widen(bytes, DType::F16, values),
            Self::Bf16 => halves::widen(bytes, DType::BF16, values),
            Self::TopK { fraction } => return sparse::decode_top(fraction, bytes, values),
            Self::RandomK { fraction } => sparse::decode_random(fraction, bytes, rng, values),
            _ => levels::decode(self, bytes, &mut scratch.codes, values),
        }
        Ok(())
    }
}

/// The bits of `|value|`. They are ordered as magnitudes are, with NaN above infinity.
#[inline(always)]
fn magnitude(value: f32) -> u32 {
    value.to_bits() & 0x7fff_ffff
}

#[inline(always)]
fn largest(values: &[f32]) -> u32 {
    let mut largest = 0;
    for &value in values {
        largest = largest.max(magnitude(value));
    }
    largest
}
