//! Lets ranks leave and join between two steps, and waits for a replacement within a step.

use bytemuck::{Pod, Zeroable};

use super::deal::LOSSES_MAX;
use crate::log::warning;
use crate::runtime::{Admission, OnLoss, StateTransfer};
use crate::trainer::minibatch::DataPlan;
use crate::trainer::trainers::AnyTrainer;
use crate::trainer::{Model, REQUEUE_STATUS, ROOT, Replica, Trainers};
use crate::{Batch, Error, ErrorKind, Op, Result};

/// What the ranks say of the job's members in a step.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(in crate::trainer) struct Wishes {
    /// How many ranks have been asked by a process to take it in.
    joiners_seen: i32,
    /// How many ranks have had SIGTERM.
    leavers: i32,
    /// 1 if this rank is one of those. It is not sent.
    is_leaver: i32,
}

impl Wishes {
    /// Adds the all-reduce of the counts to a `Batch` of collectives.
    pub fn add_to<'a>(&'a mut self, batch: &mut Batch<'a>) -> Result<()> {
        batch.push_pull("members", &mut bytemuck::cast_mut::<_, [i32; 3]>(self)[..2], Op::Sum)
    }
}

impl<M: Model> Replica<M> {
    /// What this rank adds to the `Wishes` of a step.
    pub fn own_wishes(&self) -> Wishes {
        let is_leaver = self.stop.has_signal().into();
        Wishes { joiners_seen: self.bps.has_joiners().into(), leavers: is_leaver, is_leaver }
    }

    /// Takes in the processes that wait, and gives them the state of this trainer and of the `others`.
    fn admit(&mut self, others: &mut [&mut dyn AnyTrainer]) -> Result<Admission> {
        let (bps, wants_stop) = (self.bps.clone(), self.stop.checker());
        let (has_state, loop_number) = (!self.recovery.lacks_state, self.recovery.loops.get());
        let mut hand_over = |transfer: &mut StateTransfer<'_>| {
            self.hand_over(transfer, others.len())?;
            others.iter_mut().try_for_each(|other| other.hand_over(transfer))
        };
        let (_, admission) =
            bps.admit(has_state, loop_number, &wants_stop, Some(&mut hand_over))?;
        self.recovery.lacks_state = false;
        self.follow_view()?;
        Ok(admission)
    }

    /// Lets the ranks leave that have had SIGTERM, and returns on the others once they have gone.
    fn part_with_leavers(&mut self, wishes: Wishes) -> Result<()> {
        // Two ranks that leave together could take both copies of an asynchronous value's chunk with them.
        let takes_turns = self.bps.has_values_on_two_ranks();
        for _ in 0..if takes_turns { wishes.leavers } else { 1 } {
            let is_next = |replica: &mut Self| {
                let own = replica.bps.rank() as i64;
                let mut lowest = if wishes.is_leaver == 1 { own } else { i64::MAX };
                replica.bps.push_pull("next to leave", &mut lowest, Op::Min).map(|_| lowest == own)
            };
            let leaves = if takes_turns { self.commit(is_next)? } else { wishes.is_leaver == 1 };
            if leaves {
                self.bps.leave();
                warning!(
                    "{} got SIGTERM, and has left the job after step {}; it exits with status {REQUEUE_STATUS}",
                    self.label,
                    self.steps
                );
                std::process::exit(REQUEUE_STATUS.into());
            }
        }
        // This round cannot commit until the leavers have gone, so the next batch is not dealt to them.
        self.commit(|_| Ok(()))
    }

    /// Under `replace`, waits within a step until the view has all its ranks. If no replacement comes, it
    /// fails with an error that the caller must give to `Trainers::halt_step`.
    pub fn await_replacements(&mut self) -> Result<()> {
        self.follow_view()?;
        while self.bps.on_loss() == OnLoss::Replace && self.bps.has_too_few_ranks() {
            self.count_replacements()?;
            if self.recovery.step_start.is_none() {
                self.remember_step_start(self.steps)?;
            }
            // A joiner repeats the step's forward passes, so it needs the model's buffers from before them.
            self.buffers.swap(&mut self.model)?;
            let admission = self.admit(&mut []);
            self.buffers.swap(&mut self.model)?;
            if let halt @ (Admission::Stopped | Admission::TooFew(_)) = admission? {
                self.recovery.halt = Some(halt);
                return Err(Error::new(ErrorKind::ViewChanged, "the step lacks a rank"));
            }
        }
        Ok(())
    }

    /// Notes the ranks that this view lacks, and ends the job if one of them is lost in this step again and
    /// again.
    fn count_replacements(&mut self) -> Result<()> {
        let Some(view) = self.bps.plan().cloned() else { return Ok(()) };
        let ranks = view.terms.ranks_min;
        for seat in
            (0..ranks).filter(|&seat| view.ranks().iter().all(|rank| rank.seat != Some(seat)))
        {
            self.recovery.replaced.push(seat);
            let losses = self.recovery.replaced.iter().filter(|&&one| one == seat).count();
            if let Some(first) = self.recovery.dealt.first().filter(|_| losses >= LOSSES_MAX) {
                let samples = self.recovery.dealt.iter().flat_map(|batch| batch.share_of(seat));
                return Err(self.blame_samples(&first.place, &Vec::from_iter(samples)));
            }
        }
        Ok(())
    }
}

impl<M: Model> Trainers<'_, M> {
    /// Notes a call of `next_batch` with this `plan`. On a joiner, it gets the trainers' state from the
    /// other ranks. Returns false if those are in a later loop of the program, so that this one is over.
    pub(in crate::trainer) fn enter_loop(&mut self, plan: DataPlan) -> Result<bool> {
        let replica = &mut self.first.replica;
        if replica.survives_losses() {
            replica.recovery.loops.enter(&replica.label, plan);
        }
        if replica.recovery.lacks_state {
            if replica.recovery.loops.get() < replica.bps.place_of_admission() {
                return Ok(false);
            }
            self.admit_between_steps()?;
        }
        Ok(true)
    }

    /// Between two steps, lets the ranks leave that have had SIGTERM, and takes in joiners.
    pub(in crate::trainer) fn change_members(&mut self) -> Result<()> {
        let wishes = match self.first.replica.recovery.wishes.take() {
            // Ranks that step by themselves change their members only after a meeting.
            None if self.first.replica.steps_alone() => return Ok(()),
            wishes => wishes.unwrap_or_default(),
        };
        let is_stopping = self.first.has_stop() || self.others.iter().any(|other| other.has_stop());
        let replica = &mut self.first.replica;
        let Some(view) = replica.bps.last_round_plan().filter(|_| !is_stopping) else {
            return Ok(());
        };
        if wishes.leavers > 0 {
            if view.ranks().len() < view.terms.ranks_min + wishes.leavers as usize {
                if replica.bps.rank() == ROOT {
                    let is_saved = self.first.batch_loop.checkpoint_path().is_some();
                    warning!(
                        "{} rank(s) got SIGTERM, and too few would remain, so training stops early after \
                         step {}{}",
                        wishes.leavers,
                        replica.steps,
                        if is_saved { "" } else { "; the loop has no checkpoint to resume from" }
                    );
                }
                replica.control.set_stop();
                return Ok(());
            }
            replica.or_end_job(|replica| replica.part_with_leavers(wishes))?;
        }
        let is_short = replica.bps.last_round_plan().is_some_and(|view| view.has_too_few_ranks());
        if is_short || wishes.joiners_seen > 0 {
            self.remember_step_start()?;
            self.admit_between_steps()?;
        }
        Ok(())
    }

    fn admit_between_steps(&mut self) -> Result<()> {
        let is_joiner = self.first.replica.recovery.lacks_state;
        let admission = self.first.replica.or_end_job(|replica| replica.admit(&mut self.others))?;
        self.others.iter_mut().for_each(|other| other.finish_joining());
        if is_joiner {
            self.first.take_shared_weights()?;
            self.others.iter_mut().try_for_each(|other| other.take_shared_weights())?;
        }
        if let Some(start) = self.first.replica.recovery.step_start.take() {
            self.first.batch_loop.note_save_at(start.saved_at_step);
        }
        match admission {
            Admission::Enough => {}
            Admission::Stopped => {
                self.first.replica.recovery.end_step();
                self.first.replica.control.set_stop();
            }
            Admission::TooFew(verdict) => return Err(self.save_and_fail(&verdict)),
        }
        Ok(())
    }

    /// Notes what a joiner must start the coming step from.
    pub(in crate::trainer) fn remember_step_start(&mut self) -> Result<()> {
        let saved_at_step = self.first.batch_loop.saved_at_step();
        self.first.replica.or_end_job(|replica| {
            replica.buffers.remember(&mut replica.model)?;
            replica.remember_step_start(saved_at_step)
        })?;
        self.others.iter_mut().try_for_each(|other| other.remember_step_start())
    }
}
