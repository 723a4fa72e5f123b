//! Races that are too narrow to meet from outside.

use std::net::{TcpListener, TcpStream};

use super::*;
use crate::net::control_call::ControlCall;
use crate::net::control_link::ControlLink;
use crate::net::discovery::DiscoverySocket;
use crate::net::tcp::Tcp;
use crate::plan::Roster;
use crate::shm::segment::Doorbell;
use crate::sys::fork::CloseOnFork;
use crate::wire::handshake::Secret;

/// Whoever rang will not ring again, so a driver that went to sleep now would miss its news.
#[test]
fn a_step_that_takes_the_doorbells_event_asks_for_another() {
    let (poll, doorbell, limit) =
        (Poll::new().unwrap(), Doorbell::new().unwrap(), Duration::from_secs(60));
    watch(poll.registry(), &doorbell, DOORBELL).unwrap();
    let coordinator = TcpListener::bind("127.0.0.1:0").unwrap();
    let stream = TcpStream::connect(coordinator.local_addr().unwrap()).unwrap();
    let beacon =
        DiscoverySocket::new(coordinator.local_addr().unwrap(), Secret::of_token("")).unwrap();
    let call = ControlCall(CloseOnFork::new(stream));
    let link = ControlLink::start((call, beacon), limit, Default::default, drop).unwrap();
    let roster = Arc::new(Roster::new(2, &[0, 1]));
    let first = Box::new(Tcp::new(Vec::new(), poll.registry(), limit).unwrap());
    let parts = Parts {
        view: View { roster, lanes: vec![1, 1], ..View::alone() },
        shards: ShardStore::default(),
        credit: None,
        may_use_nccl: false,
        control: link.control.clone(),
        connections: Connections { first, further: Vec::new() },
        poll: Some(poll),
        memory: None,
        recorder: None,
        has_spare_cores: false,
        timeouts: Timeouts { warning: limit, limit: None, detects_deadlocks: true },
    };
    let mut engine = Engine::new(parts).unwrap();
    assert!(!engine.step());
    doorbell.ring();
    assert_eq!([engine.step(), engine.step()], [true, false]);
}
