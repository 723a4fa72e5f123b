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

use crate::collective::chunk_buffers::ChunkBuffers;
use crate::collective::owner::{Owner, TICK};
use crate::collective::queue::Queue;
use crate::collective::window::Window;
use crate::compute::kernels::Weighting;
use crate::engine::timer::{self, Timer};
use crate::engine::tokens::OWNER_TIMER;
use crate::error::{ErrorKind, with_limit};
use crate::net::{Endpoint, Links, Readiness, ReceiveBuffer, Transport};
use crate::plan::{Key, MemberId, Peer, View};
use crate::store::{ShardStore, UpdateConfig};
use crate::tensor::Span;
use crate::trace::meter::{LaneMeter, Meter};
use crate::wire::fault::Fault;
use crate::wire::frame::{HEADER_BYTES, Header, Kind, Outgoing};

/// Where the window starts, unless `BYTEPS_SCHEDULING_CREDIT` fixes it.
const CHUNKS_PER_OWNER: usize = 4;

/// However small a compressed chunk is, it holds this share of its size of the window. That bounds
/// how long a lane compresses before it looks at its sockets again.
const CREDIT_DIVISOR_MAX: usize = 32;

/// What a member's lanes are made from.
pub(in crate::engine) struct LaneConfig<'a> {
    pub view: &'a View,
    pub shards: &'a ShardStore,
    /// The user's fixed window for the whole member, in chunks.
    pub credit: Option<usize>,
    pub meter: &'a Arc<Meter>,
}

impl LaneConfig<'_> {
    /// A lane's first window. A host's ranks and their lanes share its link, and so its window.
    fn window(&self) -> Window {
        let View { me, roster, lanes, chunk_bytes, .. } = self.view;
        let frame_bytes = chunk_bytes + HEADER_BYTES;
        if let Some(chunks) = self.credit {
            return Window::fixed(chunks.div_ceil(lanes[*me]).saturating_mul(frame_bytes));
        }
        let sharers = roster.neighbours(*me).len().max(1) * lanes[*me];
        let chunks = (CHUNKS_PER_OWNER * roster.owner_hosts()).div_ceil(sharers);
        Window::growing_from(chunks.max(CHUNKS_PER_OWNER) * frame_bytes)
    }
}

/// A chunk that this rank carries, from the PUSH queue until its result is there.
pub(super) struct InFlightChunk {
    owner: Peer,
    header: Header,
    buffers: ChunkBuffers,
    priority: i32,
    /// What it holds of the window.
    credit: usize,
    /// Until then the transport is reading the cargo, so no result may land there.
    is_sent: bool,
}

impl InFlightChunk {
    /// # Safety
    /// The cargo must stay alive and unused until the lane reports it as pulled, or is dropped.
    pub unsafe fn new(owner: Peer, header: Header, buffers: ChunkBuffers, priority: i32) -> Self {
        let len = buffers.out.len().max(buffers.back.len());
        let on_the_wire = buffers
            .compressor
            .as_ref()
            .map_or(len, |compressor| compressor.wire_bytes(&header, len));
        let credit = HEADER_BYTES + on_the_wire.max(len / CREDIT_DIVISOR_MAX);
        Self { owner, header, buffers, priority, credit, is_sent: false }
    }
}

/// What happens to a flight, in this order.
#[derive(Clone, Copy)]
pub(super) enum LaneStep {
    Started,
    /// Only to a compressed one.
    Compressed,
    Sent,
    /// Likewise.
    Arrived,
    /// With what the result stands for, and the rank that came last.
    Pulled(Weighting, u32),
}

pub(super) type LaneUpdate = (Key, LaneStep);

pub(super) struct Lane {
    /// Dropped first, since it refers to the buffers of the rest.
    transport: Box<dyn Transport>,
    station: LaneEndpoint,
    me: MemberId,
    queue: Queue<InFlightChunk>,
    /// Those that hold credit, and are about to be sent.
    admitted: Vec<InFlightChunk>,
    /// The last that each owner was sent.
    update_config: FxHashMap<Peer, Arc<UpdateConfig>>,
    timer: Timer,
}

/// The side of a lane that the transport calls into.
struct LaneEndpoint {
    index: usize,
    view_number: u16,
    owner: Owner,
    flights: FxHashMap<Key, InFlightChunk>,
    /// Compressed ones, each with its answer.
    arrived: Vec<(InFlightChunk, Header, ReceiveBuffer)>,
    window: Window,
    progress: Vec<LaneUpdate>,
    meter: Arc<Meter>,
}

impl Lane {
    /// Give `notify` the events of `registry`, with which the transport is registered too.
    pub fn new(
        index: usize,
        transport: Box<dyn Transport>,
        config: &LaneConfig<'_>,
        registry: Option<&Registry>,
    ) -> io::Result<Self> {
        let view = config.view;
        let own_lane = Peer { member: view.me, lane: index };
        let shard = config.shards.lend(index);
        let station = LaneEndpoint {
            index,
            view_number: view.number,
            owner: Owner::new(own_lane, view.roster.clone(), view.chunk_bytes, shard),
            flights: FxHashMap::default(),
            arrived: Vec::new(),
            window: config.window(),
            progress: Vec::new(),
            meter: config.meter.clone(),
        };
        station.meter().window_bytes.set(station.window.limit() as u64);
        let timer = Timer::new(registry, OWNER_TIMER)?;
        let (me, update_config) = (view.me, FxHashMap::default());
        Ok(Self {
            transport,
            station,
            me,
            queue: Queue::new(),
            admitted: Vec::new(),
            update_config,
            timer,
        })
    }

    pub fn attach(&mut self, sockets: Links) -> Result<(), Fault> {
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
            self.transport.notify(Readiness {
                token: event.token().0,
                is_readable: event.is_readable(),
                is_writable: event.is_writable(),
                is_closed: event.is_read_closed() || event.is_error(),
            });
        }
    }

    /// Oldest first, for the caller to empty.
    pub fn progress(&mut self) -> &mut Vec<LaneUpdate> {
        &mut self.station.progress
    }

    pub fn owner(&mut self) -> &mut Owner {
        &mut self.station.owner
    }

    pub fn has_progress(&self) -> bool {
        !self.station.progress.is_empty()
    }

    pub fn push(&mut self, flight: InFlightChunk) -> Result<(), Fault> {
        let InFlightChunk { owner, header, priority, .. } = flight;
        if owner.member != self.me {
            self.queue.push(priority, flight);
            return Ok(());
        }
        let compressed = flight.buffers.compressor.is_some().then_some(LaneStep::Compressed);
        let steps =
            [Some(LaneStep::Started), compressed, Some(LaneStep::Sent)].into_iter().flatten();
        self.station.progress.extend(steps.map(|step| (header.key, step)));
        // SAFETY: the promise made to `InFlightChunk::new`.
        unsafe { self.station.owner.handle_own(header, flight.buffers) }
    }

    /// Gives each stage a turn, and lends the progress so far to `note` after each. Returns whether
    /// there may be more to do at once.
    pub fn take_turn(&mut self, mut note: impl FnMut(&mut Vec<LaneUpdate>)) -> Result<bool, Fault> {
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
            station.progress.push((flight.header.key, LaneStep::Started));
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
            let InFlightChunk { owner, header, .. } = flight;
            let is_known = |update_config: &Arc<UpdateConfig>| {
                self.update_config
                    .get(&owner)
                    .is_some_and(|known| known.encoded == update_config.encoded)
            };
            if let Some(update_config) =
                flight.buffers.update_config.take().filter(|update_config| !is_known(update_config))
            {
                let (block, payload) = station.owner.take(update_config.encoded.len())?;
                let (kind, packet_bytes) = (Kind::UpdateConfig, payload.len() as u32);
                let header = Header { kind, has_payload: true, packet_bytes, ..header };
                // SAFETY: the block is this frame's alone, and keeps the payload alive.
                unsafe {
                    payload.copy_from(Span::read_only(&update_config.encoded));
                    self.transport.send(owner, Outgoing { header, payload, block: Some(block) })?;
                }
                self.update_config.insert(owner, update_config);
            }
            let payload = if header.has_payload { flight.buffers.out } else { Span::EMPTY };
            let mut frame = Outgoing { header, payload, block: None };
            let overflow = std::mem::take(&mut flight.buffers.overflow);
            if let Some(compressor) = &flight.buffers.compressor {
                // SAFETY: the promise made to `InFlightChunk::new`.
                frame = unsafe { station.owner.compress(header, compressor, payload, &overflow)? };
                station.progress.push((header.key, LaneStep::Compressed));
            } else if !overflow.is_empty() {
                // SAFETY: the promise made to `InFlightChunk::new`.
                frame = unsafe { station.owner.append_overflow(header, payload, &overflow)? };
            }
            station.flights.insert(header.key, flight);
            // SAFETY: the promise made to `InFlightChunk::new`; `land` refuses a result before it is sent.
            unsafe { self.transport.send(owner, frame)? };
        }
        Ok(())
    }
}

impl LaneEndpoint {
    fn meter(&self) -> &LaneMeter {
        &self.meter.lanes[self.index]
    }

    /// Decompresses what has arrived, and collects the results of this lane's own owner.
    fn finish_flights(&mut self) -> Result<(), Fault> {
        for (flight, answer, ReceiveBuffer { payload, block }) in self.arrived.drain(..) {
            // SAFETY: the promise made to `InFlightChunk::new`; the whole payload has been received.
            unsafe { self.owner.decompress((flight.owner, &answer), payload, &flight.buffers)? };
            block.into_iter().for_each(|block| self.owner.release(block));
            self.progress.push((answer.key, LaneStep::Pulled(answer.weighting, answer.last)));
        }
        while let Some(Header { key, weighting, last, signature, .. }) =
            self.owner.poll_own_result()
        {
            self.progress
                .extend(signature.codec_tag.is_active().then_some((key, LaneStep::Arrived)));
            self.progress.push((key, LaneStep::Pulled(weighting, last)));
        }
        Ok(())
    }

    /// Room for a payload that does not go into a tensor as it is.
    fn reserve(&mut self, from: Peer, header: &Header) -> Result<ReceiveBuffer, Fault> {
        let (block, payload) = self.owner.reserve(from, header)?.unzip();
        Ok(ReceiveBuffer { payload: payload.unwrap_or(Span::EMPTY), block })
    }
}

// SAFETY: a contribution or a compressed result lands in a block that travels with the landing. Any
// other result lands in the chunk of a flight, which was sent to that one peer and is in no other
// stage until `received`.
unsafe impl Endpoint for LaneEndpoint {
    fn land(&mut self, from: Peer, header: &Header) -> Result<ReceiveBuffer, Fault> {
        if header.view_number != self.view_number {
            return Err(Fault::protocol_violation(from.member, "a frame of another view"));
        }
        if matches!(header.kind, Kind::Push | Kind::UpdateConfig) {
            return self.reserve(from, header);
        }
        let asked = |flight: &&InFlightChunk| {
            let Header { round, signature, .. } = flight.header;
            flight.is_sent
                && (flight.owner, round, signature) == (from, header.round, header.signature)
        };
        let flight = self.flights.get(&header.key).filter(asked);
        let flight = flight.ok_or_else(|| {
            Fault::protocol_violation(from.member, "a reply that no one asked for")
        })?;
        let has_result = header.kind == Kind::Pull && header.has_payload;
        if has_result && flight.buffers.compressor.is_some() && header.packet_bytes > 0 {
            return self.reserve(from, header);
        }
        Ok(ReceiveBuffer {
            payload: if has_result { flight.buffers.back } else { Span::EMPTY },
            block: None,
        })
    }

    fn received(
        &mut self,
        from: Peer,
        header: Header,
        receive_buffer: ReceiveBuffer,
    ) -> Result<(), Fault> {
        self.meter().received_bytes.add((HEADER_BYTES + receive_buffer.payload.len()) as u64);
        match header.kind {
            Kind::Push | Kind::UpdateConfig => {
                self.owner.handle_push(from, header, receive_buffer.block)?
            }
            Kind::Held => {
                let flight = self.flights.get_mut(&header.key);
                self.window
                    .handle_held(flight.map_or(0, |flight| std::mem::take(&mut flight.credit)));
            }
            Kind::Pull => {
                let Some(flight) = self.flights.remove(&header.key) else { return Ok(()) };
                self.window.handle_pulled(flight.credit);
                if flight.buffers.compressor.is_none() {
                    self.progress
                        .push((header.key, LaneStep::Pulled(header.weighting, header.last)));
                } else {
                    self.progress.push((header.key, LaneStep::Arrived));
                    self.arrived.push((flight, header, receive_buffer));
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
            self.progress.push((header.key, LaneStep::Sent));
        }
    }
}
