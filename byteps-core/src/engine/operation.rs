//! One operation: what a caller asks for, and what the stages know of it while it is under way.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use super::callbacks::Callback;
use super::completion::Stub;
use crate::collective::chunk_buffers::Cargo;
use crate::collective::compression_state::Recollection;
use crate::collective::compressor::Coder;
use crate::collective::host_log::{Means, Offer, Signal};
use crate::compute::kernels::Share;
use crate::error::Result;
use crate::lock;
use crate::plan::{Key, Name, Partition, Signature};
use crate::shm::arena::Lease;
use crate::store::Terms;
use crate::tensor::Span;
use crate::tensor::memory::OnDevice;
use crate::trace::meter::Meter;
use crate::trace::timeline::Trail;
use crate::wire::control::Declaration;
use crate::wire::frame::{Header, Kind};

/// Numbers the names that this rank has used, from zero.
pub(super) type NameId = usize;

pub(crate) struct Label {
    pub id: NameId,
    pub name: Name,
    /// The last operation that asked to hold its stream, and was waited for on the host instead.
    /// What it needed is set up, so the next one like it may hold.
    pub rehearsed: Mutex<Option<Signature>>,
    /// What the last asynchronous call allocated, for the next one.
    pub spare_home: Mutex<Option<Arc<dyn Any + Send + Sync>>>,
    /// Where its first chunk lies in the stream of all tensors, once it is declared.
    pub position: OnceLock<u64>,
    /// What compression keeps between its operations. A name without any is spared the lock.
    pub recollection: OnceLock<Mutex<Recollection>>,
}

impl Label {
    pub fn recollect(&self) -> MutexGuard<'_, Recollection> {
        lock(self.recollection.get_or_init(Mutex::default))
    }

    /// The name's next compressed operation starts afresh.
    #[inline]
    pub fn forget(&self) {
        if let Some(recollection) = self.recollection.get() {
            lock(recollection).forget();
        }
    }
}

/// What a caller asks for. The tensor must stay alive, and be left alone, until its ticket is done.
pub(crate) struct Submission {
    pub label: Arc<Label>,
    pub signature: Signature,
    /// The tensor; for one on a device, its mirror, once the operation has started.
    pub data: Span,
    pub device: Option<Box<OnDevice>>,
    pub share: Share,
    pub priority: i32,
    /// For an action on a stored value.
    pub extras: Option<Box<Extras>>,
    /// `Some` if the signature's mark is active.
    pub coder: Option<Box<Coder>>,
    /// `None` if no one will ask how it ended.
    pub ticket: Option<Stub>,
}

// A larger one is moved by a call to `memcpy`, which shows in the time of a tiny sum.
const _: () = assert!(size_of::<Submission>() <= 128);

#[derive(Default)]
pub(crate) struct Extras {
    pub terms: Option<Arc<Terms>>,
    /// The contribution, if the tensor is only for the result. It is as long, and only read.
    pub source: Option<Span>,
    /// The overflow array of a 16-bit contribution that is a sum over devices, where neighbours can read it.
    pub overflow: Option<Lease>,
    /// For an action on rows: what travels in place of chunks, in order of part.
    pub packets: Vec<Packet>,
}

/// What goes to one owner, and room for its answer. It travels as `part`, which that owner has.
pub(crate) struct Packet {
    pub part: usize,
    pub out: Span,
    pub back: Span,
}

impl Submission {
    pub fn bytes(&self) -> usize {
        self.device.as_ref().map_or(self.data.len(), |device| device.bytes)
    }

    pub(super) fn packets(&self) -> &[Packet] {
        self.extras.as_ref().map_or(&[], |extras| &extras.packets)
    }

    /// Where this rank's contribution lies.
    pub(super) fn source(&self) -> Span {
        self.extras.as_ref().and_then(|extras| extras.source).unwrap_or(self.data)
    }

    /// The part of the contribution's overflow array that belongs to these bytes, if it has one.
    #[inline]
    pub(super) fn overflow(&self, bytes: Range<usize>) -> Span {
        match self.extras.as_ref().and_then(|extras| extras.overflow.as_ref()) {
            Some(lease) => lease.span().slice(2 * bytes.start..2 * bytes.end),
            None => Span::EMPTY,
        }
    }

    /// Seeds the random choices. Only what is really submitted takes a turn, or a batch that one rank
    /// dropped would leave the hosts drawing different elements.
    #[inline]
    pub(super) fn take_turn(&mut self) {
        let Self { coder, label, signature, .. } = self;
        if let Some(coder) = coder.as_mut().filter(|_| signature.mark.transfer().is_none()) {
            let seed = coder.planes.purpose.compression.seed;
            let mut recollection = label.recollect();
            coder.nonce = recollection.next_nonce(&label.name.name, seed);
            if !coder.planes.purpose.is_applied_first {
                coder.residual_factor = recollection.next_factor(coder.step_size);
            }
        }
    }

    pub fn finish(self, result: Result<Share>, callbacks: &mut Vec<Callback>) {
        drop(self.device);
        // The engine must not wait for this lock, whose holder may be waiting for a device.
        if let Some(coder) = self.coder
            && let Some(Ok(mut recollection)) = self.label.recollection.get().map(Mutex::try_lock)
        {
            recollection.spare_coder = Some(coder);
        }
        if let Some(ticket) = self.ticket {
            ticket.finish(result, callbacks);
        }
    }
}

/// A chunk on its way to the network or back, and what its bytes stand for.
pub(super) struct Chunk {
    pub id: NameId,
    pub part: usize,
    pub share: Share,
}

/// A submission under way.
pub(super) struct Operation {
    pub submission: Submission,
    pub declaration: Declaration,
    pub partition: Partition,
    /// How many operations of all ranks on this name came before.
    pub round: u64,
    pub rank: usize,
    /// Whether its chunks' events go anywhere: to the log, or to the timeline by `trail`.
    pub is_traced: bool,
    pub trail: Option<Box<Trail>>,
    pub meter: Arc<Meter>,
    /// The rank that came last to part 0, as far as is known yet.
    pub last: u32,
    /// What the result stands for, which is the same in every chunk.
    pub result: Share,
    pub parts_left: usize,
    /// When a sleeping driver first saw it, and how long after that it is worth a warning.
    pub stall: Option<(Instant, Duration)>,
}

impl Operation {
    pub fn key(&self, part: usize) -> Key {
        Key::new(self.declaration.key, part)
    }

    pub fn position(&self, part: usize) -> u64 {
        self.declaration.position + part as u64
    }

    /// Those that travel.
    pub fn parts(&self) -> impl Iterator<Item = usize> {
        let packets = self.submission.packets();
        let chunks = if packets.is_empty() { self.partition.parts() } else { 0 };
        packets.iter().map(|packet| packet.part).chain(0..chunks)
    }

    /// What goes to the owner of `part`, whose bytes stand for `share`. A chunk that `is_reduced`
    /// holds its host's contribution.
    pub fn frame(
        &self,
        part: usize,
        share: Share,
        is_reduced: bool,
        epoch: u16,
    ) -> (Header, Cargo) {
        let Submission { signature, extras, coder, .. } = &self.submission;
        let packets = self.submission.packets();
        let packet =
            packets.binary_search_by_key(&part, |packet| packet.part).map(|at| &packets[at]);
        let (out, back) = match packet {
            Ok(packet) => (packet.out, packet.back),
            Err(_) if is_reduced => (self.chunk(part), self.chunk(part)),
            Err(_) => {
                (self.submission.source().slice(self.partition.range(part)), self.chunk(part))
            }
        };
        let header = Header {
            kind: Kind::Push,
            epoch,
            key: self.key(part),
            round: self.round,
            signature: *signature,
            share,
            last: self.last,
            has_payload: share.has_data(),
            packet_bytes: packet.map_or(0, |packet| packet.out.len() as u32),
        };
        let terms = extras.as_ref().and_then(|extras| extras.terms.clone());
        let overflow = if is_reduced { Vec::new() } else { self.own_overflow(part) };
        (header, Cargo { out, overflow, back, terms, coder: coder.as_deref().cloned() })
    }

    /// The overflow array of this rank's own contribution to a chunk. It is empty if the chunk needs none.
    fn own_overflow(&self, part: usize) -> Vec<f32> {
        let span = self.submission.overflow(self.partition.range(part));
        // SAFETY: the submission owns the array, and no one writes it.
        let bytes = unsafe { span.bytes() };
        if bytes.iter().all(|&byte| byte == 0) {
            return Vec::new();
        }
        bytemuck::cast_slice(bytes).to_vec()
    }

    pub fn chunk(&self, part: usize) -> Span {
        self.submission.data.slice(self.partition.range(part))
    }

    /// Where the chunk lies on the device.
    pub fn address(&self, part: usize) -> u64 {
        let start = self.submission.device.as_ref().map_or(0, |device| device.address);
        start + self.partition.range(part).start as u64
    }

    pub fn ready(&self, offer: Option<Offer>) -> Signal {
        let Submission { signature, priority, .. } = self.submission;
        Signal::Ready { declared: self.declaration.key, signature, priority, offer }
    }

    pub fn arrived(&self, part: usize, means: Means) -> Signal {
        let (key, priority) = (self.key(part), self.submission.priority);
        Signal::Arrived { key, priority, means, last: self.last }
    }

    pub fn note_last(&mut self, part: usize, last: u32) {
        self.last = if part == 0 { last } else { self.last };
    }

    /// This rank's contribution to a chunk.
    pub fn share(&self, part: usize) -> Share {
        match self.partition.root(part) {
            Some(root) => Share { contributors: (root == self.rank).into(), ..Share::default() },
            None => self.submission.share,
        }
    }
}
