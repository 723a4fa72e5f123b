//! The chunks that one rank holds of a stored value that outlives its views.

use super::chunk::StoredChunk;
use super::shard::{Shard, ShardError};
use super::update_config::{StoredPiece, UpdateConfig};
use super::value::StoredValue;
use crate::compute::cores::Cores;
use crate::error::{Error, Result};
use crate::plan::CopyId;
use crate::tensor::values::{Layout, OwnedValues, Values};

/// Some or all chunks of one value, with their optimizer's state. Unlike a lane's `Shard`, the rank itself
/// can read and write them, behind a lock.
pub(crate) struct HeldChunks {
    /// The chunks of the value's first copy, and those of any second. Each copy counts its own updates.
    copies: [Shard; 2],
    /// The number of the value's name in the view that the chunks are for.
    declared: u32,
    layout: Layout,
}

impl HeldChunks {
    pub fn new(declared: u32, layout: Layout) -> Self {
        Self { copies: Default::default(), declared, layout }
    }

    /// A shard with only one copy of this value, through which a lane serves the ranks' requests.
    pub fn shard(&mut self, copy: CopyId) -> &mut Shard {
        &mut self.copies[copy.index()]
    }

    fn copies(&mut self) -> [&mut StoredValue; 2] {
        self.copies.each_mut().map(|shard| shard.value_or_new(self.declared, self.layout))
    }

    /// The copy of which this rank holds chunk `part`.
    fn copy_with(&mut self, part: usize) -> Result<&mut StoredValue> {
        let found = self.copies().into_iter().find(|copy| copy.chunks.contains_key(&part));
        found.ok_or_else(|| Error::input(format_args!("chunk {part} of a stored value is missing")))
    }

    fn chunk(&mut self, part: usize) -> Result<&mut StoredChunk> {
        self.copy_with(part)?.chunk(part).map_err(ShardError::into_error)
    }

    /// The indices of the chunks that are held.
    pub fn parts(&mut self) -> Vec<usize> {
        self.copies().iter().flat_map(|copy| copy.chunks.keys().copied()).collect()
    }

    /// Adds chunk `part` of the copy with the index `copy`, without an optimizer's state.
    pub fn add(&mut self, copy: usize, part: usize, bytes: &[u8]) -> Result<()> {
        let chunk = StoredChunk::new(Values::of_bytes(self.layout.dtype, bytes), 0)?;
        self.copies()[copy].chunks.insert(part, chunk);
        Ok(())
    }

    /// Sets one array of chunk `part`. Setting the value itself drops the optimizer's state, and sets its
    /// count of `updates`.
    pub fn load(
        &mut self,
        part: usize,
        piece: StoredPiece,
        updates: i64,
        bytes: &[u8],
    ) -> Result<()> {
        if piece != StoredPiece::Value {
            let fill = |own: &mut [u8], at| own.copy_from_slice(&bytes[at..at + own.len()]);
            return self.chunk(part)?.visit(piece, fill);
        }
        let chunk = StoredChunk::new(Values::of_bytes(self.layout.dtype, bytes), updates)?;
        let copy = self.copy_with(part)?;
        copy.row_updates = 0;
        copy.chunks.insert(part, chunk);
        Ok(())
    }

    /// Copies one array of chunk `part` to `output`, which has that array's length.
    pub fn read(&mut self, part: usize, piece: StoredPiece, output: &mut [u8]) -> Result<()> {
        let row_updates = self.copy_with(part)?.row_updates;
        self.chunk(part)?.read(piece, row_updates, output)
    }

    /// The elements of chunk `part`.
    pub fn elements(&mut self, part: usize) -> Result<&[u8]> {
        Ok(self.chunk(part)?.value().as_bytes())
    }

    pub fn clear_optimizer_state(&mut self) {
        self.copies().into_iter().for_each(StoredValue::clear_state);
    }

    /// Updates chunk `part` with a `gradient` of its length, which is f32 for a 16-bit value.
    pub fn update(
        &mut self,
        part: usize,
        config: &UpdateConfig,
        gradient: Values<'_>,
        cores: &Cores,
    ) -> Result<()> {
        let step = self.copy_with(part)?.begin_update(config).map_err(ShardError::into_error)?;
        let (chunk, len) = (self.chunk(part)?, gradient.layout().len);
        chunk.updates = chunk.updates.saturating_add(1);
        if len == 0 { Ok(()) } else { chunk.update(0..len, gradient.as_bytes(), step, cores) }
    }

    /// Makes one update of the first copy with the sum of these sparse-row `messages`.
    pub fn update_rows(&mut self, config: &UpdateConfig, messages: &[OwnedValues]) -> Result<()> {
        let messages = messages.iter().map(OwnedValues::bytes);
        self.copies()[0].update_rows(config, messages).map_err(ShardError::into_error)
    }

    /// Appends chunk `part` with its optimizer's state to `bytes`, for [`decode`](Self::decode).
    pub fn encode(&mut self, part: usize, bytes: &mut Vec<u8>) -> Result<()> {
        let row_updates = self.copy_with(part)?.row_updates;
        self.chunk(part)?.encode(row_updates, bytes);
        Ok(())
    }

    /// Takes chunk `part`, which has `len` elements, from the front of `bytes`, and adds it to the copy with
    /// the index `copy`.
    pub fn decode(
        &mut self,
        copy: usize,
        part: usize,
        len: usize,
        bytes: &mut &[u8],
    ) -> Result<()> {
        let chunk = StoredChunk::decode(Layout { len, ..self.layout }, bytes)?;
        self.copies()[copy].chunks.insert(part, chunk);
        Ok(())
    }
}
