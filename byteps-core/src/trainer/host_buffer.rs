//! The CPU memory of a gradient, or of one part of an optimizer's state.

use rustix::process::{Resource, getrlimit};

use crate::state::Shard;
use crate::tensor::values::{Layout, OwnedValues, Values};
use crate::{Memory, Result, Runtime, SharedBuffer, Tensor};

/// The smallest gradient that gets a shared buffer, which takes whole pages and a mapping of its
/// own. A smaller one is quickly copied.
const SHARED_BYTES_MIN: usize = 16 << 10;

/// Elements in CPU memory that the trainer owns.
pub(super) enum HostBuffer {
    Private(OwnedValues),
    /// Memory that the host's other ranks or an RDMA adapter can reach, so that a collective needs no staging copy.
    Shared(Layout, SharedBuffer<u8>),
}

impl HostBuffer {
    /// Allocates zeros that only this rank uses.
    pub fn private(layout: Layout) -> Result<Self> {
        OwnedValues::zeros(layout).map(Self::Private)
    }

    /// Allocates zeros for use in collectives. They are shared if that spares copies, unless a limit
    /// such as `ulimit -f` forbids it. Nor are they under any `ulimit -v`, because a rank maps its
    /// neighbours' buffers too, and a failure to do that ends the job.
    pub fn for_collectives(bps: &Runtime, layout: Layout) -> Result<Self> {
        if bps.gains_from_shared_buffers()
            && layout.bytes() >= SHARED_BYTES_MIN
            && getrlimit(Resource::As).current.is_none()
            && let Ok(buffer) = bps.shared(layout.bytes())
        {
            return Ok(Self::Shared(layout, buffer));
        }
        Self::private(layout)
    }

    pub fn as_values(&self) -> Values<'_> {
        match self {
            Self::Private(values) => values.as_values(),
            Self::Shared(layout, buffer) => Values::of_bytes(layout.dtype, buffer),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        self.as_values().as_bytes()
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Private(values) => values.bytes_mut(),
            Self::Shared(_, buffer) => buffer,
        }
    }

    /// Lends the memory of each of the `shards`, which must cover the buffer in order.
    pub fn shard_memories(&mut self, shards: &[Shard]) -> Vec<Memory<'_>> {
        let dtype = self.as_values().dtype();
        let mut rest = self.bytes_mut();
        let lend = |shard: &Shard| {
            let bytes;
            (bytes, rest) = std::mem::take(&mut rest).split_at_mut(shard.bytes(dtype.size()).len());
            // SAFETY: the bytes are the shard's aligned elements of `dtype`. No other shard has them,
            // and the result borrows `self`.
            unsafe { Memory::raw(bytes.as_mut_ptr(), shard.elements.len(), dtype) }
        };
        shards.iter().map(lend).collect()
    }
}

impl Tensor for HostBuffer {
    fn memory(&mut self) -> Result<Memory<'_>> {
        let Layout { dtype, len } = self.as_values().layout();
        // SAFETY: the bytes are `len` aligned elements of `dtype`, and the result borrows `self`.
        Ok(unsafe { Memory::raw(self.bytes_mut().as_mut_ptr(), len, dtype) })
    }
}
