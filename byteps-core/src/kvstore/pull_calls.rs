//! The calls of a `KVStore` that only pull.

use super::operands::{Outputs, borrow_outputs};
use super::pull::{Pull, StartedItem, check_outputs};
use super::{KVStore, StoreKey, first_error};
use crate::store_client::Rows;
use crate::{Memory, Result};

impl KVStore {
    /// Copies the key's value into each output. The value includes this worker's earlier pushes, so
    /// on a synchronous store the call waits for the other workers' matching pushes.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the key has not been initialised, an output has the
    /// wrong length or type, or an earlier push was not applied because another worker's was
    /// refused.
    pub fn pull<'a>(&self, key: impl Into<StoreKey>, outputs: impl Outputs<'a>) -> Result<()> {
        self.pull_all([(key, outputs)])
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
        let mut items: Vec<_> = outputs
            .into_iter()
            .map(|(key, outputs)| self.start_pull(key.into(), outputs))
            .collect();
        self.pull_into_first_outputs(&mut items)?;
        first_error(items.into_iter().map(|item| {
            let PullItem { started, mut outputs, .. } = item?;
            match started {
                StartedItem::InBackground(pull) => pull.check_and_deliver(outputs),
                StartedItem::InFirstOutput(_) => self.copy_from_first_output(&mut outputs),
            }
        }))
    }

    /// Starts one key's blocking pull in the background, unless the value has to come from the owners
    /// and the first output is on a device. That is left to `pull_into_first_outputs`.
    fn start_pull<'a>(&self, key: StoreKey, outputs: impl Outputs<'a>) -> Result<PullItem<'a>> {
        let outputs = borrow_outputs(outputs).map_err(|cause| self.runtime().escalate(cause))?;
        let started = self.with_key(&key, |key_state| {
            let is_direct = !key_state.has_current_value()
                && !self.survives_losses()
                && check_outputs(&outputs, key_state.tensor.layout, false).is_ok()
                && outputs[0].device.is_some();
            if is_direct {
                key_state.take_rounds().map(StartedItem::InFirstOutput)
            } else {
                key_state.pull(None, self.priority).map(StartedItem::InBackground)
            }
        })?;
        Ok(PullItem { key, outputs, started })
    }

    /// Runs the pulls that go straight into their first outputs. An item that fails becomes its error,
    /// and its outputs stay as they were.
    fn pull_into_first_outputs(&self, items: &mut [Result<PullItem<'_>>]) -> Result<()> {
        for item in items.iter_mut() {
            if let Ok(PullItem { started: StartedItem::InFirstOutput(rounds), .. }) = item
                && let Err(cause) = rounds.check(None)
            {
                *item = Err(cause);
            }
        }
        let mut batch = None;
        for PullItem { key, outputs, started } in items.iter_mut().flatten() {
            if let StartedItem::InFirstOutput(_) = started {
                let batch = batch.get_or_insert_with(|| self.runtime().batch());
                let output = Ok(outputs[0].relend());
                self.with_key(key, |key_state| {
                    key_state.tensor.pull_in(batch, self.priority, output)
                })?;
            }
        }
        batch.map_or(Ok(()), |batch| batch.run().map(drop))
    }

    /// Starts a [`pull`](Self::pull).
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the key has not been initialised.
    pub fn pull_async(&self, key: impl Into<StoreKey>) -> Result<Pull> {
        self.with_key(&key.into(), |key_state| key_state.pull(None, self.priority))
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

/// One key of a blocking pull.
struct PullItem<'a> {
    key: StoreKey,
    outputs: Vec<Memory<'a>>,
    started: StartedItem,
}
