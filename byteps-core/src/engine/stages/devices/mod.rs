//! The stages that only tensors on a device pass through, and their routes.
//!
//! Such a tensor has a *mirror* in ordinary memory, which shared memory and the network work on as
//! if it were a CPU tensor. Only the chunks that pass through the mirror take physical memory.
//! Chunks wait for other ranks there, and never in a pinned buffer, so the few pinned buffers
//! cannot cause a deadlock.
//!
//! A chunk enters a stage only when its previous stage is seen to be complete, so the streams never
//! wait for each other, and a late tensor holds up no other.

mod copies;
mod groups;
mod open;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::groups::{CollectiveGroups, CollectiveStep, local_root};
use self::open::OpenDevices;
use crate::collective::host_log::{Backend, DeviceInfo, LogEntry, Signal, Work};
use crate::compute::kernels::Weighting;
use crate::engine::operation::{Chunk, NameId};
use crate::engine::operations::Operations;
use crate::error::{Error, MEMORY_ADVICE, Result};
use crate::plan::{MemberId, Roster, Route};
use crate::shm::control_block::ControlBlock;
use crate::shm::segment::Segment;
use crate::tensor::values::{Layout, OwnedValues};
use crate::trace::stage::Stage;
use crate::trace::stage::StageEvent::{Ends, Enters, Moves, Starts};

/// What the device stages hand to the engine, for it to pass on to another stage.
pub(in crate::engine) enum Handoff {
    /// A message for the host's leader: a tensor is ready, or a chunk's result has arrived.
    Signal(Signal),
    /// A chunk to push to its owner. The tensor's copy in host memory holds this host's
    /// contribution.
    Push(Chunk),
}

/// How a tensor's chunks get off the device. If several ranks of a host take part, their leader
/// decides that.
#[derive(Clone, Copy)]
enum DevicePath {
    /// COPYD2H → PUSH → PULL → COPYH2D, for a rank that is alone on its host, or a one-sided
    /// request.
    Direct,
    /// NCCL does REDUCE and BROADCAST. The field has the weight and the number of contributors of
    /// the whole host's contribution.
    Collectives(Weighting),
    /// The whole tensor is copied to host memory and takes a CPU tensor's route. The field counts
    /// the chunks that have yet to be copied.
    Mirrored(usize),
}

/// The state of one name's GPU tensor: its copy in host memory, its device, and how its chunks get
/// off that device.
struct DeviceTensor {
    mirror: OwnedValues,
    /// The index of the tensor's device among those that this rank has used (`OpenDevices`).
    device: usize,
    path: DevicePath,
}

pub(in crate::engine) struct Devices {
    roster: Arc<Roster>,
    segment: Option<Arc<Segment>>,
    me: MemberId,
    opened: OpenDevices,
    groups: Option<CollectiveGroups>,
    tensors: FxHashMap<NameId, DeviceTensor>,
    /// The operations whose tensors the caller's GPU stream has not produced yet.
    fenced: VecDeque<NameId>,
    polls: usize,
    handoffs: VecDeque<Handoff>,
}

impl Devices {
    pub fn new(
        me: MemberId,
        roster: Arc<Roster>,
        segment: Option<Arc<Segment>>,
        nccl: bool,
    ) -> Self {
        let opened = OpenDevices::new(me, segment.is_some(), nccl);
        Self {
            roster,
            segment,
            me,
            opened,
            groups: None,
            tensors: FxHashMap::default(),
            fenced: VecDeque::new(),
            polls: 0,
            handoffs: VecDeque::new(),
        }
    }

    pub fn has_tensors(&self) -> bool {
        !self.tensors.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.groups.as_ref().is_none_or(CollectiveGroups::has_room)
    }

    /// Whether a device is at work. Nothing wakes the engine when a device finishes, so the engine
    /// must poll.
    pub fn is_busy(&self) -> bool {
        !self.fenced.is_empty()
            || self.opened.is_busy()
            || self.groups.as_ref().is_some_and(CollectiveGroups::is_busy)
    }

    pub fn poll_handoff(&mut self) -> Option<Handoff> {
        self.handoffs.pop_front()
    }

    /// Frees the host copies of device tensors that are kept for each name's next use. No operation
    /// may be under way.
    pub fn free_mirrors(&mut self) {
        self.tensors.clear();
    }

    /// Gives a new operation's device tensor a copy in host memory, still unfilled, and queues the
    /// operation until the caller's GPU stream has produced the tensor.
    pub fn start(&mut self, id: NameId, operations: &mut Operations) -> Result<()> {
        let submission = &operations[id].submission;
        let Some(on_device) = &submission.device else { return Ok(()) };
        let device = self.opened.index_of(&on_device.device);
        let bytes = on_device.bytes;
        let kept = self.tensors.remove(&id).map(|tensor| tensor.mirror);
        let layout = Layout::of_bytes(submission.signature.dtype, bytes);
        let no_memory =
            |_| Error::device(format_args!("no host memory for {bytes} bytes; {MEMORY_ADVICE}"));
        let mut mirror = match kept.filter(|mirror| mirror.layout() == layout) {
            Some(mirror) => mirror,
            None => OwnedValues::zeros(layout).map_err(no_memory)?,
        };
        operations[id].submission.set_tensor(mirror.span());
        self.tensors.insert(id, DeviceTensor { mirror, device, path: DevicePath::Direct });
        self.fenced.push_back(id);
        Ok(())
    }

    /// Passes chunks to their next stage once the GPU work that they wait for has finished: the
    /// caller's own work, NCCL calls or copies. Returns whether anything moved.
    pub fn poll(&mut self, operations: &mut Operations) -> Result<bool> {
        let mut worked = self.poll_fences(operations)?;
        while let Some(step) = self.groups.as_mut().map_or(Ok(None), CollectiveGroups::poll_step)? {
            // An aborted NCCL kernel still signals its peers, whose kernels then end normally with
            // wrong data. A rank aborts only at the end of the job, so a verdict is on its way.
            if self.control_blocks().any(ControlBlock::is_aborting) {
                return Ok(false);
            }
            self.handle_step(step, operations)?;
            worked = true;
        }
        worked |= self.opened.poll(operations)?;
        while let Some((id, part)) = self.opened.poll_copied(Stage::CopyToHost) {
            self.handle_downloaded(id, part, operations);
        }
        while let Some((id, part)) = self.opened.poll_copied(Stage::CopyToDevice) {
            self.handle_uploaded(id, part, operations);
        }
        Ok(worked)
    }

    /// Starts the operations whose tensors the caller's GPU stream has produced, which each one's
    /// `Fence` shows. Fences are usually passed in order, so each call checks the oldest, and one
    /// other fence chosen round-robin.
    fn poll_fences(&mut self, operations: &mut Operations) -> Result<bool> {
        let before = self.fenced.len();
        self.polls = self.polls.wrapping_add(1);
        for index in [0, self.polls % before.max(1)].into_iter().take(before) {
            while let Some(&id) = self.fenced.get(index) {
                let on_device = operations[id].submission.device.as_mut();
                let fence = on_device.and_then(|on_device| on_device.fence.as_mut());
                if !fence.map_or(Ok(true), |fence| fence.is_passed())? {
                    break;
                }
                self.fenced.remove(index);
                self.enter_route(id, operations)?;
            }
        }
        Ok(self.fenced.len() < before)
    }

    fn enter_route(&mut self, id: NameId, operations: &mut Operations) -> Result<()> {
        let operation = &operations[id];
        let parts = 0..operation.partition.parts();
        if operation.route != Route::Hierarchical {
            self.opened.prepare_copies(self.tensors[&id].device)?;
            operation.trace_all(parts.clone(), &[Enters(Stage::CopyToHost)]);
            return parts.into_iter().try_for_each(|part| self.download(id, part, operations));
        }
        operation.trace_all(parts, &[Enters(Stage::CoordinateReduce)]);
        let (device, has_collectives) = self.opened.describe(self.tensors[&id].device);
        let info = DeviceInfo { device, has_collectives, weighting: operation.weighting(0) };
        self.handoffs.push_back(Handoff::Signal(operation.ready(Some(info))));
        Ok(())
    }

    /// The flags and counters in shared memory (`ControlBlock`) of each of the host's ranks, in
    /// order.
    fn control_blocks(&self) -> impl Iterator<Item = &ControlBlock> {
        let size = self.roster.neighbours(self.me).len();
        self.segment
            .iter()
            .flat_map(move |segment| (0..size).map(|rank| segment.control_block(rank)))
    }

    fn set_path(&mut self, id: NameId, path: DevicePath) {
        self.tensors.entry(id).and_modify(|tensor| tensor.path = path);
    }

    /// Queues work that the leader has scheduled for a device tensor: NCCL calls, or copies to host
    /// memory if NCCL cannot be used.
    pub fn append(&mut self, id: NameId, entry: &LogEntry, operations: &Operations) -> Result<()> {
        let operation = &operations[id];
        let (work, parts) = (entry.work, entry.parts.clone());
        if work == Work::Reduce || matches!(entry.backend, Backend::Download(_)) {
            self.opened.prepare_copies(self.tensors[&id].device)?;
        }
        match entry.backend {
            Backend::SharedMemory => {}
            Backend::Download(reason) => {
                self.opened.explain(reason);
                self.set_path(id, DevicePath::Mirrored(parts.len()));
                parts.into_iter().try_for_each(|part| self.download(id, part, operations))?;
            }
            Backend::Collectives(weighting) => {
                if work == Work::Reduce {
                    self.set_path(id, DevicePath::Collectives(weighting));
                }
                operation.trace_all(parts.clone(), &[Starts(Stage::doing(work))]);
                let groups = match self.groups.take() {
                    Some(groups) => groups,
                    None => self.join()?,
                };
                let step = CollectiveStep { work, id, parts, weighting };
                self.groups.insert(groups).append(step, operation, &self.roster);
            }
        }
        Ok(())
    }

    pub fn close_group(&mut self) -> Result<()> {
        self.groups.as_mut().map_or(Ok(()), CollectiveGroups::close)
    }

    /// Runs on the leader before it schedules NCCL calls for its host. The first time, it puts the
    /// id of a new NCCL communicator in shared memory, where the other ranks find it, and joins
    /// that communicator.
    pub fn prepare_to_log(&mut self) -> Result<()> {
        if let (Some(segment), None) = (&self.segment, &self.groups) {
            segment.control_block(0).set_communicator_id(self.opened.collectives()?.new_id()?);
            self.groups = Some(self.join()?);
        }
        Ok(())
    }

    /// Joins the host's NCCL communicator.
    fn join(&mut self) -> Result<CollectiveGroups> {
        let id = self.control_blocks().next().map_or([0; 128], ControlBlock::communicator_id);
        self.opened
            .join(id, self.roster.local_index(self.me), self.control_blocks().count())
            .map(CollectiveGroups::new)
    }

    /// Finishes the chunks of `step`, whose NCCL calls have ended, or passes them to their next
    /// stage.
    fn handle_step(&mut self, step: CollectiveStep, operations: &mut Operations) -> Result<()> {
        let CollectiveStep { work, id, parts, weighting } = step;
        let operation = &operations[id];
        let host = self.roster.neighbours(self.me);
        if work != Work::Reduce {
            let last = if work == Work::Exchange { Stage::Reduce } else { Stage::Broadcast };
            operation.trace_all(parts.clone(), &[Ends(last)]);
            operations[id].result = weighting;
            operations.finish_parts(id, parts.len());
            return Ok(());
        }
        let (size, index) = (host.len(), self.roster.local_index(self.me));
        for part in parts {
            if self.roster.place(operation.position(part)).carrier(size) == index {
                operation.trace(part, &[Moves(Stage::Reduce, Stage::CopyToHost)]);
                self.download(id, part, operations)?;
            } else {
                operation.trace(part, &[Moves(Stage::Reduce, Stage::CoordinateBroadcast)]);
            }
        }
        Ok(())
    }

    /// The weight and the number of contributors of a chunk that is copied from this rank's device
    /// to host memory.
    fn contribution(&self, id: NameId, part: usize, operations: &Operations) -> Weighting {
        let operation = &operations[id];
        match (self.tensors[&id].path, operation.partition.root(part)) {
            (DevicePath::Collectives(weighting), None) => weighting,
            (DevicePath::Collectives(_), Some(_)) => {
                let contributors = local_root(operation, part, &self.roster).is_some().into();
                Weighting { contributors, ..Weighting::default() }
            }
            _ => operation.weighting(part),
        }
    }

    /// Queues a chunk's copy from the device to host memory, or passes the chunk straight on if it
    /// has no data.
    fn download(&mut self, id: NameId, part: usize, operations: &Operations) -> Result<()> {
        let operation = &operations[id];
        let device = self.tensors[&id].device;
        if self.contribution(id, part, operations).has_data() {
            let copies = self.opened.copies(device, Stage::CopyToHost)?;
            copies.push(id, part, operation.submission.priority);
        } else {
            operation.trace(part, &[Starts(Stage::CopyToHost)]);
            self.handle_downloaded(id, part, operations);
        }
        Ok(())
    }

    fn handle_downloaded(&mut self, id: NameId, part: usize, operations: &Operations) {
        let operation = &operations[id];
        if let DevicePath::Mirrored(missing) = self.tensors[&id].path {
            operation.trace(part, &[Moves(Stage::CopyToHost, Stage::CoordinateReduce)]);
            self.set_path(id, DevicePath::Mirrored(missing - 1));
            if missing == 1 {
                self.handoffs.push_back(Handoff::Signal(operation.ready(None)));
            }
        } else {
            operation.trace(part, &[Moves(Stage::CopyToHost, operation.outbound())]);
            let weighting = self.contribution(id, part, operations);
            self.handoffs.push_back(Handoff::Push(Chunk { id, part, weighting }));
        }
    }

    /// Whether the tensor's results go from PULL straight to the device, without first being
    /// broadcast through shared memory.
    pub fn uploads_when_pulled(&self, id: NameId) -> bool {
        !matches!(self.tensors[&id].path, DevicePath::Mirrored(_))
    }

    /// Queues the copy of a chunk's result from host memory to the device. A result that is there
    /// already, or has no data, is passed straight on.
    pub fn upload(&mut self, id: NameId, part: usize, operations: &mut Operations) -> Result<()> {
        let operation = &operations[id];
        let is_copy = operation.partition.root(part).is_some();
        let is_there_already = is_copy && self.contribution(id, part, operations).has_data();
        if operation.result.has_data() && !is_there_already {
            let copies = self.opened.copies(self.tensors[&id].device, Stage::CopyToDevice)?;
            copies.push(id, part, operation.submission.priority);
        } else {
            operation.trace(part, &[Starts(Stage::CopyToDevice)]);
            self.handle_uploaded(id, part, operations);
        }
        Ok(())
    }

    fn handle_uploaded(&mut self, id: NameId, part: usize, operations: &mut Operations) {
        let operation = &operations[id];
        if let DevicePath::Collectives(_) = self.tensors[&id].path {
            operation.trace(part, &[Moves(Stage::CopyToDevice, Stage::CoordinateBroadcast)]);
            let arrived = operation.arrived(part, Backend::Collectives(operation.result));
            self.handoffs.push_back(Handoff::Signal(arrived));
        } else {
            operation.trace(part, &[Ends(Stage::CopyToDevice)]);
            operations.finish_parts(id, 1);
        }
    }

    /// Stops all work at the end of the job. It returns once no device touches a tensor any more.
    pub fn stop(mut self, operations: &mut Operations) {
        // First release the GPU streams that wait for operations. Aborting NCCL, waiting for copies
        // and unpinning memory may each block behind such a stream.
        operations.drop_fences();
        if let Some(own) = self.control_blocks().nth(self.roster.local_index(self.me)) {
            own.set_aborting();
        }
        self.groups = None;
        self.opened.drain();
    }
}
