//! The devices whose tensors a rank has been given. It touches no other, and makes streams, buffers
//! and a communicator only when they are first needed.

use std::sync::Arc;

use super::copies::Copies;
use crate::collective::host_log::FallbackReason;
use crate::engine::operation::NameId;
use crate::engine::operations::Operations;
use crate::error::{Error, Result};
use crate::log::{self, Text};
use crate::tensor::device::{Collectives, CommunicatorId, Device, DeviceCommunicator};
use crate::trace::stage::Stage;

struct Open {
    device: Arc<dyn Device>,
    id: u64,
    /// To the host, and to the device.
    copies: [Option<Copies>; 2],
}

#[derive(Default)]
pub(super) struct Opened {
    rank: usize,
    has_neighbours: bool,
    may_use_collectives: bool,
    devices: Vec<Open>,
    /// A rank has one communicator, on the first of its devices that can have one.
    collecting: Option<usize>,
    explained: Vec<FallbackReason>,
    has_warned: bool,
}

fn direction(stage: Stage) -> usize {
    matches!(stage, Stage::CopyToDevice).into()
}

impl Opened {
    pub fn new(rank: usize, has_neighbours: bool, may_use_collectives: bool) -> Self {
        Self { rank, has_neighbours, may_use_collectives, ..Self::default() }
    }

    pub fn index_of(&mut self, device: &Arc<dyn Device>) -> usize {
        if let Some(index) = self.devices.iter().position(|open| open.id == device.id()) {
            return index;
        }
        let index = self.devices.len();
        let library = match self.collecting {
            _ if !self.has_neighbours => "it is alone on its host, and needs no NCCL".into(),
            _ if !self.may_use_collectives => "NCCL is turned off (BYTEPS_NCCL)".into(),
            Some(_) => "it uses NCCL on an earlier device only".into(),
            None => device.collectives().map_or_else(
                |error| error.to_string(),
                |library| {
                    self.collecting = Some(index);
                    format!("it has {}", library.name())
                },
            ),
        };
        log::info!(
            "rank {} has tensors on {}; {}",
            self.rank,
            Text(&device.name()),
            Text(&library)
        );
        self.devices.push(Open { device: device.clone(), id: device.id(), copies: [None, None] });
        index
    }

    /// The device's id, and whether it can take part in collectives.
    pub fn offer(&self, index: usize) -> (u64, bool) {
        (self.devices[index].id, self.collecting == Some(index))
    }

    pub fn explain(&mut self, obstacle: FallbackReason) {
        if !self.explained.contains(&obstacle) {
            self.explained.push(obstacle);
            let why = match obstacle {
                FallbackReason::Rule => {
                    "for min, max and averages of integers, which NCCL does differently"
                }
                FallbackReason::NoLibrary => "because not every rank of its host has NCCL",
                FallbackReason::SharedDevice => "because ranks share a GPU",
            };
            log::info!(
                "rank {} copies tensors to the host and uses shared memory {why}",
                self.rank
            );
        }
    }

    pub fn collectives(&self) -> Result<&dyn Collectives> {
        let index = self.collecting.ok_or_else(|| Error::device("no device has collectives"))?;
        self.devices[index].device.collectives()
    }

    pub fn join(
        &self,
        id: CommunicatorId,
        index: usize,
        size: usize,
    ) -> Result<Box<dyn DeviceCommunicator>> {
        let library = self.collectives()?;
        log::info!(
            "rank {} sums with {} between the {size} GPUs of its host",
            self.rank,
            library.name()
        );
        library.join(id, index, size)
    }

    /// For a route that may copy. A later use of the name may hold a stream, and must then find
    /// everything in place, even if this one happens to need no copy.
    pub fn prepare_copies(&mut self, index: usize) -> Result<()> {
        [Stage::CopyToHost, Stage::CopyToDevice]
            .into_iter()
            .try_for_each(|stage| self.copies(index, stage).map(drop))
    }

    pub fn copies(&mut self, index: usize, stage: Stage) -> Result<&mut Copies> {
        let Open { device, copies, .. } = &mut self.devices[index];
        match &mut copies[direction(stage)] {
            Some(copies) => Ok(copies),
            vacant => {
                let copies = vacant.insert(Copies::new(stage, device.clone())?);
                if let Some(refusal) = &copies.refusal
                    && !std::mem::replace(&mut self.has_warned, true)
                {
                    let (rank, refusal) = (self.rank, Text(refusal));
                    log::warning!(
                        "rank {rank} cannot pin host memory, so copies use pageable memory and are slower: {refusal}"
                    );
                }
                Ok(copies)
            }
        }
    }

    fn all_copies(&mut self) -> impl Iterator<Item = &mut Copies> {
        self.devices.iter_mut().flat_map(|open| open.copies.iter_mut().flatten())
    }

    pub fn is_busy(&self) -> bool {
        self.devices.iter().flat_map(|open| open.copies.iter().flatten()).any(Copies::is_busy)
    }

    pub fn poll(&mut self, operations: &Operations) -> Result<bool> {
        self.all_copies().try_fold(false, |worked, copies| Ok(copies.poll(operations)? | worked))
    }

    pub fn poll_copied(&mut self, stage: Stage) -> Option<(NameId, usize)> {
        self.devices
            .iter_mut()
            .find_map(|open| open.copies[direction(stage)].as_mut()?.poll_copied())
    }

    /// Waits for the copies under way, and says how much was copied in all.
    pub fn drain(&mut self) {
        self.all_copies().for_each(Copies::drain);
        for Open { device, copies, .. } in &self.devices {
            let [down, up] = copies.each_ref().map(|copies| copies.as_ref().map_or(0, |c| c.bytes));
            log::info!(
                "rank {} copied {down} bytes from {} and {up} to it",
                self.rank,
                Text(&device.name())
            );
        }
    }
}
