//! A counter-based random number generator: each number is a hash of an element's position. It has
//! no state and no order, so every process draws the same numbers, on any instruction set.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The random numbers with which random-k and dithering encode one block of consecutive elements in
/// one round.
#[derive(Clone, Copy)]
pub(super) struct CounterRng {
    common: u32,
    own: u32,
    /// Whether the random-k codec scales up the elements that it samples, to make up for the
    /// elements that it leaves out.
    pub extrapolates: bool,
}

impl CounterRng {
    /// Seeds the generator for the block of elements that begins at index `start` of the tensor.
    /// `nonce` is the round's seed, and `sender` is a number that differs between those who encode
    /// this block.
    pub fn new(nonce: u64, start: usize, sender: u32, extrapolates: bool) -> Self {
        let hash = xxh3_64_with_seed(&start.to_le_bytes(), nonce);
        Self { common: hash as u32, own: draw((hash >> 32) as u32, sender), extrapolates }
    }

    /// Returns random number `index` of the sequence that is the same for every encoder, on any
    /// host.
    #[inline(always)]
    pub fn common(self, index: u32) -> u32 {
        draw(self.common, index)
    }

    /// Returns random number `index` of the sequence that belongs to this encoder alone.
    #[inline(always)]
    pub fn own(self, index: u32) -> u32 {
        draw(self.own, index)
    }
}

/// Hashes `index` with `key` as the seed, by passing a Weyl sequence through MurmurHash3's
/// finaliser.
#[inline(always)]
fn draw(key: u32, index: u32) -> u32 {
    let bits = key.wrapping_add(index.wrapping_mul(0x9e37_79b9));
    let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}
