//! An optimizer as plain data, which can travel to an owner.

use serde::{Deserialize, Serialize};

use super::custom::Custom;
use super::mxnet::Mxnet;
use super::{Adam, AdamW, Formulas, Optimizer, Rule, Sgd};

/// The learning rate is not part of it, since each update is given its own.
#[derive(Serialize, Deserialize)]
pub(crate) struct Recipe {
    /// As [`Optimizer::family`] gives it.
    pub family: String,
    settings: Vec<f64>,
}

impl Optimizer {
    /// Names the formula, whatever its settings. Checkpoints hold these names.
    pub(crate) fn family(&self) -> String {
        match &self.0 {
            Rule::Sgd(_) => "sgd".into(),
            Rule::Adam(_) => "adam".into(),
            Rule::AdamW(_) => "adamw".into(),
            Rule::Mxnet(mxnet) => format!("mxnet:{}", mxnet.name()),
            Rule::Custom(custom) => format!("custom:{}", custom.code.name),
        }
    }

    pub(crate) fn recipe(&self) -> Recipe {
        let settings = match &self.0 {
            Rule::Sgd(sgd) => sgd.settings(),
            Rule::Adam(adam) | Rule::AdamW(AdamW(adam)) => adam.settings(),
            Rule::Mxnet(mxnet) => mxnet.settings.into(),
            Rule::Custom(custom) => custom.settings.clone(),
        };
        Recipe { family: self.family(), settings }
    }
}

impl Recipe {
    /// `None` if it makes no sense, or needs a formula that this process lacks.
    pub fn optimizer(&self, formulas: &Formulas) -> Option<Optimizer> {
        let settings = &self.settings[..];
        let optimizer =
            Optimizer(match self.family.split_once(':').unwrap_or((&self.family, "")) {
                ("sgd", _) => Rule::Sgd(Sgd::from_settings(0.0, settings)?),
                ("adam", _) => Rule::Adam(Adam::from_settings(0.0, settings)?),
                ("adamw", _) => Rule::AdamW(AdamW(Adam::from_settings(0.0, settings)?)),
                ("mxnet", name) => {
                    let mut mxnet = Mxnet::named(name)?;
                    mxnet.settings = settings.try_into().ok()?;
                    Rule::Mxnet(mxnet)
                }
                ("custom", name) => {
                    let code = formulas.find(name)?;
                    Rule::Custom(Custom { code, learning_rate: 0.0, settings: settings.into() })
                }
                _ => return None,
            });
        optimizer.validate().ok().map(|()| optimizer)
    }
}
