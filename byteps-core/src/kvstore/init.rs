//! Creates the keys of a `KVStore`, and finds out when every worker has created the same keys.

use xxhash_rust::xxh3::xxh3_64;

use super::agreement::StoreCall;
use super::device_buffers::DeviceBuffers;
use super::key_state::KeyState;
use super::operands::{InputValues, Inputs, Outputs, StoreInputs, borrow_outputs};
use super::pull::{Pull, check_outputs};
use super::{KVStore, StoreKey};
use crate::store_client::{Aggregation, StoredTensor, ValueBuffer};
use crate::tensor::copier::Copier;
use crate::{Error, Result};

impl KVStore {
    /// Creates a key with worker 0's value. The others' values give only its length and type, which
    /// must be the same. If `value` is a list with one value per device, only the first is used.
    ///
    /// Workers may initialise keys in different orders. A key can be used once all of them have
    /// initialised the same set.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the key exists already, or the value is missing or
    /// only some rows. [`Mismatch`](crate::ErrorKind::Mismatch), which ends the job, if the
    /// workers' lengths or types differ or another worker is in a different call.
    pub fn init<'a>(&self, key: impl Into<StoreKey>, value: impl Inputs<'a>) -> Result<()> {
        self.init_all([(key, value)])
    }

    /// [`init`](Self::init) for a list of keys, whose transfers overlap.
    ///
    /// # Errors
    ///
    /// As for `init`. It stops at the first key that is refused.
    pub fn init_all<'a>(
        &self,
        values: impl IntoIterator<Item = (impl Into<StoreKey>, impl Inputs<'a>)>,
    ) -> Result<()> {
        let mut added = 0;
        let result = values.into_iter().try_for_each(|(key, value)| {
            self.add_key(key.into(), StoreInputs::of(value))?;
            added += 1;
            Ok(())
        });
        self.confirm_inits(added).and(result)
    }

    /// An [`init`](Self::init) that also gives worker 0's value to the `outputs`. Workers must
    /// broadcast their keys in the same order.
    ///
    /// # Errors
    ///
    /// As for `init`, and [`Input`](crate::ErrorKind::Input) if an output does not have the value's
    /// length and type.
    pub fn broadcast<'a, 'b>(
        &self,
        key: impl Into<StoreKey>,
        value: impl Inputs<'a>,
        outputs: impl Outputs<'b>,
    ) -> Result<()> {
        let key = key.into();
        let inputs = StoreInputs::of(value);
        let outputs = borrow_outputs(outputs).map_err(|cause| self.runtime().escalate(cause))?;
        if let Some(first) = inputs.by_device.first() {
            check_outputs(&outputs, first.values.layout(), false).map_err(|cause| {
                Error::input(format_args!("the broadcast of key {key} {cause}"))
            })?;
        }
        self.add_key(key.clone(), inputs)?;
        self.confirm_inits(1)?;
        let pull: Pull =
            self.with_key(&key, |key_state| key_state.pull(key_state.last.clone(), 0))?;
        pull.deliver(outputs)
    }

    fn add_key(&self, key: StoreKey, inputs: StoreInputs<'_>) -> Result<()> {
        let bps = self.runtime();
        let mut state = self.state()?;
        let refuse = |why| Err(Error::input(format_args!("the init of key {key} {why}")));
        if let Some(cause) = inputs.failure {
            drop(state);
            return Err(bps.escalate(cause));
        }
        if state.keys.contains_key(&key) {
            return refuse("is refused: the key exists already");
        }
        let Some(first) = inputs.by_device.into_iter().next().filter(|_| !inputs.has_rows) else {
            return refuse("needs the whole value");
        };
        let aggregation =
            if self.is_async() { Aggregation::Asynchronous } else { Aggregation::SumOfAll };
        let mut buffers = DeviceBuffers::new(self.works_on_devices());
        let value = match copy_of(first.values, &mut buffers, bps.copier()) {
            Ok(value) => value,
            Err(cause) => {
                drop(state);
                return Err(bps.escalate(cause));
            }
        };
        let (tensor, init) =
            StoredTensor::create(bps, key.name(), value, state.optimizer.as_ref(), aggregation)?;
        let mut tensor = tensor.with_compression(state.compression);
        tensor.set_rates(state.rates);
        let clock = self.clocks().map(|clocks| clocks.add(bps, &key.name()));
        let mut key_state = KeyState::new(key.clone(), tensor, init, clock.transpose()?, buffers);
        if self.is_behind_others() {
            key_state.pushes = key_state.tensor.rounds_before_joining()?;
            key_state.invalidate_value();
            key_state.is_confirmed = true;
        } else {
            state.unconfirmed.push(key.clone());
        }
        state.keys_hash = state.keys_hash.wrapping_add(xxh3_64(key.name().as_bytes()));
        state.keys.insert(key, key_state);
        Ok(())
    }

    /// Makes the keys usable if all workers have initialised the same set, once their initial
    /// values are stored. Otherwise it does not wait for those values, which could take for ever.
    /// It compares the workers' sets once for each of the last `added` keys, since other workers
    /// may add those keys in separate calls.
    fn confirm_inits(&self, added: usize) -> Result<()> {
        let state = self.state()?;
        let newest = &state.unconfirmed[state.unconfirmed.len().saturating_sub(added)..];
        let hashes: Vec<_> = newest.iter().map(|key| xxh3_64(key.name().as_bytes())).collect();
        let mut hash = hashes.iter().fold(state.keys_hash, |sum, hash| sum.wrapping_sub(*hash));
        drop(state);
        let mut is_same = false;
        for (at, more) in hashes.iter().enumerate() {
            hash = hash.wrapping_add(*more);
            is_same = self.commit(|kv| kv.compare(StoreCall::Init, hash, 0))?.has_same_keys;
            if is_same && self.survives_losses() {
                self.share_first_values(hashes.len() - 1 - at)?;
            }
        }
        if is_same { self.wait_for_inits() } else { Ok(()) }
    }

    /// In a store that survives losses, stores worker 0's values of the unconfirmed keys, and confirms
    /// those. It leaves out the `newest` keys, which other workers may not have yet.
    fn share_first_values(&self, newest: usize) -> Result<()> {
        let mut state = self.state()?;
        let count = state.unconfirmed.len().saturating_sub(newest);
        let mut keys = Vec::from_iter(state.unconfirmed.drain(..count));
        drop(state);
        keys.sort_unstable();
        let shared = self.commit(|kv| {
            let state = kv.state()?;
            let share = |key| {
                let KeyState { tensor, last, .. } = state.keys.get(key)?;
                Some(tensor.share(kv.runtime(), last.as_ref()?))
            };
            keys.iter().filter_map(share).collect::<Result<Vec<_>>>()
        })?;
        for (key, init) in keys.iter().zip(shared) {
            if let Some(key_state) = self.state()?.keys.get_mut(key) {
                key_state.record_request(init, true);
                key_state.is_confirmed = true;
            }
        }
        Ok(())
    }

    fn wait_for_inits(&self) -> Result<()> {
        let unconfirmed = std::mem::take(&mut self.state()?.unconfirmed);
        for key in unconfirmed {
            let init = self.state()?.keys.get(&key).and_then(|key_state| key_state.last.clone());
            if let Some(init) = init {
                init.wait()?;
            }
            if let Some(key_state) = self.state()?.keys.get_mut(&key) {
                key_state.is_confirmed = true;
            }
        }
        Ok(())
    }
}

/// Copies a key's first value: into one of its `buffers` if it can, and otherwise to CPU memory. An
/// `init` cannot work on the caller's tensor, since it may return before the value is stored.
fn copy_of(
    mut value: InputValues<'_>,
    buffers: &mut DeviceBuffers,
    copier: &Copier,
) -> Result<ValueBuffer> {
    if let InputValues::Lent(memory) = &mut value
        && let Some(copy) = buffers.copy_of(memory, copier)?
    {
        return Ok(ValueBuffer::OnDevice(copy));
    }
    Ok(value.into_host(copier)?.into_owned()?.into())
}
