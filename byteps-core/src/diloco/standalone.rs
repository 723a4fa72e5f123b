//! DiLoCo in a loop that has no trainer, such as PyTorch's. The optimizer then compares the ranks' settings
//! and takes in joiners by itself.

use super::{DiLoCo, LocalWeights, OuterOptimizer};
use crate::runtime::{Admission, StateTransfer};
use crate::{Compression, Error, ErrorKind, OnLoss, Op, Result, Runtime};

impl OuterOptimizer {
    /// Gives all ranks rank 0's `weights`, whose tensors have these `lengths`. A joiner waits for the other
    /// ranks' next outer step, and gets the shared weights.
    ///
    /// # Errors
    ///
    /// [`Input`](ErrorKind::Input) if a setting is wrong. The job ends if the ranks' settings differ.
    pub fn start(
        job: &Runtime,
        settings: DiLoCo,
        compression: Compression,
        lengths: &[usize],
        weights: &mut dyn LocalWeights,
    ) -> Result<Self> {
        settings.check(lengths.len())?;
        let (bps, _) = job.claim("diloco", None);
        let mut outer = Self::new(&bps, settings, compression, lengths, weights)?;
        if bps.is_outside() {
            outer.admit()?;
            outer.has_just_joined = true;
        } else {
            outer.shared = outer.commit(|outer, view| {
                outer.check_ranks_agree(view)?;
                let mut first = outer.shared.clone();
                view.broadcast("first weights", &mut first, 0).map(|()| first)
            })?;
        }
        outer.adopt_shared(weights)?;
        outer.group_ranks(weights).map(|()| outer)
    }

    fn check_ranks_agree(&self, view: &Runtime) -> Result<()> {
        let own = format!(
            "{}, the compression {}, and {} weights in {} tensors (layout {:08x})",
            self.settings.describe(),
            self.compression,
            self.shared.len(),
            self.starts.len() - 1,
            xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&self.starts)) as u32
        );
        let all = view.all_gather_values("settings", &own)?;
        let Some(rank) = all.iter().position(|other| *other != all[0]) else { return Ok(()) };
        let message = format!(
            "the ranks' DiLoCo differs: rank 0 has {}, but rank {rank} has {}",
            all[0], all[rank]
        );
        Err(view.fail(ErrorKind::Mismatch, &message))
    }

    /// Takes in the processes that wait, and gives them the shared state.
    fn admit(&mut self) -> Result<()> {
        let bps = self.bps.clone();
        let mut hand_over = |transfer: &mut StateTransfer<'_>| {
            self.check_ranks_agree(transfer.runtime())?;
            self.hand_over(transfer)
        };
        match bps.admit(!bps.is_outside(), 0, &|| false, Some(&mut hand_over))? {
            (view, Admission::TooFew(verdict)) => {
                Err(view.fail(verdict.kind(), &verdict.to_string()))
            }
            _ => Ok(()),
        }
    }

    /// Makes the outer step that is due, and then takes in joiners. Returns whether any rank still trains.
    fn outer_step(&mut self, weights: &mut dyn LocalWeights) -> Result<bool> {
        let wants_joiners = self.commit(|outer, view| {
            let own = [u8::from(view.has_joiners() || view.has_too_few_ranks())];
            let asking = (view.on_loss() != OnLoss::Stop)
                .then(|| view.push_pull_async("joiners", own, Op::Max));
            outer.receive(view)?;
            asking.map_or(Ok(false), |asking| Ok(asking?.wait()?.0 == [1]))
        })?;
        let is_any_training = self.apply(weights)?;
        if wants_joiners && is_any_training {
            self.admit()?;
        }
        self.group_ranks(weights).map(|()| is_any_training)
    }

    /// Does what is due after an inner step. Every step has the same weight in the average.
    ///
    /// # Errors
    ///
    /// If the job has ended, or the weights cannot be read or written.
    pub fn end_step(&mut self, weights: &mut dyn LocalWeights) -> Result<()> {
        // A restarted program may have loaded old weights since it joined, which would pull the job back.
        if std::mem::take(&mut self.has_just_joined) {
            self.adopt_shared(weights)?;
        }
        self.group_ranks(weights)?;
        self.count_step(weights, 1.0, true)?;
        if self.is_due() {
            self.outer_step(weights)?;
        }
        Ok(())
    }

    /// Waits until all ranks have called it, and gives each the shared weights, with all ranks' steps in them.
    ///
    /// # Errors
    ///
    /// As for [`end_step`](Self::end_step).
    pub fn finish(&mut self, weights: &mut dyn LocalWeights) -> Result<()> {
        self.finish_with(weights, Self::outer_step)
    }

    /// Takes a saved state. All ranks must load the same one. A joiner keeps the job's state instead, until it
    /// has made a step.
    ///
    /// # Errors
    ///
    /// [`Input`](ErrorKind::Input) if the state is of another model.
    pub fn load(&mut self, shared: &[f32], momentum: &[f32], clock: u64) -> Result<()> {
        if [shared.len(), momentum.len()] != [self.shared.len(); 2] {
            return Err(Error::input(format_args!(
                "the saved state of DiLoCo has {} weights, but the parameters have {}",
                shared.len(),
                self.shared.len()
            )));
        }
        if !self.has_just_joined {
            self.restore_alone(shared, momentum, clock);
        }
        Ok(())
    }
}
