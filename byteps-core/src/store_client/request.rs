//! Actions on values that the owners keep, from which stores are built.

use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use crate::engine::{
    Callback, Completer, Completion, CompletionOwner, Extras, Packet, Progress, Submission,
};
use crate::error::{Error, Result};
use crate::lock;
use crate::plan::{Action, Rule};
use crate::runtime::batch::Batch;
use crate::runtime::calls::Call;
use crate::runtime::handle::Runtime;
use crate::runtime::op::{Outcome, Reduction};
use crate::runtime::pending::wait;
use crate::shm::arena::ArenaBlock;
use crate::store::UpdateConfig;
use crate::tensor::Span;
use crate::tensor::memory::Memory;
use crate::tensor::values::{Layout, OwnedValues};

/// What is to be done with the stored value of a name.
pub(crate) struct StoreRequest<'a> {
    pub name: &'a str,
    pub action: Action,
    pub update_config: Option<Arc<UpdateConfig>>,
    /// Gives the weight, the priority, the compression, and whether this rank has data.
    pub how: Reduction,
    /// From [`Runtime::share_overflow`], for a contribution that is a partial sum.
    pub overflow: Option<ArenaBlock>,
}

/// The memory that an errand owns.
pub(crate) enum RequestBuffers {
    Whole(OwnedValues),
    /// For a value of this layout: each packet's part, the packet, and room for the answer.
    Packets(Layout, Vec<(usize, OwnedValues, OwnedValues)>),
}

impl RequestBuffers {
    pub const NONE: Self = Self::Whole(OwnedValues::EMPTY);
}

/// An action in the background, which any number of callers may wait for.
pub(crate) struct PendingRequest {
    progress: Option<Arc<Progress>>,
    home: Arc<RequestState>,
}

struct RequestState {
    completion: Completion,
    /// Not to be looked into before the ticket is done.
    request_buffers: Mutex<RequestBuffers>,
    wakers: Mutex<Vec<Waker>>,
}

impl CompletionOwner for RequestState {
    fn completion(&self) -> &Completion {
        &self.completion
    }

    fn release(self: Arc<Self>, callbacks: &mut Vec<Callback>) {
        callbacks.extend(lock(&self.wakers).drain(..).map(Callback::Wake));
    }
}

impl PendingRequest {
    pub fn is_done(&self) -> bool {
        self.home.completion.result().is_some()
    }

    pub fn poll(&self, context: &Context<'_>) -> Poll<()> {
        let mut wakers = lock(&self.home.wakers);
        if self.is_done() {
            return Poll::Ready(());
        }
        if !wakers.iter().any(|waker| waker.will_wake(context.waker())) {
            wakers.push(context.waker().clone());
        }
        Poll::Pending
    }

    pub fn wait(&self) -> Result<Outcome> {
        wait(self.progress.as_ref(), &self.home.completion)
    }

    /// Waits, and lends the memory, which then holds the answer.
    pub fn request_buffers(&self) -> Result<MutexGuard<'_, RequestBuffers>> {
        self.wait().map(|_| lock(&self.home.request_buffers))
    }

    /// Waits, and takes the whole value that has come back.
    pub fn into_values(self) -> Result<OwnedValues> {
        Ok(match std::mem::replace(&mut *self.request_buffers()?, RequestBuffers::NONE) {
            RequestBuffers::Whole(values) => values,
            RequestBuffers::Packets(..) => OwnedValues::EMPTY,
        })
    }
}

impl Runtime {
    /// Whoever submits the result must keep the tensor borrowed until its ticket is done.
    fn prepare_order(
        &self,
        order: StoreRequest<'_>,
        memory: Result<Memory<'_>>,
    ) -> Result<Submission> {
        let StoreRequest { name, action, update_config, how, overflow } = order;
        let check = update_config
            .as_ref()
            .filter(|_| !action.is_one_sided())
            .map_or(0, |update_config| update_config.check());
        let mut call = Call::named(name, Rule::Store { action, check })?;
        (call.weighting, call.priority) = (how.weighting(name)?, how.priority);
        let extras = Some(Box::new(Extras { update_config, overflow, ..Extras::default() }));
        Ok(Submission { extras, ..self.prepare(call, memory)? })
    }

    fn prepare_pending_request(
        &self,
        order: StoreRequest<'_>,
        request_buffers: RequestBuffers,
    ) -> Result<(Submission, Arc<RequestState>)> {
        let coding = order.how.coding;
        let mut submission = self.prepare_order(order, Ok(Memory::host::<u8>(&mut [])))?;
        let (completion, wakers) = Default::default();
        let home =
            Arc::new(RequestState { completion, request_buffers: request_buffers.into(), wakers });
        let layout = match &mut *lock(&home.request_buffers) {
            RequestBuffers::Whole(values) => {
                submission.set_tensor(values.span());
                values.layout()
            }
            RequestBuffers::Packets(layout, packets) => {
                let spans = packets.iter_mut().map(|(part, out, back)| Packet {
                    part: *part,
                    out: out.span(),
                    back: back.span(),
                });
                submission.extras.get_or_insert_default().packets.extend(spans);
                *layout
            }
        };
        (submission.signature.dtype, submission.signature.bytes) =
            (layout.dtype, layout.bytes() as u64);
        submission.completer = Completer::Kept(home.clone());
        self.compress(&mut submission, coding)?;
        Ok((submission, home))
    }

    /// Puts an overflow array where the neighbours can read it, unless it is empty.
    pub(crate) fn share_overflow(&self, overflow: &[f32]) -> Result<Option<ArenaBlock>> {
        if overflow.is_empty() {
            return Ok(None);
        }
        let bytes: &[u8] = bytemuck::cast_slice(overflow);
        let lease = ArenaBlock::new(self.arena(), bytes.len()).map_err(|cause| {
            Error::input(format_args!("has no memory for the sum of its devices: {cause}"))
        })?;
        // SAFETY: no one else has the new lease, and `bytes` is borrowed.
        unsafe { lease.span().slice(0..bytes.len()).copy_from(Span::read_only(bytes)) };
        Ok(Some(lease))
    }

    /// Starts an action. Those on one name run in the order in which they were started.
    pub(crate) fn send(
        &self,
        order: StoreRequest<'_>,
        request_buffers: RequestBuffers,
    ) -> Result<PendingRequest> {
        let (submission, home) = self.prepare_pending_request(order, request_buffers)?;
        Ok(PendingRequest { progress: self.submit([submission], false)?.cloned(), home })
    }

    /// Starts an action without data when this rank shuts down.
    pub(crate) fn send_when_parting(&self, order: StoreRequest<'_>) -> Result<()> {
        self.submit_at_shutdown(self.prepare_pending_request(order, RequestBuffers::NONE)?.0);
        Ok(())
    }

    /// Where a name's first chunk lies in the stream of all tensors, once it has been used.
    pub(crate) fn position(&self, name: &str) -> Option<u64> {
        self.name_entry(name).ok()?.position.get().copied()
    }
}

impl<'a> Batch<'a> {
    /// Adds an action whose result goes to `memory`. It pushes what is there, unless `memory` is on
    /// the host and there is a `source` of the same length.
    pub(crate) fn order(
        &mut self,
        order: StoreRequest<'_>,
        source: Option<&'a [u8]>,
        memory: Result<Memory<'a>>,
    ) -> Result<()> {
        let coding = order.how.coding;
        let mut submission = self.runtime.prepare_order(order, memory)?;
        if let Some(source) = source {
            assert!(source.len() == submission.destination.len());
            submission.source = Span::read_only(source).into();
        }
        self.runtime.compress(&mut submission, coding)?;
        self.submissions.push(submission);
        Ok(())
    }
}
