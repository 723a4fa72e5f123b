//! A rank's side of the values that the owners keep. `KVStore` and the trainer are both built on it.

mod request;
pub(crate) mod rows;
pub(crate) mod staleness;
pub(crate) mod stored_tensor;

pub(crate) use request::{PendingRequest, RequestBuffers, StoreRequest};
pub(crate) use staleness::{Clock, Clocks};
pub(crate) use stored_tensor::StoredTensor;
