//! A member's connection to the coordinator. It has threads of its own, so heartbeats go on however
//! long the rank computes.

use std::io::{self, Read};
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::control_call::ControlCall;
use super::discovery::DiscoverySocket;
use crate::sys::sockets::is_passing;
use crate::wire::control::{self, MESSAGE_BYTES_MAX, Notice, Request};
use crate::wire::control_sender::ControlSender;
use crate::wire::status::HeartbeatCounters;

pub(crate) struct ControlLink {
    pub control: ControlSender,
    stream: Arc<ControlCall>,
    threads: Vec<JoinHandle<()>>,
}

impl ControlLink {
    /// Gives `deliver` every notice, up to a `Verdict`, a `Finish`, or an `Err`
    /// that says how the coordinator was lost. One of those always comes.
    pub fn start(
        (stream, beacon): (ControlCall, DiscoverySocket),
        silence_max: Duration,
        pulse: impl Fn() -> HeartbeatCounters + Send + 'static,
        mut deliver: impl FnMut(Result<Notice, String>) + Send + 'static,
    ) -> io::Result<Self> {
        let period = control::heartbeat_period(silence_max);
        let (sender, requests) = mpsc::channel();
        let mut link =
            Self { control: ControlSender(sender), stream: stream.into(), threads: Vec::new() };

        let stream = link.stream.clone();
        let write = move || write_requests(&stream, &requests, period, pulse);
        link.threads.push(thread::Builder::new().name("byteps-beat".into()).spawn(write)?);
        let (stream, control) = (link.stream.clone(), link.control.clone());
        let read = move || {
            let last = read_notices((&stream, beacon), period, silence_max, &mut deliver);
            deliver(last);
            hang_up(&stream, &control);
        };
        link.threads.push(thread::Builder::new().name("byteps-control".into()).spawn(read)?);
        Ok(link)
    }
}

impl Drop for ControlLink {
    fn drop(&mut self) {
        hang_up(&self.stream, &self.control);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

fn hang_up(stream: &ControlCall, control: &ControlSender) {
    let _ = control.0.send(None);
    let _ = stream.0.shutdown(Shutdown::Both);
}

/// A failed write is left for the reader to find, since a verdict may still be there to read.
fn write_requests(
    stream: &ControlCall,
    requests: &Receiver<Option<Request>>,
    period: Duration,
    pulse: impl Fn() -> HeartbeatCounters,
) {
    let mut next_beat = Instant::now() + period;
    loop {
        let now = Instant::now();
        let request = match requests.recv_timeout(next_beat.saturating_duration_since(now)) {
            Ok(Some(request)) => request,
            Ok(None) | Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                next_beat = next_beat.max(now) + period;
                Request::Heartbeat(pulse())
            }
        };
        if stream.send(&request).is_err() {
            return;
        }
    }
}

/// Returns the last notice.
fn read_notices(
    (ControlCall(stream), beacon): (&ControlCall, DiscoverySocket),
    period: Duration,
    silence_max: Duration,
    deliver: &mut impl FnMut(Result<Notice, String>),
) -> Result<Notice, String> {
    let (mut bytes, mut buffer) = (Vec::new(), [0; 16 << 10]);
    let (mut stream, mut silence, timeout) =
        (&**stream, Duration::ZERO, Timespec::try_from(period).ok());
    while silence < silence_max {
        let mut watched =
            [PollFd::new(stream, PollFlags::IN), PollFd::new(&*beacon.listener, PollFlags::IN)];
        // It can only be interrupted, and then nothing is ready.
        let (since, _) = (Instant::now(), rustix::event::poll(&mut watched, timeout.as_ref()));
        let [has_news, is_called] = watched.map(|one| !one.revents().is_empty());
        if is_called && !beacon.answer() {
            // Without a descriptor for the caller, it stays ready.
            thread::sleep(Duration::from_millis(10));
        }
        // No more than one wait, so that being suspended is not silence.
        silence += since.elapsed().min(period);
        if !has_news {
            continue;
        }
        match stream.read(&mut buffer) {
            Ok(0) => return Err("its connection closed".into()),
            Ok(count) => {
                bytes.extend(&buffer[..count]);
                silence = Duration::ZERO;
            }
            Err(error) if is_passing(&error) => {}
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {
                return Err("its connection closed".into());
            }
            Err(error) => return Err(error.to_string()),
        }
        let garbled = |_| "what it sent is not the protocol of this version of byteps";
        while let Some(notice) = control::decode(&mut bytes, MESSAGE_BYTES_MAX).map_err(garbled)? {
            match notice {
                Notice::Verdict(_) | Notice::Finish => return Ok(notice),
                _ => deliver(Ok(notice)),
            }
        }
    }
    Err(format!("it sent no heartbeat for {silence_max:?} (the limit is BYTEPS_HEARTBEAT_TIMEOUT)"))
}
