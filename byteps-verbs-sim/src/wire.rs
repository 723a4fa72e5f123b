//! The adapter's side of a queue pair. One thread sends its writes, and another takes the peer's. They travel over
//! Unix sockets, so the peer may be in another process.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::devices::Behaviour;
use crate::queue_pair::QueuePair;
use crate::require;
use crate::sys::*;

/// How long an idle adapter may take to report that its writes have finished.
const REPORT_DELAY_MICROS_MAX: u64 = 1000;

/// Now and then it may take so many times as long, in which the peer can read a whole ring.
const SLOW_REPORT_FACTOR: u64 = 8;

/// A flaky queue pair lasts for so many writes. That is enough for the measurement at start-up.
const FLAKY_WRITES: std::ops::Range<u32> = 100..300;

const GENERAL_ERROR: u32 = 21;
const RECEIVED_WRITE: u32 = IBV_WC_RECV + 1;

#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    pub gid: [u64; 2],
    pub number: u64,
}

impl Address {
    fn socket(self) -> SocketAddr {
        let name = format!("byteps-verbs-sim-{:x?}-{}", self.gid, self.number);
        SocketAddr::from_abstract_name(name).unwrap()
    }
}

/// What comes before a write's bytes.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Packet {
    source: Address,
    target: u64,
    key: u32,
    opcode: u32,
    immediate: u32,
    len: u32,
    sequence: u32,
    mtu: u32,
}

pub struct Request {
    id: u64,
    ranges: Vec<ibv_sge>,
    packet: Packet,
}

impl Request {
    pub fn new(request: &ibv_send_wr, ranges: Vec<ibv_sge>) -> Self {
        let &ibv_send_wr { wr_id, opcode, imm_data, remote_addr, rkey, .. } = request;
        let packet = Packet {
            target: remote_addr,
            key: rkey,
            opcode,
            immediate: imm_data,
            ..Packet::default()
        };
        Self { id: wr_id, ranges, packet }
    }
}

pub struct Wire {
    listener: UnixListener,
    streams: Mutex<Vec<Arc<UnixStream>>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Wire {
    pub fn listen(address: Address) -> io::Result<Self> {
        let listener = UnixListener::bind_addr(&address.socket())?;
        Ok(Self { listener, streams: Mutex::default(), threads: Mutex::default() })
    }

    pub fn start(pair: &Arc<QueuePair>) {
        let (sender, receiver) = (pair.clone(), pair.clone());
        let threads =
            [thread::spawn(move || send(&sender)), thread::spawn(move || _ = receive(&receiver))];
        pair.wire.threads.lock().unwrap().extend(threads);
    }

    pub fn stop(pair: &QueuePair) {
        pair.state.lock().unwrap().is_destroyed = true;
        pair.has_changed.notify_all();
        // SAFETY: the descriptor is open. Shutting it down wakes the thread that accepts.
        unsafe { libc::shutdown(pair.wire.listener.as_raw_fd(), libc::SHUT_RDWR) };
        for stream in pair.wire.streams.lock().unwrap().iter() {
            let _ = stream.shutdown(Shutdown::Both);
        }
        pair.wire.threads.lock().unwrap().drain(..).for_each(|thread| thread.join().unwrap());
    }
}

/// Notes a new stream, so that `Wire::stop` can end any wait on it.
fn adopt(pair: &QueuePair, stream: UnixStream) -> io::Result<Arc<UnixStream>> {
    let stream = Arc::new(stream);
    pair.wire.streams.lock().unwrap().push(stream.clone());
    if pair.state.lock().unwrap().is_destroyed {
        Err(io::ErrorKind::BrokenPipe.into())
    } else {
        Ok(stream)
    }
}

/// Sends the posted writes in order, until the queue pair is destroyed or one of them fails.
fn send(pair: &QueuePair) {
    let behaviour = pair.domain.context.behaviour;
    let mut writes_left = matches!(behaviour, Behaviour::Flaky | Behaviour::Dying)
        .then(|| fastrand::u32(FLAKY_WRITES));
    let mut stream = None;
    let mut unreported: Vec<(Request, Vec<u8>)> = Vec::new();
    while let Some(mut request) = next_request(pair, &mut unreported) {
        let bytes = pair.domain.read(&request.ranges);
        request.packet.len = bytes.len() as u32;
        writes_left = writes_left.map(|left| left - 1);
        let must_fail = writes_left == Some(0);
        let is_lost = behaviour == Behaviour::Unplugged || (must_fail && fastrand::bool());
        let is_delivered = !is_lost && transmit(pair, &mut stream, &request.packet, &bytes).is_ok();
        if is_delivered && !must_fail {
            unreported.push((request, bytes));
            continue;
        }
        report(pair, &mut unreported);
        pair.state.lock().unwrap().has_failed = true;
        if must_fail {
            pair.domain.context.gid_index.fetch_xor(1, Relaxed);
            pair.domain.context.is_down.store(behaviour == Behaviour::Dying, Relaxed);
        }
        let status = if is_delivered { GENERAL_ERROR } else { IBV_WC_RETRY_EXC_ERR };
        // The other fields of a failed completion hold garbage.
        let entry =
            ibv_wc { wr_id: request.id, status, opcode: fastrand::u32(..), ..Default::default() };
        return pair.send_completions.push(entry, &pair.sends);
    }
}

/// Waits for a posted write, and meanwhile reports the finished ones after a random delay.
fn next_request(pair: &QueuePair, unreported: &mut Vec<(Request, Vec<u8>)>) -> Option<Request> {
    if fastrand::u32(..64) == 0 {
        report(pair, unreported);
    }
    let mut state = pair.state.lock().unwrap();
    while !state.is_destroyed {
        if let Some(mut request) = state.requests.pop_front() {
            let sequence = state.send_sequence;
            state.send_sequence += 1;
            request.packet =
                Packet { source: pair.address, sequence, mtu: state.mtu, ..request.packet };
            return Some(request);
        }
        if unreported.is_empty() {
            state = pair.has_changed.wait(state).unwrap();
            continue;
        }
        let factor = if fastrand::u32(..8) == 0 { SLOW_REPORT_FACTOR } else { 1 };
        let delay = Duration::from_micros(fastrand::u64(..factor * REPORT_DELAY_MICROS_MAX));
        let (waited, outcome) = pair.has_changed.wait_timeout(state, delay).unwrap();
        state = waited;
        if outcome.timed_out() {
            report(pair, unreported);
        }
    }
    None
}

/// Reports the delivered writes as finished. Until now, the adapter might have had to send them again.
fn report(pair: &QueuePair, unreported: &mut Vec<(Request, Vec<u8>)>) {
    for (request, bytes) in unreported.drain(..) {
        require(
            pair.domain.read(&request.ranges) == bytes,
            "memory changed before its write finished",
        );
        pair.send_completions.push(ibv_wc { wr_id: request.id, ..Default::default() }, &pair.sends);
    }
}

/// Sends one write, and waits for the peer's adapter to acknowledge it.
fn transmit(
    pair: &QueuePair,
    stream: &mut Option<Arc<UnixStream>>,
    packet: &Packet,
    bytes: &[u8],
) -> io::Result<()> {
    let mut stream: &UnixStream = match stream {
        Some(stream) => stream,
        None => {
            let peer = pair.state.lock().unwrap().peer;
            stream.insert(adopt(pair, UnixStream::connect_addr(&peer.socket())?)?)
        }
    };
    stream.write_all(bytemuck::bytes_of(packet))?;
    stream.write_all(bytes)?;
    stream.read_exact(&mut [0])
}

/// Takes the peer's writes, until either queue pair fails or is destroyed.
fn receive(pair: &QueuePair) -> io::Result<()> {
    let stream = adopt(pair, pair.wire.listener.accept()?.0)?;
    let mut stream = &*stream;
    loop {
        let mut packet = Packet::default();
        stream.read_exact(bytemuck::bytes_of_mut(&mut packet))?;
        let mut bytes = vec![0; packet.len as usize];
        stream.read_exact(&mut bytes)?;

        let mut state = pair.state.lock().unwrap();
        if state.has_failed {
            return stream.shutdown(Shutdown::Both);
        }
        require(state.phase >= IBV_QPS_RTR, "a packet came before the receiver was ready");
        let expected = (state.peer, state.receive_sequence, state.mtu);
        require((packet.source, packet.sequence, packet.mtu) == expected, "the two ends disagree");
        state.receive_sequence += 1;
        let id = state.receive_ids.pop_front();
        require(id.is_some(), "a packet found no receive request");
        let is_write = packet.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        if is_write {
            require(state.allows_writes, "the queue pair does not allow writes");
            pair.domain.write(packet.target, packet.key, &bytes);
        } else {
            require(packet.opcode == IBV_WR_SEND_WITH_IMM && bytes.is_empty(), "a send with bytes");
        }
        drop(state);
        let entry = ibv_wc {
            wr_id: id.unwrap_or_default(),
            opcode: if is_write { RECEIVED_WRITE } else { IBV_WC_RECV },
            byte_len: packet.len,
            imm_data: packet.immediate,
            ..Default::default()
        };
        pair.receive_completions.push(entry, &pair.receives);
        stream.write_all(&[0])?;
    }
}
