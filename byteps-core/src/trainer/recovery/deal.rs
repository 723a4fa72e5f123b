//! Which ranks share a batch, and the samples that go back when one of those is lost.
//!
//! A sample is known by its *position* in the epoch's order. The returned samples come first in the next
//! batch, and an epoch does not end while there are any.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::runtime::ViewPlan;
use crate::trainer::minibatch::{BatchPlace, DataOrder, DataPlace};
use crate::trainer::sharder::permutation;
use crate::trainer::{Model, Replica};
use crate::{Error, ErrorKind, Result};

/// The job ends when this many ranks, one after another, were lost while they had the same sample.
pub(super) const LOSSES_MAX: usize = 4;

/// The same for ranks that step by themselves. Those give back many batches at once, so a few losses by
/// chance would often have a sample in common.
const LOSSES_BETWEEN_MEETINGS_MAX: usize = 12;

/// The most samples that an error message lists.
const LISTED_MAX: usize = 16;

/// The ranks to which a batch's samples are dealt in turn.
#[derive(Clone)]
pub(in crate::trainer) struct Deal {
    pub ranks: usize,
    /// This rank's place among them.
    pub own: usize,
    /// The view that has those ranks, if a lost one's samples must go back.
    view: Option<Arc<ViewPlan>>,
}

/// A batch whose samples go back if one of its ranks is lost before they count.
pub(super) struct DealtBatch {
    pub place: BatchPlace,
    deal: Deal,
    /// The returned samples with which the batch begins.
    retaken: Vec<(u64, usize)>,
}

impl DealtBatch {
    /// Lists the samples that the rank at index `rank` of the deal has got, each with its count of losses.
    pub fn share_of(&self, rank: usize) -> Vec<(u64, usize)> {
        let fresh = (self.place.start.cursor..).map(|position| (position, 0));
        let all = self.retaken.iter().copied().chain(fresh).take(self.place.samples as usize);
        all.skip(rank).step_by(self.deal.ranks).collect()
    }

    /// Lists the samples of the ranks that a later `view` lacks, each with its count of losses, this one
    /// included.
    fn lost_before(&self, view: &ViewPlan) -> Vec<(u64, usize)> {
        let Some(dealt_in) = self.deal.view.as_ref().filter(|one| one.number != view.number) else {
            return Vec::new();
        };
        let is_lost = |&rank: &usize| view.member(dealt_in.ranks()[rank].id).is_none();
        let samples = (0..self.deal.ranks).filter(is_lost).flat_map(|rank| self.share_of(rank));
        samples.map(|(position, losses)| (position, losses + 1)).collect()
    }
}

/// The samples of the present epoch that lie before the cursor, and have not been trained on.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::trainer) struct ReturnedSamples {
    /// How many returned samples have been trained on. `DataPlace::retaken` counts from the same origin.
    pub retaken: u64,
    /// Each sample's position, and how many ranks have been lost while they had it.
    waiting: Vec<(u64, usize)>,
}

impl ReturnedSamples {
    pub fn of_positions(positions: &[u64]) -> Self {
        Self { retaken: 0, waiting: positions.iter().map(|&position| (position, 0)).collect() }
    }

    pub fn count(&self) -> usize {
        self.waiting.len()
    }

    /// The positions of the samples that no batch before `place` has.
    pub fn positions_from(&self, place: DataPlace) -> Vec<u64> {
        self.waiting_from(place).iter().map(|&(position, _)| position).collect()
    }

    fn waiting_from(&self, place: DataPlace) -> &[(u64, usize)] {
        self.waiting.get(place.retaken.saturating_sub(self.retaken) as usize..).unwrap_or_default()
    }

    /// Forgets the samples that the batches before `place` have had.
    pub fn move_to(&mut self, place: DataPlace) {
        self.waiting = self.waiting_from(place).to_vec();
        self.retaken = place.retaken;
    }
}

impl<M: Model> Replica<M> {
    /// The ranks that share the next batch. All ranks agree on them, however far a change of views has
    /// come on each.
    pub fn deal(&self) -> Deal {
        let plain = Deal { ranks: self.bps.size(), own: self.bps.rank(), view: None };
        let Some((view, id)) = self.bps.last_round_plan().zip(self.bps.node_id()) else {
            return plain;
        };
        let own = view.ranks().iter().position(|rank| rank.id == id).unwrap_or_default();
        if self.repeats_steps() {
            let own = view.ranks()[own].seat.unwrap_or_default();
            return Deal { ranks: view.terms.ranks_min, own, view: None };
        }
        Deal { ranks: view.ranks().len(), own, view: Some(view) }
    }

    /// Notes that the coming step has a `batch`, which this trainer has handed out by this `deal`. Only the
    /// first step on a batch counts.
    pub fn note_dealt(&mut self, batch: BatchPlace, deal: &Deal) {
        let is_new = self.recovery.dealt.last().is_none_or(|last| last.place.start < batch.start);
        if self.survives_losses() && is_new && self.place() <= batch.start {
            let waiting = self.returned.waiting_from(batch.start).iter().copied();
            let retaken = waiting.take(batch.retaken as usize).collect();
            self.recovery.dealt.push(DealtBatch { place: batch, deal: deal.clone(), retaken });
        }
    }

    /// After a committed step or meeting, takes back the samples of the ranks that were lost before it.
    pub fn take_back_lost_samples(&mut self) -> Result<()> {
        let Some(contributors) = self.bps.last_round_plan() else { return Ok(()) };
        let dealt = std::mem::take(&mut self.recovery.dealt);
        // If the program has skipped an epoch's last batch, then that epoch is over.
        let epoch = dealt.last().map(|batch| batch.place.start.epoch);
        for batch in dealt.iter().filter(|batch| Some(batch.place.start.epoch) == epoch) {
            let samples = batch.lost_before(&contributors);
            let deadly: Vec<_> = samples
                .iter()
                .copied()
                .filter(|&(_, losses)| losses >= self.losses_max())
                .collect();
            if !deadly.is_empty() {
                return Err(self.blame_samples(&batch.place, &deadly));
            }
            self.returned.waiting.extend(samples);
        }
        Ok(())
    }

    /// The positions of the samples that a resumed run must still train on, though they lie before the cursor.
    /// Between two meetings, those include the samples of a rank that has been lost since the first.
    pub fn positions_to_retake(&self) -> Vec<u64> {
        let place = self.place();
        let mut positions = self.returned.positions_from(place);
        if let Some(view) = self.bps.plan().filter(|_| self.steps_alone()) {
            let is_passed = |start: DataPlace| start.epoch == place.epoch && start < place;
            let passed = self.recovery.dealt.iter().filter(|batch| is_passed(batch.place.start));
            positions.extend(passed.flat_map(|batch| batch.lost_before(view)).map(|(at, _)| at));
        }
        positions
    }

    fn losses_max(&self) -> usize {
        if self.steps_alone() { LOSSES_BETWEEN_MEETINGS_MAX } else { LOSSES_MAX }
    }

    /// Ends the job, because every rank that has got these `samples` of a `batch` was lost.
    pub(super) fn blame_samples(&self, batch: &BatchPlace, samples: &[(u64, usize)]) -> Error {
        let (DataOrder { samples: len, shuffle_seed }, epoch) =
            (batch.plan.order, batch.start.epoch);
        let order = len.zip(shuffle_seed).map(|(len, seed)| permutation(len as usize, seed, epoch));
        let index_of = |&(at, _): &(u64, usize)| {
            order.as_ref().map_or(at as usize, |order| order[at as usize])
        };
        let listed: Vec<_> = samples.iter().take(LISTED_MAX).map(index_of).collect();
        let message = format!(
            "{} ranks in a row were lost while they had the same {} sample(s) of epoch {epoch}, \
             such as those with the indices {listed:?}; check that data, and the ranks' output",
            self.losses_max(),
            samples.len()
        );
        self.bps.fail(ErrorKind::PeerLost, &message)
    }
}
