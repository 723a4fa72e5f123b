//! An owner's answers to actions on stored values.

use std::sync::Arc;

use super::{Contribution, Owner};
use crate::collective::chunk_buffers::ChunkBuffers;
use crate::compute::kernels::{Extent, Input, Weighting};
use crate::plan::{Action, Peer};
use crate::store::{Access, UpdateConfig, UpdateKind};
use crate::tensor::Span;
use crate::wire::fault::Fault;
use crate::wire::frame::{Header, Kind, Outgoing};

impl Owner {
    pub(super) fn handle_terms(&mut self, frame: Contribution) -> Result<(), Fault> {
        // SAFETY: the block is filled, and no one else has it.
        let bytes = unsafe { frame.data.bytes() };
        self.update_config.insert(
            frame.from,
            UpdateConfig::decode(frame.from.member, bytes, self.shard.formulas())?,
        );
        frame.block.into_iter().for_each(|block| self.pool.release(block));
        Ok(())
    }

    /// Carries out an action of all ranks in a job of one host, with one input per rank. The answer
    /// goes back to the cargo, and to `copies`.
    ///
    /// # Safety
    /// As for `apply`.
    pub unsafe fn apply_at_once(
        &mut self,
        header: &Header,
        buffers: &ChunkBuffers,
        inputs: impl Iterator<Item = Input> + Clone,
        copies: &[Span],
    ) -> Result<Weighting, Fault> {
        let Some(action) = header.signature.rule.action() else { return Ok(header.weighting) };
        let access = Access {
            ranks: self.roster.ranks,
            from: self.me.member,
            action,
            header,
            update_config: buffers.update_config.as_ref(),
        };
        // SAFETY: the caller's promise.
        unsafe { self.apply(access, inputs, buffers.back, copies) }
    }

    /// Carries out an action of all ranks, with one input per host. The answer goes to `result` and
    /// to `copies`, if the share that is returned has data.
    ///
    /// # Safety
    /// As for [`Reducer::fold`](crate::compute::kernels::Folder::fold).
    pub(super) unsafe fn apply(
        &mut self,
        access: Access<'_>,
        inputs: impl Iterator<Item = Input> + Clone,
        result: Span,
        copies: &[Span],
    ) -> Result<Weighting, Fault> {
        let Access { action, header, ranks, .. } = access;
        let (dtype, combine) = (header.signature.dtype, header.signature.rule.combine());
        let with_data = inputs.clone().filter(|input| input.weighting.has_data());
        // SAFETY: the caller's promise. The slices that are read are gone before one is written.
        unsafe {
            // The store sums 16 bits in f32, and one input needs no fold.
            let is_summed =
                action == Action::Round && (dtype.is_narrow() || inputs.clone().count() == 1);
            let mut weighting = Weighting::default();
            if is_summed {
                weighting.contributors = inputs
                    .fold(0, |count, input| input.weighting.contributors.saturating_add(count));
            } else {
                weighting = self.reducer.fold((dtype, combine, Extent::Job), inputs, result, &[]);
            }
            match action {
                Action::Meet => return Ok(weighting),
                Action::Save => weighting.contributors = 1,
                _ if !weighting.has_data() => return Ok(weighting),
                Action::Round if (weighting.contributors as usize) < ranks => {}
                _ if is_summed => {
                    self.shard.write(access, with_data.map(|input| input.slices()))?
                }
                _ => self.shard.write(access, [(result.bytes(), &[][..])].into_iter())?,
            }
            if action != Action::Load {
                self.shard.read(access, result.bytes_mut())?;
            }
            copies.iter().for_each(|copy| copy.copy_from(result));
            Ok(weighting)
        }
    }

    /// Answers one rank.
    pub(super) fn serve(
        &mut self,
        mut header: Header,
        mut request: Contribution,
        update_config: Option<&Arc<UpdateConfig>>,
    ) -> Result<(), Fault> {
        if header.signature.codec_tag.is_active() {
            self.expand(header, &mut request)?;
            header.packet_bytes = 0;
        }
        let Contribution { from, data, overflow, back, block, .. } = request;
        let action = header.signature.rule.action().filter(|_| from.member < self.roster.ranks);
        let action = action
            .ok_or_else(|| Fault::protocol_violation(from.member, "a push, but is no rank"))?;
        let access = Access {
            ranks: self.roster.ranks,
            from: from.member,
            action,
            header: &header,
            update_config,
        };
        let chunk_len = self.chunk_len(&header).unwrap_or(0);
        let pool = &mut self.pool;
        let mut room = |len| {
            let block = back.is_none().then(|| pool.take(len)).transpose()?;
            let span = block.as_ref().map(|block| block.span(len)).or(back).unwrap_or(Span::EMPTY);
            Ok::<_, Fault>((span, block))
        };
        // SAFETY: `data` is a filled block that no one else has, or was promised to `handle_own`
        // with `back`. The two can be the same only for a chunk, which is read before it is written.
        let answer = unsafe {
            if matches!(
                action,
                Action::Push | Action::PushPull | Action::PushRows | Action::Deposit
            ) {
                let input = header.has_payload.then(|| (data.bytes(), &overflow[..]));
                self.shard.write(access, input.into_iter())?;
            }
            match action {
                Action::PushPull | Action::Pull => {
                    let answer = room(chunk_len)?;
                    self.shard.read(access, answer.0.bytes_mut())?;
                    Some(answer)
                }
                Action::PullRows => {
                    let pieces = self.shard.read_rows(access, data.bytes())?;
                    let answer = room(pieces.clone().map(<[u8]>::len).sum())?;
                    let mut rest = answer.0.bytes_mut();
                    pieces.for_each(|piece| drop(std::io::Write::write(&mut rest, piece)));
                    Some(answer)
                }
                _ => None,
            }
        };
        block.into_iter().for_each(|block| self.pool.release(block));
        let weighting = Weighting { contributors: answer.is_some().into(), ..Weighting::default() };
        let header = Header { weighting, ..header };
        match answer {
            _ if action == Action::Clock => return self.handle_clock(from, header, update_config),
            Some((payload, block @ Some(_))) => {
                let header = Header { kind: Kind::Pull, has_payload: true, ..header };
                self.replies.push_back((from, Outgoing { header, payload, block }));
            }
            _ => self.let_go(from, header),
        }
        Ok(())
    }

    /// Ends a rank's action with nothing to send.
    fn let_go(&mut self, rank: Peer, header: Header) {
        match rank == self.me {
            true => self.own_results.push_back(header),
            false => self.reply_without_payload(rank, Kind::Pull, header),
        }
    }

    fn handle_clock(
        &mut self,
        from: Peer,
        header: Header,
        update_config: Option<&Arc<UpdateConfig>>,
    ) -> Result<(), Fault> {
        let Some(UpdateKind::Clock(tick)) = update_config.map(|update_config| update_config.clause)
        else {
            return Err(Fault::protocol_violation(from.member, "a tick without its time"));
        };
        let free =
            self.clocks.handle_tick(from.member, header.key.declared(), tick, (from, header));
        if from != self.me && !free.contains(&(from, header)) {
            self.reply_without_payload(from, Kind::Held, header);
        }
        free.into_iter().for_each(|(rank, header)| self.let_go(rank, header));
        Ok(())
    }
}
