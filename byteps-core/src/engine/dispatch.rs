//! Where a chunk goes when a stage is done with it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Engine;
use super::operation::{Chunk, NameId};
use super::stages::devices::{Devices, Handoff};
use crate::collective::host_log::{Entry, Means, Work};
use crate::net::Sockets;
use crate::trace::stage::Event::{Enters, Moves, Starts};
use crate::trace::stage::Stage;
use crate::wire::control::Request;
use crate::wire::fault::Fault;

/// How often a driver that sleeps looks at devices that are at work.
const DEVICE_POLL_PERIOD: Duration = Duration::from_micros(100);

impl Engine {
    pub(super) fn poll_stages(&mut self) -> Result<bool, Fault> {
        while let Some(names) = self.operations.poll_declare() {
            self.control.send(Request::Declare(names));
        }
        let mut worked = false;
        while let Some(id) = self.operations.poll_started() {
            self.route(id)?;
            worked = true;
        }
        if let Some(parcels) = &mut self.parcels {
            worked |= parcels.poll(&mut self.operations)?;
            // No other stage of one host can act without an operation of this rank.
            if self.operations.is_idle() && worked {
                return Ok(true);
            }
        }
        Ok(worked | self.poll_host()? | self.poll_network()? | self.poll_devices()?)
    }

    /// Puts an operation's chunks into the first stage of its route.
    fn route(&mut self, id: NameId) -> Result<(), Fault> {
        let operation = &self.operations[id];
        let (parts, rule) = (operation.partition.parts(), operation.submission.signature.rule);
        if let Some(unlinked) = self.unlinked.as_mut().filter(|_| rule.is_solo()) {
            if unlinked.is_empty() {
                self.control.send(Request::Links);
            }
            unlinked.push(id);
            return Ok(());
        }
        if let Some(parcels) = self.parcels.as_mut().filter(|_| !rule.is_solo())
            && parcels.offer(id, operation)?
        {
            return Ok(());
        }
        if self.roster.ranks == 1 && !operation.submission.signature.needs_owner() {
            self.operations[id].result = operation.share(0);
            self.operations.finish_parts(id, parts);
        } else if let (Some(_), Some(devices)) = (&operation.submission.device, &mut self.devices) {
            devices.start(id, &mut self.operations).map_err(Fault::device)?;
        } else if let Some((coordinate, _)) = self.host.as_mut().filter(|_| !rule.is_solo()) {
            operation.trace_all(0..parts, &[Enters(Stage::CoordinateReduce)]);
            coordinate.signal(operation.ready(None));
        } else if let Some(network) = &mut self.network {
            for part in operation.parts() {
                operation.trace(part, &[Enters(operation.outbound())]);
                network.push(Chunk { id, part, share: operation.share(part) }, &self.operations)?;
            }
        }
        Ok(())
    }

    pub(super) fn handle_links(&mut self, by_lane: Vec<Sockets>) -> Result<(), Fault> {
        let Some(network) = &mut self.network else { return Ok(()) };
        network.attach(by_lane)?;
        self.meter.has_sockets.store(network.has_sockets, Relaxed);
        self.unlinked.take().into_iter().flatten().try_for_each(|id| self.route(id))
    }

    fn poll_host(&mut self) -> Result<bool, Fault> {
        let (Some((coordinate, staging)), Some(devices), Some(network)) =
            (&mut self.host, &mut self.devices, &mut self.network)
        else {
            return Ok(false);
        };
        let mut worked = coordinate.poll()?;
        loop {
            let has_room = staging.has_room() && devices.has_room();
            let prepare = |entry: &Entry| match entry.means {
                Means::Collectives(_) => devices.prepare_to_log().map_err(Fault::device),
                _ => Ok(()),
            };
            let Some(entry) = coordinate.poll_entry(has_room, prepare)? else { break };
            let is_staged = entry.means == Means::SharedMemory;
            let fits = |&id: &NameId| {
                let operation = &self.operations[id];
                entry.parts.end <= operation.partition.parts()
                    && (is_staged || operation.submission.device.is_some())
            };
            let Some(id) = self.operations.running(entry.declared).filter(fits) else {
                let leader = self.roster.neighbours(self.me)[0];
                return Err(Fault::nonsense(leader, "a log entry that no one was ready for"));
            };
            let (from, to) = match (entry.means, entry.work) {
                (Means::Download(_), _) => (Stage::CoordinateReduce, Stage::CopyToHost),
                (_, Work::Broadcast) => (Stage::CoordinateBroadcast, Stage::Broadcast),
                _ => (Stage::CoordinateReduce, Stage::Reduce),
            };
            self.operations[id].note_last(entry.parts.start, entry.last);
            self.operations[id].trace_all(entry.parts.clone(), &[Starts(from), Moves(from, to)]);
            if is_staged {
                staging.append((entry.work, id, entry.parts), &self.operations, &self.roster);
            } else {
                devices.append(id, &entry, &self.operations).map_err(Fault::device)?;
            }
            if entry.closes_group {
                devices.close_group().map_err(Fault::device)?;
            }
            worked = true;
        }
        worked |= staging.poll(&mut self.operations, network.own_owner())?;
        while let Some((chunk, overflow)) = staging.poll_reduced() {
            network.push_with_overflow(chunk, overflow, &self.operations)?;
        }
        Ok(worked)
    }

    fn poll_network(&mut self) -> Result<bool, Fault> {
        let stirred = self.has_network() && self.gather_events(Duration::ZERO);
        let Some(network) = self.network.as_mut().filter(|network| !network.is_idle()) else {
            return Ok(false);
        };
        let mut worked = network.poll(&mut self.operations)? | stirred;
        while let Some(Chunk { id, part, share }) = network.poll_pulled() {
            self.operations[id].result = share;
            let operation = &self.operations[id];
            let last = operation.inbound();
            let uploads = |devices: &Devices| devices.uploads_when_pulled(id);
            let skips_staging = operation.submission.signature.rule.is_solo()
                || operation.submission.device.is_some()
                    && self.devices.as_ref().is_some_and(uploads);
            match &mut self.host {
                Some((coordinate, _)) if !skips_staging => {
                    operation.trace(part, &[Moves(last, Stage::CoordinateBroadcast)]);
                    coordinate.signal(operation.arrived(part, Means::SharedMemory));
                }
                _ => self.operations.deliver(id, part, last),
            }
            worked = true;
        }
        Ok(worked)
    }

    fn poll_devices(&mut self) -> Result<bool, Fault> {
        let Some(devices) = self.devices.as_mut().filter(|devices| devices.has_tensors()) else {
            return Ok(false);
        };
        let mut worked = false;
        while let Some((id, part)) = self.operations.poll_upload() {
            devices.upload(id, part, &mut self.operations).map_err(Fault::device)?;
            worked = true;
        }
        worked |= devices.poll(&mut self.operations).map_err(Fault::device)?;
        while let Some(handoff) = devices.poll_handoff() {
            match (handoff, &mut self.host, &mut self.network) {
                (Handoff::Signal(signal), Some((coordinate, _)), _) => coordinate.signal(signal),
                (Handoff::Push(chunk), _, Some(network)) => {
                    network.push(chunk, &self.operations)?;
                }
                _ => unreachable!("a route has only stages that this member has"),
            }
            worked = true;
        }
        if devices.is_busy() && !worked {
            self.device_timer.set(DEVICE_POLL_PERIOD);
        }
        Ok(worked)
    }
}
