//! Starts one view in this process, and tells the agent how it ends.

use std::net::TcpListener;
use std::sync::Arc;

use crossbeam_channel::Sender;

use super::agent::Event;
use super::{Shared, stored};
use crate::config::Config;
use crate::config::token::Token;
use crate::engine::mark_helper_thread;
use crate::error::{Error, ErrorKind, Process, Result};
use crate::runtime::bootstrap::ViewHooks;
use crate::runtime::handle::Runtime;
use crate::runtime::node::{Attachments, Node};
use crate::runtime::scheduler::{Scheduler, StartedBy};
use crate::runtime::view_parts::RuntimeInner;
use crate::sys::fork::CloseOnFork;
use crate::wire::control::Notice;
use crate::wire::election::{Cause, NodeId, OnLoss, ViewPlan};

/// Returns a function that watches the notices of the view `number`, and sends its end to `events`.
/// `coordinator` is the member that runs the view's coordinator, if that is known.
pub(super) fn watch_for_end(
    number: u32,
    coordinator: Option<NodeId>,
    events: Sender<Event>,
) -> Box<dyn FnMut(&Notice) + Send> {
    let (mut ids, mut ranks) = (Vec::new(), 0);
    Box::new(move |notice| {
        let (outcome, cause) = match notice {
            Notice::Welcome(welcome) => {
                ids = welcome.infos.iter().map(|info| info.node).collect();
                ranks = welcome.config.ranks;
                return;
            }
            Notice::Finish => (Ok(()), Cause::default()),
            Notice::Verdict(verdict) => {
                let id_of = |process: &Process| match *process {
                    Process::Rank(rank) => ids.get(rank).copied(),
                    Process::Server(server) => ids.get(ranks + server).copied(),
                    Process::Coordinator => coordinator,
                };
                let suspects = verdict.lost().iter().filter_map(id_of).collect();
                let ends =
                    verdict.broken_link().and_then(|[one, other]| id_of(&one).zip(id_of(&other)));
                let broken_link = ends.map(|(one, other)| [one.min(other), one.max(other)]);
                (Err(verdict.clone()), Cause { reason: verdict.to_string(), suspects, broken_link })
            }
            _ => return,
        };
        let _ = events.send(Event::ViewEnded(number, outcome, cause));
    })
}

/// Joins the view of `plan`, and returns when all its members are connected and the stored values are
/// restored. `offer` is the listener that this process offered for the view's coordinator.
pub(super) fn form(
    shared: &Shared,
    plan: &Arc<ViewPlan>,
    offer: Option<CloseOnFork<TcpListener>>,
    attachments: Attachments,
) -> Result<Arc<RuntimeInner>> {
    let Some((host, address)) = plan.coordinator else {
        return Err(Error::new(
            ErrorKind::System,
            "no member can listen for the job's next coordinator",
        ));
    };
    let ranks = plan.ranks().len();
    let mut config = Config {
        rank: plan.ranks().iter().position(|rank| rank.id == shared.me.id),
        size: Some(ranks),
        servers: plan.members.len() - ranks,
        coordinator: Some(address.to_string()),
        job_id: Some(format!("{:x}/{}", plan.terms.id, plan.number)),
        partition_bytes: Some(plan.terms.chunk_bytes),
        min_compress_bytes: plan.terms.min_compress_bytes,
        // The policy is the job's own from view 0 on, and no later view compares it.
        on_loss: OnLoss::Shrink,
        ranks_min: None,
        // Every member is running already, so one that does not come in this time is lost.
        startup_timeout: shared.config.heartbeat_timeout,
        ..shared.config.clone()
    };
    if let Some(timeline) = &mut config.timeline {
        timeline.directory.push(format!("view-{}", plan.number));
    }
    let start_coordinator = |listener| {
        let (secret, job) = (Token::of(&config)?.secret, config.rendezvous("a member")?.job);
        Scheduler::with_listener(listener, &config, secret, job, StartedBy::Election)
    };
    let scheduler = offer.filter(|_| host == shared.me.id).map(start_coordinator).transpose()?;
    let hooks = ViewHooks {
        id: shared.me.id,
        vote_log: None,
        is_later_view: true,
        scheduler,
        watch: watch_for_end(plan.number, Some(host), shared.events.clone()),
        make_contact: &mut |_, _| Ok(Some(shared.me.clone())),
    };
    let (rank, node) = (config.rank, Node::with_attachments(config, attachments));
    let (view, _) = RuntimeInner::join(node, rank, hooks)?;
    let view = Arc::new(view.of_plan(plan.clone()));
    if rank.is_some() {
        mark_helper_thread();
        stored::restore(&Runtime::at_root(view.clone(), None))?;
    }
    Ok(view)
}
