//! What is recorded of each chunk's way through the stages: counters, statistics and the timeline.

pub(crate) mod meter;
pub(crate) mod stage;
pub(crate) mod statistics;
pub(crate) mod timeline;
