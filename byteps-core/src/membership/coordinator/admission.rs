//! How a job forms: who may join, the rounds in which members find each other, and the wait.

use std::time::{Duration, Instant};

use super::{ConnectionId, Coordinator, Member};
use crate::error::{Error, ErrorKind};
use crate::log::{self, Text};
use crate::plan::{MemberId, PARTS_MAX};
use crate::wire::control::{Delay, Hello, Notice, RoundAnswer, VERSION, Welcome};

const REMINDER_PERIOD: Duration = Duration::from_secs(10);

impl Coordinator {
    pub(super) fn admit(&mut self, now: Instant, connection: ConnectionId, hello: Hello) {
        let startup = |message: &str| Error::new(ErrorKind::Startup, message);
        if let Some(delay) = self.make_way(now, &hello) {
            return self.notices.push_back((connection, Notice::Later(delay)));
        }
        let formed = self.members.iter().all(Option::is_some);
        let refusal = match self.verdict_for_latecomers() {
            Some(verdict) => verdict.clone(),
            None => match self.find_place(&hello) {
                Ok(id) => return self.seat(now, connection, id, hello),
                // A latecomer does not bring down a job that has everyone it needs.
                Err(conflict) if formed => startup(&conflict),
                Err(conflict) => {
                    self.end(Err(startup(&conflict)));
                    startup(&conflict).into_verdict()
                }
            },
        };
        self.untold = self.untold.saturating_sub(1);
        self.notices.push_front((connection, Notice::Verdict(refusal)));
    }

    fn verdict_for_latecomers(&self) -> Option<&Error> {
        self.outcome.as_ref()?.as_ref().err().or(self.closure.as_ref())
    }

    /// Begins the job that the hello is for, if it has yet to begin, or says why that must wait.
    fn make_way(&mut self, now: Instant, hello: &Hello) -> Option<Delay> {
        if self.verdict_for_latecomers().is_some() {
            return None;
        }
        let mut spec = self.spec.clone();
        match (&self.outcome, hello.config) {
            (None, _) if spec.ranks > 0 => return None,
            (None, None) => return Some(Delay::Unsized),
            (None, Some(shape)) => spec.ranks = shape.ranks.clamp(1, PARTS_MAX),
            (_, Some(_)) if spec.is_reusable && self.by_connection.is_empty() => {
                spec.salt = spec.salt.wrapping_add(1);
            }
            _ => return Some(Delay::Finished),
        }
        let Self { notices, observers, .. } = std::mem::replace(self, Self::new(spec, now));
        (self.notices, self.observers) = (notices, observers);
        None
    }

    pub(super) fn admit_observer(&mut self, connection: ConnectionId, version: &str) {
        let mut notice = Notice::Heartbeat;
        if version != VERSION {
            let message =
                format_args!("this is byteps {}, but the job runs {VERSION}", Text(version));
            notice = Notice::Verdict(Error::new(ErrorKind::Startup, message));
        } else if !self.is_observer(connection) {
            self.observers.push(connection);
        }
        self.notices.push_back((connection, notice));
        let verdict =
            self.verdict_for_latecomers().filter(|_| self.is_observer(connection)).cloned();
        self.notices.extend(verdict.map(|verdict| (connection, Notice::Verdict(verdict))));
    }

    fn find_place(&self, hello: &Hello) -> Result<MemberId, String> {
        let (ranks, servers, profile) = (self.spec.ranks, self.spec.servers, &hello.info);
        if hello.version != VERSION {
            let theirs = Text(&hello.version);
            return Err(format!(
                "a process ({profile}) runs byteps {theirs}, the coordinator {VERSION}"
            ));
        }
        let (Some(rank), Some(shape)) = (profile.rank, hello.config) else {
            return (ranks..ranks + servers).find(|&id| self.members[id].is_none()).ok_or_else(
                || format!("a server ({profile}) is one too many: BYTEPS_NUM_SERVERS is {servers}"),
            );
        };
        let differs =
            |variable: &str, theirs: usize, holder: &str, ours: usize| match theirs == ours {
                true => Ok(()),
                false => Err(format!(
                    "rank {rank} ({profile}) has {variable}={theirs}, but {holder} has {ours}"
                )),
            };
        differs("BYTEPS_SIZE", shape.ranks, "the coordinator", ranks)?;
        differs("BYTEPS_NUM_SERVERS", shape.servers, "the coordinator", servers)?;
        if let Some((first, agreed)) =
            self.shape.filter(|(_, s)| s.chunk_bytes != shape.chunk_bytes)
        {
            let [theirs, ours] = [shape, agreed].map(|shape| match shape.chunk_bytes {
                Some(bytes) => format!("BYTEPS_PARTITION_BYTES={bytes}"),
                None => "no BYTEPS_PARTITION_BYTES".to_owned(),
            });
            return Err(format!(
                "rank {rank} ({profile}) has {theirs}, but {} has {ours}",
                self.who(first)
            ));
        }
        if let Some((first, agreed)) = self.shape {
            let (theirs, ours) = (shape.min_compress_bytes, agreed.min_compress_bytes);
            differs("BYTEPS_MIN_COMPRESS_BYTES", theirs, &self.who(first).to_string(), ours)?;
        }
        match self.members[..ranks].get(rank) {
            Some(None) => Ok(rank),
            Some(Some(holder)) => Err(format!(
                "two processes claim rank {rank}: ({}) and ({profile})",
                holder.profile
            )),
            _ => Err(format!("a process ({profile}) claims rank {rank} of {ranks}")),
        }
    }

    fn seat(&mut self, now: Instant, connection: ConnectionId, id: MemberId, hello: Hello) {
        self.forming_since.get_or_insert(now);
        self.shape = self.shape.or(hello.config.filter(|_| id < self.spec.ranks).map(|s| (id, s)));
        self.by_connection.insert(connection, id);
        // The wait for the others may be long. This says that it has come to the right place.
        self.notices.push_back((connection, Notice::Heartbeat));
        self.members[id] = Some(Member {
            connection,
            profile: hello.info,
            heard_at: now,
            silence_max: hello.heartbeat_timeout,
            answer: None,
            drained: false,
            has_left: false,
            pulse: Default::default(),
            blocked_at: None,
        });
        let (Some((_, shape)), true) = (self.shape, self.members.iter().all(Option::is_some))
        else {
            return;
        };
        let profiles: Vec<_> = self.members.iter().flatten().map(|m| m.profile.clone()).collect();
        for (member, Member { connection, .. }) in self.members.iter().flatten().enumerate() {
            let (salt, profiles) = (self.spec.salt, profiles.clone());
            let welcome = Welcome { member, shape, salt, profiles };
            self.notices.push_back((*connection, Notice::Welcome(welcome)));
        }
    }

    /// Shares the answers of a start-up round, once all are in.
    pub(super) fn close_round(&mut self) {
        let answers = self.members.iter().map(|member| member.as_ref()?.answer.clone());
        let Some(answers) = answers.collect::<Option<Vec<_>>>() else { return };
        match answers[0] {
            RoundAnswer::Link(link) => self.chunk_bytes = link.chunk_bytes.max(1),
            RoundAnswer::Connected => self.forming_since = None,
            _ => {}
        }
        self.members.iter_mut().flatten().for_each(|member| member.answer = None);
        self.tell_all(&Notice::Answers(answers));
    }

    /// Makes the start-up limit count from now, and not from the first member's arrival.
    pub fn begin_waiting(&mut self, now: Instant) {
        self.forming_since = Some(now);
    }

    pub(super) fn watch_startup(&mut self, now: Instant) {
        let Some(since) = self.forming_since else { return };
        let (waited, limit) = (now.saturating_duration_since(since), self.spec.startup_timeout);
        if waited >= limit {
            // The missing may have gone with a scheduler that died before rank 0 came.
            let first = self.members.first().and_then(Option::as_ref);
            let venue = match first.is_some_and(|first| first.profile.runs_coordinator)
                && self.vacancies() > 0
            {
                true => "; no scheduler was running, so the coordinator is in the first rank",
                false => "",
            };
            let message = format!(
                "the job did not form within {limit:?} (BYTEPS_STARTUP_TIMEOUT): still waiting for {}{venue}",
                self.describe_awaited()
            );
            let awaited = self.awaited();
            let culprit = awaited
                .first()
                .copied()
                .filter(|&rank| awaited.len() == 1 && rank < self.spec.ranks);
            self.end(Err(Error::new(ErrorKind::Startup, message).blaming(culprit)));
            self.forget_latecomers();
        } else if waited >= REMINDER_PERIOD * (self.reminders + 1) {
            self.reminders = waited.div_duration_f64(REMINDER_PERIOD) as u32;
            log::warning!(
                "after {} s, still waiting for {}",
                waited.as_secs(),
                self.describe_awaited()
            );
        }
    }

    fn awaited(&self) -> Vec<MemberId> {
        let all_joined = self.members.iter().all(Option::is_some);
        let is_awaited = |&id: &MemberId| match &self.members[id] {
            Some(member) => all_joined && member.answer.is_none(),
            None => true,
        };
        (0..self.members.len()).filter(is_awaited).collect()
    }

    fn describe_awaited(&self) -> String {
        const SHOWN_MAX: usize = 8;
        if self.spec.ranks == 0 {
            return "the first rank to join".into();
        }
        let (awaited, all_joined) = (self.awaited(), self.members.iter().all(Option::is_some));
        let shown: Vec<_> =
            awaited.iter().take(SHOWN_MAX).map(|&m| self.who(m).to_string()).collect();
        let more = match awaited.len() - shown.len() {
            0 => String::new(),
            hidden => format!(" and {hidden} more"),
        };
        format!("{}{more} to {}", shown.join(", "), if all_joined { "connect" } else { "join" })
    }
}
