//! The examination as text.

use byteps::internal::doctor::Network;

use super::advice::{Finding, Severity, rates};
use super::{Examination, in_bits};

/// With more, a network gets only its summary; `--json` has them all.
const LINKS_SHOWN_MAX: usize = 12;

pub fn as_text(job: &Examination, findings: &[Finding]) -> String {
    let (ranks, hosts) = (job.ranks.len(), job.hosts.len());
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
        let (name, ranks, cores) = (job.host_name(host), ranks.len(), facts.cores);
        lines.push(format!(
            "{name}: {ranks} rank(s), {cores} core(s), {devices}, {files} open files"
        ));
    }
    job.networks.iter().for_each(|network| describe(network, &mut lines));
    lines.extend(findings.iter().map(|Finding { severity, message }| match severity {
        Severity::Problem => format!("problem: {message}"),
        Severity::Advice => format!("advice: {message}"),
    }));
    lines.extend(findings.is_empty().then(|| "nothing to change".into()));
    lines.join("\n")
}

fn describe(network: &Network, lines: &mut Vec<String>) {
    let name = network.subnet.as_deref().unwrap_or("in use");
    let failed = network.links.iter().filter(|link| link.error.is_some()).count();
    lines.push(match rates(network).map(|rates| rates.map(in_bits)) {
        Some([slowest, median, fastest]) if failed == 0 => {
            format!("network {name}: from {slowest} to {fastest}, median {median}")
        }
        _ => format!("network {name}: {failed} of {} links failed", network.links.len()),
    });
    for link in network.links.iter().filter(|_| network.links.len() <= LINKS_SHOWN_MAX) {
        let (rate, round_trip) = (in_bits(link.bytes_per_second), link.round_trip_us);
        let result = link.error.clone().unwrap_or(format!("{rate}, round trip {round_trip:.0} µs"));
        let (from, to) = (link.from, link.to);
        lines.push(format!("  host {from} to host {to} at {}: {result}", network.addresses[to]));
    }
}
