//! Checks that the chunks of real models are spread evenly over their owners.

use std::fs;

use byteps_core::internal::cost::Cluster;

/// Reads the size in bytes of each of a model's f32 gradients.
fn model(name: &str) -> Vec<u64> {
    let path = format!("{}/../benches/peers/models/{name}.txt", env!("CARGO_MANIFEST_DIR"));
    let bytes = |line: &str| 4 * line.split_once(' ').unwrap().1.parse::<u64>().unwrap();
    fs::read_to_string(path).unwrap().lines().map(bytes).collect()
}

/// A cluster of this shape for each chunk size that some link rate leads to.
fn for_every_chunk_size(worker_hosts: usize, server_hosts: usize) -> Vec<Cluster> {
    let at = |rate| Cluster { worker_hosts, ranks_per_host: 1, server_hosts, rate };
    let mut clusters: Vec<_> = (10..40).map(|power| at(2f64.powi(power))).collect();
    clusters.dedup_by_key(|cluster| cluster.forecast(&[]).unwrap().chunk_bytes);
    clusters
}

#[test]
fn the_busiest_link_carries_at_most_5_percent_over_its_optimal_share() {
    for name in ["resnet50", "vgg16", "bert-base", "gpt2"] {
        let forward = model(name);
        let reverse = Vec::from_iter(forward.iter().rev().copied());
        let mut worst = 0f64;
        for (n, k) in (2..=32).flat_map(|n| (0..=n).map(move |k| (n, k))) {
            for cluster in for_every_chunk_size(n, k) {
                for tensors in [&forward, &reverse] {
                    let forecast = cluster.forecast(tensors).unwrap();
                    let ratio = forecast.busiest / forecast.bound;
                    assert!((1.0..=1.05).contains(&ratio), "{ratio} for {name} on {cluster:?}");
                    worst = worst.max(ratio);
                }
            }
        }
        println!("{name}: at worst {worst:.4}");
    }
}
