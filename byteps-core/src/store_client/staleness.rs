//! A rank's side of the bound on staleness, which keeps asynchronous ranks within so many pushes of
//! each other.
//!
//! Before each push a rank announces its count of pushes, and the owners hold the push back while
//! another rank's count is too far behind. Counts start anew in each *period*, and no one waits for
//! a rank that is in a later period. So a rank that cannot push, because it waits for the others or
//! has ended, announces a later period.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::pending::PendingRequest;
use super::request::{RequestBuffers, StoreRequest};
use crate::plan::Action;
use crate::runtime::{ValueName, ViewFollower};
use crate::store::{PushCount, UpdateConfig, UpdateKind};
use crate::{ErrorKind, OnLoss, Op, Result, Runtime, lock};

/// How much the number of a counting period (`PushCount::period`) grows at each
/// `StalenessClocks::restart`. That number counts the restarts in its high 32 bits, and the calls
/// of `StalenessClock::pause` since the last restart in its low 32 bits. So ranks that paused
/// unequally often are in the same period after a restart.
const PERIODS_PER_RESTART: u64 = 1 << 32;

/// The counting period that a rank announces when it will push no more. The owners make no rank
/// wait for one that is in a later period, and this is the latest.
const LAST_PERIOD: u64 = u64::MAX;

/// This rank's counts of pushes, or *clocks*, for all keys and trainers of one `KVStore` with a
/// bound on staleness. The counts restart together, because a rank that waits in a collective call
/// for one key or trainer cannot push to the others either.
#[derive(Clone)]
pub(crate) struct StalenessClocks {
    bps: Runtime,
    table: Arc<Mutex<ClockTable>>,
}

#[derive(Default)]
struct ClockTable {
    staleness: u64,
    /// How often the counts have restarted. Under a policy for losses it is the number of the committed
    /// round that restarted them, which is the same however often that round was tried, and on a joiner.
    restarts: u64,
    /// Whether this rank has announced any push since the counts last restarted.
    has_advanced: bool,
    clocks: BTreeMap<u64, ClockState>,
    last_id: u64,
    /// The names under which this rank will push no more. The owners of each new view must hear of them.
    ended: Vec<ClockState>,
}

/// This rank's count of pushes under one name.
struct ClockState {
    name: ValueName,
    now: PushCount,
}

impl ClockState {
    fn request(&self, push_count: PushCount) -> StoreRequest<'_> {
        let update_config = Some(UpdateConfig::new(None, UpdateKind::Clock(push_count)));
        // The request that announces this rank's count of pushes has the highest priority, since
        // the next push waits for it and it has no data.
        let options = Op::Sum.without_data().priority(i32::MAX).into();
        StoreRequest { update_config, ..StoreRequest::new(&self.name.name, Action::Clock, options) }
    }

    fn announce(&self, view: &Runtime) -> Result<PendingRequest> {
        self.request(self.now).start(&self.name.namespace_in(view), RequestBuffers::NONE)
    }

    fn announce_end_at_shutdown(&self, view: &Runtime) -> Result<()> {
        let last = self.request(PushCount { period: LAST_PERIOD, ..self.now });
        last.start_at_shutdown(&self.name.namespace_in(view))
    }
}

impl ClockTable {
    fn restart_at(&mut self, restarts: u64) {
        self.restarts = restarts;
        for clock in self.clocks.values_mut() {
            clock.now.period = restarts * PERIODS_PER_RESTART;
            clock.now.count = 0;
        }
    }
}

/// The owners of a new view know no counts, so each rank announces its own again. The counts restart only
/// for a joiner, since all ranks are then at the same point in their programs.
impl ViewFollower for Mutex<ClockTable> {
    fn enter_view(&self, view: &Runtime) -> Result<()> {
        let table = &mut *lock(self);
        if let Some(plan) = view.plan().filter(|plan| plan.has_waiting_joiner()) {
            table.restart_at(table.restarts.max(plan.committed));
        }
        table.clocks.values().try_for_each(|clock| clock.announce_end_at_shutdown(view))?;
        let mut all = table.clocks.values().chain(&table.ended);
        all.try_for_each(|clock| clock.announce(view).map(drop))
    }
}

impl StalenessClocks {
    pub fn new(bps: &Runtime, staleness: u64) -> Self {
        let restarts = bps.committed_rounds().unwrap_or(0);
        let table =
            Arc::new(Mutex::new(ClockTable { staleness, restarts, ..ClockTable::default() }));
        if bps.on_loss() != OnLoss::Stop {
            bps.add_follower(table.clone());
        }
        Self { bps: bps.clone(), table }
    }

    fn lock(&self) -> Result<(Runtime, MutexGuard<'_, ClockTable>)> {
        self.bps.lock_in_view(&self.table)
    }

    /// Starts counting this rank's pushes under `name` in the namespace of `bps`, and returns the handle
    /// to that count.
    pub fn add(&self, bps: &Runtime, name: &str) -> Result<StalenessClock> {
        let (view, mut table) = self.lock()?;
        let period = table.restarts * PERIODS_PER_RESTART;
        let now = PushCount { period, count: 0, staleness: table.staleness };
        let clock = ClockState { name: ValueName::new(bps, name), now };
        clock.announce_end_at_shutdown(&view)?;
        table.last_id += 1;
        let id = table.last_id;
        table.clocks.insert(id, clock);
        Ok(StalenessClock { clocks: self.clone(), id })
    }

    /// Starts all of this rank's counts of pushes anew, and tells the owners. Call it before
    /// waiting for all ranks, so that none of them waits for this rank's pushes.
    pub fn restart(&self) -> Result<()> {
        self.restart_unannounced()?;
        self.announce()
    }

    /// Starts all counts of pushes anew without telling the owners, so other ranks may wait for
    /// this one until it calls [`announce`](Self::announce). Returns whether this rank has pushed
    /// since the last restart.
    pub fn restart_unannounced(&self) -> Result<bool> {
        let (_, mut table) = self.lock()?;
        if !self.bps.is_outside() {
            let last = self.bps.committed_rounds().unwrap_or(table.restarts);
            table.restart_at(last + 1);
        }
        Ok(std::mem::take(&mut table.has_advanced))
    }

    /// Tells the owners this rank's current count of pushes under every name, so that they can
    /// release ranks that wait for this one.
    pub fn announce(&self) -> Result<()> {
        let (view, table) = self.lock()?;
        table.clocks.values().try_for_each(|clock| clock.announce(&view).map(drop))
    }
}

/// A handle to this rank's count of pushes under one name, for the bound on staleness. Once the
/// handle is dropped, no other rank waits for this rank's pushes under that name.
pub(crate) struct StalenessClock {
    clocks: StalenessClocks,
    id: u64,
}

impl StalenessClock {
    fn set(&self, next: impl FnOnce(PushCount) -> PushCount) -> Result<PendingRequest> {
        let (view, mut table) = self.clocks.lock()?;
        let table = &mut *table;
        let clock = table.clocks.get_mut(&self.id).expect("a clock is listed until it is dropped");
        clock.now = next(clock.now);
        table.has_advanced |= clock.now.count > 0;
        clock.announce(&view)
    }

    /// Counts the next push and announces it to the owner. The returned request, and every later
    /// request under this name, waits until no other rank is more pushes behind than the bound on
    /// staleness allows.
    pub fn advance(&self) -> Result<PendingRequest> {
        self.set(|now| PushCount { count: now.count + 1, ..now })
    }

    /// [Counts](Self::advance) the next push, and waits until this rank may make it.
    pub fn wait_for_turn(&self) -> Result<()> {
        let mut announcement = self.advance()?;
        loop {
            match announcement.wait() {
                Err(cause) if cause.kind() == ErrorKind::ViewChanged => {
                    self.clocks.bps.running_view()?;
                    announcement = self.set(|now| now)?;
                }
                result => return result.map(drop),
            }
        }
    }

    /// Says that this rank has finished its pushes for the moment, as at the end of an epoch, and
    /// starts its count anew. Other ranks do not wait for this rank's pushes until they have called
    /// `pause` as often.
    pub fn pause(&self) -> Result<()> {
        self.set(|now| PushCount { period: now.period + 1, count: 0, ..now }).map(drop)
    }

    /// [Restarts](StalenessClocks::restart) this count of pushes, and all the other counts of the
    /// same store.
    pub fn restart_all(&self) -> Result<()> {
        self.clocks.restart()
    }
}

impl Drop for StalenessClock {
    fn drop(&mut self) {
        // These calls fail only once the job has ended, and then no one waits.
        let Ok((view, mut table)) = self.clocks.lock() else { return };
        let Some(mut clock) = table.clocks.remove(&self.id) else { return };
        clock.now = PushCount { period: LAST_PERIOD, count: 0, ..clock.now };
        let _ = clock.announce(&view);
        if view.on_loss() != OnLoss::Stop {
            table.ended.push(clock);
        }
    }
}
