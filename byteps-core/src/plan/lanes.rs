//! Lanes: the threads between which a member splits its chunks, each with connections of its own.

use super::placement::gcd;
use super::{LinkSpeed, MemberId, Roster};

pub(crate) const LANES_MAX: usize = 64;

/// The rate that a single lane can surely carry, in bytes a second. A slower link gets only one
/// lane.
const LANE_RATE_MIN: f64 = 5e8;

/// A rank that shares its host with other ranks gets no more lanes than keep its connections below
/// about this many. Each lane has one to every peer.
const CONNECTIONS_MAX: usize = 256;

/// How many bytes one connection can surely keep under way on a lossy link. That is a quarter of the most
/// that Linux gives a socket's send buffer by default, since a lost packet holds the buffer up.
const BYTES_UNDER_WAY_PER_LANE: usize = 1 << 20;

/// The most lanes that a long link asks for.
const LONG_LINK_LANES_MAX: usize = 8;

/// One lane of one member, which is what a connection leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Peer {
    pub member: MemberId,
    pub lane: usize,
}

impl Roster {
    /// How many lanes suit a member that has `cores` to itself, and such a `link`.
    pub fn lanes_for(&self, member: MemberId, cores: usize, link: LinkSpeed) -> usize {
        let for_rate = self.lanes_for_rate(member, cores, link.bytes_per_second);
        for_rate.max(if link.is_long() { self.lanes_for_long_link(member, link) } else { 1 })
    }

    /// How many connections to each peer fill a long link. If a lost packet halves a connection's rate,
    /// then more of them lose less.
    fn lanes_for_long_link(&self, member: MemberId, link: LinkSpeed) -> usize {
        let wanted = match link.tolerates_loss {
            true => link.bytes_under_way().div_ceil(BYTES_UNDER_WAY_PER_LANE),
            false => LONG_LINK_LANES_MAX,
        };
        wanted.min(LONG_LINK_LANES_MAX).min(CONNECTIONS_MAX / self.peers(member).len().max(1))
    }

    /// How many threads keep up with `rate` bytes a second. A rank leaves most cores to training.
    fn lanes_for_rate(&self, member: MemberId, cores: usize, rate: f64) -> usize {
        let for_rank = (cores / 4).clamp(1, 4);
        match self.neighbours(member).len() {
            _ if rate < LANE_RATE_MIN => 1,
            0 => cores.clamp(1, 8),
            1 => for_rank,
            _ => for_rank.min(CONNECTIONS_MAX / self.peers(member).len().max(1)).max(1),
        }
    }
}

impl Peer {
    /// Lists the lanes of the members `others` that this lane exchanges chunks with, given every
    /// member's number of lanes. Both ends choose a chunk's lane as one shared number modulo their
    /// own count of lanes. So two lanes exchange chunks exactly when their indices are equal modulo
    /// the gcd of those counts.
    pub fn peer_lanes(self, others: &[MemberId], lanes: &[usize]) -> Vec<Peer> {
        let of_member = |&member: &MemberId| {
            let step = gcd(lanes[self.member], lanes[member]);
            (self.lane % step..lanes[member]).step_by(step).map(move |lane| Peer { member, lane })
        };
        others.iter().flat_map(of_member).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_with_cores_to_spare_on_fast_links_get_more_lanes() {
        let roster = Roster::new(3, &[0, 0, 2, 3]);
        let lanes =
            |cores, rate| [0, 2, 3].map(|member| roster.lanes_for_rate(member, cores, rate));
        assert_eq!(lanes(64, 1e10), [4, 4, 8]);
        assert_eq!(lanes(2, 1e10), [1, 1, 2]);
        assert_eq!(lanes(0, 1e10), [1, 1, 1]);
        assert_eq!(lanes(64, 1.25e8), [1, 1, 1]);
    }
}
