//! One lane: a PUSH queue, an owner, and the connections that serve both.
//!
//! One window bounds the bytes that are pushed but not yet pulled. It keeps switch queues short and
//! all hosts in step, and it is what lets an urgent tensor overtake. A chunk is compressed only
//! once the window has admitted it, so the codec's work overlaps the link's, and takes little
//! memory.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use mio::Registry;
use mio::event::Event;
use rustc_hash::FxHashMap;

use super::arrivals::{LaneStep, LaneUpdate};
use super::endpoint::{LaneEndpoint, served_key};
use super::in_flight::InFlightChunk;
use crate::collective::chunk_buffers::ChunkBuffers;
use crate::collective::owner::{Owner, TICK};
use crate::collective::queue::Queue;
use crate::collective::window::Window;
use crate::compute::cores::Cores;
use crate::engine::stages::pinned::PinnedBlock;
use crate::engine::timer::{self, Timer};
use crate::engine::tokens::OWNER_TIMER;
use crate::error::{ErrorKind, with_limit};
use crate::net::{Links, Readiness, Transport};
use crate::plan::{Key, MemberId, Peer, USUAL_CHUNK_BYTES_MAX, View, Views};
use crate::store::{ShardStore, UpdateConfig};
use crate::tensor::Span;
use crate::trace::meter::Meter;
use crate::wire::fault::Fault;
use crate::wire::frame::{HEADER_BYTES, Header, Kind, Outgoing};

/// A host's window (its limit on data pushed but not yet pulled) starts at this many chunks times
/// the number of hosts that own chunks, and each lane gets at least this many.
/// `BYTEPS_SCHEDULING_CREDIT` overrides that.
const CHUNKS_PER_OWNER: usize = 4;

/// The least window for chunks that are larger than usual, of which a host starts with one for each
/// owner. More would push the sockets' buffers out of the core's cache before they are read.
const LARGE_CHUNKS_MIN: usize = 2;

/// The least window for messages, in chunks. An all-to-all hears one sender at a time, and a larger
/// window would let two senders overlap for long at each change.
const FETCHED_CHUNKS: usize = 3;

/// On a long link, a host's windows start larger by this many times the bytes that the link has under way.
/// Each lost packet holds up the chunks behind it for a round trip or two, in both directions.
const ROUND_TRIPS_COVERED: usize = 4;

/// How many bytes of messages a rank asks its host's other ranks for at a time. That is enough to
/// keep the ring buffers from them full.
const NEIGHBOUR_WINDOW_BYTES: usize = 2 << 20;

/// The most bytes that a link is taken to have under way at the start.
const UNDER_WAY_BYTES_MAX: usize = 32 << 20;

/// What a member's lanes are made from.
pub(in crate::engine) struct LaneConfig<'a> {
    pub views: &'a Views,
    pub shards: &'a ShardStore,
    /// The most chunks that all lanes together may have pushed but not yet pulled, if the user has
    /// fixed that limit.
    pub credit: Option<usize>,
    pub meter: &'a Arc<Meter>,
    pub cores: &'a Cores,
}

impl LaneConfig<'_> {
    /// Returns a lane's initial limits on the bytes that it has pushed, and that it has asked senders
    /// for, without having got them back. A host's ranks and their lanes share its link, so each gets a
    /// part of the host's window for pushes.
    fn windows(&self) -> [Window; 2] {
        let View { me, roster, lanes, chunk_bytes, link, .. } = &*self.views.job;
        let frame_bytes = chunk_bytes + HEADER_BYTES;
        if let Some(chunks) = self.credit {
            return [chunks.div_ceil(lanes[*me]).saturating_mul(frame_bytes); 2].map(Window::fixed);
        }
        let sharers = roster.neighbours(*me).len().max(1) * lanes[*me];
        let (per_owner, least) = if *chunk_bytes > USUAL_CHUNK_BYTES_MAX {
            (1, LARGE_CHUNKS_MIN)
        } else {
            (CHUNKS_PER_OWNER, CHUNKS_PER_OWNER)
        };
        let chunks = (per_owner * roster.owner_hosts()).div_ceil(sharers);
        let under_way =
            ROUND_TRIPS_COVERED * link.bytes_under_way().min(UNDER_WAY_BYTES_MAX) / sharers;
        [chunks.max(least), FETCHED_CHUNKS]
            .map(|chunks| Window::growing_from(chunks * frame_bytes + under_way))
    }
}

pub(super) struct Lane {
    /// The lane's connections. This field is dropped first, since the transport refers to buffers
    /// that the other fields own.
    transport: Box<dyn Transport>,
    endpoint: LaneEndpoint,
    me: MemberId,
    /// The PUSH queue: the chunks that wait for room under the limit on data in flight (`Window`).
    queue: Queue<InFlightChunk>,
    /// The same for the chunks of messages, which have a window of their own.
    fetches: Queue<InFlightChunk>,
    /// The chunks that have left the PUSH queue, and are about to be sent.
    admitted: Vec<InFlightChunk>,
    /// The last `UpdateConfig` (the optimizer's settings) that each owner was sent, so that it is
    /// sent only when it changes.
    sent_configs: FxHashMap<Peer, Arc<UpdateConfig>>,
    timer: Timer,
    /// How often the owner looks for contributions that have stopped. On a long link, a pause of a round
    /// trip is only a lost packet.
    tick: Duration,
}

impl Lane {
    /// Makes the lane with this `index`. The transport must be registered with `registry` too, and
    /// that registry's events must go to `notify`.
    pub fn new(
        index: usize,
        transport: Box<dyn Transport>,
        config: &LaneConfig<'_>,
        registry: Option<&Registry>,
    ) -> io::Result<Self> {
        let own_lane = Peer { member: config.views.job.me, lane: index };
        let owner = Owner::new(
            own_lane,
            config.views.clone(),
            config.shards.lend(index),
            config.cores.clone(),
        );
        let endpoint =
            LaneEndpoint::new(Some(index), owner, config.windows(), config.meter.clone());
        let lane =
            Self::of(transport, endpoint, own_lane.member, Timer::new(registry, OWNER_TIMER)?);
        Ok(Self {
            tick: config.views.job.link.round_trip.clamp(TICK, Duration::from_secs(1)),
            ..lane
        })
    }

    /// Makes the lane for the messages between the ranks of this host. It owns no chunks.
    pub fn for_neighbours(
        transport: Box<dyn Transport>,
        config: &LaneConfig<'_>,
    ) -> io::Result<Self> {
        let own_lane = Peer { member: config.views.job.me, lane: 0 };
        let owner = Owner::new(
            own_lane,
            config.views.clone(),
            ShardStore::default().lend(0),
            Cores::default(),
        );
        let windows = [NEIGHBOUR_WINDOW_BYTES; 2].map(Window::fixed);
        let endpoint = LaneEndpoint::new(None, owner, windows, config.meter.clone());
        Ok(Self::of(transport, endpoint, own_lane.member, Timer::new(None, OWNER_TIMER)?))
    }

    fn of(
        transport: Box<dyn Transport>,
        endpoint: LaneEndpoint,
        me: MemberId,
        timer: Timer,
    ) -> Self {
        let (admitted, sent_configs) = Default::default();
        let (queue, fetches) = (Queue::new(), Queue::new());
        Self { transport, endpoint, me, queue, fetches, admitted, sent_configs, timer, tick: TICK }
    }

    /// Sends a frame of a message past the queue and the window. Its payload may lie in `block`.
    ///
    /// # Safety
    /// The payload must stay alive and unwritten until this lane reports `LaneStep::Served` for it,
    /// or is dropped.
    pub unsafe fn send(
        &mut self,
        to: Peer,
        frame: Outgoing,
        block: Option<PinnedBlock>,
    ) -> Result<(), Fault> {
        self.endpoint.own_blocks.extend(served_key(&frame.header).zip(block));
        // SAFETY: the lane reports `LaneStep::Served` only when the transport gives the frame back.
        unsafe { self.transport.send(to, frame) }
    }

    pub fn attach(&mut self, links: Links) -> Result<(), Fault> {
        self.transport.attach(links).map_err(|cause| Fault::Failed {
            kind: ErrorKind::System,
            what: format!("cannot set up its sockets: {}", with_limit(cause)),
        })
    }

    pub fn notify(&mut self, event: &Event) {
        if event.token() == OWNER_TIMER {
            self.timer.handle_event();
            self.endpoint.owner.handle_tick();
        } else {
            self.transport.notify(Readiness {
                token: event.token().0,
                is_readable: event.is_readable(),
                is_writable: event.is_writable(),
                is_closed: event.is_read_closed() || event.is_error(),
            });
        }
    }

    /// The lane's reports of how far its chunks have come, oldest first. The caller empties the
    /// list.
    pub fn updates(&mut self) -> &mut Vec<LaneUpdate> {
        &mut self.endpoint.updates
    }

    pub fn owner(&mut self) -> &mut Owner {
        &mut self.endpoint.owner
    }

    pub fn has_updates(&self) -> bool {
        !self.endpoint.updates.is_empty()
    }

    /// Reports `LaneStep::Wanted` once the chunk `key`, which this lane owns, lacks only this
    /// member's own contribution.
    pub fn await_others(&mut self, key: Key) {
        if self.endpoint.owner.lacks_one_contribution(key) {
            self.endpoint.updates.push(LaneUpdate::Step(key, LaneStep::Wanted { last: None }));
        } else {
            self.endpoint.awaited.insert(key);
        }
    }

    /// Queues a chunk for its owner. A chunk that this member owns goes straight to this lane's
    /// `Owner`, and does not count as data in flight.
    pub fn push(&mut self, mut chunk: InFlightChunk) -> Result<(), Fault> {
        let InFlightChunk { owner, header, priority, .. } = chunk;
        if header.kind == Kind::Fetch {
            self.fetches.push(priority, chunk);
            return Ok(());
        }
        if owner.member != self.me {
            self.queue.push(priority, chunk);
            return Ok(());
        }
        let updates = &mut self.endpoint.updates;
        updates.push(LaneUpdate::Step(header.key, LaneStep::Started));
        if chunk.buffers.compressor.is_some() {
            updates.push(LaneUpdate::Step(header.key, LaneStep::Compressed));
        }
        updates.push(LaneUpdate::Step(header.key, LaneStep::Sent));
        let (out, back) = (chunk.buffers.out, chunk.buffers.back);
        self.endpoint.own_blocks.extend(chunk.take_block().map(|block| (header.key, block)));
        // SAFETY: the buffers stay alive and otherwise unused until this lane reports
        // `LaneStep::Pulled`. `InFlightChunk::new` requires that, and `own_blocks` keeps a block.
        unsafe {
            self.endpoint.owner.handle_own(header, ChunkBuffers { out, back, ..chunk.buffers })
        }
    }

    /// Runs the lane once: takes as many chunks from the PUSH queue as may be in flight, queues
    /// their frames, polls the transport and collects results. After each of these four steps, it
    /// calls `report` with the chunks' progress. Returns whether there may be more to do at once.
    pub fn take_turn(
        &mut self,
        mut report: impl FnMut(&mut Vec<LaneUpdate>),
    ) -> Result<bool, Fault> {
        self.admit();
        report(self.updates());
        self.dispatch()?;
        report(self.updates());
        let worked = self.transport.poll(&mut self.endpoint)?;
        report(self.updates());
        self.endpoint.collect_results()?;
        report(self.updates());
        if self.endpoint.owner.wants_tick() {
            self.timer.set(self.tick);
        }
        Ok(worked)
    }

    /// Moves as many chunks from the PUSH queue to `admitted` as the limit on data in flight
    /// allows. If chunks are waiting, that limit may grow first.
    fn admit(&mut self) {
        let endpoint = &mut self.endpoint;
        let mut has_measured = false;
        let pushes = (&mut self.queue, &mut endpoint.window);
        for (queue, window) in [(&mut self.fetches, &mut endpoint.fetch_window), pushes] {
            if queue.first().is_some() && window.is_due() {
                let now = timer::now();
                window.handle_full(now, self.transport.round_trip(now));
                has_measured = true;
            }
            while queue.first().is_some_and(|next| window.take(next.credit))
                && let Some(chunk) = queue.pop()
            {
                endpoint.updates.push(LaneUpdate::Step(chunk.header.key, LaneStep::Started));
                self.admitted.push(chunk);
            }
            if queue.first().is_none() {
                window.handle_idle();
            }
        }
        if has_measured {
            endpoint.meter().window_bytes.set(endpoint.window.limit() as u64);
        }
    }

    /// Gives the transport frames to send: first the replies of this lane's `Owner`, and then the
    /// chunks in `admitted`, which are compressed here if they need it.
    fn dispatch(&mut self) -> Result<(), Fault> {
        let endpoint = &mut self.endpoint;
        while let Some((to, reply)) = endpoint.owner.poll_reply() {
            // SAFETY: the reply holds the pooled buffer that its payload lies in, which keeps the
            // payload alive. No one writes a result once the owner has computed it.
            unsafe { self.transport.send(to, reply)? };
        }
        for mut chunk in self.admitted.drain(..) {
            let InFlightChunk { owner, header, .. } = chunk;
            if let Some(update_config) = chunk.buffers.update_config.take()
                && self
                    .sent_configs
                    .get(&owner)
                    .is_none_or(|sent| sent.encoded != update_config.encoded)
            {
                let (block, payload) = endpoint.owner.take(update_config.encoded.len())?;
                let packet_bytes = payload.len() as u32;
                let header =
                    Header { kind: Kind::UpdateConfig, has_payload: true, packet_bytes, ..header };
                // SAFETY: `payload` lies in a pooled buffer that was just taken, so nothing else
                // uses it. The frame holds that buffer, which keeps the payload alive.
                unsafe {
                    payload.copy_from(Span::read_only(&update_config.encoded));
                    self.transport.send(owner, Outgoing { header, payload, block: Some(block) })?;
                }
                self.sent_configs.insert(owner, update_config);
            }
            let payload = if header.has_payload { chunk.buffers.out } else { Span::EMPTY };
            let mut frame = Outgoing { header, payload, block: None };
            let overflow = std::mem::take(&mut chunk.buffers.overflow);
            if let Some(compressor) = &chunk.buffers.compressor {
                // SAFETY: `InFlightChunk::new` requires the buffers to stay alive and otherwise
                // unused until this lane reports `LaneStep::Pulled`.
                frame = unsafe { endpoint.owner.compress(header, compressor, payload, &overflow)? };
                endpoint.updates.push(LaneUpdate::Step(header.key, LaneStep::Compressed));
            } else if !overflow.is_empty() {
                // SAFETY: `InFlightChunk::new` requires the buffers to stay alive and otherwise
                // unused until this lane reports `LaneStep::Pulled`.
                frame = unsafe { endpoint.owner.append_overflow(header, payload, &overflow)? };
            }
            if frame.block.is_some() {
                // The frame has a payload of its own, so the chunk's block has served its purpose.
                drop(chunk.take_block());
            }
            endpoint.in_flight.insert(header.key, chunk);
            // SAFETY: the payload is a pooled buffer that the frame keeps alive, or the chunk
            // itself, which `InFlightChunk::new` requires to stay alive and otherwise unused until
            // this lane reports `LaneStep::Pulled`. `buffer_for` accepts no result for the chunk
            // before the frame has been sent.
            unsafe { self.transport.send(owner, frame)? };
        }
        Ok(())
    }
}
