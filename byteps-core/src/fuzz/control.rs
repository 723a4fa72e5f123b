//! Control messages, as the coordinator, a member and an observer get them.

use std::time::{Duration, Instant};

use super::handshakes::handshakes;
use super::input::FuzzInput;
use super::signals::signals;
use crate::membership::coordinator::{ConnectionId, Coordinator, JobSpec, TICK};
use crate::membership::samples;
use crate::plan::{Name, Participants};
use crate::wire::control::{
    self, HELLO_BYTES_MAX, MalformedMessage, Notice, Request, RoundAnswer, VERSION,
};
use crate::wire::status::{
    CallerState, HeartbeatCounters, MemberTotals, Need, Snapshot, StallReport, Wait,
};

const CONNECTIONS: usize = 6;

/// Fuzzes the control plane. The first byte chooses between notices, a host's signals, a handshake
/// and requests.
pub fn control(bytes: &[u8]) {
    let input = &mut FuzzInput(bytes);
    match input.below(8) {
        0 => drop(control::decode::<Notice>(&mut framed(input.0), HELLO_BYTES_MAX)),
        1 => signals(input),
        2 => handshakes(input),
        _ => requests(input),
    }
}

/// Puts the length in front of a message's body.
fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

/// Feeds a coordinator with valid, damaged and random requests, closed connections and ticks.
fn requests(input: &mut FuzzInput) {
    let config = samples::shared_config(1 + input.below(3), input.below(2));
    let mut now = Instant::now();
    let ranks = if input.one_in(8) { 0 } else { config.ranks };
    let is_reusable = input.one_in(4);
    let mut coordinator =
        Coordinator::new(JobSpec { ranks, is_reusable, ..samples::job_spec(config) }, now);
    // Chance would rarely form a job, so most runs begin with one.
    let joined = (config.ranks + config.servers).saturating_sub(input.pick(&[0, 0, 0, 1, 9]));
    for member in 0..joined {
        coordinator.handle_request(now, member, samples::hello(config, member, false));
    }
    for member in 0..input.pick(&[joined, 0]) {
        coordinator.handle_request(
            now,
            member,
            Request::Answer(RoundAnswer::Connected { contact: None, chunk_bytes: 1 }),
        );
    }
    // A connection's number is never used again.
    let mut streams: [_; CONNECTIONS] = std::array::from_fn(|index| (index, Vec::new()));
    let mut probe = 0;
    while !input.is_empty() {
        let (connection, received) = &mut streams[input.below(CONNECTIONS)];
        let mut is_closed = false;
        match input.below(16) {
            0 => is_closed = true,
            1 | 2 => {
                now += TICK * input.pick(&[1, 1, 4, 40, 400]);
                coordinator.handle_tick(now);
            }
            3 => received.extend(input.run()),
            4..10 => {
                let request = match input.below(12) {
                    8 => Request::Declare(vec![(group_name(input), 0)]),
                    9 => Request::GroupReady { number: input.below(3) as u32, memory_at: None },
                    10 => Request::GroupLeft(input.below(3) as u32),
                    11 => Request::Link(vec![input.below(6), input.below(6)]),
                    0 => samples::hello(config, input.below(5), input.one_in(2)),
                    1 => Request::Observe(VERSION.into()),
                    2 => Request::Status,
                    3 => Request::StallReport(stall_report(input)),
                    _ => Request::Snapshot(snapshot(input, probe).into()),
                };
                control::encode(&request, received);
                input.damage(received);
            }
            _ => received.extend(framed(input.run())),
        }
        if serve(&mut coordinator, now, *connection, received).is_err() || is_closed {
            coordinator.handle_closed(now, *connection);
            *connection += CONNECTIONS;
            received.clear();
        }
        while let Some((_, notice)) = coordinator.poll_notice() {
            let mut bytes = Vec::new();
            control::encode(&notice, &mut bytes);
            assert!(matches!(control::decode::<Notice>(&mut bytes, usize::MAX), Ok(Some(_))));
            if let Notice::Probe(number, _) = notice {
                probe = number;
            }
        }
    }
}

fn serve(
    coordinator: &mut Coordinator,
    now: Instant,
    connection: ConnectionId,
    received: &mut Vec<u8>,
) -> Result<(), MalformedMessage> {
    while let Some(request) = control::decode(received, HELLO_BYTES_MAX)? {
        coordinator.handle_request(now, connection, request);
    }
    Ok(())
}

fn group_name(input: &mut FuzzInput) -> Name {
    let members = (0..input.below(4)).map(|_| input.below(6)).collect();
    Name { participants: Participants::NewGroup(members), ..Name::plain("group") }
}

fn wait(input: &mut FuzzInput) -> Wait {
    let peer = input.below(6);
    let sender = Need::Sender {
        member: input.one_in(2).then_some(peer),
        view_number: input.below(3) as u32,
    };
    Wait {
        declared: input.below(3) as u32,
        round: input.pick(&[0, 1, u64::MAX]),
        need: input.pick(&[
            Need::AllRanks,
            Need::Pushes,
            Need::Owners,
            sender,
            Need::Receiver(peer),
        ]),
        label: None,
        age: input.pick(&[Duration::ZERO, Duration::from_secs(7), Duration::MAX]),
    }
}

fn stall_report(input: &mut FuzzInput) -> StallReport {
    let wait = wait(input);
    match input.below(4) {
        0 => StallReport::Blocked,
        1 => StallReport::MaybeAbandoned,
        2 => StallReport::Stalled(wait),
        _ => StallReport::Overdue(wait.clone(), wait.age),
    }
}

/// Makes an answer to the probe that is under way, whose number random bytes would rarely match.
fn snapshot(input: &mut FuzzInput, probe: u64) -> Snapshot {
    let blocked = CallerState::Blocked(wait(input));
    let count = |input: &mut FuzzInput| input.pick(&[0, 0, 1, u64::MAX]);
    Snapshot {
        probe,
        caller: [blocked, CallerState::Busy, CallerState::Gone][input.below(3)].clone(),
        has_threads: input.one_in(4),
        detects_deadlocks: !input.one_in(8),
        waits: (0..input.below(3)).map(|_| wait(input)).collect(),
        submitted: (!input.one_in(8)).then(|| (0..input.below(4)).map(|_| count(input)).collect()),
        totals: MemberTotals {
            submitted: count(input),
            finished: count(input),
            sent_bytes: count(input),
            received_bytes: count(input),
        },
        counters: HeartbeatCounters::default(),
    }
}
