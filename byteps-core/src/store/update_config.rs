//! What an owner must know, besides the data, to act on a stored value. These settings travel with
//! a push, so a changed setting applies to that very push.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::compute::optim::{Formulas, Optimizer, Rates, Recipe};
use crate::error::ErrorKind;
use crate::log::Text;
use crate::plan::MemberId;
use crate::wire::fault::Fault;

pub(crate) const UPDATE_CONFIG_BYTES_MAX: usize = 4096;

/// Which of a stored value's arrays a load or a save moves: the value, its f32 master copy, one of
/// the optimizer's moments, or its count of updates.
///
/// What is moved must have the value's element size. A 16-bit value's master copy and moments are
/// f32, so each moves in two steps: `half` is 0 for the low 16 bits of every element, and 1 for the
/// high ones.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum StoredPiece {
    Value,
    Master {
        half: u8,
    },
    Moment {
        index: u8,
        half: u8,
    },
    /// The number of updates, which is one i64 and not an array.
    Updates,
}

/// A rank's announcement to an owner that it is about to push, with its count of pushes. The owner
/// uses these to hold back ranks that are too far ahead of the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PushCount {
    /// The number of the period in which `count` was counted. A rank begins a later period, and
    /// counts its pushes from zero again, when it stops pushing, as at a barrier. No rank waits for
    /// a rank that is in a later period.
    pub period: u64,
    /// The number, from 1, of the push that the rank is about to make under this name in this
    /// `period`. It is zero if the rank only announces a new period.
    pub count: u64,
    /// By how many pushes this rank may be ahead of the slowest.
    pub staleness: u64,
}

/// The settings of a request on a stored value, for each kind of request. An owner clears a value's
/// optimizer state when the `generation` number changes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum UpdateKind {
    /// For a push, which updates the value.
    Update { generation: u64, rates: Rates },
    /// For a request that sets (loads) or fetches (saves) the array `piece`. A load of the value
    /// itself also sets the optimizer's count of updates to `updates`.
    Transfer { generation: u64, piece: StoredPiece, updates: i64 },
    /// For a rank's announcement of its count of pushes, under a bound on staleness.
    Clock(PushCount),
}

/// What an owner needs, besides the data, to serve a request on a stored value: the optimizer, and
/// settings such as the learning rate.
pub(crate) struct UpdateConfig {
    /// The optimizer that applies pushes. Without one, an update replaces the value by what was
    /// pushed.
    pub optimizer: Option<Optimizer>,
    pub kind: UpdateKind,
    /// `optimizer` and `kind`, serialised for sending to the owners.
    pub encoded: Vec<u8>,
}

impl UpdateConfig {
    pub fn new(optimizer: Option<Optimizer>, kind: UpdateKind) -> Arc<Self> {
        let plain = (optimizer.as_ref().map(Optimizer::recipe), kind);
        let encoded = postcard::to_stdvec(&plain).expect("an update config is plain data");
        Arc::new(Self { optimizer, kind, encoded })
    }

    /// A hash of this config. It goes into an operation's signature, so that ranks with different
    /// configs get a mismatch.
    pub fn check(&self) -> u32 {
        xxh3_64(&self.encoded) as u32
    }

    /// Decodes a config that `from` has sent. A custom optimizer is looked up in `formulas`.
    pub fn decode(from: MemberId, bytes: &[u8], formulas: &Formulas) -> Result<Arc<Self>, Fault> {
        let (recipe, kind): (Option<Recipe>, _) = postcard::from_bytes(bytes)
            .map_err(|_| Fault::protocol_violation(from, "a malformed update config"))?;
        let unknown = |recipe: &Recipe| Fault::Failed {
            kind: ErrorKind::Config,
            what: format!(
                "does not know the optimizer '{}'; a server runs a Formula only if it is started \
                 from your own program, with Config::formula",
                Text(&recipe.family)
            ),
        };
        let find = |recipe: Recipe| recipe.optimizer(formulas).ok_or_else(|| unknown(&recipe));
        Ok(Arc::new(Self { optimizer: recipe.map(find).transpose()?, kind, encoded: bytes.into() }))
    }
}
