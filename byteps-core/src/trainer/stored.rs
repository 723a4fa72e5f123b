//! Training with the optimizer on a store: gradients go to the owners, and weights come back.

use super::control::Standing;
use super::exchange::Outlook;
use super::replica::Sparsity;
use super::slot::Slot;
use super::{DistributedTrainer, Mode, Model, Step};
use crate::compute::optim::Rates;
use crate::log::Text;
use crate::plan::Action;
use crate::store_client::PendingRequest;
use crate::store_client::rows::Rows;
use crate::store_client::{Clock, StoredTensor};
use crate::{Error, Op, Result, Tensor};

pub(super) struct Stored {
    /// One for each trained tensor.
    pub stored_tensors: Vec<StoredTensor>,
    pub is_async: bool,
    /// Whether a synchronous store is given the sum of the gradients, and not their average.
    pub sums: bool,
    pub clock: Option<Clock>,
}

impl Stored {
    /// That of a whole gradient.
    pub fn action(&self) -> Action {
        match (self.is_async, self.sums) {
            (true, _) => Action::PushPull,
            (false, true) => Action::Sum,
            (false, false) => Action::Average,
        }
    }

    /// Starts to fetch a tensor's values. On a synchronous store all ranks must.
    pub fn fetch(&self, at: usize) -> Result<PendingRequest> {
        if self.is_async {
            self.stored_tensors[at].pull()
        } else {
            self.stored_tensors[at].fetch_together()
        }
    }
}

impl<M: Model> DistributedTrainer<M> {
    /// Whether the store applies the optimizer; see
    /// [`TrainerBuilder::update_on_kvstore`](super::TrainerBuilder::update_on_kvstore).
    pub fn update_on_kvstore(&self) -> bool {
        matches!(self.mode, Mode::Stored(_))
    }

    /// Fetches some rows of a parameter with [sparse weights](super::TrainerBuilder::sparse_weights)
    /// from the store. Call it before the forward pass reads them. Other ranks need not call it.
    pub fn pull_rows(&mut self, name: &str, rows: &[usize]) -> Result<()> {
        self.check_running()?;
        let is_sparse = |&at: &usize| self.trained[at].entry.sparsity == Sparsity::Weights;
        let (Some(at), Mode::Stored(stored)) =
            (self.position(name).filter(is_sparse), &mut self.mode)
        else {
            let name = Text(name);
            return Err(Error::input(format_args!(
                "{} has no sparse weights '{name}'",
                self.label
            )));
        };
        let (entry, stored_tensor) = (&self.trained[at].entry, &mut stored.stored_tensors[at]);
        let rows =
            Rows::new(rows.into(), entry.row_len(), stored_tensor.layout).map_err(|cause| {
                Error::input(format_args!("pull_rows of '{}' {cause}", entry.name()))
            })?;
        let fetch = || {
            let pull = stored_tensor.pull_rows(rows, 0)?;
            let (values, size) = (pull.values()?, entry.parameter.dtype().size());
            let fill = |all: &mut [u8]| {
                let rows = pull.rows.bytes(size).zip(values.bytes().chunks(entry.row_len() * size));
                rows.for_each(|(place, row)| all[place].copy_from_slice(row));
            };
            if !entry.is_on_device() {
                return entry.visit_values(&mut self.model, fill);
            }
            let mut all = entry.read(&mut self.model)?;
            fill(all.bytes_mut());
            entry.write(&mut self.model, all.as_values())
        };
        fetch().map_err(|cause| self.end_job(cause))
    }

    pub(super) fn with_clock(&self, work: impl FnOnce(&Clock) -> Result<()>) -> Result<()> {
        match &self.mode {
            Mode::Stored(Stored { clock: Some(clock), .. }) => work(clock),
            _ => Ok(()),
        }
    }

    /// The round on a synchronous store. What the owners have applied cannot be taken back, so the
    /// ranks first settle the rates, and whether to step at all.
    pub(super) fn step_on_store(&mut self, standing: Standing) -> Result<Step> {
        let samples = self.pack_own()?;
        let mut outlook = Outlook([samples, 0.0, 0.0]);
        let own = self.trained.iter_mut().filter(|trained| trained.has_average);
        let sums = Slot::receive_all(own.map(|trained| &mut trained.slot))?;
        for (trained, sum) in self.trained.iter().filter(|trained| trained.has_average).zip(sums) {
            outlook.add_gradient(sum, trained.squares_safe);
        }
        let mut present: Vec<u8> = self.trained.iter().map(|t| t.has_average.into()).collect();
        let status = (standing == Standing::Stepping).then(|| self.status(standing));
        let mut batch = self.bps.batch();
        self.control.join(&mut batch, status, &self.groups)?;
        batch.push_pull("present", &mut present, Op::Max)?;
        batch.push_pull("outlook", &mut outlook.0, Op::Sum)?;
        self.buffers.submit(&mut batch, &mut self.model)?;
        batch.run()?;
        self.check_steps()?;
        self.check_shares()?;
        self.adopt_rates(standing);

        let [total, gradients, doubtful] = outlook.0;
        if total == 0.0 {
            return self.buffers.adopt(&mut self.model).map(|()| Step::Empty);
        }
        if doubtful > 0.0 {
            self.steps += 1;
            return self.skip("some rank's gradient, or the sum that it would make,");
        }
        if gradients == 0.0 {
            self.warn_of_no_gradients();
        }
        self.trade_with_store([samples, total], Some(&present), 1.0)?;
        self.steps += 1;
        for (trained, present) in self.trained.iter_mut().zip(present) {
            trained.has_had_gradient |= present != 0;
        }
        self.note_applied_step();
        self.buffers.adopt(&mut self.model).map(|()| Step::Stored { samples: total as usize })
    }

    /// Pushes the packed gradients, which stand for `samples` of the `total`, and takes the new
    /// weights once all are here. For a synchronous store, `present` says which some rank has.
    pub(super) fn trade_with_store(
        &mut self,
        [samples, total]: [f64; 2],
        present: Option<&[u8]>,
        gradient_scale: f64,
    ) -> Result<()> {
        let Mode::Stored(stored) = &mut self.mode else { return Ok(()) };
        let (mut pushes, mut fetches, mut batch) = (Vec::new(), Vec::new(), self.bps.batch());
        let action = stored.action();
        for (at, trained) in self.trained.iter_mut().enumerate() {
            let (stored_tensor, has_data) = (&mut stored.stored_tensors[at], trained.has_average);
            stored_tensor.set_rates(Rates {
                learning_rate: self.groups[trained.group].rate,
                gradient_scale,
            });
            if trained.entry.sparsity == Sparsity::Dense {
                let action = if stored.is_async && !has_data { Action::Pull } else { action };
                batch.order(
                    stored_tensor.order(action, trained.how(samples, has_data)),
                    None,
                    trained.slot.memory(),
                )?;
                continue;
            }
            let scale = if stored.sums { 1.0 } else { samples / total };
            let gradient = has_data.then(|| trained.slot.read(scale)).transpose()?;
            let none = crate::Values::of_bytes(stored_tensor.layout.dtype, &[]);
            let gradient = gradient.as_ref().map_or(none, |gradient| gradient.as_values());
            let (rows, values) = Rows::not_zero(gradient, trained.entry.row_len())?;
            let packets = stored_tensor.pack_rows(&rows, &values)?;
            match present {
                None if has_data => {
                    pushes.push(stored_tensor.push_rows(packets, trained.priority)?)
                }
                Some(present) if present[at] != 0 => {
                    pushes.push(stored_tensor.join_round_of_rows(Some(packets), trained.priority)?);
                }
                _ => {}
            }
            if trained.entry.sparsity == Sparsity::Gradient {
                fetches.push((at, stored.fetch(at)?));
            }
        }
        let outcomes = batch.run()?;
        pushes.iter().try_for_each(|push| push.wait().map(drop))?;
        let fetched = fetches
            .into_iter()
            .map(|(at, pending_request)| Ok((at, pending_request.into_values()?)));
        let fetched = fetched.collect::<Result<Vec<_>>>()?;
        // If the model cannot be reached, find out before any of it has changed.
        self.trained.iter().try_for_each(|trained| trained.entry.check_values(&mut self.model))?;

        for (at, values) in fetched {
            self.trained[at].entry.write(&mut self.model, values.as_values())?;
        }
        let dense =
            self.trained.iter_mut().filter(|trained| trained.entry.sparsity == Sparsity::Dense);
        let mut changed = dense.zip(outcomes).filter(|(_, outcome)| outcome.contributors() > 0);
        changed.try_for_each(|(trained, _)| trained.slot.install(&trained.entry, &mut self.model))
    }
}
