//! What one owner keeps of one stored value: some of its chunks, and pushed sparse rows that wait
//! for the other ranks' pushes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use rustc_hash::FxHashMap;

use super::chunk::{OptimizerStep, StoredChunk};
use super::packet::{self, Run};
use super::shard::{ShardError, add};
use super::update_config::{UpdateConfig, UpdateKind};
use crate::compute::cores::Cores;
use crate::plan::MemberId;
use crate::tensor::DType;
use crate::tensor::values::{Layout, OwnedValues, Values};

/// One lane's part of a stored value.
pub(super) struct StoredValue {
    pub layout: Layout,
    /// The chunks that this lane owns, by their index in the value.
    pub chunks: FxHashMap<usize, StoredChunk>,
    /// A number that ranks change in order to reset the optimizer. A request that carries another
    /// number than this one clears the optimizer's state.
    generation: u64,
    /// How many sparse-row updates the value has had. Each goes to every owner, so all owners have
    /// the same count.
    pub row_updates: i64,
    deposits: Option<Deposits>,
}

/// The sparse-row messages that ranks have pushed in one synchronous round. They are kept until the
/// first request of a later round, which sums and applies them.
struct Deposits {
    round: u64,
    update_config: Arc<UpdateConfig>,
    packets: BTreeMap<MemberId, OwnedValues>,
}

impl StoredValue {
    pub fn new(layout: Layout) -> Self {
        Self { layout, chunks: FxHashMap::default(), generation: 0, row_updates: 0, deposits: None }
    }

    pub fn chunk(&mut self, part: usize) -> Result<&mut StoredChunk, ShardError> {
        self.chunks
            .get_mut(&part)
            .ok_or(ShardError::ProtocolViolation("a chunk that is not stored here"))
    }

    /// Clears the optimizer's state if `generation` differs from the last request's. Ranks change
    /// that number in order to reset the optimizer.
    pub fn set_generation(&mut self, generation: u64) {
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.clear_state();
        }
    }

    pub fn clear_state(&mut self) {
        self.chunks.values_mut().for_each(StoredChunk::clear_state);
        self.row_updates = 0;
    }

    /// Returns the optimizer and the rates for one update. First clears the optimizer's state, if
    /// `update_config` asks for that with a changed `generation` number.
    pub fn begin_update<'a>(
        &mut self,
        update_config: &'a UpdateConfig,
    ) -> Result<OptimizerStep<'a>, ShardError> {
        let UpdateKind::Update { generation, rates } = update_config.kind else {
            return Err(ShardError::WRONG_CONFIG);
        };
        self.set_generation(generation);
        let optimizer = update_config.optimizer.as_ref();
        Ok(OptimizerStep { optimizer, rates, updates: self.row_updates })
    }

    /// Parses a sparse-row message, and checks that all its ranges of elements lie in this lane's
    /// chunks. Returns the ranges, how many bytes of the value they cover, and the message's
    /// elements.
    pub fn parse_packet<'a>(
        &self,
        packet: &'a [u8],
    ) -> Result<(&'a [Run], usize, &'a [u8]), ShardError> {
        let (runs, elements) = packet::read(packet).ok_or(ShardError::GARBLED_PACKET)?;
        let is_here = |run: &Run| {
            let chunk = self.chunks.get(&(run.part as usize));
            chunk.is_some_and(|chunk| run.elements().end <= chunk.value().layout().len)
        };
        let len = runs.iter().map(|run| run.len as usize).sum();
        if len > self.layout.len || !runs.iter().all(|run| run.len > 0 && is_here(run)) {
            return Err(ShardError::GARBLED_PACKET);
        }
        Ok((runs, Layout { len, ..self.layout }.bytes(), elements))
    }

    /// Keeps a copy of one rank's sparse-row push, to be summed with the other ranks' pushes of
    /// this `round` once that round is over.
    pub fn deposit(
        &mut self,
        rank: MemberId,
        round: u64,
        update_config: &Arc<UpdateConfig>,
        packet: &[u8],
    ) -> crate::Result<()> {
        let new = || Deposits { round, update_config: update_config.clone(), packets: [].into() };
        let deposits = self.deposits.get_or_insert_with(new);
        deposits.packets.insert(rank, OwnedValues::new(Values::new(packet))?);
        Ok(())
    }

    /// Applies the sparse-row pushes that were kept from a round before `round`. The ranks meet in
    /// a barrier after such pushes, so no more can come. If a rank's push is missing, because it
    /// was refused for invalid input, the others are dropped.
    pub fn apply_deposits(&mut self, round: u64, ranks: usize) -> Result<(), ShardError> {
        match self.deposits.take_if(|deposits| deposits.round < round) {
            Some(Deposits { update_config, packets, .. }) if packets.len() == ranks => {
                self.update_rows(&update_config, packets.values().map(OwnedValues::bytes))
            }
            _ => Ok(()),
        }
    }

    /// Sums the sparse-row messages in the order given, and updates their rows with the sums. Rows
    /// that are in no message keep their value and their optimizer state, or become zero if there
    /// is no optimizer.
    pub fn update_rows<'a>(
        &mut self,
        update_config: &UpdateConfig,
        packets: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), ShardError> {
        let dtype = self.layout.dtype;
        let mut by_part = BTreeMap::<_, Vec<_>>::new();
        for packet in packets {
            let (runs, bytes, mut elements) = self.parse_packet(packet)?;
            let is_widened = dtype.is_narrow() && elements.len() == 2 * bytes;
            if !(bytes == elements.len() || is_widened) || !dtype.is_float() {
                return Err(ShardError::GARBLED_PACKET);
            }
            let sent_as = if is_widened { DType::F32 } else { dtype };
            for run in runs {
                let (own, rest) = elements.split_at(run.len as usize * sent_as.size());
                let own = Values::of_bytes(sent_as, own);
                by_part.entry(run.part as usize).or_default().push((run.elements(), own));
                elements = rest;
            }
        }
        let mut step = self.begin_update(update_config)?;
        self.row_updates = self.row_updates.saturating_add(1);
        step.updates = self.row_updates;
        if step.optimizer.is_none() {
            self.chunks.values_mut().for_each(StoredChunk::clear_value);
        }
        let size = self.layout.widened().dtype.size();
        // The sum's buffer is made of u64, so that it is aligned for any element type.
        let mut sum = Vec::<u64>::new();
        for (part, mut runs) in by_part {
            // Ranges of elements that overlap are merged into one group. Within a group, they are
            // added in the order of their messages.
            let mut groups: Vec<Range<usize>> = runs.iter().map(|run| run.0.clone()).collect();
            groups.sort_unstable_by_key(|group| group.start);
            groups.dedup_by(|next, group| {
                let overlaps = next.start < group.end;
                if overlaps {
                    group.end = group.end.max(next.end);
                }
                overlaps
            });
            runs.sort_by_key(|(run, _)| groups.partition_point(|group| group.end <= run.start));
            let mut runs = runs.into_iter().peekable();
            for group in groups {
                sum.clear();
                sum.resize((group.len() * size).div_ceil(8), 0);
                let sum = &mut cast_slice_mut(&mut sum)[..group.len() * size];
                while let Some((run, elements)) = runs.next_if(|(run, _)| run.start < group.end) {
                    let place = &mut sum[(run.start - group.start) * size..][..run.len() * size];
                    add(place, elements);
                }
                // A group is usually one row, which is too short to share between cores.
                self.chunk(part)?.update(group, sum, step, &Cores::default())?;
            }
        }
        Ok(())
    }
}
