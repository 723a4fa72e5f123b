//! Requests on the stored tensors of a job that survives losses.
//!
//! | file | for | how it survives |
//! |---|---|---|
//! | `mirrored` | synchronous tensors | The ranks all-reduce each round, and each updates a copy of its own. |
//! | `paired` | asynchronous tensors | Each push goes to two owners. |
//!
//! The runtime moves the chunks from view to view (`runtime/views/stored/`). A request that a loss has
//! interrupted goes on in the next view, so its caller never sees the change.

mod mirrored;
mod paired;
mod round;

use std::sync::{Arc, Mutex};

use self::mirrored::Mirrored;
use self::paired::Paired;
use super::request::{RequestBuffers, StoreRequest};
use super::{Aggregation, PendingRequest, Rows};
use crate::plan::Action;
use crate::runtime::{Holders, SurvivingValue, ValueName};
use crate::store::{StoredPiece, UpdateConfig};
use crate::tensor::values::{Layout, OwnedValues};
use crate::{Error, ErrorKind, Op, Reduction, Result, Runtime, lock};

/// What one rank pushes.
pub(super) enum Gradient {
    /// All elements, with their overflow array.
    Whole(OwnedValues, Vec<f32>),
    /// Some rows, and their elements end to end.
    Rows(Rows, OwnedValues),
}

/// One rank's push, with its settings.
pub(super) struct Push {
    pub gradient: Gradient,
    pub reduction: Reduction,
    pub update_config: Arc<UpdateConfig>,
    /// Whether the push ends with the updated tensor.
    pub pulls: bool,
}

/// What a rank fetches.
#[derive(Clone)]
pub(super) enum Read {
    /// The tensor or a part of its optimizer's state, which has this layout.
    Piece(StoredPiece, Layout),
    Rows(Rows),
}

/// A way of pushing to a tensor and reading it that survives losses. A request that reads ends with
/// `RequestBuffers::Whole`, in which rows lie end to end.
pub(super) trait SurvivingRequests: Send + Sync {
    fn push(&self, push: Push) -> Result<PendingRequest>;

    fn read(&self, read: Read, priority: i32) -> Result<PendingRequest>;
}

/// Ends the job if `cause` says that a stored tensor has been lost.
fn end_job_if_lost(job: &Runtime, cause: Error) -> Error {
    match cause.kind() {
        ErrorKind::PeerLost => job.fail(cause.kind(), &cause.to_string()),
        _ => cause,
    }
}

/// A rank's handle to its part of a tensor that survives losses.
#[derive(Clone)]
pub(super) struct HeldValue {
    /// The tensor's namespace, in any view.
    bps: Runtime,
    name: ValueName,
    layout: Layout,
    holders: Holders,
}

impl HeldValue {
    /// Makes the handles to the tensor `name`. They send nothing.
    pub fn new(
        bps: &Runtime,
        name: &str,
        layout: Layout,
        aggregation: Aggregation,
    ) -> (Self, Box<dyn SurvivingRequests>) {
        let is_async = aggregation == Aggregation::Asynchronous;
        let holders = if is_async { Holders::Two } else { Holders::All };
        let value = Self { bps: bps.clone(), name: ValueName::new(bps, name), layout, holders };
        let requests: Box<dyn SurvivingRequests> = if is_async {
            Box::new(Paired(value.clone()))
        } else {
            Box::new(Mirrored::new(value.clone(), aggregation == Aggregation::SumOfAll))
        };
        (value, requests)
    }

    /// The runtime's record of the tensor. The ranks must have [shared](Self::share) it.
    fn record(&self) -> Result<Arc<Mutex<SurvivingValue>>> {
        let fits = |record: &Arc<Mutex<SurvivingValue>>| {
            let record = lock(record);
            (record.layout, record.holders) == (self.layout, self.holders)
        };
        self.bps.surviving_value(&self.name).filter(fits).ok_or_else(|| {
            Error::input(format_args!(
                "the running job stores no {} as {}; set up the same stores and keys in every process",
                self.layout, self.name.name
            ))
        })
    }

    /// Calls `work` on this rank's record of the tensor, and ends the job if the tensor has been lost.
    pub fn with_record<R>(&self, work: impl FnOnce(&mut SurvivingValue) -> Result<R>) -> Result<R> {
        let record = self.record()?;
        let result = work(&mut lock(&record));
        result.map_err(|cause| end_job_if_lost(&self.bps, cause))
    }

    /// Stores rank 0's `value`, and returns it as an ended request. All ranks must call it, in a round of
    /// `view`.
    pub fn share(&self, view: &Runtime, mut value: OwnedValues) -> Result<PendingRequest> {
        let bps = self.name.namespace_in(view);
        bps.namespace("init").broadcast(&self.name.name, &mut value, 0)?;
        if self.holders == Holders::Two {
            // This gives the name the number under which the lanes serve the chunks.
            let meeting =
                StoreRequest::new(&self.name.name, Action::Meet, Op::Sum.without_data().into());
            meeting.start(&bps, RequestBuffers::NONE)?.wait()?;
        }
        let new = SurvivingValue::new(&bps, self.name.clone(), self.layout, self.holders);
        lock(&bps.add_surviving_value(new)).set(&bps, value.as_values())?;
        Ok(PendingRequest::ended(RequestBuffers::Whole(value)))
    }
}
