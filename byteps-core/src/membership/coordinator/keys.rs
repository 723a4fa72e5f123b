//! The coordinator's registry of tensor names. It gives each name a number, and a position (an
//! offset into all tensors, laid end to end) that decides which members own the tensor's chunks.

use std::collections::HashMap;
use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::plan::{NAMES_MAX, Name, TensorStream};
use crate::wire::control::Declaration;

#[derive(Default)]
pub(super) struct KeyRegistry {
    declared: HashMap<Arc<Name>, Declaration>,
    /// The tensor names that ranks have used, indexed by the number that each name was given.
    names: Vec<Arc<Name>>,
    stream: TensorStream,
}

impl KeyRegistry {
    /// Returns the number of the tensor `name`, and its position: its offset into all tensors laid
    /// end to end, which decides the owners of its chunks. Both are assigned at the name's first
    /// use.
    ///
    /// A name keeps its first position even if its size changes, so that ranks which disagree about
    /// the size still send chunk 0 to the same owner, which then finds the mismatch.
    pub fn declare(&mut self, name: Name, bytes: u64, chunk_bytes: usize) -> Result<Declaration> {
        if let Some(&known) = self.declared.get(&name) {
            return Ok(known);
        }
        if self.names.len() == NAMES_MAX {
            let message = format_args!(
                "the ranks have used over {NAMES_MAX} names, which is the limit; reuse them"
            );
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        let key = self.names.len() as u32;
        let name = Arc::new(name);
        let declaration = Declaration { key, position: self.stream.append(bytes, chunk_bytes) };
        self.declared.insert(name.clone(), declaration);
        self.names.push(name);
        Ok(declaration)
    }

    pub fn name(&self, key: u32) -> Option<&Name> {
        self.names.get(key as usize).map(Arc::as_ref)
    }

    /// Describes the tensor whose name has the number `key`, for an error or a warning.
    pub fn describe(&self, key: u32) -> String {
        match self.name(key) {
            Some(name) if name.name.is_empty() => format!("\"{name}\""),
            Some(name) => format!("tensor \"{name}\""),
            None => format!("the undeclared key {key}"),
        }
    }
}
