//! A store's checkpoints.

use std::path::Path;

use super::KVStore;
use super::agreement::Call;
use crate::compute::optim::Rates;
use crate::runtime::Kept;
use crate::state::{self, Contents, Leftovers, Loaded, Manifest, Tensors, state_name};
use crate::tensor::values::{OwnedValues, Values};
use crate::{DType, Result};

/// Those of keys that are yet to be initialised.
const RATES: &str = "byteps/rates";

fn rates_name(key: &str) -> String {
    format!("{RATES}/{key}")
}

fn pack(rates: Rates) -> Result<OwnedValues> {
    OwnedValues::new(Values::new(&[rates.learning_rate, rates.gradient_scale]))
}

fn take_rates(contents: &mut Contents, name: &str) -> Result<Rates> {
    let rates = contents.take(name, DType::F64, &[2])?;
    let [learning_rate, gradient_scale]: [f64; 2] = bytemuck::pod_read_unaligned(rates.bytes());
    Ok(Rates { learning_rate, gradient_scale })
}

/// A key's value, state, rates and residuals.
type SavedKey = (OwnedValues, Vec<OwnedValues>, Rates, Option<Kept>);

impl KVStore {
    /// Writes every key's value, optimizer state, rates and residuals to worker 0's `path`, after a
    /// [`barrier`](Self::barrier). A crash leaves the file that was there. Trainers on the store
    /// save their own.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.come_to_rest(Call::Save)?;
        let (label, mut tensors) = (self.label()?, Tensors::new());
        let mut keep = |name, values: OwnedValues| {
            tensors.extend((self.rank() == 0).then(|| (name, values.into())));
        };
        keep(RATES.into(), pack(self.state()?.rates)?);
        for (key, entry) in &self.state()?.entries {
            let name = key.name();
            keep(rates_name(&name), pack(entry.stored_tensor.rates())?);
            for (part, values) in entry.stored_tensor.read_state()? {
                keep(state_name(&name, part), values);
            }
            keep(name, entry.stored_tensor.fetch_together()?.into_values()?);
        }
        let mut own = None;
        for (key, entry) in &self.state()?.entries {
            let Some(residuals) = entry.residuals() else { continue };
            state::gather_residuals(
                self.runtime(),
                (&key.name(), &residuals),
                &mut tensors,
                &mut own,
            )?;
        }
        state::save(self.runtime(), path.as_ref(), label, tensors, own)
    }

    /// Restores what [`save`](Self::save) wrote to worker 0's `path`, under any number of workers
    /// and servers. First initialise the same keys, and set the same kinds of optimizer and any
    /// compression.
    ///
    /// A file that is missing, damaged, newer or does not fit is an error of kind
    /// [`Checkpoint`](crate::ErrorKind::Checkpoint) on all workers, and changes nothing.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        self.restore(path.as_ref(), true).map(drop)
    }

    /// [`load`](Self::load) if there is a file at `path`. Returns whether there was.
    pub fn resume(&self, path: impl AsRef<Path>) -> Result<bool> {
        self.restore(path.as_ref(), false)
    }

    fn label(&self) -> Result<Manifest> {
        let state = self.state()?;
        let keys = state
            .entries
            .values()
            .map(|entry| (format!("key {}", entry.key.name()), entry.stored_tensor.optimizer()));
        Ok(Manifest::new("store", self.runtime(), keys))
    }

    fn restore(&self, path: &Path, is_needed: bool) -> Result<bool> {
        self.come_to_rest(Call::Load)?;
        let Some(loaded) = state::load(self.runtime(), path, &self.label()?, is_needed)? else {
            return Ok(false);
        };
        let (saved, rates, leftovers) = state::agree(self.runtime(), self.take_keys(loaded))?;
        leftovers.warn(self.runtime(), &self.shared.label);
        self.state()?.rates = rates;
        for (entry, (value, state, rates, kept)) in self.state()?.entries.values_mut().zip(saved) {
            entry.forget_value();
            entry.stored_tensor.set_rates(rates);
            entry.stored_tensor.restore(value, state)?;
            entry
                .residuals()
                .zip(kept)
                .map_or(Ok(()), |(residuals, kept)| residuals.restore(kept))?;
        }
        Ok(true)
    }

    fn take_keys(&self, mut loaded: Loaded) -> Result<(Vec<SavedKey>, Rates, Leftovers)> {
        let mut saved = Vec::new();
        for (key, entry) in &self.state()?.entries {
            let (name, layout, contents) =
                (key.name(), entry.stored_tensor.layout, &mut loaded.shared);
            let value = contents.take(&name, layout.dtype, &[layout.len])?;
            let state = contents.take_state(&name, layout, entry.stored_tensor.optimizer())?;
            let rates = take_rates(contents, &rates_name(&name))?;
            let kept = entry.residuals().map(|residuals| loaded.take_residuals(&name, &residuals));
            saved.push((value, state, rates, kept.transpose()?));
        }
        let rates = take_rates(&mut loaded.shared, RATES)?;
        loaded.finish().map(|leftovers| (saved, rates, leftovers))
    }
}
