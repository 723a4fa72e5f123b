//! One lane: a PUSH queue, an owner, and the connections that serve both.
//!
//! One window bounds the bytes that are pushed but not yet pulled. It keeps switch queues short and
//! all hosts in step, and it is what lets an urgent tensor overtake.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use mio::Registry;
use mio::event::Event;
use rustc_hash::FxHashMap;

use crate::kernels::Share;
use crate::pipeline::meter::{LaneMeter, Meter};
use crate::pipeline::timer::Timer;
use crate::pipeline::tokens::{OWNER_TIMER, watch};
use crate::plan::{Key, MemberId, Peer, Roster};
use crate::protocol::fault::Fault;
use crate::protocol::frame::{HEADER_BYTES, Header, Kind, Outgoing};
use crate::protocol::owner::{Owner, TICK};
use crate::protocol::queue::Queue;
use crate::protocol::window::Window;
use crate::tensor::Span;
use crate::transport::{Endpoint, Landing, Transport};

/// Where the window starts, unless `BYTEPS_SCHEDULING_CREDIT` fixes it.
const CHUNKS_PER_OWNER: usize = 4;

/// What a member's lanes have in common.
pub(crate) struct Setting {
    pub me: MemberId,
    pub roster: Arc<Roster>,
    /// How many each member has.
    pub lanes: Vec<usize>,
    pub chunk_bytes: usize,
    pub credit: Option<usize>,
}

impl Setting {
    /// A host's ranks and their lanes share its link, and so its window.
    fn window(&self) -> Window {
        let (lanes, frame_bytes) = (self.lanes[self.me], self.chunk_bytes + HEADER_BYTES);
        if let Some(chunks) = self.credit {
            return Window::fixed(chunks.div_ceil(lanes).saturating_mul(frame_bytes));
        }
        let sharers = self.roster.neighbours(self.me).len().max(1) * lanes;
        let chunks = (CHUNKS_PER_OWNER * self.roster.owner_hosts()).div_ceil(sharers);
        Window::growing_from(chunks.max(CHUNKS_PER_OWNER) * frame_bytes)
    }
}

/// A chunk that this rank carries, from the PUSH queue until its result is there.
pub(super) struct Flight {
    owner: Peer,
    header: Header,
    data: Span,
    priority: i32,
    /// What it holds of the window.
    credit: usize,
    /// Until then the transport is reading `data`, so no result may land there.
    is_sent: bool,
}

impl Flight {
    /// # Safety
    /// `data` must stay alive and unused until the lane reports it as pulled, or is dropped.
    pub unsafe fn new(owner: Peer, header: Header, data: Span, priority: i32) -> Self {
        Self { owner, header, data, priority, credit: HEADER_BYTES + data.len(), is_sent: false }
    }
}

/// What happens to every flight, in this order.
#[derive(Clone, Copy)]
pub(super) enum Progress {
    Started(Key),
    Sent(Key),
    /// With what the result stands for, and the rank that came last.
    Pulled(Key, Share, u32),
}

pub(super) struct Lane {
    /// Dropped first, since it refers to the buffers of the rest.
    transport: Box<dyn Transport>,
    station: Station,
    me: MemberId,
    queue: Queue<Flight>,
    timer: Timer,
}

/// The side of a lane that the transport calls into.
struct Station {
    index: usize,
    epoch: u16,
    owner: Owner,
    flights: FxHashMap<Key, Flight>,
    window: Window,
    progress: Vec<Progress>,
    meter: Arc<Meter>,
}

impl Lane {
    /// Give `notify` the events of `registry`, with which the transport is registered too.
    pub fn new(
        index: usize,
        transport: Box<dyn Transport>,
        setting: &Setting,
        meter: Arc<Meter>,
        registry: &Registry,
    ) -> io::Result<Self> {
        let Setting { me, ref roster, chunk_bytes, .. } = *setting;
        let station = Station {
            index,
            epoch: roster.epoch,
            owner: Owner::new(Peer { member: me, lane: index }, roster.clone(), chunk_bytes),
            flights: FxHashMap::default(),
            window: setting.window(),
            progress: Vec::new(),
            meter,
        };
        station.meter().window_bytes.set(station.window.limit() as u64);
        let timer = Timer::new()?;
        watch(registry, &timer, OWNER_TIMER)?;
        Ok(Self { transport, station, me, queue: Queue::new(), timer })
    }

    pub fn notify(&mut self, event: &Event) {
        if event.token() == OWNER_TIMER {
            self.timer.handle_event();
            self.station.owner.handle_tick();
        } else {
            self.transport.notify(event);
        }
    }

    /// Oldest first, for the caller to empty.
    pub fn progress(&mut self) -> &mut Vec<Progress> {
        &mut self.station.progress
    }

    pub fn push(&mut self, flight: Flight) -> Result<(), Fault> {
        let Flight { owner, header, data, priority, .. } = flight;
        if owner.member != self.me {
            self.queue.push(priority, flight);
            return Ok(());
        }
        self.station.progress.extend([Progress::Started(header.key), Progress::Sent(header.key)]);
        // SAFETY: the promise made to `Flight::new`.
        unsafe { self.station.owner.handle_own(header, data) }
    }

    /// Follows `dispatch`. Returns whether there may be more to do at once.
    pub fn poll(&mut self) -> Result<bool, Fault> {
        let worked = self.transport.poll(&mut self.station)?;
        while let Some(Header { key, share, last, .. }) = self.station.owner.poll_own_result() {
            self.station.progress.push(Progress::Pulled(key, share, last));
        }
        if self.station.owner.wants_tick() {
            self.timer.set(TICK);
        }
        Ok(worked)
    }

    /// Gives the transport the owner's replies, then as many chunks as the window allows.
    pub fn dispatch(&mut self) -> Result<(), Fault> {
        let station = &mut self.station;
        while let Some((to, reply)) = station.owner.poll_reply() {
            // SAFETY: the block keeps the payload alive, and no one writes a result once it is made.
            unsafe { self.transport.send(to, reply)? };
        }
        if self.queue.first().is_some() && station.window.is_due() {
            let now = Instant::now();
            station.window.handle_full(now, self.transport.round_trip(now));
            station.meter().window_bytes.set(station.window.limit() as u64);
        }
        while self.queue.first().is_some_and(|next| station.window.take(next.credit))
            && let Some(flight @ Flight { owner, header, data, .. }) = self.queue.pop()
        {
            station.progress.push(Progress::Started(header.key));
            station.flights.insert(header.key, flight);
            let payload = if header.has_payload { data } else { Span::EMPTY };
            // SAFETY: the promise made to `Flight::new`; `land` refuses a result before it is sent.
            unsafe { self.transport.send(owner, Outgoing { header, payload, block: None })? };
        }
        if self.queue.first().is_none() {
            station.window.handle_idle();
        }
        Ok(())
    }
}

impl Station {
    fn meter(&self) -> &LaneMeter {
        &self.meter.lanes[self.index]
    }
}

// SAFETY: a contribution lands in a block that travels with the landing. A result lands in the
// chunk of a flight, which was sent to that one peer and is in no other stage until `received`.
unsafe impl Endpoint for Station {
    fn land(&mut self, from: Peer, header: &Header) -> Result<Landing, Fault> {
        if header.epoch != self.epoch {
            return Err(Fault::nonsense(from.member, "a frame of another epoch"));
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
            flight.ok_or_else(|| Fault::nonsense(from.member, "a reply that no one asked for"))?;
        let has_result = header.kind == Kind::Pull && header.has_payload;
        Ok(Landing { payload: if has_result { flight.data } else { Span::EMPTY }, block: None })
    }

    fn received(&mut self, from: Peer, header: Header, landing: Landing) -> Result<(), Fault> {
        self.meter().received_bytes.add((HEADER_BYTES + landing.payload.len()) as u64);
        match header.kind {
            Kind::Push => self.owner.handle_push(from, header, landing.block)?,
            Kind::Held => {
                let flight = self.flights.get_mut(&header.key);
                self.window
                    .handle_held(flight.map_or(0, |flight| std::mem::take(&mut flight.credit)));
            }
            Kind::Pull => {
                if let Some(Flight { credit, .. }) = self.flights.remove(&header.key) {
                    self.window.handle_pulled(credit);
                    self.progress.push(Progress::Pulled(header.key, header.share, header.last));
                }
            }
        }
        Ok(())
    }

    fn sent(&mut self, Outgoing { header, payload, block }: Outgoing) {
        self.meter().sent_bytes.add((HEADER_BYTES + payload.len()) as u64);
        block.into_iter().for_each(|block| self.owner.release(block));
        if header.kind == Kind::Push
            && let Some(flight) = self.flights.get_mut(&header.key)
        {
            flight.is_sent = true;
            self.progress.push(Progress::Sent(header.key));
        }
    }
}
