//! The stages between hosts (COMPRESS, PUSH, PULL and DECOMPRESS) and this member's work as an
//! owner, split over one or more lanes.
//!
//! The engine drives the first lane itself, and every further lane has a thread. A chunk's lane
//! follows from its position among the chunks of all tensors, so all contributions to the chunk
//! meet in one lane of its owner.

mod batch_queue;
mod lane;
mod thread;

use std::collections::VecDeque;
use std::io;

use mio::event::Event;
use mio::{Poll, Registry};

pub(in crate::engine) use self::lane::LaneConfig;
use self::lane::{InFlightChunk, Lane, LaneStep, LaneUpdate};
use self::thread::LaneThread;
use crate::collective::owner::Owner;
use crate::engine::operation::Chunk;
use crate::engine::operations::Operations;
use crate::net::{Links, Transport};
use crate::plan::{Route, View};
use crate::trace::stage::Stage::{Compress, Decompress, Pull, Push};
use crate::trace::stage::StageEvent::{Moves, Starts};
use crate::wire::fault::Fault;

/// Each lane's transport. The first lane's is registered with the engine's epoll, and each further
/// lane has an epoll of its own.
pub(crate) struct Connections {
    pub first: Box<dyn Transport>,
    pub further: Vec<(Box<dyn Transport>, Poll)>,
}

/// All lanes of a member, as one stage of the engine.
pub(in crate::engine) struct Network {
    first: Lane,
    further: Vec<LaneThread>,
    view: View,
    /// Whether the member has any connections to other members. Without them, only its own
    /// operations can give the lanes work.
    pub has_sockets: bool,
    /// The progress of chunks, as reported by the lanes that have their own threads.
    updates: Vec<LaneUpdate>,
    /// The chunks whose results have arrived.
    pulled: VecDeque<Chunk>,
}

impl Network {
    /// Makes the lanes, and starts the threads of all but the first. `engine` is the engine's
    /// epoll. It is `None` only in a job of one rank, which has a single lane.
    pub fn new(
        connections: Connections,
        config: &LaneConfig<'_>,
        engine: Option<&Registry>,
    ) -> io::Result<Self> {
        let mut further = Vec::new();
        for (index, (transport, poll)) in (1..).zip(connections.further) {
            let lane = Lane::new(index, transport, config, Some(poll.registry()))?;
            let engine = engine.expect("an engine with several lanes has a poll");
            further.push(LaneThread::spawn(lane, poll, engine)?);
        }
        let first = Lane::new(0, connections.first, config, engine)?;
        let view = config.view.clone();
        let has_sockets = !view.roster.peers(view.me).is_empty();
        Ok(Self { first, further, view, has_sockets, updates: Vec::new(), pulled: VecDeque::new() })
    }

    /// Adds the connections in `by_lane` to their lanes. A `poll` must follow.
    pub fn attach(&mut self, by_lane: Vec<Links>) -> Result<(), Fault> {
        self.has_sockets |= by_lane.iter().any(|links| !links.is_empty());
        let mut by_lane = by_lane.into_iter();
        self.first.attach(by_lane.next().unwrap_or_default())?;
        for (lane, links) in self.further.iter_mut().zip(by_lane) {
            lane.attach(links);
        }
        Ok(())
    }

    /// The first lane's `Owner`, the state machine that does an owner's work. In a job of one host,
    /// it owns all chunks that this rank carries.
    pub fn own_owner(&mut self) -> &mut Owner {
        self.first.owner()
    }

    /// Whether a `poll` would certainly find nothing to do.
    pub fn is_idle(&self) -> bool {
        !self.has_sockets && !self.first.has_updates()
    }

    /// Passes an event of the engine's epoll to the first lane. The event must be for one of that
    /// lane's sockets, or for its timer.
    pub fn notify(&mut self, event: &Event) {
        self.first.notify(event);
    }

    /// Queues this host's contribution to a chunk, or this rank's in a one-sided request, for the
    /// chunk's owner. The result will be written to the operation's destination. A `poll` must
    /// follow.
    pub fn push(&mut self, chunk: Chunk, operations: &Operations) -> Result<(), Fault> {
        self.push_with_overflow(chunk, Vec::new(), operations)
    }

    /// Like `push`, but also sends the overflow array of this host's sum, which is usually empty.
    pub fn push_with_overflow(
        &mut self,
        chunk: Chunk,
        overflow: Vec<f32>,
        operations: &Operations,
    ) -> Result<(), Fault> {
        let Chunk { id, part, weighting } = chunk;
        let View { me, roster, lanes, .. } = &self.view;
        let operation = &operations[id];
        let is_reduced = operation.route == Route::Hierarchical;
        let (header, mut buffers) = operation.frame(part, weighting, is_reduced, self.view.number);
        if is_reduced {
            buffers.overflow = overflow;
        }
        let position = operation.position(part);
        let priority = operation.submission.priority;
        // SAFETY: a `Submission`'s tensor stays alive until its operation ends. The operation does
        // not finish, and no other stage uses the chunk, before the lane reports
        // `LaneStep::Pulled`. `Engine::end` drops the network, and so all lanes, before it fails
        // operations.
        let in_flight =
            unsafe { InFlightChunk::new(self.view.owner(position), header, buffers, priority) };
        match roster.place(position).lane(lanes[*me]).checked_sub(1) {
            None => self.first.push(in_flight)?,
            Some(index) => self.further[index].push(in_flight),
        }
        Ok(())
    }

    /// Polls the first lane once, and passes new chunks to the other lanes' threads and takes their
    /// progress reports. Returns whether there may be more to do at once. Call `poll_pulled` next,
    /// until it returns `None`.
    pub fn poll(&mut self, operations: &mut Operations) -> Result<bool, Fault> {
        self.further.iter_mut().try_for_each(|lane| lane.exchange(&mut self.updates))?;
        let mut report = |updates: &mut Vec<LaneUpdate>| {
            self.pulled
                .extend(updates.drain(..).filter_map(|update| trace_update(update, operations)));
        };
        report(&mut self.updates);
        // The lane calls `report` after each of its steps, and not once at the end, or the timeline
        // could show a result before its cause.
        self.first.take_turn(report)
    }

    /// Returns the next chunk whose result has come back from its owner.
    pub fn poll_pulled(&mut self) -> Option<Chunk> {
        self.pulled.pop_front()
    }
}

/// Records a chunk's progress in a lane, for the statistics, the timeline and the log. Returns the
/// chunk if it now holds its result.
fn trace_update((key, step): LaneUpdate, operations: &mut Operations) -> Option<Chunk> {
    let id = operations.running(key.declared()).expect("lanes hold only running operations");
    let operation = &mut operations[id];
    let part = key.part();
    match step {
        LaneStep::Started => operation.trace(part, &[Starts(operation.outbound())]),
        LaneStep::Compressed => operation.trace(part, &[Moves(Compress, Push), Starts(Push)]),
        LaneStep::Sent => operation.trace(part, &[Moves(Push, Pull)]),
        LaneStep::Arrived => {
            operation.trace(part, &[Starts(Pull), Moves(Pull, Decompress), Starts(Decompress)])
        }
        LaneStep::Pulled(weighting, last) => {
            if operation.submission.compressor.is_none() {
                operation.trace(part, &[Starts(Pull)]);
            }
            operation.note_last(part, last);
            return Some(Chunk { id, part, weighting });
        }
    }
    None
}
