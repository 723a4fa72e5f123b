//! What compression has kept back under one name, as checkpoints read and restore it.

use std::ops::Range;
use std::sync::Arc;

use super::calls::Call;
use super::handle::Runtime;
use super::op::{Coding, Op};
use crate::collective::compression_state::{Answer, CompressionBuffers, CompressionKey, Plane};
use crate::collective::compressor::Compressor;
use crate::compute::codec::{StepSize, Transfer};
use crate::compute::kernels::Weighting;
use crate::engine::NameEntry;
use crate::error::Result;
use crate::plan::{Action, Partition, Rule, Signature};
use crate::tensor::memory::Memory;
use crate::tensor::values::{Layout, OwnedValues};

/// Frees a name's planes when it is dropped, since the name itself lasts as long as the job.
pub(crate) struct ResidualsGuard(Arc<NameEntry>);

impl ResidualsGuard {
    /// The name's next operation starts afresh, also at the owners. All ranks must do it alike.
    pub fn forget(&self) {
        self.0.forget();
    }
}

impl Drop for ResidualsGuard {
    fn drop(&mut self) {
        self.forget();
    }
}

/// All ranks must call `read` or `restore` together, and start nothing on the name meanwhile.
pub(crate) struct Residuals<'a> {
    bps: &'a Runtime,
    name_entry: Arc<NameEntry>,
    /// Of an operation that has the same chunks as the name's pushes.
    signature: Signature,
    purpose: CompressionKey,
}

/// Planes of f32. Those that are missing are zeros.
#[derive(Default)]
pub(crate) struct Kept {
    pub turns: u64,
    /// What the residuals are scaled for.
    pub step_size: Option<StepSize>,
    /// By [`Residuals::parts`]: this rank's own, or its host's.
    pub senders: Vec<Option<OwnedValues>>,
    pub owners: Option<OwnedValues>,
}

const PARTS: [(&str, Plane); 2] = [("residual", Plane::Residual), ("momentum", Plane::Velocities)];

impl Runtime {
    /// Drops the residuals and the momentum that a [compression](crate::Reduction::compression) keeps
    /// for `name`. Call it on all ranks after skipping a step whose gradients overflowed, since what was
    /// kept back of them may be huge. Trainers do this by themselves.
    pub fn forget_residuals(&self, name: &str) -> Result<()> {
        self.name_entry(name).map(|name_entry| name_entry.forget())
    }

    pub(crate) fn lease(&self, name: &str) -> Result<ResidualsGuard> {
        self.name_entry(name).map(ResidualsGuard)
    }

    /// For the operations of `rule` on `name`. `None` if they keep nothing.
    pub(crate) fn residuals(
        &self,
        (name, layout, rule): (&str, Layout, Rule),
        coding: Coding,
        has_optimizer: bool,
    ) -> Option<Residuals<'_>> {
        if coding.compression.is_none() {
            return None;
        }
        let mut signature = Signature::new(layout.bytes() as u64, layout.dtype, rule);
        let purpose = self.choose_usage(&mut signature, coding, has_optimizer)?;
        signature.rule =
            rule.action().map_or(Rule::Sum, |_| Rule::Store { action: Action::Save, check: 0 });
        Some(Residuals { bps: self, name_entry: self.name_entry(name).ok()?, signature, purpose })
    }
}

impl Residuals<'_> {
    /// That of every plane.
    pub fn layout(&self) -> Layout {
        self.purpose.layout_of(Plane::Residual)
    }

    /// Whether the senders are the hosts, and not the ranks.
    pub fn is_per_host(&self) -> bool {
        !self.purpose.is_applied_first && !self.purpose.is_one_sided
    }

    fn planes(&self) -> impl Iterator<Item = (&'static str, Plane)> {
        PARTS.into_iter().filter(|&(_, plane)| self.purpose.has(plane))
    }

    /// The names of a sender's planes.
    pub fn parts(&self) -> impl Iterator<Item = &'static str> {
        self.planes().map(|(name, _)| name)
    }

    /// The name of the owners' plane, if they have one.
    pub fn owners_part(&self) -> Option<&'static str> {
        let answer = self.purpose.answer;
        let name = if answer == Answer::Steps { "steps" } else { "sums" };
        answer.leaves_residual(self.signature.codec_tag).then_some(name)
    }

    /// This rank's elements of a sender's plane. A transfer must have declared the name.
    fn own_elements(&self) -> Vec<Range<usize>> {
        let (view, size) = (self.bps.view(), self.signature.dtype.size());
        let Some(position) = self.name_entry.position.get().filter(|_| self.is_per_host()) else {
            return std::iter::once(0..self.layout().len).collect();
        };
        let partition = Partition::new(self.signature, view.chunk_bytes, self.bps.size());
        let carrier =
            |part: usize| view.roster.place(position + part as u64).carrier(self.bps.local_size());
        let carried = (0..partition.parts())
            .filter(|&part| carrier(part) == view.roster.local_index(view.me));
        carried
            .map(|part| partition.range(part))
            .map(|bytes| bytes.start / size..bytes.end / size)
            .collect()
    }

    /// Moves the owners' plane to or from the first host's carriers, after all earlier operations on
    /// the name. Returns what this rank's chunks of it were or now are.
    fn transfer(
        &self,
        transfer: Transfer,
        generation: u32,
        given: Option<&OwnedValues>,
    ) -> Result<Option<Arc<CompressionBuffers>>> {
        if !self.signature.codec_tag.is_active() {
            return Ok(None);
        }
        let is_first_host = self.bps.view().roster.host_of(self.bps.rank()) == Some(0);
        let has_plane = is_first_host && (transfer == Transfer::Recall || given.is_some());
        let planes = CompressionBuffers::new(self.purpose, generation, |plane| {
            has_plane && plane == Plane::Residual
        })?;
        given.inspect(|given| fill(&planes, Plane::Residual, 0..self.layout().len, given));
        // No one has data, so the tensor is never touched, and takes no memory.
        let mut tensor = OwnedValues::zeros(self.purpose.layout)?;
        let call = Call::named(&self.name_entry.name.name, self.signature.rule)?;
        let mut submission = self.bps.prepare(call, Ok(Memory::host(tensor.bytes_mut())))?;
        let (codec_tag, planes) =
            (self.signature.codec_tag.with_transfer(transfer), Arc::new(planes));
        (submission.signature, submission.weighting) =
            (Signature { codec_tag, ..self.signature }, Weighting::default());
        submission.compressor = Some(Box::new(Compressor::new(planes.clone(), None)));
        self.bps.submit_and_wait(submission).map(|_| Some(planes))
    }

    /// This rank's elements of a plane, and zeros for the rest.
    fn copy(&self, planes: Option<&CompressionBuffers>, plane: Plane) -> Result<OwnedValues> {
        let mut copy = OwnedValues::zeros(self.layout())?;
        for elements in self.own_elements() {
            // SAFETY: no operation on the name is under way, and none starts.
            let own = planes.and_then(|planes| unsafe { planes.slice(plane, elements.clone()) });
            own.inspect(|own| {
                copy.bytes_mut()[4 * elements.start..4 * elements.end].copy_from_slice(own)
            });
        }
        Ok(copy)
    }

    /// Puts together what the ranks of `host` have of a plane, on every rank.
    fn merge(
        &self,
        host: usize,
        planes: Option<&CompressionBuffers>,
        plane: Plane,
    ) -> Result<OwnedValues> {
        let is_there = self.bps.view().roster.host_of(self.bps.rank()) == Some(host);
        let mut merged = self.copy(planes.filter(|_| is_there), plane)?;
        // A sum of integers keeps every bit.
        let bits: &mut [i32] = bytemuck::cast_slice_mut(merged.bytes_mut());
        self.bps.push_pull(
            "checkpoint.residual",
            bits,
            Op::Sum.weight(u8::from(is_there).into()),
        )?;
        Ok(merged)
    }

    /// What the residuals are scaled for, if any operation has said so.
    pub fn step_size(&self) -> Option<StepSize> {
        self.name_entry.lock_compression_state().step_size
    }

    /// Gives `keep` every plane that this rank can see. Returns the count of turns.
    pub fn read(&self, mut keep: impl FnMut(Holder, &'static str, OwnedValues)) -> Result<u64> {
        let mut compression_state = self.name_entry.lock_compression_state();
        let (planes, turns) = (compression_state.planes(self.purpose)?, compression_state.turns);
        drop(compression_state);
        let recalled = self.transfer(Transfer::Recall, planes.generation, None)?;
        if let Some(part) = self.owners_part() {
            keep(Holder::Owners, part, self.merge(0, recalled.as_deref(), Plane::Residual)?);
        }
        for (part, plane) in self.planes() {
            if !self.is_per_host() {
                keep(Holder::Rank, part, self.copy(Some(&planes), plane)?);
                continue;
            }
            for host in 0..self.bps.hosts() {
                keep(Holder::Host(host), part, self.merge(host, Some(&planes), plane)?);
            }
        }
        Ok(turns)
    }

    pub fn restore(&self, Kept { turns, step_size, senders, owners }: Kept) -> Result<()> {
        let mut compression_state = self.name_entry.lock_compression_state();
        compression_state.forget();
        compression_state.turns = turns;
        let planes = compression_state.planes(self.purpose)?;
        compression_state.step_size = step_size;
        drop(compression_state);
        self.transfer(Transfer::Restore, planes.generation, owners.as_ref())?;
        for ((_, plane), given) in self.planes().zip(senders) {
            let Some(given) = given else { continue };
            self.own_elements()
                .into_iter()
                .for_each(|elements| fill(&planes, plane, elements, &given));
        }
        Ok(())
    }
}

/// Whose a plane is.
#[derive(Clone, Copy)]
pub(crate) enum Holder {
    Owners,
    Host(usize),
    Rank,
}

/// For planes that no operation has been given yet.
fn fill(planes: &CompressionBuffers, plane: Plane, elements: Range<usize>, given: &OwnedValues) {
    let bytes = &given.bytes()[4 * elements.start..4 * elements.end];
    // SAFETY: no operation has the planes.
    unsafe { planes.slice(plane, elements) }.into_iter().for_each(|own| own.copy_from_slice(bytes));
}
