//! The settings of elastic averaging and Downpour.

use crate::compute::optim::Optimizer;
use crate::{Error, Result};

/// Settings for training in which each rank trains its own copy of the model, and only periodically
/// exchanges with the *centre*, a shared copy that the owners store. It follows Zhang, Choromanska
/// and LeCun, "Deep learning with Elastic Averaging SGD" (2015). Give it to
/// [`TrainerBuilder::elastic`](crate::TrainerBuilder::elastic).
///
/// The centre is the trained model: evaluate it with
/// [`with_centre`](crate::DistributedTrainer::with_centre), and end with
/// [`finish_training`](crate::DistributedTrainer::finish_training).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Elastic {
    pub(super) algorithm: Algorithm,
    alpha: Option<f64>,
    pub(super) period: u64,
    pub(super) is_synchronous: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Algorithm {
    Easgd,
    Eamsgd,
    Downpour,
}

/// The default for `Elastic::alpha` times the number of ranks. The EASGD paper calls that product
/// `beta`.
const ALPHA_OF_ALL: f64 = 0.9;
/// EAMSGD's default momentum, which is the EASGD paper's `delta`.
const MOMENTUM: f64 = 0.99;
/// The default number of steps between a rank's exchanges with the shared copy of the weights,
/// which is the EASGD paper's `tau`.
const PERIOD: u64 = 10;

impl Elastic {
    fn new(algorithm: Algorithm) -> Self {
        Self { algorithm, alpha: None, period: PERIOD, is_synchronous: false }
    }

    /// Elastic averaging SGD. Each rank trains its own weights `x`. Every `period` steps it moves
    /// the centre `c`, a shared copy of the weights, by `alpha * (x - c)`, and `x` by as much the
    /// other way. It works with any optimizer.
    pub fn easgd() -> Self {
        Self::new(Algorithm::Easgd)
    }

    /// EASGD with Nesterov's momentum on each rank. The optimizer must be an [`Sgd`](crate::Sgd),
    /// whose momentum is used, or the EASGD paper's 0.99 if it has none. The model holds the point
    /// at which the next gradient is taken: the weights plus that momentum times the velocity.
    pub fn eamsgd() -> Self {
        Self::new(Algorithm::Eamsgd)
    }

    /// Downpour SGD. Every `period` steps, a rank adds the change in its weights over those steps
    /// to a shared copy of the weights, and goes on from the result. The EASGD paper found periods
    /// of 16 and more unstable.
    pub fn downpour() -> Self {
        Self::new(Algorithm::Downpour)
    }

    /// Sets how strongly a rank's weights and the shared copy of the weights pull at each other.
    /// The default is 0.9 divided by the number of ranks. It must be above 0 and below 1, and if
    /// synchronous below `2 / (ranks + 1)`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha: Some(alpha), ..self }
    }

    /// Makes a rank exchange changes with the shared copy of the weights once in this many of its
    /// steps. The default is 10.
    pub fn period(self, steps: u64) -> Self {
        Self { period: steps, ..self }
    }

    /// Makes all ranks exchange changes with the shared copy of the weights at the same step, so
    /// that they see the same copy. That gives the same bits on every run. By default no rank waits
    /// for another.
    pub fn synchronous(self) -> Self {
        Self { is_synchronous: true, ..self }
    }

    pub(super) fn name(&self) -> &'static str {
        match self.algorithm {
            Algorithm::Easgd => "EASGD",
            Algorithm::Eamsgd => "EAMSGD",
            Algorithm::Downpour => "Downpour",
        }
    }

    pub(super) fn describe(&self) -> String {
        let alpha = self.alpha.map_or(String::new(), |alpha| format!(" and alpha {alpha}"));
        let timing = if self.is_synchronous { "synchronous" } else { "asynchronous" };
        format!("{timing} {} with period {}{alpha}", self.name(), self.period)
    }

    /// EASGD's alpha in a job of so many `ranks`: the user's value, or else the default.
    pub(super) fn alpha_among(&self, ranks: usize) -> f64 {
        self.alpha.unwrap_or(ALPHA_OF_ALL / ranks as f64)
    }

    /// Refuses settings that cannot be stable, and returns a warning for those that may not be.
    ///
    /// Where the loss is flat, the ranks' distance from the shared copy of the weights is
    /// multiplied by `1 - (ranks + 1) * alpha` when all exchange with that copy at once, and by
    /// `1 - 2 * alpha` when one rank does. The warning is for an alpha with which only the latter
    /// shrinks the distance.
    pub(super) fn check(&self, ranks: usize) -> Result<Option<String>> {
        if self.period == 0 {
            return Err(Error::input("the period must be at least 1 step"));
        }
        let Some(alpha) = self.alpha else { return Ok(None) };
        if self.algorithm == Algorithm::Downpour {
            return Err(Error::input("Downpour has no alpha"));
        }
        let together = 2.0 / (ranks + 1) as f64;
        let usual = ALPHA_OF_ALL / ranks as f64;
        let limit = if self.is_synchronous { together } else { 1.0 };
        if !(alpha > 0.0 && alpha < limit) {
            return Err(Error::input(format_args!(
                "alpha is {alpha}, which cannot be stable with {ranks} rank(s): it must be above 0 \
                 and below {limit:.4}; the default is {usual:.4}"
            )));
        }
        Ok((alpha >= together).then(|| {
            format!(
                "alpha is {alpha}, which is stable only while the {ranks} ranks take turns; exchanges \
                 that overlap need it below {together:.4}"
            )
        }))
    }

    /// For EAMSGD, replaces SGD by Nesterov's method. Returns the *lookahead*: the model holds the
    /// weights plus that number times the optimizer's velocity. It is 0 for the other algorithms.
    pub(super) fn adapt(&self, optimizer: &mut Option<Optimizer>) -> Result<f64> {
        if self.algorithm != Algorithm::Eamsgd {
            return Ok(0.0);
        }
        let Some([momentum, decay]) = optimizer.as_ref().and_then(Optimizer::as_sgd) else {
            return Err(Error::input(
                "EAMSGD needs Sgd; with any other optimizer use Elastic::easgd",
            ));
        };
        let momentum = if momentum > 0.0 { momentum } else { MOMENTUM };
        *optimizer = Some(Optimizer::mxnet("nag", &[("momentum", momentum), ("wd", decay)])?);
        Ok(momentum)
    }
}
