//! A codec behind safe calls, for `benches/codecs.rs`.

use super::{CodecScratch, Compression, Format, Sender, Sink};
use crate::compute::kernels::Isa;
use crate::tensor::DType;
use crate::tensor::values::Values;

/// One sender and one receiver of f32 tensors, on one instruction set.
pub struct CodecKernel {
    scratch: CodecScratch,
    compression: Compression,
    rounds: u64,
    residual: Vec<f32>,
    velocities: Vec<f32>,
    /// Words, so that payloads are aligned.
    payload: Vec<u32>,
}

impl CodecKernel {
    /// One for each instruction set that this processor has.
    pub fn available(compression: Compression) -> Vec<Self> {
        let new = |isa| {
            let (mut scratch, (residual, velocities, payload)) =
                (CodecScratch::default(), Default::default());
            scratch.isa = isa;
            Self { scratch, compression, rounds: 0, residual, velocities, payload }
        };
        Isa::available().into_iter().map(new).collect()
    }

    /// The name of the instruction set.
    pub fn name(&self) -> &'static str {
        self.scratch.isa.name()
    }

    /// What error feedback has kept back.
    pub fn residual(&self) -> &[f32] {
        &self.residual
    }

    fn format(&self, len: usize) -> Format {
        let nonce = self.compression.seed ^ self.rounds << 32;
        Format { codec: self.compression.codec, dtype: DType::F32, start: 0, len, nonce }
    }

    /// Does what a carrier does, and returns the payload.
    pub fn encode(&mut self, values: &[f32]) -> &[u8] {
        self.rounds += 1;
        let (format, Compression { has_feedback, momentum, .. }) =
            (self.format(values.len()), self.compression);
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

    /// Reads a payload of the last round. Returns whether it made sense.
    pub fn decode(&mut self, payload: &[u8], values: &mut [f32]) -> bool {
        let (format, elements) = (self.format(values.len()), bytemuck::cast_slice_mut(values));
        self.scratch.decode(format, payload, Sink::Set { elements, saturates: false }).is_ok()
    }
}
