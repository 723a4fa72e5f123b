//! Counts a rank's steps, sends each fragment when it is due, and makes the outer steps.

mod saving;

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(crate) use self::saving::OuterProgress;
use super::DiLoCo;
use super::exchange::{Contribution, Exchange};
use super::sites::{Sites, change_name};
use crate::log::warning;
use crate::runtime::StateTransfer;
use crate::{Compression, ErrorKind, OnLoss, Op, Result, Runtime};

/// A rank's own copy of the trained tensors, in f32.
#[doc(hidden)]
pub trait LocalWeights {
    /// # Errors
    ///
    /// If the tensor cannot be read.
    fn read(&mut self, tensor: usize, values: &mut [f32]) -> Result<()>;

    /// # Errors
    ///
    /// If the tensor cannot be written.
    fn write(&mut self, tensor: usize, values: &[f32]) -> Result<()>;
}

/// One rank's part in DiLoCo. All ranks have the same shared weights and momentum.
#[doc(hidden)]
pub struct OuterOptimizer {
    pub(super) bps: Runtime,
    pub(super) settings: DiLoCo,
    pub(super) compression: Compression,
    /// Where each tensor starts in `shared` and `momentum`, and where the last one ends.
    pub(super) starts: Vec<usize>,
    /// The tensors of each fragment.
    fragments: Vec<Range<usize>>,
    pub(super) shared: Vec<f32>,
    pub(super) momentum: Vec<f32>,
    /// The count that decides which fragment is due. Besides the inner steps, it has the idle ones with which
    /// this rank has caught up with others or finished, so it is not the trainer's count of steps.
    pub(super) clock: u64,
    /// For each fragment, this rank's part of its site's samples since the fragment was last sent.
    samples: Vec<f64>,
    exchange: Option<Exchange>,
    /// The view of the last attempt to group the ranks.
    grouped_in_view: Option<u32>,
    /// The sites of that view, unless it ended during the attempt.
    sites: Option<Sites>,
    /// Whether this rank has got its state from a running job, and made no step since.
    pub(super) has_just_joined: bool,
}

impl OuterOptimizer {
    /// Makes this rank's `weights`, whose tensors have these `lengths`, the shared ones. It sends nothing.
    pub(crate) fn new(
        bps: &Runtime,
        mut settings: DiLoCo,
        compression: Compression,
        lengths: &[usize],
        weights: &mut dyn LocalWeights,
    ) -> Result<Self> {
        settings.check(lengths.len())?;
        compression.check()?;
        settings.site = settings.site.or_else(|| bps.node().config.site.clone());
        let mut starts = vec![0];
        lengths.iter().for_each(|length| starts.push(starts[starts.len() - 1] + length));
        let mut outer = Self {
            bps: bps.clone(),
            fragments: settings.cut(&starts),
            samples: vec![0.0; settings.fragments],
            shared: Vec::new(),
            momentum: vec![0.0; starts[lengths.len()]],
            settings,
            compression,
            starts,
            clock: 0,
            exchange: None,
            grouped_in_view: None,
            sites: None,
            has_just_joined: false,
        };
        outer.shared = outer.read(weights, 0..lengths.len())?;
        Ok(outer)
    }

    /// The weights that all sites share, tensor after tensor.
    pub fn shared_weights(&self) -> &[f32] {
        &self.shared
    }

    pub fn momentum(&self) -> &[f32] {
        &self.momentum
    }

    /// The count of steps that decides which fragment is due.
    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// Where these `tensors` lie in the shared weights.
    pub(crate) fn elements_of(&self, tensors: Range<usize>) -> Range<usize> {
        self.starts[tensors.start]..self.starts[tensors.end]
    }

    fn read(&self, weights: &mut dyn LocalWeights, tensors: Range<usize>) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(self.elements_of(tensors.clone()).len());
        for tensor in tensors {
            let start = values.len();
            values.resize(start + self.elements_of(tensor..tensor + 1).len(), 0.0);
            weights.read(tensor, &mut values[start..])?;
        }
        Ok(values)
    }

    fn write(
        &self,
        weights: &mut dyn LocalWeights,
        tensors: Range<usize>,
        values: &[f32],
    ) -> Result<()> {
        let first = self.starts[tensors.start];
        let of =
            |tensor: usize| &values[self.starts[tensor] - first..self.starts[tensor + 1] - first];
        tensors.into_iter().try_for_each(|tensor| weights.write(tensor, of(tensor)))
    }

    /// Sets this rank's `weights` to the shared ones.
    pub(crate) fn adopt_shared(&self, weights: &mut dyn LocalWeights) -> Result<()> {
        self.write(weights, 0..self.starts.len() - 1, &self.shared)
    }

    /// The ranks with which this one averages its gradients, if there are any.
    pub fn site(&self) -> Option<&Runtime> {
        self.sites.as_ref()?.own.as_ref()
    }

    /// Groups the ranks into sites, unless they have been since the job's members changed. Call it before
    /// each step.
    ///
    /// Between a loss and the next committed round, each rank trains by itself. So the ranks of a site
    /// average their weights when they come together again.
    pub(crate) fn group_ranks(&mut self, weights: &mut dyn LocalWeights) -> Result<()> {
        let agreed = self.bps.last_round_plan().map_or(0, |plan| plan.number);
        if self.grouped_in_view == Some(agreed) {
            return Ok(());
        }
        (self.grouped_in_view, self.sites) = (Some(agreed), None);
        let view = self.bps.current_view()?;
        if view.view_number() != agreed {
            return Ok(());
        }
        let form = |weights: &mut dyn LocalWeights| {
            let sites = Sites::form(&view, self.settings.site.as_deref(), self.fragments.len())?;
            if let Some(site) = sites.own.as_ref().filter(|_| agreed > 0) {
                let all = 0..self.starts.len() - 1;
                let mut values = self.read(weights, all.clone())?;
                site.push_pull("weights", &mut values, Op::Average)?;
                self.write(weights, all, &values)?;
            }
            Ok(sites)
        };
        let formed: Result<Sites> = form(weights);
        match formed {
            Err(cause) if cause.kind() == ErrorKind::ViewChanged => {}
            sites => self.sites = Some(sites?),
        }
        Ok(())
    }

    /// The fragment whose outer step is due now, or else is the next.
    fn current_fragment(&self) -> usize {
        (self.clock.saturating_sub(1) / self.settings.interval() % self.fragments.len() as u64)
            as usize
    }

    /// A hash of the present exchange's number and of its fragment's shared weights, which all ranks must have
    /// alike.
    fn state_hash(&self) -> i64 {
        let shared =
            &self.shared[self.elements_of(self.fragments[self.current_fragment()].clone())];
        xxh3_64_with_seed(cast_slice(shared), self.clock.div_ceil(self.settings.interval())) as i64
    }

    fn new_exchange(
        &mut self,
        weights: &mut dyn LocalWeights,
        is_training: bool,
    ) -> Result<Exchange> {
        let fragment = self.current_fragment();
        let tensors = self.fragments[fragment].clone();
        let mut change = self.read(weights, tensors.clone())?;
        let shared = &self.shared[self.elements_of(tensors)];
        change.iter_mut().zip(shared).for_each(|(own, shared)| *own = shared - *own);
        let samples = std::mem::take(&mut self.samples[fragment]);
        Ok(Exchange::new(fragment, Contribution { change, samples, is_training }, self.compression))
    }

    /// Counts an inner step, with this rank's part of its site's `samples`. Returns whether that has made a
    /// fragment due to be sent. If [`is_due`](Self::is_due) afterwards, call `receive` and `apply`.
    pub(crate) fn count_step(
        &mut self,
        weights: &mut dyn LocalWeights,
        samples: f64,
        is_training: bool,
    ) -> Result<bool> {
        self.clock += 1;
        self.samples.iter_mut().for_each(|sum| *sum += samples);
        let is_sending =
            (self.clock + self.settings.delay).is_multiple_of(self.settings.interval());
        // A joiner, or a rank that has loaded a state, may have missed the step for sending.
        if is_sending || (self.is_due() && self.exchange.is_none()) {
            let mut exchange = self.new_exchange(weights, is_training)?;
            if let Some((view, sites)) =
                self.grouped_in_view.zip(self.sites.as_ref()).filter(|_| is_sending)
            {
                exchange.send(sites, view, self.state_hash())?;
            }
            self.exchange = Some(exchange);
        }
        Ok(is_sending)
    }

    /// Whether the step that was counted last ends with an outer step.
    pub(crate) fn is_due(&self) -> bool {
        self.clock.is_multiple_of(self.settings.interval())
    }

    /// Waits for the average of the fragment that has been sent, and returns it. It is empty if there is none.
    /// All ranks of the `view` must call it.
    pub(crate) fn receive(&mut self, view: &Runtime) -> Result<&[f32]> {
        let (sites, state_hash) = (self.sites.as_ref(), self.state_hash());
        let Some(exchange) = &mut self.exchange else { return Ok(&[]) };
        Ok(&exchange.receive(view, sites, state_hash)?.change)
    }

    /// Makes the outer step with the average that has been received. Returns whether any rank still trains.
    pub(crate) fn apply(&mut self, weights: &mut dyn LocalWeights) -> Result<bool> {
        let fragment = self.current_fragment();
        let Some(average) = self.exchange.take().and_then(Exchange::into_average) else {
            return Ok(true);
        };
        let tensors = self.fragments[fragment].clone();
        let elements = self.elements_of(tensors.clone());
        let mut mix = self.settings.mix as f32;
        if !average.change.iter().all(|change| change.is_finite()) {
            warning!(
                "DiLoCo skips an outer step, since some site's weights are not finite; all sites go back to the shared weights"
            );
            mix = 0.0;
            if let Some(leaders) = self.sites.as_ref().and_then(|sites| sites.leaders.as_ref()) {
                leaders.forget_residuals(&change_name(fragment))?;
            }
        } else if average.is_any_training {
            let (rate, factor) =
                (self.settings.outer_rate as f32, self.settings.outer_momentum as f32);
            let state =
                self.shared[elements.clone()].iter_mut().zip(&mut self.momentum[elements.clone()]);
            for ((shared, momentum), change) in state.zip(&average.change) {
                *momentum = factor * *momentum + change;
                *shared -= rate * (change + factor * *momentum);
            }
        } else {
            // No inner step will correct what momentum would add, so the last exchanges only average.
            let pairs = self.shared[elements.clone()].iter_mut().zip(&average.change);
            pairs.for_each(|(shared, change)| *shared -= change);
        }
        let shared = &self.shared[elements];
        if mix > 0.0 {
            let mut own = self.read(weights, tensors.clone())?;
            own.iter_mut()
                .zip(shared)
                .for_each(|(own, shared)| *own = shared + mix * (*own - shared));
            self.write(weights, tensors, &own)?;
        } else {
            self.write(weights, tensors, shared)?;
        }
        Ok(average.is_any_training)
    }

    /// Counts a step for which this rank has no batch, in a job without a policy for losses. Returns whether a
    /// fragment was sent.
    pub(crate) fn idle(&mut self, weights: &mut dyn LocalWeights) -> Result<bool> {
        let is_sent = self.count_step(weights, 0.0, true)?;
        if self.is_due() {
            self.receive(&self.bps.clone())?;
            self.apply(weights)?;
        }
        Ok(is_sent)
    }

    /// Idles until this rank's clock is that of the furthest rank. All ranks must call it, and must have taken
    /// part in every exchange that any has begun. Under a policy for losses the clocks never differ.
    pub(crate) fn catch_up(&mut self, weights: &mut dyn LocalWeights) -> Result<()> {
        let mut furthest = self.clock as i64;
        if self.bps.on_loss() == OnLoss::Stop {
            self.bps.push_pull("clock", &mut furthest, Op::Max)?;
        }
        (self.clock..furthest as u64).try_for_each(|_| self.idle(weights).map(drop))
    }

    /// Takes part in the other ranks' outer steps until they have all stopped training, and every fragment has
    /// been exchanged since. Then gives this rank the shared weights. `outer_step` must `receive` and `apply`.
    pub(crate) fn finish_with(
        &mut self,
        weights: &mut dyn LocalWeights,
        mut outer_step: impl FnMut(&mut Self, &mut dyn LocalWeights) -> Result<bool>,
    ) -> Result<()> {
        let mut fragments_left = self.fragments.len();
        while fragments_left > 0 {
            self.group_ranks(weights)?;
            self.count_step(weights, 0.0, false)?;
            if self.is_due() {
                let is_any_training = outer_step(self, weights)?;
                fragments_left =
                    if is_any_training { self.fragments.len() } else { fragments_left - 1 };
            }
        }
        self.adopt_shared(weights)
    }

    /// Runs `attempt` as the job's next round, in one view after another until it commits.
    pub(crate) fn commit<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self, &Runtime) -> Result<T>,
    ) -> Result<T> {
        loop {
            let view = self.bps.current_view()?;
            self.bps = view.clone();
            if let Some(result) = view.try_commit(|| attempt(self, &view))? {
                return Ok(result);
            }
        }
    }

    /// Gives the state that all ranks share to the joiners, or on a joiner takes it.
    pub(crate) fn hand_over(&mut self, transfer: &mut StateTransfer<'_>) -> Result<()> {
        transfer.set_from_first(false);
        let (clock, is_sent) = transfer.object(&Some((self.clock, self.exchange.is_some())))?;
        if !transfer.is_joiner() {
            transfer.give(cast_slice(&self.shared))?;
            return transfer.give(cast_slice(&self.momentum));
        }
        self.clock = clock;
        self.exchange = is_sent.then(|| self.exchange_without_data());
        transfer.receive(cast_slice_mut(&mut self.shared))?;
        transfer.receive(cast_slice_mut(&mut self.momentum))
    }

    fn exchange_without_data(&self) -> Exchange {
        let fragment = self.current_fragment();
        let change = vec![0.0; self.elements_of(self.fragments[fragment].clone()).len()];
        Exchange::new(
            fragment,
            Contribution { change, samples: 0.0, is_training: true },
            self.compression,
        )
    }
}
