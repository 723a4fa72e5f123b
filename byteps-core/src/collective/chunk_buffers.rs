//! The memory of one chunk on its way to its owner and back.

use std::sync::Arc;

use super::compressor::Compressor;
use crate::store::UpdateConfig;
use crate::tensor::Span;

/// The memory of one chunk's round trip to its owner: the data that a rank sends, and where the
/// result goes.
pub(crate) struct ChunkBuffers {
    /// The contribution that is sent.
    pub out: Span,
    /// The overflow array of the contribution `out`. It is usually empty.
    pub overflow: Vec<f32>,
    /// Where the result is written. It may be the same memory as the contribution, `out`.
    pub back: Span,
    /// For an operation on a stored value, the optimizer and the settings that the owner applies.
    pub update_config: Option<Arc<UpdateConfig>>,
    /// The operation's compressor. It is `Some` if the chunk is compressed on its way to its owner.
    pub compressor: Option<Compressor>,
}
