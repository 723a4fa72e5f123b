//! Joins a job that is forming, or asks one that is running to take this process in.

use std::sync::{Arc, Condvar, Mutex};
use std::thread::Builder;

use crossbeam_channel::{Receiver, Sender};
use xxhash_rust::xxh3::xxh3_128;

use super::agent::{Agent, Event, Host};
use super::{Membership, Shared, State, forming, signpost};
use crate::config::Config;
use crate::config::token::Token;
use crate::error::{Error, ErrorKind, Result};
use crate::membership::ledger::Ledger;
use crate::net::fabric::ControlRoute;
use crate::net::mailbox::{Mail, Mailbox};
use crate::net::vote_log::VoteLog;
use crate::runtime::bootstrap::{ViewHooks, own_info};
use crate::runtime::node::{Attachments, Node, fabric_of};
use crate::runtime::view_parts::RuntimeInner;
use crate::sys::fork::ForkGuard;
use crate::sys::sockets;
use crate::wire::control::Welcome;
use crate::wire::election::{Contact, JobTerms, NodeId, OnLoss, ViewPlan, VoteLogPlace};
use crate::wire::fault::Fault;

/// A process's first view, and its membership if the job has a policy for losses.
type Started = (Arc<RuntimeInner>, Option<Arc<Membership>>);

/// What a process has once others can reach it between views.
pub(super) struct Reachable {
    pub me: Contact,
    pub mailbox: Mailbox,
    vote_log: Option<VoteLog>,
    route: ControlRoute,
}

/// A process on its way into a job.
pub(super) struct Newcomer {
    pub config: Config,
    pub id: NodeId,
    /// The rank that it was started with, or `None` for a server.
    pub seat: Option<usize>,
    events: Sender<Event>,
    /// A record of votes of its own, which it gives up if its host has another.
    vote_log: Option<VoteLog>,
}

/// Joins the job of `config` as this `rank`, or as a server if that is `None`.
pub(in crate::runtime) fn join(mut config: Config, rank: Option<usize>) -> Result<Started> {
    // The formulas that this process learns are for all its views, and for no other job.
    config.formulas = config.formulas.detached();
    let unprepared = || Error::system("prepare to join the job");
    // A handshake names a listener by 48 bits, which must not be 0.
    let id = (sockets::random().map_err(unprepared())? as u64 >> 16).max(1);
    let may_vote = config.on_loss != OnLoss::Stop && rank.is_some();
    let vote_log = may_vote.then(|| VoteLog::create(id)).transpose().map_err(unprepared())?;
    let (events, inbox) = crossbeam_channel::unbounded();
    let mut newcomer = Newcomer { config: config.clone(), id, seat: rank, events, vote_log };
    let attachments = Attachments::default();

    let mut prepared = None;
    let (own_log, watch) =
        (newcomer.vote_log.as_ref().map(VoteLog::place), newcomer.events.clone());
    let mut make_contact = |welcome: &Welcome, route| {
        if welcome.config.on_loss == OnLoss::Stop {
            return Ok(None);
        }
        let earlier = welcome.infos[..welcome.member].iter();
        let logs = earlier
            .filter_map(|info| Some((info.host_name(), &*info.machine, info.pid, info.vote_log?)));
        let reachable = newcomer.become_reachable(route, None, logs)?;
        Ok(Some(prepared.insert((reachable, welcome.config, welcome.salt)).0.me.clone()))
    };
    let hooks = ViewHooks {
        id,
        vote_log: own_log,
        is_later_view: false,
        scheduler: None,
        watch: forming::watch_for_end(0, None, watch),
        make_contact: &mut make_contact,
    };
    let node = Node::with_attachments(config.clone(), attachments.clone());
    match (RuntimeInner::join(node, rank, hooks), prepared) {
        (Ok((view, _)), None) => Ok((Arc::new(view), None)),
        (Ok((view, members)), Some((reachable, shared, id))) => {
            let terms = JobTerms {
                id,
                on_loss: shared.on_loss,
                ranks_min: shared.ranks_min,
                chunk_bytes: view.communicator.view.chunk_bytes,
                min_compress_bytes: shared.min_compress_bytes,
                encrypts: config.encrypts,
                uses_rdma: config.rdma.is_on,
            };
            let (changes, troubles) = Default::default();
            let plan = ViewPlan {
                terms,
                number: 0,
                members,
                coordinator: None,
                committed: 0,
                place_in_program: 0,
                changes,
                troubles,
            };
            let plan = Arc::new(plan);
            newcomer.become_member(
                reachable,
                plan.clone(),
                Some(view.of_plan(plan)),
                attachments,
                inbox,
            )
        }
        (Err(running), None) if running.kind() == ErrorKind::ViewChanged => {
            // The events so far are those of the view that was never to be.
            inbox.try_iter().for_each(drop);
            let (reachable, plan) =
                newcomer.wait_to_be_taken_in(&inbox).map_err(Error::ending_job)?;
            newcomer.become_member(reachable, Arc::new(plan), None, attachments, inbox)
        }
        (Err(error), _) => Err(error.ending_job()),
    }
}

impl Newcomer {
    /// Opens this process's mailbox. A rank also takes the first of the members' `logs` of votes that is
    /// on its own host. Each comes with the name of its host, that host's boot id, and its holder's pid.
    /// If there is none, the newcomers of the host share one record, unless `job` is yet to begin.
    pub(super) fn become_reachable<'a>(
        &mut self,
        route: ControlRoute,
        job: Option<&JobTerms>,
        logs: impl Iterator<Item = (String, &'a str, u32, VoteLogPlace)>,
    ) -> Result<Reachable, Fault> {
        let info = own_info(&self.config, self.seat).map_err(Fault::system("describe itself"))?;
        let host = info.host_name();
        let mut local =
            logs.filter(|(name, machine, ..)| *name == host && *machine == info.machine);
        let shared = local.find_map(|(.., pid, place)| VoteLog::open(pid, place).ok());
        let vote_log = self.vote_log.take().map(|own| match (shared, job) {
            (Some(shared), _) => shared,
            (None, Some(job)) => {
                own.or_that_of_host(xxh3_128(format!("{} {host}", job.id).as_bytes()))
            }
            (None, None) => own,
        });

        let (address, listener) = fabric_of(&self.config).bind_socket(route)?;
        let events = self.events.clone();
        let deliver = move |mail: Mail| drop(events.send(Event::Mail(mail)));
        let secret = Token::of(&self.config)
            .map_err(|cause| Fault::Stated { kind: cause.kind(), message: cause.to_string() })?
            .secret;
        let mailbox =
            Mailbox::start(listener, self.id, secret, self.config.heartbeat_timeout, deliver);
        let me = Contact {
            id: self.id,
            seat: self.seat,
            address,
            host,
            machine: info.machine,
            pid: info.pid,
            vote_log: vote_log.as_ref().map(VoteLog::place),
        };
        Ok(Reachable {
            me,
            mailbox: mailbox.map_err(Fault::system("start a thread"))?,
            vote_log,
            route,
        })
    }

    /// Starts the threads of a member of `plan`, and returns once a view runs. `view` is that of the plan,
    /// if it runs already.
    fn become_member(
        self,
        Reachable { me, mailbox, vote_log, route }: Reachable,
        plan: Arc<ViewPlan>,
        view: Option<RuntimeInner>,
        attachments: Attachments,
        inbox: Receiver<Event>,
    ) -> Result<Started> {
        let mut ledger = Ledger::default();
        ledger.open(plan.number, plan.committed);
        let has_formed = view.is_some();
        let state = State {
            view: view.map(Arc::new),
            is_changing: !has_formed,
            outcome: None,
            has_job_ended: false,
            ledger,
            last_round: None,
            candidates: Vec::new(),
            place_in_program: 0,
            is_leaving: false,
            has_failed: false,
            changes: Vec::new(),
        };
        let first_view = state.view.clone();
        let shared = Arc::new(Shared {
            config: self.config.on_loss(plan.terms.on_loss),
            me,
            is_joiner: !has_formed,
            events: self.events,
            state: Mutex::new(state),
            changed: Condvar::new(),
        });
        let host = Host { shared: shared.clone(), vote_log, route, offer: None, has_formed };
        let agent = Agent::new(host, plan, mailbox, attachments);
        let agent = Builder::new().name("byteps-agent".into()).spawn(move || agent.run(&inbox));
        let mut threads = vec![agent.map_err(Error::system("start a thread"))?];
        if shared.me.seat.is_some() {
            let posted = shared.clone();
            // Without this thread the job still survives losses, and only joiners may not find it.
            threads.extend(
                Builder::new()
                    .name("byteps-signpost".into())
                    .spawn(move || signpost::keep_posted(&posted)),
            );
        }
        let membership = Arc::new(Membership {
            shared,
            threads: Mutex::new(threads),
            fork_guard: ForkGuard::here(),
        });
        Ok((first_view.map_or_else(|| membership.view_from(0), Ok)?, Some(membership)))
    }
}
