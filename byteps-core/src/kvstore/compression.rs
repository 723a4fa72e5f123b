//! Sets the gradient compression of a `KVStore`.

use xxhash_rust::xxh3::xxh3_64;

use super::KVStore;
use super::agreement::StoreCall;
use crate::{Compression, Result};

impl KVStore {
    /// Why a job that survives losses refuses to compress asynchronous pushes.
    pub(crate) const ASYNC_COMPRESSION: &str =
        "compression on a dist_async store, whose two copies would get different pushes";

    /// Compresses later pushes of whole values, for all keys, and for the trainers that are built
    /// on the store afterwards. All workers must give the same compression. A change drops the
    /// error-feedback residuals.
    ///
    /// On a synchronous store, the owners' answer to a push is compressed too. That answer is the
    /// sum, or with an optimizer the change in the value. The stored value is always exactly what
    /// the workers get. Sparse rows are not compressed, and a push of integers is an error.
    ///
    /// [`Compression::two_bit`] works as in MXNet: each worker applies it to the sum of its
    /// devices' values, whatever the value's size and the number of hosts. With it, pulls are not
    /// compressed.
    ///
    /// # Errors
    ///
    /// [`Input`](crate::ErrorKind::Input) if the compression's settings are invalid, or the store is
    /// asynchronous and the job has a [policy for losses](crate::OnLoss).
    /// [`Mismatch`](crate::ErrorKind::Mismatch), which ends the job, if the workers give different
    /// compressions.
    pub fn set_gradient_compression(&self, compression: Compression) -> Result<()> {
        compression.check()?;
        if self.survives_losses() && self.is_async() && !compression.is_none() {
            return Err(self.runtime().on_loss().refusal(Self::ASYNC_COMPRESSION));
        }
        let hash = xxh3_64(compression.to_string().as_bytes());
        if !self.agree_on_setting(StoreCall::SetCompression, hash)? {
            let rank = self.rank();
            return Err(self.disagree(format_args!(
                "set different compressions; that of worker {rank} is {compression}"
            )));
        }
        let mut state = self.state()?;
        state.compression = compression;
        for key_state in state.keys.values_mut() {
            key_state.tensor.set_compression(compression);
        }
        Ok(())
    }

    pub(crate) fn compression(&self) -> Result<Compression> {
        Ok(self.state()?.compression)
    }
}
