//! Which ranks wait for which operations, and whether that is a deadlock. It is worked out from the
//! `Snapshot`s in which the members report their unfinished operations.

use std::collections::BTreeMap;

use crate::plan::MemberId;
use crate::wire::status::{CallerState, Need, Snapshot, Wait};

/// Which ranks wait for which operations. It is built from two successive reports (`Snapshot`s) of
/// every member, so that it also shows whether a member made progress in between.
pub(super) struct WaitGraph {
    /// The sorted numbers of the tensor names that the members were asked about. For each of these
    /// names, a snapshot in `second` says how many operations its member has submitted.
    pub keys: Vec<u32>,
    /// Each member's first report of what it waits for, or `None` if it sent none in time.
    pub first: Vec<Option<Snapshot>>,
    /// Each member's second report of what it waits for, or `None` if it sent none in time.
    pub second: Vec<Option<Snapshot>>,
    pub ranks: usize,
}

/// Identifies the operation of `wait`, so that different ranks' waits for one operation compare
/// equal.
fn match_key(wait: Wait) -> (u32, u64, Need) {
    (wait.declared, if wait.need == Need::AllRanks { wait.round } else { 0 }, wait.need)
}

/// Groups the ranks' waits by operation, oldest first. Each operation comes with the longest time
/// that any rank has waited for it, and with the waiting ranks.
fn group_by_operation(waits: impl Iterator<Item = (MemberId, Wait)>) -> Vec<(Wait, Vec<MemberId>)> {
    let mut by_match_key = BTreeMap::new();
    for (rank, wait) in waits {
        let (oldest, ranks) = by_match_key.entry(match_key(wait)).or_insert((wait, Vec::new()));
        oldest.age = oldest.age.max(wait.age);
        if ranks.last() != Some(&rank) {
            ranks.push(rank);
        }
    }
    let mut all: Vec<_> = by_match_key.into_values().collect();
    all.sort_by_key(|(wait, _)| std::cmp::Reverse(wait.age.as_secs()));
    all
}

impl WaitGraph {
    /// Lists each rank's second report of what it waits for, leaving out the ranks that sent none.
    fn answers(&self) -> impl Iterator<Item = (MemberId, &Snapshot)> {
        (0..self.ranks).filter_map(|rank| Some((rank, self.second[rank].as_ref()?)))
    }

    /// Every operation that a rank has reported as under way, with that rank.
    fn waits(&self) -> impl Iterator<Item = (MemberId, Wait)> {
        self.answers().flat_map(|(rank, answer)| {
            let blocked =
                if let CallerState::Blocked(wait) = answer.caller { Some(wait) } else { None };
            answer.waits.iter().copied().chain(blocked).map(move |wait| (rank, wait))
        })
    }

    /// Lists the operations that are under way, oldest first, each with the ranks that wait for it.
    pub fn operations(&self) -> Vec<(Wait, Vec<MemberId>)> {
        group_by_operation(self.waits())
    }

    /// Lists the ranks that wait for the same operation as `wait`.
    pub fn waiting_for(&self, wait: Wait) -> Vec<MemberId> {
        let same = self.waits().filter(|(_, other)| match_key(*other) == match_key(wait));
        group_by_operation(same).pop().map_or(Vec::new(), |(_, ranks)| ranks)
    }

    /// Lists the ranks that are known not to have submitted the collective operation that `wait`
    /// describes.
    pub fn missing(&self, wait: Wait) -> Vec<MemberId> {
        let at =
            self.keys.binary_search(&wait.declared).ok().filter(|_| wait.need == Need::AllRanks);
        let lacks = |answer: &Snapshot| Some(*answer.submitted.as_ref()?.get(at?)? <= wait.round);
        let lacking = self.answers().filter(|(_, answer)| lacks(answer) == Some(true));
        lacking.map(|(rank, _)| rank).collect()
    }

    /// Lists the members that did not answer in time when the coordinator last asked what they wait
    /// for.
    pub fn silent(&self) -> Vec<MemberId> {
        (0..self.second.len()).filter(|&member| self.second[member].is_none()).collect()
    }

    /// Detects a deadlock. If there is one, returns the operations that the ranks are blocked on,
    /// each with its blocked ranks. There is a deadlock if no member has made progress between its
    /// two snapshots, no bytes are in flight, and each of these operations needs a rank that is
    /// itself blocked.
    pub fn deadlock(&self) -> Option<Vec<(Wait, Vec<MemberId>)>> {
        let mut in_flight = 0_u64;
        let mut blocked = Vec::new();
        for (member, (first, second)) in self.first.iter().zip(&self.second).enumerate() {
            let (first, second) = first.as_ref().zip(second.as_ref())?;
            let totals = second.totals;
            in_flight =
                in_flight.wrapping_add(totals.sent_bytes).wrapping_sub(totals.received_bytes);
            match (first.caller, second.caller) {
                _ if first.totals != totals || second.submitted.is_none() => return None,
                _ if member >= self.ranks => {}
                (CallerState::Gone, CallerState::Gone) => {}
                (CallerState::Blocked(_), CallerState::Blocked(wait)) => {
                    blocked.push((member, wait))
                }
                _ => return None,
            }
        }
        let blocked_on = group_by_operation(blocked.into_iter());
        // If a rank has shut down without submitting the operation, the job is about to get a
        // verdict that says so, and this is no deadlock.
        let is_gone = |&rank: &MemberId| {
            self.second[rank].as_ref().is_some_and(|answer| answer.caller == CallerState::Gone)
        };
        let is_stuck = |&(wait, _): &(Wait, _)| {
            let missing = self.missing(wait);
            wait.need == Need::Pushes || !(missing.is_empty() || missing.iter().any(is_gone))
        };
        (in_flight == 0 && !blocked_on.is_empty() && blocked_on.iter().all(is_stuck))
            .then_some(blocked_on)
    }
}
