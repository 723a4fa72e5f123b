//! What an exchange costs on a cluster that is only described: the model behind `byteps plan`.
//!
//! It lays the tensors out with the code that a job uses, and counts what each link then carries.
//! Links are full duplex, every host has one, and nothing but the links takes time.

use super::{
    HEADER_BYTES, MemberId, PARTS_MAX, Partition, Roster, Rule, Signature, Stream,
    TENSOR_BYTES_MAX, chunk_bytes_for,
};
use crate::error::{Error, Result};
use crate::tensor::DType;

/// Every chunk is placed, so this bounds the wait to seconds. It is 4 TiB in chunks of 64 KiB.
const CHUNKS_MAX: usize = 1 << 26;

/// Keeps the bytes on a link within 64 bits, however many hosts there are.
const MODEL_BYTES_MAX: u64 = 1 << 46;

/// Hosts with equal links to one switch.
#[derive(Clone, Copy, Debug)]
pub struct Cluster {
    /// The hosts that have ranks.
    pub worker_hosts: usize,
    /// The ranks on each of them.
    pub ranks_per_host: usize,
    /// The hosts that have only a server.
    pub server_hosts: usize,
    /// The bytes of TCP payload that a link carries in a second, each way.
    pub rate: f64,
}

/// One sum of all the tensors. Times are in seconds.
#[derive(Clone, Debug)]
pub struct Forecast {
    /// The chunk size that suits these links.
    pub chunk_bytes: usize,
    /// One entry for each worker host.
    pub workers: Vec<Load>,
    /// One entry for each server host that a job would use.
    pub servers: Vec<Load>,
    /// The time of a perfect split, with no headers and no link ever idle.
    pub bound: f64,
    /// The time that the busiest link needs for what the placement gives it.
    pub busiest: f64,
    /// The time that it is idle, while the pipeline fills or drains.
    pub filling: f64,
    /// The bound of a ring through all ranks, which enters and leaves each host once.
    pub ring: f64,
}

/// What falls to one host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// The bytes of the tensors that it owns.
    pub owned_bytes: u64,
    /// The bytes that it sends, headers included. It receives as many.
    pub link_bytes: u64,
}

/// Some chunks.
#[derive(Clone, Copy, Default)]
struct Tally {
    bytes: u64,
    /// With their headers.
    frame_bytes: u64,
    frame_bytes_max: u64,
}

impl Tally {
    fn add(&mut self, chunk_bytes: usize) {
        let frame_bytes = (HEADER_BYTES + chunk_bytes) as u64;
        self.bytes += chunk_bytes as u64;
        self.frame_bytes += frame_bytes;
        self.frame_bytes_max = self.frame_bytes_max.max(frame_bytes);
    }
}

impl Forecast {
    /// The time to expect.
    pub fn predicted(&self) -> f64 {
        self.busiest + self.filling
    }
}

impl Cluster {
    /// For tensors of these sizes in bytes, declared in this order.
    pub fn forecast(&self, tensors: &[u64]) -> Result<Forecast> {
        let roster = self.roster()?;
        let chunk_bytes = chunk_bytes_for(self.rate, roster.owner_hosts());
        let owned = self.deal(&roster, tensors, chunk_bytes)?;
        let bytes: u64 = owned.iter().map(|tally| tally.bytes).sum();
        let frame_bytes: u64 = owned.iter().map(|tally| tally.frame_bytes).sum();

        // An owner answers every worker host but its own. A worker host also pushes the rest.
        let n = self.worker_hosts as u64;
        let is_worker = |host| host < self.worker_hosts;
        let answered = |host| n - u64::from(is_worker(host));
        let load = |(host, own): (usize, &Tally)| {
            let pushed = if is_worker(host) { frame_bytes - own.frame_bytes } else { 0 };
            Load { owned_bytes: own.bytes, link_bytes: pushed + answered(host) * own.frame_bytes }
        };
        let mut workers: Vec<_> = owned.iter().enumerate().map(load).collect();
        let busiest = workers.iter().map(|load| load.link_bytes).max().unwrap_or(0);
        let servers = workers.split_off(self.worker_hosts);
        // When an owner's last contribution is in, it has yet to send that result to everyone.
        let last_result = |(host, own): (usize, &Tally)| answered(host) * own.frame_bytes_max;
        let filling = owned.iter().enumerate().map(last_result).max().unwrap_or(0);

        let once = if n == 1 { 0.0 } else { bytes as f64 / self.rate };
        let (n, k) = (n as f64, self.server_hosts.min(self.worker_hosts) as f64);
        Ok(Forecast {
            chunk_bytes,
            workers,
            servers,
            bound: once * (2.0 * n * (n - 1.0) / (n * n + k * n - 2.0 * k)).max(1.0),
            busiest: busiest as f64 / self.rate,
            filling: filling as f64 / self.rate,
            ring: once * 2.0 * (1.0 - 1.0 / roster.ranks as f64),
        })
    }

    fn roster(&self) -> Result<Roster> {
        let Self { worker_hosts, ranks_per_host, server_hosts, rate } = *self;
        let ranks = worker_hosts.saturating_mul(ranks_per_host);
        if !(1..=PARTS_MAX).contains(&ranks) || server_hosts > PARTS_MAX {
            return Err(Error::input(format_args!(
                "a job has 1 to {PARTS_MAX} ranks and at most {PARTS_MAX} servers, not \
                 {worker_hosts} host(s) of {ranks_per_host} rank(s) and {server_hosts} server(s)"
            )));
        }
        if !(rate.is_finite() && rate >= 1.0) {
            return Err(Error::input(format_args!("{rate} bytes a second is no rate of a link")));
        }
        let leaders = (0..ranks).map(|rank| rank - rank % ranks_per_host);
        Ok(Roster::new(ranks, &Vec::from_iter(leaders.chain(ranks..ranks + server_hosts))))
    }

    /// What each host owns: the worker hosts, then the server hosts.
    fn deal(&self, roster: &Roster, tensors: &[u64], chunk_bytes: usize) -> Result<Vec<Tally>> {
        if let Some(bytes) = tensors.iter().find(|&&bytes| bytes > TENSOR_BYTES_MAX) {
            return Err(Error::input(format_args!(
                "a tensor of {bytes} bytes is over the limit of {} GiB",
                TENSOR_BYTES_MAX >> 30
            )));
        }
        let partition = |bytes| {
            let signature = Signature::new(bytes, DType::U8, Rule::Sum);
            Partition::new(signature, chunk_bytes, roster.ranks)
        };
        let chunks: usize = tensors.iter().map(|&bytes| partition(bytes).parts()).sum();
        let bytes = tensors.iter().fold(0, |sum: u64, &bytes| sum.saturating_add(bytes));
        if chunks > CHUNKS_MAX || bytes > MODEL_BYTES_MAX {
            return Err(Error::input(format_args!(
                "the model is too large to lay out: {chunks} chunks, {} GiB",
                bytes >> 30
            )));
        }

        let host_of = |member: MemberId| {
            roster.host_of(member).unwrap_or_else(|| self.worker_hosts + (member - roster.ranks))
        };
        let mut owned = vec![Tally::default(); self.worker_hosts + roster.server_hosts.len()];
        let mut stream = Stream::default();
        for &bytes in tensors {
            let (position, partition) = (stream.append(bytes, chunk_bytes), partition(bytes));
            for part in 0..partition.parts() {
                let owner = roster.place(position + part as u64).owner;
                owned[host_of(owner)].add(partition.range(part).len());
            }
        }
        Ok(owned)
    }
}
