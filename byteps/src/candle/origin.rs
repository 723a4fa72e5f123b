//! Notices a layer that is made after its trainer, which would otherwise go untrained in silence.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use candle_nn::VarMap;

/// The map from which a trainer took its variables.
#[derive(Clone)]
pub(super) struct Origin {
    map: VarMap,
    has_warned: Arc<AtomicBool>,
}

impl Origin {
    pub fn new(map: &VarMap) -> Self {
        Self { map: map.clone(), has_warned: Arc::default() }
    }

    /// Only a warning, and only one: the variable may be meant for another trainer.
    pub fn warn_if_grown(&self, taken: &HashMap<String, usize>) {
        // The caller may be holding the lock.
        let Ok(map) = self.map.data().try_lock() else { return };
        if map.len() <= taken.len() || self.has_warned.swap(true, Relaxed) {
            return;
        }
        let late = map.keys().filter(|name| !taken.contains_key(*name)).min().cloned();
        drop(map);
        crate::warn(format_args!(
            "variable {:?} was added to the VarMap after a trainer was built on it, so that trainer \
             neither trains it nor keeps it equal on all ranks; make all layers first",
            late.unwrap_or_default()
        ));
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("VarMap")
    }
}
