//! A rank's handle to one value that the owners keep. Stores and trainers are both made of these.

use std::sync::Arc;

use super::rows::{self, Owners, Places, Rows};
use super::{PendingRequest, RequestBuffers, StoreRequest};
use crate::compute::optim::{Optimizer, Rates};
use crate::plan::{Action, Rule};
use crate::runtime::{Coding, Residuals, ResidualsGuard};
use crate::store::{Plane, UpdateConfig, UpdateKind};
use crate::tensor::values::{Layout, OwnedValues, Values};
use crate::{Compression, Op, Reduction, Result, Runtime};

pub(crate) struct StoredTensor {
    bps: Runtime,
    name: String,
    pub layout: Layout,
    generation: u64,
    rates: Rates,
    /// Those of an update.
    update_config: Arc<UpdateConfig>,
    /// Found when rows first need them.
    owners: Option<Owners>,
    /// Of whole pushes.
    pub compression: Compression,
    pub lease: ResidualsGuard,
}

/// A pull of rows that is under way.
pub(crate) struct RowPull {
    pub pending_request: Arc<PendingRequest>,
    pub rows: Rows,
    pub layout: Layout,
    places: Places,
}

impl RowPull {
    /// Waits, and returns the rows end to end.
    pub fn values(&self) -> Result<OwnedValues> {
        rows::unpack(&*self.pending_request.request_buffers()?, &self.places, self.layout)
    }
}

impl StoredTensor {
    /// Starts to give the owners rank 0's `value`, which the errand also brings to every rank. All
    /// ranks must call it.
    pub fn new(
        bps: &Runtime,
        name: String,
        value: OwnedValues,
        optimizer: Option<&Optimizer>,
    ) -> Result<(Self, PendingRequest)> {
        let rates = Rates { learning_rate: 0.0, gradient_scale: 1.0 };
        let update_config = UpdateConfig::new(None, UpdateKind::Update { generation: 0, rates });
        let (bps, layout) = (bps.clone(), value.layout());
        let (compression, lease) = (Compression::none(), bps.lease(&name)?);
        let mut stored_tensor = Self {
            bps,
            name,
            layout,
            generation: 0,
            rates,
            update_config,
            owners: None,
            compression,
            lease,
        };
        // Ranks that disagree about the optimizer are told so by their first push.
        let pending_request = stored_tensor.transfer(Action::Load, Plane::Value, 0, value)?;
        stored_tensor.set_optimizer(optimizer.cloned());
        Ok((stored_tensor, pending_request))
    }

    pub fn runtime(&self) -> &Runtime {
        &self.bps
    }

    pub fn optimizer(&self) -> Option<&Optimizer> {
        self.update_config.optimizer.as_ref()
    }

    pub fn rates(&self) -> Rates {
        self.rates
    }

    /// From the next push on, with its own learning rate and a fresh state.
    pub fn set_optimizer(&mut self, optimizer: Option<Optimizer>) {
        self.generation += 1;
        self.rates.learning_rate = optimizer.as_ref().map_or(0.0, Optimizer::learning_rate);
        self.set_terms(optimizer);
    }

    pub fn set_rates(&mut self, rates: Rates) {
        if std::mem::replace(&mut self.rates, rates) != rates {
            self.set_terms(self.optimizer().cloned());
        }
    }

    fn set_terms(&mut self, optimizer: Option<Optimizer>) {
        let (generation, rates) = (self.generation, self.rates);
        self.update_config = UpdateConfig::new(optimizer, UpdateKind::Update { generation, rates });
    }

    fn coding(&self, action: Action) -> Coding {
        use Action::*;
        // A push of integers is refused, and what stands in for it needs no codec.
        match matches!(action, Round | Sum | Average | Push | PushPull)
            && self.layout.dtype.is_float()
        {
            true => Coding {
                compression: self.compression,
                is_of_store: true,
                step_size: self.optimizer().map(|optimizer| optimizer.step_size(self.rates)),
            },
            false => Coding::NONE,
        }
    }

    /// What compression keeps of the pushes, which are of this `action`.
    pub fn residuals(&self, action: Action) -> Option<Residuals<'_>> {
        let pushes = (&self.name[..], self.layout, Rule::Store { action, check: 0 });
        self.bps.residuals(pushes, self.coding(action), self.optimizer().is_some())
    }

    /// For any action but a load or a save.
    pub fn order(&self, action: Action, how: Reduction) -> StoreRequest<'_> {
        let is_read = matches!(action, Action::Pull | Action::PullRows);
        let how = if action == Action::Pull { how.without_data() } else { how };
        let how = how.coding(self.coding(action));
        let update_config = (!is_read).then(|| self.update_config.clone());
        StoreRequest { name: &self.name, action, update_config, how, overflow: None }
    }

    /// `values` has the shelf's layout, and gets the answer.
    pub fn send(
        &self,
        action: Action,
        how: Reduction,
        values: OwnedValues,
    ) -> Result<PendingRequest> {
        self.bps.send(self.order(action, how), RequestBuffers::Whole(values))
    }

    /// Starts to fetch the value, with no part for the other ranks.
    pub fn pull(&self) -> Result<PendingRequest> {
        self.send(Action::Pull, Op::Sum.into(), OwnedValues::zeros(self.layout)?)
    }

    /// Starts to fetch the value. All ranks must call it.
    pub fn fetch_together(&self) -> Result<PendingRequest> {
        self.transfer(Action::Save, Plane::Value, 0, OwnedValues::zeros(self.layout)?)
    }

    fn pack(
        &mut self,
        rows: &Rows,
        values: Option<Values<'_>>,
    ) -> Result<(RequestBuffers, Places)> {
        let find = || {
            let position = self.bps.position(&self.name).expect("the value has been loaded");
            Owners::new(self.layout, position, self.bps.view())
        };
        self.owners.get_or_insert_with(find).pack(rows, values)
    }

    /// For `push_rows`. The value must have been loaded.
    pub fn pack_rows(&mut self, rows: &Rows, values: &OwnedValues) -> Result<RequestBuffers> {
        Ok(self.pack(rows, Some(values.as_values()))?.0)
    }

    /// A push of rows by this rank alone.
    pub fn push_rows(&self, rows: RequestBuffers, priority: i32) -> Result<PendingRequest> {
        self.bps.send(self.order(Action::PushRows, Op::Sum.priority(priority)), rows)
    }

    /// This rank's part in a round of rows. With `None` no rank's rows are applied, and the outcome
    /// has fewer contributors than there are ranks.
    pub fn join_round_of_rows(
        &self,
        rows: Option<RequestBuffers>,
        priority: i32,
    ) -> Result<PendingRequest> {
        let mut how = Op::Sum.priority(priority);
        match rows {
            Some(rows) => drop(self.bps.send(self.order(Action::Deposit, how), rows)?),
            None => how = how.without_data(),
        }
        self.bps.send(self.order(Action::Meet, how), RequestBuffers::NONE)
    }

    /// The value must have been loaded.
    pub fn pull_rows(&mut self, rows: Rows, priority: i32) -> Result<RowPull> {
        let (request_buffers, places) = self.pack(&rows, None)?;
        let pending_request = self
            .bps
            .send(self.order(Action::PullRows, Op::Sum.priority(priority)), request_buffers)?;
        Ok(RowPull {
            pending_request: pending_request.into(),
            layout: rows.layout(self.layout),
            rows,
            places,
        })
    }

    fn transfer(
        &self,
        action: Action,
        plane: Plane,
        updates: i64,
        values: OwnedValues,
    ) -> Result<PendingRequest> {
        let clause = UpdateKind::Transfer { generation: self.generation, plane, updates };
        let how = if action == Action::Load { Op::Sum.into() } else { Op::Sum.without_data() };
        let update_config = Some(UpdateConfig::new(None, clause));
        let order = StoreRequest { name: &self.name, action, update_config, how, overflow: None };
        self.bps.send(order, RequestBuffers::Whole(values))
    }

    /// Each part of the optimizer's state, with its layout and the planes that it consists of.
    fn parts(&self) -> Vec<(&'static str, Layout, Vec<Plane>)> {
        let parts = self.optimizer().into_iter().flat_map(|optimizer| optimizer.parts(self.layout));
        let halves = || 0..=u8::from(self.layout.dtype.is_narrow());
        let with_planes = |(index, (name, layout))| match name {
            "updates" => (name, layout, vec![Plane::Updates]),
            "master" => (name, layout, halves().map(|half| Plane::Master { half }).collect()),
            _ => (name, layout, halves().map(|half| Plane::Moment { index, half }).collect()),
        };
        (0..).zip(parts).map(with_planes).collect()
    }

    /// The optimizer's state, in the order of [`Optimizer::parts`]. All ranks must call it.
    pub fn read_state(&self) -> Result<Vec<(&'static str, OwnedValues)>> {
        let fetch = |plane, layout| {
            self.transfer(Action::Save, plane, 0, OwnedValues::zeros(layout)?)?.into_values()
        };
        let read = |(name, layout, planes): (_, Layout, Vec<Plane>)| {
            if let [whole] = planes[..] {
                return Ok((name, fetch(whole, layout)?));
            }
            let mut wide = OwnedValues::zeros(layout)?;
            for (half, plane) in planes.into_iter().enumerate() {
                let places = wide.bytes_mut().chunks_mut(2).skip(half).step_by(2);
                let fetched = fetch(plane, self.layout)?;
                places
                    .zip(fetched.bytes().chunks(2))
                    .for_each(|(to, from)| to.copy_from_slice(from));
            }
            Ok((name, wide))
        };
        self.parts().into_iter().map(read).collect()
    }

    /// Replaces the value, and the state as `read_state` gives it or else by a fresh one, with rank
    /// 0's. All ranks must call it.
    pub fn restore(&mut self, value: OwnedValues, state: Vec<OwnedValues>) -> Result<()> {
        self.generation += 1;
        self.set_terms(self.optimizer().cloned());
        let mut parts: Vec<_> = self.parts().into_iter().zip(state).collect();
        let count = parts.extract_if(.., |((name, ..), _)| *name == "updates").next();
        let updates = count.map_or(0, |(_, count)| bytemuck::pod_read_unaligned(count.bytes()));
        if let Some((_, master)) = parts.iter_mut().find(|((name, ..), _)| *name == "master") {
            *master = value.copy()?.widened(Some(master.as_values()))?;
        }
        let load = |plane, values| self.transfer(Action::Load, plane, updates, values)?.wait();
        load(Plane::Value, value)?;
        for ((_, _, planes), values) in parts {
            if let [whole] = planes[..] {
                load(whole, values)?;
                continue;
            }
            for (half, plane) in planes.into_iter().enumerate() {
                let mut narrow = OwnedValues::zeros(self.layout)?;
                let halves = values.bytes().chunks(2).skip(half).step_by(2);
                narrow
                    .bytes_mut()
                    .chunks_mut(2)
                    .zip(halves)
                    .for_each(|(to, from)| to.copy_from_slice(from));
                load(plane, narrow)?;
            }
        }
        Ok(())
    }
}
