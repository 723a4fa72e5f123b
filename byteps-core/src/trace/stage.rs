//! The stages of the engine's pipeline, such as REDUCE and PUSH, and what can happen to a chunk in
//! a stage.

use crate::collective::host_log::Work;

/// A stage of the engine: one queue that chunks pass through. The stages have BytePS's names, and
/// are listed in the order in which a chunk passes them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    CoordinateReduce,
    Reduce,
    CopyToHost,
    Compress,
    Push,
    Pull,
    Decompress,
    CopyToDevice,
    CoordinateBroadcast,
    Broadcast,
}

/// A step in a chunk's progress through the pipeline's stages.
#[derive(Clone, Copy)]
pub(crate) enum StageEvent {
    /// The chunk joins the queue of its first stage.
    Enters(Stage),
    /// A stage takes the chunk from its queue, and works on it.
    Starts(Stage),
    /// The chunk finishes one stage and enters the next.
    Moves(Stage, Stage),
    /// The chunk finishes its last stage.
    Ends(Stage),
}

impl Stage {
    pub const ALL: [Self; 10] = [
        Self::CoordinateReduce,
        Self::Reduce,
        Self::CopyToHost,
        Self::Compress,
        Self::Push,
        Self::Pull,
        Self::Decompress,
        Self::CopyToDevice,
        Self::CoordinateBroadcast,
        Self::Broadcast,
    ];

    /// Returns the pipeline stage, REDUCE or BROADCAST, that a chunk is in while the host's ranks
    /// do the `work` that their leader has ordered.
    pub fn doing(work: Work) -> Self {
        if work == Work::Broadcast { Self::Broadcast } else { Self::Reduce }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::CoordinateReduce => "COORDINATE_REDUCE",
            Self::Reduce => "REDUCE",
            Self::CopyToHost => "COPYD2H",
            Self::CopyToDevice => "COPYH2D",
            Self::Compress => "COMPRESS",
            Self::Push => "PUSH",
            Self::Pull => "PULL",
            Self::Decompress => "DECOMPRESS",
            Self::CoordinateBroadcast => "COORDINATE_BROADCAST",
            Self::Broadcast => "BROADCAST",
        }
    }
}
