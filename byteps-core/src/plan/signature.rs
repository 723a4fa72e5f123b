//! What identifies an operation, and what ranks must agree on about it.

use std::fmt;

use serde::{Deserialize, Serialize};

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
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.namespaces.iter().try_for_each(|namespace| write!(f, "{}.", Text(namespace)))?;
        Text(if self.name.is_empty() { "barrier" } else { &self.name }).fmt(f)
    }
}

/// The kind of an operation, which says what an owner does with the contributions. The first four
/// are all-reduces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Rule {
    Sum,
    Average,
    Min,
    Max,
    Broadcast {
        root: u32,
    },
    /// An all-gather. The tensor has one equal section per rank, and each rank broadcasts its own
    /// section.
    Gather,
    Barrier,
    /// An action on a stored value. `check` is a hash of the `UpdateConfig` (the optimizer and its
    /// settings), so that ranks which would do different things to the value have different
    /// signatures.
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
}

impl Action {
    const ALL: [Self; 13] = {
        use Action::*;
        [
            Load, Save, Round, Sum, Average, Meet, Push, PushPull, Pull, PushRows, Deposit,
            PullRows, Clock,
        ]
    };

    /// Whether the action is between one rank and the owners, with no part for the other ranks.
    pub fn is_one_sided(self) -> bool {
        use Action::*;
        matches!(self, Push | PushPull | Pull | PushRows | Deposit | PullRows | Clock)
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

    pub fn combine(self) -> Combine {
        match self {
            Self::Sum => Combine::Sum,
            Self::Average => Combine::Average,
            Self::Min => Combine::Min,
            Self::Max => Combine::Max,
            Self::Broadcast { .. } | Self::Gather | Self::Barrier => Combine::Copy,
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
    /// The bytes that one rank passes in.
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
    /// Only such an operation can be compressed.
    pub fn is_sum_of_floats(self) -> bool {
        let is_sum = matches!(self.rule.combine(), Combine::Sum | Combine::Average);
        is_sum && self.dtype.is_float() && !self.rule.action().is_some_and(Action::has_packets)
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

    pub fn encode(self) -> [u64; 3] {
        let (rule, root) = match self.rule {
            Rule::Sum => (0, 0),
            Rule::Average => (1, 0),
            Rule::Min => (2, 0),
            Rule::Max => (3, 0),
            Rule::Broadcast { root } => (4, root),
            Rule::Gather => (5, 0),
            Rule::Barrier => (6, 0),
            Rule::Store { action, check } => (7 + action as u64, check),
        };
        [self.bytes, self.dtype as u64 | rule << 8 | u64::from(root) << 32, self.codec_tag.encode()]
    }

    /// Reads a signature from the network. Returns `None` if it is not valid.
    pub fn decode([bytes, rest, codec_tag]: [u64; 3]) -> Option<Self> {
        use Rule::*;
        let dtype = DType::from_code(rest as u8)?;
        let broadcast = Broadcast { root: (rest >> 32) as u32 };
        let rules = [Sum, Average, Min, Max, broadcast, Gather, Barrier];
        let code = (rest as u32 >> 8) as usize;
        let rule = match rules.get(code) {
            Some(&rule) => rule,
            None => Store { action: *Action::ALL.get(code - 7)?, check: (rest >> 32) as u32 },
        };
        let is_whole = bytes.is_multiple_of(dtype.size() as u64);
        let signature = Self { bytes, dtype, rule, codec_tag: CodecTag::decode(codec_tag)? };
        let is_tag_allowed = codec_tag == 0 || signature.is_sum_of_floats();
        (is_whole && bytes <= TENSOR_BYTES_MAX && is_tag_allowed).then_some(signature)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let elements = format_args!("{} x {}", self.bytes / self.dtype.size() as u64, self.dtype);
        match self.rule {
            Rule::Sum => write!(f, "sum of {elements}"),
            Rule::Average => write!(f, "average of {elements}"),
            Rule::Min => write!(f, "min of {elements}"),
            Rule::Max => write!(f, "max of {elements}"),
            Rule::Broadcast { root } => write!(f, "broadcast of {elements} from root {root}"),
            Rule::Gather => write!(f, "all_gather of {elements}"),
            Rule::Barrier => f.write_str("barrier"),
            Rule::Store { action: Action::Load, .. } => write!(f, "init of {elements}"),
            Rule::Store { action: Action::Save, .. } => write!(f, "reading of {elements}"),
            Rule::Store { action: Action::Meet, .. } => f.write_str("push of rows"),
            Rule::Store { .. } => write!(f, "push of {elements}"),
        }
    }
}
