//! Runs a rank's workload on a real `Runtime`, whose engine the simulator drives.
//!
//! A workload blocks in its calls, so it needs a stack, and gets a thread for that. The thread and the
//! simulator take turns: each sleeps while the other runs. So a seed still decides everything.

use std::cell::OnceCell;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};

use super::caller::Returned;
use super::workload::{STEPS, Workload};
use crate::engine::{Engine, Progress};
use crate::error::Error;
use crate::runtime::Runtime;

/// Why a program's thread hands control back to the simulator.
enum Pause {
    /// It waits for the completion at this address.
    Blocked(usize),
    /// It computes for this much simulated time.
    Computes(Duration),
    /// A step has returned.
    Returned(Returned),
}

/// The program's end of its two channels with the simulator.
struct Turns {
    pauses: Sender<Pause>,
    resumes: Receiver<()>,
}

thread_local!(static TURNS: OnceCell<Turns> = const { OnceCell::new() });

/// Sleeps until the simulator resumes this thread. Returns false at once if it runs no program.
fn pause(reason: Pause) -> bool {
    let paused = TURNS.try_with(|turns| {
        let Some(turns) = turns.get() else { return false };
        turns.pauses.send(reason).unwrap();
        turns.resumes.recv().unwrap();
        true
    });
    paused.unwrap_or(false)
}

/// On a program's thread, lets the simulator run until the completion at `address` may be done.
/// Returns whether this is such a thread.
pub(crate) fn block_on(address: usize) -> bool {
    pause(Pause::Blocked(address))
}

/// The simulator's handle to a program. Its thread has lent tensors to the engine, so it must be
/// dropped after the engine.
pub(super) struct Program {
    progress: Arc<Progress>,
    pauses: Receiver<Pause>,
    resumes: Sender<()>,
    thread: Option<JoinHandle<()>>,
    /// While the program is blocked, how many operations had finished when it blocked.
    blocked_after: Option<u64>,
    pub returned: Vec<Returned>,
}

impl Program {
    /// Makes a program that starts at the first `resume`. It computes for `compute_time` before each step.
    pub fn new(
        workload: Workload,
        compute_time: Duration,
        runtime: Runtime,
        progress: Arc<Progress>,
    ) -> Self {
        let (pause_sender, pauses) = bounded(1);
        let (resumes, resume_receiver) = bounded(1);
        let subscriber = tracing::dispatcher::get_default(Clone::clone);
        let thread = thread::spawn(move || {
            let _subscriber = tracing::dispatcher::set_default(&subscriber);
            resume_receiver.recv().unwrap();
            TURNS.with(|turns| {
                turns.get_or_init(|| Turns { pauses: pause_sender, resumes: resume_receiver });
            });
            run(workload, compute_time, runtime);
        });
        let thread = Some(thread);
        Self { progress, pauses, resumes, thread, blocked_after: None, returned: Vec::new() }
    }

    /// Runs the program until it blocks, ends, or computes for the time that this returns.
    pub fn resume(&mut self, engine: &mut Engine) -> Option<Duration> {
        let was_awaited = engine.watchdog.awaited.take();
        let mut compute_time = None;
        match self.run_until_pause() {
            Some(Pause::Blocked(address)) => {
                let same_wait = was_awaited.filter(|&(earlier, _)| earlier == address);
                engine.watchdog.awaited = same_wait.or(Some((address, None)));
                self.blocked_after = Some(engine.meter.operations.get());
            }
            Some(Pause::Computes(time)) => compute_time = Some(time),
            _ => {}
        }
        self.progress.sync_with_simulated(engine);
        compute_time
    }

    /// Passes on what the engine has done. Returns whether a blocked program should be resumed. If the
    /// job has ended, the program runs to its end at once.
    pub fn collect(&mut self, engine: &mut Engine) -> bool {
        self.progress.sync_with_simulated(engine);
        if engine.outcome().is_some() {
            while self.run_until_pause().is_some() {}
            return false;
        }
        self.blocked_after.take_if(|count| *count < engine.meter.operations.get()).is_some()
    }

    /// Gives the program's thread its turn. Returns `None` once the thread has ended.
    fn run_until_pause(&mut self) -> Option<Pause> {
        while self.thread.is_some() {
            self.resumes.send(()).unwrap();
            match self.pauses.recv() {
                Ok(Pause::Returned(returned)) => self.returned.push(returned),
                Ok(pause) => return Some(pause),
                Err(_) => {
                    let has_panicked = self.thread.take()?.join().is_err();
                    assert!(!has_panicked || thread::panicking(), "a rank's program panicked");
                }
            }
        }
        None
    }
}

impl Drop for Program {
    /// Ends the thread of a rank that died or froze in the simulation.
    fn drop(&mut self) {
        self.progress.end_simulated(Err(Error::shut_down()));
        while self.run_until_pause().is_some() {}
    }
}

/// The body of a program's thread. It reports each step's result, and stops at the first error.
fn run(workload: Workload, compute_time: Duration, runtime: Runtime) {
    let mut steps_done = 0;
    let result = workload.run(&runtime, |values| {
        let values = values.iter().copied().map(f64::from).collect();
        pause(Pause::Returned((steps_done, Ok(values))));
        steps_done += 1;
        if steps_done < STEPS {
            pause(Pause::Computes(compute_time));
        }
    });
    if let Err(error) = result {
        pause(Pause::Returned((steps_done, Err(error))));
    }
    // The checker learns how the job ended from the engine.
    let _ = runtime.shutdown();
}
