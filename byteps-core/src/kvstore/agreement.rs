//! The barrier, and the check that all workers are in the same call.
//!
//! Every call that all workers make together begins with one small all-reduce under the same name,
//! which says what call it is. So workers that are in different calls get an error, and do not wait
//! for each other for ever.

use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64;

use super::KVStore;
use super::key_state::KeyState;
use crate::store_client::StalenessClocks;
use crate::{Error, ErrorKind, Op, Result};

/// The name of the all-reduce that checks that all workers of a store are in the same collective
/// call, such as `init` or `barrier`. Users see this name in an error or a warning, when some
/// worker has not made the call that the others are in.
const NAME: &str = "init_or_barrier_or_set_optimizer_or_checkpoint";

/// Under a bound on staleness, how long a worker may wait in `init` for the other workers before it
/// tells the owners to hold no one back for this worker's pushes.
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

/// Whether all workers in one `StoreCall` have initialised the same keys, and have given the same
/// arguments.
pub(super) struct CallAgreement {
    pub has_same_keys: bool,
    pub has_same_arguments: bool,
}

impl KVStore {
    /// Waits until all workers have called `barrier`, and this worker's pushes and pulls have
    /// ended. A pull after the barrier sees every worker's pushes from before it, except asynchronous ones
    /// that the loss of a process has interrupted.
    ///
    /// # Errors
    ///
    /// On a synchronous store all workers must by then have pushed each key equally often.
    /// Otherwise some push would wait for ever, and the job ends with a
    /// [`Mismatch`](crate::ErrorKind::Mismatch) that names the key.
    /// [`Input`](crate::ErrorKind::Input) if a push was not applied because another worker's push
    /// was refused.
    pub fn barrier(&self) -> Result<()> {
        self.quiesce(StoreCall::Barrier)?;
        let rounds: Vec<_> = self.state()?.keys.values_mut().map(KeyState::take_rounds).collect();
        rounds.into_iter().try_for_each(|rounds| rounds?.check(None))
    }

    /// Waits until all workers are in `call` and this worker's pushes and pulls have ended. On a
    /// synchronous store, ends the job if some worker has pushed a key more often than another.
    pub(super) fn quiesce(&self, call: StoreCall) -> Result<()> {
        if self.is_behind_others() {
            return Ok(());
        }
        loop {
            self.commit(|kv| kv.agree_on_pushes(call))?;
            let committed = self.runtime().committed_rounds();
            self.wait_for_own()?;
            // If a push has taken in a joiner, then the joiner has yet to begin this call.
            if self.runtime().committed_rounds() == committed {
                return Ok(());
            }
        }
    }

    fn agree_on_pushes(&self, call: StoreCall) -> Result<()> {
        let pushes = self.state()?.keys.values().map(|key_state| key_state.pushes as i64).collect();
        let pushes: Vec<i64> = if self.is_async() { Vec::new() } else { pushes };
        if self.agree_on_call(call, xxh3_64(bytemuck::cast_slice(&pushes)))?.has_same_arguments {
            return Ok(());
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

    /// Waits until this worker's pushes and pulls have ended, on the keys that every worker is
    /// known to have initialised.
    pub(super) fn wait_for_own(&self) -> Result<()> {
        let state = self.state()?;
        let confirmed = state.keys.values().filter(|key_state| key_state.is_confirmed);
        let last: Vec<_> = confirmed.filter_map(|key_state| key_state.last.clone()).collect();
        drop(state);
        last.iter().try_for_each(|last| last.wait().map(drop))
    }

    /// Waits until all workers are in `call`, and returns whether they gave the same `arguments_hash`.
    pub(super) fn agree_on_setting(&self, call: StoreCall, arguments_hash: u64) -> Result<bool> {
        Ok(self.is_behind_others()
            || self.commit(|kv| kv.agree_on_call(call, arguments_hash))?.has_same_arguments)
    }

    /// Waits until all workers are in `call`, and ends the job unless they have the same keys. The
    /// result says whether they gave the same `arguments_hash`. On an asynchronous store, all their
    /// earlier pushes have then been applied.
    fn agree_on_call(&self, call: StoreCall, arguments_hash: u64) -> Result<CallAgreement> {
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

    /// Finds out whether all workers give the same `keys_hash` and `arguments_hash`. Ends the job
    /// if they are in different calls, or created the store with different options.
    ///
    /// Each number travels with its bitwise complement, so that one all-reduce with `Op::Max` gives
    /// both its greatest and its least value.
    pub(super) fn compare(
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

    /// Returns the maximum of each number in `words` over all workers. Under a bound on staleness
    /// it also restarts this worker's counts of pushes, so that no other worker waits for this
    /// one's pushes meanwhile.
    fn reduce_call_words(&self, call: StoreCall, words: [[i64; 2]; 4]) -> Result<[[i64; 2]; 4]> {
        let clocks = self.clocks();
        let is_init = matches!(call, StoreCall::Init);
        let has_pushed = clocks.map_or(Ok(false), StalenessClocks::restart_unannounced)?;
        let announce = || clocks.map_or(Ok(()), StalenessClocks::announce);
        // Under a bound on staleness, telling the owners every key's count of pushes at every
        // `init` would take time that grows with the square of the number of keys. So an `init`
        // tells them nothing, unless another worker may be held back for this worker's pushes.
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
