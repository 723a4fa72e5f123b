//! Benchmarks the reduction kernels for every type and instruction set: `cargo bench -p byteps-core
//! --bench kernels`.
//!
//! Names are `type/rule/instructions/inputs x bytes`; the throughput is that of one input. The
//! reduction is in place, so float sums reach infinity, which vector instructions add as fast as
//! any number.

use std::hint::black_box;
use std::time::Duration;

use byteps_core::internal::Kernel;
use byteps_core::{Element, bf16, f16};
use criterion::{Criterion, Throughput};

/// Pairs of a number of inputs and the bytes of each. The sizes measure the cost of a call, the
/// first-level cache, one slot of a shared-memory ring, and main memory.
const SHAPES: [(usize, usize); 8] = [
    (2, 8),
    (2, 4 << 10),
    (2, 64 << 10),
    (3, 64 << 10),
    (4, 64 << 10),
    (8, 64 << 10),
    (2, 64 << 20),
    (4, 64 << 20),
];

fn bench<E: Element>(criterion: &mut Criterion, one: E) {
    for (rule, is_average) in [("sum", false), ("average", true)] {
        let mut group = criterion.benchmark_group(format!("{}/{rule}", E::DTYPE));
        for mut kernel in Kernel::available() {
            for (count, bytes) in SHAPES {
                // Made on first use, so that a benchmark which is filtered out costs nothing.
                let mut inputs = Vec::new();
                group.throughput(Throughput::Bytes(bytes as u64));
                group.bench_function(format!("{}/{count}x{bytes}", kernel.name()), |bencher| {
                    inputs.resize_with(count, || vec![one; bytes / size_of::<E>()]);
                    bencher.iter(|| kernel.reduce(black_box(&mut inputs), is_average));
                });
            }
        }
    }
}

fn main() {
    let criterion = &mut Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(500))
        .configure_from_args();
    bench(criterion, 1f32);
    bench(criterion, 1f64);
    bench(criterion, f16::ONE);
    bench(criterion, bf16::ONE);
    bench(criterion, 1u8);
    bench(criterion, 1i8);
    bench(criterion, 1i32);
    bench(criterion, 1i64);
    criterion.final_summary();
}
