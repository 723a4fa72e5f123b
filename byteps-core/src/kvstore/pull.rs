//! A pull that is under way, and how its value reaches the outputs.

use std::fmt;
use std::future::poll_fn;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::key::StoreKey;
use super::operands::{Outputs, lend};
use crate::store_client::stored_tensor::RowPull;
use crate::store_client::{PendingRequest, RequestBuffers};
use crate::tensor::values::Layout;
use crate::{Error, Memory, Outcome, Result, Runtime, lock};

/// Pushes that a pull has handed back, because it was dropped before it could report on them.
pub(super) type Unheard = Arc<Mutex<Vec<Arc<PendingRequest>>>>;

/// This rank's pushes of a key whose outcome the caller has yet to hear.
pub(super) struct Rounds {
    pub key: StoreKey,
    /// How many must have contributed to each.
    pub workers: usize,
    pub pushes: Vec<Arc<PendingRequest>>,
    pub is_heard: AtomicBool,
    pub unheard: Unheard,
}

impl Drop for Rounds {
    fn drop(&mut self) {
        if !*self.is_heard.get_mut() {
            lock(&self.unheard).append(&mut self.pushes);
        }
    }
}

impl Rounds {
    /// Waits for them, and also looks at the `newest`.
    pub fn check(&self, newest: Option<Outcome>) -> Result<()> {
        let outcomes = self.pushes.iter().map(|push| push.wait()).collect::<Result<Vec<_>>>()?;
        self.is_heard.store(true, Relaxed);
        if outcomes.into_iter().chain(newest).all(|outcome| outcome.contributors() >= self.workers)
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

/// A pull that goes on in the background. It gets the value as of this rank's pushes before it.
/// Dropping it cancels nothing.
#[must_use = "the value, and any error, comes from `wait`"]
pub struct Pull {
    bps: Runtime,
    pending_request: Arc<PendingRequest>,
    /// Of what comes back.
    layout: Layout,
    rows: Option<RowPull>,
    rounds: Rounds,
}

impl Pull {
    pub(super) fn whole(
        bps: &Runtime,
        pending_request: Arc<PendingRequest>,
        layout: Layout,
        rounds: Rounds,
    ) -> Self {
        Self { bps: bps.clone(), pending_request, layout, rows: None, rounds }
    }

    pub(super) fn of_rows(bps: &Runtime, rows: RowPull, rounds: Rounds) -> Self {
        let whole = Self::whole(bps, rows.pending_request.clone(), rows.layout, rounds);
        Self { rows: Some(rows), ..whole }
    }

    /// Whether [`wait`](Self::wait) would have only to copy.
    pub fn is_done(&self) -> bool {
        self.pending_request.is_done()
    }

    /// Ends when it [is done](Self::is_done), on any executor.
    pub async fn ready(&self) {
        poll_fn(|context| self.pending_request.poll(context)).await
    }

    /// The rows that it brings: those asked for, sorted and each once. A whole value has none.
    pub fn rows(&self) -> &[usize] {
        self.rows.as_ref().map_or(&[], |pull| &pull.rows.ids)
    }

    /// Blocks until the value is here, and copies it into each output. Rows fill the front of
    /// outputs that may be longer. It can be called again, as after outputs that did not fit.
    pub fn wait<'a>(&self, outputs: impl Outputs<'a>) -> Result<()> {
        let outputs = lend(outputs).map_err(|cause| self.bps.escalate(cause))?;
        check_outputs(&outputs, self.layout, self.rows.is_some()).map_err(|cause| {
            Error::input(format_args!("the pull of key {} {cause}", self.rounds.key))
        })?;
        self.deliver(outputs)
    }

    /// The outputs must have been checked.
    pub(super) fn deliver(&self, mut outputs: Vec<Memory<'_>>) -> Result<()> {
        self.rounds.check(None)?;
        let mut write =
            |bytes: &[u8]| outputs.iter_mut().try_for_each(|output| output.write(bytes));
        let written = match &self.rows {
            Some(rows) => write(rows.values()?.bytes()),
            None => match &*self.pending_request.request_buffers()? {
                RequestBuffers::Whole(values) => write(values.bytes()),
                RequestBuffers::Packets(..) => unreachable!("a whole value was pulled"),
            },
        };
        written.map_err(|cause| self.bps.escalate(cause))
    }
}

/// An error continues a sentence that starts with the call.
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
