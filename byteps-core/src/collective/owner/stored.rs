//! How an owner carries out requests on stored values, such as a store's pushes and pulls.

use std::sync::Arc;

use super::{Contribution, Owner};
use crate::collective::chunk_buffers::ChunkBuffers;
use crate::compute::kernels::{Input, Weighting};
use crate::error::{Error, ErrorKind};
use crate::lock;
use crate::plan::{Action, CopyId, Peer};
use crate::store::{Access, UpdateConfig, UpdateKind};
use crate::tensor::Span;
use crate::tensor::values::{OwnedValues, Values};
use crate::wire::fault::Fault;
use crate::wire::frame::{Header, Kind, Outgoing};

impl Owner {
    /// Decodes an `UpdateConfig` frame and keeps it. Its optimizer and settings apply to the
    /// sender's later pushes.
    pub(super) fn handle_update_config(&mut self, frame: Contribution) -> Result<(), Fault> {
        // SAFETY: `frame.data` lies in the pooled buffer `frame.block`, which has been received in
        // full and which only `frame` holds.
        let bytes = unsafe { frame.data.bytes() };
        let update_config = UpdateConfig::decode(frame.from.member, bytes, self.shard.formulas())?;
        self.update_configs.insert(frame.from, update_config);
        self.release(frame.block);
        Ok(())
    }

    /// Describes a frame's request on a stored value as an `Access`, which `self.shard` takes.
    /// Returns `None` if the frame is not about a stored value.
    #[inline]
    pub(super) fn access<'a>(
        &self,
        from: Peer,
        header: &'a Header,
        update_config: Option<&'a Arc<UpdateConfig>>,
    ) -> Option<Access<'a>> {
        let action = header.signature.rule.action()?;
        Some(Access {
            from: from.member,
            ranks: self.views.job.roster.ranks,
            action,
            header,
            update_config,
        })
    }

    /// Reduces the ranks' inputs in a job of one host, and applies the header's `Action`, such as
    /// an update, to the chunk of a stored value. The result goes to the chunk's destination,
    /// `buffers.back`, and to `copies`.
    ///
    /// # Safety
    /// `buffers.back`, `copies` and the inputs that have data must be alive and not in use
    /// elsewhere. Any two of them must be the same span or not overlap.
    pub unsafe fn apply_on_one_host(
        &mut self,
        header: &Header,
        buffers: &ChunkBuffers,
        inputs: impl Iterator<Item = Input> + Clone,
        copies: &[Span],
    ) -> Result<Weighting, Fault> {
        let access = self.access(self.me, header, buffers.update_config.as_ref());
        let Some(access) = access else { return Ok(header.weighting) };
        // SAFETY: `apply_on_one_host` requires of these spans what `apply` does: they are alive,
        // otherwise unused, and the same or disjoint.
        unsafe { self.apply(access, inputs, buffers.back, copies) }
    }

    /// Reduces `inputs`, and applies an `Action` in which all ranks take part, such as an update,
    /// to a chunk of a stored value. The chunk is then read into `result` and `copies`, unless the
    /// returned `Weighting` has no contributors or the action is `Action::Meet`.
    ///
    /// # Safety
    /// `result`, `copies` and the inputs that have data must be alive and not in use elsewhere. Any
    /// two of them must be the same span or not overlap.
    pub(super) unsafe fn apply(
        &mut self,
        access: Access<'_>,
        inputs: impl Iterator<Item = Input> + Clone,
        result: Span,
        copies: &[Span],
    ) -> Result<Weighting, Fault> {
        let Access { action, header, ranks, .. } = access;
        let dtype = header.signature.dtype;
        let combine = header.signature.rule.combine();
        let with_data = inputs.clone().filter(|input| input.weighting.has_data());
        // SAFETY: `apply` requires all spans to be alive, otherwise unused, and the same or
        // disjoint. Every slice that is read is dropped before a slice is written.
        unsafe {
            // The inputs of a synchronous push (`Action::Round`) need no reduction here if there is
            // only one, or if they are f16 or bf16, which `self.shard.write` sums in f32.
            let skips_reducer =
                action == Action::Round && (dtype.is_narrow() || inputs.clone().count() == 1);
            let mut weighting = Weighting::default();
            if skips_reducer {
                weighting.contributors = inputs
                    .fold(0, |count, input| input.weighting.contributors.saturating_add(count));
            } else {
                weighting = self.fold.reduce(dtype, combine, inputs, result, None);
            }
            match action {
                Action::Meet => return Ok(weighting),
                Action::Save => weighting.contributors = 1,
                _ if !weighting.has_data() => return Ok(weighting),
                Action::Round if (weighting.contributors as usize) < ranks => {}
                _ if skips_reducer => {
                    self.shard.write(access, with_data.map(|input| input.slices()), &self.cores)?
                }
                _ => self.shard.write(
                    access,
                    [(result.bytes(), &[][..])].into_iter(),
                    &self.cores,
                )?,
            }
            if action != Action::Load {
                self.shard.read(access, result.bytes_mut())?;
            }
            copies.iter().for_each(|copy| copy.copy_from(result));
            Ok(weighting)
        }
    }

    /// Carries out one rank's own request on a stored value, such as an asynchronous push, and
    /// answers that rank.
    pub(super) fn serve_one_sided(
        &mut self,
        mut header: Header,
        mut request: Contribution,
        update_config: Option<&Arc<UpdateConfig>>,
    ) -> Result<(), Fault> {
        if header.signature.codec_tag.is_active() {
            self.decompress_push(header, &mut request)?;
            header.packet_bytes = 0;
        }
        let Contribution { from, data, overflow, back, block, .. } = request;
        let access = self.access(from, &header, update_config);
        let Some(access) = access.filter(|_| from.member < self.views.job.roster.ranks) else {
            return Err(Fault::protocol_violation(from.member, "a push, but is no rank"));
        };
        let action = access.action;
        let chunk_len = self.chunk_len(&header).unwrap_or(0);
        let copy = CopyId::of(header.signature.rule);
        if copy.is_some() && action == Action::Deposit {
            // SAFETY: `data` lies in a received pooled buffer that only this request holds, or else
            // `handle_own` requires it to stay alive and otherwise unused.
            let message = OwnedValues::new(Values::new(unsafe { data.bytes() }));
            let no_memory = |cause: Error| Fault::Failed {
                kind: ErrorKind::System,
                what: format!("cannot keep another rank's rows: {cause}"),
            };
            self.shard.inbox().add(header.key.declared(), from.member, message.map_err(no_memory)?);
            self.release(block);
            self.finish_without_data(from, Header { weighting: Weighting::default(), ..header });
            return Ok(());
        }
        let surviving = copy.and_then(|_| self.shard.surviving(header.key.declared()));
        let mut surviving = surviving.as_deref().map(lock);
        let held = surviving.as_mut().zip(copy).map(|(held, copy)| held.shard(copy));
        let shard = held.unwrap_or(&mut self.shard);
        let pool = &mut self.pool;
        // For this rank's own request, the result goes straight to its destination, `back`. For
        // another rank's, it goes into a pooled buffer, to be sent.
        let mut room = |len| {
            let block = back.is_none().then(|| pool.take(len)).transpose()?;
            let span = block.as_ref().map(|block| block.span(len)).or(back).unwrap_or(Span::EMPTY);
            Ok::<_, Fault>((span, block))
        };
        // SAFETY: `data` lies in a received pooled buffer that only this request holds, or else
        // `handle_own` requires `data` and the destination `back` to stay alive and otherwise
        // unused. `data` and `back` can be the same memory only for a dense chunk, which is read
        // before it is written.
        let answer = unsafe {
            if matches!(
                action,
                Action::Push | Action::PushPull | Action::PushRows | Action::Deposit
            ) {
                let input = header.has_payload.then(|| (data.bytes(), &overflow[..]));
                shard.write(access, input.into_iter(), &self.cores)?;
            }
            match action {
                Action::PushPull | Action::Pull | Action::PullPiece => {
                    let (payload, block) = room(chunk_len)?;
                    shard.read(access, payload.bytes_mut())?;
                    Some((payload, block))
                }
                Action::PullRows => {
                    let pieces = shard.read_rows(access, data.bytes())?;
                    let (payload, block) = room(pieces.clone().map(<[u8]>::len).sum())?;
                    let mut rest = payload.bytes_mut();
                    pieces.for_each(|piece| drop(std::io::Write::write(&mut rest, piece)));
                    Some((payload, block))
                }
                _ => None,
            }
        };
        drop(surviving);
        self.release(block);
        let weighting = Weighting { contributors: answer.is_some().into(), ..Weighting::default() };
        let header = Header { weighting, ..header };
        match answer {
            _ if action == Action::Clock => return self.handle_clock(from, header, update_config),
            Some((payload, block @ Some(_))) => {
                let header = Header { kind: Kind::Pull, has_payload: true, ..header };
                self.replies.push_back((from, Outgoing { header, payload, block }));
            }
            _ => self.finish_without_data(from, header),
        }
        Ok(())
    }

    /// Tells a rank that its request is done, without sending data: either there is none, or the
    /// rank is this member and its result is already written.
    fn finish_without_data(&mut self, rank: Peer, header: Header) {
        if rank == self.me {
            self.own_results.push_back(header);
        } else {
            self.reply_without_payload(rank, Kind::Pull, header);
        }
    }

    /// Records how many pushes a rank has made in asynchronous training. Answers every waiting rank
    /// that is then no further ahead of the slowest rank than its staleness bound allows, so that
    /// it may push.
    fn handle_clock(
        &mut self,
        from: Peer,
        header: Header,
        update_config: Option<&Arc<UpdateConfig>>,
    ) -> Result<(), Fault> {
        let Some(UpdateKind::Clock(count)) = update_config.map(|config| config.kind) else {
            return Err(Fault::protocol_violation(
                from.member,
                "a clock update without its count of pushes",
            ));
        };
        let released = self.clocks.handle_push_count(
            from.member,
            header.key.declared(),
            count,
            (from, header),
        );
        if from != self.me && !released.contains(&(from, header)) {
            self.reply_without_payload(from, Kind::Held, header);
        }
        released.into_iter().for_each(|(rank, header)| self.finish_without_data(rank, header));
        Ok(())
    }
}
