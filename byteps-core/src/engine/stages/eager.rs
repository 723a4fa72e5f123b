//! COORDINATE_REDUCE and REDUCE for small tensors in a job of one host.
//!
//! Such a tensor travels with the word that it is ready, as a *parcel* to every rank, and every rank
//! folds all of them. That takes one trip between cores, where the log and a carrier take four.
//! Parcels need no agreed order: one that comes early is copied aside, so it holds up no other.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::collective::queue::Queue;
use crate::compute::kernels::{Extent, Reducer, Weighting};
use crate::engine::operation::{NameId, Operation};
use crate::engine::operations::Operations;
use crate::plan::{MemberId, Rule, Signature};
use crate::shm::eager_ring::{EagerHeader, EagerRing};
use crate::shm::segment::Segment;
use crate::tensor::Span;
use crate::trace::meter::Meter;
use crate::trace::stage::Event::{self, Ends, Enters, Moves, Starts};
use crate::trace::stage::Stage::{Broadcast, CoordinateReduce, Reduce};
use crate::wire::fault::Fault;

/// A declared key and a round. A rank may be one round ahead of another, so the low bits do.
type MatchKey = (u32, u32);

const HAS_DATA: u64 = 1 << 63;

/// The most parcels that one `poll` sends, and takes from each rank.
const BURST: usize = 16;

/// Spare gatherings beyond this go back to the allocator.
const SPARE_MAX: usize = 1024;

/// The meter counts them as one, since reading the clock takes about as long as such a fold.
const ARRIVAL: [Event; 6] = [
    Starts(CoordinateReduce),
    Moves(CoordinateReduce, Reduce),
    Starts(Reduce),
    Moves(Reduce, Broadcast),
    Starts(Broadcast),
    Ends(Broadcast),
];

#[derive(Clone, Copy)]
struct EagerMessage {
    from: MemberId,
    occasion: MatchKey,
    signature: Signature,
    weighting: Weighting,
    /// In the sender's ring; for this rank's own, in the tensor.
    data: Span,
}

/// By rank.
type Inputs = Vec<(Weighting, Span)>;

/// The parcels of one occasion that have come so far.
struct Gathering {
    first: (MemberId, Signature),
    last: MemberId,
    /// This rank's operation, and the poll in which it was sent.
    own: Option<(NameId, u64)>,
    missing: usize,
    inputs: Inputs,
    /// Its capacity holds the data that was copied aside.
    kept: Vec<u8>,
}

pub(in crate::engine) struct Eager {
    /// It keeps `rings` alive.
    segment: Arc<Segment>,
    meter: Arc<Meter>,
    me: MemberId,
    capacity: usize,
    /// By rank, with how many parcels this rank has read from each, or written to its own.
    rings: Vec<(EagerRing, u64)>,
    room: u64,
    polls: u64,
    unsent: Queue<NameId>,
    gatherings: FxHashMap<MatchKey, Gathering>,
    spare: Vec<(Inputs, Vec<u8>)>,
    reducer: Reducer,
}

impl Eager {
    pub fn new(segment: Arc<Segment>, me: MemberId, ranks: usize, meter: Arc<Meter>) -> Self {
        Self {
            // SAFETY: this value holds the segment for as long as the rings.
            rings: (0..ranks).map(|rank| (unsafe { segment.eager_ring(rank) }, 0)).collect(),
            capacity: EagerRing::capacity(ranks).min(meter.chunk_bytes),
            segment,
            meter,
            me,
            room: 0,
            polls: 0,
            unsent: Queue::new(),
            gatherings: FxHashMap::default(),
            spare: Vec::new(),
            reducer: Reducer::new(),
        }
    }

    /// The most bytes that an eager message holds.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Takes an operation whose route is eager.
    pub fn push(&mut self, id: NameId, operation: &Operation) {
        self.unsent.push(operation.submission.priority, id);
    }

    /// Takes note of a collective with another route, and fails if some rank has sent it eagerly.
    pub fn check_no_rank_went_eager(&self, operation: &Operation) -> Result<(), Fault> {
        match self.gatherings.get(&occasion(operation)) {
            Some(gathering) => check(operation, gathering.first),
            None => Ok(()),
        }
    }

    /// Returns whether any parcel moved.
    pub fn poll(&mut self, operations: &mut Operations) -> Result<bool, Fault> {
        self.polls += 1;
        let mut sent = 0;
        while sent < BURST
            && self.unsent.first().is_some()
            && self.has_room()
            && let Some(id) = self.unsent.pop()
        {
            let own = self.send(&operations[id]);
            self.gather(own, Some(id), operations)?;
            sent += 1;
        }
        let mut has_received = false;
        for from in self.segment.others(self.me) {
            for _ in 0..BURST {
                // A rank that is catching up leaves early parcels where they are. That holds their
                // sender back, so little is copied aside.
                let is_due =
                    |eager_message: &EagerMessage| sent == 0 || self.is_awaited(eager_message);
                let Some(eager_message) = self.peek(from)?.filter(is_due) else { break };
                self.gather(eager_message, None, operations)?;
                let (ring, read) = &mut self.rings[from];
                if ring.finish(self.me, read) {
                    self.segment.wake([from].into_iter());
                }
                has_received = true;
            }
        }
        if sent > 0 {
            self.segment.wake(self.segment.others(self.me));
        }
        Ok(sent > 0 || has_received)
    }

    fn is_awaited(&self, eager_message: &EagerMessage) -> bool {
        self.gatherings.contains_key(&eager_message.occasion)
    }

    fn has_room(&mut self) -> bool {
        let (ring, written) = self.rings[self.me];
        if written == self.room {
            self.room = self
                .segment
                .others(self.me)
                .map(|reader| ring.write_limit(reader))
                .min()
                .unwrap_or(u64::MAX);
        }
        written < self.room
    }

    fn send(&mut self, operation: &Operation) -> EagerMessage {
        let (signature, occasion) = (operation.submission.signature, occasion(operation));
        let part = if signature.rule == Rule::Gather { self.me } else { 0 };
        let (weighting, data) = (operation.weighting(part), operation.source_chunk(part));
        let [bytes, kind, codec_tag] = signature.encode();
        let tag = [
            u64::from(occasion.0) | u64::from(occasion.1) << 32,
            bytes | if weighting.has_data() { HAS_DATA } else { 0 },
            kind,
            codec_tag,
            weighting.weight.to_bits(),
        ];
        let sent = if weighting.has_data() { data } else { Span::EMPTY };
        let (ring, written) = &mut self.rings[self.me];
        // SAFETY: this is the rank's own ring, there is room, and the operation is running.
        unsafe { ring.write(written, tag, sent) };
        // Counted while the parcel is on its way.
        operation.trace_all(0..operation.partition.parts(), &[Enters(CoordinateReduce)]);
        self.meter.copied_bytes.add(sent.len() as u64);
        EagerMessage { from: self.me, occasion, signature, weighting, data }
    }

    fn peek(&self, from: MemberId) -> Result<Option<EagerMessage>, Fault> {
        let (ring, read) = self.rings[from];
        let Some([occasion, sent, kind, codec_tag, weight]): Option<EagerHeader> = ring.peek(read)
        else {
            return Ok(None);
        };
        let signature = Signature::decode([sent & !HAS_DATA, kind, codec_tag]);
        let signature = signature.filter(|signature| signature.bytes <= self.capacity as u64);
        let signature =
            signature.ok_or_else(|| Fault::protocol_violation(from, "a garbled parcel"))?;
        let (weight, contributors) = (f64::from_bits(weight), (sent & HAS_DATA != 0).into());
        Ok(Some(EagerMessage {
            from,
            occasion: (occasion as u32, (occasion >> 32) as u32),
            signature,
            weighting: Weighting { weight, contributors, weighted: false },
            data: ring.data(read, signature.bytes as usize),
        }))
    }

    /// `own` is the operation, if the parcel is this rank's.
    fn gather(
        &mut self,
        eager_message: EagerMessage,
        own: Option<NameId>,
        operations: &mut Operations,
    ) -> Result<(), Fault> {
        let (EagerMessage { from, signature, weighting, data, .. }, ranks) =
            (eager_message, self.rings.len());
        // A buffer that will be kept as a spare must suit any parcel.
        let room = if self.gatherings.len() < SPARE_MAX { self.capacity } else { data.len() };
        let mut entry = match self.gatherings.entry(eager_message.occasion) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => {
                if from != self.me
                    && let Some(id) = operations.running(eager_message.occasion.0)
                    && occasion(&operations[id]) == eager_message.occasion
                {
                    check(&operations[id], (from, signature))?;
                }
                let (mut inputs, mut kept) = self.spare.pop().unwrap_or_default();
                inputs.resize(ranks, (weighting, data));
                kept.reserve(ranks * room);
                let first = (from, signature);
                entry.insert_entry(Gathering {
                    first,
                    last: from,
                    own: None,
                    missing: ranks,
                    inputs,
                    kept,
                })
            }
        };
        let gathering = entry.get_mut();
        Fault::check_agreement(eager_message.occasion.0, gathering.first, (from, signature))?;
        gathering.inputs[from] = (weighting, data);
        // What lies in a ring when this rank sends its own came before it.
        if gathering.own.is_none_or(|(_, sent_in)| sent_in != self.polls) {
            gathering.last = from;
        }
        gathering.own = gathering.own.or(own.map(|id| (id, self.polls)));
        gathering.missing -= 1;
        if gathering.missing == 0 {
            let (id, _) = gathering
                .own
                .ok_or_else(|| Fault::protocol_violation(from, "a parcel out of turn"))?;
            let gathering = entry.remove();
            self.fold(id, &gathering, operations);
            if self.spare.len() < SPARE_MAX {
                self.spare.push((gathering.inputs, gathering.kept));
            }
        } else if from != self.me && weighting.has_data() {
            let kept = Span::new(gathering.kept.as_mut_ptr(), gathering.kept.capacity());
            let place = kept.slice(from * data.len()..(from + 1) * data.len());
            // SAFETY: the parcel is not finished, and `kept` stays where it is until the fold.
            unsafe { place.copy_from(data) };
            gathering.inputs[from].1 = place;
        }
        Ok(())
    }

    fn fold(&mut self, id: NameId, gathering: &Gathering, operations: &mut Operations) {
        let operation = &mut operations[id];
        let (signature, parts) = (operation.submission.signature, operation.partition.parts());
        let how = (signature.dtype, signature.rule.combine(), Extent::Job);
        // A gather has one part per rank, and anything else has one part.
        for (part, inputs) in gathering.inputs.chunks(self.rings.len() / parts).enumerate() {
            // SAFETY: each input is in the running operation's tensor, in `kept`, or in a parcel
            // that is not finished.
            operation.result = unsafe {
                self.reducer.fold(how, inputs.iter().copied(), operation.chunk(part), &[])
            };
        }
        self.meter.count(parts, &[Ends(CoordinateReduce)]);
        operation.write_all(0..parts, &ARRIVAL);
        operation.last = gathering.last as u32;
        operations.finish_parts(id, parts);
    }
}

fn occasion(operation: &Operation) -> MatchKey {
    (operation.declaration.key, operation.round as u32)
}

/// Ranks that disagree may take different routes. Whoever sends no parcel still gets the others'.
fn check(own: &Operation, eager_message: (MemberId, Signature)) -> Result<(), Fault> {
    let declared = own.declaration.key;
    Fault::check_agreement(declared, (own.rank, own.submission.signature), eager_message)?;
    match own.submission.device {
        Some(_) => {
            Err(Fault::Misplaced { declared, on_device: own.rank, on_host: eager_message.0 })
        }
        None => Ok(()),
    }
}
