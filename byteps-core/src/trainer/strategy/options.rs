//! Chooses a strategy from a trainer's settings, and refuses settings that do not go together.

use super::local_sgd::LocalSgd;
use super::meetings::{Exchanges, WithMeetings};
use super::on_store::OnStore;
use super::replicated::Replicated;
use super::resilient::Resilient;
use super::sharded::Sharded;
use super::with_diloco::WithDiLoCo;
use super::{Coupling, Elastic, Strategy};
use crate::compute::optim::Optimizer;
use crate::kvstore::{KVStore, StoreType};
use crate::log::warning;
use crate::trainer::groups::ParameterGroup;
use crate::trainer::{Model, ROOT, Replica};
use crate::{Compression, DiLoCo, Error, OnLoss, Result, Runtime};

/// The builder's settings that choose a strategy, or that only a strategy uses.
#[derive(Default)]
pub(in crate::trainer) struct StrategyOptions {
    pub store: Option<KVStore>,
    pub update_on_kvstore: Option<bool>,
    pub elastic: Option<Elastic>,
    pub diloco: Option<DiLoCo>,
    /// Under DiLoCo, the compression of the sites' changes.
    pub outer_compression: Compression,
    /// Whether the ranks' gradients are summed, and not averaged.
    pub sums: bool,
    pub is_layer_by_layer: bool,
    pub is_sharded: bool,
    /// Whether the program hands the state of its own optimizer to joiners.
    pub keeps_optimizer: bool,
    pub drift_check_interval: u64,
}

/// The trainer's features that rule out some strategies, apart from those in `StrategyOptions`.
pub(in crate::trainer) struct Requirements {
    pub trained_tensors: usize,
    pub has_sparse: bool,
    pub is_external: bool,
    pub clips: bool,
    pub compresses: bool,
}

/// A strategy that has been chosen, and not yet started.
pub(in crate::trainer) enum StrategyKind {
    Replicated,
    Resilient,
    Sharded,
    OnStore(KVStore),
    DiLoCo(DiLoCo),
    /// EASGD, EAMSGD or Downpour. `lookaheads` has EAMSGD's momentum factor for each parameter
    /// group, or 0 for the other algorithms; see [`Elastic::adapt`].
    LocalSgd {
        settings: Elastic,
        lookaheads: Vec<f64>,
    },
}

impl StrategyKind {
    fn updates_on_store(&self) -> bool {
        matches!(self, Self::OnStore(_))
    }

    /// The built-in optimizer that each rank runs for a parameter `group`. `None` if a store or the
    /// user's own optimizer makes the updates.
    pub fn optimizer_on_rank<'a>(&self, group: &'a ParameterGroup) -> Option<&'a Optimizer> {
        if self.updates_on_store() { None } else { group.optimizer.as_ref() }
    }

    pub fn coupling(&self, on_loss: OnLoss) -> Coupling {
        match self {
            Self::DiLoCo(_) => Coupling::Periodic,
            Self::OnStore(_) | Self::LocalSgd { .. } if on_loss != OnLoss::Stop => {
                Coupling::Periodic
            }
            Self::OnStore(store) if store.is_async() => Coupling::Asynchronous,
            Self::Replicated | Self::Resilient | Self::Sharded | Self::OnStore(_) => {
                Coupling::Lockstep
            }
            Self::LocalSgd { settings, .. } if settings.is_synchronous => Coupling::Periodic,
            Self::LocalSgd { .. } => Coupling::Asynchronous,
        }
    }

    /// Starts the strategy, which gives the owners whatever they are to store. All ranks must call
    /// it, once the model has rank 0's values.
    pub fn start<M: Model>(
        self,
        options: &StrategyOptions,
        replica: &mut Replica<M>,
    ) -> Result<Box<dyn Strategy<M>>> {
        Ok(match self {
            Self::Replicated => Box::new(Replicated::new(options)),
            Self::Resilient => Box::new(Resilient::new(options, replica)?),
            Self::Sharded => Box::new(Sharded::new(options, replica)),
            Self::DiLoCo(settings) => {
                Box::new(WithDiLoCo::start(settings, options.outer_compression, replica)?)
            }
            Self::OnStore(store) => {
                let exchanges = Exchanges { first_step: 1, period: 1, is_synchronous: false };
                let strategy = OnStore::start(&store, options.sums, replica)?;
                with_meetings_if_needed(strategy, exchanges, replica)
            }
            Self::LocalSgd { settings, lookaheads } => {
                let strategy = LocalSgd::start(settings, lookaheads, replica)?;
                let exchanges = strategy.exchanges();
                with_meetings_if_needed(strategy, exchanges, replica)
            }
        })
    }
}

fn with_meetings_if_needed<M: Model>(
    strategy: impl Strategy<M> + 'static,
    exchanges: Exchanges,
    replica: &Replica<M>,
) -> Box<dyn Strategy<M>> {
    match replica.survives_losses() {
        true => Box::new(WithMeetings::new(strategy, exchanges)),
        false => Box::new(strategy),
    }
}

impl StrategyOptions {
    /// Chooses the strategy. For EAMSGD it also replaces the optimizers of the `groups`. If a store
    /// makes the updates, it registers any user-defined optimizer formulas with this process, which
    /// may own some of the weights.
    pub fn choose(
        &self,
        bps: &Runtime,
        needs: &Requirements,
        groups: &mut [ParameterGroup],
    ) -> Result<StrategyKind> {
        if bps.on_loss() != OnLoss::Stop {
            self.check_can_recover(bps.on_loss(), needs)?;
        }
        if let Some(settings) = &self.diloco {
            return self
                .check_diloco(settings, needs)
                .map(|()| StrategyKind::DiLoCo(settings.clone()));
        }
        // In lockstep every rank has the whole state. So under a policy for losses, the ranks also make the
        // updates that a synchronous store otherwise would.
        if bps.on_loss() != OnLoss::Stop && self.elastic.is_none() && !self.has_async_store() {
            return Ok(StrategyKind::Resilient);
        }
        let kind = self.choose_unsharded(bps, needs, groups)?;
        if !self.is_sharded {
            return Ok(kind);
        }
        let conflicts = [
            (self.elastic.is_some(), "elastic, under which each rank trains its own weights"),
            (kind.updates_on_store(), "updates on a store, whose owners share the state already"),
            (needs.is_external, "build_external, since your optimizer keeps its own state"),
            (self.is_layer_by_layer, "layer_by_layer"),
            (needs.compresses, "compression, since a reduce-scatter cannot be compressed"),
        ];
        match conflicts.iter().find(|(is_used, _)| *is_used) {
            Some((_, what)) => {
                Err(Error::input(format_args!("shard_optimizer cannot go with {what}")))
            }
            None => Ok(StrategyKind::Sharded),
        }
    }

    fn has_async_store(&self) -> bool {
        self.store.as_ref().is_some_and(KVStore::is_async)
    }

    /// Refuses the settings under which a lost process would take state with it.
    fn check_can_recover(&self, on_loss: OnLoss, needs: &Requirements) -> Result<()> {
        let store_type = self.store.as_ref().map(KVStore::store_type);
        let conflicts = [
            (self.is_sharded, "shard_optimizer, since a lost rank's shard has no second copy"),
            (self.has_async_store() && needs.compresses, KVStore::ASYNC_COMPRESSION),
            (store_type.is_some_and(|one| !one.is_distributed()), "a local store; use dist_sync"),
            (
                needs.has_sparse && !self.has_async_store(),
                "sparse parameters, unless they are on a dist_async store",
            ),
            (
                self.is_layer_by_layer,
                "layer_by_layer, which applies a step before all ranks hold it",
            ),
            (
                needs.is_external && !self.keeps_optimizer,
                "build_external, since a joiner could not get your optimizer's state",
            ),
        ];
        match conflicts.iter().find(|(is_used, _)| *is_used) {
            Some((_, feature)) => Err(on_loss.refusal(feature)),
            None => Ok(()),
        }
    }

    fn choose_unsharded(
        &self,
        bps: &Runtime,
        needs: &Requirements,
        groups: &mut [ParameterGroup],
    ) -> Result<StrategyKind> {
        if let Some(elastic) = &self.elastic {
            self.check_local_sgd(elastic, needs)?;
            if let Some(warning) = elastic.check(bps.size())?
                && bps.rank() == ROOT
            {
                warning!("{warning}");
            }
            let lookaheads = groups.iter_mut().map(|group| elastic.adapt(&mut group.optimizer));
            let lookaheads = lookaheads.collect::<Result<_>>()?;
            return Ok(StrategyKind::LocalSgd { settings: elastic.clone(), lookaheads });
        }
        match &self.store {
            Some(store) if self.updates_on_store(store.store_type(), bps.size(), needs)? => {
                for optimizer in groups.iter().filter_map(|group| group.optimizer.as_ref()) {
                    store.runtime().formulas().learn(optimizer)?;
                }
                Ok(StrategyKind::OnStore(store.clone()))
            }
            None if self.update_on_kvstore == Some(true) => {
                Err(Error::input("update_on_kvstore is true, but the trainer was given no kvstore"))
            }
            None if needs.has_sparse => Err(Error::input("sparse parameters need a kvstore")),
            _ => Ok(StrategyKind::Replicated),
        }
    }

    fn check_diloco(&self, settings: &DiLoCo, needs: &Requirements) -> Result<()> {
        let conflicts = [
            (self.elastic.is_some(), "elastic"),
            (self.store.is_some() || self.update_on_kvstore == Some(true), "a kvstore"),
            (self.sums, "sum_over_workers"),
            (self.is_sharded, "shard_optimizer"),
            (needs.has_sparse, "sparse parameters"),
            (self.is_layer_by_layer, "layer_by_layer"),
            (needs.compresses, "a compression for only some parameters"),
        ];
        match conflicts.iter().find(|(is_used, _)| *is_used) {
            Some((_, what)) => Err(Error::input(format_args!("DiLoCo cannot go with {what}"))),
            // A model with nothing to train gets a better error later.
            None => settings.check(needs.trained_tensors.max(1)),
        }
    }

    fn check_local_sgd(&self, elastic: &Elastic, needs: &Requirements) -> Result<()> {
        let conflicts = [
            (self.store.is_some() || self.update_on_kvstore == Some(true), "a kvstore"),
            (self.sums, "sum_over_workers"),
            (needs.has_sparse, "sparse parameters"),
            (self.is_layer_by_layer, "layer_by_layer"),
            (needs.compresses, "compression"),
        ];
        let Some((_, what)) = conflicts.iter().find(|(is_used, _)| *is_used) else { return Ok(()) };
        let name = elastic.name();
        Err(Error::input(format_args!("{name} sends no gradients, so it cannot go with {what}")))
    }

    /// Decides whether a store of this type makes the updates, or every rank does.
    fn updates_on_store(
        &self,
        store_type: StoreType,
        ranks: usize,
        needs: &Requirements,
    ) -> Result<bool> {
        let refuse = |why: &str| Err(Error::input(why));
        if !store_type.is_distributed() && ranks > 1 {
            return refuse(&format!(
                "a {store_type} store would keep this job's {ranks} ranks from ever exchanging; \
                 use dist_sync"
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
            (self.is_layer_by_layer, "layer_by_layer"),
            (needs.clips && !is_async, "clip_norm"),
        ];
        let Some((_, what)) = conflicts.iter().find(|(is_used, _)| *is_used) else {
            return Ok(true);
        };
        let way_out = if is_async || needs.has_sparse {
            "leave it out"
        } else {
            "set update_on_kvstore(false)"
        };
        refuse(&format!(
            "{what} needs the ranks to make the updates, but the store makes them; {way_out}"
        ))
    }

    /// The settings that must be equal on all ranks, by name.
    pub fn describe(&self, kind: &StrategyKind) -> [(&'static str, String); 8] {
        let store = self.store.as_ref().map(|store| store.options().to_string());
        let describe_diloco =
            |one: &DiLoCo| format!("{}, compression {}", one.describe(), self.outer_compression);
        [
            ("kvstore", store.unwrap_or("none".into())),
            ("update_on_kvstore", kind.updates_on_store().to_string()),
            ("sum_over_workers", self.sums.to_string()),
            ("elastic", self.elastic.as_ref().map_or("off".into(), Elastic::describe)),
            ("diloco", self.diloco.as_ref().map_or("off".into(), describe_diloco)),
            ("drift_check_interval", self.drift_check_interval.to_string()),
            ("shard_optimizer", self.is_sharded.to_string()),
            ("layer_by_layer", self.is_layer_by_layer.to_string()),
        ]
    }
}
