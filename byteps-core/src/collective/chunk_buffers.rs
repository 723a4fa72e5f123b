//! The memory of one chunk on its way to its owner and back.

use std::sync::Arc;

use super::compressor::Compressor;
use crate::store::UpdateConfig;
use crate::tensor::Span;

/// The memory of one push: the data that a rank sends, and where the result goes.
pub(crate) struct ChunkBuffers {
    /// The contribution that is sent.
    pub out: Span,
    /// The overflow array, which holds the values of any elements of `out` that overflowed their
    /// dtype. It is usually empty.
    pub overflow: Vec<f32>,
    /// Where the result is written. It may be the same memory as `out`.
    pub back: Span,
    /// For an action on a stored value, what the owner needs to know besides the data.
    pub update_config: Option<Arc<UpdateConfig>>,
    /// The operation's compressor. It is `Some` if the chunk is compressed on its way to its owner.
    pub compressor: Option<Compressor>,
}
