//! Frames for a chunk whose partial sum did not fit its dtype. Such a chunk travels with an
//! *overflow array*, which holds the elements that overflowed, divided by 2^64.
//!
//! The payload is the chunk, padding up to a multiple of four bytes, and one f32 for each element.
//! The header's `packet_bytes` is the length of all that.

use bytemuck::cast_slice;

use super::Owner;
use crate::tensor::{DType, Span};
use crate::wire::fault::Fault;
use crate::wire::frame::{Header, Outgoing};

/// Where the overflow array starts in the payload of a chunk of `chunk_bytes`.
fn array_start(chunk_bytes: usize) -> usize {
    chunk_bytes.next_multiple_of(size_of::<f32>())
}

impl Header {
    /// Whether the payload of this push is a chunk followed by its overflow array.
    pub(super) fn has_overflow(&self) -> bool {
        let signature = self.signature;
        self.packet_bytes > 0 && signature.is_sum_of_floats() && !signature.codec_tag.is_active()
    }
}

impl Owner {
    /// The length of a payload with an overflow array, or `None` if the header is not valid.
    pub(super) fn len_with_overflow(&self, header: &Header) -> Option<usize> {
        let chunk_bytes = self.chunk_len(header)?;
        let dtype = header.signature.dtype;
        let len = array_start(chunk_bytes) + chunk_bytes / dtype.size() * size_of::<f32>();
        let has_data = header.has_payload && header.weighting.has_data();
        (has_data && dtype != DType::F64 && len == header.packet_bytes as usize).then_some(len)
    }

    /// Builds the frame for a chunk and its overflow array. Give the frame's pooled buffer back
    /// with `release`.
    ///
    /// # Safety
    /// `chunk` must be alive, and no one may be writing it.
    pub unsafe fn append_overflow(
        &mut self,
        header: Header,
        chunk: Span,
        overflow: &[f32],
    ) -> Result<Outgoing, Fault> {
        let start = array_start(chunk.len());
        let (block, payload) = self.take(start + size_of_val(overflow))?;
        // SAFETY: `append_overflow` requires `chunk` to be alive and not written. `payload` lies in
        // a buffer just taken from the pool, which no one else has.
        unsafe {
            payload.slice(0..chunk.len()).copy_from(chunk);
            payload.bytes_mut()[start..].copy_from_slice(cast_slice(overflow));
        }
        let header = Header { packet_bytes: payload.len() as u32, ..header };
        Ok(Outgoing { header, payload, block: Some(block) })
    }

    /// Splits a payload into the chunk and its overflow array. The payload's length must be the one
    /// that `len_with_overflow` returns for `header`.
    ///
    /// # Safety
    /// `payload` must lie in a pooled buffer that has been received in full, and that no one is
    /// writing.
    pub(super) unsafe fn split_overflow(&self, header: &Header, payload: Span) -> (Span, Vec<f32>) {
        let chunk_bytes = self.chunk_len(header).unwrap_or(0);
        // SAFETY: `split_overflow` requires `payload` to be alive and not written.
        let array = unsafe { &payload.bytes()[array_start(chunk_bytes)..] };
        (payload.slice(0..chunk_bytes), cast_slice(array).to_vec())
    }
}
