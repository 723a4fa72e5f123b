//! What identifies an operation, and what ranks must agree on about it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{MemberId, WHOLE_JOB};
use crate::compute::codec::CodecTag;
use crate::compute::kernels::Combine;
use crate::log::Text;
use crate::tensor::DType;

/// The size of the largest tensor. It bounds what a length read from a socket can make an owner
/// allocate.
pub(crate) const TENSOR_BYTES_MAX: u64 = 1 << 40;

/// The most names that a job may use. Each costs about a kilobyte on every rank, until the job
/// ends.
pub(crate) const NAMES_MAX: usize = 1 << 20;

/// The most bytes in a name, and also in all its namespaces together.
pub(crate) const NAME_BYTES_MAX: usize = 4096;

/// A tensor's name within its namespaces. A barrier uses the empty name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Name {
    pub namespaces: Vec<String>,
    pub name: String,
    pub participants: Participants,
}

/// Which ranks take part in the operations on a name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Participants {
    /// Those of the view with this number.
    View(u32),
    /// These ranks of the job, which form a group by their one operation on the name. The group's
    /// number is the name's number plus one.
    NewGroup(Vec<MemberId>),
}

impl Name {
    /// Makes a name that all ranks of the job use, and that is in no namespace.
    #[cfg(any(test, fuzzing))]
    pub fn plain(name: impl Into<String>) -> Self {
        let participants = Participants::View(WHOLE_JOB);
        Self { namespaces: Vec::new(), name: name.into(), participants }
    }

    /// The number of the view in which the name's operations run. A group is formed in the whole
    /// job's.
    pub fn view_number(&self) -> u32 {
        if let Participants::View(number) = self.participants { number } else { WHOLE_JOB }
    }

    /// Whether all ranks of the job take part in the name's operations.
    pub fn is_of_whole_job(&self) -> bool {
        self.participants == Participants::View(WHOLE_JOB)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.namespaces.iter().try_for_each(|namespace| write!(f, "{}.", Text(namespace)))?;
        Text(if self.name.is_empty() { "barrier" } else { &self.name }).fmt(f)
    }
}

/// The kind of an operation, which says what an owner does with the contributions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Rule {
    AllReduce(Combine),
    /// A reduction whose result only `root` gets.
    Reduce {
        combine: Combine,
        root: u32,
    },
    /// A reduction of a tensor that has one equal piece per rank. Each rank gets its own piece.
    ReduceScatter(Combine),
    Broadcast {
        root: u32,
    },
    /// An all-gather. The tensor has one equal section per rank, and each rank broadcasts its own
    /// section.
    Gather,
    Barrier,
    /// One end of a message from one rank to another, which no other rank takes part in.
    Message,
    /// An action on a stored value. `check` is a hash of the `UpdateConfig` (the optimizer and its
    /// settings), so that ranks which would do different things to the value have different
    /// signatures. For a one-sided action it is 0, or a `CopyId`.
    Store {
        action: Action,
        check: u32,
    },
}

/// What an operation does with a stored value. All ranks take part in the variants up to and
/// including `Meet`. The rest are *one-sided*: they involve only one rank and the owners.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Action {
    /// Stores rank 0's tensor at the owners, as the value or a part of its optimizer's state, and
    /// broadcasts that tensor.
    Load,
    /// Gives every rank the stored value, or a part of its optimizer's state.
    Save,
    /// A synchronous push: updates the stored value with the sum of all ranks' data, unless some
    /// rank has no data. Either way, the ranks get the value back.
    Round,
    /// Updates the stored value with the sum over the ranks that have data, if any do. Every rank
    /// then gets the value.
    Sum,
    /// Updates the stored value with the weighted average over the ranks that have data, if any do.
    /// Every rank then gets the value.
    Average,
    /// A barrier that the ranks enter after each has sent its sparse rows with `Deposit`. It has no
    /// data.
    Meet,
    /// Updates the stored value with one rank's data.
    Push,
    /// Updates the stored value with one rank's data, and gives that rank the new value.
    PushPull,
    /// Gives one rank the stored value.
    Pull,
    /// Updates some rows of the stored value with one rank's data.
    PushRows,
    /// Sends one rank's sparse rows to the owners, which keep them. The owners sum them with the
    /// other ranks' rows after the next barrier (`Meet`).
    Deposit,
    /// Gives one rank some rows of the stored value.
    PullRows,
    /// Tells an owner that a rank is about to push asynchronously. The operation ends once that
    /// rank is no more pushes ahead of the slowest rank than the staleness bound allows. It has no
    /// data.
    Clock,
    /// Gives one rank the stored value, or a part of its optimizer's state.
    PullPiece,
}

impl Action {
    const ALL: [Self; 14] = {
        use Action::*;
        [
            Load, Save, Round, Sum, Average, Meet, Push, PushPull, Pull, PushRows, Deposit,
            PullRows, Clock, PullPiece,
        ]
    };

    /// Whether the action is between one rank and the owners, with no part for the other ranks.
    pub fn is_one_sided(self) -> bool {
        use Action::*;
        matches!(self, Push | PushPull | Pull | PushRows | Deposit | PullRows | Clock | PullPiece)
    }

    /// Whether the action travels as one sparse-row message per lane of each owner, and not chunk
    /// by chunk.
    pub fn has_packets(self) -> bool {
        matches!(self, Self::PushRows | Self::Deposit | Self::PullRows)
    }
}

impl Rule {
    pub fn action(self) -> Option<Action> {
        if let Self::Store { action, .. } = self { Some(action) } else { None }
    }

    pub fn is_one_sided(self) -> bool {
        self.action().is_some_and(Action::is_one_sided)
    }

    /// Whether all ranks of the view take part, so that the operation counts as a round of its name.
    #[inline]
    pub fn is_collective(self) -> bool {
        self != Self::Message && !self.is_one_sided()
    }

    /// Whether the tensor has one equal piece for each rank.
    pub fn has_pieces(self) -> bool {
        matches!(self, Self::Gather | Self::ReduceScatter(_))
    }

    /// Whether each chunk's result goes to only one rank, the chunk's *sink*.
    pub fn has_sinks(self) -> bool {
        matches!(self, Self::Reduce { .. } | Self::ReduceScatter(_))
    }

    pub fn combine(self) -> Combine {
        match self {
            Self::AllReduce(combine)
            | Self::Reduce { combine, .. }
            | Self::ReduceScatter(combine) => combine,
            Self::Broadcast { .. } | Self::Gather | Self::Barrier | Self::Message => Combine::Copy,
            Self::Store { action: Action::Load, .. } => Combine::Copy,
            Self::Store { action: Action::Average, .. } => Combine::Average,
            Self::Store { .. } => Combine::Sum,
        }
    }
}

/// What all ranks must agree on about an operation. It travels with every contribution, and a
/// member that sees two different ones reports a mismatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signature {
    /// The bytes of the tensor, or of one of its pieces if it has one for each rank.
    pub bytes: u64,
    pub dtype: DType,
    pub rule: Rule,
    pub codec_tag: CodecTag,
}

impl Signature {
    /// Makes the signature of an operation without compression.
    pub fn new(bytes: u64, dtype: DType, rule: Rule) -> Self {
        Self { bytes, dtype, rule, codec_tag: CodecTag::NONE }
    }

    /// Whether the operation's chunks go to their owners even in a job of one host.
    #[inline]
    pub fn needs_owner(self) -> bool {
        self.rule.action().is_some() || self.codec_tag.is_active()
    }

    /// Whether the operation sums or averages a dense floating-point tensor, and not sparse rows.
    /// Only such an operation can have overflow arrays.
    pub fn is_sum_of_floats(self) -> bool {
        let is_sum = matches!(self.rule.combine(), Combine::Sum | Combine::Average);
        is_sum && self.dtype.is_float() && !self.rule.action().is_some_and(Action::has_packets)
    }

    pub fn can_be_compressed(self) -> bool {
        self.is_sum_of_floats() && !self.rule.has_sinks()
    }

    /// Whether two signatures differ in their compression, though their tensors and operators
    /// agree.
    pub fn differs_in_compression(self, other: Self) -> bool {
        let essentials = |one: Self| (one.bytes, one.dtype, one.rule.combine(), one.rule.action());
        essentials(self) == essentials(other) && self.codec_tag != other.codec_tag
    }

    /// Whether two unequal signatures have the same action on a stored value, and the same length
    /// and dtype. If their compression agrees too, the difference is in their update configs.
    pub fn differs_only_in_update_config(self, other: Self) -> bool {
        let essentials = |one: Self| one.rule.action().map(|action| (one.bytes, one.dtype, action));
        essentials(self).is_some() && essentials(self) == essentials(other)
    }

    /// Writes the signature as three words. The second has the dtype in its lowest byte, then the
    /// kind of rule, then the rule's operator or action, and in its upper half the root or the hash.
    pub fn encode(self) -> [u64; 3] {
        let (kind, detail, number): (u64, u64, u32) = match self.rule {
            Rule::AllReduce(combine) => (0, combine as u64, 0),
            Rule::Reduce { combine, root } => (1, combine as u64, root),
            Rule::ReduceScatter(combine) => (2, combine as u64, 0),
            Rule::Broadcast { root } => (3, 0, root),
            Rule::Gather => (4, 0, 0),
            Rule::Barrier => (5, 0, 0),
            Rule::Message => (6, 0, 0),
            Rule::Store { action, check } => (7, action as u64, check),
        };
        let rest = self.dtype as u64 | kind << 8 | detail << 16 | u64::from(number) << 32;
        [self.bytes, rest, self.codec_tag.encode()]
    }

    /// Reads a signature from the network. Returns `None` if it is not valid.
    pub fn decode([bytes, rest, codec_tag]: [u64; 3]) -> Option<Self> {
        let dtype = DType::from_code(rest as u8)?;
        let (detail, number) = (usize::from((rest >> 16) as u16), (rest >> 32) as u32);
        let combine = || Combine::REDUCTIONS.get(detail).copied();
        let rule = match (rest >> 8) as u8 {
            0 => Rule::AllReduce(combine()?),
            1 => Rule::Reduce { combine: combine()?, root: number },
            2 => Rule::ReduceScatter(combine()?),
            3 => Rule::Broadcast { root: number },
            4 => Rule::Gather,
            5 => Rule::Barrier,
            6 => Rule::Message,
            7 => Rule::Store { action: *Action::ALL.get(detail)?, check: number },
            _ => return None,
        };
        let is_whole = bytes.is_multiple_of(dtype.size() as u64);
        let signature = Self { bytes, dtype, rule, codec_tag: CodecTag::decode(codec_tag)? };
        let is_tag_allowed = codec_tag == 0 || signature.can_be_compressed();
        (is_whole && bytes <= TENSOR_BYTES_MAX && is_tag_allowed).then_some(signature)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let elements = format_args!("{} x {}", self.bytes / self.dtype.size() as u64, self.dtype);
        match self.rule {
            Rule::AllReduce(combine) => write!(f, "{} of {elements}", combine.name()),
            Rule::Reduce { combine, root } => {
                write!(f, "{} of {elements} to root {root}", combine.name())
            }
            Rule::ReduceScatter(combine) => {
                write!(f, "reduce_scatter ({}) of {elements} for each rank", combine.name())
            }
            Rule::Message => write!(f, "message of {elements}"),
            Rule::Broadcast { root } => write!(f, "broadcast of {elements} from root {root}"),
            Rule::Gather => write!(f, "all_gather of {elements}"),
            Rule::Barrier => f.write_str("barrier"),
            Rule::Store { action: Action::Load, .. } => write!(f, "init of {elements}"),
            Rule::Store { action: Action::Save, .. } => write!(f, "reading of {elements}"),
            Rule::Store { action: Action::Meet | Action::Deposit, .. } => {
                f.write_str("push of rows")
            }
            Rule::Store { .. } => write!(f, "push of {elements}"),
        }
    }
}
