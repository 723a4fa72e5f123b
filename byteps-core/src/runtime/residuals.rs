//! Reads and restores the state that a compression keeps under one name, for checkpoints.
//!
//! That state consists of *buffers*: arrays of f32 with one number for each element of the tensor.
//! A sender, which is a rank or a host, has a buffer for its residual and may have one for its
//! momentum. The owners may have one for the residual of their answers.

use std::ops::Range;
use std::sync::Arc;

use super::calls::CallArgs;
use super::handle::Runtime;
use super::op::{CompressionOptions, Op, Reduction};
use crate::collective::compression_state::{
    Answer, BufferKind, CompressionBuffers, CompressionKey,
};
use crate::collective::compressor::Compressor;
use crate::compute::codec::{StepSize, Transfer};
use crate::compute::kernels::Weighting;
use crate::engine::NameEntry;
use crate::error::Result;
use crate::plan::{Action, Partition, Rule, Scope, Signature};
use crate::tensor::memory::Memory;
use crate::tensor::values::{Layout, OwnedValues};

/// Frees the residuals and the momentum that compression keeps for a name, when it is dropped. The
/// `NameEntry` itself lasts as long as the job.
pub(crate) struct ResidualsGuard(Arc<NameEntry>);

impl ResidualsGuard {
    /// Makes the name's next operation start without error-feedback residuals, at the owners too.
    /// All ranks must call it at the same point.
    pub fn forget(&self) {
        self.0.forget();
    }
}

impl Drop for ResidualsGuard {
    fn drop(&mut self) {
        self.forget();
    }
}

/// Access to the residuals and the momentum that compression keeps for one name, for checkpoints.
/// All ranks must call `read` or `restore` together, and start no operation on the name meanwhile.
pub(crate) struct Residuals<'a> {
    bps: &'a Runtime,
    name_entry: Arc<NameEntry>,
    /// The signature for saving and restoring residuals. It cuts the tensor into the same chunks as
    /// this name's usual operations do.
    signature: Signature,
    key: CompressionKey,
}

/// The compression state of one name that a rank restores from a checkpoint. A residual or a
/// momentum that is missing starts from zeros.
#[derive(Default)]
pub(crate) struct ResidualSnapshot {
    /// How many compressed operations the name has had, which seeds the random codecs.
    pub operations: u64,
    /// The learning rate and gradient scale that the residuals are scaled for.
    pub step_size: Option<StepSize>,
    /// The residual and the momentum of this rank, or of its host, in the order of
    /// [`Residuals::parts`].
    pub senders: Vec<Option<OwnedValues>>,
    pub owners: Option<OwnedValues>,
}

/// The compression buffers that a sending rank or host may have, with their names in a checkpoint.
const SENDER_PARTS: [(&str, BufferKind); 2] =
    [("residual", BufferKind::Residual), ("momentum", BufferKind::Velocities)];

impl Runtime {
    /// Drops the residuals and the momentum that a [compression](crate::Reduction::compression)
    /// keeps for `name`. Call it on all ranks after skipping a step whose gradients overflowed,
    /// since their residuals may be huge. Trainers do this by themselves.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if `name` is not a valid name for an operation.
    pub fn forget_residuals(&self, name: &str) -> Result<()> {
        self.name_entry(name).map(|name_entry| name_entry.forget())
    }

    /// The index of the host that `rank` is on. Checkpoints record it, since a host's residuals are
    /// of use only to the same ranks.
    pub(crate) fn host_of(&self, rank: usize) -> Option<usize> {
        self.view().roster.host_of(rank)
    }

    pub(crate) fn guard_residuals(&self, name: &str) -> Result<ResidualsGuard> {
        self.name_entry(name).map(ResidualsGuard)
    }

    /// Access to the residuals and the momentum that all-reduces on `name` with this `reduction`
    /// keep, or `None` if they keep neither.
    pub(crate) fn all_reduce_residuals(
        &self,
        name: &str,
        layout: Layout,
        reduction: Reduction,
    ) -> Option<Residuals<'_>> {
        self.residuals(name, layout, reduction.rule(), reduction.codec, false)
    }

    /// Access to the residuals and the momentum that operations of `rule` on `name` keep, or `None`
    /// if they keep neither.
    pub(crate) fn residuals(
        &self,
        name: &str,
        layout: Layout,
        rule: Rule,
        codec: CompressionOptions,
        has_optimizer: bool,
    ) -> Option<Residuals<'_>> {
        if codec.compression.is_none() {
            return None;
        }
        let mut signature = Signature::new(layout.bytes() as u64, layout.dtype, rule);
        let key = self.choose_usage(&mut signature, codec, has_optimizer)?;
        signature.rule = match rule {
            Rule::Store { .. } => Rule::Store { action: Action::Save, check: 0 },
            _ => Rule::Sum,
        };
        Some(Residuals { bps: self, name_entry: self.name_entry(name).ok()?, signature, key })
    }
}

impl Residuals<'_> {
    /// The dtype and length of each residual or momentum buffer.
    pub fn layout(&self) -> Layout {
        self.key.layout_of(BufferKind::Residual)
    }

    /// Whether each host has one residual and momentum for all its ranks. Otherwise each rank has
    /// its own.
    pub fn is_per_host(&self) -> bool {
        !self.key.is_applied_first && !self.key.is_one_sided
    }

    fn sender_buffers(&self) -> impl Iterator<Item = (&'static str, BufferKind)> {
        SENDER_PARTS.into_iter().filter(|&(_, kind)| self.key.has(kind))
    }

    /// The names, in a checkpoint, of the compression buffers that each sending rank or host has.
    pub fn parts(&self) -> impl Iterator<Item = &'static str> {
        self.sender_buffers().map(|(name, _)| name)
    }

    /// The name, in a checkpoint, of the residual that the owners keep from compressing their
    /// answers, if they keep one.
    pub fn owners_part(&self) -> Option<&'static str> {
        let answer = self.key.answer;
        let name = if answer == Answer::Steps { "steps" } else { "sums" };
        answer.leaves_residual(self.signature.codec_tag).then_some(name)
    }

    fn is_on_host(&self, host: usize) -> bool {
        self.bps.host_of(self.bps.rank()) == Some(host)
    }

    /// The ranges of a residual or momentum buffer that this rank holds. If the buffer is its
    /// host's, they are the chunks that this rank carries, and otherwise the whole buffer. Call
    /// `transfer` first, so that the name's chunks have been placed.
    fn own_elements(&self) -> Vec<Range<usize>> {
        let view = self.bps.view();
        let size = self.signature.dtype.size();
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

    /// Moves the residual that the owners keep to or from the carriers of the first host, after all
    /// earlier operations on the name. `given` is the residual to restore. The result holds the
    /// chunks of that residual which this rank carries.
    fn transfer(
        &self,
        transfer: Transfer,
        generation: u32,
        given: Option<&OwnedValues>,
    ) -> Result<Option<Arc<CompressionBuffers>>> {
        if !self.signature.codec_tag.is_active() {
            return Ok(None);
        }
        let is_first_host = self.is_on_host(0);
        let has_buffer = is_first_host && (transfer == Transfer::Recall || given.is_some());
        let buffers = CompressionBuffers::new(self.key, generation, |kind| {
            has_buffer && kind == BufferKind::Residual
        })?;
        if let Some(given) = given {
            fill(&buffers, BufferKind::Residual, 0..self.layout().len, given);
        }
        // No rank contributes data, so this tensor is never touched and takes no physical memory.
        let mut tensor = OwnedValues::zeros(self.key.layout)?;
        let call = CallArgs::named(&self.name_entry.name.name, self.signature.rule)?;
        let mut submission = self.bps.prepare(call, Ok(Memory::host(tensor.bytes_mut())))?;
        let buffers = Arc::new(buffers);
        let codec_tag = self.signature.codec_tag.with_transfer(transfer);
        submission.signature = Signature { codec_tag, ..self.signature };
        submission.weighting = Weighting::default();
        submission.compressor = Some(Box::new(Compressor::new(buffers.clone(), None)));
        self.bps.submit_and_wait(submission).map(|_| Some(buffers))
    }

    /// Copies the elements that this rank holds of the compression buffer `kind`, with zeros for
    /// the rest.
    fn copy(&self, buffers: Option<&CompressionBuffers>, kind: BufferKind) -> Result<OwnedValues> {
        let mut copy = OwnedValues::zeros(self.layout())?;
        for elements in self.own_elements() {
            // SAFETY: `CompressionBuffers::slice` requires that no one else use these elements. No
            // operation on the name is under way, and `Residuals` requires that none start during a
            // `read`.
            let own = buffers.and_then(|buffers| unsafe { buffers.slice(kind, elements.clone()) });
            if let Some(own) = own {
                copy.bytes_mut()[4 * elements.start..4 * elements.end].copy_from_slice(own);
            }
        }
        Ok(copy)
    }

    /// Assembles the compression buffer `kind` from the parts that the ranks of `host` hold, and
    /// gives the result to every rank.
    fn merge(
        &self,
        host: usize,
        buffers: Option<&CompressionBuffers>,
        kind: BufferKind,
    ) -> Result<OwnedValues> {
        let is_holder = self.is_on_host(host);
        let mut merged = self.copy(buffers.filter(|_| is_holder), kind)?;
        // A sum of integers keeps every bit.
        let bits: &mut [i32] = bytemuck::cast_slice_mut(merged.bytes_mut());
        self.bps.push_pull(
            "checkpoint.residual",
            bits,
            Op::Sum.weight(u8::from(is_holder).into()),
        )?;
        Ok(merged)
    }

    /// The learning rate and gradient scale that the residuals are scaled for, if any operation
    /// gave them.
    pub fn step_size(&self) -> Option<StepSize> {
        self.name_entry.lock_compression_state().step_size
    }

    /// Calls `keep` with each compression buffer that a checkpoint needs: the owners' residual, and
    /// the residual and momentum of every host, or of this rank if they are per rank. Returns
    /// [`ResidualSnapshot::operations`].
    pub fn read(&self, mut keep: impl FnMut(Scope, &'static str, OwnedValues)) -> Result<u64> {
        let mut compression_state = self.name_entry.lock_compression_state();
        let buffers = compression_state.buffers_for(self.key)?;
        let operations = compression_state.operation_count;
        drop(compression_state);
        let recalled = self.transfer(Transfer::Recall, buffers.generation, None)?;
        if let Some(part) = self.owners_part() {
            keep(
                Scope::Replicated,
                part,
                self.merge(0, recalled.as_deref(), BufferKind::Residual)?,
            );
        }
        for (part, kind) in self.sender_buffers() {
            if !self.is_per_host() {
                keep(Scope::PerRank, part, self.copy(Some(&buffers), kind)?);
                continue;
            }
            for host in 0..self.bps.hosts() {
                keep(Scope::PerHost(host), part, self.merge(host, Some(&buffers), kind)?);
            }
        }
        Ok(operations)
    }

    /// Replaces the name's residuals and momentum by those of `snapshot`, at the owners too.
    pub fn restore(&self, snapshot: ResidualSnapshot) -> Result<()> {
        let ResidualSnapshot { operations, step_size, senders, owners } = snapshot;
        let mut compression_state = self.name_entry.lock_compression_state();
        compression_state.forget();
        compression_state.operation_count = operations;
        let buffers = compression_state.buffers_for(self.key)?;
        compression_state.step_size = step_size;
        drop(compression_state);
        self.transfer(Transfer::Restore, buffers.generation, owners.as_ref())?;
        for ((_, kind), given) in self.sender_buffers().zip(senders) {
            let Some(given) = given else { continue };
            for elements in self.own_elements() {
                fill(&buffers, kind, elements, &given);
            }
        }
        Ok(())
    }
}

/// Copies some elements of `given` into the compression buffer `kind`. No operation may have been
/// given `buffers` yet.
fn fill(
    buffers: &CompressionBuffers,
    kind: BufferKind,
    elements: Range<usize>,
    given: &OwnedValues,
) {
    let bytes = &given.bytes()[4 * elements.start..4 * elements.end];
    // SAFETY: `CompressionBuffers::slice` requires that no one else use these elements. `transfer`
    // and `restore` call `fill` only on new buffers, which no operation has yet.
    if let Some(own) = unsafe { buffers.slice(kind, elements) } {
        own.copy_from_slice(bytes);
    }
}
