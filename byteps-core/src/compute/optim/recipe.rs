//! An optimizer as plain data, which can be sent to the owner of a stored value.

use serde::{Deserialize, Serialize};

use super::custom::Custom;
use super::mxnet::Mxnet;
use super::{Adam, AdamW, Formulas, Optimizer, Sgd, UpdateRule};

/// An optimizer's name and settings, in a form that can be sent to an owner. The learning rate is
/// not taken from here, since each update is given its own.
#[derive(Serialize, Deserialize)]
pub(crate) struct Recipe {
    /// The name that [`Optimizer::family`] returns.
    pub family: String,
    settings: Vec<f64>,
}

impl Optimizer {
    /// Names the kind of optimizer, whatever its settings. Checkpoints hold these names.
    pub(crate) fn family(&self) -> String {
        match &self.0 {
            UpdateRule::Sgd(_) => "sgd".into(),
            UpdateRule::Adam(_) => "adam".into(),
            UpdateRule::AdamW(_) => "adamw".into(),
            UpdateRule::Mxnet(mxnet) => format!("mxnet:{}", mxnet.name()),
            UpdateRule::Custom(custom) => format!("custom:{}", custom.formula.name),
        }
    }

    pub(crate) fn recipe(&self) -> Recipe {
        let settings = match &self.0 {
            UpdateRule::Sgd(sgd) => sgd.settings(),
            UpdateRule::Adam(adam) | UpdateRule::AdamW(AdamW(adam)) => adam.settings(),
            UpdateRule::Mxnet(mxnet) => mxnet.settings.into(),
            UpdateRule::Custom(custom) => custom.settings.clone(),
        };
        Recipe { family: self.family(), settings }
    }
}

impl Recipe {
    /// Rebuilds the optimizer. Returns `None` if its name or settings are invalid, or if it needs a
    /// custom formula that this process lacks.
    pub fn optimizer(&self, formulas: &Formulas) -> Option<Optimizer> {
        let settings = &self.settings[..];
        let optimizer =
            Optimizer(match self.family.split_once(':').unwrap_or((&self.family, "")) {
                ("sgd", _) => UpdateRule::Sgd(Sgd::from_settings(0.0, settings)?),
                ("adam", _) => UpdateRule::Adam(Adam::from_settings(0.0, settings)?),
                ("adamw", _) => UpdateRule::AdamW(AdamW(Adam::from_settings(0.0, settings)?)),
                ("mxnet", name) => {
                    let mut mxnet = Mxnet::named(name)?;
                    mxnet.settings = settings.try_into().ok()?;
                    UpdateRule::Mxnet(mxnet)
                }
                ("custom", name) => {
                    let formula = formulas.find(name)?;
                    UpdateRule::Custom(Custom {
                        formula,
                        learning_rate: 0.0,
                        settings: settings.into(),
                    })
                }
                _ => return None,
            });
        optimizer.validate().is_ok().then_some(optimizer)
    }
}
