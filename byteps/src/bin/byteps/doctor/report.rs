//! The examination as text.

use byteps::internal::doctor::{Link, MeasuredNetwork};

use super::advice::{Finding, Severity, rates};
use super::{Examination, in_bits};

/// The most links that are listed for a network. One with more gets only its summary, and `--json`
/// has them all.
const LINKS_SHOWN_MAX: usize = 12;

pub fn as_text(job: &Examination, findings: &[Finding]) -> String {
    let ranks = job.ranks.len();
    let hosts = job.hosts.len();
    let mut lines = vec![format!("{ranks} rank(s), {hosts} host(s), {} server(s)", job.servers)];
    for (host, ranks) in job.hosts.iter().enumerate() {
        let facts = &job.ranks[ranks[0]];
        let devices = match (facts.gpus, &facts.nccl) {
            (0, _) => "no GPU".into(),
            (gpus, None) => format!("{gpus} GPU(s), no NCCL"),
            (gpus, Some(nccl)) => format!("{gpus} GPU(s), NCCL {nccl}"),
        };
        let files =
            facts.open_files_limit.map_or("any number of".into(), |limit| limit.to_string());
        let name = job.host_name(host);
        let ranks = ranks.len();
        let cores = facts.cores;
        lines.push(format!(
            "{name}: {ranks} rank(s), {cores} core(s), {devices}, {files} open files"
        ));
        for &rank in &job.hosts[host] {
            let port = job.ranks[rank].rdma_port.as_ref();
            let verb = if job.uses_rdma && job.hosts.len() > 1 { "uses" } else { "could use" };
            lines.extend(port.map(|port| format!("  rank {rank} {verb} RDMA on {port}")));
        }
    }
    for network in &job.networks {
        describe(network, job.uses_rdma, &mut lines);
    }
    lines.extend(findings.iter().map(|Finding { severity, message }| match severity {
        Severity::Problem => format!("problem: {message}"),
        Severity::Advice => format!("advice: {message}"),
    }));
    if findings.is_empty() {
        lines.push("nothing to change".into());
    }
    lines.join("\n")
}

fn describe(network: &MeasuredNetwork, uses_rdma: bool, lines: &mut Vec<String>) {
    let name =
        network.subnet.as_deref().unwrap_or(if uses_rdma { "in use, over RDMA" } else { "in use" });
    let failed = network.links.iter().filter(|link| link.error.is_some()).count();
    lines.push(match rates(network) {
        Some(rates) if failed == 0 => {
            let [slowest, median, fastest] =
                [rates.slowest, rates.median, rates.fastest].map(in_bits);
            format!("network {name}: from {slowest} to {fastest}, median {median}")
        }
        _ => format!("network {name}: {failed} of {} links failed", network.links.len()),
    });
    if network.links.len() > LINKS_SHOWN_MAX {
        return;
    }
    for link in &network.links {
        let Link { from, to, round_trip_us, .. } = *link;
        let rate = in_bits(link.bytes_per_second);
        let result =
            link.error.clone().unwrap_or(format!("{rate}, round trip {round_trip_us:.0} µs"));
        // Over RDMA, that address carries only the set-up.
        let at = if uses_rdma { String::new() } else { format!(" at {}", network.addresses[to]) };
        lines.push(format!("  host {from} to host {to}{at}: {result}"));
    }
}
