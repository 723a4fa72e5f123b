//! Shared buffers: which copies they save, and that no other rank changes them outside an
//! operation.

use std::sync::Barrier;

use byteps_core::{Config, Element, ErrorKind, Op, Runtime, SharedBuffer};

use crate::cases::Place;
use crate::job::*;
use crate::verdicts::assert_says;

pub struct Shared(pub Runtime);

impl<T: Element> Place<T> for Shared {
    type Tensor = SharedBuffer<T>;

    fn put(&self, values: Vec<T>) -> SharedBuffer<T> {
        let mut buffer = self.0.shared(values.len()).unwrap();
        buffer.copy_from_slice(&values);
        buffer
    }

    fn take(&self, buffer: SharedBuffer<T>) -> Vec<T> {
        buffer.to_vec()
    }
}

#[test]
fn parts_of_one_are_summed_with_no_copy_and_the_rest_is_left_alone() {
    ONE_HOST.run(|bps| {
        let mut buffer = bps.shared::<i32>(300_000).unwrap();
        buffer.iter_mut().zip(0..).for_each(|(x, i)| *x = i);
        // Each rank has the tensors at another offset in its buffer.
        let start = 1 + 777 * bps.rank();
        let (first, second) = buffer[start..][..200_001].split_at_mut(70_003);
        first.fill(1);
        second.fill(2);
        let mut batch = bps.batch();
        batch.push_pull("first", first, Op::Sum).unwrap();
        batch.push_pull("second", second, Op::Sum).unwrap();
        batch.run().unwrap();
        let expected = (0..300_000).map(|i: usize| match i.wrapping_sub(start) {
            0..70_003 => 4,
            70_003..200_001 => 8,
            _ => i as i32,
        });
        assert!(buffer.iter().copied().eq(expected));
        assert_eq!(bps.statistics().copied_bytes, 0);
    });
}

#[test]
fn new_ones_are_zero_and_apart_however_they_come_and_go() {
    Job { hosts: &[0, 0], ..ONE_HOST }.run(|bps| {
        let (mut lens, mut own) =
            (fastrand::Rng::with_seed(1), fastrand::Rng::with_seed(bps.rank() as u64));
        let mut kept: Vec<(i64, SharedBuffer<i64>)> = Vec::new();
        for round in 1..200 {
            let mut buffer = bps.shared::<i64>(lens.usize(..200 * round as usize)).unwrap();
            assert!(buffer.iter().all(|&x| x == 0), "round {round}");
            buffer.fill(round);
            bps.push_pull("x", &mut buffer, Op::Sum).unwrap();
            kept.push((2 * round, buffer));
            assert!(kept.iter().all(|(value, buffer)| buffer.iter().all(|x| x == value)));
            kept.retain(|_| own.u8(..4) > 0);
        }
    });
}

#[test]
fn they_work_in_a_job_of_one_and_after_the_end() {
    let alone = Runtime::start(Config::new()).unwrap();
    let mut buffers = Runtime::threads(2, |bps| {
        let mut before = bps.shared::<u8>(5000).unwrap();
        before.fill(7);
        bps.shutdown().unwrap();
        assert_eq!(*bps.shared::<u8>(3).unwrap(), [0; 3]);
        before
    })
    .unwrap();
    alone.push_pull("x", &mut buffers[1], Op::Sum).unwrap();
    assert!(buffers.iter().all(|buffer| **buffer == [7; 5000]));
    assert!(alone.shared::<f32>(0).unwrap().is_empty());
}

#[test]
fn too_large_a_one_is_an_error_that_the_job_survives() {
    TWO_BY_TWO.run(|bps| {
        for len in [1 << 50, usize::MAX] {
            let error = bps.shared::<f64>(len).unwrap_err();
            assert_says(&error, ErrorKind::Input, &["shared buffer", &len.to_string()]);
        }
        bps.barrier().unwrap();
    });
}

/// Ranks learn of a verdict at different times, and the later ones go on reducing meanwhile.
#[test]
fn no_neighbour_writes_to_one_once_its_call_has_failed() {
    for _ in 0..10 {
        let all_have_failed = Barrier::new(4);
        ONE_HOST.run(|bps| {
            let mut buffer = bps.shared::<i32>(1 << 20).unwrap();
            let (tensor, beside) = buffer.split_at_mut((1 << 20) - 5);
            beside.fill(9);
            std::thread::scope(|scope| {
                if bps.push_pull("x", tensor, Op::Sum).is_ok() && bps.rank() == 0 {
                    scope.spawn(|| bps.abort("a test"));
                }
                while bps.push_pull("x", tensor, Op::Sum).is_ok() {}
                tensor.fill(-1);
            });
            all_have_failed.wait();
            assert!(tensor.iter().all(|&x| x == -1));
            assert_eq!(beside, [9; 5]);
        });
    }
}
