//! How the coordinator finds out who waits for whom: for a deadlock, a stall, or `byteps status`.
//!
//! A survey asks every member twice. The first answers say which operations are waited for, and the
//! second how often each rank has submitted those. If the two are equal, they held at one moment.

use std::time::{Duration, Instant};

use super::findings::Findings;
use super::{ConnectionId, Coordinator, Member};
use crate::error::{Error, ErrorKind};
use crate::plan::MemberId;
use crate::wire::control::Notice;
use crate::wire::status::{Caller, Snapshot, StallReport, Wait};

/// How long members have to answer. One that is frozen never does.
const PATIENCE: Duration = Duration::from_secs(1);

/// A rank counts as blocked for this long after it said so.
const BLOCKED_FOR: Duration = Duration::from_secs(3);

/// Between two surveys for a deadlock.
const REST: Duration = Duration::from_secs(1);

/// Beyond those that ranks are blocked on.
const KEYS_MAX: usize = 64;

struct Survey {
    /// Sorted.
    keys: Vec<u32>,
    /// By member. `first` is `None` while the first answers come in.
    first: Option<Vec<Option<Snapshot>>>,
    answers: Vec<Option<Snapshot>>,
    missing: usize,
    due: Instant,
}

#[derive(Default)]
pub(super) struct Watch {
    survey: Option<Survey>,
    number: u64,
    ended_at: Option<Instant>,
    /// Who wants to know, and why.
    askers: Vec<ConnectionId>,
    stalled: Option<(MemberId, Wait)>,
    overdue: Option<(MemberId, Wait, Duration)>,
    warned_at: Option<Instant>,
    has_suspected_deadlock: bool,
}

fn is_within(now: Instant, at: Option<Instant>, time: Duration) -> bool {
    at.is_some_and(|at| now.saturating_duration_since(at) < time)
}

impl Coordinator {
    pub fn is_running(&self) -> bool {
        self.outcome.is_none() && self.shape.is_some() && self.forming_since.is_none()
    }

    pub(super) fn ask_status(&mut self, now: Instant, asker: ConnectionId) {
        if !self.is_running() {
            let status = self.status(now, None);
            return self.notices.push_back((asker, Notice::Status(status.into())));
        }
        if !self.watch.askers.contains(&asker) {
            self.watch.askers.push(asker);
        }
        self.begin_survey(now);
    }

    pub(super) fn handle_concern(&mut self, now: Instant, from: MemberId, concern: StallReport) {
        let is_within = |at, time| is_within(now, at, time);
        match concern {
            StallReport::Blocked => {
                self.members[from].iter_mut().for_each(|member| member.blocked_at = Some(now));
                if is_within(self.watch.ended_at, REST) || !self.are_all_stuck(now) {
                    return;
                }
            }
            // Every rank that waits says so, and one warning tells all.
            StallReport::Stalled(wait) if is_within(self.watch.warned_at, wait.age / 3) => return,
            StallReport::Stalled(wait) => _ = self.watch.stalled.get_or_insert((from, wait)),
            StallReport::Overdue(wait, limit) => {
                _ = self.watch.overdue.get_or_insert((from, wait, limit))
            }
        }
        self.begin_survey(now);
    }

    /// Whether every rank has left, or says that it has long been blocked.
    fn are_all_stuck(&self, now: Instant) -> bool {
        let is_stuck =
            |rank: &Member| rank.has_left || is_within(now, rank.blocked_at, BLOCKED_FOR);
        self.members[..self.spec.ranks].iter().flatten().all(is_stuck)
    }

    fn begin_survey(&mut self, now: Instant) {
        if self.watch.survey.is_none() && self.is_running() {
            self.ask(now, Vec::new(), None);
        }
    }

    fn ask(&mut self, now: Instant, keys: Vec<u32>, first: Option<Vec<Option<Snapshot>>>) {
        self.watch.number += 1;
        self.tell_all(&Notice::Survey(self.watch.number, keys.clone()));
        let (missing, due) = (self.members.len(), now + PATIENCE);
        self.watch.survey =
            Some(Survey { keys, first, answers: vec![None; missing], missing, due });
    }

    pub(super) fn handle_snapshot(&mut self, now: Instant, from: MemberId, snapshot: Snapshot) {
        self.members[from].iter_mut().for_each(|member| member.pulse = snapshot.pulse);
        if let Some(survey) =
            self.watch.survey.as_mut().filter(|_| snapshot.survey == self.watch.number)
        {
            survey.missing -= usize::from(survey.answers[from].replace(snapshot).is_none());
            self.watch_survey(now);
        }
    }

    pub(super) fn watch_survey(&mut self, now: Instant) {
        let is_over = |survey: &mut Survey| survey.missing == 0 || now >= survey.due;
        let Some(Survey { keys, first, answers, .. }) = self.watch.survey.take_if(is_over) else {
            return;
        };
        let Some(first) = first else {
            return self.ask(now, self.keys_of_interest(&answers), Some(answers));
        };
        self.watch.ended_at = Some(now);
        let findings = Findings { keys, first, second: answers, ranks: self.spec.ranks };
        for asker in std::mem::take(&mut self.watch.askers) {
            self.notices
                .push_back((asker, Notice::Status(self.status(now, Some(&findings)).into())));
        }
        // A survey for another reason must not cut short the time that a second thread has to call.
        if self.are_all_stuck(now) {
            self.judge_deadlock(&findings);
        }
        if let Some((rank, wait, limit)) = self.watch.overdue.take() {
            let what = self.explain(&findings, &[rank], wait);
            let message = format_args!("{what}; the limit is {limit:?} (BYTEPS_OPERATION_TIMEOUT)");
            self.end(Err(Error::new(ErrorKind::Timeout, message)));
        }
        if let Some((rank, wait)) = self.watch.stalled.take() {
            self.watch.warned_at = Some(now);
            let waiters = findings.waiting_for(wait);
            let what = self.explain(
                &findings,
                if waiters.is_empty() { std::slice::from_ref(&rank) } else { &waiters },
                wait,
            );
            self.warn(rank, format!("{what}. `byteps status` shows what each rank does"));
        }
    }

    fn keys_of_interest(&self, answers: &[Option<Snapshot>]) -> Vec<u32> {
        let Watch { stalled, overdue, .. } = &self.watch;
        let mut oldest: Vec<_> =
            answers.iter().flatten().flat_map(|answer| &answer.waits).collect();
        oldest.sort_by_key(|wait| std::cmp::Reverse(wait.age));
        let mut keys = Vec::new();
        for Wait { declared, .. } in oldest {
            keys.extend((keys.len() < KEYS_MAX && !keys.contains(declared)).then_some(*declared));
        }
        keys.extend(answers.iter().flatten().filter_map(|answer| match answer.caller {
            Caller::Blocked(wait) => Some(wait.declared),
            _ => None,
        }));
        keys.extend(stalled.map(|stalled| stalled.1.declared));
        keys.extend(overdue.map(|overdue| overdue.1.declared));
        keys.sort_unstable();
        keys.dedup();
        keys
    }

    fn judge_deadlock(&mut self, findings: &Findings) {
        // A member that has reported a broken link does nothing more, and that is the cause.
        let Some(knots) = findings.deadlock().filter(|_| self.suspicion.is_none()) else { return };
        let ranks = || findings.second[..findings.ranks].iter().flatten();
        if !ranks().all(|rank| rank.detects_deadlocks) {
            return;
        }
        let mut lines: Vec<_> = knots
            .iter()
            .take(8)
            .map(|(wait, ranks)| self.explain(findings, ranks, *wait))
            .collect();
        lines.extend(
            (knots.len() > lines.len()).then(|| format!("and {} more", knots.len() - lines.len())),
        );
        let (lines, advice) = (
            lines.join("; "),
            "Make blocking calls in the same order on all ranks, or use the asynchronous ones",
        );
        if !ranks().any(|rank| rank.has_threads && rank.caller != Caller::Gone) {
            let message = format_args!(
                "deadlock: every rank is blocked, and nothing can complete: {lines}. {advice} \
                 (BYTEPS_DEADLOCK_DETECTION=0 turns this check off)"
            );
            self.end(Err(Error::new(ErrorKind::Deadlock, message)));
        } else if !std::mem::replace(&mut self.watch.has_suspected_deadlock, true) {
            let doubt = "this is a deadlock unless another thread makes the missing calls";
            self.warn(0, format!("every rank is blocked, and {doubt}: {lines}. {advice}"));
        }
    }

    fn warn(&mut self, rank: MemberId, text: String) {
        let member = self.members[rank].as_ref().filter(|_| self.outcome.is_none());
        self.notices.extend(member.map(|member| (member.connection, Notice::Warning(text))));
    }
}
