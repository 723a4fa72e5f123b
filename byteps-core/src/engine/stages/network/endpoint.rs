//! What a lane does with the frames that its transport receives, and with those that it has sent.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::arrivals::{LaneStep, LaneUpdate, Mail};
use super::in_flight::InFlightChunk;
use crate::collective::owner::Owner;
use crate::collective::window::Window;
use crate::engine::stages::messages::is_mail;
use crate::engine::stages::pinned::PinnedBlock;
use crate::net::{Endpoint, ReceiveBuffer, Retention};
use crate::plan::{Key, Peer, Rule};
use crate::tensor::Span;
use crate::trace::meter::{LaneMeter, Meter};
use crate::wire::fault::Fault;
use crate::wire::frame::{HEADER_BYTES, Header, Kind, Outgoing, SMALL_MESSAGE_BYTES_MAX};

/// The side of a lane that the transport calls into.
pub(super) struct LaneEndpoint {
    /// The lane's index, or `None` for the lane between the ranks of this host.
    index: Option<usize>,
    pub owner: Owner,
    /// The chunks that have been given to the transport, and have no result yet.
    pub in_flight: FxHashMap<Key, InFlightChunk>,
    /// The chunks whose compressed results wait to be decompressed, each with its result's header
    /// and payload.
    arrived: Vec<(InFlightChunk, Header, ReceiveBuffer)>,
    /// The chunks from `Lane::await_others` that still lack other hosts' contributions.
    pub awaited: FxHashSet<Key>,
    /// The blocks of the chunks on a device that `owner` is working on, or that are being sent to
    /// the receiver of a message.
    pub own_blocks: FxHashMap<Key, PinnedBlock>,
    pub window: Window,
    /// The window for the chunks of messages that this lane has asked for. Sharing one window could
    /// deadlock: the answers need the sender's pinned blocks, which its pushes may hold until they get
    /// room.
    pub fetch_window: Window,
    pub updates: Vec<LaneUpdate>,
    meter: Arc<Meter>,
}

/// The key of the send's chunk that a frame carries, if it carries one.
pub(super) fn served_key(header: &Header) -> Option<Key> {
    match header.kind {
        Kind::Offer if header.has_payload => Some(header.key),
        Kind::Pull if header.signature.rule == Rule::Message => {
            Some(Key::new(header.round as u32, header.key.part()))
        }
        _ => None,
    }
}

impl LaneEndpoint {
    pub fn new(
        index: Option<usize>,
        owner: Owner,
        [window, fetch_window]: [Window; 2],
        meter: Arc<Meter>,
    ) -> Self {
        let (in_flight, arrived, awaited, own_blocks, updates) = Default::default();
        let new = Self {
            index,
            owner,
            in_flight,
            arrived,
            awaited,
            own_blocks,
            window,
            fetch_window,
            updates,
            meter,
        };
        new.meter().window_bytes.set(new.window.limit() as u64);
        new
    }

    pub fn meter(&self) -> &LaneMeter {
        self.index.map_or(&self.meter.neighbour_lane, |index| &self.meter.lanes[index])
    }

    /// Takes a pooled buffer for a small message that comes with its offer. Any other frame from the
    /// other end of a message has no payload.
    fn reserve_for_mail(&mut self, from: Peer, header: &Header) -> Result<ReceiveBuffer, Fault> {
        let bytes = header.signature.bytes as usize;
        if !header.has_payload {
            return Ok(ReceiveBuffer { payload: Span::EMPTY, block: None });
        }
        if header.kind != Kind::Offer || bytes > SMALL_MESSAGE_BYTES_MAX {
            return Err(Fault::protocol_violation(from.member, "a message that was not asked for"));
        }
        let (block, payload) = self.owner.take(bytes)?;
        Ok(ReceiveBuffer { payload, block: Some(block) })
    }

    /// Decompresses the results that have arrived, and collects the results of the chunks that this
    /// lane itself owns.
    pub fn collect_results(&mut self) -> Result<(), Fault> {
        for (mut chunk, answer, ReceiveBuffer { payload, block }) in self.arrived.drain(..) {
            // SAFETY: `InFlightChunk::new` requires the buffers to stay alive and otherwise unused
            // until this lane reports `LaneStep::Pulled`, which it does below. A result enters
            // `arrived` only once its whole payload has been received.
            unsafe { self.owner.decompress((chunk.owner, &answer), payload, &chunk.buffers)? };
            self.owner.release(block);
            self.updates
                .push(LaneUpdate::Step(answer.key, LaneStep::pulled(&answer, chunk.take_block())));
        }
        while let Some(result @ Header { key, signature, .. }) = self.owner.poll_own_result() {
            if signature.codec_tag.is_active() {
                self.updates.push(LaneUpdate::Step(key, LaneStep::Arrived));
            }
            self.updates.push(LaneUpdate::Step(
                key,
                LaneStep::pulled(&result, self.own_blocks.remove(&key)),
            ));
        }
        Ok(())
    }

    /// Takes a pooled buffer to receive a frame's payload into, for a payload that is not read
    /// straight into a tensor.
    fn reserve(&mut self, from: Peer, header: &Header) -> Result<ReceiveBuffer, Fault> {
        let (block, payload) = self.owner.reserve(from, header)?.unzip();
        Ok(ReceiveBuffer { payload: payload.unwrap_or(Span::EMPTY), block })
    }
}

// SAFETY: `buffer_for` returns memory that stays alive and otherwise unused until `received`. A
// contribution or a compressed result is read into a pooled buffer that the `ReceiveBuffer` holds.
// Any other result is read into an `InFlightChunk` that was sent to that one peer, and
// `InFlightChunk::new` requires that nothing else uses its memory.
unsafe impl Endpoint for LaneEndpoint {
    fn buffer_for(&mut self, from: Peer, header: &Header) -> Result<Option<ReceiveBuffer>, Fault> {
        if is_mail(header) {
            return self.reserve_for_mail(from, header).map(Some);
        }
        if matches!(header.kind, Kind::Push | Kind::UpdateConfig) {
            return self.reserve(from, header).map(Some);
        }
        let asked = |chunk: &&mut InFlightChunk| {
            let Header { round, signature, .. } = chunk.header;
            chunk.is_sent
                && matches!(header.kind, Kind::Pull | Kind::Held)
                && chunk.header.view_number == header.view_number
                && (chunk.owner, round, signature) == (from, header.round, header.signature)
        };
        let chunk = self.in_flight.get_mut(&header.key).filter(asked);
        let chunk = chunk.ok_or_else(|| {
            Fault::protocol_violation(from.member, "a reply that no one asked for")
        })?;
        let has_result = header.kind == Kind::Pull && header.has_payload;
        if has_result && !chunk.make_room_for_result() {
            return Ok(None);
        }
        if has_result && chunk.buffers.compressor.is_some() && header.packet_bytes > 0 {
            return self.reserve(from, header).map(Some);
        }
        let payload = if has_result { chunk.buffers.back } else { Span::EMPTY };
        Ok(Some(ReceiveBuffer { payload, block: None }))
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
                self.owner.handle_push(from, header, receive_buffer.block)?;
                let key = header.key;
                if self.awaited.contains(&key) && self.owner.lacks_one_contribution(key) {
                    self.awaited.remove(&key);
                    self.updates
                        .push(LaneUpdate::Step(key, LaneStep::Wanted { last: Some(header.last) }));
                }
            }
            Kind::Offer | Kind::Fetch | Kind::Receipt => {
                let lane = self.index.unwrap_or(0);
                self.updates.push(LaneUpdate::Mail(Mail {
                    from,
                    lane,
                    header,
                    buffer: receive_buffer,
                }));
            }
            Kind::Held => {
                let chunk = self.in_flight.get_mut(&header.key);
                let chunk = chunk.filter(|chunk| chunk.header.kind != Kind::Fetch);
                let credit = chunk.map_or(0, |chunk| std::mem::take(&mut chunk.credit));
                self.window.handle_held(credit);
            }
            Kind::Pull => {
                let Some(mut chunk) = self.in_flight.remove(&header.key) else { return Ok(()) };
                let is_fetch = chunk.header.kind == Kind::Fetch;
                let window = if is_fetch { &mut self.fetch_window } else { &mut self.window };
                window.handle_pulled(chunk.credit);
                if chunk.buffers.compressor.is_none() {
                    self.updates.push(LaneUpdate::Step(
                        header.key,
                        LaneStep::pulled(&header, chunk.take_block()),
                    ));
                } else {
                    self.updates.push(LaneUpdate::Step(header.key, LaneStep::Arrived));
                    self.arrived.push((chunk, header, receive_buffer));
                }
            }
        }
        Ok(())
    }

    fn retention(&self, frame: &Outgoing) -> Retention {
        if served_key(&frame.header).is_some() {
            // A send should not wait for its receiver's acknowledgement.
            return Retention::PreferCopy;
        }
        let is_pinned = frame.header.kind == Kind::Push
            && self.in_flight.get(&frame.header.key).is_some_and(InFlightChunk::has_block);
        if is_pinned { Retention::Briefly } else { Retention::UntilAcknowledged }
    }

    fn written(&mut self, Outgoing { header, payload, .. }: &Outgoing) {
        self.meter().sent_bytes.add((HEADER_BYTES + payload.len()) as u64);
        if matches!(header.kind, Kind::Push | Kind::Fetch)
            && self.in_flight.contains_key(&header.key)
        {
            self.updates.push(LaneUpdate::Step(header.key, LaneStep::Sent));
        }
    }

    fn staged(&mut self, bytes: usize) {
        self.meter().staged_bytes.add(bytes as u64);
    }

    fn released(&mut self, Outgoing { header, block, .. }: Outgoing) {
        self.owner.release(block);
        if let Some(key) = served_key(&header) {
            self.own_blocks.remove(&key);
            self.updates.push(LaneUpdate::Step(key, LaneStep::Served));
        }
        if matches!(header.kind, Kind::Push | Kind::Fetch)
            && let Some(chunk) = self.in_flight.get_mut(&header.key)
        {
            chunk.is_sent = true;
            drop(chunk.take_block());
        }
    }
}
