//! A member's connection to the coordinator. It has threads of its own, so heartbeats go on however
//! long the rank computes.

use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::rendezvous::send_all;
use crate::protocol::control::{self, MESSAGE_BYTES_MAX, Notice, Request};

/// Sends to the coordinator without ever waiting. What is sent after the end is dropped.
#[derive(Clone)]
pub(crate) struct Control(Sender<Option<Request>>);

impl Control {
    pub fn send(&self, request: Request) {
        let _ = self.0.send(Some(request));
    }
}

pub(crate) struct ControlLink {
    pub control: Control,
    stream: Arc<TcpStream>,
    threads: Vec<JoinHandle<()>>,
}

impl ControlLink {
    /// Sends `hello`, then gives `deliver` every notice, up to a `Verdict`, a `Finish`, or an `Err`
    /// that says how the coordinator was lost. One of those always comes.
    pub fn start(
        stream: TcpStream,
        hello: Request,
        silence_max: Duration,
        mut deliver: impl FnMut(Result<Notice, String>) + Send + 'static,
    ) -> io::Result<Self> {
        let period = (silence_max / 5).min(Duration::from_secs(1));
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(period))?;
        let (sender, requests) = mpsc::channel();
        let mut link =
            Self { control: Control(sender), stream: stream.into(), threads: Vec::new() };
        link.control.send(hello);

        let stream = link.stream.clone();
        let write = move || write_requests(&stream, &requests, period);
        link.threads.push(thread::Builder::new().name("byteps-beat".into()).spawn(write)?);
        let (stream, control) = (link.stream.clone(), link.control.clone());
        let read = move || {
            let last = read_notices(&stream, period, silence_max, &mut deliver);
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

fn hang_up(stream: &TcpStream, control: &Control) {
    let _ = control.0.send(None);
    let _ = stream.shutdown(Shutdown::Both);
}

/// A failed write is left for the reader to find, since a verdict may still be there to read.
fn write_requests(stream: &TcpStream, requests: &Receiver<Option<Request>>, period: Duration) {
    let mut next_beat = std::time::Instant::now() + period;
    loop {
        let now = std::time::Instant::now();
        let request = match requests.recv_timeout(next_beat.saturating_duration_since(now)) {
            Ok(Some(request)) => request,
            Ok(None) | Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                next_beat = next_beat.max(now) + period;
                Request::Heartbeat
            }
        };
        let mut bytes = Vec::new();
        control::encode(&request, &mut bytes);
        if send_all(stream, &bytes).is_err() {
            return;
        }
    }
}

/// Returns the last notice.
fn read_notices(
    mut stream: &TcpStream,
    period: Duration,
    silence_max: Duration,
    deliver: &mut impl FnMut(Result<Notice, String>),
) -> Result<Notice, String> {
    let (mut bytes, mut buffer) = (Vec::new(), [0; 16 << 10]);
    // Counted in timeouts and not by the clock, so that being suspended is not silence.
    let mut silence = Duration::ZERO;
    while silence < silence_max {
        match stream.read(&mut buffer) {
            Ok(0) => return Err("its connection closed".into()),
            Ok(count) => {
                bytes.extend(&buffer[..count]);
                silence = Duration::ZERO;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => silence += period,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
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
