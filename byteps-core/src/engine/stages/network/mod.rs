//! COMPRESS, PUSH, PULL and DECOMPRESS, and this member's work as an owner, split over one or more
//! lanes.
//!
//! The engine drives the first lane itself, and every further one has a thread. A chunk's lane
//! follows from its place, so all contributions to it meet in one lane of its owner.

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
use crate::trace::stage::Event::{Moves, Starts};
use crate::trace::stage::Stage::{Compress, Decompress, Pull, Push};
use crate::wire::fault::Fault;

/// Each lane's connections. Those of the first are registered with the engine's poll.
pub(crate) struct Connections {
    pub first: Box<dyn Transport>,
    pub further: Vec<(Box<dyn Transport>, Poll)>,
}

pub(in crate::engine) struct Network {
    first: Lane,
    further: Vec<LaneThread>,
    view: View,
    /// Without any, only this rank's own operations can give it something to do.
    pub has_sockets: bool,
    /// What the further lanes have reported.
    progress: Vec<LaneUpdate>,
    pulled: VecDeque<Chunk>,
}

impl Network {
    /// `engine` is the engine's poll. Only a job of one has none, and that has a single lane.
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
        Ok(Self {
            first,
            further,
            view,
            has_sockets,
            progress: Vec::new(),
            pulled: VecDeque::new(),
        })
    }

    /// Takes further connections for each lane. A `poll` must follow.
    pub fn attach(&mut self, by_lane: Vec<Links>) -> Result<(), Fault> {
        self.has_sockets |= by_lane.iter().any(|sockets| !sockets.is_empty());
        let mut by_lane = by_lane.into_iter();
        self.first.attach(by_lane.next().unwrap_or_default())?;
        self.further.iter_mut().zip(by_lane).for_each(|(lane, sockets)| lane.attach(sockets));
        Ok(())
    }

    /// In a job of one host, the owner of all that this rank carries.
    pub fn own_owner(&mut self) -> &mut Owner {
        self.first.owner()
    }

    /// Whether a `poll` would certainly find nothing to do.
    pub fn is_idle(&self) -> bool {
        !self.has_sockets && !self.first.has_progress()
    }

    /// Takes an event of the engine's poll that is not the engine's own.
    pub fn notify(&mut self, event: &Event) {
        self.first.notify(event);
    }

    /// Takes a chunk that holds this host's contribution, and leaves the result in it. A `poll` must
    /// follow.
    pub fn push(&mut self, chunk: Chunk, operations: &Operations) -> Result<(), Fault> {
        self.push_with_overflow(chunk, Vec::new(), operations)
    }

    /// A `push` of a chunk that has been folded with this `overflow` array, which is usually empty.
    pub fn push_with_overflow(
        &mut self,
        chunk: Chunk,
        overflow: Vec<f32>,
        operations: &Operations,
    ) -> Result<(), Fault> {
        let (Chunk { id, part, weighting }, View { me, roster, lanes, .. }) = (chunk, &self.view);
        let operation = &operations[id];
        let is_reduced = operation.route == Route::Hierarchical;
        let (header, mut buffers) = operation.frame(part, weighting, is_reduced, self.view.number);
        if is_reduced {
            buffers.overflow = overflow;
        }
        let (position, priority) = (operation.position(part), operation.submission.priority);
        // SAFETY: the operation runs, and no other stage uses the chunk, until it is pulled. The
        // engine drops the network, which ends all lanes, before it fails operations.
        let flight =
            unsafe { InFlightChunk::new(self.view.owner(position), header, buffers, priority) };
        match roster.place(position).lane(lanes[*me]).checked_sub(1) {
            None => self.first.push(flight)?,
            Some(index) => self.further[index].push(flight),
        }
        Ok(())
    }

    /// Call `poll_pulled` next, until it is empty. Returns whether there may be more to do at once.
    pub fn poll(&mut self, operations: &mut Operations) -> Result<bool, Fault> {
        self.further.iter_mut().try_for_each(|lane| lane.exchange(&mut self.progress))?;
        let mut note = |progress: &mut Vec<LaneUpdate>| {
            self.pulled.extend(progress.drain(..).filter_map(|one| note(one, operations)));
        };
        note(&mut self.progress);
        // After each step, or a timeline could show a result before its cause.
        self.first.take_turn(note)
    }

    /// A chunk that holds its result.
    pub fn poll_pulled(&mut self) -> Option<Chunk> {
        self.pulled.pop_front()
    }
}

/// Traces a chunk's progress, and returns the chunk if it has come to the end of the lanes' stages.
fn note((key, what): LaneUpdate, operations: &mut Operations) -> Option<Chunk> {
    let id = operations.running(key.declared()).expect("lanes hold only running operations");
    let (operation, part) = (&mut operations[id], key.part());
    match what {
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
