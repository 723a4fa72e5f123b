//! DiLoCo: each site makes inner steps by itself, and `crate::diloco` makes the outer ones.
//!
//! The ranks learn what the others do from the `ControlTensor`, which travels in the background with each
//! fragment. In a job that survives losses they meet at each outer step instead, as in `meetings`.

use std::sync::{Arc, Mutex};

use bytemuck::cast_slice;

use super::{FetchedWeights, Strategy, StrategyRestore, diloco_checkpoint, replicated};
use crate::diloco::{LocalWeights, OuterOptimizer};
use crate::state::{Checkpoint, CheckpointWriter};
use crate::tensor::values::OwnedValues;
use crate::trainer::control::{self, Activity, ControlTensor};
use crate::trainer::update::Apply;
use crate::trainer::{Model, Replica, Step};
use crate::{
    Compression, DType, DiLoCo, Error, ErrorKind, Op, Outcome, Pending, Result, Runtime, Values,
    lock,
};

/// The name of the all-reduce that says whether any rank of a site still has batches.
const STEPPING: &str = "step_or_finish";

pub(super) struct WithDiLoCo {
    /// `Recovery` has it too, for joiners.
    outer: Arc<Mutex<OuterOptimizer>>,
    /// The all-reduce of the `ControlTensor` that was started with the last fragment.
    control: Option<Pending<Vec<i64>>>,
    /// Whether the gradients have the second buffers that a site's average arrives in.
    has_average_buffers: bool,
    /// Whether the coming step is one that only the other ranks of this site have a batch for.
    is_joining_site: bool,
}

impl<M: Model> LocalWeights for Replica<M> {
    fn read(&mut self, tensor: usize, values: &mut [f32]) -> Result<()> {
        let weights = self.trained[tensor].wide_weights(&mut self.model)?;
        values.copy_from_slice(cast_slice(weights.bytes()));
        Ok(())
    }

    fn write(&mut self, tensor: usize, values: &[f32]) -> Result<()> {
        self.trained[tensor]
            .set_wide_weights(&mut self.model, OwnedValues::new(Values::new(values))?)
    }
}

impl WithDiLoCo {
    /// All ranks must call it, once the model has rank 0's values.
    pub fn start(
        settings: DiLoCo,
        compression: Compression,
        replica: &mut Replica<impl Model>,
    ) -> Result<Self> {
        let mut lengths = Vec::new();
        for trained in &replica.trained {
            let layout = trained.tensor.parameter.layout();
            if layout.widened().dtype != DType::F32 {
                let name = trained.tensor.name();
                return Err(Error::input(format_args!(
                    "parameter '{name}' is {}, but DiLoCo keeps the shared weights in f32",
                    layout.dtype
                )));
            }
            lengths.push(layout.len);
        }
        let bps = replica.bps.namespace("diloco");
        let mut outer = OuterOptimizer::new(&bps, settings, compression, &lengths, replica)?;
        if !replica.recovery.lacks_state {
            outer.group_ranks(replica)?;
        }
        let outer = Arc::new(Mutex::new(outer));
        replica.recovery.outer_optimizer = Some(outer.clone());
        Ok(Self { outer, control: None, has_average_buffers: false, is_joining_site: false })
    }

    /// Makes an inner step with the mean of the `site`'s gradients. After a loss, it uses this rank's own.
    /// Returns this rank's part of the samples too.
    fn step_in_site<M: Model>(
        &mut self,
        replica: &mut Replica<M>,
        site: &Runtime,
        apply: Apply<'_, M>,
    ) -> Result<(Step, f64)> {
        if !std::mem::replace(&mut self.has_average_buffers, true) {
            replica
                .trained
                .iter_mut()
                .try_for_each(|trained| trained.slot.keep_own_gradient(site))?;
        }
        let loss_sum = replica.accumulated.loss_sum;
        let own_samples = replica.pack_own_gradients()?;
        let is_stepping = !std::mem::take(&mut self.is_joining_site);
        let (samples, ranks) = match average_gradients(replica, site, own_samples, is_stepping) {
            Err(cause) if cause.kind() == ErrorKind::ViewChanged => {
                replica.loss.begin(loss_sum, own_samples);
                (own_samples, 1)
            }
            outcomes => {
                let outcomes = outcomes?;
                for (trained, outcome) in replica.trained.iter_mut().zip(&outcomes) {
                    trained.has_gradient = outcome.contributors() > 0;
                    trained.slot.take_average();
                }
                (outcomes.first().map_or(0.0, Outcome::weight), site.size())
            }
        };
        Ok((replica.step_with_packed(samples, apply)?, samples / ranks as f64))
    }

    /// Reads the `ControlTensor` that has travelled with the last fragment.
    fn collect_control(&mut self, replica: &mut Replica<impl Model>) -> Result<()> {
        let Some(pending) = self.control.take() else { return Ok(()) };
        replica.control.take_result(&pending.wait()?.0);
        replica.check_shares()
    }

    /// On a rank that has run out of batches, takes part in its site's steps until all there have run out.
    fn join_site<M: Model>(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        let Some(site) = lock(&self.outer).site().cloned() else { return Ok(()) };
        loop {
            let mut is_any_stepping = 0_u8;
            site.push_pull(STEPPING, &mut is_any_stepping, Op::Max)?;
            if is_any_stepping == 0 {
                return Ok(());
            }
            self.is_joining_site = true;
            replica.make_step(self, apply)?;
        }
    }
}

/// All-reduces the gradients within the `site`. A rank that `is_stepping` says so, for those in `join_site`.
fn average_gradients(
    replica: &mut Replica<impl Model>,
    site: &Runtime,
    samples: f64,
    is_stepping: bool,
) -> Result<Vec<Outcome>> {
    (0..replica.trained.len()).for_each(|at| replicated::set_step_size(replica, at));
    let (mut stepping, mut batch) = (1_u8, site.batch());
    for trained in &mut replica.trained {
        let has_data = trained.has_gradient;
        trained.add_keeping_own(&mut batch, samples, has_data)?;
    }
    replica.loss.add_to(&mut batch)?;
    if is_stepping {
        batch.push_pull(STEPPING, &mut stepping, Op::Max)?;
    }
    batch.run()
}

impl<M: Model> Strategy<M> for WithDiLoCo {
    fn step(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<Step> {
        let outer = self.outer.clone();
        let mut outer = lock(&outer);
        outer.group_ranks(replica)?;
        let own_samples = replica.accumulated.samples;
        let (step, samples) = match outer.site() {
            Some(site) => self.step_in_site(replica, site, apply)?,
            None => (replica.step_alone(apply)?, own_samples),
        };
        let is_sent = outer.count_step(replica, samples, true)?;
        if replica.survives_losses() {
            if outer.is_due() {
                replica.meet(Activity::Stepping, |view| outer.receive(view).map(drop))?;
            } else if replica.stepping_on.is_some_and(|batch| batch.ends_epoch) {
                replica.meet(Activity::Stepping, |_| Ok(()))?;
                // A rank that left now would take its steps since the last exchange with it.
                replica.recovery.wishes = None;
            }
        } else {
            if is_sent {
                let status = replica.status(Activity::Stepping);
                let words = ControlTensor::words(status, &replica.groups);
                self.control = Some(replica.bps.push_pull_async(control::NAME, words, Op::Max)?);
            }
            if outer.is_due() {
                self.collect_control(replica)?;
                outer.receive(&replica.bps)?;
            }
        }
        if outer.is_due() {
            outer.apply(replica)?;
        }
        Ok(step)
    }

    /// Takes part in the next exchange of the ranks that still step. Once none does, it catches up with them.
    fn join_step(&mut self, replica: &mut Replica<M>, _: Apply<'_, M>) -> Result<()> {
        replica.check_shares()?;
        let mut outer = lock(&self.outer);
        replica.steps = *replica.control.steps().end() as u64;
        if replica.control.activity() != Activity::Stepping {
            return outer.catch_up(replica);
        }
        while !outer.idle(replica)? {}
        Ok(())
    }

    fn finish_epoch(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        if replica.accumulated.batches > 0 {
            replica.make_step(self, apply)?;
        }
        if replica.survives_losses() {
            return replica.meet(Activity::Finishing, |_| Ok(()));
        }
        self.join_site(replica, apply)?;
        self.collect_control(replica)?;
        replica.join_until_all_finish(self, apply)
    }

    /// All ranks have made the same steps, so they need not wait for each other.
    fn end_sampled_epoch(&mut self, _: &mut Replica<M>, _: Apply<'_, M>) -> Result<()> {
        Ok(())
    }

    fn finish_training(&mut self, replica: &mut Replica<M>, apply: Apply<'_, M>) -> Result<()> {
        self.finish_epoch(replica, apply)?;
        lock(&self.outer).finish_with(replica, |outer, weights| {
            outer.commit(|outer, view| outer.receive(view).map(drop))?;
            outer.apply(weights)
        })?;
        replica.commit(|replica| replica.adopt_trained_model(Vec::new()))
    }

    fn fetch_weights(&mut self, replica: &Replica<M>) -> Result<FetchedWeights> {
        let outer = lock(&self.outer);
        let of = |at| Values::new(&outer.shared_weights()[outer.elements_of(at..at + 1)]);
        (0..replica.trained.len()).map(|at| Ok((at, OwnedValues::new(of(at))?))).collect()
    }

    /// A joiner keeps the root's own weights, which are ahead of the shared ones.
    fn take_shared_weights(&mut self, _: &mut Replica<M>) -> Result<()> {
        Ok(())
    }

    fn save(&self, replica: &mut Replica<M>, writer: &mut CheckpointWriter<'_>) -> Result<()> {
        diloco_checkpoint::save(&mut lock(&self.outer), replica, writer)
    }

    fn load(
        &mut self,
        replica: &Replica<M>,
        checkpoint: &mut Checkpoint,
    ) -> Result<StrategyRestore<'_, M>> {
        self.control = None;
        diloco_checkpoint::load(&self.outer, replica, checkpoint)
    }

    fn checkpoint_kind(&self) -> String {
        "trainer with DiLoCo".to_owned()
    }
}
