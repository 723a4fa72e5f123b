//! A step's exchange: the gradients, the buffers, and what the ranks must know of each other.
//!
//! A gradient travels either in the step's batch, which borrows it, or on its own, which lets it
//! leave before the step and come back after it. The ranks need not choose alike.

use super::control::{self, Standing, Status};
use super::replica::Entry;
use super::skips::OwnGradients;
use super::slot::Slot;
use super::{DistributedTrainer, Mode, Model};
use crate::compute::codec::StepSize;
use crate::compute::optim::Rates;
use crate::log::warning;
use crate::runtime::{Coding, Residuals, ResidualsGuard};
use crate::{DType, ErrorKind, Op, Outcome, Reduction, Result, Runtime, f16};

/// That of the most urgent gradient. The control tensor and the buffers, at 0, overtake them all.
pub(super) const PRIORITY_FIRST: i32 = -1;

/// If no gradient's squares add up to this, every element is below 1e18. A weight is at most 1e12,
/// so the weighted sum over any number of ranks fits an f32, and the average is finite.
const SQUARES_SAFE: f64 = 1e36;

/// A trained tensor.
pub(super) struct Trained<M: Model> {
    pub entry: Entry,
    pub slot: Slot<M>,
    pub group: usize,
    exchange_name: String,
    /// `Average` or `Sum`.
    op: Op,
    coding: Coding,
    pub lease: ResidualsGuard,
    /// Below this sum of squares on every rank, the result is finite.
    pub squares_safe: f64,
    /// The slot holds the mean gradient of the first so many pending samples; those after them had
    /// none. Zero if it holds nothing.
    pub samples: f64,
    /// Whether any rank had a gradient in the last exchange.
    pub has_average: bool,
    /// Whether any rank has had one in a step that was applied.
    pub has_had_gradient: bool,
    /// `None` unless the last step was skipped.
    pub own_gradients: Option<OwnGradients>,
    /// Whether the gradient travels on its own, and has not been collected.
    is_away: bool,
    /// Kept from step to step, so that a rank with no batch sends in the order of the others.
    pub priority: i32,
    /// Whether the present batch's forward pass has waited for it.
    pub is_awaited: bool,
    /// Whether the present batch's backward pass has pushed it.
    pub is_pushed: bool,
    /// The learning rate of an update that the last step left for later.
    pub due: Option<f64>,
}

impl<M: Model> Trained<M> {
    pub fn new(
        bps: &Runtime,
        entry: Entry,
        group: usize,
        slot: Slot<M>,
        (op, is_of_store): (Op, bool),
    ) -> Result<Self> {
        let may_overflow = op == Op::Sum && entry.parameter.dtype() == DType::F16;
        let element_max = f64::from(f16::MAX) / bps.size() as f64;
        let exchange_name = format!("gradient.{}", entry.parameter.name());
        Ok(Self {
            op,
            coding: Coding {
                compression: entry.compression.unwrap_or_default(),
                is_of_store,
                step_size: None,
            },
            lease: bps.lease(&exchange_name)?,
            squares_safe: if may_overflow { element_max * element_max } else { SQUARES_SAFE },
            exchange_name,
            entry,
            slot,
            group,
            samples: 0.0,
            has_average: false,
            has_had_gradient: false,
            own_gradients: None,
            is_away: false,
            priority: PRIORITY_FIRST,
            is_awaited: false,
            is_pushed: false,
            due: None,
        })
    }

    /// Makes the gradient this rank's mean over all its `samples`, ready to travel. Returns whether
    /// there is one.
    pub fn pack(&mut self, samples: f64) -> Result<bool> {
        let covered = std::mem::take(&mut self.samples);
        if covered > 0.0 {
            self.slot.scale(covered / samples)?;
        }
        self.slot.pack()?;
        if let Some(own) = self.own_gradients.as_mut().filter(|_| covered > 0.0) {
            own.add(self.slot.receive()?);
        }
        Ok(covered > 0.0)
    }

    pub fn how(&self, samples: f64, has_data: bool) -> Reduction {
        let how = self.op.weight(samples).priority(self.priority).coding(self.coding);
        if has_data { how } else { how.without_data() }
    }

    /// Starts the gradient's exchange on its own.
    pub fn send(
        &mut self,
        bps: &Runtime,
        samples: f64,
        outlook: Option<&mut Outlook>,
    ) -> Result<()> {
        let has_data = self.pack(samples)?;
        let how = self.how(samples, has_data);
        if let Some(outlook) = outlook.filter(|_| has_data) {
            // Residuals and momentum can make a sum of f16 overflow, however small this gradient is.
            let is_unbounded = self.squares_safe < SQUARES_SAFE && self.entry.compression.is_some();
            let safe = if is_unbounded { 0.0 } else { self.squares_safe };
            outlook.add_gradient(self.slot.receive()?, safe);
        }
        self.is_away = true;
        self.slot.send(bps, &self.exchange_name, how)
    }

    /// Waits for a gradient that travels on its own.
    pub fn collect(&mut self) -> Result<Option<Outcome>> {
        self.is_away = false;
        self.slot.collect()
    }
}

/// What lets ranks decide a step before its gradients are back, or go to a store: the number
/// of samples, of gradients, and of those that could make an average infinite or NaN. Each rank
/// counts its own, and the exchange sums them.
#[derive(Default)]
pub(super) struct Outlook(pub [f64; 3]);

impl Outlook {
    pub fn add_gradient(&mut self, squares: f64, safe: f64) {
        self.0[1] += 1.0;
        self.0[2] += if squares < safe { 0.0 } else { 1.0 };
    }

    /// The samples of all ranks, if the step is sure to be applied.
    pub fn sure_samples(&self) -> Option<f64> {
        let [samples, gradients, doubtful] = self.0;
        (gradients > 0.0 && doubtful == 0.0).then_some(samples)
    }
}

impl<M: Model> DistributedTrainer<M> {
    /// What compression keeps of each trained tensor, if anything.
    pub(super) fn residuals(&self) -> impl Iterator<Item = (&str, Option<Residuals<'_>>)> {
        self.trained.iter().enumerate().map(|(at, trained)| {
            let (parameter, rule) = (&trained.entry.parameter, Reduction::from(trained.op).rule());
            let exchanges = (&trained.exchange_name[..], parameter.layout(), rule);
            let residuals = match &self.mode {
                Mode::Stored(stored) => stored.stored_tensors[at].residuals(stored.action()),
                _ => self.bps.residuals(exchanges, trained.coding, false),
            };
            (parameter.name(), residuals)
        })
    }

    /// Tells a tensor's compression the rate of the coming step, which its residuals must follow.
    pub(super) fn note_step_size(&mut self, at: usize) {
        let trained = &mut self.trained[at];
        let group = &self.groups[trained.group];
        let rates = Rates { learning_rate: group.rate, gradient_scale: 1.0 };
        trained.coding.step_size = Some(match &group.optimizer {
            Some(optimizer) if self.norm_max.is_none() => optimizer.step_size(rates),
            _ => StepSize::of_rate(group.rate),
        });
    }

    /// Sends all that has not been pushed, and waits for all but the gradients that travel on their
    /// own. Returns the outcomes of the other gradients.
    pub(super) fn exchange(&mut self, standing: Standing) -> Result<Vec<Outcome>> {
        let samples = std::mem::take(&mut self.pending).samples;
        if standing != Standing::Stepping {
            // The control tensor has been exchanged already, and has the rates of the ranks that step.
            self.adopt_rates(standing);
        }
        (0..self.trained.len()).for_each(|at| self.note_step_size(at));
        let status = (standing == Standing::Stepping).then(|| self.status(standing));
        let mut batch = self.bps.batch();
        self.control.join(&mut batch, status, &self.groups)?;
        let at_home = self.trained.iter_mut().filter(|trained| !trained.is_away);
        if let Some(outlook) = &mut self.outlook {
            for trained in at_home {
                trained.send(&self.bps, samples, Some(outlook))?;
            }
            outlook.0[0] = samples;
            batch.push_pull("outlook", &mut outlook.0, Op::Sum)?;
        } else {
            for trained in at_home {
                let how = trained.pack(samples).map(|has_data| trained.how(samples, has_data))?;
                batch.push_pull(&trained.exchange_name, &mut trained.slot, how)?;
            }
        }
        self.buffers.submit(&mut batch, &mut self.model)?;
        let mut outcomes = batch.run()?;
        outcomes.drain(..usize::from(standing == Standing::Stepping));
        self.check_steps()?;
        self.check_shares().map(|()| outcomes)
    }

    /// What this rank is about to say in the control tensor.
    pub(super) fn status(&mut self, standing: Standing) -> Status {
        Status {
            rank: self.bps.rank(),
            standing,
            steps: self.steps,
            splits: self.shares.summarize(),
        }
    }

    /// Ends the job if the ranks split the data differently. All ranks must call it, after the same
    /// exchange of the control tensor.
    pub(super) fn check_shares(&mut self) -> Result<()> {
        self.shares.compare(&self.bps, self.control.splits_may_differ())
    }

    /// Ranks whose counts differ would come to the drift check at different steps, and wait for each
    /// other.
    pub(super) fn check_steps(&self) -> Result<()> {
        let (fewest, most) = self.control.steps();
        if fewest == most || self.mode.steps_alone() {
            return Ok(());
        }
        let message = format!(
            "the ranks of {} have taken from {fewest} to {most} steps; call \
             restore_optimizer_state on every rank, with the same state",
            self.label
        );
        Err(self.bps.fail(ErrorKind::Mismatch, &message))
    }

    /// Exchanges the control tensor by itself.
    pub(super) fn confer(&mut self, standing: Standing) -> Result<()> {
        let status = self.status(standing);
        let words = self.control.stage(status, &self.groups);
        self.bps.push_pull(control::NAME, words, Op::Max).map(drop)
    }

    /// Waits for the rest of the gradients, given what [`Self::exchange`] returned. Returns the
    /// samples of all ranks.
    pub(super) fn collect_all(&mut self, batched: Vec<Outcome>) -> Result<f64> {
        let (mut batched, mut samples) = (batched.into_iter(), 0.0);
        for trained in &mut self.trained {
            let outcome = trained.collect()?.or_else(|| batched.next());
            let outcome = outcome.expect("a gradient travels on its own or in the batch");
            (trained.has_average, samples) = (outcome.contributors() > 0, outcome.weight());
        }
        Ok(samples)
    }

    pub(super) fn adopt_rates(&mut self, standing: Standing) {
        for (group, adopted) in self.groups.iter_mut().zip(self.control.rates()) {
            let rate = adopted.rate;
            if standing == Standing::Stepping && group.rate != rate && !self.warned_of_rates {
                self.warned_of_rates = true;
                warning!(
                    "{}: rank {} set the learning rate {}, but all ranks use rank {}'s, which is \
                     {rate}; base schedules on the trainer's count of steps",
                    self.label,
                    self.bps.rank(),
                    group.rate,
                    self.control.leader()
                );
            }
            group.take_rate(adopted);
        }
    }
}
