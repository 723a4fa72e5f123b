//! What an owner must know, besides the data, to act on a stored value. It travels with the push, so
//! a change applies at that very update.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::compute::optim::{Formulas, Optimizer, Rates, Recipe};
use crate::error::ErrorKind;
use crate::log::Text;
use crate::plan::MemberId;
use crate::wire::fault::Fault;

pub(crate) const UPDATE_CONFIG_BYTES_MAX: usize = 4096;

/// One of the things that an owner keeps for each element, in the size of the value's own elements.
/// For a value of 16 bits the others are f32, and so each is two planes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Plane {
    Value,
    Master {
        half: u8,
    },
    Moment {
        index: u8,
        half: u8,
    },
    /// No plane, but one i64: the number of updates.
    Updates,
}

/// Where a rank stands, for a bound on staleness.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tick {
    /// Counts start anew in each period, and no one waits for a rank that is in a later one.
    pub period: u64,
    /// Which of this period's pushes of the key the rank is about to make, from 1; or zero.
    pub count: u64,
    pub staleness: u64,
}

/// An owner clears a value's optimizer state when the `generation` changes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum UpdateKind {
    Update {
        generation: u64,
        rates: Rates,
    },
    /// `updates` is for a load of the value.
    Transfer {
        generation: u64,
        plane: Plane,
        updates: i64,
    },
    Clock(Tick),
}

pub(crate) struct UpdateConfig {
    /// Without one, an update assigns.
    pub optimizer: Option<Optimizer>,
    pub clause: UpdateKind,
    pub encoded: Vec<u8>,
}

impl UpdateConfig {
    pub fn new(optimizer: Option<Optimizer>, clause: UpdateKind) -> Arc<Self> {
        let plain = (optimizer.as_ref().map(Optimizer::recipe), clause);
        let encoded = postcard::to_stdvec(&plain).expect("terms hold only plain data");
        Arc::new(Self { optimizer, clause, encoded })
    }

    /// For a signature.
    pub fn check(&self) -> u32 {
        xxh3_64(&self.encoded) as u32
    }

    pub fn decode(from: MemberId, bytes: &[u8], formulas: &Formulas) -> Result<Arc<Self>, Fault> {
        let (recipe, clause): (Option<Recipe>, _) = postcard::from_bytes(bytes)
            .map_err(|_| Fault::protocol_violation(from, "garbled terms"))?;
        let unknown = |recipe: &Recipe| Fault::Failed {
            kind: ErrorKind::Config,
            what: format!(
                "does not know the optimizer '{}'; a server runs a Formula only if it is started \
                 from your own program, with Config::formula",
                Text(&recipe.family)
            ),
        };
        let find = |recipe: Recipe| recipe.optimizer(formulas).ok_or_else(|| unknown(&recipe));
        Ok(Arc::new(Self {
            optimizer: recipe.map(find).transpose()?,
            clause,
            encoded: bytes.into(),
        }))
    }
}
