//! The calls that all workers make together: `init`, `barrier`, and the check that the others
//! share.
//!
//! Each begins with one small all-reduce under the same name, which says what call it is. So
//! workers that are in different calls get an error, and do not wait for each other for ever.

use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64;

use super::key_state::KeyState;
use super::operands::{Inputs, Outputs, StoreInputs, borrow_outputs};
use super::pull::{Pull, check_outputs};
use super::{KVStore, StoreKey};
use crate::store_client::{Aggregation, StalenessClocks, StoredTensor};
use crate::{Error, ErrorKind, Op, Result};

/// The name of that all-reduce. Users see it in an error or a warning, when some rank has not made
/// one of these calls.
const NAME: &str = "init_or_barrier_or_set_optimizer_or_checkpoint";

/// How long a worker waits in `init` before it tells the others not to wait for its pushes.
const UNANNOUNCED_MAX: Duration = Duration::from_millis(20);

/// A call that all workers make together. Its number is its index in [`CALL_NAMES`].
#[derive(Clone, Copy)]
pub(super) enum StoreCall {
    Init,
    Barrier,
    SetOptimizer,
    Save,
    Load,
    SetCompression,
}

const CALL_NAMES: [&str; 6] =
    ["init", "barrier", "set_optimizer", "save", "load", "set_gradient_compression"];

/// What the workers that are in one call have in common.
pub(super) struct CallAgreement {
    has_same_keys: bool,
    pub has_same_arguments: bool,
}

impl KVStore {
    /// Creates a key with worker 0's value. The others' values give only its length and type, which
    /// must be the same. Of a list per device, the first counts.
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
            check_outputs(&outputs, first.values.as_values().layout(), false).map_err(|cause| {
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
        let value = first.values.into_owned()?;
        let (tensor, init) =
            StoredTensor::create(bps, key.name(), value, state.optimizer.as_ref(), aggregation)?;
        let mut tensor = tensor.with_compression(state.compression);
        tensor.set_rates(state.rates);
        let clock = self.clocks().map(|clocks| clocks.add(bps, key.name()));
        state.keys_hash = state.keys_hash.wrapping_add(xxh3_64(key.name().as_bytes()));
        state.unconfirmed.push(key.clone());
        state.keys.insert(key.clone(), KeyState::new(key, tensor, init, clock.transpose()?));
        Ok(())
    }

    /// Compares the workers' sets of keys once for each of the last `added` keys, since other
    /// workers may add them one by one. Waiting for a key that another worker has not reached could
    /// last for ever, so this waits for the keys' values only when all workers have the same set.
    fn confirm_inits(&self, added: usize) -> Result<()> {
        let state = self.state()?;
        let newest = &state.unconfirmed[state.unconfirmed.len().saturating_sub(added)..];
        let hashes: Vec<_> = newest.iter().map(|key| xxh3_64(key.name().as_bytes())).collect();
        let mut hash = hashes.iter().fold(state.keys_hash, |sum, hash| sum.wrapping_sub(*hash));
        drop(state);
        let mut is_same = false;
        for more in hashes {
            hash = hash.wrapping_add(more);
            is_same = self.compare(StoreCall::Init, hash, 0)?.has_same_keys;
        }
        if is_same { self.wait_for_inits() } else { Ok(()) }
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

    /// Returns when this worker's pushes and pulls have ended, and then every other worker's.
    ///
    /// # Errors
    ///
    /// On a synchronous store all workers must by then have pushed each key equally often.
    /// Otherwise a round could never end, and the job ends with a
    /// [`Mismatch`](crate::ErrorKind::Mismatch) that names the key.
    /// [`Input`](crate::ErrorKind::Input) if a round was skipped because another worker's push was
    /// refused.
    pub fn barrier(&self) -> Result<()> {
        self.quiesce(StoreCall::Barrier)?;
        let rounds: Vec<_> = self.state()?.keys.values_mut().map(KeyState::take_rounds).collect();
        rounds.into_iter().try_for_each(|rounds| rounds?.check(None))
    }

    /// Waits until all workers are in `call` and this worker's requests have ended. Ends the job if
    /// synchronous workers have pushed a key unequally often.
    pub(super) fn quiesce(&self, call: StoreCall) -> Result<()> {
        let pushes = self.state()?.keys.values().map(|key_state| key_state.pushes as i64).collect();
        let pushes: Vec<i64> = if self.is_async() { Vec::new() } else { pushes };
        if self.agree_on_call(call, xxh3_64(bytemuck::cast_slice(&pushes)))?.has_same_arguments {
            return self.wait_for_own();
        }
        let mut extremes: Vec<i64> = pushes.iter().flat_map(|&count| [count, !count]).collect();
        self.runtime().push_pull("pushes", &mut extremes, Op::Max)?;
        let keys: Vec<_> = self.state()?.keys.keys().cloned().collect();
        let uneven = keys.iter().zip(extremes.chunks(2)).filter(|(_, pair)| pair[0] != !pair[1]);
        let uneven =
            uneven.map(|(key, pair)| format!("key {key} from {} to {} times", !pair[1], pair[0]));
        Err(self.disagree(format_args!(
            "are in {}, but have pushed {}; a round needs one push from each worker",
            CALL_NAMES[call as usize],
            uneven.take(8).collect::<Vec<_>>().join(", ")
        )))
    }

    /// Waits for this worker's requests on all keys that every worker has initialised.
    fn wait_for_own(&self) -> Result<()> {
        let state = self.state()?;
        let confirmed = state.keys.values().filter(|key_state| key_state.is_confirmed);
        let last: Vec<_> = confirmed.filter_map(|key_state| key_state.last.clone()).collect();
        drop(state);
        last.iter().try_for_each(|last| last.wait().map(drop))
    }

    /// Waits until all workers are in `call`, and ends the job unless they have the same keys. On
    /// an asynchronous store, their pushes have then been applied.
    pub(super) fn agree_on_call(
        &self,
        call: StoreCall,
        arguments_hash: u64,
    ) -> Result<CallAgreement> {
        let keys_hash = self.state()?.keys_hash;
        let agreement = self.compare(call, keys_hash, arguments_hash)?;
        if !agreement.has_same_keys {
            let call = CALL_NAMES[call as usize];
            return Err(
                self.disagree(format_args!("are in {call}, but have initialised different keys"))
            );
        }
        Ok(agreement)
    }

    /// Compares the workers' hashes. Ends the job if they are in different calls, or created the
    /// store with different options.
    ///
    /// Each word travels with its complement, so that a maximum gives both the greatest and the
    /// least.
    fn compare(
        &self,
        call: StoreCall,
        keys_hash: u64,
        arguments_hash: u64,
    ) -> Result<CallAgreement> {
        let options = xxh3_64(self.options().to_string().as_bytes());
        let words = [call as u64, options, keys_hash, arguments_hash]
            .map(|word| [word as i64, !word as i64]);
        let words = self.reduce_call_words(call, words)?;
        let [is_one_call, is_one_store, has_same_keys, has_same_arguments] =
            words.map(|[most, not_least]| most == !not_least);
        if !is_one_store {
            return Err(
                self.disagree("have created it with different types or bounds on staleness")
            );
        }
        if !is_one_call {
            let [one, other] = [!words[0][1], words[0][0]]
                .map(|call| CALL_NAMES.get(call as usize).unwrap_or(&"?"));
            return Err(self.disagree(format_args!(
                "are in different calls, some in {one} and some in {other}; all must make these \
                 calls in the same order"
            )));
        }
        Ok(CallAgreement { has_same_keys, has_same_arguments })
    }

    /// Returns the maximum of each word over all workers. Under a bound on staleness it also
    /// restarts the clocks, so that no other worker waits for this one's pushes meanwhile.
    fn reduce_call_words(&self, call: StoreCall, words: [[i64; 2]; 4]) -> Result<[[i64; 2]; 4]> {
        let clocks = self.clocks();
        let is_init = matches!(call, StoreCall::Init);
        let has_pushed = clocks.is_some_and(StalenessClocks::restart_unannounced);
        let announce = || clocks.map_or(Ok(()), StalenessClocks::announce);
        // Announcing every key's clock at every init would take time that grows with the square of
        // the number of keys. So an init announces nothing, unless another worker may be waiting
        // for this one's pushes.
        let mut is_unannounced = clocks.is_some() && is_init && !has_pushed;
        if !is_unannounced {
            announce()?;
        }
        if self.is_async() && !is_init {
            self.wait_for_own()?;
        }
        let all = [words.as_flattened(), &[has_pushed.into()]].concat();
        let reduction = self.runtime().push_pull_async(NAME, all, Op::Max)?;
        let since = Instant::now();
        while is_unannounced && !reduction.is_done() {
            std::thread::sleep(UNANNOUNCED_MAX / 200);
            if since.elapsed() > UNANNOUNCED_MAX {
                is_unannounced = false;
                announce()?;
            }
        }
        let (all, _) = reduction.wait()?;
        let has_any_pushed = all.last() != Some(&0);
        if is_unannounced && has_any_pushed {
            announce()?;
        }
        Ok(std::array::from_fn(|pair| [all[2 * pair], all[2 * pair + 1]]))
    }

    /// Ends the job with a mismatch. `what` continues the sentence "the workers of this store ...".
    pub(super) fn disagree(&self, what: impl std::fmt::Display) -> Error {
        let message = format!("the workers of {} {what}", self.shared.label);
        self.runtime().fail(ErrorKind::Mismatch, &message)
    }
}
