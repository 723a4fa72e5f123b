//! The calls by which a program follows its job from view to view.

use std::sync::Arc;

use super::{Admission, Membership};
use crate::error::{Error, ErrorKind, Result};
use crate::lock;
use crate::log::Text;
use crate::runtime::handle::Runtime;
use crate::wire::election::{NodeId, OnLoss, ViewChange};

impl Runtime {
    /// What the job does when it loses a process.
    pub fn on_loss(&self) -> OnLoss {
        self.plan().map_or(OnLoss::Stop, |plan| plan.terms.on_loss)
    }

    /// The fewest ranks with which a job that survives losses makes a step. It is 1 without a policy.
    pub fn min_ranks(&self) -> usize {
        self.plan().map_or(1, |plan| plan.terms.ranks_min)
    }

    /// The number of the view, or set of members, that this handle is for. A job starts with view 0, and
    /// only one with a policy for losses has others.
    pub fn view_number(&self) -> u32 {
        self.plan().map_or(0, |plan| plan.number)
    }

    /// Whether this process came to a job that was already running. Such a process must skip the calls
    /// that the other ranks made before it came.
    pub fn is_joiner(&self) -> bool {
        self.membership.as_ref().is_some_and(|membership| membership.shared.is_joiner)
    }

    /// Waits for the view after this handle's, and returns a handle to the whole job in that view. Call it
    /// after an error of kind [`ViewChanged`](ErrorKind::ViewChanged).
    ///
    /// The new handle has its own [`rank`](Self::rank) and [`size`](Self::size), and counts the uses of
    /// each name from 0. An operation of the old view may have succeeded on some ranks and failed on
    /// others, so the ranks must agree on where to go on. Groups do not carry over. Stores do,
    /// by themselves.
    ///
    /// # Errors
    ///
    /// [`PeerLost`](ErrorKind::PeerLost) if too few hosts remain, or the job has gone on without this
    /// process. [`Input`](ErrorKind::Input) if the job has no policy for losses, or this view still runs.
    pub fn next_view(&self) -> Result<Self> {
        let membership = self.expect_membership("next_view")?;
        if self.communicator().is_running() && !lock(&membership.shared.state).is_changing {
            return Err(Error::input(
                "this view still runs; call next_view after a ViewChanged error",
            ));
        }
        self.view_from(self.view_number() + 1)
    }

    /// Returns a handle to the whole job in the view that runs now, which may be this handle's own. While
    /// the view is changing, it waits.
    ///
    /// # Errors
    ///
    /// As for [`next_view`](Self::next_view), if the job has a policy for losses.
    pub fn current_view(&self) -> Result<Self> {
        if self.membership.is_none() {
            return Ok(self.clone());
        }
        self.view_from(self.view_number())
    }

    /// Takes in the processes that wait to join, and returns a handle to the view that has them. While the
    /// job has fewer ranks than its minimum, it waits for more.
    ///
    /// All ranks must call it at the same point, and a [joiner](Self::is_joiner) must call it before any
    /// other collective, once it has set up its stores. It waits for this rank's synchronous pushes to
    /// stores, and no other operation may be under way. Afterwards, give the joiners your program's state.
    ///
    /// # Errors
    ///
    /// As for [`next_view`](Self::next_view), and [`PeerLost`](ErrorKind::PeerLost) if the ranks are still
    /// too few after the start-up timeout.
    pub fn admit_joiners(&self) -> Result<Self> {
        self.expect_membership("admit_joiners")?;
        // A replacement must make the lost rank's push before it makes this call with the others.
        self.finish_stored_pushes()?;
        self.admit_without_state()
    }

    /// Takes in joiners, and hands no state over to them.
    pub(super) fn admit_without_state(&self) -> Result<Self> {
        match self.admit(!self.is_outside(), 0, &|| false, None)? {
            (view, Admission::TooFew(verdict)) => {
                Err(view.fail(verdict.kind(), &verdict.to_string()))
            }
            (view, _) => Ok(view),
        }
    }

    /// The changes of the job's members that this process has seen, after the view `since`.
    pub fn changes_since(&self, since: u32) -> Vec<ViewChange> {
        let Some(membership) = self.membership.as_ref().filter(|_| self.check_caller().is_ok())
        else {
            return Vec::new();
        };
        let changes = &lock(&membership.shared.state).changes;
        changes[changes.partition_point(|change| change.view <= since)..].to_vec()
    }

    pub(super) fn expect_membership(&self, call: &str) -> Result<&Arc<Membership>> {
        self.check_caller()?;
        self.membership.as_ref().ok_or_else(|| {
            Error::input(format_args!(
                "{call} needs a policy for losses; set BYTEPS_ON_LOSS to shrink or replace"
            ))
        })
    }

    /// Returns a handle in this one's namespace to the first view from `first` on that runs.
    pub(super) fn view_from(&self, first: u32) -> Result<Self> {
        let view = self.expect_membership("a change of views")?.view_from(first)?;
        if view.number() == self.view_number() && self.group.is_none() {
            return Ok(self.clone());
        }
        let root = Self::at_root(view, self.membership.clone());
        let path = self.namespace.path.iter().filter(|_| self.group.is_none());
        Ok(path.fold(root, |parent, name| parent.namespace(name)))
    }

    /// Whether this process came to a running job, and has not yet made a round with the other ranks.
    pub(crate) fn is_outside(&self) -> bool {
        self.is_joiner() && self.last_round_plan().is_none()
    }

    /// Whether this handle is for a group of the job's ranks.
    pub(crate) fn is_group(&self) -> bool {
        self.group.is_some()
    }

    pub(crate) fn node_id(&self) -> Option<NodeId> {
        self.membership.as_ref().map(|membership| membership.id())
    }

    /// Leaves a job that goes on without this rank.
    pub(crate) fn leave(&self) {
        if let Some(membership) = &self.membership {
            membership.leave();
        }
    }

    /// Ends this rank's part in a job that goes on, as a crash would, and returns the error for that.
    /// `what` continues a sentence that starts with the rank's name.
    pub(crate) fn drop_out(&self, what: &str) -> Error {
        if let Some(membership) = &self.membership {
            membership.end_implicitly(Some(what.into()));
        }
        Error::new(ErrorKind::PeerLost, format_args!("this rank {}", Text(what)))
    }
}
