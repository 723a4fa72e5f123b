//! Saves a `KVStore` to a checkpoint file, and restores it from one.

use std::path::Path;

use super::KVStore;
use super::agreement::StoreCall;
use super::key_state::KeyState;
use crate::compute::optim::Rates;
use crate::state::Scope::Replicated;
use crate::state::{self, Checkpoint, CheckpointWriter, Manifest, SavedStoredTensor, SavedTensor};
use crate::tensor::values::Values;
use crate::{DType, Result};

/// The name of the checkpoint entry that holds a `KVStore`'s default learning rate and gradient
/// scale, which each new key of the store starts with. An existing key's own pair is saved under
/// `rates_name(key)`.
const RATES: &str = "byteps/rates";

fn rates_name(key: &str) -> String {
    format!("{RATES}/{key}")
}

fn add_rates(writer: &mut CheckpointWriter<'_>, name: &str, rates: Rates) -> Result<()> {
    writer.add_flat(Replicated, name, Values::new(&[rates.learning_rate, rates.gradient_scale]))
}

fn take_rates(checkpoint: &mut Checkpoint, name: &str) -> Result<SavedTensor> {
    checkpoint.take(Replicated, name, DType::F64, &[2])
}

fn read_rates(checkpoint: &Checkpoint, saved: &SavedTensor) -> Result<Rates> {
    let rates = checkpoint.read(saved)?;
    let [learning_rate, gradient_scale]: [f64; 2] = bytemuck::pod_read_unaligned(rates.bytes());
    Ok(Rates { learning_rate, gradient_scale })
}

/// What a checkpoint has for one key.
struct SavedKey {
    stored: SavedStoredTensor,
    rates: SavedTensor,
}

impl KVStore {
    /// Writes every key's value, optimizer state, learning rate, gradient scale and compression
    /// residuals to worker 0's `path`, after a [`barrier`](Self::barrier). A crash during the save
    /// leaves any earlier file intact, and a finished save keeps it as `PATH.previous`. Trainers on the store save their own state.
    ///
    /// # Errors
    ///
    /// [`Checkpoint`](crate::ErrorKind::Checkpoint) on all workers if the file cannot be written;
    /// the job goes on. Any error of a `barrier` that ends the job is possible too.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.quiesce(StoreCall::Save)?;
        if self.is_behind_others() {
            return Ok(());
        }
        self.commit(|kv| kv.write_checkpoint(path.as_ref()))
    }

    fn write_checkpoint(&self, path: &Path) -> Result<()> {
        state::save(self.runtime(), path, self.manifest()?, |writer| {
            add_rates(writer, RATES, self.state()?.rates)?;
            for (key, KeyState { tensor, .. }) in &self.state()?.keys {
                let name = key.name();
                add_rates(writer, &rates_name(&name), tensor.rates())?;
                writer.add_stored(&name, &[tensor.layout.len], tensor)?;
            }
            Ok(())
        })
    }

    /// Restores what [`save`](Self::save) wrote to worker 0's `path`, under any number of workers
    /// and servers. First initialise the same keys, and set the same kinds of optimizer and any
    /// compression.
    ///
    /// # Errors
    ///
    /// A file that is missing, damaged, of a newer format or not a match for this store is an error
    /// of kind [`Checkpoint`](crate::ErrorKind::Checkpoint) on all workers, and changes nothing.
    /// Any error of a [`barrier`](Self::barrier) that ends the job is possible too.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        self.restore(path.as_ref(), true).map(drop)
    }

    /// [`load`](Self::load) if there is a file at `path`. Returns whether there was.
    ///
    /// # Errors
    ///
    /// As for `load`, except that a missing file is no error.
    pub fn resume(&self, path: impl AsRef<Path>) -> Result<bool> {
        self.restore(path.as_ref(), false)
    }

    fn manifest(&self) -> Result<Manifest> {
        let state = self.state()?;
        let optimizers = state
            .keys
            .iter()
            .map(|(key, key_state)| (format!("key {}", key.name()), key_state.tensor.optimizer()));
        Ok(Manifest::new("store", self.runtime(), optimizers))
    }

    fn restore(&self, path: &Path, must_exist: bool) -> Result<bool> {
        if self.is_behind_others() {
            return Ok(true);
        }
        self.quiesce(StoreCall::Load)?;
        let mut has_begun = false;
        let loaded = self.commit(|kv| kv.read_checkpoint(path, must_exist, &mut has_begun));
        if has_begun && self.survives_losses() && loaded != Ok(true) {
            return Err(self.runtime().abort(&format!(
                "worker 0 was lost in the middle of a load, and the next worker cannot load {path:?}"
            )));
        }
        loaded
    }

    /// Makes one attempt at a load, and notes in `has_begun` if that has changed the store.
    fn read_checkpoint(&self, path: &Path, must_exist: bool, has_begun: &mut bool) -> Result<bool> {
        let bps = self.runtime();
        let Some(mut checkpoint) = Checkpoint::load(bps, path, &self.manifest()?, must_exist)?
        else {
            return Ok(false);
        };
        let (saved, rates) = state::agree_on_result(bps, self.take_keys(&mut checkpoint))?;
        checkpoint.warn_of_unused_residuals(&self.shared.label);
        *has_begun = true;
        self.state()?.rates = read_rates(&checkpoint, &rates)?;
        for (key_state, saved) in self.state()?.keys.values_mut().zip(saved) {
            key_state.invalidate_value();
            key_state.tensor.set_rates(read_rates(&checkpoint, &saved.rates)?);
            let value = checkpoint.read(&saved.stored.value)?;
            checkpoint.restore_stored(&saved.stored, value, &mut key_state.tensor)?;
        }
        Ok(true)
    }

    /// Takes each key's saved state out of the checkpoint. Also returns the learning rate and
    /// gradient scale for keys that are initialised later.
    fn take_keys(&self, checkpoint: &mut Checkpoint) -> Result<(Vec<SavedKey>, SavedTensor)> {
        let mut saved = Vec::new();
        for (key, KeyState { tensor, .. }) in &self.state()?.keys {
            let name = key.name();
            let stored = checkpoint.take_stored(&name, &[tensor.layout.len], tensor)?;
            saved.push(SavedKey { stored, rates: take_rates(checkpoint, &rates_name(&name))? });
        }
        let rates = take_rates(checkpoint, RATES)?;
        checkpoint.check_all_taken()?;
        Ok((saved, rates))
    }
}
