//! A trainer's start: its settings are checked, and the ranks compare models and take the root's
//! values.

use super::agreement::{self, Description};
use super::builder::{TrainerBuilder, UNSELECTED};
use super::control::Control;
use super::exchange::Outlook;
use super::mode::{Mode, Needs};
use super::model::Model;
use super::replica::{Entry, Role, Sparsity};
use super::share_check::ShareCheck;
use super::slot::Slot;
use super::snapshot::{Buffers, take_roots_values};
use super::{DistributedTrainer, Group, ROOT, Trained};
use crate::compute::optim::{Optimizer, check_non_negative};
use crate::log::{Text, info, warning};
use crate::store_client::Clocks;
use crate::{Error, KVStore, Op, Result};

impl<M: Model> TrainerBuilder<M> {
    pub(super) fn start(
        mut self,
        rate: f64,
        optimizer: Option<Optimizer>,
    ) -> Result<DistributedTrainer<M>> {
        self.groups.insert(0, Group::new("default", rate, optimizer));
        self.model.as_ref().map_err(Error::clone)?;
        self.check_settings()?;
        self.choose_compression()?;
        let is_stored = self.choose_mode()?;
        let home = self.wishes.store.as_ref().map_or(&self.bps, KVStore::runtime);
        let optimizers = self.groups.iter().filter_map(|group| group.optimizer.as_ref());
        optimizers.filter(|_| is_stored).try_for_each(|known| home.formulas().learn(known))?;
        let (bps, label) = home.claim("trainer", self.name.as_deref());
        self.wishes.store.as_ref().and_then(KVStore::clocks).map_or(Ok(()), Clocks::meet)?;
        agreement::check_description(&bps, &label, &self.describe(is_stored))?;
        // Only now, so that a rank whose model lacks a layer hears of that, and all refuse alike.
        self.check_roles()?;

        let (mut model, entries, groups) = (self.model?, self.entries, self.groups);
        let escalate = |error| bps.escalate(error);
        take_roots_values(&bps, &mut model, &entries).map_err(escalate)?;
        let (mut trained, op) = (Vec::new(), if self.wishes.sums { Op::Sum } else { Op::Average });
        for entry in &entries {
            let Role::Trained { group } = entry.role else { continue };
            let optimizer = groups[group].optimizer.as_ref().filter(|_| !is_stored);
            let slot = Slot::new(entry, &model, optimizer).map_err(escalate)?;
            let how = (op, self.wishes.store.is_some());
            trained.push(Trained::new(&bps, entry.clone(), group, slot, how)?);
        }
        let mode = self.wishes.start(is_stored, &bps, (&mut model, &trained, &groups));
        let mode = mode.map_err(escalate)?;
        // Elsewhere the copies either come from the store, or are meant to differ.
        let may_drift = matches!(mode, Mode::Replicated);
        info!(
            "{label} trains {} of the model's {} tensors on {} rank(s) rank={}",
            trained.len(),
            entries.len(),
            bps.size(),
            bps.rank()
        );
        Ok(DistributedTrainer {
            buffers: Buffers::new(&mut model, &entries).map_err(escalate)?,
            control: Control::new(groups.len()),
            shares: ShareCheck::new(&bps, mode.is_async())?,
            bps,
            label,
            model,
            entries,
            trained,
            mode,
            groups,
            accumulation: self.accumulation,
            norm_max: self.norm_max,
            drift_check_interval: if may_drift { self.drift_check_interval } else { 0 },
            pending: Default::default(),
            pass: Default::default(),
            outlook: self.is_layer_by_layer.then(Outlook::default),
            due: Default::default(),
            verdict: None,
            steps: 0,
            skipped_steps: 0,
            skipped_in_a_row: 0,
            epoch: 0,
            progress: Default::default(),
            resume_check: None,
            unused: Default::default(),
            warned_of_rates: false,
        })
    }

    /// Leaves one with each entry whose gradient is compressed, and with no other.
    fn choose_compression(&mut self) -> Result<()> {
        let of_store = self.wishes.store.as_ref().map(KVStore::compression).transpose()?;
        let usual = self.compression.or(of_store);
        let mut doubled = None;
        for entry in &mut self.entries {
            let own = entry.compression.take();
            let compression = own.or(usual).filter(|compression| !compression.is_none());
            let (Some(compression), Role::Trained { group }) = (compression, entry.role) else {
                continue;
            };
            compression.check()?;
            if entry.sparsity == Sparsity::Dense {
                entry.compression = Some(compression);
                let optimizer = self.groups[group].optimizer.as_ref();
                let parts = optimizer.map(|optimizer| optimizer.parts(entry.parameter.layout()));
                let has_momentum = parts.into_iter().flatten().any(|(part, _)| part == "momentum");
                doubled =
                    doubled.or((has_momentum && compression.momentum > 0.0).then_some(compression));
            } else if own.is_some() {
                let name = entry.name();
                return Err(Error::input(format_args!(
                    "parameter '{name}' is sparse, and rows are not compressed"
                )));
            } else if compression.momentum > 0.0 && self.bps.rank() == ROOT {
                warning!(
                    "parameter '{}' is sparse, so it gets none of the momentum of the compression \
                     {compression}; give its optimizer momentum",
                    entry.name()
                );
            }
        }
        if let Some(compression) = doubled.filter(|_| self.bps.rank() == ROOT) {
            warning!(
                "both the optimizer and the compression {compression} have momentum, which multiplies \
                 the two; leave it out of the optimizer"
            );
        }
        Ok(())
    }

    /// Returns whether a store makes the updates.
    fn choose_mode(&mut self) -> Result<bool> {
        let is_sparse =
            |entry: &Entry| entry.role.is_trained() && entry.sparsity != Sparsity::Dense;
        let is_stored = self.wishes.resolve(&Needs {
            ranks: self.bps.size(),
            has_sparse: self.entries.iter().any(is_sparse),
            is_external: self.groups[0].optimizer.is_none(),
            is_layer_by_layer: self.is_layer_by_layer,
            clips: self.norm_max.is_some(),
            compresses: self.entries.iter().any(|entry| entry.compression.is_some()),
        })?;
        if let Some(elastic) = &self.wishes.elastic {
            if let Some(doubt) = elastic.check(self.bps.size())?.filter(|_| self.bps.rank() == ROOT)
            {
                warning!("{doubt}");
            }
            for group in &mut self.groups {
                (group.optimizer, group.lead) = elastic.adapt(group.optimizer.take())?;
            }
        }
        Ok(is_stored)
    }

    fn check_settings(&self) -> Result<()> {
        for (at, group) in self.groups.iter().enumerate() {
            check_non_negative("the learning rate", group.rate)?;
            group.optimizer.iter().try_for_each(Optimizer::validate)?;
            if self.groups[..at].iter().any(|earlier| earlier.name == group.name) {
                let name = Text(&group.name);
                return Err(Error::input(format_args!("two groups are named '{name}'")));
            }
        }
        let same_name = |pair: &&[Entry]| pair[0].parameter.name() == pair[1].parameter.name();
        if let Some(pair) = self.entries.windows(2).find(same_name) {
            let name = pair[0].name();
            return Err(Error::input(format_args!("two parameters are named '{name}'")));
        }
        if self.accumulation == 0 {
            return Err(Error::input("accumulate needs at least 1 batch"));
        }
        match self.norm_max {
            Some(norm) if norm.is_nan() || norm <= 0.0 => {
                Err(Error::input(format_args!("clip_norm is {norm}; it must be above 0")))
            }
            Some(_) if self.is_layer_by_layer => Err(Error::input(
                "clip_norm needs all gradients before the first update, and layer_by_layer does \
                 not wait for them; leave out one of the two",
            )),
            _ => Ok(()),
        }
    }

    fn check_roles(&self) -> Result<()> {
        let Some(first) = self.entries.first() else {
            return Err(Error::input("the model has no parameters; create its layers first"));
        };
        if let Some(what) = &self.empty_selection {
            return Err(Error::input(format_args!(
                "{what} selects no parameter that is still free; names look like '{}'",
                first.name()
            )));
        }
        if !self.entries.iter().any(|entry| entry.role.is_trained()) {
            return Err(Error::input("every parameter is frozen or a buffer: nothing to train"));
        }
        for entry in self.entries.iter().filter(|entry| entry.parameter.dtype().is_float()) {
            let Role::Trained { group } = entry.role else { continue };
            let (dtype, optimizer) =
                (entry.parameter.dtype(), self.groups[group].optimizer.as_ref());
            if let Some(why) = optimizer.and_then(|optimizer| optimizer.objection(dtype)) {
                return Err(Error::input(format_args!(
                    "parameter '{}' is {dtype}, and {why}",
                    entry.name()
                )));
            }
        }
        Ok(())
    }

    fn describe(&self, is_stored: bool) -> Description {
        let parameters = self.entries.iter().map(|entry| {
            let role = match entry.role {
                UNSELECTED => String::new(),
                Role::Trained { group } => {
                    format!(" in group '{}'", Text(&self.groups[group].name))
                }
                Role::Frozen => " frozen".to_owned(),
                Role::Buffer => " buffer".to_owned(),
            };
            let (dtype, shape) = (entry.parameter.dtype(), entry.parameter.shape());
            // A device rounds differently, so a replica there would drift from one on a host.
            let place = if entry.is_on_device() { " on a device" } else { "" };
            let rows =
                ["", " with sparse gradients", " with sparse weights"][entry.sparsity as usize];
            let codec = entry.compression.map(|codec| format!(" with the compression {codec}"));
            let what = format!("{dtype}{shape:?}{place}{role}{rows}{}", codec.unwrap_or_default());
            (format!("parameter '{}'", entry.name()), what)
        });
        let groups = self.groups.iter().enumerate().map(|(at, group)| {
            let optimizer = group.optimizer.as_ref().map_or("external".into(), Optimizer::describe);
            (format!("group {at} ('{}')", Text(&group.name)), optimizer)
        });
        let settings = [
            ("clip_norm", self.norm_max.map_or("off".into(), |norm| norm.to_string())),
            ("drift_check_interval", self.drift_check_interval.to_string()),
            ("layer_by_layer", self.is_layer_by_layer.to_string()),
        ];
        let settings = settings.into_iter().chain(self.wishes.describe(is_stored));
        let settings = settings.map(|(name, value)| (format!("setting {name}"), value));
        parameters.chain(groups).chain(settings).collect()
    }
}
