//! Who shares a host, and who carries and owns each chunk.
//!
//! With `n` worker hosts and `k` server hosts, the links are equally busy when each server host
//! owns `2(n−1)` chunks for every `n−k` that a worker host owns (BytePS, OSDI 2020). Tensors are
//! laid end to end in order of first use, and the chunks of that stream are assigned in those
//! proportions. So the owners' loads are even in bytes, and neighbouring small tensors have one
//! owner. If some hosts have slower links than others, `shares` gives the proportions.

use super::shares::UnequalShares;
use super::{MemberId, TENSOR_BYTES_MAX};

/// The fewest bytes that a tensor counts for when chunks are assigned to owners. Even an empty
/// tensor costs a network message.
const TENSOR_BYTES_MIN: u64 = 64;

/// All tensors, laid end to end in the order of their first use. A chunk's position in this stream
/// decides its owner, carriers and lanes.
#[derive(Default)]
pub(crate) struct TensorStream {
    bytes: u64,
}

impl TensorStream {
    /// Appends a tensor of `bytes`, and returns the position of its first chunk, counted in chunks
    /// from the start of the first tensor.
    pub fn append(&mut self, bytes: u64, chunk_bytes: usize) -> u64 {
        let position = self.bytes / chunk_bytes as u64;
        self.bytes = self.bytes.wrapping_add(bytes.clamp(TENSOR_BYTES_MIN, TENSOR_BYTES_MAX));
        position
    }
}

/// Which members share a host, and so where each chunk goes.
#[derive(Clone, Debug)]
pub(crate) struct Roster {
    pub ranks: usize,
    /// The ranks of each worker host, in order.
    pub worker_hosts: Vec<Vec<MemberId>>,
    /// The servers of each host that has no rank. A server on a worker host adds no link, and a job
    /// with one worker host uses no link at all, so such servers own nothing and are not listed.
    pub server_hosts: Vec<Vec<MemberId>>,
    /// For each rank, the index of its host in `worker_hosts`.
    host_of: Vec<usize>,
    unequal: Option<UnequalShares>,
}

/// A chunk's owner, and the numbers that choose its carriers and its lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub owner: MemberId,
    /// The number that, modulo a host's number of members, gives the index of the chunk's carrier
    /// within that host. On the owner's host, it gives the owner's index.
    rotation: u64,
    /// How many chunks at earlier positions have the same owner. Modulo a member's number of lanes,
    /// this gives the chunk's lane.
    turn: u64,
}

impl Placement {
    /// Places a host's chunk number `turn` at one of its `members`, starting with the one at `first`.
    fn among(members: &[MemberId], turn: u64, first: u64) -> Self {
        let (rotation, size) = (turn + first, members.len() as u64);
        Self { owner: members[(rotation % size) as usize], rotation, turn: turn / size }
    }

    /// The index of the chunk's carrier among the `size` ranks of a host. On the owner's host, that
    /// is the owner itself.
    pub fn carrier(self, size: usize) -> usize {
        (self.rotation % size as u64) as usize
    }

    /// The lane that takes the chunk, in a carrier or an owner that has `lanes` of them.
    pub fn lane(self, lanes: usize) -> usize {
        (self.turn % lanes as u64) as usize
    }
}

impl Roster {
    /// Groups the members into hosts. `leaders` gives, for each member, the lowest member that it
    /// can share memory with.
    pub fn new(ranks: usize, leaders: &[MemberId]) -> Self {
        let mut hosts: Vec<Vec<MemberId>> = Vec::new();
        let mut host_of = Vec::new();
        for (member, &leader) in leaders.iter().enumerate() {
            let host = host_of.get(leader).copied().unwrap_or(hosts.len());
            hosts.resize(hosts.len().max(host + 1), Vec::new());
            if member < ranks || hosts[host].first().is_none_or(|&first| first >= ranks) {
                hosts[host].push(member);
            }
            host_of.push(host);
        }
        host_of.truncate(ranks);
        let mut server_hosts = hosts.split_off(hosts.partition_point(|host| host[0] < ranks));
        if hosts.len() == 1 {
            server_hosts.clear();
        }
        Self { ranks, worker_hosts: hosts, server_hosts, host_of, unequal: None }
    }

    /// The same hosts, owning as many chunks as suit the `rates` that `unequal_rates` has given.
    pub fn with_rates(&self, rates: &[f64]) -> Self {
        Self { unequal: Some(UnequalShares::new(self.worker_hosts.len(), rates)), ..self.clone() }
    }

    /// The part of the bytes that each host owns, workers first, if the hosts' links are unequal.
    pub fn unequal_shares(&self) -> Option<Vec<f64>> {
        let counts = &self.unequal.as_ref()?.counts;
        let all = counts.iter().sum::<u64>() as f64;
        Some(counts.iter().map(|&count| count as f64 / all).collect())
    }

    /// The index of a rank's host, or `None` for a server.
    pub fn host_of(&self, member: MemberId) -> Option<usize> {
        self.host_of.get(member).copied()
    }

    /// The ranks on a rank's host, itself included. The list is empty for a server.
    pub fn neighbours(&self, member: MemberId) -> &[MemberId] {
        self.host_of(member).map_or(&[], |host| &self.worker_hosts[host])
    }

    /// A rank's index among the ranks of its host.
    pub fn local_index(&self, rank: MemberId) -> usize {
        self.neighbours(rank).partition_point(|&neighbour| neighbour < rank)
    }

    /// The ratio of the chunks that all server hosts own to those that all worker hosts own.
    fn proportion(&self) -> (u64, u64) {
        if let Some(unequal) = &self.unequal {
            let (workers, servers) = unequal.counts.split_at(self.worker_hosts.len());
            return (servers.iter().sum(), workers.iter().sum());
        }
        let (n, k) = (self.worker_hosts.len() as u64, self.server_hosts.len() as u64);
        (k * 2 * (n - 1), n * n.saturating_sub(k))
    }

    /// Whether the ranks own chunks. With equal links, they own none once there are as many server hosts
    /// as worker hosts.
    pub fn do_ranks_own(&self) -> bool {
        self.proportion().1 > 0
    }

    /// The fraction of all bytes that dedicated servers own.
    pub fn server_share(&self) -> f64 {
        let (servers, workers) = self.proportion();
        servers as f64 / (servers + workers) as f64
    }

    /// How many hosts own chunks.
    pub fn owner_hosts(&self) -> usize {
        self.server_hosts.len() + if self.do_ranks_own() { self.worker_hosts.len() } else { 0 }
    }

    /// Chooses the owner, carriers and lanes of the chunk at `position`, which counts chunks over
    /// all tensors laid end to end (the `TensorStream`).
    pub fn place(&self, position: u64) -> Placement {
        if let Some(unequal) = &self.unequal {
            let (host, turn) = unequal.host_and_turn(position);
            let server = || &self.server_hosts[host - self.worker_hosts.len()];
            let members = self.worker_hosts.get(host).unwrap_or_else(server);
            return Placement::among(members, turn, host as u64);
        }
        let (servers, workers) = self.proportion();
        let to_servers_before = |position: u64| match servers {
            0 => 0,
            _ => {
                (u128::from(position) * u128::from(servers) / u128::from(servers + workers)) as u64
            }
        };
        let before = to_servers_before(position);
        // `index` counts the earlier chunks that went to the same kind of host: server or worker.
        let (hosts, index) = if to_servers_before(position + 1) > before {
            (&self.server_hosts, before)
        } else {
            (&self.worker_hosts, position - before)
        };
        let (turn, host) = (index / hosts.len() as u64, index % hosts.len() as u64);
        // Adding the host's index makes neighbouring chunks use different carriers.
        Placement::among(&hosts[host as usize], turn, host)
    }

    /// Places the chunk at `position` on a worker host other than that of `rank`. There must be one.
    pub fn place_apart_from(&self, rank: MemberId, position: u64) -> Placement {
        let others = self.worker_hosts.len() as u64 - 1;
        let (turn, other) = (position / others, position % others);
        let is_after = self.host_of(rank).is_some_and(|avoided| other >= avoided as u64);
        Placement::among(&self.worker_hosts[other as usize + usize::from(is_after)], turn, other)
    }

    /// Places the chunk at `position` on the host of `rank`, whose ranks take turns.
    pub fn place_on_host_of(&self, rank: MemberId, position: u64) -> Placement {
        Placement::among(self.neighbours(rank), position, 0)
    }

    /// Makes `rank` the owner of a chunk, of which it has owned `turn` before.
    pub fn place_at_rank(&self, rank: MemberId, turn: u64) -> Placement {
        let size = self.neighbours(rank).len() as u64;
        Placement { owner: rank, rotation: self.local_index(rank) as u64 + size * turn, turn }
    }

    /// The members that `member` exchanges chunks with, as a carrier or as an owner.
    ///
    /// A chunk whose `Placement::rotation` is `r` goes through member `r % a` of a host with `a`
    /// members, and member `r % b` of a host with `b`. So members `i` and `j` of those hosts
    /// exchange chunks exactly when `i` and `j` are equal modulo `gcd(a, b)`.
    pub fn peers(&self, member: MemberId) -> Vec<MemberId> {
        let mut hosts = self.worker_hosts.iter().chain(&self.server_hosts);
        let Some((own, index)) = hosts.find_map(|h| Some((h, h.binary_search(&member).ok()?)))
        else {
            return Vec::new();
        };
        let is_rank = member < self.ranks;
        let workers = self.worker_hosts.iter().filter(|_| !is_rank || self.do_ranks_own());
        let servers = self.server_hosts.iter().filter(|_| is_rank);
        let others = workers.chain(servers).filter(|host| host[0] != own[0]);
        others
            .flat_map(|host| {
                let step = gcd(own.len(), host.len());
                host.iter().copied().skip(index % step).step_by(step)
            })
            .collect()
    }

    /// Whether start-up links every two members that could ever need a link, so that none is made
    /// later. Ranks with neighbours are not linked to all owners, and with many servers ranks are
    /// not linked to each other.
    pub fn is_fully_linked(&self) -> bool {
        self.worker_hosts.len() == self.ranks && self.do_ranks_own()
    }

    /// The members that own chunks. A rank's own request on a stored value goes straight to them,
    /// and not through a carrier.
    pub fn owners(&self) -> impl Iterator<Item = MemberId> {
        let ranks = if self.do_ranks_own() { self.ranks } else { 0 };
        (0..ranks).chain(self.server_hosts.iter().flatten().copied())
    }
}

pub(super) fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn roster(workers: &[usize], servers: &[usize]) -> Roster {
        let mut leaders = Vec::new();
        for &size in workers.iter().chain(servers) {
            leaders.extend(vec![leaders.len(); size]);
        }
        Roster::new(workers.iter().sum(), &leaders)
    }

    #[test]
    fn hosts_own_their_optimal_share() {
        for n in 2..7 {
            for k in 0..9 {
                let roster = roster(&vec![1; n], &vec![1; k]);
                let (server, worker) = (2 * (n - 1), n.saturating_sub(k));
                let mut owned = vec![0; n + k];
                (0..k * server + n * worker).for_each(|i| owned[roster.place(i as u64).owner] += 1);
                assert_eq!(owned, [vec![worker; n], vec![server; k]].concat(), "{n} and {k}");
            }
        }
    }

    #[test]
    fn exactly_the_carriers_and_owners_that_meet_are_peers() {
        for workers in [&[2, 2][..], &[3, 1], &[4, 6, 1], &[1, 1, 1, 1]] {
            for servers in [&[][..], &[1], &[2, 3], &[1, 1, 1, 1, 1]] {
                let roster = roster(workers, servers);
                let members = workers.iter().chain(servers).sum();
                let mut met = vec![std::collections::BTreeSet::new(); members];
                for placement in (0..2000).map(|position| roster.place(position)) {
                    for host in &roster.worker_hosts {
                        let carrier = host[placement.carrier(host.len())];
                        if host.contains(&placement.owner) {
                            assert_eq!(carrier, placement.owner);
                        } else {
                            met[carrier].insert(placement.owner);
                            met[placement.owner].insert(carrier);
                        }
                    }
                }
                for (member, met) in met.into_iter().enumerate() {
                    assert_eq!(
                        roster.peers(member),
                        Vec::from_iter(met),
                        "{workers:?} {servers:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn servers_that_add_no_link_own_nothing() {
        assert_eq!(Roster::new(2, &[0, 1, 0, 3, 3]).server_hosts, [[3, 4]]);
        assert_eq!(Roster::new(2, &[0, 0, 2]).server_share(), 0.0);
    }
}
