//! The names that one namespace has used.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::engine::NameEntry;
use crate::error::Result;

#[derive(Default)]
pub(super) struct NameTable {
    /// In order of first use.
    all: Vec<Arc<NameEntry>>,
    places: FxHashMap<Box<str>, usize>,
    /// Training repeats its order, and a right guess spares a large table's cache misses.
    likely_next: usize,
}

impl NameTable {
    pub fn find(
        &mut self,
        name: &str,
        new: impl FnOnce() -> Result<NameEntry>,
    ) -> Result<Arc<NameEntry>> {
        let is_next = self.all.get(self.likely_next).is_some_and(|next| next.name.name == name);
        let known = if is_next { Some(self.likely_next) } else { self.places.get(name).copied() };
        if known.is_none() {
            self.all.push(Arc::new(new()?));
            self.places.insert(name.into(), self.all.len() - 1);
        }
        let place = known.unwrap_or(self.all.len() - 1);
        self.likely_next = place + 1;
        Ok(self.all[place].clone())
    }
}
