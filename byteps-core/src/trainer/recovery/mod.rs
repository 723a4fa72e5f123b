//! How a trainer outlives the views of a job that has a policy for losses.
//!
//! Each of its collective calls is a round that takes effect on all ranks or on none; see
//! `Replica::commit`. A round that a loss has interrupted is repeated in the next view.
//!
//! | file | does |
//! |---|---|
//! | `deal` | says which ranks share a batch, and takes back the samples of a lost one |
//! | `members` | lets ranks leave and join between two steps, and waits for a replacement within one |
//! | `loop_count` | lets a joiner find the loop that the other ranks are in |
//! | `handover` | gives a joiner the trainer's state |
//! | `halting` | saves and ends when the wait for joiners is in vain |

mod deal;
mod halting;
mod handover;
mod loop_count;
mod members;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use self::deal::DealtBatch;
pub(super) use self::deal::{Deal, ReturnedSamples};
use self::handover::Progress;
use self::loop_count::LoopCount;
pub(super) use self::members::Wishes;
use super::agreement::TrainerDescription;
use super::{DistributedTrainer, Model, ROOT, Replica};
use crate::diloco::OuterOptimizer;
use crate::runtime::{Admission, OnLoss, ViewChange};
use crate::store_client::{PendingRequest, StoredTensor};
use crate::{Result, Runtime};

/// What a trainer keeps in order to survive losses. It is idle in a job without a policy.
#[derive(Default)]
pub(super) struct Recovery {
    /// Whether this process came to a running job, and has yet to get this trainer's state.
    pub lacks_state: bool,
    /// Whether a store has the optimizer's state, which is then no part of a handover.
    pub is_updated_on_store: bool,
    /// Under DiLoCo, the shared state that a joiner needs too.
    pub outer_optimizer: Option<Arc<Mutex<OuterOptimizer>>>,
    loops: LoopCount,
    /// The view in which this trainer made its last step.
    pub stepped_in_view: u32,
    /// The trainer's parameters and settings, which a joiner must have too.
    description: TrainerDescription,
    /// What the ranks have said in the last step or meeting, if they have not acted on it yet.
    pub wishes: Option<Wishes>,
    /// The batches since the last committed step or meeting.
    dealt: Vec<DealtBatch>,
    /// What a joiner must start the present step from, while one may be taken in.
    step_start: Option<Progress>,
    /// The results of the rounds since `step_start`, such as metrics. A joiner's program makes those
    /// calls too, when the other ranks are past them.
    results: Vec<RoundResult>,
    /// How many of the `results` this rank's program has been given.
    results_given: usize,
    /// The ranks that have been replaced in the present step, each as often as it was.
    replaced: Vec<usize>,
    /// Why the present step has stopped waiting for a replacement, if it has.
    halt: Option<Admission>,
    /// The latest view that `take_changes` has reported.
    reported_view: u32,
}

/// What a call of the trainer other than a step has returned.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum RoundResult {
    Metric(f64),
    Saved,
    Loaded(bool),
}

impl Recovery {
    /// Prepares a new trainer with this `description`, or refuses one that could not recover.
    pub fn new(bps: &Runtime, description: TrainerDescription) -> Result<Self> {
        #[derive(Clone, Default)]
        struct TrainerCount(Arc<AtomicUsize>);

        let on_loss = bps.on_loss();
        if on_loss != OnLoss::Stop && bps.is_group() {
            return Err(on_loss.refusal("a trainer of a group, since groups end with their view"));
        }
        if on_loss == OnLoss::Replace
            && bps.attachment::<TrainerCount>().0.fetch_add(1, Relaxed) > 0
        {
            return Err(on_loss.refusal("a second trainer, whose step a new rank could not repeat"));
        }
        let lacks_state = bps.is_outside();
        Ok(Self { lacks_state, loops: bps.attachment(), description, ..Self::default() })
    }

    /// On a joiner, returns the result of a round that the other ranks made in the present step before it
    /// came, and that it must skip.
    pub fn replay_round(&mut self) -> Option<RoundResult> {
        let result = *self.results.get(self.results_given)?;
        self.results_given += 1;
        Some(result)
    }

    /// Notes that `next_batch` returns `None`.
    pub fn end_loop(&self) {
        self.loops.end();
    }

    /// Keeps the `result` of a round, if a joiner may come to that round later.
    pub fn record_round(&mut self, result: RoundResult) {
        if self.step_start.is_some() {
            self.results.push(result);
            self.results_given = self.results.len();
        }
    }

    /// Forgets the batches of the coming step, which a load has dropped.
    pub fn forget_batches(&mut self) {
        self.dealt.clear();
    }

    /// Forgets what a joiner would need for the present step, which is over.
    pub fn end_step(&mut self) {
        self.step_start = None;
        self.results.clear();
        self.results_given = 0;
        self.replaced.clear();
    }
}

/// Runs `attempt` as the job's next round, in one view after another until it commits. It leaves `bps` in
/// the view in which it did.
pub(super) fn commit_in(
    bps: &mut Runtime,
    mut attempt: impl FnMut(&Runtime) -> Result<()>,
) -> Result<()> {
    loop {
        *bps = bps.current_view()?;
        if bps.try_commit(|| attempt(bps))?.is_some() {
            return Ok(());
        }
    }
}

impl<M: Model> Replica<M> {
    pub fn survives_losses(&self) -> bool {
        self.bps.on_loss() != OnLoss::Stop
    }

    /// Whether a replacement repeats the lost rank's part of a step. It cannot if the ranks step by
    /// themselves, since the lost rank's weights were its own.
    pub fn repeats_steps(&self) -> bool {
        self.bps.on_loss() == OnLoss::Replace && !self.steps_alone()
    }

    /// Whether the other ranks made this rank's present call before it came, so that it must send nothing.
    pub fn is_behind_others(&self) -> bool {
        self.recovery.lacks_state && self.bps.is_outside()
    }

    /// Ends this rank's part in the job if it has joined without this trainer's state.
    pub fn check_has_state(&self) -> Result<()> {
        if !self.recovery.lacks_state || self.is_behind_others() {
            return Ok(());
        }
        Err(self.bps.drop_out(&format!(
            "has joined without the state of {}; take the batches from `first.with(&mut second)`",
            self.label
        )))
    }

    /// Moves this trainer to the view that runs now. While the view is changing, it waits.
    pub fn follow_view(&mut self) -> Result<()> {
        if !self.survives_losses() {
            return Ok(());
        }
        let current = self.bps.current_view()?;
        if current.view_number() != self.bps.view_number() {
            self.trained.iter_mut().try_for_each(|trained| trained.move_to(&current))?;
            current.note_steps(self.steps);
            self.bps = current;
        }
        Ok(())
    }

    /// Runs `attempt` as the job's next round, in one view after another until it commits. An attempt must
    /// change nothing that the next one needs. Without a policy for losses, there is only one.
    pub fn commit<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        loop {
            self.follow_view()?;
            if let Some(result) = self.bps.clone().try_commit(|| attempt(self))? {
                return Ok(result);
            }
        }
    }

    /// Completes the creation of stored `tensors`, given the requests that `StoredTensor::create` returned.
    /// Returns requests with the tensors' first values. All ranks must call it.
    pub fn store_first_values(
        &mut self,
        tensors: &[StoredTensor],
        created: Vec<PendingRequest>,
    ) -> Result<Vec<PendingRequest>> {
        if !self.survives_losses() || self.recovery.lacks_state {
            return Ok(created);
        }
        self.commit(|replica| {
            let pairs = tensors.iter().zip(&created);
            pairs.map(|(tensor, own)| tensor.share(&replica.bps, own)).collect()
        })
    }
}

impl<M: Model> DistributedTrainer<M> {
    /// Whether this rank has the duties of rank 0 now, such as logging. If the job has a
    /// [policy for losses](crate::OnLoss), they pass to another rank when rank 0 is lost. So ask at each
    /// step.
    pub fn is_root(&self) -> bool {
        let bps = &self.replica.bps;
        bps.current_view().as_ref().unwrap_or(bps).rank() == ROOT
    }

    /// Returns the changes of the job's members that this process has seen since the last call. There are
    /// none unless the job has a [policy for losses](crate::OnLoss).
    pub fn take_changes(&mut self) -> Vec<ViewChange> {
        let Replica { bps, recovery, .. } = &mut self.replica;
        let changes = bps.changes_since(recovery.reported_view);
        recovery.reported_view = changes.last().map_or(recovery.reported_view, |last| last.view);
        changes
    }
}
