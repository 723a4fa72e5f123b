//! The owner's side of the bound on staleness. The owner of a name's first chunk hears of every push
//! that is about to be made, and keeps a rank waiting while another is too far behind.

use rustc_hash::FxHashMap;

use super::update_config::PushCount;
use crate::plan::MemberId;

/// The staleness clocks of all names. `T` is what the owner needs in order to answer a waiting rank.
pub(crate) struct Clocks<T> {
    ranks: usize,
    by_key: FxHashMap<u32, Clock<T>>,
}

/// The staleness clock of one name.
struct Clock<T> {
    /// Each rank's latest period and count of pushes. The pairs compare by period first.
    progress: Vec<(u64, u64)>,
    /// The announcements that have not been answered yet.
    waiting: Vec<(PushCount, T)>,
}

impl<T> Clocks<T> {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, by_key: FxHashMap::default() }
    }

    /// Records a rank's announcement, and returns all the requests that may now go on. They need not
    /// include this one.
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
