//! Builds a trainer in each mode, for the tests of checks that all modes must make.

use byteps_core::{Elastic, KVStore, Result, Runtime, Sgd, StoreType};

use crate::toy::{Toy, Trainer};

pub const MODES: [&str; 7] =
    ["ranks", "layers", "store", "async store", "easgd", "async easgd", "downpour"];

pub fn start(bps: &Runtime, model: Toy, mode: &str) -> Result<Trainer> {
    let builder = Trainer::builder(bps, model);
    let builder = match mode {
        "ranks" => builder,
        "layers" => builder.layer_by_layer(true),
        "store" => builder.kvstore(&KVStore::new(bps, StoreType::DistSync)?),
        "async store" => builder.kvstore(&KVStore::new(bps, StoreType::DistAsync)?),
        "easgd" => builder.elastic(Elastic::easgd().period(2).synchronous()),
        "async easgd" => builder.elastic(Elastic::easgd().period(2)),
        "downpour" => builder.elastic(Elastic::downpour().period(2).synchronous()),
        _ => panic!("there is no mode {mode}"),
    };
    builder.build(Sgd::new(0.1))
}
