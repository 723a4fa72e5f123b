//! The bodies of the fuzz targets. Each takes any bytes, and panics only on a bug.

mod checkpoints;
mod codecs;
mod control;
mod forger;
mod frames;
mod handshakes;
mod input;
mod node_lists;
mod signals;
#[cfg(test)]
mod tests;

pub use self::checkpoints::checkpoints;
pub use self::codecs::codecs;
pub use self::control::control;
pub use self::frames::frames;
pub use self::node_lists::node_lists;
