//! A synchronous tensor of which every rank has a copy, with the optimizer's state.
//!
//! A rank's requests wait in a queue, and take effect on its copy in order. After a loss, every rank gets
//! the copy that has had the most rounds. It then ends its pushes of those rounds, and sends its later ones
//! again. So each round counts once, and on all ranks.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use super::round::Round;
use super::{Gradient, HeldValue, Push, Read, SurvivingRequests, end_job_if_lost};
use crate::compute::kernels::Weighting;
use crate::runtime::{SurvivingValue, ValueName, ViewFollower};
use crate::store::StoredPiece;
use crate::store_client::pending::{PendingRequest, RequestState, Resumption};
use crate::store_client::request::RequestBuffers;
use crate::tensor::values::{Layout, OwnedValues};
use crate::{ErrorKind, Outcome, Result, Runtime, lock};

#[derive(Clone)]
pub(super) struct Mirrored {
    value: HeldValue,
    queue: Arc<Mutex<Queue>>,
}

/// This rank's requests that have not taken effect.
struct Queue {
    name: ValueName,
    layout: Layout,
    /// Whether a round needs data from every rank, and waits while the job has too few.
    needs_all_ranks: bool,
    requests: VecDeque<Queued>,
}

struct Queued {
    round: Option<Round>,
    /// What the request fetches, after any round.
    read: Option<Read>,
    state: Arc<RequestState>,
}

/// What the oldest request waits for.
enum Awaited {
    Nothing,
    Operation(Arc<PendingRequest>),
    Joiners,
}

impl Queue {
    fn rounds(&mut self) -> impl DoubleEndedIterator<Item = &mut Round> {
        self.requests.iter_mut().filter_map(|request| request.round.as_mut())
    }

    fn may_send_in(&self, view: &Runtime) -> bool {
        !(self.needs_all_ranks && view.has_too_few_ranks())
    }

    /// Ends the oldest requests, as far as that needs no wait.
    fn advance(&mut self, view: &Runtime) -> Result<Awaited> {
        let Some(record) = view.surviving_value(&self.name) else { return Ok(Awaited::Nothing) };
        let value = &mut *lock(&record);
        while let Some(Queued { round, .. }) = self.requests.front() {
            let rounds = value.holding()?.version.rounds;
            if let Some(round) = round.as_ref().filter(|round| round.number > rounds) {
                if !round.is_sent() {
                    return Ok(Awaited::Joiners);
                }
                if let Some(operation) = round.unfinished() {
                    return Ok(Awaited::Operation(operation));
                }
                round.apply(view, value, self.needs_all_ranks)?;
            }
            if let Some(request) = self.requests.pop_front() {
                request.end(value)?;
            }
        }
        Ok(Awaited::Nothing)
    }
}

impl Queued {
    /// Gives the request its answer from this rank's copy. A push that was applied has one contributor.
    fn end(self, value: &mut SurvivingValue) -> Result<()> {
        let layout = value.layout;
        let holding = value.holding()?;
        let mut chunks = lock(&holding.chunks);
        let spare = self.round.and_then(|round| match round.push.gradient {
            Gradient::Whole(values, _) => Some(values),
            Gradient::Rows(..) => None,
        });
        let answer = match self.read {
            None => OwnedValues::EMPTY,
            Some(Read::Piece(piece, layout)) => {
                let mut answer = spare.map_or_else(|| OwnedValues::zeros(layout), Ok)?;
                chunks.read(0, piece, answer.bytes_mut())?;
                answer
            }
            Some(Read::Rows(rows)) => rows.take_from(chunks.elements(0)?, layout)?,
        };
        let contributors = u32::from(!holding.version.was_skipped);
        let weighting = Weighting { contributors, ..Weighting::default() };
        self.state.end(Outcome { weighting, sender: None }, RequestBuffers::Whole(answer));
        Ok(())
    }
}

impl ViewFollower for Mutex<Queue> {
    fn leave_view(&self, next: &Runtime) -> Result<()> {
        let mut queue = lock(self);
        queue.advance(next)?;
        queue.rounds().for_each(Round::leave_view);
        Ok(())
    }

    fn enter_view(&self, view: &Runtime) -> Result<()> {
        let mut queue = lock(self);
        queue.advance(view)?;
        if queue.may_send_in(view) {
            let (name, layout) = (queue.name.clone(), queue.layout);
            queue.rounds().try_for_each(|round| round.send(view, &name, layout))?;
        }
        Ok(())
    }

    fn finish_pushes(&self, job: &Runtime) -> Result<()> {
        let last = lock(self).requests.back().map(|request| request.state.clone());
        last.map_or(Ok(()), |last| finish(job, self, &last))
    }
}

/// [`Queue::advance`] in the present view. A failure ends the job, since the copies would differ.
fn advance(job: &Runtime, queue: &Mutex<Queue>) -> Result<(Runtime, Awaited)> {
    let (view, mut queue) = job.lock_in_view(queue)?;
    let awaited = queue.advance(&view);
    drop(queue);
    match awaited {
        Ok(awaited) => Ok((view, awaited)),
        Err(cause) if cause.kind() == ErrorKind::Input => {
            Err(view.abort(&format!("cannot update a stored value: {cause}")))
        }
        Err(cause) => Err(end_job_if_lost(job, cause)),
    }
}

/// Blocks until a `request` of the `queue` has ended, or the job has.
fn finish(job: &Runtime, queue: &Mutex<Queue>, request: &RequestState) -> Result<()> {
    loop {
        match advance(job, queue)? {
            _ if request.has_ended() => return Ok(()),
            (view, Awaited::Operation(operation)) => match operation.wait() {
                Err(cause) if cause.kind() == ErrorKind::ViewChanged => drop(view.next_view()?),
                result => drop(result?),
            },
            (view, Awaited::Joiners) => drop(view.view_with_enough_ranks()?),
            (view, Awaited::Nothing) => return Err(view.abort("a store has lost a request")),
        }
    }
}

impl Mirrored {
    pub fn new(value: HeldValue, needs_all_ranks: bool) -> Self {
        let queue = Arc::new(Mutex::new(Queue {
            name: value.name.clone(),
            layout: value.layout,
            needs_all_ranks,
            requests: VecDeque::new(),
        }));
        value.bps.add_follower(queue.clone());
        Self { value, queue }
    }

    /// Queues a request that makes a `push`, or a `read`, or both.
    fn submit(&self, push: Option<Push>, read: Option<Read>) -> Result<PendingRequest> {
        self.advance()?;
        let (view, mut queue) = self.value.bps.lock_in_view(&self.queue)?;
        let mut round = None;
        if let Some(push) = push {
            let ended = lock(&*self.value.record()?).holding()?.version.rounds;
            let last = queue.rounds().next_back().map_or(ended, |round| round.number);
            let new = round.insert(Round::new(last + 1, push));
            if queue.may_send_in(&view) {
                new.send(&view, &self.value.name, self.value.layout)?;
            }
        }
        let state = Arc::<RequestState>::default();
        queue.requests.push_back(Queued { round, read, state: state.clone() });
        Ok(PendingRequest::resumable(state, Box::new(self.clone())))
    }

    fn advance(&self) -> Result<(Runtime, Awaited)> {
        advance(&self.value.bps, &self.queue)
    }
}

impl SurvivingRequests for Mirrored {
    fn push(&self, push: Push) -> Result<PendingRequest> {
        let read = push.pulls.then_some(Read::Piece(StoredPiece::Value, self.value.layout));
        self.submit(Some(push), read)
    }

    fn read(&self, read: Read, _priority: i32) -> Result<PendingRequest> {
        self.submit(None, Some(read))
    }
}

/// Whether an `operation` has ended with an error that ends the job.
fn has_verdict(operation: &PendingRequest) -> bool {
    operation.is_done() && operation.wait().is_err_and(|one| one.kind() != ErrorKind::ViewChanged)
}

impl Resumption for Mirrored {
    fn is_done(&self, state: &RequestState) -> bool {
        match self.advance() {
            Ok((_, Awaited::Operation(operation))) => state.has_ended() || has_verdict(&operation),
            Ok(_) => state.has_ended(),
            Err(_) => true,
        }
    }

    fn poll(&self, state: &RequestState, context: &Context<'_>) -> Poll<()> {
        // Only `finish` can wait for a view or for joiners, so those cases count as ready.
        while let Ok((_, Awaited::Operation(operation))) = self.advance()
            && !state.has_ended()
        {
            if operation.poll(context).is_pending() {
                return Poll::Pending;
            }
            if operation.wait().is_err() {
                break;
            }
        }
        Poll::Ready(())
    }

    fn finish(&self, state: &RequestState) -> Result<()> {
        finish(&self.value.bps, &self.queue, state)
    }
}
