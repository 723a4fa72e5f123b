//! Requests to the owners of a stored tensor, and how they become the engine's submissions.

use std::sync::Arc;

use super::pending::{PendingRequest, RequestState};
use crate::engine::{Completer, Extras, Packet, Submission};
use crate::error::{Error, Result};
use crate::lock;
use crate::plan::{Action, CopyId, Rule, WHOLE_JOB};
use crate::runtime::batch::Batch;
use crate::runtime::calls::CallArgs;
use crate::runtime::handle::Runtime;
use crate::runtime::op::{CompressionOptions, Reduction};
use crate::shm::arena::ArenaBlock;
use crate::store::UpdateConfig;
use crate::tensor::Span;
use crate::tensor::device_values::DeviceValues;
use crate::tensor::memory::Memory;
use crate::tensor::values::{Layout, OwnedValues};

/// A request that the owners perform one `Action` on the stored tensor called `name`.
pub(super) struct StoreRequest<'a> {
    pub name: &'a str,
    pub action: Action,
    pub update_config: Option<Arc<UpdateConfig>>,
    pub options: PushOptions,
    /// The copy that the request is for, if the tensor has two.
    pub copy: Option<CopyId>,
}

/// The options of one rank's push to a stored tensor.
pub(crate) struct PushOptions {
    /// The weight, the priority, the compression, and whether this rank has data.
    pub(super) reduction: Reduction,
    /// The push's overflow array, for the engine.
    overflow: Option<ArenaBlock>,
    /// The same for a tensor that survives losses, whose push may be sent in a later view.
    pub(super) kept_overflow: Vec<f32>,
}

impl From<Reduction> for PushOptions {
    fn from(reduction: Reduction) -> Self {
        Self { reduction, overflow: None, kept_overflow: Vec::new() }
    }
}

impl PushOptions {
    /// The options for pushing a sum that this rank has made itself. `overflow` is the sum's
    /// overflow array, and is copied to where the other ranks of this host can read it.
    pub(super) fn of_partial_sum(
        bps: &Runtime,
        reduction: Reduction,
        overflow: &[f32],
    ) -> Result<Self> {
        if overflow.is_empty() {
            return Ok(reduction.into());
        }
        let bytes: &[u8] = bytemuck::cast_slice(overflow);
        let block = ArenaBlock::new(bps.arena(), bytes.len()).map_err(|cause| {
            Error::input(format_args!("has no memory for the sum of its devices: {cause}"))
        })?;
        // SAFETY: `Span::copy_from` requires both spans to be alive, apart and not in use
        // elsewhere. `block` was just allocated and no one else has it, and `bytes` is borrowed for
        // the call.
        unsafe { block.span().slice(0..bytes.len()).copy_from(Span::read_only(bytes)) };
        Ok(Self { overflow: Some(block), ..reduction.into() })
    }
}

/// A buffer for a whole tensor, which holds the data to send and then the owners' answer.
pub(crate) enum ValueBuffer {
    OnHost(OwnedValues),
    /// Whoever keeps a clone of the `Arc` must leave the elements alone while the request has its own.
    OnDevice(Arc<DeviceValues>),
}

impl ValueBuffer {
    pub(super) fn layout(&self) -> Layout {
        match self {
            Self::OnHost(values) => values.layout(),
            Self::OnDevice(values) => values.layout,
        }
    }

    /// The values, for a tensor that survives losses. Those take no buffers on devices.
    pub(super) fn into_host(self) -> Result<OwnedValues> {
        match self {
            Self::OnHost(values) => Ok(values),
            Self::OnDevice(_) => Err(Error::input("is on a device, and must be on the CPU")),
        }
    }
}

impl From<OwnedValues> for ValueBuffer {
    fn from(values: OwnedValues) -> Self {
        Self::OnHost(values)
    }
}

/// The memory that a background request owns.
pub(super) enum RequestBuffers {
    /// A buffer for the whole tensor. It holds the data to send, and then the owners' answer.
    Whole(OwnedValues),
    /// The same on a device.
    WholeOnDevice(Arc<DeviceValues>),
    /// Some rows of a tensor of this length and dtype, as one sparse-row message for each owning
    /// lane.
    Packets(Layout, Vec<PacketBuffers>),
}

impl RequestBuffers {
    pub const NONE: Self = Self::Whole(OwnedValues::EMPTY);
}

impl Default for RequestBuffers {
    fn default() -> Self {
        Self::NONE
    }
}

impl From<ValueBuffer> for RequestBuffers {
    fn from(buffer: ValueBuffer) -> Self {
        match buffer {
            ValueBuffer::OnHost(values) => Self::Whole(values),
            ValueBuffer::OnDevice(values) => Self::WholeOnDevice(values),
        }
    }
}

/// A sparse-row message for one lane of an owner, and a buffer for the answer.
pub(super) struct PacketBuffers {
    /// The index of one chunk that the receiving lane owns. The message is routed as that chunk
    /// would be.
    pub part: usize,
    pub request: OwnedValues,
    pub answer: OwnedValues,
}

/// Starts a plain all-reduce of `values`, as a request.
pub(super) fn start_all_reduce(
    bps: &Runtime,
    name: &str,
    values: OwnedValues,
    reduction: Reduction,
) -> Result<PendingRequest> {
    // The compression is set up once the submission has its tensor.
    let call = CallArgs::push_pull(name, reduction.codec(CompressionOptions::NONE))?;
    let mut submission = bps.prepare(call, Ok(Memory::host::<u8>(&mut [])))?;
    let state = attach(&mut submission, RequestBuffers::Whole(values));
    bps.compress(&mut submission, reduction.codec)?;
    PendingRequest::submit(bps, submission, state)
}

impl<'n> StoreRequest<'n> {
    /// Makes a request without an update config, on a tensor that has one copy.
    pub fn new(name: &'n str, action: Action, options: PushOptions) -> Self {
        Self { name, action, update_config: None, options, copy: None }
    }

    /// Starts the request. Requests on one name run in the order in which they were started.
    pub fn start(self, bps: &Runtime, buffers: RequestBuffers) -> Result<PendingRequest> {
        let (submission, state) = self.prepare_owned(bps, buffers)?;
        PendingRequest::submit(bps, submission, state)
    }

    /// Arranges for the request, which has no data, to start when this rank shuts down.
    pub fn start_at_shutdown(self, bps: &Runtime) -> Result<()> {
        let (submission, _) = self.prepare_owned(bps, RequestBuffers::NONE)?;
        bps.submit_at_shutdown(submission);
        Ok(())
    }

    /// Adds the request to a batch, with its answer going to `destination`. It sends `source` if
    /// there is one, and otherwise what is in `destination`. With a `source`, `destination` must be
    /// CPU memory of the same length.
    pub fn add_to<'a>(
        self,
        batch: &mut Batch<'a>,
        source: Option<&'a [u8]>,
        destination: Result<Memory<'a>>,
    ) -> Result<()> {
        let codec = self.options.reduction.codec;
        let mut submission = self.prepare(batch.runtime, destination)?;
        if let Some(source) = source {
            assert!(source.len() == submission.destination.len());
            submission.source = Span::read_only(source).into();
        }
        batch.runtime.compress(&mut submission, codec)?;
        batch.submissions.push(submission);
        Ok(())
    }

    /// Builds the engine's `Submission` for this request. Whoever submits it must keep `memory`
    /// borrowed until the operation ends.
    fn prepare(self, bps: &Runtime, memory: Result<Memory<'_>>) -> Result<Submission> {
        let Self { name, action, update_config, options, copy } = self;
        let PushOptions { reduction, overflow, .. } = options;
        if bps.view().number != WHOLE_JOB {
            return Err(Error::input(
                "stored values belong to the whole job, and a group of some ranks cannot have them",
            ));
        }
        let check = match &update_config {
            Some(config) if !action.is_one_sided() => config.check(),
            _ => copy.map_or(0, CopyId::encode),
        };
        let mut call = CallArgs::named(name, Rule::Store { action, check })?;
        call.weighting = reduction.weighting(name)?;
        call.priority = reduction.priority;
        let extras = Some(Box::new(Extras { update_config, overflow, ..Extras::default() }));
        Ok(Submission { extras, ..bps.prepare(call, memory)? })
    }

    /// Builds a submission that keeps its `buffers` alive until it completes.
    fn prepare_owned(
        self,
        bps: &Runtime,
        buffers: RequestBuffers,
    ) -> Result<(Submission, Arc<RequestState>)> {
        let codec = self.options.reduction.codec;
        let mut submission = self.prepare(bps, Ok(Memory::host::<u8>(&mut [])))?;
        let state = attach(&mut submission, buffers);
        bps.compress(&mut submission, codec)?;
        Ok((submission, state))
    }
}

/// Makes a `submission` work on `buffers`, and keep them alive until it completes.
fn attach(submission: &mut Submission, buffers: RequestBuffers) -> Arc<RequestState> {
    let state = RequestState::new(buffers);
    let layout = match &mut *lock(&state.buffers) {
        RequestBuffers::Whole(values) => {
            submission.set_tensor(values.span());
            values.layout()
        }
        RequestBuffers::WholeOnDevice(values) => {
            // SAFETY: only this request may use the buffer. The submission's completer keeps it
            // alive, and `PendingRequest` reads it only once the operation has ended.
            submission.device = unsafe { values.lend() }.device;
            values.layout
        }
        RequestBuffers::Packets(layout, packets) => {
            let spans = packets.iter_mut().map(|packet| Packet {
                part: packet.part,
                out: packet.request.span(),
                back: packet.answer.span(),
            });
            submission.extras.get_or_insert_default().packets.extend(spans);
            *layout
        }
    };
    submission.signature.dtype = layout.dtype;
    submission.signature.bytes = layout.bytes() as u64;
    submission.completer = Completer::Kept(state.clone());
    state
}
