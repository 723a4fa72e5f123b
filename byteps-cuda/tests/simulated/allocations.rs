//! In steady state, a call allocates nothing, on the heap or in the driver.

use byteps_core::Op;

use crate::counting::allocations_in;
use crate::job::*;
use crate::rank::as_rank;

/// Queues and pools grow whenever they are fuller than ever before, which depends on timing. So the
/// test repeats a step until one allocates nothing on any rank.
#[test]
fn calls_allocate_nothing_once_they_have_warmed_up() {
    as_rank(|bps, device| {
        let tensors = [1, 300, 2000].map(|len| device.raw(&vec![1.0; len]));
        let step = || {
            // Each name has another size every time.
            for (name, values) in ["a", "b"].iter().cycle().zip(tensors.iter().cycle()).take(6) {
                bps.push_pull(name, &mut values.tensor(), Op::Average).unwrap();
                let pending = bps.push_pull_async(name, values.tensor().in_stream(), Op::Average);
                pending.unwrap().wait().unwrap();
            }
        };
        let mut counts = Vec::new();
        while counts.last() != Some(&0) {
            assert!(counts.len() < 50, "every step allocates: {counts:?}");
            let mut count = allocations_in(step) as i64;
            bps.push_pull("count", &mut count, Op::Max).unwrap();
            counts.push(count);
        }
    });
    let without_nccl = Job { env: &[("BYTEPS_NCCL", "0")], ..PAIR };
    // rustls allocates for each record.
    let plain = |job| Job { env: &[("BYTEPS_ENCRYPT", "0")], ..job };
    for job in [PAIR, plain(TWO_BY_TWO), plain(LONE_GPUS), without_nccl, layout(&[0])] {
        job.run();
    }
}
