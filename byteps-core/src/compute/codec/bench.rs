//! A safe wrapper around the gradient compression codecs, for `benches/codecs.rs`.

use super::{CodecScratch, Compression, Format, Sender, Sink};
use crate::compute::kernels::Isa;
use crate::tensor::DType;
use crate::tensor::values::Values;

/// Encodes and decodes f32 tensors with one compression setting, on one instruction set.
#[derive(Default)]
pub struct CodecKernel {
    scratch: CodecScratch,
    compression: Compression,
    rounds: u64,
    residual: Vec<f32>,
    velocities: Vec<f32>,
    /// The payload, kept as words so that it is aligned.
    payload: Vec<u32>,
}

impl CodecKernel {
    /// Returns one `CodecKernel` for each instruction set that this processor has.
    pub fn available(compression: Compression) -> Vec<Self> {
        let new = |isa| {
            let mut kernel = Self { compression, ..Self::default() };
            kernel.scratch.isa = isa;
            kernel
        };
        Isa::available().into_iter().map(new).collect()
    }

    /// The name of the instruction set.
    pub fn name(&self) -> &'static str {
        self.scratch.isa.name()
    }

    /// The error-feedback residual: the part of the inputs that has not been sent yet.
    #[cfg(test)]
    pub(super) fn residual(&self) -> &[f32] {
        &self.residual
    }

    fn format(&self, len: usize) -> Format {
        let nonce = self.compression.seed ^ self.rounds << 32;
        Format { codec: self.compression.codec, dtype: DType::F32, start: 0, len, nonce }
    }

    /// Encodes `values` as a sending rank does, with momentum and error feedback, and returns the
    /// payload.
    pub fn encode(&mut self, values: &[f32]) -> &[u8] {
        self.rounds += 1;
        let format = self.format(values.len());
        let Compression { has_feedback, momentum, .. } = self.compression;
        self.residual.resize(values.len(), 0.0);
        self.velocities.resize(values.len(), 0.0);
        self.payload.resize(format.bytes_max() / 4, 0);
        let sender = Sender {
            momentum: (momentum > 0.0).then_some((momentum, &mut self.velocities)),
            residual: has_feedback.then_some(&mut self.residual),
            extrapolates: !has_feedback,
            ..Sender::default()
        };
        let out = bytemuck::cast_slice_mut(&mut self.payload);
        let used = self.scratch.encode(format, Values::new(values), sender, out);
        &out[..used]
    }

    /// Decodes a payload from the latest `encode` into `values`. Returns whether the payload was
    /// valid.
    pub fn decode(&mut self, payload: &[u8], values: &mut [f32]) -> bool {
        let format = self.format(values.len());
        let elements = bytemuck::cast_slice_mut(values);
        self.scratch.decode(format, payload, Sink::Set { elements, saturates: false }).is_ok()
    }
}
