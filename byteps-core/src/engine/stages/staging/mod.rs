//! REDUCE and BROADCAST through shared memory.
//!
//! The host's log gives every rank the same sequence of *pieces*: chunks, cut to fit the staging
//! rings. Each piece has the same slot in every rank's ring, so no rank tells another where to
//! look. A rank takes three cursors through that sequence, and publishes how far each has come:
//!
//! | | `Reduce` | `Broadcast` | `Exchange` |
//! |---|---|---|---|
//! | stage | others copy in | the carrier copies in | others copy in |
//! | carry | the carrier sums into its tensor | | it sums into its tensor and the ring |
//! | drain | | others copy out | others copy out |
//!
//! A slot is free once every rank has drained what lay there before. No step waits for anything but
//! an earlier step on this host, so no slot is held across the network.
//!
//! A piece in a shared buffer is not copied in: its slot only says where it lies. The carrier reads
//! it there, and writes the result there. Each rank decides this for itself.

mod ring_slot;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use self::ring_slot::{RingSlot, SlotHeader};
use crate::collective::host_log::Work;
use crate::collective::owner::Owner;
use crate::compute::kernels::{Extent, Input, Reducer, Weighting};
use crate::engine::operation::{Chunk, NameId, Operation};
use crate::engine::operations::Operations;
use crate::error::{ErrorKind, with_limit};
use crate::plan::{NARROW_VALUE_CHUNK_BYTES_MAX, Roster};
use crate::shm::arena::{Arena, NeighbourArena};
use crate::shm::control_block::Cursor;
use crate::shm::segment::{HostMemory, PIECE_BYTES, Segment};
use crate::tensor::Span;
use crate::trace::meter::Meter;
use crate::trace::stage::Stage;
use crate::trace::stage::StageEvent::{Moves, Starts};
use crate::wire::fault::Fault;

/// The leader logs more once fewer pieces than this wait to be staged.
const UNSTAGED_MIN: usize = 16;

const _: () = assert!(NARROW_VALUE_CHUNK_BYTES_MAX <= PIECE_BYTES);

/// The most rounds in one `poll`, after which other stages get their turn.
const ROUNDS_MAX: usize = 4;

/// A chunk, or as much of one as fits a slot of the staging ring.
#[derive(Clone, Copy)]
struct StagedPiece {
    work: Work,
    id: NameId,
    part: usize,
    carrier: usize,
    /// The piece's bytes in the destination.
    data: Span,
    /// The piece's bytes in the source, which is usually the destination.
    source: Span,
    /// The piece's offset in this rank's arena, if it lies in a shared buffer.
    shared_at: Option<usize>,
    /// The piece's offset in the tensor.
    start: usize,
    /// The offset of the piece's slot in every ring.
    offset: usize,
    /// The position that a cursor has once it has passed the piece.
    end: u64,
    /// Whether the piece is the first of its chunk, and whether it is the last.
    is_first: bool,
    is_last: bool,
}

impl StagedPiece {
    /// The piece's range of the tensor.
    fn bytes(&self) -> Range<usize> {
        self.start..self.start + self.data.len()
    }
}

pub(in crate::engine) struct Staging {
    segment: Arc<Segment>,
    arena: Arc<Arena>,
    neighbour_arenas: Vec<NeighbourArena>,
    meter: Arc<Meter>,
    /// How many ranks the host has, and this one's index among them.
    size: usize,
    me: usize,
    reducer: Reducer,
    /// The inputs and further outputs of the current reduction.
    inputs: Vec<Input>,
    copies: Vec<Span>,
    /// The overflow array of the chunk whose pieces are being reduced.
    overflow: Vec<f32>,
    /// The pieces that are not drained yet. This rank has staged the first `staged`, and carried
    /// the first `carried`.
    pieces: VecDeque<StagedPiece>,
    staged: usize,
    carried: usize,
    /// Where the next piece's slot goes: its offset in a ring, and its position as the cursors
    /// count.
    offset: usize,
    end: u64,
    /// The position up to which the slots are known to be free.
    free_until: u64,
    reduced: VecDeque<(Chunk, Vec<f32>)>,
}

impl Staging {
    pub fn new(memory: HostMemory, me: usize, meter: Arc<Meter>) -> Self {
        let HostMemory { segment, arena, neighbour_arenas } = memory;
        Self {
            size: neighbour_arenas.len(),
            segment,
            arena,
            neighbour_arenas,
            meter,
            me,
            reducer: Reducer::new(),
            inputs: Vec::new(),
            copies: Vec::new(),
            overflow: Vec::new(),
            pieces: VecDeque::new(),
            staged: 0,
            carried: 0,
            offset: 0,
            end: 0,
            free_until: 0,
            reduced: VecDeque::new(),
        }
    }

    /// Whether the leader should log more work.
    pub fn has_room(&self) -> bool {
        self.pieces.len() - self.staged < UNSTAGED_MIN
    }

    pub fn set_asleep(&self, asleep: bool) {
        self.segment.control_block(self.me).set_asleep(asleep);
    }

    /// The next chunk that this rank carries and that now holds its host's contribution, with its
    /// overflow array.
    pub fn poll_reduced(&mut self) -> Option<(Chunk, Vec<f32>)> {
        self.reduced.pop_front()
    }

    /// Takes unfinished tensors out of the neighbours' reach, at the end of the job.
    pub fn abandon(self, operations: &Operations) {
        // SAFETY: the tensors belong to running operations, and all other stages have stopped.
        unsafe { self.arena.retire(operations.running_tensors()) }
    }

    /// Cuts the chunks of the next entry of the host's log into pieces, and gives each its slot.
    pub fn append(
        &mut self,
        work: Work,
        id: NameId,
        parts: Range<usize>,
        operations: &Operations,
        roster: &Roster,
    ) {
        let operation = &operations[id];
        let ring_bytes = self.segment.staging_ring(0).len();
        let tensor = operation.submission.destination;
        let source = if work == Work::Broadcast { tensor } else { operation.submission.source() };
        // Only the tensor is taken out of the neighbours' reach if the job fails.
        let shared_at = self.arena.locate(tensor).filter(|_| source.start() == tensor.start());
        for part in parts {
            let carrier = roster.place(operation.position(part)).carrier(self.size);
            let chunk = operation.partition.range(part);
            for start in (chunk.start..chunk.end.max(chunk.start + 1)).step_by(PIECE_BYTES) {
                let stop = chunk.end.min(start + PIECE_BYTES);
                let len = RingSlot::bytes(stop - start);
                if self.offset + len > ring_bytes {
                    self.end += (ring_bytes - std::mem::take(&mut self.offset)) as u64;
                }
                self.end += len as u64;
                self.pieces.push_back(StagedPiece {
                    work,
                    id,
                    part,
                    carrier,
                    data: tensor.slice(start..stop),
                    source: source.slice(start..stop),
                    shared_at: shared_at.map(|tensor| tensor + start),
                    start,
                    offset: self.offset,
                    end: self.end,
                    is_first: start == chunk.start,
                    is_last: stop == chunk.end,
                });
                self.offset += len;
            }
        }
    }

    /// Moves this rank's three cursors as far as they can go, and returns whether any moved. In a
    /// job of one host, `owner` acts on stored values between REDUCE and BROADCAST.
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

    fn others_have_passed(&self, cursor: Cursor, piece: &StagedPiece) -> bool {
        self.segment
            .others(self.me)
            .all(|rank| self.segment.control_block(rank).cursor(cursor) >= piece.end)
    }

    fn slot(&self, rank: usize, piece: &StagedPiece) -> RingSlot {
        RingSlot::of(self.segment.staging_ring(rank), piece.offset..piece.offset + piece.data.len())
    }

    /// Reads the slot that `rank` has for a piece. Also returns whether the data lies in that
    /// rank's tensor.
    ///
    /// # Safety
    /// No one may be writing the slot.
    unsafe fn read(&mut self, rank: usize, piece: &StagedPiece) -> Result<(Input, bool), Fault> {
        let slot = self.slot(rank, piece);
        let len = piece.data.len();
        // SAFETY: the caller's promise.
        let SlotHeader { weighting, shared_at, overflow_at } = unsafe { slot.read() };
        let mut in_arena = |offset, len| {
            self.neighbour_arenas[rank].span(offset, len).map_err(|cause| {
                let what = format!("cannot map a neighbour's shared buffer: {}", with_limit(cause));
                Fault::Failed { kind: ErrorKind::System, what }
            })
        };
        let data = shared_at.map_or(Ok(slot.data), |offset| in_arena(offset, len))?;
        // Only a 16-bit tensor comes with an overflow array, which is then twice as long.
        let overflow = overflow_at.map_or(Ok(Span::EMPTY), |offset| in_arena(offset, 2 * len))?;
        Ok((Input { weighting, data, overflow }, shared_at.is_some()))
    }

    /// Stages up to one piece that has to be copied, and any before it that do not.
    fn stage(&mut self, operations: &Operations) -> bool {
        let before = self.staged;
        while let Some(&piece) = self.pieces.get(self.staged) {
            let operation = &operations[piece.id];
            let is_broadcast = piece.work == Work::Broadcast;
            let mut copied = 0;
            if is_broadcast == (piece.carrier == self.me) {
                if !self.is_free(&piece) {
                    break;
                }
                let weighting =
                    if is_broadcast { operation.result } else { operation.weighting(piece.part) };
                let slot = self.slot(self.me, &piece);
                let overflow = operation.submission.overflow(piece.bytes());
                let overflow_at = (overflow.len() > 0 && !is_broadcast)
                    .then(|| self.arena.locate(overflow))
                    .flatten();
                // SAFETY: everyone is done with this slot, and will not look at it before the
                // cursor passes. The tensor belongs to a running operation.
                unsafe {
                    slot.write(SlotHeader { weighting, shared_at: piece.shared_at, overflow_at });
                    if weighting.has_data() && piece.shared_at.is_none() {
                        slot.data.copy_from(piece.source);
                        copied = piece.data.len();
                    }
                }
            }
            if piece.is_first {
                operation.trace(piece.part, &[Starts(Stage::doing(piece.work))]);
            }
            self.staged += 1;
            self.meter.copied_bytes.add(copied as u64);
            if copied > 0 {
                break;
            }
        }
        let Some(last) = self.pieces.range(before..self.staged).next_back() else { return false };
        self.segment.control_block(self.me).advance(Cursor::Staged, last.end);
        true
    }

    /// Whether every rank has drained what lay in the piece's slot before.
    fn is_free(&mut self, piece: &StagedPiece) -> bool {
        if self.free_until < piece.end {
            let drained =
                (0..self.size).map(|r| self.segment.control_block(r).cursor(Cursor::Drained));
            self.free_until =
                drained.min().unwrap_or(0) + self.segment.staging_ring(0).len() as u64;
        }
        self.free_until >= piece.end
    }

    /// Passes the next staged piece, and first reduces it if this rank is its carrier. Returns
    /// whether it could.
    fn carry(&mut self, operations: &mut Operations, owner: &mut Owner) -> Result<bool, Fault> {
        let Some(&piece) = self.pieces.range(self.carried..self.staged).next() else {
            return Ok(false);
        };
        let StagedPiece { id, part, work, .. } = piece;
        let is_mine = piece.carrier == self.me;
        if is_mine && work != Work::Broadcast {
            if !self.others_have_passed(Cursor::Staged, &piece) {
                return Ok(false);
            }
            let weighting = self.reduce(&piece, operations, owner)?;
            if work == Work::Exchange {
                operations[id].result = weighting;
            } else {
                self.keep_overflow(&piece, &operations[id]);
                if piece.is_last {
                    let overflow = std::mem::take(&mut self.overflow);
                    self.reduced.push_back((Chunk { id, part, weighting }, overflow));
                }
            }
        }
        self.carried += 1;
        if is_mine {
            self.segment.control_block(self.me).advance(Cursor::Carried, piece.end);
        }
        if piece.is_last {
            let to = |next| Moves(Stage::Reduce, next);
            let trace = |events: &[_]| operations[id].trace(part, events);
            match work {
                Work::Exchange => trace(&[to(Stage::Broadcast), Starts(Stage::Broadcast)]),
                Work::Reduce if is_mine => trace(&[to(operations[id].outbound())]),
                Work::Reduce => trace(&[to(Stage::CoordinateBroadcast)]),
                Work::Broadcast => {}
            }
        }
        Ok(true)
    }

    /// Adds the overflow array of the piece that was just reduced, if it has one, to that of its
    /// chunk.
    fn keep_overflow(&mut self, piece: &StagedPiece, operation: &Operation) {
        let of_piece = self.reducer.take_overflow();
        if of_piece.is_empty() {
            return;
        }
        let chunk = operation.partition.range(piece.part);
        let size = operation.submission.signature.dtype.size();
        self.overflow.resize(chunk.len() / size, 0.0);
        self.overflow[(piece.start - chunk.start) / size..][..of_piece.len()]
            .copy_from_slice(&of_piece);
    }

    /// Reduces all ranks' contributions to a piece that this rank carries. Every other rank must
    /// have staged it.
    fn reduce(
        &mut self,
        piece: &StagedPiece,
        operations: &Operations,
        owner: &mut Owner,
    ) -> Result<Weighting, Fault> {
        let operation = &operations[piece.id];
        let is_final = piece.work == Work::Exchange;
        self.inputs.clear();
        self.copies.clear();
        for rank in 0..self.size {
            let (input, is_in_tensor) = if rank == self.me {
                let overflow = operation.submission.overflow(piece.bytes());
                (
                    Input {
                        weighting: operation.weighting(piece.part),
                        data: piece.source,
                        overflow,
                    },
                    false,
                )
            } else {
                // SAFETY: the rank has staged the piece, and this one has not drained it.
                unsafe { self.read(rank, piece)? }
            };
            self.inputs.push(input);
            if is_final && is_in_tensor {
                self.copies.push(input.data);
            }
        }
        let result = is_final.then(|| self.slot(self.result_holder(self.me), piece));
        let some_copy_out = self.copies.len() < self.size - 1;
        if some_copy_out && let Some(slot) = result {
            self.copies.push(slot.data);
        }

        let signature = operation.submission.signature;
        let extent = if is_final { Extent::Job } else { Extent::Host };
        let how = (signature.dtype, signature.rule.combine(), extent);
        // SAFETY: between the others' staged cursors and this rank's carried one, the piece's
        // slots, and the pieces of tensors that they point to, are the carrier's alone. This rank's
        // tensor belongs to a running operation.
        unsafe {
            let inputs = self.inputs.iter().copied();
            let weighting = if is_final && signature.rule.action().is_some() {
                let (header, buffers) = operation.frame(piece.part, Weighting::default(), true, 0);
                owner.apply_on_one_host(&header, &buffers, inputs, &self.copies)?
            } else {
                self.reducer.reduce(how, inputs, piece.data, &self.copies)
            };
            if let Some(slot) = result {
                slot.write(SlotHeader { weighting, ..SlotHeader::default() });
            }
            Ok(weighting)
        }
    }

    /// The rank whose slot gets the result of an exchange. It overwrites one of the inputs, which
    /// the carrier has in its cache.
    fn result_holder(&self, carrier: usize) -> usize {
        (carrier + 1) % self.size
    }

    /// Passes the next carried piece, and first copies its result out if that is needed. Returns
    /// whether it could.
    fn drain(&mut self, operations: &mut Operations) -> Result<bool, Fault> {
        let Some(&piece) = self.pieces.front().filter(|_| self.carried > 0) else {
            return Ok(false);
        };
        let is_done = match (piece.work, piece.carrier == self.me) {
            (Work::Exchange | Work::Broadcast, false) => self.take_result(&piece, operations)?,
            // The others read it from this rank's tensor.
            (Work::Broadcast, true) if piece.shared_at.is_some() => {
                self.others_have_passed(Cursor::Drained, &piece)
            }
            _ => true,
        };
        if is_done {
            self.pieces.pop_front();
            self.staged -= 1;
            self.carried -= 1;
            self.segment.control_block(self.me).advance(Cursor::Drained, piece.end);
            if piece.is_last && piece.work != Work::Reduce {
                operations.deliver(piece.id, piece.part, Stage::Broadcast);
            }
        }
        Ok(is_done)
    }

    /// Copies a piece's result into this rank's tensor. Returns false if the carrier has not come
    /// so far.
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
        let is_there_already = operation.partition.root(piece.part) == Some(operation.rank)
            || (piece.work == Work::Exchange && piece.shared_at.is_some());
        // SAFETY: the carrier has written the slot, and no one writes it, or what it points to,
        // before this rank's cursor passes. The tensor belongs to a running operation.
        unsafe {
            let (Input { weighting, data: result, .. }, _) = self.read(holder, piece)?;
            operation.result = weighting;
            if weighting.has_data() && !is_there_already {
                piece.data.copy_from(result);
                self.meter.copied_bytes.add(result.len() as u64);
            }
        }
        Ok(true)
    }
}
