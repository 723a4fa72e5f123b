//! Adds a tensor that the owners keep to a state dictionary.

use super::{Scope, StateDict, optimizer_part_name};
use crate::Result;
use crate::store_client::StoredTensor;

impl StateDict<'_> {
    /// Fetches a stored tensor's value, optimizer state and residuals from its owners, and adds
    /// them under `name`. The value gets this `shape`. All ranks must call it.
    pub fn insert_stored(
        &mut self,
        name: &str,
        shape: &[usize],
        stored: &StoredTensor,
    ) -> Result<()> {
        self.insert_shaped(Scope::Replicated, name, shape, stored.pull_together()?.into_values()?);
        for (part, values) in stored.read_optimizer_state()? {
            self.insert(Scope::Replicated, optimizer_part_name(name, part), values);
        }
        stored.residuals().map_or(Ok(()), |residuals| self.insert_residuals(name, &residuals))
    }
}
