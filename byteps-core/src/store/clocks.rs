//! The owner's side of the bound on staleness, which limits how many pushes an asynchronous rank
//! may be ahead of the slowest. The owner of a name's first chunk hears of every push that is about
//! to be made, and keeps a rank waiting while another rank is too far behind.

use rustc_hash::FxHashMap;

use super::update_config::PushCount;
use crate::plan::MemberId;

/// Every rank's count of pushes under each name, by which an owner holds back ranks that are too
/// far ahead. `T` is what the owner needs in order to answer a waiting rank.
pub(crate) struct Clocks<T> {
    ranks: usize,
    by_key: FxHashMap<u32, Clock<T>>,
}

/// The ranks' counts of pushes under one name, and the ranks that wait for slower ones.
struct Clock<T> {
    /// How far each rank has got, as `(period, count)`: the rank has announced `count` pushes since
    /// it last restarted its count, and `period` grows with each restart. The pairs compare by
    /// period first.
    progress: Vec<(u64, u64)>,
    /// The requests to push that are held back until slower ranks catch up, each with its rank's
    /// count of pushes.
    waiting: Vec<(PushCount, T)>,
}

impl<T> Clocks<T> {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, by_key: FxHashMap::default() }
    }

    /// Records a rank's count of pushes under the name whose number is `declared`, and queues its
    /// `request` to push. Returns all the queued requests whose ranks are not too far ahead of the
    /// slowest, which need not include `request`.
    pub fn handle_push_count(
        &mut self,
        rank: MemberId,
        declared: u32,
        push_count: PushCount,
        request: T,
    ) -> Vec<T> {
        let new = || Clock { progress: vec![(0, 0); self.ranks], waiting: Vec::new() };
        let Clock { progress, waiting } = self.by_key.entry(declared).or_insert_with(new);
        progress[rank] = progress[rank].max((push_count.period, push_count.count));
        waiting.push((push_count, request));
        let slowest = progress.iter().copied().min().unwrap_or_default();
        let may_go_on = |(own, _): &mut (PushCount, T)| {
            own.count <= own.staleness || slowest >= (own.period, own.count - own.staleness)
        };
        waiting.extract_if(.., may_go_on).map(|(_, request)| request).collect()
    }
}
