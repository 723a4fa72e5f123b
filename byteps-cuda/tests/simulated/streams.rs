//! Order between the caller's stream and an operation. The simulation runs nothing until something
//! waits for it, so a missing wait shows as old values.

use std::sync::atomic::{AtomicU32, Ordering};

use byteps_core::{ErrorKind, Op, Runtime};
use byteps_cuda::Gpu;
use byteps_cuda::cudarc::driver::{CudaContext, sys};
use byteps_cuda_sim::{Report, Simulation};

use crate::cases::Place;
use crate::job::*;
use crate::rank::{Device, Raw, as_process, as_rank, number};

const LEN: usize = 700;

/// Each route, with each kind of stream.
fn on_every_route() {
    let shared = Job { devices: &[0, 0], ..PAIR };
    for job in [PAIR, PAIR_AND_ONE, shared] {
        (0..3).for_each(|seed| drop(Job { seed, ..job }.run()));
    }
}

/// Stands for a long kernel: it holds the caller's stream until 1 is stored in what it returns.
fn hold(device: &Device) -> &'static AtomicU32 {
    let (gate, mut address) = (&*Box::leak(Box::new(AtomicU32::new(0))), 0);
    // SAFETY: the word lives for good, and the device only reads it.
    unsafe {
        sys::cuMemHostRegister_v2(gate.as_ptr().cast(), 4, 0).result().unwrap();
        sys::cuMemHostGetDevicePointer_v2(&mut address, gate.as_ptr().cast(), 0).result().unwrap();
        sys::cuStreamWaitValue32_v2(device.stream.cu_stream(), address, 1, 0).result().unwrap();
    }
    gate
}

/// Values under the name "values", whose first use is behind them.
fn used_once<'a>(bps: &Runtime, device: &'a Device) -> Raw<'a> {
    let values = device.raw(&[0.0; LEN]);
    let pending = bps.push_pull_async("values", values.tensor().in_stream(), Op::Sum).unwrap();
    assert!(pending.is_done());
    values.write(&[1.0; LEN]);
    values
}

#[test]
fn an_operation_waits_for_the_callers_stream_and_holds_up_no_other() {
    as_rank(|bps, device| {
        let size = bps.size() as f32;
        let (late, prompt) = (device.raw(&[0.0; LEN]), device.raw(&[2.0; LEN]));
        device.stream.synchronize().unwrap();
        let gate = hold(device);
        late.write(&[1.0; LEN]);
        let pending = bps.push_pull_async("late", late.tensor(), Op::Sum).unwrap();
        bps.push_pull("prompt", &mut prompt.tensor_on(&device.observer), Op::Sum).unwrap();
        assert_eq!(prompt.peek(), [2.0 * size; LEN]);
        assert!(!pending.is_done());
        gate.store(1, Ordering::Release);
        pending.wait().unwrap();
        assert_eq!(late.peek(), [size; LEN]);
    });
    on_every_route();
}

#[test]
fn an_operation_waits_for_another_stream_that_cudarc_knows_to_write_the_slice() {
    as_rank(|bps, device| {
        let mut values = device.put(vec![0_i32; LEN]);
        let writer = device.stream.context().new_stream().unwrap();
        writer.memcpy_htod(&[1; LEN], &mut values.0).unwrap();
        bps.push_pull("values", &mut values, Op::Sum).unwrap();
        assert_eq!(device.take(values), [bps.size() as i32; LEN]);
    });
    on_every_route();
}

#[test]
fn in_stream_orders_later_work_without_blocking_the_host() {
    as_rank(|bps, device| {
        let (values, size) = (used_once(bps, device), bps.size() as f32);
        let copies = [(); 3].map(|()| device.raw(&[0.0; LEN]));
        // Rank 0 starts nothing before the others have returned from all their calls.
        let meet = |is_turn: bool| is_turn.then(|| bps.barrier().unwrap());
        meet(bps.rank() == 0);
        let pending = copies.each_ref().map(|copy| {
            let pending = bps.push_pull_async("values", values.tensor().in_stream(), Op::Sum);
            copy.copy_from(&values);
            pending.unwrap()
        });
        meet(bps.rank() != 0);
        for (copy, power) in copies.iter().zip(1..) {
            assert_eq!(copy.read(), [size.powi(power); LEN]);
        }
        pending.into_iter().for_each(|pending| _ = pending.wait().unwrap());
    });
    on_every_route();
}

#[test]
fn in_stream_waits_on_the_host_where_nothing_can_be_pinned() {
    as_rank(|bps, device| {
        let values = used_once(bps, device);
        let pending = bps.push_pull_async("values", values.tensor().in_stream(), Op::Sum).unwrap();
        assert!(pending.is_done());
        assert_eq!(values.peek(), [3.0; LEN]);
    });
    PAIR_AND_ONE.run_on(Simulation::new().refuse_pinning());
}

#[test]
fn a_verdict_releases_the_callers_stream() {
    as_process(|bps| {
        let device = Device::open();
        let values = used_once(&bps, &device);
        if bps.rank() == 1 {
            bps.barrier().unwrap();
            bps.abort("a test");
            return String::new();
        }
        let start = || bps.push_pull_async("values", values.tensor().in_stream(), Op::Sum).unwrap();
        let pending = [start(), start()];
        let _ = bps.barrier();
        device.stream.synchronize().unwrap();
        for pending in pending {
            assert_eq!(pending.wait().unwrap_err().kind(), ErrorKind::Aborted);
        }
        String::new()
    });
    on_every_route();
}

#[test]
fn a_slice_whose_handle_is_dropped_is_freed_after_its_operation() {
    as_process(|bps| {
        // With one stream only, cudarc frees a slice without making its context current.
        let context = CudaContext::new(number(DEVICE)).unwrap();
        let slice = context.default_stream().clone_htod(&[1_i32; LEN]).unwrap();
        let meet = |is_turn: bool| is_turn.then(|| bps.barrier().unwrap());
        meet(bps.rank() == 0);
        drop(bps.push_pull_async("values", Gpu(slice), Op::Sum).unwrap());
        meet(bps.rank() != 0);
        // No call drives the engine meanwhile, so its own thread ends the operation.
        while Report::own().calls("cuMemFreeAsync") == 0 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        bps.shutdown().unwrap();
        context.check_err().unwrap();
        String::new()
    });
    PAIR.run();
}
