//! REDUCE and BROADCAST between a host's devices: log entries become groups of collectives.

use std::collections::VecDeque;
use std::ops::Range;

use crate::collective::host_log::Work;
use crate::compute::kernels::{Combine, Weighting};
use crate::engine::operation::{NameId, Operation};
use crate::error::Result;
use crate::plan::{Roster, Rule};
use crate::tensor::device::{Collective, CollectiveKind, DeviceCommunicator};

/// The leader logs no more while this many groups are under way, so that priority still decides.
const GROUPS_MAX: usize = 4;

/// A log entry that collectives carry out.
pub(super) struct CollectiveStep {
    pub work: Work,
    pub id: NameId,
    pub parts: Range<usize>,
    /// The weight and the contributors of the step's result.
    pub weighting: Weighting,
}

pub(super) struct CollectiveGroups {
    communicator: Box<dyn DeviceCommunicator>,
    /// The calls of the group that the log has not closed yet.
    open: Vec<Collective>,
    /// Every step that is not finished: those of `launched`, then those of `open`.
    steps: VecDeque<CollectiveStep>,
    /// For each closed group, its number of steps and whether it had any call.
    launched: VecDeque<(usize, bool)>,
    open_steps: usize,
    finished_steps: usize,
}

/// The index on `rank`'s host of the chunk's root, if it has one there.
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

    /// Adds a step's collectives to the open group. Every rank of the host derives the same calls
    /// from the same step.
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
                // A root gives its chunk to its whole host at once, so nothing comes back there.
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

    /// Launches the open group.
    pub fn close(&mut self) -> Result<()> {
        let group = std::mem::take(&mut self.open);
        let steps = std::mem::take(&mut self.open_steps);
        self.launched.push_back((steps, !group.is_empty()));
        if group.is_empty() {
            return Ok(());
        }
        // SAFETY: the chunks belong to running operations, and move on only through `poll_step`.
        // The engine drops the communicator before it fails operations.
        unsafe { self.communicator.launch(group) }
    }

    /// The next step that has finished.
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
