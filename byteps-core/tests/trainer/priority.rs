//! The first layers' gradients overtake the rest.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::task::{Context, Wake, Waker};

use byteps_core::{Op, Sgd, Values};

use crate::toy::{Toy, Trainer, job};

struct Report(&'static str, Sender<&'static str>);

impl Wake for Report {
    fn wake(self: Arc<Self>) {
        let _ = self.1.send(self.0);
    }
}

/// Which exchange ends first, when the forward pass `waits` in one order and the backward pass
/// `pushes` in another. Left to itself, the large one would start first.
///
/// Only rank 0 pushes. The others join its exchanges by name, with the lowest priority: rank 1 to
/// watch them, and then rank 2, which lets both start at once.
fn first_to_end(waits: &[&str], pushes: [&str; 2]) -> &'static str {
    let ended = job(3, |bps| {
        let zeros = || Toy(vec![("large", vec![0.0_f32; 1 << 23]), ("small", vec![0.0])]);
        let mut trainer = Trainer::new(&bps, zeros(), Sgd::new(1.0))?;
        // This declares the names.
        trainer.step(Vec::new(), 0)?;
        let (names, how) =
            (bps.namespace("trainer").namespace("0"), Op::Average.priority(i32::MIN));
        let (mut gradients, (sender, ended)) = (zeros().0, mpsc::channel());
        if bps.rank() == 0 {
            waits.iter().try_for_each(|name| trainer.wait(name))?;
            trainer.begin_backward(1)?;
            for name in pushes {
                trainer.push(name, Values::new(zeros().get(name)))?;
            }
        }
        let mut watched = Vec::new();
        for (name, values) in gradients.extract_if(.., |_| bps.rank() == 1) {
            let mut pending = names.push_pull_async(&format!("gradient.{name}"), values, how)?;
            let waker = Waker::from(Arc::new(Report(name, sender.clone())));
            assert!(Pin::new(&mut pending).poll(&mut Context::from_waker(&waker)).is_pending());
            watched.push(pending);
        }
        bps.barrier()?;
        let mut batch = names.batch();
        for (name, values) in gradients.iter_mut().filter(|_| bps.rank() == 2) {
            batch.push_pull(&format!("gradient.{name}"), values, how)?;
        }
        batch.run()?;
        Ok((bps.rank() == 1).then(|| ended.recv().unwrap()))
    });
    ended[1].unwrap()
}

#[test]
fn a_later_push_overtakes_an_earlier_one() {
    assert_eq!(first_to_end(&[], ["large", "small"]), "small");
}

#[test]
fn the_order_of_the_waits_counts_before_that_of_the_pushes() {
    assert_eq!(first_to_end(&["small", "large"], ["small", "large"]), "small");
    assert_eq!(first_to_end(&["small"], ["small", "large"]), "small");
}
