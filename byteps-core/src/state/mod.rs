//! Training state as named tensors, and the checkpoints that hold it.
//!
//! Trainers and stores put what they want to keep into a [`StateDict`], and take it back from one.
//! `checkpoint` moves a dictionary between the ranks and rank 0, which reads or writes the `file`.

mod checkpoint;
mod dict;
pub(crate) mod file;
mod manifest;
mod residuals;
mod stored;
mod transfer;

pub(crate) use checkpoint::{Checkpoint, save};
pub(crate) use dict::{StateDict, optimizer_part_name};
pub(crate) use manifest::Manifest;
pub(crate) use transfer::{agree_on_result, broadcast_object};

pub(crate) use crate::plan::Scope;

/// The prefix of the name of every tensor in a checkpoint, other than a model's tensors and a
/// `KVStore`'s values.
pub(crate) const PREFIX: &str = "byteps/";
