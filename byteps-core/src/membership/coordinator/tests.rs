//! The coordinator's decisions about time, on a clock that the test moves.

use super::*;
use crate::wire::control::{Hello, VERSION};
use crate::wire::status::{CallerState, Need, Snapshot, StallReport, Wait};

const SILENCE_MAX: Duration = Duration::from_secs(30);

/// A formed job of three ranks, each on the connection of its own number.
struct Job {
    coordinator: Coordinator,
    now: Instant,
}

impl Job {
    fn new() -> Self {
        let now = Instant::now();
        let startup_timeout = Duration::from_secs(5);
        let spec = JobSpec {
            ranks: 3,
            servers: 0,
            salt: 2,
            startup_timeout,
            is_reusable: false,
            is_later_view: false,
        };
        let mut job = Self { coordinator: Coordinator::new(spec, now), now };
        for rank in 0..3 {
            let hello = Hello {
                version: VERSION.into(),
                config: Some(crate::membership::samples::shared_config(3, 0)),
                heartbeat_timeout: SILENCE_MAX,
                info: PeerInfo { rank: Some(rank), ..PeerInfo::default() },
            };
            job.hear(rank, Request::Hello(hello.into()));
        }
        (0..3).for_each(|rank| {
            job.hear(
                rank,
                Request::Answer(RoundAnswer::Connected { contact: None, chunk_bytes: 1 }),
            )
        });
        job
    }

    fn hear(&mut self, rank: usize, request: Request) {
        self.coordinator.handle_request(self.now, rank, request);
    }

    /// Lets `time` pass tick by tick, while the ranks in `beating` send heartbeats.
    fn pass(&mut self, time: Duration, beating: &[usize]) {
        for _ in 0..time.div_duration_f64(TICK).round() as u32 {
            self.now += TICK;
            beating.iter().for_each(|&rank| {
                self.hear(rank, Request::Heartbeat(HeartbeatCounters::default()))
            });
            self.coordinator.handle_tick(self.now);
        }
    }

    fn verdict(&self) -> Option<Error> {
        self.coordinator.outcome()?.clone().err()
    }

    fn lose_link(&mut self, reporter: usize, peer: usize) {
        self.hear(reporter, Request::Fault(Fault::LinkLost { peer, cause: "reset".into() }));
    }

    /// Has all ranks report that they are blocked, and answers the coordinator's questions on who
    /// waits for whom. Rank 2 has submitted the name numbered 1, and its caller is in the state
    /// `last`. The other ranks are blocked on the name numbered 0, with this `need`.
    fn probe(&mut self, need: Need, last: CallerState) {
        let wait = Wait { declared: 0, round: 0, need, age: Duration::from_secs(60), label: None };
        (0..3).for_each(|rank| self.hear(rank, Request::StallReport(StallReport::Blocked)));
        while let Some((rank, notice)) = self.coordinator.poll_notice() {
            let Notice::Probe(probe, keys) = notice else { continue };
            let submitted = |&key: &u32| u64::from(key == u32::from(rank == 2));
            let snapshot = Snapshot {
                probe,
                caller: if rank == 2 { last.clone() } else { CallerState::Blocked(wait.clone()) },
                has_threads: false,
                detects_deadlocks: true,
                waits: Vec::new(),
                submitted: Some(keys.iter().map(submitted).collect()),
                totals: Default::default(),
                counters: HeartbeatCounters::default(),
            };
            self.hear(rank, Request::Snapshot(snapshot.into()));
        }
    }
}

#[test]
fn heartbeats_alone_keep_a_job_alive_and_silence_ends_it_at_the_limit() {
    let mut job = Job::new();
    job.pass(10 * SILENCE_MAX, &[0, 1, 2]);
    job.pass(SILENCE_MAX - TICK, &[0, 2]);
    assert_eq!(job.verdict(), None);
    job.pass(TICK, &[0, 2]);
    assert_eq!(job.verdict().unwrap().culprit(), Some(1));
}

#[test]
fn the_coordinators_own_pause_is_no_ones_silence() {
    let mut job = Job::new();
    job.now += 10 * SILENCE_MAX;
    job.pass(Duration::from_secs(1), &[]);
    assert_eq!(job.verdict(), None);
}

#[test]
fn a_death_is_the_verdict_even_if_a_broken_link_is_reported_first() {
    let mut job = Job::new();
    job.lose_link(0, 2);
    job.pass(TICK, &[]);
    job.coordinator.handle_closed(job.now, 2);
    job.coordinator.handle_closed(job.now, 0);
    job.pass(2 * LINK_FAILURE_GRACE, &[]);
    assert_eq!(job.verdict().unwrap().culprit(), Some(2));
    let notices = std::iter::from_fn(|| job.coordinator.poll_notice());
    let told = notices.filter(|(_, notice)| matches!(notice, Notice::Verdict(_)));
    assert_eq!(Vec::from_iter(told.map(|(rank, _)| rank)), [2, 1, 0]);
}

#[test]
fn a_broken_link_between_live_ranks_names_both_ends() {
    let mut job = Job::new();
    job.lose_link(0, 2);
    job.pass(LINK_FAILURE_GRACE, &[0, 1, 2]);
    let verdict = job.verdict().unwrap().to_string();
    assert_eq!(job.verdict().unwrap().lost(), []);
    assert!(verdict.contains("between rank 0 (") && verdict.contains("and rank 2 ("), "{verdict}");
}

#[test]
fn those_who_gave_up_on_a_frozen_coordinator_are_not_blamed() {
    for (since_waking, culprit) in [(Duration::ZERO, None), (TICK, None), (10 * TICK, Some(1))] {
        let mut job = Job::new();
        job.now += SILENCE_MAX;
        job.pass(since_waking, &[]);
        job.coordinator.handle_closed(job.now, 1);
        let verdict = job.verdict().unwrap();
        assert_eq!(verdict.culprit(), culprit);
        assert_eq!(verdict.lost(), [culprit.map_or(Process::Coordinator, Process::Rank)]);
        assert_eq!(verdict.to_string().contains("coordinator was frozen"), culprit.is_none());
    }
}

/// A member counts the coordinator's silence from the last answer to a heartbeat, which may have
/// come a heartbeat period before the coordinator was suspended.
#[test]
fn a_pause_just_short_of_the_limit_explains_those_who_gave_up() {
    for (pause, culprit) in
        [(SILENCE_MAX - Duration::from_secs(1), None), (SILENCE_MAX / 2, Some(1))]
    {
        let mut job = Job::new();
        job.now += pause;
        job.coordinator.handle_closed(job.now, 1);
        assert_eq!(job.verdict().unwrap().culprit(), culprit);
    }
}

#[test]
fn a_rank_that_has_left_without_its_part_makes_no_deadlock() {
    let other =
        Wait { declared: 1, round: 0, need: Need::AllRanks, age: Duration::ZERO, label: None };
    for (last, kind) in
        [(CallerState::Blocked(other), Some(ErrorKind::Deadlock)), (CallerState::Gone, None)]
    {
        let mut job = Job::new();
        job.probe(Need::AllRanks, last);
        assert_eq!(job.verdict().map(|verdict| verdict.kind()), kind);
    }
}

#[test]
fn a_rank_that_has_stopped_at_a_broken_link_makes_no_deadlock() {
    for (is_broken, kind) in [(false, ErrorKind::Deadlock), (true, ErrorKind::PeerLost)] {
        let mut job = Job::new();
        if is_broken {
            job.lose_link(2, 0);
        }
        job.probe(Need::Pushes, CallerState::Gone);
        job.pass(LINK_FAILURE_GRACE, &[0, 1, 2]);
        assert_eq!(job.verdict().unwrap().kind(), kind);
    }
}
