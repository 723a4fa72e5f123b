//! The memory of one chunk on its way to its owner and back.

use std::sync::Arc;

use super::compressor::Compressor;
use crate::store::UpdateConfig;
use crate::tensor::Span;

/// What a rank pushes under one header, and where the result goes.
pub(crate) struct ChunkBuffers {
    /// The contribution that is sent.
    pub out: Span,
    /// The overflow array of `out`, which is usually empty.
    pub overflow: Vec<f32>,
    /// Where the result is written. It may be the same memory as `out`.
    pub back: Span,
    /// For an action on a stored value, what the owner needs to know besides the data.
    pub update_config: Option<Arc<UpdateConfig>>,
    /// `Some` if the signature's codec tag is active.
    pub compressor: Option<Compressor>,
}
