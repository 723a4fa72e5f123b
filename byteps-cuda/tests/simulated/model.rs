//! What a step of a real model costs on two hosts of two GPUs, by count.

use byteps_core::{Op, Pending, Runtime};
use byteps_cuda::RawTensor;
use byteps_cuda_sim::Report;

use crate::counting::{allocations_in, bytes_copied_in, heap_peak_in};
use crate::job::*;
use crate::rank::{Device, Raw, as_process};

/// The name and the number of elements of each of ResNet-50's 161 parameters.
const RESNET_50: &str = include_str!("../../../benches/peers/models/resnet50.txt");

/// The largest chunk that a job chooses by itself, which gives the fewest chunks.
const CHUNK_BYTES: usize = 256 << 10;

struct Model<'a> {
    bps: &'a Runtime,
    names: Vec<&'static str>,
    gradients: Vec<Raw<'a>>,
    pending: Vec<Pending<RawTensor>>,
}

impl Model<'_> {
    /// Averages all gradients, last layer first, as a backward pass does. The gradient that a name
    /// stands for moves on by `shift`, so a new shift changes the size of most names.
    fn step(&mut self, shift: usize) {
        for (index, name) in self.names.iter().enumerate().rev() {
            let gradient = self.gradients[(index + shift) % self.names.len()].tensor();
            self.pending.push(self.bps.push_pull_async(name, gradient, Op::Average).unwrap());
        }
        self.pending.drain(..).for_each(|pending| _ = pending.wait().unwrap());
    }
}

fn shapes() -> impl Iterator<Item = (&'static str, usize)> {
    let fields = RESNET_50.lines().map(|line| line.split_once(' ').unwrap());
    fields.map(|(name, len)| (name, len.parse().unwrap()))
}

fn shared_memory_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

fn run_steps(bps: Runtime) -> String {
    let device = Device::open();
    let gradients = shapes().map(|(_, len)| device.raw(&vec![bps.rank() as f32; len])).collect();
    let names = shapes().map(|(name, _)| name).collect();
    let mut model = Model { bps: &bps, names, gradients, pending: Vec::new() };
    let model_bytes = shapes().map(|(_, len)| 4 * len as u64).sum::<u64>();
    let chunks = shapes().map(|(_, len)| (4 * len).div_ceil(CHUNK_BYTES) as u64).sum::<u64>();
    let pageable_before = Report::own().pageable_bytes();

    let (mut copied, mut allocations) = (0, Vec::new());
    let heap_bytes = heap_peak_in(|| {
        model.step(0);
        // Queues and pools grow whenever they are fuller than ever before, which depends on timing.
        // So steps are repeated until one allocates almost nothing. `allocations.rs` has smaller
        // steps, which can be repeated until they allocate nothing at all.
        let mut most = i64::MAX;
        while most >= model.names.len() as i64 / 10 || allocations.len() < 2 {
            assert!(allocations.len() < 20, "every step allocates: {allocations:?}");
            let (shift, mut count) = (1 + allocations.len() % 2, 0);
            copied += bytes_copied_in(|| count = allocations_in(|| model.step(shift)));
            allocations.push(count);
            most = count as i64;
            bps.push_pull("allocations", &mut most, Op::Max).unwrap();
        }
    });
    let steps = 1 + allocations.len() as u64;
    let statistics = bps.statistics();
    let host_bytes = heap_bytes + shared_memory_bytes();
    let (calls, copied) = (statistics.nccl_calls / steps, copied / (steps - 1));
    let figures = format!(
        "each step: {calls} NCCL calls for {chunks} chunks, and {copied} of {model_bytes} bytes \
         through memcpy; {host_bytes} bytes of host memory; allocations: {allocations:?}"
    );

    // One reduce and one broadcast for each chunk would be `2 * chunks` calls.
    assert!(10 * calls <= 2 * chunks, "{figures}");
    // One copy of each chunk that this rank carries would be half of the model. What is left are lists,
    // the kernel's tables, and the few bytes that a socket's read takes along with a header.
    assert!(25 * copied < model_bytes, "{figures}");
    assert_eq!(Report::own().pageable_bytes(), pageable_before);
    assert!(host_bytes < 64 << 20, "{figures}");
    let mut crossed = [statistics.bytes_from_gpu as i64, statistics.bytes_to_gpu as i64];
    bps.push_pull("crossed", &mut crossed, Op::Sum).unwrap();
    assert_eq!(crossed, [(2 * steps * model_bytes) as i64; 2], "once for each host");
    assert!(model.gradients.iter().all(|gradient| gradient.peek().iter().all(|&x| x == 1.5)));
    bps.shutdown().unwrap();
    figures
}

#[test]
fn resnet_50_takes_few_nccl_calls_little_memory_and_no_copy_or_allocation() {
    as_process(run_steps);
    // rustls allocates for each record.
    for rank in
        (Job { chunk_bytes: CHUNK_BYTES, env: &[("BYTEPS_ENCRYPT", "0")], ..TWO_BY_TWO }).run()
    {
        println!("{}", rank.answer);
    }
}
