//! The rules that the jobs of `simulator::recovery` seldom or never reach.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::next_plan::next_plan;
use super::proposal::is_quorum;
use super::{ElectionAction, Elector, ElectorHost};
use crate::wire::election::{
    Ballot, Cause, Contact, Envelope, JobTerms, Message, NodeId, OnLoss, Report, ViewPlan, Vote,
    VoteLogPlace,
};

/// A view with one rank on each of these `hosts`. Each rank is a voter, and its id is its number.
fn plan_of(number: u32, hosts: &[&str]) -> ViewPlan {
    let contact = |(rank, host): (usize, &&str)| Contact {
        id: rank as NodeId,
        seat: Some(rank),
        address: ([192, 0, 2, 1], 1).into(),
        host: host.to_string(),
        machine: String::new(),
        pid: 0,
        vote_log: Some(VoteLogPlace { voter: rank as NodeId, descriptor: 0 }),
    };
    let on_loss = OnLoss::Shrink;
    ViewPlan {
        terms: JobTerms {
            id: 1,
            on_loss,
            ranks_min: 1,
            chunk_bytes: 0,
            min_compress_bytes: 0,
            encrypts: true,
            uses_rdma: false,
        },
        number,
        members: hosts.iter().enumerate().map(contact).collect(),
        coordinator: None,
        committed: 0,
        place_in_program: 0,
        changes: Vec::new(),
        troubles: Default::default(),
    }
}

/// A member that has applied nothing, and cannot vote.
struct Idle;

impl ElectorHost for Idle {
    fn report(&mut self) -> Report {
        Report {
            applied: 0,
            holds: false,
            is_ready_for_joiners: false,
            place_in_program: 0,
            is_leaving: false,
            has_formed: false,
            offer: Some(([192, 0, 2, 1], 2).into()),
            candidates: Vec::new(),
        }
    }

    fn vote(&mut self, _: u32, _: Ballot, _: Option<&ViewPlan>) -> Option<Vote> {
        None
    }
}

#[test]
fn of_any_voters_and_the_rest_exactly_one_side_is_a_quorum() {
    for hosts in ["a", "ab", "abc", "abcd", "aab", "abccc", "abab", "aabbccdd"] {
        let plan = plan_of(0, &Vec::from_iter(hosts.matches(|_| true)));
        for chosen in 0..1_u32 << hosts.len() {
            let (some, rest): (BTreeSet<_>, _) =
                (0..hosts.len() as NodeId).partition(|voter| chosen & (1 << voter) != 0);
            assert_ne!(is_quorum(&plan, &some), is_quorum(&plan, &rest), "{some:?} of {hosts}");
        }
    }
}

#[test]
fn the_proposer_runs_the_coordinator_only_after_a_view_that_did_not_start() {
    for (has_formed, expected) in [(true, 0), (false, 1)] {
        let reports =
            BTreeMap::from_iter((0..3).map(|id| (id, Report { has_formed, ..Idle.report() })));
        let next =
            next_plan(&plan_of(1, &["a", "b", "c"]), &reports, &Cause::default(), 1).unwrap();
        assert_eq!(next.coordinator.map(|(member, _)| member), Some(expected));
    }
}

#[test]
fn a_member_that_has_missed_a_view_does_not_come_back_with_its_old_state() {
    let (known, later) = (plan_of(1, &["a", "b"]), plan_of(3, &["a", "b"]));
    let (me, reply_to) = (known.members[1].clone(), known.members[0].address);
    let mut elector = Elector::new(me, Arc::new(known), Duration::from_secs(5));
    let envelope = Envelope { from: 0, reply_to, view: 3, message: Message::Decided(later.into()) };
    elector.handle_message(Instant::now(), envelope, &mut Idle);
    assert!(matches!(elector.poll_action(), Some(ElectionAction::Failed(_))));
}
