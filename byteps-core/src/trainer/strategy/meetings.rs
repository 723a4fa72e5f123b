//! Lets ranks that step by themselves survive losses, as under EASGD or on an asynchronous store.
//!
//! What the ranks share is in stored tensors, which outlive a loss, so a step needs no commit. But the ranks
//! must agree on who has had which samples. So every few steps, and at each epoch's end, they *meet* in a
//! committed round. There they take back the samples that a lost rank has had since the last meeting, and
//! learn who wants to stop, leave or join.

use super::{FetchedWeights, Strategy, StrategyRestore};
use crate::state::{Checkpoint, CheckpointWriter};
use crate::store_client::StoredTensor;
use crate::trainer::control::Activity;
use crate::trainer::update::Apply;
use crate::trainer::{Model, Replica, Step};
use crate::{Result, Runtime};

/// The fewest steps between two meetings of asynchronous ranks. With more, a joiner or a SIGTERM would wait
/// longer. With fewer, a slow rank would hold the others up more often.
const ASYNCHRONOUS_STEPS_MIN: u64 = 20;

/// The steps in which a strategy sends what its rank has learnt.
#[derive(Clone, Copy)]
pub(super) struct Exchanges {
    /// The number, from 1, of the first such step.
    pub first_step: u64,
    pub period: u64,
    pub is_synchronous: bool,
}

/// A strategy whose ranks step by themselves, with meetings between those steps.
pub(super) struct WithMeetings<S> {
    inner: S,
    /// The ranks meet after each step whose number is `first_step` plus a multiple of `period`.
    first_step: u64,
    period: u64,
}

impl<S> WithMeetings<S> {
    /// The meetings follow exchanges, so that the samples before a meeting have reached the shared weights.
    pub fn new(inner: S, exchanges: Exchanges) -> Self {
        let Exchanges { first_step, mut period, is_synchronous } = exchanges;
        if !is_synchronous {
            period = ASYNCHRONOUS_STEPS_MIN.next_multiple_of(period);
        }
        Self { inner, first_step, period }
    }

    fn meet<M: Model>(&mut self, replica: &mut Replica<M>, activity: Activity) -> Result<()>
    where
        S: Strategy<M>,
    {
        self.inner.quiesce()?;
        replica.meet(activity, |_| Ok(()))
    }
}

impl<M: Model> Replica<M> {
    /// Meets the other ranks in a committed round, each attempt at which begins with `exchange`.
    pub fn meet(
        &mut self,
        activity: Activity,
        mut exchange: impl FnMut(&Runtime) -> Result<()>,
    ) -> Result<()> {
        let wishes = self.commit(|replica| {
            exchange(&replica.bps)?;
            let (status, mut wishes) = (replica.status(activity), replica.own_wishes());
            let mut batch = replica.bps.batch();
            replica.control.add_to(&mut batch, status, &replica.groups)?;
            wishes.add_to(&mut batch)?;
            batch.run()?;
            replica.check_shares().map(|()| wishes)
        })?;
        self.recovery.wishes = Some(wishes);
        self.take_back_lost_samples()
    }
}

impl<M: Model, S: Strategy<M>> Strategy<M> for WithMeetings<S> {
    fn step(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<Step> {
        let step = self.inner.step(replica, apply)?;
        let ends_epoch = replica.stepping_on.is_some_and(|batch| batch.ends_epoch);
        if ends_epoch || replica.steps % self.period == self.first_step % self.period {
            self.meet(replica, Activity::Stepping)?;
        }
        Ok(step)
    }

    fn finish_epoch(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        if replica.accumulated.batches > 0 {
            replica.make_step(self, apply)?;
        }
        self.meet(replica, Activity::Finishing)
    }

    /// The ranks have just met, in the epoch's last step.
    fn end_sampled_epoch(&mut self, _: &mut Replica<M>, _: Apply<'_, M>) -> Result<()> {
        Ok(())
    }

    fn finish_training(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        self.finish_epoch(replica, apply)?;
        self.inner.push_unsent(replica)?;
        // The weights are final once every rank's last push has ended.
        self.meet(replica, Activity::Finishing)?;
        self.inner.take_shared_weights(replica)?;
        replica.commit(|replica| replica.adopt_trained_model(Vec::new()))
    }

    fn quiesce(&mut self) -> Result<()> {
        self.inner.quiesce()
    }

    fn fetch_weights(&mut self, replica: &Replica<M>) -> Result<FetchedWeights> {
        self.inner.fetch_weights(replica)
    }

    fn take_shared_weights(&mut self, replica: &mut Replica<M>) -> Result<()> {
        self.inner.take_shared_weights(replica)
    }

    fn save(&self, replica: &mut Replica<M>, writer: &mut CheckpointWriter<'_>) -> Result<()> {
        self.inner.save(replica, writer)
    }

    fn load(
        &mut self,
        replica: &Replica<M>,
        checkpoint: &mut Checkpoint,
    ) -> Result<StrategyRestore<'_, M>> {
        self.inner.load(replica, checkpoint)
    }

    fn checkpoint_kind(&self) -> String {
        self.inner.checkpoint_kind()
    }

    fn stored_weights(&self) -> Option<&[StoredTensor]> {
        self.inner.stored_weights()
    }
}
