//! REDUCE and BROADCAST through shared memory.
//!
//! Each rank has a *staging ring*, a ring buffer in shared memory. The leader's log gives every
//! rank the same sequence of *pieces*: chunks, cut to at most `PIECE_BYTES`. A piece's *slot*, its
//! range of a staging ring, is the same in every rank's ring, so no rank tells another where to
//! look. A rank takes three steps with each piece, and publishes a counter (`Cursor`) for each step
//! that says how far it has come. The columns are the kinds of `Work`, where `Exchange` is a
//! reduction and a broadcast in one pass:
//!
//! | | `Reduce` | `Broadcast` | `Exchange` |
//! |---|---|---|---|
//! | stage | others copy in | the carrier copies in | others copy in |
//! | carry | the carrier sums into its tensor | | it sums into its tensor and the ring |
//! | drain | | others copy out | others copy out |
//!
//! A slot is free once every rank has drained the piece that lay there before. No step waits for
//! anything but an earlier step on this host, so no slot stays occupied during a wait for the
//! network.
//!
//! If only one rank gets a chunk's result, no other copies it out. A carrier that does not get the
//! result keeps its host's sum in a pooled buffer, since its own tensors must stay as they are.
//!
//! A piece of a tensor in a shared buffer (user memory that the host's other ranks map) is not
//! copied in: its slot only says where it lies. The carrier reads it there, and writes the result
//! there. Each rank decides this for itself.
//!
//! Each step takes a *batch* of pieces at a time. That is one piece, unless the tensor is large and
//! the rank has spare cores, which then copy or reduce a piece each.

mod carry;
mod on_device;
mod ring_slot;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use self::carry::PieceFold;
use self::on_device::DonePiece;
pub(in crate::engine) use self::on_device::{
    Content, PieceId, PieceOutcome, PiecePlace, WantedPiece,
};
use self::ring_slot::{RingSlot, SlotHeader};
use super::pinned::{PinnedBlock, Region};
use crate::collective::host_log::Work;
use crate::collective::owner::Owner;
use crate::compute::LINE_BYTES;
use crate::compute::cores::Cores;
use crate::compute::kernels::{Combine, Input};
use crate::engine::operation::{Contribution, NameId, Operation};
use crate::engine::operations::Operations;
use crate::error::{ErrorKind, with_limit};
use crate::plan::NARROW_VALUE_CHUNK_BYTES_MAX;
use crate::shm::arena::{Arena, NeighbourArena};
use crate::shm::control_block::Cursor;
use crate::shm::copying::{copy_between_cores, copy_for_readers};
use crate::shm::ring_size::RING_THREADS_MAX;
use crate::shm::segment::{HostMemory, PIECE_BYTES, Segment};
use crate::tensor::Span;
use crate::trace::meter::Meter;
use crate::trace::stage::Stage;
use crate::trace::stage::StageEvent::Starts;
use crate::wire::fault::Fault;
use crate::wire::pool::{Block, Pool};

/// The leader schedules more work for its host only while fewer than this many chunks, or parts of
/// chunks (`StagedPiece`s), wait to be put into the ring buffer.
const UNSTAGED_MIN: usize = 16;

/// The smallest tensor whose pieces are spread over several cores. A smaller one is done before
/// their threads have woken, and probably lies in the cache of the caller's core.
const SPREAD_BYTES_MIN: usize = 2 << 20;

/// How many pieces a batch has for each thread, so that a batch is worth the threads' meeting.
const PIECES_PER_THREAD: usize = 2;

const _: () = assert!(NARROW_VALUE_CHUNK_BYTES_MAX <= PIECE_BYTES);

/// The most times that one `poll` repeats its three steps (copy in, reduce, copy out) before it
/// lets the other stages run.
const ROUNDS_MAX: usize = 4;

/// The unit that passes through the ring buffers in shared memory: a chunk, or at most
/// `PIECE_BYTES` of a larger chunk.
#[derive(Clone, Copy)]
struct StagedPiece {
    work: Work,
    id: NameId,
    part: usize,
    carrier: usize,
    /// Where the result is written: this `StagedPiece`'s range of the operation's destination, or a
    /// block of pinned memory if the tensor is on a device.
    data: Span,
    /// Where this rank's data is read from. It is usually the same memory as `data`.
    source: Span,
    /// The data's offset in this rank's file of shared buffers (`Arena`), if the operation works in
    /// place there. The host's other ranks then reach the data without a copy.
    shared_at: Option<usize>,
    /// The data's offset in the tensor and in its chunk, and its length, in bytes.
    start: usize,
    start_in_chunk: usize,
    len: usize,
    /// Whether this rank gets the result, and whether a rank other than the carrier does.
    is_wanted: bool,
    is_passed_on: bool,
    is_on_device: bool,
    /// Whether the carrier applies the contributions to a stored value, in place of reducing them.
    is_applied: bool,
    /// Whether the piece may be in a batch with others.
    is_spread: bool,
    /// Whether `data` and `source` are ready. Only a piece on a device has to wait for that.
    has_memory: bool,
    /// The offset of this `StagedPiece`'s entry (`RingSlot`) in a ring buffer. It is the same for
    /// every rank.
    offset: usize,
    /// Where this `StagedPiece` ends in the ring buffer, in bytes and without wrapping around. A
    /// rank's progress counter (`Cursor`) has passed the piece once it reaches this value.
    end: u64,
    /// Whether this is the first `StagedPiece` of its chunk, and whether it is the last.
    is_first: bool,
    is_last: bool,
}

impl StagedPiece {
    /// The range of the tensor's bytes that this `StagedPiece` covers.
    fn bytes(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

/// A copy into or out of a ring buffer.
struct Transfer {
    to: Span,
    from: Span,
    /// Whether `to` is a slot, and no reduced result comes back to this rank in the same pass.
    is_one_way: bool,
}

pub(in crate::engine) struct Staging {
    segment: Arc<Segment>,
    arena: Arc<Arena>,
    neighbour_arenas: Vec<NeighbourArena>,
    meter: Arc<Meter>,
    /// How many ranks the host has, and this rank's index among them.
    size: usize,
    me: usize,
    cores: Cores,
    /// The current batch of copies.
    transfers: Vec<Transfer>,
    /// Room for the largest batch of reductions.
    folds: Vec<PieceFold>,
    /// The overflow array of the chunk that is being reduced. It is empty if no element overflowed.
    overflow: Vec<f32>,
    /// The unfinished `StagedPiece`s, oldest first. The first `staged` of them have passed the step
    /// that copies data in (`stage`), and the first `carried` the step that reduces it (`carry`).
    pieces: VecDeque<StagedPiece>,
    staged: usize,
    carried: usize,
    /// Where the next entry of a ring buffer starts, in bytes: `offset` wraps around, and `end`
    /// keeps counting. At a wrap, `end` skips the rest of the buffer.
    offset: usize,
    end: u64,
    /// The position up to which the ring buffer is known to be free for writing, in bytes and
    /// without wrapping around.
    free_until: u64,
    reduced: VecDeque<Contribution>,
    /// The host's sums of the chunks that this rank carries for another rank, and their pool.
    sums: FxHashMap<(NameId, usize), Block>,
    pool: Pool,
    /// The pieces on a device that wait for a block of pinned memory, those that have one, and
    /// those that are done with theirs.
    wanted: VecDeque<PieceId>,
    blocks: FxHashMap<PieceId, PinnedBlock>,
    done: VecDeque<DonePiece>,
    /// Room for one piece on a device, for when other groups hold all pinned memory.
    reserve: Option<Arc<Region>>,
}

impl Staging {
    pub fn new(memory: HostMemory, me: usize, meter: Arc<Meter>, cores: Cores) -> Self {
        let threads = cores.count().min(RING_THREADS_MAX);
        let batch = if threads == 1 { 1 } else { threads * PIECES_PER_THREAD };
        let HostMemory { segment, arena, neighbour_arenas } = memory;
        Self {
            size: neighbour_arenas.len(),
            segment,
            arena,
            neighbour_arenas,
            meter,
            me,
            cores,
            transfers: Vec::new(),
            folds: std::iter::repeat_with(PieceFold::new).take(batch).collect(),
            overflow: Vec::new(),
            pieces: VecDeque::new(),
            staged: 0,
            carried: 0,
            offset: 0,
            end: 0,
            free_until: 0,
            reduced: VecDeque::new(),
            sums: FxHashMap::default(),
            pool: Pool::for_sending(),
            reserve: None,
            wanted: VecDeque::new(),
            blocks: FxHashMap::default(),
            done: VecDeque::new(),
        }
    }

    /// Whether so little data waits for the ring buffer that the leader may schedule more chunks.
    pub fn has_room(&self) -> bool {
        self.pieces.len() - self.staged < UNSTAGED_MIN.max(self.size * self.folds.len())
    }

    pub fn set_asleep(&self, asleep: bool) {
        self.segment.control_block(self.me).set_asleep(asleep);
    }

    /// The next chunk in host memory that this rank carries, and that now holds its host's
    /// contribution.
    pub fn poll_reduced(&mut self) -> Option<Contribution> {
        self.reduced.pop_front()
    }

    /// Queues the chunks that the leader has scheduled next. It cuts them into `StagedPiece`s of at
    /// most `PIECE_BYTES`, and gives each its place in the ring buffers.
    pub fn append(
        &mut self,
        work: Work,
        id: NameId,
        parts: Range<usize>,
        operation: &Operation,
    ) -> Result<(), Fault> {
        let ring_bytes = self.segment.staging_ring(0).len();
        let tensor = operation.submission.destination;
        // Let other ranks access the tensor directly only if the operation is in place, and they may
        // write its result there. If the job fails, their access to destinations ends, but not that
        // to sources.
        let is_in_place =
            work == Work::Broadcast || operation.submission.source().start() == tensor.start();
        let may_share = is_in_place && !operation.partition.rule().has_sinks();
        let shared_at = self.arena.locate(tensor).filter(|_| may_share);
        let is_on_device = operation.submission.device.is_some();
        let is_applied = work == Work::Exchange && operation.partition.rule().action().is_some();
        let is_spread = operation.partition.bytes() >= SPREAD_BYTES_MIN && !is_applied;
        // One thread uses only its share of the ring, which then stays in its core's cache.
        let wrap_at = if is_spread { ring_bytes } else { self.segment.ring_bytes_for_one_thread() };
        for part in parts {
            let carrier = operation.carrier(part);
            let chunk = operation.partition.range(part);
            let (data, source) = if is_on_device {
                (Span::EMPTY, Span::EMPTY)
            } else {
                self.memory_of(work, (id, part), carrier, operation)?
            };
            let (is_wanted, is_passed_on) =
                (operation.gets_result(part), operation.is_passed_on(part));
            for start in (chunk.start..chunk.end.max(chunk.start + 1)).step_by(PIECE_BYTES) {
                let stop = chunk.end.min(start + PIECE_BYTES);
                let len = RingSlot::bytes(stop - start);
                if self.offset + len > wrap_at {
                    self.end += (ring_bytes - std::mem::take(&mut self.offset)) as u64;
                }
                self.end += len as u64;
                let within = start - chunk.start..stop - chunk.start;
                let part_of =
                    |all: Span| if all.len() == 0 { all } else { all.slice(within.clone()) };
                let piece = StagedPiece {
                    work,
                    id,
                    part,
                    carrier,
                    data: part_of(data),
                    source: part_of(source),
                    shared_at: shared_at.map(|tensor| tensor + start),
                    start,
                    start_in_chunk: within.start,
                    len: stop - start,
                    is_wanted,
                    is_passed_on,
                    is_on_device,
                    is_applied,
                    is_spread,
                    has_memory: !is_on_device,
                    offset: self.offset,
                    end: self.end,
                    is_first: start == chunk.start,
                    is_last: stop == chunk.end,
                };
                self.pieces.push_back(piece);
                if is_on_device {
                    self.want_block(&piece);
                }
                self.offset += len;
            }
        }
        Ok(())
    }

    /// Returns where `work` writes a chunk of a tensor in host memory, and where it reads the chunk.
    /// A span is empty if this rank does not do that.
    fn memory_of(
        &mut self,
        work: Work,
        (id, part): (NameId, usize),
        carrier: usize,
        operation: &Operation,
    ) -> Result<(Span, Span), Fault> {
        let mut data = operation.chunk(part);
        if !operation.gets_result(part) && carrier == self.me && work != Work::Exchange {
            let len = operation.partition.range(part).len();
            if work == Work::Reduce {
                self.sums.insert((id, part), self.pool.take(len)?);
            }
            data = self.sums.get(&(id, part)).ok_or_else(Fault::bug)?.span(len);
        }
        Ok((data, if work == Work::Broadcast { data } else { operation.source_chunk(part) }))
    }

    /// Copies queued data into the ring buffer, reduces it and copies results out, up to
    /// `ROUNDS_MAX` times. Returns whether anything moved. In a job of one host, `owner` carries
    /// out operations on stored values between REDUCE and BROADCAST.
    pub fn poll(&mut self, operations: &mut Operations, owner: &mut Owner) -> Result<bool, Fault> {
        for round in 0..ROUNDS_MAX {
            if !(self.stage(operations)
                | self.carry(operations, owner)?
                | self.drain(operations)?)
            {
                return Ok(round > 0);
            }
            self.segment.wake(self.segment.others(self.me));
        }
        Ok(true)
    }

    /// How many copies or reductions a batch may have that includes `piece`.
    fn batch_for(&self, piece: &StagedPiece) -> usize {
        if piece.is_spread { self.folds.len() } else { 1 }
    }

    /// Makes the copies of the current batch.
    ///
    /// # Safety
    /// All their memory must be alive and not in use elsewhere, and no destination may overlap any
    /// other span of the batch.
    unsafe fn run_transfers(&mut self) {
        let bytes: usize = self.transfers.iter().map(|transfer| transfer.to.len()).sum();
        self.meter.copied_bytes.add(bytes as u64);
        // SAFETY: the caller's promise.
        self.cores.for_each(self.transfers.drain(..), |Transfer { to, from, is_one_way }| unsafe {
            if is_one_way { copy_for_readers(to, from) } else { copy_between_cores(to, from) }
        });
    }

    fn others_have_passed(&self, cursor: Cursor, piece: &StagedPiece) -> bool {
        self.segment
            .others(self.me)
            .all(|rank| self.segment.control_block(rank).cursor(cursor) >= piece.end)
    }

    fn slot(&self, rank: usize, piece: &StagedPiece) -> RingSlot {
        RingSlot::of(self.segment.staging_ring(rank), piece.offset..piece.offset + piece.len)
    }

    /// Reads the entry (`RingSlot`) for `piece` in the ring buffer of `rank`, and returns the data
    /// that it describes. Also returns the entry's header.
    ///
    /// # Safety
    /// No one may be writing that `RingSlot`.
    unsafe fn read(
        &mut self,
        rank: usize,
        piece: &StagedPiece,
    ) -> Result<(Input, SlotHeader), Fault> {
        let slot = self.slot(rank, piece);
        let len = piece.len;
        // SAFETY: this function requires that no one is writing the `RingSlot`, and `self.segment`
        // keeps the ring buffer mapped.
        let header = unsafe { slot.read() };
        let SlotHeader { weighting, phase, shared_at, overflow_at } = header;
        let mut in_arena = |offset, len| {
            self.neighbour_arenas[rank].span(offset, len).map_err(|cause| {
                let what = format!("cannot map a neighbour's shared buffer: {}", with_limit(cause));
                Fault::Failed { kind: ErrorKind::System, what }
            })
        };
        let data = shared_at.map_or(Ok(slot.data(phase)), |offset| in_arena(offset, len))?;
        // Only a 16-bit contribution comes with an overflow array, so that array of f32 takes twice
        // the bytes of the data.
        let overflow = overflow_at.map_or(Ok(Span::EMPTY), |offset| in_arena(offset, 2 * len))?;
        Ok((Input { weighting, data, overflow }, header))
    }

    /// Puts this rank's data for the next `StagedPiece`s into its ring buffer, if other ranks need
    /// that data, and tells them by advancing `Cursor::Staged`. It stops after one batch of copies,
    /// when the ring buffer is full, or at a piece that is still on a device. Returns whether the
    /// cursor moved.
    fn stage(&mut self, operations: &Operations) -> bool {
        let before = self.staged;
        while let Some(&piece) = self.pieces.get(self.staged).filter(|piece| piece.has_memory) {
            let operation = &operations[piece.id];
            let is_broadcast = piece.work == Work::Broadcast;
            if is_broadcast == (piece.carrier == self.me) {
                if self.transfers.len() >= self.batch_for(&piece) || !self.is_free(&piece) {
                    break;
                }
                let weighting =
                    if is_broadcast { operation.result } else { operation.weighting(piece.part) };
                let slot = self.slot(self.me, &piece);
                let overflow = operation.submission.overflow(piece.bytes());
                let overflow_at = (overflow.len() > 0 && !is_broadcast)
                    .then(|| self.arena.locate(overflow))
                    .flatten();
                let phase = piece.source.start().addr() % LINE_BYTES;
                let header =
                    SlotHeader { weighting, phase, shared_at: piece.shared_at, overflow_at };
                // SAFETY: `is_free` has shown that every rank is done with this `RingSlot`, and
                // none reads it before this rank's `Cursor::Staged` passes it.
                unsafe { slot.write(header) };
                if weighting.has_data()
                    && piece.shared_at.is_none()
                    && (piece.is_passed_on || !is_broadcast)
                {
                    let rule = operation.partition.rule();
                    let gets_result_back = piece.work == Work::Exchange
                        && piece.is_wanted
                        && rule.combine() != Combine::Copy;
                    self.transfers.push(Transfer {
                        to: slot.data(phase),
                        from: piece.source,
                        is_one_way: !gets_result_back,
                    });
                }
            }
            if piece.is_first {
                operation.trace(piece.part, &[Starts(Stage::doing(piece.work))]);
            }
            self.staged += 1;
        }
        // SAFETY: each destination is a free `RingSlot` of its own, as above. A `Submission`'s tensor
        // stays alive and untouched by its caller until the operation ends.
        unsafe { self.run_transfers() };
        let Some(last) = self.pieces.range(before..self.staged).next_back() else { return false };
        self.segment.control_block(self.me).advance(Cursor::Staged, last.end);
        true
    }

    /// Whether every rank has finished with the data that last lay where `piece` goes in the ring
    /// buffers.
    fn is_free(&mut self, piece: &StagedPiece) -> bool {
        if self.free_until < piece.end {
            let drained =
                (0..self.size).map(|r| self.segment.control_block(r).cursor(Cursor::Drained));
            self.free_until =
                drained.min().unwrap_or(0) + self.segment.staging_ring(0).len() as u64;
        }
        self.free_until >= piece.end
    }

    /// The rank whose ring buffer gets the result when `carrier` reduces and broadcasts in one pass
    /// (`Work::Exchange`). The result overwrites that rank's input, which the carrier has in its
    /// cache.
    fn result_holder(&self, carrier: usize) -> usize {
        (carrier + 1) % self.size
    }

    /// Finishes the oldest `StagedPiece`s: copies one batch of results into the tensors, and gives up
    /// the pieces' places in the ring buffers by advancing `Cursor::Drained`. Returns false if no
    /// piece has passed the reducing step (`carry`), or if this rank must wait for another rank.
    fn drain(&mut self, operations: &mut Operations) -> Result<bool, Fault> {
        let mut count = 0;
        while let Some(&piece) = self.pieces.range(count..self.carried).next() {
            let is_done = match (piece.work, piece.carrier == self.me) {
                (Work::Exchange | Work::Broadcast, false) => {
                    self.transfers.len() < self.batch_for(&piece)
                        && self.take_result(&piece, operations)?
                }
                // The other ranks read the result from this rank's tensor, so wait until they have.
                (Work::Broadcast, true) if piece.shared_at.is_some() => {
                    self.others_have_passed(Cursor::Drained, &piece)
                }
                _ => true,
            };
            if !is_done {
                break;
            }
            count += 1;
        }
        let Some(last) = self.pieces.range(..count).next_back().map(|piece| piece.end) else {
            return Ok(false);
        };
        // SAFETY: no one writes the results before this rank's `Cursor::Drained` passes them, and each
        // has its own destination. A `Submission`'s tensor stays alive and untouched by its caller
        // until the operation ends.
        unsafe { self.run_transfers() };
        self.segment.control_block(self.me).advance(Cursor::Drained, last);
        self.staged -= count;
        self.carried -= count;
        for _ in 0..count {
            let Some(piece) = self.pieces.pop_front() else { break };
            self.finish(&piece, operations);
        }
        Ok(true)
    }

    /// Finishes the chunk of a piece that has taken its last step, if that completes the chunk's
    /// result. A piece of a device tensor must be copied to the device first.
    fn finish(&mut self, piece: &StagedPiece, operations: &mut Operations) {
        let &StagedPiece { id, part, work, .. } = piece;
        let is_finished = piece.is_last && work != Work::Reduce;
        if !piece.is_on_device {
            if is_finished {
                if !piece.is_wanted
                    && let Some(sum) = self.sums.remove(&(id, part))
                {
                    self.pool.release(sum);
                }
                operations.deliver(id, part, Stage::Broadcast);
            }
            return;
        }
        let gets_result =
            work == Work::Exchange || (work == Work::Broadcast && piece.carrier != self.me);
        let operation = &operations[id];
        let has_news = piece.is_wanted
            && gets_result
            && operation.result.has_data()
            && !operation.is_root(part);
        let outcome = if is_finished {
            PieceOutcome::Finished { id, part }
        } else {
            PieceOutcome::Incomplete
        };
        self.release_block(piece, has_news, outcome);
    }

    /// Adds the copy of the result of `piece` to the batch, unless it is in the tensor already or has
    /// no data. Returns false if the carrier has not published the result yet.
    fn take_result(
        &mut self,
        piece: &StagedPiece,
        operations: &mut Operations,
    ) -> Result<bool, Fault> {
        let carrier = piece.carrier;
        let (cursor, holder) = match piece.work {
            Work::Broadcast => (Cursor::Staged, carrier),
            _ => (Cursor::Carried, self.result_holder(carrier)),
        };
        if self.segment.control_block(carrier).cursor(cursor) < piece.end {
            return Ok(false);
        }
        let operation = &mut operations[piece.id];
        let is_there_already = operation.is_root(piece.part)
            || (piece.work == Work::Exchange && piece.shared_at.is_some());
        // SAFETY: the carrier's cursor shows that it has written the `RingSlot`. No one writes that
        // before this rank's `Cursor::Drained` passes `piece`.
        let (Input { weighting, data: result, .. }, _) = unsafe { self.read(holder, piece)? };
        operation.result = weighting;
        if weighting.has_data() && piece.is_wanted && !is_there_already {
            self.transfers.push(Transfer { to: piece.data, from: result, is_one_way: false });
        }
        Ok(true)
    }
}
