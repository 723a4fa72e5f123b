//! The bound on staleness: the owner of a name's first chunk hears of every push that is about to be
//! made, and keeps a rank waiting while another is too far behind.

use rustc_hash::FxHashMap;

use super::update_config::Tick;
use crate::plan::MemberId;

/// `T` is what the owner needs to answer.
pub(crate) struct Clocks<T> {
    ranks: usize,
    by_key: FxHashMap<u32, Clock<T>>,
}

struct Clock<T> {
    /// Each rank's period and count.
    standings: Vec<(u64, u64)>,
    waiting: Vec<(Tick, T)>,
}

impl<T> Clocks<T> {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, by_key: FxHashMap::default() }
    }

    /// Returns all that may now go on, which need not include `asker`.
    pub fn handle_tick(&mut self, rank: MemberId, declared: u32, tick: Tick, asker: T) -> Vec<T> {
        let new = || Clock { standings: vec![(0, 0); self.ranks], waiting: Vec::new() };
        let Clock { standings, waiting } = self.by_key.entry(declared).or_insert_with(new);
        standings[rank] = standings[rank].max((tick.period, tick.count));
        waiting.push((tick, asker));
        let slowest = standings.iter().copied().min().unwrap_or_default();
        let is_free = |(own, _): &mut (Tick, T)| {
            own.count <= own.staleness || slowest >= (own.period, own.count - own.staleness)
        };
        waiting.extract_if(.., is_free).map(|(_, asker)| asker).collect()
    }
}
