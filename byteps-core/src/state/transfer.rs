//! The collectives that saving and loading are made of. All ranks must call each of them.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::file::{FileTensor, FileTensors};
use crate::tensor::values::OwnedValues;
use crate::{ErrorKind, Result, Runtime};

/// If any rank's `own` result is an error, fails on every rank with the error of the lowest such
/// rank. Otherwise returns `own`.
pub(crate) fn agree_on_result<T>(bps: &Runtime, own: Result<T>) -> Result<T> {
    let failed = bps.all_gather("checkpoint.failed", &[u8::from(own.is_err())])?;
    match failed.iter().position(|&failed| failed != 0) {
        Some(rank) => broadcast_object(bps, rank, own.as_ref().err().cloned())?.map_or(own, Err),
        None => own,
    }
}

/// Gives every rank the `object` of `root`.
pub(crate) fn broadcast_object<T: Serialize + DeserializeOwned>(
    bps: &Runtime,
    root: usize,
    object: T,
) -> Result<T> {
    let mut bytes = postcard::to_stdvec(&object).expect("the object holds only plain data");
    let mut len = bytes.len() as i64;
    bps.broadcast("checkpoint.length", &mut len, root)?;
    bytes.resize(len as usize, 0);
    bps.broadcast("checkpoint.message", &mut bytes, root)?;
    let garbled = |_| bps.fail(ErrorKind::Protocol, &format!("rank {root} sent a garbled message"));
    postcard::from_bytes(&bytes).map_err(garbled)
}

/// Gives every rank the `tensors` of `root`. The other ranks pass none.
pub(super) fn broadcast_tensors(
    bps: &Runtime,
    root: usize,
    mut tensors: FileTensors,
) -> Result<FileTensors> {
    let list = tensors
        .iter()
        .map(|(name, tensor)| (name.clone(), tensor.shape.clone(), tensor.values.layout()));
    for (name, shape, layout) in broadcast_object(bps, root, list.collect::<Vec<_>>())? {
        if bps.rank() != root {
            let values =
                OwnedValues::zeros(layout).map_err(|cause| bps.abort(&cause.to_string()))?;
            tensors.insert(name, FileTensor { shape, values });
        }
    }
    let mut batch = bps.batch();
    for tensor in tensors.values_mut() {
        batch.broadcast("checkpoint.tensor", tensor.values.bytes_mut(), root)?;
    }
    batch.run()?;
    Ok(tensors)
}
