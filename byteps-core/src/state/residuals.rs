//! The error-feedback residuals and the momentum of gradient compression, as tensors of a state
//! dictionary.
//!
//! A checkpoint loads without these tensors too. Saved residuals that a job cannot use, because its
//! compression or its hosts have changed, are left out with a warning.

use super::{Checkpoint, Scope, StateDict};
use crate::compute::codec::StepSize;
use crate::runtime::{ResidualSnapshot, Residuals};
use crate::tensor::values::{Layout, OwnedValues, Values};
use crate::{DType, Result};

pub(super) const NAME_PREFIX: &str = "byteps/compression/";

fn name_of(tensor: &str, part: &str) -> String {
    format!("{NAME_PREFIX}{tensor}/{part}")
}

/// Whether the saved tensor `name` is a compression's residual or momentum. It is false for the
/// operation count and the learning rate that are saved with those.
pub(super) fn is_buffer(name: &str) -> bool {
    name.starts_with(NAME_PREFIX) && !name.ends_with("/turns") && !name.ends_with("/rates")
}

impl StateDict<'_> {
    /// Gathers the residuals and momentum of the named `tensor`'s compression, and inserts them
    /// into this dictionary. All ranks must call it.
    pub fn insert_residuals(&mut self, tensor: &str, residuals: &Residuals<'_>) -> Result<()> {
        let operations = residuals.read(|scope, part, values| {
            self.insert(scope, name_of(tensor, part), values);
        })?;
        // The file format calls the count of compressed operations "turns".
        let count = OwnedValues::new(Values::new(&[operations as i64]))?;
        self.insert(Scope::Replicated, name_of(tensor, "turns"), count);
        if let Some(StepSize { learning_rate, gradient_scale, .. }) = residuals.step_size() {
            let rates = OwnedValues::new(Values::new(&[learning_rate, gradient_scale]))?;
            self.insert(Scope::Replicated, name_of(tensor, "rates"), rates);
        }
        Ok(())
    }
}

impl Checkpoint {
    /// Takes whatever the file has of the residuals of `tensor`, for [`Residuals::restore`].
    pub fn take_residuals(
        &mut self,
        tensor: &str,
        residuals: &Residuals<'_>,
    ) -> Result<ResidualSnapshot> {
        let sender =
            if residuals.is_per_host() { Scope::PerHost(self.host) } else { Scope::PerRank };
        let mut take =
            |scope, part, layout| self.take_optional(scope, &name_of(tensor, part), layout);
        let operations = take(Scope::Replicated, "turns", Layout::COUNT)?;
        let rates = take(Scope::Replicated, "rates", Layout { dtype: DType::F32, len: 2 })?;
        let step_size = rates.map(|rates| {
            let [learning_rate, gradient_scale] = bytemuck::pod_read_unaligned(rates.bytes());
            StepSize { learning_rate, gradient_scale, is_linear: false }
        });
        let senders = residuals.parts().map(|part| take(sender, part, residuals.layout()));
        Ok(ResidualSnapshot {
            operations: operations.map_or(0, |count| bytemuck::pod_read_unaligned(count.bytes())),
            step_size,
            senders: senders.collect::<Result<_>>()?,
            owners: match residuals.owners_part() {
                Some(part) => take(Scope::Replicated, part, residuals.layout())?,
                None => None,
            },
        })
    }
}
