//! Notices a layer that is made after its trainer, which would otherwise go untrained in silence.

use std::collections::HashSet;
use std::fmt;

use candle_core::TensorId;
use candle_nn::VarMap;

use super::Vars;
use crate::{Error, Result};

/// The map from which a trainer took its variables.
#[derive(Clone)]
pub(super) struct SourceMap {
    map: VarMap,
    taken: HashSet<TensorId>,
}

impl SourceMap {
    pub fn new(map: &VarMap, taken: &Vars) -> Self {
        Self { map: map.clone(), taken: taken.vars.iter().map(|(_, var)| var.id()).collect() }
    }

    /// Fails if the map has a variable that the trainer lacks, under a new name or an old one.
    pub fn check_for_new_variables(&self) -> Result<()> {
        // The caller may be holding the map's lock, and then the check is skipped.
        let Ok(map) = self.map.data().try_lock() else { return Ok(()) };
        let late = map.iter().filter(|(_, var)| !self.taken.contains(&var.id()));
        let Some(name) = late.map(|(name, _)| name).min() else { return Ok(()) };
        Err(Error::input(format_args!(
            "variable {name:?} was added to the VarMap after a trainer was built on it, so that \
             trainer would neither train it nor keep it equal on all ranks; make all layers before \
             the trainer, or give those that it should not train a VarMap of their own"
        )))
    }
}

impl fmt::Debug for SourceMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("VarMap")
    }
}
