//! An owner's work on compressed chunks: it decodes, sums in order of host, and encodes again with
//! error feedback of its own. Its own host's chunk takes the same way as any other.

use std::iter::once;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use rustc_hash::FxHashMap;

use super::{Contribution, Owner};
use crate::collective::chunk_buffers::ChunkBuffers;
use crate::collective::compression_state::Answer;
use crate::collective::compressor::{Compressor, PREFIX_BYTES, Prefix};
use crate::compute::codec::{CodecScratch, Format, Garbled, Sender, Sink, Transfer, rescale};
use crate::compute::kernels::{Combine, Input, Weighting, overflow_of};
use crate::plan::{Action, Key, Peer};
use crate::store::{Access, UpdateConfig};
use crate::tensor::values::Values;
use crate::tensor::{DType, Span};
use crate::wire::fault::Fault;
use crate::wire::frame::{Header, Outgoing};
use crate::wire::pool::Block;

/// What only compression needs. It is made at its first use.
#[derive(Default)]
pub(super) struct Recoder {
    scratch: CodecScratch,
    /// Of the chunk at hand.
    sums: Vec<f32>,
    kept: FxHashMap<Key, Kept>,
}

#[derive(Default)]
struct Kept {
    generation: u32,
    /// Empty until it is needed.
    residual: Vec<f32>,
    /// The round in which the carriers' copies are known to be the stored value.
    in_step_at: Option<u64>,
}

/// A filled block, and whether it is compressed.
type Reply = ((Block, Span), bool);

fn garbled(from: Peer) -> impl Fn(Garbled) -> Fault {
    move |Garbled| Fault::protocol_violation(from.member, "a garbled compressed chunk")
}

impl Owner {
    fn with_recoder<R>(&mut self, work: impl FnOnce(&mut Self, &mut Recoder) -> R) -> R {
        let mut recoder = self.recoder.take().unwrap_or_default();
        let result = work(self, &mut recoder);
        self.recoder = Some(recoder);
        result
    }

    /// The length of a compressed payload, if the header makes sense.
    pub(super) fn coded_len(&self, header: &Header) -> Option<usize> {
        let most = PREFIX_BYTES + header.format(self.chunk(header)?, 0).bytes_max();
        let len = header.packet_bytes as usize;
        (header.has_payload && (PREFIX_BYTES..=most).contains(&len)).then_some(len)
    }

    /// COMPRESS, for a chunk that this rank carries. Give the block back with `release`.
    ///
    /// # Safety
    /// `data` must be the chunk, of a running operation whose coder this is.
    pub unsafe fn compress(
        &mut self,
        header: Header,
        compressor: &Compressor,
        data: Span,
        overflow: &[f32],
    ) -> Result<Outgoing, Fault> {
        let (chunk, me) = (self.chunk(&header).unwrap_or_default(), self.me.member);
        let (block, room) =
            self.take(PREFIX_BYTES + header.format(chunk.clone(), 0).bytes_max())?;
        // Which of its ranks carries the chunk must not matter to a host's dithering.
        let host = self.roster.host_of(me).filter(|_| !header.signature.rule.is_one_sided());
        let scratch = &mut self.recoder.get_or_insert_default().scratch;
        let overflow = Span::read_only(cast_slice(overflow));
        let input =
            (host.unwrap_or(me) as u32, Input { weighting: header.weighting, data, overflow });
        // SAFETY: the caller's promise; no one else has the block.
        let len =
            unsafe { compressor.compress(scratch, (&header, chunk), input, room.bytes_mut()) };
        let (weighting, packet_bytes) =
            (Weighting { weighted: false, ..header.weighting }, len as u32);
        let header = Header { weighting, has_payload: true, packet_bytes, ..header };
        Ok(Outgoing { header, payload: room.slice(0..len), block: Some(block) })
    }

    /// DECOMPRESS, for the answer of `owner`. One that is not compressed lies in the cargo already.
    ///
    /// # Safety
    /// The cargo must be that of a running operation, and `payload` filled.
    pub unsafe fn decompress(
        &mut self,
        (owner, answer): (Peer, &Header),
        payload: Span,
        buffers: &ChunkBuffers,
    ) -> Result<(), Fault> {
        let Some(compressor) = buffers.compressor.as_ref().filter(|_| answer.has_payload) else {
            return Ok(());
        };
        let chunk = self.chunk(answer).unwrap_or_default();
        let scratch = &mut self.recoder.get_or_insert_default().scratch;
        // SAFETY: the caller's promise.
        unsafe {
            let payload = (answer.packet_bytes > 0).then(|| payload.bytes());
            compressor.decompress(scratch, (answer, chunk), payload, buffers.back)
        }
        .map_err(garbled(owner))
    }

    /// Makes the owner's own contribution a payload like the others.
    fn compress_own(&mut self, header: Header, own: &mut Contribution) -> Result<(), Fault> {
        let Some(compressor) = &own.compressor else { return Ok(()) };
        let (header, overflow) =
            (Header { weighting: own.weighting, ..header }, std::mem::take(&mut own.overflow));
        // SAFETY: the promise made to `handle_own`.
        let frame = unsafe { self.compress(header, compressor, own.data, &overflow)? };
        (own.data, own.block) = (frame.payload, frame.block);
        Ok(())
    }

    /// Makes one rank's compressed push a plain one.
    pub(super) fn expand(&mut self, header: Header, push: &mut Contribution) -> Result<(), Fault> {
        self.compress_own(header, push)?;
        let chunk = self.chunk(&header).unwrap_or_default();
        let (block, room) = self.take(chunk.len())?;
        // SAFETY: both blocks are this push's alone, and its own is filled.
        let (payload, elements) = unsafe { (push.data.bytes(), room.bytes_mut()) };
        let (prefix, body) = Prefix::read(payload).map_err(garbled(push.from))?;
        let format = header.format(chunk, prefix.nonce);
        let Recoder { scratch, sums, .. } = &mut **self.recoder.get_or_insert_default();
        if format.dtype.is_narrow() {
            sums.resize(format.len, 0.0);
            scratch.decode(format, body, Sink::Floats(sums)).map_err(garbled(push.from))?;
            push.overflow = overflow_of(sums, format.dtype);
            scratch.convert(sums, format.dtype, false, elements);
        } else {
            let sink = Sink::Set { elements, saturates: false };
            scratch.decode(format, body, sink).map_err(garbled(push.from))?;
        }
        push.data = room;
        push.block.replace(block).into_iter().for_each(|block| self.pool.release(block));
        Ok(())
    }

    /// As `answer`, for a signature whose mark is active.
    pub(super) fn answer_coded(
        &mut self,
        (from, header, update_config): (Peer, Header, Option<&Arc<UpdateConfig>>),
        mut by_host: Vec<Option<Contribution>>,
    ) -> Result<(), Fault> {
        by_host.iter_mut().flatten().try_for_each(|one| self.compress_own(header, one))?;
        let chunk = self.chunk(&header).unwrap_or_default();
        let (weighting, reply) = self.with_recoder(|owner, recoder| {
            let (prefix, weighting) = recoder.sum(header, chunk.clone(), &by_host)?;
            let (header, format) =
                (Header { weighting, ..header }, header.format(chunk, prefix.nonce));
            // A residual of steps is in the units of the weights, whatever the rate.
            let has_optimizer =
                update_config.is_some_and(|update_config| update_config.optimizer.is_some());
            if prefix.residual_factor != 1.0 && !has_optimizer {
                let kept = Kept::find(&mut recoder.kept, header.key, prefix, format);
                rescale(&mut kept.residual, prefix.residual_factor);
            }
            let reply = match header.signature.codec_tag.transfer() {
                Some(transfer) => {
                    owner.transfer(recoder, (header.key, format, prefix), transfer)?
                }
                None if !weighting.has_data() => None,
                None => {
                    Some(owner.recode(recoder, (from, &header, update_config), (format, prefix))?)
                }
            };
            Ok::<_, Fault>((weighting, reply))
        })?;
        let is_transfer = header.signature.codec_tag.transfer().is_some();
        let has_payload = reply.is_some();
        let ((block, payload), is_coded) = match reply {
            Some(reply) => reply,
            None => (self.take(0)?, false),
        };
        let packet_bytes = if is_coded { payload.len() as u32 } else { 0 };
        let answer = Header { weighting, has_payload, packet_bytes, ..header };
        let first = by_host.first().and_then(Option::as_ref).map(|first| first.from);
        let gets_it = |one: &Contribution| has_payload && (!is_transfer || Some(one.from) == first);
        for own in by_host.iter_mut().flatten().filter(|one| gets_it(one)) {
            let Some(back) = own.back else { continue };
            let buffers = ChunkBuffers {
                out: back,
                overflow: Vec::new(),
                back,
                update_config: None,
                compressor: own.compressor.take(),
            };
            // SAFETY: the promise made to `handle_own`; the block is filled.
            unsafe {
                if !is_coded {
                    back.copy_from(payload);
                }
                self.decompress((self.me, &answer), payload, &buffers)?;
            }
        }
        self.deal(answer, by_host, (block, payload), gets_it);
        Ok(())
    }

    fn transfer(
        &mut self,
        Recoder { scratch, sums, kept }: &mut Recoder,
        (key, format, prefix): (Key, Format, Prefix),
        transfer: Transfer,
    ) -> Result<Option<Reply>, Fault> {
        let residual = &mut Kept::find(kept, key, prefix, format).residual;
        if transfer == Transfer::Restore {
            residual.clone_from(sums);
            return Ok(None);
        }
        let encode = || Ok((self.encode(scratch, (format, prefix), residual, None)?, true));
        (!residual.is_empty()).then(encode).transpose()
    }

    fn encode(
        &mut self,
        scratch: &mut CodecScratch,
        (format, prefix): (Format, Prefix),
        values: &[f32],
        residual: Option<&mut [f32]>,
    ) -> Result<(Block, Span), Fault> {
        let (block, room) = self.take(PREFIX_BYTES + format.bytes_max())?;
        // SAFETY: no one else has the block.
        let body = prefix.write(unsafe { room.bytes_mut() });
        let sender = Sender { id: u32::MAX, residual, ..Sender::default() };
        let len = PREFIX_BYTES + scratch.encode(format, Values::new(values), sender, body);
        Ok((block, room.slice(0..len)))
    }

    /// Makes the answer from the sums, and updates a stored value with them.
    fn recode(
        &mut self,
        Recoder { scratch, sums, kept }: &mut Recoder,
        (from, header, update_config): (Peer, &Header, Option<&Arc<UpdateConfig>>),
        (format, prefix): (Format, Prefix),
    ) -> Result<Reply, Fault> {
        let (Header { signature, weighting, .. }, dtype) = (*header, format.dtype);
        let access = signature.rule.action().map(|action| Access {
            ranks: self.roster.ranks,
            from: from.member,
            action,
            header,
            update_config,
        });
        let has_optimizer =
            update_config.is_some_and(|update_config| update_config.optimizer.is_some());
        let is_skipped = signature.rule.action() == Some(Action::Round)
            && (weighting.contributors as usize) < self.roster.ranks;
        let answer = if is_skipped { Answer::Whole } else { Answer::to(signature, has_optimizer) };
        let Kept { residual, in_step_at, .. } = Kept::find(kept, header.key, prefix, format);
        let is_in_step = in_step_at.replace(header.round.wrapping_add(1)) == Some(header.round);
        let mut residual = answer.leaves_residual(signature.codec_tag).then(|| {
            residual.resize(format.len, 0.0);
            &mut residual[..]
        });
        if answer == Answer::Sums && access.is_none() {
            return Ok((self.encode(scratch, (format, prefix), sums, residual)?, true));
        }

        let saturates = has_optimizer || signature.rule.combine() == Combine::Average;
        let whole = self.take(format.len * dtype.size())?;
        let (value, mut coded) = (whole.1, None);
        // The sums are the job's, so they need no weight.
        let input = Input::from((Weighting { weight: 1.0, ..weighting }, value));
        // SAFETY: no one else has these blocks, and no slice of one outlives its use.
        unsafe {
            match (answer, access) {
                (Answer::Sums, Some(access)) => {
                    let payload = self.encode(scratch, (format, prefix), sums, residual)?;
                    let sink = Sink::Set { elements: value.bytes_mut(), saturates };
                    let body = &coded.insert(payload).1.bytes()[PREFIX_BYTES..];
                    scratch.decode(format, body, sink).map_err(garbled(self.me))?;
                    self.apply(access, once(input), value, &[])?;
                }
                (Answer::Steps, Some(access)) => {
                    let (block, after) = self.take(value.len())?;
                    self.shard.read(access, value.bytes_mut())?;
                    // The optimizer goes on from where it had got to, sent or not. One that clips or
                    // decays would otherwise make the same correction again in every round.
                    after.copy_from(value);
                    residual.iter_mut().for_each(|unsent| pay(dtype, unsent, after.bytes_mut()));
                    self.shard.overwrite(access, after.bytes())?;
                    scratch.convert(sums, dtype, saturates, after.bytes_mut());
                    self.apply(access, once(Input { data: after, ..input }), after, &[])?;
                    subtract(dtype, after.bytes(), value.bytes(), sums);
                    self.pool.release(block);
                    let payload = self.encode(scratch, (format, prefix), sums, residual)?;
                    let body = &coded.insert(payload).1.bytes()[PREFIX_BYTES..];
                    let sink = Sink::Step(value.bytes_mut());
                    scratch.decode(format, body, sink).map_err(garbled(self.me))?;
                    self.shard.overwrite(access, value.bytes())?;
                }
                (_, Some(access)) if access.action == Action::Round && dtype.is_narrow() => {
                    // The store takes a round's sum in f32, so it need not fit the type.
                    let overflow = overflow_of(sums, dtype);
                    scratch.convert(sums, dtype, false, value.bytes_mut());
                    let overflow = Span::read_only(cast_slice(&overflow));
                    self.apply(access, once(Input { overflow, ..input }), value, &[])?;
                }
                _ => {
                    scratch.convert(sums, dtype, saturates, value.bytes_mut());
                    access.map(|access| self.apply(access, once(input), value, &[])).transpose()?;
                }
            }
        }
        let Some(coded) = coded else { return Ok((whole, false)) };
        // Carriers without a copy get the value that the step leads to, which is the same result.
        let is_coded = answer == Answer::Sums || is_in_step;
        let (reply, (unused, _)) = if is_coded { (coded, whole) } else { (whole, coded) };
        self.pool.release(unused);
        Ok((reply, is_coded))
    }
}

impl Kept {
    /// Afresh, if it was of another generation.
    fn find(all: &mut FxHashMap<Key, Self>, key: Key, prefix: Prefix, format: Format) -> &mut Self {
        let (kept, generation) = (all.entry(key).or_default(), prefix.generation);
        if kept.generation != generation || ![0, format.len].contains(&kept.residual.len()) {
            *kept = Self { generation, ..Self::default() };
        }
        kept
    }
}

impl Recoder {
    /// Fills `sums`. Returns the first host's prefix, and what the sums stand for.
    fn sum(
        &mut self,
        header: Header,
        chunk: Range<usize>,
        by_host: &[Option<Contribution>],
    ) -> Result<(Prefix, Weighting), Fault> {
        let (mut first, mut total) = (None, Weighting::default());
        for Contribution { weighting, .. } in by_host.iter().flatten() {
            total.weight += weighting.weight;
            total.contributors = total.contributors.saturating_add(weighting.contributors);
        }
        self.sums.clear();
        self.sums.resize(header.format(chunk.clone(), 0).len, 0.0);
        let is_mean = header.signature.rule.combine() == Combine::Average;
        let is_restored = header.signature.codec_tag.transfer() == Some(Transfer::Restore);
        for &Contribution { from, weighting, data, .. } in by_host.iter().flatten() {
            // SAFETY: it is a filled block that only this slot holds.
            let (prefix, body) = Prefix::read(unsafe { data.bytes() }).map_err(garbled(from))?;
            first.get_or_insert(prefix);
            if weighting.has_data() || (is_restored && !body.is_empty()) {
                let format = Header { weighting, ..header }.format(chunk.clone(), prefix.nonce);
                let factor = if is_mean { (weighting.weight / total.weight) as f32 } else { 1.0 };
                let sink = Sink::Add(&mut self.sums, factor);
                self.scratch.decode(format, body, sink).map_err(garbled(from))?;
            }
        }
        Ok((first.unwrap_or_default(), total))
    }
}

/// Moves all of `unsent` into `values`, which are f32 or f64.
fn pay(dtype: DType, unsent: &mut [f32], values: &mut [u8]) {
    let unsent = unsent.iter_mut().map(std::mem::take);
    if dtype == DType::F64 {
        let values = cast_slice_mut::<_, f64>(values).iter_mut();
        return values.zip(unsent).for_each(|(value, step)| *value += f64::from(step));
    }
    cast_slice_mut::<_, f32>(values)
        .iter_mut()
        .zip(unsent)
        .for_each(|(value, step)| *value += step);
}

/// `after` and `before` are f32 or f64. An infinity that stays what it is has made no step.
fn subtract(dtype: DType, after: &[u8], before: &[u8], steps: &mut [f32]) {
    if dtype == DType::F64 {
        let pairs = cast_slice::<_, f64>(after).iter().zip(cast_slice::<_, f64>(before));
        let step = |(a, b): (&f64, &f64)| if a == b { 0.0 } else { (a - b) as f32 };
        return steps.iter_mut().zip(pairs).for_each(|(to, pair)| *to = step(pair));
    }
    let pairs = cast_slice::<_, f32>(after).iter().zip(cast_slice::<_, f32>(before));
    steps.iter_mut().zip(pairs).for_each(|(to, (a, b))| *to = if a == b { 0.0 } else { a - b });
}
