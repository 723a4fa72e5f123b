//! DiLoCo's settings, and the fragments that follow from them.

use std::ops::Range;

use crate::{Error, Result};

const PERIOD_MAX: u64 = 1_000_000;

/// The settings of DiLoCo, for [`TrainerBuilder::diloco`](crate::TrainerBuilder::diloco).
///
/// Each site trains by itself, with the trainer's optimizer. Once in a [`period`](Self::period), the sites
/// average their changes, and apply that average to the weights that they share, with Nesterov's momentum
/// (Douillard and others, 2023). The defaults are that paper's, except for its period of 500.
///
/// ```
/// # use byteps_core::DiLoCo;
/// let plain = DiLoCo::new();
/// let streaming = DiLoCo::new().period(120).fragments(4).delay(5).mix(0.5).site("paris");
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct DiLoCo {
    pub(super) period: u64,
    pub(super) outer_rate: f64,
    pub(super) outer_momentum: f64,
    pub(super) fragments: usize,
    pub(super) delay: u64,
    pub(super) mix: f64,
    pub(super) site: Option<String>,
}

impl Default for DiLoCo {
    fn default() -> Self {
        Self::new()
    }
}

impl DiLoCo {
    /// An outer step on the whole model every 100 steps, with the rate 0.7 and the momentum 0.9.
    pub fn new() -> Self {
        let (outer_rate, outer_momentum) = (0.7, 0.9);
        Self {
            period: 100,
            outer_rate,
            outer_momentum,
            fragments: 1,
            delay: 0,
            mix: 0.0,
            site: None,
        }
    }

    /// Sets after how many steps each weight is exchanged again.
    #[must_use]
    pub fn period(self, steps: u64) -> Self {
        Self { period: steps, ..self }
    }

    /// Sets the learning rate of the outer step. With 1 and no momentum, the step averages the sites' weights.
    #[must_use]
    pub fn outer_learning_rate(self, rate: f64) -> Self {
        Self { outer_rate: rate, ..self }
    }

    /// Sets the Nesterov momentum of the outer step.
    #[must_use]
    pub fn outer_momentum(self, momentum: f64) -> Self {
        Self { outer_momentum: momentum, ..self }
    }

    /// Cuts the model into this many runs of whole tensors, which are exchanged in turn. The number must
    /// divide the period.
    #[must_use]
    pub fn fragments(self, fragments: usize) -> Self {
        Self { fragments, ..self }
    }

    /// Sends each fragment this many steps before its outer step, so that training goes on meanwhile.
    #[must_use]
    pub fn delay(self, steps: u64) -> Self {
        Self { delay: steps, ..self }
    }

    /// Sets how much of its own weights a site keeps at an outer step. With 0 it takes the shared weights,
    /// and so drops what it has learnt during the [`delay`](Self::delay).
    #[must_use]
    pub fn mix(self, own_part: f64) -> Self {
        Self { mix: own_part, ..self }
    }

    /// Names this rank's site, in place of `BYTEPS_SITE`. The ranks of a site average their gradients at every
    /// step. A rank without a name is a site by itself.
    #[must_use]
    pub fn site(self, name: impl Into<String>) -> Self {
        Self { site: Some(name.into()), ..self }
    }

    /// The steps from one fragment's outer step to the next fragment's.
    pub(super) fn interval(&self) -> u64 {
        self.period / self.fragments as u64
    }

    /// Fails unless the settings suit a model of so many `tensors`.
    pub(crate) fn check(&self, tensors: usize) -> Result<()> {
        let Self { period, outer_rate, outer_momentum, fragments, delay, mix, .. } = *self;
        let fault = if !(1..=PERIOD_MAX).contains(&period) {
            format!("period is {period}, but must be from 1 to {PERIOD_MAX} steps")
        } else if !(1..=tensors).contains(&fragments) {
            format!(
                "fragments are {fragments}, but must be from 1 to the {tensors} trained tensor(s)"
            )
        } else if !period.is_multiple_of(fragments as u64) {
            format!("period is {period}, but must be a multiple of the {fragments} fragments")
        } else if delay >= self.interval() {
            format!(
                "delay is {delay}, but must be below {}, the period over the fragments",
                self.interval()
            )
        } else if !(outer_rate > 0.0 && outer_rate.is_finite()) {
            format!("outer learning rate is {outer_rate}, but must be above 0")
        } else if !(0.0..1.0).contains(&outer_momentum) {
            format!("outer momentum is {outer_momentum}, but must be at least 0 and below 1")
        } else if !(0.0..1.0).contains(&mix) {
            format!("mix is {mix}, but must be at least 0 and below 1")
        } else {
            return Ok(());
        };
        Err(Error::input(format_args!("DiLoCo's {fault}")))
    }

    /// The settings that must be equal on all ranks.
    pub(crate) fn describe(&self) -> String {
        let Self { period, outer_rate, outer_momentum, fragments, delay, mix, .. } = self;
        format!(
            "period {period}, outer rate {outer_rate}, outer momentum {outer_momentum}, \
             {fragments} fragment(s), delay {delay}, mix {mix}"
        )
    }

    /// Returns the tensors of each fragment, so that the fragments are about equally long. Tensor `i` has the
    /// elements from `starts[i]` to `starts[i + 1]`.
    pub(super) fn cut(&self, starts: &[usize]) -> Vec<Range<usize>> {
        let tensors = starts.len() - 1;
        let mut first = 0;
        let next = |left: usize| {
            let goal = starts[first] + (starts[tensors] - starts[first]) / left;
            let ends = if left == 1 { tensors..=tensors } else { first + 1..=tensors + 1 - left };
            let end = ends.min_by_key(|&end| starts[end].abs_diff(goal)).unwrap_or(tensors);
            std::mem::replace(&mut first, end)..end
        };
        (1..=self.fragments).rev().map(next).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fragments_are_even_and_never_empty() {
        let cut = |fragments, starts: &[usize]| DiLoCo::new().fragments(fragments).cut(starts);
        assert_eq!(cut(2, &[0, 10, 20, 30, 60]), [0..3, 3..4]);
        assert_eq!(cut(3, &[0, 1, 2, 100]), [0..1, 1..2, 2..3]);
        assert_eq!(cut(3, &[0, 90, 95, 100, 100]), [0..1, 1..2, 2..4]);
    }
}
