//! A rank's handle to one tensor that the owners store.

use std::sync::{Arc, OnceLock};

use super::pending::PendingRequest;
use super::request::{PushOptions, RequestBuffers, StoreRequest, ValueBuffer};
use super::row_packets::{ChunkOwners, PreparedRows, RowPull, RowPush};
use super::rows::Rows;
use super::surviving::{Gradient, HeldValue, Push, Read, SurvivingRequests};
use crate::compute::optim::{Optimizer, Rates};
use crate::plan::{Action, Rule};
use crate::runtime::{CompressionOptions, Residuals, ResidualsGuard};
use crate::store::{StoredPiece, UpdateConfig, UpdateKind};
use crate::tensor::values::{Layout, OwnedValues};
use crate::{Batch, Compression, Error, Memory, OnLoss, Op, Reduction, Result, Runtime, lock};

/// How the owners combine the ranks' pushes before they update a tensor. Except with
/// `Asynchronous`, one push from each rank makes a *round*, and a push of the whole tensor brings
/// back the updated tensor.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Aggregation {
    /// The sum of all ranks' pushes. The update is skipped unless every rank has data.
    SumOfAll,
    /// The sum over the ranks that have data.
    Sum,
    /// The weighted average over the ranks that have data.
    Average,
    /// Each push is applied by itself, when it arrives.
    Asynchronous,
}

/// A tensor whose chunks the owners store and update. One rank's requests on it take effect in the
/// order in which they were started.
pub(crate) struct StoredTensor {
    bps: Runtime,
    name: String,
    pub layout: Layout,
    aggregation: Aggregation,
    /// Counts the resets of the optimizer's state. The owners clear that state whenever this number
    /// changes.
    generation: u64,
    rates: Rates,
    /// The optimizer, `generation` and `rates`, encoded to travel with each push.
    update_config: Arc<UpdateConfig>,
    /// Which owner has each chunk. This index is built only at the first push or pull of sparse
    /// rows, since building it takes a pass over all chunks.
    owners: OnceLock<ChunkOwners>,
    compression: Compression,
    residuals: ResidualsGuard,
    /// In a job that survives losses, this rank's part of the tensor, and what carries out its requests.
    surviving: Option<(HeldValue, Box<dyn SurvivingRequests>)>,
}

impl StoredTensor {
    /// Starts to store rank 0's `value` at the owners, and returns the handle to it and the request
    /// under way. That request also brings the value to every rank. All ranks must call this.
    /// Without an optimizer, an update replaces the tensor.
    ///
    /// If the tensor [survives losses](Self::survives_losses), this sends nothing, and the request has this
    /// rank's own value. The ranks must then [`share`](Self::share) that.
    pub fn create(
        bps: &Runtime,
        name: String,
        value: impl Into<ValueBuffer>,
        optimizer: Option<&Optimizer>,
        aggregation: Aggregation,
    ) -> Result<(Self, PendingRequest)> {
        let value = value.into();
        let rates = Rates { learning_rate: 0.0, gradient_scale: 1.0 };
        let survives = bps.on_loss() != OnLoss::Stop && !bps.is_group();
        let mut tensor = Self {
            surviving: survives.then(|| HeldValue::new(bps, &name, value.layout(), aggregation)),
            bps: bps.clone(),
            residuals: bps.guard_residuals(&name)?,
            name,
            layout: value.layout(),
            aggregation,
            generation: 0,
            rates,
            update_config: UpdateConfig::new(None, UpdateKind::Update { generation: 0, rates }),
            owners: OnceLock::new(),
            compression: Compression::none(),
        };
        // The request that stores the initial value does not carry the optimizer. Ranks that
        // disagree on the optimizer find out at their first push.
        let load = match survives {
            true => PendingRequest::ended(value.into()),
            false => tensor.load_piece(StoredPiece::Value, 0, value)?,
        };
        tensor.set_optimizer(optimizer.cloned());
        Ok((tensor, load))
    }

    /// Like [`create`](Self::create), but the owners add each push to the stored tensor.
    pub fn create_accumulator(
        bps: &Runtime,
        name: String,
        value: OwnedValues,
        aggregation: Aggregation,
    ) -> Result<(Self, PendingRequest)> {
        // "test" is MXNet's name for the optimizer that only adds the gradient to the value.
        Self::create(bps, name, value, Some(&Optimizer::mxnet("test", &[])?), aggregation)
    }

    pub fn runtime(&self) -> &Runtime {
        &self.bps
    }

    /// Whether the tensor outlives the job's views. Its requests must then work on buffers of their own in
    /// CPU memory, and not in a `Batch`.
    pub fn survives_losses(&self) -> bool {
        self.surviving.is_some()
    }

    /// Stores rank 0's first value of a tensor that survives losses, given this rank's `own` from `create`.
    /// Returns an ended request with that value. All ranks must call it, in a round of `view`.
    pub fn share(&self, view: &Runtime, own: &PendingRequest) -> Result<PendingRequest> {
        let mut value = OwnedValues::zeros(self.layout)?;
        if let RequestBuffers::Whole(own) = &*own.buffers()? {
            value.bytes_mut().copy_from_slice(own.bytes());
        }
        match &self.surviving {
            Some((held, _)) => held.share(view, value),
            None => Ok(PendingRequest::ended(RequestBuffers::Whole(value))),
        }
    }

    /// On a joiner, checks that the job has this tensor. Returns how many synchronous rounds it has had.
    pub fn rounds_before_joining(&self) -> Result<u64> {
        let Some((held, _)) = &self.surviving else { return Ok(0) };
        held.with_record(|record| Ok(record.holding()?.version.rounds))
    }

    /// Clears this rank's part of the optimizer's state, if the tensor survives losses. All ranks must call
    /// it in a round, once their pushes have ended. Other tensors need only `set_optimizer`.
    pub fn clear_held_state(&self) -> Result<()> {
        let Some((held, _)) = &self.surviving else { return Ok(()) };
        held.with_record(|record| {
            lock(&record.holding()?.chunks).clear_optimizer_state();
            Ok(())
        })
    }

    /// The fewest contributors that the `Outcome` of a push has, unless its update was skipped.
    pub fn contributors_needed(&self) -> usize {
        match self.surviving {
            _ if self.is_async() => 0,
            Some(_) => 1,
            None => self.bps.size(),
        }
    }

    /// The options for pushing a sum that this rank has made itself, and that has this `overflow` array.
    pub fn options_for_sum(&self, reduction: Reduction, overflow: Vec<f32>) -> Result<PushOptions> {
        if self.surviving.is_none() {
            return PushOptions::of_partial_sum(&self.bps, reduction, &overflow);
        }
        let mut options = PushOptions::from(reduction);
        options.kept_overflow = overflow;
        Ok(options)
    }

    pub fn is_async(&self) -> bool {
        self.aggregation == Aggregation::Asynchronous
    }

    pub fn optimizer(&self) -> Option<&Optimizer> {
        self.update_config.optimizer.as_ref()
    }

    pub fn rates(&self) -> Rates {
        self.rates
    }

    pub fn compression(&self) -> Compression {
        self.compression
    }

    /// Replaces the optimizer from the next push on. The new optimizer starts with its own learning
    /// rate and a fresh state.
    pub fn set_optimizer(&mut self, optimizer: Option<Optimizer>) {
        self.raise_generation();
        self.rates.learning_rate = optimizer.as_ref().map_or(0.0, Optimizer::learning_rate);
        self.encode_update_config(optimizer);
    }

    /// Makes the owners clear the optimizer's state at the next push, load or save, by raising the
    /// `generation` number that those requests carry.
    pub(super) fn reset_optimizer_state(&mut self) {
        self.raise_generation();
        self.encode_update_config(self.optimizer().cloned());
    }

    /// A tensor that survives losses stays in generation 0, since a joiner could not know a later number.
    fn raise_generation(&mut self) {
        self.generation += u64::from(self.surviving.is_none());
    }

    pub fn set_rates(&mut self, rates: Rates) {
        if std::mem::replace(&mut self.rates, rates) != rates {
            self.encode_update_config(self.optimizer().cloned());
        }
    }

    /// Sets the compression of pushes of the whole tensor. A change drops the error-feedback
    /// residuals.
    pub fn set_compression(&mut self, compression: Compression) {
        if std::mem::replace(&mut self.compression, compression) != compression {
            self.residuals.forget();
            // Each later view has residuals of its own.
            if self.survives_losses()
                && let Ok(guard) =
                    self.bps.current_view().and_then(|view| view.guard_residuals(&self.name))
            {
                guard.forget();
            }
        }
    }

    /// Sets the compression of a tensor that has not been pushed yet, and so has no residuals to
    /// drop.
    pub fn with_compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    fn encode_update_config(&mut self, optimizer: Option<Optimizer>) {
        let kind = UpdateKind::Update { generation: self.generation, rates: self.rates };
        self.update_config = UpdateConfig::new(optimizer, kind);
    }

    /// Gives access, for checkpoints, to the residuals and the momentum that the tensor's
    /// compression keeps between pushes. Returns `None` if no compression applies, or if the tensor survives
    /// losses, since the residuals then end with their view.
    pub fn residuals(&self) -> Option<Residuals<'_>> {
        if self.survives_losses() {
            return None;
        }
        let rule = Rule::Store { action: self.push_pull_action(), check: 0 };
        let has_optimizer = self.optimizer().is_some();
        self.bps.residuals(&self.name, self.layout, rule, self.push_codec(), has_optimizer)
    }

    /// Starts a push of the whole tensor. Unless the tensor is asynchronous, the request ends with
    /// the updated tensor in `values`.
    pub fn push(
        &self,
        values: impl Into<ValueBuffer>,
        options: PushOptions,
    ) -> Result<PendingRequest> {
        let action = if self.is_async() { Action::Push } else { self.push_pull_action() };
        self.push_whole(action, values.into(), options)
    }

    /// Starts a push that always ends with the updated tensor in `values`.
    pub fn push_pull(
        &self,
        values: impl Into<ValueBuffer>,
        options: PushOptions,
    ) -> Result<PendingRequest> {
        self.push_whole(self.push_pull_action(), values.into(), options)
    }

    fn push_whole(
        &self,
        action: Action,
        values: ValueBuffer,
        options: PushOptions,
    ) -> Result<PendingRequest> {
        let Some((_, surviving)) = &self.surviving else {
            return self.push_request(action, options).start(&self.bps, values.into());
        };
        let gradient = Gradient::Whole(values.into_host()?, options.kept_overflow);
        let reduction = options.reduction.codec(self.push_codec());
        surviving.push(Push { pulls: action != Action::Push, ..self.push_of(gradient, reduction) })
    }

    fn push_of(&self, gradient: Gradient, reduction: Reduction) -> Push {
        Push { gradient, reduction, update_config: self.update_config.clone(), pulls: false }
    }

    /// Adds a [`push_pull`](Self::push_pull) to a batch. The updated tensor goes to `destination`.
    /// It pushes `source` if there is one, and otherwise what is in `destination`. With a `source`,
    /// `destination` must be CPU memory of the same length.
    pub fn push_pull_in<'a>(
        &self,
        batch: &mut Batch<'a>,
        options: PushOptions,
        source: Option<&'a [u8]>,
        destination: Result<Memory<'a>>,
    ) -> Result<()> {
        self.push_request(self.push_pull_action(), options).add_to(batch, source, destination)
    }

    /// Starts to fetch the tensor. The other ranks take no part.
    pub fn pull(&self) -> Result<PendingRequest> {
        self.pull_into(OwnedValues::zeros(self.layout)?, 0)
    }

    /// Starts to fetch the tensor into `buffer`, which has its length and dtype. The other ranks
    /// take no part.
    pub fn pull_into(&self, buffer: OwnedValues, priority: i32) -> Result<PendingRequest> {
        if let Some((_, surviving)) = &self.surviving {
            return surviving.read(Read::Piece(StoredPiece::Value, self.layout), priority);
        }
        let request = self.pull_request(Action::Pull, Op::Sum.priority(priority).without_data());
        request.start(&self.bps, RequestBuffers::Whole(buffer))
    }

    /// Adds a [`pull`](Self::pull) to a batch.
    pub fn pull_in<'a>(
        &self,
        batch: &mut Batch<'a>,
        priority: i32,
        destination: Result<Memory<'a>>,
    ) -> Result<()> {
        let request = self.pull_request(Action::Pull, Op::Sum.priority(priority).without_data());
        request.add_to(batch, None, destination)
    }

    /// Starts to fetch the tensor as a collective. All ranks must call it.
    pub fn pull_together(&self) -> Result<PendingRequest> {
        self.read_piece(StoredPiece::Value, self.layout)
    }

    /// Readies `rows`, whose `values` lie end to end, for [`push_rows`](Self::push_rows). It sends
    /// nothing. The request that created the tensor must have ended.
    pub fn prepare_rows(&self, rows: &Rows, values: &OwnedValues) -> Result<RowPush> {
        if self.survives_losses() {
            // A synchronous tensor is then one chunk, and one message has all the rows.
            let longest = self.layout.len.max(values.bytes().len() + 16 * (rows.ids.len() + 1));
            if !self.is_async() && u32::try_from(longest).is_err() {
                return Err(Error::input(
                    "has over 4 GiB of rows, or rows of a value with over 2^32 elements, which is too much \
                     in a job that survives losses; use several keys",
                ));
            }
            return Ok(RowPush(PreparedRows::Unpacked(rows.clone(), values.copy()?)));
        }
        let (buffers, _) = self.owners().pack(rows, Some(values.as_values()))?;
        Ok(RowPush(PreparedRows::Packets(buffers)))
    }

    /// Starts a push of rows. Unless the tensor is asynchronous, the owners apply the rows once
    /// every rank has pushed its own.
    pub fn push_rows(&self, rows: RowPush, priority: i32) -> Result<PendingRequest> {
        let reduction = Op::Sum.priority(priority);
        let packets = match rows.0 {
            PreparedRows::Packets(packets) => packets,
            PreparedRows::Unpacked(rows, values) => {
                let (_, surviving) = self.surviving.as_ref().expect("only its rows are not packed");
                return surviving.push(self.push_of(Gradient::Rows(rows, values), reduction));
            }
        };
        if self.is_async() {
            return self
                .update_request(Action::PushRows, reduction.into())
                .start(&self.bps, packets);
        }
        self.update_request(Action::Deposit, reduction.into()).start(&self.bps, packets)?;
        self.update_request(Action::Meet, reduction.into()).start(&self.bps, RequestBuffers::NONE)
    }

    /// Starts a request that takes the place of this rank's synchronous push of sparse rows, and
    /// cancels that update. No rank's rows are applied, and every rank's `Outcome` shows fewer
    /// contributors than there are ranks.
    pub fn cancel_round_of_rows(&self) -> Result<PendingRequest> {
        if let Some((_, surviving)) = &self.surviving {
            let none = Gradient::Rows(Rows::new(Vec::new(), 1, self.layout)?, OwnedValues::EMPTY);
            return surviving.push(self.push_of(none, Op::Sum.without_data()));
        }
        let request = self.update_request(Action::Meet, Op::Sum.without_data().into());
        request.start(&self.bps, RequestBuffers::NONE)
    }

    /// Starts to fetch some rows. The request that created the tensor must have ended.
    pub fn pull_rows(&self, rows: Rows, priority: i32) -> Result<RowPull> {
        let (request, ranges) = match &self.surviving {
            Some((_, surviving)) => {
                (surviving.read(Read::Rows(rows.clone()), priority)?, Vec::new())
            }
            None => {
                let (buffers, ranges) = self.owners().pack(&rows, None)?;
                let request = self.pull_request(Action::PullRows, Op::Sum.priority(priority));
                (request.start(&self.bps, buffers)?, ranges)
            }
        };
        Ok(RowPull { request: request.into(), layout: rows.layout(self.layout), rows, ranges })
    }

    fn owners(&self) -> &ChunkOwners {
        self.owners.get_or_init(|| {
            let entry = self.bps.name_entry(&self.name).ok();
            let position = entry.and_then(|entry| Some(entry.declaration.get()?.position));
            ChunkOwners::new(self.layout, position.expect("the tensor is stored"), self.bps.view())
        })
    }

    fn push_pull_action(&self) -> Action {
        match self.aggregation {
            Aggregation::SumOfAll => Action::Round,
            Aggregation::Sum => Action::Sum,
            Aggregation::Average => Action::Average,
            Aggregation::Asynchronous => Action::PushPull,
        }
    }

    fn push_codec(&self) -> CompressionOptions {
        // Integers cannot be compressed, so `KVStore` refuses such a push. It then sends a push
        // without data in its place, which must not ask for compression.
        if !self.layout.dtype.is_float() {
            return CompressionOptions::NONE;
        }
        CompressionOptions {
            compression: self.compression,
            is_of_store: true,
            step_size: self.optimizer().map(|optimizer| optimizer.step_size(self.rates)),
        }
    }

    /// A request that pushes the whole tensor, with the tensor's compression.
    fn push_request(&self, action: Action, mut options: PushOptions) -> StoreRequest<'_> {
        options.reduction = options.reduction.codec(self.push_codec());
        self.update_request(action, options)
    }

    /// A request that carries the update config: the optimizer, the learning rate and the gradient
    /// scale.
    fn update_request(&self, action: Action, options: PushOptions) -> StoreRequest<'_> {
        let update_config = Some(self.update_config.clone());
        StoreRequest { update_config, ..StoreRequest::new(&self.name, action, options) }
    }

    fn pull_request(&self, action: Action, reduction: Reduction) -> StoreRequest<'_> {
        StoreRequest::new(&self.name, action, reduction.into())
    }

    /// Starts to replace one array that the owners store, such as the tensor or an optimizer's
    /// moment, by rank 0's `values`. `updates` is the number of updates that the optimizer has
    /// made. All ranks must call it, and with the same `values` if the tensor survives losses.
    pub(super) fn load_piece(
        &self,
        piece: StoredPiece,
        updates: i64,
        values: impl Into<ValueBuffer>,
    ) -> Result<PendingRequest> {
        if let Some((held, _)) = &self.surviving {
            let values = values.into().into_host()?;
            held.with_record(|record| record.load(piece, updates, values.bytes()))?;
            return Ok(PendingRequest::ended(RequestBuffers::NONE));
        }
        let request = self.transfer_request(Action::Load, piece, updates, Op::Sum.into());
        request.start(&self.bps, RequestBuffers::from(values.into()))
    }

    /// Starts to fetch the tensor, or the part of its optimizer's state, that `piece` names. All
    /// ranks must call it.
    pub(super) fn read_piece(&self, piece: StoredPiece, layout: Layout) -> Result<PendingRequest> {
        if let Some((_, surviving)) = &self.surviving {
            return surviving.read(Read::Piece(piece, layout), 0);
        }
        let request = self.transfer_request(Action::Save, piece, 0, Op::Sum.without_data());
        request.start(&self.bps, RequestBuffers::Whole(OwnedValues::zeros(layout)?))
    }

    fn transfer_request(
        &self,
        action: Action,
        piece: StoredPiece,
        updates: i64,
        reduction: Reduction,
    ) -> StoreRequest<'_> {
        let kind = UpdateKind::Transfer { generation: self.generation, piece, updates };
        let update_config = Some(UpdateConfig::new(None, kind));
        StoreRequest { update_config, ..StoreRequest::new(&self.name, action, reduction.into()) }
    }
}
