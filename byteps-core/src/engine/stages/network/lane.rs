//! One lane: a PUSH queue, an owner, and the connections that serve both.
//!
//! One window bounds the bytes that are pushed but not yet pulled. It keeps switch queues short and
//! all hosts in step, and it is what lets an urgent tensor overtake. A chunk is compressed only once
//! the window has admitted it, so the codec's work overlaps the link's, and takes little memory.

use std::io;
use std::sync::Arc;

use mio::Registry;
use mio::event::Event;
use rustc_hash::FxHashMap;

use crate::collective::chunk_buffers::Cargo;
use crate::collective::owner::{Owner, TICK};
use crate::collective::queue::Queue;
use crate::collective::window::Window;
use crate::compute::kernels::Share;
use crate::compute::optim::Formulas;
use crate::engine::timer::{self, Timer};
use crate::engine::tokens::{OWNER_TIMER, watch};
use crate::error::{ErrorKind, with_limit};
use crate::net::{Endpoint, Landing, Sockets, Transport};
use crate::plan::{Key, MemberId, Peer, Roster};
use crate::shm::segment::PIECE_BYTES;
use crate::store::Terms;
use crate::tensor::Span;
use crate::trace::meter::{LaneMeter, Meter};
use crate::wire::fault::Fault;
use crate::wire::frame::{HEADER_BYTES, Header, Kind, Outgoing};

/// Where the window starts, unless `BYTEPS_SCHEDULING_CREDIT` fixes it.
const CHUNKS_PER_OWNER: usize = 4;

/// However small a compressed chunk is, it holds this share of its size of the window. That bounds
/// how long a lane compresses before it looks at its sockets again.
const CREDIT_DIVISOR_MAX: usize = 32;

/// What a member's lanes have in common.
#[derive(Clone)]
pub(crate) struct Setting {
    pub me: MemberId,
    pub roster: Arc<Roster>,
    /// How many each member has.
    pub lanes: Vec<usize>,
    pub chunk_bytes: usize,
    pub credit: Option<usize>,
    pub min_compress_bytes: usize,
    pub formulas: Formulas,
}

impl Setting {
    /// That of a job of one, whose rank is its own owner.
    pub fn alone(formulas: Formulas) -> Self {
        let (roster, lanes, chunk_bytes) = (Arc::new(Roster::new(1, &[0])), vec![1], PIECE_BYTES);
        Self { me: 0, roster, lanes, chunk_bytes, credit: None, min_compress_bytes: 0, formulas }
    }

    /// Who owns the chunk at `position` in the stream of all tensors.
    pub fn owner(&self, position: u64) -> Peer {
        let place = self.roster.place(position);
        Peer { member: place.owner, lane: place.lane(self.lanes[place.owner]) }
    }

    pub fn new_owner(&self, lane: usize) -> Owner {
        let (me, roster) = (Peer { member: self.me, lane }, self.roster.clone());
        Owner::new(me, roster, self.chunk_bytes, self.formulas.clone())
    }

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
    cargo: Cargo,
    priority: i32,
    /// What it holds of the window.
    credit: usize,
    /// Until then the transport is reading the cargo, so no result may land there.
    is_sent: bool,
}

impl Flight {
    /// # Safety
    /// The cargo must stay alive and unused until the lane reports it as pulled, or is dropped.
    pub unsafe fn new(owner: Peer, header: Header, cargo: Cargo, priority: i32) -> Self {
        let len = cargo.out.len().max(cargo.back.len());
        let on_the_wire = cargo.coder.as_ref().map_or(len, |coder| coder.wire_bytes(&header, len));
        let credit = HEADER_BYTES + on_the_wire.max(len / CREDIT_DIVISOR_MAX);
        Self { owner, header, cargo, priority, credit, is_sent: false }
    }
}

/// What happens to a flight, in this order.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Started,
    /// Only to a compressed one.
    Compressed,
    Sent,
    /// Likewise.
    Arrived,
    /// With what the result stands for, and the rank that came last.
    Pulled(Share, u32),
}

pub(super) type Progress = (Key, Step);

pub(super) struct Lane {
    /// Dropped first, since it refers to the buffers of the rest.
    transport: Box<dyn Transport>,
    station: Station,
    me: MemberId,
    queue: Queue<Flight>,
    /// Those that hold credit, and are about to be sent.
    admitted: Vec<Flight>,
    /// The last that each owner was sent.
    terms: FxHashMap<Peer, Arc<Terms>>,
    timer: Timer,
}

/// The side of a lane that the transport calls into.
struct Station {
    index: usize,
    epoch: u16,
    owner: Owner,
    flights: FxHashMap<Key, Flight>,
    /// Compressed ones, each with its answer.
    arrived: Vec<(Flight, Header, Landing)>,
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
        let station = Station {
            index,
            epoch: setting.roster.epoch,
            owner: setting.new_owner(index),
            flights: FxHashMap::default(),
            arrived: Vec::new(),
            window: setting.window(),
            progress: Vec::new(),
            meter,
        };
        station.meter().window_bytes.set(station.window.limit() as u64);
        let timer = Timer::new()?;
        watch(registry, &timer, OWNER_TIMER)?;
        let (me, terms) = (setting.me, FxHashMap::default());
        Ok(Self { transport, station, me, queue: Queue::new(), admitted: Vec::new(), terms, timer })
    }

    pub fn attach(&mut self, sockets: Sockets) -> Result<(), Fault> {
        self.transport.attach(sockets).map_err(|cause| Fault::Failed {
            kind: ErrorKind::System,
            what: format!("cannot set up its sockets: {}", with_limit(cause)),
        })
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

    pub fn owner(&mut self) -> &mut Owner {
        &mut self.station.owner
    }

    pub fn has_progress(&self) -> bool {
        !self.station.progress.is_empty()
    }

    pub fn push(&mut self, flight: Flight) -> Result<(), Fault> {
        let Flight { owner, header, priority, .. } = flight;
        if owner.member != self.me {
            self.queue.push(priority, flight);
            return Ok(());
        }
        let compressed = flight.cargo.coder.is_some().then_some(Step::Compressed);
        let steps = [Some(Step::Started), compressed, Some(Step::Sent)].into_iter().flatten();
        self.station.progress.extend(steps.map(|step| (header.key, step)));
        // SAFETY: the promise made to `Flight::new`.
        unsafe { self.station.owner.handle_own(header, flight.cargo) }
    }

    /// Gives each stage a turn, and lends the progress so far to `note` after each. Returns whether
    /// there may be more to do at once.
    pub fn take_turn(&mut self, mut note: impl FnMut(&mut Vec<Progress>)) -> Result<bool, Fault> {
        self.admit();
        note(self.progress());
        self.dispatch()?;
        note(self.progress());
        let worked = self.transport.poll(&mut self.station)?;
        note(self.progress());
        self.station.finish_flights()?;
        note(self.progress());
        if self.station.owner.wants_tick() {
            self.timer.set(TICK);
        }
        Ok(worked)
    }

    /// Takes as many chunks as the window allows.
    fn admit(&mut self) {
        let station = &mut self.station;
        if self.queue.first().is_some() && station.window.is_due() {
            let now = timer::now();
            station.window.handle_full(now, self.transport.round_trip(now));
            station.meter().window_bytes.set(station.window.limit() as u64);
        }
        while self.queue.first().is_some_and(|next| station.window.take(next.credit))
            && let Some(flight) = self.queue.pop()
        {
            station.progress.push((flight.header.key, Step::Started));
            self.admitted.push(flight);
        }
        if self.queue.first().is_none() {
            station.window.handle_idle();
        }
    }

    /// Gives the transport the owner's replies, and then the admitted chunks.
    fn dispatch(&mut self) -> Result<(), Fault> {
        let station = &mut self.station;
        while let Some((to, reply)) = station.owner.poll_reply() {
            // SAFETY: the block keeps the payload alive, and no one writes a result once it is made.
            unsafe { self.transport.send(to, reply)? };
        }
        for mut flight in self.admitted.drain(..) {
            let Flight { owner, header, .. } = flight;
            let is_known = |terms: &Arc<Terms>| {
                self.terms.get(&owner).is_some_and(|known| known.encoded == terms.encoded)
            };
            if let Some(terms) = flight.cargo.terms.take().filter(|terms| !is_known(terms)) {
                let (block, payload) = station.owner.take(terms.encoded.len())?;
                let (kind, packet_bytes) = (Kind::Terms, payload.len() as u32);
                let header = Header { kind, has_payload: true, packet_bytes, ..header };
                // SAFETY: the block is this frame's alone, and keeps the payload alive.
                unsafe {
                    payload.copy_from(Span::read_only(&terms.encoded));
                    self.transport.send(owner, Outgoing { header, payload, block: Some(block) })?;
                }
                self.terms.insert(owner, terms);
            }
            let payload = if header.has_payload { flight.cargo.out } else { Span::EMPTY };
            let mut frame = Outgoing { header, payload, block: None };
            let overflow = std::mem::take(&mut flight.cargo.overflow);
            if let Some(coder) = &flight.cargo.coder {
                // SAFETY: the promise made to `Flight::new`.
                frame = unsafe { station.owner.compress(header, coder, payload, &overflow)? };
                station.progress.push((header.key, Step::Compressed));
            } else if !overflow.is_empty() {
                // SAFETY: the promise made to `Flight::new`.
                frame = unsafe { station.owner.append_overflow(header, payload, &overflow)? };
            }
            station.flights.insert(header.key, flight);
            // SAFETY: the promise made to `Flight::new`; `land` refuses a result before it is sent.
            unsafe { self.transport.send(owner, frame)? };
        }
        Ok(())
    }
}

impl Station {
    fn meter(&self) -> &LaneMeter {
        &self.meter.lanes[self.index]
    }

    /// Decompresses what has arrived, and collects the results of this lane's own owner.
    fn finish_flights(&mut self) -> Result<(), Fault> {
        for (flight, answer, Landing { payload, block }) in self.arrived.drain(..) {
            // SAFETY: the promise made to `Flight::new`; the whole payload has been received.
            unsafe { self.owner.decompress((flight.owner, &answer), payload, &flight.cargo)? };
            block.into_iter().for_each(|block| self.owner.release(block));
            self.progress.push((answer.key, Step::Pulled(answer.share, answer.last)));
        }
        while let Some(Header { key, share, last, signature, .. }) = self.owner.poll_own_result() {
            self.progress.extend(signature.mark.is_active().then_some((key, Step::Arrived)));
            self.progress.push((key, Step::Pulled(share, last)));
        }
        Ok(())
    }

    /// Room for a payload that does not go into a tensor as it is.
    fn reserve(&mut self, from: Peer, header: &Header) -> Result<Landing, Fault> {
        let (block, payload) = self.owner.reserve(from, header)?.unzip();
        Ok(Landing { payload: payload.unwrap_or(Span::EMPTY), block })
    }
}

// SAFETY: a contribution or a compressed result lands in a block that travels with the landing. Any
// other result lands in the chunk of a flight, which was sent to that one peer and is in no other
// stage until `received`.
unsafe impl Endpoint for Station {
    fn land(&mut self, from: Peer, header: &Header) -> Result<Landing, Fault> {
        if header.epoch != self.epoch {
            return Err(Fault::nonsense(from.member, "a frame of another epoch"));
        }
        if matches!(header.kind, Kind::Push | Kind::Terms) {
            return self.reserve(from, header);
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
        if has_result && flight.cargo.coder.is_some() && header.packet_bytes > 0 {
            return self.reserve(from, header);
        }
        Ok(Landing {
            payload: if has_result { flight.cargo.back } else { Span::EMPTY },
            block: None,
        })
    }

    fn received(&mut self, from: Peer, header: Header, landing: Landing) -> Result<(), Fault> {
        self.meter().received_bytes.add((HEADER_BYTES + landing.payload.len()) as u64);
        match header.kind {
            Kind::Push | Kind::Terms => self.owner.handle_push(from, header, landing.block)?,
            Kind::Held => {
                let flight = self.flights.get_mut(&header.key);
                self.window
                    .handle_held(flight.map_or(0, |flight| std::mem::take(&mut flight.credit)));
            }
            Kind::Pull => {
                let Some(flight) = self.flights.remove(&header.key) else { return Ok(()) };
                self.window.handle_pulled(flight.credit);
                if flight.cargo.coder.is_none() {
                    self.progress.push((header.key, Step::Pulled(header.share, header.last)));
                } else {
                    self.progress.push((header.key, Step::Arrived));
                    self.arrived.push((flight, header, landing));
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
            self.progress.push((header.key, Step::Sent));
        }
    }
}
