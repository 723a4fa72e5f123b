//! The ways in which gradients become updates.
//!
//! | strategy | who runs the optimizer | what travels |
//! |---|---|---|
//! | `replicated` | every rank, on the same gradients | an all-reduce of the gradients |
//! | `resilient` | the same, in a job that survives losses | the same, and a barrier |
//! | `sharded` | every rank, on its own shard | a reduce-scatter of the gradients, and an all-gather of the weights |
//! | `on_store` | the owners | gradients to the owners, and weights back |
//! | `local_sgd` | every rank, on its own gradients | periodic changes to shared weights |
//! | `with_diloco` | every rank, on its site's gradients | those within the site, and periodic changes between sites |
//!
//! `options` chooses a strategy from the builder's settings, and `elastic` has the settings of
//! `local_sgd`. `meetings` lets `local_sgd` and an asynchronous `on_store` survive losses. Code outside this folder never asks which strategy is in use. It calls
//! [`Strategy`], and asks [`Coupling`] whether ranks wait for each other.

mod diloco_checkpoint;
mod elastic;
mod local_sgd;
mod meetings;
mod on_store;
mod options;
mod replicated;
mod resilient;
mod sharded;
mod with_diloco;

pub use self::elastic::Elastic;
pub(super) use self::options::{Requirements, StrategyKind, StrategyOptions};
use super::update::Apply;
use super::{Model, Replica, Step};
use crate::Result;
use crate::state::{Checkpoint, CheckpointWriter};
use crate::store_client::StoredTensor;
use crate::tensor::values::OwnedValues;

/// A way of turning the ranks' gradients into updates. It holds only the state that is special to
/// it, and works on the trainer's [`Replica`].
///
/// The caller ends the job if a method fails, unless the failure is that of a checkpoint's file.
pub(super) trait Strategy<M: Model>: Send {
    /// Makes a step with this rank's accumulated gradients. `apply` runs the optimizer on this
    /// rank.
    fn step(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<Step>;

    /// Takes part in the other ranks' step, on a rank that has run out of batches. The
    /// `ControlTensor` has been all-reduced, and says whether any other rank steps. The default does
    /// nothing, which suits a strategy whose ranks all get every batch.
    fn join_step(&mut self, _replica: &mut Replica<M>, _apply: Apply<'_, M>) -> Result<()> {
        Ok(())
    }

    /// Ends this rank's epoch, with a last step for any batches that are still accumulating.
    fn finish_epoch(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()>;

    /// Ends an epoch whose batches came from a `Sampler`, so that all ranks have made its last step.
    fn end_sampled_epoch(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        self.finish_epoch(replica, apply)
    }

    /// Waits until all ranks have finished training, and gives each the same final model.
    fn finish_training(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()>;

    /// Prepares this rank for a call that waits for all other ranks: afterwards, no other rank is
    /// blocked on a push from this rank. The default does nothing, which suits a strategy whose
    /// steps leave nothing unsent.
    fn quiesce(&mut self) -> Result<()> {
        Ok(())
    }

    /// Fetches from the owners the trained weights that may differ from this rank's copy. No other
    /// rank takes part. By default there are none.
    fn fetch_weights(&mut self, _replica: &Replica<M>) -> Result<FetchedWeights> {
        Ok(Vec::new())
    }

    /// Gives the model the weights that the owners store, if there are any. No other rank takes part.
    fn take_shared_weights(&mut self, replica: &mut Replica<M>) -> Result<()> {
        let mut fetched = self.fetch_weights(replica)?.into_iter();
        fetched.try_for_each(|(at, weights)| {
            replica.trained[at].set_wide_weights(&mut replica.model, weights)
        })
    }

    /// At the end of training, sends what this rank has learnt since its last exchange, if the strategy
    /// would otherwise lose that. All ranks call it.
    fn push_unsent(&mut self, _replica: &mut Replica<M>) -> Result<()> {
        Ok(())
    }

    /// Adds the trained tensors, the optimizer's state and the strategy's own state to a checkpoint. All
    /// ranks call it. The default suits a strategy whose ranks have the same weights.
    fn save(&self, replica: &mut Replica<M>, writer: &mut CheckpointWriter<'_>) -> Result<()> {
        replicated::save(replica, writer)
    }

    /// Takes from a checkpoint what [`Self::save`] added, and changes nothing yet.
    fn load(
        &mut self,
        replica: &Replica<M>,
        checkpoint: &mut Checkpoint,
    ) -> Result<StrategyRestore<'_, M>> {
        replicated::load(replica, checkpoint)
    }

    /// The kind of trainer, as a checkpoint records it. A trainer refuses a checkpoint of another
    /// kind.
    fn checkpoint_kind(&self) -> String {
        "trainer".to_owned()
    }

    /// Lets the strategy send the gradient of the trained tensor with index `at` ahead of its step.
    /// No later batch of that step adds to the gradient, which is a mean over `samples` samples. By
    /// default nothing is sent until the step.
    fn send_early(&mut self, _replica: &mut Replica<M>, _at: usize, _samples: f64) -> Result<()> {
        Ok(())
    }

    /// The stored value with each trained tensor's weights, or `None` unless the owners run the
    /// optimizer.
    fn stored_weights(&self) -> Option<&[StoredTensor]> {
        None
    }
}

/// How far the ranks' steps depend on each other under a strategy.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coupling {
    /// Every step combines the gradients of all ranks, so all ranks have the same count of steps.
    Lockstep,
    /// A rank steps on its own gradients, and all ranks wait for each other every so many steps: for an
    /// exchange, or in a job that survives losses for a meeting.
    Periodic,
    /// A rank steps on its own gradients, and waits for no other rank's steps.
    Asynchronous,
}

impl Coupling {
    /// Whether a step takes the gradients of one rank alone.
    pub fn steps_alone(self) -> bool {
        self != Self::Lockstep
    }

    /// Whether no rank ever waits for another's steps.
    pub fn is_async(self) -> bool {
        self == Self::Asynchronous
    }
}

/// Pairs of an index in [`Replica::trained`] and that tensor's weights. Weights of 16 bits may have
/// been widened to f32.
pub(super) type FetchedWeights = Vec<(usize, OwnedValues)>;

/// A strategy's part of a checkpoint, checked and not yet applied.
pub(super) struct StrategyRestore<'a, M: Model> {
    /// Applies the strategy's part of the checkpoint. All ranks call it, once all have accepted the
    /// checkpoint.
    pub apply: ApplyRestore<'a, M>,
    /// A phrase for the warning at a load, which says what state the ranks restart from. It is set
    /// if the saved per-rank state is lost because the number of ranks has changed.
    pub restart_note: Option<&'static str>,
}

type ApplyRestore<'a, M> = Box<dyn FnOnce(&mut Replica<M>, &Checkpoint) -> Result<()> + 'a>;
