//! Tests of a member's state machines, with notices and times that the test chooses.

use std::time::Instant;

use super::heartbeat::{CoordinatorMonitor, HeartbeatTimer, heartbeat_period};
use super::join::{JoinAction, Joiner};
use super::samples::{SILENCE_MAX, shared_config};
use crate::plan::{LinkSpeed, Probe};
use crate::wire::control::{LinkAddress, Notice, PeerInfo, RoundAnswer, Welcome};
use crate::wire::fault::Fault;

/// The `Welcome` that `member` gets in a job of two ranks. Rank 0 has two lanes, and rank 1 has
/// four.
fn welcome(member: usize) -> Notice {
    let info = |lanes| PeerInfo { lanes: Some(lanes), ..PeerInfo::default() };
    let infos = vec![PeerInfo { runs_coordinator: true, ..info(2) }, info(4)];
    Notice::Welcome(Welcome { member, config: shared_config(2, 0), salt: 0, infos })
}

/// The answers that the coordinator gathers in the first three steps of start-up (leaders,
/// addresses and link settings), for two ranks on two hosts.
fn rounds() -> [Notice; 3] {
    let link = LinkSpeed { bytes_per_second: 7e7, ..LinkSpeed::default() };
    let links = [vec![Probe { peer: 1, link }], Vec::new()].map(RoundAnswer::Links);
    let addresses = [Some(LinkAddress("first".into())), None];
    [[0, 1].map(RoundAnswer::Leader), addresses.map(RoundAnswer::Address), links]
        .map(|answers| Notice::Answers(answers.into()))
}

#[test]
fn both_ends_plan_the_same_links_and_the_same_chunk_size() {
    let [first, second] = [0, 1].map(|member| {
        let mut joiner = Joiner::new(8);
        for notice in [welcome(member)].into_iter().chain(rounds()) {
            joiner.handle_notice(notice).unwrap();
        }
        let last = std::iter::from_fn(|| joiner.poll_action()).last();
        let Some(JoinAction::Connect(view, plan)) = last else { panic!("no order to connect") };
        assert_eq!((view.me, view.chunk_bytes, view.lanes), (member, 64 << 10, vec![2, 4]));
        plan
    });
    assert!(first.outgoing.is_empty() && second.incoming.is_empty());
    assert_eq!((first.incoming.len(), second.outgoing.len()), (4, 4));
    for (made, address) in &second.outgoing {
        let accepted = first.incoming.iter().find(|link| link.id == made.id).unwrap();
        assert_eq!((accepted.own_lane, accepted.peer.lane), (made.peer.lane, made.own_lane));
        assert_eq!(address.0, "first");
    }
}

#[test]
fn a_notice_out_of_turn_is_a_fault() {
    let [leaders, addresses, _] = rounds();
    let too_few = Notice::Answers(vec![RoundAnswer::Leader(0)]);
    for (earlier, wrong) in [
        (None, leaders),
        (None, welcome(2)),
        (Some(welcome(0)), welcome(0)),
        (Some(welcome(0)), addresses),
        (Some(welcome(0)), too_few),
        (Some(welcome(0)), Notice::Accept(vec![1])),
    ] {
        let mut joiner = Joiner::new(8);
        if let Some(notice) = earlier {
            joiner.handle_notice(notice).unwrap();
        }
        assert_eq!(joiner.handle_notice(wrong), Err(Fault::out_of_turn()));
    }
}

#[test]
fn the_coordinator_is_lost_after_the_limit_of_silence() {
    let start = Instant::now();
    let mut monitor = CoordinatorMonitor::new(start, SILENCE_MAX, "here");
    monitor.handle_notice(&welcome(1));
    monitor.handle_data(start + SILENCE_MAX / 10);
    let (now, verdict) = loop {
        let now = monitor.poll_timeout();
        monitor.handle_timeout(now);
        if let Some(verdict) = monitor.poll_verdict() {
            break (now, verdict);
        }
    };
    assert_eq!(now, start + SILENCE_MAX / 10 + SILENCE_MAX);
    assert_eq!(verdict.culprit(), Some(0));
}

#[test]
fn a_members_own_pause_is_no_silence_and_costs_one_heartbeat() {
    let start = Instant::now();
    let mut monitor = CoordinatorMonitor::new(start, SILENCE_MAX, "here");
    let mut timer = HeartbeatTimer::new(start, SILENCE_MAX);
    assert_eq!(timer.poll_heartbeat(start, Default::default()), None);

    let woken = start + 10 * SILENCE_MAX;
    monitor.handle_timeout(woken);
    assert_eq!(monitor.poll_verdict(), None);
    assert!(timer.poll_heartbeat(woken, Default::default()).is_some());
    assert_eq!(timer.poll_timeout(), woken + heartbeat_period(SILENCE_MAX));
}
