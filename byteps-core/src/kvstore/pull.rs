//! A pull that is under way, and how its value reaches the outputs.

use std::fmt;
use std::future::poll_fn;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::key::StoreKey;
use super::operands::{Outputs, borrow_outputs};
use crate::store_client::{PendingRequest, RowPull};
use crate::tensor::values::Layout;
use crate::{Error, Memory, Outcome, Result, Runtime, lock};

/// Pushes that a `Pull` was to check for a skipped update, but did not because it was dropped
/// first. The key's next pull or barrier checks them.
pub(super) type ReturnedPushes = Arc<Mutex<Vec<Arc<PendingRequest>>>>;

/// This rank's synchronous pushes of one key that must still be checked: the owners skip an update
/// if any rank's push was refused, and the program must be told.
pub(super) struct UncheckedRounds {
    pub key: StoreKey,
    /// How many ranks must have sent data for the owners to apply a push. With fewer, they skipped
    /// the update.
    pub contributors_needed: usize,
    pub pushes: Vec<Arc<PendingRequest>>,
    pub is_reported: AtomicBool,
    pub returned: ReturnedPushes,
}

impl Drop for UncheckedRounds {
    fn drop(&mut self) {
        if !*self.is_reported.get_mut() {
            lock(&self.returned).append(&mut self.pushes);
        }
    }
}

impl UncheckedRounds {
    /// Waits for the pushes, and fails if the owners skipped any of them. `newest` is the outcome
    /// of one more push to check.
    pub fn check(&self, newest: Option<Outcome>) -> Result<()> {
        let outcomes = self.pushes.iter().map(|push| push.wait()).collect::<Result<Vec<_>>>()?;
        self.is_reported.store(true, Relaxed);
        if outcomes
            .into_iter()
            .chain(newest)
            .all(|outcome| outcome.contributors() >= self.contributors_needed)
        {
            return Ok(());
        }
        Err(Error::input(format_args!(
            "a round of key {} was skipped on all workers, because another worker's push was \
             refused; its own error says why",
            self.key
        )))
    }
}

/// How one key's blocking `pull` or `pushpull` runs: in the background on a copy of the data, or in
/// place in its first output.
pub(super) enum StartedItem {
    InBackground(Pull),
    /// The request goes into a `Batch`, and works in place in the first output. The field has the
    /// key's earlier pushes, which must still be checked for a skipped update.
    InFirstOutput(UncheckedRounds),
}

/// A pull that goes on in the background. The value that it gets includes this rank's earlier
/// pushes. Dropping the `Pull` cancels nothing.
#[must_use = "the value, and any error, comes from `wait`"]
pub struct Pull {
    bps: Runtime,
    request: Arc<PendingRequest>,
    /// The length and dtype of the value, or of the rows, that the pull brings.
    layout: Layout,
    rows: Option<RowPull>,
    rounds: UncheckedRounds,
}

impl Pull {
    pub(super) fn whole(
        bps: &Runtime,
        request: Arc<PendingRequest>,
        layout: Layout,
        rounds: UncheckedRounds,
    ) -> Self {
        Self { bps: bps.clone(), request, layout, rows: None, rounds }
    }

    pub(super) fn of_rows(bps: &Runtime, rows: RowPull, rounds: UncheckedRounds) -> Self {
        let whole = Self::whole(bps, rows.request.clone(), rows.layout, rounds);
        Self { rows: Some(rows), ..whole }
    }

    /// Whether the value has arrived, so that [`wait`](Self::wait) would only copy it.
    pub fn is_done(&self) -> bool {
        self.request.is_ready()
    }

    /// Completes when the pull [is done](Self::is_done). It works on any executor.
    pub async fn ready(&self) {
        poll_fn(|context| self.request.poll(context)).await
    }

    /// The rows that the pull brings: those asked for, sorted and without repeats. It is empty for
    /// a whole value.
    pub fn rows(&self) -> &[usize] {
        self.rows.as_ref().map_or(&[], |pull| &pull.rows.ids)
    }

    /// Blocks until the value is here, and copies it into each output. In a pull of rows the
    /// outputs may be longer than needed, and the rows go at the front. The call can be repeated,
    /// for example if the outputs did not fit.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if an output has the wrong length or type, or an earlier
    /// push was not applied because another worker's was refused. If the job has ended, the error
    /// says why.
    pub fn wait<'a>(&self, outputs: impl Outputs<'a>) -> Result<()> {
        let outputs = borrow_outputs(outputs).map_err(|cause| self.bps.escalate(cause))?;
        self.check_and_deliver(outputs)
    }

    /// Does what [`wait`](Self::wait) does, with outputs that have been borrowed already.
    pub(super) fn check_and_deliver(&self, outputs: Vec<Memory<'_>>) -> Result<()> {
        check_outputs(&outputs, self.layout, self.rows.is_some()).map_err(|cause| {
            Error::input(format_args!("the pull of key {} {cause}", self.rounds.key))
        })?;
        self.deliver(outputs)
    }

    /// Waits for the value, and copies it into outputs that have passed [`check_outputs`].
    pub(super) fn deliver(&self, mut outputs: Vec<Memory<'_>>) -> Result<()> {
        self.rounds.check(None)?;
        let copier = self.bps.copier();
        let written = match &self.rows {
            Some(rows) => {
                let rows = rows.values()?;
                outputs.iter_mut().try_for_each(|output| copier.write(rows.bytes(), output))
            }
            None => self.request.with_value(|mut value| {
                outputs.iter_mut().try_for_each(|output| copier.copy(&mut value, output))
            })?,
        };
        written.map_err(|cause| self.bps.escalate(cause))
    }
}

/// Fails unless there are outputs and each has the `needed` dtype and length, or a greater length
/// with `may_be_longer`. An error's message continues a sentence that starts with the name of the
/// call.
pub(super) fn check_outputs(
    outputs: &[Memory<'_>],
    needed: Layout,
    may_be_longer: bool,
) -> Result<()> {
    let fits = |found: &Layout| {
        *found == needed || (may_be_longer && found.dtype == needed.dtype && found.len > needed.len)
    };
    match outputs.iter().map(Memory::layout).find(|found| !fits(found)) {
        Some(found) => Err(Error::input(format_args!("has an output of {found}, not {needed}"))),
        None if outputs.is_empty() => Err(Error::input("has no output")),
        None => Ok(()),
    }
}

impl fmt::Debug for Pull {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut pull = f.debug_struct("Pull");
        pull.field("key", &self.rounds.key)
            .field("is_done", &self.is_done())
            .finish_non_exhaustive()
    }
}
