//! The quantising codecs, which turn each element into a small signed integer, its *code*.
//!
//! An encoded block of elements is an f32 scale for each group of `GROUP` elements, if the codec
//! has scales, and then the codes. Codes of fewer than eight bits are interleaved: of `m` bytes,
//! byte `j` holds the codes of elements `j`, `j + m`, `j + 2m` and so on, from its low bits up. So
//! packing moves nothing between SIMD lanes.

use bytemuck::{cast_slice, cast_slice_mut};

use super::counter_rng::CounterRng;
use super::{Codec, largest};

/// The number of consecutive elements that share one scale factor when they are quantised.
const GROUP: usize = 256;

/// Elements that share a scale factor are quantised to zeros if all their magnitudes are below
/// this, since the inverse of that factor could overflow. `Codec::OneBit` needs no such limit.
const MAGNITUDE_MIN: f32 = 1e-35;

/// The number of bits per quantised element.
fn width(codec: Codec) -> usize {
    match codec {
        Codec::OneBit => 1,
        Codec::TwoBit { .. } => 2,
        Codec::Dithering { levels }
        | Codec::Natural { levels }
        | Codec::Tally { most: levels, .. } => match levels {
            ..=1 => 2,
            2..=7 => 4,
            _ => 8,
        },
        _ => 8,
    }
}

fn scale_bytes(codec: Codec, len: usize) -> usize {
    match codec {
        Codec::TwoBit { .. } | Codec::Tally { .. } => 0,
        _ => 4 * len.div_ceil(GROUP),
    }
}

/// The size in bytes of `len` quantised elements and their scale factors, without padding.
pub(super) fn bytes(codec: Codec, len: usize) -> usize {
    scale_bytes(codec, len) + (len * width(codec)).div_ceil(8)
}

/// Rounds a small number to the nearest integer. Adding 1.5 · 2^23 pushes its fraction off the end
/// of the mantissa.
#[inline(always)]
fn round(value: f32) -> i8 {
    (value + 12_582_912.0).to_bits() as i8
}

/// Maps random bits to a uniform number strictly between 0 and 1.
#[inline(always)]
fn uniform(bits: u32) -> f32 {
    ((bits >> 16) as f32 + 0.5) / 65_536.0
}

/// Quantises `values` and packs them into `out`, using `codes` as scratch space. Returns false if
/// the codec is `Codec::Tally` and an element is not close to a permitted multiple of its `unit`.
#[inline(always)]
pub(super) fn encode(
    codec: Codec,
    values: &[f32],
    rng: CounterRng,
    codes: &mut [i8],
    out: &mut [u8],
) -> bool {
    let (scales, packed) = out.split_at_mut(scale_bytes(codec, values.len()));
    match codec {
        Codec::TwoBit { threshold } => {
            for (code, &value) in codes.iter_mut().zip(values) {
                *code = i8::from(value >= threshold) - i8::from(value <= -threshold);
            }
        }
        Codec::Tally { unit, most, slack } => {
            let inverse = unit.recip();
            let mut is_off = false;
            for (code, &value) in codes.iter_mut().zip(values) {
                let count = value * inverse;
                *code = round(count);
                let is_near = (count - f32::from(*code)).abs() <= slack;
                is_off |= !is_near | (code.unsigned_abs() > most);
            }
            if is_off {
                return false;
            }
        }
        _ => {
            let groups = values.chunks(GROUP).zip(codes.chunks_mut(GROUP));
            for (at, ((values, codes), scale)) in groups.zip(cast_slice_mut(scales)).enumerate() {
                *scale = encode_group(codec, values, rng, (at * GROUP) as u32, codes);
            }
        }
    }
    pack(&codes[..values.len()], width(codec), packed);
    true
}

/// Quantises up to `GROUP` elements into the integers `codes`, and returns the scale that they
/// share. `first` is the index of the first of them among the elements passed to `encode`.
#[inline(always)]
fn encode_group(
    codec: Codec,
    values: &[f32],
    rng: CounterRng,
    first: u32,
    codes: &mut [i8],
) -> f32 {
    let codes = &mut codes[..values.len()];
    if codec == Codec::OneBit {
        for (code, &value) in codes.iter_mut().zip(values) {
            *code = i8::from(value < 0.0);
        }
        return sum_of_magnitudes(values) / values.len() as f32;
    }
    let top = f32::from_bits(largest(values));
    if top < MAGNITUDE_MIN {
        codes.fill(0);
        return 0.0;
    }
    match codec {
        Codec::Dithering { levels } => {
            let most = levels as i8;
            let inverse = f32::from(levels) / top;
            for at in 0..values.len() {
                let noise = uniform(rng.own(first + at as u32)) - 0.5;
                let dithered = (values[at] * inverse + noise).max(-f32::from(most));
                codes[at] = round(dithered.min(most.into()));
            }
            top / f32::from(levels)
        }
        Codec::Natural { levels } => {
            // The quantised value `c > 0` stands for `2^(c - levels)` times `top`, the largest
            // magnitude among `values`.
            let bias = 127 - u32::from(levels);
            let inverse = top.recip();
            let lowest = f32::from_bits((bias + 1) << 23);
            for at in 0..values.len() {
                let fraction = (values[at].abs() * inverse).min(1.0);
                let noise = rng.own(first + at as u32);
                // Noise added to the mantissa carries into the exponent with the probability
                // that makes the rounding unbiased.
                let above = ((fraction.to_bits() + (noise >> 9)) >> 23).wrapping_sub(bias);
                let below = u32::from(uniform(noise) * lowest < fraction);
                let code = if fraction < lowest { below } else { above } as i8;
                codes[at] = if values[at] < 0.0 { code.wrapping_neg() } else { code };
            }
            top
        }
        _ => {
            let inverse = 127.0 / top;
            for (code, &value) in codes.iter_mut().zip(values) {
                *code = round(value * inverse);
            }
            top / 127.0
        }
    }
}

/// Adds up the magnitudes in a fixed order, so that the result does not depend on the SIMD width.
#[inline(always)]
fn sum_of_magnitudes(values: &[f32]) -> f32 {
    let mut sums = [0.0; 32];
    let (rows, rest) = values.as_chunks::<32>();
    for row in rows {
        for lane in 0..32 {
            sums[lane] += row[lane].abs();
        }
    }
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            sums[lane] += sums[lane + half];
        }
    }
    rest.iter().fold(sums[0], |sum, value| sum + value.abs())
}

/// Unpacks the quantised elements in `bytes` and scales them into `values`, using `codes` as
/// scratch space.
#[inline(always)]
pub(super) fn decode(codec: Codec, bytes: &[u8], codes: &mut [i8], values: &mut [f32]) {
    let (scales, packed) = bytes.split_at(scale_bytes(codec, values.len()));
    let codes = &mut codes[..values.len()];
    unpack(packed, width(codec), codes);
    if let Codec::TwoBit { threshold: unit } | Codec::Tally { unit, .. } = codec {
        scale_codes(codes, 0, unit, values);
        return;
    }
    let groups = values.chunks_mut(GROUP).zip(codes.chunks(GROUP));
    for ((values, codes), &scale) in groups.zip(cast_slice::<_, f32>(scales)) {
        let Codec::Natural { levels } = codec else {
            // With `OneBit`, an element unpacks as 0 or -1, which stand for 1 and -1. Setting the
            // lowest bit turns 0 into 1, and leaves -1 as it is.
            scale_codes(codes, (codec == Codec::OneBit).into(), scale, values);
            continue;
        };
        let bias = 127 - u32::from(levels);
        for (value, &code) in values.iter_mut().zip(codes) {
            let exponent = if code == 0 { 0 } else { u32::from(code.unsigned_abs()) + bias };
            *value = f32::from_bits(code as u32 & 1 << 31 | exponent << 23) * scale;
        }
    }
}

#[inline(always)]
fn scale_codes(codes: &[i8], set_bits: i8, scale: f32, values: &mut [f32]) {
    for (value, &code) in values.iter_mut().zip(codes) {
        *value = f32::from(code | set_bits) * scale;
    }
}

/// Packs the low `width` bits of each integer in `codes` into the front of `out`. `codes` must not
/// be empty.
#[inline(always)]
pub(super) fn pack(codes: &[i8], width: usize, out: &mut [u8]) {
    let out = &mut out[..(codes.len() * width).div_ceil(8)];
    let mask = 0xff >> (8 - width);
    out.fill(0);
    for (plane, codes) in codes.chunks(out.len()).enumerate() {
        let shift = (plane * width) as u32;
        for (byte, &code) in out.iter_mut().zip(codes) {
            *byte |= (code as u8 & mask).wrapping_shl(shift);
        }
    }
}

/// Undoes [`pack`], and sign-extends each integer from `width` bits.
#[inline(always)]
fn unpack(packed: &[u8], width: usize, codes: &mut [i8]) {
    let plane_len = (codes.len() * width).div_ceil(8);
    for (plane, codes) in codes.chunks_mut(plane_len).enumerate() {
        let up = (8 - width - plane * width) as u32;
        let down = (8 - width) as u32;
        for (code, &byte) in codes.iter_mut().zip(packed) {
            *code = (byte.wrapping_shl(up) as i8).wrapping_shr(down);
        }
    }
}
