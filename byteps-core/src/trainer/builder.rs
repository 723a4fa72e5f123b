//! A trainer's settings, and its start: the ranks compare models and take the root's values.

use super::agreement::{self, Description};
use super::control::Control;
use super::exchange::Outlook;
use super::model::{Model, Parameter};
use super::replica::{Entry, Role};
use super::slot::Slot;
use super::snapshot::{Buffers, take_roots_values};
use super::{DistributedTrainer, Group, Trained};
use crate::log::{Text, info};
use crate::optim::{Optimizer, check_non_negative};
use crate::{Error, Result, Runtime};

/// The settings of a [`DistributedTrainer`], from [`DistributedTrainer::builder`].
///
/// [`group`](Self::group), [`freeze`](Self::freeze) and [`buffers`](Self::buffers) select
/// parameters. The first to select one decides what happens to it, and one that is left with
/// nothing is an error, since that is usually a misspelt name.
#[must_use]
pub struct TrainerBuilder<M> {
    bps: Runtime,
    /// An adapter's refusal waits here until `build`.
    model: Result<M>,
    /// In the order of their names.
    entries: Vec<Entry>,
    /// Those after the default group.
    groups: Vec<Group>,
    empty_selection: Option<String>,
    name: Option<String>,
    accumulation: usize,
    norm_max: Option<f64>,
    drift_check_interval: u64,
    is_layer_by_layer: bool,
}

const UNSELECTED: Role = Role::Trained { group: 0 };

impl<M: Model> TrainerBuilder<M> {
    pub(super) fn new(bps: &Runtime, model: Result<M>) -> Self {
        let parameters = model.as_ref().map(M::parameters).unwrap_or_default();
        let entry = |(index, parameter): (usize, Parameter)| {
            let role = if parameter.is_buffer() { Role::Buffer } else { UNSELECTED };
            Entry { index, parameter, role }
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

    fn start(mut self, rate: f64, optimizer: Option<Optimizer>) -> Result<DistributedTrainer<M>> {
        self.groups.insert(0, Group::new("default", rate, optimizer));
        self.model.as_ref().map_err(Error::clone)?;
        self.check_settings()?;
        let (bps, label) = self.claim_namespace();
        agreement::check_description(&bps, &label, &self.describe())?;
        // Only now, so that a rank whose model lacks a layer hears of that, and all refuse alike.
        self.check_roles()?;

        let (mut model, entries, groups) = (self.model?, self.entries, self.groups);
        let escalate = |error| bps.escalate(error);
        take_roots_values(&bps, &mut model, &entries).map_err(escalate)?;
        let mut trained = Vec::new();
        for entry in &entries {
            let Role::Trained { group } = entry.role else { continue };
            let slot =
                Slot::new(entry, &model, groups[group].optimizer.as_ref()).map_err(escalate)?;
            trained.push(Trained::new(entry.clone(), group, slot));
        }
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
            bps,
            label,
            model,
            entries,
            trained,
            groups,
            accumulation: self.accumulation,
            norm_max: self.norm_max,
            drift_check_interval: self.drift_check_interval,
            pending: Default::default(),
            pass: Default::default(),
            outlook: self.is_layer_by_layer.then(Outlook::default),
            due: Default::default(),
            verdict: None,
            steps: 0,
            skipped_steps: 0,
            warned_of_rates: false,
            warned_of_no_gradients: false,
        })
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
        Ok(())
    }

    /// A namespace that no other trainer has, and the trainer's name in messages.
    fn claim_namespace(&self) -> (Runtime, String) {
        let family = self.bps.namespace(&match &self.name {
            Some(name) => format!("trainer:{name}"),
            None => "trainer".to_owned(),
        });
        let id = family.next_trainer_id();
        let label = match &self.name {
            Some(name) => format!("trainer '{}'", Text(name)),
            None => format!("trainer {id}"),
        };
        (family.namespace(&id.to_string()), label)
    }

    fn describe(&self) -> Description {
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
            (format!("parameter '{}'", entry.name()), format!("{dtype}{shape:?}{place}{role}"))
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
        let settings = settings.map(|(name, value)| (format!("setting {name}"), value));
        parameters.chain(groups).chain(settings).collect()
    }
}
