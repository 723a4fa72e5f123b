//! The memory that the ranks of one host share.

pub(crate) mod arena;
pub(crate) mod eager_ring;
mod mapping;
pub(crate) mod segment;
