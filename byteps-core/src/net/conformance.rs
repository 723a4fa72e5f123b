//! What every `Transport` must do, checked on each of them.

use std::collections::HashMap;
use std::thread;
use std::time::{Duration, Instant};

use mio::{Events, Poll};

use super::fabric::{ControlRoute, Fabric, PeerHandshakes};
use super::neighbours::NeighbourTransport;
use super::rdma::{Adapter, LocalProcess, RdmaSettings};
use super::{Acceptor, Endpoint, NewLink, Readiness, ReceiveBuffer, Retention, Transport};
use crate::compute::kernels::Weighting;
use crate::plan::{Key, Peer, Rule, Signature};
use crate::shm::ring_size::RingSize;
use crate::shm::segment::HostMemory;
use crate::tensor::registrable::Pages;
use crate::tensor::{DType, Span};
use crate::wire::fault::Fault;
use crate::wire::frame::{Header, Kind, Outgoing};
use crate::wire::handshake::Secret;

const PATIENCE: Duration = Duration::from_secs(60);
const PAGES_BYTES: usize = 32 << 20;

/// One end of a link, with the lane that uses it.
struct End {
    transport: Box<dyn Transport>,
    poll: Poll,
    lane: Lane,
}

/// Checks all that a transport tells it. Each frame's `round` is its number.
struct Lane {
    peer: Peer,
    retention: Retention,
    has_room: bool,
    /// The payloads that the transport has not given back, and whether it has reported each as written.
    lent: HashMap<u64, (Span, bool)>,
    /// The memory of the payloads that have an even number, which an RDMA adapter can read in place.
    pages: Pages,
    pages_used: usize,
    /// The memory of the other payloads.
    heap: HashMap<u64, Vec<u8>>,
    incoming: Vec<u8>,
    sent: u64,
    received: u64,
}

fn payload(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(number).fill(&mut bytes);
    bytes
}

impl Lane {
    /// Makes the payload of a frame, and keeps it until the frame is released.
    fn lend(&mut self, number: u64, len: usize) -> Span {
        let span = if number.is_multiple_of(2) {
            self.pages_used += len;
            self.pages.span().slice(self.pages_used - len..self.pages_used)
        } else {
            Span::of(self.heap.entry(number).or_insert(vec![0; len]))
        };
        // SAFETY: nothing else has used this memory.
        unsafe { span.bytes_mut() }.copy_from_slice(&payload(number, len));
        self.lent.insert(number, (span, false));
        span
    }
}

// SAFETY: `incoming` is replaced only in `buffer_for`, and read only in `received`.
unsafe impl Endpoint for Lane {
    fn buffer_for(&mut self, from: Peer, header: &Header) -> Result<Option<ReceiveBuffer>, Fault> {
        assert_eq!((from, header.round), (self.peer, self.received));
        self.incoming = vec![0; header.packet_bytes as usize];
        Ok(self
            .has_room
            .then(|| ReceiveBuffer { payload: Span::of(&mut self.incoming), block: None }))
    }

    fn received(&mut self, _: Peer, header: Header, _: ReceiveBuffer) -> Result<(), Fault> {
        assert_eq!(header.round, self.received);
        assert!(self.incoming == payload(header.round, header.packet_bytes as usize));
        self.received += 1;
        Ok(())
    }

    fn retention(&self, _: &Outgoing) -> Retention {
        self.retention
    }

    fn written(&mut self, frame: &Outgoing) {
        let (_, is_written) = self.lent.get_mut(&frame.header.round).unwrap();
        assert!(!std::mem::replace(is_written, true));
    }

    fn released(&mut self, frame: Outgoing) {
        let (span, is_written) = self.lent.remove(&frame.header.round).unwrap();
        assert!(is_written);
        // A transport that read the payload from now on would deliver wrong bytes.
        // SAFETY: the payload lies in `pages` or `heap`, and the transport has given it back.
        std::hint::black_box(unsafe { span.bytes_mut() }).fill(0xee);
        self.heap.remove(&frame.header.round);
    }
}

impl End {
    fn new(me: usize, transport: Box<dyn Transport>, poll: Poll) -> Self {
        let (peer, retention) = (Peer { member: 1 - me, lane: 0 }, Retention::UntilAcknowledged);
        let (lent, heap, incoming, pages_used, sent, received) = Default::default();
        let (pages, has_room) = (Pages::new(PAGES_BYTES).unwrap(), true);
        let lane = Lane {
            peer,
            retention,
            has_room,
            lent,
            pages,
            pages_used,
            heap,
            incoming,
            sent,
            received,
        };
        Self { transport, poll, lane }
    }

    fn send(&mut self, len: usize) {
        let number = self.lane.sent;
        self.lane.sent += 1;
        let header = Header {
            kind: Kind::Push,
            view_number: 0,
            key: Key(0),
            round: number,
            signature: Signature::new(0, DType::U8, Rule::Barrier),
            weighting: Weighting::default(),
            last: 0,
            has_payload: len > 0,
            packet_bytes: len as u32,
        };
        let frame = Outgoing { header, payload: self.lane.lend(number, len), block: None };
        // SAFETY: the lane keeps the bytes as they are until the frame is released.
        assert!(unsafe { self.transport.send(self.lane.peer, frame) }.is_ok());
    }

    /// Runs the transport once, and returns whether it has more to do at once.
    fn take_turn(&mut self) -> bool {
        let mut events = Events::with_capacity(8);
        self.poll.poll(&mut events, Some(Duration::ZERO)).unwrap();
        for event in &events {
            self.transport.notify(Readiness {
                token: event.token().0,
                is_readable: event.is_readable(),
                is_writable: event.is_writable(),
                is_closed: event.is_read_closed() || event.is_error(),
            });
        }
        self.transport.poll(&mut self.lane).unwrap()
    }
}

fn run_until(ends: &mut [End; 2], mut is_done: impl FnMut(&[End; 2]) -> bool) {
    let start = Instant::now();
    while !is_done(ends) {
        assert!(start.elapsed() < PATIENCE, "the transports are stuck");
        ends.iter_mut().for_each(|end| _ = end.take_turn());
    }
}

fn have_all_arrived([one, other]: &[End; 2]) -> bool {
    (one.lane.sent, one.lane.received) == (other.lane.received, other.lane.sent)
}

fn check(mut ends: [End; 2]) {
    // Frames of every size arrive whole, once and in order, while both ends send.
    let mut rng = fastrand::Rng::with_seed(1);
    for retention in [Retention::PreferCopy, Retention::Briefly, Retention::UntilAcknowledged] {
        ends.iter_mut().for_each(|end| end.lane.retention = retention);
        for _ in 0..300 {
            let (end, bits) = (&mut ends[rng.usize(..2)], rng.u32(..=19));
            end.send(rng.usize(..1 << bits));
            rng.bool().then(|| end.take_turn());
        }
        run_until(&mut ends, have_all_arrived);
    }
    // So do frames that are several times as large as any buffer on their way.
    (0..4).for_each(|_| ends[0].send(5 << 20));
    run_until(&mut ends, have_all_arrived);
    // So do more small frames than any queue has places, which come while the receiver does nothing.
    for _ in 0..1000 {
        ends[0].send(10);
        ends[0].take_turn();
    }
    run_until(&mut ends, have_all_arrived);
    // Every frame is given back in the end, although nothing more is sent.
    run_until(&mut ends, |ends| ends.iter().all(|end| end.lane.lent.is_empty()));

    // A receiver that has no room gets nothing, and loses nothing. It can still send.
    let received_before = ends[1].lane.received;
    ends[1].lane.has_room = false;
    (0..100).for_each(|at| ends[0].send(at * 2000));
    ends[1].send(100_000);
    run_until(&mut ends, |[one, other]| one.lane.received == other.lane.sent);
    assert_eq!(ends[1].lane.received, received_before);
    ends[1].lane.has_room = true;
    run_until(&mut ends, have_all_arrived);

    // An idle transport lets its lane sleep.
    assert!((0..1000).any(|_| !ends[0].take_turn() & !ends[1].take_turn()));
}

fn ends_on(fabric: &Fabric, secret: Secret) -> [End; 2] {
    let route = ControlRoute { own_address: ([127, 0, 0, 1], 0).into(), coordinator_ip: None };
    let (address, listener) = fabric.listen(route).unwrap();
    let shake = |listener: Option<&Acceptor>, outgoing: &[(usize, NewLink)]| {
        let expected = listener.map_or(Vec::new(), |_| vec![7]);
        let (timeout, keep_waiting) = (PATIENCE, &|| Ok(()));
        let handshakes =
            PeerHandshakes { secret, listener, expected, outgoing, timeout, keep_waiting };
        fabric.accept(handshakes, |failure| failure.cause).unwrap()
    };
    let mut links = thread::scope(|scope| {
        let caller = scope.spawn(|| {
            let outgoing = vec![(7, fabric.connect(&address, PATIENCE, &|| Ok(())).unwrap())];
            shake(None, &outgoing);
            outgoing
        });
        [shake(Some(&listener), &[]), caller.join().unwrap()]
    });
    [0, 1].map(|me| {
        let poll = Poll::new().unwrap();
        let mut transport = fabric.transport(poll.registry()).unwrap();
        let link = Box::new(links[me].pop().unwrap().1);
        transport.attach(vec![(Peer { member: 1 - me, lane: 0 }, link)]).unwrap();
        End::new(me, transport, poll)
    })
}

#[test]
fn tcp_conforms_with_and_without_tls() {
    let fabric = Fabric { silence_max: PATIENCE, ..Fabric::default() };
    for wants_tls in [false, true] {
        check(ends_on(&fabric, Secret::of_token("token").with_tls(wants_tls)));
    }
}

fn check_rdma(device: Option<&str>) {
    byteps_verbs_sim::load();
    let settings = RdmaSettings { devices: device.map(Into::into), ..RdmaSettings::default() };
    let process = LocalProcess { index: 0, is_rank: true, processors: &[] };
    let adapter = Some(Adapter::open(&settings, process).unwrap());
    let fabric = Fabric { silence_max: PATIENCE, adapter, ..Fabric::default() };
    check(ends_on(&fabric, Secret::of_token("token").with_tls(true)));
}

#[test]
fn rdma_conforms() {
    check_rdma(None);
}

#[test]
fn simulated_rdma_conforms_while_its_queue_pairs_fail() {
    check_rdma(Some("flaky"));
}

#[test]
fn shared_memory_conforms() {
    let descriptors = HostMemory::create(2, RingSize::CROWDED).unwrap();
    check([0, 1].map(|me| {
        let own = descriptors.iter().map(|one| one.try_clone().unwrap()).collect();
        let segment = HostMemory::open(own, me).unwrap().segment;
        // SAFETY: this is the rank's only transport on the segment.
        let transport = unsafe { NeighbourTransport::new(segment, &[0, 1], me) };
        End::new(me, Box::new(transport), Poll::new().unwrap())
    }));
}
