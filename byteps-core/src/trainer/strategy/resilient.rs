//! Synchronous data parallelism in a job that survives losses.
//!
//! It gives the bits of `replicated`. But the averaged gradients arrive beside each rank's own, and are
//! applied only once all ranks hold them. So a step that a loss has interrupted can be exchanged again.

use super::{Strategy, StrategyOptions, replicated};
use crate::trainer::control::Activity;
use crate::trainer::recovery::Wishes;
use crate::trainer::update::Apply;
use crate::trainer::{Model, Replica, Step};
use crate::{Error, ErrorKind, Outcome, Result};

pub(super) struct Resilient {
    /// The ranks compare their parameters after every so many steps, or never if it is 0.
    drift_check_interval: u64,
}

impl Resilient {
    pub fn new(options: &StrategyOptions, replica: &mut Replica<impl Model>) -> Result<Self> {
        let Replica { bps, trained, .. } = replica;
        trained.iter_mut().try_for_each(|trained| trained.slot.keep_own_gradient(bps))?;
        Ok(Self { drift_check_interval: options.drift_check_interval })
    }

    fn check_drift(&self, replica: &mut Replica<impl Model>) -> Result<()> {
        if self.drift_check_interval == 0 {
            return Ok(());
        }
        replica.commit(|replica| replica.check_drift(self.drift_check_interval))
    }

    /// Makes a step with any batches that are still accumulating, and waits until all ranks have left the
    /// loop.
    fn leave_loop<M: Model>(
        &mut self,
        replica: &mut Replica<M>,
        apply: Apply<'_, M>,
    ) -> Result<()> {
        if replica.accumulated.batches > 0 {
            replica.make_step(self, apply)?;
        }
        // A rank that is still in the loop sees from this that the ranks differ, and ends the job.
        replica.commit(|replica| replica.exchange_control(Activity::Finishing))
    }
}

/// Makes one attempt at a step's exchange. `has_own` says for each trained tensor whether this rank has a
/// gradient. Returns the gradients' outcomes, and what the ranks have said of the job's members.
fn exchange<M: Model>(
    replica: &mut Replica<M>,
    has_own: &[bool],
) -> Result<(Vec<Outcome>, Wishes)> {
    let samples = replica.accumulated.samples;
    if replica.stepping_on.is_some() {
        replica.loss.begin(replica.accumulated.loss_sum, samples);
    }
    (0..has_own.len()).for_each(|at| replicated::set_step_size(replica, at));
    let (status, mut wishes) = (replica.status(Activity::Stepping), replica.own_wishes());
    let mut batch = replica.bps.batch();
    replica.control.add_to(&mut batch, status, &replica.groups)?;
    for (trained, &has_data) in replica.trained.iter_mut().zip(has_own) {
        trained.add_keeping_own(&mut batch, samples, has_data)?;
    }
    replica.buffers.add_to(&mut batch, &mut replica.model)?;
    replica.loss.add_to(&mut batch)?;
    wishes.add_to(&mut batch)?;
    let mut outcomes = batch.run()?;
    // Drop the outcome of the `ControlTensor`'s all-reduce, which precedes the gradients'.
    outcomes.remove(0);
    replica.check_steps()?;
    replica.check_shares()?;
    Ok((outcomes, wishes))
}

impl<M: Model> Strategy<M> for Resilient {
    fn step(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<Step> {
        let own_samples = replica.accumulated.samples;
        let has_own = replica.trained.iter_mut().map(|trained| trained.pack(own_samples));
        let has_own = has_own.collect::<Result<Vec<_>>>()?;
        let (outcomes, wishes) = loop {
            replica.await_replacements()?;
            if let Some(result) = replica.bps.clone().try_commit(|| exchange(replica, &has_own))? {
                break result;
            }
        };
        replica.accumulated = Default::default();
        replica.recovery.wishes = Some(wishes);
        replica.recovery.end_step();
        replica.take_back_lost_samples()?;
        for (trained, outcome) in replica.trained.iter_mut().zip(&outcomes) {
            trained.has_gradient = outcome.contributors() > 0;
            trained.slot.take_average();
        }
        replica.adopt_rates(true);
        let samples = outcomes.first().map_or(0.0, Outcome::weight);
        // This call sends nothing, unless it ends the job after too many skipped steps. A loss must not
        // hide that error.
        let step = replica.apply_or_skip(samples, apply).map_err(|cause| match cause.kind() {
            ErrorKind::ViewChanged => {
                Error::input("too many steps in a row had gradients that are not finite")
            }
            _ => cause,
        })?;
        // A new rank has repeated a part of the program, which may have changed its weights twice.
        let view = replica.bps.view_number();
        let is_new_view = std::mem::replace(&mut replica.recovery.stepped_in_view, view) != view;
        if is_new_view
            || (replica.steps.is_multiple_of(self.drift_check_interval) && step != Step::Empty)
        {
            self.check_drift(replica)?;
        }
        Ok(step)
    }

    fn finish_epoch(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        self.leave_loop(replica, apply)?;
        self.check_drift(replica)
    }

    fn end_sampled_epoch(&mut self, replica: &mut Replica<M>, _: Apply<'_, M>) -> Result<()> {
        self.check_drift(replica)
    }

    fn finish_training(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        self.leave_loop(replica, apply)?;
        self.check_drift(replica)?;
        replica.commit(|replica| replica.adopt_trained_model(Vec::new()))
    }
}
