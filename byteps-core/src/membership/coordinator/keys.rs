//! The names that the job has declared.

use std::collections::HashMap;
use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::plan::{NAMES_MAX, Name, Stream};
use crate::wire::control::Declaration;

#[derive(Default)]
pub(super) struct Keys {
    declared: HashMap<Arc<Name>, Declaration>,
    /// By key.
    names: Vec<Arc<Name>>,
    stream: Stream,
}

impl Keys {
    /// A name keeps its first placement even if its size changes, so that ranks which disagree
    /// about the size still meet at the owner of part 0.
    pub fn declare(
        &mut self,
        (name, bytes): (Name, u64),
        chunk_bytes: usize,
    ) -> Result<Declaration> {
        if let Some(&known) = self.declared.get(&name) {
            return Ok(known);
        }
        if self.names.len() == NAMES_MAX {
            let message = format_args!(
                "the ranks have used over {NAMES_MAX} names, which is the limit; reuse them"
            );
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        let (key, name) = (self.names.len() as u32, Arc::new(name));
        let declaration = Declaration { key, position: self.stream.append(bytes, chunk_bytes) };
        self.declared.insert(name.clone(), declaration);
        self.names.push(name);
        Ok(declaration)
    }

    pub fn name(&self, key: u32) -> Option<&Name> {
        self.names.get(key as usize).map(Arc::as_ref)
    }

    /// For a message.
    pub fn describe(&self, key: u32) -> String {
        match self.name(key) {
            Some(name) if name.name.is_empty() => format!("\"{name}\""),
            Some(name) => format!("tensor \"{name}\""),
            None => format!("the undeclared key {key}"),
        }
    }
}
