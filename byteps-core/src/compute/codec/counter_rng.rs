//! A counter-based random number generator: each number is a hash of an element's position. It has
//! no state and no order, so every process draws the same numbers, on any instruction set.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The random numbers for encoding one block of elements in one round.
#[derive(Clone, Copy)]
pub(super) struct CounterRng {
    common: u32,
    own: u32,
    /// Whether random-k scales up the elements that it draws, to make up for the elements that were
    /// not drawn.
    pub extrapolates: bool,
}

impl CounterRng {
    /// Seeds the generator for the block of elements whose first element has index `start` in the
    /// tensor.
    pub fn new(nonce: u64, start: usize, sender: u32, extrapolates: bool) -> Self {
        let hash = xxh3_64_with_seed(&start.to_le_bytes(), nonce);
        Self { common: hash as u32, own: draw((hash >> 32) as u32, sender), extrapolates }
    }

    /// Returns the random number at `index` that all senders share.
    #[inline(always)]
    pub fn common(self, index: u32) -> u32 {
        draw(self.common, index)
    }

    /// Returns the random number at `index` that belongs to this sender alone.
    #[inline(always)]
    pub fn own(self, index: u32) -> u32 {
        draw(self.own, index)
    }
}

/// Hashes `index` under `key`, by passing a Weyl sequence through MurmurHash3's finaliser.
#[inline(always)]
fn draw(key: u32, index: u32) -> u32 {
    let bits = key.wrapping_add(index.wrapping_mul(0x9e37_79b9));
    let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}
