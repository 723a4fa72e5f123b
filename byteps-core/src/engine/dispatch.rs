//! Polls the stages, and moves each chunk from one stage of its route to the next.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Engine;
use super::envelope::Heading;
use super::groups::HostStages;
use super::operation::{Chunk, NameId};
use super::stages::devices::Handoff;
use super::stages::messages::{Around, Messages};
use super::stages::network::Arrival;
use super::stages::pinned::PinnedBlock;
use crate::collective::host_log::{Backend, LogEntry, Work};
use crate::net::Links;
use crate::plan::{CopyId, Participants, Route};
use crate::trace::stage::Stage;
use crate::trace::stage::StageEvent::{Enters, Moves, Starts};
use crate::wire::control::Request;
use crate::wire::fault::Fault;

/// How often an otherwise idle engine wakes to poll the devices that are at work.
const DEVICE_POLL_PERIOD: Duration = Duration::from_micros(100);

/// Unwraps one of the engine's optional stages, for an operation whose route passes through it. The
/// stage exists, because routes and stages follow from the same layout of ranks and hosts, and
/// stages are dropped only when the job has ended.
fn stage<T>(stage: Option<T>) -> T {
    stage.expect("a route has only stages that this member has")
}

impl Engine {
    /// Polls every stage once. Returns whether any of them did something.
    pub(super) fn poll_stages(&mut self) -> Result<bool, Fault> {
        while let Some(names) = self.operations.poll_declare() {
            self.control.send(Request::Declare(names));
        }
        let mut worked = false;
        while let Some(id) = self.operations.poll_started() {
            self.enter_route(id)?;
            worked = true;
        }
        if let Some(HostStages { eager: Some(eager), .. }) = &mut self.groups.job.host {
            worked |= eager.poll(&mut self.operations)?;
            // In a job of one host, the other stages can wait while this rank has no operation.
            if self.operations.is_idle() && worked {
                return Ok(true);
            }
        }
        let mut index = 0;
        while let Some(number) = self.groups.active(index) {
            worked |= self.poll_host(number, index > 0)?;
            index += 1;
        }
        worked |= self.poll_network()? | self.poll_devices()?;
        while let Some(request) = self.groups.poll_idle() {
            self.control.send(request);
        }
        self.ask_for_links();
        Ok(worked)
    }

    fn ask_for_links(&mut self) {
        if let Some(members) = self.links.poll_request() {
            self.control.send(Request::Link(members));
        }
    }

    /// The stage for messages, and the other stages that it uses.
    fn messages(&mut self) -> (&mut Messages, Around<'_>) {
        let around = Around {
            operations: &mut self.operations,
            network: stage(self.network.as_mut()),
            devices: stage(self.devices.as_mut()),
            links: &mut self.links,
        };
        (&mut self.messages, around)
    }

    /// Puts an operation's chunks into the first stage of its route.
    fn enter_route(&mut self, id: NameId) -> Result<(), Fault> {
        let operation = &mut self.operations[id];
        let (route, number) = (operation.route, operation.view().number);
        let parts = operation.partition.parts();
        if route == Route::OneSided {
            let roster = &self.groups.views.job.roster;
            let is_linked = if CopyId::of(operation.partition.rule()).is_some() {
                self.links.ensure(0..roster.ranks)
            } else {
                self.has_links_to_owners =
                    self.has_links_to_owners || self.links.ensure(roster.owners());
                self.has_links_to_owners
            };
            if !is_linked {
                self.awaiting_links.push(id);
                return Ok(());
            }
        }
        self.groups.activate(number);
        if route == Route::Hierarchical
            && let Some(HostStages { eager: Some(eager), .. }) = self.groups.host(number)
        {
            eager.check_no_rank_went_eager(operation)?;
        }
        if route == Route::Message {
            let envelope = operation.envelope().ok_or_else(Fault::bug)?;
            if envelope.heading == Heading::ToSelf {
                operation.route = Route::Local;
            } else {
                let (messages, mut around) = self.messages();
                around.devices.start(id, around.operations);
                return messages.start(id, envelope, &mut around);
            }
        }
        // A GPU tensor goes to `Devices` first, which waits until the caller's GPU stream has
        // produced it.
        if operation.submission.device.is_some() {
            stage(self.devices.as_mut()).start(id, &self.operations);
            return Ok(());
        }
        // SAFETY: the operation has only just started, so no stage uses its tensors.
        unsafe { operation.copy_own_piece() };
        match operation.route {
            Route::Local => self.operations.finish_locally(id),
            Route::Eager => {
                stage(stage(self.groups.host(number)).eager.as_mut()).push(id, operation)
            }
            Route::Hierarchical => {
                operation.trace_all(0..parts, &[Enters(Stage::CoordinateReduce)]);
                stage(self.groups.host(number)).coordinate.signal(operation.ready(None));
            }
            Route::Direct | Route::OneSided => {
                let operation = &self.operations[id];
                for part in operation.parts() {
                    operation.trace(part, &[Enters(operation.outbound())]);
                    let chunk = Chunk { id, part, weighting: operation.weighting(part) };
                    stage(self.network.as_mut()).push(chunk.into(), None, operation)?;
                }
            }
            Route::NewGroup | Route::Message => {
                let name = &operation.submission.name_entry.name;
                let Participants::NewGroup(members) = &name.participants else {
                    return Err(Fault::bug());
                };
                self.groups.begin(id, operation.declaration.key + 1, members)?;
                self.announce_ready_groups();
            }
        }
        Ok(())
    }

    fn announce_ready_groups(&mut self) {
        while let Some(request) = self.groups.poll_ready(&mut self.links) {
            self.control.send(request);
        }
    }

    /// Takes new links, and goes on with everything that has waited for them.
    pub(super) fn handle_links(&mut self, by_lane: Vec<Links>) -> Result<(), Fault> {
        let Some(network) = &mut self.network else { return Ok(()) };
        by_lane.iter().flatten().for_each(|(peer, _)| self.links.handle_linked(peer.member));
        network.attach(by_lane)?;
        self.meter.has_sockets.store(network.has_sockets, Relaxed);
        for id in std::mem::take(&mut self.awaiting_links) {
            self.enter_route(id)?;
        }
        self.announce_ready_groups();
        let (messages, mut around) = self.messages();
        messages.handle_links(&mut around)
    }

    /// Carries out the REDUCE and BROADCAST work in the log of the group `number` on this host, and
    /// passes the host's sums on to PUSH. If `polls_eager`, it first serves the small tensors.
    fn poll_host(&mut self, number: u32, polls_eager: bool) -> Result<bool, Fault> {
        let (Some(host), Some(devices), Some(network)) =
            (self.groups.host(number), &mut self.devices, &mut self.network)
        else {
            return Ok(false);
        };
        let HostStages { coordinate, staging, eager, segment } = host;
        let mut worked = coordinate.poll()?;
        if let Some(eager) = eager.as_mut().filter(|_| polls_eager) {
            worked |= eager.poll(&mut self.operations)?;
        }
        loop {
            let has_room = staging.has_room() && devices.has_room(number);
            let prepare = |entry: &LogEntry| match entry.backend {
                Backend::Collectives(_) => {
                    devices.prepare_to_log(number, segment).map_err(Fault::device)
                }
                _ => Ok(()),
            };
            let Some(entry) = coordinate.poll_entry(has_room, prepare)? else { break };
            let is_staged = !entry.is_collective();
            let fits = |&id: &NameId| {
                let operation = &self.operations[id];
                entry.parts.end <= operation.partition.parts()
                    && (is_staged || operation.submission.device.is_some())
            };
            let Some(id) = self.operations.running(entry.declared).filter(fits) else {
                let what = "a log entry that no one was ready for";
                return Err(Fault::protocol_violation(coordinate.leader(), what));
            };
            let (from, to) = match entry.work {
                Work::Broadcast => (Stage::CoordinateBroadcast, Stage::Broadcast),
                _ => (Stage::CoordinateReduce, Stage::Reduce),
            };
            self.operations[id].note_last(entry.parts.start, entry.last);
            let operation = &self.operations[id];
            operation.trace_all(entry.parts.clone(), &[Starts(from), Moves(from, to)]);
            if operation.submission.device.is_some() {
                devices.append(id, &entry, operation, segment).map_err(Fault::device)?;
            }
            if is_staged {
                staging.append(entry.work, id, entry.parts, operation)?;
            }
            if let Some(turn) = entry.closing_turn {
                devices.close_group(number, turn);
            }
            worked = true;
        }
        worked |=
            coordinate.must_retry() | staging.poll(&mut self.operations, network.own_owner())?;
        while let Some(contribution) = staging.poll_reduced() {
            let operation = &self.operations[contribution.chunk.id];
            network.push(contribution, None, operation)?;
        }
        Ok(worked)
    }

    /// Runs the lanes, and passes on what they have brought.
    fn poll_network(&mut self) -> Result<bool, Fault> {
        let had_event = self.has_network() && self.gather_events(Duration::ZERO);
        let Some(network) = self.network.as_mut().filter(|network| !network.is_idle()) else {
            return Ok(false);
        };
        let mut worked = network.poll(&mut self.operations)? | had_event;
        while let Some(arrival) = stage(self.network.as_mut()).poll_arrival() {
            let (messages, mut around) = self.messages();
            match arrival {
                Arrival::Pulled(chunk, block) => self.handle_pulled(chunk, block)?,
                Arrival::Wanted { id, part } => {
                    around.devices.handle_wanted(id, part, &around.operations[id]);
                }
                Arrival::Mail(mail) => messages.handle_mail(mail, &mut around)?,
                Arrival::FetchStarted(id) => messages.fetch_next(id, &mut around)?,
                Arrival::Served { id, part } => messages.handle_served(id, part, around.operations),
            }
            worked = true;
        }
        Ok(worked)
    }

    /// Passes a chunk that has its result from its owner on to the next stage.
    fn handle_pulled(&mut self, chunk: Chunk, block: Option<PinnedBlock>) -> Result<(), Fault> {
        let Chunk { id, part, weighting } = chunk;
        self.operations[id].result = weighting;
        let operation = &self.operations[id];
        let last = operation.inbound();
        if operation.submission.device.is_some() {
            let devices = stage(self.devices.as_mut());
            devices.handle_pulled(chunk, block, &mut self.operations).map_err(Fault::device)?;
        } else if operation.route == Route::Hierarchical {
            operation.trace(part, &[Moves(last, Stage::CoordinateBroadcast)]);
            let host = stage(self.groups.host(operation.view().number));
            host.coordinate.signal(operation.arrived(part, Backend::SharedMemory));
        } else {
            self.operations.deliver(id, part, last);
        }
        Ok(())
    }

    /// Polls the GPU copies and NCCL calls, and passes on the chunks that they are done with.
    fn poll_devices(&mut self) -> Result<bool, Fault> {
        let Some(devices) = self.devices.as_mut().filter(|devices| devices.has_tensors()) else {
            return Ok(false);
        };
        let mut worked =
            devices.poll(&mut self.operations, &mut self.groups).map_err(Fault::device)?;
        if devices.poll_relief() {
            stage(self.network.as_mut()).wake_lanes();
            worked = true;
        }
        if devices.is_busy() && !worked {
            self.device_timer.set(DEVICE_POLL_PERIOD);
        }
        while let Some(handoff) = stage(self.devices.as_mut()).poll_handoff() {
            let (messages, mut around) = self.messages();
            match handoff {
                Handoff::Signal { view_number, signal } => {
                    stage(self.groups.host(view_number)).coordinate.signal(signal);
                }
                Handoff::Push(contribution, on_device) => {
                    let operation = &around.operations[contribution.chunk.id];
                    around.network.push(contribution, Some(on_device), operation)?;
                }
                Handoff::Await { id, part } => {
                    around.network.await_others(part, &around.operations[id])
                }
                Handoff::MessageReady(id) => messages.handle_ready(id, &mut around)?,
                // SAFETY: the payload is the block, which the lane keeps until it has been sent.
                Handoff::Answer(request, block) => unsafe {
                    around.network.answer(&request, block.span(), Some(block))?;
                },
            }
            worked = true;
        }
        Ok(worked)
    }
}
