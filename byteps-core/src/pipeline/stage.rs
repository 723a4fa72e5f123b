//! The names of the stages, and the TRACE lines that follow a chunk through them. The lines keep
//! BytePS's wording, which its users search for.

use std::ops::Range;

use super::operation::Operation;
use crate::log;
use crate::protocol::host_log::Work;

/// In the order of the longest route.
#[derive(Clone, Copy, Debug)]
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

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Enters(Stage),
    Starts(Stage),
    /// It finishes one stage and enters the next.
    Moves(Stage, Stage),
    /// It finishes its last stage.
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

    /// Where an entry of the host's log starts.
    pub(super) fn doing(work: Work) -> Self {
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

impl Operation {
    /// The first of the lanes' stages.
    pub(super) fn outbound(&self) -> Stage {
        if self.submission.coder.is_some() { Stage::Compress } else { Stage::Push }
    }

    /// The last of them.
    pub(super) fn inbound(&self) -> Stage {
        if self.submission.coder.is_some() { Stage::Decompress } else { Stage::Pull }
    }

    #[inline]
    pub(super) fn trace(&self, part: usize, events: &[Event]) {
        self.trace_all(part..part + 1, events);
    }

    #[inline]
    pub(super) fn trace_all(&self, parts: Range<usize>, events: &[Event]) {
        self.meter.count(parts.len(), events);
        self.write_all(parts, events);
    }

    /// Tells the log and the timeline, but not the meter.
    #[inline]
    pub(super) fn write_all(&self, parts: Range<usize>, events: &[Event]) {
        if self.is_traced {
            parts.for_each(|part| events.iter().for_each(|&event| self.write(part, event)));
        }
    }

    #[cold]
    fn write(&self, part: usize, event: Event) {
        self.trail.iter().for_each(|trail| trail.record(part, event));
        let chunk = format_args!("byteps.{}_{part}", self.submission.label.name);
        let (key, rank) = (self.key(part).0, self.rank);
        let queue = |stage: Stage, verb| {
            log::trace!("Queue {} {verb}: {chunk} key: {key} rank: {rank}", stage.name());
        };
        let finishes = |stage: Stage, then| {
            log::trace!(
                "Rank={rank} finishes {}, tensor: {chunk}, key={key}; {then}.",
                stage.name()
            );
        };
        match event {
            Event::Enters(stage) => queue(stage, "addTask"),
            Event::Starts(stage) => queue(stage, "getTask"),
            Event::Moves(from, to) => {
                finishes(from, "Passing to the next queue");
                queue(to, "addTask");
            }
            Event::Ends(stage) => finishes(stage, "Done"),
        }
    }
}
