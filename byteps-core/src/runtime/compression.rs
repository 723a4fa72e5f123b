//! What a compression comes to for one operation.

use super::handle::Runtime;
use super::op::Coding;
use crate::collective::compression_state::{Answer, CompressionKey};
use crate::collective::compressor::Compressor;
use crate::compute::codec::{Codec, CodecTag, StepSize, Usage};
use crate::engine::Submission;
use crate::error::{Error, Result};
use crate::plan::Signature;
use crate::tensor::DType;
use crate::tensor::values::{Layout, OwnedValues};
use crate::{bf16, f16};

impl Runtime {
    /// Marks `signature`. Returns what its name must remember, if anything is done to the tensor.
    pub(super) fn choose_usage(
        &self,
        signature: &mut Signature,
        Coding { mut compression, is_of_store, .. }: Coding,
        has_optimizer: bool,
    ) -> Option<CompressionKey> {
        let Signature { bytes, dtype, rule, .. } = *signature;
        let mut is_applied_first = false;
        if let (Codec::TwoBit { threshold }, true) = (&mut compression.codec, is_of_store) {
            // The rank's tensor must be able to hold what the residual takes for sent.
            *threshold = match dtype {
                DType::F16 => {
                    f16::from_f32(*threshold).clamp(f16::MIN_POSITIVE_SUBNORMAL, f16::MAX).into()
                }
                DType::BF16 => f32::from(bf16::from_f32(*threshold)).clamp(1e-30, 1e34),
                _ => *threshold,
            };
            is_applied_first = true;
        }
        let is_worth_it =
            bytes >= self.view().min_compress_bytes as u64 && compression.codec.ratio(dtype) > 1.0;
        let usage = match (self.hosts() > 1, is_applied_first) {
            (true, true) => Usage::Tally,
            (true, false) if is_worth_it => Usage::Wire,
            (_, false) if compression.momentum > 0.0 => Usage::Momentum,
            _ => Usage::Idle,
        };
        signature.codec_tag = CodecTag::new(compression, usage);
        (usage != Usage::Idle || is_applied_first).then(|| CompressionKey {
            compression,
            usage,
            layout: Layout::of_bytes(dtype, bytes as usize),
            combine: rule.combine(),
            answer: Answer::to(*signature, has_optimizer),
            is_applied_first,
            is_one_sided: rule.is_one_sided(),
        })
    }

    /// The last thing to do to a submission.
    #[inline]
    pub(crate) fn compress(&self, submission: &mut Submission, coding: Coding) -> Result<()> {
        if coding.compression.is_none() {
            go_uncompressed(submission);
            return Ok(());
        }
        self.attach_compressor(submission, coding)
    }

    fn attach_compressor(&self, submission: &mut Submission, coding: Coding) -> Result<()> {
        coding.compression.check()?;
        let name_entry = submission.name_entry.clone();
        if !submission.signature.is_sum_of_floats() {
            return Err(Error::input(format_args!(
                "{:?} is the {}, but the compression {} needs a sum or an average of floating-point \
                 numbers",
                name_entry.name.name, submission.signature, coding.compression
            )));
        }
        let update_config =
            submission.extras.as_ref().and_then(|extras| extras.update_config.as_ref());
        let has_optimizer =
            update_config.is_some_and(|update_config| update_config.optimizer.is_some());
        let Some(purpose) = self.choose_usage(&mut submission.signature, coding, has_optimizer)
        else {
            go_uncompressed(submission);
            return Ok(());
        };
        let mut compression_state = name_entry.lock_compression_state();
        // A residual that grew could overflow the 16 bits of a result.
        let is_narrow = submission.signature.dtype.is_narrow();
        let step_size = coding
            .step_size
            .map(|size| StepSize { is_linear: size.is_linear && !is_narrow, ..size });
        let planes = compression_state.planes(purpose)?;
        let mut compressor = compression_state.boxed(Compressor::new(planes, step_size));
        if purpose.is_applied_first && submission.weighting.has_data() {
            compressor.residual_factor = compression_state.next_factor(step_size);
            // SAFETY: such planes are used only under the lock, and the tensor is lent.
            let applied = unsafe { apply_first(&compressor, submission) };
            drop(compression_state);
            applied.map_err(|cause| self.escalate(cause))?;
        }
        submission.compressor = submission.signature.codec_tag.is_active().then_some(compressor);
        Ok(())
    }
}

/// A sum that goes as it is ends what its name has kept back, which would be stale by its next use.
#[inline]
fn go_uncompressed(submission: &Submission) {
    if submission.signature.is_sum_of_floats() && submission.signature.rule.action().is_none() {
        submission.name_entry.forget();
    }
}

/// # Safety
/// The submission's tensor and the coder's planes must be in no other use.
unsafe fn apply_first(compressor: &Compressor, submission: &mut Submission) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(device) = &mut submission.device else {
            let destination = submission.destination;
            destination.copy_from(submission.source());
            submission.set_tensor(destination);
            compressor.apply_first(destination.bytes_mut());
            return Ok(());
        };
        let mut mirror = OwnedValues::zeros(compressor.planes.purpose.layout)?;
        device.download(mirror.bytes_mut())?;
        compressor.apply_first(mirror.bytes_mut());
        device.upload(mirror.bytes())
    }
}
