//! A store's checkpoints.

use std::path::Path;

use super::KVStore;
use super::meeting::Call;
use crate::checkpoint::{self, Contents, Label, Tensors, state_name};
use crate::optim::Rates;
use crate::values::{OwnedValues, Values};
use crate::{DType, Result};

/// Those of keys that are yet to be initialised.
const RATES: &str = "byteps/rates";

fn rates_name(key: &str) -> String {
    format!("{RATES}/{key}")
}

fn pack(rates: Rates) -> OwnedValues {
    OwnedValues::new(Values::new(&[rates.learning_rate, rates.gradient_scale]))
}

fn take_rates(contents: &mut Contents, name: &str) -> Result<Rates> {
    let rates = contents.take(name, DType::F64, &[2])?;
    let [learning_rate, gradient_scale]: [f64; 2] = bytemuck::pod_read_unaligned(rates.bytes());
    Ok(Rates { learning_rate, gradient_scale })
}

/// A key's value, state and rates.
type SavedKey = (OwnedValues, Vec<OwnedValues>, Rates);

impl KVStore {
    /// Writes every key's value, optimizer state and rates to worker 0's `path`, after a
    /// [`barrier`](Self::barrier). A crash leaves the file that was there. Trainers on the store
    /// save their own.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.come_to_rest(Call::Save)?;
        let (label, mut tensors) = (self.label(), Tensors::new());
        let mut keep = |name, values: OwnedValues| {
            tensors.extend((self.rank() == 0).then(|| (name, values.into())));
        };
        keep(RATES.into(), pack(self.state().rates));
        for (key, entry) in &self.state().entries {
            let name = key.name();
            keep(rates_name(&name), pack(entry.shelf.rates()));
            for (part, values) in entry.shelf.read_state()? {
                keep(state_name(&name, part), values);
            }
            keep(name, entry.shelf.share()?.into_values()?);
        }
        checkpoint::save(self.runtime(), path.as_ref(), label, tensors, None)
    }

    /// Restores what [`save`](Self::save) wrote to worker 0's `path`, under any number of workers
    /// and servers. First initialise the same keys, and set the same kinds of optimizer.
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

    fn label(&self) -> Label {
        let state = self.state();
        let keys = state
            .entries
            .values()
            .map(|entry| (format!("key {}", entry.key.name()), entry.shelf.optimizer()));
        Label::new("store", self.num_workers(), keys)
    }

    fn restore(&self, path: &Path, is_needed: bool) -> Result<bool> {
        self.come_to_rest(Call::Load)?;
        let Some(loaded) = checkpoint::load(self.runtime(), path, &self.label(), is_needed)? else {
            return Ok(false);
        };
        let (saved, rates) = checkpoint::agree(self.runtime(), self.take_keys(loaded.shared))?;
        self.state().rates = rates;
        for (entry, (value, state, rates)) in self.state().entries.values_mut().zip(saved) {
            entry.forget_value();
            entry.shelf.set_rates(rates);
            entry.shelf.restore(value, state)?;
        }
        Ok(true)
    }

    fn take_keys(&self, mut contents: Contents) -> Result<(Vec<SavedKey>, Rates)> {
        let mut saved = Vec::new();
        for (key, entry) in &self.state().entries {
            let (name, layout) = (key.name(), entry.shelf.layout);
            let value = contents.take(&name, layout.dtype, &[layout.len])?;
            let state = contents.take_state(&name, layout, entry.shelf.optimizer())?;
            saved.push((value, state, take_rates(&mut contents, &rates_name(&name))?));
        }
        let rates = take_rates(&mut contents, RATES)?;
        contents.finish().map(|()| (saved, rates))
    }
}
