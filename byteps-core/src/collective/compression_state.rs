//! What a rank remembers of a compressed name from one round to the next.

use std::ops::Range;
use std::sync::Arc;

use super::compressor::Compressor;
use crate::compute::codec::{CodecTag, Compression, StepSize, Usage};
use crate::compute::kernels::Combine;
use crate::error::Result;
use crate::plan::Signature;
use crate::tensor::values::{Layout, OwnedValues};
use crate::tensor::{DType, Span};

/// How an owner answers a compressed push.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Answer {
    /// With the chunk as it is.
    Whole,
    /// With the sum, encoded.
    Sums,
    /// With the optimizer's step, encoded. The stored value takes that same decoded step, so it stays
    /// equal to the carriers' copies.
    Steps,
}

impl Answer {
    /// Asynchronous ranks have different copies, and small steps would be lost on 16 bits.
    pub fn to(signature: Signature, has_optimizer: bool) -> Self {
        match has_optimizer {
            _ if !signature.codec_tag.shrinks_pulls() || signature.rule.is_one_sided() => {
                Self::Whole
            }
            false => Self::Sums,
            true if signature.dtype.is_narrow() => Self::Whole,
            true => Self::Steps,
        }
    }

    /// Whether the owners keep what they could not send. A step is never dropped.
    pub fn leaves_residual(self, codec_tag: CodecTag) -> bool {
        self == Self::Steps || (self == Self::Sums && codec_tag.has_feedback())
    }
}

/// All that planes depend on. When any of it changes, a name starts afresh.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CompressionKey {
    pub compression: Compression,
    pub usage: Usage,
    pub layout: Layout,
    pub combine: Combine,
    pub answer: Answer,
    /// Whether each rank applies the codec before its host's sum.
    pub is_applied_first: bool,
    /// Whether each rank pushes by itself.
    pub is_one_sided: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Plane {
    Residual,
    Velocities,
    /// Of a stored value whose steps come back, in its own type. The others are f32.
    Copy,
}

/// Each plane has room for the whole tensor, or is empty. Only the chunks that this rank carries
/// become resident.
pub(crate) struct CompressionBuffers {
    pub purpose: CompressionKey,
    /// An owner forgets its own residual when this changes.
    pub generation: u32,
    spans: [Span; 3],
    _memory: [OwnedValues; 3],
}

// SAFETY: the elements are reached only through `slice`, whose callers argue for their own access.
unsafe impl Sync for CompressionBuffers {}

impl CompressionKey {
    pub fn has(self, plane: Plane) -> bool {
        match plane {
            Plane::Residual => self.compression.has_feedback && self.usage != Usage::Momentum,
            Plane::Velocities => self.compression.momentum > 0.0,
            Plane::Copy => self.answer == Answer::Steps,
        }
    }

    pub fn layout_of(self, plane: Plane) -> Layout {
        if plane == Plane::Copy { self.layout } else { Layout { dtype: DType::F32, ..self.layout } }
    }
}

impl CompressionBuffers {
    /// With zeros in those that are `wanted`.
    pub fn new(
        purpose: CompressionKey,
        generation: u32,
        wanted: impl Fn(Plane) -> bool,
    ) -> Result<Self> {
        let new = |plane| match wanted(plane) {
            true => OwnedValues::zeros(purpose.layout_of(plane)),
            false => Ok(OwnedValues::EMPTY),
        };
        let mut memory = [new(Plane::Residual)?, new(Plane::Velocities)?, new(Plane::Copy)?];
        let spans = memory.each_mut().map(OwnedValues::span);
        Ok(Self { purpose, generation, spans, _memory: memory })
    }

    /// Some elements of a plane, if there is such a plane.
    ///
    /// # Safety
    /// No one else may use these elements while the slice lives.
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn slice<T: bytemuck::Pod>(
        &self,
        plane: Plane,
        elements: Range<usize>,
    ) -> Option<&mut [T]> {
        let (span, size) = (self.spans[plane as usize], self.purpose.layout_of(plane).dtype.size());
        let span = (span.len() > 0).then(|| span.slice(elements.start * size..elements.end * size));
        // SAFETY: the caller's promise; the memory lives as long as `self`.
        span.map(|span| bytemuck::cast_slice_mut(unsafe { span.bytes_mut() }))
    }
}

/// A name's planes, and its counts.
#[derive(Default)]
pub(crate) struct CompressionState {
    planes: Option<Arc<CompressionBuffers>>,
    generations: u32,
    /// How many compressed operations there have been, which seeds the next.
    pub turns: u64,
    /// That of the last operation that gave one, for which the residuals are scaled.
    pub step_size: Option<StepSize>,
    /// The last operation's, whose allocation the next one reuses.
    pub spare_compressor: Option<Box<Compressor>>,
}

impl CompressionState {
    /// Fresh ones, unless the last were for the same purpose.
    pub fn planes(&mut self, purpose: CompressionKey) -> Result<Arc<CompressionBuffers>> {
        if let Some(planes) = self.planes.as_ref().filter(|planes| planes.purpose == purpose) {
            return Ok(planes.clone());
        }
        self.forget();
        self.generations = self.generations.wrapping_add(1);
        let planes =
            CompressionBuffers::new(purpose, self.generations, |plane| purpose.has(plane))?;
        Ok(self.planes.insert(planes.into()).clone())
    }

    /// Puts `compressor` on the heap, in the spare allocation if there is one.
    pub fn boxed(&mut self, compressor: Compressor) -> Box<Compressor> {
        let Some(mut spare) = self.spare_compressor.take() else { return Box::new(compressor) };
        *spare = compressor;
        spare
    }

    /// That of the next operation on `name`.
    pub fn next_nonce(&mut self, name: &str, seed: u64) -> u64 {
        let hash = xxhash_rust::xxh3::xxh3_64_with_seed;
        self.turns = self.turns.wrapping_add(1);
        hash(&self.turns.to_le_bytes(), hash(name.as_bytes(), seed))
    }

    /// What the next operation, which has this step size if it is known, multiplies the residuals by.
    pub fn next_factor(&mut self, step_size: Option<StepSize>) -> f32 {
        let Some(step_size) = step_size else { return 1.0 };
        self.step_size.replace(step_size).map_or(1.0, |earlier| step_size.factor_since(earlier))
    }

    /// Operations under way keep what they have.
    pub fn forget(&mut self) {
        self.planes = None;
        self.spare_compressor = None;
        self.step_size = None;
    }
}
