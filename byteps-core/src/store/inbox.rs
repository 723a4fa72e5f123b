//! The sparse rows that ranks have sent to this one, for a value of which every rank has a copy.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use crate::lock;
use crate::plan::MemberId;
use crate::tensor::values::OwnedValues;

/// The messages by the number of their value's name and by their sender, oldest first.
type Messages = HashMap<(u32, MemberId), VecDeque<OwnedValues>>;

/// Sparse-row messages that a lane has received, until the rank applies them. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct RowInbox(Arc<Mutex<Messages>>);

impl RowInbox {
    pub fn add(&self, declared: u32, from: MemberId, message: OwnedValues) {
        lock(&self.0).entry((declared, from)).or_default().push_back(message);
    }

    /// Takes the oldest message of each of the `ranks` for the value `declared`, in the order of the ranks.
    pub fn take_round(&self, declared: u32, ranks: usize) -> Vec<OwnedValues> {
        let mut messages = lock(&self.0);
        (0..ranks).filter_map(|rank| messages.get_mut(&(declared, rank))?.pop_front()).collect()
    }
}
