//! What one owner keeps of one stored value: some of its chunks, and rows that wait for their round.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use rustc_hash::FxHashMap;

use super::chunk::{Chunk, Descent};
use super::packet::{self, Run};
use super::shard::{Refusal, add};
use super::update_config::{UpdateConfig, UpdateKind};
use crate::plan::MemberId;
use crate::tensor::DType;
use crate::tensor::values::{Layout, OwnedValues, Values};

pub(super) struct Value {
    pub layout: Layout,
    pub chunks: FxHashMap<usize, Chunk>,
    generation: u64,
    /// Every owner hears of every push of rows, so this count is the same for all.
    pub row_updates: i64,
    /// The round of the deposits, their terms, and each rank's packet.
    deposits: Option<(u64, Arc<UpdateConfig>, BTreeMap<MemberId, OwnedValues>)>,
}

impl Value {
    pub fn new(layout: Layout) -> Self {
        Self { layout, chunks: FxHashMap::default(), generation: 0, row_updates: 0, deposits: None }
    }

    pub fn chunk(&mut self, part: usize) -> Result<&mut Chunk, Refusal> {
        self.chunks
            .get_mut(&part)
            .ok_or(Refusal::ProtocolViolation("a chunk that is not stored here"))
    }

    pub fn enter(&mut self, generation: u64) {
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.chunks.values_mut().for_each(Chunk::clear_state);
            self.row_updates = 0;
        }
    }

    pub fn begin_update<'a>(
        &mut self,
        update_config: &'a UpdateConfig,
    ) -> Result<Descent<'a>, Refusal> {
        let UpdateKind::Update { generation, rates } = update_config.clause else {
            return Err(Refusal::TERMS);
        };
        self.enter(generation);
        Ok(Descent {
            optimizer: update_config.optimizer.as_ref(),
            rates,
            updates: self.row_updates,
        })
    }

    /// The runs of a packet, which all lie here, their length in bytes, and its elements.
    pub fn open<'a>(&self, packet: &'a [u8]) -> Result<(&'a [Run], usize, &'a [u8]), Refusal> {
        let (runs, elements) = packet::read(packet).ok_or(Refusal::PACKET)?;
        let is_here = |run: &Run| {
            let chunk = self.chunks.get(&(run.part as usize));
            chunk.is_some_and(|chunk| run.elements().end <= chunk.value().layout().len)
        };
        let len = runs.iter().map(|run| run.len as usize).sum();
        if len > self.layout.len || !runs.iter().all(|run| run.len > 0 && is_here(run)) {
            return Err(Refusal::PACKET);
        }
        Ok((runs, Layout { len, ..self.layout }.bytes(), elements))
    }

    pub fn deposit(
        &mut self,
        rank: MemberId,
        round: u64,
        update_config: &Arc<UpdateConfig>,
        packet: &[u8],
    ) -> crate::Result<()> {
        let (.., packets) =
            self.deposits.get_or_insert_with(|| (round, update_config.clone(), [].into()));
        packets.insert(rank, OwnedValues::new(Values::new(packet))?);
        Ok(())
    }

    /// Acts on deposits from before `round`. A rank reaches that round only once the ranks have met,
    /// so all are here, except that of a rank whose push was refused.
    pub fn settle(&mut self, round: u64, ranks: usize) -> Result<(), Refusal> {
        match self.deposits.take_if(|(deposited_in, ..)| *deposited_in < round) {
            Some((_, update_config, packets)) if packets.len() == ranks => {
                self.update_rows(&update_config, packets.values().map(OwnedValues::bytes))
            }
            _ => Ok(()),
        }
    }

    /// Sums the packets in their order. Rows that are in none keep their value and their state, or
    /// without an optimizer become zero.
    pub fn update_rows<'a>(
        &mut self,
        update_config: &UpdateConfig,
        packets: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), Refusal> {
        let (dtype, mut by_part) = (self.layout.dtype, BTreeMap::<_, Vec<_>>::new());
        for packet in packets {
            let (runs, bytes, mut elements) = self.open(packet)?;
            let is_widened = dtype.is_narrow() && elements.len() == 2 * bytes;
            if !(bytes == elements.len() || is_widened) || !dtype.is_float() {
                return Err(Refusal::PACKET);
            }
            let sent_as = if is_widened { DType::F32 } else { dtype };
            for run in runs {
                let (own, rest) = elements.split_at(run.len as usize * sent_as.size());
                let own = Values::of_bytes(sent_as, own);
                by_part.entry(run.part as usize).or_default().push((run.elements(), own));
                elements = rest;
            }
        }
        let mut how = self.begin_update(update_config)?;
        self.row_updates = self.row_updates.saturating_add(1);
        how.updates = self.row_updates;
        if how.optimizer.is_none() {
            self.chunks.values_mut().for_each(Chunk::clear_value);
        }
        let (size, mut sum) = (self.layout.widened().dtype.size(), Vec::<u64>::new());
        for (part, mut runs) in by_part {
            // Runs that overlap go together. Within such a group, the packets' order is kept.
            let mut groups: Vec<Range<usize>> = runs.iter().map(|run| run.0.clone()).collect();
            groups.sort_unstable_by_key(|group| group.start);
            groups.dedup_by(|next, group| {
                (next.start < group.end).then(|| group.end = group.end.max(next.end)).is_some()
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
                self.chunk(part)?.update(group, sum, how)?;
            }
        }
        Ok(())
    }
}
