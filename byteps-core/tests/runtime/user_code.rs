//! The program's own code that byteps runs: wakers, the `Drop` of tensors, `tracing` subscribers and
//! formulas. None of it may hang a job, or leave an operation with a tensor that is gone.

use std::pin::pin;
use std::sync::{Arc, Barrier, Mutex, OnceLock};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use byteps_core::{
    Compression, Config, ErrorKind, Formula, Hyperparameters, KVStore, Memory, Op, Optimizer,
    Result, Runtime, StoreType, Tensor,
};
use crossbeam_channel::{Sender, unbounded};

use crate::job::{ROUTES, TWO_BY_TWO};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Runs an action once: when it is woken, or else when it is dropped.
struct Hook(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Hook {
    fn new(action: impl FnOnce() + Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::new(action))))
    }

    fn fire(&self) {
        let action = self.0.lock().unwrap().take();
        if let Some(action) = action {
            action();
        }
    }
}

impl Wake for Hook {
    fn wake(self: Arc<Self>) {
        self.fire();
    }
}

impl Drop for Hook {
    fn drop(&mut self) {
        self.fire();
    }
}

struct HookedTensor {
    values: [f32; 1],
    _on_drop: Hook,
}

impl Tensor for HookedTensor {
    fn memory(&mut self) -> Result<Memory<'_>> {
        self.values.memory()
    }
}

fn sum_of_ones(bps: &Runtime, name: &str) -> Result<f32> {
    let mut value = 1_f32;
    bps.push_pull(name, &mut value, Op::Sum).map(|_| value)
}

/// A hook that makes a blocking call, and sends its result.
fn calling_hook(bps: &Runtime, results: Sender<Result<f32>>) -> Hook {
    let bps = bps.clone();
    Hook::new(move || results.send(sum_of_ones(&bps, "inner")).unwrap())
}

#[test]
fn a_waker_may_make_a_blocking_call() {
    for job in ROUTES {
        let is_registered = Barrier::new(4);
        job.run(|bps| {
            if bps.rank() > 0 {
                is_registered.wait();
                return assert_eq!(
                    ["outer", "inner"].map(|x| sum_of_ones(&bps, x)),
                    [Ok(4.0), Ok(4.0)]
                );
            }
            let (sender, results) = unbounded();
            let waker = Waker::from(Arc::new(calling_hook(&bps, sender)));
            let mut pending = pin!(bps.push_pull_async("outer", [1_f32], Op::Sum).unwrap());
            assert!(pending.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
            is_registered.wait();
            assert_eq!(results.recv_timeout(TIMEOUT), Ok(Ok(4.0)));
        });
    }
}

#[test]
fn the_drop_of_an_abandoned_tensor_may_make_a_call_while_another_call_blocks() {
    for job in ROUTES {
        let is_abandoned = Barrier::new(4);
        job.run(|bps| {
            let (sender, results) = unbounded();
            if bps.rank() == 0 {
                let tensor = HookedTensor { values: [1.0], _on_drop: calling_hook(&bps, sender) };
                drop(bps.push_pull_async("outer", tensor, Op::Sum).unwrap());
                is_abandoned.wait();
            } else {
                is_abandoned.wait();
                assert_eq!(sum_of_ones(&bps, "outer"), Ok(4.0));
                sender.send(sum_of_ones(&bps, "inner")).unwrap();
            }
            bps.barrier().unwrap();
            assert_eq!(results.recv_timeout(TIMEOUT), Ok(Ok(4.0)));
        });
    }
}

#[test]
fn an_abandoned_tensor_may_hold_the_last_runtime() {
    let is_abandoned = Barrier::new(4);
    TWO_BY_TWO.run(|bps| {
        if bps.rank() > 0 {
            is_abandoned.wait();
            assert_eq!(sum_of_ones(&bps, "outer"), Ok(4.0));
            return bps.shutdown().unwrap();
        }
        let (last, (sender, has_left)) = (bps.clone(), unbounded());
        let leave = Hook::new(move || {
            drop(last);
            sender.send(()).unwrap();
        });
        drop(bps.push_pull_async(
            "outer",
            HookedTensor { values: [1.0], _on_drop: leave },
            Op::Sum,
        ));
        drop(bps);
        is_abandoned.wait();
        has_left.recv_timeout(TIMEOUT).unwrap();
    });
}

#[test]
fn a_tensor_whose_drop_panics_does_not_end_the_job() {
    let is_abandoned = Barrier::new(4);
    TWO_BY_TWO.run(|bps| {
        if bps.rank() == 0 {
            let tensor =
                HookedTensor { values: [1.0], _on_drop: Hook::new(|| panic!("in a drop")) };
            drop(bps.push_pull_async("outer", tensor, Op::Sum).unwrap());
            is_abandoned.wait();
        } else {
            is_abandoned.wait();
            assert_eq!(sum_of_ones(&bps, "outer"), Ok(4.0));
        }
        assert_eq!(sum_of_ones(&bps, "later"), Ok(4.0));
        bps.shutdown().unwrap();
    });
}

/// Runs `work` under a subscriber that calls `on_line` for each line.
fn with_subscriber<R>(on_line: impl Fn() + Send + Sync + 'static, work: impl FnOnce() -> R) -> R {
    let writer = move || {
        on_line();
        std::io::sink()
    };
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    tracing::subscriber::with_default(subscriber.with_writer(writer).finish(), work)
}

/// Unwinds without the panic hook's message.
fn panic_quietly() {
    std::panic::resume_unwind(Box::new("a closed pipe"));
}

#[test]
fn a_subscriber_that_panics_does_no_harm_to_a_job_of_one() {
    let bps = Runtime::start(Config::new()).unwrap();
    let how = Op::Sum.compression(Compression::f16().momentum(0.5));
    let sum = |name| {
        let mut values = vec![1_f32; 1 << 16];
        bps.push_pull(name, &mut values, how).map(|_| values)
    };
    let (under_panics, afterwards) = (with_subscriber(panic_quietly, || sum("a")), sum("b"));
    assert!(afterwards.as_ref().is_ok_and(|values| values[0] == 1.5));
    assert!(under_panics == afterwards);
}

#[test]
fn a_subscriber_that_panics_does_no_harm_to_a_job() {
    TWO_BY_TWO.run(|bps| {
        with_subscriber(panic_quietly, || {
            assert_eq!(sum_of_ones(&bps, "x"), Ok(4.0));
            bps.shutdown().unwrap();
        })
    });
}

#[test]
fn a_subscriber_that_calls_byteps_is_refused() {
    let (sender, results) = unbounded();
    TWO_BY_TWO.run(|bps| {
        let (inner, sender) = (bps.clone(), sender.clone());
        let call = move || {
            let errors = [inner.barrier().err(), inner.shutdown().err(), Some(inner.abort("no"))];
            sender.send(errors).unwrap();
        };
        with_subscriber(call, || {
            for _ in 0..20 {
                assert_eq!(sum_of_ones(&bps, "x"), Ok(4.0));
            }
        });
    });
    let errors = Vec::from_iter(results.try_iter().flatten());
    assert!(!errors.is_empty());
    for error in errors {
        assert!(error.unwrap().to_string().contains("cannot be called from a tracing subscriber"));
    }
}

#[test]
fn a_formula_that_calls_byteps_is_refused() {
    static STORE: OnceLock<KVStore> = OnceLock::new();
    struct Calling;

    impl Formula for Calling {
        const NAME: &str = "calling";
        const MOMENTS: &[&str] = &[];

        fn update(weight: &mut f32, gradient: f32, _: &mut [f32], _: &Hyperparameters<'_>) {
            assert_eq!(STORE.get().unwrap().barrier().unwrap_err().kind(), ErrorKind::Input);
            *weight -= gradient;
        }
    }

    let bps = Runtime::start(Config::new()).unwrap();
    let kv = STORE.get_or_init(|| KVStore::new(&bps, StoreType::DistSync).unwrap());
    kv.init("w", &[3_f32]).unwrap();
    kv.set_optimizer(Optimizer::custom::<Calling>(1.0, &[])).unwrap();
    kv.push("w", &[1_f32]).unwrap();
    let mut weights = [0_f32];
    kv.pull("w", &mut weights).unwrap();
    assert_eq!(weights, [2.0]);
}
