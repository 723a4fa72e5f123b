//! The names of the stages, and what can happen to a chunk in a stage.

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

/// A step in a chunk's progress through the stages.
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

    /// Returns the stage in which a chunk starts when the host's leader orders this `work`.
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
