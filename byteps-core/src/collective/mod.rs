//! The decisions of a collective, as state machines without I/O: what an owner answers, in which order a
//! host's ranks work, and how much may be in flight.

pub(crate) mod chunk_buffers;
pub(crate) mod compression_state;
pub(crate) mod compressor;
pub(crate) mod host_log;
pub(crate) mod owner;
pub(crate) mod queue;
pub(crate) mod window;
