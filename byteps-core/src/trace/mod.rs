//! Records how chunks pass through the engine's stages: counters, statistics and the timeline.

pub(crate) mod meter;
pub(crate) mod stage;
pub(crate) mod statistics;
pub(crate) mod timeline;
