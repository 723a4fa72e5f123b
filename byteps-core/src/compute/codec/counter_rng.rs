//! Random numbers that are a hash of an element's place. They need no state and no order, so any
//! process draws the same, on any instruction set.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Those of one block in one round.
#[derive(Clone, Copy)]
pub(super) struct CounterRng {
    common: u32,
    own: u32,
    /// Whether a sample is scaled up to stand for the elements that were not drawn.
    pub extrapolates: bool,
}

impl CounterRng {
    /// `start` is the block's first element in the tensor.
    pub fn new(nonce: u64, start: usize, sender: u32, extrapolates: bool) -> Self {
        let hash = xxh3_64_with_seed(&start.to_le_bytes(), nonce);
        Self { common: hash as u32, own: draw((hash >> 32) as u32, sender), extrapolates }
    }

    /// The same for all senders.
    #[inline(always)]
    pub fn common(self, index: u32) -> u32 {
        draw(self.common, index)
    }

    #[inline(always)]
    pub fn own(self, index: u32) -> u32 {
        draw(self.own, index)
    }
}

/// A Weyl sequence through MurmurHash3's finaliser.
#[inline(always)]
fn draw(key: u32, index: u32) -> u32 {
    let bits = key.wrapping_add(index.wrapping_mul(0x9e37_79b9));
    let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}
