//! Helpers for the tests.

use byteps_core::{
    Element, Error, ErrorKind, KVStore, OnLoss, Optimizer, Result, StoreKey, StoreOptions,
};

use crate::job::*;

/// Jobs of four ranks, whose values of some hundred bytes have several owners and lanes. The last two have
/// a policy for losses, under which the ranks keep copies of the values.
pub fn layouts() -> impl Iterator<Item = Job> {
    let in_lanes = Job { lanes: &[2, 1, 3], credit: Some(1), ..TWO_BY_TWO };
    let surviving = [ONE_HOST, Job { servers: 2, ..in_lanes }]
        .map(|job| Job { on_loss: OnLoss::Shrink, ..job });
    ROUTES.into_iter().chain([in_lanes]).chain(surviving).map(|job| Job { chunk_bytes: 40, ..job })
}

pub const PAIR: Job = Job { hosts: &[0, 0], ..ONE_HOST };
pub const TWO_HOSTS: Job = Job { hosts: &[0, 1], ..ONE_HOST };

pub fn pairs() -> [Job; 3] {
    [PAIR, TWO_HOSTS, Job { on_loss: OnLoss::Replace, ..PAIR }]
}

impl Job {
    /// Runs the job with a store on every rank, each of which must succeed.
    pub fn with_store<R: Send>(
        self,
        options: impl Into<StoreOptions>,
        work: impl Fn(&KVStore) -> Result<R> + Sync,
    ) -> Vec<R> {
        let options = options.into();
        self.run(|bps| {
            work(&KVStore::new(&bps, options.clone()).unwrap())
                .unwrap_or_else(|e| panic!("{self:?}: {e}"))
        })
    }
}

pub fn pulled<T: Element>(kv: &KVStore, key: impl Into<StoreKey>, len: usize) -> Result<Vec<T>> {
    let mut values = bytemuck::zeroed_vec(len);
    kv.pull(key, &mut values).map(|()| values)
}

/// The optimizer that adds.
pub fn adder() -> Optimizer {
    Optimizer::mxnet("test", &[]).unwrap()
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(
    result: Result<T>,
    kind: ErrorKind,
    phrases: &[&str],
) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "no {phrase:?} in: {error}");
    }
    error
}

/// Numbers whose sums depend on their order.
pub fn noise(seed: usize, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| random.f32() * 2.0 - 1.0).collect()
}
