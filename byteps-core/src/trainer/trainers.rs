//! Several trainers that share one checkpoint file and one loop, as a GAN's two do.

use std::fmt;

use super::loading::RestoreTrainer;
use super::minibatch::DataPlace;
use super::saving::GatheredState;
use super::{DistributedTrainer, Model, Replica};
use crate::runtime::StateTransfer;
use crate::state::{Checkpoint, CheckpointWriter, Manifest};
use crate::{Error, Result, Runtime};

/// Several trainers whose state goes into one checkpoint file, from [`DistributedTrainer::with`].
/// Make it anew for each call, so that the trainers are free in between.
#[must_use]
pub struct Trainers<'a, M: Model> {
    /// The trainer that hands out the batches, and whose tensors have their own names in the file.
    pub(super) first: &'a mut DistributedTrainer<M>,
    pub(super) others: Vec<&'a mut dyn AnyTrainer>,
}

impl<M: Model> DistributedTrainer<M> {
    /// Joins another trainer to this one, in order to save, load or loop over both together. Join
    /// them in the same order every time.
    pub fn with<'a>(
        &'a mut self,
        other: &'a mut DistributedTrainer<impl Model>,
    ) -> Trainers<'a, M> {
        Trainers::of(self).with(other)
    }
}

impl<'a, M: Model> Trainers<'a, M> {
    pub(super) fn of(first: &'a mut DistributedTrainer<M>) -> Self {
        Self { first, others: Vec::new() }
    }

    /// Joins one more trainer.
    pub fn with(mut self, other: &'a mut DistributedTrainer<impl Model>) -> Self {
        self.others.push(other);
        self
    }

    pub(super) fn labels(&self) -> Vec<String> {
        let others = self.others.iter().map(|other| other.label());
        [self.first.label()].into_iter().chain(others).map(String::from).collect()
    }

    /// Whether any of the trainers has accumulated batches for a step that is yet to come.
    pub(super) fn is_within_step(&self) -> bool {
        self.first.is_within_step() || self.others.iter().any(|other| other.is_within_step())
    }

    /// `Replica::commit` for a round of all these trainers about a checkpoint. `attempt` must begin with an
    /// operation of the first trainer, since the others may already be in a later view.
    pub(super) fn commit<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        loop {
            self.first.follow_view()?;
            self.others.iter_mut().try_for_each(|other| other.follow_view())?;
            let bps = self.first.runtime().clone();
            if let Some(result) = bps.try_commit_with_file(|| attempt(self))? {
                return Ok(result);
            }
        }
    }

    /// Fails, naming the user's `call`, if a trainer is in the middle of a batch or has other ranks
    /// than the first, or if the job has ended.
    pub(super) fn check_usable(&mut self, call: &str) -> Result<()> {
        self.first.expect_between_batches(call)?;
        for other in &mut self.others {
            other.expect_between_batches(call)?;
            if !other.runtime().has_same_ranks(self.first.runtime()) {
                return Err(Error::input(format_args!(
                    "{} and {} belong to different jobs or groups, so they cannot be joined",
                    self.first.label(),
                    other.label()
                )));
            }
        }
        Ok(())
    }
}

impl<M: Model> fmt::Debug for Trainers<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Trainers").field(&self.labels()).finish()
    }
}

/// A trainer of any type of model, as far as a shared checkpoint or loop needs it.
pub(super) trait AnyTrainer {
    fn runtime(&self) -> &Runtime;

    fn label(&self) -> &str;

    /// Whether the trainer has accumulated batches for a step that is yet to come.
    fn is_within_step(&self) -> bool;

    fn place(&self) -> DataPlace;

    /// Whether the trainer's last exchange showed that some rank wants to stop.
    fn has_stop(&self) -> bool;

    fn clear_stop(&mut self);

    /// Says what the trainer has in a checkpoint besides its model, for comparison between ranks.
    fn describe_kept(&self) -> String;

    fn expect_between_batches(&mut self, call: &str) -> Result<()>;

    fn finish_training(&mut self) -> Result<()>;

    /// Applies any deferred updates, and waits until this rank's pushes have arrived.
    fn settle(&mut self) -> Result<()>;

    fn manifest(&self) -> Manifest;

    /// Fails if the model has a name that a checkpoint cannot hold.
    fn check_names(&self) -> Result<()>;

    fn gather_state(&mut self) -> Result<GatheredState>;

    fn add_state(&mut self, state: &GatheredState, writer: &mut CheckpointWriter<'_>)
    -> Result<()>;

    /// Takes all that the trainer needs from a checkpoint, and changes nothing yet.
    fn take_state(&mut self, checkpoint: &mut Checkpoint) -> Result<RestoreTrainer<'_>>;

    fn follow_view(&mut self) -> Result<()>;

    fn remember_step_start(&mut self) -> Result<()>;

    fn hand_over(&mut self, transfer: &mut StateTransfer<'_>) -> Result<()>;

    fn finish_joining(&mut self);

    /// On a joiner that has got the state, takes any weights that the owners store.
    fn take_shared_weights(&mut self) -> Result<()>;
}

impl<M: Model> AnyTrainer for DistributedTrainer<M> {
    fn runtime(&self) -> &Runtime {
        &self.replica.bps
    }

    fn label(&self) -> &str {
        &self.replica.label
    }

    fn is_within_step(&self) -> bool {
        self.replica.accumulated.batches > 0
    }

    fn place(&self) -> DataPlace {
        self.replica.place()
    }

    fn has_stop(&self) -> bool {
        self.replica.control.has_stop()
    }

    fn clear_stop(&mut self) {
        self.replica.control.clear_stop();
    }

    fn describe_kept(&self) -> String {
        self.replica.kept.describe()
    }

    fn expect_between_batches(&mut self, call: &str) -> Result<()> {
        Self::expect_between_batches(self, call)
    }

    fn finish_training(&mut self) -> Result<()> {
        Self::finish_training(self)
    }

    fn settle(&mut self) -> Result<()> {
        self.replica.or_end_job(Replica::apply_all_deferred)?;
        self.replica.or_end_job(|_| self.strategy.quiesce())
    }

    fn manifest(&self) -> Manifest {
        self.replica.manifest(&*self.strategy)
    }

    fn check_names(&self) -> Result<()> {
        self.replica.check_names()
    }

    fn gather_state(&mut self) -> Result<GatheredState> {
        self.replica.gather_state(&*self.strategy)
    }

    fn add_state(
        &mut self,
        state: &GatheredState,
        writer: &mut CheckpointWriter<'_>,
    ) -> Result<()> {
        self.replica.add_state(&*self.strategy, state, writer)
    }

    fn take_state(&mut self, checkpoint: &mut Checkpoint) -> Result<RestoreTrainer<'_>> {
        Self::take_state(self, checkpoint)
    }

    fn follow_view(&mut self) -> Result<()> {
        self.replica.or_end_job(Replica::follow_view)
    }

    fn remember_step_start(&mut self) -> Result<()> {
        Trainers::of(self).remember_step_start()
    }

    fn hand_over(&mut self, transfer: &mut StateTransfer<'_>) -> Result<()> {
        self.replica.hand_over(transfer, 0)
    }

    fn finish_joining(&mut self) {
        self.replica.finish_joining();
    }

    fn take_shared_weights(&mut self) -> Result<()> {
        self.replica.or_end_job(|replica| self.strategy.take_shared_weights(replica))
    }
}
