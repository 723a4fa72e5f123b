//! The bound on how far one worker of an asynchronous store may be ahead.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use byteps_core::{ErrorKind, InPlace, KVStore, StoreType};

use crate::support::*;

#[test]
fn no_worker_gets_further_ahead_than_the_bound() {
    for (job, bound) in layouts().zip([0, 1, 2, 5, 3, 0, 2]) {
        let slowest = AtomicUsize::new(0);
        let leads = job.with_store(StoreType::DistAsync.staleness(bound as u64), |kv| {
            // One by one or as a list, which must not put the workers' clocks apart.
            match kv.rank() {
                0 => kv.init_all([(0, &[0_f32; 40]), (1, &[0_f32; 40])])?,
                _ => kv.init(0, &[0_f32; 40]).and_then(|()| kv.init(1, &[0_f32; 40]))?,
            }
            kv.set_optimizer(adder())?;
            let mut lead = 0;
            for push in 1..=20_usize {
                if kv.rank() == 3 {
                    std::thread::sleep(Duration::from_millis(3));
                    slowest.store(push, SeqCst);
                }
                kv.pushpull(0, &[1_f32; 40], &mut [0_f32; 40])?;
                lead = lead.max(push.saturating_sub(slowest.load(SeqCst)));
            }
            kv.barrier()?;
            pulled::<f32>(kv, 0, 40).map(|got| assert_eq!(got, [80.0; 40])).map(|()| lead)
        });
        assert!(leads.iter().all(|&lead| lead <= bound), "{leads:?} under {bound}");
    }
}

#[test]
fn a_worker_may_be_ahead_by_the_bound_and_no_one_waits_for_one_that_cannot_push() {
    for job in pairs() {
        for ending in ["barrier", "drop", "shutdown"] {
            let ahead = std::sync::Barrier::new(2);
            job.run(|bps| {
                let kv = KVStore::new(&bps, StoreType::DistAsync.staleness(2))?;
                kv.init_all([(0, &[0_f32]), (1, &[0_f32])])
                    .and_then(|()| kv.set_optimizer(adder()))?;
                // Each worker pushes a key of its own, or only the first pushes.
                let (key, mut value) = (bps.rank(), 1_f32);
                let pushes = if key == 0 || ending == "barrier" { 10 } else { 0 };
                (0..pushes.min(2)).try_for_each(|_| kv.pushpull(key, InPlace, &mut value))?;
                let held: Vec<_> = (2..pushes).map(|_| kv.pushpull_async(key, &[1_f32])).collect();
                std::thread::sleep(Duration::from_millis(20));
                assert!(held.iter().flatten().all(|pull| !pull.is_done()));
                ahead.wait();
                match ending {
                    "barrier" => kv.barrier()?,
                    "drop" => drop(kv),
                    _ if key == 1 => return bps.shutdown(),
                    _ => {}
                }
                held.into_iter().try_for_each(|pull| pull?.wait(&mut value))?;
                assert_eq!(value, if pushes > 0 { 10.0 } else { 1.0 });
                if ending == "drop" { bps.barrier() } else { Ok(()) }
            })
            .into_iter()
            .for_each(Result::unwrap);
        }
    }
}

#[test]
fn no_one_waits_for_a_worker_in_init_or_one_that_has_passed_it() {
    for job in pairs() {
        job.with_store(StoreType::DistAsync.staleness(1), |kv| {
            kv.init(0, &[0_f32]).and_then(|()| kv.set_optimizer(adder()))?;
            let own = 5 * kv.rank();
            (0..own).try_for_each(|_| kv.pushpull(0, InPlace, &mut 1_f32))?;
            kv.init(1, &[0_f32])?;
            (0..own).try_for_each(|_| kv.push(0, &[1_f32]))?;
            kv.init(2, &[0_f32])?;
            // The first worker makes no further call that would let the other go on.
            while pulled::<f32>(kv, 0, 1)? != [10.0] {}
            Ok(())
        });
    }
}

#[test]
fn only_an_asynchronous_store_has_a_bound() {
    PAIR.run(|bps| {
        assert_fails(
            KVStore::new(&bps, StoreType::DistSync.staleness(1)),
            ErrorKind::Input,
            &["dist_sync"],
        )
    });
}
