//! The codecs that send `k` elements of each block of elements, and leave the rest zero.
//!
//! Top-k sends `k` values and then `k` indices of 16 bits. Random-k sends only values: it cuts the
//! block into `k` ranges and draws one element from each, the same on all hosts. So it needs no
//! indices, and the owner's sum has no more than `k` nonzero elements either.

use bytemuck::{cast_slice, cast_slice_mut};

use super::counter_rng::CounterRng;
use super::{BLOCK_LEN_MAX, BlockScratch, MalformedPayload, levels, magnitude};

/// How many elements, `k`, top-k and random-k send out of a block of `len` elements.
pub(super) fn kept(fraction: f32, len: usize) -> usize {
    ((f64::from(fraction) * len as f64).round() as usize).max(1).min(len)
}

/// Encodes the `k` elements of largest magnitude. Among equal magnitudes, the earlier elements win.
#[inline(always)]
pub(super) fn encode_top(
    fraction: f32,
    values: &[f32],
    scratch: &mut BlockScratch,
    out: &mut [u8],
) {
    let k = kept(fraction, values.len());
    let BlockScratch { codes, maxima, candidates } = scratch;
    // The sort key is greater for a greater magnitude, and among equals for a lower index.
    let key = |index: usize| u64::from(magnitude(values[index])) << 16 | u64::from(!index as u16);
    let floor = floor_of_top(values, k, maxima);
    for (code, &value) in codes.iter_mut().zip(values) {
        *code = i8::from(magnitude(value) > floor);
    }
    let mut words = [0_u64; BLOCK_LEN_MAX / 64];
    levels::pack(&codes[..values.len()], 1, cast_slice_mut(&mut words));
    let plane_len = values.len().div_ceil(8);
    candidates.clear();
    for (at, mut word) in words.into_iter().enumerate() {
        while word != 0 {
            let bit = word.trailing_zeros() as usize;
            candidates.push(key(bit % 8 * plane_len + 8 * at + bit / 8));
            word &= word - 1;
        }
    }
    let surplus = candidates.len().saturating_sub(k);
    if surplus > 0 {
        candidates.select_nth_unstable(surplus);
    } else {
        let ties = (0..values.len()).filter(|&index| magnitude(values[index]) == floor);
        candidates.extend(ties.take(k - candidates.len()).map(key));
    }
    let (chosen, indices) = out.split_at_mut(4 * k);
    let places = cast_slice_mut::<_, f32>(chosen).iter_mut().zip(cast_slice_mut::<_, u16>(indices));
    for ((value, index), &key) in places.zip(&candidates[surplus..]) {
        *index = !key as u16;
        *value = values[usize::from(*index)];
    }
}

/// Returns a threshold for top-k, as the bits of an f32: a magnitude that at least `k` elements
/// reach, and usually few more. With `values` laid out as the rows of a matrix, it is the `k`-th
/// largest of the columns' maxima.
#[inline(always)]
fn floor_of_top(values: &[f32], k: usize, maxima: &mut [u32]) -> u32 {
    let maxima = &mut maxima[..(2 * k).next_multiple_of(64).min(values.len())];
    maxima.fill(0);
    for row in values.chunks(maxima.len()) {
        for (maximum, &value) in maxima.iter_mut().zip(row) {
            *maximum = magnitude(value).max(*maximum);
        }
    }
    *maxima.select_nth_unstable(maxima.len() - k).1
}

#[inline(always)]
pub(super) fn decode_top(
    fraction: f32,
    bytes: &[u8],
    values: &mut [f32],
) -> Result<(), MalformedPayload> {
    let (chosen, indices) = bytes.split_at(4 * kept(fraction, values.len()));
    values.fill(0.0);
    for (&value, &index) in cast_slice::<_, f32>(chosen).iter().zip(cast_slice::<_, u16>(indices)) {
        *values.get_mut(usize::from(index)).ok_or(MalformedPayload)? = value;
    }
    Ok(())
}

/// Chooses the `k` of `len` elements that random-k sends, by cutting them into `k` ranges and
/// sampling one element from each. Yields each chosen index with the length of its range.
#[inline(always)]
fn draws(fraction: f32, len: usize, rng: CounterRng) -> impl Iterator<Item = (usize, usize)> {
    let k = kept(fraction, len);
    let (short, longer) = (len / k, len % k);
    (0..k).map(move |at| {
        let start = at * short + at.min(longer);
        let len = short + usize::from(at < longer);
        (start + ((rng.common(at as u32) as usize * len) >> 32), len)
    })
}

#[inline(always)]
pub(super) fn encode_random(fraction: f32, values: &[f32], rng: CounterRng, out: &mut [u8]) {
    let out = cast_slice_mut::<_, f32>(out);
    for (out, (index, among)) in out.iter_mut().zip(draws(fraction, values.len(), rng)) {
        *out = values[index] * if rng.extrapolates { among as f32 } else { 1.0 };
    }
}

#[inline(always)]
pub(super) fn decode_random(fraction: f32, bytes: &[u8], rng: CounterRng, values: &mut [f32]) {
    values.fill(0.0);
    let chosen = cast_slice::<_, f32>(bytes);
    for (&value, (index, _)) in chosen.iter().zip(draws(fraction, values.len(), rng)) {
        values[index] = value;
    }
}
