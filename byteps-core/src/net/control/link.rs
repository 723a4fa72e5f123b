//! A member's connection to the coordinator. It has threads of its own, so heartbeats go on however
//! long the rank computes.

use std::io::{self, Read};
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::connection::ControlConnection;
use crate::membership::heartbeat::{CoordinatorMonitor, HeartbeatTimer};
use crate::net::discovery::DiscoverySocket;
use crate::sys::sockets::is_transient;
use crate::wire::control::{self, MESSAGE_BYTES_MAX, Notice};
use crate::wire::control_sender::{ControlReceiver, ControlSender};
use crate::wire::handshake::Secret;
use crate::wire::status::HeartbeatCounters;

/// The two threads that write to the coordinator and read from it. Dropping this ends both.
pub(crate) struct ControlLink {
    pub control: ControlSender,
    connection: Arc<ControlConnection>,
    threads: Vec<JoinHandle<()>>,
}

impl ControlLink {
    /// Starts the threads. `deliver` gets every `Notice` from the coordinator, and the last is
    /// always a `Verdict` or a `Finish`: the loss of the coordinator becomes a verdict like any
    /// other.
    ///
    /// The reading thread also tells `byteps status` where the coordinator is, and the `secret`
    /// that authenticates to the coordinator.
    pub fn start(
        connection: ControlConnection,
        secret: Secret,
        silence_max: Duration,
        counters: impl Fn() -> HeartbeatCounters + Send + 'static,
        mut deliver: impl FnMut(Notice) + Send + 'static,
    ) -> io::Result<Self> {
        let coordinator = connection.stream.peer_addr()?;
        let discovery = DiscoverySocket::new(coordinator, secret)?;
        let (control, requests) = ControlSender::new();
        let mut link = Self { control, connection: connection.into(), threads: Vec::new() };

        let connection = link.connection.clone();
        let timer = HeartbeatTimer::new(Instant::now(), silence_max);
        let write = move || write_requests(&connection, &requests, timer, counters);
        link.threads.push(thread::Builder::new().name("byteps-beat".into()).spawn(write)?);

        let connection = link.connection.clone();
        let control = link.control.clone();
        let monitor = CoordinatorMonitor::new(Instant::now(), silence_max, coordinator);
        let read = move || {
            let last = read_notices(&connection, discovery, monitor, &mut deliver);
            deliver(last);
            hang_up(&connection, &control);
        };
        link.threads.push(thread::Builder::new().name("byteps-control".into()).spawn(read)?);
        Ok(link)
    }
}

impl Drop for ControlLink {
    fn drop(&mut self) {
        hang_up(&self.connection, &self.control);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn hang_up(connection: &ControlConnection, control: &ControlSender) {
    control.close();
    let _ = connection.stream.shutdown(Shutdown::Both);
}

/// Sends the queued requests and the heartbeats, until the queue is closed or a write fails. A
/// failed write is not reported here: the reading thread will see the broken connection, and may
/// first read a verdict.
fn write_requests(
    connection: &ControlConnection,
    requests: &ControlReceiver,
    mut timer: HeartbeatTimer,
    counters: impl Fn() -> HeartbeatCounters,
) {
    loop {
        let timeout = timer.poll_timeout().saturating_duration_since(Instant::now());
        let request = match requests.recv_timeout(timeout) {
            Ok(None) | Err(RecvTimeoutError::Disconnected) => return,
            Ok(request) => request,
            Err(RecvTimeoutError::Timeout) => timer.poll_heartbeat(Instant::now(), counters()),
        };
        if request.is_some_and(|request| connection.send(&request).is_err()) {
            return;
        }
    }
}

/// Passes the coordinator's messages to `deliver` until the job ends or the coordinator is lost.
/// Returns the final `Notice::Verdict` or `Notice::Finish`.
fn read_notices(
    connection: &ControlConnection,
    discovery: DiscoverySocket,
    mut monitor: CoordinatorMonitor,
    deliver: &mut impl FnMut(Notice),
) -> Notice {
    let mut stream = &*connection.stream;
    let mut received = Vec::new();
    let mut buffer = [0; 16 << 10];
    loop {
        if let Some(verdict) = monitor.poll_verdict() {
            return Notice::Verdict(verdict);
        }
        let timeout = monitor.poll_timeout().saturating_duration_since(Instant::now());
        let mut watched =
            [PollFd::new(stream, PollFlags::IN), PollFd::new(&*discovery.listener, PollFlags::IN)];
        // The poll can only fail by being interrupted, and then nothing is ready.
        let _ = rustix::event::poll(&mut watched, Timespec::try_from(timeout).ok().as_ref());
        let [is_readable, is_asked] = watched.map(|one| !one.revents().is_empty());
        if is_asked && !discovery.answer() {
            // If this process is out of file descriptors, `accept` fails and the listener stays
            // readable. Sleep, so that this loop does not spin.
            thread::sleep(Duration::from_millis(10));
        }
        if !is_readable {
            monitor.handle_timeout(Instant::now());
            continue;
        }
        match stream.read(&mut buffer) {
            Ok(count @ 1..) => {
                received.extend(&buffer[..count]);
                monitor.handle_data(Instant::now());
            }
            Err(error) if is_transient(&error) => monitor.handle_timeout(Instant::now()),
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => {
                monitor.handle_closed(&error.to_string());
            }
            _ => monitor.handle_closed("its connection closed"),
        }
        while let Some(decoded) = control::decode(&mut received, MESSAGE_BYTES_MAX).transpose() {
            let Ok(notice) = decoded else {
                monitor.handle_closed("what it sent is not the protocol of this version of byteps");
                break;
            };
            if matches!(notice, Notice::Verdict(_) | Notice::Finish) {
                return notice;
            }
            monitor.handle_notice(&notice);
            deliver(notice);
        }
    }
}
