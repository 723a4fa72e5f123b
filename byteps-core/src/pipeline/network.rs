//! PUSH and PULL, and this member's work as an owner.
//!
//! One window bounds the bytes that are pushed but not yet pulled. It keeps switch queues short and
//! all hosts in step, and it is what lets an urgent tensor overtake.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use mio::event::Event;
use rustc_hash::FxHashMap;

use super::operations::{Chunk, NameId, Operations};
use super::stage::Event::{Moves, Starts};
use super::stage::Stage;
use super::timer::Timer;
use crate::plan::{Key, MemberId, Roster};
use crate::protocol::fault::Fault;
use crate::protocol::frame::{HEADER_BYTES, Header, Kind, Outgoing};
use crate::protocol::owner::{Owner, TICK};
use crate::protocol::queue::Queue;
use crate::tensor::Span;
use crate::transport::{Endpoint, Landing, Transport};

/// The window, unless `BYTEPS_SCHEDULING_CREDIT` sets it.
const CHUNKS_PER_OWNER: usize = 4;

/// A chunk that this rank carries, from the PUSH queue until its result is there.
struct Flight {
    id: NameId,
    owner: MemberId,
    header: Header,
    data: Span,
    /// What it holds of the window.
    credit: usize,
    /// Until then the transport is reading `data`, so no result may land there.
    is_sent: bool,
}

pub(super) struct Network {
    /// Dropped first, since it refers to the buffers of the rest.
    transport: Box<dyn Transport>,
    station: Station,
    me: MemberId,
    roster: Arc<Roster>,
    queue: Queue<Flight>,
    window_bytes: usize,
    timer: Timer,
}

/// The side of `Network` that the transport calls into.
struct Station {
    epoch: u16,
    owner: Owner,
    flights: FxHashMap<Key, Flight>,
    credit_used: usize,
    pushed: Vec<(NameId, usize)>,
    pulled: VecDeque<Chunk>,
    sent_bytes: u64,
    received_bytes: u64,
}

impl Network {
    pub fn new(
        transport: Box<dyn Transport>,
        me: MemberId,
        roster: Arc<Roster>,
        chunk_bytes: usize,
        credit: Option<usize>,
    ) -> io::Result<Self> {
        // A host's ranks share its link, and so its window.
        let carriers = roster.neighbours(me).len().max(1);
        let usual = (CHUNKS_PER_OWNER * roster.owner_hosts()).div_ceil(carriers);
        let chunks = credit.unwrap_or(usual.max(CHUNKS_PER_OWNER));
        Ok(Self {
            transport,
            station: Station {
                epoch: roster.epoch,
                owner: Owner::new(me, roster.clone(), chunk_bytes),
                flights: FxHashMap::default(),
                credit_used: 0,
                pushed: Vec::new(),
                pulled: VecDeque::new(),
                sent_bytes: 0,
                received_bytes: 0,
            },
            me,
            roster,
            queue: Queue::new(),
            window_bytes: chunks.saturating_mul(chunk_bytes + HEADER_BYTES),
            timer: Timer::new()?,
        })
    }

    /// Call `handle_timer` when it becomes readable.
    pub fn timer(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }

    pub fn handle_timer(&mut self) {
        self.timer.handle_event();
        self.station.owner.handle_tick();
    }

    pub fn notify(&mut self, event: &Event) {
        self.transport.notify(event);
    }

    /// The bytes sent and received so far.
    pub fn traffic(&self) -> (u64, u64) {
        (self.station.sent_bytes, self.station.received_bytes)
    }

    /// A chunk that holds its result.
    pub fn poll_pulled(&mut self) -> Option<Chunk> {
        self.station.pulled.pop_front()
    }

    /// Takes a chunk that holds this host's contribution, and leaves the result in it.
    pub fn push(
        &mut self,
        Chunk { id, part, share }: Chunk,
        operations: &Operations,
    ) -> Result<(), Fault> {
        let operation = &operations[id];
        let header = Header {
            kind: Kind::Push,
            epoch: self.roster.epoch,
            key: operation.key(part),
            round: operation.round,
            signature: operation.submission.signature,
            share,
            has_payload: share.has_data(),
        };
        let (owner, data) =
            (self.roster.place(operation.position(part)).owner, operation.chunk(part));
        if owner != self.me {
            let credit = HEADER_BYTES + data.len();
            let flight = Flight { id, owner, header, data, credit, is_sent: false };
            self.queue.push(operation.submission.priority, flight);
            return Ok(());
        }
        operation.trace(part, &[Starts(Stage::Push), Moves(Stage::Push, Stage::Pull)]);
        // SAFETY: the operation runs, and no other stage uses the chunk, until it is pulled. The
        // engine drops the network before it fails operations.
        unsafe { self.station.owner.handle_own(header, data) }
    }

    /// Returns whether there may be more to do at once.
    pub fn poll(&mut self, operations: &Operations) -> Result<bool, Fault> {
        self.dispatch(operations)?;
        let worked = self.transport.poll(&mut self.station)?;
        for (id, part) in self.station.pushed.drain(..) {
            operations[id].trace(part, &[Moves(Stage::Push, Stage::Pull)]);
        }
        while let Some((key, share)) = self.station.owner.poll_own_result() {
            let pulled =
                operations.running(key.declared()).map(|id| Chunk { id, part: key.part(), share });
            self.station.pulled.extend(pulled);
        }
        if self.station.owner.wants_tick() {
            self.timer.set(TICK);
        }
        Ok(worked)
    }

    /// Gives the transport the owner's replies, then as many chunks as the window allows.
    fn dispatch(&mut self, operations: &Operations) -> Result<(), Fault> {
        let station = &mut self.station;
        while let Some((to, reply)) = station.owner.poll_reply() {
            // SAFETY: the block keeps the payload alive, and no one writes a result once it is made.
            unsafe { self.transport.send(to, reply)? };
        }
        let fits = |used, next: &Flight| used == 0 || used + next.credit <= self.window_bytes;
        while self.queue.first().is_some_and(|next| fits(station.credit_used, next))
            && let Some(flight @ Flight { owner, header, data, .. }) = self.queue.pop()
        {
            operations[flight.id].trace(header.key.part(), &[Starts(Stage::Push)]);
            station.credit_used += flight.credit;
            station.flights.insert(header.key, flight);
            let payload = if header.has_payload { data } else { Span::EMPTY };
            // SAFETY: the operation runs until the chunk is pulled, which `land` refuses before
            // it is sent. The engine drops the network before it fails operations.
            unsafe { self.transport.send(owner, Outgoing { header, payload, block: None })? };
        }
        Ok(())
    }
}

// SAFETY: a contribution lands in a block that travels with the landing. A result lands in a chunk
// of a running operation, which was sent to that one peer and is in no other stage until `received`.
unsafe impl Endpoint for Station {
    fn land(&mut self, from: MemberId, header: &Header) -> Result<Landing, Fault> {
        if header.epoch != self.epoch {
            return Err(Fault::nonsense(from, "a frame of another epoch"));
        }
        if header.kind == Kind::Push {
            let (block, payload) = self.owner.reserve(from, header)?.unzip();
            return Ok(Landing { payload: payload.unwrap_or(Span::EMPTY), block });
        }
        let asked = |flight: &&Flight| {
            let Header { round, signature, .. } = flight.header;
            flight.is_sent
                && (flight.owner, round, signature) == (from, header.round, header.signature)
        };
        let flight = self.flights.get(&header.key).filter(asked);
        let flight =
            flight.ok_or_else(|| Fault::nonsense(from, "a reply that no one asked for"))?;
        let has_result = header.kind == Kind::Pull && header.has_payload;
        Ok(Landing { payload: if has_result { flight.data } else { Span::EMPTY }, block: None })
    }

    fn received(&mut self, from: MemberId, header: Header, landing: Landing) -> Result<(), Fault> {
        self.received_bytes += (HEADER_BYTES + landing.payload.len()) as u64;
        match header.kind {
            Kind::Push => self.owner.handle_push(from, header, landing.block)?,
            Kind::Held => {
                let flight = self.flights.get_mut(&header.key);
                self.credit_used -= flight.map_or(0, |flight| std::mem::take(&mut flight.credit));
            }
            Kind::Pull => {
                if let Some(Flight { id, credit, .. }) = self.flights.remove(&header.key) {
                    self.credit_used -= credit;
                    self.pulled.push_back(Chunk {
                        id,
                        part: header.key.part(),
                        share: header.share,
                    });
                }
            }
        }
        Ok(())
    }

    fn sent(&mut self, Outgoing { header, payload, block }: Outgoing) {
        self.sent_bytes += (HEADER_BYTES + payload.len()) as u64;
        block.into_iter().for_each(|block| self.owner.release(block));
        if header.kind == Kind::Push
            && let Some(flight) = self.flights.get_mut(&header.key)
        {
            flight.is_sent = true;
            self.pushed.push((flight.id, header.key.part()));
        }
    }
}
