//! The members' side of taking joiners in, and of waiting for them.

use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::StateTransfer;
use crate::engine::run_interrupt_hook;
use crate::error::{Error, ErrorKind, Result};
use crate::log::REMINDER_PERIOD;
use crate::runtime::handle::Runtime;
use crate::{lock, log};

/// How often ranks that are too few look for joiners.
const WAIT_PERIOD: Duration = Duration::from_millis(20);

/// How the wait for joiners has ended.
pub(crate) enum Admission {
    /// The job has at least its minimum of ranks, and all have its state.
    Enough,
    /// The ranks are still too few, and one of them wants to stop.
    Stopped,
    /// The ranks are still too few after the start-up timeout. The error is the verdict for that.
    TooFew(Error),
}

/// What one rank tells the others in a round of admission. Each field is 1 or 0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RankFlags {
    has_state: u8,
    has_joiners: u8,
    is_overdue: u8,
    wants_stop: u8,
    is_in_trainer: u8,
}

/// Gives a trainer's state from the ranks that have it to those that do not.
type Handover<'a> = &'a mut dyn FnMut(&mut StateTransfer<'_>) -> Result<()>;

impl Runtime {
    /// Whether this view has fewer ranks than may make a step.
    pub(crate) fn has_too_few_ranks(&self) -> bool {
        self.plan().is_some_and(|plan| plan.has_too_few_ranks())
    }

    /// Whether a process has asked this rank to take it in, and this view has a place for it.
    pub(crate) fn has_joiners(&self) -> bool {
        let both = self.membership.as_ref().zip(self.plan());
        both.is_some_and(|(membership, plan)| lock(&membership.shared.state).has_joiners(plan))
    }

    /// On a joiner, the `place_in_program` at which the other ranks wait to give it their state.
    pub(crate) fn place_of_admission(&self) -> u64 {
        self.plan().map_or(0, |plan| plan.place_in_program)
    }

    /// Takes in the processes that wait to join, and waits for more while the ranks are too few. `wants_stop`
    /// says whether this rank would rather stop than wait. Returns the view of the last round.
    pub(crate) fn admit(
        &self,
        mut has_state: bool,
        place_in_program: u64,
        wants_stop: &dyn Fn() -> bool,
        mut handover: Option<Handover<'_>>,
    ) -> Result<(Self, Admission)> {
        let membership = self.expect_membership("taking joiners in")?;
        lock(&membership.shared.state).place_in_program = place_in_program;
        let (began_at, limit) = (Instant::now(), membership.shared.config.startup_timeout);
        let mut reminders = 0;
        loop {
            let view = self.current_view()?;
            // A joiner's first round is this one, whichever trainer the other ranks make it for.
            let job =
                Self::at_root(view.inner.clone(), view.membership.clone()).namespace("joining");
            let round = job.try_round(true, || {
                let own = RankFlags {
                    has_state: has_state.into(),
                    has_joiners: job.has_joiners().into(),
                    is_overdue: (began_at.elapsed() >= limit).into(),
                    wants_stop: wants_stop().into(),
                    is_in_trainer: handover.is_some().into(),
                };
                let all = job.all_gather::<u8>("admit_joiners", bytemuck::bytes_of(&own))?;
                let all: Vec<RankFlags> = bytemuck::cast_slice(&all).to_vec();
                if all.iter().any(|rank| rank.is_in_trainer != own.is_in_trainer) {
                    return Err(job.fail(
                        ErrorKind::Mismatch,
                        "some ranks take in a joiner in a trainer, and others in admit_joiners or in a \
                         synchronous store's push; beside a trainer, use such a store only under \
                         BYTEPS_ON_LOSS=shrink with a minimum of 1 rank",
                    ));
                }
                if all.iter().any(|rank| rank.has_state == 0) {
                    let mut transfer =
                        StateTransfer::new(&job, all.iter().map(|rank| rank.has_state == 1))?;
                    handover.as_mut().map_or(Ok(()), |hand_over| hand_over(&mut transfer))?;
                    transfer.check()?;
                } else if all.iter().any(|rank| rank.has_joiners == 1) {
                    return Err(membership.end_view(&job.inner, "a process has asked to join"));
                }
                Ok(all)
            })?;
            let Some(all) = round else { continue };
            has_state = true;
            let ranks_min = view.plan().map_or(0, |plan| plan.terms.ranks_min);
            let shortage =
                format_args!("the job has {} of the {ranks_min} ranks that it needs", view.size());
            let admission = if !view.has_too_few_ranks() {
                Admission::Enough
            } else if all.iter().any(|rank| rank.wants_stop == 1) {
                Admission::Stopped
            } else if all.iter().any(|rank| rank.is_overdue == 1) {
                let message = format_args!(
                    "{shortage}, and no more came within {limit:?} (BYTEPS_STARTUP_TIMEOUT)"
                );
                Admission::TooFew(Error::new(ErrorKind::PeerLost, message))
            } else {
                if view.rank() == 0 && began_at.elapsed() >= REMINDER_PERIOD * reminders {
                    reminders += 1;
                    log::warning!("{shortage}, and waits for more");
                }
                std::thread::sleep(WAIT_PERIOD);
                run_interrupt_hook();
                continue;
            };
            return Ok((view, admission));
        }
    }
}
