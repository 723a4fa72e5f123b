//! The queue of a member's requests to the coordinator.

use std::sync::mpsc::Sender;

use super::control::Request;

/// Sends to the coordinator without ever waiting. What is sent after the end is dropped.
#[derive(Clone)]
pub(crate) struct ControlSender(pub Sender<Option<Request>>);

impl ControlSender {
    pub fn send(&self, request: Request) {
        let _ = self.0.send(Some(request));
    }
}
