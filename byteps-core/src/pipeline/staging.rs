//! REDUCE and BROADCAST through shared memory.
//!
//! The host's log gives every rank the same sequence of *pieces*: chunks, cut to fit the staging
//! rings. Each piece has the same place in every rank's ring, so no rank tells another where to
//! look. A rank takes three cursors through that sequence, and publishes how far each has come:
//!
//! | | `Reduce` | `Broadcast` | `Exchange` |
//! |---|---|---|---|
//! | stage | others copy in | the carrier copies in | others copy in |
//! | carry | the carrier folds into its tensor | | it folds into its tensor and the ring |
//! | drain | | others copy out | others copy out |
//!
//! A place is free once every rank has drained what lay there before. No step waits for anything
//! but an earlier step on this host, so no place is held across the network.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::operations::{Chunk, NameId, Operations};
use super::stage::Event::{Moves, Starts};
use super::stage::Stage;
use crate::kernels::{Extent, Folder, Share};
use crate::plan::Roster;
use crate::protocol::host_log::Work;
use crate::tensor::Span;
use crate::transport::shm::{Cursor, LINE_BYTES, PIECE_BYTES, Segment};

/// The leader logs more once fewer pieces than this wait to be staged.
const UNSTAGED_MIN: usize = 16;

/// The rounds of one `poll`, after which other stages get their turn.
const ROUNDS_MAX: usize = 4;

#[derive(Clone, Copy)]
struct Piece {
    work: Work,
    id: NameId,
    part: usize,
    carrier: usize,
    /// In the caller's tensor.
    data: Span,
    /// Its place in a ring, and its end in the stream of all that has gone through the rings.
    offset: usize,
    end: u64,
    is_first: bool,
    is_last: bool,
}

pub(super) struct Staging {
    segment: Arc<Segment>,
    size: usize,
    me: usize,
    folder: Folder,
    /// From the next to drain onwards; `staged` and `carried` index it.
    pieces: VecDeque<Piece>,
    staged: usize,
    carried: usize,
    /// Where the next piece goes, in a ring and in the stream.
    offset: usize,
    end: u64,
    /// The stream is known to be free up to here.
    free_until: u64,
    reduced: VecDeque<Chunk>,
    pub copied_bytes: u64,
}

impl Staging {
    pub fn new(segment: Arc<Segment>, size: usize, me: usize) -> Self {
        Self {
            segment,
            size,
            me,
            folder: Folder::new(),
            pieces: VecDeque::new(),
            staged: 0,
            carried: 0,
            offset: 0,
            end: 0,
            free_until: 0,
            reduced: VecDeque::new(),
            copied_bytes: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.pieces.len() - self.staged < UNSTAGED_MIN
    }

    pub fn set_asleep(&self, asleep: bool) {
        self.segment.board(self.me).set_asleep(asleep);
    }

    /// A chunk that this rank carries, now holding its host's contribution.
    pub fn poll_reduced(&mut self) -> Option<Chunk> {
        self.reduced.pop_front()
    }

    /// Takes the next entry of the host's log.
    pub fn append(
        &mut self,
        (work, id, parts): (Work, NameId, Range<usize>),
        operations: &Operations,
        roster: &Roster,
    ) {
        let (operation, ring_bytes) = (&operations[id], self.segment.ring(0).len());
        for part in parts {
            let carrier = roster.place(operation.position(part)).carrier(self.size);
            let chunk = operation.chunk(part);
            for start in (0..chunk.len().max(1)).step_by(PIECE_BYTES) {
                let stop = chunk.len().min(start + PIECE_BYTES);
                let len = LINE_BYTES + (stop - start).next_multiple_of(LINE_BYTES);
                if self.offset + len > ring_bytes {
                    self.end += (ring_bytes - std::mem::take(&mut self.offset)) as u64;
                }
                self.end += len as u64;
                self.pieces.push_back(Piece {
                    work,
                    id,
                    part,
                    carrier,
                    data: chunk.slice(start..stop),
                    offset: self.offset,
                    end: self.end,
                    is_first: start == 0,
                    is_last: stop == chunk.len(),
                });
                self.offset += len;
            }
        }
    }

    /// Returns whether any cursor moved.
    pub fn poll(&mut self, operations: &mut Operations) -> bool {
        for round in 0..ROUNDS_MAX {
            let moved = [self.stage(operations), self.carry(operations), self.drain(operations)];
            if moved.iter().all(Option::is_none) {
                return round > 0;
            }
            self.segment.wake(others(self.size, self.me));
        }
        true
    }

    fn stage(&mut self, operations: &Operations) -> Option<()> {
        let piece = *self.pieces.get(self.staged)?;
        let (operation, is_broadcast) = (&operations[piece.id], piece.work == Work::Broadcast);
        if is_broadcast == (piece.carrier == self.me) {
            if self.free_until < piece.end {
                let drained = (0..self.size).map(|r| self.segment.board(r).cursor(Cursor::Drained));
                self.free_until = drained.min()? + self.segment.ring(0).len() as u64;
                (self.free_until >= piece.end).then_some(())?;
            }
            let share = if is_broadcast { operation.result } else { operation.share(piece.part) };
            let place = Place::of(&self.segment, self.me, &piece);
            // SAFETY: everyone is done with this place, and will not look at it before the cursor
            // passes. The tensor belongs to a running operation.
            unsafe {
                place.set_share(share);
                if share.has_data() {
                    place.data.copy_from(piece.data);
                    self.copied_bytes += piece.data.len() as u64;
                }
            }
        }
        if piece.is_first {
            operation.trace(piece.part, &[Starts(Stage::doing(piece.work))]);
        }
        self.staged += 1;
        self.segment.board(self.me).advance(Cursor::Staged, piece.end);
        Some(())
    }

    fn carry(&mut self, operations: &mut Operations) -> Option<()> {
        let piece @ Piece { id, part, work, .. } =
            *self.pieces.get(self.carried).filter(|_| self.carried < self.staged)?;
        let is_mine = piece.carrier == self.me;
        if is_mine && work != Work::Broadcast {
            let has_staged = |rank| self.segment.board(rank).cursor(Cursor::Staged) >= piece.end;
            others(self.size, self.me).all(has_staged).then_some(())?;
            let share = self.fold(&piece, operations);
            if work == Work::Exchange {
                operations[id].result = share;
            } else if piece.is_last {
                self.reduced.push_back(Chunk { id, part, share });
            }
        }
        if piece.is_last {
            let to = |next| Moves(Stage::Reduce, next);
            let trace = |events: &[_]| operations[id].trace(part, events);
            match work {
                Work::Exchange => trace(&[to(Stage::Broadcast), Starts(Stage::Broadcast)]),
                Work::Reduce if is_mine => trace(&[to(Stage::Push)]),
                Work::Reduce => trace(&[to(Stage::CoordinateBroadcast)]),
                Work::Broadcast => {}
            }
        }
        self.carried += 1;
        self.segment.board(self.me).advance(Cursor::Carried, piece.end);
        Some(())
    }

    /// Every other rank must have staged the piece.
    fn fold(&mut self, piece: &Piece, operations: &Operations) -> Share {
        let operation = &operations[piece.id];
        let is_final = piece.work == Work::Exchange;
        let extent = if is_final { Extent::Job } else { Extent::Host };
        let signature = operation.submission.signature;
        let place = |rank| Place::of(&self.segment, rank, piece);
        let result = is_final.then(|| place(result_holder(piece, self.size)));
        // SAFETY: between the others' staged cursors and this rank's carried one, the piece's
        // places are the carrier's alone. The tensor belongs to a running operation.
        unsafe {
            let inputs = (0..self.size).map(|rank| match rank == self.me {
                true => (operation.share(piece.part), piece.data),
                false => (place(rank).share(), place(rank).data),
            });
            let how = (signature.dtype, signature.rule.combine(), extent);
            let share = self.folder.fold(
                how,
                inputs,
                piece.data,
                result.map(|place| place.data).as_slice(),
            );
            result.inspect(|place| place.set_share(share));
            share
        }
    }

    fn drain(&mut self, operations: &mut Operations) -> Option<()> {
        let piece = *self.pieces.front().filter(|_| self.carried > 0)?;
        let source = match piece.work {
            Work::Reduce => None,
            Work::Broadcast => Some((Cursor::Staged, piece.carrier)),
            Work::Exchange => Some((Cursor::Carried, result_holder(&piece, self.size))),
        };
        if let Some((cursor, holder)) = source.filter(|_| piece.carrier != self.me) {
            (self.segment.board(piece.carrier).cursor(cursor) >= piece.end).then_some(())?;
            let place = Place::of(&self.segment, holder, &piece);
            let is_root =
                operations[piece.id].partition.root(piece.part) == Some(operations[piece.id].rank);
            // SAFETY: the carrier has written the place, and no one writes it again before this
            // rank's cursor passes. The tensor belongs to a running operation.
            unsafe {
                operations[piece.id].result = place.share();
                if place.share().has_data() && !is_root {
                    piece.data.copy_from(place.data);
                    self.copied_bytes += piece.data.len() as u64;
                }
            }
        }
        self.pieces.pop_front();
        (self.staged, self.carried) = (self.staged - 1, self.carried - 1);
        self.segment.board(self.me).advance(Cursor::Drained, piece.end);
        if piece.is_last && source.is_some() {
            operations.deliver(piece.id, piece.part, Stage::Broadcast);
        }
        Some(())
    }
}

fn others(size: usize, me: usize) -> impl Iterator<Item = usize> {
    (0..size).filter(move |&rank| rank != me)
}

/// The result of an exchange overwrites one of its inputs, which the carrier has in its cache.
fn result_holder(piece: &Piece, size: usize) -> usize {
    (piece.carrier + 1) % size
}

/// A piece's place in one rank's ring: a line that says what it stands for, then the data.
#[derive(Clone, Copy)]
struct Place {
    header: *mut [u64; 2],
    data: Span,
}

impl Place {
    fn of(segment: &Segment, rank: usize, piece: &Piece) -> Self {
        let len = LINE_BYTES + piece.data.len();
        let place = segment.ring(rank).slice(piece.offset..piece.offset + len);
        Self { header: place.start().cast(), data: place.slice(LINE_BYTES..len) }
    }

    /// # Safety
    /// The segment must be alive, and no one may be writing the place.
    unsafe fn share(self) -> Share {
        // SAFETY: the caller's promise; places start on cache lines.
        let [weight, contributors] = unsafe { self.header.read() };
        Share { weight: f64::from_bits(weight), contributors: contributors as u32, weighted: false }
    }

    /// # Safety
    /// The segment must be alive, and no one else may be using the place.
    unsafe fn set_share(self, share: Share) {
        // SAFETY: the caller's promise; places start on cache lines.
        unsafe { self.header.write([share.weight.to_bits(), share.contributors.into()]) }
    }
}
