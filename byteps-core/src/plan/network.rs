//! Which links start-up measures, and what follows from their speeds.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{MemberId, Roster};

/// A link with at least this round trip is *long*: it leaves the site, and may lose packets by chance.
pub const LONG_ROUND_TRIP: Duration = Duration::from_millis(4);

/// A host is slow if its link carries less than this part of the fastest host's. A brief measurement cannot
/// tell smaller differences from noise.
const SLOW_FRACTION: f64 = 0.4;

/// Above this many bytes a second, a brief measurement times the processor more than the link.
const SLOW_RATE_MAX: f64 = 3e8;

/// The part of a slow host's measured rate that is counted on. Too many chunks there delay the whole job,
/// and too few cost little.
const SLOW_CAUTION: f64 = 0.75;

/// The measurement of the link from one member to a `peer`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Probe {
    pub peer: MemberId,
    pub link: LinkSpeed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LinkSpeed {
    pub bytes_per_second: f64,
    pub round_trip: Duration,
    /// Whether the link's congestion control keeps its rate when packets are lost by chance, as BBR does.
    pub tolerates_loss: bool,
}

impl LinkSpeed {
    pub fn is_long(self) -> bool {
        self.round_trip >= LONG_ROUND_TRIP
    }

    /// The bandwidth-delay product of a long link, and 0 for a short one.
    pub fn bytes_under_way(self) -> usize {
        let bytes = self.bytes_per_second * self.round_trip.as_secs_f64();
        if self.is_long() { bytes as usize } else { 0 }
    }

    /// The link that the job's settings must suit. It has the median rate and the longest round trip of the
    /// long links, or of all if none is long.
    pub fn of_job(probes: &[Vec<Probe>]) -> Self {
        let mut links = Vec::from_iter(probes.iter().flatten().map(|probe| probe.link));
        if links.iter().any(|link| link.is_long()) {
            links.retain(|link| link.is_long());
        }
        links.sort_by(|one, other| one.bytes_per_second.total_cmp(&other.bytes_per_second));
        Self {
            bytes_per_second: links.get(links.len() / 2).map_or(0.0, |link| link.bytes_per_second),
            round_trip: links.iter().map(|link| link.round_trip).max().unwrap_or_default(),
            tolerates_loss: links.iter().all(|link| link.tolerates_loss),
        }
    }
}

impl Roster {
    /// The first member of each host: the workers', and then the servers'.
    fn leaders(&self) -> Vec<MemberId> {
        self.worker_hosts.iter().chain(&self.server_hosts).map(|host| host[0]).collect()
    }

    /// Lists the links that start-up measures, each with its lower member first. Every host has two where
    /// that is possible, so that a slow host can be told from its partners. Members take theirs in this
    /// order, in which many can run at once.
    pub fn links_to_measure(&self) -> Vec<[MemberId; 2]> {
        let (leaders, workers) = (self.leaders(), self.worker_hosts.len());
        let mut hosts = Vec::new();
        for shift in 0..2 {
            hosts.extend(
                (workers..leaders.len()).map(|server| [(server + shift) % workers, server]),
            );
        }
        if self.do_ranks_own() && workers > 1 {
            let ring = (0..workers).step_by(2).chain((1..workers).step_by(2));
            let ring = ring.take(if workers == 2 { 1 } else { workers });
            hosts.extend(ring.map(|at| if at + 1 < workers { [at, at + 1] } else { [0, at] }));
        }
        hosts.into_iter().map(|pair| pair.map(|host| leaders[host])).collect()
    }

    /// Returns each host's rate as a part of the fastest one's, given each member's `probes`, or `None` if
    /// no host is slow.
    pub fn unequal_rates(&self, probes: &[Vec<Probe>]) -> Option<Vec<f64>> {
        let mut by_member = vec![0.0_f64; probes.len()];
        for (member, own) in probes.iter().enumerate() {
            for probe in own {
                for end in [member, probe.peer] {
                    let rate = by_member.get_mut(end)?;
                    *rate = rate.max(probe.link.bytes_per_second);
                }
            }
        }
        let rates = self.leaders().into_iter().map(|leader| by_member.get(leader).copied());
        let rates = rates.collect::<Option<Vec<_>>>()?;
        let fastest = rates.iter().copied().fold(0.0, f64::max);
        let is_slow = |rate: f64| rate > 0.0 && rate < SLOW_RATE_MAX.min(SLOW_FRACTION * fastest);
        let relative =
            |&rate: &f64| if is_slow(rate) { SLOW_CAUTION * rate / fastest } else { 1.0 };
        rates.iter().any(|&rate| is_slow(rate)).then(|| rates.iter().map(relative).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The probes of a job with one member on each host, whose links have these rates.
    fn probes(roster: &Roster, rates: &[f64]) -> Vec<Vec<Probe>> {
        let mut probes = vec![Vec::new(); rates.len()];
        for [lower, peer] in roster.links_to_measure() {
            assert!(lower < peer && roster.peers(lower).contains(&peer));
            let bytes_per_second = rates[lower].min(rates[peer]);
            probes[lower]
                .push(Probe { peer, link: LinkSpeed { bytes_per_second, ..Default::default() } });
        }
        probes
    }

    #[test]
    fn one_slow_host_is_found_wherever_it_is() {
        for (workers, servers) in (3..7).flat_map(|workers| (0..8).map(move |k| (workers, k))) {
            let hosts = workers + servers;
            let roster = Roster::new(workers, &Vec::from_iter(0..hosts));
            assert_eq!(roster.unequal_rates(&probes(&roster, &vec![5e7; hosts])), None);
            for slow in 0..hosts {
                let rates = Vec::from_iter((0..hosts).map(|at| if at == slow { 5e6 } else { 5e7 }));
                let found = roster.unequal_rates(&probes(&roster, &rates)).unwrap();
                assert!((0..hosts).all(|at| (found[at] < 0.1) == (at == slow)), "{found:?}");
            }
        }
    }
}
