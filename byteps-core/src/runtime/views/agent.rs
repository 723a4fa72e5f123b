//! The thread that carries a process from one view to the next. It runs the `Elector` on the process's
//! `Mailbox`, and starts each view that is decided.

use std::net::TcpListener;
use std::sync::Arc;
use std::thread::Builder;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use super::{KNOCK_LIFETIME, Shared, UNREAD_CHANGES_MAX, forming};
use crate::error::{Error, ErrorKind, Process, Result};
use crate::membership::election::{ElectionAction, Elector, ElectorHost, refusal};
use crate::net::fabric::ControlRoute;
use crate::net::mailbox::{Mail, Mailbox};
use crate::net::vote_log::VoteLog;
use crate::runtime::node::{Attachments, fabric_of};
use crate::runtime::view_parts::RuntimeInner;
use crate::sys::fork::CloseOnFork;
use crate::wire::election::{Ballot, Cause, Contact, Envelope, Message, Report, ViewPlan, Vote};
use crate::{lock, log};

/// How often the agent looks at its timeouts while a view is changing.
const TICK: Duration = Duration::from_millis(20);

/// How often a view that has yet to run checks that its members are still there.
const PROBE_PERIOD: Duration = Duration::from_millis(200);

/// How long a process that is leaving gives its last messages to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(200);

pub(super) enum Event {
    Mail(Mail),
    /// The view with this number has started in this process, or has failed to.
    Formed(u32, Result<Arc<RuntimeInner>>),
    ViewEnded(u32, Result<()>, Cause),
    /// The program ends the view with this number on purpose, for this reason.
    EndView(u32, String),
    /// The program is done with the job, which ends for it with this outcome unless it has another.
    Stop(Result<()>),
}

/// The parts of a process that its `Elector` reaches.
pub(super) struct Host {
    pub shared: Arc<Shared>,
    pub vote_log: Option<VoteLog>,
    pub route: ControlRoute,
    /// The listener that this process has offered for the next view's coordinator.
    pub offer: Option<CloseOnFork<TcpListener>>,
    /// Whether the latest view that has been decided has started in this process.
    pub has_formed: bool,
}

impl ElectorHost for Host {
    fn report(&mut self) -> Report {
        let bound = self
            .shared
            .me
            .seat
            .and_then(|_| fabric_of(&self.shared.config).bind_socket(self.route).ok());
        let offer = bound.as_ref().map(|(address, _)| *address);
        self.offer = bound.map(|(_, listener)| listener.map(Into::into));
        let mut state = lock(&self.shared.state);
        state.ledger.seal();
        state.is_changing = true;
        let candidates = state.waiting_candidates().cloned().collect();
        state.candidates.clear();
        Report {
            applied: state.ledger.applied(),
            holds: state.ledger.holds(),
            is_ready_for_joiners: state.ledger.is_ready_for_joiners(),
            place_in_program: state.place_in_program,
            is_leaving: state.is_leaving,
            has_formed: self.has_formed,
            offer,
            candidates,
        }
    }

    fn vote(&mut self, view: u32, ballot: Ballot, plan: Option<&ViewPlan>) -> Option<Vote> {
        self.vote_log.as_mut()?.cast(view, ballot, plan)
    }
}

pub(super) struct Agent {
    host: Host,
    elector: Elector,
    mailbox: Mailbox,
    attachments: Attachments,
    /// When the last view that ran in this process was seen to end.
    changing_since: Option<Instant>,
    probed_at: Instant,
}

impl Agent {
    /// Makes the agent of a member of `plan`. If that view has not formed here yet, the agent forms it.
    pub fn new(
        host: Host,
        plan: Arc<ViewPlan>,
        mailbox: Mailbox,
        attachments: Attachments,
    ) -> Self {
        let Shared { me, config, .. } = &*host.shared;
        let elector = Elector::new(me.clone(), plan, config.heartbeat_timeout);
        Self {
            host,
            elector,
            mailbox,
            attachments,
            changing_since: None,
            probed_at: Instant::now(),
        }
    }

    /// Handles `events` until this process's part in the job has ended.
    pub fn run(mut self, events: &Receiver<Event>) {
        if !self.host.has_formed {
            self.begin_view();
        }
        while lock(&self.host.shared.state).outcome.is_none() {
            let is_calm = self.host.has_formed && self.elector.poll_timeout().is_none();
            let event = if is_calm { events.recv().ok() } else { events.recv_timeout(TICK).ok() };
            if lock(&self.host.shared.state).has_failed && !matches!(event, Some(Event::Stop(_))) {
                continue;
            }
            let now = Instant::now();
            if let Some(event) = event {
                self.handle(now, event);
            }
            self.elector.handle_timeout(now, &mut self.host);
            self.end_running_view(now);
            while let Some(action) = self.elector.poll_action() {
                match action {
                    ElectionAction::Send { to, address, envelope } => {
                        self.mailbox.send(to, address, envelope)
                    }
                    ElectionAction::Decided => self.begin_view(),
                    ElectionAction::Failed(verdict) => self.finish(Err(verdict)),
                }
            }
            self.probe(now);
        }
        if lock(&self.host.shared.state).is_leaving {
            // The others may need this host's vote. If they found it gone before they heard of the next
            // view, they would give up.
            self.mailbox.flush(self.host.shared.config.heartbeat_timeout);
            std::thread::sleep(FLUSH_TIMEOUT);
        }
        self.mailbox.flush(FLUSH_TIMEOUT);
    }

    fn handle(&mut self, now: Instant, event: Event) {
        let number = self.elector.plan().number;
        match event {
            Event::Mail(Mail::Received(envelope)) => match envelope.message {
                Message::Knock(candidate) => self.handle_knock(now, candidate),
                _ => self.elector.handle_message(now, *envelope, &mut self.host),
            },
            Event::Mail(Mail::Refused(member)) => {
                self.elector.handle_refused(now, member, &mut self.host)
            }
            Event::Formed(view, Ok(formed)) if view == number && self.elector.cause().is_none() => {
                self.install(now, formed);
            }
            Event::Formed(_, Ok(late)) => retire(late),
            Event::Formed(view, Err(error)) if view == number => {
                let cause = Cause { reason: error.to_string(), ..Cause::default() };
                self.handle_view_ended(now, Err(error), cause);
            }
            Event::ViewEnded(view, outcome, cause) if view == number => {
                self.handle_view_ended(now, outcome, cause)
            }
            Event::EndView(view, reason) if view == number => {
                self.elector.handle_view_ended(
                    now,
                    Cause { reason, ..Cause::default() },
                    &mut self.host,
                );
            }
            Event::Formed(..) | Event::ViewEnded(..) | Event::EndView(..) => {}
            Event::Stop(outcome) => self.finish(outcome),
        }
    }

    fn handle_view_ended(&mut self, now: Instant, outcome: Result<()>, cause: Cause) {
        let own_rank =
            self.elector.plan().ranks().iter().position(|rank| rank.id == self.host.shared.me.id);
        let is_loss = |error: &Error| match error.kind() {
            // A member that lacks the means to start a view ends alone, and the others find it gone.
            ErrorKind::System | ErrorKind::Config => {
                !self.host.has_formed && error.culprit().is_some_and(|rank| Some(rank) != own_rank)
            }
            ErrorKind::ViewChanged => true,
            ErrorKind::Startup | ErrorKind::PeerLost => !self.host.has_formed,
            _ => false,
        };
        if outcome.as_ref().is_err_and(is_loss) {
            return self.elector.handle_view_ended(now, cause, &mut self.host);
        }
        lock(&self.host.shared.state).has_job_ended = self.host.has_formed;
        self.finish(outcome);
    }

    fn handle_knock(&mut self, now: Instant, candidate: Contact) {
        let plan = self.elector.plan().clone();
        if plan.member(candidate.id).is_some() {
            return self.send(&candidate, Message::Decided(Box::new((*plan).clone())));
        }
        if let Some(refusal) = refusal(&plan.troubles, &candidate) {
            return self.send(&candidate, Message::Ended(refusal));
        }
        let candidates = &mut lock(&self.host.shared.state).candidates;
        candidates.retain(|(known, at)| known.id != candidate.id && now - *at < KNOCK_LIFETIME);
        candidates.push((candidate, now));
    }

    /// Ends the running view's operations as soon as an election has begun, even if the view's
    /// coordinator is frozen.
    fn end_running_view(&mut self, now: Instant) {
        let Some(cause) = self.elector.cause().filter(|_| self.changing_since.is_none()) else {
            return;
        };
        self.changing_since = Some(now);
        let plan = self.elector.plan();
        let lost =
            plan.ranks().iter().enumerate().filter(|(_, rank)| cause.suspects.contains(&rank.id));
        let lost: Vec<_> = lost.map(|(rank, _)| Process::Rank(rank)).collect();
        let view = lock(&self.host.shared.state).view.clone();
        if let Some(view) = view {
            view.interrupt(Error::loss(&lost, &cause.reason).ending_view());
        }
    }

    /// Acts on the view that has just been decided.
    fn begin_view(&mut self) {
        let (plan, shared) = (self.elector.plan().clone(), self.host.shared.clone());
        let reason = plan.changes.last().map_or("", |change| &change.reason);
        let mut state = lock(&shared.state);
        if plan.member(shared.me.id).is_none() || plan.ranks().is_empty() {
            let message = format_args!(
                "the job has gone on without {}, which it took for lost; start it again to join. The \
                 cause: {reason}",
                shared.me
            );
            let is_on_purpose = state.is_leaving || plan.ranks().is_empty();
            drop(state);
            return self.finish(if is_on_purpose {
                Ok(())
            } else {
                Err(Error::loss(&[], message))
            });
        }
        state.ledger.open(plan.number, plan.committed);
        state.is_changing = true;
        let old = state.view.clone();
        drop(state);
        if let Some(old) = old {
            old.interrupt(Error::loss(&[], reason).ending_view());
        }
        self.changing_since.get_or_insert_with(Instant::now);
        self.host.has_formed = false;
        self.probed_at = Instant::now();

        let (offer, attachments) = (self.host.offer.take(), self.attachments.clone());
        let form = move || {
            let formed = forming::form(&shared, &plan, offer, attachments);
            // If the agent has ended, no one will ever use the view.
            if let Err(unsent) = shared.events.send(Event::Formed(plan.number, formed))
                && let Event::Formed(_, Ok(late)) = unsent.0
            {
                retire(late);
            }
        };
        if let Err(cause) = Builder::new().name("byteps-forming".into()).spawn(form) {
            self.finish(Err(Error::system("start a thread")(cause).into_verdict()));
        }
    }

    /// Makes a view that has just formed the one that the program gets.
    fn install(&mut self, now: Instant, view: Arc<RuntimeInner>) {
        self.host.has_formed = true;
        let shared = &self.host.shared;
        let mut change = self.elector.plan().changes.last().cloned();
        if let Some((change, since)) = change.as_mut().zip(self.changing_since.take()) {
            change.seconds = Some((now - since).as_secs_f64());
            if self.elector.plan().coordinator.is_some_and(|(host, _)| host == shared.me.id) {
                log::warning!("the job goes on: {change}");
            }
        }
        let mut state = lock(&shared.state);
        // Views that never ran have lost and gained members too.
        let known = state.view.as_ref().map_or(self.elector.plan().number - 1, |old| old.number());
        let skipped =
            self.elector.plan().changes.iter().rev().skip(1).filter(|one| one.view > known);
        state.changes.extend(Vec::from_iter(skipped.cloned()).into_iter().rev().chain(change));
        let surplus = state.changes.len().saturating_sub(UNREAD_CHANGES_MAX);
        state.changes.drain(..surplus);
        state.is_changing = false;
        let old = state.view.replace(view);
        drop(state);
        shared.changed.notify_all();
        if let Some(old) = old {
            retire(old);
        }
    }

    /// While a view forms, tells its members of it again. That also finds any that have died meanwhile.
    fn probe(&mut self, now: Instant) {
        if self.host.has_formed
            || self.elector.cause().is_some()
            || now - self.probed_at < PROBE_PERIOD
        {
            return;
        }
        self.probed_at = now;
        let (plan, me) = (self.elector.plan(), self.host.shared.me.id);
        let Some((coordinator, _)) = plan.coordinator else { return };
        for member in plan.members.iter().filter(|member| member.id != me) {
            if coordinator == me || coordinator == member.id {
                self.send(member, Message::Decided(Box::new((**plan).clone())));
            }
        }
    }

    fn send(&self, to: &Contact, message: Message) {
        let me = &self.host.shared.me;
        let envelope = Envelope {
            from: me.id,
            reply_to: me.address,
            view: self.elector.plan().number,
            message,
        };
        self.mailbox.send(to.id, to.address, envelope);
    }

    /// Ends this process's part in the job, unless it has ended.
    fn finish(&mut self, outcome: Result<()>) {
        let shared = &self.host.shared;
        let mut state = lock(&shared.state);
        let outcome = state.outcome.get_or_insert(outcome.map_err(Error::ending_job)).clone();
        let view = state.view.clone().filter(|_| !state.has_job_ended);
        drop(state);
        if let Some(view) = view {
            view.interrupt(outcome.err().unwrap_or_else(Error::shut_down));
        }
        shared.changed.notify_all();
    }
}

/// Ends the threads of a view that is over. That can take a while, so another thread does it.
fn retire(view: Arc<RuntimeInner>) {
    view.interrupt(Error::loss(&[], "a later view has begun").ending_view());
    let _ = Builder::new().name("byteps-retire".into()).spawn(move || view.wait_for_end());
}
