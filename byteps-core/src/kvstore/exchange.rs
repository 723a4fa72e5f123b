//! Pushes and pulls.

use super::key_state::Entry;
use super::local_sum::{Summand, sum_whole};
use super::operands::{Given, Inputs, Outputs, lend};
use super::pull::{Pull, Rounds, check_outputs};
use super::{KVStore, StoreKey};
use crate::shm::arena::ArenaBlock;
use crate::store_client::StoreRequest;
use crate::store_client::rows::Rows;
use crate::tensor::values::OnHost;
use crate::{Batch, Memory, Op, Result};

impl KVStore {
    /// Sums the `values`, one per device, and starts to push that. It copies them, and waits neither
    /// for the link nor for the other workers; but on an asynchronous store, at most 16 pushes of a
    /// key are under way.
    ///
    /// Values of the wrong length or type are an [`Input`](crate::ErrorKind::Input) error. On a
    /// synchronous store the round is then skipped, and the other workers get such an error from
    /// their next pull of the key or barrier.
    pub fn push<'a>(&self, key: impl Into<StoreKey>, values: impl Inputs<'a>) -> Result<()> {
        let given = Given::of(values);
        let overdue = self.with_entry(&key.into(), |entry| {
            entry.push(given, false, self.priority).map(|_| entry.overdue_push())
        })?;
        overdue.map_or(Ok(()), |push| push.wait().map(drop))
    }

    /// [`push`](Self::push) for a list of keys. If one is refused, the others are still pushed.
    pub fn push_all<'a>(
        &self,
        values: impl IntoIterator<Item = (impl Into<StoreKey>, impl Inputs<'a>)>,
    ) -> Result<()> {
        all(values.into_iter().map(|(key, values)| self.push(key, values)))
    }

    /// Copies the key's value into each output. It includes this worker's earlier pushes, so on a
    /// synchronous store this waits for their rounds.
    pub fn pull<'a>(&self, key: impl Into<StoreKey>, outputs: impl Outputs<'a>) -> Result<()> {
        self.pull_async(key)?.wait(outputs)
    }

    /// [`pull`](Self::pull) for a list of keys, which overlap.
    pub fn pull_all<'a>(
        &self,
        outputs: impl IntoIterator<Item = (impl Into<StoreKey>, impl Outputs<'a>)>,
    ) -> Result<()> {
        let started = outputs.into_iter().map(|(key, outputs)| (self.pull_async(key), outputs));
        all(started.collect::<Vec<_>>().into_iter().map(|(pull, outputs)| pull?.wait(outputs)))
    }

    /// Starts a [`pull`](Self::pull).
    pub fn pull_async(&self, key: impl Into<StoreKey>) -> Result<Pull> {
        self.with_entry(&key.into(), |entry| entry.pull(None, self.priority))
    }

    /// A [`push`](Self::push) and then a [`pull`](Self::pull), in one trip and with fewer copies.
    /// With [`InPlace`](super::InPlace) as the `values`, the outputs are pushed.
    ///
    /// Outputs that do not fit refuse the push. If another worker's is refused, the outputs may be
    /// overwritten with the key's unchanged value.
    pub fn pushpull<'a, 'b>(
        &self,
        key: impl Into<StoreKey>,
        values: impl Inputs<'a>,
        outputs: impl Outputs<'b>,
    ) -> Result<()> {
        self.pushpull_all([(key, values, outputs)])
    }

    /// [`pushpull`](Self::pushpull) for a list of keys, which overlap. If one is refused, the others
    /// are still done.
    pub fn pushpull_all<'a, 'b>(
        &self,
        all_keys: impl IntoIterator<Item = (impl Into<StoreKey>, impl Inputs<'a>, impl Outputs<'b>)>,
    ) -> Result<()> {
        let mut trips: Vec<_> = all_keys
            .into_iter()
            .map(|(key, values, outputs)| Trip::new(key.into(), Given::of(values), outputs))
            .collect();
        let mut keys: Vec<_> = trips.iter().map(|trip| &trip.key).collect();
        keys.sort_unstable();
        // Operations in the outputs start last, which would change the order on a key that repeats.
        let may_use_outputs = keys.windows(2).all(|pair| pair[0] != pair[1]);
        let mut batch = self.runtime().batch();
        let mut started = Vec::new();
        for trip in &mut trips {
            started.push(self.start_trip(trip, may_use_outputs.then_some(&mut batch)));
        }
        let mut outcomes = batch.run()?.into_iter();
        all(trips.into_iter().zip(started).map(|(Trip { key, mut outputs, .. }, started)| {
            match started? {
                Started::InBackground(pull) => pull.deliver(outputs),
                Started::InFirstOutput(rounds) => {
                    let outcome = outcomes.next();
                    // Another thread may have pulled meanwhile.
                    self.with_entry(&key, |entry| {
                        entry.forget_value();
                        Ok(())
                    })?;
                    let (first, others) = outputs.split_at_mut(1);
                    let value = first[0].read()?;
                    let copied =
                        others.iter_mut().try_for_each(|o| o.write(value.as_values().as_bytes()));
                    copied.map_err(|cause| self.runtime().escalate(cause))?;
                    rounds.check(outcome)
                }
            }
        }))
    }

    fn start_trip<'a>(
        &self,
        trip: &'a mut Trip<'_, '_>,
        batch: Option<&mut Batch<'a>>,
    ) -> Result<Started> {
        let Trip { key, given, outputs, source } = trip;
        let (mut given, priority) = (std::mem::take(given), self.priority);
        self.with_entry(key, |entry| {
            if let (Err(cause), None) =
                (check_outputs(outputs, entry.stored_tensor.layout, false), &given.failure)
            {
                given.failure = Some(cause);
            }
            let is_on_host = outputs.first_mut().is_some_and(|first| first.on_host().is_some());
            let batch = batch.filter(|_| is_on_host && !given.has_rows && given.failure.is_none());
            let is_in_place = given.is_in_place && given.pieces.is_empty() && !given.has_rows;
            let is_summed = is_in_place && outputs.len() == 1 && batch.is_some();
            if is_in_place && !is_summed {
                given.is_in_place = false;
                for output in outputs.iter_mut() {
                    given.add(output.read().and_then(OnHost::into_owned).map(OnHost::Owned));
                }
            }
            let Some(batch) = batch else {
                let pushed = entry.push(given, true, priority)?;
                return entry.pull(pushed, priority).map(Started::InBackground);
            };
            let overflow;
            (*source, overflow) = sum_into(entry, (!is_summed).then_some(given), &mut outputs[0])
                .map_err(|cause| entry.refuse_push(cause, false))?;
            let action = entry.begin_push(true)?;
            entry.forget_value();
            batch.order(
                StoreRequest {
                    overflow,
                    ..entry.stored_tensor.order(action, Op::Sum.priority(priority))
                },
                source.as_ref().map(|source| source.as_values().as_bytes()),
                Ok(outputs[0].relend()),
            )?;
            Ok(Started::InFirstOutput(entry.take_rounds()?))
        })
    }

    /// Starts a [`pushpull`](Self::pushpull). It waits only when a [`push`](Self::push) would.
    pub fn pushpull_async<'a>(
        &self,
        key: impl Into<StoreKey>,
        values: impl Inputs<'a>,
    ) -> Result<Pull> {
        let given = Given::of(values);
        let (pull, overdue) = self.with_entry(&key.into(), |entry| {
            let pushed = entry.push(given, true, self.priority)?;
            Ok((entry.pull(pushed, self.priority)?, entry.overdue_push()))
        })?;
        overdue.map(|push| push.wait()).transpose().map(|_| pull)
    }

    /// Pulls some rows of a value, taken as rows of `row_len` elements. Returns the `rows` sorted and
    /// each once, and puts their elements in that order at the front of each output.
    pub fn row_sparse_pull<'a>(
        &self,
        key: impl Into<StoreKey>,
        rows: &[usize],
        row_len: usize,
        outputs: impl Outputs<'a>,
    ) -> Result<Vec<usize>> {
        let pull = self.row_sparse_pull_async(key, rows, row_len)?;
        pull.wait(outputs).map(|()| pull.rows().to_vec())
    }

    /// Starts a [`row_sparse_pull`](Self::row_sparse_pull).
    pub fn row_sparse_pull_async(
        &self,
        key: impl Into<StoreKey>,
        rows: &[usize],
        row_len: usize,
    ) -> Result<Pull> {
        self.with_entry(&key.into(), |entry| {
            let pull = Rows::new(rows.into(), row_len, entry.stored_tensor.layout)
                .and_then(|rows| entry.stored_tensor.pull_rows(rows, self.priority))
                .map_err(|cause| entry.refusal("row_sparse_pull", cause))?;
            entry.note(pull.pending_request.clone(), false);
            Ok(Pull::of_rows(self.runtime(), pull, entry.take_rounds()?))
        })
    }
}

/// One key of a `pushpull`.
struct Trip<'a, 'b> {
    key: StoreKey,
    given: Given<'a>,
    outputs: Vec<Memory<'b>>,
    /// The only value, while it is pushed from where it lies.
    source: Option<OnHost<'a>>,
}

impl<'a, 'b> Trip<'a, 'b> {
    fn new(key: StoreKey, mut given: Given<'a>, outputs: impl Outputs<'b>) -> Self {
        let outputs =
            lend(outputs).map_err(|cause| given.failure = Some(cause)).unwrap_or_default();
        Self { key, given, outputs, source: None }
    }
}

enum Started {
    InBackground(Pull),
    /// The batch works there. These are the pushes before it.
    InFirstOutput(Rounds),
}

/// Leaves the sum in the output, which is on the host; without `given` it is there already. One value
/// alone is returned instead, which spares a pass over it. Also returns the sum's overflow array, if any.
fn sum_into<'a>(
    entry: &Entry,
    given: Option<Given<'a>>,
    output: &mut Memory<'_>,
) -> Result<(Option<OnHost<'a>>, Option<ArenaBlock>)> {
    entry.check_settings()?;
    let (layout, sum) = (entry.stored_tensor.layout, output.on_host().unwrap_or_default());
    match given.map(|given| Summand::new(given, layout)).transpose()? {
        Some(Summand::Whole(mut pieces)) if pieces.len() == 1 => {
            Ok((pieces.pop().map(|only| only.values), None))
        }
        Some(Summand::Whole(pieces)) => {
            let overflow = sum_whole(&pieces, layout.dtype, sum);
            Ok((None, entry.stored_tensor.runtime().share_overflow(&overflow)?))
        }
        _ => Ok((None, None)),
    }
}

/// Goes through all, since other workers count on each, and returns the first error.
fn all(results: impl Iterator<Item = Result<()>>) -> Result<()> {
    results.reduce(Result::and).unwrap_or(Ok(()))
}
