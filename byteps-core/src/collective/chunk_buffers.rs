//! The memory of one chunk on its way to its owner and back.

use std::sync::Arc;

use super::compressor::Compressor;
use crate::store::UpdateConfig;
use crate::tensor::Span;

/// What a rank pushes under one header, and where the result goes.
pub(crate) struct ChunkBuffers {
    pub out: Span,
    /// The overflow array of `out`, which is usually empty.
    pub overflow: Vec<f32>,
    /// It may be the same as `out`.
    pub back: Span,
    pub update_config: Option<Arc<UpdateConfig>>,
    /// `Some` if the signature's mark is active.
    pub compressor: Option<Compressor>,
}
