//! A member's connection to the coordinator. It has threads of its own, so heartbeats go on however
//! long the rank computes.

use std::io;
use std::sync::mpsc::RecvTimeoutError;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::connection::ControlConnection;
use super::session::{Session, SessionWriter};
use super::stream::{self, Item};
use crate::membership::heartbeat::{CoordinatorMonitor, HeartbeatTimer};
use crate::net::discovery::DiscoverySocket;
use crate::wire::control::{MESSAGE_BYTES_MAX, Notice};
use crate::wire::control_sender::{ControlReceiver, ControlSender};
use crate::wire::handshake::Secret;
use crate::wire::status::HeartbeatCounters;

/// How soon a write is tried again when the socket's buffer is full.
const FLUSH_PERIOD: Duration = Duration::from_millis(2);

/// The two threads that write to the coordinator and read from it. Dropping this ends both.
pub(crate) struct ControlLink {
    pub control: ControlSender,
    writer: SessionWriter,
    threads: Vec<JoinHandle<()>>,
}

impl ControlLink {
    /// Starts the threads. `deliver` gets every `Notice` from the coordinator, and the last is
    /// always a `Verdict` or a `Finish`: the loss of the coordinator becomes a verdict like any
    /// other. A connection that breaks is made again, and no message is lost or repeated.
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
        let coordinator = connection.address();
        let discovery = DiscoverySocket::new(coordinator, secret)?;
        let (control, requests) = ControlSender::new();
        let session = Session::new(connection, silence_max)?;
        let mut link = Self { control, writer: session.writer.clone(), threads: Vec::new() };

        let writer = link.writer.clone();
        let timer = HeartbeatTimer::new(Instant::now(), silence_max);
        let write = move || write_requests(&writer, &requests, timer, counters);
        link.threads.push(thread::Builder::new().name("byteps-beat".into()).spawn(write)?);

        let control = link.control.clone();
        let monitor = CoordinatorMonitor::new(Instant::now(), silence_max, coordinator);
        let read = move || {
            let mut session = session;
            let last = read_notices(&mut session, discovery, monitor, &mut deliver);
            deliver(last);
            hang_up(&session.writer, &control);
        };
        link.threads.push(thread::Builder::new().name("byteps-control".into()).spawn(read)?);
        Ok(link)
    }
}

impl Drop for ControlLink {
    fn drop(&mut self) {
        hang_up(&self.writer, &self.control);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn hang_up(writer: &SessionWriter, control: &ControlSender) {
    control.close();
    writer.hang_up();
}

/// Sends the queued requests and the heartbeats, until the queue is closed.
fn write_requests(
    writer: &SessionWriter,
    requests: &ControlReceiver,
    mut timer: HeartbeatTimer,
    counters: impl Fn() -> HeartbeatCounters,
) {
    loop {
        let mut timeout = timer.poll_timeout().saturating_duration_since(Instant::now());
        if writer.flush() {
            timeout = timeout.min(FLUSH_PERIOD);
        }
        let request = match requests.recv_timeout(timeout) {
            Ok(None) | Err(RecvTimeoutError::Disconnected) => return,
            Ok(request) => request,
            Err(RecvTimeoutError::Timeout) => timer.poll_heartbeat(Instant::now(), counters()),
        };
        if let Some(request) = request {
            writer.send(&request);
        }
    }
}

/// Passes the coordinator's messages to `deliver` until the job ends or the coordinator is lost.
/// Returns the final `Notice::Verdict` or `Notice::Finish`.
fn read_notices(
    session: &mut Session,
    discovery: DiscoverySocket,
    mut monitor: CoordinatorMonitor,
    deliver: &mut impl FnMut(Notice),
) -> Notice {
    let mut received = Vec::new();
    let mut buffer = [0; 16 << 10];
    loop {
        if let Some(verdict) = monitor.poll_verdict() {
            return Notice::Verdict(verdict);
        }
        let now = Instant::now();
        let due = session.due(now).into_iter().fold(monitor.poll_timeout(), Instant::min);
        let timeout = due.saturating_duration_since(now);
        let sockets =
            [&discovery.listener].into_iter().chain(session.sockets().map(|socket| &**socket));
        let mut watched = Vec::from_iter(sockets.map(|one| PollFd::new(one, PollFlags::IN)));
        // The poll can only fail by being interrupted, and then nothing is ready.
        let _ = rustix::event::poll(&mut watched, Timespec::try_from(timeout).ok().as_ref());
        let is_asked = !watched[0].revents().is_empty();
        if is_asked && !discovery.answer() {
            // If this process is out of file descriptors, `accept` fails and the listener stays
            // readable. Sleep, so that this loop does not spin.
            thread::sleep(Duration::from_millis(10));
        }
        let now = Instant::now();
        match session.read(now, &mut buffer) {
            Ok(0) => monitor.handle_timeout(now),
            Ok(count) => {
                received.extend(&buffer[..count]);
                monitor.handle_data(now);
            }
            Err(cause) => monitor.handle_closed(&cause),
        }
        while let Some(decoded) = stream::decode(&mut received, MESSAGE_BYTES_MAX).transpose() {
            let notice = match decoded {
                Ok(Item::Message(notice)) => notice,
                Ok(Item::Acknowledgement(count)) if session.acknowledge(count).is_ok() => continue,
                _ => {
                    let cause = "what it sent is not the protocol of this version of byteps";
                    monitor.handle_closed(cause);
                    break;
                }
            };
            if matches!(notice, Notice::Verdict(_) | Notice::Finish) {
                return notice;
            }
            monitor.handle_notice(&notice);
            deliver(notice);
        }
    }
}
