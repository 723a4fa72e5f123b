//! What identifies an operation, and what ranks must agree on about it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::kernels::Combine;
use crate::log::Text;
use crate::tensor::DType;

/// The largest tensor. It bounds what a length read from a socket can make an owner allocate.
pub(crate) const TENSOR_BYTES_MAX: u64 = 1 << 40;

/// A tensor's name within its namespaces. The empty name is the namespace's barrier.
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

/// What an owner does with the contributions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Rule {
    Sum,
    Average,
    Min,
    Max,
    Broadcast {
        root: u32,
    },
    /// The tensor is one equal piece per rank, and each rank is the root of its own.
    Gather,
    Barrier,
}

impl Rule {
    pub fn combine(self) -> Combine {
        match self {
            Self::Sum => Combine::Sum,
            Self::Average => Combine::Average,
            Self::Min => Combine::Min,
            Self::Max => Combine::Max,
            Self::Broadcast { .. } | Self::Gather | Self::Barrier => Combine::Copy,
        }
    }
}

/// Travels with every contribution; whoever meets two that differ reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signature {
    /// The bytes that one rank passes in.
    pub bytes: u64,
    pub dtype: DType,
    pub rule: Rule,
}

impl Signature {
    pub fn encode(self) -> [u64; 2] {
        let (rule, root) = match self.rule {
            Rule::Sum => (0, 0),
            Rule::Average => (1, 0),
            Rule::Min => (2, 0),
            Rule::Max => (3, 0),
            Rule::Broadcast { root } => (4, root),
            Rule::Gather => (5, 0),
            Rule::Barrier => (6, 0),
        };
        [self.bytes, self.dtype as u64 | rule << 8 | u64::from(root) << 32]
    }

    pub fn decode([bytes, rest]: [u64; 2]) -> Option<Self> {
        use Rule::*;
        let dtype = DType::from_code(rest as u8)?;
        let broadcast = Broadcast { root: (rest >> 32) as u32 };
        let rules = [Sum, Average, Min, Max, broadcast, Gather, Barrier];
        let rule = *rules.get((rest as u32 >> 8) as usize)?;
        let is_whole = bytes.is_multiple_of(dtype.size() as u64);
        (is_whole && bytes <= TENSOR_BYTES_MAX).then_some(Self { bytes, dtype, rule })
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
        }
    }
}
