//! Priorities, and flow control when ranks do not keep step.

use std::pin::Pin;
use std::sync::{Arc, Barrier};
use std::task::{Context, Wake, Waker};

use byteps_core::Op;
use crossbeam_channel::{Sender, unbounded};

use crate::job::*;

/// Reports when an operation ends, so that the test sees their order.
struct Report(&'static str, Sender<&'static str>);

impl Wake for Report {
    fn wake(self: Arc<Self>) {
        let _ = self.1.send(self.0);
    }
}

#[test]
fn an_urgent_tensor_overtakes_a_large_one() {
    for route in ROUTES {
        let watching = Barrier::new(4);
        Job { chunk_bytes: 1024, ..route }.run(|bps| {
            let (mut bulk, mut urgent) = (vec![1_i32; 1 << 20], vec![1_i32; 4096]);
            let mut exchange = || {
                let mut batch = bps.batch();
                batch.push_pull("bulk", &mut bulk, Op::Max).unwrap();
                batch.push_pull("urgent", &mut urgent, Op::Max.priority(1)).unwrap();
                batch.run().unwrap();
            };
            // This declares both names, so that they start together next time.
            exchange();
            if bps.rank() > 0 {
                watching.wait();
                return exchange();
            }
            let (sender, ended) = unbounded();
            let _pending =
                [("bulk", bulk, 0), ("urgent", urgent, 1)].map(|(name, values, priority)| {
                    let mut pending =
                        bps.push_pull_async(name, values, Op::Max.priority(priority)).unwrap();
                    let waker = Waker::from(Arc::new(Report(name, sender.clone())));
                    assert!(
                        Pin::new(&mut pending).poll(&mut Context::from_waker(&waker)).is_pending()
                    );
                    pending
                });
            watching.wait();
            assert_eq!(Vec::from_iter(ended.iter().take(2)), ["urgent", "bulk"], "{route:?}");
        });
    }
}

/// Each rank fills its window with a tensor that the others submit only after "gate", which is
/// behind it in the queue.
#[test]
fn a_full_window_does_not_block_what_others_wait_for() {
    for route in ROUTES {
        Job { chunk_bytes: 1024, credit: Some(2), ..route }.run(|bps| {
            let own_host = route.hosts[bps.rank()];
            let submit = |host: usize| {
                bps.push_pull_async(&host.to_string(), vec![1; 20_000], Op::Sum.priority(9))
            };
            let mut pending = vec![submit(own_host)];
            bps.push_pull("gate", &mut vec![0_u8; 20_000], Op::Sum).unwrap();
            pending.extend((0..4).filter(|&host| host != own_host).map(submit));
            for each in pending {
                assert_eq!(each.unwrap().wait().unwrap().0, vec![4; 20_000]);
            }
        });
    }
}

#[test]
fn many_names_at_once_overflow_no_ring() {
    for route in ROUTES {
        route.run(|bps| {
            let mut values: Vec<i32> = (0..10_000).collect();
            let mut tensors: Vec<_> = values.iter_mut().collect();
            fastrand::Rng::with_seed(bps.rank() as u64).shuffle(&mut tensors);
            let mut batch = bps.batch();
            for value in tensors {
                batch.push_pull(&value.to_string(), value, Op::Sum).unwrap();
            }
            batch.run().unwrap();
            assert!(values.into_iter().eq((0..10_000).map(|value| 4 * value)));
        });
    }
}
