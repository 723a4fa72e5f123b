//! A store's compression.

use xxhash_rust::xxh3::xxh3_64;

use super::KVStore;
use super::agreement::Call;
use crate::{Compression, Result};

impl KVStore {
    /// Compresses later pushes of whole values, for all keys, and for the trainers that are built on
    /// the store afterwards. All workers must give the same. A change drops the residuals.
    ///
    /// On a synchronous store, what a round gives back is compressed too: the sum, or with an optimizer
    /// its step. The stored value is always exactly what the workers get. Rows go as they are, and a
    /// push of integers is an error.
    ///
    /// [`Compression::two_bit`] is MXNet's: each worker applies it to the sum of its devices, whatever
    /// the size and the hosts, and pulls are not compressed.
    pub fn set_gradient_compression(&self, compression: Compression) -> Result<()> {
        compression.check()?;
        if !self.meet(Call::SetCompression, xxh3_64(compression.to_string().as_bytes()))?.detail {
            let rank = self.rank();
            return Err(self.disagree(format_args!(
                "set different compressions; that of worker {rank} is {compression}"
            )));
        }
        let mut state = self.state()?;
        state.compression = compression;
        for entry in state.entries.values_mut() {
            if std::mem::replace(&mut entry.stored_tensor.compression, compression) != compression {
                entry.stored_tensor.lease.forget();
            }
        }
        Ok(())
    }

    pub(crate) fn compression(&self) -> Result<Compression> {
        Ok(self.state()?.compression)
    }
}
