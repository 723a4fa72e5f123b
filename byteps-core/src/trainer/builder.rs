//! A trainer's settings.

use super::elastic::Elastic;
use super::mode::Wishes;
use super::model::{Model, Parameter};
use super::replica::{Entry, Role, Sparsity};
use super::{DistributedTrainer, Group};
use crate::compute::optim::Optimizer;
use crate::log::Text;
use crate::{Compression, Error, KVStore, Result, Runtime};

/// The settings of a [`DistributedTrainer`], from [`DistributedTrainer::builder`].
///
/// [`group`](Self::group), [`freeze`](Self::freeze) and [`buffers`](Self::buffers) select
/// parameters. The first to select one decides what happens to it, and one that is left with
/// nothing is an error, since that is usually a misspelt name.
#[must_use]
pub struct TrainerBuilder<M> {
    pub(super) bps: Runtime,
    /// An adapter's refusal waits here until `build`.
    pub(super) model: Result<M>,
    /// In the order of their names.
    pub(super) entries: Vec<Entry>,
    /// Those after the default group.
    pub(super) groups: Vec<Group>,
    pub(super) empty_selection: Option<String>,
    pub(super) name: Option<String>,
    pub(super) accumulation: usize,
    pub(super) norm_max: Option<f64>,
    pub(super) drift_check_interval: u64,
    pub(super) is_layer_by_layer: bool,
    pub(super) compression: Option<Compression>,
    pub(super) wishes: Wishes,
}

pub(super) const UNSELECTED: Role = Role::Trained { group: 0 };

impl<M: Model> TrainerBuilder<M> {
    pub(super) fn new(bps: &Runtime, model: Result<M>) -> Self {
        let parameters = model.as_ref().map(M::parameters).unwrap_or_default();
        let entry = |(index, parameter): (usize, Parameter)| {
            let role = if parameter.is_buffer() { Role::Buffer } else { UNSELECTED };
            Entry { index, parameter, role, sparsity: Sparsity::Dense, compression: None }
        };
        let mut entries: Vec<_> = parameters.into_iter().enumerate().map(entry).collect();
        entries.sort_by(|a, b| a.parameter.name().cmp(b.parameter.name()));
        Self {
            bps: bps.clone(),
            model,
            entries,
            groups: Vec::new(),
            empty_selection: None,
            name: None,
            accumulation: 1,
            norm_max: None,
            drift_check_interval: 100,
            is_layer_by_layer: false,
            compression: None,
            wishes: Wishes::default(),
        }
    }

    /// Matches this trainer with the other ranks' by name. Trainers with no name, or the same one,
    /// are matched by the order in which they were built.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Trains the selected parameters with an optimizer of their own. The rest form the group
    /// `"default"`.
    pub fn group(
        mut self,
        name: &str,
        select: impl Fn(&Parameter) -> bool,
        optimizer: impl Into<Optimizer>,
    ) -> Self {
        let optimizer = optimizer.into();
        self.groups.push(Group::new(name, optimizer.learning_rate(), Some(optimizer)));
        let role = Role::Trained { group: self.groups.len() };
        self.assign(role, &format!("group '{}'", Text(name)), select)
    }

    /// The selected parameters take the root's values at the start, and are then left alone.
    pub fn freeze(self, select: impl Fn(&Parameter) -> bool) -> Self {
        self.assign(Role::Frozen, "freeze", select)
    }

    /// The selected parameters are [buffers](Parameter::buffer), like those that the adapter
    /// recognises by itself.
    pub fn buffers(self, select: impl Fn(&Parameter) -> bool) -> Self {
        self.assign(Role::Buffer, "buffers", select)
    }

    /// Adds up this many batches on this rank before each exchange. The default is 1.
    pub fn accumulate(self, batches: usize) -> Self {
        Self { accumulation: batches, ..self }
    }

    /// Scales the averaged gradient down when its norm, over all trained parameters, exceeds this.
    pub fn clip_norm(self, norm_max: f64) -> Self {
        Self { norm_max: Some(norm_max), ..self }
    }

    /// Compares the ranks' parameters after every so many steps, and at the end of each epoch. A
    /// check reads the model once, copying it to the host if it is on a device. The default is 100;
    /// 0 turns all checks off.
    pub fn drift_check_interval(self, steps: u64) -> Self {
        Self { drift_check_interval: steps, ..self }
    }

    /// Lets a step return while its gradients are still under way. Each parameter is then updated
    /// when the next forward pass [waits](DistributedTrainer::wait) for it, to the same bits. Off by
    /// default.
    ///
    /// This gives up whole steps: after a failure, some parameters may have had the last update and
    /// others not. It cannot be combined with [`clip_norm`](Self::clip_norm) or
    /// [`build_external`](Self::build_external), which need all gradients at once.
    pub fn layer_by_layer(self, is_on: bool) -> Self {
        Self { is_layer_by_layer: is_on, ..self }
    }

    /// Sums the ranks' gradients, as Gluon's trainer does, in place of averaging them by samples. Off
    /// by default.
    pub fn sum_over_workers(mut self, is_on: bool) -> Self {
        self.wishes.sums = is_on;
        self
    }

    /// Compresses the gradients between hosts. The default is that of the [store](Self::kvstore), or
    /// none. Sparse gradients go as they are, and an [elastic](Self::elastic) trainer has none to
    /// compress.
    ///
    /// Residuals are part of a checkpoint, and start afresh after a step that is skipped.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// [`compression`](Self::compression) for the selected parameters, in place of the trainer's. Of
    /// several calls that select one, the last counts.
    pub fn compression_for(
        self,
        select: impl Fn(&Parameter) -> bool,
        compression: Compression,
    ) -> Self {
        self.codec_tag("compression_for", select, |entry| entry.compression = Some(compression))
    }

    /// Puts the trainer on a store. Any number of trainers can share one, each with its own keys and
    /// optimizers. On a `dist_async` store no rank waits for another: each step pushes this rank's
    /// gradients, and takes the weights as they then are.
    pub fn kvstore(mut self, store: &KVStore) -> Self {
        self.wishes.store = Some(store.clone());
        self
    }

    /// Whether the store's owners apply the optimizer and keep its state, or every rank does. Unset,
    /// it is true on a distributed store or with sparse parameters. False is an error with an
    /// asynchronous store or sparse parameters.
    ///
    /// When true, the store's weights replace the model's at each step, so a change made to the model
    /// is lost.
    pub fn update_on_kvstore(mut self, is_on: bool) -> Self {
        self.wishes.update_on_kvstore = Some(is_on);
        self
    }

    /// Pushes only those rows of the selected parameters' gradients that are not all zero, as for an
    /// embedding. The other rows get no decay and no momentum step. The whole weights still come back
    /// at each step. It needs a [`kvstore`](Self::kvstore), and can be combined with a group.
    pub fn sparse_gradients(self, select: impl Fn(&Parameter) -> bool) -> Self {
        self.codec_tag("sparse_gradients", select, |entry| entry.sparsity = Sparsity::Gradient)
    }

    /// Like [`sparse_gradients`](Self::sparse_gradients), and no weights come back but the rows asked
    /// for with [`pull_rows`](DistributedTrainer::pull_rows).
    pub fn sparse_weights(self, select: impl Fn(&Parameter) -> bool) -> Self {
        self.codec_tag("sparse_weights", select, |entry| entry.sparsity = Sparsity::Weights)
    }

    /// Trains with EASGD, EAMSGD or Downpour: each rank applies the optimizer to its own gradients,
    /// and now and then exchanges with a centre.
    pub fn elastic(mut self, settings: Elastic) -> Self {
        self.wishes.elastic = Some(settings);
        self
    }

    /// Starts a trainer that updates the model itself. All ranks must call it.
    pub fn build(self, optimizer: impl Into<Optimizer>) -> Result<DistributedTrainer<M>> {
        let optimizer = optimizer.into();
        self.start(optimizer.learning_rate(), Some(optimizer))
    }

    /// Starts a trainer that hands the averaged gradients to your own optimizer, through
    /// [`step_with`](DistributedTrainer::step_with). All ranks must call it.
    ///
    /// The trainer only carries the learning rate, so that a schedule also reaches the ranks that
    /// have run out of batches.
    pub fn build_external(self, learning_rate: f64) -> Result<DistributedTrainer<M>> {
        if !self.groups.is_empty() {
            return Err(Error::input("groups have built-in optimizers; use build with them"));
        }
        if self.is_layer_by_layer {
            return Err(Error::input(
                "layer_by_layer updates one parameter at a time, which needs a built-in optimizer; \
                 use build with it",
            ));
        }
        self.start(learning_rate, None)
    }

    fn assign(mut self, role: Role, what: &str, select: impl Fn(&Parameter) -> bool) -> Self {
        let mut selected = false;
        for entry in &mut self.entries {
            if [UNSELECTED, role].contains(&entry.role) && select(&entry.parameter) {
                entry.role = role;
                selected = true;
            }
        }
        if !selected {
            self.empty_selection.get_or_insert_with(|| what.to_owned());
        }
        self
    }

    fn codec_tag(
        mut self,
        what: &str,
        select: impl Fn(&Parameter) -> bool,
        change: impl Fn(&mut Entry),
    ) -> Self {
        let is_selected = |entry: &&mut Entry| entry.role.is_trained() && select(&entry.parameter);
        let mut selected = self.entries.iter_mut().filter(is_selected).peekable();
        if selected.peek().is_none() {
            self.empty_selection.get_or_insert_with(|| what.to_owned());
        }
        selected.for_each(change);
        self
    }
}
