//! The owner's side of an all-reduce: for each of its chunks, it collects one contribution per
//! worker host, reduces them, and sends every host the result. It also acts on stored values.
//!
//! Feed it with `handle_push` and `handle_own`, drain `poll_reply` and `poll_own_result`, and call
//! `handle_tick` every `TICK` while `wants_tick` holds.
//!
//! A chunk normally takes up room in its carrier's window until the result returns, which paces all
//! hosts alike. But when ranks submit in different orders, each could fill its window with chunks
//! that the others have not reached. So an owner that makes no progress acknowledges each waiting
//! contribution with a `Held` frame, which also frees that room.

pub(crate) mod bench;
mod carrier;
mod compressed;
mod fold;
mod overflow;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use self::compressed::CodecState;
use self::fold::Fold;
use super::chunk_buffers::ChunkBuffers;
use super::compressor::Compressor;
use crate::compute::cores::Cores;
use crate::compute::kernels::{Combine, Input, Weighting};
use crate::plan::{Action, Key, Partition, Peer, Rule, View, Views, WHOLE_JOB};
use crate::store::{Clocks, ShardLoan, UPDATE_CONFIG_BYTES_MAX, UpdateConfig, packet};
use crate::tensor::Span;
use crate::tensor::values::Layout;
use crate::wire::fault::Fault;
use crate::wire::frame::{Header, Kind, Outgoing};
use crate::wire::pool::{Block, Pool};

/// How often an owner checks whether contributions have stopped arriving while chunks wait for
/// them.
pub(crate) const TICK: Duration = Duration::from_millis(20);

/// Once a contribution has waited this many `TICK`s for other hosts, the owner acknowledges it with
/// a `Held` frame, even if other chunks are making progress. The sender then stops counting it
/// against its window.
const HELD_AFTER_TICKS: u64 = 10;

/// One host's data for a chunk, or one rank's in a request that it makes alone on a stored value.
struct Contribution {
    from: Peer,
    weighting: Weighting,
    data: Span,
    /// The overflow array of `data`. It is usually empty.
    overflow: Vec<f32>,
    /// Where the result goes, if this is the owner's own contribution.
    back: Option<Span>,
    /// The compressor, if this is the owner's own contribution to a compressed chunk. That
    /// contribution is encoded only once all the others have come.
    compressor: Option<Compressor>,
    /// The pooled buffer that `data` lies in. It is `None` if there is no data, or if the data is
    /// still in this rank's own memory.
    block: Option<Block>,
}

impl Contribution {
    /// The contribution as an input of a reduction. The input is valid as long as the contribution
    /// is.
    fn input(&self) -> Input {
        let overflow = Span::read_only(bytemuck::cast_slice(&self.overflow));
        Input { weighting: self.weighting, data: self.data, overflow }
    }
}

/// A chunk that has contributions from some hosts, and waits for the others.
struct PendingChunk {
    first_sender: Peer,
    /// The first contribution's header, which the others must agree with.
    first_header: Header,
    by_host: Vec<Option<Contribution>>,
    missing: usize,
}

/// A contribution for which the owner may not yet have sent a result or an acknowledgement (a
/// `Held` frame). Until then, it counts against its carrier's window.
struct Unanswered {
    from: Peer,
    header: Header,
    /// The owner's count of `TICK` periods when the contribution arrived.
    tick: u64,
}

/// One lane's state as an owner. The lane also uses this state's buffer pool and codec scratch
/// space for the chunks that it carries.
pub(crate) struct Owner {
    me: Peer,
    views: Views,
    pending: FxHashMap<Key, PendingChunk>,
    /// Emptied `PendingChunk::by_host` vectors, which are reused so that a chunk costs no
    /// allocation.
    spare_lists: Vec<Vec<Option<Contribution>>>,
    pool: Pool,
    cores: Cores,
    fold: Fold,
    codec_state: Option<Box<CodecState>>,
    /// This lane's part of the process's stored values, borrowed from the `ShardStore`.
    shard: ShardLoan,
    clocks: Clocks<(Peer, Header)>,
    /// The last `UpdateConfig` (optimizer and settings) that each peer has sent.
    update_configs: FxHashMap<Peer, Arc<UpdateConfig>>,
    replies: VecDeque<(Peer, Outgoing)>,
    own_results: VecDeque<Header>,
    unanswered: VecDeque<Unanswered>,
    /// How many contributions of other hosts are in `pending`.
    waiting: usize,
    tick: u64,
    received_since_tick: bool,
    /// Whether contributions have stopped arriving. It is set when a `TICK` passes in which some
    /// wait and none arrives, and cleared when none waits. While it is set, each contribution that
    /// must wait is acknowledged at once with a `Held` frame, which frees its room in the sender's
    /// window.
    stalled: bool,
}

impl Owner {
    pub fn new(me: Peer, views: Views, shard: ShardLoan, cores: Cores) -> Self {
        Self {
            shard,
            clocks: Clocks::new(views.job.roster.ranks),
            update_configs: FxHashMap::default(),
            me,
            views,
            pending: FxHashMap::default(),
            spare_lists: Vec::new(),
            pool: Pool::for_sending(),
            fold: Fold::new(cores.clone()),
            cores,
            codec_state: None,
            replies: VecDeque::new(),
            own_results: VecDeque::new(),
            unanswered: VecDeque::new(),
            waiting: 0,
            tick: 0,
            received_since_tick: false,
            stalled: false,
        }
    }

    /// The view that a frame belongs to, and how the frame's tensor is cut there. Returns `None` if
    /// this member is in no such view, or if the operation cannot run in it.
    fn layout(&self, header: &Header) -> Option<(Arc<View>, Partition)> {
        let view = self.views.get(header.view_number)?;
        let partition = Partition::new(header.signature, view.chunk_bytes, view.roster.ranks);
        let is_possible = match header.signature.rule {
            Rule::Message => false,
            Rule::Store { .. } => view.number == WHOLE_JOB,
            _ => true,
        };
        is_possible.then_some((view, partition))
    }

    /// The byte range of the header's chunk in its tensor, or `None` if the tensor has no such
    /// chunk.
    fn chunk(&self, header: &Header) -> Option<Range<usize>> {
        let (_, partition) = self.layout(header)?;
        let part = header.key.part();
        (part < partition.parts()).then(|| partition.range(part))
    }

    fn chunk_len(&self, header: &Header) -> Option<usize> {
        self.chunk(header).map(|chunk| chunk.len())
    }

    /// The length of the payload that follows `header`, or `None` if the header is not valid.
    fn payload_len(&self, header: &Header) -> Option<usize> {
        let signature = header.signature;
        let packet_bytes = header.packet_bytes as usize;
        self.layout(header)?;
        if header.kind == Kind::UpdateConfig {
            return (header.has_payload && packet_bytes <= UPDATE_CONFIG_BYTES_MAX)
                .then_some(packet_bytes);
        }
        if signature.rule.action().is_some_and(Action::has_packets) {
            let most =
                packet::bytes_max(Layout::of_bytes(signature.dtype, signature.bytes as usize));
            return (header.has_payload && packet_bytes <= most).then_some(packet_bytes);
        }
        if signature.codec_tag.is_active() {
            return self.compressed_len(header);
        }
        if header.has_overflow() {
            return self.len_with_overflow(header);
        }
        self.chunk_len(header).filter(|_| header.has_payload == header.weighting.has_data())
    }

    /// Checks the header of an incoming frame: a contribution, an update config or a compressed
    /// result. Returns a pooled buffer to receive the payload into, if the frame has a payload.
    pub fn reserve(&mut self, from: Peer, header: &Header) -> Result<Option<(Block, Span)>, Fault> {
        let len = self.payload_len(header);
        let len = len
            .ok_or_else(|| Fault::protocol_violation(from.member, "a chunk outside its tensor"))?;
        header.has_payload.then(|| self.take(len)).transpose()
    }

    /// Takes a buffer from the pool, and returns it with a span of its first `len` bytes. Give the
    /// buffer back with `release`.
    pub fn take(&mut self, len: usize) -> Result<(Block, Span), Fault> {
        let block = self.pool.take(len)?;
        let span = block.span(len);
        Ok((block, span))
    }

    /// Handles a contribution or an update config from another member. `block` is the pooled buffer
    /// that `reserve` returned, with the payload received into it.
    pub fn handle_push(
        &mut self,
        from: Peer,
        mut header: Header,
        block: Option<Block>,
    ) -> Result<(), Fault> {
        let len = self.payload_len(&header).unwrap_or(0);
        let data = block.as_ref().map_or(Span::EMPTY, |block| block.span(len));
        let weighting = header.weighting;
        let overflow = Vec::new();
        let mut contribution =
            Contribution { from, weighting, data, overflow, back: None, compressor: None, block };
        if header.kind == Kind::UpdateConfig {
            return self.handle_update_config(contribution);
        }
        if header.has_overflow() {
            // SAFETY: `data` lies in the pooled buffer `block`, which has been received in full and
            // which only this contribution holds.
            (contribution.data, contribution.overflow) =
                unsafe { self.split_overflow(&header, data) };
            header.packet_bytes = 0;
        }
        let update_config =
            header.signature.rule.action().and_then(|_| self.update_configs.get(&from).cloned());
        if header.signature.rule.is_one_sided() {
            return self.serve_one_sided(header, contribution, update_config.as_ref());
        }
        self.waiting += 1;
        self.received_since_tick = true;
        if self.add_contribution(header, contribution, update_config.as_ref())? {
            self.unanswered.push_back(Unanswered { from, header, tick: self.tick });
        }
        self.send_held(|owner, _| owner.stalled);
        Ok(())
    }

    /// Adds the contribution that this member makes to a chunk that it owns, without copying it.
    ///
    /// # Safety
    /// The memory of `buffers` must stay alive and unused until `poll_own_result` gives this header
    /// or the owner is dropped. The result is written there.
    pub unsafe fn handle_own(
        &mut self,
        header: Header,
        buffers: ChunkBuffers,
    ) -> Result<(), Fault> {
        let ChunkBuffers { out: data, overflow, back, update_config, compressor } = buffers;
        let from = self.me;
        let weighting = header.weighting;
        let back = Some(back);
        let own = Contribution { from, weighting, data, overflow, back, compressor, block: None };
        if header.signature.rule.is_one_sided() {
            return self.serve_one_sided(header, own, update_config.as_ref());
        }
        self.add_contribution(header, own, update_config.as_ref()).map(drop)
    }

    /// Whether the chunk `key` has a contribution from all hosts but one, of which there are several.
    pub fn lacks_one_contribution(&self, key: Key) -> bool {
        self.pending.get(&key).is_some_and(|chunk| chunk.missing == 1)
    }

    /// Adds a contribution to its chunk, and reduces the chunk if no other is missing. Returns
    /// whether the chunk still waits for others.
    fn add_contribution(
        &mut self,
        header: Header,
        contribution: Contribution,
        update_config: Option<&Arc<UpdateConfig>>,
    ) -> Result<bool, Fault> {
        let from = contribution.from;
        let out_of_turn = || Fault::protocol_violation(from.member, "a contribution out of turn");
        let view = self.views.get(header.view_number).ok_or_else(out_of_turn)?;
        let hosts = view.roster.worker_hosts.len();
        let chunk = self.pending.entry(header.key).or_insert_with(|| {
            let mut by_host = self.spare_lists.pop().unwrap_or_default();
            by_host.resize_with(hosts, || None);
            PendingChunk { first_sender: from, first_header: header, by_host, missing: hosts }
        });
        let first = (chunk.first_sender.member, chunk.first_header.signature);
        Fault::check_agreement(header.key.declared(), first, (from.member, header.signature))?;
        let first = chunk.first_header;
        let is_same_round = (header.view_number, header.round) == (first.view_number, first.round);
        match view.host_of_member(from.member).and_then(|host| chunk.by_host.get_mut(host)) {
            Some(place @ None) if is_same_round => *place = Some(contribution),
            _ => return Err(out_of_turn()),
        }
        chunk.missing -= 1;
        let waits = chunk.missing > 0;
        if !waits && let Some(chunk) = self.pending.remove(&header.key) {
            if header.signature.codec_tag.is_active() {
                self.reduce_compressed(from, header, update_config, chunk.by_host)?;
            } else {
                self.reduce(from, header, update_config, chunk.by_host)?;
            }
        }
        Ok(waits)
    }

    /// Reduces a chunk that has every host's contribution, and queues the results. `from`, `header`
    /// and `update_config` come from the contribution that arrived last. The signature has a hash
    /// of the update config, so all contributions agree on it.
    fn reduce(
        &mut self,
        from: Peer,
        header: Header,
        update_config: Option<&Arc<UpdateConfig>>,
        by_host: Vec<Option<Contribution>>,
    ) -> Result<(), Fault> {
        let len = self.chunk_len(&header).unwrap_or(0);
        let contributions = || by_host.iter().flatten();
        let (view, partition) = self.layout(&header).ok_or_else(Fault::bug)?;
        let sink = partition.sink(header.key.part());
        let wants_result = |one: &Contribution| {
            sink.is_none_or(|sink| {
                view.roster.host_of(sink) == view.host_of_member(one.from.member)
            })
        };
        let own = contributions().filter(|one| wants_result(one)).find_map(|one| one.back);
        let block = contributions().find_map(|one| one.block.clone());
        let block = block.map_or_else(|| self.pool.take(len), Ok)?;
        let result = block.span(len);
        let combine = header.signature.rule.combine();
        let dtype = header.signature.dtype;
        let inputs = contributions().map(Contribution::input);
        // SAFETY: each input with data lies in a received pooled buffer that only `by_host` holds,
        // or in memory that `handle_own` requires to stay alive and otherwise unused. `result` lies
        // in one of those pooled buffers or in a fresh one.
        let weighting = unsafe {
            match self.access(from, &header, update_config) {
                None => match own.filter(|_| sink.is_some()) {
                    Some(only_output) => {
                        self.fold.reduce(dtype, combine, inputs, only_output, None)
                    }
                    None => self.fold.reduce(dtype, combine, inputs, result, own),
                },
                Some(access) => {
                    let output = own.filter(|_| by_host.len() == 1).unwrap_or(result);
                    self.apply(access, inputs, output, own.as_slice())?
                }
            }
        };
        let is_root = |one: &Contribution| combine == Combine::Copy && one.weighting.has_data();
        let needs_payload =
            |one: &Contribution| weighting.has_data() && wants_result(one) && !is_root(one);
        self.queue_results(Header { weighting, ..header }, by_host, block, result, needs_payload);
        Ok(())
    }

    /// Queues a reply to each other host that contributed, with `result` if that host
    /// `needs_payload`, and frees the contributions. `result` lies in the pooled buffer `block`. If
    /// this member contributed too, its result must already be written.
    fn queue_results(
        &mut self,
        header: Header,
        mut by_host: Vec<Option<Contribution>>,
        block: Block,
        result: Span,
        needs_payload: impl Fn(&Contribution) -> bool,
    ) {
        for contribution in by_host.drain(..).flatten() {
            if contribution.from == self.me {
                self.own_results.push_back(header);
            } else {
                self.waiting -= 1;
                let has_payload = needs_payload(&contribution);
                let reply = Outgoing {
                    header: Header { kind: Kind::Pull, has_payload, ..header },
                    payload: if has_payload { result } else { Span::EMPTY },
                    block: has_payload.then(|| block.clone()),
                };
                self.replies.push_back((contribution.from, reply));
            }
            self.release(contribution.block);
        }
        self.pool.release(block);
        self.spare_lists.push(by_host);
        if self.waiting == 0 {
            self.stalled = false;
            self.unanswered.clear();
        }
    }

    /// Acknowledges each waiting contribution that is `overdue`, oldest first, with a `Held` frame,
    /// which frees its room in the sender's window. Removes those contributions from `unanswered`,
    /// along with any on the way whose result has been sent.
    fn send_held(&mut self, overdue: impl Fn(&Self, &Unanswered) -> bool) {
        while let Some(oldest @ &Unanswered { from, header, .. }) = self.unanswered.front() {
            let chunk = self.pending.get(&header.key);
            if chunk.is_some_and(|chunk| chunk.first_header.round == header.round) {
                if !overdue(self, oldest) {
                    break;
                }
                self.reply_without_payload(from, Kind::Held, header);
            }
            self.unanswered.pop_front();
        }
    }

    fn reply_without_payload(&mut self, to: Peer, kind: Kind, header: Header) {
        let header = Header { kind, has_payload: false, ..header };
        self.replies.push_back((to, Outgoing { header, payload: Span::EMPTY, block: None }));
    }

    pub fn wants_tick(&self) -> bool {
        !self.unanswered.is_empty()
    }

    pub fn handle_tick(&mut self) {
        self.tick += 1;
        self.stalled |= !std::mem::take(&mut self.received_since_tick) && self.waiting > 0;
        self.send_held(|owner, oldest| {
            owner.stalled || oldest.tick + HELD_AFTER_TICKS <= owner.tick
        });
    }

    /// Takes the next frame to send, and its receiver. Give the frame's pooled buffer back with
    /// `release`.
    pub fn poll_reply(&mut self) -> Option<(Peer, Outgoing)> {
        self.replies.pop_front()
    }

    /// Returns the header of the next chunk from `handle_own` whose result has been written.
    pub fn poll_own_result(&mut self) -> Option<Header> {
        self.own_results.pop_front()
    }

    /// Returns a pooled buffer to the pool, if there is one.
    pub fn release(&mut self, block: Option<Block>) {
        if let Some(block) = block {
            self.pool.release(block);
        }
    }
}
