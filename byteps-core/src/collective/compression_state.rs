//! What a rank keeps for a compressed name from one operation to the next: its residual, its momentum
//! and its count of operations.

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
    /// The owner sends the chunk uncompressed.
    Whole,
    /// The owner sends the sum, encoded.
    Sums,
    /// The owner sends the optimizer's step, encoded. The stored value takes that same decoded step, so
    /// it stays equal to the carriers' copies.
    Steps,
}

impl Answer {
    /// Chooses the answer to a push with this signature. Steps are not sent to asynchronous ranks, whose
    /// copies of the value differ, nor for a 16-bit value, on which small steps would be lost.
    pub fn to(signature: Signature, has_optimizer: bool) -> Self {
        if !signature.codec_tag.shrinks_pulls() || signature.rule.is_one_sided() {
            return Self::Whole;
        }
        if !has_optimizer {
            return Self::Sums;
        }
        if signature.dtype.is_narrow() { Self::Whole } else { Self::Steps }
    }

    /// Whether the owners keep a residual of what their answers could not carry. They always do for
    /// steps, and for sums only with error feedback.
    pub fn leaves_residual(self, codec_tag: CodecTag) -> bool {
        self == Self::Steps || (self == Self::Sums && codec_tag.has_feedback())
    }
}

/// Everything that a name's compression buffers depend on. When any of it changes, they start from
/// zeros.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CompressionKey {
    pub compression: Compression,
    pub usage: Usage,
    pub layout: Layout,
    pub combine: Combine,
    pub answer: Answer,
    /// Whether each rank applies the codec before its host's sum.
    pub is_applied_first: bool,
    /// Whether each rank pushes by itself, and not as part of its host's sum.
    pub is_one_sided: bool,
}

/// One of the buffers that compression keeps for a name. Each has one element per element of the tensor.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BufferKind {
    /// What the codec could not send, in f32.
    Residual,
    /// The velocities of the compression's momentum, in f32.
    Velocities,
    /// The carrier's copy of a stored value whose owner answers with steps, in the value's own type.
    Copy,
}

/// A name's compression buffers. Each has room for the whole tensor, or is empty. Only the pages of the
/// chunks that this rank carries become resident.
pub(crate) struct CompressionBuffers {
    pub key: CompressionKey,
    /// Counts the name's fresh starts. An owner drops its own residual when this changes.
    pub generation: u32,
    spans: [Span; 3],
    _memory: [OwnedValues; 3],
}

// SAFETY: the elements are reached only through `slice`, whose callers argue for their own access.
unsafe impl Sync for CompressionBuffers {}

impl CompressionKey {
    /// Whether a name with this key needs the given buffer.
    pub fn has(self, kind: BufferKind) -> bool {
        match kind {
            BufferKind::Residual => self.compression.has_feedback && self.usage != Usage::Momentum,
            BufferKind::Velocities => self.compression.momentum > 0.0,
            BufferKind::Copy => self.answer == Answer::Steps,
        }
    }

    pub fn layout_of(self, kind: BufferKind) -> Layout {
        if kind == BufferKind::Copy {
            self.layout
        } else {
            Layout { dtype: DType::F32, ..self.layout }
        }
    }
}

impl CompressionBuffers {
    /// Allocates zeros for the buffers that are `wanted`, and leaves the others empty.
    pub fn new(
        key: CompressionKey,
        generation: u32,
        wanted: impl Fn(BufferKind) -> bool,
    ) -> Result<Self> {
        let new = |kind| {
            if wanted(kind) {
                OwnedValues::zeros(key.layout_of(kind))
            } else {
                Ok(OwnedValues::EMPTY)
            }
        };
        let mut memory =
            [new(BufferKind::Residual)?, new(BufferKind::Velocities)?, new(BufferKind::Copy)?];
        let spans = memory.each_mut().map(OwnedValues::span);
        Ok(Self { key, generation, spans, _memory: memory })
    }

    /// Borrows some elements of one buffer. Returns `None` if that buffer is empty.
    ///
    /// # Safety
    /// No one else may use these elements while the slice lives.
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn slice<T: bytemuck::Pod>(
        &self,
        kind: BufferKind,
        elements: Range<usize>,
    ) -> Option<&mut [T]> {
        let span = self.spans[kind as usize];
        let size = self.key.layout_of(kind).dtype.size();
        let span = (span.len() > 0).then(|| span.slice(elements.start * size..elements.end * size));
        // SAFETY: the caller's promise; the memory lives as long as `self`.
        span.map(|span| bytemuck::cast_slice_mut(unsafe { span.bytes_mut() }))
    }
}

/// All that compression keeps for one name.
#[derive(Default)]
pub(crate) struct CompressionState {
    buffers: Option<Arc<CompressionBuffers>>,
    /// The generation of the newest buffers.
    generation: u32,
    /// How many compressed operations the name has had, which seeds the next one's random choices.
    pub operation_count: u64,
    /// The step size that the residuals are scaled for: the last one that an operation gave.
    pub step_size: Option<StepSize>,
    /// The last operation's compressor, whose allocation the next one reuses.
    pub spare_compressor: Option<Box<Compressor>>,
}

impl CompressionState {
    /// Returns the name's buffers. They are new, and zero, unless the last ones had the same key.
    pub fn buffers_for(&mut self, key: CompressionKey) -> Result<Arc<CompressionBuffers>> {
        if let Some(buffers) = self.buffers.as_ref().filter(|buffers| buffers.key == key) {
            return Ok(buffers.clone());
        }
        self.forget();
        self.generation = self.generation.wrapping_add(1);
        let buffers = CompressionBuffers::new(key, self.generation, |kind| key.has(kind))?;
        Ok(self.buffers.insert(buffers.into()).clone())
    }

    /// Puts `compressor` on the heap, in the spare allocation if there is one.
    pub fn boxed(&mut self, compressor: Compressor) -> Box<Compressor> {
        let Some(mut spare) = self.spare_compressor.take() else { return Box::new(compressor) };
        *spare = compressor;
        spare
    }

    /// Counts one more operation on `name`, and returns the seed of its random choices.
    pub fn next_nonce(&mut self, name: &str, seed: u64) -> u64 {
        let hash = xxhash_rust::xxh3::xxh3_64_with_seed;
        self.operation_count = self.operation_count.wrapping_add(1);
        hash(&self.operation_count.to_le_bytes(), hash(name.as_bytes(), seed))
    }

    /// Records the next operation's step size, if it is known, and returns the factor by which that
    /// operation must multiply the residuals.
    pub fn next_factor(&mut self, step_size: Option<StepSize>) -> f32 {
        let Some(step_size) = step_size else { return 1.0 };
        self.step_size.replace(step_size).map_or(1.0, |earlier| step_size.factor_since(earlier))
    }

    /// Drops the buffers, so that the next operation starts from zeros. Operations under way keep
    /// theirs.
    pub fn forget(&mut self) {
        self.buffers = None;
        self.spare_compressor = None;
        self.step_size = None;
    }
}
