//! One round of pushes to a tensor of which every rank has a copy.
//!
//! The ranks all-reduce whole gradients, in f32 for a 16-bit tensor. Sparse rows go from each rank to all
//! ranks, which then meet in an operation without data.

use std::sync::Arc;

use bytemuck::cast_slice_mut;

use super::{Gradient, Push};
use crate::compute::kernels::rescue_sums;
use crate::engine::NameEntry;
use crate::plan::Action;
use crate::runtime::{SurvivingValue, ValueName};
use crate::store::RowInbox;
use crate::store::packet::{self, Run};
use crate::store_client::pending::PendingRequest;
use crate::store_client::request::{PacketBuffers, RequestBuffers, StoreRequest, start_all_reduce};
use crate::store_client::rows::Rows;
use crate::tensor::values::{Layout, OwnedValues};
use crate::{Compression, DType, Op, Reduction, Result, Runtime, lock};

/// This rank's push, which it keeps until the round has ended.
pub(super) struct Round {
    /// The round's number, from 1.
    pub number: u64,
    pub push: Push,
    /// The round's operations, if they have been started in the present view.
    exchange: Option<Exchange>,
}

struct Exchange {
    /// An operation without data, which ends the job if the ranks' optimizers or rates differ.
    meeting: Arc<PendingRequest>,
    gradients: Gradients,
    ranks: usize,
}

/// Where the ranks' gradients arrive.
enum Gradients {
    Sum(Arc<PendingRequest>),
    Rows(RowInbox, Arc<NameEntry>),
}

impl Round {
    pub fn new(number: u64, push: Push) -> Self {
        Self { number, push, exchange: None }
    }

    /// Starts the round's operations in `view`.
    pub fn send(&mut self, view: &Runtime, name: &ValueName, layout: Layout) -> Result<()> {
        let Push { gradient, reduction, update_config, .. } = &self.push;
        let mut bps = name.namespace_in(view);
        let gradients = match gradient {
            Gradient::Whole(values, overflow) => {
                let sum = start_all_reduce(&bps, &name.name, widen(values, overflow)?, *reduction)?;
                // Under a name of its own, the meeting need not wait for the sum.
                bps = bps.namespace("rates");
                Gradients::Sum(sum.into())
            }
            Gradient::Rows(rows, values) => {
                send_to_all(&bps, name, &encode_rows(rows, values)?, layout, reduction.priority)?;
                Gradients::Rows(bps.node().shards.inbox.clone(), bps.name_entry(&name.name)?)
            }
        };
        let options = reduction.compression(Compression::none()).into();
        let meeting = StoreRequest {
            update_config: Some(update_config.clone()),
            ..StoreRequest::new(&name.name, Action::Meet, options)
        };
        let meeting = meeting.start(&bps, RequestBuffers::NONE)?.into();
        self.exchange = Some(Exchange { meeting, gradients, ranks: view.size() });
        Ok(())
    }

    /// Forgets the operations of a view that has ended.
    pub fn leave_view(&mut self) {
        self.exchange = None;
    }

    pub fn is_sent(&self) -> bool {
        self.exchange.is_some()
    }

    /// An operation of the round that is under way or has failed.
    pub fn unfinished(&self) -> Option<Arc<PendingRequest>> {
        let Exchange { meeting, gradients, .. } = self.exchange.as_ref()?;
        let sum = if let Gradients::Sum(sum) = gradients { Some(sum) } else { None };
        sum.into_iter().chain([meeting]).find(|one| !one.is_done() || one.wait().is_err()).cloned()
    }

    /// Updates this rank's copy with the gradients, which must have come. A round that `needs_all_ranks` is
    /// skipped unless each has sent data.
    pub fn apply(
        &self,
        view: &Runtime,
        value: &mut SurvivingValue,
        needs_all_ranks: bool,
    ) -> Result<()> {
        let Some(Exchange { meeting, gradients, ranks }) = &self.exchange else { return Ok(()) };
        let (holding, config) = (value.holding()?, &self.push.update_config);
        let is_skipped = meeting.wait()?.contributors() < if needs_all_ranks { *ranks } else { 1 };
        match gradients {
            Gradients::Sum(sum) => {
                if let RequestBuffers::Whole(sum) = &*sum.buffers()?
                    && !is_skipped
                {
                    lock(&holding.chunks).update(0, config, sum.as_values(), view.cores())?;
                }
            }
            Gradients::Rows(inbox, name) => {
                let declared = name.declaration.get().expect("the ranks have met on the name").key;
                let messages = inbox.take_round(declared, *ranks);
                if !is_skipped {
                    lock(&holding.chunks).update_rows(config, &messages)?;
                }
            }
        }
        holding.version.rounds = self.number;
        holding.version.was_skipped = is_skipped;
        Ok(())
    }
}

/// Copies a gradient, and converts it to f32 if it has 16 bits. Elements that did not fit 16 bits come
/// from the `overflow` array.
fn widen(values: &OwnedValues, overflow: &[f32]) -> Result<OwnedValues> {
    let mut wide = values.copy()?.widened(None)?;
    if values.layout().dtype.is_narrow() && !overflow.is_empty() {
        rescue_sums(cast_slice_mut(wide.bytes_mut()), [(values.as_values(), overflow)].into_iter());
    }
    Ok(wide)
}

/// Makes a sparse-row message for a tensor that is one chunk.
fn encode_rows(rows: &Rows, values: &OwnedValues) -> Result<OwnedValues> {
    let runs =
        rows.bytes(1).map(|row| Run { part: 0, start: row.start as u32, len: row.len() as u32 });
    packet::write(&Vec::from_iter(runs), &[values.bytes()])
}

/// Starts to put a sparse-row `message` for a tensor of this `layout` into every rank's inbox.
fn send_to_all(
    bps: &Runtime,
    name: &ValueName,
    message: &OwnedValues,
    layout: Layout,
    priority: i32,
) -> Result<()> {
    // A message goes to the owner of the chunk that it names, and consecutive chunks of a copy have
    // consecutive owners. So the request is for a tensor that has a chunk for each rank.
    let len = packet::bytes_max(layout).max(bps.size() * bps.view().chunk_bytes);
    let to_rank =
        |part| Ok(PacketBuffers { part, request: message.copy()?, answer: OwnedValues::EMPTY });
    let packets = (0..bps.size()).map(to_rank).collect::<Result<_>>()?;
    let reduction: Reduction = Op::Sum.priority(priority);
    let request = StoreRequest {
        copy: Some(name.first_copy()),
        ..StoreRequest::new(&name.name, Action::Deposit, reduction.into())
    };
    request.start(bps, RequestBuffers::Packets(Layout { dtype: DType::U8, len }, packets)).map(drop)
}
