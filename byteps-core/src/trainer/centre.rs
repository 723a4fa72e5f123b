//! The centre of elastic averaging and Downpour, and a rank's exchanges with it.
//!
//! The owners only add. A rank reads the centre, works out its move once, pushes that, and subtracts
//! that same move from itself. So an exchange never changes the centre plus the sum of the ranks,
//! however exchanges overlap. All of it is in f32 for a model of 16 bits.

use bytemuck::{cast_slice, cast_slice_mut};

use super::control::Standing;
use super::elastic::{Algorithm, Elastic};
use super::exchange::Trained;
use super::replica::Sparsity;
use super::round::Apply;
use super::{DistributedTrainer, Mode, Model};
use crate::compute::optim::Real;
use crate::plan::Action;
use crate::store_client::PendingRequest;
use crate::store_client::StoredTensor;
use crate::tensor::values::OwnedValues;
use crate::{DType, Op, Result};

/// Its lists have one item for each trained tensor, unless they are empty.
pub(super) struct Centre {
    pub settings: Elastic,
    alpha: f64,
    pub stored_tensors: Vec<StoredTensor>,
    /// The centre as this rank last saw it.
    known: Vec<OwnedValues>,
    /// What this rank last sent.
    sent: Vec<(Action, PendingRequest)>,
    /// For Downpour, the weights after the last exchange.
    pub anchors: Vec<OwnedValues>,
}

impl Centre {
    pub fn new(
        settings: Elastic,
        stored_tensors: Vec<StoredTensor>,
        values: Vec<OwnedValues>,
        ranks: usize,
    ) -> Result<Self> {
        let (alpha, (known, sent, anchors)) = (settings.alpha_among(ranks), Default::default());
        let mut centre = Self { settings, alpha, stored_tensors, known, sent, anchors };
        centre.start_from(values).map(|()| centre)
    }

    /// The owners and this rank both have these `values`.
    pub fn start_from(&mut self, values: Vec<OwnedValues>) -> Result<()> {
        self.anchors =
            if self.is_downpour() { OwnedValues::copy_all(&values)? } else { Vec::new() };
        self.known = values;
        Ok(())
    }

    fn is_downpour(&self) -> bool {
        self.settings.algorithm == Algorithm::Downpour
    }

    /// Adds `moves` to the centre; with `None`, only the other ranks' of this round.
    fn send(&mut self, moves: Option<Vec<OwnedValues>>) -> Result<()> {
        self.wait()?;
        let action = match self.settings.is_synchronous {
            true => Action::Sum,
            false if self.is_downpour() => Action::PushPull,
            false => Action::Push,
        };
        let (how, moves) = match moves {
            Some(moves) => (Op::Sum.into(), moves),
            None => (Op::Sum.without_data(), OwnedValues::copy_all(&self.known)?),
        };
        for (stored_tensor, moved) in self.stored_tensors.iter().zip(moves) {
            self.sent.push((action, stored_tensor.send(action, how, moved)?));
        }
        Ok(())
    }

    /// Waits for what was sent, and takes any values that have come back.
    fn wait(&mut self) -> Result<()> {
        for (known, (action, pending_request)) in self.known.iter_mut().zip(self.sent.drain(..)) {
            let values = pending_request.into_values()?;
            if action != Action::Push {
                *known = values;
            }
        }
        Ok(())
    }

    /// The centre as it is now. Synchronous ranks know it from their last round.
    pub fn read(&mut self) -> Result<&[OwnedValues]> {
        let pulled = self.stored_tensors.iter().filter(|_| !self.settings.is_synchronous);
        let pulls = pulled.map(StoredTensor::pull).collect::<Result<Vec<_>>>()?;
        self.wait()?;
        for (known, pull) in self.known.iter_mut().zip(pulls) {
            *known = pull.into_values()?;
        }
        Ok(&self.known)
    }
}

/// Replaces each element of `own` by `formula` of it and that of `other`. Both are f32 or f64.
fn combine(own: &mut OwnedValues, other: &[u8], formula: impl Fn(f64, f64) -> f64) {
    fn combine<R: Real>(own: &mut [u8], other: &[u8], formula: impl Fn(f64, f64) -> f64) {
        let pairs = cast_slice_mut::<_, R>(own).iter_mut().zip(cast_slice::<_, R>(other));
        pairs.for_each(|(own, &other)| *own = R::of(formula((*own).into(), other.into())));
    }
    match own.layout().dtype {
        DType::F64 => combine::<f64>(own.bytes_mut(), other, formula),
        _ => combine::<f32>(own.bytes_mut(), other, formula),
    }
}

impl<M: Model> Trained<M> {
    /// The weights, in the centre's type.
    fn wide(&self, model: &mut M) -> Result<OwnedValues> {
        let master = self.slot.part("master")?;
        self.entry.read(model)?.widened(master.as_ref().map(|master| master.as_values()))
    }

    pub fn set_wide(&mut self, model: &mut M, weights: OwnedValues) -> Result<()> {
        self.slot.set_part("master", weights.as_values())?;
        self.entry.write(model, weights.converted(self.entry.parameter.dtype())?.as_values())
    }
}

impl<M: Model> DistributedTrainer<M> {
    /// Lets `look` see the trained model, as for evaluation. The model is as before afterwards.
    ///
    /// If the ranks are [elastic](Elastic) that is the centre, and on a store the values there, as
    /// they are now; otherwise it is the model itself. Buffers are this rank's own. It waits for no
    /// other rank, so one may call it alone.
    pub fn with_centre<R>(&mut self, look: impl FnOnce(&M) -> R) -> Result<R> {
        self.wait_all()?;
        let swap_and_look = || {
            let mut own = Vec::new();
            for (at, values) in self.read_centre()? {
                let entry = &self.trained[at].entry;
                own.push((entry, entry.read(&mut self.model)?));
                entry.write(
                    &mut self.model,
                    values.converted(entry.parameter.dtype())?.as_values(),
                )?;
            }
            let seen = look(&self.model);
            let mut own = own.into_iter();
            own.try_for_each(|(entry, values)| entry.write(&mut self.model, values.as_values()))
                .map(|()| seen)
        };
        swap_and_look().map_err(|cause| self.end_job(cause))
    }

    /// The trained tensors that may not be what the model holds, by index.
    fn read_centre(&mut self) -> Result<Vec<(usize, OwnedValues)>> {
        match &mut self.mode {
            Mode::Replicated => Ok(Vec::new()),
            Mode::Elastic(centre) => {
                Ok(OwnedValues::copy_all(centre.read()?)?.into_iter().enumerate().collect())
            }
            Mode::Stored(stored) => {
                let lags = |&at: &usize| {
                    stored.is_async || self.trained[at].entry.sparsity == Sparsity::Weights
                };
                let pulls = (0..self.trained.len())
                    .filter(lags)
                    .map(|at| Ok((at, stored.stored_tensors[at].pull()?)));
                let pulls = pulls.collect::<Result<Vec<_>>>()?;
                pulls.into_iter().map(|(at, pull)| Ok((at, pull.into_values()?))).collect()
            }
        }
    }

    /// Waits until all ranks have called it, serving them meanwhile, and gives every rank the trained
    /// model: the [centre](Self::with_centre), with rank 0's buffers. Training may go on from there.
    ///
    /// Call it after the last epoch. A synchronous trainer without a centre or sparse weights does
    /// not need it.
    pub fn finish_training(&mut self) -> Result<()> {
        self.prepare_for("finish_training")?;
        if self.mode.is_async() {
            let sent = self.flush(&mut Self::apply_if_built_in).and_then(|()| self.pour());
            sent.map_err(|cause| self.end_job(cause))?;
        }
        self.keep_step(&mut Self::apply_if_built_in)?;
        self.adopt_centre().map_err(|cause| self.end_job(cause))
    }

    fn adopt_centre(&mut self) -> Result<()> {
        if !self.mode.is_async() {
            self.pour()?;
        }
        let values = self.read_centre()?;
        let mut batch = self.bps.batch();
        self.buffers.submit(&mut batch, &mut self.model)?;
        batch.run()?;
        // No rank may train on while another has yet to read the centre.
        self.bps.barrier()?;
        if let Mode::Elastic(centre) = &mut self.mode {
            centre.start_from(
                values.iter().map(|(_, values)| values.copy()).collect::<Result<_>>()?,
            )?;
        }
        for (at, values) in values {
            self.trained[at].set_wide(&mut self.model, values)?;
        }
        self.buffers.adopt(&mut self.model)
    }

    /// The start of a step of EASGD that exchanges: pushes this rank's moves, and returns them.
    pub(super) fn pull_towards_centre(&mut self) -> Result<Vec<OwnedValues>> {
        if !self.is_exchange_due(false) {
            return Ok(Vec::new());
        }
        self.call_exchange()?;
        let Mode::Elastic(centre) = &mut self.mode else { return Ok(Vec::new()) };
        let (alpha, mut moves) = (centre.alpha, Vec::new());
        for (trained, centre) in self.trained.iter().zip(centre.read()?) {
            let (mut moved, lead) =
                (trained.wide(&mut self.model)?, self.groups[trained.group].lead);
            if let Some(velocity) =
                (lead > 0.0).then(|| trained.slot.part("momentum")).transpose()?.flatten()
            {
                combine(&mut moved, velocity.as_values().as_bytes(), |ahead, velocity| {
                    ahead - lead * velocity
                });
            }
            combine(&mut moved, centre.bytes(), |weight, centre| alpha * (weight - centre));
            moves.push(moved);
        }
        centre.send(Some(OwnedValues::copy_all(&moves)?)).map(|()| moves)
    }

    /// The end of a step that has been counted, with what its start returned.
    pub(super) fn end_elastic_step(&mut self, moves: Vec<OwnedValues>) -> Result<()> {
        for (trained, moved) in self.trained.iter_mut().zip(moves) {
            let mut weights = trained.wide(&mut self.model)?;
            combine(&mut weights, moved.bytes(), |weight, moved| weight - moved);
            trained.set_wide(&mut self.model, weights)?;
        }
        // The next gradient is to be taken at the centre, so Downpour cannot wait for the next step.
        if self.is_exchange_due(true) {
            self.call_exchange()?;
            self.pour()?;
        }
        Ok(())
    }

    fn is_exchange_due(&self, is_downpour: bool) -> bool {
        matches!(&self.mode, Mode::Elastic(centre)
            if centre.is_downpour() == is_downpour && self.steps.is_multiple_of(centre.settings.period))
    }

    /// Synchronous ranks that have run out of batches must hear that there is an exchange.
    fn call_exchange(&mut self) -> Result<()> {
        if self.mode.is_async() {
            return Ok(());
        }
        self.confer(Standing::Stepping)?;
        self.check_shares()
    }

    /// Takes part, with no move of its own, in an exchange that the other ranks have called. It does
    /// nothing if they have all run out of batches too.
    pub(super) fn sit_out_exchange(&mut self) -> Result<()> {
        if !self.mode.is_async() {
            self.check_shares()?;
        }
        match &mut self.mode {
            Mode::Elastic(centre) if self.control.standing() == Standing::Stepping => {
                centre.send(None)
            }
            _ => Ok(()),
        }
    }

    /// Synchronous elastic ranks that have all run out go on from one count. Their last batches may
    /// bring an exchange, so if any has some, all take that step.
    pub(super) fn level_out(&mut self, apply: Apply<'_, M>) -> Result<()> {
        if !matches!(self.mode, Mode::Elastic(_)) || self.mode.is_async() {
            return Ok(());
        }
        self.steps = self.control.steps().1 as u64;
        let mut batches = self.pending.batches as i64;
        self.bps.push_pull("batches left", &mut batches, Op::Max)?;
        if batches > 0 { self.step_alone(apply).map(drop) } else { Ok(()) }
    }

    /// Returns once the centre has all of this rank's moves.
    pub(super) fn wait_for_centre(&mut self) -> Result<()> {
        if let Mode::Elastic(centre) = &mut self.mode { centre.wait() } else { Ok(()) }
    }

    /// Downpour's exchange. Any other trainer does nothing.
    fn pour(&mut self) -> Result<()> {
        let Mode::Elastic(centre) = &mut self.mode else { return Ok(()) };
        if !centre.is_downpour() {
            return Ok(());
        }
        let mut moves = Vec::new();
        for (trained, anchor) in self.trained.iter().zip(&centre.anchors) {
            let mut moved = trained.wide(&mut self.model)?;
            combine(&mut moved, anchor.bytes(), |weight, anchor| weight - anchor);
            moves.push(moved);
        }
        centre.send(Some(moves))?;
        centre.wait()?;
        centre.anchors = OwnedValues::copy_all(&centre.known)?;
        let mut pairs = self.trained.iter_mut().zip(&centre.known);
        pairs.try_for_each(|(trained, centre)| trained.set_wide(&mut self.model, centre.copy()?))
    }
}
