//! The cost model against the bytes that real jobs move.

use byteps_core::Op;
use byteps_core::internal::cost::Cluster;

use crate::job::{FOUR_HOSTS, Job, TWO_BY_TWO};

#[test]
fn each_host_receives_what_the_forecast_says() {
    let tensors = [300_000, 10, 0, 5000, 70_001, 16_384, 200_000];
    let jobs = [0, 2, 5].map(|servers| Job { servers, ..FOUR_HOSTS });
    for job in jobs.into_iter().chain([Job { servers: 1, ..TWO_BY_TWO }]) {
        let ranks_per_host = job.hosts.iter().filter(|&&host| host == 0).count();
        let worker_hosts = job.hosts.len() / ranks_per_host;
        let cluster =
            Cluster { worker_hosts, ranks_per_host, server_hosts: job.servers, rate: 1e6 };
        let forecast = cluster.forecast(&tensors).unwrap();
        let received = Job { chunk_bytes: forecast.chunk_bytes, ..job }.run(|bps| {
            for (index, &bytes) in tensors.iter().enumerate() {
                let mut tensor = vec![1u8; bytes as usize];
                bps.push_pull(&index.to_string(), &mut tensor, Op::Sum).unwrap();
            }
            bps.statistics().received_bytes
        });

        // An owner that is kept waiting also says so, with at most one header for each chunk.
        let chunks = tensors.map(|bytes| bytes.div_ceil(forecast.chunk_bytes as u64).max(1));
        let extra_max = 64 * chunks.iter().sum::<u64>();
        for (ranks, load) in received.chunks(ranks_per_host).zip(&forecast.workers) {
            let extra = ranks.iter().sum::<u64>().checked_sub(load.link_bytes);
            assert!(
                extra.is_some_and(|extra| extra <= extra_max && extra % 64 == 0),
                "{ranks:?} for {load:?} in {job:?}"
            );
        }
    }
}
