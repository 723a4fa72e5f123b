//! A rank's side of the bound on staleness, which keeps asynchronous ranks within so many pushes of
//! each other.
//!
//! Before each push a rank announces its count of pushes, and the owners hold the push back while
//! another rank's count is too far behind. Counts start anew in each *period*, and no one waits for
//! a rank that is in a later period. So a rank that cannot push, because it waits for the others or
//! has ended, announces a later period.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::request::{PendingRequest, RequestBuffers, StoreRequest};
use crate::plan::Action;
use crate::store::{PushCount, UpdateConfig, UpdateKind};
use crate::{Op, Result, Runtime, lock};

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
pub(crate) struct StalenessClocks(Arc<Mutex<ClockTable>>);

#[derive(Default)]
struct ClockTable {
    staleness: u64,
    restarts: u64,
    /// Whether this rank has announced any push since the counts last restarted.
    has_advanced: bool,
    clocks: BTreeMap<u64, ClockState>,
    last_id: u64,
}

/// This rank's count of pushes under one name.
struct ClockState {
    bps: Runtime,
    name: String,
    now: PushCount,
}

impl ClockState {
    fn request(&self, push_count: PushCount) -> StoreRequest<'_> {
        let update_config = Some(UpdateConfig::new(None, UpdateKind::Clock(push_count)));
        // The request that announces this rank's count of pushes has the highest priority, since
        // the next push waits for it and it has no data.
        let options = Op::Sum.without_data().priority(i32::MAX).into();
        StoreRequest { name: &self.name, action: Action::Clock, update_config, options }
    }

    fn announce(&self) -> Result<PendingRequest> {
        self.request(self.now).start(&self.bps, RequestBuffers::NONE)
    }
}

impl StalenessClocks {
    pub fn new(staleness: u64) -> Self {
        Self(Arc::new(ClockTable { staleness, ..ClockTable::default() }.into()))
    }

    /// Starts counting this rank's pushes under `name`, and returns the handle to that count.
    pub fn add(&self, bps: &Runtime, name: String) -> Result<StalenessClock> {
        let table = &mut *lock(&self.0);
        let period = table.restarts * PERIODS_PER_RESTART;
        let now = PushCount { period, count: 0, staleness: table.staleness };
        let clock = ClockState { bps: bps.clone(), name, now };
        clock.request(PushCount { period: LAST_PERIOD, ..now }).start_at_shutdown(bps)?;
        table.last_id += 1;
        table.clocks.insert(table.last_id, clock);
        Ok(StalenessClock { clocks: self.clone(), id: table.last_id })
    }

    /// Starts all of this rank's counts of pushes anew, and tells the owners. Call it before
    /// waiting for all ranks, so that none of them waits for this rank's pushes.
    pub fn restart(&self) -> Result<()> {
        self.restart_unannounced();
        self.announce()
    }

    /// Starts all counts of pushes anew without telling the owners, so other ranks may wait for
    /// this one until it calls [`announce`](Self::announce). Returns whether this rank has pushed
    /// since the last restart.
    pub fn restart_unannounced(&self) -> bool {
        let table = &mut *lock(&self.0);
        table.restarts += 1;
        for clock in table.clocks.values_mut() {
            clock.now.period = table.restarts * PERIODS_PER_RESTART;
            clock.now.count = 0;
        }
        std::mem::take(&mut table.has_advanced)
    }

    /// Tells the owners this rank's current count of pushes under every name, so that they can
    /// release ranks that wait for this one.
    pub fn announce(&self) -> Result<()> {
        lock(&self.0).clocks.values().try_for_each(|clock| clock.announce().map(drop))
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
        let table = &mut *lock(&self.clocks.0);
        let clock = table.clocks.get_mut(&self.id).expect("a clock is listed until it is dropped");
        clock.now = next(clock.now);
        table.has_advanced |= clock.now.count > 0;
        clock.announce()
    }

    /// Counts the next push and announces it to the owner. The returned request, and every later
    /// request under this name, waits until no other rank is more pushes behind than the bound on
    /// staleness allows.
    pub fn advance(&self) -> Result<PendingRequest> {
        self.set(|now| PushCount { count: now.count + 1, ..now })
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
        // Tell the owner that this rank will push no more. That fails only once the job has ended,
        // and then no one waits.
        let _ = self.set(|now| PushCount { period: LAST_PERIOD, count: 0, ..now });
        // The removed `ClockState` may hold the last `Runtime`. Dropping that waits for the job's
        // shutdown, which must not happen under the lock.
        let state = lock(&self.clocks.0).clocks.remove(&self.id);
        drop(state);
    }
}
