//! The thread that makes all of a NCCL communicator's calls.
//!
//! The engine moves between threads, some of them the user's, but NCCL keeps a group's state with
//! the thread that began it, and may be busy with it after the call has returned.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use byteps_core::internal::device::{Collective, CommunicatorId, DeviceCommunicator};
use byteps_core::{Error, Result};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, TryRecvError};

use super::communicator::Comm;
use crate::device::Context;
use crate::stream::{Event, OwnStream};

/// How often the idle thread asks NCCL for errors, which would leave a collective waiting for ever.
const CHECK_PERIOD: Duration = Duration::from_millis(100);

/// The engine's handle to the thread that makes a communicator's calls.
pub(crate) struct Launcher {
    /// The queue of groups to launch, and the thread. It is `None` only during the drop.
    running: Option<(Sender<Vec<Collective>>, JoinHandle<()>)>,
    stop: Arc<AtomicBool>,
    /// The thread's reports: for each group, the event recorded after it, or else the error that
    /// stopped the thread.
    launched: Receiver<Result<Event>>,
    /// The events of launched groups that have not been seen to finish, oldest first.
    events: std::collections::VecDeque<Event>,
}

impl Launcher {
    pub fn start(
        context: Arc<Context>,
        id: CommunicatorId,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let (sender, groups) = crossbeam_channel::unbounded();
        let (report, launched) = crossbeam_channel::unbounded();
        let stop = Arc::new(AtomicBool::new(false));
        let stream = OwnStream::new(context.clone())?;
        let stopped = stop.clone();
        let run = move || {
            let result = context.enter(|| {
                let comm = Comm::join(id, rank, size, &stream, &stopped)?;
                crate::exit::after_nccl_starts();
                if let Err(error) = launch_all(&comm, &stream, &groups, &report, &stopped) {
                    let _ = report.send(Err(error));
                    // Dropping `comm` aborts it. That must wait until the engine has warned the other
                    // ranks and closed the queue.
                    while groups.recv().is_ok() {}
                }
                Ok(())
            });
            if let Err(error) = result {
                let _ = report.send(Err(error));
            }
        };
        let thread = thread::Builder::new().name("byteps-nccl".into()).spawn(run);
        let thread =
            thread.map_err(|cause| Error::device(format_args!("no thread for NCCL: {cause}")))?;
        Ok(Self { running: Some((sender, thread)), stop, launched, events: Default::default() })
    }

    fn read_reports(&mut self) -> Result<()> {
        loop {
            match self.launched.try_recv() {
                Ok(report) => self.events.push_back(report?),
                Err(TryRecvError::Empty) => return Ok(()),
                Err(TryRecvError::Disconnected) => {
                    return Err(Error::device("NCCL's thread has ended"));
                }
            }
        }
    }
}

/// Launches each group that arrives, until the queue is closed, `stop` is set or NCCL fails.
fn launch_all(
    comm: &Comm<'_>,
    stream: &OwnStream,
    groups: &Receiver<Vec<Collective>>,
    report: &Sender<Result<Event>>,
    stop: &AtomicBool,
) -> Result<()> {
    while !stop.load(Relaxed) {
        match groups.recv_timeout(CHECK_PERIOD) {
            Ok(group) => {
                let event = Event::new(&stream.context)?;
                // SAFETY: the promise made to `DeviceCommunicator::launch`. The stream is our own.
                unsafe {
                    comm.launch(&group)?;
                    event.record(stream.handle)?;
                }
                let _ = report.send(Ok(event));
            }
            Err(RecvTimeoutError::Timeout) => {
                comm.check("a NCCL collective")?;
            }
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    Ok(())
}

impl DeviceCommunicator for Launcher {
    unsafe fn launch(&mut self, group: Vec<Collective>) -> Result<()> {
        // If the thread has ended, polling will say why.
        if let Some((groups, _)) = &self.running {
            let _ = groups.send(group);
        }
        Ok(())
    }

    fn poll_group(&mut self) -> Result<bool> {
        let is_passed = self.events.front().map_or(Ok(false), Event::is_passed)?;
        // Errors are read after the event, so that an event which passed after an error does not count.
        self.read_reports()?;
        if is_passed {
            self.events.pop_front();
        }
        Ok(is_passed)
    }
}

/// Stops and joins the thread, which aborts the communicator and then waits for its stream.
impl Drop for Launcher {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        if let Some((groups, thread)) = self.running.take() {
            drop(groups);
            let _ = thread.join();
        }
    }
}
