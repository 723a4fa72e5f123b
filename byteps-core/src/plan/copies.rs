//! Who owns the two copies of an asynchronous stored value, in a job that survives losses.
//!
//! Only ranks own them, since only ranks can hand chunks on to the next view. A chunk's copies lie on two
//! hosts, or in a job of one host in two processes.

use super::{MemberId, Roster, Rule};

/// One of the two copies of a value. It travels as the `check` of a one-sided `Rule::Store`, which is 0 for
/// a value without copies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CopyId(u32);

const IS_COPY: u32 = 1;
const IS_SECOND: u32 = 2;
const FLAG_BITS: u32 = 2;

impl CopyId {
    /// The first copy of a value. The hash of its name chooses the owner of chunk 0.
    pub fn first(name_hash: u64) -> Self {
        Self((name_hash as u32) << FLAG_BITS | IS_COPY)
    }

    /// The second copy of the same value. A job of one rank has none.
    pub fn second(self, roster: &Roster) -> Option<Self> {
        (roster.ranks > 1).then_some(Self(self.0 | IS_SECOND))
    }

    /// The copy that an operation works on, if it works on one.
    pub fn of(rule: Rule) -> Option<Self> {
        match rule {
            Rule::Store { action, check } if action.is_one_sided() && check & IS_COPY != 0 => {
                Some(Self(check))
            }
            _ => None,
        }
    }

    /// 0 for the first copy, and 1 for the second.
    pub fn index(self) -> usize {
        usize::from(self.0 & IS_SECOND != 0)
    }

    pub fn encode(self) -> u32 {
        self.0
    }

    /// The rank that owns chunk `part` of this copy.
    pub fn owner(self, roster: &Roster, part: usize) -> MemberId {
        let position = (self.0 >> FLAG_BITS) as usize + part;
        let first = position % roster.ranks;
        if self.index() == 0 {
            first
        } else if roster.worker_hosts.len() > 1 {
            let turn = position / roster.ranks + first;
            roster.place_apart_from(first, turn as u64).owner
        } else {
            (first + 1) % roster.ranks
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_one_host_or_process_has_both_copies_of_a_chunk() {
        for leaders in [&[0, 0][..], &[0, 0, 0], &[0, 1], &[0, 0, 0, 3], &[0, 0, 2, 2, 4, 4, 4]] {
            let roster = Roster::new(leaders.len(), leaders);
            for part in 0..100 {
                let first = CopyId::first(u64::MAX - 7);
                let owners =
                    [first, first.second(&roster).unwrap()].map(|copy| copy.owner(&roster, part));
                assert_ne!(owners[0], owners[1]);
                let is_one_host = roster.host_of(owners[0]) == roster.host_of(owners[1]);
                assert_eq!(is_one_host, roster.worker_hosts.len() == 1, "{leaders:?}");
            }
        }
    }
}
