//! In steady state, no tensor or chunk costs an allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use byteps_core::{Compression, Config, Op, Runtime};

const TENSORS: usize = 1000;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

/// The system's allocator, with a count of allocations.
struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// One way to all-reduce every tensor once.
type Step = fn(&Runtime, &[String], &mut Vec<Vec<f32>>);

fn blocking(bps: &Runtime, names: &[String], tensors: &mut Vec<Vec<f32>>) {
    for (name, mut tensor) in names.iter().zip(std::mem::take(tensors)) {
        bps.push_pull(name, &mut tensor, Op::Max).unwrap();
        tensors.push(tensor);
    }
}

fn batched(bps: &Runtime, names: &[String], tensors: &mut Vec<Vec<f32>>) {
    let mut batch = bps.batch();
    let mut taken = std::mem::take(tensors);
    names.iter().zip(&mut taken).for_each(|(name, t)| batch.push_pull(name, t, Op::Max).unwrap());
    batch.run().unwrap();
    *tensors = taken;
}

fn asynchronous(bps: &Runtime, names: &[String], tensors: &mut Vec<Vec<f32>>) {
    let start = |(name, tensor): (&String, _)| bps.push_pull_async(name, tensor, Op::Max).unwrap();
    let pending: Vec<_> = names.iter().zip(tensors.drain(..)).map(start).collect();
    tensors.extend(pending.into_iter().map(|pending| pending.wait().unwrap().0));
}

fn compressed(bps: &Runtime, names: &[String], tensors: &mut Vec<Vec<f32>>) {
    let mut batch = bps.batch();
    let mut taken = std::mem::take(tensors);
    // With momentum, even the small tensors pass through the codecs' stages.
    let how = Op::Average.compression(Compression::top_k(0.01).momentum(0.5));
    names.iter().zip(&mut taken).for_each(|(name, t)| batch.push_pull(name, t, how).unwrap());
    batch.run().unwrap();
    *tensors = taken;
}

/// This is the file's only test, since the count of allocations is the whole process's.
///
/// A step may allocate its own lists. Queues and pools also grow, up to their limits, whenever they are
/// fuller than ever before. So the test repeats the step until one allocates almost nothing.
#[test]
fn a_step_of_a_thousand_tensors_allocates_a_few_lists() {
    let names: Vec<_> = (0..TENSORS).map(|index| format!("tensor {index}")).collect();
    byteps_verbs_sim::load();
    for (hosts, lanes, is_rdma) in
        [([0, 0, 0], 1, false), ([0, 0, 1], 1, false), ([0, 1, 2], 2, false), ([0, 0, 1], 1, true)]
    {
        // rustls allocates for each record.
        let place = |rank: usize, config: Config| {
            config.host_id(format!("{}", hosts[rank])).lanes(lanes).encrypt(false).rdma(is_rdma)
        };
        for (index, step) in
            [blocking as Step, batched, asynchronous, compressed].into_iter().enumerate()
        {
            let is_quiet = Runtime::threads_with(3, place, |bps| {
                let len = |index: usize| if index.is_multiple_of(100) { 100_000 } else { index };
                let mut tensors = (0..TENSORS).map(|index| vec![1.0; len(index)]).collect();
                (0..300).any(|_| {
                    let before = ALLOCATIONS.load(Relaxed);
                    step(&bps, &names, &mut tensors);
                    bps.barrier().unwrap();
                    let mut count = (ALLOCATIONS.load(Relaxed) - before) as i64;
                    bps.push_pull("count", &mut count, Op::Max).unwrap();
                    count < TENSORS as i64 / 10
                })
            });
            assert!(is_quiet.unwrap()[0], "way {index} on {hosts:?}");
        }
    }
}
