//! The owner of chunks: it gathers one contribution per worker host, applies the rule, and answers.
//!
//! Feed it with `handle_push` and `handle_own`, drain `poll_reply` and `poll_own_result`, and call
//! `handle_tick` every `TICK` while `wants_tick` holds.
//!
//! A carrier's credit normally returns with the result, which paces all hosts alike. But when ranks
//! submit in different orders, each could spend its credit on chunks that the others have not
//! reached. So an owner that gets nowhere says that it holds them, which also returns the credit.

mod compressed;
mod overflow;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use self::compressed::Recoder;
use super::chunk_buffers::ChunkBuffers;
use super::compressor::Compressor;
use crate::compute::kernels::{Combine, Extent, Input, Reducer, Weighting};
use crate::plan::{Action, Key, Partition, Peer, Roster};
use crate::store::{Access, Clocks, ShardLoan, UPDATE_CONFIG_BYTES_MAX, UpdateConfig, packet};
use crate::tensor::Span;
use crate::tensor::values::Layout;
use crate::wire::fault::Fault;
use crate::wire::frame::{Header, Kind, Outgoing};
use crate::wire::pool::{Block, Pool};

pub(crate) const TICK: Duration = Duration::from_millis(20);

/// After this many ticks a contribution counts as held even though other chunks are moving.
const PATIENCE_TICKS: u64 = 10;

struct Contribution {
    from: Peer,
    weighting: Weighting,
    data: Span,
    /// The overflow array of `data`, which is usually empty.
    overflow: Vec<f32>,
    /// Where the answer goes, if it is the owner's own.
    back: Option<Span>,
    /// For the owner's own, which is compressed when its turn comes.
    compressor: Option<Compressor>,
    block: Option<Block>,
}

impl Contribution {
    /// It is valid as long as the contribution is.
    fn input(&self) -> Input {
        let overflow = Span::read_only(bytemuck::cast_slice(&self.overflow));
        Input { weighting: self.weighting, data: self.data, overflow }
    }
}

struct Slot {
    /// The first contribution's sender and header, which the others must agree with.
    first: (Peer, Header),
    by_host: Vec<Option<Contribution>>,
    missing: usize,
}

/// A contribution that may still hold its carrier's credit.
struct Unanswered {
    from: Peer,
    header: Header,
    tick: u64,
}

pub(crate) struct Owner {
    me: Peer,
    roster: Arc<Roster>,
    chunk_bytes: usize,
    slots: FxHashMap<Key, Slot>,
    spare_slots: Vec<Vec<Option<Contribution>>>,
    pool: Pool,
    reducer: Reducer,
    recoder: Option<Box<Recoder>>,
    /// The stored values that this owner acts on. They belong to the process.
    shard: ShardLoan,
    clocks: Clocks<(Peer, Header)>,
    /// The last that each peer has sent.
    update_config: FxHashMap<Peer, Arc<UpdateConfig>>,
    replies: VecDeque<(Peer, Outgoing)>,
    own_results: VecDeque<Header>,
    unanswered: VecDeque<Unanswered>,
    /// Contributions of other hosts that lie in slots.
    waiting: usize,
    tick: u64,
    received_since_tick: bool,
    /// Set by a stall and kept until nothing waits: contributions count as held on arrival.
    stalled: bool,
}

impl Owner {
    pub fn new(me: Peer, roster: Arc<Roster>, chunk_bytes: usize, shard: ShardLoan) -> Self {
        Self {
            shard,
            clocks: Clocks::new(roster.ranks),
            update_config: FxHashMap::default(),
            me,
            roster,
            chunk_bytes,
            slots: FxHashMap::default(),
            spare_slots: Vec::new(),
            pool: Pool::default(),
            reducer: Reducer::new(),
            recoder: None,
            replies: VecDeque::new(),
            own_results: VecDeque::new(),
            unanswered: VecDeque::new(),
            waiting: 0,
            tick: 0,
            received_since_tick: false,
            stalled: false,
        }
    }

    /// The bytes of the tensor that the header is about.
    fn chunk(&self, header: &Header) -> Option<Range<usize>> {
        let partition = Partition::new(header.signature, self.chunk_bytes, self.roster.ranks);
        let part = header.key.part();
        (part < partition.parts()).then(|| partition.range(part))
    }

    fn chunk_len(&self, header: &Header) -> Option<usize> {
        self.chunk(header).map(|chunk| chunk.len())
    }

    /// `None` if the header makes no sense.
    fn payload_len(&self, header: &Header) -> Option<usize> {
        let (signature, packet_bytes) = (header.signature, header.packet_bytes as usize);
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
            return self.coded_len(header);
        }
        if header.has_overflow() {
            return self.len_with_overflow(header);
        }
        self.chunk_len(header).filter(|_| header.has_payload == header.weighting.has_data())
    }

    /// Checks the header of a contribution, of terms or of a compressed answer, and returns room for
    /// its payload if it has one.
    pub fn reserve(&mut self, from: Peer, header: &Header) -> Result<Option<(Block, Span)>, Fault> {
        let len = self.payload_len(header);
        let len = len
            .ok_or_else(|| Fault::protocol_violation(from.member, "a chunk outside its tensor"))?;
        header.has_payload.then(|| self.take(len)).transpose()
    }

    /// A block, and its first `len` bytes. Give it back with `release`.
    pub fn take(&mut self, len: usize) -> Result<(Block, Span), Fault> {
        let block = self.pool.take(len)?;
        let span = block.span(len);
        Ok((block, span))
    }

    /// Takes another member's frame, with the block from `reserve`, now filled.
    pub fn handle_push(
        &mut self,
        from: Peer,
        mut header: Header,
        block: Option<Block>,
    ) -> Result<(), Fault> {
        let len = self.payload_len(&header).unwrap_or(0);
        let data = block.as_ref().map_or(Span::EMPTY, |block| block.span(len));
        let (weighting, overflow) = (header.weighting, Vec::new());
        let mut contribution =
            Contribution { from, weighting, data, overflow, back: None, compressor: None, block };
        if header.kind == Kind::UpdateConfig {
            return self.handle_terms(contribution);
        }
        if header.has_overflow() {
            // SAFETY: the block is filled, and only this contribution has it.
            (contribution.data, contribution.overflow) =
                unsafe { self.split_overflow(&header, data) };
            header.packet_bytes = 0;
        }
        let update_config =
            header.signature.rule.action().and_then(|_| self.update_config.get(&from).cloned());
        if header.signature.rule.is_one_sided() {
            return self.serve(header, contribution, update_config.as_ref());
        }
        self.waiting += 1;
        self.received_since_tick = true;
        if self.accept(header, contribution, update_config.as_ref())? {
            self.unanswered.push_back(Unanswered { from, header, tick: self.tick });
        }
        self.hold(|owner, _| owner.stalled);
        Ok(())
    }

    /// Takes the contribution of the owner's own host or rank, where it lies.
    ///
    /// # Safety
    /// The cargo must stay alive and unused until `poll_own_result` gives its header or the owner is
    /// dropped. The result is written there.
    pub unsafe fn handle_own(
        &mut self,
        header: Header,
        buffers: ChunkBuffers,
    ) -> Result<(), Fault> {
        let ChunkBuffers { out: data, overflow, back, update_config, compressor } = buffers;
        let (from, weighting, back) = (self.me, header.weighting, Some(back));
        let own = Contribution { from, weighting, data, overflow, back, compressor, block: None };
        match header.signature.rule.is_one_sided() {
            true => self.serve(header, own, update_config.as_ref()),
            false => self.accept(header, own, update_config.as_ref()).map(drop),
        }
    }

    /// Returns whether the chunk still waits for others.
    fn accept(
        &mut self,
        header: Header,
        contribution: Contribution,
        update_config: Option<&Arc<UpdateConfig>>,
    ) -> Result<bool, Fault> {
        let (from, hosts) = (contribution.from, self.roster.worker_hosts.len());
        let slot = self.slots.entry(header.key).or_insert_with(|| {
            let mut by_host = self.spare_slots.pop().unwrap_or_default();
            by_host.resize_with(hosts, || None);
            Slot { first: (from, header), by_host, missing: hosts }
        });
        let (first, agreed) = slot.first;
        let sides = ((first.member, agreed.signature), (from.member, header.signature));
        Fault::check_agreement(header.key.declared(), sides.0, sides.1)?;
        match self.roster.host_of(from.member).map(|host| &mut slot.by_host[host]) {
            Some(place @ None) if header.round == agreed.round => *place = Some(contribution),
            _ => return Err(Fault::protocol_violation(from.member, "a contribution out of turn")),
        }
        slot.missing -= 1;
        let waits = slot.missing > 0;
        if !waits && let Some(slot) = self.slots.remove(&header.key) {
            let answer = if header.signature.codec_tag.is_active() {
                Self::answer_coded
            } else {
                Self::answer
            };
            answer(self, (from, header, update_config), slot.by_host)?;
        }
        Ok(waits)
    }

    /// The first argument is of the last contribution. The signatures agree, and so do the terms.
    fn answer(
        &mut self,
        (from, header, update_config): (Peer, Header, Option<&Arc<UpdateConfig>>),
        by_host: Vec<Option<Contribution>>,
    ) -> Result<(), Fault> {
        let len = self.chunk_len(&header).unwrap_or(0);
        let contributions = || by_host.iter().flatten();
        let own = contributions().find_map(|c| c.back);
        let block = contributions().find_map(|c| c.block.clone());
        let block = block.map_or_else(|| self.pool.take(len), Ok)?;
        let (result, combine) = (block.span(len), header.signature.rule.combine());
        let how = (header.signature.dtype, combine, Extent::Job);
        let inputs = contributions().map(Contribution::input);
        // SAFETY: each input with data is a filled block that only this slot holds, or the span
        // promised to `handle_own`. `result` is one of those blocks or a fresh one.
        let weighting = unsafe {
            match header.signature.rule.action() {
                None => self.reducer.fold(how, inputs, result, own.as_slice()),
                Some(action) => {
                    let access = Access {
                        ranks: self.roster.ranks,
                        from: from.member,
                        action,
                        header: &header,
                        update_config,
                    };
                    self.apply(
                        access,
                        inputs,
                        own.filter(|_| by_host.len() == 1).unwrap_or(result),
                        own.as_slice(),
                    )?
                }
            }
        };
        let has_it_already =
            |one: &Contribution| combine == Combine::Copy && one.weighting.has_data();
        let gets_it = |one: &Contribution| weighting.has_data() && !has_it_already(one);
        self.deal(Header { weighting, ..header }, by_host, (block, result), gets_it);
        Ok(())
    }

    /// Sends each host the header, and the `result` if it `gets_it`. The owner's own has it by now.
    fn deal(
        &mut self,
        header: Header,
        mut by_host: Vec<Option<Contribution>>,
        (block, result): (Block, Span),
        gets_it: impl Fn(&Contribution) -> bool,
    ) {
        for contribution in by_host.drain(..).flatten() {
            if contribution.from == self.me {
                self.own_results.push_back(header);
            } else {
                self.waiting -= 1;
                let has_payload = gets_it(&contribution);
                let reply = Outgoing {
                    header: Header { kind: Kind::Pull, has_payload, ..header },
                    payload: if has_payload { result } else { Span::EMPTY },
                    block: has_payload.then(|| block.clone()),
                };
                self.replies.push_back((contribution.from, reply));
            }
            contribution.block.into_iter().for_each(|block| self.pool.release(block));
        }
        self.pool.release(block);
        self.spare_slots.push(by_host);
        if self.waiting == 0 {
            self.stalled = false;
            self.unanswered.clear();
        }
    }

    /// Forgets the oldest contributions that were answered, and returns the credit of those that
    /// are `overdue`.
    fn hold(&mut self, overdue: impl Fn(&Self, &Unanswered) -> bool) {
        while let Some(oldest @ &Unanswered { from, header, .. }) = self.unanswered.front() {
            let slot = self.slots.get(&header.key);
            if slot.is_some_and(|slot| slot.first.1.round == header.round) {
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
        self.hold(|owner, oldest| owner.stalled || oldest.tick + PATIENCE_TICKS <= owner.tick);
    }

    /// A frame to send, and to whom. Give its block back with `release`.
    pub fn poll_reply(&mut self) -> Option<(Peer, Outgoing)> {
        self.replies.pop_front()
    }

    /// A chunk given to `handle_own` that now holds its result.
    pub fn poll_own_result(&mut self) -> Option<Header> {
        self.own_results.pop_front()
    }

    pub fn release(&mut self, block: Block) {
        self.pool.release(block);
    }
}
