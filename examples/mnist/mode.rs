//! The four ways to train, each of which is one line.

use std::num::NonZeroU64;

use anyhow::{Result, ensure};
use byteps::{Elastic, KVStore, Model, Runtime, StoreType, TrainerBuilder};
use clap::ValueEnum;

/// What `--mode` asks for.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    /// Every step averages all workers' gradients
    Sync,
    /// Each worker pushes its gradients to a store by itself, and takes the weights as they are
    Async,
    /// Each worker trains a copy, which an elastic force ties to a centre
    Easgd,
    /// Each worker trains a copy, adds its progress to a centre, and goes on from there
    Downpour,
}

impl Mode {
    /// The default learning rate. It grows with the workers in synchronous mode, where a step has
    /// the samples of all of them.
    pub fn learning_rate(self, workers: usize) -> f64 {
        if self == Self::Sync { 0.01 * workers as f64 } else { 0.01 }
    }

    /// Sets this mode on the trainer's builder.
    pub fn choose<M: Model>(
        self,
        bps: &Runtime,
        builder: TrainerBuilder<M>,
        period: Option<NonZeroU64>,
    ) -> Result<TrainerBuilder<M>> {
        let has_period = matches!(self, Self::Easgd | Self::Downpour);
        ensure!(has_period || period.is_none(), "--period needs --mode easgd or downpour");
        let every = |elastic: Elastic| match period {
            Some(period) => elastic.period(period.get()),
            None => elastic,
        };
        Ok(match self {
            Self::Sync => builder,
            Self::Async => builder.kvstore(&KVStore::new(bps, StoreType::DistAsync)?),
            Self::Easgd => builder.elastic(every(Elastic::easgd())),
            Self::Downpour => builder.elastic(every(Elastic::downpour())),
        })
    }
}
