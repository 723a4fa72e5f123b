//! The queue of a member's requests to the coordinator.

// This is std's channel because the program's own threads send on it. A send on a crossbeam channel
// would give a C program's thread a Rust thread handle that is never freed, and that Valgrind
// reports as a leak.
use std::sync::mpsc::{Receiver, Sender, channel};

use super::control::Request;

/// Queues requests for the coordinator without ever waiting. A request that is sent after the
/// reader has stopped is dropped.
#[derive(Clone)]
pub(crate) struct ControlSender(Sender<Option<Request>>);

/// The reading end of a `ControlSender`'s queue. `None` tells the reader to stop.
pub(crate) type ControlReceiver = Receiver<Option<Request>>;

impl ControlSender {
    pub fn new() -> (Self, ControlReceiver) {
        let (sender, receiver) = channel();
        (Self(sender), receiver)
    }

    pub fn send(&self, request: Request) {
        let _ = self.0.send(Some(request));
    }

    /// Tells the thread that reads the requests to stop, although clones of this sender may live
    /// on.
    pub fn close(&self) {
        let _ = self.0.send(None);
    }
}
