//! A rank's client for the tensors that the owners store. `KVStore` and the trainer are both built
//! on it.
//!
//! Its callers say what they want: to push, to pull, to restore. This module alone turns that into
//! the actions, update configurations and packets that the owners understand.

mod optimizer_state;
mod request;
mod row_packets;
mod rows;
mod staleness;
mod stored_tensor;

pub(crate) use request::{PendingRequest, PushOptions};
pub(crate) use row_packets::RowPull;
pub(crate) use rows::Rows;
pub(crate) use staleness::{StalenessClock, StalenessClocks};
pub(crate) use stored_tensor::{Aggregation, StoredTensor};
