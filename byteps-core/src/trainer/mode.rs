//! Where a trainer's updates are made, and how that follows from its settings.

use super::centre::Centre;
use super::elastic::Elastic;
use super::exchange::Trained;
use super::stored::Stored;
use super::{Group, Model};
use crate::compute::optim::Optimizer;
use crate::kvstore::{KVStore, StoreType};
use crate::store_client::StoredTensor;
use crate::{Error, Result, Runtime};

pub(super) enum Mode {
    /// Every rank applies the same gradients.
    Replicated,
    Stored(Stored),
    Elastic(Centre),
}

impl Mode {
    /// Whether no rank waits for another's step.
    pub fn is_async(&self) -> bool {
        match self {
            Self::Replicated => false,
            Self::Stored(stored) => stored.is_async,
            Self::Elastic(centre) => !centre.settings.is_synchronous,
        }
    }

    /// Whether a step takes one rank's gradients.
    pub fn steps_alone(&self) -> bool {
        self.is_async() || matches!(self, Self::Elastic(_))
    }
}

/// The settings that decide the mode.
#[derive(Default)]
pub(super) struct Wishes {
    pub store: Option<KVStore>,
    pub update_on_kvstore: Option<bool>,
    pub elastic: Option<Elastic>,
    pub sums: bool,
}

/// What else the trainer does, as far as some mode cannot.
pub(super) struct Needs {
    pub ranks: usize,
    pub has_sparse: bool,
    pub is_external: bool,
    pub is_layer_by_layer: bool,
    pub clips: bool,
    pub compresses: bool,
}

impl Wishes {
    fn store_type(&self) -> Option<StoreType> {
        self.store.as_ref().map(KVStore::store_type)
    }

    /// Whether the store makes the updates.
    pub fn resolve(&self, needs: &Needs) -> Result<bool> {
        let refuse = |why: &str| Err(Error::input(why));
        if let Some(elastic) = &self.elastic {
            let conflicts = [
                (self.store.is_some() || self.update_on_kvstore == Some(true), "a kvstore"),
                (self.sums, "sum_over_workers"),
                (needs.has_sparse, "sparse parameters"),
                (needs.is_layer_by_layer, "layer_by_layer"),
                (needs.compresses, "compression"),
            ];
            let Some((_, what)) = conflicts.iter().find(|conflict| conflict.0) else {
                return Ok(false);
            };
            return refuse(&format!(
                "{} sends no gradients, so it cannot go with {what}",
                elastic.name()
            ));
        }
        let Some(store_type) = self.store_type() else {
            return match self.update_on_kvstore {
                Some(true) => {
                    refuse("update_on_kvstore is true, but the trainer was given no kvstore")
                }
                _ if needs.has_sparse => refuse("sparse parameters need a kvstore"),
                _ => Ok(false),
            };
        };
        if !store_type.is_distributed() && needs.ranks > 1 {
            return refuse(&format!(
                "a {store_type} store would keep this job's {} ranks from ever exchanging; use dist_sync",
                needs.ranks
            ));
        }
        let is_async = store_type == StoreType::DistAsync;
        if !self.update_on_kvstore.unwrap_or(store_type.is_distributed() || needs.has_sparse) {
            return match (is_async, needs.has_sparse) {
                (true, _) => refuse(
                    "update_on_kvstore is false, but a dist_async store never sums the ranks' \
                     gradients, so only the store can update",
                ),
                (_, true) => refuse(
                    "update_on_kvstore is false, but only the store can update sparse parameters, \
                     since no rank gets the others' rows",
                ),
                _ => Ok(false),
            };
        }
        let conflicts = [
            (needs.is_external, "build_external"),
            (needs.is_layer_by_layer, "layer_by_layer"),
            (needs.clips && !is_async, "clip_norm"),
        ];
        let Some((_, what)) = conflicts.iter().find(|conflict| conflict.0) else { return Ok(true) };
        let way_out = if is_async || needs.has_sparse {
            "leave it out"
        } else {
            "set update_on_kvstore(false)"
        };
        refuse(&format!(
            "{what} needs the ranks to make the updates, but the store makes them; {way_out}"
        ))
    }

    /// What must be equal on all ranks.
    pub fn describe(&self, is_stored: bool) -> [(&'static str, String); 4] {
        let store = self.store.as_ref().map(|store| store.options().to_string());
        [
            ("kvstore", store.unwrap_or("none".into())),
            ("update_on_kvstore", is_stored.to_string()),
            ("sum_over_workers", self.sums.to_string()),
            ("elastic", self.elastic.as_ref().map_or("off".into(), |elastic| elastic.describe())),
        ]
    }

    /// Gives the owners what they are to keep. The model has the root's values.
    pub fn start<M: Model>(
        self,
        is_stored: bool,
        bps: &Runtime,
        (model, trained, groups): (&mut M, &[Trained<M>], &[Group]),
    ) -> Result<Mode> {
        if !is_stored && self.elastic.is_none() {
            return Ok(Mode::Replicated);
        }
        let (adder, mut stored_tensors, mut loads) =
            (Optimizer::mxnet("test", &[])?, Vec::new(), Vec::new());
        for Trained { entry, group, .. } in trained {
            let (name, values) = (entry.parameter.name(), entry.read(model)?);
            let (mut stored_tensor, load) = match is_stored {
                true => StoredTensor::new(
                    bps,
                    format!("weight.{name}"),
                    values,
                    groups[*group].optimizer.as_ref(),
                ),
                false => StoredTensor::new(
                    bps,
                    format!("centre.{name}"),
                    values.widened(None)?,
                    Some(&adder),
                ),
            }?;
            stored_tensor.compression = entry.compression.unwrap_or_default();
            stored_tensors.push(stored_tensor);
            loads.push(load);
        }
        let values = loads.into_iter().map(|load| load.into_values()).collect::<Result<_>>()?;
        let is_async = self.store_type() == Some(StoreType::DistAsync);
        if let Some(settings) = self.elastic {
            return Ok(Mode::Elastic(Centre::new(settings, stored_tensors, values, bps.size())?));
        }
        let clocks = self.store.as_ref().and_then(KVStore::clocks);
        let clock = clocks.map(|clocks| clocks.add(bps, "steps".into())).transpose()?;
        Ok(Mode::Stored(Stored { stored_tensors, is_async, sums: self.sums, clock }))
    }
}
