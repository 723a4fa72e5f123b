//! The ways in which gradients become updates.
//!
//! | strategy | who runs the optimizer | what travels |
//! |---|---|---|
//! | `replicated` | every rank, on the same gradients | an all-reduce of the gradients |
//! | `on_store` | the owners | gradients to the owners, and weights back |
//! | `local_sgd` | every rank, on its own gradients | now and then, moves to and from a centre |
//!
//! `options` chooses one from the builder's settings, and `elastic` has the settings of
//! `local_sgd`. Code outside this folder never asks which strategy is in use. It calls
//! [`Strategy`], and asks [`Coupling`] whether ranks wait for each other.

mod elastic;
mod local_sgd;
mod on_store;
mod options;
mod replicated;

pub use self::elastic::Elastic;
pub(super) use self::options::{Requirements, StrategyKind, StrategyOptions};
use super::update::Apply;
use super::{Model, Replica, Step};
use crate::Result;
use crate::state::{Checkpoint, StateDict};
use crate::store_client::StoredTensor;
use crate::tensor::values::OwnedValues;

/// One way to train. It holds only what that way needs, and works on the trainer's [`Replica`].
///
/// The caller ends the job if a method fails, unless the failure is that of a checkpoint's file.
pub(super) trait Strategy<M: Model>: Send {
    /// Makes a step with this rank's accumulated gradients. `apply` runs the optimizer on this
    /// rank.
    fn step(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<Step>;

    /// Takes part in the other ranks' step, on a rank that has run out of batches. The control
    /// tensor has been exchanged, and says whether any other rank steps.
    fn join_step(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()>;

    /// Ends this rank's epoch, with a last step for any batches that are still accumulating.
    fn finish_epoch(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()>;

    /// Waits for all ranks, and gives each the trained model.
    fn finish_training(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()>;

    /// Readies this rank to wait for all the others: afterwards none of them waits for its pushes.
    /// By default it has nothing to do, because a step starts all of its all-reduces.
    fn quiesce(&mut self) -> Result<()> {
        Ok(())
    }

    /// Fetches the trained weights that this rank's model may not hold. No other rank takes part.
    /// By default the model holds them all.
    fn fetch_weights(&mut self, _replica: &Replica<M>) -> Result<FetchedWeights> {
        Ok(Vec::new())
    }

    /// Adds the model, the optimizer's state and the strategy's own to a checkpoint. All ranks call
    /// it.
    fn save(&self, replica: &mut Replica<M>, dict: &mut StateDict<'_>) -> Result<()>;

    /// Takes from a checkpoint what [`Self::save`] added, and changes nothing yet. `values` are the
    /// checkpoint's replicated values of all the model's tensors.
    fn load(
        &mut self,
        replica: &Replica<M>,
        checkpoint: &mut Checkpoint,
        values: Vec<OwnedValues>,
    ) -> Result<StrategyRestore<'_, M>>;

    /// What a checkpoint says wrote it. Trainers of the same kind can load each other's.
    fn checkpoint_kind(&self) -> String {
        "trainer".to_owned()
    }

    /// Offers the whole gradient of the trained tensor with index `at`, a mean over so many
    /// samples, ahead of its step. By default it stays in its slot until the step.
    fn send_early(&mut self, _replica: &mut Replica<M>, _at: usize, _samples: f64) -> Result<()> {
        Ok(())
    }

    /// The weights of each trained tensor, if the owners run the optimizer on them.
    fn stored_weights(&self) -> Option<&[StoredTensor]> {
        None
    }
}

/// How far the ranks' steps depend on each other under a strategy.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Coupling {
    /// Every step combines the gradients of all ranks, so all ranks have the same count of steps.
    Lockstep,
    /// A rank steps on its own gradients, and all ranks wait for each other every so many steps.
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
    /// Restores this part. All ranks call it, once all have accepted the checkpoint.
    pub apply: ApplyRestore<'a, M>,
    /// Words for the warning that say how the ranks restart. It is set if their own state is lost,
    /// because their number has changed.
    pub restart_note: Option<&'static str>,
}

type ApplyRestore<'a, M> = Box<dyn FnOnce(&mut Replica<M>) -> Result<()> + 'a>;
