//! Averages one fragment's change over the sites.
//!
//! The sites' leaders all-reduce it in the background, and each then broadcasts the average within its site.
//! If the view ends meanwhile, all ranks of the next one average their changes again.

use super::sites::{Sites, change_name};
use crate::{Compression, ErrorKind, OnLoss, Op, Pending, Reduction, Result, Runtime};

/// The mean of the sites' changes.
pub(super) struct Average {
    /// It is empty if no site had any samples.
    pub change: Vec<f32>,
    /// Whether any rank was still training, and not in `finish`.
    pub is_any_training: bool,
}

/// What one rank gives to an exchange.
pub(super) struct Contribution {
    /// The shared weights minus this rank's.
    pub change: Vec<f32>,
    /// This rank's part of its site's samples since the fragment's last exchange.
    pub samples: f64,
    pub is_training: bool,
}

enum Stage {
    /// Nothing is under way in any view that still runs.
    Unsent,
    /// The leaders' all-reduces are under way. On any other rank this is `None`.
    Sent(Option<AllReduces>),
    Arrived(Average),
}

pub(super) struct Exchange {
    pub fragment: usize,
    /// It is kept for a further attempt only in a job that survives losses.
    own: Contribution,
    compression: Compression,
    stage: Stage,
    /// The view that `stage` is about.
    view: u32,
}

struct AllReduces {
    change: Pending<Vec<f32>>,
    /// The maxima of whether a rank trains, of the state's hash, and of that hash's complement.
    status: Pending<[i64; 3]>,
}

impl AllReduces {
    fn wait(self, view: &Runtime) -> Result<Average> {
        let ([is_any_training, greatest, not_least], _) = self.status.wait()?;
        check_same_state(view, greatest == !not_least)?;
        let (change, outcome) = self.change.wait()?;
        let change = if outcome.weight() > 0.0 { change } else { Vec::new() };
        Ok(Average { change, is_any_training: is_any_training == 1 })
    }
}

/// Ends the job unless the ranks have the same shared state. They would never come together again.
fn check_same_state(view: &Runtime, is_same: bool) -> Result<()> {
    let message = "the ranks differ in DiLoCo's shared weights or its count of outer steps; to resume, load \
                   a state that was saved after the same step on every rank, or on none";
    if is_same { Ok(()) } else { Err(view.fail(ErrorKind::Mismatch, message)) }
}

pub(super) fn reduction(compression: Compression) -> Reduction {
    // The gradients within a site go first, since each step waits for them.
    Op::Average.compression(compression).priority(i32::MIN)
}

impl Exchange {
    pub fn new(fragment: usize, own: Contribution, compression: Compression) -> Self {
        Self { fragment, own, compression, stage: Stage::Unsent, view: 0 }
    }

    /// An exchange whose average a checkpoint has, in the view with this number.
    pub fn arrived(fragment: usize, change: Vec<f32>, compression: Compression, view: u32) -> Self {
        let own = Contribution { change: change.clone(), samples: 1.0, is_training: true };
        let stage = Stage::Arrived(Average { change, is_any_training: true });
        Self { fragment, own, compression, stage, view }
    }

    /// Starts the all-reduces among `ranks`, of which this one stands for so many `members`.
    fn start(&mut self, ranks: &Runtime, members: usize, state_hash: i64) -> Result<AllReduces> {
        let change = match ranks.on_loss() {
            OnLoss::Stop => std::mem::take(&mut self.own.change),
            _ => self.own.change.clone(),
        };
        let reduction = reduction(self.compression).weight(self.own.samples * members as f64);
        let status = [self.own.is_training.into(), state_hash, !state_hash];
        Ok(AllReduces {
            change: ranks.push_pull_async(&change_name(self.fragment), change, reduction)?,
            status: ranks.push_pull_async("step_or_finish", status, Op::Max)?,
        })
    }

    /// Starts to send, among the `sites` of the view with this number.
    pub fn send(&mut self, sites: &Sites, view: u32, state_hash: i64) -> Result<()> {
        let members = sites.own.as_ref().map_or(1, Runtime::size);
        match sites
            .leaders
            .as_ref()
            .map(|leaders| self.start(leaders, members, state_hash))
            .transpose()
        {
            Err(cause) if cause.kind() == ErrorKind::ViewChanged => {}
            started => (self.stage, self.view) = (Stage::Sent(started?), view),
        }
        Ok(())
    }

    /// Waits for the average in this `view`, whose ranks must all call it. It may be called again.
    pub fn receive(
        &mut self,
        view: &Runtime,
        sites: Option<&Sites>,
        state_hash: i64,
    ) -> Result<&Average> {
        // What was sent in another view may lack a rank, or may have reached only some.
        if self.view != view.view_number() {
            self.stage = Stage::Unsent;
        }
        let average = match std::mem::replace(&mut self.stage, Stage::Unsent) {
            Stage::Unsent => self.start(view, 1, state_hash)?.wait(view)?,
            Stage::Sent(started) => {
                let average = started.map(|started| started.wait(view)).transpose()?;
                self.share(average, sites.and_then(|sites| sites.own.as_ref()), state_hash)?
            }
            Stage::Arrived(average) => average,
        };
        (self.stage, self.view) = (Stage::Arrived(average), view.view_number());
        let Stage::Arrived(average) = &self.stage else { unreachable!("it has just been set") };
        Ok(average)
    }

    /// Gives the leader's `average` to the other ranks of its `site`.
    fn share(
        &self,
        average: Option<Average>,
        site: Option<&Runtime>,
        state_hash: i64,
    ) -> Result<Average> {
        let mut average = average.unwrap_or(Average { change: Vec::new(), is_any_training: false });
        if let Some(site) = site {
            let mut facts =
                [average.change.len() as i64, average.is_any_training.into(), state_hash];
            site.broadcast("outer step", &mut facts, 0)?;
            check_same_state(site, facts[2] == state_hash)?;
            average.is_any_training = facts[1] == 1;
            if facts[0] > 0 {
                average.change.resize(facts[0] as usize, 0.0);
                site.broadcast(&format!("average.{}", self.fragment), &mut average.change, 0)?;
            }
        }
        Ok(average)
    }

    /// The average, if it has been received.
    pub fn into_average(self) -> Option<Average> {
        if let Stage::Arrived(average) = self.stage { Some(average) } else { None }
    }
}
