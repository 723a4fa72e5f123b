//! The calls that all workers make together.
//!
//! Each begins with one small operation under the same name, which says what call it is. So workers
//! that are in different calls get a verdict, and do not wait for each other.

use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64;

use super::key_state::Entry;
use super::operands::{Given, Inputs, Outputs, lend};
use super::pull::{Pull, check_outputs};
use super::{KVStore, StoreKey};
use crate::store_client::{Clocks, StoredTensor};
use crate::{Error, ErrorKind, Op, Result};

/// Users see it in a verdict or a warning, when some rank has not made one of these calls.
const NAME: &str = "init_or_barrier_or_set_optimizer_or_checkpoint";

/// How long a worker waits in `init` before it tells the others not to wait for its pushes.
const QUIET_MAX: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub(super) enum Call {
    Init,
    Barrier,
    SetOptimizer,
    Save,
    Load,
    SetCompression,
}

const CALLS: [&str; 6] =
    ["init", "barrier", "set_optimizer", "save", "load", "set_gradient_compression"];

/// What is the same on all workers.
pub(super) struct Agreement {
    keys: bool,
    pub detail: bool,
}

impl KVStore {
    /// Creates a key with worker 0's value. The others' values give only its length and type, which
    /// must be the same. Of a list per device, the first counts.
    ///
    /// Workers may initialise keys in different orders. A key can be used once all of them have
    /// initialised the same set.
    pub fn init<'a>(&self, key: impl Into<StoreKey>, value: impl Inputs<'a>) -> Result<()> {
        self.init_all([(key, value)])
    }

    /// [`init`](Self::init) for a list of keys, which overlap. It stops at one that is refused.
    pub fn init_all<'a>(
        &self,
        values: impl IntoIterator<Item = (impl Into<StoreKey>, impl Inputs<'a>)>,
    ) -> Result<()> {
        let mut added = 0;
        let result = values.into_iter().try_for_each(|(key, value)| {
            self.add_key(key.into(), Given::of(value)).map(|()| added += 1)
        });
        self.settle(added).and(result)
    }

    /// An [`init`](Self::init) that also gives worker 0's value to the `outputs`. Workers must
    /// broadcast their keys in the same order.
    pub fn broadcast<'a, 'b>(
        &self,
        key: impl Into<StoreKey>,
        value: impl Inputs<'a>,
        outputs: impl Outputs<'b>,
    ) -> Result<()> {
        let (key, given) = (key.into(), Given::of(value));
        let outputs = lend(outputs).map_err(|cause| self.runtime().escalate(cause))?;
        if let Some(first) = given.pieces.first() {
            check_outputs(&outputs, first.values.as_values().layout(), false).map_err(|cause| {
                Error::input(format_args!("the broadcast of key {key} {cause}"))
            })?;
        }
        self.add_key(key.clone(), given)?;
        self.settle(1)?;
        let pull: Pull = self.with_entry(&key, |entry| entry.pull(entry.last.clone(), 0))?;
        pull.deliver(outputs)
    }

    fn add_key(&self, key: StoreKey, given: Given<'_>) -> Result<()> {
        let (bps, mut state) = (self.runtime(), self.state()?);
        let refuse = |why| Err(Error::input(format_args!("the init of key {key} {why}")));
        if let Some(cause) = given.failure {
            drop(state);
            return Err(bps.escalate(cause));
        }
        if state.entries.contains_key(&key) {
            return refuse("is refused: the key exists already");
        }
        let Some(first) = given.pieces.into_iter().next().filter(|_| !given.has_rows) else {
            return refuse("needs the whole value");
        };
        let mut stored_tensor = StoredTensor::new(
            bps,
            key.name(),
            first.values.into_owned()?,
            state.optimizer.as_ref(),
        )?;
        stored_tensor.0.set_rates(state.rates);
        stored_tensor.0.compression = state.compression;
        let clock = self.clocks().map(|clocks| clocks.add(bps, key.name()));
        let workers = (!self.is_async()).then(|| bps.size());
        state.keys_hash = state.keys_hash.wrapping_add(xxh3_64(key.name().as_bytes()));
        state.unsettled.push(key.clone());
        state
            .entries
            .insert(key.clone(), Entry::new(key, stored_tensor, clock.transpose()?, workers));
        Ok(())
    }

    /// Meets once for each of the last `added` keys, since other workers may add them one by one.
    /// Waiting for a key that another worker has not come to could last for ever, so keys are waited
    /// for only when all have the same.
    fn settle(&self, added: usize) -> Result<()> {
        let (mut hash, hashes) = {
            let state = self.state()?;
            let newest = &state.unsettled[state.unsettled.len().saturating_sub(added)..];
            let hashes: Vec<_> = newest.iter().map(|key| xxh3_64(key.name().as_bytes())).collect();
            (hashes.iter().fold(state.keys_hash, |sum, hash| sum.wrapping_sub(*hash)), hashes)
        };
        let mut is_same = false;
        for more in hashes {
            hash = hash.wrapping_add(more);
            is_same = self.compare(Call::Init, [hash, 0])?.keys;
        }
        if is_same { self.wait_for_inits() } else { Ok(()) }
    }

    fn wait_for_inits(&self) -> Result<()> {
        let unsettled = std::mem::take(&mut self.state()?.unsettled);
        for key in unsettled {
            let init = self.state()?.entries.get(&key).and_then(|entry| entry.last.clone());
            init.map(|init| init.wait()).transpose()?;
            self.state()?.entries.entry(key).and_modify(|entry| entry.is_settled = true);
        }
        Ok(())
    }

    /// Returns when this worker's pushes and pulls have ended, and then every other worker's.
    ///
    /// On a synchronous store all workers must by then have pushed each key equally often.
    /// Otherwise a round could never end, and they get a verdict that names the key.
    pub fn barrier(&self) -> Result<()> {
        self.come_to_rest(Call::Barrier)?;
        let rounds: Vec<_> = self.state()?.entries.values_mut().map(Entry::take_rounds).collect();
        rounds.into_iter().try_for_each(|rounds| rounds?.check(None))
    }

    /// A barrier that is part of `call`.
    pub(super) fn come_to_rest(&self, call: Call) -> Result<()> {
        let pushes = self.state()?.entries.values().map(|entry| entry.pushes as i64).collect();
        let pushes: Vec<i64> = if self.is_async() { Vec::new() } else { pushes };
        if self.meet(call, xxh3_64(bytemuck::cast_slice(&pushes)))?.detail {
            return self.wait_for_own();
        }
        let (bps, mut extremes) =
            (self.runtime(), Vec::from_iter(pushes.iter().flat_map(|&n| [n, !n])));
        bps.push_pull("pushes", &mut extremes, Op::Max)?;
        let keys: Vec<_> = self.state()?.entries.keys().cloned().collect();
        let uneven = keys.iter().zip(extremes.chunks(2)).filter(|(_, pair)| pair[0] != !pair[1]);
        let uneven =
            uneven.map(|(key, pair)| format!("key {key} from {} to {} times", !pair[1], pair[0]));
        Err(self.disagree(format_args!(
            "are in {}, but have pushed {}; a round needs one push from each worker",
            CALLS[call as usize],
            uneven.take(8).collect::<Vec<_>>().join(", ")
        )))
    }

    fn wait_for_own(&self) -> Result<()> {
        let state = self.state()?;
        let settled = state.entries.values().filter(|entry| entry.is_settled);
        let last: Vec<_> = settled.filter_map(|entry| entry.last.clone()).collect();
        drop(state);
        last.iter().try_for_each(|last| last.wait().map(drop))
    }

    /// Waits until all workers are in `call`, with the same keys. On an asynchronous store, their
    /// pushes have then been applied.
    pub(super) fn meet(&self, call: Call, detail: u64) -> Result<Agreement> {
        let keys_hash = self.state()?.keys_hash;
        let agreement = self.compare(call, [keys_hash, detail])?;
        if !agreement.keys {
            let call = CALLS[call as usize];
            return Err(
                self.disagree(format_args!("are in {call}, but have initialised different keys"))
            );
        }
        Ok(agreement)
    }

    fn compare(&self, call: Call, [keys, detail]: [u64; 2]) -> Result<Agreement> {
        let options = xxh3_64(self.options().to_string().as_bytes());
        let words = [call as u64, options, keys, detail].map(|word| [word as i64, !word as i64]);
        let words = self.greatest(call, words)?;
        let [is_one_call, is_one_store, keys, detail] =
            words.map(|[most, not_least]| most == !not_least);
        if !is_one_store {
            return Err(
                self.disagree("have created it with different types or bounds on staleness")
            );
        }
        if !is_one_call {
            let [one, other] =
                [!words[0][1], words[0][0]].map(|call| CALLS.get(call as usize).unwrap_or(&"?"));
            return Err(self.disagree(format_args!(
                "are in different calls, some in {one} and some in {other}; all must make these \
                 calls in the same order"
            )));
        }
        Ok(Agreement { keys, detail })
    }

    /// The meeting itself. Returns the greatest of each word.
    fn greatest(&self, call: Call, words: [[i64; 2]; 4]) -> Result<[[i64; 2]; 4]> {
        let (clocks, is_init) = (self.clocks(), matches!(call, Call::Init));
        let has_pushed = clocks.is_some_and(Clocks::meet_quietly);
        let announce = || clocks.map_or(Ok(()), Clocks::announce);
        // With a word for every key at every init, a store would start with the square of their
        // number. So a worker keeps quiet there, unless another may be waiting for its pushes.
        let mut is_quiet = clocks.is_some() && is_init && !has_pushed;
        if !is_quiet {
            announce()?;
        }
        if self.is_async() && !is_init {
            self.wait_for_own()?;
        }
        let all = [words.as_flattened(), &[has_pushed.into()]].concat();
        let (meeting, since) =
            (self.runtime().push_pull_async(NAME, all, Op::Max)?, Instant::now());
        while is_quiet && !meeting.is_done() {
            std::thread::sleep(QUIET_MAX / 200);
            if since.elapsed() > QUIET_MAX {
                is_quiet = false;
                announce()?;
            }
        }
        let (all, _) = meeting.wait()?;
        if is_quiet && all[8] != 0 {
            announce()?;
        }
        Ok(std::array::from_fn(|pair| [all[2 * pair], all[2 * pair + 1]]))
    }

    /// Ends the job. `what` continues a sentence that starts with the workers.
    pub(super) fn disagree(&self, what: impl std::fmt::Display) -> Error {
        let message = format!("the workers of {} {what}", self.shared.label);
        self.runtime().fail(ErrorKind::Mismatch, &message)
    }
}
