//! The coordinator: it forms the job, gives out keys, hears heartbeats and issues the verdict.
//!
//! Feed it with `handle_request` and `handle_closed`, call `handle_tick` at least every `TICK`, and
//! send what `poll_notice` gives, in that order.

mod admission;
mod findings;
mod keys;
mod survey;
#[cfg(test)]
mod tests;
mod verdict;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use self::keys::Keys;
use self::survey::Watch;
use super::heartbeat::heartbeat_period;
use crate::error::{Error, ErrorKind, Process, Result};
use crate::plan::MemberId;
use crate::wire::control::{Notice, PeerInfo, Request, RoundAnswer, Rounds, SharedConfig, Who};
use crate::wire::fault::Fault;
use crate::wire::status::HeartbeatCounters;

pub(crate) const TICK: Duration = Duration::from_millis(100);

/// How long a broken link waits to be explained by a death before it is the verdict itself.
const ECHO_GRACE: Duration = Duration::from_millis(300);

/// A longer gap between ticks means that the coordinator itself was not running, as after Ctrl-Z.
const PAUSE_MIN: Duration = Duration::from_millis(500);

/// A connection to the coordinator.
pub(crate) type ConnectionId = usize;

/// What the coordinator is told before anyone joins.
#[derive(Clone, Debug)]
pub(crate) struct JobSpec {
    /// With 0, the first rank to join says.
    pub ranks: usize,
    pub servers: usize,
    pub salt: u128,
    pub startup_timeout: Duration,
    /// Whether the same ranks may form another job when one has finished.
    pub is_reusable: bool,
}

struct Member {
    connection: ConnectionId,
    profile: PeerInfo,
    heard_at: Instant,
    silence_max: Duration,
    answer: Option<RoundAnswer>,
    drained: bool,
    has_left: bool,
    pulse: HeartbeatCounters,
    /// When it last said that its caller is blocked.
    blocked_at: Option<Instant>,
}

pub(crate) struct Coordinator {
    spec: JobSpec,
    /// The first rank to join, and its settings.
    shape: Option<(MemberId, SharedConfig)>,
    /// Settled while the job forms.
    chunk_bytes: usize,
    members: Vec<Option<Member>>,
    by_connection: FxHashMap<ConnectionId, MemberId>,
    /// Set when the first process arrives, and cleared when all are connected to each other.
    forming_since: Option<Instant>,
    reminders: u32,
    ticked_at: Instant,
    /// The end and the length of a pause that has just ended.
    pause: Option<(Instant, Duration)>,
    keys: Keys,
    has_all_links: bool,
    first_leaver: Option<(MemberId, Rounds)>,
    suspicion: Option<(Instant, Error)>,
    outcome: Option<Result<()>>,
    /// Why no job can follow the one that has finished.
    closure: Option<Error>,
    /// How many members had yet to come when the job failed, and have not heard of it.
    untold: usize,
    observers: Vec<ConnectionId>,
    watch: Watch,
    notices: VecDeque<(ConnectionId, Notice)>,
}

impl Coordinator {
    pub fn new(spec: JobSpec, now: Instant) -> Self {
        Self {
            members: (0..spec.ranks + spec.servers).map(|_| None).collect(),
            spec,
            shape: None,
            chunk_bytes: 1,
            by_connection: FxHashMap::default(),
            forming_since: None,
            reminders: 0,
            ticked_at: now,
            pause: None,
            keys: Keys::default(),
            has_all_links: false,
            first_leaver: None,
            suspicion: None,
            outcome: None,
            closure: None,
            untold: 0,
            observers: Vec::new(),
            watch: Watch::default(),
            notices: VecDeque::new(),
        }
    }

    pub fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.as_ref()
    }

    pub fn is_member(&self, connection: ConnectionId) -> bool {
        self.by_connection.contains_key(&connection)
    }

    pub fn is_observer(&self, connection: ConnectionId) -> bool {
        self.observers.contains(&connection)
    }

    /// How many members have yet to join.
    pub fn vacancies(&self) -> usize {
        self.members.len().saturating_sub(self.by_connection.len())
    }

    /// Whether the job failed while some members may have been on their way.
    pub fn expects_latecomers(&self) -> bool {
        self.untold > 0
    }

    pub fn forget_latecomers(&mut self) {
        self.untold = 0;
    }

    pub fn poll_notice(&mut self) -> Option<(ConnectionId, Notice)> {
        self.notices.pop_front()
    }

    pub fn handle_request(&mut self, now: Instant, connection: ConnectionId, request: Request) {
        let Some(&from) = self.by_connection.get(&connection) else {
            return match request {
                Request::Hello(hello) => self.admit(now, connection, *hello),
                Request::Observe(version) => self.admit_observer(connection, &version),
                Request::Status if self.is_observer(connection) => self.ask_status(now, connection),
                Request::Abort(verdict) if self.is_observer(connection) => self.end(Err(verdict)),
                _ => {}
            };
        };
        let (Some(member), None) = (&mut self.members[from], &self.outcome) else { return };
        member.heard_at = now;
        match request {
            Request::Heartbeat(pulse) => {
                member.pulse = pulse;
                self.notices.push_back((connection, Notice::Heartbeat));
            }
            Request::StallReport(concern) => self.handle_concern(now, from, concern),
            Request::Snapshot(snapshot) => self.handle_snapshot(now, from, *snapshot),
            Request::Answer(answer) => {
                member.answer = Some(answer);
                self.close_round();
            }
            Request::Declare(names) => {
                let chunk_bytes = self.chunk_bytes;
                let keys = names.into_iter().map(|name| self.keys.declare(name, chunk_bytes));
                match keys.collect() {
                    Ok(keys) => self.notices.push_back((connection, Notice::Declared(keys))),
                    Err(refusal) => self.end(Err(refusal)),
                }
            }
            Request::Fault(fault @ Fault::LinkLost { .. }) => {
                let verdict = self.judge(from, fault);
                self.suspicion.get_or_insert((now + ECHO_GRACE, verdict));
            }
            Request::Fault(fault) => self.end(Err(self.judge(from, fault))),
            Request::Leaving(rounds) => {
                member.has_left = true;
                self.handle_leaving(from, rounds);
            }
            Request::Drained => {
                member.drained = true;
                let ranks = &self.members[..self.spec.ranks];
                if ranks.iter().all(|rank| rank.as_ref().is_some_and(|rank| rank.drained)) {
                    self.end(Ok(()));
                }
            }
            Request::Links => {
                if !std::mem::replace(&mut self.has_all_links, true) {
                    self.tell_all(&Notice::Links);
                }
            }
            // Whoever has the socket answers, since `now` may be from before the request was sent.
            Request::Clock(_) => {}
            Request::Hello(_) | Request::Observe(_) | Request::Status | Request::Abort(_) => {
                self.end(Err(
                    self.judge(from, Fault::protocol_violation(from, "a stranger's request"))
                ));
            }
        }
    }

    /// In a sound job all ranks submit the same operations, so the first leaver's counts are the
    /// job's. Ranks check that they do not exceed them; a later leaver is checked here.
    fn handle_leaving(&mut self, from: MemberId, rounds: Rounds) {
        let Some((first, expected)) = &self.first_leaver else {
            self.tell_all(&Notice::Left(from, rounds.clone()));
            self.first_leaver = Some((from, rounds));
            return;
        };
        let exceeds = |(ahead, more): (MemberId, &Rounds), (leaver, fewer): (MemberId, &Rounds)| {
            let &(declared, _) = more.iter().find(|&&(key, n)| n > rounds_of(fewer, key))?;
            Some(self.judge(ahead, Fault::Abandoned { declared, leaver }))
        };
        let (one, other) = ((*first, expected), (from, &rounds));
        if let Some(verdict) = exceeds(one, other).or_else(|| exceeds(other, one)) {
            self.end(Err(verdict));
        }
    }

    pub fn handle_closed(&mut self, now: Instant, connection: ConnectionId) {
        self.notice_pause(now);
        self.observers.retain(|&observer| observer != connection);
        // Once the job has ended, hanging up is no death, and must not keep another from forming.
        let (Some(id), None) = (self.by_connection.remove(&connection), &self.outcome) else {
            return;
        };
        // A member's silence begins with the last answer to a heartbeat, up to a period before the
        // pause. A second period allows for delays.
        let gave_up = |pause: &Duration| {
            let silence_max = self.members[id].as_ref().map(|member| member.silence_max);
            silence_max.is_some_and(|most| *pause + 2 * heartbeat_period(most) >= most)
        };
        let Some(pause) = self.pause.map(|(_, length)| length).filter(gave_up) else {
            let what = "died: its connection closed without a shutdown; see its own output for why";
            return self.blame(id, what);
        };
        let what = format!("was frozen for {pause:.1?}, and the others gave up on it");
        let verdict = if self.runs_in_rank_0() {
            let message = format!("{} runs the coordinator, which {what}", self.who(0));
            Error::loss(&[Process::Rank(0), Process::Coordinator], message)
        } else {
            Error::loss(&[Process::Coordinator], format!("the coordinator {what}"))
        };
        self.end(Err(verdict));
    }

    /// Whether this coordinator runs in the process of rank 0, and not in a scheduler.
    fn runs_in_rank_0(&self) -> bool {
        matches!(self.members.first(), Some(Some(first)) if first.profile.runs_coordinator)
    }

    /// The coordinator's own pause is no one's silence, and explains those who hung up during it.
    fn notice_pause(&mut self, now: Instant) {
        let gap = now.saturating_duration_since(std::mem::replace(&mut self.ticked_at, now));
        self.pause.take_if(|(ended_at, _)| now >= *ended_at + PAUSE_MIN);
        if gap >= PAUSE_MIN {
            self.pause = Some((now, gap));
            self.members.iter_mut().flatten().for_each(|member| member.heard_at = now);
        }
    }

    pub fn handle_tick(&mut self, now: Instant) {
        self.notice_pause(now);
        if self.outcome.is_some() {
            return;
        }
        let silent = self.members.iter().enumerate().find_map(|(id, member)| {
            let Member { heard_at, silence_max, .. } = *member.as_ref()?;
            (now.saturating_duration_since(heard_at) >= silence_max).then_some((id, silence_max))
        });
        if let Some((member, silence)) = silent {
            let hint = "it is frozen or cut off (the limit is BYTEPS_HEARTBEAT_TIMEOUT)";
            self.blame(member, &format!("sent no heartbeat for {silence:?}: {hint}"));
        }
        if let Some((_, verdict)) = self.suspicion.take_if(|(due, _)| now >= *due) {
            self.end(Err(verdict));
        }
        self.watch_startup(now);
        self.watch_survey(now);
    }

    fn blame(&mut self, member: MemberId, what: &str) {
        let fault = Fault::Failed { kind: ErrorKind::PeerLost, what: what.to_owned() };
        self.end(Err(self.judge(member, fault)));
    }

    /// Ends the job, unless it has ended. A verdict after it has finished keeps another from forming.
    pub fn end(&mut self, outcome: Result<()>) {
        let outcome = outcome.map_err(Error::into_verdict);
        if self.outcome.is_some() {
            self.closure = self.closure.take().or(outcome.err());
            return;
        }
        let notice = outcome.clone().map_or_else(Notice::Verdict, |()| Notice::Finish);
        self.notices.extend(self.observers.iter().map(|&observer| (observer, notice.clone())));
        self.tell_all(&notice);
        // A launcher that aborts ends its processes itself.
        if outcome.as_ref().is_err_and(|verdict| verdict.kind() != ErrorKind::Aborted) {
            self.untold = self.members.iter().filter(|member| member.is_none()).count();
        }
        self.outcome = Some(outcome);
    }

    /// Rank 0 comes last: it may exit on the news, and take the coordinator with it.
    fn tell_all(&mut self, notice: &Notice) {
        let members = self.members.iter().rev().flatten();
        self.notices.extend(members.map(|member| (member.connection, notice.clone())));
    }

    fn who(&self, member: MemberId) -> Who<'_> {
        let profile = self.members.get(member).and_then(Option::as_ref).map(|m| &m.profile);
        Who { member, ranks: self.spec.ranks, profile }
    }
}

/// How many operations `rounds` has under `key`.
pub(crate) fn rounds_of(rounds: &Rounds, key: u32) -> u64 {
    rounds.binary_search_by_key(&key, |&(key, _)| key).map_or(0, |index| rounds[index].1)
}
