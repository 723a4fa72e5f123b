//! The per-device state of a rank, for each GPU on which it has been given a tensor. A rank touches
//! no other GPU, and makes streams, pinned buffers and an NCCL communicator only when they are
//! first needed.

use std::sync::Arc;

use super::copies::Copies;
use crate::collective::host_log::FallbackReason;
use crate::engine::operation::NameId;
use crate::engine::operations::Operations;
use crate::error::{Error, Result};
use crate::log::{self, Text};
use crate::tensor::device::{Collectives, CommunicatorId, Device, DeviceCommunicator};
use crate::trace::stage::Stage;

struct OpenDevice {
    device: Arc<dyn Device>,
    id: u64,
    /// The device's copy queues: one for each direction that has been set up.
    copies: Vec<Copies>,
}

#[derive(Default)]
pub(super) struct OpenDevices {
    rank: usize,
    has_neighbours: bool,
    may_use_collectives: bool,
    devices: Vec<OpenDevice>,
    /// The index of the device that has this rank's one NCCL communicator: the first device on
    /// which NCCL is available.
    with_collectives: Option<usize>,
    /// The reasons for not using NCCL that were already logged, so that each is logged once.
    explained: Vec<FallbackReason>,
    has_warned: bool,
}

impl OpenDevices {
    pub fn new(rank: usize, has_neighbours: bool, may_use_collectives: bool) -> Self {
        Self { rank, has_neighbours, may_use_collectives, ..Self::default() }
    }

    /// The index of `device` among the devices that this rank has used. A new device is added and
    /// logged.
    pub fn index_of(&mut self, device: &Arc<dyn Device>) -> usize {
        if let Some(index) = self.devices.iter().position(|open| open.id == device.id()) {
            return index;
        }
        let index = self.devices.len();
        let library = match self.with_collectives {
            _ if !self.has_neighbours => "it is alone on its host, and needs no NCCL".into(),
            _ if !self.may_use_collectives => "NCCL is turned off (BYTEPS_NCCL)".into(),
            Some(_) => "it uses NCCL on an earlier device only".into(),
            None => device.collectives().map_or_else(
                |error| error.to_string(),
                |library| {
                    self.with_collectives = Some(index);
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
        self.devices.push(OpenDevice {
            device: device.clone(),
            id: device.id(),
            copies: Vec::new(),
        });
        index
    }

    /// The device's id, and whether this rank can use NCCL on that device.
    pub fn describe(&self, index: usize) -> (u64, bool) {
        (self.devices[index].id, self.with_collectives == Some(index))
    }

    /// Logs why NCCL is not used, once for each reason.
    pub fn explain(&mut self, reason: FallbackReason) {
        if !self.explained.contains(&reason) {
            self.explained.push(reason);
            let why = match reason {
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
        let index =
            self.with_collectives.ok_or_else(|| Error::device("no device has collectives"))?;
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

    /// Makes a device's streams and pinned buffers for copies in both directions, even if the
    /// current operation happens to need no copy. A later operation on the same name may make the
    /// caller's GPU stream wait for it, and must then find everything set up.
    pub fn prepare_copies(&mut self, index: usize) -> Result<()> {
        [Stage::CopyToHost, Stage::CopyToDevice]
            .into_iter()
            .try_for_each(|stage| self.copies(index, stage).map(drop))
    }

    /// A device's copy queue for the direction `stage`. The queue is set up at its first use.
    pub fn copies(&mut self, index: usize, stage: Stage) -> Result<&mut Copies> {
        let open = &mut self.devices[index];
        if let Some(at) = open.copies.iter().position(|copies| copies.stage == stage) {
            return Ok(&mut open.copies[at]);
        }
        let copies = open.copies.push_mut(Copies::new(stage, open.device.clone())?);
        if let Some(pin_error) = &copies.pin_error
            && !std::mem::replace(&mut self.has_warned, true)
        {
            let rank = self.rank;
            let pin_error = Text(pin_error);
            log::warning!(
                "rank {rank} cannot pin host memory, so copies use pageable memory and are slower: {pin_error}"
            );
        }
        Ok(copies)
    }

    fn all_copies(&mut self) -> impl Iterator<Item = &mut Copies> {
        self.devices.iter_mut().flat_map(|open| &mut open.copies)
    }

    pub fn is_busy(&self) -> bool {
        self.devices.iter().flat_map(|open| &open.copies).any(Copies::is_busy)
    }

    pub fn poll(&mut self, operations: &Operations) -> Result<bool> {
        self.all_copies().try_fold(false, |worked, copies| Ok(copies.poll(operations)? | worked))
    }

    pub fn poll_copied(&mut self, stage: Stage) -> Option<(NameId, usize)> {
        self.all_copies().filter(|copies| copies.stage == stage).find_map(Copies::poll_copied)
    }

    /// Waits for the copies under way, and logs how much was copied in all.
    pub fn drain(&mut self) {
        self.all_copies().for_each(Copies::drain);
        for OpenDevice { device, copies, .. } in &self.devices {
            let [down, up] = [Stage::CopyToHost, Stage::CopyToDevice].map(|stage| {
                copies.iter().find(|copies| copies.stage == stage).map_or(0, |copies| copies.bytes)
            });
            log::info!(
                "rank {} copied {down} bytes from {} and {up} to it",
                self.rank,
                Text(&device.name())
            );
        }
    }
}
