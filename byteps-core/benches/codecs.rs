//! Benchmarks each codec on one core, with every instruction set: `cargo bench -p byteps-core
//! --bench codecs`.
//!
//! Names are `codec/direction/instructions/bytes`, and the throughput is that of the f32 tensor.
//! Encoding includes the error feedback, for the codecs that have it by default.

use std::hint::black_box;
use std::time::Duration;

use byteps_core::internal::CodecKernel;
use criterion::{Criterion, Throughput};

const CODECS: [&str; 10] = [
    "f16",
    "bf16",
    "int8",
    "dithering:7",
    "natural:7",
    "2bit:0.5",
    "onebit",
    "onebit,momentum=0.9",
    "topk:0.01",
    "randomk:0.1",
];

/// The bytes of one chunk, and of a tensor that fits in no cache.
const SIZES: [usize; 2] = [256 << 10, 64 << 20];

/// Makes a gradient of `bytes` whose elements have a roughly normal distribution.
fn gradient(bytes: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..bytes / 4).map(|_| (0..4).map(|_| random.f32() - 0.5).sum()).collect()
}

fn main() {
    let criterion = &mut Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(700))
        .configure_from_args();
    let inputs = SIZES.map(gradient);
    for codec in CODECS {
        let mut group = criterion.benchmark_group(codec);
        for mut kernel in CodecKernel::available(codec.parse().expect("a codec")) {
            for (bytes, input) in SIZES.into_iter().zip(&inputs) {
                let name = format!("{}/{bytes}", kernel.name());
                group.throughput(Throughput::Bytes(bytes as u64));
                group.bench_function(format!("encode/{name}"), |bencher| {
                    bencher.iter(|| kernel.encode(black_box(input)).len());
                });
                group.bench_function(format!("decode/{name}"), |bencher| {
                    let (payload, mut output) = (kernel.encode(input).to_vec(), input.clone());
                    bencher.iter(|| assert!(kernel.decode(&payload, black_box(&mut output))));
                });
            }
        }
    }
    criterion.final_summary();
}
