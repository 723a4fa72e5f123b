//! What a compression comes to for one operation.

use super::handle::Runtime;
use super::op::Coding;
use crate::collective::compression_state::{Answer, Purpose};
use crate::collective::compressor::Coder;
use crate::compute::codec::{Codec, Mark, StepSize, Usage};
use crate::engine::Submission;
use crate::error::{Error, Result};
use crate::plan::Signature;
use crate::tensor::values::{Layout, OwnedValues};
use crate::tensor::{DType, Span};
use crate::{bf16, f16};

impl Runtime {
    /// Marks `signature`. Returns what its name must remember, if anything is done to the tensor.
    pub(super) fn choose_usage(
        &self,
        signature: &mut Signature,
        Coding { mut compression, is_of_store, .. }: Coding,
        has_optimizer: bool,
    ) -> Option<Purpose> {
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
        let is_worth_it = bytes >= self.setting().min_compress_bytes as u64
            && compression.codec.ratio(dtype) > 1.0;
        let usage = match (self.hosts() > 1, is_applied_first) {
            (true, true) => Usage::Tally,
            (true, false) if is_worth_it => Usage::Wire,
            (_, false) if compression.momentum > 0.0 => Usage::Momentum,
            _ => Usage::Idle,
        };
        signature.mark = Mark::new(compression, usage);
        (usage != Usage::Idle || is_applied_first).then(|| Purpose {
            compression,
            usage,
            layout: Layout::of_bytes(dtype, bytes as usize),
            combine: rule.combine(),
            answer: Answer::to(*signature, has_optimizer),
            is_applied_first,
            is_solo: rule.is_solo(),
        })
    }

    /// The last thing to do to a submission.
    #[inline]
    pub(crate) fn compress(&self, submission: &mut Submission, coding: Coding) -> Result<()> {
        if coding.compression.is_none() {
            go_uncompressed(submission);
            return Ok(());
        }
        self.attach_coder(submission, coding)
    }

    fn attach_coder(&self, submission: &mut Submission, coding: Coding) -> Result<()> {
        coding.compression.check()?;
        let label = submission.label.clone();
        if !submission.signature.is_sum_of_floats() {
            return Err(Error::input(format_args!(
                "{:?} is the {}, but the compression {} needs a sum or an average of floating-point \
                 numbers",
                label.name.name, submission.signature, coding.compression
            )));
        }
        let terms = submission.extras.as_ref().and_then(|extras| extras.terms.as_ref());
        let has_optimizer = terms.is_some_and(|terms| terms.optimizer.is_some());
        let Some(purpose) = self.choose_usage(&mut submission.signature, coding, has_optimizer)
        else {
            go_uncompressed(submission);
            return Ok(());
        };
        let mut recollection = label.recollect();
        // A residual that grew could overflow the 16 bits of a result.
        let is_narrow = submission.signature.dtype.is_narrow();
        let step_size = coding
            .step_size
            .map(|size| StepSize { is_linear: size.is_linear && !is_narrow, ..size });
        let planes = recollection.planes(purpose)?;
        let mut coder = recollection.boxed(Coder::new(planes, step_size));
        if purpose.is_applied_first && submission.share.has_data() {
            coder.residual_factor = recollection.next_factor(step_size);
            // SAFETY: such planes are used only under the lock, and the tensor is lent.
            let applied = unsafe { apply_first(&coder, submission) };
            drop(recollection);
            applied.map_err(|cause| self.escalate(cause))?;
        }
        submission.coder = submission.signature.mark.is_active().then_some(coder);
        Ok(())
    }
}

/// A sum that goes as it is ends what its name has kept back, which would be stale by its next use.
#[inline]
fn go_uncompressed(submission: &Submission) {
    if submission.signature.is_sum_of_floats() && submission.signature.rule.action().is_none() {
        submission.label.forget();
    }
}

/// # Safety
/// The submission's tensor and the coder's planes must be in no other use.
unsafe fn apply_first(coder: &Coder, submission: &mut Submission) -> Result<()> {
    let source: Option<Span> = submission.extras.as_mut().and_then(|extras| extras.source.take());
    // SAFETY: the caller's promise.
    unsafe {
        let Some(device) = &mut submission.device else {
            source.into_iter().for_each(|source| submission.data.copy_from(source));
            coder.apply_first(submission.data.bytes_mut());
            return Ok(());
        };
        let mut mirror = OwnedValues::zeros(coder.planes.purpose.layout)?;
        device.download(mirror.bytes_mut())?;
        coder.apply_first(mirror.bytes_mut());
        device.upload(mirror.bytes())
    }
}
