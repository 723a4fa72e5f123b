//! The pushes and pulls of a `KVStore`.

use super::key_state::KeyState;
use super::local_sum::{LocalSum, sum_whole};
use super::operands::{Inputs, Outputs, StoreInputs, borrow_outputs};
use super::pull::{Pull, UncheckedRounds, check_outputs};
use super::{KVStore, StoreKey};
use crate::store_client::{PushOptions, Rows};
use crate::tensor::values::OnHost;
use crate::{Batch, Memory, Op, Result};

impl KVStore {
    /// Sums the `values`, one per device, and starts to push that sum. It copies them, and waits
    /// neither for the network nor for the other workers. On an asynchronous store, though, it
    /// waits while more than 16 pushes of the key are under way.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the key has not been initialised, or the values have
    /// the wrong length or type. On a synchronous store such an error for an initialised key makes
    /// the owners skip that update for all workers, and the other workers get an `Input` error from
    /// their next pull of the key or barrier.
    pub fn push<'a>(&self, key: impl Into<StoreKey>, values: impl Inputs<'a>) -> Result<()> {
        let inputs = StoreInputs::of(values);
        let overdue = self.with_key(&key.into(), |key_state| {
            key_state.push(inputs, false, self.priority)?;
            Ok(key_state.push_to_wait_for())
        })?;
        if let Some(push) = overdue {
            push.wait()?;
        }
        Ok(())
    }

    /// [`push`](Self::push) for a list of keys. If one is refused, the others are still pushed.
    ///
    /// # Errors
    ///
    /// The first error of any `push`.
    pub fn push_all<'a>(
        &self,
        values: impl IntoIterator<Item = (impl Into<StoreKey>, impl Inputs<'a>)>,
    ) -> Result<()> {
        first_error(values.into_iter().map(|(key, values)| self.push(key, values)))
    }

    /// Copies the key's value into each output. The value includes this worker's earlier pushes, so
    /// on a synchronous store the call waits for the other workers' matching pushes.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the key has not been initialised, an output has the
    /// wrong length or type, or an earlier push was not applied because another worker's was
    /// refused.
    pub fn pull<'a>(&self, key: impl Into<StoreKey>, outputs: impl Outputs<'a>) -> Result<()> {
        self.pull_async(key)?.wait(outputs)
    }

    /// [`pull`](Self::pull) for a list of keys, whose transfers overlap.
    ///
    /// # Errors
    ///
    /// The first error of any `pull`. The other keys are still pulled.
    pub fn pull_all<'a>(
        &self,
        outputs: impl IntoIterator<Item = (impl Into<StoreKey>, impl Outputs<'a>)>,
    ) -> Result<()> {
        let started = outputs.into_iter().map(|(key, outputs)| (self.pull_async(key), outputs));
        first_error(
            started.collect::<Vec<_>>().into_iter().map(|(pull, outputs)| pull?.wait(outputs)),
        )
    }

    /// Starts a [`pull`](Self::pull).
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the key has not been initialised.
    pub fn pull_async(&self, key: impl Into<StoreKey>) -> Result<Pull> {
        self.with_key(&key.into(), |key_state| key_state.pull(None, self.priority))
    }

    /// A [`push`](Self::push) and then a [`pull`](Self::pull), in one round trip and with fewer
    /// copies. With [`InPlace`](super::InPlace) as the `values`, the outputs are pushed.
    ///
    /// # Errors
    ///
    /// Those of `push` and `pull`. If the outputs do not fit, the push is refused too. If another
    /// worker's push is refused, the outputs may be overwritten with the key's unchanged value.
    pub fn pushpull<'a, 'b>(
        &self,
        key: impl Into<StoreKey>,
        values: impl Inputs<'a>,
        outputs: impl Outputs<'b>,
    ) -> Result<()> {
        self.pushpull_all([(key, values, outputs)])
    }

    /// [`pushpull`](Self::pushpull) for a list of keys, whose transfers overlap.
    ///
    /// # Errors
    ///
    /// The first error of any `pushpull`. The other keys are still done.
    pub fn pushpull_all<'a, 'b>(
        &self,
        all_keys: impl IntoIterator<Item = (impl Into<StoreKey>, impl Inputs<'a>, impl Outputs<'b>)>,
    ) -> Result<()> {
        let mut items: Vec<_> = all_keys
            .into_iter()
            .map(|(key, values, outputs)| {
                PushPullItem::new(key.into(), StoreInputs::of(values), outputs)
            })
            .collect();
        let mut keys: Vec<_> = items.iter().map(|item| &item.key).collect();
        keys.sort_unstable();
        // A request that works in place in its output starts only when the batch runs, after all
        // other requests. That would reorder the requests on a key that is listed twice, so in that
        // case all requests work on copies.
        let may_use_outputs = keys.windows(2).all(|pair| pair[0] != pair[1]);
        let mut batch = self.runtime().batch();
        let mut started = Vec::new();
        for item in &mut items {
            started.push(self.start_item(item, may_use_outputs.then_some(&mut batch)));
        }
        let mut outcomes = batch.run()?.into_iter();
        first_error(items.into_iter().zip(started).map(|(item, started)| match started? {
            StartedItem::InBackground(pull) => pull.deliver(item.outputs),
            StartedItem::InFirstOutput(rounds) => {
                let outcome = outcomes.next();
                self.copy_from_first_output(item)?;
                rounds.check(outcome)
            }
        }))
    }

    /// Finishes a `pushpull` whose result arrived directly in its first output, by copying the
    /// result to the other outputs.
    fn copy_from_first_output(&self, mut item: PushPullItem<'_, '_>) -> Result<()> {
        // Another thread may have pulled the key before the batch ran. Later pulls must not reuse
        // that older value.
        self.with_key(&item.key, |key_state| {
            key_state.invalidate_value();
            Ok(())
        })?;
        let (first, others) = item.outputs.split_at_mut(1);
        let value = first[0].read()?;
        let bytes = value.as_values().as_bytes();
        let copied = others.iter_mut().try_for_each(|output| output.write(bytes));
        copied.map_err(|cause| self.runtime().escalate(cause))
    }

    /// Starts one key's `pushpull`. If it can, it adds the request to `batch`, with the first
    /// output as the request's buffer. Otherwise the request runs in the background, on a copy of
    /// the data.
    fn start_item<'a>(
        &self,
        item: &'a mut PushPullItem<'_, '_>,
        batch: Option<&mut Batch<'a>>,
    ) -> Result<StartedItem> {
        let PushPullItem { key, inputs, outputs, source } = item;
        let mut inputs = std::mem::take(inputs);
        let priority = self.priority;
        self.with_key(key, |key_state| {
            if let Err(cause) = check_outputs(outputs, key_state.tensor.layout, false) {
                inputs.failure.get_or_insert(cause);
            }
            let is_on_host = outputs.first_mut().is_some_and(|first| first.on_host().is_some());
            let batch =
                batch.filter(|_| is_on_host && !inputs.has_rows && inputs.failure.is_none());
            let is_in_place = inputs.is_in_place && inputs.by_device.is_empty() && !inputs.has_rows;
            let is_summed = is_in_place && outputs.len() == 1 && batch.is_some();
            if is_in_place && !is_summed {
                inputs.is_in_place = false;
                for output in outputs.iter_mut() {
                    inputs.add(output.read().and_then(OnHost::into_owned).map(OnHost::Owned));
                }
            }
            let Some(batch) = batch else {
                let pushed = key_state.push(inputs, true, priority)?;
                return key_state.pull(pushed, priority).map(StartedItem::InBackground);
            };
            let inputs = (!is_summed).then_some(inputs);
            let options = sum_into(key_state, inputs, &mut outputs[0], source, priority)
                .map_err(|cause| key_state.refuse_push(cause, false))?;
            key_state.count_push()?;
            key_state.invalidate_value();
            let source = source.as_ref().map(|source| source.as_values().as_bytes());
            key_state.tensor.push_pull_in(batch, options, source, Ok(outputs[0].relend()))?;
            Ok(StartedItem::InFirstOutput(key_state.take_rounds()?))
        })
    }

    /// Starts a [`pushpull`](Self::pushpull). It waits only when a [`push`](Self::push) would.
    ///
    /// # Errors
    ///
    /// As for `push`.
    pub fn pushpull_async<'a>(
        &self,
        key: impl Into<StoreKey>,
        values: impl Inputs<'a>,
    ) -> Result<Pull> {
        let inputs = StoreInputs::of(values);
        let (pull, overdue) = self.with_key(&key.into(), |key_state| {
            let pushed = key_state.push(inputs, true, self.priority)?;
            Ok((key_state.pull(pushed, self.priority)?, key_state.push_to_wait_for()))
        })?;
        if let Some(push) = overdue {
            push.wait()?;
        }
        Ok(pull)
    }

    /// Pulls some rows of a value, taken as rows of `row_len` elements. Returns the `rows` sorted
    /// and without repeats, and puts their elements in that order at the front of each output.
    ///
    /// # Errors
    ///
    /// As for [`pull`](Self::pull), and [`Input`](crate::ErrorKind::Input) if `row_len` does not
    /// divide the value's length or a row is out of range.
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
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the key has not been initialised, `row_len` does not
    /// divide the value's length, or a row is out of range.
    pub fn row_sparse_pull_async(
        &self,
        key: impl Into<StoreKey>,
        rows: &[usize],
        row_len: usize,
    ) -> Result<Pull> {
        self.with_key(&key.into(), |key_state| {
            let pull = Rows::new(rows.into(), row_len, key_state.tensor.layout)
                .and_then(|rows| key_state.tensor.pull_rows(rows, self.priority))
                .map_err(|cause| key_state.prefix_error("row_sparse_pull", cause))?;
            key_state.record_request(pull.request.clone(), false);
            Ok(Pull::of_rows(self.runtime(), pull, key_state.take_rounds()?))
        })
    }
}

/// The inputs and outputs of one key in a `pushpull`.
struct PushPullItem<'a, 'b> {
    key: StoreKey,
    inputs: StoreInputs<'a>,
    outputs: Vec<Memory<'b>>,
    /// The input, if there is only one and it is pushed straight from its own memory. Several
    /// inputs are summed into the first output instead.
    source: Option<OnHost<'a>>,
}

impl<'a, 'b> PushPullItem<'a, 'b> {
    fn new(key: StoreKey, mut inputs: StoreInputs<'a>, outputs: impl Outputs<'b>) -> Self {
        let outputs = borrow_outputs(outputs).unwrap_or_else(|cause| {
            inputs.failure = Some(cause);
            Vec::new()
        });
        Self { key, inputs, outputs, source: None }
    }
}

/// How one key's `pushpull` runs: in the background on a copy of the data, or in place in its first
/// output.
enum StartedItem {
    InBackground(Pull),
    /// The request is in the `Batch`, and works in place in the first output. The field has the
    /// key's earlier pushes, which must still be checked for a skipped update.
    InFirstOutput(UncheckedRounds),
}

/// Sums the `inputs` into `output`, which is in CPU memory, and returns the options for pushing the
/// sum. Without `inputs`, `output` already holds the sum. A single input is moved to `source`
/// instead, which spares a copy.
fn sum_into<'a>(
    key_state: &KeyState,
    inputs: Option<StoreInputs<'a>>,
    output: &mut Memory<'_>,
    source: &mut Option<OnHost<'a>>,
    priority: i32,
) -> Result<PushOptions> {
    key_state.check_settings()?;
    let layout = key_state.tensor.layout;
    let mut overflow = Vec::new();
    if let Some(inputs) = inputs
        && let LocalSum::Whole(mut values) = LocalSum::new(inputs, layout)?
    {
        if values.len() == 1 {
            *source = values.pop().map(|only| only.values);
        } else {
            overflow = sum_whole(&values, layout.dtype, output.on_host().unwrap_or_default());
        }
    }
    PushOptions::of_partial_sum(key_state.tensor.runtime(), Op::Sum.priority(priority), &overflow)
}

/// Runs the iterator to its end, since the other workers wait for every key, and returns the first
/// error.
fn first_error(results: impl Iterator<Item = Result<()>>) -> Result<()> {
    results.reduce(Result::and).unwrap_or(Ok(()))
}
