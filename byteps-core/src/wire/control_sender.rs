//! The queue of a member's requests to the coordinator.

// The program's own threads send on this channel. A send on one of crossbeam's would give a C
// program's thread a Rust thread handle that is never freed, and that Valgrind reports as a leak.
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

    /// Tells the reader to stop, although clones of this sender may live on.
    pub fn close(&self) {
        let _ = self.0.send(None);
    }
}
