//! A rank's client for the tensors that the owners store. `KVStore` and the trainer are both built
//! on it.
//!
//! Callers ask for a push, a pull or a restore. Only this module turns those calls into the
//! `Action`s, `UpdateConfig`s and sparse-row messages that the owners understand.

mod optimizer_state;
mod pending;
mod request;
mod row_packets;
mod rows;
mod staleness;
mod stored_tensor;
mod surviving;

pub(crate) use pending::PendingRequest;
pub(crate) use request::{PushOptions, ValueBuffer};
pub(crate) use row_packets::RowPull;
pub(crate) use rows::Rows;
pub(crate) use staleness::{StalenessClock, StalenessClocks};
pub(crate) use stored_tensor::{Aggregation, StoredTensor};
