//! Moves the model's tensors and their optimizer state into and out of checkpoints. Each `Strategy`
//! builds its `save` and `load` from these methods.

use super::trained_tensor::TrainedTensor;
use super::{Model, Replica};
use crate::Result;
use crate::runtime::{ResidualSnapshot, Residuals};
use crate::state::{Checkpoint, Scope, StateDict, optimizer_part_name};
use crate::tensor::values::OwnedValues;

/// For each trained tensor, the tensors of its optimizer state, such as moments, in the order of
/// `Optimizer::parts`.
type OptimizerParts = Vec<Vec<OwnedValues>>;

impl<M: Model> Replica<M> {
    /// Adds all of the model's tensors to `dict`, under their own names.
    pub fn save_tensors(&mut self, dict: &mut StateDict<'_>, scope: Scope) -> Result<()> {
        if !dict.keeps(scope) {
            return Ok(());
        }
        for tensor in &self.tensors {
            let values = tensor.read(&mut self.model)?;
            dict.insert_shaped(scope, tensor.parameter.name(), tensor.parameter.shape(), values);
        }
        Ok(())
    }

    /// Takes the values of all of the model's tensors from a checkpoint.
    pub fn take_tensors(
        &self,
        checkpoint: &mut Checkpoint,
        scope: Scope,
    ) -> Result<Vec<OwnedValues>> {
        let parameters = self.tensors.iter().map(|tensor| &tensor.parameter);
        parameters.map(|one| checkpoint.take(scope, one.name(), one.dtype(), one.shape())).collect()
    }

    pub fn restore_tensors(&mut self, values: &[OwnedValues]) -> Result<()> {
        let mut pairs = self.tensors.iter().zip(values);
        pairs.try_for_each(|(tensor, values)| tensor.write(&mut self.model, values.as_values()))
    }

    /// Given one item for each of the model's tensors, keeps the items of the trained tensors.
    pub fn only_trained<I: IntoIterator>(&self, items: I) -> impl Iterator<Item = I::Item> {
        let pairs = self.tensors.iter().zip(items);
        pairs.filter(|(tensor, _)| tensor.role.is_trained()).map(|(_, item)| item)
    }

    /// Adds the state of the built-in optimizers that run on this rank to `dict`.
    pub fn save_optimizer_states(&self, dict: &mut StateDict<'_>, scope: Scope) -> Result<()> {
        if !dict.keeps(scope) {
            return Ok(());
        }
        for trained in &self.trained {
            for (part, _) in trained.optimizer_parts(&self.groups) {
                let Some(values) = trained.slot.part(part)? else { continue };
                dict.insert(scope, optimizer_part_name(trained.name(), part), values.into_owned()?);
            }
        }
        Ok(())
    }

    pub fn take_optimizer_states(
        &self,
        checkpoint: &mut Checkpoint,
        scope: Scope,
    ) -> Result<OptimizerParts> {
        let take = |trained: &TrainedTensor<M>| {
            let layout = trained.tensor.parameter.layout();
            let optimizer = self.groups[trained.group].optimizer.as_ref();
            checkpoint.take_optimizer_state(scope, trained.name(), layout, optimizer)
        };
        self.trained.iter().map(take).collect()
    }

    /// The initial optimizer state of each trained tensor, which is all zeros.
    pub fn fresh_optimizer_states(&self) -> Result<OptimizerParts> {
        let fresh = |trained: &TrainedTensor<M>| {
            let parts = trained.optimizer_parts(&self.groups);
            parts.into_iter().map(|(_, layout)| OwnedValues::zeros(layout)).collect()
        };
        self.trained.iter().map(fresh).collect()
    }

    pub fn restore_optimizer_states(&mut self, states: OptimizerParts) -> Result<()> {
        for (trained, state) in self.trained.iter_mut().zip(states) {
            for ((part, _), values) in trained.optimizer_parts(&self.groups).into_iter().zip(state)
            {
                trained.slot.set_part(part, values.as_values())?;
            }
        }
        Ok(())
    }

    /// Takes from the checkpoint the saved compression state of each trained tensor that has
    /// error-feedback residuals. `residuals` has an item for every trained tensor.
    pub fn take_residuals<'a>(
        &self,
        checkpoint: &mut Checkpoint,
        residuals: impl Iterator<Item = Option<Residuals<'a>>>,
    ) -> Result<Vec<ResidualSnapshot>> {
        let pairs = self.trained.iter().zip(residuals);
        pairs
            .filter_map(|(trained, own)| Some(checkpoint.take_residuals(trained.name(), &own?)))
            .collect()
    }
}
