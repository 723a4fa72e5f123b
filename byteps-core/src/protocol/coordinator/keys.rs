//! The names that the job has declared.

use std::collections::HashMap;

use crate::plan::{Name, Stream};
use crate::protocol::control::Declaration;

#[derive(Default)]
pub(super) struct Keys {
    declared: HashMap<Name, Declaration>,
    stream: Stream,
}

impl Keys {
    /// A name keeps its first placement even if its size changes, so that ranks which disagree
    /// about the size still meet at the owner of part 0.
    pub fn declare(&mut self, (name, bytes): (Name, u64), chunk_bytes: usize) -> Declaration {
        let key = self.declared.len() as u32;
        *self.declared.entry(name).or_insert_with(|| Declaration {
            key,
            position: self.stream.append(bytes, chunk_bytes),
        })
    }

    /// For a message. It searches, since a job needs it once.
    pub fn describe(&self, key: u32) -> String {
        match self.declared.iter().find(|(_, declaration)| declaration.key == key) {
            Some((name, _)) if name.name.is_empty() => format!("\"{name}\""),
            Some((name, _)) => format!("tensor \"{name}\""),
            None => format!("the undeclared key {key}"),
        }
    }
}
