//! REDUCE and BROADCAST between a host's devices: the work that the host's leader schedules becomes
//! groups of NCCL calls.

use std::collections::VecDeque;
use std::ops::Range;

use crate::collective::host_log::Work;
use crate::compute::kernels::{Combine, Weighting};
use crate::engine::operation::{NameId, Operation};
use crate::error::Result;
use crate::plan::{Roster, Rule};
use crate::tensor::device::{Collective, CollectiveKind, DeviceCommunicator};

/// The leader schedules no more chunks while this many groups of NCCL calls are under way, so that
/// an urgent chunk can still overtake.
const GROUPS_MAX: usize = 4;

/// A reduction or broadcast of consecutive chunks, which the leader has scheduled and NCCL carries
/// out.
pub(super) struct CollectiveStep {
    pub work: Work,
    pub id: NameId,
    pub parts: Range<usize>,
    /// The total weight of this `CollectiveStep`'s result, and the number of ranks whose data it
    /// holds.
    pub weighting: Weighting,
}

pub(super) struct CollectiveGroups {
    communicator: Box<dyn DeviceCommunicator>,
    /// The NCCL calls of the next group, which is launched when the leader says that the group is
    /// complete.
    open: Vec<Collective>,
    /// Every unfinished `CollectiveStep`: first those of the launched groups, then those of the
    /// group in `open`.
    steps: VecDeque<CollectiveStep>,
    /// For each launched group, its number of `CollectiveStep`s and whether it had any NCCL call.
    launched: VecDeque<(usize, bool)>,
    open_steps: usize,
    finished_steps: usize,
}

/// The index on this host of the chunk's root: in a broadcast or a gather, the one rank that has
/// the chunk's data. It is `None` for a reduction, and if the root is on another host.
pub(super) fn local_root(operation: &Operation, part: usize, roster: &Roster) -> Option<usize> {
    roster.neighbours(operation.rank).binary_search(&operation.partition.root(part)?).ok()
}

impl CollectiveGroups {
    pub fn new(communicator: Box<dyn DeviceCommunicator>) -> Self {
        Self {
            communicator,
            open: Vec::new(),
            steps: VecDeque::new(),
            launched: VecDeque::new(),
            open_steps: 0,
            finished_steps: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.launched.len() < GROUPS_MAX
    }

    pub fn is_busy(&self) -> bool {
        !self.launched.is_empty()
    }

    /// Adds the NCCL calls of `step` to the group that `close` launches next. Every rank of the
    /// host derives the same calls from the same step.
    pub fn append(&mut self, step: CollectiveStep, operation: &Operation, roster: &Roster) {
        let signature = operation.submission.signature;
        let own = operation.submission.weighting;
        let sum = |root| {
            let is_average = signature.rule.combine() == Combine::Average;
            let scale = is_average.then(|| own.weight / step.weighting.weight);
            let has_data = own.has_data();
            let sum = CollectiveKind::Sum { dtype: signature.dtype, root, scale, has_data };
            step.weighting.has_data().then_some(sum)
        };
        let mut call = |address, bytes, kind: Option<CollectiveKind>| {
            if let Some(kind) = kind
                && bytes > 0
            {
                self.open.push(Collective { address, bytes, kind });
            }
        };
        if step.work == Work::Exchange {
            let kind = match signature.rule {
                Rule::Broadcast { root } => Some(CollectiveKind::Broadcast { root: root as usize }),
                Rule::Gather => Some(CollectiveKind::Gather),
                _ => sum(None),
            };
            call(operation.address(0), operation.submission.bytes(), kind);
        } else {
            let size = roster.neighbours(operation.rank).len();
            for part in step.parts.clone() {
                let carrier = roster.place(operation.position(part)).carrier(size);
                let from = |root| CollectiveKind::Broadcast { root };
                let local_root = local_root(operation, part, roster);
                // In a broadcast or a gather, the rank that has the chunk sends it to its whole
                // host in the REDUCE stage already. So that host needs no NCCL call in BROADCAST.
                let kind = match step.work {
                    Work::Reduce if operation.partition.root(part).is_some() => {
                        local_root.map(from)
                    }
                    Work::Reduce => sum(Some(carrier)),
                    _ => (step.weighting.has_data() && local_root.is_none()).then(|| from(carrier)),
                };
                call(operation.address(part), operation.partition.range(part).len(), kind);
            }
        }
        self.steps.push_back(step);
        self.open_steps += 1;
    }

    /// Launches the NCCL calls that were appended since the last `close`, as one group.
    pub fn close(&mut self) -> Result<()> {
        let group = std::mem::take(&mut self.open);
        let steps = std::mem::take(&mut self.open_steps);
        self.launched.push_back((steps, !group.is_empty()));
        if group.is_empty() {
            return Ok(());
        }
        // SAFETY: a `Submission`'s tensor stays alive until its operation ends, and these chunks
        // reach no other stage before `poll_step` has seen the group finish. `Engine::end` drops
        // the communicator before it fails operations.
        unsafe { self.communicator.launch(group) }
    }

    /// The next `CollectiveStep` whose NCCL calls have finished.
    pub fn poll_step(&mut self) -> Result<Option<CollectiveStep>> {
        while self.finished_steps == 0 {
            match self.launched.front() {
                Some(&(steps, has_calls)) if !has_calls || self.communicator.poll_group()? => {
                    self.finished_steps = steps;
                    self.launched.pop_front();
                }
                _ => return Ok(None),
            }
        }
        self.finished_steps -= 1;
        Ok(self.steps.pop_front())
    }
}
