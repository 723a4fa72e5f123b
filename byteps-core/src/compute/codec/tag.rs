//! The eight bytes that describe an operation's compression in its signature and in frame headers.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Codec, Compression};

/// Which part of a compression setting is in effect for one tensor: the codec, only the momentum,
/// or nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Usage {
    /// Chunks are sent uncompressed, because the tensor is small, would not shrink, or stays on one
    /// host. Ranks must still agree on the compression setting.
    Idle,
    /// Nothing is compressed, but the carriers apply the setting's momentum.
    Momentum,
    /// Chunks are compressed between hosts.
    Wire,
    /// Each rank has quantised its own push to a store with the two-bit codec. Each host sends the
    /// sum of those values as small integers (`Codec::Tally`).
    Tally,
}

/// Marks an operation that saves or restores the owners' residuals for a checkpoint. It moves those
/// residuals, in place of a tensor, between the owners and the first host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Transfer {
    /// The owners send their residuals to the first host, to be saved in a checkpoint.
    Recall = 1,
    /// The first host sends the owners their residuals from a checkpoint.
    Restore = 2,
}

/// A compression setting and its [`Usage`], in eight bytes. It is all zeros for no compression. Its
/// fields are bytes, so that its serialised size is fixed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct CodecTag {
    kind: u8,
    /// Bit fields, from the lowest bit: the [`Usage`] in two bits, the [`Transfer`] in two, and
    /// whether there is error feedback.
    flags: u8,
    /// A hash of the momentum and the seed. Ranks must agree on those, but owners need not know
    /// them.
    check: [u8; 2],
    parameter: [u8; 4],
}

const FEEDBACK: u8 = 1 << 4;

impl CodecTag {
    pub const NONE: Self = Self { kind: 0, flags: 0, check: [0; 2], parameter: [0; 4] };

    pub fn new(compression: Compression, usage: Usage) -> Self {
        let (kind, parameter) = match compression.codec {
            Codec::Exact | Codec::Tally { .. } => return Self::NONE,
            Codec::F16 => (1, 0.0),
            Codec::Bf16 => (2, 0.0),
            Codec::Int8 => (3, 0.0),
            Codec::OneBit => (4, 0.0),
            Codec::TwoBit { threshold } => (5, threshold),
            Codec::TopK { fraction } => (6, fraction),
            Codec::RandomK { fraction } => (7, fraction),
            Codec::Dithering { levels } => (8, levels.into()),
            Codec::Natural { levels } => (9, levels.into()),
        };
        let check = xxh3_64_with_seed(&compression.momentum.abs().to_le_bytes(), compression.seed);
        Self {
            kind,
            flags: usage as u8 | if compression.has_feedback { FEEDBACK } else { 0 },
            check: (check as u16).to_le_bytes(),
            parameter: parameter.to_le_bytes(),
        }
    }

    pub fn with_transfer(self, transfer: Transfer) -> Self {
        Self { flags: self.flags | (transfer as u8) << 2, ..self }
    }

    pub fn encode(self) -> u64 {
        bytemuck::cast(self)
    }

    /// Reads a tag from the network. Returns `None` if it describes no valid setting.
    pub fn decode(word: u64) -> Option<Self> {
        let codec_tag: Self = bytemuck::cast(word);
        let is_sound = || {
            let is_two_bit = matches!(codec_tag.codec(), Codec::TwoBit { .. });
            codec_tag.codec() != Codec::Exact
                && codec_tag.setting().check().is_ok()
                && (codec_tag.usage() != Usage::Tally || is_two_bit)
        };
        (word == 0 || is_sound()).then_some(codec_tag)
    }

    /// The codec that the user asked for, whether or not this tensor uses it.
    pub fn codec(self) -> Codec {
        let parameter = f32::from_le_bytes(self.parameter);
        match self.kind {
            1 => Codec::F16,
            2 => Codec::Bf16,
            3 => Codec::Int8,
            4 => Codec::OneBit,
            5 => Codec::TwoBit { threshold: parameter },
            6 => Codec::TopK { fraction: parameter },
            7 => Codec::RandomK { fraction: parameter },
            8 => Codec::Dithering { levels: parameter as u8 },
            9 => Codec::Natural { levels: parameter as u8 },
            _ => Codec::Exact,
        }
    }

    pub fn usage(self) -> Usage {
        [Usage::Idle, Usage::Momentum, Usage::Wire, Usage::Tally][usize::from(self.flags & 3)]
    }

    /// Whether the operation's chunks pass through a `Compressor`, which encodes them or at least
    /// applies the momentum. Such chunks go to their owners even in a job of one host.
    #[inline]
    pub fn is_active(self) -> bool {
        self.usage() != Usage::Idle
    }

    /// Whether owners may also compress the results that they send back.
    pub fn shrinks_pulls(self) -> bool {
        self.usage() == Usage::Wire && self.codec().shrinks_pulls()
    }

    pub fn transfer(self) -> Option<Transfer> {
        [Transfer::Recall, Transfer::Restore].into_iter().find(|&t| t as u8 == self.flags >> 2 & 3)
    }

    pub fn has_feedback(self) -> bool {
        self.flags & FEEDBACK != 0
    }

    /// Rebuilds the user's compression setting, except for its momentum and seed.
    pub fn setting(self) -> Compression {
        Compression::of(self.codec()).error_feedback(self.has_feedback())
    }
}

impl fmt::Display for CodecTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::NONE {
            f.write_str("no compression")
        } else {
            write!(f, "the compression {}", self.setting())
        }
    }
}
