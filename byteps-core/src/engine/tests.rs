//! The engine's races that are too narrow to provoke through the public API.

use super::*;
use crate::net::fabric::Fabric;
use crate::plan::Roster;
use crate::shm::segment::Doorbell;

/// The doorbell rings only once for a message, so a driver that slept after taking its event would
/// miss that message.
#[test]
fn a_step_that_takes_the_doorbells_event_asks_for_another() {
    let (poll, doorbell, limit) =
        (Poll::new().unwrap(), Doorbell::new().unwrap(), Duration::from_secs(60));
    watch(poll.registry(), &doorbell, DOORBELL).unwrap();
    let (control, _requests) = ControlSender::new();
    let first = Fabric::default().transport(poll.registry()).unwrap();
    let parts = Parts {
        view: View::of_job(0, Roster::new(2, &[0, 1]), 64 << 10),
        shards: ShardStore::default(),
        credit: None,
        devices: Default::default(),
        control,
        connections: Connections { first, further: Vec::new() },
        poll: Some(poll),
        memory: None,
        recorder: None,
        has_spare_cores: false,
        cores: Default::default(),
        timeouts: Timeouts { warning: limit, limit: None, detects_deadlocks: true },
    };
    let mut engine = Engine::new(parts).unwrap();
    assert!(!engine.step());
    doorbell.ring();
    assert_eq!([engine.step(), engine.step()], [true, false]);
}
