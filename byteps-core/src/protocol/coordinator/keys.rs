//! The names that the job has declared.

use std::collections::HashMap;

use crate::plan::{Name, TENSOR_BYTES_MAX};
use crate::protocol::control::Declaration;

/// Even an empty tensor costs a frame, so it takes up some of the stream.
const TENSOR_BYTES_MIN: u64 = 64;

#[derive(Default)]
pub(super) struct Keys {
    declared: HashMap<Name, Declaration>,
    /// The length of all declared tensors, laid end to end.
    stream_bytes: u64,
}

impl Keys {
    /// A name keeps its first placement even if its size changes, so that ranks which disagree
    /// about the size still meet at the owner of part 0.
    pub fn declare(&mut self, (name, bytes): (Name, u64), chunk_bytes: usize) -> Declaration {
        let key = self.declared.len() as u32;
        *self.declared.entry(name).or_insert_with(|| {
            let position = self.stream_bytes / chunk_bytes as u64;
            let bytes = bytes.clamp(TENSOR_BYTES_MIN, TENSOR_BYTES_MAX);
            self.stream_bytes = self.stream_bytes.wrapping_add(bytes);
            Declaration { key, position }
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
