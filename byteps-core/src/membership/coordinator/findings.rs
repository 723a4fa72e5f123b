//! What follows from a survey's answers, and its wording.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Coordinator, Member};
use crate::log::Text;
use crate::plan::MemberId;
use crate::wire::control::Who;
use crate::wire::status::{Caller, MemberStatus, Need, Snapshot, Status, Wait, WaitStatus};

/// How many ranks a sentence names, and how many operations a status shows.
const LISTED_MAX: usize = 4;
const WAITS_MAX: usize = 16;

pub(super) struct Findings {
    /// Those whose operations the second answers count, sorted.
    pub keys: Vec<u32>,
    /// By member; `None` for one that did not answer.
    pub first: Vec<Option<Snapshot>>,
    pub second: Vec<Option<Snapshot>>,
    pub ranks: usize,
}

fn occasion(wait: Wait) -> (u32, u64, Need) {
    (wait.declared, if wait.need == Need::AllRanks { wait.round } else { 0 }, wait.need)
}

/// Each operation with its greatest age and its ranks, oldest first.
fn gather(waits: impl Iterator<Item = (MemberId, Wait)>) -> Vec<(Wait, Vec<MemberId>)> {
    let mut by_occasion = BTreeMap::new();
    for (rank, wait) in waits {
        let (oldest, ranks) = by_occasion.entry(occasion(wait)).or_insert((wait, Vec::new()));
        oldest.age = oldest.age.max(wait.age);
        ranks.extend((ranks.last() != Some(&rank)).then_some(rank));
    }
    let mut all: Vec<_> = by_occasion.into_values().collect();
    all.sort_by_key(|(wait, _)| std::cmp::Reverse(wait.age.as_secs()));
    all
}

impl Findings {
    fn answers(&self) -> impl Iterator<Item = (MemberId, &Snapshot)> {
        self.second[..self.ranks]
            .iter()
            .enumerate()
            .filter_map(|(rank, one)| Some((rank, one.as_ref()?)))
    }

    fn waits(&self) -> impl Iterator<Item = (MemberId, Wait)> {
        self.answers().flat_map(|(rank, answer)| {
            let blocked = if let Caller::Blocked(wait) = answer.caller { Some(wait) } else { None };
            answer.waits.iter().copied().chain(blocked).map(move |wait| (rank, wait))
        })
    }

    pub fn waiting_for(&self, wait: Wait) -> Vec<MemberId> {
        let same = self.waits().filter(|(_, other)| occasion(*other) == occasion(wait));
        gather(same).pop().map_or(Vec::new(), |(_, ranks)| ranks)
    }

    /// The ranks that are known not to have submitted it.
    fn missing(&self, wait: Wait) -> Vec<MemberId> {
        let at =
            self.keys.binary_search(&wait.declared).ok().filter(|_| wait.need == Need::AllRanks);
        let lacks = |answer: &Snapshot| Some(*answer.submitted.as_ref()?.get(at?)? <= wait.round);
        self.answers()
            .filter(|(_, answer)| lacks(answer) == Some(true))
            .map(|(rank, _)| rank)
            .collect()
    }

    fn silent(&self) -> Vec<MemberId> {
        (0..self.second.len()).filter(|&member| self.second[member].is_none()).collect()
    }

    /// What the ranks are blocked on, if none of it can ever end: nothing has changed between the two
    /// answers, nothing is on a link, and each operation needs a rank that is itself blocked.
    pub fn deadlock(&self) -> Option<Vec<(Wait, Vec<MemberId>)>> {
        let (mut in_flight, mut blocked) = (0_u64, Vec::new());
        for (member, (first, second)) in self.first.iter().zip(&self.second).enumerate() {
            let (first, second) = first.as_ref().zip(second.as_ref())?;
            let [.., sent, received] = second.counts;
            in_flight = in_flight.wrapping_add(sent).wrapping_sub(received);
            match (first.caller, second.caller) {
                _ if first.counts != second.counts || second.submitted.is_none() => return None,
                _ if member >= self.ranks => {}
                (Caller::Gone, Caller::Gone) => {}
                (Caller::Blocked(_), Caller::Blocked(wait)) => blocked.push((member, wait)),
                _ => return None,
            }
        }
        let knots = gather(blocked.into_iter());
        // A rank that has left without its part is about to get a verdict of its own.
        let is_gone = |&rank: &MemberId| {
            self.second[rank].as_ref().is_some_and(|answer| answer.caller == Caller::Gone)
        };
        let is_stuck = |&(wait, _): &(Wait, _)| {
            let missing = self.missing(wait);
            wait.need == Need::Pushes || !(missing.is_empty() || missing.iter().any(is_gone))
        };
        (in_flight == 0 && !knots.is_empty() && knots.iter().all(is_stuck)).then_some(knots)
    }
}

impl Coordinator {
    fn list(&self, members: &[MemberId]) -> String {
        let named: Vec<_> =
            members.iter().take(LISTED_MAX).map(|&m| self.who(m).to_string()).collect();
        match members.len() - named.len() {
            0 => named.join(", "),
            more => format!("{} and {more} more", named.join(", ")),
        }
    }

    /// A sentence on why `waiters` wait.
    pub(super) fn explain(&self, findings: &Findings, waiters: &[MemberId], wait: Wait) -> String {
        let have = |members: &[MemberId]| if members.len() == 1 { "has" } else { "have" };
        let (missing, silent) = (findings.missing(wait), findings.silent());
        let why = match wait.need {
            _ if !missing.is_empty() => {
                format!("which {} {} not submitted", self.list(&missing), have(&missing))
            }
            _ if !silent.is_empty() => {
                format!("and {} {} stopped answering", self.list(&silent), have(&silent))
            }
            Need::Pushes => "where the bound on staleness needs the slowest rank to push".into(),
            _ => "which is on its way".into(),
        };
        let numbers: Vec<_> = waiters.iter().take(2 * LISTED_MAX).map(usize::to_string).collect();
        let (ranks, more) =
            (if waiters.len() == 1 { "rank" } else { "ranks" }, waiters.len() - numbers.len());
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        let (seconds, tensor) = (wait.age.as_secs(), self.keys.describe(wait.declared));
        format!(
            "{ranks} {}{more} {} waited {seconds} s for {tensor}, {why}",
            numbers.join(", "),
            have(waiters)
        )
    }

    pub(super) fn status(&self, now: Instant, findings: Option<&Findings>) -> Status {
        let member = |(id, member): (MemberId, &Option<Member>)| {
            let (member, is_rank) = (member.as_ref(), id < self.spec.ranks);
            let answer =
                findings.map(|findings| findings.second[id].as_ref().map(|answer| answer.caller));
            let state = match answer {
                _ if member.is_none() => "missing",
                None => "joined",
                Some(None) => "silent",
                Some(Some(_)) if !is_rank => "serving",
                Some(Some(Caller::Busy)) => "computing",
                Some(Some(Caller::Blocked(_))) => "blocked",
                Some(Some(Caller::Gone)) => "left",
            };
            let age = |member: &Member| seconds(now.saturating_duration_since(member.heard_at));
            MemberStatus {
                name: Who { member: id, ranks: self.spec.ranks, profile: None }.to_string(),
                state: state.into(),
                host: member.map(|member| Text(&member.profile.hostname).to_string()),
                pid: member.map(|member| member.profile.pid),
                heartbeat_age: member.map(age),
                step: member.and_then(|member| member.pulse.step),
                operations: member.map_or(0, |member| member.pulse.operations),
            }
        };
        let waits = findings.into_iter().flat_map(|findings| {
            gather(findings.waits()).into_iter().take(WAITS_MAX).map(|(wait, waiting)| WaitStatus {
                tensor: self.keys.name(wait.declared).map_or(String::new(), ToString::to_string),
                seconds: seconds(wait.age),
                missing: findings.missing(wait),
                summary: self.explain(findings, &waiting, wait),
                waiting,
            })
        });
        let state = match &self.outcome {
            Some(Ok(())) => "finished",
            Some(Err(_)) => "failed",
            None if self.is_running() => "running",
            None => "forming",
        };
        Status {
            job: format!("{:08x}", self.spec.salt as u32),
            state: state.into(),
            verdict: self.outcome.clone().and_then(Result::err).map(|verdict| verdict.to_string()),
            members: self.members.iter().enumerate().map(member).collect(),
            waits: waits.collect(),
        }
    }
}

fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}
