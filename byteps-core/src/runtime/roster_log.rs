//! The lines at level INFO that show a user who is in the job, and how its members are connected.

use crate::compute::kernels::Reducer;
use crate::log;
use crate::plan::{MemberId, View};
use crate::wire::control::{Welcome, Who};

/// Logs that this process is the only rank of its job.
pub(super) fn alone() {
    log::info!("rank 0 of 1: a job of one, so nothing is exchanged; `byteps run -n N` starts more");
}

/// Logs how this member is connected to the others. Rank 0 also describes the whole job.
pub(super) fn joined(welcome: &Welcome, view: &View, fabric: &str) {
    if !log::enabled!(INFO) {
        return;
    }
    let View { me, ref roster, link, .. } = *view;
    let config = welcome.config;
    let lanes = view.lanes[me];
    let who = |member, info| Who { member, ranks: config.ranks, info };
    let list = |members: &[MemberId], in_full: bool| {
        let named = members.iter().map(|&m| who(m, welcome.infos.get(m).filter(|_| in_full)));
        let named: Vec<_> = named.map(|member| member.to_string()).collect();
        if named.is_empty() { "no one".to_owned() } else { named.join(", ") }
    };
    if me == 0 {
        log::info!(
            "roster: {} rank(s) on {} host(s), {} server(s); chunks of {} bytes",
            config.ranks,
            roster.worker_hosts.len(),
            config.servers,
            view.chunk_bytes,
        );
        if link.bytes_per_second > 0.0 {
            log::info!(
                "roster: a brief test of the links gave {:.3} Gbit/s, and a round trip of up to {:.1?}",
                link.bytes_per_second * 8e-9,
                link.round_trip
            );
        }
        if let Some(shares) = roster.unequal_shares() {
            let shares =
                Vec::from_iter(shares.iter().map(|share| format!("{:.1}%", 100.0 * share)));
            log::info!(
                "roster: the links are unequal, so the hosts own {} of the bytes",
                shares.join(", ")
            );
        }
        for (kind, hosts) in [("worker", &roster.worker_hosts), ("server", &roster.server_hosts)] {
            for (index, host) in hosts.iter().enumerate() {
                log::info!("roster: {kind} host {index}: {}", list(host, true));
            }
        }
        let idle = config.servers - roster.server_hosts.iter().map(Vec::len).sum::<usize>();
        if idle < config.servers {
            log::info!("roster: servers own {:.0}% of the bytes", 100.0 * roster.server_share());
        }
        if idle > 0 {
            log::info!(
                "roster: {idle} server(s) own nothing: a server helps only on a host without ranks, \
                 in a job of several hosts"
            );
        }
    }
    let others: Vec<_> = roster.neighbours(me).iter().copied().filter(|&rank| rank != me).collect();
    log::info!(
        "{} joined a job of {} rank(s): CPU sums use {}; shared memory with {}; {fabric} with {}{}",
        who(me, welcome.infos.get(me)),
        config.ranks,
        Reducer::instructions(),
        list(&others, false),
        list(&roster.peers(me), false),
        if lanes > 1 { format!(", in {lanes} lanes") } else { String::new() },
    );
}
