//! An asynchronous tensor of which two ranks own each chunk.
//!
//! A push goes to the second copy, and then to the first. Reads use the first, so what any rank has seen is
//! in both. A push that a loss has interrupted is not repeated, since some chunks may have it. So each chunk
//! gets each push at most once, and exactly once if the push had ended.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use super::{Gradient, HeldValue, Push, Read, SurvivingRequests};
use crate::log::warning;
use crate::plan::{Action, CopyId};
use crate::store::{StoredPiece, UpdateConfig, UpdateKind};
use crate::store_client::pending::{PendingRequest, RequestState, Resumption};
use crate::store_client::request::{PushOptions, RequestBuffers, StoreRequest};
use crate::store_client::row_packets::{ChunkOwners, RunRanges, unpack_rows};
use crate::tensor::values::OwnedValues;
use crate::{ErrorKind, Op, Outcome, Reduction, Result, Runtime, lock};

#[derive(Clone)]
pub(super) struct Paired(pub HeldValue);

/// A request in one view. For a pull of rows, `ranges` says where the answers go.
struct Attempt {
    is_push: bool,
    request: PendingRequest,
    ranges: RunRanges,
}

impl Paired {
    /// The view that runs now, in which the tensor has not been lost.
    fn view(&self) -> Result<Runtime> {
        let view = self.0.bps.running_view()?;
        self.0.with_record(|record| record.holding().map(drop))?;
        Ok(view)
    }

    fn request(&self, copy: CopyId, action: Action, options: PushOptions) -> StoreRequest<'_> {
        StoreRequest { copy: Some(copy), ..StoreRequest::new(&self.0.name.name, action, options) }
    }

    /// Starts to push to one `copy`. The push that `is_last` takes the gradient's memory, and may pull.
    fn push_to(
        &self,
        view: &Runtime,
        copy: CopyId,
        push: &mut Push,
        is_last: bool,
    ) -> Result<PendingRequest> {
        let (action, options, buffers) = match &mut push.gradient {
            Gradient::Whole(values, overflow) => {
                let values = match is_last {
                    true => std::mem::replace(values, OwnedValues::EMPTY),
                    false => values.copy()?,
                };
                let action = if is_last && push.pulls { Action::PushPull } else { Action::Push };
                let options = PushOptions::of_partial_sum(view, push.reduction, overflow)?;
                (action, options, RequestBuffers::Whole(values))
            }
            Gradient::Rows(rows, values) => {
                let owners = ChunkOwners::of_copy(self.0.layout, copy, view.view());
                let (buffers, _) = owners.pack(rows, Some(values.as_values()))?;
                (Action::PushRows, push.reduction.into(), buffers)
            }
        };
        let update_config = Some(push.update_config.clone());
        StoreRequest { update_config, ..self.request(copy, action, options) }.start(view, buffers)
    }

    fn start_read(&self, read: &Read, priority: i32) -> Result<Attempt> {
        let (view, copy) = (self.view()?, self.0.name.first_copy());
        let reduction: Reduction = Op::Sum.priority(priority);
        match read {
            &Read::Piece(piece, layout) => {
                let kind = UpdateKind::Transfer { generation: 0, piece, updates: 0 };
                let request = StoreRequest {
                    update_config: Some(UpdateConfig::new(None, kind)),
                    ..self.request(copy, Action::PullPiece, reduction.without_data().into())
                };
                let buffers = RequestBuffers::Whole(OwnedValues::zeros(layout)?);
                Ok(Attempt {
                    request: request.start(&view, buffers)?,
                    ranges: Vec::new(),
                    is_push: false,
                })
            }
            Read::Rows(rows) => {
                let owners = ChunkOwners::of_copy(self.0.layout, copy, view.view());
                let (buffers, ranges) = owners.pack(rows, None)?;
                let request = self.request(copy, Action::PullRows, reduction.into());
                Ok(Attempt { request: request.start(&view, buffers)?, ranges, is_push: false })
            }
        }
    }

    fn pending(&self, attempt: Attempt, read: Option<Read>, priority: i32) -> PendingRequest {
        let attempt = Mutex::new(Arc::new(attempt));
        let request = PairedRequest { tensor: self.clone(), attempt, read, priority };
        PendingRequest::resumable(Arc::default(), Box::new(request))
    }
}

impl SurvivingRequests for Paired {
    fn push(&self, mut push: Push) -> Result<PendingRequest> {
        let (view, first) = (self.view()?, self.0.name.first_copy());
        if let Some(second) = first.second(&view.view().roster) {
            // Requests on one name run in order, so this one has ended when the next has.
            self.push_to(&view, second, &mut push, false)?;
        }
        let request = self.push_to(&view, first, &mut push, true)?;
        let read = push.pulls.then_some(Read::Piece(StoredPiece::Value, self.0.layout));
        let attempt = Attempt { request, ranges: Vec::new(), is_push: true };
        Ok(self.pending(attempt, read, push.reduction.priority))
    }

    fn read(&self, read: Read, priority: i32) -> Result<PendingRequest> {
        Ok(self.pending(self.start_read(&read, priority)?, Some(read), priority))
    }
}

struct PairedRequest {
    tensor: Paired,
    attempt: Mutex<Arc<Attempt>>,
    /// What the request fetches. Only that part of it is repeated after a loss.
    read: Option<Read>,
    priority: i32,
}

impl PairedRequest {
    fn attempt(&self) -> Arc<Attempt> {
        lock(&self.attempt).clone()
    }

    /// Takes the answer out of an `attempt` that has succeeded.
    fn take_answer(&self, attempt: &Attempt) -> Result<RequestBuffers> {
        let buffers = std::mem::take(&mut *attempt.request.buffers()?);
        Ok(match (&self.read, buffers) {
            (Some(Read::Rows(rows)), RequestBuffers::Packets(layout, packets)) => {
                RequestBuffers::Whole(unpack_rows(&packets, &attempt.ranges, rows.layout(layout))?)
            }
            (_, buffers) => buffers,
        })
    }
}

impl Resumption for PairedRequest {
    fn is_done(&self, _: &RequestState) -> bool {
        self.attempt().request.is_done()
    }

    fn poll(&self, _: &RequestState, context: &Context<'_>) -> Poll<()> {
        self.attempt().request.poll(context)
    }

    fn finish(&self, state: &RequestState) -> Result<()> {
        while !state.has_ended() {
            let attempt = self.attempt();
            let result = attempt.request.wait();
            let mut current = lock(&self.attempt);
            // Several threads may wait, and the first to wake acts on the result.
            if state.has_ended() || !Arc::ptr_eq(&current, &attempt) {
                continue;
            }
            let is_cut = result.as_ref().is_err_and(|one| one.kind() == ErrorKind::ViewChanged);
            if is_cut && attempt.is_push {
                warning!(
                    "a change of the job's members has interrupted a push to {}; it is not sent again, so \
                     some or all of it may be missing",
                    self.tensor.0.name.name
                );
            }
            match (result, &self.read) {
                (Ok(outcome), _) => state.end(outcome, self.take_answer(&attempt)?),
                (Err(cause), _) if cause.kind() != ErrorKind::ViewChanged => return Err(cause),
                (Err(_), None) => state.end(Outcome::default(), RequestBuffers::NONE),
                (Err(_), Some(read)) => {
                    *current = Arc::new(self.tensor.start_read(read, self.priority)?);
                }
            }
        }
        Ok(())
    }
}
