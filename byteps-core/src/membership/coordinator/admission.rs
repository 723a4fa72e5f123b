//! The coordinator's side of start-up: who may join, the rounds of all-gather in which members find
//! each other, and the start-up timeout.

use std::time::Instant;

use super::signpost::job_is_running;
use super::{ConnectionId, Coordinator, JobSpec, MemberRecord};
use crate::error::{Error, ErrorKind};
use crate::log::REMINDER_PERIOD;
use crate::log::{self, Text};
use crate::plan::{MemberId, PARTS_MAX};
use crate::wire::control::{
    Hello, Notice, PeerInfo, RetryReason, RoundAnswer, VERSION, Welcome, transport_name,
};
use crate::wire::election::OnLoss;

impl Coordinator {
    /// Answers a process's request to join (`Hello`). The process becomes a member, is told to try
    /// again later, or is refused.
    pub(super) fn admit(&mut self, now: Instant, connection: ConnectionId, hello: Hello) {
        let startup = |message: &str| Error::new(ErrorKind::Startup, message);
        if self.signpost.is_up && self.job_outcome().is_none() && hello.version == VERSION {
            // The process will ask where the job is now, and have its ranks take it in.
            return self.notices.push_back((connection, Notice::Verdict(job_is_running())));
        }
        if let Some(reason) = self.begin_job_for(now, &hello) {
            self.notices.push_back((connection, Notice::Later(reason)));
            return;
        }
        let refusal = match self.verdict_for_latecomers() {
            Some(verdict) => verdict.clone(),
            None => match self.assign_member_id(&hello) {
                Ok(id) => return self.add_member(now, connection, id, hello),
                // A process that conflicts with the job is refused. If all members have already
                // joined, the job goes on without it.
                Err(conflict) if self.have_all_joined() => startup(&conflict),
                Err(conflict) => {
                    self.end(Err(startup(&conflict)));
                    startup(&conflict).into_verdict()
                }
            },
        };
        self.latecomers = self.latecomers.saturating_sub(1);
        self.notices.push_front((connection, Notice::Verdict(refusal)));
    }

    fn have_all_joined(&self) -> bool {
        self.members.iter().all(Option::is_some)
    }

    /// Returns the verdict with which any further process is refused, if a failure has made joining
    /// impossible.
    fn verdict_for_latecomers(&self) -> Option<&Error> {
        self.job_outcome()?.as_ref().err().or(self.closing_verdict.as_ref())
    }

    /// Resets the coordinator for a new job if `hello` is the first request to join that job. That
    /// is so if `hello` comes from a rank, and either the job's size is still unknown, or the last
    /// job has finished and another may form. If the sender cannot join yet and must retry, returns
    /// the reason.
    fn begin_job_for(&mut self, now: Instant, hello: &Hello) -> Option<RetryReason> {
        if self.verdict_for_latecomers().is_some() {
            return None;
        }
        let mut spec = self.spec.clone();
        match (&self.outcome, hello.config) {
            _ if self.has_job_moved_on() => return None,
            (None, _) if spec.ranks > 0 => return None,
            (None, None) => return Some(RetryReason::SizeUnknown),
            (None, Some(config)) => spec.ranks = config.ranks.clamp(1, PARTS_MAX),
            (_, Some(_)) if spec.is_reusable && self.by_connection.is_empty() => {
                spec.salt = spec.salt.wrapping_add(1);
            }
            _ => return Some(RetryReason::Finished),
        }
        let Self { notices, observers, .. } = std::mem::replace(self, Self::new(spec, now));
        self.notices = notices;
        self.observers = observers;
        None
    }

    /// Lets a launcher or `byteps status` watch the job, if it runs the same version of byteps. If
    /// the job already has a verdict, that verdict is sent at once.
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
        if self.is_observer(connection)
            && let Some(verdict) = self.verdict_for_latecomers()
        {
            self.notices.push_back((connection, Notice::Verdict(verdict.clone())));
        }
    }

    /// Returns the id of the member that `hello` comes from, or a sentence on how the process
    /// conflicts with the job.
    fn assign_member_id(&self, hello: &Hello) -> Result<MemberId, String> {
        let JobSpec { ranks, servers, .. } = self.spec;
        let info = &hello.info;
        if hello.version != VERSION {
            let theirs = Text(&hello.version);
            return Err(format!(
                "a process ({info}) runs byteps {theirs}, the coordinator {VERSION}"
            ));
        }
        let mut others = self.members.iter().enumerate();
        if let Some((first, other)) = others.find_map(|(id, other)| Some((id, other.as_ref()?))) {
            let settings = |info: &PeerInfo| {
                let encrypts = if info.encrypts { "1" } else { "0" };
                [("BYTEPS_ENCRYPT", encrypts), ("BYTEPS_TRANSPORT", transport_name(info.uses_rdma))]
            };
            let mut pairs = settings(info).into_iter().zip(settings(&other.info));
            if let Some(((variable, theirs), (_, ours))) = pairs.find(|(one, other)| one != other) {
                let who = info.rank.map_or("a server".into(), |rank| format!("rank {rank}"));
                let first = self.who(first);
                return Err(format!(
                    "{who} ({info}) has {variable}={theirs}, but {first} has {ours}"
                ));
            }
        }
        let (Some(rank), Some(config)) = (info.rank, hello.config) else {
            return (ranks..ranks + servers).find(|&id| self.members[id].is_none()).ok_or_else(
                || format!("a server ({info}) is one too many: BYTEPS_NUM_SERVERS is {servers}"),
            );
        };
        let differs = |variable: &str, theirs: usize, holder: &str, ours: usize| {
            if theirs == ours {
                return Ok(());
            }
            Err(format!("rank {rank} ({info}) has {variable}={theirs}, but {holder} has {ours}"))
        };
        differs("BYTEPS_SIZE", config.ranks, "the coordinator", ranks)?;
        differs("BYTEPS_NUM_SERVERS", config.servers, "the coordinator", servers)?;
        if let Some((first, agreed)) = self.agreed_config {
            let first = self.who(first).to_string();
            if config.chunk_bytes != agreed.chunk_bytes {
                let [theirs, ours] = [config, agreed].map(|config| match config.chunk_bytes {
                    Some(bytes) => format!("BYTEPS_PARTITION_BYTES={bytes}"),
                    None => "no BYTEPS_PARTITION_BYTES".to_owned(),
                });
                return Err(format!("rank {rank} ({info}) has {theirs}, but {first} has {ours}"));
            }
            let (theirs, ours) = (config.min_compress_bytes, agreed.min_compress_bytes);
            differs("BYTEPS_MIN_COMPRESS_BYTES", theirs, &first, ours)?;
            let (theirs, ours) = (config.on_loss, agreed.on_loss);
            if theirs != ours {
                return Err(format!(
                    "rank {rank} ({info}) has BYTEPS_ON_LOSS={theirs}, but {first} has {ours}"
                ));
            }
            differs("BYTEPS_MIN_RANKS", config.ranks_min, &first, agreed.ranks_min)?;
        }
        match self.members[..ranks].get(rank) {
            Some(None) => Ok(rank),
            Some(Some(holder)) => {
                Err(format!("two processes claim rank {rank}: ({}) and ({info})", holder.info))
            }
            _ => Err(format!("a process ({info}) claims rank {rank} of {ranks}")),
        }
    }

    /// Records a new member. If it is the last to join, every member is sent a `Welcome`, which
    /// lists all members.
    fn add_member(&mut self, now: Instant, connection: ConnectionId, id: MemberId, hello: Hello) {
        self.forming_since.get_or_insert(now);
        if id < self.spec.ranks
            && let Some(config) = hello.config
        {
            self.agreed_config.get_or_insert((id, config));
        }
        self.by_connection.insert(connection, id);
        // The wait for the other members may be long, so a heartbeat tells the process at once that
        // it is admitted.
        self.notices.push_back((connection, Notice::Heartbeat));
        self.members[id] = Some(MemberRecord {
            connection,
            info: hello.info,
            heard_at: now,
            silence_max: hello.heartbeat_timeout,
            answer: None,
            drained: false,
            has_left: false,
            counters: Default::default(),
            blocked_at: None,
        });
        let Some((_, config)) = self.agreed_config.filter(|_| self.have_all_joined()) else {
            return;
        };
        let infos: Vec<_> = self.members.iter().flatten().map(|m| m.info.clone()).collect();
        for (member, MemberRecord { connection, .. }) in self.members.iter().flatten().enumerate() {
            let welcome = Welcome { member, config, salt: self.spec.salt, infos: infos.clone() };
            self.notices.push_back((*connection, Notice::Welcome(welcome)));
        }
    }

    /// Completes one all-gather of start-up: once every member has sent its `RoundAnswer`, such as
    /// its address, sends all the answers to all members.
    pub(super) fn try_finish_round(&mut self) {
        let answers = self.members.iter().map(|member| member.as_ref()?.answer.clone());
        let Some(answers) = answers.collect::<Option<Vec<_>>>() else { return };
        if let RoundAnswer::Connected { chunk_bytes, .. } = answers[0] {
            self.chunk_bytes = chunk_bytes.max(1);
            self.forming_since = None;
            self.signpost.is_up =
                self.agreed_config.is_some_and(|(_, agreed)| agreed.on_loss != OnLoss::Stop);
        }
        for member in self.members.iter_mut().flatten() {
            member.answer = None;
        }
        self.notify_all(&Notice::Answers(answers));
    }

    /// Makes the start-up timeout run from now, and not from the first member's arrival.
    pub fn begin_waiting(&mut self, now: Instant) {
        self.forming_since = Some(now);
    }

    /// Ends a job that has not formed within the start-up timeout. Until then, it logs every
    /// `REMINDER_PERIOD` which members are awaited.
    pub(super) fn check_startup_timeout(&mut self, now: Instant) {
        let Some(since) = self.forming_since else { return };
        let waited = now.saturating_duration_since(since);
        let limit = self.spec.startup_timeout;
        if waited >= limit {
            // Say that no scheduler was found: the missing members may have joined a scheduler that
            // died before rank 0 came.
            let hint = if self.runs_in_rank_0() && self.vacancies() > 0 {
                "; no scheduler was running, so the coordinator is in the first rank"
            } else {
                ""
            };
            let message = format!(
                "the job did not form within {limit:?} (BYTEPS_STARTUP_TIMEOUT): still waiting for {}{hint}",
                self.describe_awaited()
            );
            let culprit = match self.awaited()[..] {
                [rank] if rank < self.spec.ranks => Some(rank),
                _ => None,
            };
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

    /// Lists the members that start-up is waiting for: those that have yet to join, or once all
    /// have joined, those that have yet to send their `RoundAnswer` for the current step of
    /// start-up.
    fn awaited(&self) -> Vec<MemberId> {
        let all_joined = self.have_all_joined();
        let is_awaited = |&id: &MemberId| match &self.members[id] {
            Some(member) => all_joined && member.answer.is_none(),
            None => true,
        };
        (0..self.members.len()).filter(is_awaited).collect()
    }

    /// Names the members that start-up is waiting for, in a phrase that follows "still waiting
    /// for".
    fn describe_awaited(&self) -> String {
        const SHOWN_MAX: usize = 8;
        if self.spec.ranks == 0 {
            return "the first rank to join".into();
        }
        let awaited = self.awaited();
        let shown: Vec<_> =
            awaited.iter().take(SHOWN_MAX).map(|&m| self.who(m).to_string()).collect();
        let more = match awaited.len() - shown.len() {
            0 => String::new(),
            hidden => format!(" and {hidden} more"),
        };
        let step = if self.have_all_joined() { "connect" } else { "join" };
        format!("{}{more} to {step}", shown.join(", "))
    }
}
