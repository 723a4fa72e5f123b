//! An owner's answers to actions on stored values.

use std::sync::Arc;

use super::{Contribution, Owner};
use crate::collective::chunk_buffers::Cargo;
use crate::compute::kernels::{Extent, Input, Share};
use crate::plan::{Action, Peer};
use crate::store::{Access, Clause, Terms};
use crate::tensor::Span;
use crate::wire::fault::Fault;
use crate::wire::frame::{Header, Kind, Outgoing};

impl Owner {
    pub(super) fn handle_terms(&mut self, frame: Contribution) -> Result<(), Fault> {
        // SAFETY: the block is filled, and no one else has it.
        let bytes = unsafe { frame.data.bytes() };
        self.terms.insert(frame.from, Terms::decode(frame.from.member, bytes, &self.formulas)?);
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
        (header, cargo): (&Header, &Cargo),
        inputs: impl Iterator<Item = Input> + Clone,
        copies: &[Span],
    ) -> Result<Share, Fault> {
        let Some(action) = header.signature.rule.action() else { return Ok(header.share) };
        let access = Access { from: self.me.member, action, header, terms: cargo.terms.as_ref() };
        // SAFETY: the caller's promise.
        unsafe { self.apply(access, inputs, cargo.back, copies) }
    }

    /// Carries out an action of all ranks, with one input per host. The answer goes to `result` and
    /// to `copies`, if the share that is returned has data.
    ///
    /// # Safety
    /// As for [`Folder::fold`](crate::compute::kernels::Folder::fold).
    pub(super) unsafe fn apply(
        &mut self,
        access: Access<'_>,
        inputs: impl Iterator<Item = Input> + Clone,
        result: Span,
        copies: &[Span],
    ) -> Result<Share, Fault> {
        let (Access { action, header, .. }, ranks) = (access, self.roster.ranks);
        let (dtype, combine) = (header.signature.dtype, header.signature.rule.combine());
        let with_data = inputs.clone().filter(|input| input.share.has_data());
        // SAFETY: the caller's promise. The slices that are read are gone before one is written.
        unsafe {
            // The store sums 16 bits in f32, and one input needs no fold.
            let is_summed =
                action == Action::Round && (dtype.is_narrow() || inputs.clone().count() == 1);
            let mut share = Share::default();
            if is_summed {
                share.contributors =
                    inputs.fold(0, |count, input| input.share.contributors.saturating_add(count));
            } else {
                share = self.folder.fold((dtype, combine, Extent::Job), inputs, result, &[]);
            }
            match action {
                Action::Meet => return Ok(share),
                Action::Save => share.contributors = 1,
                _ if !share.has_data() => return Ok(share),
                Action::Round if (share.contributors as usize) < ranks => {}
                _ if is_summed => {
                    self.store.write(access, with_data.map(|input| input.slices()))?
                }
                _ => self.store.write(access, [(result.bytes(), &[][..])].into_iter())?,
            }
            if action != Action::Load {
                self.store.read(access, result.bytes_mut())?;
            }
            copies.iter().for_each(|copy| copy.copy_from(result));
            Ok(share)
        }
    }

    /// Answers one rank.
    pub(super) fn serve(
        &mut self,
        mut header: Header,
        mut request: Contribution,
        terms: Option<&Arc<Terms>>,
    ) -> Result<(), Fault> {
        if header.signature.mark.is_active() {
            self.expand(header, &mut request)?;
            header.packet_bytes = 0;
        }
        let Contribution { from, data, overflow, back, block, .. } = request;
        let action = header.signature.rule.action().filter(|_| from.member < self.roster.ranks);
        let action =
            action.ok_or_else(|| Fault::nonsense(from.member, "a push, but is no rank"))?;
        let access = Access { from: from.member, action, header: &header, terms };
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
                self.store.write(access, input.into_iter())?;
            }
            match action {
                Action::PushPull | Action::Pull => {
                    let answer = room(chunk_len)?;
                    self.store.read(access, answer.0.bytes_mut())?;
                    Some(answer)
                }
                Action::PullRows => {
                    let pieces = self.store.read_rows(access, data.bytes())?;
                    let answer = room(pieces.clone().map(<[u8]>::len).sum())?;
                    let mut rest = answer.0.bytes_mut();
                    pieces.for_each(|piece| drop(std::io::Write::write(&mut rest, piece)));
                    Some(answer)
                }
                _ => None,
            }
        };
        block.into_iter().for_each(|block| self.pool.release(block));
        let share = Share { contributors: answer.is_some().into(), ..Share::default() };
        let header = Header { share, ..header };
        match answer {
            _ if action == Action::Clock => return self.handle_clock(from, header, terms),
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
        terms: Option<&Arc<Terms>>,
    ) -> Result<(), Fault> {
        let Some(Clause::Clock(tick)) = terms.map(|terms| terms.clause) else {
            return Err(Fault::nonsense(from.member, "a tick without its time"));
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
