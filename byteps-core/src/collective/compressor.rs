//! COMPRESS and DECOMPRESS: what a carrier makes of a chunk, and of the answer.
//!
//! A compressed frame's payload is a [`Prefix`], and then the codec's bytes if there is data. An
//! answer that is not compressed has neither, and lands in the tensor as any other does.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::compression_state::{Answer, CompressionBuffers, Plane};
use crate::compute::codec::{
    Codec, CodecScratch, Format, Garbled, Sender, Sink, StepSize, Transfer, Usage, rescale,
};
use crate::compute::kernels::{Combine, Input, widen_with_overflow};
use crate::tensor::values::Values;
use crate::tensor::{DType, Span};
use crate::wire::frame::Header;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Prefix {
    pub nonce: u64,
    pub generation: u32,
    /// What the owner multiplies its residual of sums by.
    pub residual_factor: f32,
}

pub(crate) const PREFIX_BYTES: usize = size_of::<Prefix>();

impl Prefix {
    pub fn read(payload: &[u8]) -> Result<(Self, &[u8]), Garbled> {
        let (prefix, body) = payload.split_at_checked(PREFIX_BYTES).ok_or(Garbled)?;
        let prefix: Self = bytemuck::pod_read_unaligned(prefix);
        prefix.residual_factor.is_finite().then_some((prefix, body)).ok_or(Garbled)
    }

    /// Returns the room after it.
    pub fn write(self, payload: &mut [u8]) -> &mut [u8] {
        let (prefix, body) = payload.split_at_mut(PREFIX_BYTES);
        prefix.copy_from_slice(bytemuck::bytes_of(&self));
        body
    }
}

impl Header {
    /// Of the payload for these bytes of the tensor. The mark must be active.
    pub(crate) fn format(&self, chunk: Range<usize>, nonce: u64) -> Format {
        let (codec_tag, dtype) = (self.signature.codec_tag, self.signature.dtype);
        let codec = match (codec_tag.usage(), codec_tag.codec(), self.weighting.contributors) {
            _ if codec_tag.transfer().is_some() => Codec::Exact,
            (Usage::Wire, codec, _) => codec,
            (Usage::Tally, Codec::TwoBit { threshold }, ranks @ 1..128) => {
                let is_mean = self.signature.rule.combine() == Combine::Average;
                let epsilon = match dtype {
                    DType::F16 => half::f16::EPSILON.into(),
                    DType::BF16 => half::bf16::EPSILON.into(),
                    _ => f32::EPSILON,
                };
                let unit = if is_mean { threshold / ranks as f32 } else { threshold };
                let slack = (4.0 * epsilon * ranks as f32).min(0.25);
                Codec::Tally { unit, most: ranks as u8, slack }
            }
            _ => Codec::Exact,
        };
        let (start, len) = (chunk.start / dtype.size(), chunk.len() / dtype.size());
        Format { codec, dtype, start, len, nonce }
    }
}

/// One operation's use of its name's planes.
#[derive(Clone)]
pub(crate) struct Compressor {
    pub planes: Arc<CompressionBuffers>,
    /// Seeds its random choices.
    pub nonce: u64,
    /// That of the optimizer which will get the result, if it is known.
    pub step_size: Option<StepSize>,
    /// What the residuals are multiplied by before they are used. Like the nonce, it is set on submission.
    pub residual_factor: f32,
}

impl Compressor {
    pub fn new(planes: Arc<CompressionBuffers>, step_size: Option<StepSize>) -> Self {
        Self { planes, nonce: 0, step_size, residual_factor: 1.0 }
    }

    /// About how many bytes a chunk of `len` bytes takes on its way out or back, whichever is more.
    pub fn wire_bytes(&self, header: &Header, len: usize) -> usize {
        match self.planes.purpose.answer {
            Answer::Whole => len,
            _ => PREFIX_BYTES + header.format(0..len, 0).bytes_usual(),
        }
    }

    /// Rescales the residual of these elements, so call it once for each element of an operation.
    ///
    /// # Safety
    /// No one else may be using the planes' `elements`.
    unsafe fn sender(&self, elements: Range<usize>) -> Sender<'_> {
        let compression = self.planes.purpose.compression;
        // SAFETY: the caller's promise.
        let [mut residual, velocities] = [Plane::Residual, Plane::Velocities]
            .map(|plane| unsafe { self.planes.slice(plane, elements.clone()) });
        if let Some(residual) = &mut residual {
            rescale(residual, self.residual_factor);
        }
        Sender {
            momentum: velocities.map(|velocities| (compression.momentum, velocities)),
            residual,
            extrapolates: !compression.has_feedback,
            ..Sender::default()
        }
    }

    /// Fills the front of `payload`, and returns how much. `id` tells this sender from the others.
    ///
    /// # Safety
    /// The `contribution` must be the `chunk`, and the operation running, so that its planes are not in other use.
    pub(crate) unsafe fn compress(
        &self,
        scratch: &mut CodecScratch,
        (header, chunk): (&Header, Range<usize>),
        (id, contribution): (u32, Input),
        payload: &mut [u8],
    ) -> usize {
        let (format, weighting) = (header.format(chunk, self.nonce), header.weighting);
        let (elements, generation) =
            (format.start..format.start + format.len, self.planes.generation);
        let body = Prefix { nonce: self.nonce, generation, residual_factor: self.residual_factor }
            .write(payload);
        // SAFETY: the caller's promise.
        let (input, sender) = unsafe {
            match header.signature.codec_tag.transfer() {
                Some(Transfer::Restore) => {
                    let residual = self.planes.slice::<f32>(Plane::Residual, elements);
                    (residual.map(|residual| Values::new(residual)), Sender::default())
                }
                _ => (
                    weighting
                        .has_data()
                        .then(|| Values::of_bytes(format.dtype, contribution.data.bytes())),
                    match self.planes.purpose.is_applied_first {
                        true => Sender::default(),
                        false => self.sender(elements),
                    },
                ),
            }
        };
        // The host's mean, so that neither thresholds nor residuals depend on the size of a batch.
        let factor = weighting.weighted.then(|| weighting.weight.recip() as f32);
        let Some(input) = input else { return PREFIX_BYTES };
        if contribution.overflow.len() == 0 {
            let sender = Sender { id, factor, ..sender };
            return PREFIX_BYTES + scratch.encode(format, input, sender, body);
        }
        // SAFETY: the caller's promise.
        let (_, overflow) = unsafe { contribution.slices() };
        let wide = widen_with_overflow(input, overflow, factor.unwrap_or(1.0));
        PREFIX_BYTES + scratch.encode(format, Values::new(&wide), Sender { id, ..sender }, body)
    }

    /// Leaves the result in `back`. Without a `payload` it is there already.
    ///
    /// # Safety
    /// As for `compress`, with `back` as the chunk.
    pub(crate) unsafe fn decompress(
        &self,
        scratch: &mut CodecScratch,
        (header, chunk): (&Header, Range<usize>),
        payload: Option<&[u8]>,
        back: Span,
    ) -> Result<(), Garbled> {
        let format = header.format(chunk, 0);
        let elements = format.start..format.start + format.len;
        // SAFETY: the caller's promise.
        let (back, copy) =
            unsafe { (back.bytes_mut(), self.planes.slice(Plane::Copy, elements.clone())) };
        let Some(payload) = payload else {
            copy.into_iter().for_each(|copy| copy.copy_from_slice(back));
            return Ok(());
        };
        let (Prefix { nonce, .. }, body) = Prefix::read(payload)?;
        let format = Format { nonce, ..format };
        if header.signature.codec_tag.transfer().is_some() {
            // SAFETY: the caller's promise.
            let residual = unsafe { self.planes.slice(Plane::Residual, elements) };
            return scratch.decode(format, body, Sink::Floats(residual.ok_or(Garbled)?));
        }
        let Some(copy) = copy else {
            let saturates = header.signature.rule.combine() == Combine::Average;
            return scratch.decode(format, body, Sink::Set { elements: back, saturates });
        };
        scratch.decode(format, body, Sink::Step(copy)).map(|()| back.copy_from_slice(copy))
    }

    /// Replaces a whole tensor by what the codec makes of it: a store's two bits, on each rank.
    ///
    /// # Safety
    /// No one else may be using the planes.
    pub unsafe fn apply_first(&self, tensor: &mut [u8]) {
        const STRETCH_BYTES: usize = 4 * crate::compute::codec::BLOCK_BYTES;
        let (dtype, codec) =
            (self.planes.purpose.layout.dtype, self.planes.purpose.compression.codec);
        let (mut scratch, mut words, mut start) = (CodecScratch::default(), Vec::<u32>::new(), 0);
        for elements in tensor.chunks_mut(STRETCH_BYTES) {
            let len = elements.len() / dtype.size();
            let format = Format { codec, dtype, start, len, nonce: self.nonce };
            words.resize(format.bytes_max() / 4, 0);
            // SAFETY: the caller's promise.
            let (sender, payload) =
                (unsafe { self.sender(start..start + len) }, cast_slice_mut(&mut words));
            let used = scratch.encode(format, Values::of_bytes(dtype, elements), sender, payload);
            let decoded =
                scratch.decode(format, &payload[..used], Sink::Set { elements, saturates: true });
            debug_assert_eq!(decoded, Ok(()));
            start += len;
        }
    }
}
