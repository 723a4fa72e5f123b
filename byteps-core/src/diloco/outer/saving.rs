//! What a checkpoint holds of the outer optimizer, and how that is restored.

use std::ops::Range;

use super::OuterOptimizer;
use crate::diloco::exchange::{Exchange, reduction};
use crate::diloco::sites::change_name;
use crate::runtime::Residuals;
use crate::tensor::values::Layout;
use crate::{DType, DiLoCo, OnLoss, Result, Runtime};

/// What a checkpoint must have, besides the shared weights and the momentum, to go on with the same bits.
pub(crate) struct OuterProgress {
    /// The clock, and then the period, the fragments and the delay that it counts for.
    pub counts: [i64; 4],
    /// The average that has been received and not applied. It is empty if there is none.
    pub average: Vec<f32>,
    /// This rank's samples for each tensor, or `None` if its own weights were not restored.
    pub samples: Option<Vec<f64>>,
}

impl OuterOptimizer {
    fn counts(&self) -> [i64; 4] {
        let DiLoCo { period, fragments, delay, .. } = self.settings;
        [self.clock, period, fragments as u64, delay].map(|count| count as i64)
    }

    /// Returns what a checkpoint needs. All ranks of the `view` must call it.
    pub(crate) fn progress(&mut self, view: &Runtime) -> Result<OuterProgress> {
        let of_tensors = |(tensors, &samples): (&Range<usize>, &f64)| vec![samples; tensors.len()];
        let samples = self.fragments.iter().zip(&self.samples).flat_map(of_tensors).collect();
        Ok(OuterProgress {
            counts: self.counts(),
            average: self.receive(view)?.into(),
            samples: Some(samples),
        })
    }

    /// Takes a saved state. If the period, the fragments or the delay have changed, a new period begins. That
    /// loses nothing, since the ranks' own weights still have the changes that were under way.
    pub(crate) fn restore(
        &mut self,
        view: &Runtime,
        shared: &[f32],
        momentum: &[f32],
        saved: OuterProgress,
    ) {
        self.shared.copy_from_slice(shared);
        self.momentum.copy_from_slice(momentum);
        let is_same_schedule = saved.counts[1..] == self.counts()[1..] && saved.counts[0] >= 0;
        self.clock = if is_same_schedule { saved.counts[0] as u64 } else { 0 };
        for (samples, tensors) in self.samples.iter_mut().zip(&self.fragments) {
            let own = saved.samples.as_ref().map_or(0.0, |samples| samples[tensors.start]);
            // The changes of an exchange that is dropped must get some weight in the next.
            *samples = if is_same_schedule { own } else { own.max(1.0) };
        }
        let fragment = self.current_fragment();
        let fits = saved.average.len() == self.elements_of(self.fragments[fragment].clone()).len();
        self.exchange = (is_same_schedule && fits && !self.is_due()).then(|| {
            Exchange::arrived(fragment, saved.average, self.compression, view.view_number())
        });
    }

    /// Takes a state that one rank has saved by itself, so without the exchange that was under way.
    pub(in crate::diloco) fn restore_alone(
        &mut self,
        shared: &[f32],
        momentum: &[f32],
        clock: u64,
    ) {
        let [_, period, fragments, delay] = self.counts();
        let counts = [clock as i64, period, fragments, delay];
        let samples = Some(vec![1.0; self.starts.len() - 1]);
        self.restore(
            &self.bps.clone(),
            shared,
            momentum,
            OuterProgress { counts, average: Vec::new(), samples },
        );
    }

    /// The residuals of each fragment's compression. Only a job whose ranks are all leaders can save them.
    pub(crate) fn residuals(&self, view: &Runtime) -> Vec<(String, Residuals<'_>)> {
        let sites =
            self.sites.as_ref().filter(|sites| sites.are_single && view.on_loss() == OnLoss::Stop);
        let Some(leaders) = sites.and_then(|sites| sites.leaders.as_ref()) else {
            return Vec::new();
        };
        let of_fragment = |(fragment, tensors): (usize, &Range<usize>)| {
            let layout = Layout { dtype: DType::F32, len: self.elements_of(tensors.clone()).len() };
            let residuals = leaders.all_reduce_residuals(
                &change_name(fragment),
                layout,
                reduction(self.compression),
            );
            Some((format!("DiLoCo's fragment {fragment} of {}", self.fragments.len()), residuals?))
        };
        self.fragments.iter().enumerate().filter_map(of_fragment).collect()
    }
}
