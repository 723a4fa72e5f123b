//! How a process that has come to a running job asks its ranks to take it in.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use super::agent::Event;
use super::signpost::{self, Answer};
use super::start::{Newcomer, Reachable};
use crate::config::token::Token;
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::log::REMINDER_PERIOD;
use crate::net::fabric::ControlRoute;
use crate::net::mailbox::{self, Mail};
use crate::wire::control::Request;
use crate::wire::control::transport_name;
use crate::wire::election::{Contact, Envelope, Message, NodeId, ViewPlan};

/// How often the process asks again, and how many ranks it asks.
const KNOCK_PERIOD: Duration = Duration::from_millis(100);
const KNOCKED_MAX: usize = 3;

/// The process takes the job for ended when it has known of no live rank for so many heartbeat timeouts.
const TIMEOUTS_MAX: u32 = 3;

/// The first few ranks of `plan` that are not known to be `gone`.
fn ranks_to_ask<'a>(plan: &'a ViewPlan, gone: &HashSet<NodeId>) -> Vec<&'a Contact> {
    plan.ranks().iter().filter(|rank| !gone.contains(&rank.id)).take(KNOCKED_MAX).collect()
}

impl Newcomer {
    /// Asks the running job's ranks to take this process in, until a view has it.
    pub(super) fn wait_to_be_taken_in(
        &mut self,
        inbox: &Receiver<Event>,
    ) -> Result<(Reachable, ViewPlan)> {
        let (began_at, limit) = (Instant::now(), self.config.startup_timeout);
        let who = self.seat.map_or("a server".into(), |seat| format!("rank {seat}"));
        let refuse = |why: String| Err(Error::new(ErrorKind::Startup, format_args!("{who} {why}")));
        let (mut latest, mut reachable, mut own_coordinator) = (None::<Box<ViewPlan>>, None, None);
        let (mut gone, mut knew_a_rank_at, mut reminders) = (HashSet::new(), began_at, 1);
        while began_at.elapsed() < limit {
            match signpost::ask_or_take_over(&self.config, &Request::Locate, &mut own_coordinator) {
                Ok(Answer::Ended(verdict)) => return Err(verdict),
                Ok(Answer::View(Some(plan))) => latest = Some(plan),
                Ok(Answer::View(None)) | Err(_) => {}
            }
            if let Some(plan) = latest.as_ref().filter(|plan| !ranks_to_ask(plan, &gone).is_empty())
            {
                knew_a_rank_at = Instant::now();
                let (own, theirs) = (self.config.on_loss, plan.terms.on_loss);
                if self.seat.is_some() && own != theirs {
                    return refuse(format!(
                        "has BYTEPS_ON_LOSS={own}, but the job that is running has {theirs}"
                    ));
                }
                let (own, theirs) = (u8::from(self.config.encrypts), u8::from(plan.terms.encrypts));
                if own != theirs {
                    return refuse(format!(
                        "has BYTEPS_ENCRYPT={own}, but the job that is running has {theirs}"
                    ));
                }
                let [own, theirs] =
                    [self.config.rdma.is_on, plan.terms.uses_rdma].map(transport_name);
                if own != theirs {
                    return refuse(format!(
                        "has BYTEPS_TRANSPORT={own}, but the job that is running has {theirs}"
                    ));
                }
                if reachable.is_none() {
                    reachable = self.reach(plan, &mut gone, &who)?;
                }
                if let Some(reachable) = &reachable {
                    knock(reachable, &ranks_to_ask(plan, &gone));
                }
            } else if knew_a_rank_at.elapsed() >= TIMEOUTS_MAX * self.config.heartbeat_timeout {
                return refuse("came to a running job, whose ranks have all gone since".into());
            }
            let deadline = Instant::now() + KNOCK_PERIOD;
            while let Ok(event) = inbox.recv_deadline(deadline) {
                match event {
                    Event::Mail(Mail::Refused(rank)) => drop(gone.insert(rank)),
                    Event::Mail(Mail::Received(envelope)) => match envelope.message {
                        Message::Decided(plan) if plan.member(self.id).is_some() => {
                            if let Some(reachable) = reachable.take() {
                                return Ok((reachable, *plan));
                            }
                        }
                        Message::Ended(verdict) => return Err(verdict),
                        _ => {}
                    },
                    _ => {}
                }
            }
            if began_at.elapsed() >= REMINDER_PERIOD * reminders {
                reminders += 1;
                log::warning!("{who} is still waiting for the running job to take it in");
            }
        }
        refuse(format!(
            "was not taken into the running job within {limit:?} (BYTEPS_STARTUP_TIMEOUT); a job takes \
             joiners only at a step, and under replace only for a rank that it has lost"
        ))
    }

    /// Opens this process's mailbox on the network through which it reaches a rank of `plan`. Returns
    /// `None` if it reaches none, and notes the ranks that are `gone`. An error calls this process `who`.
    fn reach(
        &mut self,
        plan: &ViewPlan,
        gone: &mut HashSet<NodeId>,
        who: &str,
    ) -> Result<Option<Reachable>> {
        let secret = Token::of(&self.config)?.secret;
        let own_address = ranks_to_ask(plan, gone).into_iter().find_map(|rank| {
            let connection = mailbox::connect(rank.id, rank.address, secret, 5 * KNOCK_PERIOD);
            if connection
                .as_ref()
                .is_err_and(|cause| cause.kind() == io::ErrorKind::ConnectionRefused)
            {
                gone.insert(rank.id);
            }
            connection.ok()?.own_address().ok()
        });
        let Some(own_address) = own_address else { return Ok(None) };
        let logs = plan.ranks().iter();
        let logs = logs
            .filter_map(|rank| Some((rank.host.clone(), &*rank.machine, rank.pid, rank.vote_log?)));
        let route = ControlRoute { own_address, coordinator_ip: None };
        self.become_reachable(route, Some(&plan.terms), logs)
            .map(Some)
            .map_err(|fault| fault.into_error(who))
    }
}

fn knock(Reachable { me, mailbox, .. }: &Reachable, ranks: &[&Contact]) {
    for rank in ranks {
        let message = Message::Knock(me.clone());
        mailbox.send(
            rank.id,
            rank.address,
            Envelope { from: me.id, reply_to: me.address, view: 0, message },
        );
    }
}
